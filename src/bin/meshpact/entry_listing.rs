//! What `intention list` and `exports list` share: both make their rows from config entries.

use meshpact::{
    Result,
    model::{ConfigEntry, policy::TypedEntry},
};

use crate::output;

/// Converts each entry to the typed entry `T`. Skips an entry that cannot be converted, such as one
/// that Consul holds and meshpact cannot use.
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
