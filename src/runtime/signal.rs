//! The operating system's request that the process shut down.

use super::error::{Result, error};

/// Returns a future that completes when the process receives `SIGTERM` or `SIGINT`, or Ctrl-C on
/// Windows. Pass it to [`Serve::with_graceful_shutdown`](crate::Serve::with_graceful_shutdown).
///
/// Calling this function installs handlers for those signals, which stay installed, so the signals
/// no longer end the process. Nothing else in the library handles signals.
///
/// # Errors
///
/// Fails with `Internal` if a handler cannot be installed.
pub fn shutdown_signal() -> Result<impl Future<Output = ()> + Send + 'static> {
    listen().map_err(|cause| error!(Internal, "cannot catch signals: {cause}"))
}

#[cfg(unix)]
fn listen() -> std::io::Result<impl Future<Output = ()> + Send + 'static> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn listen() -> std::io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut ctrl_c = tokio::signal::windows::ctrl_c()?;
    Ok(async move { _ = ctrl_c.recv().await })
}
