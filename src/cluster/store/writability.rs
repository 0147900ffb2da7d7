//! Whether the store takes writes. A full store refuses them, and can still be read.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::replica::Replica;
use crate::runtime::{
    backoff::Backoff,
    error::{Error, ErrorKind, Result},
    watch::Watch,
};

/// A record whose only use is to be written.
const PROBE_KEY: &str = "~probe";

impl Error {
    /// Whether a write failed because of the store, and not because of what was to be written or who asked.
    pub(crate) fn is_store_failure(&self) -> bool {
        self.is_transient() || self.kind() == ErrorKind::Internal
    }
}

impl Replica {
    /// Why the last write failed, or `None` if it succeeded.
    pub(crate) fn write_failure(&self) -> Watch<Option<Error>> {
        self.write_failure.watch()
    }

    /// Finds out whether the store takes a write now.
    pub(crate) async fn probe_writes(&self) -> Result<()> {
        self.write(|writer| {
            writer.rewrite(PROBE_KEY, Bytes::new(), 0);
            Ok(())
        })
        .await
    }

    /// Grants a lease. That is a write, which a full store refuses.
    pub(crate) async fn grant_lease(&self, ttl: Duration) -> Result<u64> {
        self.store
            .grant_lease(ttl)
            .await
            .inspect_err(|error| self.note_failed_write(error))
    }

    /// Passes the outcome of a write on, unless it failed only because the store refuses writes. For what a server
    /// writes as it starts, and writes again later.
    pub(crate) fn unless_read_only(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.is_store_failure() && self.write_failure().get().is_some() => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) fn note_failed_write(&self, error: &Error) {
        self.write_failure.update(|failure| {
            (failure.is_none() && error.is_store_failure()).then(|| {
                tracing::error!(%error, "the store does not take writes");
                Some(error.clone())
            })
        });
    }

    pub(super) fn note_committed_write(&self) {
        self.write_failure.update(|failure| {
            failure.is_some().then(|| {
                tracing::info!("the store takes writes again");
                None
            })
        });
    }

    /// After a failed write, keeps trying one, so that the failure is cleared when the store recovers. Never returns.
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
