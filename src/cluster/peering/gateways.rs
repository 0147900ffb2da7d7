//! Finds the mesh gateways that a peering uses.
//!
//! A peer's requests to exported services always enter through a mesh gateway. The peering stream
//! itself passes through gateways only if the `mesh` config entry sets `PeerThroughMeshGateways`.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    context::PeeringContext,
    state::record::{DialerConfig, PeeringKey},
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, HostPort, Instance, Partition,
        config::networks::GatewayNetworks,
        gateway::{advertised_to, internal_address},
        instance::Instances,
        sni,
        tunnel::{MAX_TUNNEL_GATEWAYS, TunnelReport, TunnelRole, dials_out},
    },
    parts::peering_streams::StreamRoute,
    runtime::{error::Result, watch::Watch},
};

/// Keeps a temporary gateway route to the cluster that issued a peering token, until the guard is
/// dropped. The dialer needs this route to exchange the token's secret for a stream secret, because
/// the peering is not stored until that exchange has succeeded.
pub(super) struct PendingRouteGuard<'a> {
    context: &'a PeeringContext,
    /// The route that was added, or `None` if the token's server name cannot have a route.
    route: Option<(PeeringKey, StreamRoute)>,
}

/// The addresses that a peer should dial to open the peering stream.
#[derive(PartialEq)]
pub(super) struct AdvertisedAddresses {
    pub(super) addresses: Vec<HostPort>,
    /// Whether the addresses belong to mesh gateways, rather than to the servers' peering ports.
    pub(super) are_gateways: bool,
}

/// The gateways through which one peer can call this cluster.
#[derive(PartialEq)]
pub(super) struct AdvertisedGateways {
    /// The gateways that the peer can dial, with the addresses that it should use for them.
    pub(super) listening: Instances,
    pub(super) has_dial_out_gateway: bool,
}

impl AdvertisedGateways {
    /// Returns the addresses to which the peer's dial-out gateways should open tunnels.
    pub(super) fn tunnel_addresses(&self) -> Vec<HostPort> {
        let accepting = self.listening.iter().filter(|gateway| {
            gateway.weight() > 0 && TunnelRole::of(gateway) == Some(TunnelRole::Accepts)
        });
        // Gateways behind one load balancer have the same address.
        let addresses: BTreeSet<_> = accepting.filter_map(|it| it.wan_address().ok()).collect();
        addresses.into_iter().take(MAX_TUNNEL_GATEWAYS).collect()
    }
}

impl StreamRoute {
    /// Returns the route by which a gateway relays a dialer's stream to its acceptor.
    /// `over_loopback` says whether the gateway may dial the acceptor at a loopback address.
    ///
    /// Returns `None` unless the server name has the form of a peering port's name. The peer chose
    /// that name, and could otherwise take over the SNI of one of the gateway's other routes.
    pub(crate) fn to_acceptor(config: &DialerConfig, over_loopback: bool) -> Option<Self> {
        sni::peering_trust_domain(&config.server_name)?;
        let DialerConfig {
            server_name,
            addresses,
            ..
        } = config.clone();
        Some(Self {
            server_name,
            addresses,
            is_own: false,
            over_loopback,
        })
    }
}

impl PeeringContext {
    /// Watches the mesh gateways of the peering's partition, with the addresses that this
    /// particular peer should use for them.
    pub(super) async fn watch_advertised_gateways(
        &self,
        key: &PeeringKey,
    ) -> Result<Watch<AdvertisedGateways>> {
        let peer = key.name.clone();
        self.map_gateways(&key.partition, move |gateways, networks| {
            AdvertisedGateways {
                listening: advertised_to(&peer, gateways, networks),
                has_dial_out_gateway: gateways.iter().any(|gateway| dials_out(gateway)),
            }
        })
        .await
    }

    /// Watches the addresses that the peer `key` should dial: the healthy gateways if the partition
    /// peers through gateways, and otherwise the servers' peering ports.
    pub(super) async fn watch_advertised_addresses(
        &self,
        key: &PeeringKey,
    ) -> Result<Watch<AdvertisedAddresses>> {
        let uses_gateways = self.watch_peering_uses_gateways(&key.partition).await?;
        let peer = key.name.clone();
        let addresses = self.map_gateways(&key.partition, move |gateways, networks| {
            let advertised = advertised_to(&peer, gateways, networks);
            let healthy = advertised.iter().filter(|it| it.weight() > 0);
            Vec::from_iter(healthy.filter_map(|gateway| gateway.wan_address().ok()))
        });
        let gateway_addresses = uses_gateways
            .combine(&addresses.await?, |uses_gateways, addresses| {
                uses_gateways.then(|| addresses.clone())
            });
        Ok(
            gateway_addresses.combine(&self.local.addresses, |gateways, servers| {
                AdvertisedAddresses {
                    addresses: gateways.as_ref().unwrap_or(servers).clone(),
                    are_gateways: gateways.is_some(),
                }
            }),
        )
    }

    /// Returns the addresses of the healthy local gateways through which `partition` dials its
    /// peers. The list is empty if the partition dials directly, or if the config or the catalog
    /// cannot be read at the moment.
    pub(super) async fn outbound_gateways(&self, partition: &Partition) -> Vec<HostPort> {
        if !self
            .watch_peering_uses_gateways(partition)
            .await
            .is_ok_and(|uses_gateways| *uses_gateways.get())
        {
            return Vec::new();
        }
        let addresses = self.map_gateways(partition, |gateways, networks| {
            let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
            healthy
                .filter_map(|gateway| internal_address(gateway, networks))
                .collect::<Vec<_>>()
        });
        addresses
            .await
            .map(|addresses| Vec::clone(&addresses.get()))
            .unwrap_or_default()
    }

    /// Lets the local gateways relay to the acceptor in `config` until the returned guard is
    /// dropped.
    pub(super) fn add_pending_route(
        &self,
        key: &PeeringKey,
        config: &DialerConfig,
    ) -> PendingRouteGuard<'_> {
        // `over_loopback` is true, because an operator supplied the token that has these addresses.
        let route = StreamRoute::to_acceptor(config, true).map(|route| (key.clone(), route));
        if let Some(route) = &route {
            self.pending_routes.update(|routes| {
                let mut routes = routes.clone();
                routes.push(route.clone());
                Some(routes)
            });
        }
        PendingRouteGuard {
            context: self,
            route,
        }
    }

    /// Watches whether the partition's `mesh` config entry sets `PeerThroughMeshGateways`.
    pub(crate) async fn watch_peering_uses_gateways(
        &self,
        partition: &Partition,
    ) -> Result<Watch<bool>> {
        let entry = self.local.config.entry(ConfigKey::mesh(partition)?).await?;
        Ok(entry.map(|entry| {
            entry
                .as_ref()
                .and_then(ConfigEntry::as_mesh)
                .is_some_and(|mesh| mesh.peers_through_gateways())
        }))
    }

    /// Watches the result of `compute` on the partition's gateways and its gateway networks config
    /// entry. A tunnel that opens or closes does not cause another computation.
    async fn map_gateways<T: PartialEq + Send + Sync + 'static>(
        &self,
        partition: &Partition,
        compute: impl Fn(&[Arc<Instance>], Option<&GatewayNetworks>) -> T + Send + 'static,
    ) -> Result<Watch<T>> {
        let registered = self.local.catalog.gateways(partition.clone());
        let shared = self
            .gateways
            .get_or_open(partition.clone(), registered, |gateways| {
                gateways.map(|gateways| gateways.iter().map(without_tunnels).collect())
            });
        let shared = shared.await?;
        let gateways = Watch::clone(&shared).attach(shared);
        self.combine_with_networks(partition, &gateways, compute)
            .await
    }

    /// Watches the result of `compute` on `gateways` and the partition's gateway networks config entry.
    pub(super) async fn combine_with_networks<T: PartialEq + Send + Sync + 'static>(
        &self,
        partition: &Partition,
        gateways: &Watch<Instances>,
        compute: impl Fn(&[Arc<Instance>], Option<&GatewayNetworks>) -> T + Send + 'static,
    ) -> Result<Watch<T>> {
        let networks = self
            .local
            .config
            .entry(ConfigKey::singleton(
                ConfigKind::GatewayNetworks,
                partition,
            )?)
            .await?;
        Ok(gateways.combine(&networks, move |gateways, entry| {
            compute(gateways, entry.as_ref().and_then(ConfigEntry::as_networks))
        }))
    }
}

/// Returns `gateway` without the parts that change when it registers again to report its tunnels.
fn without_tunnels(gateway: &Arc<Instance>) -> Arc<Instance> {
    let mut gateway = Instance::clone(gateway);
    TunnelReport::remove_from(&mut gateway);
    for check in &mut gateway.checks {
        check.notes.clear();
        check.output.clear();
    }
    Arc::new(gateway)
}

impl Drop for PendingRouteGuard<'_> {
    fn drop(&mut self) {
        let Some(route) = &self.route else {
            return;
        };
        self.context.pending_routes.update(|routes| {
            let position = routes.iter().position(|other| other == route)?;
            let mut routes = routes.clone();
            routes.remove(position);
            Some(routes)
        });
    }
}
