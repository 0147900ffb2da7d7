//! Starts an agent.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use http::Uri;
use tokio::net::{UdpSocket, lookup_host};

use super::{api::routes, client::ServerLink, state::AgentState};
use crate::{
    cluster::tables::StoredTables,
    mesh::Mesh,
    model::{HostPort, Node, check::web_address, metrics::Metrics},
    parts::store::Store,
    remote::builder::RemoteBuilder,
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
    },
    server::node::{
        api::NodeContext,
        listeners::Listeners,
        registry::{partitions::LocalRegistries, seed},
        running_clock::RunningClock,
        server::{Server, ServerBuilder, ServerSettings, Start},
    },
};

struct AgentStart {
    servers: RemoteBuilder,
    store: Arc<dyn Store>,
}

impl Start for AgentStart {
    fn start(
        self: Box<Self>,
        settings: ServerSettings,
        addresses: Vec<SocketAddr>,
    ) -> BoxFuture<'static, Result<Server>> {
        Box::pin(async move { start(self.servers, self.store, settings, &addresses).await })
    }
}

impl fmt::Debug for AgentStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.servers.fmt(f)
    }
}

async fn start(
    servers: RemoteBuilder,
    store: Arc<dyn Store>,
    mut settings: ServerSettings,
    addresses: &[SocketAddr],
) -> Result<Server> {
    ensure!(
        settings.acl.is_none(),
        Invalid,
        "whether there are ACLs is for the servers to say, not an agent"
    );
    let services = std::mem::take(&mut settings.files).services()?;
    if let Some(host) = &settings.node_address {
        HostPort::new(host, 1).at("node_address")?;
    }
    let (lifecycle, owner) = Lifecycle::new(None);
    let catalog = StoredTables::open(store, &lifecycle).await?.catalog;
    let (memory, remote) =
        AgentState::recall(&catalog.replica, servers, settings.node_name.as_deref()).await?;
    let stored_host = || {
        Some(
            catalog
                .node(remote.partition_name(), &memory.node)
                .get()?
                .address
                .clone(),
        )
    };
    let host = match &settings.node_address {
        Some(host) => Some(host.clone()),
        None => toward(remote.client().servers())
            .await
            .map(|ip| ip.to_string())
            .or_else(stored_host),
    };
    let host = &host.ok_or_else(|| {
        error!(
            Invalid,
            "cannot tell this node's address from a route to a server"
        )
        .resolved_by("node_address")
    })?;
    let node = Arc::new(Node {
        datacenter: remote.datacenter().to_string(),
        ..Node::new(&memory.node, host)
    });
    node.validate()?;
    let mut front = Listeners::bind(&settings, addresses, host, memory.has_acls()).await?;
    front.files.1 = Some(remote.tls_files.clone());

    let (mesh, port) = (Mesh::clone(&remote), front.address.port());
    let partition = mesh.partition_name();
    let uplink = ServerLink::open(remote, memory.clone(), &catalog, (&node, port)).await?;
    // Before the servers hear of this node, so that they never get a lapsed TTL check as passing.
    let clock = RunningClock::start(&lifecycle);
    let agents = LocalRegistries::start(
        &catalog,
        &node,
        Some(partition.clone()),
        mesh.dialer(),
        &clock,
        &lifecycle,
    )
    .await?;
    // A new agent stores nothing until the servers have had their say, so that a name that they refuse can be changed.
    uplink.join().await?;
    let replica = &catalog.replica;
    memory.store(replica).await?;
    let put_node = replica
        .write(|writer| catalog.put_node(writer, partition, &node, [].into_iter()))
        .await;
    replica.unless_read_only(put_node)?;
    seed::services(&agents, replica, partition, &services).await?;
    uplink.start(&lifecycle).await;

    let measured = uplink.clone();
    let metrics = Metrics::new(move |out| measured.measure(out));
    let host = NodeContext {
        catalog,
        agents,
        role: uplink.clone(),
        port,
        metrics,
        lifecycle,
    };
    Ok(front.serve(
        &mesh,
        host,
        uplink.clone(),
        |api| routes::of_agent(api, uplink),
        owner,
    ))
}

impl Server {
    /// The agent of a machine that is not a server. It keeps its node's registrations in `store` and runs
    /// their checks, passes other requests to `servers`, and answers discovery while those are away.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, Remote, Server, parts::MemoryStore};
    ///
    /// let server = Server::builder(&Cluster::builder("east").start().await?).bind("127.0.0.1:0").await?;
    /// let servers = Remote::builder().address(server.local_addr());
    /// let agent = Server::agent(servers, MemoryStore::new()).node_name("web-1").bind("127.0.0.1:0").await?;
    /// # Ok(()) }
    /// ```
    pub fn agent(servers: RemoteBuilder, store: impl Store) -> ServerBuilder {
        ServerBuilder::new(AgentStart {
            servers,
            store: Arc::new(store),
        })
    }
}

/// For an agent: the source address of its connections to the first of `servers` that there is a route to.
pub(super) async fn toward(servers: &[Uri]) -> Option<IpAddr> {
    for server in servers.iter().filter_map(|url| web_address(url).ok()) {
        let mut addresses = Vec::from_iter(
            lookup_host((server.host(), server.port()))
                .await
                .into_iter()
                .flatten(),
        );
        // `localhost` is often `::1` first, while most services listen on IPv4 alone.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        for address in addresses {
            if let Ok(source) = source_address(address).await {
                return Some(source);
            }
        }
    }
    None
}

/// Connecting a UDP socket has the kernel choose a route, and sends nothing.
async fn source_address(destination: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(destination).await?;
    Ok(socket.local_addr()?.ip())
}
