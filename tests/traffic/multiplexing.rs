//! Tests of TCP calls that share a connection. Each must behave as a connection of its own does.

use std::{collections::BTreeSet, io::ErrorKind::ConnectionReset, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use meshpact::{
    Cluster, Consumer, Gateway, InboundStream, Listener, OutboundStream, Reset, Source, Target,
    Workload,
    model::{Action, Instance},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

use crate::harness::*;

/// Starts a cluster that allows every call, and gives `dedicated` calls a connection of their own.
async fn cluster_with_dedicated(name: &str, dedicated: usize) -> Cluster {
    let builder = cluster_builder(name).default_policy(Action::Allow);
    let limits = limits(|limits| limits.dedicated_connections = dedicated);
    builder.limits(limits).start().await.unwrap()
}

/// Opens a listener for `db`, which callers reach through the returned link.
async fn listener_behind_link(cluster: &Cluster) -> (Listener, Link) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let instance = Instance::new("db", link.address()).unwrap().native();
    let db = workload(cluster, "db").await;
    (db.listen_as(socket, instance).await.unwrap(), link)
}

async fn call(caller: &Workload, listener: &mut Listener) -> (OutboundStream, InboundStream) {
    with_timeout(async { tokio::try_join!(caller.connect("db"), listener.accept()) })
        .await
        .unwrap()
}

async fn open_calls(
    caller: &Workload,
    target: impl Into<Target>,
    count: usize,
) -> Vec<OutboundStream> {
    let target = target.into();
    let calls = (0..count).map(|_| caller.connect(&target));
    with_timeout(try_join_all(calls)).await.unwrap()
}

/// Serves `listener`, and sends `name` to each caller before it closes the connection.
fn answer_with(name: &'static str, mut listener: Listener) -> JoinSet<()> {
    let mut task = JoinSet::new();
    task.spawn(async move {
        while let Ok(mut stream) = listener.accept().await {
            _ = stream.write_all(name.as_bytes()).await;
        }
    });
    task
}

async fn read_all(stream: &mut (impl AsyncReadExt + Unpin)) -> std::io::Result<String> {
    let mut text = String::new();
    with_timeout(stream.read_to_string(&mut text))
        .await
        .map(|_| text)
}

#[tokio::test]
async fn by_default_a_few_calls_have_their_own_connections_and_many_share_a_few() {
    let east = cluster("east").await;
    east.intentions().allow("web", "db").await.unwrap();
    let (listener, link) = listener_behind_link(&east).await;
    serve_echo(listener);
    let web = workload(&east, "web").await;
    let mut streams = open_calls(&web, "db", 4).await;
    assert_eq!(link.accepted(), 4);

    streams.extend(open_calls(&web, "db", 300).await);
    assert_eq!(link.accepted(), 4 + 3);
    for stream in &mut streams {
        assert!(echoes(stream).await);
    }
    let counted = web.metrics().to_string();
    let line = counted
        .lines()
        .find(|line| line.contains("connections_total{"));
    assert!(line.unwrap().ends_with(" 304"), "{counted}");
}

#[tokio::test]
async fn the_limit_can_give_every_call_its_own_connection() {
    let east = cluster_with_dedicated("east", usize::MAX).await;
    let (listener, link) = listener_behind_link(&east).await;
    serve_echo(listener);
    open_calls(&workload(&east, "web").await, "db", 20).await;
    assert_eq!(link.accepted(), 20);
}

#[tokio::test]
async fn the_server_can_speak_first_and_either_side_can_go_on_after_a_half_close() {
    let east = cluster_with_dedicated("east", 0).await;
    let (mut listener, link) = listener_behind_link(&east).await;
    let web = workload(&east, "web").await;

    let (mut client, mut server) = call(&web, &mut listener).await;
    assert_eq!(server.caller().to_string(), "web");
    server.write_all(b"220 ready").await.unwrap();
    server.shutdown().await.unwrap();
    assert_eq!(read_all(&mut client).await.unwrap(), "220 ready");
    client.write_all(b"quit").await.unwrap();
    drop(client);
    assert_eq!(read_all(&mut server).await.unwrap(), "quit");

    let (mut client, mut server) = call(&web, &mut listener).await;
    client.shutdown().await.unwrap();
    assert_eq!(read_all(&mut server).await.unwrap(), "");
    server.write_all(b"bye").await.unwrap();
    drop(server);
    assert_eq!(read_all(&mut client).await.unwrap(), "bye");
    assert_eq!(link.accepted(), 1);
}

#[tokio::test]
async fn a_reset_reaches_the_other_side_after_the_flushed_data_and_spares_the_other_calls() {
    let east = cluster_with_dedicated("east", 0).await;
    let (mut listener, link) = listener_behind_link(&east).await;
    let web = workload(&east, "web").await;
    let (mut bystander, echoing) = call(&web, &mut listener).await;
    tokio::spawn(echo(echoing));

    let (mut client, mut server) = call(&web, &mut listener).await;
    client.write_all(b"half").await.unwrap();
    client.flush().await.unwrap();
    client.set_reset_on_drop(true);
    drop(client);
    let mut received = Vec::new();
    let error = server.read_to_end(&mut received).await.unwrap_err();
    assert_eq!((error.kind(), &*received), (ConnectionReset, &b"half"[..]));

    // The reset overtakes the acceptance of the call, which must still not be made a second time.
    let aborting = async { listener.accept().await.unwrap().set_reset_on_drop(true) };
    let (client, ()) = with_timeout(async { tokio::join!(web.connect("db"), aborting) }).await;
    let error = read_all(&mut client.unwrap()).await.unwrap_err();
    assert_eq!(error.to_string(), "db aborted the connection");

    assert!(echoes(&mut bystander).await);
    assert_eq!(link.accepted(), 1);
}

#[tokio::test]
async fn what_is_written_just_before_a_shutdown_of_the_workload_arrives_whole() {
    let east = cluster_with_dedicated("east", 0).await;
    let (mut listener, _link) = listener_behind_link(&east).await;
    let web = workload(&east, "web").await;
    let (mut client, mut server) = call(&web, &mut listener).await;
    let upload = "x".repeat(3 << 20);
    let sending = async {
        client.write_all(upload.as_bytes()).await.unwrap();
        drop(client);
        web.shutdown(Duration::from_secs(60)).await;
    };
    let ((), received) = tokio::join!(sending, read_all(&mut server));
    assert!(received.unwrap() == upload);
}

#[tokio::test]
async fn writing_to_a_call_that_the_other_side_has_dropped_fails() {
    let east = cluster_with_dedicated("east", 0).await;
    let mut listener = listener(&east, "db").await;
    let (mut client, server) = call(&workload(&east, "web").await, &mut listener).await;
    drop(server);
    with_timeout(async { while client.write_all(&[0; 1024]).await.is_ok() {} }).await;
    assert_eq!(read_all(&mut client).await.unwrap(), "");
}

#[tokio::test]
async fn stalled_calls_hold_up_no_other_and_lose_nothing() {
    const UPLOAD_BYTES: usize = 3 << 20;
    let east = cluster_with_dedicated("east", 0).await;
    let mut listener = listener(&east, "db").await;
    let web = workload(&east, "web").await;
    let mut stalled = Vec::new();
    for _ in 0..8 {
        let (mut client, server) = call(&web, &mut listener).await;
        // Fill the stream's window, or as much of it as the budget leaves.
        client.write_all(&[0; 64 << 10]).await.unwrap();
        let upload = async move { client.write_all(&vec![0; UPLOAD_BYTES - (64 << 10)]).await };
        stalled.push((server, tokio::spawn(upload)));
    }
    let (mut client, server) = call(&web, &mut listener).await;
    let connections: BTreeSet<_> = stalled
        .iter()
        .map(|(it, _)| it.caller().remote_addr())
        .collect();
    assert_eq!(connections, [server.caller().remote_addr()].into());
    tokio::spawn(echo(server));
    for _ in 0..500 {
        assert!(echoes(&mut client).await);
    }
    for (mut server, upload) in stalled {
        assert!(!upload.is_finished());
        assert_eq!(read_all(&mut server).await.unwrap().len(), UPLOAD_BYTES);
    }
}

#[tokio::test]
async fn a_deny_ends_every_call_and_refuses_new_ones_until_it_is_lifted() {
    let east = cluster_with_dedicated("east", 0).await;
    echo_service(&east, "db").await;
    let (web, cron) = (workload(&east, "web").await, workload(&east, "cron").await);
    let denied = open_calls(&web, "db", 20).await;
    let mut spared = cron.connect("db").await.unwrap();

    east.intentions().deny("web", "db").await.unwrap();
    for mut stream in denied {
        assert_eq!(
            assert_closes_promptly(&mut stream).await.unwrap().kind(),
            ConnectionReset
        );
    }
    for _ in 0..4 {
        let error = read_all(&mut web.connect("db").await.unwrap())
            .await
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("its intentions may deny the call"),
            "{error}"
        );
    }
    assert!(echoes(&mut spared).await);

    east.intentions().allow("web", "db").await.unwrap();
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn max_inbound_connections_counts_calls() {
    let east = cluster_with_dedicated("east", 0).await;
    let limit = json!({"Kind": "service-defaults", "Name": "db", "MaxInboundConnections": 2});
    configure(&east, [limit]).await;
    let (listener, link) = listener_behind_link(&east).await;
    serve_echo(listener);
    let web = workload(&east, "web").await;
    let mut streams = open_calls(&web, "db", 2).await;
    assert!(!can_call(&web, "db").await);
    assert!(echoes(&mut streams[0]).await && echoes(&mut streams[1]).await);
    assert_eq!(link.accepted(), 1);
}

#[tokio::test]
async fn a_lost_connection_resets_its_calls_and_the_next_call_succeeds() {
    let east = cluster_with_dedicated("east", 0).await;
    let (listener, link) = listener_behind_link(&east).await;
    let address = serve_echo(listener);
    let web = workload(&east, "web").await;
    let mut stream = web.connect("db").await.unwrap();
    link.forward_to(address);
    assert!(can_call(&web, "db").await);
    assert_eq!(
        read_all(&mut stream).await.unwrap_err().kind(),
        ConnectionReset
    );
}

#[tokio::test]
async fn calls_move_on_from_a_silent_connection() {
    let east = cluster_with_dedicated("east", 0).await;
    let resolver = json!({"Kind": "service-resolver", "Name": "db", "ConnectTimeout": "1s"});
    configure(&east, [resolver]).await;
    let (first, link) = listener_behind_link(&east).await;
    serve_echo(first);
    let web = workload(&east, "web").await;
    assert!(can_call(&web, "db").await);
    echo_service(&east, "db").await;
    link.stall();
    for _ in 0..4 {
        assert!(can_call(&web, "db").await);
    }
}

#[tokio::test]
async fn a_connection_that_a_firewall_has_forgotten_fails_no_new_call() {
    let east = cluster_with_dedicated("east", 0).await;
    let (listener, link) = listener_behind_link(&east).await;
    serve_echo(listener);
    let web = workload(&east, "web").await;
    assert!(can_call(&web, "db").await);
    link.stall_open_connections();
    for _ in 0..3 {
        assert!(can_call(&web, "db").await);
    }
    assert!(!web.metrics().to_string().contains("ejections_total{"));
}

#[tokio::test]
async fn the_last_download_of_a_draining_workload_arrives_whole() {
    let east = cluster_with_dedicated("east", 0).await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let instance = Instance::new("db", link.address()).unwrap().native();
    let db = workload(&east, "db").await;
    let mut listener = db.listen_as(socket, instance).await.unwrap();
    let (mut client, mut server) = call(&workload(&east, "web").await, &mut listener).await;
    client.shutdown().await.unwrap();
    assert_eq!(read_all(&mut server).await.unwrap(), "");
    let download = "x".repeat(6 << 20);
    let sending = async {
        server.write_all(download.as_bytes()).await.unwrap();
        drop(server);
    };
    let draining = with_timeout(db.shutdown(Duration::from_secs(60)));
    let (.., received) = tokio::join!(sending, draining, read_all(&mut client));
    assert!(received.unwrap() == download);
}

#[tokio::test]
async fn a_caller_whose_calls_are_stalled_gets_dedicated_connections_and_loses_nothing() {
    const UPLOAD_BYTES: usize = 256 << 10;
    let limits = limits(|limits| {
        limits.dedicated_connections = 0;
        limits.max_buffered_bytes = 8 << 20;
    });
    let builder = cluster_builder("east").default_policy(Action::Allow);
    let east = builder.limits(limits).start().await.unwrap();
    let mut listener = listener(&east, "db").await;
    let web = workload(&east, "web").await;
    let mut servers = Vec::new();
    // Together, the uploads are far more than the caller's share.
    for _ in 0..60 {
        let (mut client, server) = call(&web, &mut listener).await;
        with_timeout(client.write_all(&[b'x'; 32 << 10]))
            .await
            .unwrap();
        tokio::spawn(async move {
            client.write_all(&[b'x'; UPLOAD_BYTES - (32 << 10)]).await?;
            client.shutdown().await
        });
        servers.push(server);
    }
    for mut server in servers {
        assert_eq!(read_all(&mut server).await.unwrap().len(), UPLOAD_BYTES);
    }
}

#[tokio::test]
async fn calls_that_wait_to_be_sent_stay_within_their_callers_share() {
    let limits = limits(|limits| {
        limits.dedicated_connections = 0;
        limits.max_buffered_bytes = 1 << 20;
    });
    let builder = cluster_builder("east").default_policy(Action::Allow);
    let east = builder.limits(limits).start().await.unwrap();
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    // A large buffer in the kernel could take all that the windows allow.
    socket2::SockRef::from(&socket)
        .set_send_buffer_size(8 << 10)
        .unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let instance = Instance::new("db", link.address()).unwrap().native();
    let db = workload(&east, "db").await;
    let mut listener = db.listen_as(socket, instance).await.unwrap();
    let web = workload(&east, "web").await;
    let mut calls = Vec::new();
    for _ in 0..32 {
        calls.push(call(&web, &mut listener).await);
    }
    link.stall();
    let downloads = calls.iter_mut().map(async |(_, server)| {
        let data = vec![0; 1 << 20];
        server.write_all(&data).await
    });
    let error = with_timeout(try_join_all(downloads)).await.unwrap_err();
    assert!(error.to_string().contains("max_buffered_bytes"), "{error}");
}

#[tokio::test]
async fn a_closed_listener_keeps_its_calls_and_sends_new_ones_elsewhere() {
    let east = cluster_with_dedicated("east", 0).await;
    let mut closing = listener(&east, "db").await;
    let web = workload(&east, "web").await;
    let (mut client, server) = call(&web, &mut closing).await;
    tokio::spawn(echo(server));
    let _other = answer_with("other", listener(&east, "db").await);
    drop(closing);
    for mut stream in open_calls(&web, "db", 8).await {
        assert_eq!(read_all(&mut stream).await.unwrap(), "other");
    }
    assert!(echoes(&mut client).await);
}

#[tokio::test]
async fn callers_move_on_from_a_sidecar_whose_application_has_stopped() {
    let east = cluster_with_dedicated("east", 0).await;
    let application = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _sidecar = TestSidecar::inbound(&east, "db", application.local_addr().unwrap()).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "db"})).await;
    let mut open = web.dial().await;
    tokio::spawn(echo(application.accept().await.unwrap().0));
    drop(application);
    assert!(!echoes(&mut web.dial().await).await);

    echo_service(&east, "db").await;
    for _ in 0..8 {
        assert!(echoes(&mut web.dial().await).await);
    }
    assert!(echoes(&mut open).await);
}

#[tokio::test]
async fn a_server_that_takes_one_stream_at_a_time_gets_a_connection_for_each_call() {
    let east = cluster_with_dedicated("east", 0).await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let db = Arc::new(workload(&east, "db").await);
    let instance = Instance::new("db", link.address()).unwrap().native();
    let _registration = db.register(instance).await.unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = socket.accept().await {
            tokio::spawn(echo(db.accept(socket).await.unwrap()));
        }
    });
    for mut stream in open_calls(&workload(&east, "web").await, "db", 10).await {
        assert!(echoes(&mut stream).await);
    }
    assert_eq!(link.accepted(), 10);
}

#[tokio::test]
async fn calls_through_a_gateway_share_connections_and_still_reach_every_instance() {
    let east = cluster("east").await;
    let west = cluster_with_dedicated("west", 0).await;
    peer(&east, &west).await;
    let (first, first_link) = listener_behind_link(&east).await;
    let (second, second_link) = listener_behind_link(&east).await;
    let _servers = [answer_with("first", first), answer_with("second", second)];
    export_and_allow(&east, "db", "west").await;
    let web = workload(&west, "web").await;
    let target = Target::peer("east", "db");
    wait_for_value(web.resolve(&target).await, |endpoints| {
        !endpoints.is_empty()
    })
    .await;

    let mut answers = Vec::new();
    for mut stream in open_calls(&web, &target, 32).await {
        answers.push(read_all(&mut stream).await.unwrap());
    }
    assert_eq!(answers.iter().filter(|name| *name == "first").count(), 16);
    assert_eq!([first_link.accepted(), second_link.accepted()], [2, 2]);
}

#[tokio::test]
async fn calls_through_the_gateway_of_another_partition_reach_every_instance() {
    let east = cluster_with_dedicated("east", 0).await;
    let retail = east.partition("retail").unwrap();
    let _gateway = Gateway::builder(&retail).bind("127.0.0.1:0").await.unwrap();
    let _servers = [
        answer_with("first", listener(&retail, "db").await),
        answer_with("second", listener(&retail, "db").await),
    ];
    let source = Source::from("web").partition("default");
    retail.intentions().allow(source, "db").await.unwrap();
    let consumer = Consumer::partition("default");
    retail.exports().add("db", consumer).await.unwrap();
    let mode = json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "remote"}});
    configure(&east, [mode]).await;
    let web = workload(&east, "web").await;
    let target = Target::from("db").partition("retail");
    let mut answers = BTreeSet::new();
    for _ in 0..32 {
        let mut stream = with_timeout(web.connect(&target)).await.unwrap();
        answers.insert(read_all(&mut stream).await.unwrap());
    }
    assert_eq!(answers, ["first".into(), "second".into()].into());
}
