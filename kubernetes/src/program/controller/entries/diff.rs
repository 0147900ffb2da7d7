//! Works out the writes that would make the servers' config entries match the resources. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use meshpact::{
    Error, ErrorKind, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
    parts::ConfigChange,
};
use serde_json::Value;

use crate::{
    config::{
        resource::Resource,
        scope::namespace_of,
        selection::{Selection, export_all, exported_services},
    },
    program::controller::OWNER,
};

/// The key in an entry's metadata whose value is the `NAMESPACE/NAME` of its resource.
const RESOURCE: &str = "kubernetes-resource";
/// The key in the exports' metadata that says how many of the first services come from the admin namespace.
const ADMIN_EXPORTS: &str = "kubernetes-admin-exports";

/// What one write changes. All exports are one entry, but each namespace's share of it is written by itself, so
/// that one namespace's mistake blocks no other.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Entry(ConfigKey),
    ExportsOf(String),
}

pub(super) struct Write {
    pub(super) subject: Subject,
    /// The resource that asks for this write, unless it has been deleted.
    pub(super) resource: Option<Arc<Resource>>,
    pub(super) change: ConfigChange,
}

#[derive(Default)]
pub(super) struct Diff {
    pub(super) writes: Vec<Write>,
    /// The resources that need no write, each with the reason if it is not in force.
    pub(super) settled: Vec<(Arc<Resource>, Result<()>)>,
}

pub(super) struct Comparison<'a> {
    pub(super) selection: &'a Selection,
    pub(super) cluster_name: &'a str,
    pub(super) admin_namespace: &'a str,
}

/// The exported services, by the namespace of the resource that exports them.
type Shares = BTreeMap<String, Vec<Value>>;

impl Comparison<'_> {
    pub(super) fn with(&self, stored: Vec<ConfigEntry>) -> Result<Diff> {
        let mut stored = BTreeMap::from_iter(stored.into_iter().map(|it| (it.key().clone(), it)));
        let exports_key = ConfigKey::new(ConfigKind::ExportedServices, "default")?;
        let mut diff = Diff::default();
        let exports = stored.remove(&exports_key);
        self.compare_entries(stored, &mut diff);
        self.compare_exports(exports_key, exports, &mut diff);
        // Another replica may have written newer resources than this one has seen.
        diff.writes.retain(|write| {
            !self
                .selection
                .stale_kinds
                .contains(&write.change.key.kind())
        });
        Ok(diff)
    }

    fn compare_entries(&self, mut stored: BTreeMap<ConfigKey, ConfigEntry>, diff: &mut Diff) {
        for (key, resource) in &self.selection.entries {
            let old = stored.remove(key);
            let change = || {
                self.check_owned(old.as_ref())?;
                let entry = resource
                    .entry
                    .clone()?
                    .with_meta(OWNER, self.cluster_name)?;
                let entry = entry
                    .with_meta(RESOURCE, &name_of(resource))?
                    .with_indexes(0, 0);
                let index = old.as_ref().map_or(0, ConfigEntry::modify_index);
                let is_stored = old.is_some_and(|old| old.with_indexes(0, 0) == entry);
                Ok((!is_stored).then(|| ConfigChange::put(entry).if_index(index)))
            };
            diff.add(Subject::Entry(key.clone()), Some(resource), change());
        }
        // A mistake can hide which entry a resource is for. The entry of its last valid version then stays.
        let all = self
            .selection
            .entries
            .values()
            .chain(self.selection.refused.iter().map(|(it, _)| it));
        let invalid = Vec::from_iter(
            all.filter(|it| it.entry.is_err())
                .map(|it| (it.kind, name_of(it))),
        );
        for (key, entry) in stored {
            let resource = (
                key.kind(),
                entry.meta().get(RESOURCE).cloned().unwrap_or_default(),
            );
            if self.check_owned(Some(&entry)).is_ok() && !invalid.contains(&resource) {
                let change = ConfigChange::delete(key.clone()).if_index(entry.modify_index());
                diff.add(Subject::Entry(key), None, Ok(Some(change)));
            }
        }
    }

    fn compare_exports(&self, key: ConfigKey, stored: Option<ConfigEntry>, diff: &mut Diff) {
        let shares = stored.as_ref().map(|it| self.split(it)).unwrap_or_default();
        let mut resources = BTreeMap::from_iter(shares.keys().map(|namespace| (namespace, None)));
        for resource in &self.selection.exports {
            // Of several resources in one namespace, only the one that is called `default` can be valid.
            if resource.header.name == "default" {
                resources.insert(&resource.header.namespace, Some(resource));
            } else {
                diff.settled
                    .push((resource.clone(), resource.entry.clone().map(drop)));
            }
        }
        for (namespace, resource) in resources {
            let change = || {
                self.check_owned(stored.as_ref())?;
                let entry = resource.map(|it| it.entry.clone()).transpose()?;
                let services = entry.as_ref().map(exported_services).unwrap_or_default();
                if shares
                    .get(namespace)
                    .map_or(services.is_empty(), |old| *old == services)
                {
                    return Ok(None);
                }
                let mut shares = shares.clone();
                shares.insert(namespace.clone(), services);
                let change = self
                    .join(shares)?
                    .map_or_else(|| ConfigChange::delete(key.clone()), ConfigChange::put);
                Ok(Some(change.if_index(
                    stored.as_ref().map_or(0, ConfigEntry::modify_index),
                )))
            };
            diff.add(Subject::ExportsOf(namespace.clone()), resource, change());
        }
    }

    fn split(&self, exports: &ConfigEntry) -> Shares {
        let admin_count = exports
            .meta()
            .get(ADMIN_EXPORTS)
            .and_then(|it| it.parse().ok())
            .unwrap_or(0);
        let mut shares = Shares::new();
        for (position, service) in exported_services(exports).into_iter().enumerate() {
            let namespace = if position < admin_count {
                self.admin_namespace
            } else {
                namespace_of(&service)
            };
            shares.entry(namespace.into()).or_default().push(service);
        }
        shares
    }

    fn join(&self, mut shares: Shares) -> Result<Option<ConfigEntry>> {
        let of_admin = shares.remove(self.admin_namespace).unwrap_or_default();
        let admin_count = of_admin.len().to_string();
        let entry = export_all(of_admin.into_iter().chain(shares.into_values().flatten()))?;
        let mark = |entry: ConfigEntry| {
            entry
                .with_meta(OWNER, self.cluster_name)?
                .with_meta(ADMIN_EXPORTS, &admin_count)
        };
        entry.map(mark).transpose()
    }

    fn check_owned(&self, stored: Option<&ConfigEntry>) -> Result<()> {
        let is_foreign = |it: &&ConfigEntry| {
            it.meta()
                .get(OWNER)
                .is_none_or(|owner| owner != self.cluster_name)
        };
        stored.filter(is_foreign).map_or(Ok(()), |entry| {
            let cause = format_args!(
                "{} was not written by this controller; delete it, or this resource",
                entry.key()
            );
            Err(Error::new(ErrorKind::Conflict, cause))
        })
    }
}

impl Diff {
    /// Records a write if `change` has one. After an error, whatever is stored stays as it is.
    fn add(
        &mut self,
        subject: Subject,
        resource: Option<&Arc<Resource>>,
        change: Result<Option<ConfigChange>>,
    ) {
        let resource = resource.cloned();
        match change {
            Ok(Some(change)) => self.writes.push(Write {
                subject,
                resource,
                change,
            }),
            outcome => self
                .settled
                .extend(resource.map(|it| (it, outcome.map(drop)))),
        }
    }
}

fn name_of(resource: &Resource) -> String {
    format!("{}/{}", resource.header.namespace, resource.header.name)
}
