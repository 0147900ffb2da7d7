//! Tests config entries that Consul accepts, but that use features which meshpact lacks.

use axum::Router;
use meshpact::{
    ErrorKind,
    model::{
        ConfigKey, ConfigKind,
        policy::{ServiceDefaults, ServiceResolver},
    },
};
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    ca::Ca,
    peers::{Role, peering},
    support::*,
};

fn kubernetes_meta() -> Value {
    json!({"consul.hashicorp.com/source-datacenter": "dc1", "external-source": "kubernetes"})
}

fn jwt_requirement() -> Value {
    json!({"Providers": [{"Name": "login"}]})
}

#[tokio::test]
async fn calls_pass_despite_an_entry_that_does_not_change_their_meaning() {
    let meta = kubernetes_meta();
    let failover = json!({"*": {"Datacenters": ["dc2"]}});
    for entry in [
        json!({"Kind": "service-defaults", "Name": "other", "Meta": meta}),
        json!({"Kind": "service-resolver", "Name": "db", "Meta": meta}),
        json!({"Kind": "mesh", "Meta": meta}),
        json!({"Kind": "service-defaults", "Name": "other", "Protocol": "https"}),
        json!({"Kind": "service-defaults", "Name": "db", "Protocol": "https"}),
        json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "https"}}),
        json!({"Kind": "service-resolver", "Name": "db", "Failover": failover}),
        json!({"Kind": "service-resolver", "Name": "db", "LoadBalancer": {"Policy": "maglev"}}),
        json!({"Kind": "service-defaults", "Name": "a/b", "Protocol": "http"}),
    ] {
        let agent = Agent::start().await;
        agent.set_entry(entry.clone());
        let remote = agent.remote().await;
        agent.set_instance("db", echo_service(&remote, "db").await);
        let web = workload(&remote, "web").await;
        assert!(can_call(&web, "db").await, "{entry}");
    }
}

#[tokio::test]
async fn an_entry_from_kubernetes_keeps_its_meta() {
    let agent = Agent::start().await;
    agent.set_entry(json!({"Kind": "service-defaults", "Name": "db", "Meta": kubernetes_meta()}));
    let remote = agent.remote().await;
    let entries = remote.config().list(ConfigKind::ServiceDefaults).await;
    assert_eq!(json!(*entries.unwrap().get())[0]["Meta"], kubernetes_meta());
}

#[tokio::test]
async fn an_export_of_a_sidecar_or_of_consul_leaves_the_other_exports_in_force() {
    let agent = Agent::start().await;
    let far = Ca::new("far");
    agent.set("peerings", json!([peering(&far, Role::Dialer, 1).await]));
    let services = ["x-sidecar-proxy", "api", "consul"]
        .map(|name| json!({"Name": name, "Consumers": [{"Peer": "far"}]}));
    agent.set_entry(json!({"Kind": "exported-services", "Name": "default", "Services": services}));
    let remote = agent.remote().await;
    for (service, is_exported) in [("api", true), ("x", false)] {
        let address = echo_service(&remote, service).await;
        assert_eq!(
            far.call("web", address).await.is_some(),
            is_exported,
            "{service}"
        );
    }
}

#[tokio::test]
async fn an_unusable_router_fails_only_the_calls_to_its_own_service() {
    let agent = Agent::start().await;
    agent.set_entry(
        json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}}),
    );
    // Go's regular expressions can quote text with `\Q`, and Rust's cannot.
    for (service, regex) in [("broken", r"\Q/v1\E"), ("routed", "/v1")] {
        let route =
            json!({"Match": {"HTTP": {"PathRegex": regex}}, "Destination": {"Service": "api"}});
        agent.set_entry(json!({"Kind": "service-router", "Name": service, "Routes": [route]}));
    }
    let remote = agent.remote().await;
    for service in ["api", "broken"] {
        let router = Router::new().fallback(async move || service);
        agent.set_instance(service, http_service(&remote, service, router).await);
    }
    let web = workload(&remote, "web").await;

    assert_eq!(get(&web, "routed", "/v1").await, (200, "api".into()));
    let call = with_timeout(web.http_client().get("broken", "/v1")).await;
    assert_error(call, ErrorKind::Unsupported, "PathRegex");
}

#[tokio::test]
async fn an_intention_that_requires_a_jwt_is_a_deny() {
    let permission =
        json!({"Action": "allow", "HTTP": {"PathPrefix": "/"}, "JWT": jwt_requirement()});
    for mut entry in [
        json!({"JWT": jwt_requirement(), "Sources": [{"Name": "web", "Action": "allow"}]}),
        json!({"Sources": [{"Name": "web", "Permissions": [permission]}]}),
    ] {
        entry["Kind"] = "service-intentions".into();
        entry["Name"] = "api".into();
        let agent = Agent::start().await;
        agent.set_entry(entry.clone());
        let remote = agent.remote().await;
        let api = echo_service(&remote, "api").await;
        assert!(agent.ca.call("web", api).await.is_none(), "{entry}");

        let key = ConfigKey::new(ConfigKind::ServiceIntentions, "api").unwrap();
        let read = json!(*remote.config().get(key).await.unwrap().get());
        let source = &read["Sources"][0];
        assert_eq!(source["Action"], "deny", "{entry}");
        assert_eq!(source["Permissions"], Value::Null, "{entry}");
    }
}

#[tokio::test]
async fn an_envoy_extension_that_may_reject_callers_denies_them_all() {
    let authz = json!({"Name": "builtin/ext-authz", "Arguments": {"ProxyType": "connect-proxy"}});
    let lua = |listener: &str| json!({"Name": "builtin/lua", "Arguments": {"Listener": listener}});
    let with_type =
        |name: &str, side: &str| json!({"Name": name, "Arguments": {"ListenerType": side}});
    for (kind, name, extension, is_allowed) in [
        ("service-defaults", "api", authz.clone(), false),
        ("proxy-defaults", "global", authz.clone(), false),
        ("service-defaults", "other", authz, true),
        ("service-defaults", "api", lua("inbound"), false),
        ("service-defaults", "api", lua("outbound"), true),
        (
            "service-defaults",
            "api",
            with_type("builtin/wasm", "inbound"),
            false,
        ),
        (
            "service-defaults",
            "api",
            with_type("builtin/wasm", "outbound"),
            true,
        ),
        // Consul ignores this argument for these two extensions.
        (
            "service-defaults",
            "api",
            with_type("builtin/lua", "outbound"),
            false,
        ),
        (
            "service-defaults",
            "api",
            with_type("builtin/ext-authz", "outbound"),
            false,
        ),
    ] {
        let agent = Agent::start().await;
        let entry = json!({"Kind": kind, "Name": name, "EnvoyExtensions": [extension]});
        agent.set_entry(entry.clone());
        let api = echo_service(&*agent.remote().await, "api").await;
        assert_eq!(
            agent.ca.call("web", api).await.is_some(),
            is_allowed,
            "{entry}"
        );
    }
}

#[tokio::test]
async fn a_new_authorization_extension_closes_open_connections() {
    let agent = Agent::start().await;
    let api = echo_service(&*agent.remote().await, "api").await;
    let mut connection = agent.ca.call("web", api).await.unwrap();
    let extensions = json!([{"Name": "builtin/ext-authz"}]);
    agent.set_entry(
        json!({"Kind": "service-defaults", "Name": "api", "EnvoyExtensions": extensions}),
    );
    assert_closes_promptly(&mut connection).await;
}

#[tokio::test]
async fn an_entry_that_is_only_partly_understood_cannot_be_edited() {
    let agent = Agent::start().await;
    let sources = json!([{"Name": "web", "Action": "allow"}]);
    agent.set_entry(json!({
        "Kind": "service-intentions", "Name": "api", "Sources": sources, "JWT": jwt_requirement(),
    }));
    agent.set_entry(json!({"Kind": "service-defaults", "Name": "api", "Protocol": "https"}));
    let redirect = json!({"Service": "db", "Datacenter": "dc1"});
    agent.set_entry(json!({"Kind": "service-resolver", "Name": "api", "Redirect": redirect}));
    let remote = agent.remote().await;

    let allowed = remote.intentions().allow("other", "api").await;
    assert_error(allowed, ErrorKind::Unsupported, "without losing JWT");
    let updated = remote
        .config()
        .update(ServiceDefaults::new("api"), |it| it)
        .await;
    assert_error(updated, ErrorKind::Unsupported, "without losing Protocol");
    let updated = remote
        .config()
        .update(ServiceResolver::new("api"), |it| it)
        .await;
    assert_error(updated, ErrorKind::Unsupported, "Redirect.Datacenter");
    assert_eq!(agent.requests("PUT /v1/config"), [""; 0]);

    remote.intentions().allow("other", "db").await.unwrap();
    assert_eq!(agent.requests("PUT /v1/config").len(), 1);
}
