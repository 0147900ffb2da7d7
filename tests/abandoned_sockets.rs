//! Tests half-closed connections through two relays and a gateway.
//!
//! The test counts the process's open files, so it needs a test binary of its own.
#![cfg(unix)]

mod support;

use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

use meshpact::{Mesh, Target, relay};
use support::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

const CLIENTS: usize = 1000;
const REPLY_BYTES: usize = 10_000_000;
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

fn open_files() -> usize {
    std::fs::read_dir("/dev/fd").unwrap().count()
}

/// Listens on a loopback port, spawns `handle` for each connection, and returns the address.
async fn serve<F: Future<Output = ()> + Send + 'static>(
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(handle(socket));
        }
    });
    address
}

/// Reads a one-byte command. For `l` ("long"), it waits for the client to half-close and then sends
/// a long reply. For `q` ("quit"), it closes without a reply.
async fn handle_command(mut socket: TcpStream) {
    if socket.read_u8().await.unwrap() == b'l' {
        socket.read_to_end(&mut Vec::new()).await.unwrap();
        socket.write_all(&vec![7; REPLY_BYTES]).await.unwrap();
    }
}

#[tokio::test]
async fn a_long_reply_follows_a_half_close_and_abandoned_sockets_are_freed() {
    let needed = 8 * CLIENTS as u64;
    assert!(
        rlimit::increase_nofile_limit(needed).unwrap() >= needed,
        "this test needs `ulimit -n {needed}`"
    );
    let clock = Clock::pause();
    let start = async |name, dedicated_connections| {
        cluster_builder(name)
            .limits(limits(|limits| {
                limits.half_close_timeout = HALF_CLOSE_TIMEOUT;
                limits.dedicated_connections = dedicated_connections;
            }))
            .start()
            .await
            .unwrap()
    };
    let east = start("east", 0).await;
    let west = start("west", usize::MAX).await;
    let north = start("north", 0).await;
    for caller in [&west, &north] {
        peer(&east, caller).await;
        export_and_allow(&east, "db", caller.datacenter().as_str()).await;
    }

    let app = serve(handle_command).await;
    let db = workload(&east, "db").await;
    let mut inbound = db.listen("127.0.0.1:0").await.unwrap();
    tokio::spawn(async move {
        while let Ok(stream) = inbound.accept().await {
            let db = db.clone();
            tokio::spawn(async move {
                relay(stream, TcpStream::connect(app).await.unwrap(), db.limits()).await
            });
        }
    });
    // Each client has its own socket, and two in each of three relays.
    check_half_closes(&clock, &west, 7 * CLIENTS..=7 * CLIENTS, Duration::ZERO).await;
    // Multiplexed calls share the four sockets that carry mTLS. A carrier closes in several steps, which
    // have timers of their own.
    let tick = Duration::from_millis(1);
    check_half_closes(&clock, &north, 3 * CLIENTS..=4 * CLIENTS, tick).await;
}

/// Calls `db` from `caller`. While the clients' connections are half closed, the number of their sockets
/// must be within `sockets`. The clock runs in steps of `tick` while the test waits for them to close.
async fn check_half_closes(
    clock: &Clock,
    caller: &Mesh,
    sockets: RangeInclusive<usize>,
    tick: Duration,
) {
    let web = workload(caller, "web").await;
    let outbound = serve(move |socket| {
        let web = web.clone();
        async move {
            _ = relay(
                socket,
                web.connect(Target::peer("east", "db")).await.unwrap(),
                web.limits(),
            )
            .await
        }
    });
    let outbound = outbound.await;
    let send_command = async |command: &[u8], half_close: bool| {
        let mut client = TcpStream::connect(outbound).await.unwrap();
        let mut reply = Vec::new();
        client.write_all(command).await.unwrap();
        if half_close {
            client.shutdown().await.unwrap();
        }
        with_timeout(client.read_to_end(&mut reply)).await.unwrap();
        (client, reply)
    };

    let wait_for_files = async |count| {
        clock
            .run(tick, eventually(async || open_files() == count))
            .await;
    };

    // Only the listeners and the sockets of the peering streams remain open.
    clock.advance(2 * HALF_CLOSE_TIMEOUT).await;
    let baseline = open_files();

    assert!(send_command(b"l", true).await.1 == vec![7; REPLY_BYTES]);
    clock.advance(2 * HALF_CLOSE_TIMEOUT).await;
    wait_for_files(baseline).await;

    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        clients.push(send_command(b"q", false).await.0);
    }
    clock
        .advance(HALF_CLOSE_TIMEOUT - Duration::from_secs(1))
        .await;
    let open = open_files() - baseline;
    assert!(sockets.contains(&open), "{open} sockets are open");
    clock.advance(Duration::from_secs(2)).await;
    wait_for_files(baseline + CLIENTS).await;
    drop(clients);
    assert_eq!(open_files(), baseline);
}
