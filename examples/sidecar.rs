//! A whole sidecar on the public API: `cargo run --features remote --example sidecar -- SERVICE_ID`.
//!
//! It finds its server, or a Consul agent, through `CONSUL_HTTP_ADDR`. `meshpact sidecar` is the same
//! with live changes, draining and an admin port.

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

    // Plain TCP from the application, mTLS to each upstream.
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

    // mTLS from the mesh, plain TCP to the application. `accept` enforces the intentions.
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

fn spawn_relay(connection: impl Future<Output = Result<(u64, u64)>> + Send + 'static) {
    tokio::spawn(async { connection.await.inspect_err(|error| eprintln!("{error}")) });
}
