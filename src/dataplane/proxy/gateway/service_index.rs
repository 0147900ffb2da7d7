//! Builds the indexes in which a gateway looks up the service that a TLS server name refers to.
//! Server names ignore case, so the keys are lowercased.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use crate::{
    model::{
        ConfigKey, ConfigKind, Partition, PeerName, Scope, ServiceKey, name::SubsetName,
        peering::status::Peering,
    },
    policy::{config_snapshot::ConfigReader, exports::set::ExportSet},
};

/// Parses `sni_service`, the service from a TLS server name, as `<subset>.<service>`. Returns
/// `None` unless `find_service` finds the service and its resolver defines the subset.
pub(super) fn parse_subset(
    sni_service: &ServiceKey,
    exports: &ExportSet,
    find_service: impl Fn(&ServiceKey) -> Option<ServiceKey>,
) -> Option<(ServiceKey, SubsetName)> {
    let (subset, name) = sni_service.name.as_str().split_once('.')?;
    let subset = subset.parse().ok()?;
    let service = find_service(&sni_service.with_name(name.parse().ok()?))?;
    let resolver = exports.routing.config.entry(&ConfigKey::for_service(
        ConfigKind::ServiceResolver,
        &service,
    ))?;
    resolver
        .as_resolver()?
        .subsets
        .contains_key(&subset)
        .then_some((service, subset))
}

/// Indexes the exported and the registered services by lowercased name. An exported service takes
/// precedence over an unexported service with the same lowercased name. Two exported services with
/// the same lowercased name are ambiguous, and map to `None`.
pub(super) fn index_by_lowercase_name(
    exports: &ExportSet,
    local_partition: &Partition,
    registered_services: &[ServiceKey],
) -> HashMap<ServiceKey, Option<ServiceKey>> {
    let exported: BTreeSet<_> = exports
        .audiences(local_partition)
        .flat_map(|audience| {
            exports.services_exported_to(&audience, local_partition, registered_services)
        })
        .collect();
    let mut services: HashMap<_, _> = registered_services
        .iter()
        .map(|service| (service.lowercased(), Some(service.clone())))
        .collect();
    let mut seen = HashSet::new();
    for service in exported {
        services.insert(
            service.lowercased(),
            seen.insert(service.lowercased()).then_some(service),
        );
    }
    services
}

/// Extracts the imported service names from the peerings. The rest of a peering's status changes
/// with every message on its peering stream, and must not cause the routes to be recompiled.
pub(super) fn imported_names(peerings: &[Peering]) -> Vec<(PeerName, Arc<[String]>)> {
    peerings
        .iter()
        .map(|peering| (peering.name.clone(), peering.imported_services.clone()))
        .collect()
}

/// Converts each peer's imported names, which end in `[namespace/]name`, to lowercased service
/// keys.
pub(super) fn import_keys(
    local_partition: &Partition,
    names_by_peer: &[(PeerName, Arc<[String]>)],
) -> HashSet<ServiceKey> {
    let key = |peer: &PeerName, imported_name: &String| {
        let mut parts = imported_name.rsplit('/');
        let name = parts.next()?.parse().ok()?;
        let namespace = parts.next().unwrap_or("default").parse().ok()?;
        Some(
            Scope::new(local_partition.clone(), Some(peer.clone()))
                .service(namespace, name)
                .lowercased(),
        )
    };
    names_by_peer
        .iter()
        .flat_map(|(peer, names)| {
            names
                .iter()
                .filter_map(move |imported_name| key(peer, imported_name))
        })
        .collect()
}
