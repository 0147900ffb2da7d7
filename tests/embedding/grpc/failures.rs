//! The status that a tonic client gets, with no adapter, when the mesh cannot complete its call.

use std::time::Duration;

use meshpact::{
    ErrorKind,
    model::{Action, Health},
};
use serde_json::json;
use tokio::net::TcpListener;
use tonic::{Code, Status};

use super::{
    TIMEOUT,
    client::{Client, greeting},
    greeter::{greeter, serve_greeter},
    grpc_cluster, pass_timeout,
    pb::greeter_client::GreeterClient,
    start_with_grpc,
};
use crate::support::{
    Clock, Link, cluster_builder, configure, limits, listener, with_timeout, workload,
};

#[track_caller]
fn assert_status(status: &Status, code: Code, message: &str) {
    assert!(
        status.code() == code && status.message().contains(message),
        "wanted {code:?} with {message:?}, got {status:?}"
    );
}

#[tokio::test]
async fn an_unknown_service_is_unavailable() {
    let east = grpc_cluster().await;
    let client = workload(&east, "web").await.http_client();
    let mut by_target = GreeterClient::new(client.channel("greeter"));
    let status = with_timeout(by_target.greet(greeting("hello")))
        .await
        .unwrap_err();
    assert_status(&status, Code::Unavailable, "greeter has no instance");

    let mut by_host = GreeterClient::with_origin(client.clone(), "http://greeter".parse().unwrap());
    let status = with_timeout(by_host.greet(greeting("hello")))
        .await
        .unwrap_err();
    assert_status(&status, Code::Unavailable, "greeter has no instance");

    // A request that is not gRPC still gets the error itself.
    let error = with_timeout(client.get("greeter", "/")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_service_without_a_healthy_instance_is_unavailable() {
    let limits = limits(|limits| limits.connect_timeout = Duration::from_millis(50));
    let east = start_with_grpc(cluster_builder("east").limits(limits)).await;
    let listener = listener(&east, "greeter").await;
    east.catalog()
        .set_health(listener.instance(), Health::Critical)
        .await
        .unwrap();
    let status = Client::in_mesh(&east, "greeter")
        .await
        .greet("hello")
        .await
        .unwrap_err();
    assert_status(&status, Code::Unavailable, "healthy");
}

#[tokio::test]
async fn a_server_that_dies_during_a_call_or_a_stream_is_unavailable() {
    let east = grpc_cluster().await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let builder = workload(&east, "greeter")
        .await
        .listener()
        .advertise(link.address());
    let (service, mut calls) = greeter();
    tokio::spawn(builder.listen_on(socket).await.unwrap().serve_http(service));
    let client = Client::in_mesh(&east, "greeter").await;
    let mut chat = client.chat(None).await;
    calls.next().await;

    let dying = async {
        calls.next().await;
        link.cut();
    };
    let (outcome, ()) = tokio::join!(client.greet("hang"), dying);
    assert_status(&outcome.unwrap_err(), Code::Unavailable, "greeter");
    assert_eq!(chat.reply().await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_routes_timeout_is_deadline_exceeded() {
    let east = grpc_cluster().await;
    let route = json!({"Destination": {"RequestTimeout": format!("{TIMEOUT:?}")}});
    configure(
        &east,
        [json!({"Kind": "service-router", "Name": "greeter", "Routes": [route]})],
    )
    .await;
    let mut calls = serve_greeter(&east, "greeter").await;
    let client = Client::in_mesh(&east, "greeter").await;
    client.warm_up(&mut calls).await;

    let clock = Clock::pause();
    let status = client.hang(None, &mut calls, &clock).await;
    assert_status(&status, Code::DeadlineExceeded, "within 10s");

    // A route's timeout does not run while the request stream is open, so close that stream.
    let messages = futures_util::stream::iter(["hello", "hang"].map(greeting));
    let mut replies = with_timeout(client.0.clone().chat(messages))
        .await
        .unwrap()
        .into_inner();
    pass_timeout(&clock).await;
    let status = with_timeout(replies.trailers()).await.unwrap_err();
    assert_status(&status, Code::DeadlineExceeded, "within 10s");
}

#[tokio::test]
async fn a_panic_is_internal_and_spares_the_other_calls() {
    let east = grpc_cluster().await;
    let calls = serve_greeter(&east, "greeter").await;
    let client = Client::in_mesh(&east, "greeter").await;
    let mut chat = client.chat(None).await;
    assert_eq!(
        client.greet("panic").await.unwrap_err().code(),
        Code::Internal
    );
    assert_eq!(chat.say("still here").await.unwrap(), "STILL HERE");
    assert_eq!(calls.waiting(), 2);
}

#[tokio::test]
async fn a_panic_in_a_stream_is_internal() {
    let east = grpc_cluster().await;
    let _calls = serve_greeter(&east, "greeter").await;
    let mut chat = Client::in_mesh(&east, "greeter").await.chat(None).await;
    let status = chat.say("panic").await.unwrap_err();
    assert_eq!(status.code(), Code::Internal, "{status}");
}

#[tokio::test]
async fn a_denial_is_permission_denied() {
    let east = start_with_grpc(cluster_builder("east").default_policy(Action::Deny)).await;
    let calls = serve_greeter(&east, "greeter").await;
    let status = Client::in_mesh(&east, "greeter")
        .await
        .greet("hello")
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::PermissionDenied, "{status}");
    assert_eq!(calls.waiting(), 0);
}
