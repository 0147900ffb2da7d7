//! Tests the lifecycle of workloads and clusters: registration, draining, shutdown and clean-up.

use std::{sync::Arc, time::Duration};

use axum::Router;
use meshpact::{ErrorKind, Target, model::Instance};
use tokio::{net::TcpStream, runtime::Handle, sync::Barrier};

use crate::support::*;

#[tokio::test]
async fn a_listener_is_in_the_catalog_for_as_long_as_it_is_open() {
    let east = cluster("east").await;
    let db = workload(&east, "db").await;
    let first = db.listen("127.0.0.1:0").await.unwrap();
    let port = first.local_addr().port();
    assert_eq!(
        east.catalog().instances("db").await.unwrap().get()[0]
            .service
            .port,
        port
    );
    drop(first);
    wait_for_ports(&east, "db", &[]).await;

    let socket = async || tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let old = db
        .listen_as(socket().await, instance("db", 1).native())
        .await
        .unwrap();
    let _new = db
        .listen_as(socket().await, instance("db", 1).native())
        .await
        .unwrap();
    drop((
        old,
        db.listen_as(socket().await, instance("db", 2).native())
            .await
            .unwrap(),
    ));
    wait_for_ports(&east, "db", &[1]).await;

    assert_error(
        db.listen_as(socket().await, instance("cache", 1).native())
            .await,
        ErrorKind::Invalid,
        "neither a native one",
    );
    assert_error(Instance::new("db", "db:0"), ErrorKind::Invalid, "Address");
}

#[tokio::test]
async fn shutting_down_finishes_requests_and_closes_the_rest_at_the_deadline() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    east.intentions().allow("web", "*").await.unwrap();
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let barrier = Arc::new(Barrier::new(2));
    let handler_barrier = barrier.clone();
    let slow = Router::new().fallback(async move || {
        handler_barrier.wait().await;
        handler_barrier.wait().await;
        "done"
    });
    let http = api.listen("127.0.0.1:0").await.unwrap();
    let address = http.local_addr();
    let serving = tokio::spawn(http.serve_http(slow));
    let request = tokio::spawn({
        let web = web.clone();
        async move { get(&web, "api", "/").await }
    });
    with_timeout(barrier.wait()).await;
    let endpoint = web.resolve("api").await.unwrap().get()[0].clone();
    let (client_io, server_io) = tokio::io::duplex(4096);
    let (mut long_lived, inbound) = tokio::try_join!(
        web.connect_over(client_io, &endpoint),
        api.accept(server_io)
    )
    .unwrap();
    tokio::spawn(echo(inbound));

    let shutdown = tokio::spawn(async move { api.shutdown(Duration::from_secs(30)).await });
    wait_for_ports(&east, "api", &[]).await;
    eventually(async || TcpStream::connect(address).await.is_err()).await;
    assert!(!serving.is_finished());
    barrier.wait().await;
    assert_eq!(with_timeout(request).await.unwrap(), (200, "done".into()));
    with_timeout(serving).await.unwrap();

    clock.advance(Duration::from_secs(29)).await;
    assert!(echoes(&mut long_lived).await && !shutdown.is_finished());
    clock.advance(Duration::from_secs(2)).await;
    with_timeout(shutdown).await.unwrap();
    assert!(!echoes(&mut long_lived).await);
}

#[tokio::test]
async fn an_idle_cluster_shuts_down_without_waiting_and_then_refuses_work() {
    let _paused_clock = Clock::pause();
    let east = cluster("east").await;
    east.intentions().allow("web", "api").await.unwrap();
    http_service(&east, "api", request_info_router()).await;
    let web = workload(&east, "web").await;
    assert_eq!(get(&web, "api", "/").await.0, 200);

    with_timeout(east.shutdown(Duration::MAX)).await;
    assert_error(
        east.workload("late").await,
        ErrorKind::Unavailable,
        "shutting down",
    );
    assert_error(
        east.intentions().allow("a", "b").await,
        ErrorKind::Unavailable,
        "shut down",
    );
    assert_error(
        with_timeout(web.connect("api")).await,
        ErrorKind::Unavailable,
        "shutting down",
    );
}

#[tokio::test]
async fn dropping_the_last_handle_ends_every_task() {
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let (east, west) = peered_clusters().await;
    export_and_allow(&east, "api", "west").await;
    let serving = tokio::spawn(
        listener(&east, "api")
            .await
            .serve_http(request_info_router()),
    );
    let web = workload(&west, "web").await;

    // The workloads are handles too, so they keep both clusters running.
    drop((east, west));
    for version in [http::Version::HTTP_11, http::Version::HTTP_2] {
        let request = http::Request::builder()
            .version(version)
            .body("".into())
            .unwrap();
        assert_eq!(
            send(&web, Target::peer("east", "api"), request).await.0,
            200
        );
    }
    assert!(tasks() > 10);
    serving.abort();
    drop(web);
    eventually(async || tasks() == 0).await;
}

#[tokio::test]
async fn the_first_call_waits_for_a_service_to_appear_and_later_ones_fail_at_once() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    east.intentions().allow("web", "db").await.unwrap();
    let web = workload(&east, "web").await;
    let (reached, _) = tokio::join!(can_call(&web, "db"), echo_service(&east, "db"));
    assert!(reached);

    let unknown = clock
        .run(
            Duration::from_secs(1),
            web.connect(Target::peer("north", "db")),
        )
        .await;
    assert_error(
        unknown,
        ErrorKind::NotFound,
        "db@north is unknown: there is no such peering",
    );
    assert_error(
        with_timeout(web.connect(Target::peer("north", "db"))).await,
        ErrorKind::NotFound,
        "unknown",
    );
}

#[test]
fn handles_and_their_futures_can_cross_threads() {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()
        .unwrap();
    let call = runtime.spawn(async {
        let east = cluster("east").await;
        east.intentions().allow("web", "api").await.unwrap();
        http_service(&east, "api", request_info_router()).await;
        let web = workload(&east, "web").await;
        // Keep this future small: a task holds its future for the whole life of the connection.
        assert!(size_of_val(&web.connect("api")) < 2048);
        get(&web, "api", "/").await.0
    });
    assert_eq!(runtime.block_on(call).unwrap(), 200);
}
