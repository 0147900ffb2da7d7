//! A gRPC service that does what each message says, and reports its calls to the test.

use std::{net::SocketAddr, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use meshpact::{Caller, Mesh, Workload, model::Instance};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::{mpsc, oneshot},
};
use tonic::{Code, Request, Response, Status, Streaming};

use super::pb::{
    Greeting,
    greeter_server::{Greeter, GreeterServer},
};
use crate::support::{listener, with_timeout, workload};

pub type Service = GreeterServer<ScriptedGreeter>;

/// Replies to each message in upper case. The messages `hang`, `panic`, `refuse` and `overload`
/// make it misbehave instead.
pub struct ScriptedGreeter(mpsc::UnboundedSender<Call>);

/// The calls that have reached a [`ScriptedGreeter`], in order.
pub struct Calls(mpsc::UnboundedReceiver<Call>);

/// What a handler saw of one call.
#[cfg_attr(not(feature = "tonic"), expect(dead_code))]
pub struct Call {
    pub timeout: Option<Duration>,
    pub caller: Option<Caller>,
    pub remote_addr: Option<SocketAddr>,
    handler: oneshot::Receiver<()>,
}

pub fn greeter() -> (Service, Calls) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (GreeterServer::new(ScriptedGreeter(sender)), Calls(receiver))
}

/// Serves a greeter in the mesh as `service`, with `serve_http`.
pub async fn serve_greeter(mesh: &Mesh, service: &str) -> Calls {
    let (greeter, calls) = greeter();
    tokio::spawn(listener(mesh, service).await.serve_http(greeter));
    calls
}

/// Serves a greeter in the mesh with a bare HTTP/2 server, which knows nothing of `grpc-timeout`.
pub async fn serve_greeter_without_deadlines(mesh: &Mesh) -> Calls {
    let (greeter, calls) = greeter();
    let workload = workload(mesh, "greeter").await;
    let (socket, registration) = register_socket(&workload).await;
    tokio::spawn(async move {
        let _registration = registration;
        while let Ok((stream, _)) = socket.accept().await {
            if let Ok(stream) = workload.accept_for_requests(stream).await {
                spawn_http2(stream, greeter.clone());
            }
        }
    });
    calls
}

/// Like [`serve_greeter_without_deadlines`], for a plaintext application behind a sidecar.
pub async fn serve_plain_greeter() -> (SocketAddr, Calls) {
    let (greeter, calls) = greeter();
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            spawn_http2(stream, greeter.clone());
        }
    });
    (address, calls)
}

/// Binds a socket, and registers it as an instance of the service `greeter`.
pub async fn register_socket(workload: &Workload) -> (TcpListener, meshpact::Registration) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = Instance::new("greeter", socket.local_addr().unwrap()).unwrap();
    (socket, workload.register(instance.native()).await.unwrap())
}

fn spawn_http2(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, greeter: Service) {
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(server.serve_connection(TokioIo::new(io), TowerToHyperService::new(greeter)));
}

impl Calls {
    /// Waits until the handler of the next call has started.
    #[track_caller]
    pub fn next(&mut self) -> impl Future<Output = Call> {
        with_timeout(async { self.0.recv().await.unwrap() })
    }

    /// Returns the number of calls that [`next`](Self::next) has not returned yet.
    pub fn waiting(&self) -> usize {
        self.0.len()
    }
}

impl Call {
    /// Waits until the server has dropped the call's handler, or its response stream.
    #[track_caller]
    pub fn handler_dropped(self) -> impl Future<Output = ()> {
        with_timeout(async { _ = self.handler.await })
    }
}

#[tonic::async_trait]
impl Greeter for ScriptedGreeter {
    type ChatStream = BoxStream<'static, Result<Greeting, Status>>;

    async fn greet(&self, request: Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let _running = self.report(&request);
        let note = request.metadata().get("x-note").cloned();
        let mut response = Response::new(reply_to(request.into_inner()).await?);
        if let Some(note) = note {
            response.metadata_mut().insert("x-note", note);
        }
        Ok(response)
    }

    async fn chat(
        &self,
        request: Request<Streaming<Greeting>>,
    ) -> Result<Response<Self::ChatStream>, Status> {
        let running = self.report(&request);
        let replies = request.into_inner().and_then(move |greeting| {
            let _running = &running;
            reply_to(greeting)
        });
        Ok(Response::new(replies.boxed()))
    }
}

impl ScriptedGreeter {
    /// Reports `request` to the test. The handler holds the result for as long as it runs.
    fn report<T>(&self, request: &Request<T>) -> oneshot::Sender<()> {
        let (running, handler) = oneshot::channel();
        let timeout = request.metadata().get("grpc-timeout");
        _ = self.0.send(Call {
            timeout: timeout.map(|timeout| parse_timeout(timeout.to_str().unwrap())),
            caller: request.extensions().get().cloned(),
            remote_addr: request.remote_addr(),
            handler,
        });
        running
    }
}

async fn reply_to(greeting: Greeting) -> Result<Greeting, Status> {
    match greeting.text.as_str() {
        "hang" => std::future::pending().await,
        "panic" => panic!("the test asked for a panic"),
        "overload" => Err(Status::unavailable("overloaded")),
        "refuse" => {
            let details = b"\x00\xff".as_slice().into();
            let mut status = Status::with_details(Code::FailedPrecondition, "100% fermé", details);
            status
                .metadata_mut()
                .insert("x-note", "closed".parse().unwrap());
            Err(status)
        }
        text => Ok(Greeting {
            text: text.to_uppercase(),
        }),
    }
}

fn parse_timeout(text: &str) -> Duration {
    let (count, unit) = text.split_at(text.len() - 1);
    let count = count.parse().unwrap();
    match unit {
        "n" => Duration::from_nanos(count),
        "u" => Duration::from_micros(count),
        "m" => Duration::from_millis(count),
        _ => panic!("no test sends a timeout as long as {text}"),
    }
}
