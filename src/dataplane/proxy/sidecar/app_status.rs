//! Turns TCP callers away while the sidecar's application is down.
//!
//! Once a TLS handshake has finished, the caller may have sent data, and cannot move to another
//! instance. So after the application has failed to accept one connection, the sidecar checks on it
//! before each further handshake, and closes the connection instead if the application is still down.
//! Every kind of caller takes that for a failure to connect.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::Mutex;

use crate::runtime::{
    error::{Result, ensure},
    log,
};

/// Whether the application accepted the last connection.
#[derive(Default)]
pub(super) struct AppStatus {
    is_down: AtomicBool,
    /// Held during a probe. Callers are not authenticated yet, so all of them together may cause only
    /// one connection to a recovered application.
    probing: Mutex<()>,
}

impl AppStatus {
    pub(super) fn mark_down(&self) {
        self.is_down.store(true, Relaxed);
    }

    pub(super) fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// Fails if the application is known to be down, and `connect` confirms that.
    pub(super) async fn ensure_up<T, F>(&self, connect: impl FnOnce() -> F) -> Result<()>
    where
        F: Future<Output = Result<T>>,
    {
        if !self.is_down() {
            return Ok(());
        }
        match self.probing.try_lock() {
            Ok(_probing) => match Box::pin(connect()).await {
                Ok(_) => self.is_down.store(false, Relaxed),
                Err(error) => log::limited!(warn, %error, "the local service is not answering"),
            },
            // Use the result of the probe that is in progress.
            Err(_) => drop(self.probing.lock().await),
        }
        ensure!(!self.is_down(), Unavailable, "the application is down");
        Ok(())
    }
}
