//! [`PeeringContext`], the state that all of a cluster's peering streams and operations share.

use std::{sync::Arc, time::Duration};

use super::state::{
    feeds::ServiceFeeds,
    import_table::ImportTable,
    record::{DialerConfig, PeeringKey, PeeringRecord, PeeringRole},
    table::PeeringTable,
};
use crate::{
    cluster::{election::Election, store::writer::Writer},
    mesh::{dialer::Dialer, effective_exports::EffectiveExports},
    model::{Datacenter, HostPort, Partition, PeerName, TrustDomain, instance::Instances, sni},
    parts::{catalog::Catalog, config::Config, peering_streams::StreamRoute},
    runtime::{
        error::Result,
        lifecycle::Lifecycle,
        limits::Limits,
        watch::{Publisher, Watch},
        weak_cache::WeakCache,
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// The parts and settings of the local cluster that peering depends on.
pub(crate) struct LocalParts {
    pub(crate) datacenter: Datacenter,
    /// The addresses at which peers reach the peering ports of this cluster's servers.
    pub(crate) addresses: Watch<Vec<HostPort>>,
    /// The loopback address of this server's peering port. The mesh gateways relay to this address
    /// when `addresses` is empty, which happens when the port listens on every interface.
    pub(crate) loopback_address: Option<HostPort>,
    /// Opens outbound TCP connections. It is unrelated to the dialer role of a peering.
    pub(crate) dialer: Dialer,
    pub(crate) roots: Watch<TrustBundle>,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) exports: Arc<EffectiveExports>,
    pub(crate) limits: Limits,
    /// How long a peer may be silent before its imported services are deleted. `None` keeps them
    /// indefinitely.
    pub(crate) import_expiry: Option<Duration>,
}

/// The state that all of a cluster's peering streams and operations share. Further methods are in
/// `gateways.rs`, `service.rs` and `trust_domains.rs`.
pub(crate) struct PeeringContext {
    pub(super) local: LocalParts,
    pub(super) election: Arc<Election>,
    pub(super) table: Arc<PeeringTable>,
    pub(super) imports: Arc<ImportTable>,
    pub(super) feeds: ServiceFeeds,
    /// The gateways of each partition, without their tunnels. All of its streams share the watch.
    pub(super) gateways: WeakCache<Partition, Watch<Instances>>,
    /// The gateway routes for peerings whose secret exchange is in progress. Those peerings have no
    /// stored record yet to derive a route from.
    pub(super) pending_routes: Publisher<Vec<(PeeringKey, StreamRoute)>>,
    /// Notified to make the dialers that are backing off try again at once.
    pub(super) redial_requests: tokio::sync::watch::Sender<()>,
    pub(super) lifecycle: Lifecycle,
}

/// Who already owns the SPIFFE identities of one partition in one trust domain, when a peering
/// claims those identities for its peer.
pub(super) enum IdentityOwner {
    /// The local partition of the peering that claims the identities.
    ThisPartition,
    /// The peer of another peering in that local partition.
    Peering(PeerName),
}

impl PeeringContext {
    /// Returns who, other than the peering `claimant`, already owns the identities of `partition`
    /// in `trust_domain`. A peer that was allowed to claim them too could impersonate their owner.
    pub(super) fn identity_owner(
        &self,
        trust_domain: &TrustDomain,
        partition: &Partition,
        claimant: &PeeringKey,
    ) -> Option<IdentityOwner> {
        let is_own_domain = self.local.roots.get().trust_domain() == trust_domain;
        if is_own_domain && *partition == claimant.partition {
            return Some(IdentityOwner::ThisPartition);
        }
        let has_same_identity = |peer: &PeerBundle| {
            peer.bundle.trust_domain() == trust_domain && peer.exported_partition == *partition
        };
        let owner_key = self.table.find(|key, row| {
            key != claimant
                && key.partition == claimant.partition
                && row.bundle.as_ref().is_some_and(has_same_identity)
        });
        owner_key.map(|key| IdentityOwner::Peering(key.name))
    }

    /// Returns whether another peering of the claimant's partition has the trust domain of `bundle`,
    /// but another ID mapping. The claimant could then map the other peer's IDs to its own partition.
    pub(super) fn has_conflicting_mapping(
        &self,
        bundle: &TrustBundle,
        claimant: &PeeringKey,
    ) -> bool {
        let conflicts = |peer: &PeerBundle| {
            peer.bundle.trust_domain() == bundle.trust_domain()
                && peer.bundle.id_mapping() != bundle.id_mapping()
        };
        let other = self.table.find(|key, row| {
            key != claimant
                && key.partition == claimant.partition
                && row.bundle.as_ref().is_some_and(conflicts)
        });
        other.is_some()
    }

    /// Returns whether the other end of `record` really is `partition` of this same cluster, rather
    /// than another cluster that claims our trust domain.
    pub(super) fn is_peered_with_own_partition(
        &self,
        record: &PeeringRecord,
        partition: &Partition,
    ) -> bool {
        match &record.role {
            // `establish` accepts a token with our own server name only if the token's roots are
            // ours. TLS verifies the acceptor against those roots, so the acceptor is this cluster.
            PeeringRole::Dialer(config) => self.is_own_server_name(&config.server_name),
            // The dialer is this cluster if a dialing peering in `partition` holds the stream
            // secret that `record` accepts.
            PeeringRole::Acceptor(secrets) => {
                let has_active_secret = |config: &DialerConfig| {
                    self.is_own_server_name(&config.server_name)
                        && secrets.is_active(&config.secret)
                };
                self.table
                    .find(|key, row| {
                        key.partition == *partition
                            && row.record.dialer_config().is_some_and(has_active_secret)
                    })
                    .is_some()
            }
        }
    }

    /// Returns whether `server_name` is the TLS server name of a peering port in this cluster's
    /// trust domain.
    pub(crate) fn is_own_server_name(&self, server_name: &str) -> bool {
        sni::peering_trust_domain(server_name).as_ref()
            == Some(self.local.roots.get().trust_domain())
    }
}

/// Deletes the services imported from the peering `key`, and the stored list of their names.
pub(super) fn clear_imports(writer: &mut Writer<'_>, key: &PeeringKey) -> Result<()> {
    writer.delete_prefix(&key.import_prefix());
    writer.delete(&key.store_key("list"))
}
