//! Keeps a connection to one etcd member open, and probes the member's health continuously.
//!
//! Requests go to one member at a time, the *active* member. Callers may cancel their requests at
//! any time, so failover to another member relies on these probes rather than on requests timing
//! out.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    connection::{Channel, EtcdConnection, EtcdEndpoint},
    failure::EtcdFailure,
    keys::Keys,
    members::EtcdMembers,
};
use crate::runtime::{
    backoff::Backoff,
    clock,
    error::{Error, error},
    lifecycle::Lifecycle,
};

const PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// A member that takes longer than this to respond to a probe gets no requests until it has passed
/// a probe again.
const SLOW_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The time limit for connecting, and for a probe. If a probe exceeds this limit, the connection
/// itself may be at fault, so the monitor opens a new connection.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The monitors of all endpoints but the first start this much later, so that the first endpoint
/// becomes the active member if it is healthy.
const FIRST_ENDPOINT_HEAD_START: Duration = Duration::from_millis(200);

/// The background task that connects to one member and probes it.
pub(super) struct Monitor {
    /// The member's position in the list of endpoints.
    pub(super) index: usize,
    pub(super) endpoint: EtcdEndpoint,
    pub(super) members: Arc<EtcdMembers>,
    pub(super) keys: Keys,
    pub(super) tasks: Lifecycle,
}

impl Monitor {
    /// Connects, probes until the connection fails, and reconnects. Never returns.
    pub(super) async fn run(self) {
        if self.index > 0 {
            sleep(FIRST_ENDPOINT_HEAD_START).await;
        }
        // The delays stay short, because a member gets no requests until it has passed a probe.
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
        loop {
            let connecting = EtcdConnection::open(&self.endpoint, &self.tasks);
            let fault = match clock::with_timeout(RECONNECT_TIMEOUT, "connecting", connecting).await
            {
                Ok(connection) => self.keep_probing(Arc::new(connection), &mut backoff).await,
                Err(error) => error,
            };
            self.members.report_health(self.index, None, Err(fault));
            backoff.wait().await;
        }
    }

    /// Probes the member and reports each result, which on success is the ID of its etcd cluster.
    /// Returns once the connection is unusable, with the error that says why.
    async fn keep_probing(&self, connection: Arc<EtcdConnection>, backoff: &mut Backoff) -> Error {
        let report = |health| {
            self.members
                .report_health(self.index, Some(&connection), health)
        };
        let read = |channel: Channel| channel.range(self.keys.read_marker());
        let no_response = |time| error!(Unavailable, "it has not answered for {time:?}");
        loop {
            let mut probe = pin!(timeout(RECONNECT_TIMEOUT, connection.send(&read)));
            let response = match timeout(SLOW_PROBE_TIMEOUT, &mut probe).await {
                Ok(response) => response,
                Err(_) => {
                    report(Err(no_response(SLOW_PROBE_TIMEOUT)));
                    probe.await
                }
            };
            let Ok(response) = response else {
                return no_response(RECONNECT_TIMEOUT);
            };
            let health = response
                .map(|reply| reply.header.map_or(0, |header| header.cluster_id))
                .map_err(EtcdFailure::into_error);
            report(health.clone());
            let pause = async {
                if health.is_ok() {
                    backoff.reset();
                    // After a failover, probe at once: the first member to pass a probe becomes
                    // active.
                    _ = timeout(PROBE_INTERVAL, self.members.wait_for_failover()).await;
                } else {
                    backoff.wait().await;
                }
            };
            tokio::select! {
                biased;
                () = connection.wait_until_broken() => {
                    let broken = || error!(Unavailable, "the connection broke");
                    return health.err().unwrap_or_else(broken);
                }
                () = pause => {}
            }
        }
    }
}
