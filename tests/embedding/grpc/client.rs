//! One tonic client type over any transport, and the calls that the tests make with it.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{Mesh, Target};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};
use tonic::{Request, Status, Streaming, body::Body, codegen::StdError};
use tower::{Service, ServiceExt, util::BoxCloneService};

use super::{
    TIMEOUT,
    greeter::Calls,
    pass_timeout,
    pb::{Greeting, greeter_client::GreeterClient},
};
use crate::support::{Clock, with_timeout, workload};

#[derive(Clone)]
pub struct Client(pub GreeterClient<Transport>);

type Transport = BoxCloneService<http::Request<Body>, http::Response<Body>, Status>;

/// A bidirectional stream that is in progress.
pub struct Chat {
    pub requests: mpsc::UnboundedSender<Greeting>,
    pub replies: Streaming<Greeting>,
}

pub fn greeting(text: &str) -> Greeting {
    Greeting { text: text.into() }
}

pub fn with_deadline<T>(message: T, timeout: Duration) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(timeout);
    request
}

impl Client {
    /// Erases the type of `transport`. Its errors become statuses just as they do in tonic's client.
    pub fn new<S, B>(transport: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<B>> + Clone + Send + 'static,
        S::Error: Into<StdError>,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<StdError>,
    {
        let transport = transport
            .map_response(|response: http::Response<B>| response.map(Body::new))
            .map_err(|error: S::Error| Status::from_error(error.into()));
        let origin = http::Uri::from_static("http://greeter");
        Self(GreeterClient::with_origin(
            BoxCloneService::new(transport),
            origin,
        ))
    }

    /// Returns a client that calls `target` as the service `web`, through the mesh's channel.
    pub async fn in_mesh(mesh: &Mesh, target: impl Into<Target>) -> Self {
        Self::new(workload(mesh, "web").await.http_client().channel(target))
    }

    /// Returns a bare HTTP/2 client, which sends `grpc-timeout` but does not enforce it.
    pub async fn without_deadlines(
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(io));
        let (sender, connection) = with_timeout(handshake).await.unwrap();
        tokio::spawn(connection);
        Self::new(tower::service_fn(move |request: http::Request<Body>| {
            sender.clone().send_request(request)
        }))
    }

    pub async fn greet(&self, text: &str) -> Result<String, Status> {
        self.send(Request::new(greeting(text))).await
    }

    pub async fn send(&self, request: Request<Greeting>) -> Result<String, Status> {
        let response = with_timeout(self.0.clone().greet(request)).await?;
        Ok(response.into_inner().text)
    }

    /// Makes one call, so that the service is discovered and connected before the clock is paused.
    pub async fn warm_up(&self, calls: &mut Calls) {
        assert_eq!(self.greet("hello").await.unwrap(), "HELLO");
        calls.next().await;
    }

    /// Makes a call whose handler never responds, and lets [`TIMEOUT`] pass once the handler has
    /// started. Returns the call's status when the handler has been dropped.
    pub async fn hang(
        &self,
        timeout: Option<Duration>,
        calls: &mut Calls,
        clock: &Clock,
    ) -> Status {
        let mut request = Request::new(greeting("hang"));
        if let Some(timeout) = timeout {
            request.set_timeout(timeout);
        }
        let expiring = async {
            let call = calls.next().await;
            pass_timeout(clock).await;
            call.handler_dropped().await;
        };
        let (outcome, ()) = tokio::join!(self.send(request), expiring);
        outcome.unwrap_err()
    }

    /// Makes a call that exceeds its deadline, as [`hang`](Self::hang) does.
    pub async fn exceed_deadline(&self, calls: &mut Calls, clock: &Clock) -> Status {
        self.hang(Some(TIMEOUT), calls, clock).await
    }

    /// Opens a stream, and exchanges one message to show that the stream has begun.
    pub async fn chat(&self, timeout: Option<Duration>) -> Chat {
        let (requests, mut queued) = mpsc::unbounded_channel();
        let mut request = Request::new(stream::poll_fn(move |cx| queued.poll_recv(cx)));
        if let Some(timeout) = timeout {
            request.set_timeout(timeout);
        }
        let response = with_timeout(self.0.clone().chat(request)).await.unwrap();
        let mut chat = Chat {
            requests,
            replies: response.into_inner(),
        };
        assert_eq!(chat.say("hello").await.unwrap(), "HELLO");
        chat
    }
}

impl Chat {
    /// Sends `text`, and returns the next reply.
    pub async fn say(&mut self, text: &str) -> Result<String, Status> {
        _ = self.requests.send(greeting(text));
        self.reply().await
    }

    pub async fn reply(&mut self) -> Result<String, Status> {
        let reply = with_timeout(self.replies.message()).await?;
        Ok(reply.expect("the stream ended with the status OK").text)
    }
}
