//! The log on standard error, and the access log.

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

const ACCESS: &str = "meshpact::access";
/// How many lines may wait to be written. Further lines are dropped, so that a slow disk or a reader that has
/// stopped never holds up a call.
const MAX_WAITING_ACCESS_LINES: usize = 32_768;
const MAX_WAITING_LOG_LINES: usize = 4096;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Writes the lines that are still waiting when it is dropped.
pub struct Flush(Vec<WorkerGuard>);

/// Each log is written by a thread of its own.
pub fn start(level: &str, access_log: Option<&Path>) -> Result<Flush> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
    let queue = |lines| NonBlockingBuilder::default().buffered_lines_limit(lines);
    let (stderr, log_guard) = queue(MAX_WAITING_LOG_LINES).finish(io::stderr());
    let log = fmt::layer()
        .with_target(false)
        .with_writer(stderr)
        .log_internal_errors(false);
    let Some(path) = access_log else {
        tracing_subscriber::registry().with(log).with(filter).init();
        return Ok(Flush(vec![log_guard]));
    };
    let (writer, access_guard) = if path.as_os_str() == "-" {
        queue(MAX_WAITING_ACCESS_LINES).finish(io::stdout())
    } else {
        let file = OpenOptions::new().append(true).create(true).open(path);
        let file = file.map_err(|cause| {
            Error::new(
                ErrorKind::Invalid,
                format_args!("{}: {cause}", path.display()),
            )
        })?;
        queue(MAX_WAITING_ACCESS_LINES).finish(file)
    };
    let json = fmt::layer()
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .with_span_list(false);
    let access = json
        .with_level(false)
        .with_target(false)
        .with_writer(writer)
        .log_internal_errors(false);
    let the_rest = Targets::new()
        .with_default(LevelFilter::TRACE)
        .with_target(ACCESS, LevelFilter::OFF);
    tracing_subscriber::registry()
        .with(log.with_filter(filter.and(the_rest)))
        .with(access.with_filter(Targets::new().with_target(ACCESS, LevelFilter::DEBUG)))
        .init();
    Ok(Flush(vec![log_guard, access_guard]))
}

impl Drop for Flush {
    /// A guard whose queue is full complains on standard output, which may be blocked too.
    fn drop(&mut self) {
        let guards = std::mem::take(&mut self.0);
        let (flushing, flushed) = mpsc::channel::<()>();
        _ = thread::Builder::new().spawn(move || drop((guards, flushing)));
        _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}
