//! The shop's services, and the hub's clients of them. All of them speak plaintext to a sidecar.

use axum::{Router, body::Body, extract::Request, response::Response, routing::get};
use futures_util::{SinkExt, StreamExt, TryStreamExt, stream::BoxStream};
use hyper_util::rt::TokioIo;
use meshpact::Mesh;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::server::create_response_with_body, protocol::Role},
};
use tonic::{Status, Streaming, transport::Endpoint};

use self::pb::{
    Greeting,
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};
use crate::support::*;

mod pb {
    include!("../../../examples/grpc/generated.rs");
}

/// The name and the protocol of each service.
const SERVICES: [(&str, &str); 3] = [("echo", "tcp"), ("web", "http"), ("greeter", "grpc")];

/// Starts the services with their sidecars, and exports them to the hub.
pub async fn serve(shop: &Mesh) -> Vec<TestSidecar> {
    let web = Router::new()
        .route("/", get(async || "hello from the shop"))
        .route("/socket", get(echo_messages));
    let greeter = Router::new().fallback_service(GreeterServer::new(Shouter));
    let applications = [
        ([127, 0, 0, 1], serve_plain_echo().await).into(),
        serve_plain_http(web).await,
        serve_plain_http(greeter).await,
    ];
    let mut sidecars = Vec::new();
    for ((name, protocol), application) in SERVICES.into_iter().zip(applications) {
        configure(
            shop,
            [json!({"Kind": "service-defaults", "Name": name, "Protocol": protocol})],
        )
        .await;
        sidecars.push(TestSidecar::inbound(shop, name, application).await);
        export_and_allow(shop, name, "hub").await;
    }
    sidecars
}

async fn echo_messages(request: Request) -> Response {
    let response = create_response_with_body(&request, Body::empty).unwrap();
    tokio::spawn(async {
        let io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let (replies, messages) = WebSocketStream::from_raw_socket(io, Role::Server, None)
            .await
            .split();
        _ = messages.forward(replies).await;
    });
    response
}

/// Replies to each message in upper case.
struct Shouter;

fn shout(greeting: Greeting) -> Greeting {
    Greeting {
        text: greeting.text.to_uppercase(),
    }
}

#[tonic::async_trait]
impl Greeter for Shouter {
    type ChatStream = BoxStream<'static, Result<Greeting, Status>>;

    async fn greet(
        &self,
        request: tonic::Request<Greeting>,
    ) -> Result<tonic::Response<Greeting>, Status> {
        Ok(shout(request.into_inner()).into())
    }

    async fn chat(
        &self,
        request: tonic::Request<Streaming<Greeting>>,
    ) -> Result<tonic::Response<Self::ChatStream>, Status> {
        Ok(request.into_inner().map_ok(shout).boxed().into())
    }
}

/// The hub's sidecars that lead to the shop's services.
pub struct Clients {
    pub echo: TestSidecar,
    web: TestSidecar,
    greeter: TestSidecar,
}

impl Clients {
    pub async fn start(hub: &Mesh) -> Self {
        let sidecar = async |name: &str| {
            let upstream = json!({"DestinationName": name, "DestinationPeer": "shop"});
            TestSidecar::outbound(hub, &format!("{name}-client"), upstream).await
        };
        Self {
            echo: sidecar("echo").await,
            web: sidecar("web").await,
            greeter: sidecar("greeter").await,
        }
    }

    /// Waits until a call of each kind has worked. The kinds are tried at the same time.
    pub async fn wait_until_all_work(&self) {
        tokio::join!(
            eventually(async || self.exchange_bytes().await.is_some()),
            eventually(async || self
                .request()
                .await
                .is_some_and(|it| it.ends_with("hello from the shop"))),
            eventually(async || self.exchange_websocket_messages().await.is_some()),
            eventually(async || self.chat().await.is_some()),
        );
    }

    async fn exchange_bytes(&self) -> Option<()> {
        echoes(&mut self.echo.try_dial().await.ok()?)
            .await
            .then_some(())
    }

    async fn request(&self) -> Option<String> {
        let mut socket = self.web.try_dial().await.ok()?;
        socket
            .write_all(b"GET / HTTP/1.1\r\nhost: web\r\nconnection: close\r\n\r\n")
            .await
            .ok()?;
        let mut response = String::new();
        socket.read_to_string(&mut response).await.ok()?;
        Some(response)
    }

    async fn exchange_websocket_messages(&self) -> Option<()> {
        let opening =
            tokio_tungstenite::client_async("ws://web/socket", self.web.try_dial().await.ok()?);
        let (mut socket, _) = opening.await.ok()?;
        for message in [Message::text("hello"), Message::binary(vec![7; 300_000])] {
            socket.send(message.clone()).await.ok()?;
            assert_eq!(socket.next().await?.ok()?, message);
        }
        Some(())
    }

    /// Makes a bidirectional gRPC call, in which each message is sent only after the reply to the last.
    async fn chat(&self) -> Option<()> {
        let address = self.greeter.try_dial().await.ok()?.peer_addr().ok()?;
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        let mut client = GreeterClient::new(endpoint.connect().await.ok()?);
        let (sender, mut messages) = mpsc::unbounded_channel();
        let messages = futures_util::stream::poll_fn(move |cx| messages.poll_recv(cx));
        let mut replies = client.chat(messages).await.ok()?.into_inner();
        for (text, reply) in [("one", "ONE"), ("two", "TWO")] {
            sender.send(Greeting { text: text.into() }).ok()?;
            assert_eq!(replies.message().await.ok()??.text, reply);
        }
        Some(())
    }
}
