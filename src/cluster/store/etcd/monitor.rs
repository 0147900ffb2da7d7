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

const PROBE_EVERY: Duration = Duration::from_millis(300);
/// A member that takes this long over a probe gets no more calls.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// After this long the fault may be the connection's, and another is tried.
const REDIAL_AFTER: Duration = Duration::from_secs(4);
/// Lets the first endpoint be the one that is used, if all are well.
const HEAD_START: Duration = Duration::from_millis(200);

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
            sleep(HEAD_START).await;
        }
        let mut failures = 0;
        loop {
            let opening = EtcdConnection::open(&self.endpoint, &self.tasks);
            let fault = match clock::within(REDIAL_AFTER, "connecting", opening).await {
                Ok(connection) => self.keep_probing(Arc::new(connection), &mut failures).await,
                Err(error) => error,
            };
            self.members.report(self.index, None, Err(fault));
            back_off(&mut failures).await;
        }
    }

    /// Returns why the connection was given up.
    async fn keep_probing(&self, connection: Arc<EtcdConnection>, failures: &mut u32) -> Error {
        let report = |health| self.members.report(self.index, Some(&connection), health);
        let read = |channel: Channel| channel.range(self.keys.probe());
        let silence = |time| error!(Unavailable, "it has not answered for {time:?}");
        loop {
            let mut probe = pin!(timeout(REDIAL_AFTER, connection.send(&read)));
            let answer = match timeout(SUSPECT_AFTER, &mut probe).await {
                Ok(answer) => answer,
                Err(_) => {
                    report(Err(silence(SUSPECT_AFTER)));
                    probe.await
                }
            };
            let Ok(answer) = answer else {
                return silence(REDIAL_AFTER);
            };
            let health = answer
                .map(|reply| reply.header.map_or(0, |it| it.cluster_id))
                .map_err(EtcdFailure::into_error);
            report(health.clone());
            let pause = async {
                if health.is_ok() {
                    *failures = 0;
                    _ = timeout(PROBE_EVERY, self.members.vacancy()).await;
                } else {
                    back_off(failures).await;
                }
            };
            tokio::select! {
                biased;
                () = connection.broken() => {
                    return health.err().unwrap_or_else(|| error!(Unavailable, "the connection broke"));
                }
                () = pause => {}
            }
        }
    }
}

async fn back_off(failures: &mut u32) {
    *failures = failures.saturating_add(1);
    sleep(
        Backoff::new(Duration::from_millis(50), Duration::from_millis(500)).delay_after(*failures),
    )
    .await;
}
