//! Shares traffic reports between servers, so that each server has the whole service graph.
//!
//! Servers do not connect to each other. Each server keeps overwriting one record in the store with
//! a *batch* of the edges that have been reported to it since its last write. The other servers
//! receive every version of that record from the store's change feed, and add its edges to their
//! own figures.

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

/// The key of a server's record is this prefix followed by the server's ID.
const PREFIX: &str = "~traffic/";
/// The shortest time between two batches. It does not apply after a batch of
/// [`MAX_EDGES_PER_BATCH`] edges, when more edges are probably waiting.
const MIN_PUBLISH_INTERVAL: Duration = Duration::from_secs(2);
/// Limits the write rate. etcd keeps every version of a record until it is compacted, and traffic
/// reports must not fill it up.
const MAX_BYTES_PER_SECOND: f64 = 4000.0;
/// The most edges in one batch. After a full batch with the longest possible service names,
/// [`MAX_BYTES_PER_SECOND`] delays the next batch by about half a minute.
const MAX_EDGES_PER_BATCH: usize = 250;
/// The most received batches that can wait to be counted. Further batches are dropped.
const MAX_QUEUED_BATCHES: usize = 64;
/// The largest size of a received batch's JSON. A larger batch is ignored.
const MAX_DECOMPRESSED_BYTES: u64 = 4 << 20;

/// The content of a server's record.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TrafficBatch {
    /// A sequence number, so that a batch is not counted again when the replica reloads the store.
    number: u64,
    /// A JSON list of edges, compressed with zlib and encoded in base64.
    edges: String,
}

/// Publishes this server's batches, and receives the other servers' batches as a [`Table`].
struct TrafficSharing {
    traffic: Arc<TrafficStore>,
    election: Arc<Election>,
    /// The last sequence number of each server, by record key. This is `None` until the initial
    /// load, whose batches predate this server and are not counted.
    last_numbers: Mutex<Option<HashMap<String, u64>>>,
    /// Queues the received batches for a separate task. The change feed also carries changes that
    /// deny access, so the feed must not wait for the traffic store.
    incoming: mpsc::Sender<String>,
}

/// Starts the task that publishes and receives batches. The task publishes a last batch when
/// `lifecycle` drains.
pub(crate) fn start(cluster: &ClusterInner, lifecycle: &Lifecycle) -> Result<()> {
    let (incoming, mut incoming_batches) = mpsc::channel::<String>(MAX_QUEUED_BATCHES);

    let sharing = Arc::new(TrafficSharing {
        traffic: cluster.traffic.clone(),
        election: cluster.election.clone(),
        last_numbers: Mutex::default(),
        incoming,
    });
    let draining = lifecycle.reached(Phase::Draining);
    let drain_guard = lifecycle.drain_guard();
    cluster.stored.replica.attach(sharing.clone())?;
    lifecycle.spawn(async move {
        let mut number = 0;
        let publishing = async {
            loop {
                tokio::time::sleep(sharing.publish(&mut number).await).await;
            }
        };
        let receiving = async {
            while let Some(edges) = incoming_batches.recv().await {
                sharing
                    .traffic
                    .record_from_server(decode_edges(&edges).unwrap_or_default());
            }
        };
        tokio::select! {
            () = draining => {}
            () = publishing => {}
            () = receiving => {}
        }
        _ = tokio::time::timeout(MIN_PUBLISH_INTERVAL, sharing.publish(&mut number)).await;
        drop(drain_guard);
    });
    Ok(())
}

impl TrafficSharing {
    /// Publishes the next batch, if there are edges that have not been shared yet, and increments
    /// the sequence `number` for it. Returns how long to wait before publishing again.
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
                .put_under_lease(
                    PREFIX,
                    &TrafficBatch {
                        number: *number,
                        edges,
                    },
                )
                .await
        };
        if let Err(error) = publishing.await {
            tracing::debug!(%error, "cannot share a traffic report with the other servers");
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

    /// Queues the new batches of the other servers. Skips unreadable records, because a gap in the
    /// graph is no reason to stop a server.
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

/// Encodes `edges` for [`TrafficBatch::edges`].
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
