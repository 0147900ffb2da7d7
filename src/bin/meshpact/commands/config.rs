//! `meshpact config`: plans, writes, reads and deletes config entries.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use meshpact::{
    Error, ErrorKind, Remote, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
    parts::ConfigChange,
};

use crate::{
    client::ClientFlags,
    hints::with_hint,
    input::read_files,
    output::{self, Format},
};

#[derive(Subcommand)]
pub enum Command {
    /// Write the entries in HCL or JSON files or directories
    ///
    /// A meshpact server applies all of the entries atomically. With a Consul agent, this command
    /// first validates all of the entries, and then writes them one at a time.
    Write {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Show what `config write` would change, without writing anything
    ///
    /// Lists the changes to the gateways' listeners, to the services that peers import, to the
    /// callers that have access, and to routing. In the output, the name * stands for any caller or
    /// service that no intention names.
    Plan {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Print one entry as JSON
    Read {
        #[command(flatten)]
        entry: EntryArgs,
        // `--json` is accepted for consistency, although the output is always JSON.
        #[command(flatten)]
        _format: Format,
    },
    /// List the entries of one kind
    List {
        /// The kind of entry, such as service-intentions, exported-services or service-defaults
        kind: ConfigKind,
        #[command(flatten)]
        format: Format,
    },
    /// Delete one entry
    Delete(EntryArgs),
}

#[derive(Args)]
pub struct EntryArgs {
    /// The kind of entry, such as service-intentions, exported-services or service-defaults
    kind: ConfigKind,
    /// The entry's name, or NAMESPACE/NAME
    name: String,
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Write { files } => write(&files, client).await,
        Command::Plan { files, format } => plan(&files, format, client).await,
        Command::Read { entry, .. } => {
            let remote = client.connect().await?;
            output::json(&get_entry(&remote, &entry).await?)
        }
        Command::List { kind, format } => list(kind, format, client).await,
        Command::Delete(entry) => {
            let remote = client.connect().await?;
            let key = get_entry(&remote, &entry).await?.key().clone();
            remote.config().delete(key.clone()).await?;
            output::line(format_args!("deleted {key}"))
        }
    }
}

async fn write(files: &[PathBuf], client: &ClientFlags) -> Result<()> {
    let entries = read_files(files)?.config_entries()?;
    let config = client.connect().await?.config();
    config
        .apply(entries.iter().cloned().map(ConfigChange::put))
        .await?;
    for entry in &entries {
        output::line(format_args!("wrote {}", entry.key()))?;
    }
    Ok(())
}

async fn plan(files: &[PathBuf], format: Format, client: &ClientFlags) -> Result<()> {
    let entries = read_files(files)?.config_entries()?;
    let config = client.connect().await?.config();
    let plan = config
        .plan(entries.into_iter().map(ConfigChange::put))
        .await?;
    if format.json {
        output::json(&plan)
    } else {
        plan.effects().iter().try_for_each(output::line)
    }
}

async fn list(kind: ConfigKind, format: Format, client: &ClientFlags) -> Result<()> {
    let entries = client.connect().await?.config().list(kind).await?.get();
    if format.json {
        return output::json(&entries);
    }
    let rows = entries.iter().map(|entry| {
        [
            entry.key().name().into(),
            entry.key().namespace().into(),
            entry.modify_index().to_string(),
        ]
    });
    let empty_note = format!(
        "No {kind} entries, or none that this token may read. \
         Write some with `meshpact config write FILE`."
    );
    output::listing(["NAME", "NAMESPACE", "INDEX"], rows.collect(), &empty_note)
}

/// Fetches the entry that `args` names, and fails if there is none.
async fn get_entry(remote: &Remote, args: &EntryArgs) -> Result<ConfigEntry> {
    let EntryArgs { kind, name } = args;
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    let key = ConfigKey::new(*kind, name)?.in_namespace(namespace)?;
    let not_found = Error::new(
        ErrorKind::NotFound,
        format_args!("there is no entry {key}, or none that this token may read"),
    );
    Option::clone(&remote.config().get(key).await?.get())
        .ok_or_else(|| with_hint(&not_found, &format!("see `meshpact config list {kind}`")))
}
