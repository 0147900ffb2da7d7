//! The limit on the number of open connections.

use std::{
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    error::{Result, error},
    limits::Limits,
    log,
    quota::{Hold, MaxShare, Quota, Share},
};

/// Enforces `Limits::max_connections` for a listener by handing out [`ConnectionPermit`]s.
pub(crate) struct Capacity {
    quota: Quota,
    /// The share of all the clients that cannot be told apart.
    anonymous: Share,
    /// Names the kind of listener in log lines.
    port_kind: &'static str,
    shed: ShedCounter,
}

/// A slot for one open connection. Dropping the permit frees the slot.
pub(crate) struct ConnectionPermit {
    _hold: Hold,
}

/// Counts the connections that were shed, which means rejected or closed to stay within the limit.
/// All the listeners of one workload, proxy or server share a counter.
#[derive(Clone, Default)]
pub(crate) struct ShedCounter(Arc<AtomicU64>);

impl Capacity {
    pub(crate) fn new(port_kind: &'static str, limits: &Limits, shed: &ShedCounter) -> Self {
        let quota = Quota::new(limits.max_connections, MaxShare::Most);
        Self {
            anonymous: quota.share((), ()),
            quota,
            port_kind,
            shed: shed.clone(),
        }
    }

    /// Returns the number of permits that are in use.
    pub(crate) fn in_use(&self) -> usize {
        self.quota.used()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.in_use() >= self.quota.limit()
    }

    /// Returns a permit for one connection from an unknown client. If the limit is reached, counts
    /// the connection as shed and fails.
    pub(crate) fn try_acquire(&self) -> Result<ConnectionPermit> {
        self.permit_or_shed(self.anonymous.take_any_free())
    }

    /// Works as [`try_acquire`](Self::try_acquire) does, for a connection from `member` of `group`.
    /// It also fails if that caller has used up its [share](Quota) of the limit.
    pub(crate) fn try_acquire_for(
        &self,
        group: impl Hash,
        member: impl Hash,
    ) -> Result<ConnectionPermit> {
        self.permit_or_shed(self.quota.share(group, member).try_take())
    }

    fn permit_or_shed(&self, hold: Option<Hold>) -> Result<ConnectionPermit> {
        if let Some(hold) = hold {
            return Ok(ConnectionPermit { _hold: hold });
        }
        self.count_shed();
        let part = if self.is_full() {
            ""
        } else {
            "the caller's share of "
        };
        let limit = self.quota.limit();
        Err(error!(
            Unavailable,
            "{part}max_connections ({limit}) is reached"
        ))
    }

    /// Counts and logs one connection that was rejected or closed because of the limit.
    pub(crate) fn count_shed(&self) {
        let shed = self.shed.0.fetch_add(1, Relaxed) + 1;
        log::limited!(
            warn,
            port = self.port_kind,
            limit = self.quota.limit(),
            shed,
            "connections are being closed to stay within max_connections"
        );
    }
}

impl ShedCounter {
    pub(crate) fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
