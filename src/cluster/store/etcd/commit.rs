//! Commits a [`Transaction`] to etcd, together with the rollback check and the marker update that
//! accompany every write. [`Keys`](super::keys::Keys) explains the marker. A *rollback* means that
//! etcd has lost committed writes, as it does when it is restored from a backup.

use prost::Message;

use super::{EtcdInner, connection::Channel, failure::is_over_quota, header_revision, pb};
use crate::{
    parts::{
        store::Outcome,
        transaction::{Operation, Transaction},
    },
    runtime::error::Result,
};

impl EtcdInner {
    pub(super) async fn commit(&self, transaction: &Transaction) -> Result<Outcome> {
        transaction.check()?;
        self.rollback_guard.fail_if_rolled_back()?;
        if !transaction.operations.is_empty() {
            return self.write(transaction).await;
        }
        let outcome = self.check_conditions(transaction).await?;
        // Nothing was written, so the revision may have no watch event (`has_event` is false).
        self.feed.note_outcome(outcome.revision, false);
        Ok(outcome)
    }

    /// Commits a transaction that has no operations. This also works when etcd is over its space
    /// quota.
    async fn check_conditions(&self, transaction: &Transaction) -> Result<Outcome> {
        let revision = self.rollback_guard.check().await?;
        if transaction.conditions.is_empty() {
            return Ok(Outcome::new(true, revision));
        }
        let request = self.keys.transaction(transaction);
        let compare = |channel: Channel| async {
            match channel.clone().txn(request.clone()).await {
                Ok(reply) => Ok(Outcome::new(reply.succeeded, header_revision(reply.header))),
                Err(status) if is_over_quota(&status) => {
                    check_conditions_by_reading(channel, &request, revision).await
                }
                Err(status) => Err(status),
            }
        };
        self.members.send_idempotent(compare).await
    }

    /// Commits a transaction that has operations. The transaction is never sent again once etcd may
    /// have received it.
    async fn write(&self, transaction: &Transaction) -> Result<Outcome> {
        let mut request = self.keys.transaction(transaction);
        // The rollback guard adds one condition, and the marker adds one operation. If the
        // transaction is already at etcd's limit, each becomes a separate request: a rollback check
        // before the write, and a write of the marker after it.
        if request.compare.len() < Transaction::MAX_OPERATIONS {
            request.compare.push(self.rollback_guard.condition());
        } else {
            self.rollback_guard.check().await?;
        }
        let sets_marker = request.success.len() < Transaction::MAX_OPERATIONS;
        if sets_marker {
            request.success.extend(self.keys.touch_marker().success);
        }
        let reply = self
            .members
            .send_at_most_once(|channel: Channel| channel.txn(request.clone()))
            .await?;
        let outcome = Outcome::new(reply.succeeded, header_revision(reply.header));
        if outcome.committed {
            self.compactor
                .record_write(outcome.revision, request.encoded_len());
        } else {
            // The condition that failed may have been the rollback guard's.
            self.rollback_guard.check().await?;
        }
        let has_put = transaction
            .operations
            .iter()
            .any(|operation| matches!(operation, Operation::Put { .. }));
        // A deletion of absent keys produces no watch event, but a put always does, including the
        // put of the marker.
        let has_event = outcome.committed && (sets_marker || has_put);
        self.feed.note_outcome(outcome.revision, has_event);
        if outcome.committed && !sets_marker {
            _ = self.feed.write_marker().await;
        }
        Ok(outcome)
    }
}

/// Evaluates the conditions of `request` at `revision` with plain reads. An etcd that is over its
/// quota refuses every transaction, but still serves reads.
async fn check_conditions_by_reading(
    channel: Channel,
    request: &pb::TxnRequest,
    revision: u64,
) -> Result<Outcome, tonic::Status> {
    for condition in &request.compare {
        let read = pb::RangeRequest {
            key: condition.key.clone(),
            revision: revision.cast_signed(),
            ..Default::default()
        };
        let mod_revision = channel
            .clone()
            .range(read)
            .await?
            .kvs
            .first()
            .map_or(0, |key_value| key_value.mod_revision);
        if condition.mod_revision != Some(mod_revision) {
            return Ok(Outcome::new(false, revision));
        }
    }
    Ok(Outcome::new(true, revision))
}
