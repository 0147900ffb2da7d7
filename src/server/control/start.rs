//! Starts a server: opens its tables, binds its listeners and spawns its background tasks.

use std::{net::SocketAddr, sync::Arc};

use super::api::feed::ServerFeed;
use super::{
    acl::Acls, api::routes, dns::ClusterDnsSource, inventory::Inventories, kv::Kv,
    members::Members, role::ControlPlane, seed, seed::Seeder, traffic_sharing,
};
use crate::server::node::api::feed::FeedServer;
use crate::{
    cluster::{Cluster, Customized},
    model::{HostPort, Partition},
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
        secret::Secret,
    },
    server::{
        node::{
            address,
            api::{NodeContext, audit, index::IndexSource},
            builder::{ServerBuilder, ServerSettings, Start},
            listeners::Listeners,
            loader::Loader,
            member::{Member, member_node},
            protocol::VERSION,
            registry::partitions::LocalRegistries,
            running_clock::RunningClock,
            server::Server,
        },
        ui::layout::Layouts,
    },
};

/// Makes a [`ServerBuilder`] start a server, rather than an agent, for the given cluster.
#[derive(Debug)]
struct ServerStart(Cluster);

impl Start for ServerStart {
    fn start(
        self: Box<Self>,
        settings: ServerSettings,
        addresses: Vec<SocketAddr>,
    ) -> BoxFuture<'static, Result<Server>> {
        Box::pin(async move { start(self.0, settings, &addresses).await })
    }
}

/// Starts a server for `cluster`, and serves its HTTP API on `addresses`.
async fn start(
    cluster: Cluster,
    mut settings: ServerSettings,
    addresses: &[SocketAddr],
) -> Result<Server> {
    let mut definitions = std::mem::take(&mut settings.config).validate()?;
    settings.check_datacenter(cluster.datacenter())?;
    let inner = cluster.inner.clone();
    let host = &settings.node_address.clone().unwrap_or_else(|| {
        address::default_server_address(cluster.peering_addr(), addresses).to_string()
    });
    // Validate the host. The port is a placeholder.
    HostPort::new(host, 1).at("node_address")?;
    let name = settings
        .node_name
        .clone()
        .unwrap_or_else(|| default_name(&cluster, settings.node_address.as_deref()));
    let node = member_node(cluster.datacenter(), &name, host, &settings.node_details)?;
    let node = Arc::new(node);
    let acls = open_acls(&cluster, &name, &settings).await?;
    // Claim the name before binding. The claim can wait for the lease of a previous server with
    // this name, and clients should find the port closed during that time.
    inner.election.claim_node_name(&name).await?;
    let replica = inner.stored.replica.clone();
    // With a durable store and no ACLs, only the Unix user root and the server's own user may get
    // private keys or change who has access.
    let is_owner_only =
        settings.acl.is_none() && !settings.allow_remote && replica.store.is_durable();
    let mut listeners =
        Listeners::bind(&settings, addresses, host, settings.acl == Some(true)).await?;
    listeners.browser_guard.identifies_users &= is_owner_only;

    let (lifecycle, stop_on_drop) = Lifecycle::new(Some(cluster.lifecycle()));
    let entries = std::mem::take(&mut definitions.entries);
    seed::config_entries(&cluster, entries, &lifecycle).await?;
    let catalog = inner.stored.catalog.clone();
    let port = cluster.peering_addr().unwrap_or(listeners.address).port();

    let local_member = Member {
        name,
        partition: Partition::default(),
        address: host.into(),
        port,
        version: VERSION.into(),
        agent_id: None,
        failed_since: None,
    };
    let clock = RunningClock::start(&lifecycle);
    let members = Members::start(&inner, local_member, &node, &clock, &lifecycle).await?;
    let registries =
        LocalRegistries::start(&catalog, &node, None, cluster.dialer(), &clock, &lifecycle).await?;

    inner.election.spawn_while_leader(&lifecycle, move |_| {
        replica.clone().clear_abandoned_restores()
    });
    if inner.election.is_store_shared() {
        traffic_sharing::start(&inner, &lifecycle)?;
    }
    let kv = Kv::start(&inner, &members, &clock, &lifecycle)?;
    let metrics_members = members.clone();
    let metrics = cluster
        .metrics()
        .with_collector(move |encoder| metrics_members.encode_metrics(encoder));
    let customized = inner.customized;
    // Some routes list the whole catalog, and normally read the store's tables to do so. Those
    // tables may lack services if the host program has customized `Catalog`, or imports if it has
    // customized `Peerings`. The routes then read an *inventory*, which watches every service.
    let inventories = (customized.catalog || customized.peerings).then(|| {
        let served = cluster.catalog_part().clone();
        Inventories::start(served, catalog.clone(), &lifecycle)
    });
    let default_index_source = if customized == Customized::default() {
        IndexSource::Store
    } else {
        IndexSource::Clock
    };
    let dns_source = Arc::new(ClusterDnsSource {
        cluster: cluster.clone(),
        acls: acls.clone(),
        inventories: inventories.clone(),
    });
    let server = Arc::new(ControlPlane {
        cluster: inner,
        members,
        kv,
        seeder: Seeder(cluster.clone()),
        inventories,
        acls,
        has_acl_setting: settings.acl.is_some(),
        is_owner_only,
        layouts: Layouts::default(),
    });
    let hooks = settings.hooks;
    let loader = Loader::start(
        server.clone(),
        hooks,
        &registries,
        &catalog.replica,
        &definitions,
    );
    let context = NodeContext {
        loader: loader.await?,
        catalog,
        registries,
        role: server.clone(),
        feed: FeedServer::new(Arc::new(ServerFeed(server.clone())), cluster.limits()),
        default_index_source,
        port,
        metrics,
        lifecycle,
    };
    Ok(listeners.serve(
        &cluster,
        context,
        dns_source,
        |api| routes::router(api, server),
        stop_on_drop,
    ))
}

/// Returns the node name of a server that was not given one. If there can be several servers, the
/// name includes the peering address to make it unique.
fn default_name(cluster: &Cluster, node_address: Option<&str>) -> String {
    let datacenter = cluster.datacenter();
    let Some(peering_addr) = cluster
        .peering_addr()
        .filter(|_| cluster.inner.election.is_store_shared())
    else {
        return format!("{datacenter}-server");
    };
    let listener = HostPort::from_bound_address(peering_addr);
    let host = node_address
        .or(listener.as_ref().map(HostPort::host))
        .unwrap_or("127.0.0.1");
    format!(
        "{datacenter}-server-{}-{}",
        host.replace(['.', ':'], "-"),
        peering_addr.port()
    )
}

/// Loads the ACLs if `settings` turn them on.
///
/// Fails if ACLs have been bootstrapped and `settings` neither enforce nor ignore them, so that a
/// forgotten setting does not silently turn them off.
async fn open_acls(
    cluster: &Cluster,
    node: &str,
    settings: &ServerSettings,
) -> Result<Option<Arc<Acls>>> {
    let enabled = settings.acl;
    let reset_index = settings.acl_reset;
    let replica = &cluster.inner.stored.replica;
    let bootstrap_index = Acls::bootstrap_index(replica).await?;
    ensure!(
        enabled.is_some() || bootstrap_index.is_none(),
        Denied.resolved_by("acl"),
        "this cluster has ACLs, so the server must be configured to enforce or to ignore them"
    );
    if enabled != Some(true) {
        return Ok(None);
    }
    let acls = Acls::open(replica, cluster.datacenter(), node, reset_index)?;
    let may_bootstrap = bootstrap_index.is_none() || bootstrap_index == reset_index;
    if !may_bootstrap && reset_index.is_some() {
        tracing::warn!(
            "the ACL reset index has no effect: it must be the index in the error of a refused \
             bootstrap"
        );
    }
    match &settings.initial_management_token {
        Some(secret) if may_bootstrap => bootstrap(&acls, secret).await?,
        Some(secret) => warn_unless_valid(&acls, secret),
        None if may_bootstrap => {
            tracing::warn!("the next caller of `meshpact acl bootstrap` will control this cluster");
        }
        None => {}
    }
    Ok(Some(Arc::new(acls)))
}

async fn bootstrap(acls: &Acls, secret: &Secret) -> Result<()> {
    match acls.bootstrap_from_settings(secret).await? {
        Some(token) => audit::log_creation_from_files("the management token", &token.record),
        // Another server has bootstrapped the cluster a moment ago.
        None => warn_unless_valid(acls, secret),
    }
    Ok(())
}

fn warn_unless_valid(acls: &Acls, initial_token: &Secret) {
    if acls.resolve_token(Some(initial_token)).is_err() {
        tracing::warn!(
            "the initial management token has no effect, because the ACLs were bootstrapped with \
             another token, or this one has been deleted"
        );
    }
}

impl Server {
    /// Returns a builder of a server for `cluster`.
    pub fn builder(cluster: &Cluster) -> ServerBuilder {
        ServerBuilder::new(ServerStart(cluster.clone()))
    }
}
