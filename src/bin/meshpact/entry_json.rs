//! Reads config entries as JSON, from which `intention list` and `exports list` make their rows.

use meshpact::{Remote, Result, model::ConfigKind};
use serde_json::{Value, json};

/// Returns all entries of `kind` as a JSON array.
pub async fn fetch_entries(remote: &Remote, kind: ConfigKind) -> Result<Value> {
    Ok(json!(remote.config().list(kind).await?.get()))
}

/// Iterates over the items of a JSON array. Any other value has no items.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Returns `NAMESPACE/NAME` for an object that names a service, or only `NAME` if the service is in
/// the default namespace.
pub fn short_name(service: &Value) -> String {
    let name = namespaced_name(service, "default");
    name.strip_prefix("default/").unwrap_or(&name).into()
}

/// Returns `NAMESPACE/NAME` for an object that names a service. `fallback_namespace` is used if the
/// object has no namespace.
pub fn namespaced_name(service: &Value, fallback_namespace: &str) -> String {
    let namespace = service["Namespace"].as_str().unwrap_or(fallback_namespace);
    let name = service["Name"].as_str().unwrap_or_default();
    format!("{namespace}/{name}")
}
