//! A proxy that does its own listening, dialing and relaying, and uses the mesh only for identity,
//! discovery and authorization. It carries a connection across a peering:
//!
//! ```text
//! client -> outbound proxy (west) -> gateway (east) -> inbound proxy (east) -> echo server
//! ```

use std::{error::Error, net::SocketAddr};

use meshpact::{Cluster, Consumer, Source, Target, Workload, model::Instance};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Forwards a plain TCP connection from a local client to `target` over mTLS.
async fn outbound(workload: Workload, target: Target, mut client: TcpStream) -> Result {
    let endpoints = workload
        .resolve(target)
        .await?
        .wait_for(|endpoints| !endpoints.is_empty())
        .await;
    let endpoint = &endpoints[0];
    let socket = TcpStream::connect(endpoint.socket_addrs().await?.as_slice()).await?;
    let mut upstream = workload.connect_over(socket, endpoint).await?;
    println!(
        "outbound: reached {} through {}",
        upstream.server_id(),
        endpoint.address()
    );
    io::copy_bidirectional(&mut client, &mut upstream).await?;
    Ok(())
}

/// Accepts an mTLS connection from the mesh, and forwards it to `app` as plain TCP. If the caller's
/// access is withdrawn later, the stream returns an error, which ends the copy.
async fn inbound(workload: Workload, app: SocketAddr, socket: TcpStream) -> Result {
    let mut stream = workload.accept(socket).await?;
    println!("inbound: accepted {}", stream.caller());
    io::copy_bidirectional(&mut stream, &mut TcpStream::connect(app).await?).await?;
    Ok(())
}

async fn echo(mut socket: TcpStream) -> Result {
    let (mut reader, mut writer) = socket.split();
    io::copy(&mut reader, &mut writer).await?;
    Ok(())
}

/// Listens on a free port, and runs `handle` for each connection.
async fn listen<F>(handle: impl Fn(TcpStream) -> F + Send + 'static) -> Result<SocketAddr>
where
    F: Future<Output = Result> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let connection = handle(socket);
            tokio::spawn(async {
                connection
                    .await
                    .inspect_err(|error| eprintln!("connection ended: {error}"))
            });
        }
    });
    Ok(address)
}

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
    east.exports().add("echo", Consumer::peer("west")).await?;
    east.intentions()
        .allow(Source::peer("west", "web"), "echo")
        .await?;

    // In east: the echo server and its inbound proxy. The catalog lists the proxy's address, as
    // "native" because the proxy speaks mesh mTLS itself.
    let app = listen(echo).await?;
    let server = east.workload("echo").await?;
    let acceptor = server.clone();
    let inbound_addr = listen(move |socket| inbound(acceptor.clone(), app, socket)).await?;
    let _registration = server
        .register(Instance::new("echo", inbound_addr)?.native())
        .await?;

    // In west: the outbound proxy.
    let web = west.workload("web").await?;
    let outbound_addr =
        listen(move |socket| outbound(web.clone(), Target::peer("east", "echo"), socket)).await?;

    let mut client = TcpStream::connect(outbound_addr).await?;
    let mut reply = String::new();
    client.write_all(b"ping").await?;
    client.shutdown().await?;
    client.read_to_string(&mut reply).await?;
    println!("client: sent \"ping\", got {reply:?}");
    Ok(())
}
