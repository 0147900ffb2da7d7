//! The budget for HTTP/2 streams, their buffered data and CPU time, which all the workloads and proxies
//! of one mesh share.

use std::{hash::Hash, sync::Arc};

use super::{
    limits::Limits,
    quota::{MaxShare, Quota, Share},
    round_robin::{Backlog, RoundRobin},
};

/// The part of `max_buffered_bytes` that large flow-control windows may fill.
const LARGE_WINDOW_DIVISOR: usize = 16;
/// The memory for copies of request bodies, as a part of `max_buffered_bytes`.
const REPLAY_DIVISOR: usize = 4;

/// The quotas from which callers' [`Account`]s draw.
pub(crate) struct Budget {
    streams: Quota,
    buffered_bytes: Quota,
    large_window_bytes: Quota,
    replay_bytes: Quota,
    pub(crate) cpu: Arc<RoundRobin>,
}

/// One caller's shares of a [`Budget`].
pub(crate) struct Account {
    /// The caller's requests that are in progress on HTTP/2 connections.
    pub(crate) streams: Share,
    /// The data that waits in this process for a reader. Beyond this share, streams are reset.
    pub(crate) buffered_bytes: Share,
    /// The part of that data which exceeds the smallest flow-control window. Beyond this share, the
    /// caller's windows shrink.
    pub(crate) large_window_bytes: Share,
    /// The copies of request bodies that are kept for retries. Beyond this share, none is kept.
    pub(crate) replay_bytes: Share,
    /// The caller's requests that have arrived, but wait for their turn to start.
    pub(crate) new_requests: Backlog,
}

impl Budget {
    /// Creates the budget for the traffic of other services.
    pub(crate) fn for_callers(limits: &Limits) -> Self {
        Self {
            streams: Quota::new(limits.max_streams, MaxShare::Most),
            buffered_bytes: Quota::new(limits.max_buffered_bytes, MaxShare::Third),
            ..Self::for_own_calls(limits)
        }
    }

    /// Creates the budget for the calls that a workload or a sidecar's application makes. It shrinks
    /// windows, but never refuses or resets a stream: an application may leave as many of its own
    /// responses unread as it likes.
    pub(crate) fn for_own_calls(limits: &Limits) -> Self {
        let large_window_bytes = limits.max_buffered_bytes / LARGE_WINDOW_DIVISOR;
        Self {
            streams: Quota::new(usize::MAX, MaxShare::Most),
            buffered_bytes: Quota::new(usize::MAX, MaxShare::Third),
            large_window_bytes: Quota::new(large_window_bytes, MaxShare::Third),
            replay_bytes: Quota::new(limits.max_buffered_bytes / REPLAY_DIVISOR, MaxShare::Third),
            cpu: Arc::default(),
        }
    }

    /// Returns the account of `member` in `group`. See [`Quota`] for those terms.
    pub(crate) fn account(&self, group: impl Hash, member: impl Hash) -> Arc<Account> {
        Arc::new(Account {
            streams: self.streams.share(&group, &member),
            buffered_bytes: self.buffered_bytes.share(&group, &member),
            large_window_bytes: self.large_window_bytes.share(&group, &member),
            replay_bytes: self.replay_bytes.share(&group, &member),
            new_requests: self.cpu.request_backlog(&group, &member),
        })
    }
}
