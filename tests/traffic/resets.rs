//! Tests that the way a TCP stream ends is preserved across the mesh: a reset arrives as a reset,
//! and a clean close as a clean close.

use std::io;

use meshpact::{Cluster, Limits, Reset, Target, model::Action, relay};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::harness::*;

trait Stream: AsyncRead + AsyncWrite + Reset + Unpin {}
impl<T: AsyncRead + AsyncWrite + Reset + Unpin> Stream for T {}

/// Sends a few bytes from `sender` to `receiver`, and then drops `sender`, with a reset if `aborts`
/// is set. Returns the result of the receiver's next read.
async fn end_stream(
    mut sender: impl Stream,
    mut receiver: impl Stream,
    aborts: bool,
) -> io::Result<usize> {
    sender.write_all(b"half").await.unwrap();
    sender.flush().await.unwrap();
    with_timeout(receiver.read_exact(&mut [0; 4]))
        .await
        .unwrap();
    sender.set_reset_on_drop(aborts);
    drop(sender);
    with_timeout(receiver.read(&mut [0])).await
}

/// Asserts that a reset and a clean close each reach the other end, in both directions. `connect`
/// returns the client and server ends of a new connection.
async fn assert_resets_and_closes_propagate<C: Stream, S: Stream>(
    mut connect: impl AsyncFnMut() -> (C, S),
) {
    for aborts in [true, false] {
        let expected = if aborts {
            Err(io::ErrorKind::ConnectionReset)
        } else {
            Ok(0)
        };
        let (client, server) = with_timeout(connect()).await;
        assert_eq!(
            end_stream(client, server, aborts)
                .await
                .map_err(|error| error.kind()),
            expected,
            "from the client"
        );
        let (client, server) = with_timeout(connect()).await;
        assert_eq!(
            end_stream(server, client, aborts)
                .await
                .map_err(|error| error.kind()),
            expected,
            "from the server"
        );
    }
}

async fn allow_all_cluster(name: &str) -> Cluster {
    cluster_builder(name)
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap()
}

#[tokio::test]
async fn resets_and_closes_propagate_through_sidecars_and_gateways() {
    let east = allow_all_cluster("east").await;
    let west = allow_all_cluster("west").await;
    peer(&east, &west).await;
    let application = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _db = TestSidecar::inbound(&east, "db", application.local_addr().unwrap()).await;
    export_and_allow(&east, "db", "west").await;
    wait_for_value(
        workload(&west, "web")
            .await
            .resolve(Target::peer("east", "db"))
            .await,
        |endpoints| !endpoints.is_empty(),
    )
    .await;

    let via_both_gateways = json!({
        "DestinationName": "db",
        "DestinationPeer": "east",
        "MeshGateway": {"Mode": "local"},
    });
    for (cluster, upstream) in [
        (&east, json!({"DestinationName": "db"})),
        (&west, via_both_gateways),
    ] {
        let web = TestSidecar::outbound(cluster, "web", upstream).await;
        assert_resets_and_closes_propagate(async || {
            (web.dial().await, application.accept().await.unwrap().0)
        })
        .await;
    }
}

#[tokio::test]
async fn resets_and_closes_propagate_between_workloads() {
    let east = allow_all_cluster("east").await;
    let mut db = listener(&east, "db").await;
    let web = workload(&east, "web").await;
    assert_resets_and_closes_propagate(async || {
        tokio::try_join!(web.connect("db"), db.accept()).unwrap()
    })
    .await;
}

#[tokio::test]
async fn resets_and_closes_propagate_through_relay() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pair = async || {
        let client = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        (client, listener.accept().await.unwrap().0)
    };
    assert_resets_and_closes_propagate(async || {
        let (client, downstream) = pair().await;
        let (upstream, server) = pair().await;
        tokio::spawn(async move { relay(downstream, upstream, &Limits::default()).await });
        (client, server)
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_a_deny_cuts_short_is_reset_at_both_applications() {
    let east = allow_all_cluster("east").await;
    let application = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _db = TestSidecar::inbound(&east, "db", application.local_addr().unwrap()).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "db"})).await;
    let mut client = web.dial().await;
    let (mut server, _) = with_timeout(application.accept()).await.unwrap();
    server.write_all(b"half").await.unwrap();
    with_timeout(client.read_exact(&mut [0; 4])).await.unwrap();

    east.intentions().deny("web", "db").await.unwrap();
    for stream in [&mut client, &mut server] {
        assert_eq!(
            assert_closes_promptly(stream)
                .await
                .map(|error| error.kind()),
            Some(io::ErrorKind::ConnectionReset)
        );
    }
}

#[tokio::test]
async fn an_http_1_0_response_that_breaks_off_does_not_look_complete() {
    let east = permissive_http_cluster("east").await;
    let application = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _api = TestSidecar::inbound(&east, "api", application.local_addr().unwrap()).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    for (ending, expected) in [
        ("", Err(io::ErrorKind::ConnectionReset)),
        ("0\r\n\r\n", Ok(0)),
    ] {
        let mut client = web.dial().await;
        client
            .write_all(b"GET / HTTP/1.0\r\nhost: api\r\n\r\n")
            .await
            .unwrap();
        let (mut server, _) = with_timeout(application.accept()).await.unwrap();
        read_past(&mut server, b"\r\n\r\n").await;
        let head = "HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n";
        server
            .write_all(format!("{head}4\r\nhalf\r\n").as_bytes())
            .await
            .unwrap();
        read_past(&mut client, b"half").await;
        server.write_all(ending.as_bytes()).await.unwrap();
        drop(server);
        assert_eq!(
            with_timeout(client.read(&mut [0]))
                .await
                .map_err(|error| error.kind()),
            expected
        );
    }
}

/// Reads from `stream` up to and including the bytes `end`.
async fn read_past(stream: &mut TcpStream, end: &[u8]) {
    let mut seen = Vec::new();
    while !seen.ends_with(end) {
        seen.push(with_timeout(stream.read_u8()).await.unwrap());
    }
}
