//! Redacts a partition's config entries for a reader in another partition.
//!
//! The *host* is the partition that owns an entry, and the *guest* is a partition that imports
//! services from the host. The guest's workloads need the host's partition-wide entries to route
//! their requests. They must not learn about the host's other exports, its peers or its other
//! guests.

use std::collections::BTreeMap;

use super::{
    ConfigEntry, EntryBody,
    exports::{ExportConsumer, ExportedService, ExportedServices},
};
use crate::model::{key::Scope, name::Partition};

impl ConfigEntry {
    /// Returns the part of this entry that the partition `guest` may see, or `None` if nothing is
    /// left. `groups` holds the sameness groups of the entry's own partition.
    pub(crate) fn for_guest(&self, guest: &Partition, groups: &[Self]) -> Option<Self> {
        let host = self.key().partition();
        let body = match self.body() {
            EntryBody::Exports(exports) => {
                EntryBody::Exports(exports_to(guest, exports, host, groups))
            }
            EntryBody::Group(group) => EntryBody::Group(group.only_partitions(&[host, guest])),
            EntryBody::Networks(networks) => EntryBody::Networks(networks.only_trusted()),
            _ => return Some(self.clone()),
        };
        // If redaction removed every member of a group or every network, validation fails and the
        // entry is hidden.
        let entry = Self::new(self.key().clone(), BTreeMap::new(), body).ok()?;
        Some(entry.with_indexes(self.create_index, self.modify_index))
    }
}

/// Returns the services in `exports` that are exported to `guest`, each with `guest` as its only
/// consumer.
fn exports_to(
    guest: &Partition,
    exports: &ExportedServices,
    host: &Partition,
    groups: &[ConfigEntry],
) -> ExportedServices {
    let audience = Scope::new(guest.clone(), None);
    let reaches_guest = |service: &&ExportedService| {
        service
            .consumers
            .iter()
            .any(|consumer| consumer.expand(host, groups).contains(&audience))
    };
    let consumers = vec![ExportConsumer {
        partition: Some(guest.clone()),
        ..ExportConsumer::default()
    }];
    let services = exports.services.iter().filter(reaches_guest);
    ExportedServices {
        services: services
            .map(|service| ExportedService {
                consumers: consumers.clone(),
                ..service.clone()
            })
            .collect(),
    }
}
