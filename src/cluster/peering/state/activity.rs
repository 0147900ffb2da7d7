//! What a peering's stream is doing. Only the leader knows, so where there are several servers it stores
//! that, and all of them show the stored copy.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::record::{PeeringKey, PeeringRecord};
use crate::{
    cluster::{peering::context::PeeringContext, store::writer::Writer},
    runtime::error::Result,
};

pub(crate) const PAUSE: Duration = Duration::from_millis(100);
/// The times move with every message, and by themselves are stored no more often than this.
pub(crate) const TIMES_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Activity {
    pub(crate) connected: bool,
    /// Whether the last stream, or attempt at one, ended in an error.
    pub(crate) failed: bool,
    /// The bundle that was last sent.
    #[serde(skip)]
    pub(crate) roots_sent: Bytes,
    pub(crate) roots_acknowledged: bool,
    pub(crate) exported: Arc<[String]>,
    pub(crate) problems: Arc<BTreeMap<String, String>>,
    pub(crate) last_error: Option<String>,
    pub(crate) last_receive: Option<SystemTime>,
    pub(crate) last_heartbeat: Option<SystemTime>,
    pub(crate) last_send: Option<SystemTime>,
}

impl Activity {
    /// What is left when its stream has gone.
    pub(crate) fn disconnect(&mut self) {
        (self.connected, self.roots_acknowledged, self.problems) = (false, false, Arc::default());
    }

    pub(crate) fn timeless(&self) -> Self {
        let ever = |time: Option<SystemTime>| time.map(|_| SystemTime::UNIX_EPOCH);
        Self {
            last_receive: ever(self.last_receive),
            last_heartbeat: ever(self.last_heartbeat),
            last_send: ever(self.last_send),
            ..self.clone()
        }
    }
}

pub(crate) async fn store(
    engine: &PeeringContext,
    (key, id, activity): &(PeeringKey, String, Activity),
) -> Result<()> {
    let plan = |writer: &mut Writer<'_>| match writer.get::<PeeringRecord>(&key.stored("record"))? {
        Some(record) if record.id == *id => writer.put(&key.stored("activity"), activity),
        _ => Ok(()),
    };
    engine.servers.write(plan).await
}
