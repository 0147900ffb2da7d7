//! `meshpact snapshot`: saves, restores and verifies snapshots of the whole cluster.
//!
//! Progress and success are reported only if standard error is a terminal, so that a cron job
//! produces output only when it fails.

use std::{
    fs::{self, OpenOptions},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use clap::Subcommand;
use meshpact::{Archive, Error, ErrorKind, Progress, Result};

use crate::{
    client::ClientFlags,
    input::{is_stdio, read_bytes},
    output,
};

#[derive(Subcommand)]
pub enum Command {
    /// Save the whole cluster, including its private keys and tokens. FILE is replaced only after
    /// the new snapshot has been verified
    Save {
        file: PathBuf,
        /// Accept a server's last known state, even if that server cannot reach etcd
        #[arg(long)]
        stale: bool,
    },
    /// Atomically replace the whole cluster's state with a snapshot
    Restore { file: PathBuf },
    /// Check a snapshot's checksums, without a server
    Verify { file: PathBuf },
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    let result = match command {
        Command::Save { file, stale } => save(&file, stale, client).await,
        Command::Restore { file } => restore(&file, client).await,
        Command::Verify { file } => {
            read_archive(&file).map(|archive| format!("Verified, at index {}.", archive.index()))
        }
    };
    match &result {
        Ok(summary) => set_status_line(&format!("{summary}\n")),
        // Clear the progress, so that the error starts on an empty line.
        Err(_) => set_status_line(""),
    }
    result.map(drop)
}

/// Saves a snapshot to `file`, and returns a summary for the user.
async fn save(file: &Path, allow_stale: bool, client: &ClientFlags) -> Result<String> {
    if is_stdio(file) && io::stdout().is_terminal() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "cannot write a snapshot to a terminal; name a file, or use a pipe",
        ));
    }
    let mut snapshots = client
        .connect_to_whole_cluster()
        .await?
        .snapshots()
        .on_progress(progress_reporter("Saving"));
    if allow_stale {
        snapshots = snapshots.allow_stale();
    }
    set_status_line("Saving");
    let archive = snapshots.save().await?;
    let write_result = if is_stdio(file) {
        write_to_stdout(archive.as_bytes())
    } else {
        write_atomically(file, archive.as_bytes())
    };
    write_result.map_err(|cause| {
        Error::new(
            ErrorKind::Internal,
            format_args!("{}: {cause}", file.display()),
        )
    })?;
    Ok(format!("Saved and verified, at index {}.", archive.index()))
}

/// Restores the snapshot in `file`, and returns a summary for the user.
async fn restore(file: &Path, client: &ClientFlags) -> Result<String> {
    let archive = read_archive(file)?;
    client
        .connect_to_whole_cluster()
        .await?
        .snapshots()
        .on_progress(progress_reporter("Restoring"))
        .restore(&archive)
        .await?;
    Ok(format!(
        "Restored the cluster as it was at index {}, with the tokens that it had then.",
        archive.index()
    ))
}

/// Reads a snapshot, and verifies its checksums.
fn read_archive(file: &Path) -> Result<Archive> {
    Archive::from_bytes(read_bytes(file, Archive::MAX_BYTES)?)
        .map_err(|error| Error::new(error.kind(), format_args!("{}: {error}", file.display())))
}

/// Writes a snapshot to standard output. Unlike [`output::bytes`], this fails if the pipe is
/// closed, because a truncated snapshot is useless.
fn write_to_stdout(bytes: &[u8]) -> io::Result<()> {
    output::make_stdout_private();
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

/// Replaces the file at `path` atomically. Only its owner can read the new file.
fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // Follow a symbolic link, and write directly to a device or a pipe. The rename would otherwise
    // replace the link, device or pipe with a regular file.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    if fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
        return fs::write(path, bytes);
    }
    let temp_path = path.with_added_extension(format!("{}.partial", std::process::id()));
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut temp_file = options.write(true).create_new(true).open(&temp_path)?;
    temp_file
        .write_all(bytes)
        .and_then(|()| temp_file.sync_all())
        .and_then(|()| fs::rename(&temp_path, path))
        .inspect_err(|_| _ = fs::remove_file(&temp_path))
}

/// Returns a callback that shows the progress of a transfer after `label` on the status line.
fn progress_reporter(label: &'static str) -> impl Fn(Progress) + Send + Sync {
    move |progress| {
        let percentage = progress
            .total_bytes
            .map(|total| format!(", {}%", 100 * progress.bytes / total.max(1)))
            .unwrap_or_default();
        let kibibytes = progress.bytes.div_ceil(1024);
        set_status_line(&format!("{label}: {kibibytes} KiB{percentage}"));
    }
}

/// Replaces the terminal's current line. Does nothing if standard error is not a terminal.
fn set_status_line(text: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}
