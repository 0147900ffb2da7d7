//! Passing reports of traffic on to the other servers, so that each has the whole graph.
//!
//! Servers do not talk to each other. Each overwrites one record with what it has newly heard, and the others add up
//! every version that the store's feed brings them.

use std::{collections::HashMap, io::Read, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::ZlibDecoder, write::ZlibEncoder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{
    cluster::{
        ClusterInner,
        election::Election,
        store::replica::{Table, Update},
        traffic::store::TrafficStore,
    },
    model::traffic::edge::Edge,
    runtime::{
        BoxError,
        error::{Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::Batch,
    },
};

const PREFIX: &str = "~traffic/";
const MIN_PUBLISH_INTERVAL: Duration = Duration::from_secs(2);
/// etcd keeps every version until it is compacted, and a graph must not be what fills it.
const MAX_BYTES_PER_SECOND: f64 = 4000.0;
/// With the longest names, the pause after this many is about half a minute.
const MAX_EDGES_PER_BATCH: usize = 250;
const MAX_QUEUED_BATCHES: usize = 64;
const MAX_DECOMPRESSED_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TrafficBatch {
    /// Counts up, so that one is not added again when the store is reloaded.
    number: u64,
    /// A JSON list, deflated, in base64.
    edges: String,
}

struct TrafficSharing {
    traffic: Arc<TrafficStore>,
    election: Arc<Election>,
    /// The last number from each server; `None` until the records that were there before us are known.
    last_numbers: Mutex<Option<HashMap<String, u64>>>,
    /// The store's feed carries denials too, and must not wait for the ledger.
    incoming: mpsc::Sender<String>,
}

pub(crate) fn start(cluster: &ClusterInner, lifecycle: &Lifecycle) -> Result<()> {
    let (incoming, mut received) = mpsc::channel::<String>(MAX_QUEUED_BATCHES);

    let sharing = Arc::new(TrafficSharing {
        traffic: cluster.ledger.clone(),
        election: cluster.servers.clone(),
        last_numbers: Mutex::default(),
        incoming,
    });
    let draining = lifecycle.reached(Phase::Draining);
    let busy = lifecycle.busy();
    cluster.stored.replica.attach(sharing.clone())?;
    lifecycle.spawn(async move {
        let mut number = 0;
        let publishing = async {
            loop {
                tokio::time::sleep(sharing.publish(&mut number).await).await;
            }
        };
        let receiving = async {
            while let Some(edges) = received.recv().await {
                sharing
                    .traffic
                    .record(decode_edges(&edges).unwrap_or_default(), false);
            }
        };
        tokio::select! {
            () = draining => {}
            () = publishing => {}
            () = receiving => {}
        }
        _ = tokio::time::timeout(MIN_PUBLISH_INTERVAL, sharing.publish(&mut number)).await;
        drop(busy);
    });
    Ok(())
}

impl TrafficSharing {
    /// Returns how long to wait until the next.
    async fn publish(&self, number: &mut u64) -> Duration {
        let edges = self.traffic.take_unshared(MAX_EDGES_PER_BATCH);
        let mut bytes = 0;
        if edges.is_empty() {
            return MIN_PUBLISH_INTERVAL;
        }
        *number += 1;
        let publishing = async {
            let edges = encode_edges(&edges).map_err(|cause| error!(Internal, "{cause}"))?;
            bytes = edges.len();
            self.election
                .post(
                    PREFIX,
                    &TrafficBatch {
                        number: *number,
                        edges,
                    },
                )
                .await
        };
        if let Err(error) = publishing.await {
            tracing::debug!(%error, "the other servers miss some traffic");
        }
        let delay = Duration::from_secs_f64(bytes as f64 / MAX_BYTES_PER_SECOND);
        if edges.len() == MAX_EDGES_PER_BATCH {
            delay
        } else {
            delay.max(MIN_PUBLISH_INTERVAL)
        }
    }
}

impl Table for TrafficSharing {
    fn prefix(&self) -> &'static str {
        PREFIX
    }

    /// What cannot be read is passed over: a graph is no reason to stop a server.
    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let mut last_numbers = self.last_numbers.lock();
        let is_loaded = last_numbers.is_some();
        let last_numbers = last_numbers.get_or_insert_default();
        let from_other_servers = updates
            .iter()
            .filter(|update| !update.key.ends_with(self.election.id()));
        for Update { key, record } in from_other_servers {
            let Some(TrafficBatch { number, edges }) =
                record.as_ref().and_then(|record| record.json().ok())
            else {
                last_numbers.remove(&**key);
                continue;
            };
            if last_numbers.insert(key.to_string(), number) != Some(number) && is_loaded {
                _ = self.incoming.try_send(edges);
            }
        }
        Ok(())
    }
}

fn encode_edges(edges: &[Edge]) -> Result<String, BoxError> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    std::io::Write::write_all(&mut encoder, &serde_json::to_vec(edges)?)?;
    Ok(BASE64_STANDARD.encode(encoder.finish()?))
}

fn decode_edges(text: &str) -> Result<Vec<Edge>, BoxError> {
    let mut json = Vec::new();
    ZlibDecoder::new(BASE64_STANDARD.decode(text)?.as_slice())
        .take(MAX_DECOMPRESSED_BYTES)
        .read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
