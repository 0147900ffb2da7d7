//! Tests ACL rules, policies and tokens, and what happens when they change.

use std::time::Duration;

use meshpact::{Cluster, Server, parts::MemoryStore};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn start_with_acls() -> Api {
    Api::start_with_acls(cluster_builder("east")).await
}

/// Returns what `token` may do with each key: `rw`, `r` or an empty string.
async fn key_permissions(api: &Api, token: &str, keys: &[&str]) -> Vec<String> {
    let mut levels = Vec::new();
    for key in keys {
        let is_allowed = async |method| {
            api.request_with_token(token, method, &format!("kv/{key}"), Value::Null)
                .await
                .status
                != 403
        };
        let read = if is_allowed("GET").await { "r" } else { "" };
        let write = if is_allowed("PUT").await { "w" } else { "" };
        levels.push([read, write].concat());
    }
    levels
}

/// Tries to register `service` with `token`, and returns whether the ACLs allowed it.
async fn can_register(api: &Api, token: &str, service: Value) -> bool {
    let reply = api
        .request_with_token(token, "PUT", "agent/service/register", service)
        .await;
    assert!([200, 403].contains(&reply.status), "{reply:?}");
    reply.status == 200
}

#[tokio::test]
async fn policies_are_merged_and_an_exact_rule_wins_over_the_longest_prefix() {
    let api = start_with_acls().await;
    let hcl = r#"key_prefix "a/" { policy = "read" }  key_prefix "a/b/" { policy = "deny" }
        key "a/b/c" { policy = "write" }  key "m" { policy = "write" }  key "n" { policy = "read" }"#;
    let json = r#"{"key": [{"m": [{"policy": "deny"}]}, {"n": {"policy": "write"}}],
        "key_prefix": {"a/b/d": {"policy": "list"}}}"#;
    let token = api
        .create_token_with_rules("default", &[hcl, json, "# nothing yet", ""])
        .await;
    let keys = [
        "a/x", "a/b/x", "a/b/c", "a/b/cc", "a/b/d/e", "m", "n", "A/x", "z",
    ];
    assert_eq!(
        key_permissions(&api, &token, &keys).await,
        ["r", "", "rw", "", "r", "", "rw", "", ""]
    );
    api.put("kv/a/b/x", json!("hidden")).await;
    assert_eq!(
        api.request_with_token(&token, "GET", "kv/a/?keys", Value::Null)
            .await
            .json(),
        json!(["a/b/c"])
    );
    assert_eq!(
        api.request_with_token(&token, "GET", "kv/a/b/x?recurse", Value::Null)
            .await
            .status,
        404
    );
}

#[tokio::test]
async fn deleting_a_prefix_needs_write_access_to_every_key_under_it() {
    let api = start_with_acls().await;
    let token = api
        .create_token_with_rules(
            "default",
            &[r#"key_prefix "a" { policy = "write" }  key "a/kept" { policy = "read" }"#],
        )
        .await;
    api.request_with_token(&token, "DELETE", "kv/a/?recurse", Value::Null)
        .await
        .assert_status_and_body(403, "all under");
    let delete_tree = json!([{"KV": {"Verb": "delete-tree", "Key": "a/"}}]);
    api.request_with_token(&token, "PUT", "txn", delete_tree)
        .await
        .assert_status_and_body(409, "Permission denied");
    api.request_with_token(&token, "DELETE", "kv/a/other?recurse", Value::Null)
        .await
        .assert_status_and_body(200, "true");
}

#[tokio::test]
async fn invalid_policies_and_tokens_are_refused_with_the_cause() {
    let api = start_with_acls().await;
    for (rules, message) in [
        (r#"servce "db" { policy = "deny" }"#, "did you mean service"),
        (r#"key "a" { policy = "admin" }"#, "policy"),
        (r#"service "a" { policy = "list" }"#, "only keys"),
        ("key \"a\" {\n policy = }", "line 2"),
        (r#"key "a" { policy = "deny" }  key_prefix "b""#, "line 1"),
        (r#"key_prefix "a/*" { policy = "deny" }"#, "no wildcard"),
        (r#"key_prefix "/a" { policy = "deny" }"#, "leading /"),
        (r#"mesh { policy = "write" }"#, "takes no block"),
        (r#"key = "read""#, "expected a block"),
        (r#"namespace "a" { operator = "write" }"#, "whole partition"),
    ] {
        api.request("PUT", "acl/policy", json!({"Name": "p", "Rules": rules}))
            .await
            .assert_status_and_body(400, message);
    }
    let cross_partition_policy =
        json!({"Name": "p", "Rules": r#"partition_prefix "" { acl = "write" }"#});
    api.request("PUT", "acl/policy?partition=retail", cross_partition_policy)
        .await
        .assert_status_and_body(400, "default partition");
    api.request("PUT", "acl/policy", json!({"Name": "a b"}))
        .await
        .assert_status_and_body(400, "Name");
    api.request("PUT", "acl/policy", json!({"Name": "Global-Management"}))
        .await
        .assert_status_and_body(409, "already exists");
    api.request("PUT", "acl/token", json!({"Policies": [{"Name": "none"}]}))
        .await
        .assert_status_and_body(400, "no policy");
    api.request("PUT", "acl/token", json!({"SecretID": api.admin_token}))
        .await
        .assert_status_and_body(409, "in use");
    api.request("PUT", "acl/token", json!({"SecretID": "short"}))
        .await
        .assert_status_and_body(400, "UUID");
    api.request("PUT", "acl/bootstrap", Value::Null)
        .await
        .assert_status_and_body(403, "ACL bootstrap no longer allowed");
    for built_in in [
        "policy/00000000-0000-0000-0000-000000000001",
        "token/00000000-0000-0000-0000-000000000002",
    ] {
        api.request("DELETE", &format!("acl/{built_in}"), Value::Null)
            .await
            .assert_status_and_body(400, "built in");
    }
    assert_eq!(
        api.list_field("acl/policies", "/Name").await,
        json!(["global-management"])
    );
    Api::start("west")
        .await
        .get("acl/tokens")
        .await
        .assert_status_and_body(401, "ACL support disabled");
}

#[tokio::test]
async fn a_secret_is_shown_only_to_acl_writers_and_to_the_tokens_own_holder() {
    let api = start_with_acls().await;
    let reader = api
        .create_token_with_rules("default", &[r#"acl = "read""#])
        .await;
    let admin_token_path = format!(
        "acl/token/{}",
        json_string(&api.get_json("acl/token/self").await["AccessorID"])
    );
    assert_eq!(
        api.get_json(&admin_token_path).await["SecretID"],
        *api.admin_token
    );
    assert_eq!(
        api.request_with_token(&reader, "GET", &admin_token_path, Value::Null)
            .await
            .json()["SecretID"],
        "<hidden>"
    );
    assert_eq!(
        api.list_field("acl/tokens", "/SecretID").await,
        json!([null, null, null])
    );
    api.put("agent/token/default", json!({"Token": reader}))
        .await;
    assert_eq!(
        api.request_with_token("", "GET", "acl/token/self", Value::Null)
            .await
            .json()["SecretID"],
        "<hidden>"
    );
    api.request_with_token("", "GET", "acl/tokens", Value::Null)
        .await
        .json();
    api.request_with_token("anonymous", "GET", "acl/tokens", Value::Null)
        .await
        .assert_status_and_body(403, "acl:read");
    api.request("PUT", "agent/token/default", json!({"Token": "typo"}))
        .await
        .assert_status_and_body(400, "not the secret");
}

#[tokio::test]
async fn the_token_is_taken_from_the_query_then_x_consul_token_then_authorization() {
    let api = start_with_acls().await;
    let admin = api.admin_token.as_str();
    let bearer = format!("Bearer {}", api.admin_token);
    for (query, headers, status) in [
        (admin, vec![("x-consul-token", "wrong")], 200),
        (
            "",
            vec![("x-consul-token", "wrong"), ("authorization", &bearer)],
            403,
        ),
        ("", vec![("authorization", &bearer)], 200),
    ] {
        let reply = send_request(
            api.address(),
            "GET",
            &format!("acl/tokens?token={query}"),
            &headers,
            String::new(),
        )
        .await;
        assert_eq!(reply.status, status, "{headers:?}");
    }
}

#[tokio::test]
async fn deleting_a_policy_applies_to_a_blocking_query_in_progress() {
    let api = start_with_acls().await;
    let policy = api
        .put(
            "acl/policy",
            json!({"Name": "p", "Rules": r#"key_prefix "" { policy = "read" }"#}),
        )
        .await;
    api.put(
        "acl/role",
        json!({"Name": "r", "Policies": [{"Name": "p"}]}),
    )
    .await;
    let token = api
        .create_token("default", json!({"Roles": [{"Name": "r"}]}))
        .await;
    api.put("kv/a", json!("old")).await;
    let blocking_path = format!(
        "kv/a?index={}",
        api.request_with_token(&token, "GET", "kv/a", Value::Null)
            .await
            .index()
    );
    let (reply, ()) = tokio::join!(
        api.request_with_token(&token, "GET", &blocking_path, Value::Null),
        async {
            // This short query gives the other query time to start blocking.
            api.get(&format!("{blocking_path}&wait=50ms")).await;
            api.request(
                "DELETE",
                &format!("acl/policy/{}", json_string(&policy["ID"])),
                Value::Null,
            )
            .await
            .json();
            api.put("kv/a", json!("new")).await;
        }
    );
    reply.assert_status_and_body(403, "key:read");
    assert_eq!(
        api.get_json("acl/role/name/r").await["Policies"],
        Value::Null
    );
}

#[tokio::test]
async fn a_token_expires() {
    let api = start_with_acls().await;
    let token = api
        .create_token("default", json!({"ExpirationTTL": "1h"}))
        .await;
    api.request_with_token(&token, "GET", "acl/token/self", Value::Null)
        .await
        .json();
    Clock::pause().advance(Duration::from_secs(3601)).await;
    tokio::time::resume();
    api.request_with_token(&token, "GET", "acl/token/self", Value::Null)
        .await
        .assert_status_and_body(403, "ACL not found");
    assert_eq!(
        api.get_json("acl/tokens").await.as_array().unwrap().len(),
        2
    );
}

#[tokio::test]
async fn a_service_cannot_take_over_another() {
    let api = start_with_acls().await;
    api.register(json!({"Name": "db", "Check": {"TTL": "1h"}}))
        .await;
    let web_token = api
        .create_token_with_rules("default", &[r#"service "web" { policy = "write" }"#])
        .await;
    assert!(can_register(&api, &web_token, json!({"Name": "web"})).await);
    for takeover in [
        json!({"Name": "web", "ID": "db"}),
        json!({"Name": "web", "Connect": {"SidecarService": {"Port": 1}}}),
        json!({
            "Name": "web",
            "Kind": "connect-proxy",
            "Port": 1,
            "Proxy": {"DestinationServiceName": "db"},
        }),
        json!({"Name": "web", "Kind": "mesh-gateway", "Port": 1}),
        json!({"Name": "web", "Partition": "retail"}),
        json!({"Name": "web", "Namespace": "team"}),
        json!({"Name": "web", "Check": {"AliasNode": "other"}}),
        json!({"Name": "web", "Check": {"AliasService": "db"}}),
    ] {
        assert!(
            !can_register(&api, &web_token, takeover.clone()).await,
            "{takeover}"
        );
    }
    let on_server_node = |fields: Value| {
        let mut body = json!({"Node": "east-server", "SkipNodeUpdate": true});
        body.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        body
    };
    for (path, body) in [
        ("agent/service/deregister/db", Value::Null),
        ("agent/check/pass/service:db", Value::Null),
        (
            "agent/check/register",
            json!({"Name": "c", "TTL": "1h", "ServiceID": "db"}),
        ),
        (
            "catalog/register",
            on_server_node(json!({"Service": {"Service": "web", "ID": "db"}})),
        ),
        (
            "catalog/register",
            on_server_node(json!({"Service": {"Service": "web"}, "Check": {"Name": "node-check"}})),
        ),
        (
            "catalog/register",
            json!({"Node": "east-server", "Address": "127.0.0.9", "Service": {"Service": "web"}}),
        ),
        (
            "catalog/register",
            on_server_node(json!({
                "Service": {"Service": "web"},
                "Check": {"CheckID": "service:db", "ServiceID": "web"},
            })),
        ),
        (
            "catalog/deregister",
            on_server_node(json!({"CheckID": "service:db"})),
        ),
        (
            "config",
            json!({
                "Kind": "service-intentions",
                "Name": "web",
                "Sources": [{"Name": "a", "Action": "allow"}],
            }),
        ),
        (
            "config",
            json!({"Kind": "service-defaults", "Name": "web", "Partition": "retail"}),
        ),
    ] {
        api.request_with_token(&web_token, "PUT", path, body)
            .await
            .assert_status_and_body(403, "Permission denied");
    }
    api.request_with_token(
        &web_token,
        "PUT",
        "catalog/register",
        on_server_node(json!({"Service": {"Service": "web", "ID": "web-2"}})),
    )
    .await
    .json();
    assert_eq!(
        api.request_with_token(&web_token, "GET", "catalog/services", Value::Null)
            .await
            .json(),
        json!({"web": []})
    );
    assert_eq!(
        api.request_with_token(&web_token, "GET", "health/service/web", Value::Null)
            .await
            .json(),
        json!([])
    );
}

#[tokio::test]
async fn changing_the_case_of_a_name_neither_bypasses_a_deny_nor_gains_an_identity() {
    let api = start_with_acls().await;
    let all_but_db_token = api
        .create_token_with_rules(
            "default",
            &[r#"service_prefix "" { policy = "write" }  service "db" { policy = "deny" }"#],
        )
        .await;
    assert!(!can_register(&api, &all_but_db_token, json!({"Name": "DB"})).await);
    let web_token = api
        .create_token(
            "default",
            json!({"ServiceIdentities": [{"ServiceName": "web"}]}),
        )
        .await;
    for (name, status) in [("web", 200), ("Web", 403), ("db", 403)] {
        let reply = api
            .request_with_token(
                &web_token,
                "GET",
                &format!("agent/connect/ca/leaf/{name}"),
                Value::Null,
            )
            .await;
        assert_eq!(reply.status, status, "{name}");
    }
}

#[tokio::test]
async fn a_wildcard_intention_needs_write_on_every_service_and_is_visible_to_each() {
    let api = start_with_acls().await;
    let rules = r#"service_prefix "" { policy = "read"  intentions = "write" }  service "db" { policy = "read" }"#;
    let all_but_db_token = api.create_token_with_rules("default", &[rules]).await;
    let deny = json!({"Action": "deny"});
    let exact_path =
        |destination| format!("connect/intentions/exact?source=*&destination={destination}");
    api.request_with_token(&all_but_db_token, "PUT", &exact_path("api"), deny.clone())
        .await
        .json();
    for destination in ["*", "db"] {
        api.request_with_token(
            &all_but_db_token,
            "PUT",
            &exact_path(destination),
            deny.clone(),
        )
        .await
        .assert_status_and_body(403, "intentions:write");
        api.put(&exact_path(destination), deny.clone()).await;
        let id_path = format!(
            "connect/intentions/{}",
            json_string(&api.get_json(&exact_path(destination)).await["ID"])
        );
        api.request_with_token(&all_but_db_token, "DELETE", &id_path, Value::Null)
            .await
            .assert_status_and_body(403, "intentions:write");
    }
    let web_token = api
        .create_token_with_rules("default", &[r#"service "web" { policy = "write" }"#])
        .await;
    let matches = api
        .request_with_token(
            &web_token,
            "GET",
            "connect/intentions/match?by=destination&name=web",
            Value::Null,
        )
        .await;
    assert_eq!(matches.json()["web"][0]["DestinationName"], "*");
}

#[tokio::test]
async fn a_partitions_management_token_manages_only_that_partition() {
    let api = start_with_acls().await;
    let owner = api
        .create_token(
            "retail",
            json!({"Policies": [{"Name": "global-management"}]}),
        )
        .await;
    let request_as_owner =
        async |method, path: &str, body| api.request_with_token(&owner, method, path, body).await;
    request_as_owner(
        "POST",
        "peering/token",
        json!({"PeerName": "west", "Partition": "retail"}),
    )
    .await
    .json();
    request_as_owner(
        "POST",
        "peering/token",
        json!({"PeerName": "west", "Partition": "bank"}),
    )
    .await
    .assert_status_and_body(403, "belongs to retail");
    assert_eq!(
        request_as_owner("GET", "peerings?partition=retail", Value::Null)
            .await
            .json()[0]["Name"],
        "west"
    );
    request_as_owner(
        "PUT",
        "agent/token/default?partition=retail",
        json!({"Token": owner}),
    )
    .await
    .assert_status_and_body(403, "agent:write");
    request_as_owner(
        "PUT",
        "acl/token?partition=retail",
        json!({"Partition": "bank"}),
    )
    .await
    .assert_status_and_body(400, "Partition");
    let admin_accessor = json_string(&api.get_json("acl/token/self").await["AccessorID"]);
    request_as_owner(
        "GET",
        &format!("acl/token/{admin_accessor}?partition=retail"),
        Value::Null,
    )
    .await
    .assert_status_and_body(403, "ACL not found");
    request_as_owner(
        "DELETE",
        &format!("acl/token/{admin_accessor}?partition=retail"),
        Value::Null,
    )
    .await;
    assert_eq!(
        api.get_json("acl/tokens?partition=retail")
            .await
            .as_array()
            .unwrap()
            .len(),
        1
    );

    let rules = r#"partition "retail" { namespace "Team" { key_prefix "" { policy = "write" } } }"#;
    let cross_partition_token = api.create_token_with_rules("default", &[rules]).await;
    let keys = [
        "a?partition=retail&ns=team",
        "a?partition=retail",
        "a?ns=team",
    ];
    assert_eq!(
        key_permissions(&api, &cross_partition_token, &keys).await,
        ["rw", "", ""]
    );
    api.put(
        "config?partition=retail",
        json!({"Kind": "service-defaults", "Name": "a"}),
    )
    .await;
    assert_eq!(
        api.request_with_token(
            &cross_partition_token,
            "GET",
            "meshpact/partitions",
            Value::Null
        )
        .await
        .json(),
        json!([])
    );
    assert_eq!(api.get_json("meshpact/partitions").await, json!(["retail"]));
}

#[tokio::test]
async fn a_reset_index_allows_one_more_bootstrap() {
    let cluster = Cluster::builder("east")
        .store(MemoryStore::new())
        .start()
        .await
        .unwrap();
    let bootstrap = async |server: &Server| {
        send_request(
            server.local_addr(),
            "PUT",
            "acl/bootstrap",
            &[],
            String::new(),
        )
        .await
    };
    let first = Server::builder(&cluster)
        .acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    bootstrap(&first).await.json();
    // The refusal of a second bootstrap ends with the reset index, before a closing parenthesis.
    let index = bootstrap(&first)
        .await
        .text
        .rsplit(' ')
        .next()
        .unwrap()
        .trim_end_matches(')')
        .parse()
        .unwrap();
    let second = Server::builder(&cluster)
        .acl_reset(index)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    bootstrap(&second).await.json();
    bootstrap(&second)
        .await
        .assert_status_and_body(403, "no longer allowed");
}

#[tokio::test]
async fn a_cluster_with_acls_is_not_served_without_them_by_accident() {
    let api = start_with_acls().await;
    let error = assert_error(
        Server::builder(&api.cluster).bind("127.0.0.1:0").await,
        meshpact::ErrorKind::Denied,
        "this cluster has ACLs",
    );
    assert_eq!(error.setting(), Some("acl"));
    let without_acls = Server::builder(&api.cluster)
        .insecure_without_acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    send_request(without_acls.local_addr(), "PUT", "kv/a", &[], String::new())
        .await
        .assert_status_and_body(200, "true");
}

#[tokio::test]
async fn the_index_rises_even_when_a_token_regains_its_earlier_permissions() {
    let api = start_with_acls().await;
    let policy_path = format!(
        "acl/policy/{}",
        json_string(&api.put("acl/policy", json!({"Name": "p"})).await["ID"])
    );
    let token = api
        .create_token("default", json!({"Policies": [{"Name": "p"}]}))
        .await;
    let mut index = 0;
    api.put(
        "txn",
        json!([{"KV": {"Verb": "set", "Key": "a"}}, {"KV": {"Verb": "set", "Key": "b"}}]),
    )
    .await;
    for key in ["a", "b", "a"] {
        api.put(
            &policy_path,
            json!({"Name": "p", "Rules": format!(r#"key "{key}" {{ policy = "read" }}"#)}),
        )
        .await;
        let reply = api
            .request_with_token(
                &token,
                "GET",
                &format!("kv/?keys&index={index}"),
                Value::Null,
            )
            .await;
        assert_eq!(reply.json(), json!([key]));
        index = reply.index();
    }
    let tree = api
        .request_with_token(&token, "PUT", "txn", json!([{"KV": {"Verb": "get-tree"}}]))
        .await
        .json();
    assert_eq!(tree["Results"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn acl_and_agent_rules_in_a_namespace_block_apply_only_if_it_covers_the_default_namespace() {
    let api = start_with_acls().await;
    for (block, status) in [
        (r#"namespace "default""#, 200),
        (r#"namespace_prefix """#, 200),
        (r#"namespace "team""#, 403),
    ] {
        let rules = format!(r#"{block} {{ acl = "read"  agent_prefix "" {{ policy = "read" }} }}"#);
        let token = api.create_token_with_rules("default", &[&rules]).await;
        for path in ["acl/tokens", "agent/self"] {
            let reply = api
                .request_with_token(&token, "GET", path, Value::Null)
                .await;
            assert_eq!(reply.status, status, "{block}: {path}");
        }
    }
}
