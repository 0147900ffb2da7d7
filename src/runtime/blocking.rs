//! Runs CPU-heavy work away from the async worker threads.

use super::error::{Result, error};

/// For work that takes seconds on a large cluster.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| error!(Internal, "{cause}"))?
}
