//! Tests `relay`, which copies bytes between two streams in both directions.

use std::{io, time::Duration};

use meshpact::{Limits, relay};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufWriter, DuplexStream, duplex},
    task::JoinHandle,
};

use crate::support::*;

/// Spawns a relay, and returns the client's stream, the server's stream and the relay's task. The
/// relay's writers buffer bytes until they are flushed, as TLS streams do.
fn spawn_relay() -> (
    DuplexStream,
    DuplexStream,
    JoinHandle<io::Result<(u64, u64)>>,
) {
    let (client, client_side) = duplex(1000);
    let (server_side, server) = duplex(1000);
    (
        client,
        server,
        tokio::spawn(async {
            relay(
                BufWriter::new(client_side),
                BufWriter::new(server_side),
                &Limits::default(),
            )
            .await
        }),
    )
}

#[tokio::test(start_paused = true)]
async fn bytes_are_flushed_when_the_sender_pauses_and_an_idle_connection_stays_open() {
    let (mut client, server, _relay) = spawn_relay();
    tokio::spawn(echo(server));
    for _ in 0..2 {
        assert!(echoes(&mut client).await);
        tokio::time::sleep(Duration::from_secs(86_400)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_connection_lives_while_it_carries_data() {
    let (mut client, mut server, relay) = spawn_relay();
    client.write_all(b"ask").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(server.read_to_end(&mut Vec::new()).await.unwrap(), 3);
    for _ in 0..10 {
        tokio::time::sleep(Duration::from_secs(59)).await;
        server.write_all(b".").await.unwrap();
    }
    drop(server);
    assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 10);
    assert_eq!(relay.await.unwrap().unwrap(), (3, 10));
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_connection_that_stays_silent_is_dropped() {
    let (_client, mut server, relay) = spawn_relay();
    let start = tokio::time::Instant::now();
    server.shutdown().await.unwrap();
    assert_eq!(
        relay.await.unwrap().unwrap_err().kind(),
        io::ErrorKind::TimedOut
    );
    assert_eq!(start.elapsed().as_secs(), 60);
}

#[tokio::test]
async fn a_reply_still_arrives_when_the_server_has_stopped_reading() {
    let (mut client, mut server, relay) = spawn_relay();
    let reply = vec![7; 900];
    server.write_all(&reply).await.unwrap();
    drop(server);
    _ = client.write_all(&[0; 900]).await;
    let mut received = Vec::new();
    client.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, reply);
    assert_eq!(
        relay.await.unwrap().unwrap_err().kind(),
        io::ErrorKind::BrokenPipe
    );
}

#[tokio::test]
async fn every_byte_arrives_in_order_as_the_buffers_grow_and_shrink() {
    let (client, client_side) = duplex(1 << 20);
    let (server_side, server) = duplex(70_001);
    tokio::spawn(async { relay(client_side, server_side, &Limits::default()).await });
    tokio::spawn(echo(server));
    let (mut reader, mut writer) = tokio::io::split(client);
    for size in [1, 4096, 3_000_000, 5, 65_537, 2] {
        let sent = (0..size)
            .map(|number| (number % 251) as u8)
            .collect::<Vec<_>>();
        let mut received = vec![0; size];
        with_timeout(async {
            tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))
        })
        .await
        .unwrap();
        assert!(sent == received, "{size} bytes");
    }
}
