//! A service that embeds the library, in a pod with the label `meshpact/inject: embedded`. The pod needs no
//! secret and no setting: `Remote::from_env` logs in with its service account.
//!
//! Usage: pod NAMESPACE/SERVICE_ACCOUNT [NAMESPACE/UPSTREAM[@PEER]]

use std::time::Duration;

use axum::{Router, routing::get};
use meshpact::{Caller, Remote, Target};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut targets = std::env::args().skip(1).map(|text| text.parse::<Target>());
    let service = targets
        .next()
        .ok_or("give the service as NAMESPACE/NAME")??;
    let workload = Remote::from_env().await?.workload(service).await?;

    let hello = async |caller: Caller| format!("hello, {caller}");
    let listener = workload.listen("0.0.0.0:20000").await?;
    let serving = tokio::spawn(listener.serve_http(Router::new().route("/", get(hello))));

    let Some(upstream) = targets.next().transpose()? else {
        return Ok(serving.await?);
    };
    loop {
        match workload.http_client().get(&upstream, "/").await {
            Ok(response) => println!("{upstream}: {}", response.status()),
            Err(error) => println!("{upstream}: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
