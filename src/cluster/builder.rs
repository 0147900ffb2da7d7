//! A cluster's settings, and starting it.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    AGENT_KEY, Cluster, ClusterInner,
    ca::stored::StoredAuthority,
    catalog::{layered::LayeredCatalog, stored::StoredCatalog},
    election::Election,
    metrics,
    peering::{
        context::{LocalParts, PeeringContext},
        service::StoredPeerings,
        transport::acceptor::PeeringPort,
    },
    store::memory::MemoryStore,
    tables::StoredTables,
    traffic::store::TrafficStore,
};
use crate::{
    dataplane::proxy::gateway::Gateway,
    mesh::{
        Environment, Mesh, Parts,
        configured::{ConfiguredExports, ConfiguredIntentions},
        dialer::Dialer,
    },
    model::{Action, ConfigKind, Datacenter, HostPort, Partition, SpiffeId, spiffe::Holder},
    parts::{
        catalog::Catalog, config::Config, dns::Dns, exports::Exports, identity::Identity,
        intentions::Intentions, peerings::Peerings, store::Store,
    },
    runtime::{
        accept,
        error::{Result, ResultExt, each, ensure},
        lifecycle::{Lifecycle, StopOnDrop},
        limits::Limits,
    },
    tls::credential::Credential,
};

/// Settings for a [`Cluster`]. From [`Cluster::builder`].
///
/// By default everything is in memory, calls are denied unless an intention allows them, the peering
/// port is a free one on loopback, and there is no gateway. Each of the [`parts`](crate::parts) can be
/// replaced on its own.
#[must_use]
pub struct ClusterBuilder {
    datacenter: String,
    network: NetworkSettings,
    default_policy: Action,
    import_expiry: Option<Duration>,
    limits: Limits,
    host: HostParts,
}

#[derive(Debug)]
struct NetworkSettings {
    peering: Option<String>,
    advertised: Vec<String>,
    gateway: Option<String>,
    gateway_wan: Option<String>,
}

#[derive(Default)]
struct HostParts {
    store: Option<Arc<dyn Store>>,
    catalog: Option<Arc<dyn Catalog>>,
    config: Option<Arc<dyn Config>>,
    identity: Option<Arc<dyn Identity>>,
    intentions: Option<Arc<dyn Intentions>>,
    exports: Option<Arc<dyn Exports>>,
    peerings: Option<Arc<dyn Peerings>>,
    dns: Option<Arc<dyn Dns>>,
}

macro_rules! part_setters {
    ($($(#[$doc:meta])* $name:ident: $part:ident),+ $(,)?) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: impl $part) -> Self {
            self.host.$name = Some(Arc::new($name));
            self
        }
    )+};
}

impl ClusterBuilder {
    pub(super) fn new(datacenter: &str) -> Self {
        Self {
            datacenter: datacenter.into(),
            network: NetworkSettings {
                peering: Some("127.0.0.1:0".into()),
                advertised: Vec::new(),
                gateway: None,
                gateway_wan: None,
            },
            default_policy: Action::Deny,
            import_expiry: None,
            limits: Limits::default(),
            host: HostParts::default(),
        }
    }

    /// Where the peering port listens. Only the cluster that issues a token needs to be reachable.
    pub fn peering_port(mut self, address: impl fmt::Display) -> Self {
        self.network.peering = Some(address.to_string());
        self
    }

    /// Opens no peering port. The cluster can still dial, and [serve](Cluster::serve_peering) on yours.
    pub fn without_peering_port(mut self) -> Self {
        self.network.peering = None;
        self
    }

    /// Adds a `host:port` at which peers reach the peering port, if that is not where it listens.
    pub fn advertise(mut self, address: impl fmt::Display) -> Self {
        self.network.advertised.push(address.to_string());
        self
    }

    /// Runs a [`Gateway`] on `address`. Peers can see exported services without one, but not call them.
    pub fn gateway(mut self, address: impl fmt::Display) -> Self {
        self.network.gateway = Some(address.to_string());
        self
    }

    /// The `host:port` at which peers reach that [`gateway`](Self::gateway), if that is not where it listens.
    pub fn gateway_wan_address(mut self, address: impl fmt::Display) -> Self {
        self.network.gateway_wan = Some(address.to_string());
        self
    }

    /// What happens to a call that no intention covers.
    pub fn default_policy(self, default_policy: Action) -> Self {
        Self {
            default_policy,
            ..self
        }
    }

    /// Drops a peer's services once it has been out of touch for `age`. They return when it does. By
    /// default they are kept, and reported as stale.
    pub fn expire_imports_after(self, age: Duration) -> Self {
        Self {
            import_expiry: Some(age),
            ..self
        }
    }

    /// The limits of the cluster and of its workloads and gateways.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    part_setters! {
        /// Keeps the cluster's state, its private keys included, in `store`. Clusters that are started on one
        /// [shared](Store::is_shared) store are the servers of one cluster.
        store: Store,
        /// Takes local services from `catalog`.
        catalog: Catalog,
        /// Takes config entries from `config`, and with them the built-in intentions and exports.
        config: Config,
        /// Takes roots and certificates from `identity`, such as an [`Authority`](crate::parts::Authority) of your own.
        identity: Identity,
        /// Takes intentions, and the default policy, from `intentions`.
        intentions: Intentions,
        /// Takes exports from `exports`.
        exports: Exports,
        /// Takes peers' roots from `peerings`, and speaks no peering protocol itself. Peers' services
        /// are then looked up in the catalog.
        peerings: Peerings,
        /// Looks up the host names of instances, gateways and peering ports with `dns`.
        dns: Dns,
    }

    /// Starts the cluster on the current tokio runtime.
    ///
    /// If this is the first start on a store of its own and it fails, the store is left empty.
    pub async fn start(mut self) -> Result<Cluster> {
        let datacenter: Datacenter = self.datacenter.parse().at("datacenter")?;
        ensure!(
            self.network.gateway.is_some() || self.network.gateway_wan.is_none(),
            Invalid.at("gateway_wan_address"),
            "there is no gateway to reach at it; call gateway(address) too"
        );
        let addresses = each("advertise", &self.network.advertised, |address| {
            address.parse()
        })?;
        let (lifecycle, owner) = Lifecycle::new(None);
        let store = self
            .host
            .store
            .take()
            .unwrap_or_else(|| Arc::new(MemoryStore::new()));
        let stored = StoredTables::open(store, &lifecycle).await?;
        let replica = stored.replica.clone();
        let started = self
            .assemble(datacenter, addresses, stored, lifecycle.clone(), owner)
            .await;
        if started.is_err() {
            lifecycle.shutdown(Duration::ZERO).await;
            replica.clear_if_new().await;
        }
        started
    }

    async fn assemble(
        self,
        datacenter: Datacenter,
        mut addresses: Vec<HostPort>,
        stored: StoredTables,
        lifecycle: Lifecycle,
        owner: StopOnDrop,
    ) -> Result<Cluster> {
        let Self {
            network,
            default_policy,
            import_expiry,
            limits,
            host,
            ..
        } = self;
        let is_an_agents = stored
            .replica
            .write(|writer| Ok(writer.scan(AGENT_KEY).next().is_some()))
            .await?;
        ensure!(
            !is_an_agents,
            Conflict,
            "the store is an agent's; give the server one of its own"
        );

        let replaced = [
            (host.intentions.is_some(), ConfigKind::ServiceIntentions),
            (host.exports.is_some(), ConfigKind::ExportedServices),
        ];
        let unread_kinds = replaced
            .into_iter()
            .filter_map(|(replaced, kind)| replaced.then_some(kind))
            .collect();
        let config = host.config.unwrap_or_else(|| stored.config.clone());
        let exports = host
            .exports
            .unwrap_or_else(|| Arc::new(ConfiguredExports(config.clone())));
        let intentions = host.intentions.unwrap_or_else(|| {
            Arc::new(ConfiguredIntentions {
                config: config.clone(),
                default: default_policy,
            })
        });
        let port = network.peering.as_ref().filter(|_| host.peerings.is_none());
        let (listener, bound) = match port {
            Some(address) => Some(
                accept::bind(address)
                    .await
                    .context(format_args!("the peering port {address}"))?,
            ),
            None => None,
        }
        .unzip();
        if addresses.is_empty() {
            addresses.extend(bound.and_then(HostPort::of_listener));
        }
        // Before it joins the other servers, which a cluster of the wrong name must not.
        let (identity, authority): (Arc<dyn Identity>, _) = match host.identity {
            Some(identity) => (identity, None),
            None => {
                let authority = StoredAuthority::open(&stored.replica, &datacenter).await?;
                (authority.clone(), Some(authority))
            }
        };
        let roots = identity.roots().await?;
        let servers = Election::join(&stored.replica, addresses, &lifecycle).await?;
        let own_gateways = host.catalog.is_some().then(|| stored.catalog.clone() as _);
        let local = host.catalog.unwrap_or_else(|| stored.catalog.clone());
        let imports = if host.peerings.is_some() {
            local.clone()
        } else {
            stored.imports.clone()
        };
        let catalog: Arc<dyn Catalog> = Arc::new(LayeredCatalog {
            local,
            imports,
            own_gateways,
        });

        let (dialer, mut streams, mut audience) = (Dialer::new(host.dns), None, None);
        let (peerings, port): (Arc<dyn Peerings>, _) = match host.peerings {
            Some(peerings) => (peerings, None),
            None => {
                let name = datacenter.clone();
                let id = move |domain: &_| {
                    SpiffeId::new(domain, &Partition::default(), &name, Holder::Server)
                };
                let credential =
                    Credential::maintain(identity.clone(), id, &roots, &lifecycle).await?;
                let local = LocalParts {
                    datacenter: datacenter.clone(),
                    addresses: servers.peering_addresses(),
                    loopback: bound.and_then(|bound| HostPort::new("127.0.0.1", bound.port()).ok()),
                    dialer: dialer.clone(),
                    roots: roots.clone(),
                    catalog: catalog.clone(),
                    config: config.clone(),
                    exports: exports.clone(),
                    limits: limits.clone(),
                    import_expiry,
                };
                let engine = PeeringContext::start(
                    local,
                    servers.clone(),
                    stored.peerings.clone(),
                    stored.imports.clone(),
                    &lifecycle,
                );
                let port = PeeringPort::new(&engine, credential)?;
                listener
                    .into_iter()
                    .for_each(|listener| port.listen(listener));
                audience = Some(engine.clone() as _);
                let peerings = Arc::new(StoredPeerings(engine));
                streams = Some(peerings.clone() as _);
                (peerings, Some(port))
            }
        };
        if let Some(authority) = authority {
            let fence = servers.clone();
            servers.lead(&lifecycle, move |_| {
                authority
                    .clone()
                    .tend(fence.clone(), Option::clone(&audience))
            });
        }

        let ledger = Arc::new(TrafficStore::new(limits.max_edges));
        lifecycle.spawn(ledger.clone().keep_tidy());
        let parts = Parts {
            catalog,
            config,
            identity,
            intentions,
            exports,
            peerings,
            streams,
            collector: Some(ledger.clone()),
            unread_kinds,
        };
        let environment = Environment {
            dialer,
            limits,
            lifecycle,
            refusals: Default::default(),
        };
        // The cluster's own gateway gets a mesh that owns nothing, or the cluster would keep itself alive.
        let mesh = Mesh::new(datacenter, Partition::default(), parts, environment);
        let gateway = network
            .start_gateway(&mesh, stored.catalog.clone(), &servers)
            .await?;
        let gateway_address = gateway.as_ref().map(Gateway::local_addr);
        let inside = Arc::new(ClusterInner {
            servers,
            stored,
            ledger,
            port,
            roots,
        });
        mesh.lifecycle()
            .spawn(metrics::warn_of_expiry(inside.clone()));
        Ok(Cluster {
            mesh: mesh.owning((owner, gateway)),
            inside,
            peering_address: bound,
            gateway_address,
        })
    }
}

impl NetworkSettings {
    async fn start_gateway(
        &self,
        mesh: &Mesh,
        catalog: Arc<StoredCatalog>,
        servers: &Election,
    ) -> Result<Option<Gateway>> {
        let Some(address) = &self.gateway else {
            return Ok(None);
        };
        let mut builder = Gateway::builder(mesh).registered_in(catalog);
        // A fixed ID replaces the registration that an earlier run left in the store. With several servers, it would
        // replace another server's gateway too.
        if !servers.are_several() {
            builder = builder.id("mesh-gateway");
        }
        if let Some(wan_address) = &self.gateway_wan {
            builder = builder.wan_address(wan_address);
        }
        builder.bind(address).await.map(Some)
    }
}

impl fmt::Debug for ClusterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterBuilder")
            .field("datacenter", &self.datacenter)
            .field("network", &self.network)
            .finish_non_exhaustive()
    }
}
