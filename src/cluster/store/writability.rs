//! Tracks whether the store accepts writes. A full store refuses writes, but can still be read.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::replica::Replica;
use crate::runtime::{
    backoff::Backoff,
    error::{Error, ErrorKind, Result},
    watch::Watch,
};

/// The key of an empty record that is written only to test whether writes succeed.
const PROBE_KEY: &str = "~probe";

impl Error {
    /// Returns whether a write failed because of the store, rather than because of the data or the
    /// caller.
    pub(crate) fn is_store_failure(&self) -> bool {
        self.is_transient() || self.kind() == ErrorKind::Internal
    }
}

impl Replica {
    /// Watches the reason why the store refuses writes. The value is `None` once a write succeeds.
    pub(crate) fn write_failure(&self) -> Watch<Option<Error>> {
        self.write_failure.watch()
    }

    /// Tests whether the store accepts a write now.
    pub(crate) async fn probe_writes(&self) -> Result<()> {
        self.write(|writer| {
            // A create index of 0 makes the record count as created by this write.
            writer.force_put(PROBE_KEY, Bytes::new(), 0);
            Ok(())
        })
        .await
    }

    /// Grants a lease. A grant is a write, so a failure marks the store as refusing writes.
    pub(crate) async fn grant_lease(&self, ttl: Duration) -> Result<u64> {
        self.store
            .grant_lease(ttl)
            .await
            .inspect_err(|error| self.note_failed_write(error))
    }

    /// Returns `outcome`, but turns its error into `Ok` if the cause is that the store refuses
    /// writes.
    ///
    /// This lets a server start on a full store. Use it only for writes that are repeated later.
    pub(crate) fn ignore_if_read_only(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.is_store_failure() && self.write_failure().get().is_some() => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Records that the store refuses writes, unless `error` is not the store's fault.
    pub(super) fn note_failed_write(&self, error: &Error) {
        self.write_failure.update(|failure| {
            (failure.is_none() && error.is_store_failure()).then(|| {
                tracing::error!(%error, "the store does not take writes");
                Some(error.clone())
            })
        });
    }

    /// Records that the store accepts writes.
    pub(super) fn note_committed_write(&self) {
        self.write_failure.update(|failure| {
            failure.is_some().then(|| {
                tracing::info!("the store takes writes again");
                None
            })
        });
    }

    /// After a write has failed, retries a probe write until one succeeds. This clears the failure
    /// when the store recovers, even if nothing else is written. Never returns.
    pub(super) async fn probe_until_writable(self: Arc<Self>) {
        loop {
            self.write_failure().wait_for(Option::is_some).await;
            // The first delay is long, because a small probe can succeed where a larger write keeps
            // failing. Tasks that retry as soon as the failure is cleared would then spin.
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(1));
            backoff.wait().await;
            while self.write_failure().get().is_some() && self.probe_writes().await.is_err() {
                backoff.wait().await;
            }
        }
    }
}
