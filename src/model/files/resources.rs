//! Extracts the config entries from a YAML file of Kubernetes resources.

use super::yaml;
use crate::{
    model::{
        config::resource::{may_be_entry, to_entry},
        document::{Document, Value},
    },
    runtime::error::Error,
};

pub(super) fn has_yaml_extension(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.ends_with(".yaml") || name.ends_with(".yml")
}

/// Returns a list of the entries in `text`. On failure, returns both the line number and the error.
///
/// Other resources are passed over, even if they cannot be parsed: they may be templates, or use more of
/// YAML than the parser knows.
pub(super) fn parse(text: &str) -> Result<Document, (u32, Error)> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut entries = Vec::new();
    for section in yaml::sections(&text) {
        let document = match section.parse() {
            Ok(document) => document,
            Err(failure) if may_be_entry(section.text) => return Err(failure),
            Err(_) => continue,
        };
        // This is how `kubectl get` prints several resources.
        let is_list = document.get("kind").and_then(Document::as_str) == Some("List");
        let list = document.get("items").filter(|_| is_list);
        for resource in list.unwrap_or(&document).items() {
            let locate =
                |error: Error| (resource.line_of(error.field().unwrap_or_default()), error);
            entries.extend(to_entry(resource).map_err(locate)?);
        }
    }
    Ok(Document {
        line: 1,
        value: Value::List(entries),
    })
}
