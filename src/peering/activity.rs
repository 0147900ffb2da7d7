//! What a peering's stream is doing. Only the leader knows, so where there are several servers it stores
//! that, and all of them show the stored copy.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    engine::Engine,
    record::{PeeringKey, PeeringRecord},
};
use crate::{base::error::Result, store::Writer};

const PAUSE: Duration = Duration::from_millis(100);
/// The times move with every message, and by themselves are stored no more often than this.
const TIMES_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(super) struct Activity {
    pub(super) connected: bool,
    /// Whether the last stream, or attempt at one, ended in an error.
    pub(super) failed: bool,
    /// The bundle that was last sent.
    #[serde(skip)]
    pub(super) roots_sent: Bytes,
    pub(super) roots_acknowledged: bool,
    pub(super) exported: Arc<[String]>,
    pub(super) problems: Arc<BTreeMap<String, String>>,
    pub(super) last_error: Option<String>,
    pub(super) last_receive: Option<SystemTime>,
    pub(super) last_heartbeat: Option<SystemTime>,
    pub(super) last_send: Option<SystemTime>,
}

impl Activity {
    /// What is left when its stream has gone.
    pub(super) fn disconnect(&mut self) {
        (self.connected, self.roots_acknowledged, self.problems) = (false, false, Arc::default());
    }

    fn timeless(&self) -> Self {
        let ever = |time: Option<SystemTime>| time.map(|_| SystemTime::UNIX_EPOCH);
        Self {
            last_receive: ever(self.last_receive),
            last_heartbeat: ever(self.last_heartbeat),
            last_send: ever(self.last_send),
            ..self.clone()
        }
    }
}

/// Keeps the stored copies current. Never returns.
pub(super) async fn share(engine: &Engine) {
    let (mut news, mut times_due) = (engine.table.news(), Instant::now());
    loop {
        news.mark_unchanged();
        let with_times = Instant::now() >= times_due;
        if with_times {
            times_due = Instant::now() + TIMES_INTERVAL;
        }
        let outdated = engine.table.collect_all(|key, row| {
            let (live, stored) =
                (Activity { roots_sent: Bytes::new(), ..row.activity.clone() }, row.shared.as_ref()?);
            let differs = if with_times { live != *stored } else { live.timeless() != stored.timeless() };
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

async fn store(engine: &Engine, (key, id, activity): &(PeeringKey, String, Activity)) -> Result<()> {
    let plan = |writer: &mut Writer<'_>| match writer.get::<PeeringRecord>(&key.stored("record"))? {
        Some(record) if record.id == *id => writer.put(&key.stored("activity"), activity),
        _ => Ok(()),
    };
    engine.servers.write(plan).await
}
