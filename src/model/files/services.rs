//! Extracts service definitions from parsed files: `service` and `services` blocks, and top-level
//! checks that refer to a service by its ID.

use std::collections::HashMap;

use super::Files;
use crate::{
    model::{
        check::CheckDefinition,
        config::key::ConfigKind,
        definition::ServiceDefinition,
        document::{Document, UnknownKeys},
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
};

/// The top-level keys that a service definition file may have.
const BLOCK_KEYS: [&str; 4] = ["service", "services", "check", "checks"];

impl Files {
    /// Returns the service definitions in the files.
    ///
    /// A file contains either `service` or `services` blocks, or a single service in the format of
    /// the HTTP API's registration request. A top-level `check` block is added to the service that
    /// its `service_id` names.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a definition is malformed.
    /// - `TooLarge` if a value exceeds a limit.
    /// - `Unsupported` if a definition uses a feature that meshpact lacks.
    /// - `Conflict` if two services have the same ID.
    pub fn services(&self) -> Result<Vec<ServiceDefinition>> {
        let mut services = Vec::new();
        let mut defined_in = HashMap::new();
        // Collect all the services first, because a check may refer to a service in a later file.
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

/// Returns whether every item of `document` has service or check blocks, and is not a config entry.
pub(super) fn defines_services(document: &Document) -> bool {
    document.items().iter().all(|item| {
        item.get("Kind").is_none() && BLOCK_KEYS.iter().any(|key| item.get(key).is_some())
    })
}

/// Returns whether `document` is a single service in the HTTP API's format, without an enclosing
/// `service` block.
fn is_bare_service(document: &Document) -> bool {
    document.get("Name").is_some()
}

/// Reads the services in one top-level item of a file.
fn read_services(document: &Document) -> Result<Vec<ServiceDefinition>> {
    #[derive(serde::Deserialize)]
    struct NoOtherKeys {}

    let is_config_entry = document
        .get("Kind")
        .is_some_and(|kind| kind.read::<ConfigKind>(UnknownKeys::Refuse).is_ok());
    ensure!(
        !is_config_entry,
        Invalid,
        "this is a config entry, not a service definition"
    );
    if is_bare_service(document) {
        return ServiceDefinition::from_document(document).map(|service| vec![service]);
    }
    // This read only rejects unknown top-level keys.
    document.read::<NoOtherKeys>(UnknownKeys::RefuseExcept(&BLOCK_KEYS))?;
    ensure!(defines_services(document), Invalid, "defines no service");
    read_blocks(
        document,
        ["service", "services"],
        ServiceDefinition::from_document,
    )
}

/// Adds each top-level check in `document` to the service that the check's `ServiceID` names.
fn attach_checks(document: &Document, services: &mut [ServiceDefinition]) -> Result<()> {
    if is_bare_service(document) {
        return Ok(());
    }
    read_blocks(document, ["check", "checks"], |block| {
        let check: CheckDefinition = block.read(UnknownKeys::Refuse)?;
        check.validate()?;
        let mut matching_services = services
            .iter_mut()
            .filter(|service| service.id() == check.service_id);
        let service = matching_services
            .next()
            .ok_or_else(|| error!(Invalid, "must name a service in these files").at("ServiceID"))?;
        ensure!(
            matching_services.next().is_none(),
            Invalid.at("ServiceID"),
            "names services in several namespaces; move the check into its service's block"
        );
        service.add_check(check)
    })?;
    Ok(())
}

/// Calls `read` on every block under either of `keys`, and returns the results. A key may be
/// repeated, and its value may be one block or a list of blocks.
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
                several => results.extend(try_map_items(key, several, &mut read)?),
            }
        }
    }
    Ok(results)
}
