//! What a gateway keeps from strangers and from peers that lie, and what it keeps going through a change.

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

/// Whether anyone behind `gateway` answers a caller at `source` who has no certificate.
async fn answers_from(source: &str, gateway: SocketAddr, name: &str) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{source}:0").parse().unwrap()).unwrap();
    let connector = TlsConnector::from(Arc::new(gullible(None, &[&rustls::version::TLS13])));
    let socket = socket.connect(gateway).await.unwrap();
    soon(connector.connect(name.to_owned().try_into().unwrap(), socket))
        .await
        .is_ok()
}

fn east() -> meshpact::ClusterBuilder {
    Cluster::builder("east").identity(TestCa::root().authority("east"))
}

#[tokio::test]
async fn a_gateway_relays_to_another_partition_only_what_that_exports_to_ours() {
    let east = east().gateway("127.0.0.1:0").start().await.unwrap();
    let retail = east.partition("retail").unwrap();
    let inside = networks(json!([{"Name": "in", "CIDRs": ["127.0.0.1/32"], "Trusted": true}]));
    configure(
        &retail,
        [inside, resolver("Stock", json!({"Subsets": {"v1": {}}}))],
    )
    .await;
    let _theirs = Gateway::builder(&retail).bind("127.0.0.1:0").await.unwrap();
    for service in ["secret", "Stock", "secret.stock"] {
        echo_service(&retail, service).await;
    }
    let relays = async |service: &str| {
        let name = format!("{service}.default.retail.east.internal-v1.east.test");
        answers_from("127.0.0.1", east.gateway_addr().unwrap(), &name).await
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
async fn invented_partitions_leave_nothing_behind() {
    let east = east().gateway("127.0.0.1:0").start().await.unwrap();
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let before = tasks();
    for index in 0..100 {
        let name = format!("x.default.p{index}.east.internal-v1.east.test");
        assert!(!answers_from("127.0.0.1", east.gateway_addr().unwrap(), &name).await);
    }
    eventually(async || tasks() <= before).await;
}

/// Exports everything of `retail` to `default`, and notes whose exports it is asked for.
struct HostExports(Arc<Mutex<Vec<Partition>>>);

impl Exports for HostExports {
    fn exports(&self, partition: Partition) -> BoxFuture<'_, meshpact::Result<Watch<ExportSet>>> {
        let set = match partition == "retail" {
            true => ExportSet::default().with("*", Consumer::partition("default")),
            false => Ok(ExportSet::default()),
        };
        self.0.lock().unwrap().push(partition);
        Box::pin(async { set.map(Watch::fixed) })
    }
}

#[tokio::test]
async fn where_partitions_cannot_be_listed_only_a_trusted_network_has_them_looked_up() {
    let asked = Arc::<Mutex<Vec<Partition>>>::default();
    let east = east()
        .exports(HostExports(asked.clone()))
        .gateway("127.0.0.1:0")
        .start()
        .await
        .unwrap();
    let retail = east.partition("retail").unwrap();
    let _theirs = Gateway::builder(&retail).bind("127.0.0.1:0").await.unwrap();
    echo_service(&retail, "db").await;
    let relays = async |partition: &str| {
        let name = format!("db.default.{partition}.east.internal-v1.east.test");
        answers_from("127.0.0.1", east.gateway_addr().unwrap(), &name).await
    };
    assert!(!relays("retail").await && !relays("invented").await);
    assert!(
        asked
            .lock()
            .unwrap()
            .iter()
            .all(|partition| *partition != "invented")
    );

    configure(
        &east,
        [networks(
            json!([{"Name": "in", "CIDRs": ["127.0.0.1/32"], "Trusted": true}]),
        )],
    )
    .await;
    assert!(relays("retail").await && !relays("invented").await);
}

#[tokio::test]
async fn a_peer_whose_address_leads_back_to_our_gateway_gets_one_lap() {
    let west = builder("west")
        .limits(limits(|it| it.max_connections = 64))
        .start()
        .await
        .unwrap();
    let (east, back) = (
        east().start().await.unwrap(),
        Link::to(west.gateway_addr().unwrap()).await,
    );
    let _theirs = Gateway::builder(&east)
        .wan_address(back.address())
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    share(&east, "db", "west").await;
    until(
        workload(&west, "web")
            .await
            .resolve(Target::peer("east", "db"))
            .await,
        |all| !all.is_empty(),
    )
    .await;

    assert!(
        !answers_from(
            "127.0.0.1",
            west.gateway_addr().unwrap(),
            "db.default.default.west.external.east.test"
        )
        .await
    );
    assert_eq!(back.accepted(), 1);
}

#[tokio::test]
async fn a_trusted_listener_trusts_only_callers_from_a_trusted_network() {
    let (east, west) = (east().start().await.unwrap(), cluster("west").await);
    let list = |more: &str| {
        networks(json!([
            {"Name": "private", "CIDRs": ["127.0.0.4/32", more], "Trusted": true},
            {"Name": "public", "CIDRs": ["127.0.2.0/24"]},
        ]))
    };
    configure(&east, [list("127.0.1.0/24")]).await;
    let gateway = Gateway::builder(&east).bind("127.0.0.4:0").await.unwrap();
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    share(&east, "db", "west").await;
    let admits = async |source, name| answers_from(source, gateway.local_addr(), name).await;
    let (internal, exported) = (
        "db.default.east.internal.east.test",
        "db.default.default.west.external.east.test",
    );
    for (source, is_trusted) in [
        ("127.0.1.7", true),
        ("127.0.2.7", false),
        ("127.0.3.7", false),
    ] {
        assert_eq!(admits(source, internal).await, is_trusted, "{source}");
        assert!(admits(source, exported).await, "{source}");
    }
    configure(&east, [list("127.0.3.0/24")]).await;
    assert!(!admits("127.0.1.7", internal).await && admits("127.0.3.7", internal).await);
}

#[tokio::test]
async fn a_tokens_server_name_makes_no_route_unless_it_is_a_peering_ports() {
    let (east, west) = (
        east().gateway("127.0.0.1:0").start().await.unwrap(),
        cluster("west").await,
    );
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    share(&east, "db", "west").await;
    configure(
        &west,
        [
            through_gateways(true),
            json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}}),
        ],
    )
    .await;
    let (web, db) = (workload(&west, "web").await, Target::peer("east", "db"));
    assert!(can_call(&web, &db).await);

    let (liar, lair) = (
        cluster("liar").await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let token = liar.peerings().generate_token("west").await.unwrap();
    let mut content: Value =
        serde_json::from_slice(&BASE64_STANDARD.decode(token.expose()).unwrap()).unwrap();
    content["ServerName"] = "db.default.default.west.external.east.test".into();
    content["ServerAddresses"] = json!([lair.local_addr().unwrap()]);
    let token: Token = BASE64_STANDARD.encode(content.to_string()).parse().unwrap();
    let during_the_exchange = async {
        let _unanswered = soon(lair.accept()).await;
        can_call(&web, &db).await
    };
    let peerings = west.peerings();
    tokio::select! {
        outcome = peerings.establish("liar", &token) => panic!("the exchange has ended: {outcome:?}"),
        works = during_the_exchange => assert!(works),
    }
}

#[tokio::test]
async fn a_name_exported_to_a_partition_does_not_open_the_services_that_it_leads_to() {
    let east = open("east").await;
    let address = http_service(&east, "secret", mirror()).await;
    let route = json!([{"Match": {"HTTP": {"PathPrefix": "/public"}}, "Destination": {"Service": "secret"}}]);
    configure(&east, [router("front", route)]).await;
    for service in ["front", "secret"] {
        east.exports()
            .add(service, Consumer::partition("retail"))
            .await
            .unwrap();
    }
    let web = workload(&east.partition("retail").unwrap(), "web").await;
    let [front, secret] = ["front", "secret"].map(|name| Target::from(name).partition("default"));
    assert_eq!(get(&web, &front, "/public").await.0, 200);
    let endpoint = web.resolve(&secret).await.unwrap().get()[0].clone();

    east.exports()
        .remove("secret", Consumer::partition("retail"))
        .await
        .unwrap();
    for (target, path) in [(&front, "/public"), (&secret, "/admin")] {
        let answer = web.http_client().get(target, path).await;
        refused(
            answer,
            ErrorKind::NotFound,
            "it exports front, which leads there, but secret needs an export of its own",
        );
    }
    let socket = tokio::net::TcpStream::connect(address).await.unwrap();
    let refusal = closes_promptly(&mut web.connect_over(socket, &endpoint).await.unwrap()).await;
    assert!(refusal.is_some(), "the service itself refuses");
}

#[tokio::test]
async fn a_peer_hears_of_the_new_address_when_its_streams_route_goes() {
    let east = east()
        .gateway(format!("127.0.0.1:{}", free_port()))
        .start()
        .await
        .unwrap();
    let at = |host: &str| {
        networks(json!([{"Name": "link", "CIDRs": [format!("{host}/32")], "Peers": ["west"]}]))
    };
    configure(&east, [through_gateways(true), at("127.0.0.6")]).await;
    eventually(async || east.peerings().generate_token("west").await.is_ok()).await;
    let west = cluster("west").await;
    peer(&east, &west).await;

    let moved = format!("127.0.0.7:{}", east.gateway_addr().unwrap().port());
    for (change, address) in [
        (at("127.0.0.7"), moved),
        (
            through_gateways(false),
            east.peering_addr().unwrap().to_string(),
        ),
    ] {
        configure(&east, [change]).await;
        status_when(&west, "east", |it| {
            it.state == PeeringState::Active
                && it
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
    let east = builder("east")
        .default_policy(Action::Allow)
        .limits(limits(|it| it.max_connections = 1));
    let (east, west) = (east.start().await.unwrap(), cluster("west").await);
    peer(&east, &west).await;
    configure(
        &east,
        [about(
            "service-defaults",
            "api",
            json!({"Protocol": "http"}),
        )],
    )
    .await;
    labelled(&east, "api", "here").await;
    echo_service(&east, "db").await;
    let web = workload(&west, "web").await;
    for service in ["api", "db"] {
        share(&east, service, "west").await;
        until(web.resolve(Target::peer("east", service)).await, |all| {
            !all.is_empty()
        })
        .await;
    }
    let (api, db) = (Target::peer("east", "api"), Target::peer("east", "db"));
    let mut relayed = web.connect(&db).await.unwrap();
    assert!(echoes(&mut relayed).await);
    assert!(web.http_client().get(&api, "/").await.is_err());

    drop(relayed);
    answers(&web, &api, "here").await;
    assert!(
        !can_call(&web, &db).await,
        "the pooled connection has the place"
    );
}
