//! Tests which connections the mesh gateway routes, and how it closes the others.

use std::{net::SocketAddr, time::Duration};

use meshpact::{Cluster, Consumer, ErrorKind, Gateway, Target, model::Instance};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

/// Returns whether the gateway routes the SNI `name` to a server that completes a TLS handshake.
async fn is_routed(gateway: SocketAddr, name: &str) -> bool {
    tls_connect(
        gateway,
        name,
        insecure_client_config(None, &[&rustls::version::TLS13]),
    )
    .await
    .is_ok()
}

async fn is_closed(socket: &mut TcpStream) -> bool {
    matches!(with_timeout(socket.read(&mut [0])).await, Ok(0) | Err(_))
}

#[tokio::test]
async fn an_old_route_is_refused_once_its_service_is_deregistered_or_unexported() {
    let (east, west) = peered_clusters().await;
    let db = listener(&east, "db").await;
    let key = db.instance().clone();
    let address = serve_echo(db);
    let gateway = east.gateway_addr().unwrap();
    export_and_allow(&east, "db", "west").await;
    let web = workload(&west, "web").await;
    let old_endpoint = wait_for_value(web.resolve(Target::peer("east", "db")).await, |endpoints| {
        endpoints.len() == 1
    })
    .await
    .remove(0);
    let dial = async || {
        web.connect_over(TcpStream::connect(gateway).await.unwrap(), &old_endpoint)
            .await
    };
    let mut open = dial().await.unwrap();

    east.catalog().deregister(&key).await.unwrap();
    assert_error(dial().await, ErrorKind::Unavailable, "handshake");
    assert!(
        echoes(&mut open).await,
        "deregistering lets open connections finish"
    );

    east.catalog()
        .register(Instance::new("db", address).unwrap().native())
        .await
        .unwrap();
    assert!(echoes(&mut dial().await.unwrap()).await);
    east.exports()
        .remove("db", Consumer::peer("west"))
        .await
        .unwrap();
    assert_error(dial().await, ErrorKind::Unavailable, "handshake");
    wait_for_value(web.resolve(Target::peer("east", "db")).await, Vec::is_empty).await;
}

#[tokio::test]
async fn only_the_sni_of_a_service_exported_to_a_peer_is_routed() {
    let east = TestCa::root().cluster("east").await;
    let west = cluster("west").await;
    let north = cluster("north").await;
    peer(&east, &west).await;
    peer(&east, &north).await;
    for service in ["Db.v1", "private"] {
        echo_service(&east, service).await;
    }
    export_and_allow(&east, "Db.v1", "west").await;
    export_and_allow(&east, "Db.v1", "not-a-peer").await;
    let gateway = east.gateway_addr().unwrap();

    assert!(is_routed(gateway, "db.v1.default.default.west.external.east.test").await);
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "Db.v1")).await);
    for name in [
        "db.v1.default.default.north.external.east.test",
        "db.v1.default.default.not-a-peer.external.east.test",
        "db.v1.default.default.west.external.other.test",
        "db.v1.default.other.west.external.east.test",
        "private.default.default.west.external.east.test",
        "private.default.east.internal.east.test",
        "127.0.0.1",
    ] {
        assert!(!is_routed(gateway, name).await, "{name}");
    }
}

#[tokio::test]
async fn junk_and_oversized_hellos_are_closed_at_once_and_silent_clients_time_out() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    let oversized_hello = [&[22, 3, 1, 0x40, 0, 1, 0, 0xff, 0][..], &[0; 20_000]].concat();
    for bytes in [b"GET / HTTP/1.1\r\n\r\n".to_vec(), oversized_hello] {
        let mut socket = TcpStream::connect(east.gateway_addr().unwrap())
            .await
            .unwrap();
        _ = socket.write_all(&bytes).await;
        assert!(is_closed(&mut socket).await);
    }

    for address in [
        east.gateway_addr().unwrap(),
        east.peering_addr().unwrap(),
        echo_service(&east, "db").await,
    ] {
        let mut silent = TcpStream::connect(address).await.unwrap();
        let start = tokio::time::Instant::now();
        assert!(
            clock
                .run(Duration::from_millis(250), is_closed(&mut silent))
                .await
        );
        assert!(start.elapsed() >= Duration::from_secs(10));
    }
}

#[tokio::test]
async fn the_oldest_silent_clients_are_evicted_at_the_handshake_limit() {
    let _paused_clock = Clock::pause();
    let east = cluster_builder("east")
        .limits(limits(|limits| limits.max_handshakes = 4))
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    let db = echo_service(&east, "db").await;
    let mut silent = Vec::new();
    for address in [
        east.peering_addr().unwrap(),
        east.gateway_addr().unwrap(),
        db,
    ] {
        for _ in 0..8 {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
    }

    peer(&east, &west).await;
    export_and_allow(&east, "db", "west").await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);
    for oldest in silent
        .chunks_mut(8)
        .flat_map(|to_one_port| &mut to_one_port[..4])
    {
        assert!(is_closed(oldest).await);
    }
}

#[tokio::test]
async fn peers_follow_gateways_as_they_come_and_go_and_dial_their_wan_address() {
    let east = Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let web = workload(&west, "web").await;
    let db = Target::peer("east", "db");

    let unused = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let wan = Link::start(unused.local_addr().unwrap()).await;
    let gateway = Gateway::builder(&east)
        .wan_address(wan.address())
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    wan.forward_to(gateway.local_addr());
    assert!(can_call(&web, &db).await);
    assert_eq!(wan.accepted(), 1);

    drop(gateway);
    wait_for_value(web.resolve(&db).await, Vec::is_empty).await;
}
