//! Tests of the `gateway-networks` config entry, which puts one gateway on several networks. Each
//! network here is a different loopback address.

use std::net::SocketAddr;

use meshpact::{
    Cluster, Target,
    model::{ConfigKey, ConfigKind},
    parts::ConfigChange,
};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::harness::*;

fn private() -> Value {
    json!({
        "Name": "private",
        "CIDRs": ["127.0.0.2/32"],
        "Trusted": true,
        "Peers": ["near"],
        "Gateways": 2,
    })
}

fn public() -> Value {
    json!({"Name": "public", "CIDRs": ["::1/128", "127.0.0.3/32"], "Peers": ["far"], "Gateways": 1})
}

/// Three peered clusters. `east` exports `db` to `near` and `far`, and imports `cache` from `near`.
struct Clusters {
    east: Cluster,
    near: Cluster,
    far: Cluster,
    /// The port on which east's gateway listens, on every network.
    port: u16,
}

impl Clusters {
    async fn start() -> Self {
        let port = free_port();
        let east = Cluster::builder("east")
            .gateway(format!("127.0.0.1:{port}"))
            .identity(TestCa::root().authority("east"));
        let east = east.start().await.unwrap();
        let near = TestCa::root().cluster("near").await;
        let far = cluster("far").await;
        for (exporter, service) in [(&east, "db"), (&east, "internal"), (&near, "cache")] {
            echo_service(exporter, service).await;
        }
        for other in [&near, &far] {
            peer(&east, other).await;
            export_and_allow(&east, "db", other.datacenter().as_str()).await;
        }
        export_and_allow(&near, "cache", "east").await;
        assert!(can_call(&workload(&east, "web").await, Target::peer("near", "cache")).await);
        Self {
            east,
            near,
            far,
            port,
        }
    }

    fn address_on(&self, host: &str) -> SocketAddr {
        format!("{host}:{}", self.port).parse().unwrap()
    }

    /// Waits until the endpoints that `peer` has for east's `db` are on exactly these `hosts`.
    async fn wait_for_announced_hosts(&self, peer: &Cluster, hosts: &[&str]) {
        let endpoints = workload(peer, "web")
            .await
            .resolve(Target::peer("east", "db"))
            .await;
        wait_for_value(endpoints, |endpoints| {
            endpoints
                .iter()
                .map(|endpoint| endpoint.address().to_string())
                .eq(hosts.iter().map(|host| self.address_on(host).to_string()))
        })
        .await;
    }

    /// Returns whether a TLS handshake for the server name `name` completes through the gateway's
    /// listener on `host`.
    async fn admits(&self, host: &str, name: &str) -> bool {
        tls_connect(
            self.address_on(host),
            name,
            insecure_client_config(None, &[&rustls::version::TLS13]),
        )
        .await
        .is_ok()
    }

    /// Plans and applies `change`. Returns the plan's lines, without the first (which describes the
    /// entry itself) and with the gateway's port replaced by `P`.
    async fn plan_and_apply(&self, change: ConfigChange) -> Vec<String> {
        let plan = self.east.config().plan([change.clone()]).await.unwrap();
        self.east.config().apply([change]).await.unwrap();
        plan.to_string()
            .replace(&format!(":{}", self.port), ":P")
            .lines()
            .skip(1)
            .map(Into::into)
            .collect()
    }
}

#[tokio::test]
async fn each_peer_gets_its_networks_addresses_and_only_a_trusted_listener_admits_internal_names() {
    let clusters = Clusters::start().await;
    let through_gateways = peer_through_gateways(true);
    let local = json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}});
    configure(
        &clusters.east,
        [
            gateway_networks(json!([private(), public()])),
            through_gateways,
            local,
        ],
    )
    .await;
    clusters
        .wait_for_announced_hosts(&clusters.near, &["127.0.0.2"])
        .await;
    clusters
        .wait_for_announced_hosts(&clusters.far, &["127.0.0.3", "[::1]"])
        .await;
    for peer in [&clusters.near, &clusters.far, &clusters.far] {
        assert!(can_call(&workload(peer, "web").await, Target::peer("east", "db")).await);
    }
    peering_status_when(&clusters.near, "east", |peering| {
        peering
            .addresses
            .iter()
            .map(|address| address.host())
            .eq(["127.0.0.2"])
    })
    .await;
    let imported = clusters
        .far
        .catalog()
        .instances(meshpact::Query::new(Target::peer("east", "db")).mesh())
        .await;
    assert!(
        !serde_json::to_string(&imported.unwrap().get())
            .unwrap()
            .contains("127.0.0.2")
    );

    for (host, trusted) in [
        ("127.0.0.2", true),
        ("127.0.0.3", false),
        ("[::1]", false),
        ("127.0.0.1", false),
    ] {
        assert!(
            clusters
                .admits(host, "db.default.default.far.external.east.test")
                .await,
            "{host}"
        );
        assert!(
            clusters.admits(host, "server.east.peering.east.test").await,
            "{host}"
        );
        assert_eq!(
            clusters
                .admits(host, "internal.default.east.internal.east.test")
                .await,
            trusted,
            "{host}"
        );
        assert_eq!(
            clusters
                .admits(host, "cache.default.default.east.external.near.test")
                .await,
            trusted,
            "{host}"
        );
    }
    let web = workload(&clusters.east, "web").await;
    let cache = Target::peer("near", "cache");
    assert_eq!(
        web.resolve(&cache).await.unwrap().get()[0].address().host(),
        "127.0.0.2"
    );
    assert!(can_call(&web, &cache).await);
}

#[tokio::test]
async fn applying_does_what_the_plan_says_and_leaves_other_listeners_connections_alone() {
    let clusters = Clusters::start().await;
    let listening_hosts = async || {
        let mut open = Vec::new();
        for host in ["127.0.0.1", "127.0.0.2", "127.0.0.3", "[::1]"] {
            open.extend(
                TcpStream::connect(clusters.address_on(host))
                    .await
                    .ok()
                    .map(|_| host),
            );
        }
        open
    };
    let connect = async |peer| {
        workload(peer, "web")
            .await
            .connect(Target::peer("east", "db"))
            .await
            .unwrap()
    };
    let put = |list| ConfigChange::put(entry_from_json(gateway_networks(list)));
    let mut original_stream = connect(&clusters.far).await;
    clusters
        .east
        .config()
        .plan([put(json!([public()]))])
        .await
        .unwrap();
    assert_eq!(
        listening_hosts().await,
        ["127.0.0.1"],
        "a plan does nothing"
    );

    assert_eq!(
        clusters.plan_and_apply(put(json!([private()]))).await,
        [
            "~ the gateway mesh-gateway keeps the listener 127.0.0.1:P, which is now on no network, and so admits only exports and peering streams",
            "+ the gateway mesh-gateway gains the listener 127.0.0.2:P on the trusted network private",
            "~ the peer near is told to dial 127.0.0.2:P",
            "! the network private is short of gateways: it has 1 and wants 2",
        ]
    );
    clusters
        .wait_for_announced_hosts(&clusters.near, &["127.0.0.2"])
        .await;
    assert_eq!(
        listening_hosts().await,
        ["127.0.0.1", "127.0.0.2"],
        "no untrusted listener is opened"
    );
    let mut private_stream = connect(&clusters.near).await;

    assert_eq!(
        clusters
            .plan_and_apply(put(json!([private(), public()])))
            .await[..3],
        [
            "+ the gateway mesh-gateway gains the listener 127.0.0.3:P on the untrusted network public",
            "+ the gateway mesh-gateway gains the listener [::1]:P on the untrusted network public",
            "~ the peer far is told to dial 127.0.0.3:P, [::1]:P",
        ]
    );
    clusters
        .wait_for_announced_hosts(&clusters.far, &["127.0.0.3", "[::1]"])
        .await;
    assert_eq!(listening_hosts().await.len(), 4);
    let mut public_stream = connect(&clusters.far).await;
    assert!(echoes(&mut private_stream).await);

    assert_eq!(
        clusters.plan_and_apply(put(json!([public()]))).await,
        [
            "- the gateway mesh-gateway loses the listener 127.0.0.2:P on the trusted network private",
            "~ the peer near is told to dial 127.0.0.1:P",
        ]
    );
    assert_closes_promptly(&mut private_stream).await;
    clusters
        .wait_for_announced_hosts(&clusters.near, &["127.0.0.1"])
        .await;
    assert_eq!(listening_hosts().await, ["127.0.0.1", "127.0.0.3", "[::1]"]);
    assert!(echoes(&mut public_stream).await);

    let key = ConfigKey::new(ConfigKind::GatewayNetworks, "default").unwrap();
    assert_eq!(
        clusters
            .plan_and_apply(ConfigChange::delete(key))
            .await
            .iter()
            .filter(|line| line.contains("loses"))
            .count(),
        2
    );
    clusters
        .wait_for_announced_hosts(&clusters.far, &["127.0.0.1"])
        .await;
    assert_eq!(listening_hosts().await, ["127.0.0.1"]);
    assert!(echoes(&mut original_stream).await);
}

#[tokio::test]
async fn a_peer_whose_network_has_no_gateway_is_not_sent_over_another() {
    let clusters = Clusters::start().await;
    configure(
        &clusters.east,
        [gateway_networks(
            json!([{"Name": "elsewhere", "CIDRs": ["2001:db8::/32"], "Peers": ["far"]}]),
        )],
    )
    .await;
    clusters.wait_for_announced_hosts(&clusters.far, &[]).await;
    peering_status_when(&clusters.east, "far", |peering| {
        peering
            .problems
            .values()
            .any(|problem| problem.contains("no mesh gateway for this peer"))
    })
    .await;
    clusters
        .wait_for_announced_hosts(&clusters.near, &["127.0.0.1"])
        .await;
}

#[tokio::test]
async fn an_address_that_is_taken_is_not_announced_until_it_has_been_bound() {
    let clusters = Clusters::start().await;
    let blocking_listener = std::net::TcpListener::bind(clusters.address_on("127.0.0.3")).unwrap();
    configure(&clusters.east, [gateway_networks(json!([public()]))]).await;
    clusters
        .wait_for_announced_hosts(&clusters.far, &["[::1]"])
        .await;
    drop(blocking_listener);
    clusters
        .wait_for_announced_hosts(&clusters.far, &["127.0.0.3", "[::1]"])
        .await;
}

#[tokio::test]
async fn a_server_name_that_matches_both_a_subset_and_a_service_is_not_routed() {
    let clusters = Clusters::start().await;
    let subset = resolver("internal", json!({"Subsets": {"v1": {}}}));
    configure(
        &clusters.east,
        [gateway_networks(json!([private()])), subset.clone()],
    )
    .await;
    clusters
        .wait_for_announced_hosts(&clusters.near, &["127.0.0.2"])
        .await;
    let name = "v1.internal.default.east.internal.east.test";
    assert!(clusters.admits("127.0.0.2", name).await);
    echo_service(&clusters.east, "v1.internal").await;
    assert!(!clusters.admits("127.0.0.2", name).await);
    assert_error(
        try_configure(&clusters.east, [subset]).await,
        meshpact::ErrorKind::Conflict,
        "would share a TLS server name",
    );
}
