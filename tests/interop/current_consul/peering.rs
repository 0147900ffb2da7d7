//! Peers a meshpact cluster with Consul, in each role.

use meshpact::{Cluster, PeeringState, Target};
use serde_json::{Value, json};

use super::{
    consul::{Consul, is_skipped},
    envoy::Envoy,
};
use crate::support::*;

/// Exports a service each way, calls both, and checks that the calls end once `delete` has run.
async fn exchange_services(consul: &Consul, east: &Cluster, delete: impl Future<Output = ()>) {
    let api = workload(east, "api").await;
    let api_address = serve_echo(api.listen("127.0.0.1:0").await.unwrap());
    export_and_allow(east, "api", "dc1").await;
    let _gateway = Envoy::gateway(consul).await;
    let db = Envoy::sidecar(consul, "db", serve_plain_echo().await, "api", "east").await;
    consul.export(&["db"], "east").await;

    wait_for_imports(east, "dc1", &["db"]).await;
    let imported_port =
        async || consul.get("health/service/api?peer=east").await[0]["Service"]["Port"].take();
    eventually(async || imported_port().await == api_address.port()).await;
    let status = consul.get("peering/east").await["StreamStatus"].take();
    assert_eq!(status["ImportedServices"], json!(["api"]));

    let imported_db = Target::peer("dc1", "db");
    eventually(async || can_call(&api, &imported_db).await).await;
    assert_many_calls_work(&api, &imported_db).await;
    eventually(async || db.reaches_upstream().await).await;

    delete.await;
    wait_for_imports(east, "dc1", &[]).await;
    eventually(async || !can_call(&api, &imported_db).await).await;
    eventually(async || !db.reaches_upstream().await).await;
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn consul_issues_the_token_and_later_deletes_the_peering() {
    if is_skipped() {
        return;
    }
    let consul = Consul::start("dc1").await;
    let east = cluster("east").await;
    consul.accept_peer(&east).await;
    exchange_services(&consul, &east, async {
        consul
            .request("DELETE", "peering/east", Value::Null)
            .await
            .json();
        wait_for_peering_state(&east, "dc1", PeeringState::Terminated).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn meshpact_issues_the_token_and_later_deletes_the_peering() {
    if is_skipped() {
        return;
    }
    let consul = Consul::start("dc1").await;
    let east = cluster("east").await;
    consul.dial_peer(&east).await;
    exchange_services(&consul, &east, async {
        east.peerings().delete("dc1").await.unwrap();
        eventually(async || consul.get("peering/east").await["State"] == "TERMINATED").await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn a_cluster_that_dials_out_says_that_consul_has_no_tunnels_and_still_calls_it() {
    if is_skipped() {
        return;
    }
    let consul = Consul::start("dc1").await;
    let east = Cluster::builder("east").dial_out().start().await.unwrap();
    consul.accept_peer(&east).await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "dc1").await;
    let status = peering_status_when(&east, "dc1", |it| {
        it.problems.contains_key("gateway for api")
    })
    .await;
    assert!(status.problems["gateway for api"].contains("the peer does not support tunnels"));
    eventually(async || consul.get("health/service/api?peer=east").await != json!([])).await;
    assert_eq!(consul.get("health/connect/api?peer=east").await, json!([]));

    let _gateway = Envoy::gateway(&consul).await;
    let _db = Envoy::sidecar(&consul, "db", serve_plain_echo().await, "api", "east").await;
    consul.export(&["db"], "east").await;
    let api = workload(&east, "api").await;
    eventually(async || can_call(&api, Target::peer("dc1", "db")).await).await;
    assert_eq!(
        peering_status(&east, "dc1").await.state,
        PeeringState::Active
    );
}
