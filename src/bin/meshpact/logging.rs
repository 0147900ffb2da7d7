//! Sets up the diagnostic log on standard error, and a proxy's access log.

use std::{fs::OpenOptions, io, path::Path, sync::mpsc, thread, time::Duration};

use meshpact::{Error, ErrorKind, Result};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, Targets},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::input::is_stdio;

/// The `tracing` target of the events that make up the access log.
const ACCESS_LOG_TARGET: &str = "meshpact::access";
/// How many access log lines may be queued for writing. Further lines are dropped, so that a slow
/// disk or a stalled reader never blocks a request.
const MAX_QUEUED_ACCESS_LINES: usize = 32_768;
/// How many diagnostic log lines may be queued for writing. Further lines are dropped.
const MAX_QUEUED_LOG_LINES: usize = 4096;

/// How long the process waits at exit for the queued lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Flushes the queued log lines when it is dropped.
pub struct FlushGuard(Vec<WorkerGuard>);

/// Installs the global subscriber. `default_level` applies unless `RUST_LOG` is set. Each log is
/// written by its own background thread.
pub fn init(default_level: &str, access_log: Option<&Path>) -> Result<FlushGuard> {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default_level));
    let writer_builder = |lines| NonBlockingBuilder::default().buffered_lines_limit(lines);
    let (stderr, log_guard) = writer_builder(MAX_QUEUED_LOG_LINES).finish(io::stderr());
    let log_layer = fmt::layer()
        .with_target(false)
        .with_writer(stderr)
        .log_internal_errors(false);
    let Some(path) = access_log else {
        tracing_subscriber::registry()
            .with(log_layer)
            .with(filter)
            .init();
        return Ok(FlushGuard(vec![log_guard]));
    };
    let (writer, access_guard) = if is_stdio(path) {
        writer_builder(MAX_QUEUED_ACCESS_LINES).finish(io::stdout())
    } else {
        let file = OpenOptions::new().append(true).create(true).open(path);
        let file = file.map_err(|cause| {
            Error::new(
                ErrorKind::Invalid,
                format_args!("{}: {cause}", path.display()),
            )
        })?;
        writer_builder(MAX_QUEUED_ACCESS_LINES).finish(file)
    };
    let json = fmt::layer()
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .with_span_list(false);
    let access_layer = json
        .with_level(false)
        .with_target(false)
        .with_writer(writer)
        .log_internal_errors(false);
    let all_but_access_log = Targets::new()
        .with_default(LevelFilter::TRACE)
        .with_target(ACCESS_LOG_TARGET, LevelFilter::OFF);
    tracing_subscriber::registry()
        .with(log_layer.with_filter(filter.and(all_but_access_log)))
        .with(
            access_layer
                .with_filter(Targets::new().with_target(ACCESS_LOG_TARGET, LevelFilter::DEBUG)),
        )
        .init();
    Ok(FlushGuard(vec![log_guard, access_guard]))
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        // Drop the guards on another thread, and wait only for a limited time. Dropping a guard
        // whose queue is full prints an error to standard output, which blocks if nothing reads it.
        let guards = std::mem::take(&mut self.0);
        let (done_sender, done_receiver) = mpsc::channel::<()>();
        _ = thread::Builder::new().spawn(move || drop((guards, done_sender)));
        // Nothing is ever sent. The wait ends when the thread drops the sender, after the guards.
        _ = done_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}
