//! Peering streams that go through gateways, as the `mesh` entry can ask.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    engine::{Engine, StoredPeerings},
    record::{Contact, PeeringKey, Stage},
};
use crate::{
    base::{BoxFuture, error::Result, watch::Watch},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, HostPort, Instance, Partition,
        address::Reach,
        config::networks::GatewayNetworks,
        gateway::{as_told_to, inside_address},
        sni,
    },
};

/// Where a gateway learns which peering ports it relays to.
pub(crate) trait Streams: Send + Sync {
    /// Empty unless `partition` peers through gateways.
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>>;
}

/// A peering port: this cluster's own, or that of a cluster which it dials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct StreamRoute {
    pub(crate) server_name: String,
    #[serde(default)]
    pub(crate) addresses: Vec<HostPort>,
    pub(crate) is_own: bool,
    over_loopback: bool,
}

/// Lets gateways relay to a token's cluster while the token is being exchanged, before anything is stored.
pub(super) struct Exchanging<'a>(&'a Engine, Option<(PeeringKey, StreamRoute)>);

impl StreamRoute {
    pub(crate) fn reach(&self) -> Reach {
        if self.is_own { Reach::Local } else { Reach::of_peer(self.over_loopback) }
    }

    /// `None` unless the name is a peering port's: the peer chose it, and must not take another route's.
    fn to(contact: &Contact, over_loopback: bool) -> Option<Self> {
        sni::peering_trust_domain(&contact.server_name)?;
        let Contact { server_name, addresses, .. } = contact.clone();
        Some(Self { server_name, addresses, is_own: false, over_loopback })
    }
}

impl Streams for StoredPeerings {
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>> {
        Box::pin(async move {
            let Engine { local, table, exchanging, .. } = &*self.0;
            let (datacenter, loopback) = (local.datacenter.clone(), local.loopback.clone());
            let own = local.roots.combine(&local.addresses, move |roots, addresses| StreamRoute {
                server_name: sni::peering(&datacenter, roots.trust_domain()),
                addresses: if addresses.is_empty() {
                    Vec::from_iter(loopback.clone())
                } else {
                    addresses.clone()
                },
                is_own: true,
                over_loopback: false,
            });
            let (enabled, exchanging) = (self.0.uses_gateways(&partition).await?, exchanging.watch());
            let (statuses, held) = (
                table.watch_statuses(&partition),
                (table.clone(), own.clone(), enabled.clone(), exchanging.clone()),
            );
            Ok(Watch::derive(&[&own, &enabled, &exchanging, &statuses], move || {
                let (table, own, enabled, exchanging) = &held;
                if !*enabled.get() {
                    return Vec::new();
                }
                let mut stored = table.collect_all(|key, row| {
                    let is_dialed = key.partition == partition && row.record.stage != Stage::Terminated;
                    let contact = row.record.contact().filter(|_| is_dialed)?;
                    let route = StreamRoute::to(contact, row.record.over_loopback)?;
                    let seniority = (row.record.stage != Stage::Live, row.create_index());
                    Some((seniority, key.clone(), route))
                });
                stored.sort_by_key(|(seniority, ..)| *seniority);
                let stored = stored.into_iter().map(|(_, key, route)| (key, route));
                let exchanging = exchanging.get();
                let pending = exchanging.iter().filter(|(key, _)| key.partition == partition).cloned();
                let mut routes = vec![StreamRoute::clone(&own.get())];
                routes.extend(of_first_holders(stored.chain(pending)));
                routes
            }))
        })
    }
}

impl Engine {
    /// The gateways of `key`'s partition, as that peer is to know them.
    pub(super) async fn gateways_for(&self, key: &PeeringKey) -> Result<Watch<Vec<Arc<Instance>>>> {
        let peer = key.name.clone();
        self.map_gateways(&key.partition, move |gateways, networks| as_told_to(&peer, gateways, networks))
            .await
    }

    /// Where the peer `key` is to dial us, and whether those are gateways.
    pub(super) async fn addresses_for(&self, key: &PeeringKey) -> Result<Watch<(Vec<HostPort>, bool)>> {
        let through_gateways = self.uses_gateways(&key.partition).await?.combine(
            &self.gateways_for(key).await?,
            |enabled, gateways| {
                let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
                enabled.then(|| Vec::from_iter(healthy.filter_map(|gateway| gateway.wan_address().ok())))
            },
        );
        Ok(through_gateways.combine(&self.local.addresses, |gateways, own| {
            (gateways.as_ref().unwrap_or(own).clone(), gateways.is_some())
        }))
    }

    /// The gateways that `partition` dials its peers through. None if that cannot be found out just now.
    pub(super) async fn first_hops(&self, partition: &Partition) -> Vec<HostPort> {
        if !self.uses_gateways(partition).await.is_ok_and(|enabled| *enabled.get()) {
            return Vec::new();
        }
        let hops = self.map_gateways(partition, |gateways, networks| {
            let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
            Vec::from_iter(healthy.filter_map(|gateway| inside_address(gateway, networks)))
        });
        hops.await.map(|hops| Vec::clone(&hops.get())).unwrap_or_default()
    }

    pub(super) fn begin_exchange(&self, key: &PeeringKey, contact: &Contact) -> Exchanging<'_> {
        // An operator has handed us these addresses, so they may be loopback.
        let route = StreamRoute::to(contact, true).map(|route| (key.clone(), route));
        self.exchanging.update(|all| Some([all.as_slice(), std::slice::from_ref(route.as_ref()?)].concat()));
        Exchanging(self, route)
    }

    async fn uses_gateways(&self, partition: &Partition) -> Result<Watch<bool>> {
        let entry = self.local.config.entry(ConfigKey::mesh(partition)?).await?;
        Ok(entry.map(|entry| {
            entry.as_ref().and_then(ConfigEntry::as_mesh).is_some_and(|it| it.peers_through_gateways())
        }))
    }

    async fn map_gateways<T: PartialEq + Send + Sync + 'static>(
        &self,
        partition: &Partition,
        compute: impl Fn(&[Arc<Instance>], Option<&GatewayNetworks>) -> T + Send + 'static,
    ) -> Result<Watch<T>> {
        let networks =
            self.local.config.entry(ConfigKey::only(ConfigKind::GatewayNetworks, partition)?).await?;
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

/// Gives each TLS server name to the first peering that claims it. A peer chooses the name in its token, and could
/// otherwise divert another peer's streams to its own addresses by repeating that peer's name.
fn of_first_holders(
    claims: impl Iterator<Item = (PeeringKey, StreamRoute)>,
) -> impl Iterator<Item = StreamRoute> {
    let mut holders = HashMap::new();
    claims.filter_map(move |(key, route)| {
        let holder = holders.entry(route.server_name.to_ascii_lowercase()).or_insert_with(|| key.clone());
        (*holder == key).then_some(route)
    })
}

impl Drop for Exchanging<'_> {
    fn drop(&mut self) {
        self.0.exchanging.update(|all| {
            let position = all.iter().position(|other| Some(other) == self.1.as_ref())?;
            Some([&all[..position], &all[position + 1..]].concat())
        });
    }
}
