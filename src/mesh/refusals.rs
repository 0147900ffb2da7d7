//! Tracks the watches that the control plane no longer serves because it refuses this process's ACL
//! token.
//!
//! During an outage, a proxy (here, any workload or gateway) keeps working with its last copy of
//! the control plane's data. A refusal is different, because it may be permanent: the proxy would
//! never receive a new intention that denies a caller. So the proxy becomes unready at once, and
//! rejects all callers after a grace period.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    model::{Partition, ServiceKey},
    runtime::{
        error::{Result, ensure},
        lifecycle::{Lifecycle, StopOnDrop},
        watch::{Publisher, Watch},
    },
};

/// How long callers are still accepted after a refusal, so that a token file can be replaced
/// without failing any request.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// The proxies whose access decisions depend on a watch.
#[derive(Clone, PartialEq)]
pub(crate) enum AffectedProxies {
    /// Every workload and gateway. The watch of the roots is an example.
    All,
    /// The workloads and gateways of one partition. The watch of the partition's exports is an
    /// example.
    Partition(Partition),
    /// The workloads of one service. The watch of the service's intentions is an example.
    Service(ServiceKey),
}

/// Whether the control plane accepts the token of a workload or gateway. The variants are ordered
/// from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TokenStatus {
    /// The token has not been refused. The control plane may still be unreachable.
    #[default]
    Accepted,
    /// The token is refused, so the proxy is unready. It still accepts callers for the rest of the
    /// [`GRACE_PERIOD`].
    Refused,
    /// The grace period is over, and the proxy rejects every caller.
    LockedOut,
}

/// The refusals that are currently in force. An in-process cluster never has any.
#[derive(Clone)]
pub(crate) struct Refusals(Arc<Publisher<RefusalsById>>);

type RefusalsById = BTreeMap<u64, RefusalEntry>;

#[derive(Clone)]
struct RefusalEntry {
    affected: AffectedProxies,
    status: TokenStatus,
}

impl Refusals {
    /// Watches the worst status among the watches that a proxy depends on. `service` is `None` for
    /// a gateway.
    pub(crate) fn watch_status(
        &self,
        partition: &Partition,
        service: Option<&ServiceKey>,
    ) -> Watch<TokenStatus> {
        let partition = AffectedProxies::Partition(partition.clone());
        let service = service.cloned().map(AffectedProxies::Service);
        let proxy_groups = [Some(AffectedProxies::All), Some(partition), service];
        self.0.watch().map(move |entries| {
            entries
                .values()
                .filter(|entry| {
                    proxy_groups
                        .iter()
                        .flatten()
                        .any(|group| *group == entry.affected)
                })
                .map(|entry| entry.status)
                .max()
                .unwrap_or_default()
        })
    }

    /// Records that the control plane refuses a watch that the `affected` proxies depend on, and
    /// starts the grace period. The refusal lasts until the returned guard is dropped.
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
    /// Fails if the proxy must reject every caller.
    pub(crate) fn ensure_not_locked_out(self) -> Result<()> {
        ensure!(
            self != Self::LockedOut,
            Unavailable,
            "the control plane refuses this proxy's token, so the proxy rejects all callers"
        );
        Ok(())
    }
}

/// Removes its entry from [`Refusals`] when dropped.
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
