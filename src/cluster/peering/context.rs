//! What all peering streams of a cluster share.

use std::{sync::Arc, time::Duration};

use super::state::{
    feeds::ServiceFeeds,
    import_table::ImportTable,
    record::{DialerConfig, PeeringKey, PeeringRecord, PeeringRole},
    table::PeeringTable,
};
use crate::{
    cluster::{election::Election, store::writer::Writer},
    mesh::dialer::Dialer,
    model::{Datacenter, HostPort, Partition, PeerName, TrustDomain, sni},
    parts::{catalog::Catalog, config::Config, exports::Exports, peering_streams::StreamRoute},
    runtime::{
        error::Result,
        lifecycle::Lifecycle,
        limits::Limits,
        watch::{Publisher, Watch},
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// What peering needs of the cluster that it runs in.
pub(crate) struct LocalParts {
    pub(crate) datacenter: Datacenter,
    /// Where peers reach the servers' peering ports.
    pub(crate) addresses: Watch<Vec<HostPort>>,
    /// Where this machine does, if that listens on every interface.
    pub(crate) loopback_address: Option<HostPort>,
    pub(crate) dialer: Dialer,
    pub(crate) roots: Watch<TrustBundle>,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) limits: Limits,
    pub(crate) import_expiry: Option<Duration>,
}

pub(crate) struct PeeringContext {
    pub(super) local: LocalParts,
    pub(super) election: Arc<Election>,
    pub(super) table: Arc<PeeringTable>,
    pub(super) imports: Arc<ImportTable>,
    pub(super) feeds: ServiceFeeds,
    pub(super) pending_routes: Publisher<Vec<(PeeringKey, StreamRoute)>>,
    pub(super) lifecycle: Lifecycle,
}

/// What a token and a claim on a trust domain can clash with.
pub(super) enum IdentityOwner {
    ThisPartition,
    Peering(PeerName),
}

impl PeeringContext {
    /// Who, other than `claimer`, already answers for these identities.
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
        let other = self.table.find(|key, row| {
            key != claimant
                && key.partition == claimant.partition
                && row.bundle.as_ref().is_some_and(has_same_identity)
        });
        other.map(|key| IdentityOwner::Peering(key.name))
    }

    /// Whether the other end of `record` is this very cluster's `partition`, and not someone who says so.
    pub(super) fn is_peered_with_own_partition(
        &self,
        record: &PeeringRecord,
        partition: &Partition,
    ) -> bool {
        match &record.role {
            // `establish` has seen to it that only our own roots could vouch for that name.
            PeeringRole::Dialer(config) => self.is_own_server_name(&config.server_name),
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

    pub(crate) fn is_own_server_name(&self, server_name: &str) -> bool {
        sni::peering_trust_domain(server_name).as_ref()
            == Some(self.local.roots.get().trust_domain())
    }
}

pub(super) fn clear_imports(writer: &mut Writer<'_>, key: &PeeringKey) -> Result<()> {
    writer.clear(&key.import_prefix());
    writer.delete(&key.store_key("list"))
}
