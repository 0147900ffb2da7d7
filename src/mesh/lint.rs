//! Finds likely mistakes in config entries that are otherwise valid.
//!
//! Most of these mistakes cause a warning rather than an error, because policy may be written
//! before the peering or service that it refers to exists. The exception is a subset whose TLS
//! server name collides with a service's, which `check_subset_names` rejects.

use std::{collections::BTreeSet, time::Duration};

use super::Mesh;
use crate::{
    model::{ConfigEntry, PeerName, Scope, ServiceKey, config::change::ConfigChange},
    runtime::{
        clock,
        error::{Result, ResultExt, error},
    },
};

/// How long a lookup for a warning may delay a write. After that, the warning is skipped.
const LINT_TIMEOUT: Duration = Duration::from_secs(1);

/// How many exported names that are not registered are looked up in another letter case.
const MAX_CASE_LOOKUPS: usize = 64;

/// Returns the warnings for `entries`.
pub(super) async fn warnings(mesh: &Mesh, entries: &[ConfigEntry]) -> Vec<String> {
    let mut warnings: Vec<String> = entries.iter().flat_map(ConfigEntry::warnings).collect();
    let partitions: BTreeSet<_> = entries.iter().map(|entry| &entry.key().partition).collect();
    for partition in partitions {
        let mesh = &mesh.in_partition(partition);
        let entries: Vec<_> = entries
            .iter()
            .filter(|entry| entry.key().partition == *partition)
            .cloned()
            .collect();
        warnings.extend(
            unknown_peer_warnings(mesh, &entries)
                .await
                .unwrap_or_default(),
        );
        warnings.extend(
            export_case_warnings(mesh, &entries)
                .await
                .unwrap_or_default(),
        );
    }
    warnings
}

/// Rejects a resolver subset whose TLS server name would collide with that of a registered service.
/// For example, the subset `v1` of `web` collides with a service called `v1.web`.
pub(super) async fn check_subset_names(mesh: &Mesh, changes: &[ConfigChange]) -> Result<()> {
    for ConfigChange { key, entry, .. } in changes {
        let resolver = entry
            .as_ref()
            .and_then(ConfigEntry::as_resolver)
            .filter(|resolver| !resolver.subsets.is_empty());
        let Some((resolver, service)) = resolver.zip(key.service()) else {
            continue;
        };
        for subset in resolver.subsets.keys() {
            let colliding =
                service.with_name(format!("{subset}.{}", service.name).parse().context(key)?);
            if let Some(colliding) = registered_spelling(mesh, &colliding).await? {
                let error = error!(
                    Conflict,
                    "the subset {subset} of {service} and the service {colliding} would share a TLS \
                     server name"
                );
                return Err(error.at("Subsets").context(key));
            }
        }
    }
    Ok(())
}

/// Returns `service` in the letter case in which it is registered, or `None` if it is not registered.
async fn registered_spelling(mesh: &Mesh, service: &ServiceKey) -> Result<Option<ServiceKey>> {
    let instances = mesh.parts.catalog.instances(service.clone()).await?.get();
    Ok(instances.first().map(|instance| instance.service.key()))
}

/// Returns a warning for each peer that `entries` refer to but that has no peering. Returns `None`
/// if there is nothing to check, or if the peerings cannot be listed.
async fn unknown_peer_warnings(mesh: &Mesh, entries: &[ConfigEntry]) -> Option<Vec<String>> {
    let mut referenced_peers = BTreeSet::new();
    for entry in entries {
        referenced_peers.extend(
            peers_referenced_by(entry)
                .into_iter()
                .map(|peer| (entry.key(), peer)),
        );
    }
    if referenced_peers.is_empty() {
        return None;
    }
    let peerings = clock::with_timeout(LINT_TIMEOUT, "listing peerings", mesh.peerings().list())
        .await
        .ok()?
        .get();
    referenced_peers.retain(|(_, peer)| peerings.iter().all(|peering| peering.name != *peer));
    Some(
        referenced_peers
            .iter()
            .map(|(key, peer)| format!("{key}: there is no peering called {peer} yet"))
            .collect(),
    )
}

/// Returns a warning for each exported name that differs from a registered service's name only in
/// case. Returns `None` if there is nothing to check, or if the services cannot be listed.
async fn export_case_warnings(mesh: &Mesh, entries: &[ConfigEntry]) -> Option<Vec<String>> {
    let exports = entries.iter().find_map(ConfigEntry::as_exports)?;
    let scope = Scope::new(mesh.partition.clone(), None);
    let check = async {
        let registered = mesh.parts.catalog.service_set(scope.clone()).await?.get();
        let exported = exports.services.iter().filter_map(|item| {
            Some(scope.service(item.namespace.exact()?.clone(), item.name.exact()?.clone()))
        });
        let unregistered = exported.filter(|service| !registered.contains_key(service));
        let mut warnings = Vec::new();
        for exported in Vec::from_iter(unregistered.take(MAX_CASE_LOOKUPS)) {
            let actual = registered_spelling(mesh, &exported).await?;
            if let Some(actual) = actual.filter(|actual| actual.name != exported.name) {
                warnings.push(format!(
                    "exporting {exported} does not export {actual}: names are case-sensitive"
                ));
            }
        }
        Ok(warnings)
    };
    clock::with_timeout(LINT_TIMEOUT, "looking up services", check)
        .await
        .ok()
}

fn peers_referenced_by(entry: &ConfigEntry) -> Vec<PeerName> {
    let source_and_consumer_peers = entry
        .intention_sources()
        .map(|source| &source.peer)
        .chain(entry.export_consumers().map(|consumer| &consumer.peer))
        .flatten();
    let networks = entry
        .as_networks()
        .into_iter()
        .flat_map(|body| &body.networks);
    let targets = entry
        .as_resolver()
        .into_iter()
        .flat_map(|body| body.references());
    let members = entry
        .as_group()
        .into_iter()
        .flat_map(|body| body.members(&entry.key().partition));
    source_and_consumer_peers
        .chain(networks.flat_map(|network| &network.peers))
        .cloned()
        .chain(targets.filter_map(|target| target.peer))
        .chain(members.filter_map(|member| member.peer))
        .collect()
}
