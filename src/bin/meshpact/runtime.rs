//! Builds the tokio runtime that a subcommand runs on.

use std::time::Duration;

use meshpact::{Error, ErrorKind, Result};
use tokio::runtime::Builder;

/// How long blocking tasks get to finish after the subcommand has returned.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs `command` to completion on a new runtime. With `worker_threads` unset, the runtime has one
/// thread per core.
pub fn block_on<T>(
    worker_threads: Option<usize>,
    command: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut builder = match worker_threads {
        Some(1) => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    if let Some(count) = worker_threads {
        builder.worker_threads(count);
    }
    let runtime = builder
        .enable_all()
        .build()
        .map_err(|cause| Error::new(ErrorKind::Internal, format_args!("cannot start: {cause}")))?;
    let result = runtime.block_on(command);
    runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
    result
}
