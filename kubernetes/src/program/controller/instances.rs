//! Copies the cluster's endpoints to the servers' catalog. They are all on the node that has the cluster's name,
//! and the controller touches no other node.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use meshpact::{
    Error, ErrorKind, Result,
    model::{Instance, InstanceKey},
};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Controller, RESYNC_INTERVAL};
use crate::catalog::{InstanceMap, KubernetesCatalog};

const MAX_CONCURRENT_WRITES: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Controller {
    /// Never returns.
    pub(super) async fn sync_instances(&self, catalog: &KubernetesCatalog) {
        let mut has_failed = false;
        loop {
            let outcome = self.compare_then_follow(catalog).await;
            if let Err(error) = &outcome {
                if !has_failed {
                    tracing::warn!(%error, "cannot update the catalog; trying again");
                }
                sleep(RETRY_DELAY).await;
            }
            has_failed = outcome.is_err();
        }
    }

    /// Repairs every difference from the servers, and then writes only what changes until the next resync.
    async fn compare_then_follow(&self, catalog: &KubernetesCatalog) -> Result<()> {
        let mut instances = catalog.all_instances();
        if instances.stale_for().is_some() {
            // Another replica may have written newer endpoints than this one has seen.
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the endpoints are out of date",
            ));
        }
        let stored = self
            .remote
            .nodes()
            .instances(&self.args.cluster_name)
            .await?;
        let mut written: Arc<InstanceMap> =
            Arc::new(stored.into_iter().map(|it| (it.key(), it.into())).collect());
        let mut desired = instances.wait_for(|_| true).await;
        let resync_at = Instant::now() + RESYNC_INTERVAL;
        loop {
            let changes = desired.changes_since(&written).filter(|change| {
                // The servers fill in some fields of the node and of the check.
                change.old.zip(change.new).is_none_or(|(old, new)| {
                    old.service != new.service || old.health() != new.health()
                })
            });
            let writes = Vec::from_iter(changes.map(|change| self.write(change.key, change.new)));
            stream::iter(writes)
                .buffer_unordered(MAX_CONCURRENT_WRITES)
                .try_collect::<()>()
                .await?;
            written = desired;
            match timeout_at(resync_at, instances.changed()).await {
                Ok(latest) if Instant::now() < resync_at => desired = latest,
                _ => return Ok(()),
            }
        }
    }

    async fn write(&self, key: &InstanceKey, instance: Option<&Arc<Instance>>) -> Result<()> {
        let nodes = self.remote.nodes();
        let outcome = match instance {
            Some(instance) => nodes.register(instance).await,
            None => nodes.deregister(key).await,
        };
        match outcome {
            // One endpoint that the servers will never take must not hold up the others.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Conflict
                ) =>
            {
                tracing::warn!(%error, "the servers refuse the endpoint {}/{}", key.namespace, key.id);
                Ok(())
            }
            outcome => outcome,
        }
    }
}
