//! Peering streams that go through gateways, as the `mesh` entry can ask.

use std::sync::Arc;

use super::{
    context::PeeringContext,
    state::record::{DialerConfig, PeeringKey},
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, HostPort, Instance, Partition,
        config::networks::GatewayNetworks,
        gateway::{as_told_to, inside_address},
        sni,
    },
    parts::peering_streams::StreamRoute,
    runtime::{error::Result, watch::Watch},
};

/// Lets gateways relay to a token's cluster while the token is being exchanged, before anything is stored.
pub(super) struct Exchanging<'a>(&'a PeeringContext, Option<(PeeringKey, StreamRoute)>);

impl StreamRoute {
    /// `None` unless the name is a peering port's: the peer chose it, and must not take another route's.
    pub(crate) fn to(contact: &DialerConfig, over_loopback: bool) -> Option<Self> {
        sni::peering_trust_domain(&contact.server_name)?;
        let DialerConfig {
            server_name,
            addresses,
            ..
        } = contact.clone();
        Some(Self {
            server_name,
            addresses,
            is_own: false,
            over_loopback,
        })
    }
}

impl PeeringContext {
    /// The gateways of `key`'s partition, as that peer is to know them.
    pub(super) async fn gateways_for(&self, key: &PeeringKey) -> Result<Watch<Vec<Arc<Instance>>>> {
        let peer = key.name.clone();
        self.map_gateways(&key.partition, move |gateways, networks| {
            as_told_to(&peer, gateways, networks)
        })
        .await
    }

    /// Where the peer `key` is to dial us, and whether those are gateways.
    pub(super) async fn addresses_for(
        &self,
        key: &PeeringKey,
    ) -> Result<Watch<(Vec<HostPort>, bool)>> {
        let through_gateways = self.uses_gateways(&key.partition).await?.combine(
            &self.gateways_for(key).await?,
            |enabled, gateways| {
                let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
                enabled.then(|| {
                    Vec::from_iter(healthy.filter_map(|gateway| gateway.wan_address().ok()))
                })
            },
        );
        Ok(
            through_gateways.combine(&self.local.addresses, |gateways, own| {
                (gateways.as_ref().unwrap_or(own).clone(), gateways.is_some())
            }),
        )
    }

    /// The gateways that `partition` dials its peers through. None if that cannot be found out just now.
    pub(super) async fn first_hops(&self, partition: &Partition) -> Vec<HostPort> {
        if !self
            .uses_gateways(partition)
            .await
            .is_ok_and(|enabled| *enabled.get())
        {
            return Vec::new();
        }
        let hops = self.map_gateways(partition, |gateways, networks| {
            let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
            Vec::from_iter(healthy.filter_map(|gateway| inside_address(gateway, networks)))
        });
        hops.await
            .map(|hops| Vec::clone(&hops.get()))
            .unwrap_or_default()
    }

    pub(super) fn begin_exchange(
        &self,
        key: &PeeringKey,
        contact: &DialerConfig,
    ) -> Exchanging<'_> {
        // An operator has handed us these addresses, so they may be loopback.
        let route = StreamRoute::to(contact, true).map(|route| (key.clone(), route));
        self.exchanging
            .update(|all| Some([all.as_slice(), std::slice::from_ref(route.as_ref()?)].concat()));
        Exchanging(self, route)
    }

    pub(crate) async fn uses_gateways(&self, partition: &Partition) -> Result<Watch<bool>> {
        let entry = self.local.config.entry(ConfigKey::mesh(partition)?).await?;
        Ok(entry.map(|entry| {
            entry
                .as_ref()
                .and_then(ConfigEntry::as_mesh)
                .is_some_and(|it| it.peers_through_gateways())
        }))
    }

    async fn map_gateways<T: PartialEq + Send + Sync + 'static>(
        &self,
        partition: &Partition,
        compute: impl Fn(&[Arc<Instance>], Option<&GatewayNetworks>) -> T + Send + 'static,
    ) -> Result<Watch<T>> {
        let networks = self
            .local
            .config
            .entry(ConfigKey::only(ConfigKind::GatewayNetworks, partition)?)
            .await?;
        Ok(self
            .local
            .catalog
            .gateways(partition.clone())
            .await?
            .combine(&networks, move |gateways, entry| {
                compute(gateways, entry.as_ref().and_then(ConfigEntry::as_networks))
            }))
    }
}

impl Drop for Exchanging<'_> {
    fn drop(&mut self) {
        self.0.exchanging.update(|all| {
            let position = all
                .iter()
                .position(|other| Some(other) == self.1.as_ref())?;
            Some([&all[..position], &all[position + 1..]].concat())
        });
    }
}
