//! Decides which resources count, and merges them into config entries. No I/O.
//!
//! A resource speaks only for the services of its own namespace, unless it is in the *admin namespace*.

use std::{collections::BTreeMap, sync::Arc};

use meshpact::{
    Error, ErrorKind, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

use super::resource::{Resource, is_mesh_wide};
use crate::error::invalid;

#[derive(Default)]
pub(crate) struct Selection {
    /// The resource that defines each entry, apart from `exported-services`. It may be invalid.
    pub(crate) entries: BTreeMap<ConfigKey, Arc<Resource>>,
    /// The resources that make up the one `exported-services` entry, oldest first. They may be invalid.
    pub(crate) exports: Vec<Arc<Resource>>,
    /// The resources that do not count, each with the reason.
    pub(crate) refused: Vec<(Arc<Resource>, Error)>,
}

impl Selection {
    pub(crate) fn new(mut resources: Vec<Arc<Resource>>, admin_namespace: &str) -> Self {
        // Of two resources for one entry, the administrators' wins, and then the older.
        resources.sort_by_cached_key(|it| {
            (
                it.header.namespace != admin_namespace,
                it.created,
                it.header.name.clone(),
            )
        });
        let mut selection = Self::default();
        for resource in resources {
            if let Err(error) = selection.add(&resource, admin_namespace) {
                selection.refused.push((resource, error));
            }
        }
        selection
    }

    fn add(&mut self, resource: &Arc<Resource>, admin_namespace: &str) -> Result<()> {
        let Some(key) = &resource.key else {
            return resource.entry.clone().map(drop);
        };
        if resource.header.namespace != admin_namespace {
            check_own_namespace(resource, key, admin_namespace)?;
        }
        if resource.kind == ConfigKind::ExportedServices {
            self.exports.push(resource.clone());
            return Ok(());
        }
        let owner = &self
            .entries
            .entry(key.clone())
            .or_insert_with(|| resource.clone())
            .header;
        if owner.uid != resource.header.uid {
            let cause = format_args!(
                "the resource {}/{} already defines {key}",
                owner.namespace, owner.name
            );
            return Err(Error::new(ErrorKind::Conflict, cause));
        }
        Ok(())
    }
}

fn check_own_namespace(resource: &Resource, key: &ConfigKey, admin_namespace: &str) -> Result<()> {
    let own = resource.header.namespace.as_str();
    let cause = if resource.kind == ConfigKind::ExportedServices {
        let services = resource.last_valid.iter().flat_map(exported_services);
        let mut namespaces =
            services.map(|it| it["Namespace"].as_str().unwrap_or("default").to_owned());
        let Some(other) = namespaces.find(|namespace| namespace != own) else {
            return Ok(());
        };
        format!(
            "it exports a service of the namespace {other}; give each service the namespace {own}, or move"
        )
    } else if is_mesh_wide(resource.kind) {
        "it applies to the whole mesh; move".into()
    } else if key.namespace() != own {
        format!(
            "its destination is in the namespace {}; move",
            key.namespace()
        )
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Denied,
        format_args!("{cause} the resource to the namespace {admin_namespace}"),
    ))
}

/// Returns the one entry that exports what all of `resources` do, or `None` if they export nothing.
pub(crate) fn merge_exports(resources: &[Arc<Resource>]) -> Result<Option<ConfigEntry>> {
    let entries = resources
        .iter()
        .filter_map(|resource| resource.last_valid.as_ref());
    let services: Vec<_> = entries.flat_map(exported_services).collect();
    if services.is_empty() {
        return Ok(None);
    }
    let entry = json!({"Kind": "exported-services", "Name": "default", "Services": services});
    ConfigEntry::from_json(serde_json::to_vec(&entry).map_err(invalid)?).map(Some)
}

fn exported_services(entry: &ConfigEntry) -> Vec<Value> {
    json!(entry)["Services"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}
