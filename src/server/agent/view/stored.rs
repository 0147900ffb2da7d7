//! Keeps an agent's copy of the catalog in its store, so that the agent can serve discovery after a
//! restart during an outage.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::catalog::CatalogView;
use crate::{
    cluster::store::{replica::Replica, writer::Writer},
    feed::items::catalog_items,
    remote::feed::TopicState,
    runtime::{
        blocking::run_blocking,
        clock,
        error::{Result, error},
    },
    server::{agent::server_link::ServerLink, node::protocol::CatalogSnapshot},
};

const SNAPSHOT_KEY: &str = "agent/view";
/// The store key of the time at which the snapshot was current.
const SNAPSHOT_TIME_KEY: &str = "agent/view-time";
/// The snapshot is stored whole, so the larger it is, the less often it is written. This is the average
/// rate.
const STORED_BYTES_PER_SECOND: f64 = 200_000.0;
const MIN_STORE_INTERVAL: Duration = Duration::from_millis(250);

/// Returns the stored catalog, and the time at which it was current.
pub(super) async fn load(replica: &Replica) -> Result<Option<(TopicState, SystemTime)>> {
    // These two calls to `write` only read a record, and change nothing.
    let snapshot: Option<CatalogSnapshot> =
        replica.write(|writer| writer.get(SNAPSHOT_KEY)).await?;
    let stored_at = replica
        .write(|writer| writer.get(SNAPSHOT_TIME_KEY))
        .await?;
    let Some(snapshot) = snapshot else {
        return Ok(None);
    };
    let items = catalog_items(&snapshot.nodes, &snapshot.instances)?;
    let stored_at = stored_at.unwrap_or_else(clock::now);
    Ok(Some((TopicState::seed(items, snapshot.index), stored_at)))
}

impl ServerLink {
    /// Stores the catalog after its changes. Never returns.
    pub(crate) async fn store_view(self: Arc<Self>) {
        let mut catalog = self.view.watch_catalog();
        loop {
            let Some(view) = Option::clone(&*catalog.changed().await) else {
                continue;
            };
            let size = self.store_catalog(view).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot store the cached catalog");
                0
            });
            let interval = Duration::from_secs_f64(size as f64 / STORED_BYTES_PER_SECOND);
            tokio::time::sleep(interval.max(MIN_STORE_INTERVAL)).await;
        }
    }

    /// Returns the size of the stored snapshot.
    async fn store_catalog(&self, view: CatalogView) -> Result<usize> {
        let current_at = clock::now() - self.view.stale_for().unwrap_or_default();
        let encoding = run_blocking(move || {
            let snapshot = CatalogSnapshot {
                index: view.index,
                nodes: view.nodes.values().cloned().collect(),
                instances: view.instances.values().cloned().collect(),
            };
            serde_json::to_vec(&snapshot).map_err(|cause| error!(Internal, "{cause}"))
        });
        let encoded = Bytes::from(encoding.await?);
        let store = |writer: &mut Writer<'_>| {
            writer.set(SNAPSHOT_KEY, Some(encoded.clone()))?;
            writer.put(SNAPSHOT_TIME_KEY, &current_at)
        };
        self.local_catalog.replica.write(store).await?;
        Ok(encoded.len())
    }
}
