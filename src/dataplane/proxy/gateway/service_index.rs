//! Looks up the service that a TLS server name refers to. Server names ignore case, so the keys are
//! lowercased.

use std::collections::HashMap;

use crate::{
    model::{
        ConfigKey, ConfigKind, Partition, PeerName, Scope, ServiceKey, name::SubsetName,
        peering::status::Peering,
    },
    policy::{
        config_snapshot::ConfigReader,
        exports::{set::ExportSet, view::ServiceSet},
    },
    runtime::persistent_map::ListIndex,
};

/// Keeps the set of a partition's imported services current, at a cost that follows each change.
pub(super) struct ImportIndex {
    partition: Partition,
    peers: HashMap<PeerName, PeerImports>,
    all: ServiceSet,
}

#[derive(Default)]
struct PeerImports {
    names: ListIndex<[String], ServiceKey, ()>,
    services: ServiceSet,
}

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

impl ImportIndex {
    pub(super) fn new(partition: Partition) -> Self {
        Self {
            partition,
            peers: HashMap::new(),
            all: ServiceSet::default(),
        }
    }

    /// Returns the services that `peerings` import.
    pub(super) fn update(&mut self, peerings: &[Peering]) -> ServiceSet {
        let mut gone = std::mem::take(&mut self.peers);
        for peering in peerings {
            let scope = Scope::new(self.partition.clone(), Some(peering.name.clone()));
            let mut imports = gone.remove(&peering.name).unwrap_or_default();
            let services = imports.names.update(&peering.imported_services, |name| {
                Some((import_key(&scope, name)?, ()))
            });
            for change in services.changes_since(&imports.services) {
                self.all.set(change.key.clone(), change.new.copied());
            }
            imports.services = services.clone();
            self.peers.insert(peering.name.clone(), imports);
        }
        for service in gone.values().flat_map(|imports| imports.services.keys()) {
            self.all.remove(service);
        }
        self.all.clone()
    }
}

/// Converts an imported name, which ends in `[namespace/]name`, to a lowercased key in `scope`.
fn import_key(scope: &Scope, imported_name: &str) -> Option<ServiceKey> {
    let mut parts = imported_name.rsplit('/');
    let name = parts.next()?.parse().ok()?;
    let namespace = parts.next().unwrap_or("default").parse().ok()?;
    Some(scope.service(namespace, name).lowercased())
}
