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
pub(crate) struct Refusals(Arc<Publisher<ById>>);

type ById = BTreeMap<u64, (AffectedProxies, TokenStatus)>;

impl Refusals {
    /// The worst standing among the watches that `service` depends on. A gateway has a `partition` alone.
    pub(crate) fn standing_of(
        &self,
        partition: &Partition,
        service: Option<&ServiceKey>,
    ) -> Watch<TokenStatus> {
        let partition = AffectedProxies::Partition(partition.clone());
        let service = service.cloned().map(AffectedProxies::Service);
        let own = [Some(AffectedProxies::All), Some(partition), service];
        self.0.watch().map(move |all| {
            let relevant = all
                .values()
                .filter(|(dependents, _)| own.iter().flatten().any(|it| it == dependents));
            relevant
                .map(|(_, standing)| *standing)
                .max()
                .unwrap_or_default()
        })
    }

    /// Records that a watch is refused, until the result is dropped.
    pub(crate) fn record(&self, dependents: AffectedProxies, parent: &Lifecycle) -> RefusedWatch {
        let id = fastrand::u64(..);
        self.edit(|all| _ = all.insert(id, (dependents, TokenStatus::Refused)));
        let (timer, owner) = Lifecycle::new(Some(parent));
        let refusals = self.clone();
        timer.spawn(async move {
            tokio::time::sleep(GRACE_PERIOD).await;
            refusals.edit(|all| {
                _ = all
                    .entry(id)
                    .and_modify(|(_, standing)| *standing = TokenStatus::LockedOut)
            });
        });
        RefusedWatch {
            refusals: self.clone(),
            id,
            _timer: owner,
        }
    }

    fn edit(&self, edit: impl FnOnce(&mut ById)) {
        self.0.update(|all| {
            let mut all = all.clone();
            edit(&mut all);
            Some(all)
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
pub(crate) struct RefusedWatch {
    refusals: Refusals,
    id: u64,
    _timer: StopOnDrop,
}

impl Drop for RefusedWatch {
    fn drop(&mut self) {
        self.refusals.edit(|all| _ = all.remove(&self.id));
    }
}
