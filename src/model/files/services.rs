//! Service definition files: `service` and `services` blocks, and checks that name their service.

use std::collections::HashMap;

use super::Files;
use crate::{
    model::{
        check::CheckDefinition,
        config::key::ConfigKind,
        definition::ServiceDefinition,
        document::{Document, UnknownKeys},
    },
    runtime::error::{Quoted, Result, ResultExt, each, ensure, error},
};

const BLOCK_KEYS: [&str; 4] = ["service", "services", "check", "checks"];

impl Files {
    /// The service definitions. A file holds `service` or `services` blocks, or is one service in the
    /// form that the HTTP API takes. A `check` beside them names its service with `service_id`.
    pub fn services(&self) -> Result<Vec<ServiceDefinition>> {
        let mut services = Vec::new();
        let mut defined_in = HashMap::new();
        for file in &self.0 {
            for service in file.read_each(read_services)?.into_iter().flatten() {
                if let Some(first) = defined_in.insert(
                    (service.namespace().clone(), service.id().to_owned()),
                    &file.name,
                ) {
                    let id = Quoted(service.id());
                    return Err(error!(
                        Conflict,
                        "{}: the service ID {id} is already used in {first}", file.name
                    ));
                }
                services.push(service);
            }
        }
        for file in &self.0 {
            for item in file.document.items() {
                attach_checks(item, &mut services)
                    .map_err(|error| file.add_location(item, error))?;
            }
        }
        Ok(services)
    }
}

pub(super) fn defines_services(document: &Document) -> bool {
    document.items().iter().all(|item| {
        item.get("Kind").is_none() && BLOCK_KEYS.iter().any(|key| item.get(key).is_some())
    })
}

fn is_bare_service(document: &Document) -> bool {
    document.get("Name").is_some()
}

fn read_services(document: &Document) -> Result<Vec<ServiceDefinition>> {
    #[derive(serde::Deserialize)]
    struct NoOtherKeys {}

    let is_config_entry = document
        .get("Kind")
        .is_some_and(|kind| kind.read::<ConfigKind>(UnknownKeys::Refuse).is_ok());
    ensure!(
        !is_config_entry,
        Invalid,
        "this is a config entry, which `meshpact config write` takes"
    );
    if is_bare_service(document) {
        return ServiceDefinition::from_document(document).map(|service| vec![service]);
    }
    document.read::<NoOtherKeys>(UnknownKeys::RefuseBut(&BLOCK_KEYS))?;
    ensure!(defines_services(document), Invalid, "defines no service");
    read_blocks(
        document,
        ["service", "services"],
        ServiceDefinition::from_document,
    )
}

fn attach_checks(document: &Document, services: &mut [ServiceDefinition]) -> Result<()> {
    if is_bare_service(document) {
        return Ok(());
    }
    read_blocks(document, ["check", "checks"], |block| {
        let check: CheckDefinition = block.read(UnknownKeys::Refuse)?;
        check.validate()?;
        let service = services
            .iter_mut()
            .find(|service| service.id() == check.service_id);
        service
            .ok_or_else(|| error!(Invalid, "must name a service in these files").at("ServiceID"))?
            .add_check(check)
    })?;
    Ok(())
}

/// Reads the blocks under either key, however often each key is given.
fn read_blocks<T>(
    document: &Document,
    keys: [&str; 2],
    mut read: impl FnMut(&Document) -> Result<T>,
) -> Result<Vec<T>> {
    let mut results = Vec::new();
    for key in keys {
        for value in document.get_all(key) {
            match value.items() {
                [only] => results.push(read(only).at(key)?),
                several => results.extend(each(key, several, &mut read)?),
            }
        }
    }
    Ok(results)
}
