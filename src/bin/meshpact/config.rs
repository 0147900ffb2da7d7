//! `meshpact config` and `meshpact intention test`.

use std::path::PathBuf;

use meshpact::{
    Error, ErrorKind, Remote, Result,
    model::{ConfigEntry, ConfigKey},
    parts::ConfigChange,
};

use crate::{
    args,
    client::{Client, advise},
    output, read_files,
};

pub async fn run(command: args::Config, client: &Client) -> Result<()> {
    match command {
        args::Config::Write { files } => {
            let files = read_files(&files)?;
            let entries = files.config_entries()?;
            client
                .connect()
                .await?
                .config()
                .apply(entries.iter().cloned().map(ConfigChange::put))
                .await?;
            entries
                .iter()
                .try_for_each(|entry| output::line(format_args!("wrote {}", entry.key())))
        }
        args::Config::Plan { files, format } => {
            let entries = read_files(&files)?.config_entries()?;
            let plan = client
                .connect()
                .await?
                .config()
                .plan(entries.into_iter().map(ConfigChange::put))
                .await?;
            if format.json {
                output::json(&plan)
            } else {
                plan.effects().iter().try_for_each(output::line)
            }
        }
        args::Config::Read { entry, .. } => {
            output::json(&find(&client.connect().await?, &entry).await?)
        }
        args::Config::List { kind, format } => {
            let entries = client.connect().await?.config().list(kind).await?.get();
            if format.json {
                return output::json(&entries);
            }
            let row = |entry: &ConfigEntry| {
                [
                    entry.key().name().into(),
                    entry.key().namespace().into(),
                    entry.modify_index().to_string(),
                ]
            };
            let if_empty = format!(
                "No {kind} entries, or none that this token may read. Write some with `meshpact config write FILE`."
            );
            output::listing(
                ["NAME", "NAMESPACE", "INDEX"],
                entries.iter().map(row).collect(),
                &if_empty,
            )
        }
        args::Config::Delete(entry) => {
            let remote = client.connect().await?;
            let key = find(&remote, &entry).await?.key().clone();
            remote.config().delete(key.clone()).await?;
            output::line(format_args!("deleted {key}"))
        }
    }
}

async fn find(remote: &Remote, args::Entry { kind, name }: &args::Entry) -> Result<ConfigEntry> {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    let key = ConfigKey::new(*kind, name)?.in_namespace(namespace)?;
    let missing = Error::new(
        ErrorKind::NotFound,
        format_args!("there is no entry {key}, or none that this token may read"),
    );
    Option::clone(&remote.config().get(key).await?.get())
        .ok_or_else(|| advise(&missing, &format!("see `meshpact config list {kind}`")))
}

pub fn test_intentions(file: PathBuf) -> Result<()> {
    let (cases, mut failed) = (read_files(&[file])?.intention_cases()?, 0);
    for case in &cases {
        match case.run() {
            Ok(()) => output::line(format_args!("ok {}", case.name()))?,
            Err(why) => {
                failed += 1;
                output::line(format_args!("FAIL {}: {why}", case.name()))?;
            }
        }
    }
    if failed == 0 {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::Conflict,
            format_args!("{failed} of {} cases failed", cases.len()),
        ))
    }
}
