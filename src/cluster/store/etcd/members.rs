//! Chooses the etcd member that requests go to, and fails over when that member stops serving.
//!
//! One member is *active* at a time. Each member has a *monitor*, a task that probes the member's
//! health and reports the results here. When the active member fails, the first member to pass a
//! probe replaces it.

use std::{error::Error as _, sync::Arc, time::Duration};

use futures_util::future::select_all;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    connection::{EtcdConnection, EtcdRequest},
    failure::EtcdFailure,
};
use crate::runtime::{
    backoff::Backoff,
    error::{Error, ErrorKind, Result, error},
};

/// The time limit for a request, including its retries.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a request that is not idempotent keeps waiting for its response after a failover, in
/// case the old member was only slow.
const WRITE_GRACE_PERIOD: Duration = Duration::from_millis(300);
/// How long a hedged request waits for the active member before it goes to the other members too.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
/// A request is not sent with less than this time left before its deadline. A write that was sent
/// so late could only end with an unknown outcome.
const MIN_TIME_TO_SEND: Duration = Duration::from_millis(50);

/// The members of the etcd cluster. Every request to etcd goes through this type.
pub(super) struct EtcdMembers {
    /// The address of each member, for logs and errors.
    addresses: Vec<String>,
    state: watch::Sender<MemberStates>,
    /// Wakes the monitors when the active member fails.
    failover: Notify,
}

struct MemberStates {
    members: Vec<EtcdMember>,
    /// The member that requests go to. It is `None` from when the active member fails until a
    /// member passes a probe.
    active: Option<ActiveMember>,
    /// The number of times that a member has become active.
    activations: u64,
    /// The cluster ID of the first member that responded. Members of any other cluster are not
    /// used, because their revisions would mean nothing to our readers.
    cluster_id: Option<u64>,
}

#[derive(Clone, Default)]
struct EtcdMember {
    /// The open connection. It is `None` if there is none, or if the member belongs to another etcd
    /// cluster.
    connection: Option<Arc<EtcdConnection>>,
    /// The reason why the member cannot serve, if its last probe failed.
    fault: Option<Error>,
}

/// A member during one uninterrupted period as the active member.
#[derive(Clone)]
pub(super) struct ActiveMember {
    /// The sequence number of this period: the value of `MemberStates::activations` when it began.
    activation: u64,
    /// The member's position in the list of endpoints.
    index: usize,
    connection: Arc<EtcdConnection>,
}

/// A failed attempt at a request, which is kept for the final error message.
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

    /// Sends a request that does no harm if it takes effect twice, and retries it until
    /// [`REQUEST_TIMEOUT`].
    pub(super) async fn send_idempotent<T>(&self, request: impl EtcdRequest<T>) -> Result<T> {
        let (reply, _) = self.send(&request, true).await?;
        Ok(reply)
    }

    /// Sends a request, and retries it only if it is certain to have had no effect.
    pub(super) async fn send_at_most_once<T>(&self, request: impl EtcdRequest<T>) -> Result<T> {
        let (reply, _) = self.send(&request, false).await?;
        Ok(reply)
    }

    /// Like [`send_idempotent`](Self::send_idempotent), but also returns the member that responded,
    /// so that the caller can reopen its stream on the new active member after a failover.
    pub(super) async fn open_stream<T>(
        &self,
        request: impl EtcdRequest<T>,
    ) -> Result<(T, ActiveMember)> {
        self.send(&request, true).await
    }

    /// Sends an idempotent request that cannot wait for a failover. If the active member is slow,
    /// the request goes to every member.
    ///
    /// This is for lease renewals. After an etcd election, a member may be able to renew leases
    /// several seconds before it passes a probe and can become active.
    pub(super) async fn send_hedged<T>(&self, request: impl EtcdRequest<T>) -> Result<T> {
        let attempts =
            (0..self.addresses.len()).map(|index| Box::pin(self.retry_on_member(index, &request)));
        let first_result = timeout(REQUEST_TIMEOUT, select_all(attempts)).await;
        first_result.map_or_else(|_| Err(self.unavailable_error(None)), |(result, ..)| result)
    }

    /// Waits until the active member's connection differs from the connection of `previous`. Fails
    /// if no member becomes active in time.
    pub(super) async fn wait_for_new_connection(&self, previous: &ActiveMember) -> Result<()> {
        let mut activation = previous.activation;
        loop {
            self.wait_for_state(|state| (!state.is_active(activation)).then_some(()))
                .await;
            let next = self
                .wait_for_active(Instant::now() + REQUEST_TIMEOUT, None)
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

    /// Records the result of a probe of member `index`, and changes the active member if necessary.
    /// `health` is the ID of the member's cluster, or the reason why the member cannot serve.
    pub(super) fn report_health(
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

    /// Sends `request` to the active member. If that member cannot serve, fails over and retries,
    /// unless the request is not `idempotent` and may have taken effect. Returns the response and
    /// the member that sent it.
    async fn send<T>(
        &self,
        request: &impl EtcdRequest<T>,
        idempotent: bool,
    ) -> Result<(T, ActiveMember)> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let mut last_failure = None;
        let mut backoff = failover_backoff();
        loop {
            let active = self
                .wait_for_active(deadline, last_failure.as_ref())
                .await?;
            let wait_until_replaced = async {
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
                result = active.connection.send(request) => match result {
                    Ok(value) => return Ok((value, active.clone())),
                    Err(failure) => failure,
                },
                _ = timeout_at(deadline, wait_until_replaced) => {
                    EtcdFailure::OutcomeUnknown(error!(Unavailable, "it did not answer"))
                }
            };
            let endpoint = &self.addresses[active.index];
            let is_outcome_unknown = matches!(failure, EtcdFailure::OutcomeUnknown(_));
            let (EtcdFailure::NotApplied(error) | EtcdFailure::OutcomeUnknown(error)) = failure
            else {
                return Err(failure.into_error());
            };
            self.state.send_modify(|state| {
                if state.is_active(active.activation) {
                    self.deactivate(state);
                }
            });
            if is_outcome_unknown && !idempotent {
                let timed_out = error!(
                    TimedOut,
                    "a write to etcd at {endpoint} may or may not take effect: {error}"
                );
                return Err(timed_out.with_source(error));
            }
            last_failure = Some(FailedAttempt {
                member_index: active.index,
                error,
            });
            backoff.wait().await;
        }
    }

    /// Sends `request` to member `index` repeatedly, until the request succeeds, or until that
    /// member refuses the request while it is active. A member that is not active gets its first
    /// attempt only after [`HEDGE_DELAY`].
    async fn retry_on_member<T>(&self, index: usize, request: &impl EtcdRequest<T>) -> Result<T> {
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
        // The timeout starts short, because an attempt can hang while the member waits for an etcd
        // leader that has already been replaced.
        let mut attempt_timeout = 2 * HEDGE_DELAY;
        let mut backoff = failover_backoff();
        loop {
            let connection = self
                .wait_for_state(|state| state.members[index].connection.clone())
                .await;
            match timeout(attempt_timeout, connection.send(request)).await {
                Ok(Ok(value)) => return Ok(value),
                // Trust a refusal only from the active member, because another member may be
                // behind.
                Ok(Err(EtcdFailure::Refused(error))) if is_active() => return Err(error),
                Ok(Err(_)) => backoff.wait().await,
                Err(_) => attempt_timeout += HEDGE_DELAY,
            }
        }
    }

    /// Waits until `deadline` for a member to be active. Fails early if every member has failed and
    /// at least one has refused our credentials. `last_failure` is only used in the error.
    async fn wait_for_active(
        &self,
        deadline: Instant,
        last_failure: Option<&FailedAttempt>,
    ) -> Result<ActiveMember> {
        let active_or_denied = self.wait_for_state(|state| {
            state
                .active
                .clone()
                .map(Ok)
                .or_else(|| state.credentials_error().map(Err))
        });
        match timeout_at(deadline, active_or_denied).await {
            Ok(result) if Instant::now() + MIN_TIME_TO_SEND < deadline => result,
            _ => Err(self.unavailable_error(last_failure)),
        }
    }

    /// Waits until `select` returns `Some` for the members' state.
    async fn wait_for_state<T>(&self, select: impl Fn(&MemberStates) -> Option<T>) -> T {
        let mut state = self.state.subscribe();
        loop {
            if let Some(selected) = select(&state.borrow_and_update()) {
                return selected;
            }
            // This cannot fail, because `self` holds the sender.
            _ = state.changed().await;
        }
    }

    /// Leaves no member active, and wakes the monitors so that they probe at once.
    fn deactivate(&self, state: &mut MemberStates) {
        state.active = None;
        self.failover.notify_waiters();
    }

    /// Returns the error that lists why each member cannot serve. Its source is the first of the
    /// members' errors that itself wraps an underlying error, such as a rustls error.
    fn unavailable_error(&self, last_failure: Option<&FailedAttempt>) -> Error {
        let state = self.state.borrow();
        let mut causes = Vec::new();
        let mut source = None;
        for (index, (address, member)) in self.addresses.iter().zip(&state.members).enumerate() {
            let request_error = last_failure
                .filter(|attempt| attempt.member_index == index)
                .map(|attempt| &attempt.error);
            let member_error = member.fault.as_ref().or(request_error);
            source = source.or(member_error.filter(|error| error.source().is_some()));
            let cause = member_error.map_or("no answer".into(), Error::to_string);
            causes.push(if cause.contains(address) {
                cause
            } else {
                format!("{address}: {cause}")
            });
        }
        let error = error!(
            Unavailable,
            "no etcd member can serve: {}",
            causes.join("; ")
        );
        match source {
            Some(source) => error.with_source(source.clone()),
            None => error,
        }
    }
}

/// Returns the backoff between attempts at one request. The delays stay short, because the request
/// must get through a failover within [`REQUEST_TIMEOUT`].
fn failover_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(50), Duration::from_millis(100))
}

impl MemberStates {
    /// Returns whether the [`ActiveMember`] with the sequence number `activation` is still the
    /// active member.
    fn is_active(&self, activation: u64) -> bool {
        self.active
            .as_ref()
            .is_some_and(|active| active.activation == activation)
    }

    /// Returns the error of a member that has refused our credentials, but only once every member
    /// has failed.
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
