//! Tests that no port can be exhausted by abusive clients, and that valid traffic keeps working in
//! the meantime. `deployment` starts the processes under test with low resource limits.

mod deployment;

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use meshpact::{PeeringState, Remote, Target};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use self::deployment::*;
use crate::{harness::*, raw, support::*};

/// A number of clients that exceeds a process's file descriptor limit.
const FLOOD_SIZE: usize = MAX_FILE_DESCRIPTORS + 50;
/// The value of `max_connections` that a process derives from its file descriptor limit.
const MAX_CONNECTIONS: usize = MAX_FILE_DESCRIPTORS / 4;
const TLS_PORTS: [Port; 3] = [Port::Peering, Port::Gateway, Port::Inbound];
/// The HTTP/2 connection preface, followed by an empty `SETTINGS` frame.
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// The HPACK encoding of `GET http://api/`.
const H2_REQUEST: &[u8] = b"\x82\x86\x84\x01\x03api";
const REQUEST: &[u8] = b"GET /v1/status/leader HTTP/1.1\r\nhost: localhost\r\n\r\n";

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

fn tls_hello(name: String) -> Vec<u8> {
    let config = Arc::new(insecure_client_config(None, rustls::ALL_VERSIONS));
    let mut client = rustls::ClientConnection::new(config, name.try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

/// Returns the most that an unauthenticated client can send to `port` and still get a response.
async fn first_message(deployment: &Deployment, port: Port) -> Vec<u8> {
    match port {
        Port::Peering | Port::Gateway | Port::Inbound => tls_hello(deployment.server_name().await),
        Port::Api | Port::Admin | Port::Upstream => REQUEST.into(),
        Port::Dns => DNS_QUERY.into(),
    }
}

/// Opens a connection to each port that speaks HTTP/2, with the TLS handshake done where the port
/// needs one.
async fn http2_streams(deployment: &Deployment) -> [Box<dyn Stream>; 4] {
    let peering = tls_connect(
        deployment.address(Port::Peering),
        "any",
        insecure_client_config(None, rustls::ALL_VERSIONS),
    )
    .await;
    [
        Box::new(peering.unwrap()),
        Box::new(
            workload(&deployment.west, "web")
                .await
                .connect(Target::peer("east", "api"))
                .await
                .unwrap(),
        ),
        Box::new(
            workload(&deployment.east, "web")
                .await
                .connect("api")
                .await
                .unwrap(),
        ),
        Box::new(deployment.dial(Port::Upstream).await),
    ]
}

fn h2_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

async fn wait_for_close(mut stream: impl AsyncRead + Unpin) {
    _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

/// Sends `start`, followed by `chunk(0)`, `chunk(1)` and so on. Asserts that the other end closes
/// the connection within 48 MiB, which allows for what the kernel may buffer.
async fn assert_cut_off(stream: impl Stream, start: &[u8], chunk: impl Fn(u32) -> Vec<u8>) {
    let (reader, mut writer) = tokio::io::split(stream);
    let sending = async {
        let mut next = start.to_vec();
        let mut sent = 0;
        for number in 0.. {
            if writer.write_all(&next).await.is_err() {
                break;
            }
            sent += next.len();
            next = chunk(number);
            assert!(sent < 48 << 20, "the port is still reading after {start:?}");
        }
    };
    with_timeout(futures_util::future::join(sending, wait_for_close(reader))).await;
}

/// Floods each port with clients that send `part` of their first message and then stall. Asserts
/// that the excess clients are disconnected and that valid traffic still works.
async fn assert_stalled_clients_are_evicted(part: fn(&[u8]) -> &[u8]) {
    let deployment = Deployment::with_long_timeouts().await;
    for port in PORTS {
        let first_message = first_message(&deployment, port).await;
        let mut clients = FuturesUnordered::new();
        for _ in 0..FLOOD_SIZE {
            let mut socket = deployment.dial(port).await;
            _ = socket.write_all(part(&first_message)).await;
            if part(&first_message) == first_message {
                _ = with_timeout(socket.read_u8()).await;
            }
            clients.push(wait_for_close(socket));
        }
        with_timeout(clients.by_ref().take(FLOOD_SIZE - MAX_CONNECTIONS).count()).await;
        // The API gives evicted connections a moment to finish, so wait for their slots.
        if port == Port::Api {
            wait_for_free_slots(&deployment, port).await;
        }
        // Skip the upstream port (the last of `PORTS`) while the flood is holding its slots.
        deployment
            .assert_serves(&PORTS[..PORTS.len() - usize::from(port == Port::Upstream)])
            .await;
    }
    wait_for_free_slots(&deployment, Port::Upstream).await;
}

/// Waits until `port` serves many new clients at once, and has closed their connections again. A
/// single client would not be enough: it could take the only free slot, and still hold that slot
/// when the test's next request arrives.
async fn wait_for_free_slots(deployment: &Deployment, port: Port) {
    eventually(async || {
        let mut new_clients = Vec::new();
        for _ in 0..MAX_CONNECTIONS / 4 {
            let mut socket = deployment.dial(port).await;
            if socket.write_all(REQUEST).await.is_err() || socket.read_u8().await.is_err() {
                return false;
            }
            new_clients.push(socket);
        }
        for mut socket in new_clients {
            _ = socket.shutdown().await;
            wait_for_close(socket).await;
        }
        true
    })
    .await;
}

#[tokio::test]
async fn silent_clients_cannot_use_up_the_descriptors() {
    assert_stalled_clients_are_evicted(|_| &[]).await;
}

#[tokio::test]
async fn clients_that_stop_half_way_cannot_use_up_the_descriptors() {
    assert_stalled_clients_are_evicted(|first_message| &first_message[..first_message.len() / 2])
        .await;
}

#[tokio::test]
async fn clients_that_stall_after_a_response_cannot_use_up_the_descriptors() {
    assert_stalled_clients_are_evicted(|first_message| first_message).await;
}

#[tokio::test]
async fn a_process_that_is_out_of_descriptors_keeps_its_connections_and_recovers() {
    let mut deployment = Deployment::start("--limit max_connections=100000").await;
    let web = workload(&deployment.east, "web").await;
    let mut clients = Vec::new();
    assert_eq!(get(&web, "api", "/").await.0, 200);
    for _ in 0..FLOOD_SIZE {
        clients.push(deployment.dial(Port::Upstream).await);
    }
    deployment
        .sidecar()
        .wait_for_log("Too many open files")
        .await;
    assert_eq!(get(&web, "api", "/").await.0, 200);
    drop(clients);
    wait_for_free_slots(&deployment, Port::Upstream).await;
    deployment.assert_serves(&PORTS).await;
}

#[tokio::test]
async fn a_client_that_sends_slowly_and_never_stops_times_out() {
    let deployment =
        Deployment::start("--limit handshake_timeout=3s --limit idle_timeout=3s").await;
    let slow_clients = PORTS.map(async |port| {
        let start: &[u8] = match port {
            Port::Peering | Port::Gateway | Port::Inbound => b"\x16\x03\x01\x3f\0",
            Port::Api | Port::Admin | Port::Upstream => b"GET / HTTP/1.1\r\nname: ",
            Port::Dns => b"\x0f\xff",
        };
        let mut socket = deployment.dial(port).await;
        socket.write_all(start).await.unwrap();
        let mut pace = tokio::time::interval(std::time::Duration::from_millis(100));
        while socket.write_all(b"a").await.is_ok() {
            pace.tick().await;
        }
    });
    with_timeout(join_all(slow_clients)).await;
}

#[tokio::test]
async fn good_calls_go_on_beside_a_stream_of_abandoned_handshakes() {
    let deployment = Deployment::with_long_timeouts().await;
    let hello = tls_hello(deployment.server_name().await);
    let flood = TLS_PORTS.repeat(4).into_iter().map(async |port| {
        let udp = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for _ in 0..100 {
            let mut socket = deployment.dial(port).await;
            socket.write_all(&hello).await.unwrap();
            udp.send_to(&hello, deployment.address(Port::Dns))
                .await
                .unwrap();
            with_timeout(socket.read_u8()).await.unwrap();
        }
    });
    let good = async {
        for _ in 0..3 {
            deployment.assert_serves(&PORTS).await;
        }
    };
    tokio::join!(join_all(flood), good);
}

#[tokio::test]
async fn a_flood_of_http2_resets_ends_its_connection() {
    const HEADERS: u8 = 1;
    const RESET: u8 = 3;
    let deployment = Deployment::with_long_timeouts().await;
    let resets = |batch: u32| {
        let streams = (batch * 500..(batch + 1) * 500).map(|number| 2 * number + 1);
        streams
            .flat_map(|id| {
                [
                    h2_frame(HEADERS, 5, id, H2_REQUEST),
                    h2_frame(RESET, 0, id, &[0, 0, 0, 8]),
                ]
                .concat()
            })
            .collect()
    };
    let floods = http2_streams(&deployment)
        .await
        .map(|stream| assert_cut_off(stream, H2_PREFACE, resets));
    tokio::join!(join_all(floods), deployment.assert_serves(&PORTS));
    deployment.assert_serves(&PORTS).await;
}

#[tokio::test]
async fn a_message_without_end_is_cut_off() {
    const CONTINUATION: u8 = 9;
    let deployment = Deployment::with_long_timeouts().await;
    let filler = |_| vec![b'a'; 16 << 10];
    let head = b"GET / HTTP/1.1\r\nname: ";
    for port in [Port::Api, Port::Admin, Port::Upstream, Port::Dns] {
        assert_cut_off(deployment.dial(port).await, head, filler).await;
    }
    for port in TLS_PORTS {
        let record = |_| [&b"\x16\x03\x01\x40\0"[..], &filler(0)].concat();
        assert_cut_off(
            deployment.dial(port).await,
            b"\x16\x03\x01\0\x04\x01\xff\xff\xff",
            record,
        )
        .await;
    }
    for stream in http2_streams(&deployment).await {
        assert_cut_off(stream, head, filler).await;
    }
    for stream in http2_streams(&deployment).await {
        let start = [H2_PREFACE, &h2_frame(1, 0, 1, H2_REQUEST)].concat();
        assert_cut_off(stream, &start, |_| {
            h2_frame(CONTINUATION, 0, 1, &b"\0\x01a\x01b".repeat(3000))
        })
        .await;
    }
    let upload =
        b"PUT /v1/config HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\nffffffff\r\n";
    assert_cut_off(deployment.dial(Port::Api).await, upload, filler).await;
    deployment.assert_serves(&PORTS).await;
}

#[tokio::test]
async fn unauthenticated_clients_that_never_read_or_never_send_a_request_are_evicted_from_the_api()
{
    let deployment = Deployment::with_long_timeouts().await;
    let pages = b"GET /ui/ HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(2000);
    for opening in [&b"\r\n\r\n"[..], &pages] {
        let mut clients = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            clients.push(socket.connect(deployment.address(Port::Api)).await.unwrap());
            _ = clients.last().unwrap().try_write(opening);
        }
        wait_for_free_slots(&deployment, Port::Api).await;
    }
}

#[tokio::test]
async fn client_hellos_for_a_tcp_service_cannot_fill_the_gateway() {
    let deployment = Deployment::with_long_timeouts().await;
    configure(
        &deployment.east,
        [serde_json::json!({"Kind": "service-defaults", "Name": "db", "Protocol": "tcp"})],
    )
    .await;
    export_and_allow(&deployment.east, "db", "west").await;
    let few_handshakes = Remote::builder()
        .address(deployment.address(Port::Api))
        .limits(limits(|limits| limits.max_handshakes = 4));
    echo_service(&few_handshakes.connect().await.unwrap(), "db").await;
    let web = workload(&deployment.west, "web").await;
    let db = Target::peer("east", "db");
    eventually(async || can_call(&web, &db).await).await;
    let hello = tls_hello(deployment.server_name().await.replacen("api", "db", 1));
    let mut clients = Vec::new();
    for _ in 0..2 * MAX_CONNECTIONS {
        let mut socket = deployment.dial(Port::Gateway).await;
        socket.write_all(&hello).await.unwrap();
        _ = with_timeout(socket.read_u8()).await;
        clients.push(socket);
    }
    eventually(async || can_call(&web, &db).await).await;
}

async fn hostile_peer(deployment: &Deployment) -> raw::Call {
    let token = deployment
        .east
        .peerings()
        .generate_token("far")
        .await
        .unwrap();
    let dialer = raw::Dialer::with_token(&token, deployment.address(Port::Peering));
    dialer
        .open(&dialer.exchange_secret().await.unwrap())
        .await
        .unwrap()
}

#[tokio::test]
async fn a_peer_that_exports_without_end_is_refused() {
    let deployment = Deployment::with_long_timeouts().await;
    let mut far = hostile_peer(&deployment).await;
    let mut refusals = Vec::new();
    // Export 300 MB in total, which is more than the server's memory limit.
    for name in (0..300).map(|number| format!("bulk-{number}")) {
        let mut instance = raw::wire_instance(&name, "1");
        raw::service_mut(&mut instance)
            .tags
            .push("x".repeat(1_000_000));
        refusals.extend(
            far.send_response(raw::upsert(
                raw::SERVICE_URL,
                &name,
                raw::encode_service([instance]),
            ))
            .await,
        );
    }
    assert!(
        refusals.len() >= 300 - 16
            && refusals
                .iter()
                .all(|refusal| refusal.message.contains("size limit"))
    );
    deployment.assert_serves(&PORTS).await;
}

#[tokio::test]
async fn a_peer_that_never_reads_is_dropped_and_holds_up_no_other() {
    let deployment = Deployment::with_long_timeouts().await;
    let far = hostile_peer(&deployment).await;
    far.subscribe(&[raw::SERVICE_URL, raw::SERVICE_LIST_URL]);
    for peer in ["far", "west"] {
        export_and_allow(&deployment.east, "db", peer).await;
    }
    for version in 0..20 {
        let tag = format!("{version}{}", "x".repeat(100_000));
        deployment
            .east
            .catalog()
            .register(instance("db", 1).with_tag(&tag))
            .await
            .unwrap();
        let imported = deployment
            .west
            .catalog()
            .instances(Target::peer("east", "db"))
            .await;
        wait_for_value(imported, |instances| {
            instances
                .iter()
                .any(|instance| instance.service.tags == [tag.as_str()])
        })
        .await;
    }
    for _ in 0..48 {
        let nonce = "n".repeat(1 << 20);
        far.send(raw::Payload::Response(raw::pb::Response {
            nonce,
            ..raw::upsert(raw::SERVICE_LIST_URL, "", Vec::new())
        }));
    }
    wait_for_value(deployment.east.peerings().get("far").await, |peering| {
        peering.as_ref().unwrap().state == PeeringState::Failing
    })
    .await;
    deployment.assert_serves(&PORTS).await;
}

#[tokio::test]
async fn a_limit_that_cannot_be_set_is_refused_with_the_reason() {
    for (setting, fragment) in [
        ("max_conections=1", "limits are connect_timeout, "),
        ("max_import_bytes=1", "this command's limits are"),
        ("max_connections", "NAME=VALUE"),
        ("max_connections=0", "above 0"),
        ("idle_timeout=5", "not a duration"),
    ] {
        let output = run_to_end(
            program(&format!(
                "gateway --http-addr {} --limit {setting}",
                free_address()
            )),
            "",
        )
        .await;
        assert!(
            output.code == Some(2) && output.stderr.contains(fragment),
            "{output:?}"
        );
    }
    let server = format!(
        "server --dev --http-addr {} --grpc-addr 127.0.0.1:0 --dns-addr 127.0.0.1:0",
        free_address()
    );
    let output = run_to_end(
        program(&format!("{server} --limit max_import_bytes=1GB")),
        "",
    )
    .await;
    assert!(
        output.code == Some(2) && output.stderr.contains("KiB, MiB or GiB"),
        "{output:?}"
    );
}
