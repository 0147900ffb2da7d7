//! `meshpact kv`: reads and writes the key-value store.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Subcommand;
use meshpact::{Error, ErrorKind, KvEntry, Result};
use serde_json::{Value, json};

use crate::{
    client::ClientFlags,
    input::read_bytes,
    output::{self, Format},
};

/// The largest value that `kv put` reads from a file or standard input. The server has the same
/// limit.
const MAX_VALUE_BYTES: usize = 512 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Print a key's value unchanged, or with --json its revision too. Fails if the key is absent
    Get {
        key: String,
        #[command(flatten)]
        format: Format,
    },
    /// Set a key
    Put {
        key: String,
        /// The value itself, @FILE for a file's contents, or - for standard input
        value: String,
        /// Write only if the key is still at this revision. With 0, write only if the key is absent
        #[arg(long, value_name = "REVISION")]
        cas: Option<u64>,
    },
    /// List the keys that start with a prefix
    List {
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a key. Succeeds even if the key is absent
    Delete {
        #[arg(
            required_unless_present = "all",
            default_value = "",
            hide_default_value = true
        )]
        key: String,
        /// Delete every key that starts with KEY
        #[arg(long)]
        recurse: bool,
        /// Delete every key
        #[arg(long, conflicts_with = "key")]
        all: bool,
    },
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    let kv = client.connect().await?.kv();
    match command {
        Command::Get { key, format } => {
            let not_found =
                || Error::new(ErrorKind::NotFound, format_args!("there is no key {key:?}"));
            let entry = kv
                .get(strip_leading_slash(&key))
                .await?
                .ok_or_else(not_found)?;
            if format.json {
                return output::json(&to_json(&entry));
            }
            output::bytes(entry.value())?;
            // Keep the shell's prompt on a line of its own.
            if io::stdout().is_terminal() && !entry.value().ends_with(b"\n") {
                output::line("")?;
            }
            Ok(())
        }
        Command::Put { key, value, cas } => {
            let key = strip_leading_slash(&key);
            let value = read_value(value)?;
            match cas {
                Some(revision) => kv.put_if(key, revision, value).await?,
                None => kv.put(key, value).await?,
            }
            output::line(format_args!("wrote {key}"))
        }
        Command::List { prefix, format } => {
            let entries = kv.list(strip_leading_slash(&prefix)).await?;
            if format.json {
                return output::json(&entries.iter().map(to_json).collect::<Vec<_>>());
            }
            let rows = entries.iter().map(|entry| {
                [
                    entry.key().into(),
                    entry.revision().to_string(),
                    entry.value().len().to_string(),
                ]
            });
            output::listing(
                ["KEY", "REVISION", "BYTES"],
                rows.collect(),
                "No keys, or none that this token may read.",
            )
        }
        Command::Delete { key, recurse, all } => {
            if strip_leading_slash(&key).is_empty() && !all {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    "the key is empty; to delete every key, use --all",
                ));
            }
            if recurse || all {
                kv.delete_prefix(strip_leading_slash(&key)).await?;
                output::line(format_args!("deleted all under {key:?}"))
            } else {
                kv.delete(strip_leading_slash(&key)).await?;
                output::line(format_args!("deleted {}", strip_leading_slash(&key)))
            }
        }
    }
}

/// Strips a leading slash, as `consul kv` does, so that an argument names the same key in `meshpact
/// kv` and in `consul kv`.
fn strip_leading_slash(key: &str) -> &str {
    key.strip_prefix('/').unwrap_or(key)
}

/// Returns the bytes that the VALUE argument of `kv put` stands for.
fn read_value(argument: String) -> Result<Vec<u8>> {
    match argument.strip_prefix('@') {
        Some(file) => read_bytes(Path::new(file), MAX_VALUE_BYTES),
        None if argument == "-" => read_bytes(Path::new("-"), MAX_VALUE_BYTES),
        None => Ok(argument.into()),
    }
}

fn to_json(entry: &KvEntry) -> Value {
    json!({
        "Key": entry.key(),
        "Value": BASE64_STANDARD.encode(entry.value()),
        "ModifyIndex": entry.revision(),
    })
}
