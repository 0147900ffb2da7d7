//! Sets up the diagnostic log on standard error, and a proxy's access log or a node's audit log.

use std::{
    fs::OpenOptions,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use clap::ValueEnum;
use meshpact::{Error, ErrorKind, Result};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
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
/// The `tracing` target of the events that make up the audit log.
const AUDIT_LOG_TARGET: &str = "meshpact::audit";
/// How many access log lines may be queued for writing. Further lines are dropped, so that a slow
/// disk or a stalled reader never blocks a request.
const MAX_QUEUED_ACCESS_LINES: usize = 32_768;
/// How many diagnostic log lines may be queued for writing. Further lines are dropped.
const MAX_QUEUED_LOG_LINES: usize = 4096;

/// How long the process waits at exit for the queued lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Flushes the queued log lines when it is dropped.
pub struct FlushGuard(Vec<WorkerGuard>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub struct LogSettings {
    /// The filter that applies unless `RUST_LOG` is set.
    pub default_filter: &'static str,
    pub format: LogFormat,
    pub event_log: Option<EventLog>,
}

/// A log of one kind of event, which is written as lines of JSON to a file of its own.
pub enum EventLog {
    Access(PathBuf),
    Audit(PathBuf),
}

/// Installs the global subscriber. Each log is written by its own background thread.
pub fn init(settings: &LogSettings) -> Result<FlushGuard> {
    let mut filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(settings.default_filter));
    // A quieter log must not switch the audit log off.
    if let Ok(directive) = format!("{AUDIT_LOG_TARGET}=info").parse() {
        filter = filter.add_directive(directive);
    }
    let queue = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LOG_LINES);
    let (stderr, log_guard) = queue.finish(io::stderr());
    let layer = |writer| {
        let layer = fmt::layer().with_target(false).with_writer(writer);
        layer.log_internal_errors(false)
    };
    let log_layer = match settings.format {
        LogFormat::Text => layer(stderr).boxed(),
        LogFormat::Json => layer(stderr).json().flatten_event(true).boxed(),
    };
    let Some(event_log) = &settings.event_log else {
        tracing_subscriber::registry()
            .with(log_layer)
            .with(filter)
            .init();
        return Ok(FlushGuard(vec![log_guard]));
    };

    let (writer, event_guard) = event_log.open()?;
    let event_layer = layer(writer)
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .with_span_list(false)
        .with_level(false);
    let only_events = Targets::new().with_target(event_log.target(), LevelFilter::DEBUG);
    let all_but_events = Targets::new()
        .with_default(LevelFilter::TRACE)
        .with_target(event_log.target(), LevelFilter::OFF);
    let log_layer = log_layer.with_filter(filter.and(all_but_events));
    tracing_subscriber::registry()
        .with(log_layer.and_then(event_layer.with_filter(only_events)))
        .init();
    Ok(FlushGuard(vec![log_guard, event_guard]))
}

impl EventLog {
    fn target(&self) -> &'static str {
        match self {
            Self::Access(_) => ACCESS_LOG_TARGET,
            Self::Audit(_) => AUDIT_LOG_TARGET,
        }
    }

    fn open(&self) -> Result<(NonBlocking, WorkerGuard)> {
        let queue = NonBlockingBuilder::default();
        Ok(match self {
            Self::Access(path) => queue
                .buffered_lines_limit(MAX_QUEUED_ACCESS_LINES)
                .finish(open(path)?),
            // When the queue is full, an audited request waits, so that its line is not dropped.
            Self::Audit(path) => queue
                .buffered_lines_limit(MAX_QUEUED_LOG_LINES)
                .lossy(false)
                .finish(AuditFile(open(path)?)),
        })
    }
}

fn open(path: &Path) -> Result<Box<dyn Write + Send>> {
    if is_stdio(path) {
        return Ok(Box::new(io::stdout()));
    }
    match OpenOptions::new().append(true).create(true).open(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(cause) => Err(Error::new(
            ErrorKind::Invalid,
            format_args!("{}: {cause}", path.display()),
        )),
    }
}

/// Puts each line that the audit log's file refuses, as a full disk does, in the diagnostic log.
struct AuditFile(Box<dyn Write + Send>);

impl Write for AuditFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Err(error) = self.0.write_all(line) {
            let line = String::from_utf8_lossy(line);
            tracing::error!(%error, line = line.trim_end(), "cannot write to the audit log");
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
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
