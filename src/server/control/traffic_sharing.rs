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
const MIN_PAUSE: Duration = Duration::from_secs(2);
/// etcd keeps every version until it is compacted, and a graph must not be what fills it.
const BYTES_PER_SECOND: f64 = 4000.0;
/// With the longest names, the pause after this many is about half a minute.
const EDGES_PER_NOTICE: usize = 250;
const MAX_UNREAD_NOTICES: usize = 64;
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
    ledger: Arc<TrafficStore>,
    servers: Arc<Election>,
    /// The last number from each server; `None` until the records that were there before us are known.
    heard: Mutex<Option<HashMap<String, u64>>>,
    /// The store's feed carries denials too, and must not wait for the ledger.
    unread: mpsc::Sender<String>,
}

pub(crate) fn share(cluster: &ClusterInner, lifecycle: &Lifecycle) -> Result<()> {
    let ((unread, mut notices), ledger) = (
        mpsc::channel::<String>(MAX_UNREAD_NOTICES),
        cluster.ledger.clone(),
    );
    let sharing = Sharing {
        ledger,
        servers: cluster.servers.clone(),
        heard: Mutex::default(),
        unread,
    };
    let (sharing, draining, busy) = (
        Arc::new(sharing),
        lifecycle.reached(Phase::Draining),
        lifecycle.busy(),
    );
    cluster.stored.replica.attach(sharing.clone())?;
    lifecycle.spawn(async move {
        let mut number = 0;
        let posting = async {
            loop {
                tokio::time::sleep(sharing.post(&mut number).await).await;
            }
        };
        let reading = async {
            while let Some(edges) = notices.recv().await {
                sharing
                    .ledger
                    .record(unpack(&edges).unwrap_or_default(), false);
            }
        };
        tokio::select! {
            () = draining => {}
            () = posting => {}
            () = reading => {}
        }
        _ = tokio::time::timeout(MIN_PAUSE, sharing.post(&mut number)).await;
        drop(busy);
    });
    Ok(())
}

impl Sharing {
    /// Returns how long to wait until the next.
    async fn post(&self, number: &mut u64) -> Duration {
        let (edges, mut bytes) = (self.ledger.take_unshared(EDGES_PER_NOTICE), 0);
        if edges.is_empty() {
            return MIN_PAUSE;
        }
        *number += 1;
        let posting = async {
            let edges = pack(&edges).map_err(|cause| error!(Internal, "{cause}"))?;
            bytes = edges.len();
            self.servers
                .post(
                    PREFIX,
                    &Notice {
                        number: *number,
                        edges,
                    },
                )
                .await
        };
        if let Err(error) = posting.await {
            tracing::debug!(%error, "the other servers miss some traffic");
        }
        let pause = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        if edges.len() == EDGES_PER_NOTICE {
            pause
        } else {
            pause.max(MIN_PAUSE)
        }
    }
}

impl Table for Sharing {
    fn prefix(&self) -> &'static str {
        PREFIX
    }

    /// What cannot be read is passed over: a graph is no reason to stop a server.
    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let mut heard = self.heard.lock();
        let (are_news, heard) = (heard.is_some(), heard.get_or_insert_default());
        for Update { key, record } in updates
            .iter()
            .filter(|update| !update.key.ends_with(self.servers.id()))
        {
            let Some(Notice { number, edges }) =
                record.as_ref().and_then(|record| record.json().ok())
            else {
                heard.remove(&**key);
                continue;
            };
            if heard.insert(key.to_string(), number) != Some(number) && are_news {
                _ = self.unread.try_send(edges);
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
