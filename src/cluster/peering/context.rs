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
    pub(crate) loopback: Option<HostPort>,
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
    pub(super) servers: Arc<Election>,
    pub(super) table: Arc<PeeringTable>,
    pub(super) imports: Arc<ImportTable>,
    pub(super) feeds: ServiceFeeds,
    pub(super) exchanging: Publisher<Vec<(PeeringKey, StreamRoute)>>,
    pub(super) lifecycle: Lifecycle,
}

/// What a token and a claim on a trust domain can clash with.
pub(super) enum Claimant {
    ThisPartition,
    Peering(PeerName),
}

impl PeeringContext {
    /// Who, other than `claimer`, already answers for these identities.
    pub(super) fn claimant(
        &self,
        trust_domain: &TrustDomain,
        partition: &Partition,
        claimer: &PeeringKey,
    ) -> Option<Claimant> {
        if self.local.roots.get().trust_domain() == trust_domain && *partition == claimer.partition
        {
            return Some(Claimant::ThisPartition);
        }
        let holds = |peer: &PeerBundle| {
            peer.bundle.trust_domain() == trust_domain && peer.exported_partition == *partition
        };
        let other = self.table.find(|key, row| {
            key != claimer
                && key.partition == claimer.partition
                && row.bundle.as_ref().is_some_and(holds)
        });
        other.map(|key| Claimant::Peering(key.name))
    }

    /// Whether the other end of `record` is this very cluster's `partition`, and not someone who says so.
    pub(super) fn is_with_own(&self, record: &PeeringRecord, partition: &Partition) -> bool {
        match &record.role {
            // `establish` has seen to it that only our own roots could vouch for that name.
            PeeringRole::Dialer(contact) => self.is_own_name(&contact.server_name),
            PeeringRole::Acceptor(slots) => {
                let opened_it = |contact: &DialerConfig| {
                    self.is_own_name(&contact.server_name) && slots.is_active(&contact.secret)
                };
                self.table
                    .find(|key, row| {
                        key.partition == *partition && row.record.contact().is_some_and(opened_it)
                    })
                    .is_some()
            }
        }
    }

    pub(crate) fn is_own_name(&self, server_name: &str) -> bool {
        sni::peering_trust_domain(server_name).as_ref()
            == Some(self.local.roots.get().trust_domain())
    }
}

pub(super) fn clear_imports(writer: &mut Writer<'_>, key: &PeeringKey) -> Result<()> {
    writer.clear(&key.import_prefix());
    writer.delete(&key.stored("list"))
}
