//! Tests of what a mesh gateway refuses to unauthenticated clients and dishonest peers, and of what
//! keeps working while its configuration changes.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::BoxFuture;
use meshpact::{
    Cluster, Consumer, ErrorKind, Gateway, PeeringState, Target, Token, Watch,
    model::{Action, Partition},
    parts::{ExportSet, Exports},
};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsConnector;

use crate::harness::*;

/// Returns whether a TLS handshake for the server name `name` completes through `gateway`, for a
/// client at the IP address `source` that has no certificate.
async fn handshake_succeeds(source: &str, gateway: SocketAddr, name: &str) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{source}:0").parse().unwrap()).unwrap();
    let connector = TlsConnector::from(Arc::new(insecure_client_config(
        None,
        &[&rustls::version::TLS13],
    )));
    let socket = socket.connect(gateway).await.unwrap();
    with_timeout(connector.connect(name.to_owned().try_into().unwrap(), socket))
        .await
        .is_ok()
}

/// Returns a builder for the cluster `east` with the fixed trust domain `east.test`, so that tests
/// can spell out its TLS server names.
fn east_builder() -> meshpact::ClusterBuilder {
    Cluster::builder("east").identity(TestCa::root().authority("east"))
}

#[tokio::test]
async fn a_gateway_relays_to_another_partition_only_for_services_exported_to_its_own() {
    let east = east_builder().gateway("127.0.0.1:0").start().await.unwrap();
    let retail = east.partition("retail").unwrap();
    let trusted_network =
        gateway_networks(json!([{"Name": "in", "CIDRs": ["127.0.0.1/32"], "Trusted": true}]));
    configure(
        &retail,
        [
            trusted_network,
            resolver("Stock", json!({"Subsets": {"v1": {}}})),
        ],
    )
    .await;
    let _gateway = Gateway::builder(&retail).bind("127.0.0.1:0").await.unwrap();
    for service in ["secret", "Stock", "secret.stock"] {
        echo_service(&retail, service).await;
    }
    let relays = async |service: &str| {
        let name = format!("{service}.default.retail.east.internal-v1.east.test");
        handshake_succeeds("127.0.0.1", east.gateway_addr().unwrap(), &name).await
    };
    assert!(!relays("secret").await && !relays("stock").await);

    retail
        .exports()
        .add("secret", Consumer::partition("finance"))
        .await
        .unwrap();
    retail
        .exports()
        .add("Stock", Consumer::partition("default"))
        .await
        .unwrap();
    for (service, is_relayed) in [
        ("stock", true),
        ("v1.stock", true),
        ("secret", false),
        ("secret.stock", false),
    ] {
        assert_eq!(relays(service).await, is_relayed, "{service}");
    }
    retail
        .exports()
        .remove("Stock", Consumer::partition("default"))
        .await
        .unwrap();
    assert!(!relays("stock").await);
}

#[tokio::test]
async fn server_names_with_invented_partitions_leak_no_tasks() {
    let east = east_builder().gateway("127.0.0.1:0").start().await.unwrap();
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let before = tasks();
    for index in 0..100 {
        let name = format!("x.default.p{index}.east.internal-v1.east.test");
        assert!(!handshake_succeeds("127.0.0.1", east.gateway_addr().unwrap(), &name).await);
    }
    eventually(async || tasks() <= before).await;
}

/// An `Exports` implementation that exports every service of `retail` to `default`, and records
/// each partition that is looked up.
struct RecordingExports(Arc<Mutex<Vec<Partition>>>);

impl Exports for RecordingExports {
    fn exports(&self, partition: Partition) -> BoxFuture<'_, meshpact::Result<Watch<ExportSet>>> {
        let set = if partition == "retail" {
            ExportSet::default().with("*", Consumer::partition("default"))
        } else {
            Ok(ExportSet::default())
        };
        self.0.lock().unwrap().push(partition);
        Box::pin(async { set.map(Watch::fixed) })
    }
}

#[tokio::test]
async fn only_a_trusted_network_triggers_lookups_when_partitions_cannot_be_listed() {
    let looked_up = Arc::<Mutex<Vec<Partition>>>::default();
    let east = east_builder()
        .exports(RecordingExports(looked_up.clone()))
        .gateway("127.0.0.1:0")
        .start()
        .await
        .unwrap();
    let retail = east.partition("retail").unwrap();
    let _gateway = Gateway::builder(&retail).bind("127.0.0.1:0").await.unwrap();
    echo_service(&retail, "db").await;
    let relays = async |partition: &str| {
        let name = format!("db.default.{partition}.east.internal-v1.east.test");
        handshake_succeeds("127.0.0.1", east.gateway_addr().unwrap(), &name).await
    };
    assert!(!relays("retail").await && !relays("invented").await);
    assert!(
        looked_up
            .lock()
            .unwrap()
            .iter()
            .all(|partition| *partition != "invented")
    );

    configure(
        &east,
        [gateway_networks(
            json!([{"Name": "in", "CIDRs": ["127.0.0.1/32"], "Trusted": true}]),
        )],
    )
    .await;
    assert!(relays("retail").await && !relays("invented").await);
}

#[tokio::test]
async fn a_peer_address_that_points_back_at_our_gateway_is_dialed_only_once() {
    let west = cluster_builder("west")
        .limits(limits(|limits| limits.max_connections = 64))
        .start()
        .await
        .unwrap();
    let east = east_builder().start().await.unwrap();
    let link_to_west = Link::start(west.gateway_addr().unwrap()).await;
    let _gateway = Gateway::builder(&east)
        .wan_address(link_to_west.address())
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    wait_for_value(
        workload(&west, "web")
            .await
            .resolve(Target::peer("east", "db"))
            .await,
        |endpoints| !endpoints.is_empty(),
    )
    .await;

    assert!(
        !handshake_succeeds(
            "127.0.0.1",
            west.gateway_addr().unwrap(),
            "db.default.default.west.external.east.test"
        )
        .await
    );
    assert_eq!(link_to_west.accepted(), 1);
}

#[tokio::test]
async fn a_trusted_listener_trusts_only_callers_from_a_trusted_network() {
    let east = east_builder().start().await.unwrap();
    let west = cluster("west").await;
    let networks_trusting = |extra_cidr: &str| {
        gateway_networks(json!([
            {"Name": "private", "CIDRs": ["127.0.0.4/32", extra_cidr], "Trusted": true},
            {"Name": "public", "CIDRs": ["127.0.2.0/24"]},
        ]))
    };
    configure(&east, [networks_trusting("127.0.1.0/24")]).await;
    let gateway = Gateway::builder(&east).bind("127.0.0.4:0").await.unwrap();
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let admits = async |source, name| handshake_succeeds(source, gateway.local_addr(), name).await;
    let internal = "db.default.east.internal.east.test";
    let exported = "db.default.default.west.external.east.test";
    for (source, is_trusted) in [
        ("127.0.1.7", true),
        ("127.0.2.7", false),
        ("127.0.3.7", false),
    ] {
        assert_eq!(admits(source, internal).await, is_trusted, "{source}");
        assert!(admits(source, exported).await, "{source}");
    }
    configure(&east, [networks_trusting("127.0.3.0/24")]).await;
    assert!(!admits("127.0.1.7", internal).await && admits("127.0.3.7", internal).await);
}

#[tokio::test]
async fn a_tokens_server_name_cannot_take_over_the_route_of_an_imported_service() {
    let east = east_builder().gateway("127.0.0.1:0").start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    configure(
        &west,
        [
            peer_through_gateways(true),
            json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}}),
        ],
    )
    .await;
    let web = workload(&west, "web").await;
    let db = Target::peer("east", "db");
    assert!(can_call(&web, &db).await);

    let liar = cluster("liar").await;
    let liar_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let token = liar.peerings().generate_token("west").await.unwrap();
    let mut content: Value =
        serde_json::from_slice(&BASE64_STANDARD.decode(token.expose()).unwrap()).unwrap();
    // Forge a token that claims the server name of east's `db` for the liar's own address.
    content["ServerName"] = "db.default.default.west.external.east.test".into();
    content["ServerAddresses"] = json!([liar_listener.local_addr().unwrap()]);
    let token: Token = BASE64_STANDARD.encode(content.to_string()).parse().unwrap();
    let during_the_exchange = async {
        let _unanswered = with_timeout(liar_listener.accept()).await;
        can_call(&web, &db).await
    };
    let peerings = west.peerings();
    tokio::select! {
        outcome = peerings.establish("liar", &token) => {
            panic!("the exchange has ended: {outcome:?}")
        }
        works = during_the_exchange => assert!(works),
    }
}

#[tokio::test]
async fn a_name_exported_to_a_partition_does_not_open_the_services_that_it_leads_to() {
    let east = permissive_http_cluster("east").await;
    let address = http_service(&east, "secret", request_info_router()).await;
    let route = json!([{
        "Match": {"HTTP": {"PathPrefix": "/public"}},
        "Destination": {"Service": "secret"},
    }]);
    configure(&east, [router("front", route)]).await;
    for service in ["front", "secret"] {
        east.exports()
            .add(service, Consumer::partition("retail"))
            .await
            .unwrap();
    }
    let web = workload(&east.partition("retail").unwrap(), "web").await;
    let [front, secret] = ["front", "secret"].map(|name| Target::from(name).partition("default"));
    assert_eq!(get_status(&web, &front, "/public").await, 200);
    let endpoint = web.resolve(&secret).await.unwrap().get()[0].clone();

    east.exports()
        .remove("secret", Consumer::partition("retail"))
        .await
        .unwrap();
    for (target, path) in [(&front, "/public"), (&secret, "/admin")] {
        let answer = web.http_client().get(target, path).await;
        assert_error(
            answer,
            ErrorKind::NotFound,
            "it exports front, which leads there, but secret needs an export of its own",
        );
    }
    let socket = tokio::net::TcpStream::connect(address).await.unwrap();
    let refusal =
        assert_closes_promptly(&mut web.connect_over(socket, &endpoint).await.unwrap()).await;
    assert!(refusal.is_some(), "the service itself refuses");
}

#[tokio::test]
async fn a_peer_learns_the_new_address_when_the_route_of_its_stream_is_removed() {
    let east = east_builder()
        .gateway(format!("127.0.0.1:{}", free_port()))
        .start()
        .await
        .unwrap();
    let network_on = |host: &str| {
        gateway_networks(
            json!([{"Name": "link", "CIDRs": [format!("{host}/32")], "Peers": ["west"]}]),
        )
    };
    configure(
        &east,
        [peer_through_gateways(true), network_on("127.0.0.6")],
    )
    .await;
    eventually(async || east.peerings().generate_token("west").await.is_ok()).await;
    let west = cluster("west").await;
    peer(&east, &west).await;

    let moved = format!("127.0.0.7:{}", east.gateway_addr().unwrap().port());
    for (change, address) in [
        (network_on("127.0.0.7"), moved),
        (
            peer_through_gateways(false),
            east.peering_addr().unwrap().to_string(),
        ),
    ] {
        configure(&east, [change]).await;
        peering_status_when(&west, "east", |peering| {
            peering.state == PeeringState::Active
                && peering
                    .addresses
                    .iter()
                    .map(ToString::to_string)
                    .eq([address.clone()])
        })
        .await;
    }
}

#[tokio::test]
async fn relayed_and_terminated_connections_share_one_limit() {
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .limits(limits(|limits| limits.max_connections = 1));
    let east = east.start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    configure(
        &east,
        [entry_json(
            "service-defaults",
            "api",
            json!({"Protocol": "http"}),
        )],
    )
    .await;
    serve_label(&east, "api", "here").await;
    echo_service(&east, "db").await;
    let web = workload(&west, "web").await;
    for service in ["api", "db"] {
        export_and_allow(&east, service, "west").await;
        wait_for_value(
            web.resolve(Target::peer("east", service)).await,
            |endpoints| !endpoints.is_empty(),
        )
        .await;
    }
    let api = Target::peer("east", "api");
    let db = Target::peer("east", "db");
    let mut relayed = web.connect(&db).await.unwrap();
    assert!(echoes(&mut relayed).await);
    assert!(web.http_client().get(&api, "/").await.is_err());

    drop(relayed);
    wait_for_body(&web, &api, "here").await;
    assert!(
        !can_call(&web, &db).await,
        "the pooled connection holds the only connection slot"
    );
}
