//! Starts an agent: opens its store, binds its listeners, and joins the cluster.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use http::Uri;
use tokio::net::{UdpSocket, lookup_host};

use super::{
    api::routes,
    role::refuse_entries,
    server_link::ServerLink,
    state::{AgentState, resolve_token_request},
};
use crate::{
    cluster::tables::StoredTables,
    mesh::Mesh,
    model::{HostPort, check::url_host_port, metrics::Metrics},
    parts::store::Store,
    remote::{Remote, builder::RemoteBuilder},
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
    },
    server::node::member::member_node,
    server::node::{
        api::feed::FeedServer,
        api::{NodeContext, index::IndexSource},
        auth::resolved_token::ResolvedToken,
        builder::{ServerBuilder, ServerSettings, Start},
        listeners::Listeners,
        loader::Loader,
        registry::partitions::LocalRegistries,
        running_clock::RunningClock,
        server::Server,
    },
};

/// The part of a [`ServerBuilder`] that makes it start an agent rather than a server.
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
        settings.acl != Some(false)
            && settings.acl_reset.is_none()
            && settings.initial_management_token.is_none(),
        Invalid,
        "ACLs are set up at the servers, not at an agent"
    );
    let definitions = std::mem::take(&mut settings.config).validate()?;
    refuse_entries(&definitions.entries)?;
    if let Some(host) = &settings.node_address {
        // Only the host is being validated, so any port will do.
        HostPort::new(host, 1).at("node_address")?;
    }
    let (lifecycle, stop_on_drop) = Lifecycle::new(None);
    let catalog = StoredTables::open(store, &lifecycle).await?.catalog;
    let (state, remote) =
        AgentState::load_or_create(&catalog.replica, servers, settings.node_name.as_deref())
            .await?;
    settings.check_datacenter(remote.datacenter())?;
    ensure!(
        settings.acl.is_none() || state.has_acls() || has_turned_on_acls(&remote).await,
        Denied,
        "this agent is set to require ACLs, but its servers have none; turn them on at the servers"
    );
    let stored_host = || {
        let stored_node = catalog.node(remote.partition_name(), &state.node).get()?;
        Some(stored_node.address.clone())
    };
    let host = match &settings.node_address {
        Some(host) => Some(host.clone()),
        None => local_ip_toward(remote.client().servers())
            .await
            .map(|ip| ip.to_string())
            .or_else(stored_host),
    };
    let host = &host.ok_or_else(|| {
        error!(
            Invalid,
            "cannot derive this node's address from the route to a server"
        )
        .resolved_by("node_address")
    })?;
    let node = member_node(
        remote.datacenter(),
        &state.node,
        host,
        &settings.node_details,
    )?;
    let node = Arc::new(node);
    let mut listeners = Listeners::bind(&settings, addresses, host, state.has_acls()).await?;
    listeners.client_tls = Some(remote.tls_files.clone());

    let mesh = Mesh::clone(&remote);
    let port = listeners.address.port();
    let partition = mesh.partition_name();
    let details = settings.node_details;
    let link = ServerLink::open(remote, state.clone(), &catalog, &node, details, port).await?;
    // Start the health checks before joining, so that the servers never see an expired TTL check as
    // passing.
    let clock = RunningClock::start(&lifecycle);
    let registries = LocalRegistries::start(
        &catalog,
        &node,
        Some(partition.clone()),
        mesh.dialer(),
        &clock,
        &lifecycle,
    )
    .await?;
    // A new agent stores nothing until it has tried to join. If the servers refuse the node's name,
    // the user can then try again with another name and the same store.
    // Joining fails if the servers refuse the node, but not if they are unreachable.
    link.join().await?;
    let replica = &catalog.replica;
    state.store_if_new(replica).await?;
    let put_node = replica
        .write(|writer| catalog.put_node(writer, partition, &node, [].into_iter()))
        .await;
    replica.ignore_if_read_only(put_node)?;
    let loader = Loader::start(
        link.clone(),
        settings.hooks,
        &registries,
        replica,
        &definitions,
    );
    let loader = loader.await?;
    link.start(&lifecycle).await;

    let metrics = Metrics::new({
        let link = link.clone();
        move |out| link.encode_metrics(out)
    });
    let context = NodeContext {
        catalog,
        registries,
        role: link.clone(),
        loader,
        feed: FeedServer::new(link.clone(), mesh.limits()),
        default_index_source: IndexSource::Store,
        port,
        metrics,
        lifecycle,
    };
    Ok(listeners.serve(
        &mesh,
        context,
        link.clone(),
        |api| routes::agent_router(api, link),
        stop_on_drop,
    ))
}

/// Returns whether the servers have ACLs now. The agent's stored state may be from before they did.
async fn has_turned_on_acls(remote: &Remote) -> bool {
    let response = remote.client().read(&resolve_token_request(None)).await;
    let permissions = response.and_then(|response| response.decode::<ResolvedToken>());
    permissions.is_ok_and(|permissions| !permissions.acls_disabled())
}

impl Server {
    /// Returns a builder for the agent of a machine that is not a server.
    ///
    /// The agent keeps its node's registrations in `store`, and runs their health checks. It
    /// follows `servers` over one stream, from which it serves its proxies, DNS and stale reads, and
    /// it forwards other requests. While no server is reachable, it serves all discovery requests from
    /// its copy of the catalog.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, Remote, Server, parts::MemoryStore};
    ///
    /// let cluster = Cluster::builder("east").start().await?;
    /// let server = Server::builder(&cluster).bind("127.0.0.1:0").await?;
    /// let servers = Remote::builder().address(server.local_addr());
    /// let agent = Server::agent(servers, MemoryStore::new())
    ///     .node_name("web-1")
    ///     .bind("127.0.0.1:0")
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn agent(servers: RemoteBuilder, store: impl Store) -> ServerBuilder {
        ServerBuilder::new(AgentStart {
            servers,
            store: Arc::new(store),
        })
    }
}

/// Returns the local IP address from which this machine connects to the first of `servers` that it
/// has a route to.
async fn local_ip_toward(servers: &[Uri]) -> Option<IpAddr> {
    for server in servers.iter().filter_map(|url| url_host_port(url).ok()) {
        let Ok(addresses) = lookup_host((server.host(), server.port())).await else {
            continue;
        };
        let mut addresses: Vec<_> = addresses.collect();
        // Prefer IPv4. `localhost` often resolves to `::1` first, but most services listen only on
        // IPv4.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        for address in addresses {
            if let Ok(source) = source_address(address).await {
                return Some(source);
            }
        }
    }
    None
}

/// Returns the source address that the kernel chooses for `destination`. Connecting a UDP socket
/// makes the kernel choose a route, but sends no packet.
async fn source_address(destination: SocketAddr) -> std::io::Result<IpAddr> {
    let unspecified: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((unspecified, 0)).await?;
    socket.connect(destination).await?;
    Ok(socket.local_addr()?.ip())
}
