//! A cluster called `east` peers with the strict Python peer, which it calls `far`.

use std::sync::Arc;

use meshpact::{
    Cluster, Consumer, Peering, PeeringState, Query, Target, Watch,
    model::{Health, Instance},
};
use serde_json::{Value, json};

use crate::python_driver::{PATIENCE, PythonPeer};

/// Makes a test of each role out of each scenario.
macro_rules! in_both_roles {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[tokio::test]
            #[ignore = "needs Python; run scripts/interop"]
            async fn as_dialer() {
                let (east, far) = super::dialing(serde_json::json!({})).await;
                super::$scenario(east, far).await;
            }

            #[tokio::test]
            #[ignore = "needs Python; run scripts/interop"]
            async fn as_acceptor() {
                let (east, far) = super::accepting().await;
                super::$scenario(east, far).await;
            }
        }
    )+};
}

in_both_roles!(
    roots_arrive_both_ways,
    imports_follow_the_peer,
    exports_follow_the_catalog,
    a_six_megabyte_service_passes_both_ways,
    deleting_here_terminates_the_peer,
    deleting_at_the_peer_terminates_here,
);

async fn roots_arrive_both_ways(east: Cluster, mut far: PythonPeer) {
    let view = far.settled().await;
    let ours = east.identity().roots().await.unwrap().get();
    assert_eq!(view["bundle"]["TrustDomain"], ours.trust_domain().as_str());
    assert_eq!(view["bundle"]["RootPEMs"], json!(ours.to_pem()));
    assert_eq!(view["bundle"]["ExportedPartition"], "");

    let theirs = until(east.peerings().bundles().await.unwrap(), |all| {
        !all.is_empty()
    })
    .await;
    assert_eq!(
        view["trust_domain"],
        theirs[0].bundle.trust_domain().as_str()
    );
    assert_eq!(view["roots"], json!(theirs[0].bundle.to_pem()));
    assert_eq!(status(&east, |_| true).await.remote_datacenter, "far-dc");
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
    let imported = until(plain.clone(), |all| !all.is_empty()).await;
    let health: Vec<_> = imported
        .iter()
        .map(|it| (it.service.id.as_str(), it.health()))
        .collect();
    assert_eq!(
        health,
        [
            ("web-1", Health::Warning),
            ("web-2", Health::Passing),
            ("web-3", Health::Critical)
        ]
    );

    let endpoints = east
        .workload("client")
        .await
        .unwrap()
        .resolve(Target::peer("far", "web"))
        .await
        .unwrap();
    let gateways = until(endpoints.clone(), |all| !all.is_empty()).await;
    let domain = far.settled().await["trust_domain"]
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
    until(plain.clone(), |all| all[0].health() == Health::Critical).await;

    far.call("unexport", json!({"name": "web"})).await;
    until(plain, Vec::is_empty).await;
    until(endpoints, Vec::is_empty).await;
    far.settled().await;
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
        .sees(|view| view["services"].as_object().unwrap().len() == 2)
        .await;
    assert_eq!(view["list"], json!(["web"]));
    let (plain, proxy) = (
        &view["services"]["web"][0],
        &view["services"]["web-sidecar-proxy"][0]["Service"],
    );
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
    far.sees(|view| view["services"]["web"][0]["Checks"][0]["Status"] == "critical")
        .await;

    east.exports()
        .remove("web", Consumer::peer("far"))
        .await
        .unwrap();
    far.sees(|view| view["services"] == json!({}) && view["list"] == json!([]))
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
    let imported = until(imported, |all| !all.is_empty()).await;
    assert_eq!(
        imported
            .iter()
            .filter(|it| it.service.tags == [&*tag])
            .count(),
        usize::from(COUNT)
    );
    let view = far
        .sees(|view| view["services"]["bulk"].is_array() && view["unanswered"] == 0)
        .await;
    let exported = view["services"]["bulk"].as_array().unwrap();
    assert_eq!(
        exported
            .iter()
            .filter(|it| it["Service"]["Tags"][0] == tag)
            .count(),
        usize::from(COUNT)
    );
    assert_eq!(view["endings"], json!([]));
}

async fn deleting_here_terminates_the_peer(east: Cluster, mut far: PythonPeer) {
    east.peerings().delete("far").await.unwrap();
    let view = far.sees(|view| view["endings"] != json!([])).await;
    assert_eq!(
        (&view["state"], &view["endings"]),
        (&json!("TERMINATED"), &json!(["OK"]))
    );
    assert!(east.peerings().list().await.unwrap().get().is_empty());
}

async fn deleting_at_the_peer_terminates_here(east: Cluster, mut far: PythonPeer) {
    far.call(
        "export",
        json!({"name": "web", "instances": catalog()["web"], "mesh": false}),
    )
    .await;
    let imported = east.catalog().imported_services("far").await.unwrap();
    until(imported.clone(), |all| !all.is_empty()).await;

    far.call("terminate", json!({})).await;
    status(&east, |peering| peering.state == PeeringState::Terminated).await;
    until(imported, Vec::is_empty).await;
    assert!(east.peerings().bundles().await.unwrap().get().is_empty());
    assert_eq!(
        far.sees(|view| view["endings"] != json!([])).await["endings"],
        json!(["OK"])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_dialing_peer_learns_our_server_addresses() {
    let (east, mut far) = accepting().await;
    let view = far.sees(|view| view["addresses"].is_array()).await;
    assert_eq!(
        view["addresses"],
        json!([east.peering_addr().unwrap().to_string()])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn we_learn_an_accepting_peers_server_addresses() {
    let (east, mut far) = dialing(json!({})).await;
    let address = far.settled().await["advertised"][0]
        .as_str()
        .unwrap()
        .to_owned();
    let by_name = address.replace("127.0.0.1", "localhost");
    far.call("publish", json!({"advertised": [address, by_name]}))
        .await;
    let peering = status(&east, |peering| peering.addresses.len() == 2).await;
    assert_eq!(json!(peering.addresses), json!([address, by_name]));
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn an_acceptor_may_select_no_alpn_protocol() {
    let (east, far) = dialing(json!({"alpn": false})).await;
    imports_follow_the_peer(east, far).await;
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn an_acceptor_may_be_signed_by_an_intermediate() {
    let (east, far) = dialing(json!({"intermediate": true})).await;
    imports_follow_the_peer(east, far).await;
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_followers_refusal_is_retried() {
    let (_east, mut far) = dialing(json!({"follower": 3})).await;
    assert_eq!(
        far.settled().await["endings"],
        json!(vec!["FAILED_PRECONDITION"; 3])
    );
}

#[tokio::test]
#[ignore = "needs Python; run scripts/interop"]
async fn a_cut_connection_is_dialed_again() {
    let (east, mut far) = dialing(json!({})).await;
    far.call("cut", json!({})).await;
    far.sees(|view| view["endings"] != json!([]) && view["state"] == "ACTIVE")
        .await;
    imports_follow_the_peer(east, far).await;
}

async fn dialing(options: Value) -> (Cluster, PythonPeer) {
    let (east, mut far) = (cluster().await, PythonPeer::start());
    let token = far
        .call("accept", options)
        .await
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    east.peerings().establish("far", &token).await.unwrap();
    far.settled().await;
    (east, far)
}

async fn accepting() -> (Cluster, PythonPeer) {
    let (east, mut far) = (cluster().await, PythonPeer::start());
    let token = east.peerings().generate_token("far").await.unwrap();
    far.call("dial", json!({"token": token.expose()})).await;
    far.settled().await;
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

async fn status(east: &Cluster, condition: impl Fn(&Peering) -> bool) -> Peering {
    let watch = east.peerings().get("far").await.unwrap();
    Option::clone(&*until(watch, |peering| peering.as_ref().is_some_and(&condition)).await).unwrap()
}

async fn until<T: Send + Sync + 'static>(
    mut watch: Watch<T>,
    condition: impl Fn(&T) -> bool,
) -> Arc<T> {
    tokio::time::timeout(PATIENCE, watch.wait_for(condition))
        .await
        .expect("the cluster never got there")
}
