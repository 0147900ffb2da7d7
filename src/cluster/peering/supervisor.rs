//! The leader's work for each peering: dialing, dropping what is out of date, and finishing a deletion.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::{
    context::{PeeringContext, clear_imports},
    protocol::session::GOODBYE_TIMEOUT,
    state::{
        activity::{Activity, PAUSE, TIMES_INTERVAL, store},
        record::{PeeringKey, PeeringRecord, PeeringStage},
    },
    transport::{dialer, importer::Importer},
};
use crate::runtime::{clock, error::Result, lifecycle::Lifecycle};

const RETRY: Duration = Duration::from_secs(1);
/// How long the holder of a new token has to send its roots. The same cluster returning needs far less.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives every peering a task, which ends when its record is gone.
pub(super) async fn supervise(engine: Arc<PeeringContext>, term: Lifecycle) {
    if engine.servers.are_several() {
        let engine = engine.clone();
        engine.table.take_over();
        term.spawn(async move { share(&engine).await });
    }
    let mut ids = engine.table.watch_ids();
    let (mut known, mut current) = (Arc::new(BTreeSet::new()), ids.get());
    loop {
        for (key, id) in current.difference(&known) {
            let (engine, key, id) = (engine.clone(), key.clone(), id.clone());
            term.spawn(async move {
                tokio::select! {
                    () = dialer::keep_dialing(&engine, &key, &id) => {}
                    () = expire_imports(&engine, &key) => {}
                    () = limit_handovers(&engine, &key) => {}
                    () = see_out(&engine, &key, &id) => {}
                }
            });
        }
        known = current;
        current = ids.changed().await;
    }
}

/// Returns when the peering is gone. It is done here, not by whoever asked, so that a deletion also
/// completes after a restart.
async fn see_out(engine: &PeeringContext, key: &PeeringKey, id: &str) {
    let mut records = engine.table.watch_record(key);
    let stays =
        |record: &Arc<PeeringRecord>| record.id == id && record.stage != PeeringStage::Deleting;
    records
        .wait_for(|record| !record.as_ref().is_some_and(stays))
        .await;
    // The stream gives up its seat once it has told the peer.
    if let Some(seat) = engine.table.read(key, |row| row.seat.clone()) {
        _ = tokio::time::timeout(GOODBYE_TIMEOUT, seat.lock()).await;
    }
    let remove = || {
        engine.servers.write(|writer| {
            if writer
                .get::<PeeringRecord>(&key.stored("record"))?
                .is_some_and(|record| record.id == id)
            {
                writer.clear(&key.stored(""));
                writer.clear(&key.import_prefix());
            }
            Ok(())
        })
    };
    while let Err(error) = remove().await {
        tracing::warn!(peer = %key.name, %error, "cannot finish deleting the peering");
        tokio::time::sleep(RETRY).await;
    }
}

/// Drops what the holder of an earlier token left, if the new one sends no roots in time. Never returns.
async fn limit_handovers(engine: &Arc<PeeringContext>, key: &PeeringKey) {
    let mut records = engine.table.watch_record(key);
    let inherits = |record: &Option<Arc<PeeringRecord>>| {
        record
            .as_ref()
            .is_some_and(|it| it.inherited_bundle().is_some())
    };
    loop {
        records.wait_for(inherits).await;
        let mut patience = HANDOVER_TIMEOUT;
        while tokio::time::timeout(patience, records.wait_for(|record| !inherits(record)))
            .await
            .is_err()
        {
            patience = RETRY;
            if let Some(record) = &*records.get()
                && let Err(error) = Importer::new(engine, key, record).disinherit().await
            {
                tracing::warn!(peer = %key.name, %error, "cannot drop the previous peer's roots");
            }
        }
    }
}

/// Drops the imports of a peer that has been away for longer than the host allows. Never returns.
async fn expire_imports(engine: &PeeringContext, key: &PeeringKey) {
    let Some(limit) = engine.local.import_expiry else {
        return std::future::pending().await;
    };
    loop {
        let row = engine
            .table
            .read(key, |row| (row.activity.last_receive, row.seat.clone()));
        let age = row
            .as_ref()
            .and_then(|(heard, _)| heard.map(clock::since))
            .unwrap_or_default();
        // Holding the seat keeps a new stream from skipping, as unchanged, what is about to go.
        if let Some(_seat) = row
            .filter(|_| age >= limit)
            .and_then(|(_, seat)| seat.try_lock_owned().ok())
            && let Err(error) = engine
                .servers
                .write(|writer| clear_imports(writer, key))
                .await
        {
            tracing::warn!(peer = %key.name, %error, "cannot expire the imports");
        }
        tokio::time::sleep(limit.saturating_sub(age).max(RETRY)).await;
    }
}

/// Keeps the stored copies current. Never returns.
pub(super) async fn share(engine: &PeeringContext) {
    let (mut news, mut times_due) = (engine.table.news(), Instant::now());
    loop {
        news.mark_unchanged();
        let with_times = Instant::now() >= times_due;
        if with_times {
            times_due = Instant::now() + TIMES_INTERVAL;
        }
        let outdated = engine.table.collect_all(|key, row| {
            let (live, stored) = (
                Activity {
                    roots_sent: Bytes::new(),
                    ..row.activity.clone()
                },
                row.shared.as_ref()?,
            );
            let differs = if with_times {
                live != *stored
            } else {
                live.timeless() != stored.timeless()
            };
            differs.then(|| (key.clone(), row.record.id.clone(), live))
        });
        let stored = join_all(Vec::from_iter(outdated.iter().map(|it| store(engine, it)))).await;
        let failure = stored.into_iter().find_map(Result::err);
        tokio::time::sleep(PAUSE).await;
        match failure {
            Some(error) => tracing::debug!(%error, "cannot store the status of a peering"),
            None => _ = tokio::time::timeout_at(times_due, news.changed()).await,
        }
    }
}
