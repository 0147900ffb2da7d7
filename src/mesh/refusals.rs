//! Tracks the watches that the control plane no longer serves because it refuses this process's ACL
//! token.
//!
//! During an outage, a proxy (here, any workload or gateway) keeps working with its last copy of
//! the control plane's data. A refusal is different, because it may be permanent: the proxy would
//! never receive a new intention that denies a caller. So the proxy becomes unready at once, and
//! rejects all callers after a grace period.
//!
//! A backend reports a refusal on the watch's publisher, and the refusal travels with the watch
//! through any part that wraps the backend. [`monitored`](super::monitored) passes the watches that
//! control access to [`Refusals::monitor`].

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::timeout_at;

use crate::{
    model::{Partition, ServiceKey},
    runtime::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
        watch::{Publisher, RefusedSince, Watch},
    },
};

/// How long callers are still accepted after a refusal, so that a token file can be replaced
/// without failing any request.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// The proxies whose access decisions depend on a watch.
#[derive(Clone, PartialEq)]
pub(super) enum AffectedProxies {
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

/// The refusals that are currently in force. The built-in parts never cause any.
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

    /// Returns `watch`, and records its refusals against the `affected` proxies for as long as the
    /// returned handle, or anything that is derived from the handle, is in use.
    pub(super) fn monitor<T: Send + Sync + 'static>(
        &self,
        watch: Watch<T>,
        affected: AffectedProxies,
        parent: &Lifecycle,
    ) -> Watch<T> {
        let Some(refused_since) = watch.refused_since() else {
            return watch;
        };
        let mut recorder = RefusalRecorder {
            refusals: self.clone(),
            id: fastrand::u64(..),
            affected,
            status: TokenStatus::Accepted,
        };
        // A watch can be refused already when it is opened, if it shares a source with an older
        // watch. Record that now, so that the proxy cannot accept a caller before the task runs.
        recorder.record(TokenStatus::after(*refused_since.get()));
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(parent));
        lifecycle.spawn(recorder.follow(refused_since));
        watch.attach(stop_on_drop)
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
    /// Returns the current status of a token that has been refused since `refused_since`.
    fn after(refused_since: RefusedSince) -> Self {
        match refused_since {
            None => Self::Accepted,
            Some(since) if since.elapsed() < GRACE_PERIOD => Self::Refused,
            Some(_) => Self::LockedOut,
        }
    }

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

/// Keeps the entry of one watch in [`Refusals`], and removes the entry when dropped.
struct RefusalRecorder {
    refusals: Refusals,
    id: u64,
    affected: AffectedProxies,
    status: TokenStatus,
}

impl RefusalRecorder {
    async fn follow(mut self, mut refused_since: Watch<RefusedSince>) {
        loop {
            let since = *refused_since.wait_for(|_| true).await;
            self.record(TokenStatus::after(since));
            match since.filter(|_| self.status == TokenStatus::Refused) {
                Some(since) => _ = timeout_at(since + GRACE_PERIOD, refused_since.changed()).await,
                None => _ = refused_since.changed().await,
            }
        }
    }

    fn record(&mut self, status: TokenStatus) {
        if std::mem::replace(&mut self.status, status) == status {
            return;
        }
        self.refusals.edit(|entries| {
            if status == TokenStatus::Accepted {
                entries.remove(&self.id);
            } else {
                let affected = self.affected.clone();
                entries.insert(self.id, RefusalEntry { affected, status });
            }
        });
    }
}

impl Drop for RefusalRecorder {
    fn drop(&mut self) {
        self.record(TokenStatus::Accepted);
    }
}
