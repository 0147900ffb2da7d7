//! The `exported-services` config entry, which lists the services that a partition exports and the
//! peers and partitions that may use them.

use serde::{Deserialize, Serialize};

use super::{ConfigEntry, http_match::count_true, key::ConfigKey};
use crate::{
    model::{
        is_default,
        key::Scope,
        name::{
            Namespace, Partition, Pattern, PeerName, SIDECAR_SUFFIX, ServiceName, check_wildcards,
        },
    },
    runtime::error::{Result, ensure, try_map_items},
};

/// The body of an `exported-services` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ExportedServices {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) services: Vec<ExportedService>,
}

/// An exported service, or a wildcard, with the consumers that it is exported to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ExportedService {
    pub(crate) name: Pattern<ServiceName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: Pattern<Namespace>,
    #[serde(default)]
    pub(crate) consumers: Vec<ExportConsumer>,
}

/// A consumer of an exported service. Exactly one of the fields is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ExportConsumer {
    #[serde(alias = "PeerName", skip_serializing_if = "is_default")]
    pub(crate) peer: Option<PeerName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) sameness_group: Option<ServiceName>,
}

impl ExportedServices {
    pub(super) fn validate(&self) -> Result<()> {
        try_map_items("Services", &self.services, |service| {
            check_wildcards(&service.namespace, &service.name)?;
            if let Some(name) = service.name.exact() {
                ensure!(
                    is_exportable(name),
                    Invalid.at("Name"),
                    "neither consul nor a name ending in {SIDECAR_SUFFIX} can be exported"
                );
            }
            ensure!(
                !service.consumers.is_empty(),
                Invalid.at("Consumers"),
                "at least one is required"
            );
            try_map_items("Consumers", &service.consumers, ExportConsumer::validate)
        })?;
        Ok(())
    }
}

impl ExportConsumer {
    /// Returns the peers and partitions that this consumer expands to.
    ///
    /// `entry_partition` is the partition of the `exported-services` entry. A sameness group is
    /// looked up in `groups`, and expands to nothing if it is not there.
    pub(crate) fn expand(&self, entry_partition: &Partition, groups: &[ConfigEntry]) -> Vec<Scope> {
        let Some(name) = &self.sameness_group else {
            return vec![Scope::new(
                self.partition.as_ref().unwrap_or(entry_partition).clone(),
                self.peer.clone(),
            )];
        };
        let key = ConfigKey::sameness_group(name, entry_partition);
        let group = groups
            .iter()
            .find(|group| *group.key() == key)
            .and_then(ConfigEntry::as_group);
        group
            .into_iter()
            .flat_map(|group| group.members(entry_partition))
            .collect()
    }

    fn validate(&self) -> Result<()> {
        let fields_set = [
            self.peer.is_some(),
            self.partition.is_some(),
            self.sameness_group.is_some(),
        ];
        ensure!(
            count_true(fields_set) == 1,
            Invalid,
            "exactly one of Peer, Partition and SamenessGroup is required"
        );
        Ok(())
    }
}

/// Returns whether a service called `name` may be exported. The control plane's own service,
/// `consul`, is never exported. Names that end in `-sidecar-proxy` are reserved for the synthetic
/// sidecar instances that a peering sends for each exported service.
pub(crate) fn is_exportable(name: &ServiceName) -> bool {
    let name = name.lowercased();
    name != "consul" && !name.as_str().ends_with(SIDECAR_SUFFIX)
}
