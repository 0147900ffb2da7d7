//! Starts a cluster: creates the built-in parts, connects all the parts, and starts their tasks.

use std::{sync::Arc, time::Duration};

use super::{ClusterBuilder, NetworkSettings, server_certificate};
use crate::{
    cluster::{
        AGENT_STATE_KEY, Cluster, ClusterInner,
        ca::stored::StoredAuthority,
        catalog::{layered::LayeredCatalog, merged::MergedCatalog, stored::StoredCatalog},
        election::Election,
        metrics,
        peering::{
            context::{LocalParts, PeeringContext},
            service::StoredPeerings,
            transport::acceptor::PeeringPort,
            tunnel_tracker,
        },
        store::memory::MemoryStore,
        tables::StoredTables,
        traffic::store::TrafficStore,
    },
    dataplane::proxy::gateway::Gateway,
    mesh::Mesh,
    model::{Action, Datacenter, HostPort},
    parts::{catalog::Catalog, identity::Identity},
    runtime::{
        accept,
        error::{Error, ErrorKind, Result, ResultExt, ensure, try_map_items},
        lifecycle::{Lifecycle, StopOnDrop},
    },
};

impl ClusterBuilder {
    /// Starts the cluster on the current tokio runtime.
    ///
    /// If the start fails, and the store was empty and is not shared, the store is left empty.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a setting is bad, `Conflict` if the store belongs to another
    /// datacenter or to an agent, and `Unsupported` or `Internal` if the stored data is too new or
    /// damaged. A port that cannot be bound, the store and the identity can also fail the start
    /// with errors of their own.
    pub async fn start(mut self) -> Result<Cluster> {
        let datacenter: Datacenter = self.datacenter.parse().at("datacenter")?;
        ensure!(
            self.network.gateway.is_some() || self.network.gateway_wan.is_none(),
            Invalid.at("gateway_wan_address"),
            "there is no gateway to advertise this address for; call gateway(address) too"
        );
        if let (Some(ignored), Some(_)) = (self.default_policy, &self.custom_parts.intentions) {
            let reason = "the cluster's custom `Intentions` has its own default";
            // `default_policy` is ignored. Ignoring `Deny` could let a caller in, so that is an
            // error. Ignoring `Allow` cannot, so that is only a warning.
            ensure!(
                ignored == Action::Allow,
                Invalid.at("default_policy"),
                "would have no effect, because {reason}; pass the action to `Policy::new` instead"
            );
            tracing::warn!("default_policy has no effect, because {reason}");
        }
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
            ca,
            network,
            default_policy,
            import_expiry,
            limits,
            custom_parts,
            customized,
            mut mesh,
            peerings_wrappers,
            ..
        } = self;
        // This call changes nothing. It uses `write` only to get a `Writer` with which to scan.
        let belongs_to_agent = stored
            .replica
            .write(|writer| Ok(writer.scan(AGENT_STATE_KEY).next().is_some()))
            .await?;
        ensure!(
            !belongs_to_agent,
            Conflict,
            "the store holds an agent's state; give the server a separate store"
        );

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
        let has_external_ca = ca.external.is_some();
        let (identity, authority): (Arc<dyn Identity>, _) = match custom_parts.identity {
            Some(identity) => {
                for (setting, is_set) in [
                    ("trust_domain", ca.trust_domain.is_some()),
                    ("id_mapping", ca.id_mapping.is_some()),
                    ("external_ca", has_external_ca),
                ] {
                    ensure!(
                        !is_set,
                        Invalid.at(setting),
                        "applies only to the built-in CA"
                    );
                }
                (identity, None)
            }
            None => {
                let authority = StoredAuthority::open(&stored.replica, &datacenter, ca).await?;
                (authority.clone(), Some(authority))
            }
        };
        let local: Arc<dyn Catalog> = match custom_parts.catalog {
            Some(host) => Arc::new(MergedCatalog {
                host,
                stored: stored.catalog.clone(),
            }),
            None => stored.catalog.clone(),
        };
        let imports = if custom_parts.peerings.is_some() {
            local.clone()
        } else {
            stored.imports.clone()
        };
        mesh = match custom_parts.intentions {
            Some(intentions) => mesh.intentions(intentions),
            None => mesh.default_policy(default_policy.unwrap_or(Action::Deny)),
        };
        if let Some(exports) = custom_parts.exports {
            mesh = mesh.exports(exports);
        }
        let traffic = Arc::new(TrafficStore::new(limits.max_edges));
        // The built-in peerings read the other parts, so first build a mesh without peerings.
        let unpeered = mesh
            .catalog(LayeredCatalog { local, imports })
            .config(custom_parts.config.unwrap_or_else(|| stored.config.clone()))
            .identity(identity)
            .traffic_collector(traffic.clone())
            .limits(limits.clone())
            .lifecycle(&lifecycle)
            .build()?;
        let parts = unpeered.parts();
        let roots = parts.identity.roots().await?;
        let election = Election::join(&stored.replica, addresses, &lifecycle).await?;

        let mut root_subscribers = None;
        let (mut mesh, port) = match custom_parts.peerings {
            Some(peerings) => (unpeered.to_builder().peerings(peerings), None),
            None => {
                // A cluster that only dials needs no certificate, and its issuer may have none for it.
                let is_tolerated = |error: &Error| {
                    (has_external_ca && error.is_transient())
                        || (listener.is_none() && error.kind() == ErrorKind::Denied)
                };
                let credential =
                    server_certificate::maintain(&unpeered, &roots, &lifecycle, is_tolerated)
                        .await?;
                let local_parts = LocalParts {
                    datacenter: datacenter.clone(),
                    addresses: election.peering_addresses(),
                    loopback_address: bound_address.and_then(|bound_address| {
                        HostPort::new("127.0.0.1", bound_address.port()).ok()
                    }),
                    dialer: unpeered.dialer().clone(),
                    roots: roots.clone(),
                    catalog: parts.catalog,
                    config: parts.config,
                    exports: unpeered.effective_exports().clone(),
                    limits,
                    import_expiry,
                };
                let context = PeeringContext::start(
                    local_parts,
                    election.clone(),
                    stored.peerings.clone(),
                    stored.imports.clone(),
                    &lifecycle,
                );
                tunnel_tracker::start(&context).await;
                let port = PeeringPort::new(&context, credential)?;
                if let Some(listener) = listener {
                    port.listen(listener);
                }
                root_subscribers = Some(context.clone() as _);
                let peerings = Arc::new(StoredPeerings(context));
                let mesh = unpeered.to_builder().peerings(peerings.clone());
                (mesh.peering_stream_routes(peerings), Some(port))
            }
        };
        if let Some(authority) = authority.clone() {
            authority.start_tasks(&election, root_subscribers, &lifecycle);
        }

        lifecycle.spawn(traffic.clone().sweep_periodically());
        for add_wrapper in peerings_wrappers {
            mesh = add_wrapper(mesh);
        }
        // The built-in gateway gets this mesh handle, which does not own the cluster's tasks. Only
        // the handle that is built with `keep_alive` below owns them. That handle also owns the
        // gateway, so giving it to the gateway would form a cycle and keep the cluster alive.
        let mesh = mesh.build()?;
        let gateway = network
            .start_gateway(&mesh, stored.catalog.clone(), &election)
            .await?;
        let gateway_address = gateway.as_ref().map(Gateway::local_addr);
        let inner = Arc::new(ClusterInner {
            election,
            stored,
            traffic,
            customized,
            authority,
            peering_port: port,
            roots,
        });
        lifecycle.spawn(metrics::log_expiry_warnings(inner.clone()));
        Ok(Cluster {
            mesh: mesh
                .to_builder()
                .keep_alive((stop_on_drop, gateway))
                .build()?,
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
        if self.gateway_dials_out {
            builder = builder.dial_out();
        }
        builder.bind(address).await.map(Some)
    }
}
