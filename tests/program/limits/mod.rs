//! Every port under abuse, while good traffic goes on.

mod scene;

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use meshpact::{PeeringState, Remote, Target};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use self::scene::*;
use crate::{harness::*, raw, support::*};

/// More than a process has descriptors for.
const CROWD: usize = DESCRIPTORS + 50;
/// What `max_connections` comes to.
const PLACES: usize = DESCRIPTORS / 4;
const TLS_PORTS: [Port; 3] = [Port::Peering, Port::Gateway, Port::Inbound];
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// `GET http://api/` in HPACK.
const H2_REQUEST: &[u8] = b"\x82\x86\x84\x01\x03api";
const REQUEST: &[u8] = b"GET /v1/status/leader HTTP/1.1\r\nhost: localhost\r\n\r\n";

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

fn tls_hello(name: String) -> Vec<u8> {
    let config = Arc::new(gullible(None, rustls::ALL_VERSIONS));
    let (mut client, mut hello) = (
        rustls::ClientConnection::new(config, name.try_into().unwrap()).unwrap(),
        Vec::new(),
    );
    client.write_tls(&mut hello).unwrap();
    hello
}

/// The most that a stranger can send to `port` and be answered.
async fn greeting(scene: &Scene, port: Port) -> Vec<u8> {
    match port {
        Port::Peering | Port::Gateway | Port::Inbound => tls_hello(scene.server_name().await),
        Port::Api | Port::Admin | Port::Upstream => REQUEST.into(),
        Port::Dns => DNS_QUERY.into(),
    }
}

/// A stream to each port that speaks HTTP/2, past its TLS.
async fn http2_streams(scene: &Scene) -> [Box<dyn Stream>; 4] {
    let peering = tls_connect(
        scene.address(Port::Peering),
        "any",
        gullible(None, rustls::ALL_VERSIONS),
    )
    .await;
    [
        Box::new(peering.unwrap()),
        Box::new(
            workload(&scene.west, "web")
                .await
                .connect(Target::peer("east", "api"))
                .await
                .unwrap(),
        ),
        Box::new(
            workload(&scene.east, "web")
                .await
                .connect("api")
                .await
                .unwrap(),
        ),
        Box::new(scene.dial(Port::Upstream).await),
    ]
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

async fn closed(mut stream: impl AsyncRead + Unpin) {
    _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

/// Sends `start`, and then one piece after another. The other end must hang up before it has been sent more than
/// the kernel could have been holding.
async fn is_cut_off(stream: impl Stream, start: &[u8], piece: impl Fn(u32) -> Vec<u8>) {
    let (reader, mut writer) = tokio::io::split(stream);
    let sending = async {
        let (mut next, mut sent) = (start.to_vec(), 0);
        for number in 0.. {
            if writer.write_all(&next).await.is_err() {
                break;
            }
            (sent, next) = (sent + next.len(), piece(number));
            assert!(sent < 48 << 20, "it is still reading after {start:?}");
        }
    };
    soon(futures_util::future::join(sending, closed(reader))).await;
}

/// Each client sends `part` of its greeting, and then nothing.
async fn crowds_are_thinned_out(part: fn(&[u8]) -> &[u8]) {
    let scene = Scene::patient().await;
    for port in PORTS {
        let (greeting, mut crowd) = (greeting(&scene, port).await, FuturesUnordered::new());
        for _ in 0..CROWD {
            let mut socket = scene.dial(port).await;
            _ = socket.write_all(part(&greeting)).await;
            if part(&greeting) == greeting {
                _ = soon(socket.read_u8()).await;
            }
            crowd.push(closed(socket));
        }
        soon(crowd.by_ref().take(CROWD - PLACES).count()).await;
        // Those who are told to make room there get a moment to finish.
        if port == Port::Api {
            makes_room(&scene, port).await;
        }
        scene
            .serves(&PORTS[..PORTS.len() - usize::from(port == Port::Upstream)])
            .await;
    }
    makes_room(&scene, Port::Upstream).await;
}

/// Waits until `port` answers many newcomers at once, and has let go of them. A single one could have found the
/// only free place, and still hold it when the next call comes.
async fn makes_room(scene: &Scene, port: Port) {
    eventually(async || {
        let mut newcomers = Vec::new();
        for _ in 0..PLACES / 4 {
            let mut socket = scene.dial(port).await;
            if socket.write_all(REQUEST).await.is_err() || socket.read_u8().await.is_err() {
                return false;
            }
            newcomers.push(socket);
        }
        for mut socket in newcomers {
            _ = socket.shutdown().await;
            closed(socket).await;
        }
        true
    })
    .await;
}

#[tokio::test]
async fn silent_clients_cannot_use_up_the_descriptors() {
    crowds_are_thinned_out(|_| &[]).await;
}

#[tokio::test]
async fn clients_that_stop_half_way_cannot_use_up_the_descriptors() {
    crowds_are_thinned_out(|greeting| &greeting[..greeting.len() / 2]).await;
}

#[tokio::test]
async fn clients_that_stop_once_answered_cannot_use_up_the_descriptors() {
    crowds_are_thinned_out(|greeting| greeting).await;
}

#[tokio::test]
async fn a_process_that_is_out_of_descriptors_keeps_its_connections_and_recovers() {
    let mut scene = Scene::start("--limit max_connections=100000").await;
    let (web, mut crowd) = (workload(&scene.east, "web").await, Vec::new());
    assert_eq!(get(&web, "api", "/").await.0, 200);
    for _ in 0..CROWD {
        crowd.push(scene.dial(Port::Upstream).await);
    }
    scene.sidecar().logs("Too many open files").await;
    assert_eq!(get(&web, "api", "/").await.0, 200);
    drop(crowd);
    makes_room(&scene, Port::Upstream).await;
    scene.serves(&PORTS).await;
}

#[tokio::test]
async fn a_client_that_sends_slowly_and_never_stops_runs_out_of_time() {
    let scene = Scene::start("--limit handshake_timeout=3s --limit idle_timeout=3s").await;
    let dribbles = PORTS.map(async |port| {
        let start: &[u8] = match port {
            Port::Peering | Port::Gateway | Port::Inbound => b"\x16\x03\x01\x3f\0",
            Port::Api | Port::Admin | Port::Upstream => b"GET / HTTP/1.1\r\nname: ",
            Port::Dns => b"\x0f\xff",
        };
        let mut socket = scene.dial(port).await;
        socket.write_all(start).await.unwrap();
        let mut pace = tokio::time::interval(std::time::Duration::from_millis(100));
        while socket.write_all(b"a").await.is_ok() {
            pace.tick().await;
        }
    });
    soon(join_all(dribbles)).await;
}

#[tokio::test]
async fn good_calls_go_on_beside_a_stream_of_abandoned_handshakes() {
    let scene = Scene::patient().await;
    let hello = tls_hello(scene.server_name().await);
    let flood = TLS_PORTS.repeat(4).into_iter().map(async |port| {
        let udp = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for _ in 0..100 {
            let mut socket = scene.dial(port).await;
            socket.write_all(&hello).await.unwrap();
            udp.send_to(&hello, scene.address(Port::Dns)).await.unwrap();
            soon(socket.read_u8()).await.unwrap();
        }
    });
    let good = async {
        for _ in 0..3 {
            scene.serves(&PORTS).await;
        }
    };
    tokio::join!(join_all(flood), good);
}

#[tokio::test]
async fn a_flood_of_http2_resets_ends_its_connection() {
    const HEADERS: u8 = 1;
    const RESET: u8 = 3;
    let scene = Scene::patient().await;
    let resets = |batch: u32| {
        let streams = (batch * 500..(batch + 1) * 500).map(|number| 2 * number + 1);
        streams
            .flat_map(|id| {
                [
                    frame(HEADERS, 5, id, H2_REQUEST),
                    frame(RESET, 0, id, &[0, 0, 0, 8]),
                ]
                .concat()
            })
            .collect()
    };
    let floods = http2_streams(&scene)
        .await
        .map(|stream| is_cut_off(stream, H2_PREFACE, resets));
    tokio::join!(join_all(floods), scene.serves(&PORTS));
    scene.serves(&PORTS).await;
}

#[tokio::test]
async fn a_message_without_end_is_cut_off() {
    const CONTINUATION: u8 = 9;
    let (scene, filler) = (Scene::patient().await, |_| vec![b'a'; 16 << 10]);
    let head = b"GET / HTTP/1.1\r\nname: ";
    for port in [Port::Api, Port::Admin, Port::Upstream, Port::Dns] {
        is_cut_off(scene.dial(port).await, head, filler).await;
    }
    for port in TLS_PORTS {
        let record = |_| [&b"\x16\x03\x01\x40\0"[..], &filler(0)].concat();
        is_cut_off(
            scene.dial(port).await,
            b"\x16\x03\x01\0\x04\x01\xff\xff\xff",
            record,
        )
        .await;
    }
    for stream in http2_streams(&scene).await {
        is_cut_off(stream, head, filler).await;
    }
    for stream in http2_streams(&scene).await {
        let start = [H2_PREFACE, &frame(1, 0, 1, H2_REQUEST)].concat();
        is_cut_off(stream, &start, |_| {
            frame(CONTINUATION, 0, 1, &b"\0\x01a\x01b".repeat(3000))
        })
        .await;
    }
    let upload =
        b"PUT /v1/config HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\nffffffff\r\n";
    is_cut_off(scene.dial(Port::Api).await, upload, filler).await;
    scene.serves(&PORTS).await;
}

#[tokio::test]
async fn strangers_who_never_read_or_never_begin_are_pushed_off_the_api() {
    let scene = Scene::patient().await;
    let pages = b"GET /ui/ HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(2000);
    for opening in [&b"\r\n\r\n"[..], &pages] {
        let mut crowd = Vec::new();
        for _ in 0..2 * PLACES {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            crowd.push(socket.connect(scene.address(Port::Api)).await.unwrap());
            _ = crowd.last().unwrap().try_write(opening);
        }
        makes_room(&scene, Port::Api).await;
    }
}

#[tokio::test]
async fn hellos_for_a_tcp_service_cannot_fill_the_gateway() {
    let scene = Scene::patient().await;
    configure(
        &scene.east,
        [serde_json::json!({"Kind": "service-defaults", "Name": "db", "Protocol": "tcp"})],
    )
    .await;
    share(&scene.east, "db", "west").await;
    let hasty = Remote::builder()
        .address(scene.address(Port::Api))
        .limits(limits(|it| it.max_handshakes = 4));
    echo_service(&hasty.connect().await.unwrap(), "db").await;
    let (web, db) = (
        workload(&scene.west, "web").await,
        Target::peer("east", "db"),
    );
    eventually(async || can_call(&web, &db).await).await;
    let (hello, mut crowd) = (
        tls_hello(scene.server_name().await.replacen("api", "db", 1)),
        Vec::new(),
    );
    for _ in 0..2 * PLACES {
        let mut socket = scene.dial(Port::Gateway).await;
        socket.write_all(&hello).await.unwrap();
        _ = soon(socket.read_u8()).await;
        crowd.push(socket);
    }
    eventually(async || can_call(&web, &db).await).await;
}

async fn hostile_peer(scene: &Scene) -> raw::Call {
    let token = scene.east.peerings().generate_token("far").await.unwrap();
    let dialer = raw::Dialer::with_token(&token, scene.address(Port::Peering));
    dialer
        .open(&dialer.exchange().await.unwrap())
        .await
        .unwrap()
}

#[tokio::test]
async fn a_peer_that_exports_without_end_is_refused() {
    let scene = Scene::patient().await;
    let (mut far, mut refusals) = (hostile_peer(&scene).await, Vec::new());
    // More than the server has memory for.
    for name in (0..300).map(|number| format!("bulk-{number}")) {
        let mut instance = raw::entry(&name, "1");
        raw::service_of(&mut instance)
            .tags
            .push("x".repeat(1_000_000));
        refusals.extend(
            far.offer(raw::upsert(raw::SERVICE, &name, raw::service([instance])))
                .await,
        );
    }
    assert!(
        refusals.len() >= 300 - 16 && refusals.iter().all(|it| it.message.contains("size limit"))
    );
    scene.serves(&PORTS).await;
}

#[tokio::test]
async fn a_peer_that_never_reads_is_dropped_and_holds_up_no_other() {
    let scene = Scene::patient().await;
    let far = hostile_peer(&scene).await;
    far.subscribe(&[raw::SERVICE, raw::LIST]);
    for peer in ["far", "west"] {
        share(&scene.east, "db", peer).await;
    }
    for version in 0..20 {
        let tag = format!("{version}{}", "x".repeat(100_000));
        scene
            .east
            .catalog()
            .register(instance("db", 1).with_tag(&tag))
            .await
            .unwrap();
        let imported = scene
            .west
            .catalog()
            .instances(Target::peer("east", "db"))
            .await;
        until(imported, |all| {
            all.iter().any(|it| it.service.tags == [tag.as_str()])
        })
        .await;
    }
    for _ in 0..48 {
        let nonce = "n".repeat(1 << 20);
        far.send(raw::Payload::Response(raw::pb::Response {
            nonce,
            ..raw::upsert(raw::LIST, "", Vec::new())
        }));
    }
    until(scene.east.peerings().get("far").await, |it| {
        it.as_ref().unwrap().state == PeeringState::Failing
    })
    .await;
    scene.serves(&PORTS).await;
}

#[tokio::test]
async fn a_limit_that_cannot_be_set_is_refused_with_the_reason() {
    for (setting, words) in [
        ("max_conections=1", "limits are connect_timeout, "),
        ("max_import_bytes=1", "this command's limits are"),
        ("max_connections", "NAME=VALUE"),
        ("max_connections=0", "above 0"),
        ("idle_timeout=5", "not a duration"),
    ] {
        let finished = finish(
            program(&format!(
                "gateway --http-addr {} --limit {setting}",
                free_address()
            )),
            "",
        )
        .await;
        assert!(
            finished.code == Some(2) && finished.errors.contains(words),
            "{finished:?}"
        );
    }
    let server = format!(
        "server --dev --http-addr {} --grpc-addr 127.0.0.1:0 --dns-addr 127.0.0.1:0",
        free_address()
    );
    let finished = finish(
        program(&format!("{server} --limit max_import_bytes=1GB")),
        "",
    )
    .await;
    assert!(
        finished.code == Some(2) && finished.errors.contains("KiB, MiB or GiB"),
        "{finished:?}"
    );
}
