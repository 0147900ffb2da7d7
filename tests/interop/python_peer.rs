//! Peers our cluster `east` with the strict Python peer, which `east` knows by the name `far`.

use std::sync::Arc;

use meshpact::{
    Cluster, Consumer, Peering, PeeringState, Query, Target, Watch,
    model::{Health, Instance},
};
use serde_json::{Value, json};

use crate::python_driver::{PythonPeer, WAIT_TIMEOUT};

/// Generates two tests for each scenario: one in which we dial, and one in which we accept.
macro_rules! in_both_roles {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[tokio::test]
            #[ignore = "needs Python; run scripts/interop"]
            async fn as_dialer() {
                let (east, far) = super::peer_as_dialer(serde_json::json!({})).await;
                super::$scenario(east, far).await;
            }

            #[tokio::test]
            #[ignore = "needs Python; run scripts/interop"]
            async fn as_acceptor() {
                let (east, far) = super::peer_as_acceptor().await;
                super::$scenario(east, far).await;
            }
        }
    )+};
}

in_both_roles!(
    trust_bundles_are_exchanged,
    imports_follow_the_peer,
    exports_follow_the_catalog,
    a_six_megabyte_service_passes_both_ways,
    deleting_our_peering_terminates_the_peers,
    deleting_the_peers_peering_terminates_ours,
);

async fn trust_bundles_are_exchanged(east: Cluster, mut far: PythonPeer) {
    let view = far.wait_until_synced().await;
    let ours = east.identity().roots().await.unwrap().get();
    assert_eq!(view["bundle"]["TrustDomain"], ours.trust_domain().as_str());
    assert_eq!(view["bundle"]["RootPEMs"], json!(ours.to_pem()));
    assert_eq!(view["bundle"]["ExportedPartition"], "");

    let theirs = until(east.peerings().bundles().await.unwrap(), |bundles| {
        !bundles.is_empty()
    })
    .await;
    assert_eq!(
        view["trust_domain"],
        theirs[0].bundle.trust_domain().as_str()
    );
    assert_eq!(view["roots"], json!(theirs[0].bundle.to_pem()));
    assert_eq!(
        wait_for_status(&east, |_| true).await.remote_datacenter,
        "far-dc"
    );
}

async fn imports_follow_the_peer(east: Cluster, mut far: PythonPeer) {
    let mut catalog = catalog();
    far.call("publish", json!({"gateways": catalog["gateways"]}))
        .await;
    far.call(
        "export",
        json!({"name": "web", "instances": catalog["web"], "mesh": true}),
    )
    .await;
    let web = Query::new(Target::peer("far", "web"));
    let plain = east.catalog().instances(web.clone()).await.unwrap();
    let imported = until(plain.clone(), |instances| !instances.is_empty()).await;
    let health: Vec<_> = imported
        .iter()
        .map(|instance| (instance.service.id.as_str(), instance.health()))
        .collect();
    assert_eq!(
        health,
        [
            ("web-1", Health::Warning),
            ("web-2", Health::Passing),
            ("web-3", Health::Critical)
        ]
    );

    let client = east.workload("client").await.unwrap();
    let endpoints = client.resolve(Target::peer("far", "web")).await.unwrap();
    let gateways = until(endpoints.clone(), |instances| !instances.is_empty()).await;
    let domain = far.wait_until_synced().await["trust_domain"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(gateways[0].address().to_string(), "198.51.100.19:443");
    assert_eq!(
        gateways[0].server_name(),
        Some(&*format!("web.default.default.east.external.{domain}"))
    );

    catalog["web"][0]["Checks"][1]["Status"] = "critical".into();
    far.call(
        "export",
        json!({"name": "web", "instances": catalog["web"], "mesh": true}),
    )
    .await;
    until(plain.clone(), |instances| {
        instances[0].health() == Health::Critical
    })
    .await;

    far.call("unexport", json!({"name": "web"})).await;
    until(plain, Vec::is_empty).await;
    until(endpoints, Vec::is_empty).await;
    far.wait_until_synced().await;
}

async fn exports_follow_the_catalog(east: Cluster, mut far: PythonPeer) {
    let web = Instance::new("web", "192.0.2.1:8080")
        .unwrap()
        .native()
        .with_health(Health::Passing);
    let web = east.catalog().register(web).await.unwrap();
    east.exports()
        .add("web", Consumer::peer("far"))
        .await
        .unwrap();
    let view = far
        .wait_for(|view| view["services"].as_object().unwrap().len() == 2)
        .await;
    assert_eq!(view["list"], json!(["web"]));
    let plain = &view["services"]["web"][0];
    let proxy = &view["services"]["web-sidecar-proxy"][0]["Service"];
    assert_eq!(
        (&plain["Node"]["Address"], &plain["Service"]["Port"]),
        (&json!("192.0.2.1"), &json!(8080))
    );
    assert_eq!(plain["Checks"][0]["Status"], "passing");
    assert_eq!(proxy["Kind"], "connect-proxy");
    assert_eq!(proxy["Port"], east.gateway_addr().unwrap().port());
    let domain = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .clone();
    let meta = json!({
        "SNI": [format!("web.default.default.far.external.{domain}")],
        "SpiffeID": [
            format!("spiffe://{domain}/ns/default/dc/east/svc/web"),
            format!("spiffe://{domain}/gateway/mesh/dc/east"),
        ],
        "Protocol": "tcp",
    });
    assert_eq!(proxy["Connect"]["PeerMeta"], meta);

    east.catalog()
        .set_health(&web, Health::Critical)
        .await
        .unwrap();
    far.wait_for(|view| view["services"]["web"][0]["Checks"][0]["Status"] == "critical")
        .await;

    east.exports()
        .remove("web", Consumer::peer("far"))
        .await
        .unwrap();
    far.wait_for(|view| view["services"] == json!({}) && view["list"] == json!([]))
        .await;
}

async fn a_six_megabyte_service_passes_both_ways(east: Cluster, mut far: PythonPeer) {
    const COUNT: u16 = 60;
    let tag = "x".repeat(100_000);
    let bulky = |port| {
        Instance::new("bulk", format!("192.0.2.1:{port}"))
            .unwrap()
            .with_tag(&tag)
    };
    let instances: Vec<_> = (1..=COUNT).map(bulky).collect();
    far.call(
        "export",
        json!({"name": "bulk", "instances": instances, "mesh": false}),
    )
    .await;
    for instance in instances {
        east.catalog().register(instance).await.unwrap();
    }
    east.exports()
        .add("bulk", Consumer::peer("far"))
        .await
        .unwrap();

    let imported = east
        .catalog()
        .instances(Target::peer("far", "bulk"))
        .await
        .unwrap();
    let imported = until(imported, |instances| !instances.is_empty()).await;
    assert_eq!(
        imported
            .iter()
            .filter(|instance| instance.service.tags == [&*tag])
            .count(),
        usize::from(COUNT)
    );
    let view = far
        .wait_for(|view| view["services"]["bulk"].is_array() && view["unanswered"] == 0)
        .await;
    let exported = view["services"]["bulk"].as_array().unwrap();
    assert_eq!(
        exported
            .iter()
            .filter(|instance| instance["Service"]["Tags"][0] == tag)
            .count(),
        usize::from(COUNT)
    );
    assert_eq!(view["endings"], json!([]));
}

async fn deleting_our_peering_terminates_the_peers(east: Cluster, mut far: PythonPeer) {
    east.peerings().delete("far").await.unwrap();
    let view = far.wait_for(|view| view["endings"] != json!([])).await;
    assert_eq!(
        (&view["state"], &view["endings"]),
        (&json!("TERMINATED"), &json!(["OK"]))
    );
    assert!(east.peerings().list().await.unwrap().get().is_empty());
}

async fn deleting_the_peers_peering_terminates_ours(east: Cluster, mut far: PythonPeer) {
    far.call(
        "export",
        json!({"name": "web", "instances": catalog()["web"], "mesh": false}),
    )
    .await;
    let imported = east.catalog().imported_services("far").await.unwrap();
    until(imported.clone(), |instances| !instances.is_empty()).await;

    far.call("terminate", json!({})).await;
    wait_for_status(&east, |peering| peering.state == PeeringState::Terminated).await;
    until(imported, Vec::is_empty).await;
    assert!(east.peerings().bundles().await.unwrap().get().is_empty());
    assert_eq!(
        far.wait_for(|view| view["endings"] != json!([])).await["endings"],
        json!(["OK"])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_dialing_peer_learns_our_server_addresses() {
    let (east, mut far) = peer_as_acceptor().await;
    let view = far.wait_for(|view| view["addresses"].is_array()).await;
    assert_eq!(
        view["addresses"],
        json!([east.peering_addr().unwrap().to_string()])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn we_learn_an_accepting_peers_server_addresses() {
    let (east, mut far) = peer_as_dialer(json!({})).await;
    let address = far.wait_until_synced().await["advertised"][0]
        .as_str()
        .unwrap()
        .to_owned();
    let by_name = address.replace("127.0.0.1", "localhost");
    far.call("publish", json!({"advertised": [address, by_name]}))
        .await;
    let peering = wait_for_status(&east, |peering| peering.addresses.len() == 2).await;
    assert_eq!(json!(peering.addresses), json!([address, by_name]));
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn an_acceptor_may_select_no_alpn_protocol() {
    let (east, far) = peer_as_dialer(json!({"alpn": false})).await;
    imports_follow_the_peer(east, far).await;
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn an_acceptor_may_be_signed_by_an_intermediate() {
    let (east, far) = peer_as_dialer(json!({"intermediate": true})).await;
    imports_follow_the_peer(east, far).await;
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_followers_refusal_is_retried() {
    let (_east, mut far) = peer_as_dialer(json!({"follower": 3})).await;
    assert_eq!(
        far.wait_until_synced().await["endings"],
        json!(vec!["FAILED_PRECONDITION"; 3])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_dropped_connection_is_redialed() {
    let (east, mut far) = peer_as_dialer(json!({})).await;
    far.call("cut", json!({})).await;
    far.wait_for(|view| view["endings"] != json!([]) && view["state"] == "ACTIVE")
        .await;
    imports_follow_the_peer(east, far).await;
}

/// Sets up a peering in which `east` dials. `options` configure the Python acceptor.
async fn peer_as_dialer(options: Value) -> (Cluster, PythonPeer) {
    let east = cluster().await;
    let mut far = PythonPeer::start();
    let token = far
        .call("accept", options)
        .await
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    east.peerings().establish("far", &token).await.unwrap();
    far.wait_until_synced().await;
    (east, far)
}

/// Sets up a peering in which the Python peer dials.
async fn peer_as_acceptor() -> (Cluster, PythonPeer) {
    let east = cluster().await;
    let mut far = PythonPeer::start();
    let token = east.peerings().generate_token("far").await.unwrap();
    far.call("dial", json!({"token": token.expose()})).await;
    far.wait_until_synced().await;
    (east, far)
}

async fn cluster() -> Cluster {
    Cluster::builder("east")
        .peering_port("127.0.0.1:0")
        .gateway("127.0.0.1:0")
        .start()
        .await
        .unwrap()
}

fn catalog() -> Value {
    serde_json::from_str(include_str!("../data/peer/catalog.json")).unwrap()
}

/// Waits until the status of the peering with `far` meets `condition`, and returns it.
async fn wait_for_status(east: &Cluster, condition: impl Fn(&Peering) -> bool) -> Peering {
    let watch = east.peerings().get("far").await.unwrap();
    Option::clone(&*until(watch, |peering| peering.as_ref().is_some_and(&condition)).await).unwrap()
}

async fn until<T: Send + Sync + 'static>(
    mut watch: Watch<T>,
    condition: impl Fn(&T) -> bool,
) -> Arc<T> {
    tokio::time::timeout(WAIT_TIMEOUT, watch.wait_for(condition))
        .await
        .expect("the watch never met the condition")
}
