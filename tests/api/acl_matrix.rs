//! Tests every route with no token, a read token, a write token and another partition's token.

use std::collections::BTreeSet;

use meshpact::Consumer;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// The permission that a route requires.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    /// Needs no permission, because the route has nothing to protect.
    Open,
    /// Is refused without read permission.
    Read,
    /// Includes the objects named `marker` in the response only with read permission.
    Filtered,
    /// Is refused without write permission.
    Write,
}
use Access::*;

/// Rules that cover every resource. Replace `L` with the access level, `read` or `write`.
const RULES_TEMPLATE: &str = r#"acl = "L"  operator = "L"  agent_prefix "" { policy = "L" }  node_prefix "" { policy = "L" }
    key_prefix "" { policy = "L" }  session_prefix "" { policy = "L" }
    service_prefix "" { policy = "L"  intentions = "L" }"#;

/// One request to test. Placeholders such as `$TOKEN` in `path` and `body` are replaced with the
/// values that [`seed`] returns.
struct Case {
    access: Access,
    /// The method and the path pattern, as in the server's route table.
    route: &'static str,
    /// The path to request. If it is empty, the route's own path is requested.
    path: &'static str,
    body: Value,
}

fn cases() -> Vec<Case> {
    let named_new = json!({"Name": "new"});
    let defaults = json!({"Kind": "service-defaults", "Name": "new"});
    let intention = json!({"SourceName": "new", "DestinationName": "marker", "Action": "allow"});
    let exact_intention = "connect/intentions/exact?source=web&destination=marker";
    let traffic_report =
        |observer| json!([{"Observer": observer, "Source": named_new, "Destination": named_new}]);
    let without_bodies = [
        (Open, "GET status/leader", ""),
        (Open, "GET status/peers", ""),
        (Open, "GET acl/token/self", ""),
        (Open, "GET catalog/datacenters", ""),
        (Open, "GET agent/connect/ca/roots", ""),
        (Open, "GET connect/ca/roots", ""),
        (Open, "GET meshpact/version", ""),
        (Open, "GET meshpact/ca/trust-ends", ""),
        (Open, "GET agent/version", ""),
        (Write, "PUT acl/token/{id}/clone", "acl/token/$TOKEN/clone"),
        (Read, "GET acl/tokens", ""),
        (Read, "GET acl/token/{id}", "acl/token/$TOKEN"),
        (Write, "DELETE acl/token/{id}", "acl/token/$TOKEN"),
        (Read, "GET acl/policies", ""),
        (Read, "GET acl/policy/name/{name}", "acl/policy/name/marker"),
        (Read, "GET acl/policy/{id}", "acl/policy/$POLICY"),
        (Write, "DELETE acl/policy/{id}", "acl/policy/$POLICY"),
        (Read, "GET acl/roles", ""),
        (Read, "GET acl/role/name/{name}", "acl/role/name/marker"),
        (Read, "GET acl/role/{id}", "acl/role/$ROLE"),
        (Write, "DELETE acl/role/{id}", "acl/role/$ROLE"),
        (Read, "GET acl/auth-methods", ""),
        (Read, "GET acl/auth-method/{name}", "acl/auth-method/marker"),
        (
            Write,
            "DELETE acl/auth-method/{name}",
            "acl/auth-method/marker",
        ),
        (Read, "GET acl/binding-rules", ""),
        (Read, "GET acl/binding-rule/{id}", "acl/binding-rule/$RULE"),
        (
            Write,
            "DELETE acl/binding-rule/{id}",
            "acl/binding-rule/$RULE",
        ),
        (Read, "GET agent/self", ""),
        (Filtered, "GET agent/members", ""),
        (
            Write,
            "PUT agent/maintenance",
            "agent/maintenance?enable=true",
        ),
        (Filtered, "GET agent/services", ""),
        (
            Write,
            "PUT agent/service/deregister/{*id}",
            "agent/service/deregister/marker",
        ),
        (
            Write,
            "PUT agent/service/maintenance/{*id}",
            "agent/service/maintenance/marker?enable=true",
        ),
        (Filtered, "GET agent/service/{*id}", "agent/service/marker"),
        (
            Filtered,
            "GET agent/health/service/id/{*id}",
            "agent/health/service/id/marker",
        ),
        (
            Read,
            "GET agent/health/service/name/{*name}",
            "agent/health/service/name/marker",
        ),
        (Filtered, "GET agent/checks", ""),
        (
            Write,
            "PUT agent/check/{verb}/{*id}",
            "agent/check/fail/service:marker",
        ),
        (
            Write,
            "PUT agent/check/{verb}/{*id}",
            "agent/check/deregister/service:marker",
        ),
        (
            Write,
            "GET agent/connect/ca/leaf/{*service}",
            "agent/connect/ca/leaf/marker",
        ),
        (Filtered, "GET catalog/nodes", ""),
        (
            Filtered,
            "GET catalog/node/{*node}",
            "catalog/node/marker-server",
        ),
        (
            Filtered,
            "GET catalog/node-services/{*node}",
            "catalog/node-services/marker-server",
        ),
        (Filtered, "GET catalog/services", ""),
        (
            Filtered,
            "GET catalog/service/{*service}",
            "catalog/service/marker",
        ),
        (
            Filtered,
            "GET catalog/connect/{*service}",
            "catalog/connect/marker",
        ),
        (
            Filtered,
            "GET health/service/{*service}",
            "health/service/marker",
        ),
        (
            Filtered,
            "GET health/connect/{*service}",
            "health/connect/marker",
        ),
        (
            Filtered,
            "GET health/checks/{*service}",
            "health/checks/marker",
        ),
        (
            Filtered,
            "GET health/node/{*node}",
            "health/node/marker-server",
        ),
        (Filtered, "GET health/state/{state}", "health/state/any"),
        (Filtered, "GET config/{kind}", "config/service-intentions"),
        (Filtered, "GET config/{kind}", "config/exported-services"),
        (
            Read,
            "GET config/{kind}/{name}",
            "config/service-intentions/marker",
        ),
        (
            Write,
            "DELETE config/{kind}/{name}",
            "config/service-intentions/marker",
        ),
        (
            Write,
            "DELETE config/{kind}/{name}",
            "config/exported-services/default",
        ),
        (Read, "GET exported-services", ""),
        (Filtered, "GET connect/intentions", ""),
        (
            Read,
            "GET connect/intentions/match",
            "connect/intentions/match?by=destination&name=marker",
        ),
        (
            Read,
            "GET connect/intentions/check",
            "connect/intentions/check?source=web&destination=marker",
        ),
        (Read, "GET connect/intentions/{which}", exact_intention),
        (
            Read,
            "GET connect/intentions/{which}",
            "connect/intentions/$INTENTION",
        ),
        (Write, "DELETE connect/intentions/{which}", exact_intention),
        (
            Write,
            "DELETE connect/intentions/{which}",
            "connect/intentions/$INTENTION",
        ),
        (Filtered, "GET kv/", "kv/?recurse"),
        (Filtered, "GET kv/", "kv/?keys"),
        (Write, "DELETE kv/", "kv/?recurse"),
        (Read, "GET kv/{*key}", "kv/marker"),
        (Write, "PUT kv/{*key}", "kv/marker"),
        (Write, "DELETE kv/{*key}", "kv/marker"),
        (Write, "PUT session/create", ""),
        (
            Write,
            "PUT session/destroy/{id}",
            "session/destroy/$SESSION",
        ),
        (Write, "PUT session/renew/{id}", "session/renew/$SESSION"),
        (Filtered, "GET session/info/{id}", "session/info/$SESSION"),
        (
            Filtered,
            "GET session/node/{*node}",
            "session/node/marker-server",
        ),
        (Filtered, "GET session/list", ""),
        (Read, "GET peerings", ""),
        (Read, "GET peering/{name}", "peering/west"),
        (Write, "DELETE peering/{name}", "peering/west"),
        (Read, "GET meshpact/bundles", ""),
        (Filtered, "GET meshpact/services", ""),
        (Read, "GET meshpact/streams", ""),
        (Read, "GET agent/metrics", ""),
        (Read, "GET operator/raft/configuration", ""),
        (Read, "GET operator/autopilot/health", ""),
        (Read, "GET operator/autopilot/state", ""),
        (Read, "GET connect/ca/configuration", ""),
        (Write, "GET snapshot", ""),
        (Open, "GET meshpact/rights", ""),
        (Read, "GET meshpact/address", ""),
        (Filtered, "GET meshpact/view", ""),
        (Read, "GET meshpact/graph", ""),
        (
            Read,
            "GET meshpact/why",
            "meshpact/why?source=web&destination=marker",
        ),
        (
            Write,
            "PUT meshpact/heartbeat/{node}",
            "meshpact/heartbeat/apart?id=1",
        ),
        (
            Write,
            "DELETE meshpact/node/{node}",
            "meshpact/node/apart?id=1",
        ),
    ];
    let with_bodies = [
        (Write, "PUT acl/token", "", json!({})),
        (
            Write,
            "PUT acl/token/{id}",
            "acl/token/$TOKEN",
            json!({"Description": "new"}),
        ),
        (Write, "PUT acl/policy", "", named_new.clone()),
        (
            Write,
            "PUT acl/policy/{id}",
            "acl/policy/$POLICY",
            named_new.clone(),
        ),
        (Write, "PUT acl/auth-method", "", auth_method("new")),
        (
            Write,
            "PUT acl/auth-method/{name}",
            "acl/auth-method/marker",
            auth_method("marker"),
        ),
        (Write, "PUT acl/binding-rule", "", binding_rule()),
        (
            Write,
            "PUT acl/binding-rule/{id}",
            "acl/binding-rule/$RULE",
            binding_rule(),
        ),
        (Write, "PUT acl/role", "", named_new.clone()),
        (
            Write,
            "PUT acl/role/{id}",
            "acl/role/$ROLE",
            named_new.clone(),
        ),
        (
            Write,
            "PUT agent/token/default",
            "",
            json!({"Token": "anonymous"}),
        ),
        (
            Write,
            "PUT agent/token/dns",
            "",
            json!({"Token": "anonymous"}),
        ),
        (Write, "PUT agent/service/register", "", named_new.clone()),
        (
            Write,
            "PUT agent/check/register",
            "",
            json!({"Name": "new", "TTL": "1h"}),
        ),
        (
            Write,
            "POST agent/connect/authorize",
            "",
            json!({"Target": "marker", "ClientCertURI": test_spiffe_id("marker", "web")}),
        ),
        (
            Write,
            "PUT catalog/register",
            "",
            json!({"Node": "new", "Address": "127.0.0.1"}),
        ),
        (
            Write,
            "PUT catalog/deregister",
            "",
            json!({"Node": "marker-server", "ServiceID": "marker"}),
        ),
        (Write, "PUT config", "", defaults.clone()),
        (Write, "POST connect/intentions", "", intention),
        (
            Write,
            "PUT connect/intentions/{which}",
            exact_intention,
            json!({"Action": "deny"}),
        ),
        (
            Filtered,
            "PUT txn",
            "",
            json!([{"KV": {"Verb": "get-tree"}}]),
        ),
        (
            Write,
            "PUT txn",
            "",
            json!([{"KV": {"Verb": "set", "Key": "new"}}]),
        ),
        (
            Write,
            "POST peering/{name}",
            "peering/token",
            json!({"PeerName": "north"}),
        ),
        (
            Write,
            "PUT meshpact/node/{node}",
            "meshpact/node/new",
            empty_node_state(),
        ),
        (
            Write,
            "PATCH meshpact/node/{node}",
            "meshpact/node/steady",
            json!({"AgentID": "1", "Base": "$FINGERPRINT", "Changed": [], "Removed": []}),
        ),
        (Write, "POST meshpact/traffic", "", traffic_report("source")),
        (
            Write,
            "POST meshpact/traffic",
            "",
            traffic_report("gateway"),
        ),
        (
            Write,
            "POST meshpact/traffic",
            "",
            traffic_report("destination"),
        ),
        (
            Write,
            "POST meshpact/ca/rotate",
            "",
            json!({"Rotation": "SameKey"}),
        ),
        (
            Write,
            "POST meshpact/config",
            "",
            json!([{"Write": defaults}]),
        ),
        (
            Write,
            "POST meshpact/sign",
            "",
            json!({"URI": "$SERVICE", "CSR": "$FOR_SERVICE"}),
        ),
        (
            Write,
            "POST meshpact/sign",
            "",
            json!({"URI": "$GATEWAY", "CSR": "$FOR_GATEWAY"}),
        ),
    ];
    without_bodies
        .into_iter()
        .map(|(access, route, path)| (access, route, path, Value::Null))
        .chain(with_bodies)
        .map(|(access, route, path, body)| Case {
            access,
            route,
            path,
            body,
        })
        .collect()
}

/// Returns the state that an agent with no services or checks reports for its node.
fn empty_node_state() -> Value {
    json!({
        "AgentID": "1",
        "Address": "127.0.0.1",
        "Port": 1,
        "Version": "",
        "Checks": [],
        "Services": [],
    })
}

/// Creates one object of every kind, named `marker` where possible. Returns each placeholder that
/// [`cases`] uses, with its value.
async fn seed(api: &Api) -> Vec<(&'static str, String)> {
    let marker = json!({"Name": "marker"});
    api.register(json!({
        "Name": "marker",
        "Connect": {"Native": true},
        "Check": {"TTL": "1h", "Status": "passing"},
    }))
    .await;
    api.put("kv/marker", json!("value")).await;
    api.put("acl/auth-method", auth_method("marker")).await;
    api.put("meshpact/node/apart", empty_node_state()).await;
    api.cluster.peerings().generate_token("west").await.unwrap();
    api.cluster
        .exports()
        .add("marker", Consumer::peer("west"))
        .await
        .unwrap();
    let intention = json!({"SourceName": "web", "DestinationName": "marker", "Action": "allow"});
    let domain = json_string(&api.get_json("connect/ca/roots").await["TrustDomain"]);
    let service = format!("spiffe://{domain}/ns/default/dc/marker/svc/marker");
    let gateway = format!("spiffe://{domain}/gateway/mesh/dc/marker");
    let escaped_csr = |uri| signing_request(uri).replace('\r', "").replace('\n', "\\n");
    vec![
        (
            "$FINGERPRINT",
            json_string(&api.put("meshpact/node/steady", empty_node_state()).await["Fingerprint"]),
        ),
        (
            "$TOKEN",
            json_string(&api.put("acl/token", json!({})).await["AccessorID"]),
        ),
        (
            "$POLICY",
            json_string(&api.put("acl/policy", marker.clone()).await["ID"]),
        ),
        (
            "$ROLE",
            json_string(&api.put("acl/role", marker.clone()).await["ID"]),
        ),
        (
            "$RULE",
            json_string(&api.put("acl/binding-rule", binding_rule()).await["ID"]),
        ),
        (
            "$SESSION",
            json_string(&api.put("session/create", marker).await["ID"]),
        ),
        (
            "$INTENTION",
            json_string(
                &api.request("POST", "connect/intentions", intention)
                    .await
                    .json()["ID"],
            ),
        ),
        ("$FOR_SERVICE", escaped_csr(&service)),
        ("$FOR_GATEWAY", escaped_csr(&gateway)),
        ("$SERVICE", service.clone()),
        ("$GATEWAY", gateway.clone()),
    ]
}

fn auth_method(name: &str) -> Value {
    json!({"Name": name, "Type": "jwt", "Config": issuer::SigningKey::generate().method_config()})
}

fn binding_rule() -> Value {
    json!({"AuthMethod": "marker", "BindType": "service", "BindName": "web"})
}

fn signing_request(uri: &str) -> String {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    params_with_uris(&[uri])
        .serialize_request(&key)
        .unwrap()
        .pem()
        .unwrap()
}

#[tokio::test]
async fn a_signing_request_cannot_name_more_than_was_authorised() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let token = api
        .create_token_with_rules("default", &[r#"service "web" { policy = "write" }"#])
        .await;
    let domain = json_string(&api.get_json("connect/ca/roots").await["TrustDomain"]);
    let id = |service| format!("spiffe://{domain}/ns/default/dc/east/svc/{service}");
    for (requested, in_csr, is_signed) in [
        ("web", "web", true),
        ("web", "db", false),
        ("db", "db", false),
    ] {
        let body = json!({"URI": id(requested), "CSR": signing_request(&id(in_csr))});
        let reply = api
            .request_with_token(&token, "POST", "meshpact/sign", body)
            .await;
        assert_eq!(
            reply.status == 200,
            is_signed,
            "{requested} {in_csr}: {reply:?}"
        );
    }
}

#[test]
fn every_route_is_in_the_matrix() {
    let routes = concat!(
        include_str!("../../src/server/node/api/routes.rs"),
        include_str!("../../src/server/control/api/routes.rs"),
        include_str!("../../src/server/agent/api/routes.rs")
    );
    let served = routes.lines().filter_map(|line| {
        let (method, rest) = line.trim().split_once(" \"/v1/")?;
        Some(format!("{method} {}", rest.split('"').next()?))
    });
    // These routes have tests of their own. They succeed only once or never, or they need
    // partitions, an upgrade, a snapshot file, a JWT, a dead node or a node's files.
    let tested_elsewhere = [
        "PUT acl/bootstrap",
        "POST acl/login",
        "POST acl/logout",
        "PUT kv/",
        "GET meshpact/partitions",
        "GET meshpact/feed",
        "PUT snapshot",
        "PUT agent/force-leave/{node}",
        "PUT agent/reload",
        "PUT agent/leave",
    ];
    let covered = cases()
        .into_iter()
        .map(|case| case.route)
        .chain(tested_elsewhere)
        .map(String::from);
    assert_eq!(BTreeSet::from_iter(served), BTreeSet::from_iter(covered));
}

#[tokio::test]
async fn each_route_answers_only_the_tokens_that_it_should() {
    for Case {
        access,
        route,
        path,
        body,
    } in cases()
    {
        let api = Api::start_with_acls(cluster_builder("marker")).await;
        let placeholders = seed(&api).await;
        let (method, route_path) = route.split_once(' ').unwrap();
        let substitute = |text: String| {
            placeholders
                .iter()
                .fold(text, |text, (name, value)| text.replace(name, value))
        };
        let path = substitute(if path.is_empty() { route_path } else { path }.into());
        let body = if body.is_null() {
            body
        } else {
            substitute(body.to_string()).into()
        };
        let tokens = [
            ("no", String::new(), false),
            (
                "a foreign",
                api.create_token(
                    "retail",
                    json!({"Policies": [{"Name": "global-management"}]}),
                )
                .await,
                false,
            ),
            (
                "a read",
                api.create_token_with_rules("default", &[&RULES_TEMPLATE.replace('L', "read")])
                    .await,
                access != Write,
            ),
            (
                "a write",
                api.create_token_with_rules("default", &[&RULES_TEMPLATE.replace('L', "write")])
                    .await,
                true,
            ),
        ];
        // The index of a key that has never been queried is the store's current revision.
        let revision = async || api.get(&format!("kv/{}", fastrand::u64(..))).await.index();
        for (description, token, is_allowed) in tokens {
            let before = revision().await;
            let reply = api
                .request_with_token(&token, method, &path, body.clone())
                .await;
            let is_as_expected = match access {
                Open => reply.status == 200,
                Filtered => is_allowed == (reply.status == 200 && reply.text.contains("marker")),
                _ if is_allowed => reply.status == 200,
                _ => {
                    let denied_status = if path == "txn" { 409 } else { 403 };
                    reply.status == denied_status && reply.text.contains("Permission denied")
                }
            };
            assert!(
                is_as_expected,
                "{method} {path} with {description} token: {reply:?}"
            );
            assert!(
                is_allowed || revision().await == before,
                "{method} {path} with {description} token wrote"
            );
        }
        if access != Open {
            api.request_with_token("unknown", method, &path, body)
                .await
                .assert_status_and_body(403, "ACL not found");
        }
    }
}
