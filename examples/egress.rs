//! An egress to a payment provider outside the mesh. The egress joins the mesh as the service
//! `payments`, so intentions decide who may send which requests to the provider.
//!
//! Run it with `cargo run --features egress --example egress`.

use axum::{Router, routing::post};
use http::{Method, Request};
use meshpact::{
    Body, Cluster, Forward,
    model::{
        Protocol,
        policy::{Permission, ServiceDefaults, ServiceIntentions},
    },
};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This server stands in for the provider, and knows nothing about the mesh.
    let provider = Router::new()
        .route("/v1/charges", post(async || "charged"))
        .route("/v1/refunds", post(async || "refunded"));
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", socket.local_addr()?);
    tokio::spawn(axum::serve(socket, provider).into_future());

    // Only `checkout` may call the provider, and only to make a charge.
    let mesh = Cluster::builder("east").start().await?;
    let charge = Permission::allow()
        .path_prefix("/v1/charges")
        .methods([Method::POST]);
    mesh.config()
        .write(ServiceDefaults::new("payments").protocol(Protocol::Http))
        .await?;
    mesh.config()
        .write(ServiceIntentions::new("payments").permissions("checkout", [charge]))
        .await?;

    // This is the whole egress. An `https` origin works the same way.
    let listener = mesh
        .workload("payments")
        .await?
        .listen("127.0.0.1:0")
        .await?;
    tokio::spawn(listener.serve_http(Forward::to_origin(&origin)?));

    for (caller, path) in [
        ("checkout", "/v1/charges"),
        ("checkout", "/v1/refunds"),
        ("blog", "/v1/charges"),
    ] {
        let client = mesh.workload(caller).await?.http_client();
        let request = Request::post(path).body(Body::empty())?;
        let response = client.request("payments", request).await?;
        println!("{caller} posts to {path}: {}", response.status());
    }
    Ok(())
}
