//! `meshpact snapshot`. It speaks only to a terminal, so that cron has nothing to mail unless it fails.

use std::{
    fs::{self, OpenOptions},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use clap::Subcommand;
use meshpact::{Archive, Error, ErrorKind, Progress, Result};

use crate::{client::Client, read_bytes};

#[derive(Subcommand)]
pub enum Command {
    /// Save the whole cluster, its private keys and tokens included. FILE is replaced only by a verified one
    Save {
        file: PathBuf,
        /// Take what a server last knew, even if it is cut off from etcd
        #[arg(long)]
        stale: bool,
    },
    /// Replace the whole cluster with a snapshot, in one step
    Restore { file: PathBuf },
    /// Check a snapshot's checksums, without a server
    Verify { file: PathBuf },
}

pub async fn run(command: Command, client: &Client) -> Result<()> {
    let outcome = match command {
        Command::Save { file, stale } => save(&file, stale, client).await,
        Command::Restore { file } => restore(&file, client).await,
        Command::Verify { file } => {
            read(&file).map(|archive| format!("Verified, at index {}.", archive.index()))
        }
    };
    show(
        &outcome
            .as_ref()
            .map_or(String::new(), |words| format!("{words}\n")),
    );
    outcome.map(drop)
}

async fn save(file: &Path, stale: bool, client: &Client) -> Result<String> {
    let is_piped = file.as_os_str() == "-";
    if is_piped && io::stdout().is_terminal() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "a snapshot is not for a terminal; name a file, or use a pipe",
        ));
    }
    let snapshots = client
        .connect_to_whole_cluster()
        .await?
        .snapshots()
        .on_progress(progress("Saving"));
    show("Saving");
    let archive = if stale {
        snapshots.allow_stale()
    } else {
        snapshots
    }
    .save()
    .await?;
    match is_piped {
        // Unlike text, half of it is of no use to the reader.
        true => {
            crate::output::make_private();
            io::stdout()
                .write_all(archive.as_bytes())
                .and_then(|()| io::stdout().flush())
        }
        false => replace(file, archive.as_bytes()),
    }
    .map_err(|cause| {
        Error::new(
            ErrorKind::Internal,
            format_args!("{}: {cause}", file.display()),
        )
    })?;
    Ok(format!("Saved and verified, at index {}.", archive.index()))
}

async fn restore(file: &Path, client: &Client) -> Result<String> {
    let archive = read(file)?;
    client
        .connect_to_whole_cluster()
        .await?
        .snapshots()
        .on_progress(progress("Restoring"))
        .restore(&archive)
        .await?;
    Ok(format!(
        "Restored the cluster as it was at index {}, with the tokens that it had then.",
        archive.index()
    ))
}

fn read(file: &Path) -> Result<Archive> {
    Archive::from_bytes(read_bytes(file, Archive::MAX_BYTES)?)
        .map_err(|error| Error::new(error.kind(), format_args!("{}: {error}", file.display())))
}

/// Whole or not at all, and for its owner only.
fn replace(file: &Path, bytes: &[u8]) -> io::Result<()> {
    // A link is followed, and a device or a pipe is written to: neither is to be replaced.
    let file = fs::canonicalize(file).unwrap_or_else(|_| file.into());
    if fs::metadata(&file).is_ok_and(|it| !it.is_file()) {
        return fs::write(file, bytes);
    }
    let partial = file.with_added_extension(format!("{}.partial", std::process::id()));
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut out = options.write(true).create_new(true).open(&partial)?;
    let written = out
        .write_all(bytes)
        .and_then(|()| out.sync_all())
        .and_then(|()| fs::rename(&partial, file));
    written.inspect_err(|_| _ = fs::remove_file(&partial))
}

fn progress(doing: &'static str) -> impl Fn(Progress) + Send + Sync {
    move |Progress {
              bytes: done,
              total_bytes: total,
              ..
          }| {
        let share = total
            .map(|total| format!(", {}%", 100 * done / total.max(1)))
            .unwrap_or_default();
        show(&format!("{doing}: {} KiB{share}", done.div_ceil(1024)));
    }
}

/// Replaces the terminal's current line.
fn show(text: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}
