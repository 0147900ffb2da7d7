//! A sidecar with a platform team's own tower layers. It passes at most 64 requests at a time to
//! the application, and names each request's caller in the header `x-caller`.
//!
//! Run it with `cargo run --features remote --example layered_sidecar -- SERVICE_ID`. It connects to
//! the meshpact server or Consul agent at `CONSUL_HTTP_ADDR`, where the service must be registered
//! with a sidecar, and have an HTTP protocol.

use std::time::Duration;

use http::{HeaderValue, Request};
use meshpact::{Body, Caller, Remote, Sidecar, shutdown_signal};
use tower::ServiceBuilder;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let id = std::env::args()
        .nth(1)
        .ok_or("usage: layered_sidecar SERVICE_ID")?;
    let mesh = Remote::from_env().await?;
    let shutdown = shutdown_signal()?;

    let layers = ServiceBuilder::new()
        .concurrency_limit(64)
        .map_request(name_the_caller);
    let sidecar = Sidecar::builder(&mesh, mesh.sidecar_for(&id).await?)
        .inbound_layer(layers)
        .start()
        .await?;
    println!("the sidecar of {id} is running");

    shutdown.await;
    sidecar.shutdown(Duration::from_secs(25)).await;
    Ok(())
}

/// Replaces any `x-caller` that the client sent with the name that its certificate proves.
fn name_the_caller(mut request: Request<Body>) -> Request<Body> {
    let name = request.extensions().get().map(Caller::to_string);
    request.headers_mut().remove("x-caller");
    if let Some(name) = name.and_then(|name| HeaderValue::try_from(name).ok()) {
        request.headers_mut().insert("x-caller", name);
    }
    request
}
