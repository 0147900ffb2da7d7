//! Peers two clusters with a token, then calls a service in one cluster from the other over mTLS.

use axum::{Extension, Router, routing::get};
use meshpact::{Caller, Cluster, Source, Target};

const CONFIG_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/config");

#[tokio::main]
async fn main() -> meshpact::Result<()> {
    // Each cluster has its own keys, catalog and policy. One token connects them.
    let east = Cluster::builder("east")
        .gateway("127.0.0.1:0")
        .start()
        .await?;
    let west = Cluster::builder("west").start().await?;
    let token = east.peerings().generate_token("west").await?;
    west.peerings().establish("east", &token).await?;

    // The files in `config/` export `api` to west, and allow west's `web` to call it. They do not
    // export `billing`, so west never sees that service.
    east.config().load(CONFIG_DIR).await?;
    let app = Router::new().route("/", get(hello));
    for service in ["billing", "api"] {
        let listener = east.workload(service).await?.listen("127.0.0.1:0").await?;
        tokio::spawn(listener.serve_http(app.clone()));
    }

    // `web` is allowed and `jobs` is denied. `check` explains which intention decided.
    for service in ["web", "jobs"] {
        let client = west.workload(service).await?.http_client();
        let response = client.get(Target::peer("east", "api"), "/").await?;
        let status = response.status();
        let body = response.into_body().bytes(4096).await?;
        let verdict = east
            .intentions()
            .check(Source::peer("west", service), "api")
            .await?;
        println!(
            "{service} calls api: {status}: {}\n  {verdict}",
            String::from_utf8_lossy(&body)
        );
    }

    let local = east.catalog().services().await?.get();
    let imported = west
        .catalog()
        .imported_services("east")
        .await?
        .wait_for(|services| !services.is_empty())
        .await;
    println!(
        "east runs {:?}",
        local
            .iter()
            .map(|service| &service.name)
            .collect::<Vec<_>>()
    );
    println!(
        "west sees {:?}",
        imported
            .iter()
            .map(|service| &service.name)
            .collect::<Vec<_>>()
    );
    Ok(())
}

async fn hello(Extension(caller): Extension<Caller>) -> String {
    format!("hello, {caller} ({})", caller.id())
}
