//! Writing the config entries and services that a server or an agent is given to start with.
//!
//! A file gives an entry its first value and no more. The store remembers which entries have been seeded, so that a
//! restart does not bring back an allow or an export that an operator has removed.

use std::collections::BTreeSet;

use super::members::table::MemberTable;
use crate::{
    cluster::{Cluster, store::writer::Writer},
    model::{Action, ConfigEntry, ConfigKey, config::change::ConfigChange},
    runtime::{
        backoff::Backoff,
        error::{ErrorKind, Result},
        lifecycle::Lifecycle,
    },
};

const SEEDED_KEY: &str = "seeded-config";

/// Writes the entries that are absent and have never been seeded. Must run before this server becomes a member.
///
/// If the store refuses writes, a server that has run on it before starts all the same, and seeds when it can.
pub(crate) async fn config_entries(
    cluster: &Cluster,
    entries: Vec<ConfigEntry>,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let replica = cluster.inside.stored.replica.clone();
    // A server that starts alongside this one joins only after it has seeded.
    let has_run_before = !MemberTable::open(&replica)?.all().is_empty();
    let outcome = seed_once(cluster, &entries, has_run_before).await;
    if outcome.is_ok() || !has_run_before {
        return outcome;
    }
    replica.unless_read_only(outcome)?;
    tracing::error!(
        "the store takes no writes, so new config entries from files are not in force yet"
    );
    let cluster = cluster.clone();
    lifecycle.spawn(async move {
        let mut backoff = Backoff::NEARBY;
        loop {
            replica.write_failure().wait_for(Option::is_none).await;
            let outcome = seed_once(&cluster, &entries, has_run_before).await;
            if outcome.is_ok() {
                return;
            }
            if let Err(error) = replica.unless_read_only(outcome) {
                return tracing::error!(%error, "cannot write the config entries from files");
            }
            backoff.wait().await;
        }
    });
    Ok(())
}

async fn seed_once(cluster: &Cluster, entries: &[ConfigEntry], has_run_before: bool) -> Result<()> {
    let replica = &cluster.inside.stored.replica;
    let seeded = replica
        .write(|writer| writer.get::<BTreeSet<String>>(SEEDED_KEY))
        .await?;
    let was_seeded = |entry: &ConfigEntry| match &seeded {
        Some(seeded) => seeded.contains(&seed_id(entry.key())),
        // A store that has been served without this record may have been seeded with any of the entries, so only
        // those that cannot give access back are written.
        None => has_run_before && !only_denies(entry),
    };
    let mut absent = Vec::new();
    for entry in entries {
        let key = entry.key();
        match &*cluster.config().get(key.clone()).await?.get() {
            None if was_seeded(entry) => {
                tracing::warn!(
                    "{key} has been removed since it was loaded, and stays so; write it again with `meshpact config write`"
                );
            }
            None => absent.push(ConfigChange::put(entry.clone()).if_index(0)),
            Some(stored) if stored.body() == entry.body() => {}
            Some(_) => tracing::warn!(
                "the stored {key} differs from its file, and is kept; apply the file with `meshpact config write`"
            ),
        }
    }
    write_absent(cluster, &absent).await?;
    let record_as_seeded = |writer: &mut Writer<'_>| {
        let mut seeded = writer
            .get::<BTreeSet<String>>(SEEDED_KEY)?
            .unwrap_or_default();
        seeded.extend(entries.iter().map(|entry| seed_id(entry.key())));
        writer.put(SEEDED_KEY, &seeded)
    };
    replica.write(record_as_seeded).await
}

fn only_denies(entry: &ConfigEntry) -> bool {
    entry.as_intentions().is_some_and(|intentions| {
        intentions
            .sources
            .iter()
            .all(|source| source.action == Some(Action::Deny))
    })
}

async fn write_absent(cluster: &Cluster, absent: &[ConfigChange]) -> Result<()> {
    if absent.is_empty() {
        return Ok(());
    }
    let config = cluster.config();
    match config.apply(absent.to_vec()).await {
        // Servers that start together are given the same files.
        Err(error)
            if error.kind() == ErrorKind::Conflict && cluster.inside.servers.are_several() =>
        {
            for change in absent {
                if config.get(change.key.clone()).await?.get().is_none() {
                    return Err(error);
                }
            }
            Ok(())
        }
        outcome => outcome,
    }
}

fn seed_id(key: &ConfigKey) -> String {
    format!(
        "{}/{}/{}/{}",
        key.kind(),
        key.partition(),
        key.namespace(),
        key.name()
    )
    .to_ascii_lowercase()
}
