//! Tests of peers that misuse a tunnel. The hostile end is scripted, and has its own cluster's keys.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use hyper::{client::conn::http2::SendRequest, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use meshpact::{
    Body, ClusterBuilder, Consumer,
    model::{Instance, ServiceKind},
};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::*;

const PROTOCOL: &[u8] = b"meshpact-tunnel";

/// A cluster in the trust domain `<name>.test`, with a CA that signs whatever the test asks for.
struct ClusterWithCa {
    cluster: Cluster,
    ca: TestCa,
}

impl ClusterWithCa {
    async fn start(name: &str, build: impl FnOnce(ClusterBuilder) -> ClusterBuilder) -> Self {
        let ca = TestCa::root();
        let builder = build(Cluster::builder(name).identity(ca.authority(name)));
        let cluster = builder.start().await.unwrap();
        Self { cluster, ca }
    }

    async fn listening(name: &str) -> Self {
        Self::start(name, |it| it.gateway("127.0.0.1:0")).await
    }

    fn certificate(&self, id: &str) -> ChainAndKey {
        self.ca.sign(&params_with_uris(&[id]))
    }
}

fn gateway_id(cluster: &str) -> String {
    format!("spiffe://{cluster}.test/gateway/mesh/dc/{cluster}")
}

/// Asks the hub's gateway for a tunnel, and returns the connection if the gateway starts HTTP/2 on it.
async fn request_tunnel(
    hub: &Cluster,
    identity: Option<ChainAndKey>,
) -> Option<TlsStream<TcpStream>> {
    let mut config = insecure_client_config(identity, rustls::ALL_VERSIONS);
    config.alpn_protocols = vec![PROTOCOL.into()];
    let address = hub.gateway_addr().unwrap();
    let mut tls = tls_connect(address, "default.tunnel.hub.test", config)
        .await
        .ok()?;
    let received = with_timeout(tls.fill_buf()).await;
    received
        .is_ok_and(|it| it.starts_with(b"PRI"))
        .then_some(tls)
}

/// The exporter's end of a tunnel, which answers the heartbeat's stream and leaves the rest to the test.
struct ScriptedExporter {
    heartbeat: h2::SendStream<bytes::Bytes>,
    hub_heartbeat: h2::RecvStream,
    calls: tokio::sync::mpsc::UnboundedReceiver<h2::server::SendResponse<bytes::Bytes>>,
}

impl ScriptedExporter {
    async fn open(hub: &Cluster, shop: &ClusterWithCa) -> Self {
        let identity = shop.certificate(&gateway_id(shop.cluster.datacenter().as_str()));
        let tls = request_tunnel(hub, Some(identity)).await.unwrap();
        let mut connection = h2::server::handshake(tls).await.unwrap();
        let (request, mut reply) = with_timeout(connection.accept()).await.unwrap().unwrap();
        let heartbeat = reply.send_response(http::Response::new(()), false).unwrap();
        let (sender, calls) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Ok((_, reply))) = connection.accept().await {
                _ = sender.send(reply);
            }
        });
        Self {
            heartbeat,
            hub_heartbeat: request.into_body(),
            calls,
        }
    }

    /// Returns whether the hub sends a heartbeat, as it does while it offers the tunnel to calls.
    async fn is_offered(&mut self) -> bool {
        matches!(with_timeout(self.hub_heartbeat.data()).await, Some(Ok(_)))
    }
}

#[tokio::test]
async fn only_the_gateway_of_a_peer_may_open_a_tunnel() {
    let hub = ClusterWithCa::listening("hub").await;
    let shop = ClusterWithCa::start("shop", |it| it).await;
    let rival = ClusterWithCa::start("rival", |it| it).await;
    let unpeered = ClusterWithCa::start("unpeered", |it| it).await;
    peer(&hub.cluster, &shop.cluster).await;
    peer(&hub.cluster, &rival.cluster).await;
    for (case, identity) in [
        ("no certificate", None),
        (
            "a service of a peer",
            Some(shop.certificate(&test_spiffe_id("shop", "till"))),
        ),
        (
            "a peer that claims another's ID",
            Some(rival.certificate(&gateway_id("shop"))),
        ),
        (
            "a gateway that is not a peer's",
            Some(unpeered.certificate(&gateway_id("unpeered"))),
        ),
        (
            "the hub's own gateway",
            Some(hub.certificate(&gateway_id("hub"))),
        ),
    ] {
        assert!(
            request_tunnel(&hub.cluster, identity).await.is_none(),
            "{case}"
        );
    }
    let identity = shop.certificate(&gateway_id("shop"));
    let mut tunnel = request_tunnel(&hub.cluster, Some(identity)).await.unwrap();

    hub.cluster.peerings().delete("shop").await.unwrap();
    let mut rest = Vec::new();
    let closing = tokio::time::timeout(Duration::from_secs(1), tunnel.read_to_end(&mut rest));
    assert!(closing.await.is_ok());
}

#[tokio::test]
async fn a_peers_tunnels_get_no_call_for_another_peer_and_are_limited_in_number() {
    let hub = ClusterWithCa::listening("hub").await;
    let rival = ClusterWithCa::start("rival", |it| it).await;
    peer(&hub.cluster, &rival.cluster).await;
    let mut tunnels = Vec::new();
    for number in 0..33 {
        let mut tunnel = ScriptedExporter::open(&hub.cluster, &rival).await;
        assert_eq!(tunnel.is_offered().await, number < 32, "{number}");
        tunnels.push(tunnel);
    }
    let Peered {
        hub,
        billing,
        shop: _shop,
    } = Peered::new(hub.cluster, dial_out_cluster("shop").await).await;
    wait_for_entrances(&hub, "till", 1).await;
    assert_many_calls_work(&billing, till()).await;
    assert!(tunnels.iter().all(|tunnel| tunnel.calls.is_empty()));
    assert_eq!(peering_status(&hub, "rival").await.tunnels.len(), 1);
}

#[tokio::test]
async fn a_tunnel_that_answers_no_call_is_passed_over_and_one_that_floods_is_retired() {
    let hub = ClusterWithCa::listening("hub").await;
    let shop = ClusterWithCa::start("shop", ClusterBuilder::dial_out).await;
    let peered = Peered::new(hub.cluster, shop.cluster.clone()).await;
    wait_for_entrances(&peered.hub, "till", 1).await;
    let mut mute = ScriptedExporter::open(&peered.hub, &shop).await;
    assert!(mute.is_offered().await);
    while mute.calls.is_empty() {
        mute.heartbeat.send_data(vec![0].into(), false).unwrap();
        assert!(can_call(&peered.billing, till()).await);
    }
    mute.heartbeat
        .send_data(vec![0; 1000].into(), false)
        .unwrap();
    with_timeout(async { while mute.is_offered().await {} }).await;
}

/// The importer's end of a tunnel, in which the test asks for whatever it likes.
struct ScriptedImporter {
    sender: SendRequest<Body>,
    _heartbeat: TokioIo<Upgraded>,
}

impl ScriptedImporter {
    /// Registers a gateway in `hub`, and returns the listener at which the shop will dial it.
    async fn register(hub: &Cluster) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut gateway = Instance::new("mesh-gateway", listener.local_addr().unwrap()).unwrap();
        gateway.service.kind = ServiceKind::MeshGateway;
        gateway
            .service
            .meta
            .insert("meshpact-tunnels".into(), "accepts".into());
        hub.catalog().register(gateway).await.unwrap();
        listener
    }

    /// Accepts the next tunnel as `identity`. Returns `None` if the shop refuses that identity.
    async fn accept(listener: &TcpListener, (chain, key): ChainAndKey) -> Option<Self> {
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        config.alpn_protocols = vec![PROTOCOL.into()];
        let (socket, _) = with_timeout(listener.accept()).await.unwrap();
        let tls = TlsAcceptor::from(Arc::new(config))
            .accept(socket)
            .await
            .ok()?;
        let mut sender = http2_handshake(tls).await;
        let mut heartbeat = open_stream(&mut sender).await;
        heartbeat.write_all(&[0]).await.unwrap();
        Some(Self {
            sender,
            _heartbeat: heartbeat,
        })
    }

    /// Returns whether a TLS handshake for `name` gets an answer through the tunnel.
    async fn reaches(&mut self, name: &str) -> bool {
        let config = insecure_client_config(None, &[&rustls::version::TLS13]);
        let stream = open_stream(&mut self.sender).await;
        let name = name.to_owned().try_into().unwrap();
        with_timeout(TlsConnector::from(Arc::new(config)).connect(name, stream))
            .await
            .is_ok()
    }
}

async fn open_stream(sender: &mut SendRequest<Body>) -> TokioIo<Upgraded> {
    let request = http::Request::connect("mesh:1")
        .body(Body::empty())
        .unwrap();
    let response = with_timeout(sender.send_request(request)).await.unwrap();
    TokioIo::new(hyper::upgrade::on(response).await.unwrap())
}

#[tokio::test]
async fn a_tunnel_leads_only_to_what_is_exported_to_its_own_peer() {
    let hub = ClusterWithCa::start("hub", |it| it).await;
    let shop = ClusterWithCa::start("shop", ClusterBuilder::dial_out)
        .await
        .cluster;
    let bank = ClusterWithCa::listening("bank").await.cluster;
    peer(&bank, &shop).await;
    peer(&hub.cluster, &shop).await;
    echo_service(&bank, "loans").await;
    export_and_allow(&bank, "loans", "shop").await;
    for (service, consumer) in [("till", "hub"), ("safe", "bank")] {
        echo_service(&shop, service).await;
        shop.exports()
            .add(service, Consumer::peer(consumer))
            .await
            .unwrap();
    }
    let everything_local =
        gateway_networks(json!([{"Name": "in", "CIDRs": ["127.0.0.1/32"], "Trusted": true}]));
    configure(&shop, [everything_local, peer_through_gateways(true)]).await;
    let listener = ScriptedImporter::register(&hub.cluster).await;

    // The gateway's own listener has a route for each of these names.
    let others = [
        "safe.default.default.bank.external.shop.test",
        "safe.default.shop.internal.shop.test",
        "loans.default.default.shop.external.bank.test",
        "server.shop.peering.shop.test",
        "server.bank.peering.bank.test",
    ];
    for name in others {
        let config = || insecure_client_config(None, &[&rustls::version::TLS13]);
        eventually(async || {
            tls_connect(shop.gateway_addr().unwrap(), name, config())
                .await
                .is_ok()
        })
        .await;
    }
    let identity = hub.certificate(&gateway_id("hub"));
    let mut tunnel = ScriptedImporter::accept(&listener, identity).await.unwrap();
    let unexported = [
        "safe.default.default.hub.external.shop.test",
        "default.tunnel.shop.test",
    ];
    for name in others.into_iter().chain(unexported) {
        assert!(!tunnel.reaches(name).await, "{name}");
    }
    assert!(
        tunnel
            .reaches("till.default.default.hub.external.shop.test")
            .await
    );
}

#[tokio::test]
async fn a_gateway_opens_its_tunnel_only_to_the_gateway_of_that_peer() {
    let hub = ClusterWithCa::start("hub", |it| it).await;
    let bank = ClusterWithCa::start("bank", |it| it).await;
    let shop = dial_out_cluster("shop").await;
    peer(&bank.cluster, &shop).await;
    peer(&hub.cluster, &shop).await;
    let listener = ScriptedImporter::register(&hub.cluster).await;
    for (case, identity) in [
        (
            "another peer's gateway",
            bank.certificate(&gateway_id("bank")),
        ),
        (
            "another peer that claims the hub's ID",
            bank.certificate(&gateway_id("hub")),
        ),
        (
            "a service of the hub",
            hub.certificate(&test_spiffe_id("hub", "billing")),
        ),
    ] {
        assert!(
            ScriptedImporter::accept(&listener, identity)
                .await
                .is_none(),
            "{case}"
        );
    }
    let identity = hub.certificate(&gateway_id("hub"));
    assert!(
        ScriptedImporter::accept(&listener, identity)
            .await
            .is_some()
    );
}

#[tokio::test]
async fn silent_calls_in_a_tunnel_are_shed_and_keep_no_call_out() {
    let hub = ClusterWithCa::start("hub", |it| it).await;
    let few_handshakes = limits(|it| it.max_handshakes = 4);
    let shop = ClusterWithCa::start("shop", |it| it.dial_out().limits(few_handshakes)).await;
    let _peered = Peered::new(hub.cluster.clone(), shop.cluster).await;
    let listener = ScriptedImporter::register(&hub.cluster).await;
    let identity = hub.certificate(&gateway_id("hub"));
    let mut tunnel = ScriptedImporter::accept(&listener, identity).await.unwrap();
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(open_stream(&mut tunnel.sender).await);
    }
    assert!(
        tunnel
            .reaches("till.default.default.hub.external.shop.test")
            .await
    );
    for stream in &mut silent[..16] {
        assert_closes_promptly(stream).await;
    }
}

#[tokio::test]
async fn a_hub_that_never_closes_its_retired_tunnels_holds_a_bounded_number_of_connections() {
    let hub = ClusterWithCa::start("hub", |it| it).await;
    let long_handshakes = limits(|it| it.handshake_timeout = Duration::from_secs(600));
    let shop = ClusterWithCa::start("shop", |it| it.dial_out().limits(long_handshakes)).await;
    peer(&hub.cluster, &shop.cluster).await;
    let mut streams = Vec::new();
    for _ in 0..130 {
        // The shop retires a tunnel whose address is withdrawn, but an open stream keeps it from closing.
        let listener = ScriptedImporter::register(&hub.cluster).await;
        let identity = hub.certificate(&gateway_id("hub"));
        let mut tunnel = ScriptedImporter::accept(&listener, identity).await.unwrap();
        streams.push(open_stream(&mut tunnel.sender).await);
        let gateway = Instance::new("mesh-gateway", listener.local_addr().unwrap()).unwrap();
        let address = gateway.address().unwrap().to_string();
        let is_open =
            |it: &meshpact::Peering| it.tunnels.iter().any(|it| it.peer_address == address);
        peering_status_when(&shop.cluster, "hub", is_open).await;
        hub.cluster
            .catalog()
            .deregister(&gateway.key())
            .await
            .unwrap();
    }
    for stream in &mut streams[..2] {
        assert_closes_promptly(stream).await;
    }
    assert!(streams[2].read(&mut [0]).now_or_never().is_none());
}
