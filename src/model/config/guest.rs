//! What a partition's mesh-wide entries show to a guest: a workload of another partition, which imports from it.
//!
//! A guest needs these entries to route its calls, but has no business knowing the host's other exports, its peers
//! or its other guests.

use std::collections::BTreeMap;

use super::{
    ConfigEntry, EntryBody,
    exports::{ExportConsumer, ExportedService, ExportedServices},
};
use crate::model::{key::Scope, name::Partition};

impl ConfigEntry {
    /// The part of this entry that concerns the partition `guest`, or `None` if no part does. `groups` are the
    /// sameness groups of the entry's own partition.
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
        // A group without members, or an entry without networks, is not valid and so is left out.
        let entry = Self::new(self.key().clone(), BTreeMap::new(), body).ok()?;
        Some(entry.with_indexes(self.create_index, self.modify_index))
    }
}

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
            .any(|consumer| consumer.audiences(host, groups).contains(&audience))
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
