//! The service at the end of every call. It answers HTTP and gRPC, and notes what reached it.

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

use super::bootstrap::ARRIVED_AS;

pub const GREETING: &str = "hello";
/// A trailer of every gRPC answer.
pub const FAREWELL: (&str, &str) = ("x-farewell", "goodbye");

#[derive(Clone, Default)]
pub struct Application(Arc<Mutex<Vec<Visit>>>);

/// A request that was let through.
#[derive(Debug)]
pub struct Visit {
    /// Known only to an application that embeds the mesh.
    pub caller: Option<String>,
    pub client_cert_header: Option<String>,
    pub version: Version,
    /// The version in which it reached each Envoy on the way.
    pub versions_at_envoys: Vec<String>,
}

impl Application {
    /// Those since the last time of asking.
    pub fn visits(&self) -> Vec<Visit> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    #[track_caller]
    pub fn only_visit(&self) -> Visit {
        let [visit] = self.visits().try_into().unwrap();
        visit
    }

    pub fn router(&self) -> Router {
        let this = self.clone();
        Router::new().fallback(async move |request: Request| this.answer(request))
    }

    /// Listens without TLS, for a sidecar.
    pub async fn listen(&self) -> u16 {
        let (listener, router) = (
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
            self.router(),
        );
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                tokio::spawn(serve(socket, router.clone()));
            }
        });
        port
    }

    /// Serves as a `tcp` service, of whose requests the mesh knows nothing.
    pub fn serve_streams(&self, mut listener: Listener) {
        let router = self.router();
        tokio::spawn(async move {
            while let Ok(stream) = listener.accept().await {
                let router = router.clone().layer(Extension(stream.caller().clone()));
                tokio::spawn(serve(stream, router));
            }
        });
    }

    fn answer(&self, request: Request) -> Response {
        let values = |name| {
            Vec::from_iter(
                request
                    .headers()
                    .get_all(name)
                    .iter()
                    .map(|it| it.to_str().unwrap().to_owned()),
            )
        };
        self.0.lock().unwrap().push(Visit {
            caller: request.extensions().get::<Caller>().map(Caller::to_string),
            client_cert_header: values("x-forwarded-client-cert")
                .into_iter()
                .reduce(|all, it| all + "," + &it),
            version: request.version(),
            versions_at_envoys: values(ARRIVED_AS),
        });
        if !request.uri().path().starts_with("/interop.Echo/") {
            return GREETING.into_response();
        }
        // Both directions carry the same message, so the request's frames are the answer's.
        let trailers = [("grpc-status", "0"), FAREWELL];
        let trailers =
            HeaderMap::from_iter(trailers.map(|it| (it.0.parse().unwrap(), it.1.parse().unwrap())));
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
