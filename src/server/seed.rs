//! Writing the config entries and services that a server or an agent is given to start with.
//!
//! A file gives an entry its first value and no more. The store remembers which entries have been seeded, so that a
//! restart does not bring back an allow or an export that an operator has removed.

use std::collections::BTreeSet;

use super::{acl::Rights, agent::Agents, members::Roll};
use crate::{
    base::error::{ErrorKind, Result},
    cluster::Cluster,
    config::ConfigChange,
    model::{ConfigEntry, ConfigKey, Partition, ServiceDefinition},
    store::{Replica, Writer},
};

const SEEDED_KEY: &str = "seeded-config";

/// Writes the entries that are absent and have never been seeded. Must run before this server becomes a member.
pub(super) async fn config(cluster: &Cluster, entries: Vec<ConfigEntry>) -> Result<()> {
    let replica = &cluster.inside.stored.replica;
    // Members are read first, because a server that starts alongside this one joins after it has seeded.
    let has_run_before = !Roll::open(replica)?.all().is_empty();
    let seeded = replica.write(|writer| writer.get::<BTreeSet<String>>(SEEDED_KEY)).await?;
    // A store that has been served without this record may have been seeded with any of the entries.
    let was_seeded =
        |key: &ConfigKey| seeded.as_ref().map_or(has_run_before, |seeded| seeded.contains(&seed_id(key)));

    let mut absent = Vec::new();
    for entry in &entries {
        let key = entry.key();
        match &*cluster.config().get(key.clone()).await?.get() {
            None if was_seeded(key) => {
                tracing::warn!(
                    "{key} has been removed since it was loaded, and stays so; write it again with `meshpact config write`"
                );
            }
            None => absent.push(ConfigChange::put(entry.clone()).if_index(0)),
            Some(stored) if stored.body() == entry.body() => {}
            Some(_) => tracing::warn!("the stored {key} differs from its file, and is kept"),
        }
    }
    if let Err(error) = write_absent(cluster, &absent).await {
        replica.unless_read_only(Err(error))?;
        tracing::error!(
            "the store takes no writes, so {} config entries from files are not in force",
            absent.len()
        );
        return Ok(());
    }
    let remember = |writer: &mut Writer<'_>| {
        let mut seeded = writer.get::<BTreeSet<String>>(SEEDED_KEY)?.unwrap_or_default();
        seeded.extend(entries.iter().map(|entry| seed_id(entry.key())));
        writer.put(SEEDED_KEY, &seeded)
    };
    let remembered = replica.write(remember).await;
    if absent.is_empty() { replica.unless_read_only(remembered) } else { remembered }
}

/// Registers the services that are absent.
pub(super) async fn services(
    agents: &Agents,
    replica: &Replica,
    home: &Partition,
    services: &[ServiceDefinition],
) -> Result<()> {
    for service in services {
        let agent = agents.of(service.clone().or_in_partition(home).partition())?;
        if agent.has(service.namespace(), service.id()) {
            tracing::info!("the service {} is registered already, and is left as it is", service.id());
        } else if let Err(error) = agent.register((&Rights::UNLIMITED, None), service, true).await {
            replica.unless_read_only(Err(error))?;
            tracing::error!("the store takes no writes, so the service {} is not registered", service.id());
        }
    }
    Ok(())
}

async fn write_absent(cluster: &Cluster, absent: &[ConfigChange]) -> Result<()> {
    if absent.is_empty() {
        return Ok(());
    }
    let config = cluster.config();
    match config.apply(absent.to_vec()).await {
        // Servers that start together are given the same files.
        Err(error) if error.kind() == ErrorKind::Conflict && cluster.inside.servers.are_several() => {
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
    format!("{}/{}/{}/{}", key.kind(), key.partition(), key.namespace(), key.name()).to_ascii_lowercase()
}
