//! The `tonic` feature: the caller's address in a request, and tonic's own server on mesh streams.

use futures_util::stream;
use meshpact::Target;
use serde_json::json;
use tokio::net::TcpStream;
use tonic::{Code, transport::Server};

use super::{
    client::{Client, greeting},
    greeter::{greeter, register_socket, serve_greeter},
    grpc_cluster,
};
use crate::support::{
    cluster, configure, export_and_allow, peer, wait_for_value, with_timeout, workload,
};

#[tokio::test]
async fn remote_addr_is_the_address_of_the_callers_socket() {
    let east = grpc_cluster().await;
    let mut calls = serve_greeter(&east, "greeter").await;
    let web = workload(&east, "web").await;
    let endpoints = wait_for_value(web.resolve("greeter").await, |all| !all.is_empty()).await;
    let socket = TcpStream::connect(endpoints[0].address().to_string())
        .await
        .unwrap();
    let address = socket.local_addr().unwrap();
    let stream = web.connect_over(socket, &endpoints[0]).await.unwrap();

    Client::without_deadlines(stream)
        .await
        .greet("hello")
        .await
        .unwrap();
    assert_eq!(calls.next().await.remote_addr, Some(address));
}

#[tokio::test]
async fn tonics_own_server_authorizes_each_call_with_the_layer() {
    let east = grpc_cluster().await;
    let west = cluster("west").await;
    let permissions = json!([
        {"Action": "deny", "HTTP": {"PathExact": "/greeter.Greeter/Chat"}},
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
    ]);
    let sources = json!([{"Name": "web", "Permissions": permissions}]);
    configure(
        &east,
        [json!({"Kind": "service-intentions", "Name": "greeter", "Sources": sources})],
    )
    .await;
    export_and_allow(&east, "greeter", "west").await;

    let workload = workload(&east, "greeter").await;
    let (socket, _registration) = register_socket(&workload).await;
    let (service, mut calls) = greeter();
    let router = Server::builder()
        .layer(workload.authorize_layer())
        .add_service(service);
    let incoming = stream::unfold((socket, workload), async |(socket, workload)| {
        let (stream, _) = socket.accept().await.ok()?;
        Some((
            workload.accept_for_requests(stream).await,
            (socket, workload),
        ))
    });
    tokio::spawn(router.serve_with_incoming(incoming));
    peer(&east, &west).await;

    let mut local = Client::in_mesh(&east, "greeter").await;
    assert_eq!(local.greet("hello").await.unwrap(), "HELLO");
    let call = calls.next().await;
    assert_eq!(call.caller.unwrap().to_string(), "web");
    assert!(call.remote_addr.unwrap().ip().is_loopback());

    let chat = with_timeout(local.0.chat(stream::iter([greeting("hello")]))).await;
    assert_eq!(chat.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(calls.waiting(), 0);

    // The connection comes from the gateway, but the handler sees the service behind the gateway.
    let remote = Client::in_mesh(&west, Target::peer("east", "greeter")).await;
    assert_eq!(remote.greet("hello").await.unwrap(), "HELLO");
    assert_eq!(calls.next().await.caller.unwrap().to_string(), "web@west");
}
