//! A service as it runs in production. It serves axum and tonic on one port, gets no traffic until
//! it has warmed up, and on `SIGTERM` leaves the catalog and finishes its requests.
//!
//! ```sh
//! export CONSUL_HTTP_ADDR=127.0.0.1:8500 CONSUL_HTTP_TOKEN=<a token for the service greeter>
//! cargo run --features axum,remote,tonic --example production_service -- 127.0.0.1:8443
//! ```
//!
//! The service is named `greeter`, and gets its words from another service, `phrases`.

mod pb {
    include!("grpc/generated.rs");
}

use std::time::Duration;

use axum::{Router, extract::State, http::StatusCode, routing::get};
use meshpact::{Caller, HttpClient, Readiness, Remote, shutdown_signal};
use tonic::{Request, Response, Status, Streaming, service::Routes};

use self::pb::{
    Greeting,
    greeter_server::{Greeter, GreeterServer},
};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args()
        .nth(1)
        .ok_or("usage: production_service HOST:PORT")?;
    let mesh = Remote::from_env().await?;
    let greeter = mesh.workload("greeter").await?;
    let app = App {
        client: greeter.http_client(),
    };

    let ready = Readiness::new(false);
    let listener = greeter.listener().readiness(&ready).bind(address).await?;
    tokio::spawn(app.clone().warm_up(ready));

    let router = Router::new()
        .route("/hello", get(hello))
        .with_state(app.clone());
    listener
        .serve_http(Routes::from(router).add_service(GreeterServer::new(app)))
        .with_graceful_shutdown(shutdown_signal()?)
        .drain_timeout(Duration::from_secs(25))
        .await;
    Ok(())
}

#[derive(Clone)]
struct App {
    client: HttpClient,
}

impl App {
    /// Turns `ready` on once `phrases` responds.
    async fn warm_up(self, ready: Readiness) {
        while let Err(error) = self.phrase().await {
            eprintln!("not ready: {error}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        ready.set(true);
    }

    async fn phrase(&self) -> Result<String> {
        let response = self.client.get("phrases", "/greeting").await?;
        if !response.status().is_success() {
            return Err(format!("phrases responded with {}", response.status()).into());
        }
        Ok(String::from_utf8(
            response.into_body().bytes(1024).await?.into(),
        )?)
    }
}

async fn hello(State(app): State<App>, caller: Caller) -> Result<String, StatusCode> {
    let phrase = app.phrase().await.map_err(|_| StatusCode::BAD_GATEWAY)?;
    Ok(format!("{phrase}, {caller}"))
}

#[tonic::async_trait]
impl Greeter for App {
    type ChatStream = Streaming<Greeting>;

    async fn greet(&self, request: Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let phrase = self
            .phrase()
            .await
            .map_err(|_| Status::unavailable("lost for words"))?;
        let text = format!("{phrase}, {}", request.get_ref().text);
        Ok(Response::new(Greeting { text }))
    }

    async fn chat(
        &self,
        request: Request<Streaming<Greeting>>,
    ) -> Result<Response<Self::ChatStream>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}
