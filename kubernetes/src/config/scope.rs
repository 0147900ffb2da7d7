//! Checks that a resource stays within its own namespace. The admin namespace is exempt from these checks.

use meshpact::{
    Error, ErrorKind, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

/// Returns whether entries of `kind` belong to no namespace.
pub(super) fn is_mesh_wide(kind: ConfigKind) -> bool {
    use ConfigKind::{ExportedServices, Mesh, ProxyDefaults, SamenessGroup};

    matches!(
        kind,
        ExportedServices | Mesh | ProxyDefaults | SamenessGroup
    )
}

/// Returns whether a resource in `namespace` may define the entry `key`, or its share of the exports.
pub(super) fn may_define(namespace: &str, key: &ConfigKey) -> bool {
    key.kind() == ConfigKind::ExportedServices
        || (!is_mesh_wide(key.kind()) && key.namespace() == namespace)
}

/// Fails with `Denied` if `entry` reaches beyond `namespace`, which is not the admin namespace.
pub(super) fn check(entry: &ConfigEntry, namespace: &str, admin_namespace: &str) -> Result<()> {
    let key = entry.key();
    let fields = json!(entry);
    let is_other = |other: &&str| *other != namespace;
    let cause = if !may_define(namespace, key) && is_mesh_wide(key.kind()) {
        "this kind applies to the whole mesh".into()
    } else if !may_define(namespace, key) {
        format!("its destination is in the namespace {}", key.namespace())
    } else if let Some(other) = items(&fields["Services"]).map(namespace_of).find(is_other) {
        format!("it exports a service of the namespace {other}, and not of {namespace}")
    } else if let Some(other) = routing_namespaces(&fields).find(is_other) {
        // A route ties its target to the same protocol. That would keep the target's owners from changing
        // the protocol, and so from using intentions on HTTP requests.
        format!("it routes to a service in the namespace {other}")
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Denied,
        format_args!("{cause}; only a resource in the namespace {admin_namespace} may do that"),
    ))
}

/// Returns the namespace of an exported service.
pub(crate) fn namespace_of(service: &Value) -> &str {
    service["Namespace"].as_str().unwrap_or("default")
}

/// Returns the local namespaces that a router, a splitter or a resolver names as its targets.
fn routing_namespaces(fields: &Value) -> impl Iterator<Item = &str> {
    let failovers = fields["Failover"]
        .as_object()
        .into_iter()
        .flat_map(|it| it.values());
    let targets = (items(&fields["Routes"]).map(|route| &route["Destination"]))
        .chain(items(&fields["Splits"]))
        .chain([&fields["Redirect"]])
        .chain(failovers.flat_map(|failover| items(&failover["Targets"]).chain([failover])));
    targets
        .filter(|target| target["Peer"].is_null())
        .filter_map(|target| target["Namespace"].as_str())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
