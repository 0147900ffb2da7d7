//! Tests workloads and gateways whose tokens have only the permissions that the documentation
//! recommends.

use meshpact::{Consumer, ErrorKind, Gateway, Remote, Source, Target};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Connects a client whose token has only the service identity of `service`.
async fn connect_as_service(api: &Api, partition: &str, service: &str) -> Remote {
    let token = api
        .create_token(
            partition,
            json!({"ServiceIdentities": [{"ServiceName": service}]}),
        )
        .await;
    api.remote_with_token(&token, partition).await
}

/// Connects a client whose token has only the permissions of a mesh gateway.
async fn connect_as_gateway(api: &Api, partition: &str) -> Remote {
    let policy = json!({"Name": "gateway", "Rules": r#"mesh = "write"  peering = "read""#});
    api.put(&format!("acl/policy?partition={partition}"), policy)
        .await;
    let token = json!({
        "Policies": [{"Name": "gateway"}],
        "ServiceIdentities": [{"ServiceName": "mesh-gateway"}],
    });
    api.remote_with_token(&api.create_token(partition, token).await, partition)
        .await
}

/// Starts a mesh gateway in `partition`, with a token of its own.
async fn start_gateway(api: &Api, partition: &str) -> Gateway {
    let remote = connect_as_gateway(api, partition).await;
    Gateway::builder(&remote).bind("127.0.0.1:0").await.unwrap()
}

#[tokio::test]
async fn services_call_across_peers_and_imports_are_filtered() {
    let east = Api::start_with_acls(cluster_builder("east")).await;
    let west = Api::start_with_acls(cluster_builder("west")).await;
    let _gateway = start_gateway(&east, "default").await;
    peer(&east.cluster, &west.cluster).await;
    export_and_allow(&east.cluster, "api", "west").await;
    let api = connect_as_service(&east, "default", "api").await;
    let web = connect_as_service(&west, "default", "web").await;
    echo_service(&api, "api").await;
    let caller = workload(&web, "web").await;
    eventually(async || can_call(&caller, Target::peer("east", "api")).await).await;
    assert_error(
        web.workload("api").await,
        ErrorKind::Denied,
        "service:write",
    );

    let read_all = r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }"#;
    let read_local_api = r#"service "api" { policy = "read" }  node_prefix "" { policy = "read" }"#;
    for (rules, is_visible) in [(read_all, true), (read_local_api, false), ("", false)] {
        let token = west.create_token_with_rules("default", &[rules]).await;
        for route in [
            "health/service/api",
            "health/connect/api",
            "catalog/services",
            "meshpact/services",
        ] {
            let reply = west
                .request_with_token(&token, "GET", &format!("{route}?peer=east"), Value::Null)
                .await;
            assert_eq!(
                reply.json().to_string().contains("api"),
                is_visible,
                "{route} under {rules}"
            );
        }
    }
}

#[tokio::test]
async fn a_workload_sees_only_the_services_that_another_partition_exports_to_it() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let stock = connect_as_service(&api, "retail", "stock").await;
    let web = connect_as_service(&api, "bank", "web").await;
    echo_service(&stock, "stock").await;
    api.put(
        "agent/service/register?partition=retail",
        json!({"Name": "ledger"}),
    )
    .await;
    let caller = workload(&web, "web").await;
    let target = Target::from("stock").partition("retail");
    let mut visible_services = web
        .partition("retail")
        .unwrap()
        .catalog()
        .services()
        .await
        .unwrap();
    assert!(visible_services.get().is_empty());

    let retail = api.cluster.partition("retail").unwrap();
    retail
        .exports()
        .add("stock", Consumer::partition("bank"))
        .await
        .unwrap();
    retail
        .intentions()
        .allow(Source::from("web").partition("bank"), "stock")
        .await
        .unwrap();
    eventually(async || can_call(&caller, target.clone()).await).await;
    let names = with_timeout(visible_services.wait_for(|names| !names.is_empty())).await;
    assert_eq!(
        names
            .iter()
            .map(|key| key.name.as_str())
            .collect::<Vec<_>>(),
        ["stock"]
    );
}

#[tokio::test]
async fn a_sidecar_finds_its_address_with_its_services_token() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let sidecar = json!({"Port": 1, "Check": {"TTL": "1h"}});
    api.register(json!({"Name": "web", "Connect": {"SidecarService": sidecar}}))
        .await;
    let registration = connect_as_service(&api, "default", "web")
        .await
        .sidecar_for("web")
        .await
        .unwrap()
        .get();
    assert_eq!(Option::as_ref(&registration).unwrap().address, "127.0.0.1");
}

#[tokio::test]
async fn a_gateway_with_its_own_token_relays_to_another_partition() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let bank_gateway = start_gateway(&api, "bank").await;
    let _retail_gateway = start_gateway(&api, "retail").await;
    let bank = api.cluster.partition("bank").unwrap();
    let retail = api.cluster.partition("retail").unwrap();
    configure(
        &bank,
        [json!({"Kind": "proxy-defaults", "Name": "global", "MeshGateway": {"Mode": "local"}})],
    )
    .await;
    echo_service(&retail, "stock").await;
    retail
        .exports()
        .add("stock", Consumer::partition("bank"))
        .await
        .unwrap();
    retail
        .intentions()
        .allow(Source::from("web").partition("bank"), "stock")
        .await
        .unwrap();
    let caller = workload(&*connect_as_service(&api, "bank", "web").await, "web").await;
    let target = Target::from("stock").partition("retail");
    eventually(async || can_call(&caller, target.clone()).await).await;
    bank_gateway.shutdown(std::time::Duration::ZERO).await;
    assert!(!can_call(&caller, target).await);
}

#[tokio::test]
async fn the_usual_tokens_suffice_at_both_ends_of_a_tunnel() {
    let hub = Api::start_with_acls(meshpact::Cluster::builder("hub")).await;
    let shop = Api::start_with_acls(meshpact::Cluster::builder("shop")).await;
    peer(&hub.cluster, &shop.cluster).await;
    let _listening = start_gateway(&hub, "default").await;
    let dialing = Gateway::builder(&*connect_as_gateway(&shop, "default").await).dial_out();
    let _dialing = dialing.bind("127.0.0.1:0").await.unwrap();
    echo_service(&*connect_as_service(&shop, "default", "till").await, "till").await;
    export_and_allow(&shop.cluster, "till", "hub").await;
    let billing = workload(
        &*connect_as_service(&hub, "default", "billing").await,
        "billing",
    )
    .await;
    eventually(async || can_call(&billing, Target::peer("shop", "till")).await).await;
}
