//! Prints results to standard output, and notes and errors to standard error.

use std::{
    fmt::Display,
    io::{self, Write},
};

use clap::Args;
use meshpact::{Error, ErrorKind, Result};
use serde::Serialize;

use crate::hints::setting_hint;

/// A table's cells are padded to at most this width, so that one long cell does not widen every
/// row.
const MAX_COLUMN_WIDTH: usize = 60;

// The `--json` flag, which selects a subcommand's output format.
#[derive(Args)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

/// Prints `text` and a newline.
pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

/// Prints `bytes` unchanged. A closed pipe is not an error, because a reader such as `head` may
/// stop early.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(
            ErrorKind::Internal,
            format_args!("cannot print: {cause}"),
        )),
        _ => Ok(()),
    }
}

/// If standard output is redirected to a file, takes away other users' access to that file. Call
/// this before printing a secret, because `>` usually creates a file that everyone can read.
pub fn make_stdout_private() {
    #[cfg(unix)]
    {
        use std::{
            fs::File,
            os::{fd::AsFd, unix::fs::PermissionsExt},
        };

        let restrict = || {
            let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let metadata = file.metadata()?;
            let mode = metadata.permissions().mode();
            if metadata.is_file() && mode & 0o077 != 0 {
                file.set_permissions(PermissionsExt::from_mode(mode & 0o700))?;
            }
            io::Result::Ok(())
        };
        if let Err(cause) = restrict() {
            note(format_args!(
                "warning: other users may be able to read the file that gets this secret: {cause}"
            ));
        }
    }
}

/// Prints a message for people. It goes to standard error, so that standard output contains only
/// what a script expects.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

/// Prints `error` to standard error, with the flag that would resolve it if there is one.
pub fn error(error: &Error) {
    match setting_hint(error) {
        Some(hint) => note(format_args!("error: {error}; {hint}")),
        None => note(format_args!("error: {error}")),
    }
}

/// Prints `value` as indented JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)
        .map_err(|cause| Error::new(ErrorKind::Internal, cause))?;
    line(text)
}

/// Prints `rows` in aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(printable)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        widest.unwrap_or(0).min(MAX_COLUMN_WIDTH)
    });
    for row in &rows {
        let padded: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:<width$}  "))
            .collect();
        line(padded.trim_end())?;
    }
    Ok(())
}

/// Returns `-` for an empty cell, and otherwise replaces the cell's control characters. A cell can
/// contain text from a peer, which must not be able to send escape sequences to the terminal.
fn printable(cell: String) -> String {
    if cell.is_empty() {
        "-".into()
    } else {
        cell.replace(char::is_control, "\u{fffd}")
    }
}

/// Prints a [`table`] with `headings`. If there are no rows, prints `empty_note` to standard error
/// instead.
pub fn listing<const N: usize>(
    headings: [&str; N],
    rows: Vec<[String; N]>,
    empty_note: &str,
) -> Result<()> {
    if rows.is_empty() {
        note(empty_note);
        return Ok(());
    }
    table([headings.map(String::from)].into_iter().chain(rows))
}

pub fn comma_separated(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}
