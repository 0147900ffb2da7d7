//! Putting a server or an agent together.

use std::{net::SocketAddr, sync::Arc};

use tokio::net::{TcpListener, ToSocketAddrs};
use tokio_rustls::TlsAcceptor;

use super::{
    Server, Settings, VERSION,
    acl::Acls,
    agent::{Agents, OWN_SERVICE},
    api::{self, Host, Role, Services},
    dns,
    guard::Guard,
    kv::Kv,
    listener,
    members::{Member, Members},
    node_address,
    running_clock::RunningClock,
    seed, traffic,
    uplink::{Memory, Uplink},
};
use crate::{
    base::{
        admission,
        capacity::Shed,
        error::{Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Owner},
    },
    cluster::{Cluster, Stored},
    files::{tls_client::ClientTls, tls_server::ServerTls},
    mesh::Mesh,
    model::{HostPort, Node, Partition},
    remote::RemoteBuilder,
    store::Store,
    telemetry::{Expiring, Metrics, warn_daily},
};

/// The sockets, bound and not yet served.
struct Front {
    socket: TcpListener,
    address: SocketAddr,
    dns: Option<dns::Sockets>,
    tls: Option<TlsAcceptor>,
    /// Those of the API, and at an agent those with which it reaches the servers.
    files: (Option<ServerTls>, Option<ClientTls>),
    guard: Guard,
}

pub(super) async fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host(address).await.map(Vec::from_iter);
    found.map_err(|cause| error!(Invalid, "the HTTP API's address must be host:port: {cause}"))
}

pub(super) async fn server(
    cluster: Cluster,
    mut settings: Settings,
    addresses: &[SocketAddr],
) -> Result<Server> {
    let (services, entries) = std::mem::take(&mut settings.files).split_off_services();
    let (services, entries, inside) =
        (services.services()?, entries.config_entries()?, cluster.inside.clone());
    let host = &settings
        .node_address
        .clone()
        .unwrap_or_else(|| node_address::of_server(cluster.peering_addr(), addresses).to_string());
    HostPort::new(host, 1).at("node_address")?;
    let name = settings
        .node_name
        .clone()
        .unwrap_or_else(|| default_name(&cluster, settings.node_address.as_deref()));
    let node = Arc::new(Node { datacenter: cluster.datacenter().to_string(), ..Node::new(&name, host) });
    node.validate()?;
    let acls = open_acls(&cluster, &name, settings.acl, settings.acl_reset).await?;
    // This can wait for a predecessor's lease, and meanwhile clients should find the port closed.
    inside.servers.take_name(&name).await?;
    let replica = inside.stored.replica.clone();
    let is_owner_only = settings.acl.is_none() && !settings.allow_remote && replica.store.is_durable();
    let mut front = Front::bind(&settings, addresses, host, settings.acl == Some(true)).await?;
    front.guard.identifies_users &= is_owner_only;

    let (lifecycle, owner) = Lifecycle::new(Some(&cluster.parts.lifecycle));
    seed::config(&cluster, entries, &lifecycle).await?;
    let (catalog, port) =
        (inside.stored.catalog.clone(), cluster.peering_addr().unwrap_or(front.address).port());
    let (partition, address, version) = (Partition::default(), host.into(), VERSION.into());
    let own = Member { name, partition, address, port, version, agent_id: None, failed_since: None };
    let clock = RunningClock::start(&lifecycle);
    let members = Members::start(&inside, own, &node, &clock, &lifecycle).await?;
    let listed = cluster.catalog().instances(OWN_SERVICE).await?.get();
    ensure!(
        listed.iter().any(|it| it.node == node) || replica.write_failure().get().is_some(),
        Unsupported,
        "a server needs the cluster's built-in catalog"
    );
    let agents = Agents::start(&catalog, &node, None, &cluster.parts.dialer, &clock, &lifecycle).await?;
    seed::services(&agents, &replica, &Partition::default(), &services).await?;

    inside.servers.lead(&lifecycle, move |_| replica.clone().clear_abandoned_restores());
    if inside.servers.are_several() {
        traffic::share(&inside, &lifecycle)?;
    }
    let (kv, counted) = (Kv::start(&inside, &members, &clock, &lifecycle)?, members.clone());
    let metrics = cluster.metrics().and(move |out| counted.measure(out));
    let source = dns::Source::Server(cluster.clone(), acls.clone());
    let role = Role::Server(Services {
        cluster: inside,
        members,
        kv,
        acls,
        heeds_acls: settings.acl.is_some(),
        is_owner_only,
    });
    Ok(front.serve(&cluster, Host { catalog, agents, role, port, metrics, lifecycle }, source, owner))
}

pub(super) async fn agent(
    servers: RemoteBuilder,
    store: Arc<dyn Store>,
    mut settings: Settings,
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
    let catalog = Stored::open(store, &lifecycle).await?.catalog;
    let (memory, remote) = Memory::recall(&catalog.replica, servers, settings.node_name.as_deref()).await?;
    let stored_host = || Some(catalog.node(&remote.parts.partition, &memory.node).get()?.address.clone());
    let host = match &settings.node_address {
        Some(host) => Some(host.clone()),
        None => node_address::toward(remote.client().servers())
            .await
            .map(|ip| ip.to_string())
            .or_else(stored_host),
    };
    let host = &host.ok_or_else(|| {
        error!(Invalid, "cannot tell this node's address from a route to a server; give --advertise")
    })?;
    let node =
        Arc::new(Node { datacenter: remote.datacenter().to_string(), ..Node::new(&memory.node, host) });
    node.validate()?;
    let mut front = Front::bind(&settings, addresses, host, memory.has_acls()).await?;
    front.files.1 = Some(remote.tls_files.clone());

    let (mesh, port) = (Mesh::clone(&remote), front.address.port());
    let partition = &mesh.parts.partition;
    let uplink = Uplink::open(remote, memory.clone(), &catalog, (&node, port)).await?;
    // Before the servers hear of this node, so that they never get a lapsed TTL check as passing.
    let clock = RunningClock::start(&lifecycle);
    let agents =
        Agents::start(&catalog, &node, Some(partition.clone()), &mesh.parts.dialer, &clock, &lifecycle)
            .await?;
    // A new agent stores nothing until the servers have had their say, so that a name that they refuse can be changed.
    uplink.join().await?;
    let replica = &catalog.replica;
    memory.store(replica).await?;
    let put_node = replica.write(|writer| catalog.put_node(writer, partition, &node, [].into_iter())).await;
    replica.unless_read_only(put_node)?;
    seed::services(&agents, replica, partition, &services).await?;
    uplink.start(&lifecycle).await;

    let measured = uplink.clone();
    let (metrics, source) =
        (Metrics::new(move |out| measured.measure(out)), dns::Source::Agent(uplink.clone()));
    Ok(front.serve(
        &mesh,
        Host { catalog, agents, role: Role::Agent(uplink), port, metrics, lifecycle },
        source,
        owner,
    ))
}

impl Front {
    async fn bind(settings: &Settings, addresses: &[SocketAddr], host: &str, has_acls: bool) -> Result<Self> {
        let (files, authenticates) = (settings.tls.open()?, settings.tls.client_roots.is_some());
        let tls = files.as_ref().map(ServerTls::config).transpose()?.map(|config| Arc::new(config).into());
        // Before binding, so that the port is never open at all.
        let exposed = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback());
        if let Some(address) = exposed.filter(|_| !settings.allow_remote) {
            ensure!(
                authenticates || has_acls,
                Denied,
                "anyone who could reach the HTTP API on {address} would control the cluster; listen on \
                 loopback, turn on ACLs and TLS, require client certificates, or allow that with --insecure-allow-remote"
            );
            ensure!(
                tls.is_some(),
                Denied,
                "the HTTP API on {address} would send ACL tokens and private keys in the clear; listen on loopback, \
                 give --tls-cert and --tls-key, or allow that with --insecure-allow-remote"
            );
        }
        let (socket, address) = admission::bind(addresses).await.context("the HTTP API")?;
        let dns = match &settings.dns {
            Some(address) => Some(dns::Sockets::bind(address).await.context("DNS")?),
            None => None,
        };
        let allowed_hosts = [settings.allowed_hosts.as_slice(), &[host.into()]].concat();
        Ok(Self {
            socket,
            address,
            dns,
            tls,
            files: (files, None),
            guard: Guard {
                allowed_hosts,
                checks_host: !authenticates,
                identifies_users: !authenticates && !settings.allow_remote,
            },
        })
    }

    fn serve(self, mesh: &Mesh, mut host: Host, source: dns::Source, owner: Owner) -> Server {
        let Self { socket, address, dns, tls, files: (served, shown), guard } = self;
        let (limits, lifecycle, dns_address) =
            (&mesh.parts.limits, host.lifecycle.clone(), dns.as_ref().map(|it| it.address));
        let shed = Shed::default();
        if let Some(dns) = dns {
            dns.serve(
                dns::Responder { source, own_node: host.agents.node.clone() },
                limits,
                &shed,
                &lifecycle,
            );
        }
        let files = move || {
            let all =
                served.iter().flat_map(ServerTls::expiries).chain(shown.iter().flat_map(ClientTls::expiries));
            Vec::from_iter(all.map(Expiring::file))
        };
        lifecycle.spawn(warn_daily(files.clone()));
        let measured = shed.clone();
        host.metrics = host.metrics.and(move |out| {
            files().iter().for_each(|file| file.measure(out));
            out.shed(&measured);
        });
        let (metrics, lingers) = (host.metrics.clone(), host.catalog.replica.store.is_shared());
        listener::serve(
            socket,
            tls,
            Arc::new(guard),
            api::router(mesh, host),
            (limits, &shed, lingers),
            &lifecycle,
        );
        Server { address, dns_address, lifecycle, metrics, _held: (owner, mesh.clone()) }
    }
}

/// One of several servers is told from the others by its peering address.
fn default_name(cluster: &Cluster, node_address: Option<&str>) -> String {
    let datacenter = cluster.datacenter();
    let Some(peering) = cluster.peering_addr().filter(|_| cluster.inside.servers.are_several()) else {
        return format!("{datacenter}-server");
    };
    let listener = HostPort::of_listener(peering);
    let host = node_address.or(listener.as_ref().map(HostPort::host)).unwrap_or("127.0.0.1");
    format!("{datacenter}-server-{}-{}", host.replace(['.', ':'], "-"), peering.port())
}

async fn open_acls(
    cluster: &Cluster,
    node: &str,
    enabled: Option<bool>,
    reset: Option<u64>,
) -> Result<Option<Arc<Acls>>> {
    let replica = &cluster.inside.stored.replica;
    let bootstrapped = Acls::bootstrap_index(replica).await?;
    ensure!(
        enabled.is_some() || bootstrapped.is_none(),
        Denied,
        "this cluster has ACLs; start it with --acl, or let everyone do everything with --insecure-without-acl"
    );
    let enabled = enabled == Some(true);
    if enabled && (bootstrapped.is_none() || bootstrapped == reset) {
        tracing::warn!("the next caller of `meshpact acl bootstrap` will control this cluster");
    } else if reset.is_some() {
        tracing::warn!("--acl-reset has no effect: it is not the index that a refused bootstrap names");
    }
    enabled.then(|| Acls::open(replica, cluster.datacenter(), node, reset).map(Arc::new)).transpose()
}
