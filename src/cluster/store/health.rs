//! Whether this server can reach a store that it shares, and catching up with what others have written.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use tokio::sync::Mutex;

use super::replica::Replica;
use crate::{
    parts::transaction::Transaction,
    runtime::{
        clock,
        error::{Error, Result, error},
        watch::{Publisher, Watch},
    },
};

/// Enough for etcd to elect a leader, and less than a server's lease.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct StoreHealth {
    lost: Publisher<Option<CutOff>>,
    /// How many barriers have begun.
    begun: AtomicU64,
    /// The number of the last one to succeed. Those who wait for this lock share the next.
    passed: Mutex<u64>,
    /// Set for good once the store has gone back in time. What this server holds may then be the only copy.
    pub(super) rewound: OnceLock<Error>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct CutOff {
    pub(crate) since: SystemTime,
    pub(crate) error: Error,
}

impl Default for StoreHealth {
    fn default() -> Self {
        Self {
            lost: Publisher::new(None),
            begun: 0.into(),
            passed: Mutex::new(0),
            rewound: OnceLock::new(),
        }
    }
}

impl Replica {
    /// `None` while the store answers, and always for one that is not shared.
    pub(crate) fn cut_off(&self) -> Watch<Option<CutOff>> {
        self.contact.lost.watch()
    }

    /// Resolves once this server is cut off.
    pub(crate) async fn lost(&self) -> Error {
        let mut lost = self.cut_off();
        loop {
            if let Some(cut_off) = &*lost.wait_for(Option::is_some).await {
                return cut_off.error.clone();
            }
        }
    }

    /// Returns when the tables show every write that any server had acknowledged before the call.
    pub(crate) async fn sync(&self) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        tokio::select! {
            biased;
            error = self.lost() => Err(error),
            outcome = self.probe() => outcome,
        }
    }

    /// [`sync`](Self::sync) that tries even while cut off, which is how that ends.
    pub(crate) async fn probe(&self) -> Result<()> {
        let StoreHealth {
            lost,
            begun,
            passed,
            rewound,
        } = &self.contact;
        rewound.get().cloned().map_or(Ok(()), Err)?;
        let arrived = begun.load(Ordering::SeqCst);
        let mut passed = passed.lock().await;
        if *passed > arrived {
            return Ok(());
        }
        let (number, since) = (begun.fetch_add(1, Ordering::SeqCst) + 1, clock::now());
        let mut cause = error!(Unavailable, "it does not answer");
        let attempts = async {
            while let Err(error) = self.barrier().await
                && rewound.get().is_none()
            {
                cause = error;
                tokio::time::sleep(RETRY).await;
            }
        };
        let is_answered = tokio::time::timeout(STORE_TIMEOUT, attempts).await.is_ok();
        rewound.get().cloned().map_or(Ok(()), Err)?;
        if is_answered {
            *passed = number;
            if lost.watch().get().is_some() {
                tracing::info!("the store answers again");
                self.freshness.set(None);
                lost.publish(None);
            }
            return Ok(());
        }
        let error = error!(
            Unavailable,
            "this server is cut off from the store's quorum: {cause}"
        );
        self.freshness
            .set(self.freshness.stale_since().or(Some(since)));
        lost.update(|lost| {
            lost.is_none().then(|| {
                tracing::warn!(%error, "refusing writes, and serving only stale reads");
                Some(CutOff {
                    since,
                    error: error.clone(),
                })
            })
        });
        Err(error)
    }

    async fn barrier(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let revision = self.store.commit(Transaction::default()).await?.revision;
        self.check_not_rewound(applied, revision)?;
        self.reached(revision).await;
        Ok(())
    }

    /// A store that has lost its disk, or been restored, can come back with the same ID and an earlier `revision`.
    pub(super) fn check_not_rewound(&self, applied: u64, revision: u64) -> Result<()> {
        if revision < applied {
            self.note_rollback(&format!(
                "it was at revision {applied}, and is at {revision}"
            ));
        }
        self.contact.rewound.get().cloned().map_or(Ok(()), Err)
    }

    /// Cuts this server off for good from a shared store.
    pub(super) fn note_rollback(&self, evidence: &str) {
        let StoreHealth { lost, rewound, .. } = &self.contact;
        if self.store.is_shared() && rewound.get().is_none() {
            let error = rewound.get_or_init(|| gone_back(evidence));
            tracing::error!(%error, "refusing writes, and serving only stale reads");
            let since = self.freshness.stale_since().unwrap_or_else(clock::now);
            self.freshness.set(Some(since));
            lost.publish(Some(CutOff {
                since,
                error: error.clone(),
            }));
        }
    }
}

/// The error of a server whose store has gone back in time.
pub(super) fn gone_back(evidence: &str) -> Error {
    error!(
        Unavailable,
        "this server is cut off for good: the store has gone back in time ({evidence}); \
         run `meshpact snapshot save --stale` before you restart it"
    )
}
