//! A whole cluster that only dials out, and yet serves the calls of its peer `hub`.
//!
//! Run it with a file that holds a peering token from the hub: `behind_nat TOKEN_FILE`.

use axum::{Extension, Router, routing::get};
use meshpact::{Caller, Cluster, Consumer, Source, Token};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let token_file = std::env::args()
        .nth(1)
        .ok_or("usage: behind_nat TOKEN_FILE")?;
    let token = Token::from_bytes(&std::fs::read(token_file)?)?;

    // The shop has its own CA and intentions, and listens only on loopback.
    let shop = Cluster::builder("shop").dial_out().start().await?;
    shop.peerings().establish("hub", &token).await?;

    // The hub can reach `till` and nothing else, and only the hub's `billing` may call it.
    shop.exports().add("till", Consumer::peer("hub")).await?;
    shop.intentions()
        .allow(Source::peer("hub", "billing"), "till")
        .await?;

    let app = Router::new().route("/", get(hello));
    let till = shop.workload("till").await?.listen("127.0.0.1:0").await?;
    till.serve_http(app).await;
    Ok(())
}

async fn hello(Extension(caller): Extension<Caller>) -> String {
    format!("hello, {caller}\n")
}
