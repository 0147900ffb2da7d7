//! The watches that a control plane has stopped serving because it refuses our token.
//!
//! An outage leaves a proxy on its last view. A refusal must not: the proxy would never hear of a new deny.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    model::{Partition, ServiceKey},
    runtime::{
        error::{Result, ensure},
        lifecycle::{Lifecycle, StopOnDrop},
        watch::{Publisher, Watch},
    },
};

/// How long callers are still admitted after a refusal, so that replacing a token file costs no call.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Whose access decisions depend on a watch.
#[derive(Clone, PartialEq)]
pub(crate) enum AffectedProxies {
    /// Every workload and gateway, as with the roots.
    All,
    /// The workloads and gateways of one partition, as with its exports.
    Partition(Partition),
    /// The workloads of one service, as with its intentions.
    Service(ServiceKey),
}

/// How a workload or gateway stands with its control plane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TokenStatus {
    /// Its view is current, or the control plane is merely away.
    #[default]
    Good,
    /// It is refused, and so is unready. It admits callers for the rest of the [`GRACE_PERIOD`].
    Refused,
    /// It admits nobody.
    LockedOut,
}

/// The refusals that are in force. A mesh in this process never has any.
#[derive(Clone)]
pub(crate) struct Refusals(Arc<Publisher<RefusalsById>>);

type RefusalsById = BTreeMap<u64, RefusalEntry>;

#[derive(Clone)]
struct RefusalEntry {
    affected: AffectedProxies,
    status: TokenStatus,
}

impl Refusals {
    /// The worst standing among the watches that `service` depends on. A gateway has a `partition` alone.
    pub(crate) fn standing_of(
        &self,
        partition: &Partition,
        service: Option<&ServiceKey>,
    ) -> Watch<TokenStatus> {
        let partition = AffectedProxies::Partition(partition.clone());
        let service = service.cloned().map(AffectedProxies::Service);
        let groups = [Some(AffectedProxies::All), Some(partition), service];
        self.0.watch().map(move |entries| {
            entries
                .values()
                .filter(|entry| {
                    groups
                        .iter()
                        .flatten()
                        .any(|group| *group == entry.affected)
                })
                .map(|entry| entry.status)
                .max()
                .unwrap_or_default()
        })
    }

    /// Records that a watch is refused, until the result is dropped.
    pub(crate) fn record(&self, affected: AffectedProxies, parent: &Lifecycle) -> RefusalGuard {
        let id = fastrand::u64(..);
        let entry = RefusalEntry {
            affected,
            status: TokenStatus::Refused,
        };
        self.edit(|entries| _ = entries.insert(id, entry));
        let (timer, stop_timer) = Lifecycle::new(Some(parent));
        let refusals = self.clone();
        timer.spawn(async move {
            tokio::time::sleep(GRACE_PERIOD).await;
            refusals.edit(|entries| {
                if let Some(entry) = entries.get_mut(&id) {
                    entry.status = TokenStatus::LockedOut;
                }
            });
        });
        RefusalGuard {
            refusals: self.clone(),
            id,
            _timer: stop_timer,
        }
    }

    fn edit(&self, edit: impl FnOnce(&mut RefusalsById)) {
        self.0.update(|entries| {
            let mut entries = entries.clone();
            edit(&mut entries);
            Some(entries)
        });
    }
}

impl Default for Refusals {
    fn default() -> Self {
        Self(Arc::new(Publisher::new(BTreeMap::new())))
    }
}

impl TokenStatus {
    pub(crate) fn check_admits(self) -> Result<()> {
        ensure!(
            self != Self::LockedOut,
            Unavailable,
            "the control plane refuses this proxy's token, so it admits nobody"
        );
        Ok(())
    }
}

/// One entry of [`Refusals`].
pub(crate) struct RefusalGuard {
    refusals: Refusals,
    id: u64,
    _timer: StopOnDrop,
}

impl Drop for RefusalGuard {
    fn drop(&mut self) {
        self.refusals.edit(|entries| _ = entries.remove(&self.id));
    }
}
