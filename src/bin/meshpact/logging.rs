//! The log on standard error, and the access log.

use std::{fs::OpenOptions, io, path::Path};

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
/// Further lines are dropped, so that a slow disk or reader never holds up a call.
const MAX_WAITING_LINES: usize = 32_768;

/// What is still waiting is written when the result is dropped.
pub fn start(level: &str, access_log: Option<&Path>) -> Result<Option<WorkerGuard>> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
    let log = fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let Some(path) = access_log else {
        tracing_subscriber::registry().with(log).with(filter).init();
        return Ok(None);
    };
    let queue = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES);
    let (writer, guard) =
        if path.as_os_str() == "-" {
            queue.finish(io::stdout())
        } else {
            let file = OpenOptions::new().append(true).create(true).open(path);
            queue.finish(file.map_err(|cause| {
                Error::new(ErrorKind::Invalid, format_args!("{}: {cause}", path.display()))
            })?)
        };
    let json = fmt::layer().json().flatten_event(true).with_current_span(false).with_span_list(false);
    let access = json.with_level(false).with_target(false).with_writer(writer).log_internal_errors(false);
    let the_rest = Targets::new().with_default(LevelFilter::TRACE).with_target(ACCESS, LevelFilter::OFF);
    tracing_subscriber::registry()
        .with(log.with_filter(filter.and(the_rest)))
        .with(access.with_filter(Targets::new().with_target(ACCESS, LevelFilter::DEBUG)))
        .init();
    Ok(Some(guard))
}
