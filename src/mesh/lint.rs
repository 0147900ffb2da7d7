//! Likely mistakes in entries that are valid. They are not refused, because policy may be written
//! before the peering or service that it is about exists.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use super::Mesh;
use crate::{
    base::clock,
    model::{ConfigEntry, PeerName, Scope},
};

/// A warning is not worth holding up a write for longer.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) async fn warnings(mesh: &Mesh, entries: &[ConfigEntry]) -> Vec<String> {
    let mut warnings: Vec<String> = entries.iter().flat_map(ConfigEntry::warnings).collect();
    warnings.extend(unknown_peers(mesh, entries).await.unwrap_or_default());
    warnings.extend(miscased_exports(mesh, entries).await.unwrap_or_default());
    warnings
}

async fn unknown_peers(mesh: &Mesh, entries: &[ConfigEntry]) -> Option<Vec<String>> {
    let mut named = BTreeSet::new();
    for entry in entries {
        named.extend(peers_named_by(entry).map(|peer| (entry.key(), peer)));
    }
    named.first()?;
    let peerings = clock::within(PATIENCE, "listing peerings", mesh.peerings().list()).await.ok()?.get();
    named.retain(|(_, peer)| peerings.iter().all(|peering| peering.name != **peer));
    Some(named.iter().map(|(key, peer)| format!("{key}: there is no peering called {peer} yet")).collect())
}

async fn miscased_exports(mesh: &Mesh, entries: &[ConfigEntry]) -> Option<Vec<String>> {
    let exports = entries.iter().find_map(ConfigEntry::as_exports)?;
    let services = clock::within(PATIENCE, "listing services", mesh.catalog().services()).await.ok()?.get();
    let registered: HashMap<_, _> = services.iter().map(|service| (service.folded(), service)).collect();
    let scope = Scope::new(mesh.parts.partition.clone(), None);
    let warnings = exports.services.iter().filter_map(|item| {
        let exported = scope.service(item.namespace.exact()?.clone(), item.name.exact()?.clone());
        let actual = registered.get(&exported.folded()).filter(|actual| actual.name != exported.name)?;
        Some(format!("exporting {exported} does not export {actual}: names compare with case"))
    });
    Some(warnings.collect())
}

fn peers_named_by(entry: &ConfigEntry) -> impl Iterator<Item = &PeerName> {
    let sources = entry.as_intentions().into_iter().flat_map(|body| &body.sources);
    let consumers =
        entry.as_exports().into_iter().flat_map(|body| &body.services).flat_map(|item| &item.consumers);
    sources.map(|source| &source.peer).chain(consumers.map(|consumer| &consumer.peer)).flatten()
}
