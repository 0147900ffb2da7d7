//! Sends writes to the servers, in an order in which one namespace's mistakes do not delay another's deny.

use std::collections::BTreeMap;

use meshpact::{ConfigHandle, Error, ErrorKind, Result};

use super::diff::{Subject, Write};

/// The UID and the generation of the resource that asks for a write.
type Version = Option<(String, i64)>;

pub(super) struct Writer {
    config: ConfigHandle,
    /// The latest outcome of each write that is still needed, or has just succeeded.
    outcomes: BTreeMap<Subject, (Version, Result<()>)>,
}

impl Writer {
    pub(super) fn new(config: ConfigHandle) -> Self {
        Self {
            config,
            outcomes: BTreeMap::new(),
        }
    }

    /// Tries each new write, and then those that the servers have refused before, until `is_interrupted`.
    /// Fails only if the servers are away.
    ///
    /// A write that depends on a later one is refused at first. It succeeds in the next call, which the caller
    /// makes whenever a stored entry has changed.
    pub(super) async fn send(
        &mut self,
        writes: &[Write],
        is_interrupted: impl Fn() -> bool,
    ) -> Result<()> {
        let refusals = writes.iter().filter_map(|write| {
            let error = self.outcome_of(write)?.err()?;
            Some((write.subject.clone(), (version_of(write), Err(error))))
        });
        self.outcomes = refusals.collect();
        let (new, refused): (Vec<_>, Vec<_>) = writes
            .iter()
            .partition(|write| self.outcome_of(write).is_none());
        for write in new {
            self.send_one(write, writes).await?;
        }
        for write in refused {
            if is_interrupted() {
                break;
            }
            self.send_one(write, writes).await?;
        }
        Ok(())
    }

    /// Returns `None` if `write` has yet to be tried.
    pub(super) fn outcome_of(&self, write: &Write) -> Option<Result<()>> {
        let (version, outcome) = self.outcomes.get(&write.subject)?;
        (*version == version_of(write)).then(|| outcome.clone())
    }

    /// Sends `write` by itself. If that is refused, sends it together with the other writes of its namespace,
    /// because some changes are valid only together, such as a new protocol for a service and its failover.
    async fn send_one(&mut self, write: &Write, all: &[Write]) -> Result<()> {
        let is_done = |it: &Write| matches!(self.outcome_of(it), Some(Ok(())));
        // The other shares of the exports were made from the entry that such a write has replaced.
        if all
            .iter()
            .any(|other| other.change.key == write.change.key && is_done(other))
        {
            return Ok(());
        }
        let Err(error) = self.apply(&[write]).await? else {
            self.record(write, Ok(()));
            return Ok(());
        };
        let neighbours = all
            .iter()
            .filter(|other| are_neighbours(write, other) && !is_done(other));
        let neighbours = Vec::from_iter(neighbours);
        let is_last = neighbours
            .last()
            .is_some_and(|last| last.subject == write.subject);
        let is_new = self.outcome_of(write).is_none();
        if neighbours.len() > 1 && (is_new || is_last) && self.apply(&neighbours).await?.is_ok() {
            neighbours
                .into_iter()
                .for_each(|write| self.record(write, Ok(())));
            return Ok(());
        }
        if is_new {
            tracing::warn!(%error, "the servers refuse to change {}", write.change.key);
        }
        self.record(write, Err(error));
        Ok(())
    }

    /// Returns an outage as the outer error, and a refusal as the inner one.
    async fn apply(&self, writes: &[&Write]) -> Result<Result<()>> {
        let changes = Vec::from_iter(writes.iter().map(|write| write.change.clone()));
        match self.config.apply(changes).await {
            Err(error) if is_outage(&error) => Err(error),
            outcome => Ok(outcome),
        }
    }

    fn record(&mut self, write: &Write, outcome: Result<()>) {
        self.outcomes
            .insert(write.subject.clone(), (version_of(write), outcome));
    }
}

fn version_of(write: &Write) -> Version {
    write
        .resource
        .as_ref()
        .map(|it| (it.header.uid.clone(), it.header.generation))
}

fn are_neighbours(a: &Write, b: &Write) -> bool {
    matches!((&a.subject, &b.subject), (Subject::Entry(a), Subject::Entry(b)) if a.namespace() == b.namespace())
}

fn is_outage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut)
}
