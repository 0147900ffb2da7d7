//! Decides which resources count, and merges them into config entries. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use meshpact::{
    Error, ErrorKind, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

use super::resource::Resource;

#[derive(Default)]
pub(crate) struct Selection {
    /// The resource that defines each entry, apart from `exported-services`. It may be invalid.
    pub(crate) entries: BTreeMap<ConfigKey, Arc<Resource>>,
    /// The resources that make up the one `exported-services` entry, oldest first. They may be invalid.
    pub(crate) exports: Vec<Arc<Resource>>,
    /// The resources that do not count, each with the reason.
    pub(crate) refused: Vec<(Arc<Resource>, Error)>,
    /// The kinds whose watch is failing, so that their resources may be out of date.
    pub(crate) stale_kinds: Vec<ConfigKind>,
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
            if let Err(error) = selection.add(&resource) {
                selection.refused.push((resource, error));
            }
        }
        selection
    }

    fn add(&mut self, resource: &Arc<Resource>) -> Result<()> {
        let Some(key) = &resource.key else {
            return resource.entry.clone().map(drop);
        };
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

/// Returns the one entry that exports `services`, or `None` if there are none.
pub(crate) fn export_all(services: impl IntoIterator<Item = Value>) -> Result<Option<ConfigEntry>> {
    let services = Vec::from_iter(services);
    if services.is_empty() {
        return Ok(None);
    }
    let entry = json!({"Kind": "exported-services", "Name": "default", "Services": services});
    ConfigEntry::from_json(entry.to_string()).map(Some)
}

pub(crate) fn exported_services(entry: &ConfigEntry) -> Vec<Value> {
    json!(entry)["Services"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}
