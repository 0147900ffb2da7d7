//! A host program's `Connector` opens every outbound connection of the mesh.

use std::{io, net::SocketAddr, sync::Arc};

use meshpact::{
    Cluster, ErrorKind, Target,
    model::Action,
    parts::{BoxFuture, ConnectRequest, Connector, Socket},
};
use parking_lot::Mutex;
use tokio::{io::DuplexStream, net::TcpStream, sync::mpsc};

use super::named_router;
use crate::support::{
    assert_error, cluster_builder, configure, default_protocol_entry, export_and_allow, get,
    http_service, listener, peer, wait_for_imports, with_timeout, workload,
};

/// Connects over TCP, and records each address.
#[derive(Clone, Default)]
struct Recording(Arc<Mutex<Vec<SocketAddr>>>);

impl Recording {
    fn has_dialed(&self, address: SocketAddr) -> bool {
        self.0.lock().contains(&address)
    }
}

impl Connector for Recording {
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        self.0.lock().push(request.address);
        Box::pin(async move { Ok(Box::new(TcpStream::connect(request.address).await?) as _) })
    }
}

/// Connects over a pipe in memory, and sends the pipe's other end to the test.
struct InMemory(mpsc::UnboundedSender<(ConnectRequest, DuplexStream)>);

impl Connector for InMemory {
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let (near, far) = tokio::io::duplex(16 << 10);
            self.0
                .send((request, far))
                .map_err(|_| io::Error::other("the network is gone"))?;
            Ok(Box::new(near) as _)
        })
    }
}

#[tokio::test]
async fn a_connector_opens_the_connections_of_peerings_workloads_and_gateways() {
    // A gateway passes a `tcp` service's connections through, and terminates those of an `http` one.
    for protocol in ["tcp", "http"] {
        let from_east = Recording::default();
        let from_west = Recording::default();
        let east = cluster_builder("east")
            .connector(from_east.clone())
            .start()
            .await
            .unwrap();
        let west = cluster_builder("west")
            .connector(from_west.clone())
            .start()
            .await
            .unwrap();
        configure(&east, [default_protocol_entry(protocol)]).await;
        let api = http_service(&east, "api", named_router("east")).await;
        export_and_allow(&east, "api", "west").await;
        peer(&east, &west).await;
        wait_for_imports(&west, "east", &["api"]).await;
        assert!(from_west.has_dialed(east.peering_addr().unwrap()));

        let web = workload(&west, "web").await;
        assert_eq!(get(&web, Target::peer("east", "api"), "/").await.0, 200);
        assert!(
            from_west.has_dialed(east.gateway_addr().unwrap()),
            "{protocol}"
        );
        assert!(from_east.has_dialed(api), "{protocol}");
    }
}

#[tokio::test]
async fn a_connector_can_supply_a_stream_that_is_not_tcp() {
    let (sender, mut pipes) = mpsc::unbounded_channel();
    let builder = Cluster::builder("east").default_policy(Action::Allow);
    let east = builder.connector(InMemory(sender)).start().await.unwrap();
    let api = workload(&east, "api").await;
    // This listener never accepts, so a response can come only over the pipe.
    let registered = api.listen("127.0.0.1:0").await.unwrap();

    let serving = async {
        let (request, pipe) = with_timeout(pipes.recv()).await.unwrap();
        tokio::spawn(async move { api.serve_http(pipe, named_router("api")).await });
        request
    };
    let web = workload(&east, "web").await;
    let (response, request) = tokio::join!(get(&web, "api", "/"), serving);
    assert_eq!(response, (200, "api for web: GET / ".into()));
    assert_eq!(request.address, registered.local_addr());
    assert_eq!(
        request.registered.to_string(),
        registered.local_addr().to_string()
    );
}

#[tokio::test]
async fn a_connectors_error_reaches_the_caller() {
    let (sender, _) = mpsc::unbounded_channel();
    let east = Cluster::builder("east")
        .connector(InMemory(sender))
        .start()
        .await
        .unwrap();
    let _registered = listener(&east, "api").await;
    let web = workload(&east, "web").await;
    assert_error(
        with_timeout(web.connect("api")).await,
        ErrorKind::Unavailable,
        "the network is gone",
    );
}
