//! Catches the signals that ask the process to stop.

use meshpact::Result;
#[cfg(unix)]
use meshpact::{Error, ErrorKind};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A listener for `SIGTERM` and `SIGINT`, or for Ctrl-C on systems other than Unix.
pub struct StopSignals {
    #[cfg(unix)]
    terminate: Signal,
    #[cfg(unix)]
    interrupt: Signal,
}

impl StopSignals {
    /// Runs `future` and returns its output, or returns `None` if a signal arrives first.
    pub async fn run_until_stopped<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            value = future => Some(value),
            () = self.recv() => None,
        }
    }
}

#[cfg(unix)]
impl StopSignals {
    /// Installs the signal handlers.
    pub fn listen() -> Result<Self> {
        const SIGXFSZ: i32 = 25;
        let listen = |kind| {
            signal(kind).map_err(|cause| {
                Error::new(
                    ErrorKind::Internal,
                    format_args!("cannot catch signals: {cause}"),
                )
            })
        };
        // With a handler for SIGXFSZ, a write past the file size limit returns an error instead of
        // killing the process. The handler stays installed after tokio's `Signal` is dropped.
        drop(listen(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal.
    pub async fn recv(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl StopSignals {
    pub fn listen() -> Result<Self> {
        Ok(Self {})
    }

    /// Waits for the next Ctrl-C.
    pub async fn recv(&mut self) {
        _ = tokio::signal::ctrl_c().await;
    }
}
