//! Check failures and deregistrations that the store has refused to write.
//!
//! A dead instance must not stay passing just because the store is full. So the catalog keeps such
//! a failure in memory as an *unstored failure*. Readers see the failure in place of the stored
//! check result, and the catalog writes the failure once the store accepts writes again.
//!
//! A refused deregistration is kept in the same way, as an extra critical check on the instance.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{
    records,
    records::{NodeRecord, ServiceRecord},
    stored::StoredCatalog,
};
use crate::{
    cluster::store::{record::Record, replica::Update, writer::Writer},
    model::{Check, Health, InstanceKey, Partition, health::upsert},
    runtime::{
        backoff::Backoff,
        error::{Error, Result},
    },
};

/// The most unstored failures that are kept for one node or instance, which bounds their memory.
const MAX_FAILURES_PER_OWNER: usize = 64;
/// The name, notes and output of a failure are each truncated to this length.
const MAX_TEXT_BYTES: usize = 4096;
/// The ID of the critical check that is added to an instance while its deregistration is not
/// stored.
const DEREGISTERED_CHECK_ID: &str = "_deregistered";

/// The record that holds a check: either a node's record or an instance's.
pub(crate) struct CheckOwner {
    key: Arc<str>,
}

/// The failures that are waiting to be written.
#[derive(Default)]
pub(super) struct UnstoredFailures {
    /// The failures by record key, and then by check ID.
    by_record: HashMap<Arc<str>, BTreeMap<String, UnstoredFailure>>,
}

/// A failing check result, or a deregistration, that is waiting to be written.
#[derive(Clone, PartialEq)]
struct UnstoredFailure {
    check: Check,
    /// The stored check that this failure hides, or `None` if no check with that ID is stored. Any
    /// later change to the stored check supersedes the failure.
    replaces: Option<Check>,
    /// For a deregistration, the modify index of the record that is to be deleted. Any later write
    /// to the record supersedes the deregistration.
    deletes_at_index: Option<u64>,
}

impl CheckOwner {
    pub(crate) fn node(partition: &Partition, name: &str) -> Self {
        Self {
            key: records::node_key(partition, name).into(),
        }
    }

    pub(crate) fn instance(key: &InstanceKey) -> Self {
        Self {
            key: records::service_key(key).into(),
        }
    }

    /// Returns the owner of `check`, which is listed on `instance`. An instance also lists the
    /// checks of its node, so the owner may be that node.
    pub(crate) fn for_check(check: &Check, instance: &InstanceKey) -> Self {
        if check.service_id.is_empty() {
            Self::node(&instance.scope.partition, &instance.node)
        } else {
            Self::instance(instance)
        }
    }

    fn is_node(&self) -> bool {
        records::is_node_key(&self.key)
    }

    fn checks_in(&self, record: &Record) -> Result<Vec<Check>> {
        if self.is_node() {
            Ok(record.json::<NodeRecord>()?.checks)
        } else {
            Ok(record.json::<ServiceRecord>()?.checks)
        }
    }
}

impl UnstoredFailure {
    /// Returns whether this failure still applies to `record`. It does unless a later write has
    /// superseded the failure. `stored` holds the checks of `record`.
    fn applies_to(&self, record: &Record, stored: &[Check]) -> bool {
        self.deletes_at_index
            .is_none_or(|index| index == record.modify_index)
            && stored.iter().find(|check| check.id == self.check.id) == self.replaces.as_ref()
    }
}

impl UnstoredFailures {
    /// Merges the failures of an updated record into its `stored` checks, and drops the failures
    /// that the update supersedes. `stored` is `None` if the record was deleted.
    pub(super) fn merge_into_checks(
        &mut self,
        Update { key, record }: &Update,
        stored: Option<&mut Vec<Check>>,
    ) {
        let Some(failures) = self.by_record.get_mut(key) else {
            return;
        };
        match record.as_ref().zip(stored) {
            Some((record, checks)) => {
                failures.retain(|_, failure| failure.applies_to(record, checks));
                for failure in failures.values() {
                    upsert(checks, &failure.check);
                }
            }
            None => failures.clear(),
        }
        if failures.is_empty() {
            self.by_record.remove(key);
        }
    }

    /// Sets or clears the failure of one check, and returns whether that changed anything.
    fn set(&mut self, owner: &CheckOwner, id: &str, failure: Option<UnstoredFailure>) -> bool {
        match failure {
            Some(failure) => {
                let failures = self.by_record.entry(owner.key.clone()).or_default();
                // Ignoring a failure beyond the limit is safe, because an owner with that many
                // failing checks already gets no traffic.
                let has_room = failures.len() < MAX_FAILURES_PER_OWNER || failures.contains_key(id);
                has_room && failures.insert(id.into(), failure.clone()) != Some(failure)
            }
            None => self
                .by_record
                .get_mut(&owner.key)
                .is_some_and(|failures| failures.remove(id).is_some()),
        }
    }
}

impl StoredCatalog {
    /// Records the `outcome` of an attempt to write `check`. If the store refused the write and the
    /// check is worse than the stored result, the catalog shows the check anyway.
    pub(crate) fn track_check_write<T>(
        &self,
        owner: &CheckOwner,
        check: &Check,
        outcome: &Result<T>,
    ) {
        let failure = match outcome {
            Ok(_) => None,
            Err(error) if error.is_store_failure() => self.unstored_failure(owner, check),
            Err(_) => return,
        };
        self.set_failure(owner, &check.id, failure);
    }

    /// Records the `outcome` of an attempt to deregister `instance`. If the store refused the
    /// write, the catalog shows the instance as critical until it can be deleted.
    pub(crate) fn track_removal<T>(&self, instance: &InstanceKey, outcome: &Result<T>) {
        let owner = CheckOwner::instance(instance);
        if outcome.as_ref().is_err_and(Error::is_store_failure)
            && let Some(record) = self.replica.record(&owner.key)
        {
            let check = Check {
                id: DEREGISTERED_CHECK_ID.into(),
                name: "Deregistered".into(),
                status: Health::Critical,
                output:
                    "The instance has been deregistered, and the store does not take the change"
                        .into(),
                service_id: instance.id.clone(),
                ..Check::default()
            };
            let failure = UnstoredFailure {
                check,
                replaces: None,
                deletes_at_index: Some(record.modify_index),
            };
            self.set_failure(&owner, DEREGISTERED_CHECK_ID, Some(failure));
        }
    }

    /// Drops an unstored deregistration of `instance`, which is being registered again.
    pub(crate) fn cancel_removal(&self, instance: &InstanceKey) {
        self.set_failure(&CheckOwner::instance(instance), DEREGISTERED_CHECK_ID, None);
    }

    /// Sets or clears a failure, refreshes the table and wakes the retry task.
    fn set_failure(&self, owner: &CheckOwner, id: &str, failure: Option<UnstoredFailure>) {
        if self
            .table
            .with_unstored(|failures| failures.set(owner, id, failure))
        {
            self.reapply_record(&owner.key);
            self.failure_added.notify_one();
        }
    }

    /// Returns whether the catalog shows a result that is not stored, for the node or for any
    /// service on it.
    pub(crate) fn has_unstored_failures(&self, partition: &Partition, node: &str) -> bool {
        let prefix = records::node_prefix(partition, node);
        self.table.with_unstored(|failures| {
            failures
                .by_record
                .keys()
                .any(|key| key.starts_with(&prefix))
        })
    }

    /// Drops the unstored failures of a node and its services, so that the catalog shows their
    /// stored state again.
    pub(crate) fn forget_unstored_failures(&self, partition: &Partition, node: &str) {
        let prefix = records::node_prefix(partition, node);
        let forgotten: Vec<_> = self.table.with_unstored(|failures| {
            failures
                .by_record
                .extract_if(|key, _| key.starts_with(&prefix))
                .collect()
        });
        for (key, _) in forgotten {
            self.reapply_record(&key);
        }
    }

    /// Retries writing the unstored failures, whenever there are any. Never returns.
    pub(super) async fn retry_unstored_failures(self: Arc<Self>) {
        let mut backoff = Backoff::NEARBY;
        loop {
            if self
                .table
                .with_unstored(|failures| failures.by_record.is_empty())
            {
                backoff.reset();
                self.failure_added.notified().await;
            }
            backoff.wait().await;
            let keys: Vec<_> = self
                .table
                .with_unstored(|failures| failures.by_record.keys().cloned().collect());
            for key in keys {
                let owner = CheckOwner { key };
                let failures = self
                    .table
                    .with_unstored(|failures| failures.by_record.get(&owner.key).cloned());
                let failures = failures.unwrap_or_default();
                let outcome = self
                    .replica
                    .write(|writer| write_failures(writer, &owner, &failures))
                    .await;
                if outcome.is_err_and(|error| error.is_store_failure()) {
                    break;
                }
            }
        }
    }

    /// Builds the failure to show for `check`. Returns `None` if the owner is not stored, or if the
    /// stored result is at least as bad.
    fn unstored_failure(&self, owner: &CheckOwner, check: &Check) -> Option<UnstoredFailure> {
        let stored = owner.checks_in(&self.replica.record(&owner.key)?).ok()?;
        let replaces = stored.into_iter().find(|stored| stored.id == check.id);
        let stored_status = replaces
            .as_ref()
            .map_or(Health::Passing, |stored| stored.status);
        let mut check = check.clone();
        for text in [&mut check.name, &mut check.notes, &mut check.output] {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        (check.status > stored_status).then_some(UnstoredFailure {
            check,
            replaces,
            deletes_at_index: None,
        })
    }

    /// Rebuilds the table's entry for `key` from the stored record and its current failures.
    fn reapply_record(&self, key: &str) {
        // This cannot fail, because the table has parsed the same record before.
        _ = self.replica.reapply(&*self.table, key);
    }
}

/// Writes the failures of `owner` that have not been superseded.
fn write_failures(
    writer: &mut Writer<'_>,
    owner: &CheckOwner,
    failures: &BTreeMap<String, UnstoredFailure>,
) -> Result<()> {
    let Some(stored) = writer.record(&owner.key) else {
        return Ok(());
    };
    let mut checks = owner.checks_in(stored)?;
    for failure in failures.values() {
        if !failure.applies_to(stored, &checks) {
            continue;
        }
        if failure.deletes_at_index.is_some() {
            return writer.delete(&owner.key);
        }
        upsert(&mut checks, &failure.check);
    }
    if owner.is_node() {
        writer.put(
            &owner.key,
            &NodeRecord {
                checks,
                ..stored.json()?
            },
        )
    } else {
        writer.put(
            &owner.key,
            &ServiceRecord {
                checks,
                ..stored.json()?
            },
        )
    }
}
