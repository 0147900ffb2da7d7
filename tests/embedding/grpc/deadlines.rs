//! Each hop enforces `grpc-timeout` by itself. The tests put one hop between a client and a server
//! that both ignore the header.

use std::time::Duration;

use meshpact::{Mesh, Target, model::Health};
use serde_json::json;
use tonic::Code;

use super::{
    TIMEOUT,
    client::{Client, greeting, with_deadline},
    greeter::{Calls, serve_greeter, serve_greeter_without_deadlines, serve_plain_greeter},
    grpc_cluster, pass_timeout,
};
use crate::support::{
    Clock, TestSidecar, cluster, configure, export_and_allow, peer, with_timeout, workload,
};

/// Asserts that a call and a stream both end with `DEADLINE_EXCEEDED`, and that their handlers are
/// dropped.
async fn assert_enforces_deadlines(client: &Client, calls: &mut Calls) {
    client.warm_up(calls).await;
    let clock = Clock::pause();
    let status = client.exceed_deadline(calls, &clock).await;
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");

    let mut chat = client.chat(Some(TIMEOUT)).await;
    pass_timeout(&clock).await;
    let status = chat.reply().await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
    // The client still holds its request stream open, which must not keep the call alive.
    calls.next().await.handler_dropped().await;
    drop(chat);

    assert_eq!(client.greet("again").await.unwrap(), "AGAIN");
}

/// Asserts that the server is told of a deadline, with less time left than the client gave.
async fn assert_passes_on_remaining_time(client: &Client, calls: &mut Calls) {
    // A timeout under 100 s is sent in microseconds, so even a fast hop makes it shorter.
    let timeout = Duration::from_secs(90);
    client
        .send(with_deadline(greeting("hello"), timeout))
        .await
        .unwrap();
    let remaining = calls.next().await.timeout.unwrap();
    assert!(
        timeout / 3 < remaining && remaining < timeout,
        "{remaining:?}"
    );
}

/// Returns a client that ignores deadlines, on an mTLS connection from `web` to `target`.
async fn bare_client(mesh: &Mesh, target: impl Into<Target>) -> Client {
    let web = workload(mesh, "web").await;
    Client::without_deadlines(with_timeout(web.connect(target)).await.unwrap()).await
}

#[tokio::test]
async fn the_client_enforces_a_deadline() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter_without_deadlines(&east).await;
    let client = Client::in_mesh(&east, "greeter").await;
    assert_passes_on_remaining_time(&client, &mut calls).await;
    assert_enforces_deadlines(&client, &mut calls).await;
}

#[tokio::test]
async fn the_server_enforces_a_deadline() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter(&east, "greeter").await;
    assert_enforces_deadlines(&bare_client(&east, "greeter").await, &mut calls).await;
}

#[tokio::test]
async fn the_callers_sidecar_enforces_a_deadline() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter_without_deadlines(&east).await;
    let sidecar = TestSidecar::outbound(&east, "web", json!({"DestinationName": "greeter"})).await;
    let client = Client::without_deadlines(sidecar.dial().await).await;
    assert_passes_on_remaining_time(&client, &mut calls).await;
    assert_enforces_deadlines(&client, &mut calls).await;
}

#[tokio::test]
async fn the_servers_sidecar_enforces_a_deadline() {
    let east = grpc_cluster().await;
    let (application, mut calls) = serve_plain_greeter().await;
    let _sidecar = TestSidecar::inbound(&east, "greeter", application).await;
    let client = bare_client(&east, "greeter").await;
    assert_passes_on_remaining_time(&client, &mut calls).await;
    assert_enforces_deadlines(&client, &mut calls).await;
}

#[tokio::test]
async fn a_gateway_enforces_a_deadline() {
    let east = grpc_cluster().await;
    let west = cluster("west").await;
    let mut calls = serve_greeter_without_deadlines(&east).await;
    export_and_allow(&east, "greeter", "west").await;
    peer(&east, &west).await;
    let client = bare_client(&west, Target::peer("east", "greeter")).await;
    assert_passes_on_remaining_time(&client, &mut calls).await;
    assert_enforces_deadlines(&client, &mut calls).await;
}

#[tokio::test]
async fn time_spent_waiting_for_an_endpoint_is_taken_off_the_deadline() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter_without_deadlines(&east).await;
    let instances = east.catalog().instances("greeter").await.unwrap().get();
    let set_health = async |health| {
        east.catalog()
            .set_health(&instances[0].key(), health)
            .await
            .unwrap()
    };
    set_health(Health::Critical).await;
    let client = Client::in_mesh(&east, "greeter").await;

    let clock = Clock::pause();
    let waited = Duration::from_secs(3);
    let recovering = async {
        clock.advance(waited).await;
        set_health(Health::Passing).await;
    };
    let calling = client.send(with_deadline(greeting("hello"), TIMEOUT));
    let (reply, ()) = tokio::join!(biased; calling, recovering);
    assert_eq!(reply.unwrap(), "HELLO");
    assert_eq!(calls.next().await.timeout, Some(TIMEOUT - waited));
}

#[tokio::test]
async fn a_call_whose_deadline_has_passed_never_reaches_the_handler() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter(&east, "greeter").await;
    for client in [
        Client::in_mesh(&east, "greeter").await,
        bare_client(&east, "greeter").await,
    ] {
        client.warm_up(&mut calls).await;
        let expired = with_deadline(greeting("hello"), Duration::ZERO);
        assert_eq!(
            client.send(expired).await.unwrap_err().code(),
            Code::DeadlineExceeded
        );
        client.greet("hello").await.unwrap();
        assert_eq!(calls.next().await.timeout, None, "the expired call ran");
    }
}

#[tokio::test]
async fn a_call_without_a_timeout_has_no_deadline() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter(&east, "greeter").await;
    let client = Client::in_mesh(&east, "greeter").await;
    client.warm_up(&mut calls).await;
    let clock = Clock::pause();
    let mut chat = client.chat(None).await;
    pass_timeout(&clock).await;
    assert_eq!(chat.say("late").await.unwrap(), "LATE");
    assert_eq!(calls.next().await.timeout, None);
}

#[tokio::test]
async fn short_deadlines_do_not_eject_an_endpoint() {
    /// Less than the wait after which an endpoint counts as hung.
    const SHORT: Duration = Duration::from_millis(400);
    /// More than the number of consecutive failures that ejects an endpoint.
    const ATTEMPTS: usize = 8;
    let east = grpc_cluster().await;
    let failover = json!({"*": {"Service": "standby"}});
    configure(
        &east,
        [json!({"Kind": "service-resolver", "Name": "greeter", "Failover": failover})],
    )
    .await;
    let mut primary = serve_greeter(&east, "greeter").await;
    let standby = serve_greeter(&east, "standby").await;
    let client = Client::in_mesh(&east, "greeter").await;
    client.warm_up(&mut primary).await;

    let clock = Clock::pause();
    let hanging = (0..ATTEMPTS).map(|_| client.send(with_deadline(greeting("hang"), SHORT)));
    let expiring = async {
        for _ in 0..ATTEMPTS {
            primary.next().await;
        }
        clock.advance(SHORT + Duration::from_millis(2)).await;
    };
    let (outcomes, ()) = tokio::join!(futures_util::future::join_all(hanging), expiring);
    for outcome in outcomes {
        assert_eq!(outcome.unwrap_err().code(), Code::DeadlineExceeded);
    }
    client.greet("hello").await.unwrap();
    assert_eq!(standby.waiting(), 0);

    // As many failures of the server itself do send calls to the standby.
    for _ in 0..ATTEMPTS {
        client.greet("overload").await.unwrap_err();
    }
    assert_ne!(standby.waiting(), 0);
}
