//! What `intention list` and `exports list` share: both make their rows from config entries.

use meshpact::{
    Result,
    model::{ConfigEntry, policy::TypedEntry},
};

use crate::output;

/// Returns a view of each entry. An entry that Consul holds and meshpact cannot use has no view,
/// and is skipped.
pub fn views<T: TypedEntry>(entries: &[ConfigEntry]) -> impl Iterator<Item = T> {
    entries.iter().filter_map(|entry| T::try_from(entry).ok())
}

/// Prints the entries for `--json`, with the keys of each object in alphabetical order.
pub fn print_json(entries: &[ConfigEntry]) -> Result<()> {
    output::json(&serde_json::json!(entries))
}

/// Returns `NAMESPACE/NAME`, or only `NAME` for a service in the default namespace.
pub fn short_name(namespace: &str, name: &str) -> String {
    if namespace == "default" {
        name.into()
    } else {
        format!("{namespace}/{name}")
    }
}
