//! Keeps a connection to one member, and keeps finding out whether it can serve.
//!
//! Callers drop their calls when they like, so fail-over rests on these probes and not on calls timing out.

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
/// A member that takes this long over a probe gets no more calls.
const SLOW_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long the fault may be the connection's, and another is tried.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Lets the first endpoint be the one that is used, if all are well.
const FIRST_ENDPOINT_HEAD_START: Duration = Duration::from_millis(200);

pub(super) struct Monitor {
    pub(super) index: usize,
    pub(super) endpoint: EtcdEndpoint,
    pub(super) members: Arc<EtcdMembers>,
    pub(super) keys: Keys,
    pub(super) tasks: Lifecycle,
}

impl Monitor {
    pub(super) async fn run(self) {
        if self.index > 0 {
            sleep(FIRST_ENDPOINT_HEAD_START).await;
        }
        // The delays stay short, because a member gets no calls until it has passed a probe.
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
        loop {
            let connecting = EtcdConnection::open(&self.endpoint, &self.tasks);
            let fault = match clock::within(RECONNECT_TIMEOUT, "connecting", connecting).await {
                Ok(connection) => self.keep_probing(Arc::new(connection), &mut backoff).await,
                Err(error) => error,
            };
            self.members.report(self.index, None, Err(fault));
            backoff.wait().await;
        }
    }

    /// Returns why the connection was given up.
    async fn keep_probing(&self, connection: Arc<EtcdConnection>, backoff: &mut Backoff) -> Error {
        let report = |health| self.members.report(self.index, Some(&connection), health);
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
                    // After a failover, probe at once: the first member to pass becomes active.
                    _ = timeout(PROBE_INTERVAL, self.members.wait_for_failover()).await;
                } else {
                    backoff.wait().await;
                }
            };
            tokio::select! {
                biased;
                () = connection.broken() => {
                    let broken = || error!(Unavailable, "the connection broke");
                    return health.err().unwrap_or_else(broken);
                }
                () = pause => {}
            }
        }
    }
}
