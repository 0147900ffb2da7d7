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
use crate::runtime::error::{Error, ErrorKind, Result, error};

/// The longest that a call takes.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a write still waits for its answer once its member has been left, in case that was only slow.
const GRACE: Duration = Duration::from_millis(300);
/// How long the serving member has a hedged call to itself.
const HEDGE_AFTER: Duration = Duration::from_millis(250);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct EtcdMembers {
    names: Vec<String>,
    roster: watch::Sender<MemberStates>,
    vacancy: Notify,
}

struct MemberStates {
    members: Vec<EtcdMember>,
    /// `None` from when the serving member fails until any member next passes a probe.
    serving: Option<ActiveMember>,
    turns: u64,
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
    number: u64,
    index: usize,
    connection: Arc<EtcdConnection>,
}

impl EtcdMembers {
    pub(super) fn new(names: Vec<String>) -> Self {
        let members = vec![EtcdMember::default(); names.len()];
        let roster = watch::Sender::new(MemberStates {
            members,
            serving: None,
            turns: 0,
            cluster_id: None,
        });
        Self {
            names,
            roster,
            vacancy: Notify::new(),
        }
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// For a call that does no harm if it is carried out twice.
    pub(super) async fn repeatable<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        Ok(self.call(&call, true).await?.0)
    }

    /// For a call that is sent again only if it is certain to have had no effect.
    pub(super) async fn once<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        Ok(self.call(&call, false).await?.0)
    }

    /// [`repeatable`](Self::repeatable), with the turn in which it was answered.
    pub(super) async fn open_stream<T>(&self, call: impl EtcdCall<T>) -> Result<(T, ActiveMember)> {
        self.call(&call, true).await
    }

    /// For a repeatable call that cannot wait for a fail-over: if the serving member is slow, all are asked.
    /// After an election a member can renew leases for seconds before it passes a probe.
    pub(super) async fn hedged<T>(&self, call: impl EtcdCall<T>) -> Result<T> {
        let attempts = (0..self.names.len()).map(|index| Box::pin(self.insist(index, &call)));
        let first = timeout(CALL_TIMEOUT, select_all(attempts)).await;
        first.map_or_else(|_| Err(self.unavailable(None)), |(answer, ..)| answer)
    }

    /// Resolves once calls go over another connection than that of `turn`. Fails if none takes them.
    pub(super) async fn moved_from(&self, turn: &ActiveMember) -> Result<()> {
        let mut number = turn.number;
        loop {
            self.when(|roster| (!roster.is_turn(number)).then_some(()))
                .await;
            let next = self.serving(Instant::now() + CALL_TIMEOUT, None).await?;
            if !Arc::ptr_eq(&next.connection, &turn.connection) {
                return Ok(());
            }
            number = next.number;
        }
    }

    /// Resolves when the serving member next fails.
    pub(super) async fn vacancy(&self) {
        self.vacancy.notified().await;
    }

    /// Takes in what a probe found: the ID of the member's cluster, or its fault.
    pub(super) fn report(
        &self,
        index: usize,
        connection: Option<&Arc<EtcdConnection>>,
        health: Result<u64>,
    ) {
        self.roster.send_modify(|roster| {
            let foreign = health.as_ref().is_ok_and(|id| id != roster.cluster_id.get_or_insert(*id));
            let fault = match health {
                Ok(_) => foreign
                    .then(|| error!(Unavailable, "it is of another etcd cluster than the first to answer; if that is meant, restart this server")),
                Err(fault) => Some(fault),
            };
            let (member, endpoint) = (&mut roster.members[index], &self.names[index]);
            match (&member.fault, &fault) {
                (None, Some(error)) => tracing::warn!(endpoint, %error, "an etcd member cannot serve"),
                (Some(_), None) => tracing::info!(endpoint, "an etcd member is back"),
                _ => {}
            }
            *member = EtcdMember { connection: connection.filter(|_| !foreign).cloned(), fault };
            match (&roster.serving, connection, &member.fault) {
                (None, Some(connection), None) => {
                    roster.turns += 1;
                    roster.serving =
                        Some(ActiveMember { number: roster.turns, index, connection: connection.clone() });
                }
                (Some(turn), _, Some(_)) if turn.index == index => self.vacate(roster),
                _ => {}
            }
        });
    }

    async fn call<T>(
        &self,
        call: &impl EtcdCall<T>,
        repeatable: bool,
    ) -> Result<(T, ActiveMember)> {
        let (deadline, mut last) = (Instant::now() + CALL_TIMEOUT, None);
        loop {
            let turn = self.serving(deadline, last.as_ref()).await?;
            let replaced = async {
                self.when(|roster| (roster.turns != turn.number).then_some(()))
                    .await;
                sleep(if repeatable { Duration::ZERO } else { GRACE }).await;
            };
            let failure = tokio::select! {
                biased;
                answer = turn.connection.send(call) => match answer {
                    Ok(value) => return Ok((value, turn.clone())),
                    Err(failure) => failure,
                },
                _ = timeout_at(deadline, replaced) => EtcdFailure::Unknown(error!(Unavailable, "it did not answer")),
            };
            let (endpoint, unknown) = (
                &self.names[turn.index],
                matches!(failure, EtcdFailure::Unknown(_)),
            );
            let (EtcdFailure::NotTaken(error) | EtcdFailure::Unknown(error)) = failure else {
                return Err(failure.into_error());
            };
            self.roster.send_modify(|roster| {
                if roster.is_turn(turn.number) {
                    self.vacate(roster);
                }
            });
            if unknown && !repeatable {
                return Err(error!(
                    TimedOut,
                    "a write to etcd at {endpoint} may or may not take effect: {error}"
                ));
            }
            last = Some((turn.index, error));
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Asks one member until it gives an answer that can be relied on.
    async fn insist<T>(&self, index: usize, call: &impl EtcdCall<T>) -> Result<T> {
        let serves = || {
            self.roster
                .borrow()
                .serving
                .as_ref()
                .is_some_and(|turn| turn.index == index)
        };
        if !serves() {
            sleep(HEDGE_AFTER).await;
        }
        // Short at first, since a member goes on waiting for a leader that has been replaced.
        let mut limit = 2 * HEDGE_AFTER;
        loop {
            let connection = self
                .when(|roster| roster.members[index].connection.clone())
                .await;
            match timeout(limit, connection.send(call)).await {
                Ok(Ok(value)) => return Ok(value),
                // One that is not serving may be behind.
                Ok(Err(EtcdFailure::Refused(error))) if serves() => return Err(error),
                Ok(Err(_)) => sleep(2 * RETRY_PAUSE).await,
                Err(_) => limit += HEDGE_AFTER,
            }
        }
    }

    /// `last` is how the caller's previous attempt failed, and at which member.
    async fn serving(
        &self,
        deadline: Instant,
        last: Option<&(usize, Error)>,
    ) -> Result<ActiveMember> {
        let found = self.when(|roster| {
            roster
                .serving
                .clone()
                .map(Ok)
                .or_else(|| roster.denial().map(Err))
        });
        match timeout_at(deadline, found).await {
            // A write that is sent with no time left could only end unknown.
            Ok(found) if Instant::now() + RETRY_PAUSE < deadline => found,
            _ => Err(self.unavailable(last)),
        }
    }

    async fn when<T>(&self, look: impl Fn(&MemberStates) -> Option<T>) -> T {
        let mut roster = self.roster.subscribe();
        loop {
            if let Some(found) = look(&roster.borrow_and_update()) {
                return found;
            }
            // Cannot fail while `self` holds the sender.
            _ = roster.changed().await;
        }
    }

    fn vacate(&self, roster: &mut MemberStates) {
        roster.serving = None;
        self.vacancy.notify_waiters();
    }

    fn unavailable(&self, last: Option<&(usize, Error)>) -> Error {
        let roster = self.roster.borrow();
        let causes =
            self.names
                .iter()
                .zip(&roster.members)
                .enumerate()
                .map(|(index, (name, member))| {
                    let own = last.filter(|(at, _)| *at == index).map(|(_, error)| error);
                    let cause = member
                        .fault
                        .as_ref()
                        .or(own)
                        .map_or("no answer".into(), Error::to_string);
                    if cause.contains(name) {
                        cause
                    } else {
                        format!("{name}: {cause}")
                    }
                });
        error!(
            Unavailable,
            "no etcd member can serve: {}",
            Vec::from_iter(causes).join("; ")
        )
    }
}

impl MemberStates {
    fn is_turn(&self, number: u64) -> bool {
        self.serving
            .as_ref()
            .is_some_and(|turn| turn.number == number)
    }

    /// A refusal of our credentials, once there is no member left to hope for.
    fn denial(&self) -> Option<Error> {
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
