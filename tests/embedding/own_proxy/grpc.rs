//! gRPC calls through `Forward`.

mod pb {
    include!("../../../examples/grpc/generated.rs");
}

use std::time::Duration;

use futures_util::stream;
use meshpact::{Forward, model::Instance};
use tonic::{Code, Status, Streaming};

use self::pb::{
    Greeting,
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};
use super::{
    fixtures::http_cluster,
    forward::{channel, closed_port, mesh_proxy},
};
use crate::support::*;

/// Responds to `timeout?` with the call's `grpc-timeout`, to `wait` never, and to any other greeting
/// with `NOT_FOUND`. A chat is echoed.
struct TestGreeter;

#[tonic::async_trait]
impl Greeter for TestGreeter {
    type ChatStream = Streaming<Greeting>;

    async fn greet(
        &self,
        request: tonic::Request<Greeting>,
    ) -> Result<tonic::Response<Greeting>, Status> {
        match request.get_ref().text.as_str() {
            "timeout?" => {
                let timeout = request.metadata().get("grpc-timeout").unwrap();
                Ok(greeting(timeout.to_str().unwrap()).into())
            }
            "wait" => std::future::pending().await,
            _ => Err(Status::not_found("no such greeting")),
        }
    }

    async fn chat(
        &self,
        request: tonic::Request<Streaming<Greeting>>,
    ) -> Result<tonic::Response<Self::ChatStream>, Status> {
        Ok(request.into_inner().into())
    }
}

fn greeting(text: &str) -> Greeting {
    Greeting { text: text.into() }
}

fn with_deadline(text: &str, timeout: Duration) -> tonic::Request<Greeting> {
    let mut request = tonic::Request::new(greeting(text));
    request.set_timeout(timeout);
    request
}

#[tokio::test]
async fn grpc_calls_keep_their_streams_statuses_and_deadlines() {
    let mesh = http_cluster().await;
    tokio::spawn(
        listener(&mesh, "api")
            .await
            .serve_http(GreeterServer::new(TestGreeter)),
    );
    let proxy = format!("http://{}", mesh_proxy(&mesh).await);
    let endpoint = tonic::transport::Endpoint::from_shared(proxy).unwrap();
    let mut client = GreeterClient::new(endpoint.connect().await.unwrap());

    let mut chat = client
        .chat(stream::iter([greeting("one")]))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(chat.message().await.unwrap(), Some(greeting("one")));
    assert_eq!(chat.message().await.unwrap(), None);

    let status = client.greet(greeting("ahoy")).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::NotFound, "no such greeting")
    );

    let reply = client
        .greet(with_deadline("timeout?", Duration::from_secs(90)))
        .await;
    let left = reply.unwrap().into_inner().text;
    let micros: u64 = left.strip_suffix('u').unwrap().parse().unwrap();
    assert!(micros < 90_000_000, "{left}");
}

#[tokio::test]
async fn a_failed_grpc_call_gets_a_status_that_reveals_nothing() {
    let mesh = http_cluster().await;
    let (_socket, address) = closed_port();
    let instance = Instance::new("api", address).unwrap().native();
    mesh.catalog().register(instance).await.unwrap();
    // The proxy is the client's transport, because tonic's own would enforce the deadline itself.
    let mut client = GreeterClient::new(Forward::new(channel(&mesh).await));

    let status = with_timeout(client.greet(greeting("ahoy")))
        .await
        .unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (
            Code::Unavailable,
            "no instance of the service accepts a connection"
        )
    );

    // This upstream has no mesh in front of it, so only the proxy can enforce the deadline.
    let mut client = GreeterClient::new(Forward::new(GreeterServer::new(TestGreeter)));
    let waiting = client.greet(with_deadline("wait", Duration::from_millis(50)));
    let status = with_timeout(waiting).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::DeadlineExceeded, "the service did not answer in time")
    );
}
