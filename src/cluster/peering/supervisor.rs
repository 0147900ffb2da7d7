//! The background tasks that the leader runs for each peering: dialing the peer, expiring outdated
//! imports and roots, and finishing a deletion.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::{
    context::{PeeringContext, clear_imports},
    protocol::session::TERMINATION_TIMEOUT,
    state::{
        activity::Activity,
        record::{PeeringKey, PeeringRecord, PeeringStage},
    },
    transport::{dialer, importer::Importer},
};
use crate::runtime::{backoff::Backoff, clock, error::Result, lifecycle::Lifecycle};

/// The shortest time between two checks of whether a peer's imports have expired.
const MIN_EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The shortest time between two successful writes of the streams' status to the store.
const ACTIVITY_WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// How often a stream's status is stored if only its timestamps have changed, as they do with every
/// message.
const TIMESTAMP_WRITE_INTERVAL: Duration = Duration::from_secs(5);
/// The time within which a dialer must send its roots after it has connected with a new token.
/// After this time, the previous dialer's roots and imports are deleted. If the same cluster is
/// reconnecting, it normally sends its roots much sooner, and so keeps that state.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Spawns a task for every peering, present and future, in this server's `term` as leader. Each
/// task ends when its peering has been deleted. The tasks mostly wait, so they box the futures of their
/// rare writes, which would otherwise take several KiB for each peering.
pub(super) async fn supervise(context: Arc<PeeringContext>, term: Lifecycle) {
    if context.election.is_store_shared() {
        let context = context.clone();
        context.table.adopt_stored_activity();
        term.spawn(async move { replicate_activity(&context).await });
    }
    let mut ids = context.table.watch_ids();
    let mut supervised_ids = Arc::new(BTreeSet::new());
    let mut current_ids = ids.get();
    loop {
        for (key, id) in current_ids.difference(&supervised_ids) {
            let context = context.clone();
            let key = key.clone();
            let id = id.clone();
            term.spawn(async move {
                tokio::select! {
                    () = dialer::keep_dialing(&context, &key, &id) => {}
                    () = expire_imports(&context, &key) => {}
                    () = expire_handovers(&context, &key) => {}
                    () = finish_deletion(&context, &key, &id) => {}
                }
            });
        }
        supervised_ids = current_ids;
        current_ids = ids.changed().await;
    }
}

/// Waits until the peering is marked for deletion, and then removes its state from the store.
///
/// The leader does this, rather than the caller who requested the deletion, so that a deletion also
/// completes after a restart.
async fn finish_deletion(context: &PeeringContext, key: &PeeringKey, id: &str) {
    let mut records = context.table.watch_record(key);
    let is_current =
        |record: &Arc<PeeringRecord>| record.id == id && record.stage != PeeringStage::Deleting;
    records
        .wait_for(|record| !record.as_ref().is_some_and(is_current))
        .await;
    // Give an open stream time to send `Terminated` to the peer. A stream holds the peering's
    // `stream_lock` for as long as it is open, so getting the lock means that it has finished.
    if let Some(stream_lock) = context.table.read(key, |row| row.stream_lock.clone()) {
        _ = tokio::time::timeout(TERMINATION_TIMEOUT, stream_lock.lock()).await;
    }
    let remove = || {
        context.election.write(|writer| {
            if writer
                .get::<PeeringRecord>(&key.store_key("record"))?
                .is_some_and(|record| record.id == id)
            {
                writer.delete_prefix(&key.store_key(""));
                writer.delete_prefix(&key.import_prefix());
            }
            Ok(())
        })
    };
    let mut backoff = Backoff::NEARBY;
    while let Err(error) = Box::pin(remove()).await {
        tracing::warn!(peer = %key.name, %error, "cannot finish deleting the peering");
        backoff.wait().await;
    }
}

/// Deletes the previous dialer's roots and imports if a dialer connects with a new token but sends
/// no roots within [`HANDOVER_TIMEOUT`]. Never returns.
///
/// The `state::handover` module explains handovers.
async fn expire_handovers(context: &Arc<PeeringContext>, key: &PeeringKey) {
    let mut records = context.table.watch_record(key);
    let is_in_handover = |record: &Option<Arc<PeeringRecord>>| {
        record
            .as_ref()
            .is_some_and(|record| record.inherited_bundle().is_some())
    };
    loop {
        records.wait_for(is_in_handover).await;
        let handover_ended = records.wait_for(|record| !is_in_handover(record));
        if tokio::time::timeout(HANDOVER_TIMEOUT, handover_ended)
            .await
            .is_ok()
        {
            continue;
        }
        let mut backoff = Backoff::NEARBY;
        loop {
            if let Some(record) = &*records.get()
                && let Err(error) =
                    Box::pin(Importer::new(context, key, record).drop_inherited_state()).await
            {
                tracing::warn!(peer = %key.name, %error, "cannot drop the previous peer's roots");
            }
            tokio::select! {
                biased;
                _ = records.wait_for(|record| !is_in_handover(record)) => break,
                () = backoff.wait() => {}
            }
        }
    }
}

/// Deletes the imports of a peer that has been silent for longer than the configured
/// `import_expiry`, unless a stream to that peer is open. Never returns.
async fn expire_imports(context: &PeeringContext, key: &PeeringKey) {
    let Some(max_age) = context.local.import_expiry else {
        return std::future::pending().await;
    };
    loop {
        let (last_receive, stream_lock) = context
            .table
            .read(key, |row| {
                (row.activity.last_receive, row.stream_lock.clone())
            })
            .unzip();
        let age = last_receive.flatten().map(clock::since).unwrap_or_default();
        // Hold the stream lock during the write. Otherwise a new stream could find a service
        // unchanged and skip storing it, just before this write deletes it.
        if age >= max_age
            && let Some(stream_lock) = stream_lock
            && let Ok(_stream_guard) = stream_lock.try_lock_owned()
            && let Err(error) =
                Box::pin(context.election.write(|writer| clear_imports(writer, key))).await
        {
            tracing::warn!(peer = %key.name, %error, "cannot expire the imports");
        }
        tokio::time::sleep(max_age.saturating_sub(age).max(MIN_EXPIRY_CHECK_INTERVAL)).await;
    }
}

/// Copies each stream's [`Activity`] to the store whenever it changes, so that the followers can
/// report the status of the peerings too. Never returns.
async fn replicate_activity(context: &PeeringContext) {
    let mut changes = context.table.subscribe();
    let mut timestamp_write_due = Instant::now();
    let mut backoff = Backoff::NEARBY;
    loop {
        changes.mark_unchanged();
        let compare_timestamps = Instant::now() >= timestamp_write_due;
        if compare_timestamps {
            timestamp_write_due = Instant::now() + TIMESTAMP_WRITE_INTERVAL;
        }
        let changed_activities = context.table.filter_map_rows(|key, row| {
            let stored_activity = row.stored_activity.as_ref()?;
            // `roots_sent` is never stored, so it must not count as a difference.
            let live_activity = Activity {
                roots_sent: Bytes::new(),
                ..row.activity.clone()
            };
            let differs = if compare_timestamps {
                live_activity != *stored_activity
            } else {
                live_activity.without_timestamps() != stored_activity.without_timestamps()
            };
            differs.then(|| (key.clone(), row.record.id.clone(), live_activity))
        });
        let writes = changed_activities
            .iter()
            .map(|(key, id, activity)| store_activity(context, key, id, activity));
        if let Some(error) = join_all(writes).await.into_iter().find_map(Result::err) {
            tracing::debug!(%error, "cannot store the status of a peering");
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        tokio::time::sleep(ACTIVITY_WRITE_INTERVAL).await;
        _ = tokio::time::timeout_at(timestamp_write_due, changes.changed()).await;
    }
}

/// Stores the activity of the peering `id`, unless that peering has been deleted or replaced.
async fn store_activity(
    context: &PeeringContext,
    key: &PeeringKey,
    id: &str,
    activity: &Activity,
) -> Result<()> {
    context
        .election
        .write(|writer| {
            let record = writer.get::<PeeringRecord>(&key.store_key("record"))?;
            if record.is_some_and(|record| record.id == id) {
                writer.put(&key.store_key("activity"), activity)?;
            }
            Ok(())
        })
        .await
}
