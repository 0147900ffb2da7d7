//! `meshpact config`: plans, writes, reads, exports and deletes config entries.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, Subcommand};
use meshpact::{
    EffectSign, Error, ErrorKind, Plan, Remote, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
    parts::ConfigChange,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{
    client::ClientFlags,
    hints::with_hint,
    input::read_files,
    output::{self, Format},
    typos,
};

/// The exit code of `plan --exit-code` if the stored entries differ from the files. The codes 1 and 2
/// are those of a failure and of a usage error.
const DRIFT: u8 = 3;

#[derive(Subcommand)]
pub enum Command {
    /// Write the entries in HCL, JSON or Kubernetes YAML files, or in directories and their subdirectories
    ///
    /// A meshpact server applies all of the entries atomically. With a Consul agent, this command
    /// first validates all of the entries, and then writes them one at a time.
    Write {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Make the stored entries match the files, and print what that changes
    ///
    /// Only the entries that differ are written. If someone changes one of them at the same time,
    /// the command fails and changes nothing.
    Apply(Desired),
    /// Show what `config write` or `config apply` would change, without writing anything
    ///
    /// Lists the changes to the gateways' listeners, to the services that peers import, to the
    /// callers that have access, and to routing. In the output, the name * stands for any caller or
    /// service that no intention names.
    Plan {
        #[command(flatten)]
        desired: Desired,
        /// Exit with status 3 if any entry would be created, changed or deleted
        #[arg(long)]
        exit_code: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Save the partition's entries as files that `config apply` reads
    Export {
        /// A new or empty directory, which gets one file for each entry [default: print one list]
        #[arg(value_name = "DIR")]
        directory: Option<PathBuf>,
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
pub struct Desired {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also delete the entries that the files lack, in this partition and in each partition that
    /// the files have entries for
    #[arg(long)]
    prune: bool,
}

#[derive(Args)]
pub struct EntryArgs {
    /// The kind of entry, such as service-intentions, exported-services or service-defaults
    kind: ConfigKind,
    /// The entry's name, or NAMESPACE/NAME
    name: String,
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<ExitCode> {
    let outcome = match command {
        Command::Write { files } => write(&files, client).await,
        Command::Apply(desired) => apply(&desired, client).await,
        Command::Plan {
            desired,
            exit_code,
            format,
        } => match plan(&desired, format, client).await {
            Ok(plan) if exit_code && changes_entries(&plan) => return Ok(DRIFT.into()),
            outcome => outcome.map(drop),
        },
        Command::Export { directory } => export(directory.as_deref(), client).await,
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
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Reads the entries in `files`, and connects to the server that they are meant for.
async fn read_entries(
    files: &[PathBuf],
    client: &ClientFlags,
) -> Result<(Vec<ConfigEntry>, Remote)> {
    let entries = read_files(files)?.config_entries()?;
    if entries.is_empty() {
        output::note("The files hold no config entry.");
    }
    let remote = client.connect().await?;
    typos::check_entries(&remote, &entries).await;
    Ok((entries, remote))
}

impl Desired {
    async fn read(&self, client: &ClientFlags) -> Result<(Vec<ConfigEntry>, Remote)> {
        let (entries, remote) = read_entries(&self.files, client).await?;
        if self.prune && entries.is_empty() {
            let cause = "the files hold no entry, so --prune would delete every entry; to do that, \
                         use `meshpact config delete`";
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        Ok((entries, remote))
    }
}

async fn write(files: &[PathBuf], client: &ClientFlags) -> Result<()> {
    let (entries, remote) = read_entries(files, client).await?;
    let writes = entries.iter().cloned().map(ConfigChange::put);
    remote.config().apply(writes).await?;
    for entry in &entries {
        output::line(format_args!("wrote {}", entry.key()))?;
    }
    Ok(())
}

async fn apply(desired: &Desired, client: &ClientFlags) -> Result<()> {
    let (entries, remote) = desired.read(client).await?;
    let config = remote.config();
    let mut changes = config.changes_to_match(entries).await?;
    changes.retain(|change| desired.prune || change.entry.is_some());
    if changes.is_empty() {
        output::note("Nothing to change.");
        return Ok(());
    }
    let plan = config.plan(changes.clone()).await?;
    config.apply(changes).await?;
    print_plan(&plan)
}

async fn plan(desired: &Desired, format: Format, client: &ClientFlags) -> Result<Plan> {
    let (entries, remote) = desired.read(client).await?;
    let config = remote.config();
    let mut changes: Vec<_> = entries.iter().cloned().map(ConfigChange::put).collect();
    if desired.prune {
        let needed = config.changes_to_match(entries).await?;
        changes.extend(needed.into_iter().filter(|change| change.entry.is_none()));
    }
    let plan = config.plan(changes).await?;
    if format.json {
        output::json(&plan)?;
    } else {
        print_plan(&plan)?;
    }
    Ok(plan)
}

fn print_plan(plan: &Plan) -> Result<()> {
    for effect in plan.effects() {
        output::line(effect)?;
        for field in effect.fields() {
            output::line(format_args!("    {field}"))?;
        }
    }
    Ok(())
}

fn changes_entries(plan: &Plan) -> bool {
    let mut effects = plan.effects().iter();
    effects.any(|effect| effect.kind() == "entry" && effect.sign() != EffectSign::Same)
}

async fn export(directory: Option<&Path>, client: &ClientFlags) -> Result<()> {
    let entries = client.connect().await?.config().export().await?;
    let Some(directory) = directory else {
        return output::json(&Vec::from_iter(entries.iter().map(without_indexes)));
    };
    let unwritable = |cause: &dyn std::fmt::Display| {
        Error::new(
            ErrorKind::Invalid,
            format_args!("{}: {cause}", directory.display()),
        )
    };
    // An old file would be taken for an exported entry. Hidden files, such as `.git`, are not read.
    let mut existing = fs::read_dir(directory).into_iter().flatten().flatten();
    if existing.any(|entry| !entry.file_name().to_string_lossy().starts_with('.')) {
        return Err(unwritable(&"is not empty; give a new directory"));
    }
    for entry in &entries {
        let path = directory.join(file_name(entry.key()));
        fs::create_dir_all(path.parent().unwrap_or(directory))
            .and_then(|()| fs::write(&path, format!("{:#}\n", without_indexes(entry))))
            .map_err(|cause| unwritable(&cause))?;
        output::line(format_args!("wrote {}", path.display()))?;
    }
    if entries.is_empty() {
        output::note("No entries, or none that this token may read.");
    }
    Ok(())
}

/// Returns the entry as JSON, without the indexes, which would differ with every write.
fn without_indexes(entry: &ConfigEntry) -> Value {
    let mut json = json!(entry);
    if let Some(fields) = json.as_object_mut() {
        fields.retain(|name, _| name != "CreateIndex" && name != "ModifyIndex");
    }
    json
}

/// Returns `KIND/NAME.json`, or `KIND/NAMESPACE/NAME.json` outside the default namespace.
fn file_name(key: &ConfigKey) -> PathBuf {
    /// Escaping the dot keeps a name from being hidden, and from leading out of the directory.
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

    let mut path = PathBuf::from(key.kind().to_string());
    if key.namespace() != "default" {
        path.push(utf8_percent_encode(key.namespace(), ESCAPED).to_string());
    }
    path.join(format!("{}.json", utf8_percent_encode(key.name(), ESCAPED)))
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
