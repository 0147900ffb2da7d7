//! Catches the signals that ask the process to stop, or to reload its files.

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

#[derive(Clone, Copy)]
pub enum StopSignal {
    #[cfg_attr(not(unix), allow(dead_code))]
    Terminate,
    Interrupt,
}

/// A listener for `SIGHUP`. On systems other than Unix, it never reports a signal.
pub struct Hangups(#[cfg(unix)] Signal);

impl StopSignals {
    /// Runs `future` and returns its output, or returns `None` if a signal arrives first.
    pub async fn run_until_stopped<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            value = future => Some(value),
            _ = self.recv() => None,
        }
    }
}

#[cfg(unix)]
impl StopSignals {
    /// Installs the signal handlers.
    pub fn listen() -> Result<Self> {
        const SIGXFSZ: i32 = 25;
        // With a handler for SIGXFSZ, a write past the file size limit returns an error instead of
        // killing the process. The handler stays installed after tokio's `Signal` is dropped.
        drop(listen_for(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self {
            terminate: listen_for(SignalKind::terminate())?,
            interrupt: listen_for(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal.
    pub async fn recv(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.terminate.recv() => StopSignal::Terminate,
            _ = self.interrupt.recv() => StopSignal::Interrupt,
        }
    }
}

#[cfg(unix)]
impl Hangups {
    pub fn listen() -> Result<Self> {
        listen_for(SignalKind::hangup()).map(Self)
    }

    pub async fn recv(&mut self) {
        self.0.recv().await;
    }
}

#[cfg(unix)]
fn listen_for(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|cause| {
        Error::new(
            ErrorKind::Internal,
            format_args!("cannot catch signals: {cause}"),
        )
    })
}

#[cfg(not(unix))]
impl StopSignals {
    pub fn listen() -> Result<Self> {
        Ok(Self {})
    }

    /// Waits for the next Ctrl-C.
    pub async fn recv(&mut self) -> StopSignal {
        _ = tokio::signal::ctrl_c().await;
        StopSignal::Interrupt
    }
}

#[cfg(not(unix))]
impl Hangups {
    pub fn listen() -> Result<Self> {
        Ok(Self())
    }

    pub async fn recv(&mut self) {
        std::future::pending().await
    }
}
