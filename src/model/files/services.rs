//! Extracts service definitions from parsed files: `service` and `services` blocks, and top-level
//! checks, which belong to the service whose ID they give, or else to the node.

use std::collections::HashMap;

use super::Files;
use crate::{
    model::{
        check::{CheckDefinition, Origin},
        config::key::ConfigKind,
        definition::ServiceDefinition,
        document::{Document, UnknownKeys},
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
};

/// The top-level keys that a service definition file may have.
pub(super) const BLOCK_KEYS: [&str; 4] = ["service", "services", "check", "checks"];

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
    /// - `Unsupported` if a definition uses a feature that meshpact lacks. Tokens, script checks,
    ///   and checks of the node itself are supported only in the files that a server or an agent loads.
    /// - `Conflict` if two services have the same ID.
    pub fn services(&self) -> Result<Vec<ServiceDefinition>> {
        let (services, _) = self.services_and_node_checks(Origin::Request)?;
        Ok(services)
    }

    /// Returns the service definitions, and the checks that belong to no service.
    pub(crate) fn services_and_node_checks(
        &self,
        origin: Origin,
    ) -> Result<(Vec<ServiceDefinition>, Vec<CheckDefinition>)> {
        let mut services = Vec::new();
        let mut defined_in = HashMap::new();
        // Collect all the services first, because a check may refer to a service in a later file.
        for file in &self.0 {
            let defined = file.read_each(|item| read_services(item, origin))?;
            for service in defined.into_iter().flatten() {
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
        let mut node_checks = Vec::new();
        for file in &self.0 {
            for item in file.document.items() {
                read_checks(item, origin, &mut services, &mut node_checks)
                    .map_err(|error| file.add_location(item, error))?;
            }
        }
        Ok((services, node_checks))
    }
}

/// Returns whether every item of `document` has service or check blocks, and is not a config entry.
pub(super) fn defines_services(document: &Document) -> bool {
    document.items().iter().all(|item| {
        item.get("Kind").is_none() && BLOCK_KEYS.iter().any(|key| item.get(key).is_some())
    })
}

/// Returns whether `document` is in the HTTP API's format and has a field that no config entry has.
pub(super) fn is_plainly_bare_service(document: &Document) -> bool {
    let service_fields = ["ID", "Address", "Port", "Tags"];
    is_bare_service(document)
        && document.items().len() == 1
        && service_fields.iter().any(|key| document.get(key).is_some())
}

/// Returns whether `document` is a single service in the HTTP API's format, without an enclosing
/// `service` block.
fn is_bare_service(document: &Document) -> bool {
    document.get("Name").is_some()
}

/// Reads the services in one top-level item of a file.
fn read_services(document: &Document, origin: Origin) -> Result<Vec<ServiceDefinition>> {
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
        return ServiceDefinition::read(document, origin).map(|service| vec![service]);
    }
    // This read only rejects unknown top-level keys.
    document.read::<NoOtherKeys>(UnknownKeys::RefuseExcept(&BLOCK_KEYS))?;
    ensure!(defines_services(document), Invalid, "defines no service");
    read_blocks(document, ["service", "services"], |block| {
        ServiceDefinition::read(block, origin)
    })
}

/// Adds each top-level check in `document` to the service that the check's `ServiceID` names, or to
/// `node_checks` if it names none.
fn read_checks(
    document: &Document,
    origin: Origin,
    services: &mut [ServiceDefinition],
    node_checks: &mut Vec<CheckDefinition>,
) -> Result<()> {
    if is_bare_service(document) {
        return Ok(());
    }
    read_blocks(document, ["check", "checks"], |block| {
        let mut check: CheckDefinition = block.read(UnknownKeys::Refuse)?;
        check.admit(origin)?;
        check.validate()?;
        if check.service_id.is_empty() {
            ensure!(
                origin != Origin::Request,
                Unsupported.at("ServiceID"),
                "must name a service in these files; a check of the node itself belongs in the \
                 configuration files of its server or agent"
            );
            ensure!(!check.name.is_empty(), Invalid.at("Name"), "is required");
            node_checks.push(check);
            return Ok(());
        }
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
