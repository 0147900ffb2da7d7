//! An API gateway. It accepts plain HTTP from outside the mesh, and exposes only the paths under
//! `/public/` of the service `shop`.

use axum::{Router, routing::get};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use meshpact::{Body, Cluster, Forward, Normalize};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mesh = Cluster::builder("east").start().await?;
    mesh.intentions().allow("edge", "shop").await?;
    let shop = Router::new()
        .route("/public/prices", get(async || "the price list"))
        .route("/admin", get(async || "the keys to the shop"));
    let listener = mesh.workload("shop").await?.listen("127.0.0.1:0").await?;
    tokio::spawn(listener.serve_http(shop));

    // The gateway calls `shop` as the service `edge`. `Normalize` goes around the router, so that
    // the router sees each path as `shop` will.
    let edge = mesh.workload("edge").await?;
    let to_shop = Forward::new(edge.http_client().channel("shop"));
    let gateway = Normalize::new(Router::new().route_service("/public/{*path}", to_shop));
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let address = socket.local_addr()?;
    tokio::spawn(axum::serve(socket, gateway.into_make_service()).into_future());

    // This client is outside the mesh, and has no certificate.
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    for path in [
        "/public/prices",
        "/admin",
        "/public/../admin",
        "/public/..%2Fadmin",
    ] {
        let response = client
            .get(format!("http://{address}{path}").parse()?)
            .await?;
        println!("{path}: {}", response.status());
    }
    Ok(())
}
