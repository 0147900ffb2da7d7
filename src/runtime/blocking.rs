//! Runs CPU-heavy work away from the async worker threads.

use super::error::{Result, error};

/// Runs `work` on tokio's blocking pool. Use this for work that can take seconds on a large
/// cluster.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| error!(Internal, "{cause}"))?
}
