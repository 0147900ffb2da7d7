//! Finds the health check that explains why an instance or its sidecar is unhealthy.

use crate::{
    model::{Check, Health, Instance, check::is_maintenance, instance::Instances},
    runtime::error::Quoted,
};

/// Returns the instance among `applications` that `sidecar` proxies for.
pub(super) fn application_of<'a>(
    sidecar: &Instance,
    applications: &'a Instances,
) -> Option<&'a Instance> {
    let id = &sidecar.service.proxy.as_ref()?.destination_service_id;
    applications.iter().map(AsRef::as_ref).find(|application| {
        application.service.id == *id && application.node.name == sidecar.node.name
    })
}

/// Returns a critical check which shows that `sidecar` itself, or its node, is down.
///
/// An alias check or maintenance mode does not show that. Either keeps callers away from the
/// sidecar, but the sidecar still forwards the calls of its own application.
pub(super) fn liveness_failure(sidecar: &Instance) -> Option<&Check> {
    critical_checks(sidecar).find(|check| !is_alias(check) && !is_maintenance(check))
}

/// Returns the check that keeps `instance` or its node in maintenance mode.
pub(super) fn maintenance_check(instance: &Instance) -> Option<&Check> {
    critical_checks(instance).find(|check| is_maintenance(check))
}

/// Explains why `instance` gets no traffic: either a check is critical or its weight is 0. An alias
/// check only repeats the status of another check, so any other critical check is named first.
pub(super) fn unhealthy_reason(instance: &Instance) -> String {
    match critical_checks(instance).min_by_key(|check| is_alias(check)) {
        Some(check) => describe_failure(instance, check),
        None => format!("{} has a weight of 0", Quoted(&instance.service.id)),
    }
}

/// Says that `instance` fails `check`, with the check's output if there is any.
pub(super) fn describe_failure(instance: &Instance, check: &Check) -> String {
    let failure = format!(
        "{} fails the check {}",
        Quoted(&instance.service.id),
        Quoted(&check.id)
    );
    if check.output.is_empty() {
        failure
    } else {
        format!("{failure}: {}", Quoted(&check.output))
    }
}

pub(super) fn count_healthy(instances: &Instances) -> usize {
    instances
        .iter()
        .filter(|instance| instance.weight() > 0)
        .count()
}

fn critical_checks(instance: &Instance) -> impl Iterator<Item = &Check> {
    instance
        .checks
        .iter()
        .filter(|check| check.status == Health::Critical)
}

/// Returns whether `check` mirrors the health of another service. The health API leaves out a
/// check's definition, so a sidecar's default alias check is also recognised by its name.
fn is_alias(check: &Check) -> bool {
    let definition = check.definition.as_deref();
    definition.is_some_and(|definition| !definition.alias_service.is_empty())
        || check.name.starts_with("Connect Sidecar Aliasing ")
}
