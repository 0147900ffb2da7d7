//! [`ClusterBuilder`], which collects a cluster's settings and then assembles and starts its parts.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    AGENT_STATE_KEY, Cluster, ClusterInner,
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
    model::{Action, ConfigKind, Datacenter, HostPort, Partition, SpiffeId, spiffe::Principal},
    parts::{
        catalog::Catalog, config::Config, dns::Dns, exports::Exports, identity::Identity,
        intentions::Intentions, peerings::Peerings, store::Store,
    },
    runtime::{
        accept,
        error::{Result, ResultExt, ensure, try_map_items},
        lifecycle::{Lifecycle, StopOnDrop},
        limits::Limits,
    },
    tls::credential::Credential,
};

/// The settings for a [`Cluster`]. Create a builder with [`Cluster::builder`].
///
/// By default all state is kept in memory, traffic is denied unless an intention allows it, the
/// peering port listens on a free loopback port, and there is no mesh gateway. Each of the
/// [`parts`](crate::parts) can be replaced independently.
#[must_use]
pub struct ClusterBuilder {
    datacenter: String,
    network: NetworkSettings,
    default_policy: Action,
    import_expiry: Option<Duration>,
    limits: Limits,
    custom_parts: CustomParts,
}

/// The addresses to listen on and to advertise. They are parsed when the cluster starts.
#[derive(Debug)]
struct NetworkSettings {
    /// The address that the peering port listens on, or `None` for no peering port.
    peering: Option<String>,
    /// The addresses at which peers reach the peering port.
    advertised: Vec<String>,
    /// The address that the built-in mesh gateway listens on, or `None` for no gateway.
    gateway: Option<String>,
    /// The address at which peers reach that gateway, if it differs from `gateway`.
    gateway_wan: Option<String>,
}

/// The parts that the embedding program has supplied. `None` selects the built-in implementation.
#[derive(Default)]
struct CustomParts {
    store: Option<Arc<dyn Store>>,
    catalog: Option<Arc<dyn Catalog>>,
    config: Option<Arc<dyn Config>>,
    identity: Option<Arc<dyn Identity>>,
    intentions: Option<Arc<dyn Intentions>>,
    exports: Option<Arc<dyn Exports>>,
    peerings: Option<Arc<dyn Peerings>>,
    dns: Option<Arc<dyn Dns>>,
}

/// Defines a builder method for each field of [`CustomParts`].
macro_rules! part_setters {
    ($($(#[$doc:meta])* $name:ident: $part:ident),+ $(,)?) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: impl $part) -> Self {
            self.custom_parts.$name = Some(Arc::new($name));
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
            custom_parts: CustomParts::default(),
        }
    }

    /// Sets the address that the peering port listens on. Of two peered clusters, only the cluster
    /// that generates the token needs a reachable peering port.
    pub fn peering_port(mut self, address: impl fmt::Display) -> Self {
        self.network.peering = Some(address.to_string());
        self
    }

    /// Opens no peering port. The cluster can still dial its peers, and can accept them on your own
    /// listener through [`Cluster::serve_peering`].
    pub fn without_peering_port(mut self) -> Self {
        self.network.peering = None;
        self
    }

    /// Adds a `host:port` at which peers reach the peering port. Use this if peers cannot dial the
    /// listening address, for example behind NAT.
    pub fn advertise(mut self, address: impl fmt::Display) -> Self {
        self.network.advertised.push(address.to_string());
        self
    }

    /// Runs a mesh [`Gateway`] on `address`. Without a gateway, peers can discover the exported
    /// services but cannot connect to them.
    pub fn gateway(mut self, address: impl fmt::Display) -> Self {
        self.network.gateway = Some(address.to_string());
        self
    }

    /// Sets the `host:port` at which peers reach the [`gateway`](Self::gateway), if it differs from
    /// the listening address.
    pub fn gateway_wan_address(mut self, address: impl fmt::Display) -> Self {
        self.network.gateway_wan = Some(address.to_string());
        self
    }

    /// Sets whether traffic that no intention matches is allowed or denied.
    pub fn default_policy(self, default_policy: Action) -> Self {
        Self {
            default_policy,
            ..self
        }
    }

    /// Deletes the services imported from a peer once that peer has been disconnected for `age`.
    /// They are imported again when the peer reconnects. By default they are kept, and reported as
    /// stale.
    pub fn expire_imports_after(self, age: Duration) -> Self {
        Self {
            import_expiry: Some(age),
            ..self
        }
    }

    /// Sets the limits of the cluster, and of its workloads and gateways.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    part_setters! {
        /// Keeps the cluster's state, including its private keys, in `store`. `Cluster`s that are
        /// started on the same [shared](Store::is_shared) store act as the servers of a single
        /// cluster.
        store: Store,
        /// Reads the local services from `catalog`.
        catalog: Catalog,
        /// Reads config entries from `config`. The built-in intentions and exports are derived from
        /// those entries.
        config: Config,
        /// Obtains roots and certificates from `identity`, such as your own
        /// [`Authority`](crate::parts::Authority).
        identity: Identity,
        /// Reads the intentions and the default policy from `intentions`.
        intentions: Intentions,
        /// Reads which services are exported from `exports`.
        exports: Exports,
        /// Reads the peers' roots from `peerings`. The cluster then does not run the peering
        /// protocol itself, and looks up the peers' services in the catalog.
        peerings: Peerings,
        /// Resolves the host names of instances, gateways and peering ports with `dns`.
        dns: Dns,
    }

    /// Starts the cluster on the current tokio runtime.
    ///
    /// If the start fails, and the store was empty and is not shared, the store is left empty.
    pub async fn start(mut self) -> Result<Cluster> {
        let datacenter: Datacenter = self.datacenter.parse().at("datacenter")?;
        ensure!(
            self.network.gateway.is_some() || self.network.gateway_wan.is_none(),
            Invalid.at("gateway_wan_address"),
            "there is no gateway to advertise this address for; call gateway(address) too"
        );
        let addresses = try_map_items("advertise", &self.network.advertised, |address| {
            address.parse()
        })?;
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let store = self
            .custom_parts
            .store
            .take()
            .unwrap_or_else(|| Arc::new(MemoryStore::new()));
        let stored = StoredTables::open(store, &lifecycle).await?;
        let replica = stored.replica.clone();
        let started = self
            .assemble(
                datacenter,
                addresses,
                stored,
                lifecycle.clone(),
                stop_on_drop,
            )
            .await;
        if started.is_err() {
            lifecycle.shutdown(Duration::ZERO).await;
            replica.clear_if_new().await;
        }
        started
    }

    /// Creates the built-in parts that have not been replaced, connects all the parts, and starts
    /// their tasks. `addresses` are the peering port's advertised addresses.
    async fn assemble(
        self,
        datacenter: Datacenter,
        mut addresses: Vec<HostPort>,
        stored: StoredTables,
        lifecycle: Lifecycle,
        stop_on_drop: StopOnDrop,
    ) -> Result<Cluster> {
        let Self {
            network,
            default_policy,
            import_expiry,
            limits,
            custom_parts,
            ..
        } = self;
        let belongs_to_agent = stored
            .replica
            .write(|writer| Ok(writer.scan(AGENT_STATE_KEY).next().is_some()))
            .await?;
        ensure!(
            !belongs_to_agent,
            Conflict,
            "the store holds an agent's state; give the server a separate store"
        );

        // Config entries of these kinds have no effect if a custom part replaces the built-in part
        // that reads them.
        let kinds = [
            (
                custom_parts.intentions.is_some(),
                ConfigKind::ServiceIntentions,
            ),
            (custom_parts.exports.is_some(), ConfigKind::ExportedServices),
        ];
        let ignored_kinds = kinds
            .into_iter()
            .filter_map(|(is_replaced, kind)| is_replaced.then_some(kind))
            .collect();
        let config = custom_parts.config.unwrap_or_else(|| stored.config.clone());
        let exports = custom_parts
            .exports
            .unwrap_or_else(|| Arc::new(ConfiguredExports(config.clone())));
        let intentions = custom_parts.intentions.unwrap_or_else(|| {
            Arc::new(ConfiguredIntentions {
                config: config.clone(),
                default: default_policy,
            })
        });
        let peering_bind_address = network
            .peering
            .as_ref()
            .filter(|_| custom_parts.peerings.is_none());
        let (listener, bound_address) = match peering_bind_address {
            Some(address) => {
                let (listener, bound_address) = accept::bind(address)
                    .await
                    .context(format_args!("the peering port {address}"))?;
                (Some(listener), Some(bound_address))
            }
            None => (None, None),
        };
        if addresses.is_empty() {
            addresses.extend(bound_address.and_then(HostPort::from_bound_address));
        }
        // Open the CA before joining the election. Opening fails if the store belongs to a
        // datacenter of another name, and such a server must not join the others.
        let (identity, authority): (Arc<dyn Identity>, _) = match custom_parts.identity {
            Some(identity) => (identity, None),
            None => {
                let authority = StoredAuthority::open(&stored.replica, &datacenter).await?;
                (authority.clone(), Some(authority))
            }
        };
        let roots = identity.roots().await?;
        let election = Election::join(&stored.replica, addresses, &lifecycle).await?;
        let built_in_gateways = custom_parts
            .catalog
            .is_some()
            .then(|| stored.catalog.clone() as _);
        let local = custom_parts
            .catalog
            .unwrap_or_else(|| stored.catalog.clone());
        let imports = if custom_parts.peerings.is_some() {
            local.clone()
        } else {
            stored.imports.clone()
        };
        let catalog: Arc<dyn Catalog> = Arc::new(LayeredCatalog {
            local,
            imports,
            built_in_gateways,
        });

        let dialer = Dialer::new(custom_parts.dns);
        let mut streams = None;
        let mut root_subscribers = None;
        let (peerings, port): (Arc<dyn Peerings>, _) = match custom_parts.peerings {
            Some(peerings) => (peerings, None),
            None => {
                let server_datacenter = datacenter.clone();
                let server_id = move |domain: &_| {
                    SpiffeId::new(
                        domain,
                        &Partition::default(),
                        &server_datacenter,
                        Principal::Server,
                    )
                };
                let credential =
                    Credential::maintain(identity.clone(), server_id, &roots, &lifecycle).await?;
                let local_parts = LocalParts {
                    datacenter: datacenter.clone(),
                    addresses: election.peering_addresses(),
                    loopback_address: bound_address.and_then(|bound_address| {
                        HostPort::new("127.0.0.1", bound_address.port()).ok()
                    }),
                    dialer: dialer.clone(),
                    roots: roots.clone(),
                    catalog: catalog.clone(),
                    config: config.clone(),
                    exports: exports.clone(),
                    limits: limits.clone(),
                    import_expiry,
                };
                let context = PeeringContext::start(
                    local_parts,
                    election.clone(),
                    stored.peerings.clone(),
                    stored.imports.clone(),
                    &lifecycle,
                );
                let port = PeeringPort::new(&context, credential)?;
                if let Some(listener) = listener {
                    port.listen(listener);
                }
                root_subscribers = Some(context.clone() as _);
                let peerings = Arc::new(StoredPeerings(context));
                streams = Some(peerings.clone() as _);
                (peerings, Some(port))
            }
        };
        if let Some(authority) = authority {
            let leader_election = election.clone();
            election.spawn_while_leader(&lifecycle, move |_| {
                authority
                    .clone()
                    .run_rotations(leader_election.clone(), Option::clone(&root_subscribers))
            });
        }

        let traffic = Arc::new(TrafficStore::new(limits.max_edges));
        lifecycle.spawn(traffic.clone().sweep_periodically());
        let parts = Parts {
            catalog,
            config,
            identity,
            intentions,
            exports,
            peerings,
            streams,
            collector: Some(traffic.clone()),
            ignored_kinds,
        };
        let environment = Environment {
            dialer,
            limits,
            lifecycle,
            refusals: Default::default(),
        };
        // The built-in gateway gets a mesh handle that does not own the cluster's tasks. The
        // cluster owns the gateway, so an owning handle would form a cycle and keep the cluster
        // alive.
        let mesh = Mesh::new(datacenter, Partition::default(), parts, environment);
        let gateway = network
            .start_gateway(&mesh, stored.catalog.clone(), &election)
            .await?;
        let gateway_address = gateway.as_ref().map(Gateway::local_addr);
        let inner = Arc::new(ClusterInner {
            election,
            stored,
            traffic,
            peering_port: port,
            roots,
        });
        mesh.lifecycle()
            .spawn(metrics::log_expiry_warnings(inner.clone()));
        Ok(Cluster {
            mesh: mesh.with_keep_alive((stop_on_drop, gateway)),
            inner,
            peering_address: bound_address,
            gateway_address,
        })
    }
}

impl NetworkSettings {
    /// Starts the built-in mesh gateway if one is configured, and registers it in `catalog`.
    async fn start_gateway(
        &self,
        mesh: &Mesh,
        catalog: Arc<StoredCatalog>,
        election: &Election,
    ) -> Result<Option<Gateway>> {
        let Some(address) = &self.gateway else {
            return Ok(None);
        };
        let mut builder = Gateway::builder(mesh).with_catalog(catalog);
        // A single server gives its gateway a fixed ID, so that the new registration replaces any
        // that an earlier run left in the store. Servers that share a store cannot do that, because
        // they would replace each other's gateways.
        if !election.is_store_shared() {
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
