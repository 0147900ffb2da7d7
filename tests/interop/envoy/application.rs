//! The service that every test calls. It serves HTTP and gRPC, and records the requests that reach
//! it.

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, Version, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use meshpact::{Caller, Listener};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};
use tower_service::Service;

use super::bootstrap::HTTP_VERSION_HEADER;

pub const GREETING: &str = "hello";
/// The name and value of a trailer that every gRPC response carries.
pub const TRAILER: (&str, &str) = ("x-farewell", "goodbye");

#[derive(Clone, Default)]
pub struct Application(Arc<Mutex<Vec<ReceivedRequest>>>);

/// A request that reached the application.
#[derive(Debug)]
pub struct ReceivedRequest {
    /// The authenticated caller. Only an application that embeds the library has one.
    pub caller: Option<String>,
    pub client_cert_header: Option<String>,
    pub version: Version,
    /// The HTTP version with which the request arrived at each Envoy on its path.
    pub versions_at_envoys: Vec<String>,
}

impl Application {
    /// Returns the requests received since the previous call, and clears the record.
    pub fn take_requests(&self) -> Vec<ReceivedRequest> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    #[track_caller]
    pub fn take_only_request(&self) -> ReceivedRequest {
        let [received] = self.take_requests().try_into().unwrap();
        received
    }

    pub fn router(&self) -> Router {
        let application = self.clone();
        Router::new().fallback(async move |request: Request| application.respond(request))
    }

    /// Serves without TLS, as an application behind a sidecar does. Returns the port.
    pub async fn listen(&self) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let router = self.router();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                tokio::spawn(serve(socket, router.clone()));
            }
        });
        port
    }

    /// Serves HTTP over raw mesh streams, as a `tcp` service. The mesh does not see the requests.
    pub fn serve_streams(&self, mut listener: Listener) {
        let router = self.router();
        tokio::spawn(async move {
            while let Ok(stream) = listener.accept().await {
                let router = router.clone().layer(Extension(stream.caller().clone()));
                tokio::spawn(serve(stream, router));
            }
        });
    }

    fn respond(&self, request: Request) -> Response {
        let header_values = |name| {
            request
                .headers()
                .get_all(name)
                .iter()
                .map(|value| value.to_str().unwrap().to_owned())
                .collect::<Vec<_>>()
        };
        self.0.lock().unwrap().push(ReceivedRequest {
            caller: request.extensions().get::<Caller>().map(Caller::to_string),
            client_cert_header: header_values("x-forwarded-client-cert")
                .into_iter()
                .reduce(|joined, value| joined + "," + &value),
            version: request.version(),
            versions_at_envoys: header_values(HTTP_VERSION_HEADER),
        });
        if !request.uri().path().starts_with("/interop.Echo/") {
            return GREETING.into_response();
        }
        // The request and the response use the same message type, so echo the request's frames.
        let trailers = [("grpc-status", "0"), TRAILER];
        let trailers = HeaderMap::from_iter(
            trailers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        );
        let body = request
            .into_body()
            .with_trailers(async { Some(Ok(trailers)) });
        ([(CONTENT_TYPE, "application/grpc")], Body::new(body)).into_response()
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, router: Router) {
    let service = service_fn(move |request: Request<Incoming>| router.clone().call(request));
    _ = auto::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
