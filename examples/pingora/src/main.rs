//! A pingora proxy that accepts plain HTTP, and forwards it over mTLS to services that are imported
//! from a peer.
//!
//! ```text
//! client -> pingora (west) -> gateway (east) -> api or billing (east)
//! ```

mod proxy;

use std::{error::Error, net::SocketAddr, sync::Arc};

use axum::{Router, routing::get};
use meshpact::{Caller, Cluster, Consumer, Source};
use pingora_core::{apps::ServerApp, protocols::l4::stream::Stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::proxy::MeshProxy;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result {
    let east = Cluster::builder("east")
        .gateway("127.0.0.1:0")
        .start()
        .await?;
    let west = Cluster::builder("west").start().await?;
    west.peerings()
        .establish("east", &east.peerings().generate_token("west").await?)
        .await?;
    for service in ["api", "billing"] {
        east.exports().add(service, Consumer::peer("west")).await?;
        east.intentions()
            .allow(Source::peer("west", "web"), service)
            .await?;
        let greet = get(async move |caller: Caller| format!("{service} greets {caller}"));
        let listener = east.workload(service).await?.listen("127.0.0.1:0").await?;
        tokio::spawn(listener.serve_http(Router::new().route("/", greet)));
    }

    let workload = west.workload("web").await?;
    let proxy = listen(MeshProxy {
        workload,
        peer: "east",
        pool_keys: Default::default(),
    })
    .await?;

    // Both services are behind the same gateway. If the pool were keyed by address alone, the
    // request for `billing` would reuse the connection to `api`.
    expect_response(proxy, "api", "200 OK: api greets web@west").await?;
    expect_response(proxy, "billing", "200 OK: billing greets web@west").await?;
    expect_response(proxy, "api", "200 OK: api greets web@west").await?;

    // Denying access also closes the idle connection to `api` in pingora's pool.
    east.intentions()
        .deny(Source::peer("west", "web"), "api")
        .await?;
    expect_response(proxy, "api", "403 Forbidden: RBAC: access denied").await
}

/// Serves `proxy` on a free port. Pingora's own `Server` is not used, because it would take over
/// the runtime and the signal handlers.
async fn listen(proxy: MeshProxy) -> Result<SocketAddr> {
    let app = Arc::new(pingora_proxy::http_proxy(&Arc::default(), proxy));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (_shutdown_sender, shutdown) = watch::channel(false);
        while let Ok((socket, _)) = listener.accept().await {
            let app = app.clone();
            let shutdown = shutdown.clone();
            tokio::spawn(async move {
                app.process_new(Box::new(Stream::from(socket)), &shutdown)
                    .await
            });
        }
    });
    Ok(address)
}

/// Calls `service` as a plain HTTP client that knows nothing of the mesh, and checks the response.
async fn expect_response(proxy: SocketAddr, service: &str, expected: &str) -> Result {
    let request = format!("GET / HTTP/1.1\r\nHost: {service}\r\nConnection: close\r\n\r\n");
    let mut client = TcpStream::connect(proxy).await?;
    let mut response = String::new();
    client.write_all(request.as_bytes()).await?;
    client.read_to_string(&mut response).await?;
    let (head, body) = response
        .split_once("\r\n\r\n")
        .ok_or("the proxy did not answer")?;
    let status = head
        .lines()
        .next()
        .unwrap_or_default()
        .trim_start_matches("HTTP/1.1 ");
    let reply = format!("{status}: {body}");
    println!("client: called {service}, got {reply}");
    if reply == expected {
        Ok(())
    } else {
        Err(format!("expected {expected}").into())
    }
}
