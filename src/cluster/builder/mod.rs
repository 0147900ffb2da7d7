//! [`ClusterBuilder`], which collects a cluster's settings. [`start`] assembles and starts the parts.

mod server_certificate;
mod start;

use std::{fmt, sync::Arc, time::Duration};

use super::{Customized, ca::stored::CaSettings};
use crate::{
    mesh::{Mesh, builder::MeshBuilder, http_proxy::HttpProxy},
    model::{Action, IdMapping},
    parts::{
        catalog::Catalog, config::Config, connector::Connector, dns::Dns, exports::Exports,
        external_ca::ExternalCa, identity::Identity, intentions::Intentions, keys::KeySource,
        peerings::Peerings, store::Store,
    },
    runtime::limits::Limits,
};

/// The settings for a [`Cluster`](crate::Cluster). Create a builder with
/// [`Cluster::builder`](crate::Cluster::builder).
///
/// By default all state is kept in memory, traffic is denied unless an intention allows it, the
/// peering port listens on a free loopback port, and there is no mesh gateway. Each of the
/// [`parts`](crate::parts) can be replaced independently, as with [`catalog`](Self::catalog), or
/// wrapped, as with [`wrap_catalog`](Self::wrap_catalog). The cluster's own peerings, gateway and
/// server then use the replacement or the wrapper.
#[must_use]
pub struct ClusterBuilder {
    datacenter: String,
    ca: CaSettings,
    network: NetworkSettings,
    /// The default policy, if it has been set.
    default_policy: Option<Action>,
    import_expiry: Option<Duration>,
    limits: Limits,
    custom_parts: CustomParts,
    customized: Customized,
    /// The builder of the cluster's mesh, which collects the wrappers of every part but `Peerings`.
    mesh: MeshBuilder,
    /// The wrappers of the `Peerings` part. They are added only after the other parts have been
    /// assembled, because the built-in `Peerings` is made from those parts.
    peerings_wrappers: Vec<Box<dyn FnOnce(MeshBuilder) -> MeshBuilder + Send + Sync>>,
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
    gateway_dials_out: bool,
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
}

/// Defines the two builder methods of a part: one replaces the part, and the other wraps it.
macro_rules! part_methods {
    ($($(#[$doc:meta])* $name:ident: $part:ident, $(#[$wrap_doc:meta])* $wrap:ident;)+) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: impl $part) -> Self {
            self.custom_parts.$name = Some(Arc::new($name));
            self.customized.$name = true;
            self
        }

        $(#[$wrap_doc])*
        pub fn $wrap<P: $part>(
            mut self,
            wrap: impl FnOnce(Arc<dyn $part>) -> P + Send + Sync + 'static,
        ) -> Self {
            self.mesh = self.mesh.$wrap(wrap);
            self.customized.$name = true;
            self
        }
    )+};
}

impl ClusterBuilder {
    pub(super) fn new(datacenter: &str) -> Self {
        Self {
            datacenter: datacenter.into(),
            ca: CaSettings::default(),
            network: NetworkSettings {
                peering: Some("127.0.0.1:0".into()),
                advertised: Vec::new(),
                gateway: None,
                gateway_wan: None,
                gateway_dials_out: false,
            },
            default_policy: None,
            import_expiry: None,
            limits: Limits::default(),
            custom_parts: CustomParts::default(),
            customized: Customized::default(),
            mesh: Mesh::builder(datacenter),
            peerings_wrappers: Vec::new(),
        }
    }

    /// Sets the trust domain of a new cluster's built-in CA, in place of a random `<uuid>.consul`.
    /// Clusters that peer need different trust domains. [`start`](Self::start) fails if the store
    /// holds a cluster with another trust domain.
    pub fn trust_domain(mut self, trust_domain: &str) -> Self {
        self.ca.trust_domain = Some(trust_domain.into());
        self
    }

    /// Gives a new cluster's services the SPIFFE IDs of `id_mapping`, instead of IDs in Consul's form.
    /// [`start`](Self::start) fails if the store holds a cluster with another mapping. A custom
    /// [`identity`](Self::identity) has its mapping in its own trust bundle instead.
    pub fn id_mapping(mut self, id_mapping: IdMapping) -> Self {
        self.ca.id_mapping = Some(id_mapping);
        self
    }

    /// Has the cluster's certificates signed by `ca`, so that its store holds no key of a CA.
    ///
    /// An existing cluster keeps its trust domain, and moves to `ca` without interrupting traffic once all
    /// of its servers have this setting. It then deletes its own key, and cannot start without the setting.
    pub fn external_ca(mut self, ca: impl ExternalCa) -> Self {
        self.ca.external = Some(Arc::new(ca));
        self
    }

    /// Takes the private keys of the cluster's workloads, gateway and peering port from `keys`, instead of
    /// generating them in memory.
    pub fn key_source(mut self, keys: impl KeySource) -> Self {
        self.mesh = self.mesh.key_source(keys);
        self
    }

    /// Sets the address that the peering port listens on. Of two peered clusters, only the cluster
    /// that generates the token needs a reachable peering port.
    pub fn peering_port(mut self, address: impl fmt::Display) -> Self {
        self.network.peering = Some(address.to_string());
        self
    }

    /// Opens no peering port. The cluster can still dial its peers, and can accept them on your own
    /// listener through [`Cluster::serve_peering`](crate::Cluster::serve_peering).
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

    /// Runs a mesh [`Gateway`](crate::Gateway) on `address`. Without a gateway, peers can discover
    /// the exported services but cannot connect to them.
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

    /// Runs a gateway that [dials out](crate::GatewayBuilder::dial_out) to its peers, so that they can
    /// call this cluster's exports although they cannot connect to this machine.
    ///
    /// For this cluster's own outgoing calls, the gateway listens on a free loopback port, or else at
    /// the address that is given to [`gateway`](Self::gateway).
    pub fn dial_out(mut self) -> Self {
        let address = &mut self.network.gateway;
        address.get_or_insert_with(|| "127.0.0.1:0".into());
        self.network.gateway_dials_out = true;
        self
    }

    /// Makes every connection to a peer through `proxy`: the peering streams that this cluster dials,
    /// the tunnels of a gateway that [dials out](Self::dial_out), and the calls to imported services.
    pub fn peer_proxy(mut self, proxy: HttpProxy) -> Self {
        self.mesh = self.mesh.peer_proxy(proxy);
        self
    }

    /// Sets whether traffic that no intention matches is allowed or denied.
    ///
    /// A custom [`intentions`](Self::intentions) part has its own default, which takes the place of
    /// this setting. If you set both, [`start`](Self::start) fails for `Deny`, because the cluster
    /// could not enforce it, and ignores `Allow` with a warning.
    pub fn default_policy(self, default_policy: Action) -> Self {
        Self {
            default_policy: Some(default_policy),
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

    /// Keeps the cluster's state, including its private keys, in `store`. `Cluster`s that are
    /// started on the same [shared](Store::is_shared) store act as the servers of a single cluster.
    pub fn store(mut self, store: impl Store) -> Self {
        self.custom_parts.store = Some(Arc::new(store));
        self
    }

    part_methods! {
        /// Reads the local services from `catalog`. The cluster lists its own gateway, and the
        /// instances that register through its server, beside those of `catalog`.
        catalog: Catalog,
        /// Wraps the cluster's catalog. `wrap` receives a catalog that has both the local and the
        /// imported services, and returns the catalog to use instead.
        wrap_catalog;

        /// Reads config entries from `config`. The built-in intentions and exports are derived from
        /// those entries.
        config: Config,
        /// Uses the config that `wrap` makes from the cluster's own. The built-in intentions and
        /// exports read their entries through the wrapper.
        wrap_config;

        /// Obtains roots and certificates from `identity`, such as your own
        /// [`Authority`](crate::parts::Authority).
        identity: Identity,
        /// Uses the identity that `wrap` makes from the cluster's own.
        wrap_identity;

        /// Reads the intentions and the default policy from `intentions`. Do not set
        /// [`default_policy`](Self::default_policy) as well.
        intentions: Intentions,
        /// Uses the intentions that `wrap` makes from the cluster's own.
        wrap_intentions;

        /// Reads which services are exported from `exports`.
        exports: Exports,
        /// Uses the exports that `wrap` makes from the cluster's own. The HTTP API then shows the
        /// wrapper's exports as `exported-services` entries, and refuses to write such entries. The
        /// host program can still write them through the Rust API.
        wrap_exports;
    }

    /// Reads the peers' roots from `peerings`. The cluster then does not run the peering protocol
    /// itself, and looks up the peers' services in the catalog.
    pub fn peerings(mut self, peerings: impl Peerings) -> Self {
        self.custom_parts.peerings = Some(Arc::new(peerings));
        self.customized.peerings = true;
        self
    }

    /// Uses the peerings that `wrap` makes from the cluster's own. The cluster still runs the
    /// peering protocol.
    pub fn wrap_peerings<P: Peerings>(
        mut self,
        wrap: impl FnOnce(Arc<dyn Peerings>) -> P + Send + Sync + 'static,
    ) -> Self {
        self.peerings_wrappers
            .push(Box::new(|mesh| mesh.wrap_peerings(wrap)));
        self.customized.peerings = true;
        self
    }

    /// Resolves the host names of instances, gateways and peering ports with `dns`.
    pub fn dns(mut self, dns: impl Dns) -> Self {
        self.mesh = self.mesh.dns(dns);
        self
    }

    /// Opens the connections to instances, gateways and peering ports with `connector`.
    pub fn connector(mut self, connector: impl Connector) -> Self {
        self.mesh = self.mesh.connector(connector);
        self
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
