//! A complete TCP sidecar, built on the public API alone.
//!
//! Run it with `cargo run --features remote --example sidecar -- SERVICE_ID`. It connects to the
//! meshpact server or Consul agent at `CONSUL_HTTP_ADDR`. The real `meshpact sidecar` adds live
//! configuration changes, draining and an admin port.

use meshpact::{Remote, relay};
use tokio::net::{TcpListener, TcpStream};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result {
    let id = std::env::args().nth(1).ok_or("usage: sidecar SERVICE_ID")?;
    let mesh = Remote::from_env().await?;
    let registration =
        Option::clone(&mesh.sidecar_for(&id).await?.get()).ok_or("not registered")?;
    let proxy = registration.proxy.ok_or("not a proxy")?;
    let service = proxy.destination_service_name.ok_or("no destination")?;
    let workload = mesh.workload(service.as_str()).await?;

    // Outbound: accept plain TCP from the application, and connect to each upstream over mTLS.
    for upstream in &proxy.upstreams {
        let listener = TcpListener::bind(upstream.bind_address()?.to_string()).await?;
        let workload = workload.clone();
        let target = upstream.target(&registration.namespace);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let workload = workload.clone();
                let target = target.clone();
                spawn_relay(async move {
                    let upstream = workload.connect(target).await?;
                    Ok(relay(client, upstream, workload.limits()).await?)
                });
            }
        });
    }

    // Inbound: accept mTLS from the mesh, and connect to the application over plain TCP.
    // `Workload::accept` enforces the intentions.
    let listener = TcpListener::bind((registration.address, registration.port)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        let workload = workload.clone();
        let application = (
            proxy.local_service_address.clone(),
            proxy.local_service_port,
        );
        spawn_relay(async move {
            let caller = workload.accept(socket).await?;
            let local = TcpStream::connect(application).await?;
            Ok(relay(caller, local, workload.limits()).await?)
        });
    }
}

/// Runs one connection in the background, and prints its error if it fails.
fn spawn_relay(connection: impl Future<Output = Result<(u64, u64)>> + Send + 'static) {
    tokio::spawn(async { connection.await.inspect_err(|error| eprintln!("{error}")) });
}
