//! Clients that send mesh traffic within the cluster, and to and from its peers. The traffic passes
//! through sidecars and a gateway that only talk to their local agent.

use std::{net::SocketAddr, time::Duration};

use meshpact::{Target, Workload};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::load::{Client, LoadGenerator};
use crate::{
    api::connect_remote,
    etcd::{
        deployment::{DATACENTER, Daemon, free_address, poll_until},
        peers::Peers,
    },
    process::Process,
    support::*,
};

/// The prefix of the labels of all clients in this file.
pub const CALLS: &str = "calls";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

enum Caller {
    /// Opens a new connection to an upstream port of `web`'s sidecar for each call.
    Upstream(SocketAddr),
    /// Reuses one connection to such an upstream port.
    Persistent(TcpStream),
    /// Calls east's `api` from a workload in a peer.
    Peer(Workload),
}

/// Adds clients to `load`: east's `web` calls east's `api` and each peer's `db`, and each peer
/// calls east's `api`. Returns the gateway and the two sidecars.
pub async fn start(agent: &Daemon, peers: &Peers, load: &mut LoadGenerator) -> [Process; 3] {
    let east = connect_remote(agent.http).await;
    let local = free_address();
    east.intentions().allow("web", "api").await.unwrap();
    let mut upstreams = vec![upstream("api", "", local)];
    let mut callers = Vec::new();
    let mut upstream_routes = vec![("within east".to_owned(), local)];
    for (name, peer) in peers.both() {
        echo_service(peer, "db").await;
        export_and_allow(peer, "db", DATACENTER).await;
        export_and_allow(&east, "api", name).await;
        let address = free_address();
        upstreams.push(upstream("db", name, address));
        upstream_routes.push((format!("to {name}"), address));
        callers.push((
            format!("from {name}"),
            Caller::Peer(workload(peer, "web").await),
        ));
    }
    let gateway = agent.spawn_meshpact(&format!("gateway --address {}", free_address()));
    let proxies = [
        gateway,
        start_service(agent, "api", Vec::new()).await,
        start_service(agent, "web", upstreams).await,
    ];
    for (route, address) in upstream_routes {
        poll_until(async || Caller::Upstream(address).step().await.is_ok()).await;
        let persistent = Caller::Persistent(TcpStream::connect(address).await.unwrap());
        callers.extend([
            (format!("{route} on one connection"), persistent),
            (route, Caller::Upstream(address)),
        ]);
    }
    for (route, mut caller) in callers {
        poll_until(async || caller.step().await.is_ok()).await;
        load.add(&format!("{CALLS} {route}"), caller);
    }
    proxies
}

impl Client for Caller {
    async fn step(&mut self) -> Result<bool, String> {
        let call = async {
            match self {
                Self::Upstream(address) => ping(TcpStream::connect(*address).await?).await,
                Self::Persistent(stream) => ping(stream).await,
                Self::Peer(workload) => {
                    let stream = workload.connect(Target::peer(DATACENTER, "api")).await;
                    ping(stream.map_err(std::io::Error::other)?).await
                }
            }
        };
        let outcome = tokio::time::timeout(REQUEST_TIMEOUT, call)
            .await
            .map_err(|_| "no answer")?;
        outcome.map(|()| true).map_err(|error| error.to_string())
    }
}

async fn ping(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
    let sent = fastrand::u64(..);
    stream.write_u64(sent).await?;
    stream.flush().await?;
    assert_eq!(stream.read_u64().await?, sent);
    Ok(())
}

/// Starts an echo service, registers it, and returns its sidecar process.
async fn start_service(agent: &Daemon, name: &str, upstreams: Vec<Value>) -> Process {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let public = free_address();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(echo(stream));
        }
    });
    let sidecar = json!({
        "Address": "127.0.0.1",
        "Port": public.port(),
        "Check": {"Name": "listening", "TCP": public.to_string(), "Interval": "1s"},
        "Proxy": {
            "LocalServiceAddress": "127.0.0.1",
            "Config": {"bind_address": "127.0.0.1"},
            "Upstreams": upstreams,
        },
    });
    let service = json!({
        "Name": name,
        "Address": "127.0.0.1",
        "Port": port,
        "Connect": {"SidecarService": sidecar},
    });
    agent.put("agent/service/register", service).await;
    agent.spawn_meshpact(&format!("sidecar --threads 1 --sidecar-for {name}"))
}

fn upstream(service: &str, peer: &str, address: SocketAddr) -> Value {
    json!({
        "DestinationName": service,
        "DestinationPeer": peer,
        "LocalBindAddress": address.ip(),
        "LocalBindPort": address.port(),
    })
}
