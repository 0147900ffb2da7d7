//! `meshpact kv`. The doc comments on its arguments are its help.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Subcommand;
use meshpact::{Error, ErrorKind, KvEntry, Result};
use serde_json::{Value, json};

use crate::{args::Format, client::Client, output, read_bytes};

const MAX_VALUE_BYTES: usize = 512 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Print a key's value, exactly; with --json, its revision too. Fails if the key is absent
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
        /// Only if the key is still at this revision, or with 0 if it is absent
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
    /// Delete a key, if it is there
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

pub async fn run(command: Command, client: &Client) -> Result<()> {
    let kv = client.connect().await?.kv();
    // As Consul's own command does, so that both name the same key.
    let plain = |key: &str| key.strip_prefix('/').unwrap_or(key).to_owned();
    match command {
        Command::Get { key, format } => {
            let absent =
                || Error::new(ErrorKind::NotFound, format_args!("there is no key {key:?}"));
            let entry = kv.get(&plain(&key)).await?.ok_or_else(absent)?;
            if format.json {
                return output::json(&as_json(&entry));
            }
            output::bytes(entry.value())?;
            if io::stdout().is_terminal() && !entry.value().ends_with(b"\n") {
                output::line("")
            } else {
                Ok(())
            }
        }
        Command::Put { key, value, cas } => {
            let value = match value.strip_prefix('@').or((value == "-").then_some("-")) {
                Some(file) => read_bytes(Path::new(file), MAX_VALUE_BYTES)?,
                None => value.into(),
            };
            match cas {
                Some(revision) => kv.put_if(&plain(&key), revision, value).await?,
                None => kv.put(&plain(&key), value).await?,
            }
            output::line(format_args!("wrote {}", plain(&key)))
        }
        Command::List { prefix, format } => {
            let entries = kv.list(&plain(&prefix)).await?;
            if format.json {
                return output::json(&Vec::from_iter(entries.iter().map(as_json)));
            }
            let row = |it: &KvEntry| {
                [
                    it.key().into(),
                    it.revision().to_string(),
                    it.value().len().to_string(),
                ]
            };
            output::listing(
                ["KEY", "REVISION", "BYTES"],
                entries.iter().map(row).collect(),
                "No keys, or none that this token may read.",
            )
        }
        Command::Delete {
            key, all: false, ..
        } if plain(&key).is_empty() => Err(Error::new(
            ErrorKind::Invalid,
            "the key is empty; to delete every key, use --all",
        )),
        Command::Delete { key, recurse, all } if recurse || all => {
            kv.delete_prefix(&plain(&key)).await?;
            output::line(format_args!("deleted all under {key:?}"))
        }
        Command::Delete { key, .. } => {
            kv.delete(&plain(&key)).await?;
            output::line(format_args!("deleted {}", plain(&key)))
        }
    }
}

fn as_json(entry: &KvEntry) -> Value {
    json!({"Key": entry.key(), "Value": BASE64_STANDARD.encode(entry.value()), "ModifyIndex": entry.revision()})
}
