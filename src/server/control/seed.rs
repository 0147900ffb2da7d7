//! Seeds the store with the config entries from a server's files.
//!
//! A file only provides an entry's initial value. The store records which entries have been seeded,
//! so that a restart does not bring back an intention or an export that an operator has removed.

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
    server::node::api::audit,
};

/// The key of the record that lists the [`seed_id`] of every entry that has been seeded.
const SEEDED_KEY: &str = "seeded-config";

/// Seeds the entries that are added to the files of a running server.
pub(super) struct Seeder(pub(super) Cluster);

impl Seeder {
    pub(super) async fn seed_again(&self, entries: &[ConfigEntry]) -> Result<()> {
        let has_run_before = true;
        seed_once(&self.0, entries, has_run_before).await
    }
}

/// Writes the entries that are absent and have never been seeded.
///
/// This must run before the server registers as a member, because an empty member table is how a
/// new store is recognised. If a store that has been used before refuses writes, the server starts
/// anyway, and seeds in the background once the store accepts writes.
pub(crate) async fn config_entries(
    cluster: &Cluster,
    entries: Vec<ConfigEntry>,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let replica = cluster.inner.stored.replica.clone();
    // Another server that is starting at the same time becomes a member only after it has seeded,
    // so that server cannot make an unseeded store look used.
    let has_run_before = !MemberTable::open(&replica)?.all().is_empty();
    let outcome = seed_once(cluster, &entries, has_run_before).await;
    if outcome.is_ok() || !has_run_before {
        return outcome;
    }
    // Fail, unless the cause of the error is that the store refuses writes.
    replica.ignore_if_read_only(outcome)?;
    tracing::error!(
        "the store refuses writes, so new config entries from files have not been applied yet"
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
            if let Err(error) = replica.ignore_if_read_only(outcome) {
                return tracing::error!(%error, "cannot write the config entries from files");
            }
            backoff.wait().await;
        }
    });
    Ok(())
}

/// Makes one attempt at seeding. Warns about each entry that has been changed or removed since it
/// was seeded, and leaves that entry as it is.
async fn seed_once(cluster: &Cluster, entries: &[ConfigEntry], has_run_before: bool) -> Result<()> {
    let replica = &cluster.inner.stored.replica;
    // This transaction only reads: it uses `write` to get a `Writer`, which can read any record.
    let seeded_ids = replica
        .write(|writer| writer.get::<BTreeSet<String>>(SEEDED_KEY))
        .await?;
    let was_seeded = |entry: &ConfigEntry| match &seeded_ids {
        Some(seeded_ids) => seeded_ids.contains(&seed_id(entry.key())),
        // A store that has been used before but has no `SEEDED_KEY` record may have been seeded
        // with any of the entries. Treat them all as seeded, except for the entries that only deny,
        // which cannot restore access that an operator has removed.
        None => has_run_before && !only_denies(entry),
    };
    let mut absent_entries = Vec::new();
    for entry in entries {
        let key = entry.key();
        match &*cluster.config().get(key.clone()).await?.get() {
            None if was_seeded(entry) => {
                tracing::warn!(
                    "{key} was deleted after it was first loaded from its file, and is not \
                     recreated; write it again with `meshpact config write`"
                );
            }
            // With an index of 0, the write succeeds only if the entry is still absent.
            None => absent_entries.push(ConfigChange::put(entry.clone()).if_index(0)),
            Some(stored) if stored.body() == entry.body() => {}
            Some(_) => tracing::warn!(
                "the stored {key} differs from its file, and is kept; apply the file with \
                 `meshpact config write`"
            ),
        }
    }
    write_absent(cluster, &absent_entries).await?;
    let record_as_seeded = |writer: &mut Writer<'_>| {
        let mut seeded_ids = writer
            .get::<BTreeSet<String>>(SEEDED_KEY)?
            .unwrap_or_default();
        seeded_ids.extend(entries.iter().map(|entry| seed_id(entry.key())));
        writer.put(SEEDED_KEY, &seeded_ids)
    };
    replica.write(record_as_seeded).await
}

/// Returns whether `entry` consists of intentions that all deny.
fn only_denies(entry: &ConfigEntry) -> bool {
    entry.as_intentions().is_some_and(|intentions| {
        intentions
            .sources
            .iter()
            .all(|source| source.action == Some(Action::Deny))
    })
}

/// Creates `absent_entries` in one transaction.
async fn write_absent(cluster: &Cluster, absent_entries: &[ConfigChange]) -> Result<()> {
    if absent_entries.is_empty() {
        return Ok(());
    }
    let config = cluster.config();
    match config.apply(absent_entries.to_vec()).await {
        // Servers that start together have the same files, so another server may have won the race.
        // That is a success if every entry now exists.
        Err(error)
            if error.kind() == ErrorKind::Conflict && cluster.inner.election.is_store_shared() =>
        {
            for change in absent_entries {
                if config.get(change.key.clone()).await?.get().is_none() {
                    return Err(error);
                }
            }
            Ok(())
        }
        outcome => outcome.map(|()| {
            for entry in absent_entries.iter().flat_map(|change| &change.entry) {
                audit::log_creation_from_files(entry.key(), entry);
            }
        }),
    }
}

/// Returns the case-insensitive ID under which an entry is recorded as seeded.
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
