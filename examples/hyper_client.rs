//! Sends hyper requests into the mesh in two ways: with the mesh's HTTP client, and with hyper's
//! own client over a single mesh connection.

use axum::{Router, routing::post};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, client::conn::http1};
use hyper_util::rt::TokioIo;
use meshpact::Cluster;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mesh = Cluster::builder("east").start().await?;
    mesh.intentions().allow("web", "shout").await?;
    let app = Router::new().route("/", post(async |text: String| text.to_uppercase()));
    let shout = mesh.workload("shout").await?;
    let listener = shout.listen("127.0.0.1:0").await?;
    tokio::spawn(listener.serve_http(app));

    let web = mesh.workload("web").await?;
    let request = |text| {
        Request::post("/")
            .header("host", "shout")
            .body(Full::new(Bytes::from(text)))
    };

    // The mesh's client routes each request and pools its connections.
    let response = web
        .http_client()
        .request("shout", request("pooled")?)
        .await?;
    println!("{:?}", response.into_body().collect().await?.to_bytes());

    // `connect` returns an mTLS stream, over which you can run any protocol yourself.
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(web.connect("shout").await?)).await?;
    tokio::spawn(connection);
    let response = sender.send_request(request("by hand")?).await?;
    println!("{:?}", response.into_body().collect().await?.to_bytes());
    Ok(())
}
