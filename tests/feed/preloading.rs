//! Tests that a proxy which has started already holds everything that it is declared to serve, so that
//! a first call works while the server is away.

use meshpact::{Cluster, Gateway, Remote, Target};
use serde_json::json;

use crate::{
    api::{Api, connect_remote},
    support::*,
};

/// Returns a client of `server`, and the link over which it is connected.
async fn linked_client(server: &Api) -> (Remote, Link) {
    let link = Link::start(server.address()).await;
    (connect_remote(link.address()).await, link)
}

/// Starts the server `east`, which has no gateway of its own, and its peer `west`.
async fn start_peers() -> (Api, Cluster) {
    let east = Api::from_builder(Cluster::builder("east")).await;
    let west = cluster("west").await;
    peer(&east.cluster, &west).await;
    (east, west)
}

#[tokio::test]
async fn declared_upstreams_work_without_having_been_called() {
    let server = Api::start("east").await;
    echo_service(&server.cluster, "db").await;
    let intentions = server.cluster.intentions();
    intentions.allow("web", "db").await.unwrap();
    let (client, workload_link) = linked_client(&server).await;
    let web = workload(&client, "web").await;
    web.declare_upstream("db").await.unwrap();
    let (client, sidecar_link) = linked_client(&server).await;
    let sidecar = TestSidecar::outbound(&client, "web", json!({"DestinationName": "db"})).await;
    wait_for_value(Ok(sidecar.sidecar.readiness()), |ready| *ready).await;

    workload_link.cut();
    sidecar_link.cut();
    assert!(can_call(&web, "db").await);
    assert!(echoes(&mut sidecar.dial().await).await);
}

#[tokio::test]
async fn a_gateway_serves_exports_that_were_never_called() {
    let (east, west) = start_peers().await;
    let entries = [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}),
        json!({"Kind": "service-resolver", "Name": "alias", "Redirect": {"Service": "hidden"}}),
    ];
    configure(&east.cluster, entries).await;
    echo_service(&east.cluster, "db").await;
    echo_service(&east.cluster, "hidden").await;
    http_service(&east.cluster, "api", error_status_router()).await;
    let exported = ["db", "api", "alias"];
    for name in exported {
        export_and_allow(&east.cluster, name, "west").await;
    }
    let callers = meshpact::Source::peer("west", "*");
    let intentions = east.cluster.intentions();
    intentions.allow(callers, "hidden").await.unwrap();
    let (client, link) = linked_client(&east).await;
    let _gateway = Gateway::builder(&client).bind("127.0.0.1:0").await.unwrap();
    link.cut();

    let web = workload(&west, "web").await;
    for name in exported {
        let endpoints = web.resolve(Target::peer("east", name)).await;
        wait_for_value(endpoints, |endpoints| !endpoints.is_empty()).await;
    }
    assert!(can_call(&web, Target::peer("east", "db")).await);
    assert!(can_call(&web, Target::peer("east", "alias")).await);
    assert_eq!(get(&web, Target::peer("east", "api"), "/").await.0, 200);
}

#[tokio::test]
async fn a_gateway_serves_imports_that_were_never_called() {
    let (east, west) = start_peers().await;
    echo_service(&west, "db").await;
    export_and_allow(&west, "db", "east").await;
    let db = Target::peer("west", "db");
    let web = workload(&east.cluster, "web").await;
    wait_for_value(web.resolve(&db).await, |endpoints| !endpoints.is_empty()).await;
    wait_for_imports(&east.cluster, "west", &["db"]).await;
    let mode = json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}});
    configure(&east.cluster, [mode]).await;
    let (client, link) = linked_client(&east).await;
    let gateway = Gateway::builder(&client).bind("127.0.0.1:0").await.unwrap();
    link.cut();

    wait_for_value(web.resolve(&db).await, |endpoints| {
        let addresses = endpoints.iter().map(|it| it.address().to_string());
        addresses.eq([gateway.local_addr().to_string()])
    })
    .await;
    assert!(can_call(&web, &db).await);
}
