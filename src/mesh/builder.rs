//! [`MeshBuilder`], which assembles a [`Mesh`] from its parts. It is the only code that creates a
//! mesh, so `Cluster` and `Remote` can give a mesh nothing that a host program cannot.

use std::{any::Any, fmt, sync::Arc};

use super::{
    Environment, Mesh, Origin, Parts,
    configured::{ConfiguredExports, ConfiguredIntentions},
    dialer::Dialer,
    effective_exports::{EffectiveExports, Routings},
    empty::Empty,
    http_proxy::HttpProxy,
    monitored::Monitored,
    refusals::Refusals,
    registration::Registrations,
    slot::Slot,
    wrapped_config::WrappedConfig,
};
use crate::{
    model::{Action, Partition},
    parts::{
        catalog::Catalog, collector::TrafficCollector, config::Config, connector::Connector,
        dns::Dns, exports::Exports, identity::Identity, intentions::Intentions, keys::KeySource,
        peering_streams::PeeringStreamRoutes, peerings::Peerings,
    },
    runtime::{
        budget::Budget,
        error::{Error, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        limits::Limits,
    },
};

/// Assembles a [`Mesh`] from its [parts](crate::parts). [`Mesh::builder`] starts with no parts, and
/// [`Mesh::to_builder`] starts with those of a running mesh.
///
/// A mesh needs a catalog and an identity. By default it has no config entries and no peerings, its
/// intentions and exports are derived from its config entries, and it denies every call that no
/// intention allows.
///
/// Each part can be replaced, as with [`catalog`](Self::catalog), or wrapped, as with
/// [`wrap_catalog`](Self::wrap_catalog). Wrappers are applied by [`build`](Self::build), the first
/// one innermost, to whichever part has been chosen by then.
///
/// ```no_run
/// # async fn run(remote: meshpact::Mesh, chain: &str, key: &str) -> meshpact::Result<()> {
/// use meshpact::parts::Authority;
///
/// // Use the server's catalog and policy, but sign certificates in this process.
/// let authority = Authority::builder("east").existing(chain, key).build()?;
/// let mesh = remote.to_builder().identity(authority).build()?;
/// let api = mesh.workload("api").await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct MeshBuilder {
    datacenter: String,
    partition: String,
    catalog: Slot<dyn Catalog>,
    config: Slot<dyn Config>,
    identity: Slot<dyn Identity>,
    intentions: Slot<dyn Intentions>,
    exports: Slot<dyn Exports>,
    peerings: Slot<dyn Peerings>,
    intentions_origin: Origin,
    exports_origin: Origin,
    /// The default policy, if it has been set on this builder.
    default_policy: Option<Action>,
    inherited_default_policy: Action,
    stream_routes: Option<Arc<dyn PeeringStreamRoutes>>,
    collector: Option<Arc<dyn TrafficCollector>>,
    dialer: Dialer,
    key_source: Option<Arc<dyn KeySource>>,
    limits: Limits,
    lifecycle: Option<Lifecycle>,
    refusals: Refusals,
    /// The routing that has been compiled from the inherited config.
    routings: Arc<Routings>,
    registrations: Arc<Registrations>,
    owners: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Mesh {
    /// Returns a builder that assembles a mesh from parts, for the cluster called `datacenter`.
    pub fn builder(datacenter: &str) -> MeshBuilder {
        MeshBuilder {
            datacenter: datacenter.into(),
            partition: Partition::default().to_string(),
            catalog: Slot::empty(),
            config: Slot::empty(),
            identity: Slot::empty(),
            intentions: Slot::empty(),
            exports: Slot::empty(),
            peerings: Slot::empty(),
            intentions_origin: Origin::Derived,
            exports_origin: Origin::Derived,
            default_policy: None,
            inherited_default_policy: Action::Deny,
            stream_routes: None,
            collector: None,
            dialer: Dialer::new(),
            key_source: None,
            limits: Limits::default(),
            lifecycle: None,
            refusals: Refusals::default(),
            routings: Arc::default(),
            registrations: Arc::default(),
            owners: Vec::new(),
        }
    }

    /// Returns a builder that starts with this mesh's parts and settings.
    ///
    /// The new mesh keeps this one running, and shuts down with it. If the control plane refuses
    /// the ACL token of either mesh, the affected workloads of both reject their callers.
    ///
    /// This mesh itself does not change. To change the parts that a cluster's own peerings, gateway
    /// and server use, set them on the [`ClusterBuilder`](crate::ClusterBuilder).
    pub fn to_builder(&self) -> MeshBuilder {
        let parts = &*self.parts;
        let environment = &*self.environment;
        MeshBuilder {
            datacenter: self.datacenter.to_string(),
            partition: self.partition.to_string(),
            catalog: Slot::inherited(&parts.catalog),
            config: Slot::inherited(&parts.config),
            identity: Slot::inherited(&parts.identity),
            intentions: environment.intentions_origin.slot_for(&parts.intentions),
            exports: environment.exports_origin.slot_for(&parts.exports),
            peerings: Slot::inherited(&parts.peerings),
            intentions_origin: environment.intentions_origin,
            exports_origin: environment.exports_origin,
            default_policy: None,
            inherited_default_policy: environment.default_policy,
            stream_routes: parts.stream_routes.clone(),
            collector: parts.traffic_collector.clone(),
            dialer: environment.dialer.clone(),
            key_source: environment.key_source.clone(),
            limits: environment.limits.clone(),
            lifecycle: Some(environment.lifecycle.clone()),
            refusals: environment.refusals.clone(),
            routings: self.effective_exports.routings().clone(),
            registrations: self.registrations.clone(),
            owners: vec![self.keep_alive.clone()],
        }
    }
}

/// Defines a builder method that wraps the part in one [`Slot`].
macro_rules! part_wrappers {
    ($($(#[$doc:meta])* $method:ident($slot:ident: $part:ident)),+ $(,)?) => {$(
        $(#[$doc])*
        pub fn $method<P: $part>(
            mut self,
            wrap: impl FnOnce(Arc<dyn $part>) -> P + Send + Sync + 'static,
        ) -> Self {
            self.$slot.wrap(|part| Arc::new(wrap(part)));
            self
        }
    )+};
}

impl MeshBuilder {
    /// Sets the admin partition to use instead of `default`.
    pub fn partition(mut self, name: &str) -> Self {
        self.partition = name.into();
        self
    }

    /// Looks up services in `catalog`, including those of peers, and registers listeners there.
    pub fn catalog(mut self, catalog: impl Catalog) -> Self {
        self.catalog.set(Arc::new(catalog));
        // Forget the registrations that `to_builder` inherited, because they belong to the catalog
        // that is being replaced.
        self.registrations = Arc::default();
        self
    }

    /// Reads config entries from `config`. Intentions and exports that are derived from config
    /// entries now follow `config`.
    ///
    /// Intentions that come from a server stay as they are. The mesh then refuses to write their
    /// entries to `config`, where the entries would have no effect. If `config` only passes calls
    /// on to the current part, use [`wrap_config`](Self::wrap_config) instead.
    ///
    /// If this builder comes from a mesh whose derived intentions or exports were wrapped, that
    /// part still reads the old config. [`build`](Self::build) then fails unless you replace that
    /// part too.
    pub fn config(mut self, config: impl Config) -> Self {
        self.config.set(Arc::new(config));
        if self.intentions.is_inherited() && self.intentions_origin == Origin::BackedByConfig {
            self.intentions_origin = Origin::Independent;
        }
        self
    }

    /// Obtains roots and certificates from `identity`.
    pub fn identity(mut self, identity: impl Identity) -> Self {
        self.identity.set(Arc::new(identity));
        self
    }

    /// Takes the private keys of the mesh's workloads and gateways from `keys`, instead of generating
    /// them in memory.
    pub fn key_source(mut self, keys: impl KeySource) -> Self {
        self.key_source = Some(Arc::new(keys));
        self
    }

    /// Reads the intentions and the default policy from `intentions`. The mesh then refuses to
    /// write `service-intentions` entries, because they would have no effect.
    pub fn intentions(mut self, intentions: impl Intentions) -> Self {
        self.intentions.set(Arc::new(intentions));
        self.intentions_origin = Origin::Independent;
        self
    }

    /// Like [`intentions`](Self::intentions), for a part that reflects the `service-intentions`
    /// entries of this mesh's config, as a server's intentions do. Those entries can still be
    /// written.
    pub fn intentions_backed_by_config(mut self, intentions: impl Intentions) -> Self {
        self.intentions.set(Arc::new(intentions));
        self.intentions_origin = Origin::BackedByConfig;
        self
    }

    /// Reads which services are exported from `exports`. The mesh then refuses to write
    /// `exported-services` entries, because they would have no effect.
    pub fn exports(mut self, exports: impl Exports) -> Self {
        self.exports.set(Arc::new(exports));
        self.exports_origin = Origin::Independent;
        self
    }

    /// Reads the peers and their roots from `peerings`.
    pub fn peerings(mut self, peerings: impl Peerings) -> Self {
        self.peerings.set(Arc::new(peerings));
        self
    }

    part_wrappers! {
        /// Uses the catalog that `wrap` makes from the current one.
        wrap_catalog(catalog: Catalog),
        /// Uses the identity that `wrap` makes from the current one.
        wrap_identity(identity: Identity),
        /// Uses the intentions that `wrap` makes from the current ones. If `service-intentions`
        /// entries could be written without the wrapper, they still can.
        wrap_intentions(intentions: Intentions),
        /// Uses the exports that `wrap` makes from the current ones. If `exported-services` entries
        /// could be written without the wrapper, they still can.
        wrap_exports(exports: Exports),
        /// Uses the peerings that `wrap` makes from the current ones.
        wrap_peerings(peerings: Peerings),
    }

    /// Uses the config that `wrap` makes from the current one. Intentions and exports that are
    /// derived from config entries read them through the wrapper. Intentions that come from a
    /// server do not.
    ///
    /// If this builder comes from a mesh whose derived intentions or exports were wrapped, that
    /// part still reads the old config. [`build`](Self::build) then fails unless you replace that
    /// part too. To wrap both the config and such a part, wrap them on the same builder.
    pub fn wrap_config<P: Config>(
        mut self,
        wrap: impl FnOnce(Arc<dyn Config>) -> P + Send + Sync + 'static,
    ) -> Self {
        self.config.wrap(|inner| {
            let wrapper = wrap(inner.clone());
            Arc::new(WrappedConfig { wrapper, inner })
        });
        self
    }

    /// Sets whether a call that no intention matches is allowed or denied. This setting is only for
    /// intentions that the mesh derives from its config entries. Any other [`Intentions`] has its
    /// own default.
    pub fn default_policy(mut self, default_policy: Action) -> Self {
        self.default_policy = Some(default_policy);
        self
    }

    /// Lets the mesh's gateways relay peering streams to the ports that `routes` lists. By default
    /// they relay none.
    pub fn peering_stream_routes(mut self, routes: impl PeeringStreamRoutes) -> Self {
        self.stream_routes = Some(Arc::new(routes));
        self
    }

    /// Makes workloads and gateways report their traffic to `collector`. By default they only keep
    /// their own metrics.
    pub fn traffic_collector(mut self, collector: impl TrafficCollector) -> Self {
        self.collector = Some(Arc::new(collector));
        self
    }

    /// Resolves the host names of instances and gateways with `dns`.
    pub fn dns(mut self, dns: impl Dns) -> Self {
        self.dialer = self.dialer.with_dns(Arc::new(dns));
        self
    }

    /// Opens the connections to instances and gateways with `connector`.
    pub fn connector(mut self, connector: impl Connector) -> Self {
        self.dialer = self.dialer.with_connector(Arc::new(connector));
        self
    }

    /// Makes the connections to the gateways and peering ports of peers through `proxy`.
    pub fn peer_proxy(mut self, proxy: HttpProxy) -> Self {
        self.dialer = self.dialer.with_peer_proxy(proxy);
        self
    }

    /// Sets the limits of the mesh's workloads and gateways.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Runs the mesh's workloads and gateways under `lifecycle`, so that
    /// [`Lifecycle::shutdown`] drains them. To stop the lifecycle when the mesh is dropped, pass
    /// the `StopOnDrop` guard that was created with it to [`keep_alive`](Self::keep_alive).
    pub fn lifecycle(mut self, lifecycle: &Lifecycle) -> Self {
        self.lifecycle = Some(lifecycle.clone());
        self
    }

    /// Keeps `owner` until the last clone of the mesh, and its last workload, have been dropped.
    /// Use it for whatever runs the tasks that update your parts.
    pub fn keep_alive(mut self, owner: impl Any + Send + Sync) -> Self {
        self.owners.push(Arc::new(owner));
        self
    }

    /// Builds the mesh. No part is read until the mesh is used.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the catalog or the identity is missing, if the datacenter or the
    /// partition is not a valid name, or if the [default policy](Self::default_policy) would have
    /// no effect. Also fails with `Invalid` if the config is replaced or wrapped, while the mesh
    /// keeps derived intentions or exports that an existing mesh has wrapped.
    pub fn build(mut self) -> Result<Mesh> {
        let datacenter = self.datacenter.parse().at("datacenter")?;
        let partition = self.partition.parse().at("partition")?;
        ensure!(
            self.default_policy.is_none() || self.intentions_origin == Origin::Derived,
            Invalid.at("default_policy"),
            "would have no effect, because the mesh's `Intentions` has its own default"
        );
        for (part, origin) in [
            ("intentions", self.intentions_origin),
            ("exports", self.exports_origin),
        ] {
            ensure!(
                origin != Origin::DerivedThenWrapped || self.config.is_unchanged(),
                Invalid.at("config"),
                "would have no effect on the {part}, which an earlier builder has wrapped; change \
                 the config on the builder that calls wrap_{part}, or replace the {part} too"
            );
        }
        let default_policy = self.default_policy.unwrap_or(self.inherited_default_policy);
        let lifecycle = self.lifecycle.unwrap_or_else(|| {
            let (lifecycle, stop_on_drop) = Lifecycle::new(None);
            self.owners.push(Arc::new(stop_on_drop));
            lifecycle
        });
        let environment = Environment {
            intentions_origin: self.intentions_origin.with_wrappers_of(&self.intentions),
            exports_origin: self.exports_origin.with_wrappers_of(&self.exports),
            default_policy,
            dialer: self.dialer,
            key_source: self.key_source,
            caller_budget: Budget::for_callers(&self.limits),
            own_budget: Budget::for_own_calls(&self.limits),
            limits: self.limits,
            lifecycle,
            refusals: self.refusals,
        };

        // The first closure of each `finish` runs if no part was set. The second adds monitoring,
        // which only the parts that control access need, and so the catalog goes without it.
        let catalog = self
            .catalog
            .finish(|| Err(missing("catalog")), |part| part)?;
        let identity = self.identity.finish(
            || Err(missing("identity")),
            |part| environment.monitor(part),
        )?;
        if !self.config.is_unchanged() {
            self.routings = Arc::default();
        }
        let config = self
            .config
            .finish(|| Ok(Arc::new(Empty)), |part| environment.monitor(part))?;
        let derived_intentions = ConfiguredIntentions {
            config: config.clone(),
            default: default_policy,
        };
        let intentions = self.intentions.finish(
            || Ok(Arc::new(derived_intentions)),
            |part| environment.monitor(part),
        )?;
        let exports = self.exports.finish(
            || Ok(Arc::new(ConfiguredExports(config.clone()))),
            |part| environment.monitor(part),
        )?;
        let peerings = self
            .peerings
            .finish(|| Ok(Arc::new(Empty)), |part| environment.monitor(part))?;

        Ok(Mesh {
            datacenter,
            partition,
            effective_exports: EffectiveExports::new(&catalog, &config, &exports, self.routings),
            parts: Arc::new(Parts {
                catalog,
                config,
                identity,
                intentions,
                exports,
                peerings,
                stream_routes: self.stream_routes,
                traffic_collector: self.collector,
            }),
            environment: Arc::new(environment),
            registrations: self.registrations,
            keep_alive: Arc::new(self.owners),
        })
    }
}

impl Environment {
    /// Wraps `part` so that the mesh notices when the control plane refuses one of the part's
    /// watches. The `refusals` module explains how the affected proxies then reject their callers.
    fn monitor<T: ?Sized + Send + Sync>(&self, part: Arc<T>) -> Arc<Monitored<T>> {
        Arc::new(Monitored::new(part, &self.refusals, &self.lifecycle))
    }
}

impl Origin {
    /// Returns the slot with which a new builder starts, given the existing mesh's `part`. A
    /// derived part is left out, so that it is derived again from the new mesh's config.
    fn slot_for<T: ?Sized>(self, part: &Arc<T>) -> Slot<T> {
        match self {
            Self::Derived => Slot::empty(),
            Self::DerivedThenWrapped | Self::BackedByConfig | Self::Independent => {
                Slot::inherited(part)
            }
        }
    }

    /// Returns the origin of the part once the wrappers in `slot` have been applied. A wrapped part
    /// must not be derived again, because its wrappers would be lost.
    fn with_wrappers_of<T: ?Sized>(self, slot: &Slot<T>) -> Self {
        match self {
            Self::Derived if slot.is_wrapped() => Self::DerivedThenWrapped,
            origin => origin,
        }
    }
}

fn missing(part: &'static str) -> Error {
    error!(Invalid, "the mesh has no {part}; set one on its builder").resolved_by(part)
}

impl fmt::Debug for MeshBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeshBuilder")
            .field("datacenter", &self.datacenter)
            .field("partition", &self.partition)
            .finish_non_exhaustive()
    }
}
