//! Printing.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use meshpact::{Error, ErrorKind, Result};
use serde::Serialize;

pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

/// A reader that has gone, such as `head`, is no failure.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    match io::stdout()
        .write_all(bytes)
        .and_then(|()| io::stdout().flush())
    {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(
            ErrorKind::Internal,
            format_args!("cannot print: {cause}"),
        )),
        _ => Ok(()),
    }
}

/// Call this before printing a secret. If standard output is a file that other users can read, as `>` usually
/// makes it, they no longer can.
pub fn make_private() {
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

/// For people only, so that standard output stays what a script expects.
pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

pub fn fail(error: &Error) -> ExitCode {
    match error.setting().and_then(flags_for) {
        Some(advice) => note(format_args!("error: {error}; {advice}")),
        None => note(format_args!("error: {error}")),
    }
    ExitCode::FAILURE
}

/// Translates a setting that a library error names into this program's flags.
fn flags_for(setting: &str) -> Option<&'static str> {
    match setting {
        "acl" => {
            Some("start it with --acl, or let everyone do everything with --insecure-without-acl")
        }
        "ca_file" => Some("give --etcd-ca-file"),
        "datacenter" => Some("check --datacenter"),
        "insecure_allow_remote" => Some("--insecure-allow-remote allows it all the same"),
        "node_address" => Some("give --advertise"),
        "node_name" => Some("give --node"),
        "tls" => Some("give --tls-cert and --tls-key, or allow that with --insecure-allow-remote"),
        _ => None,
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(
        serde_json::to_string_pretty(value)
            .map_err(|cause| Error::new(ErrorKind::Internal, cause))?,
    )
}

/// Prints rows in columns. Cells can hold a peer's words, so none may steer the terminal.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let plain = |cell: String| match cell.is_empty() {
        true => "-".into(),
        false => cell
            .chars()
            .map(|letter| {
                if letter.is_control() {
                    '\u{fffd}'
                } else {
                    letter
                }
            })
            .collect::<String>(),
    };
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(plain)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let padded: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:<0$}  ", width.min(60)))
            .collect();
        line(padded.trim_end())
    })
}

/// [`table`] under headings, or `if_empty` as a note.
pub fn listing<const N: usize>(
    headings: [&str; N],
    rows: Vec<[String; N]>,
    if_empty: &str,
) -> Result<()> {
    if rows.is_empty() {
        note(if_empty);
        return Ok(());
    }
    table([headings.map(String::from)].into_iter().chain(rows))
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}
