//! Which member serves, and what becomes of a call when it stops.

use std::{sync::Arc, time::Duration};

use futures_util::future::select_all;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    connection::{EtcdCall, EtcdConnection},
    failure::EtcdFailure,
};
use crate::runtime::{
    backoff::Backoff,
    error::{Error, ErrorKind, Result, error},
};

/// The longest that a call takes.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a write still waits for its answer once its member has been left, in case that was only slow.
const WRITE_GRACE_PERIOD: Duration = Duration::from_millis(300);
/// How long the serving member has a hedged call to itself.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
/// A call is not sent with less than this time left before its deadline. A write could then only
/// end with an unknown outcome.
const MIN_TIME_TO_SEND: Duration = Duration::from_millis(50);

pub(super) struct EtcdMembers {
    addresses: Vec<String>,
    state: watch::Sender<MemberStates>,
    failover: Notify,
}

struct MemberStates {
    members: Vec<EtcdMember>,
    /// `None` from when the serving member fails until any member next passes a probe.
    active: Option<ActiveMember>,
    activations: u64,
    /// That of the first member to answer. Another cluster's revisions would mean nothing to our readers.
    cluster_id: Option<u64>,
}

#[derive(Clone, Default)]
struct EtcdMember {
    connection: Option<Arc<EtcdConnection>>,
    fault: Option<Error>,
}

/// One member's unbroken spell of serving.
#[derive(Clone)]
pub(super) struct ActiveMember {
    activation: u64,
    index: usize,
    connection: Arc<EtcdConnection>,
}

/// A failed attempt at a call, which is kept for the final error message.
struct FailedAttempt {
    member_index: usize,
    error: Error,
}

impl EtcdMembers {
    pub(super) fn new(addresses: Vec<String>) -> Self {
        let members = vec![EtcdMember::default(); addresses.len()];
        let state = watch::Sender::new(MemberStates {
            members,
            active: None,
            activations: 0,
            cluster_id: None,
        });
        Self {
            addresses,
            state,
            failover: Notify::new(),
        }
    }

    pub(super) fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Sends a call that does no harm if it takes effect twice, and retries it until
    /// [`CALL_TIMEOUT`].
    pub(super) async fn send_idempotent<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        let (reply, _) = self.send(&call, true).await?;
        Ok(reply)
    }

    /// Sends a call, and retries it only if it is certain to have had no effect.
    pub(super) async fn send_at_most_once<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        let (reply, _) = self.send(&call, false).await?;
        Ok(reply)
    }

    /// Like [`send_idempotent`](Self::send_idempotent), but also returns the member that responded,
    /// so that the caller can move its stream after a failover.
    pub(super) async fn open_stream<T>(&self, call: impl EtcdCall<T>) -> Result<(T, ActiveMember)> {
        self.send(&call, true).await
    }

    /// For a repeatable call that cannot wait for a fail-over: if the serving member is slow, all are asked.
    /// After an election a member can renew leases for seconds before it passes a probe.
    pub(super) async fn send_hedged<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        let attempts =
            (0..self.addresses.len()).map(|index| Box::pin(self.retry_on_member(index, &call)));
        let first = timeout(CALL_TIMEOUT, select_all(attempts)).await;
        first.map_or_else(|_| Err(self.unavailable(None)), |(result, ..)| result)
    }

    /// Waits until calls use a different connection from that of `previous`. Fails if no member
    /// becomes active in time.
    pub(super) async fn wait_for_new_connection(&self, previous: &ActiveMember) -> Result<()> {
        let mut activation = previous.activation;
        loop {
            self.wait_for_state(|state| (!state.is_active(activation)).then_some(()))
                .await;
            let next = self
                .wait_for_active(Instant::now() + CALL_TIMEOUT, None)
                .await?;
            if !Arc::ptr_eq(&next.connection, &previous.connection) {
                return Ok(());
            }
            activation = next.activation;
        }
    }

    /// Waits until the active member next fails.
    pub(super) async fn wait_for_failover(&self) {
        self.failover.notified().await;
    }

    /// Takes in what a probe found: the ID of the member's cluster, or its fault.
    pub(super) fn report(
        &self,
        index: usize,
        connection: Option<&Arc<EtcdConnection>>,
        health: Result<u64>,
    ) {
        self.state.send_modify(|state| {
            let is_other_cluster = health
                .as_ref()
                .is_ok_and(|id| id != state.cluster_id.get_or_insert(*id));
            let fault = match health {
                Ok(_) if is_other_cluster => Some(error!(
                    Unavailable,
                    "it belongs to a different etcd cluster from the first member that responded; \
                     if that is intended, restart this server"
                )),
                Ok(_) => None,
                Err(fault) => Some(fault),
            };
            let member = &mut state.members[index];
            let endpoint = &self.addresses[index];
            match (&member.fault, &fault) {
                (None, Some(error)) => {
                    tracing::warn!(endpoint, %error, "an etcd member cannot serve")
                }
                (Some(_), None) => tracing::info!(endpoint, "an etcd member is back"),
                _ => {}
            }
            *member = EtcdMember {
                connection: connection.filter(|_| !is_other_cluster).cloned(),
                fault,
            };
            match (&state.active, connection, &member.fault) {
                (None, Some(connection), None) => {
                    state.activations += 1;
                    state.active = Some(ActiveMember {
                        activation: state.activations,
                        index,
                        connection: connection.clone(),
                    });
                }
                (Some(active), _, Some(_)) if active.index == index => self.deactivate(state),
                _ => {}
            }
        });
    }

    /// Sends `call` to the active member. If that member cannot serve, fails over and retries when
    /// that is safe.
    async fn send<T>(
        &self,
        call: &impl EtcdCall<T>,
        idempotent: bool,
    ) -> Result<(T, ActiveMember)> {
        let deadline = Instant::now() + CALL_TIMEOUT;
        let mut last_failure = None;
        let mut backoff = failover_backoff();
        loop {
            let active = self
                .wait_for_active(deadline, last_failure.as_ref())
                .await?;
            let replaced = async {
                self.wait_for_state(|state| (state.activations != active.activation).then_some(()))
                    .await;
                sleep(if idempotent {
                    Duration::ZERO
                } else {
                    WRITE_GRACE_PERIOD
                })
                .await;
            };
            let failure = tokio::select! {
                biased;
                result = active.connection.send(call) => match result {
                    Ok(value) => return Ok((value, active.clone())),
                    Err(failure) => failure,
                },
                _ = timeout_at(deadline, replaced) => {
                    EtcdFailure::Unknown(error!(Unavailable, "it did not answer"))
                }
            };
            let endpoint = &self.addresses[active.index];
            let is_outcome_unknown = matches!(failure, EtcdFailure::Unknown(_));
            let (EtcdFailure::NotTaken(error) | EtcdFailure::Unknown(error)) = failure else {
                return Err(failure.into_error());
            };
            self.state.send_modify(|state| {
                if state.is_active(active.activation) {
                    self.deactivate(state);
                }
            });
            if is_outcome_unknown && !idempotent {
                return Err(error!(
                    TimedOut,
                    "a write to etcd at {endpoint} may or may not take effect: {error}"
                ));
            }
            last_failure = Some(FailedAttempt {
                member_index: active.index,
                error,
            });
            backoff.wait().await;
        }
    }

    /// Asks one member until it gives an answer that can be relied on.
    async fn retry_on_member<T>(&self, index: usize, call: &impl EtcdCall<T>) -> Result<T> {
        let is_active = || {
            self.state
                .borrow()
                .active
                .as_ref()
                .is_some_and(|active| active.index == index)
        };
        if !is_active() {
            sleep(HEDGE_DELAY).await;
        }
        // Short at first, since a member goes on waiting for a leader that has been replaced.
        let mut attempt_timeout = 2 * HEDGE_DELAY;
        let mut backoff = failover_backoff();
        loop {
            let connection = self
                .wait_for_state(|state| state.members[index].connection.clone())
                .await;
            match timeout(attempt_timeout, connection.send(call)).await {
                Ok(Ok(value)) => return Ok(value),
                // One that is not serving may be behind.
                Ok(Err(EtcdFailure::Refused(error))) if is_active() => return Err(error),
                Ok(Err(_)) => backoff.wait().await,
                Err(_) => attempt_timeout += HEDGE_DELAY,
            }
        }
    }

    /// Waits until `deadline` for a member to be active. `last_failure` is only used in the error.
    async fn wait_for_active(
        &self,
        deadline: Instant,
        last_failure: Option<&FailedAttempt>,
    ) -> Result<ActiveMember> {
        let found = self.wait_for_state(|state| {
            state
                .active
                .clone()
                .map(Ok)
                .or_else(|| state.credentials_error().map(Err))
        });
        match timeout_at(deadline, found).await {
            Ok(found) if Instant::now() + MIN_TIME_TO_SEND < deadline => found,
            _ => Err(self.unavailable(last_failure)),
        }
    }

    async fn wait_for_state<T>(&self, select: impl Fn(&MemberStates) -> Option<T>) -> T {
        let mut state = self.state.subscribe();
        loop {
            if let Some(found) = select(&state.borrow_and_update()) {
                return found;
            }
            // Cannot fail while `self` holds the sender.
            _ = state.changed().await;
        }
    }

    fn deactivate(&self, state: &mut MemberStates) {
        state.active = None;
        self.failover.notify_waiters();
    }

    /// Returns the error that lists why each member cannot serve.
    fn unavailable(&self, last_failure: Option<&FailedAttempt>) -> Error {
        let state = self.state.borrow();
        let mut causes = Vec::new();
        for (index, (address, member)) in self.addresses.iter().zip(&state.members).enumerate() {
            let call_error = last_failure
                .filter(|attempt| attempt.member_index == index)
                .map(|attempt| &attempt.error);
            let cause = member
                .fault
                .as_ref()
                .or(call_error)
                .map_or("no answer".into(), Error::to_string);
            causes.push(if cause.contains(address) {
                cause
            } else {
                format!("{address}: {cause}")
            });
        }
        error!(
            Unavailable,
            "no etcd member can serve: {}",
            causes.join("; ")
        )
    }
}

/// Returns the backoff between attempts at one call. The delays stay short, because the call must
/// get through a failover within [`CALL_TIMEOUT`].
fn failover_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(50), Duration::from_millis(100))
}

impl MemberStates {
    fn is_active(&self, activation: u64) -> bool {
        self.active
            .as_ref()
            .is_some_and(|active| active.activation == activation)
    }

    /// A refusal of our credentials, once there is no member left to hope for.
    fn credentials_error(&self) -> Option<Error> {
        let faults: Option<Vec<&Error>> = self
            .members
            .iter()
            .map(|member| member.fault.as_ref())
            .collect();
        faults?
            .into_iter()
            .find(|fault| fault.kind() == ErrorKind::Denied)
            .cloned()
    }
}
