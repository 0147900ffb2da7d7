//! The `Limits` that a caller sets on an upstream, and its retry budget.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use meshpact::{
    Cluster, ErrorKind, Workload,
    model::policy::{ServiceDefaults, UpstreamLimits, UpstreamSettings},
};
use serde_json::json;
use tokio::{net::TcpStream, sync::Semaphore};

use crate::{fleet::*, harness::*};

/// Returns the caller `web`, with `limits` on all of its upstreams.
async fn limited_caller(east: &Cluster, limits: UpstreamLimits) -> Workload {
    let defaults =
        ServiceDefaults::new("web").upstream_defaults(UpstreamSettings::new().limits(limits));
    east.config().write(defaults).await.unwrap();
    workload(east, "web").await
}

fn overflows(caller: &Workload, limit: &str) -> u64 {
    count_of(
        caller.metrics(),
        "overflows_total",
        &format!("limit=\"{limit}\""),
    )
}

#[tokio::test]
async fn max_connections_caps_tcp_connections_until_one_closes() {
    let east = open_cluster("east", "tcp").await;
    echo_service(&east, "db").await;
    let web = limited_caller(&east, UpstreamLimits::new().max_connections(2)).await;
    let first = web.connect("db").await.unwrap();
    let _second = web.connect("db").await.unwrap();
    assert_error(
        web.connect("db").await,
        ErrorKind::Unavailable,
        "MaxConnections (2)",
    );
    assert_eq!(overflows(&web, "connections"), 1);
    drop(first);
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn max_concurrent_requests_caps_requests_until_one_ends() {
    let east = open_cluster("east", "http").await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Hung);
    let web = limited_caller(&east, UpstreamLimits::new().max_concurrent_requests(2)).await;
    let first = begin_request(&web, &[&api]).await;
    let _second = begin_request(&web, &[&api]).await;
    let third = web.http_client().get("api", "/").await;
    assert_error(third, ErrorKind::Unavailable, "MaxConcurrentRequests (2)");
    assert_eq!(overflows(&web, "concurrent_requests"), 1);
    first.abort();
    assert!(first.await.is_err());
    api.set(Behaviour::Healthy);
    assert_eq!(get(&web, "api", "/").await.0, 200);
}

#[tokio::test]
async fn a_connection_that_has_left_the_pool_does_not_use_up_max_connections() {
    let east = open_cluster("east", "http").await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Hung);
    let web = limited_caller(&east, UpstreamLimits::new().max_connections(1)).await;
    let clock = Clock::pause();
    // The first request's timeout retires the connection, which the second request keeps open.
    let timing_out = begin_request(&web, &[&api]).await;
    clock.advance(Duration::from_secs(10)).await;
    let waiting = begin_request(&web, &[&api]).await;
    clock.advance(Duration::from_secs(6)).await;
    with_timeout(timing_out).await.unwrap();
    api.set(Behaviour::Healthy);
    assert_eq!(get(&web, "api", "/").await.0, 200);
    assert!(!waiting.is_finished());
}

#[tokio::test]
async fn http1_requests_wait_for_a_connection_up_to_max_pending_requests() {
    // A relay in front of the application makes the caller use HTTP/1.1.
    let east = open_cluster("east", "http").await;
    let responses = Arc::new(Semaphore::new(0));
    let allowed = responses.clone();
    let app_address = application(move |mut connection, number| {
        let allowed = allowed.clone();
        async move {
            while !read_section(&mut connection).await.is_empty() {
                allowed.acquire().await.unwrap().forget();
                write(
                    &mut connection,
                    &format!("HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n{number}"),
                )
                .await;
            }
        }
    })
    .await;
    let mut listener = listener(&east, "api").await;
    tokio::spawn(async move {
        while let Ok(stream) = listener.accept().await {
            let app = TcpStream::connect(app_address).await.unwrap();
            tokio::spawn(async { meshpact::relay(stream, app, &Default::default()).await });
        }
    });
    let web = limited_caller(
        &east,
        UpstreamLimits::new()
            .max_connections(1)
            .max_pending_requests(3),
    )
    .await;
    responses.add_permits(1);
    get(&web, "api", "/").await;

    let client = web.http_client();
    let calls =
        join_all((0..10).map(async |_| client.get("api", "/").await?.into_body().bytes(1).await));
    let releasing = async {
        eventually(async || overflows(&web, "pending_requests") >= 6).await;
        responses.add_permits(10);
    };
    let (outcomes, ()) = with_timeout(async { tokio::join!(calls, releasing) }).await;
    let connections: Vec<_> = outcomes.into_iter().flatten().collect();
    // The first of the ten is also pending if the connection has not returned to the pool yet.
    assert!((3..=4).contains(&connections.len()), "{connections:?}");
    assert!(
        connections.iter().all(|number| number == "0"),
        "{connections:?}"
    );
}

#[tokio::test]
async fn a_sidecars_registration_overrides_the_limits_and_its_503_names_them() {
    let east = open_cluster("east", "http").await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Hung);
    limited_caller(&east, UpstreamLimits::new().max_concurrent_requests(100)).await;
    let config = json!({"limits": {"max_concurrent_requests": 1}});
    let web = TestSidecar::outbound(
        &east,
        "web",
        json!({"DestinationName": "api", "Config": config}),
    )
    .await;
    let _first = send_text(web.dial().await, GET).await;
    eventually(async || api.requests() == 1).await;
    let head = read_section(&mut send_text(web.dial().await, GET).await).await;
    assert_cause(&head, 503, "circuit_open");
}

#[tokio::test]
async fn retries_stop_when_their_budget_is_spent() {
    let east = open_cluster("east", "http").await;
    let destination = json!({"RetryOn": ["5xx"], "NumRetries": 3});
    configure(&east, [json!({"Kind": "service-router", "Name": "api", "Routes": [{"Destination": destination}]})]).await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Failing);
    let web = workload(&east, "web").await;
    let started = std::time::Instant::now();
    join_all((0..200).map(|_| get(&web, "api", "/"))).await;
    let retries = api.requests() as u64 - 200;
    let budget = 100 + 200 / 5 + 10 * (started.elapsed().as_secs() + 1);
    assert!((100..=budget).contains(&retries), "{retries}");
    assert_eq!(count_of(web.metrics(), "retries_total", ""), retries);
    assert!(overflows(&web, "retry_budget") > 0);
}

#[tokio::test]
async fn an_invalid_block_is_refused_when_it_is_written_but_can_still_be_read() {
    let east = open_cluster("east", "http").await;
    for (settings, field) in [
        (
            json!({"Limits": {"MaxConections": 1}}),
            "UpstreamConfig.Defaults.Limits.MaxConections",
        ),
        (
            json!({"Limits": {"MaxConnections": -1}}),
            "UpstreamConfig.Defaults.Limits.MaxConnections",
        ),
        (
            json!({"PassiveHealthCheck": {"MaxEjectionPercent": 101}}),
            "PassiveHealthCheck.MaxEjectionPercent",
        ),
        (
            json!({"PassiveHealthCheck": {"Interval": 10}}),
            "PassiveHealthCheck.Interval",
        ),
    ] {
        let entry = json!({"Kind": "service-defaults", "Name": "web", "UpstreamConfig": {"Defaults": settings}});
        let stored = serde_json::to_value(entry_from_json(entry.clone())).unwrap();
        assert_eq!(stored["UpstreamConfig"], entry["UpstreamConfig"]);
        assert_error(
            try_configure(&east, [entry]).await,
            ErrorKind::Invalid,
            field,
        );
    }
}

#[tokio::test]
async fn an_override_of_zero_lifts_the_default_limit() {
    let east = open_cluster("east", "tcp").await;
    echo_service(&east, "db").await;
    let upstreams = json!({
        "Defaults": {"Limits": {"MaxConnections": 1}},
        "Overrides": [{"Name": "db", "Limits": {"MaxConnections": 0}}],
    });
    configure(
        &east,
        [json!({"Kind": "service-defaults", "Name": "web", "UpstreamConfig": upstreams})],
    )
    .await;
    let web = workload(&east, "web").await;
    let _first = web.connect("db").await.unwrap();
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn a_new_entry_is_refused_for_a_setting_that_would_be_ignored() {
    let east = open_cluster("east", "http").await;
    let overrides = json!({"Overrides": [{"Name": "db"}, {"Name": "DB"}]});
    for (entry, field) in [
        (
            json!({"Kind": "service-defaults", "Name": "web", "UpstreamConfig": overrides}),
            "Overrides[1].Name",
        ),
        (
            json!({"Kind": "proxy-defaults", "Config": {"local_request_timeout_ms": "300ms"}}),
            "Config.local_request_timeout_ms",
        ),
    ] {
        assert_error(
            try_configure(&east, [entry]).await,
            ErrorKind::Invalid,
            field,
        );
    }
}
