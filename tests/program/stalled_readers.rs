//! Measures the memory that a peer's stalled readers cost each proxy on their way.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Barrier,
};

use crate::{harness::*, support::*};

const READERS: usize = 200;
/// How many calls run at once after the readers have left.
const CONCURRENT_CALLS: usize = 32;
/// How much of each response is written. This is more than two flow-control windows. Without a limit,
/// the TCP connections between the proxies would take gigabytes of the kernel's memory.
const BODY_BYTES: usize = 3 << 20;

/// Starts an application whose response to `/endless` never ends. Returns its address, and a count of
/// its writes. The bodies begin only once every reader has connected, so that they delay no handshake.
async fn start_application() -> (SocketAddr, Arc<AtomicUsize>) {
    static FILLER: [u8; 64 << 10] = [b'x'; 64 << 10];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let writes = Arc::new(AtomicUsize::new(0));
    let counter = writes.clone();
    let all_connected = Arc::new(Barrier::new(READERS));
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let counter = counter.clone();
            let all_connected = all_connected.clone();
            // With a small buffer, the writes stop only when the sidecar has stopped reading.
            SockRef::from(&socket)
                .set_send_buffer_size(64 << 10)
                .unwrap();
            tokio::spawn(async move {
                let mut request = [0; 4096];
                _ = socket.read(&mut request).await;
                _ = socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                if !request.starts_with(b"GET /endless") {
                    return;
                }
                all_connected.wait().await;
                for _ in 0..BODY_BYTES / FILLER.len() {
                    _ = socket.write_all(&FILLER).await;
                    counter.fetch_add(1, Relaxed);
                }
                _ = socket.read(&mut request).await;
            });
        }
    });
    (address, writes)
}

async fn call_succeeds(upstream: SocketAddr) -> bool {
    // A sidecar that cannot reach its upstream yet may reset the connection at once.
    let Ok(mut socket) = TcpStream::connect(upstream).await else {
        return false;
    };
    let mut response = String::new();
    _ = socket.write_all(b"GET / HTTP/1.0\r\n\r\n").await;
    _ = socket.read_to_string(&mut response).await;
    response.contains(" 200 OK")
}

/// Asks for the endless response, and reads only its first byte.
async fn stalled_reader(upstream: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    // Small segments also keep the sender's kernel from buffering megabytes for this reader.
    SockRef::from(&socket).set_tcp_mss(1000).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut reader = socket.connect(upstream).await.unwrap();
    let request = b"GET /endless HTTP/1.1\r\nhost: api\r\n\r\n";
    reader.write_all(request).await.unwrap();
    assert_eq!(reader.read_u8().await.unwrap(), b'H');
    reader
}

async fn assert_memory_is_bounded_and_given_back(protocol: &str) {
    let (east, west) = peered_servers().await;
    let defaults = format!(r#"Kind = "proxy-defaults"  Config {{ protocol = "{protocol}" }}"#);
    let written = east.run_with_stdin("config write -", defaults).await;
    written.success_stdout();
    let (application, writes) = start_application().await;
    east.register("api", application.port(), free_address(), "")
        .await;
    east.export_all_to("west").await;
    east.write_intention("api", r#"Name = "web"  Peer = "west"  Action = "allow""#)
        .await;
    let upstream = free_address();
    let to_api = format!(
        r#"{{ destination_name = "api", destination_peer = "east", local_bind_port = {} }}"#,
        upstream.port()
    );
    west.register("web", 1, free_address(), &to_api).await;
    let proxies = [
        Process::start(east.command("sidecar --sidecar-for api")).await,
        Process::start(east.command(&format!("gateway --address {}", free_address()))).await,
        Process::start(west.command("sidecar --sidecar-for web")).await,
    ];
    eventually(async || call_succeeds(upstream).await).await;
    let before = proxies.each_ref().map(Process::anonymous_mib);
    let growth =
        || [0, 1, 2].map(|index| proxies[index].anonymous_mib().saturating_sub(before[index]));

    let readers = (0..READERS).map(|_| stalled_reader(upstream));
    let readers = with_timeout(futures_util::future::join_all(readers)).await;
    // No event signals that every buffer is full, so wait until the application has stopped writing.
    let mut writes_before = usize::MAX;
    while std::mem::replace(&mut writes_before, writes.load(Relaxed)) != writes_before {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let held = growth();
        assert!(held.iter().all(|mib| *mib < 64), "{held:?}");
    }
    println!(
        "MiB held by the callee's sidecar, the gateway and the caller's sidecar: {:?}",
        growth()
    );

    drop(readers);
    // The allocator returns freed memory to the system only after a certain number of allocations. With one
    // call at a time, that can take a minute.
    eventually(async || {
        let calls = (0..CONCURRENT_CALLS).map(|_| call_succeeds(upstream));
        let outcomes = futures_util::future::join_all(calls).await;
        outcomes.iter().all(|has_succeeded| *has_succeeded) && growth().iter().all(|mib| *mib < 16)
    })
    .await;
}

#[tokio::test]
async fn stalled_http_responses_take_little_memory_and_give_it_back() {
    assert_memory_is_bounded_and_given_back("http").await;
}

#[tokio::test]
async fn stalled_tcp_connections_take_little_memory_and_give_it_back() {
    assert_memory_is_bounded_and_given_back("tcp").await;
}
