//! Starts a server on a cluster.

use std::{net::SocketAddr, sync::Arc};

use super::{
    acl::Acls, api::routes, dns::ClusterSource, kv::Kv, members::Members, role::ControlPlane, seed,
    traffic_sharing,
};
use crate::{
    cluster::Cluster,
    model::{HostPort, Node, Partition},
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
    },
    server::{
        node::{
            address,
            api::NodeContext,
            listeners::Listeners,
            member::Member,
            protocol::VERSION,
            registry,
            registry::{OWN_SERVICE, partitions::LocalRegistries},
            running_clock::RunningClock,
            server::{Server, ServerBuilder, ServerSettings, Start},
        },
        ui::layout::Layouts,
    },
};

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

async fn start(
    cluster: Cluster,
    mut settings: ServerSettings,
    addresses: &[SocketAddr],
) -> Result<Server> {
    let (services, entries) = std::mem::take(&mut settings.files).split_off_services();
    let (services, entries, inside) = (
        services.services()?,
        entries.config_entries()?,
        cluster.inside.clone(),
    );
    let host = &settings
        .node_address
        .clone()
        .unwrap_or_else(|| address::of_server(cluster.peering_addr(), addresses).to_string());
    HostPort::new(host, 1).at("node_address")?;
    let name = settings
        .node_name
        .clone()
        .unwrap_or_else(|| default_name(&cluster, settings.node_address.as_deref()));
    let node = Arc::new(Node {
        datacenter: cluster.datacenter().to_string(),
        ..Node::new(&name, host)
    });
    node.validate()?;
    let acls = open_acls(&cluster, &name, settings.acl, settings.acl_reset).await?;
    // This can wait for a predecessor's lease, and meanwhile clients should find the port closed.
    inside.servers.take_name(&name).await?;
    let replica = inside.stored.replica.clone();
    let is_owner_only =
        settings.acl.is_none() && !settings.allow_remote && replica.store.is_durable();
    let mut front = Listeners::bind(&settings, addresses, host, settings.acl == Some(true)).await?;
    front.guard.identifies_users &= is_owner_only;

    let (lifecycle, owner) = Lifecycle::new(Some(cluster.lifecycle()));
    seed::config(&cluster, entries, &lifecycle).await?;
    let (catalog, port) = (
        inside.stored.catalog.clone(),
        cluster.peering_addr().unwrap_or(front.address).port(),
    );
    let (partition, address, version) = (Partition::default(), host.into(), VERSION.into());
    let own = Member {
        name,
        partition,
        address,
        port,
        version,
        agent_id: None,
        failed_since: None,
    };
    let clock = RunningClock::start(&lifecycle);
    let members = Members::start(&inside, own, &node, &clock, &lifecycle).await?;
    let listed = cluster.catalog().instances(OWN_SERVICE).await?.get();
    ensure!(
        listed.iter().any(|it| it.node == node) || replica.write_failure().get().is_some(),
        Unsupported,
        "a server needs the cluster's built-in catalog"
    );
    let agents =
        LocalRegistries::start(&catalog, &node, None, cluster.dialer(), &clock, &lifecycle).await?;
    registry::seed::services(&agents, &replica, &Partition::default(), &services).await?;

    inside.servers.lead(&lifecycle, move |_| {
        replica.clone().clear_abandoned_restores()
    });
    if inside.servers.are_several() {
        traffic_sharing::share(&inside, &lifecycle)?;
    }
    let (kv, counted) = (
        Kv::start(&inside, &members, &clock, &lifecycle)?,
        members.clone(),
    );
    let metrics = cluster.metrics().and(move |out| counted.measure(out));
    let source = Arc::new(ClusterSource {
        cluster: cluster.clone(),
        acls: acls.clone(),
    });
    let server = Arc::new(ControlPlane {
        cluster: inside,
        members,
        kv,
        acls,
        heeds_acls: settings.acl.is_some(),
        is_owner_only,
        layouts: Layouts::default(),
    });
    let host = NodeContext {
        catalog,
        agents,
        role: server.clone(),
        port,
        metrics,
        lifecycle,
    };
    Ok(front.serve(
        &cluster,
        host,
        source,
        |api| routes::of_server(api, server),
        owner,
    ))
}

/// One of several servers is told from the others by its peering address.
fn default_name(cluster: &Cluster, node_address: Option<&str>) -> String {
    let datacenter = cluster.datacenter();
    let Some(peering) = cluster
        .peering_addr()
        .filter(|_| cluster.inside.servers.are_several())
    else {
        return format!("{datacenter}-server");
    };
    let listener = HostPort::of_listener(peering);
    let host = node_address
        .or(listener.as_ref().map(HostPort::host))
        .unwrap_or("127.0.0.1");
    format!(
        "{datacenter}-server-{}-{}",
        host.replace(['.', ':'], "-"),
        peering.port()
    )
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
        Denied.resolved_by("acl"),
        "this cluster has ACLs, and the server was told neither to enforce them nor to ignore them"
    );
    let enabled = enabled == Some(true);
    if enabled && (bootstrapped.is_none() || bootstrapped == reset) {
        tracing::warn!("the next caller of `meshpact acl bootstrap` will control this cluster");
    } else if reset.is_some() {
        tracing::warn!(
            "--acl-reset has no effect: it is not the index that a refused bootstrap names"
        );
    }
    enabled
        .then(|| Acls::open(replica, cluster.datacenter(), node, reset).map(Arc::new))
        .transpose()
}

impl Server {
    /// A server for `cluster`, which must have the built-in catalog.
    pub fn builder(cluster: &Cluster) -> ServerBuilder {
        ServerBuilder::new(ServerStart(cluster.clone()))
    }
}
