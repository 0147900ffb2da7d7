//! Tests the details of the API that Consul's own clients, and tools built on them, rely on.

use std::{sync::Arc, time::Duration};

use meshpact::parts::MemoryStore;
use rustls::{ServerConfig, crypto::aws_lc_rs};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{harness::*, servers::start_three_servers, support::*};

/// Registers `fields` in the catalog, on the node `n`.
async fn register_on_node(api: &Api, mut fields: Value) {
    fields["Node"] = "n".into();
    fields["Address"] = "192.0.2.1".into();
    api.put("catalog/register", fields).await;
}

/// Returns the ID that the catalog has for `node`, and asserts that it is a UUID.
async fn node_id(api: &Api, node: &str) -> String {
    let path = format!("catalog/node/{node}");
    eventually(async || !api.get_json(&path).await.is_null()).await;
    let id = json_string(&api.get_json(&path).await["Node"]["ID"]);
    assert_eq!(uuid::Uuid::parse_str(&id).unwrap().to_string(), id);
    id
}

/// Starts a server that completes TLS handshakes, and returns its port.
async fn serve_tls() -> u16 {
    let (chain, key) = TestCa::root().sign(&params_with_uris(&["spiffe://test"]));
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            _ = tls.accept(socket).await;
        }
    });
    port
}

#[tokio::test]
async fn a_service_that_is_not_a_proxy_has_an_empty_proxy_object() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "web", "Port": 80, "Connect": {"Native": true}}))
        .await;
    for (path, pointer) in [
        ("health/service/web", "/Service/Proxy"),
        ("health/connect/web", "/Service/Proxy"),
        ("catalog/service/web", "/ServiceProxy"),
        ("catalog/connect/web", "/ServiceProxy"),
    ] {
        let proxy = api.list_field(path, pointer).await[0].take();
        assert!(proxy.is_object(), "{path}: {proxy}");
        assert_eq!(
            proxy["DestinationServiceName"].as_str().unwrap_or_default(),
            "",
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_sidecar_may_have_access_logs() {
    let api = Api::start("east").await;
    for (sent, stored) in [
        (json!({}), Value::Null),
        (json!({"Enabled": true}), json!({"Enabled": true})),
    ] {
        let proxy = json!({"AccessLogs": sent, "Upstreams": [{"DestinationName": "db", "LocalBindPort": free_port()}]});
        let sidecar = json!({"Port": free_port(), "Check": {"TTL": "1h"}, "Proxy": proxy});
        api.register(
            json!({"Name": "web", "Port": free_port(), "Connect": {"SidecarService": sidecar}}),
        )
        .await;
        let proxy = api.get_json("agent/service/web-sidecar-proxy").await["Proxy"].take();
        assert_eq!(proxy["Upstreams"][0]["DestinationName"], "db");
        assert_eq!(proxy["AccessLogs"], stored);
    }
}

#[tokio::test]
async fn the_version_is_consuls_with_ours_as_build_metadata() {
    let server = Api::start("east").await;
    let agent = server
        .start_agent(server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    let expected = concat!("1.16.4+meshpact.", env!("CARGO_PKG_VERSION"));
    for api in [&server, &agent] {
        assert_eq!(
            api.get_json("agent/self").await["Config"]["Version"],
            expected
        );
        assert_eq!(
            api.get_json("agent/version").await["HumanVersion"],
            expected
        );
    }
}

#[tokio::test]
async fn servers_and_agents_have_distinct_node_ids_that_survive_a_restart() {
    let server_store = MemoryStore::new();
    let agent_store = MemoryStore::new();
    let mut runs = Vec::new();
    for _ in 0..2 {
        let server = Api::start_on_store(server_store.clone(), "s1").await;
        let agent = server
            .start_agent(server.remote_builder(), &agent_store, "n1")
            .await;
        let ids = [node_id(&server, "s1").await, node_id(&server, "n1").await];
        assert_ne!(ids[0], ids[1]);
        for (api, id) in [&server, &agent].into_iter().zip(&ids) {
            assert_eq!(api.get_json("agent/self").await["Config"]["NodeID"], *id);
            api.register(json!({"Name": "web"})).await;
        }
        let listed = async || server.list_field("health/service/web", "/Node/ID").await;
        eventually(async || listed().await == json!([ids[1], ids[0]])).await;
        runs.push(ids);
        agent.server.shutdown(Duration::ZERO).await;
        server.server.shutdown(Duration::ZERO).await;
        server.cluster.shutdown(Duration::ZERO).await;
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test]
async fn a_missing_config_entry_is_reported_in_consuls_words() {
    let reply = Api::start("east")
        .await
        .get("config/exported-services/default")
        .await;
    assert_eq!(reply.status, 404);
    assert!(
        reply.text.starts_with("Config entry not found"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn a_config_entry_may_have_the_meta_that_kubernetes_writes() {
    let api = Api::start("east").await;
    let meta = json!({"consul.hashicorp.com/source-datacenter": "dc1"});
    api.put(
        "config",
        json!({"Kind": "service-defaults", "Name": "web", "Meta": meta}),
    )
    .await;
    assert_eq!(
        api.get_json("config/service-defaults/web").await["Meta"],
        meta
    );
}

#[tokio::test]
async fn get_or_empty_reads_a_missing_key_without_failing_the_transaction() {
    let api = Api::start("east").await;
    api.put("kv/present", json!("1")).await;
    let operations =
        ["present", "absent"].map(|key| json!({"KV": {"Verb": "get-or-empty", "Key": key}}));
    let results = api.put("txn", json!(operations)).await["Results"].take();
    assert_eq!(results[0]["KV"]["Value"], "MQ==");
    let absent = &results[1]["KV"];
    assert_eq!(
        json!([absent["Key"], absent["Value"], absent["ModifyIndex"]]),
        json!(["absent", null, 0])
    );
    assert_eq!(api.get("kv/absent").await.status, 404);
}

/// Go's locks monitor their key with such reads, and retry only after a 500.
#[tokio::test]
async fn a_consistent_key_read_fails_with_500_while_the_store_is_away() {
    let ([api, ..], stores) = start_three_servers().await;
    api.put("kv/lock", json!("1")).await;
    let blocking = format!(
        "kv/lock?consistent&index={}",
        api.get("kv/lock").await.index()
    );
    stores[0].set_reachable(false);
    for (path, status) in [
        (blocking.as_str(), 500),
        ("kv/lock?consistent", 500),
        ("kv/lock", 503),
        ("catalog/nodes?consistent", 503),
    ] {
        api.get(path)
            .await
            .assert_status_and_body(status, "cut off");
    }
}

#[tokio::test]
async fn a_catalog_check_keeps_its_definition_unless_that_is_empty() {
    let api = Api::start("east").await;
    let tcp = format!("127.0.0.1:{}", free_port());
    let definition = json!({"TCP": tcp, "Interval": "10s", "Timeout": "2s"});
    let zero_values = json!({"HTTP": "", "Header": null, "Interval": "0s", "TLSSkipVerify": false});
    for (sent, returned) in [(&definition, &definition), (&zero_values, &Value::Null)] {
        let check = json!({"Name": "up", "ServiceID": "db", "Definition": sent});
        register_on_node(&api, json!({"Service": {"Service": "db"}, "Check": check})).await;
        for (path, pointer) in [
            ("health/node/n", "/Definition"),
            ("health/checks/db", "/Definition"),
            ("health/service/db", "/Checks/0/Definition"),
        ] {
            assert_eq!(
                api.list_field(path, pointer).await,
                json!([returned]),
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn a_check_may_have_the_fields_that_go_clients_send() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "cart", "Namespace": "shop"}))
        .await;
    for (mut check, query, id) in [
        (
            json!({"ID": "a", "Namespace": "default", "Partition": "default"}),
            "",
            "a",
        ),
        (
            json!({"ID": "b", "Namespace": "shop", "ServiceID": "cart"}),
            "?ns=shop",
            "b",
        ),
        (json!({"ID": "c", "CheckID": "ignored"}), "", "c"),
        (json!({"ID": "", "CheckID": "d"}), "", "d"),
        (
            json!({"ID": "e", "OutputMaxSize": 4096, "TCPUseTLS": false}),
            "",
            "e",
        ),
    ] {
        check["Name"] = "up".into();
        check["TTL"] = "1h".into();
        api.put("agent/check/register", check.clone()).await;
        let checks = api.get_json(&format!("agent/checks{query}")).await;
        assert_eq!(checks[id]["Name"], "up", "{check}: {checks}");
        assert_eq!(checks["ignored"], Value::Null);
    }
}

#[tokio::test]
async fn a_check_field_that_cannot_be_honoured_is_refused() {
    let api = Api::start("east").await;
    for (field, value) in [
        ("OutputMaxSize", json!(10)),
        ("Partition", json!("retail")),
        ("Namespace", json!("shop")),
    ] {
        let check = json!({"Name": "up", "TTL": "1h", field: value});
        let reply = api
            .request("PUT", "agent/check/register?ns=other", check)
            .await;
        reply.assert_status_and_body(400, field);
    }
}

#[tokio::test]
async fn a_tcp_check_with_tls_passes_only_after_a_handshake() {
    let api = Api::start("east").await;
    let tls_port = serve_tls().await;
    for (id, port, skips_verification, status) in [
        ("tls", tls_port, true, "passing"),
        ("untrusted", tls_port, false, "critical"),
        ("plain", serve_plain_echo().await, true, "critical"),
    ] {
        let check = json!({
            "Name": id,
            "TCP": format!("127.0.0.1:{port}"),
            "TCPUseTLS": true,
            "TLSSkipVerify": skips_verification,
            "Interval": "1s",
            "Status": "warning",
        });
        api.put("agent/check/register", check).await;
        eventually(async || api.check_status(id).await != "warning").await;
        assert_eq!(api.check_status(id).await, status, "{id}");
    }
}

#[tokio::test]
async fn named_ports_are_kept_and_the_default_one_is_the_port() {
    let api = Api::start("east").await;
    let ports = json!([
        {"Name": "admin", "Port": 9090, "Default": false},
        {"Name": "http", "Port": 8080, "Default": true},
    ]);
    api.register(json!({"Name": "web", "Ports": ports})).await;
    register_on_node(&api, json!({"Service": {"Service": "db", "Ports": ports}})).await;
    for name in ["web", "db"] {
        let service = &api.get_json(&format!("health/service/{name}")).await[0]["Service"];
        assert_eq!(service["Port"], 8080, "{name}");
        assert_eq!(service["Ports"], ports, "{name}");
    }
}

#[tokio::test]
async fn an_intention_may_name_the_partition_that_it_is_written_to() {
    let api = Api::start("east").await;
    let create = async |partition: &str| {
        let intention = json!({
            "SourceName": "web", "DestinationName": "db", "DestinationPartition": partition, "Action": "allow",
        });
        api.request("POST", "connect/intentions", intention).await
    };
    create("retail")
        .await
        .assert_status_and_body(400, "DestinationPartition");
    create("default").await.json();
    assert_eq!(
        api.list_field("connect/intentions", "/SourceName").await,
        json!(["web"])
    );
}

#[tokio::test]
async fn an_intentions_entry_that_was_read_from_consul_can_be_written() {
    let api = Api::start("east").await;
    let source = json!({
        "Name": "web",
        "Action": "allow",
        "LegacyCreateTime": "2024-01-02T03:04:05Z",
        "LegacyUpdateTime": "2024-01-02T03:04:05Z",
    });
    api.put(
        "config",
        json!({"Kind": "service-intentions", "Name": "db", "Sources": [source]}),
    )
    .await;
    let verdict = api
        .get_json("connect/intentions/check?source=web&destination=db")
        .await;
    assert_eq!(verdict["Allowed"], true);
}

#[tokio::test]
async fn node_services_lists_the_services_of_a_node() {
    let api = Api::start("east").await;
    for name in ["db", "web"] {
        register_on_node(&api, json!({"Service": {"Service": name}})).await;
    }
    for (query, expected) in [("", &["db", "web"][..]), ("?filter=Service==web", &["web"])] {
        let node = api
            .get_json(&format!("catalog/node-services/n{query}"))
            .await;
        assert_eq!(node["Node"]["Address"], "192.0.2.1");
        let services = node["Services"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(services.iter().map(|it| json_string(&it["ID"]))),
            expected
        );
    }
    assert_eq!(
        api.get_json("catalog/node-services/absent").await,
        Value::Null
    );
}

#[tokio::test]
async fn autopilot_describes_the_running_servers() {
    let ([api, _b, _c], _) = start_three_servers().await;
    let health = async || api.get_json("operator/autopilot/health").await;
    eventually(async || health().await["FailureTolerance"] == 2).await;
    let health = health().await;
    assert_eq!(health["Healthy"], true);
    let servers = health["Servers"].as_array().unwrap();
    let mut roles = Vec::from_iter(
        servers
            .iter()
            .map(|it| format!("{} {}", json_string(&it["Name"]), it["Leader"])),
    );
    roles.sort();
    assert_eq!(roles, ["a true", "b false", "c false"]);

    let state = api.get_json("operator/autopilot/state").await;
    assert_eq!(state["Healthy"], true);
    assert_eq!(state["Voters"].as_array().unwrap().len(), 3);
    let leader = &state["Servers"][json_string(&state["Leader"])];
    assert_eq!(leader["Name"], "a");
    assert_eq!(leader["Status"], "leader");
}

#[tokio::test]
async fn the_built_in_ca_is_described_as_consuls_provider() {
    let ca = Api::start("east")
        .await
        .get_json("connect/ca/configuration")
        .await;
    assert_eq!(ca["Provider"], "consul");
    assert_eq!(
        ca["Config"],
        json!({"LeafCertTTL": "259200s", "RootCertTTL": "315360000s"})
    );
}

#[tokio::test]
async fn a_single_server_has_a_passing_serf_health_check() {
    let api = Api::start_on_store(MemoryStore::new(), "s1").await;
    for (pointer, expected) in [("/CheckID", "serfHealth"), ("/Status", "passing")] {
        assert_eq!(
            api.list_field("health/node/s1", pointer).await,
            json!([expected])
        );
    }
}

#[tokio::test]
async fn a_registration_needs_no_address_if_it_skips_the_node_update() {
    let api = Api::start("east").await;
    register_on_node(&api, json!({})).await;
    for (node, address) in [("n", "192.0.2.1"), ("new", "")] {
        let mut registration = json!({"Node": node, "Service": {"Service": node}});
        let reply = api
            .request("PUT", "catalog/register", registration.clone())
            .await;
        reply.assert_status_and_body(400, "Address");
        registration["SkipNodeUpdate"] = true.into();
        api.put("catalog/register", registration).await;
        let path = format!("catalog/service/{node}");
        assert_eq!(api.list_field(&path, "/Address").await, json!([address]));
    }
}
