//! Passing reports of traffic on to the other servers, so that each has the whole graph.
//!
//! Servers do not talk to each other. Each overwrites one record with what it has newly heard, and the others add up
//! every version that the store's feed brings them.

use std::{collections::HashMap, io::Read, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::ZlibDecoder, write::ZlibEncoder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    base::{
        BoxError,
        error::{Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::Batch,
    },
    cluster::Inside,
    store::{Servers, Table, Update},
    telemetry::{Edge, Ledger},
};

const PREFIX: &str = "~traffic/";
const MIN_PAUSE: Duration = Duration::from_secs(2);
/// etcd keeps every version until it is compacted, and a graph must not be what fills it.
const BYTES_PER_SECOND: f64 = 4000.0;
/// With the longest names, this many still fit in a record.
const EDGES_PER_NOTICE: usize = 500;
const MAX_UNPACKED_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Notice {
    /// Counts up, so that one is not added again when the store is reloaded.
    number: u64,
    /// A JSON list, deflated, in base64.
    edges: String,
}

struct Sharing {
    ledger: Arc<Ledger>,
    servers: Arc<Servers>,
    /// The last number from each server.
    heard: Mutex<HashMap<String, u64>>,
}

pub(super) fn share(cluster: &Inside, lifecycle: &Lifecycle) -> Result<()> {
    let sharing =
        Sharing { ledger: cluster.ledger.clone(), servers: cluster.servers.clone(), heard: Mutex::default() };
    let (sharing, draining, busy) = (Arc::new(sharing), lifecycle.reached(Phase::Draining), lifecycle.busy());
    cluster.stored.replica.attach(sharing.clone())?;
    lifecycle.spawn(async move {
        let mut number = 0;
        let posting = async {
            loop {
                let bytes = sharing.post(&mut number).await;
                tokio::time::sleep(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND).max(MIN_PAUSE))
                    .await;
            }
        };
        tokio::select! {
            () = draining => {}
            () = posting => {}
        }
        _ = tokio::time::timeout(MIN_PAUSE, sharing.post(&mut number)).await;
        drop(busy);
    });
    Ok(())
}

impl Sharing {
    /// Returns how many bytes that took.
    async fn post(&self, number: &mut u64) -> usize {
        let mut bytes = 0;
        for edges in self.ledger.take_unshared().chunks(EDGES_PER_NOTICE) {
            *number += 1;
            let posting = async {
                let edges = pack(edges).map_err(|cause| error!(Internal, "{cause}"))?;
                bytes += edges.len();
                self.servers.post(PREFIX, &Notice { number: *number, edges }).await
            };
            if let Err(error) = posting.await {
                tracing::debug!(%error, "the other servers miss some traffic");
            }
        }
        bytes
    }
}

impl Table for Sharing {
    fn prefix(&self) -> &'static str {
        PREFIX
    }

    /// What cannot be read is passed over: a graph is no reason to stop a server.
    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let mut heard = self.heard.lock();
        for Update { key, record } in updates.iter().filter(|update| !update.key.ends_with(self.servers.id()))
        {
            let Some(Notice { number, edges }) = record.as_ref().and_then(|record| record.json().ok()) else {
                heard.remove(&**key);
                continue;
            };
            if heard.insert(key.to_string(), number) != Some(number) {
                self.ledger.record(unpack(&edges).unwrap_or_default(), false);
            }
        }
        Ok(())
    }
}

fn pack(edges: &[Edge]) -> Result<String, BoxError> {
    let mut packer = ZlibEncoder::new(Vec::new(), Compression::default());
    std::io::Write::write_all(&mut packer, &serde_json::to_vec(edges)?)?;
    Ok(BASE64_STANDARD.encode(packer.finish()?))
}

fn unpack(text: &str) -> Result<Vec<Edge>, BoxError> {
    let mut json = Vec::new();
    ZlibDecoder::new(BASE64_STANDARD.decode(text)?.as_slice())
        .take(MAX_UNPACKED_BYTES)
        .read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
