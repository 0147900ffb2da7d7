//! Describes how two versions of a config entry or an ACL record differ, field by field. Plans and
//! the audit log show these differences.

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
};

use serde::Serialize;
use serde_json::{Map, Value};

use crate::runtime::persistent_map::differing_ranges;

/// The top-level fields that identify a record or that the store maintains, and so are left out.
const BOOKKEEPING_FIELDS: [&str; 4] = ["CreateIndex", "ModifyIndex", "CreateTime", "Kind"];
/// The fields that hold a secret, or free-form values among which users put credentials.
const SENSITIVE_FIELDS: [&str; 8] = [
    "Config",
    "Header",
    "LegacyMeta",
    "Meta",
    "QueryParam",
    "RequestHeaders",
    "ResponseHeaders",
    "SecretID",
];
const HIDDEN: &str = "<hidden>";

/// One field or list item that is added, removed or changed.
pub(crate) struct FieldChange {
    /// The path, such as `Sources[web].Action`. A list item is given by its `Name`, or else by its
    /// position. An item that is added or removed has the path of its list.
    path: String,
    /// Whether the path leads through one of the [`SENSITIVE_FIELDS`].
    is_sensitive: bool,
    /// The old value, or `null` if there was none.
    old: Value,
    /// The new value, or `null` if there is none.
    new: Value,
}

/// Returns the fields in which `old` and `new` differ. `None` stands for a record without fields.
pub(crate) fn field_changes<T: Serialize>(old: Option<&T>, new: Option<&T>) -> Vec<FieldChange> {
    let fields = |record: Option<&T>| {
        let mut fields = match serde_json::to_value(record) {
            Ok(Value::Object(fields)) => fields,
            _ => Map::new(),
        };
        fields.retain(|name, value| !BOOKKEEPING_FIELDS.contains(&&**name) && value != "");
        Value::Object(fields)
    };
    let whole = FieldChange {
        path: String::new(),
        is_sensitive: false,
        old: fields(old),
        new: fields(new),
    };
    let mut changes = Vec::new();
    whole.split_into(&mut changes);
    changes
}

impl FieldChange {
    /// Replaces every value that could be a credential.
    pub(crate) fn without_secrets(mut self) -> Self {
        let is_sensitive = self.is_sensitive && self.path != "Config.protocol";
        for value in [&mut self.old, &mut self.new] {
            hide_secrets(value, is_sensitive);
        }
        self
    }

    /// Appends the smallest changes that make up this change.
    fn split_into(self, changes: &mut Vec<Self>) {
        match (&self.old, &self.new) {
            (old, new) if old == new => {}
            (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
                let objects = [&self.old, &self.new].map(Value::as_object);
                let names: BTreeSet<_> =
                    objects.into_iter().flatten().flat_map(Map::keys).collect();
                for name in names {
                    let separator = if self.path.is_empty() { "" } else { "." };
                    let step = format!("{separator}{}", name.escape_debug());
                    let mut field = self.part(&step, &self.old[name], &self.new[name]);
                    field.is_sensitive |= SENSITIVE_FIELDS.contains(&&**name);
                    field.split_into(changes);
                }
            }
            (Value::Array(old), Value::Array(new)) => self.split_list(old, new, changes),
            (Value::Array(old), Value::Null) => self.split_list(old, &[], changes),
            (Value::Null, Value::Array(new)) => self.split_list(&[], new, changes),
            _ => changes.push(self),
        }
    }

    fn split_list(&self, old: &[Value], new: &[Value], changes: &mut Vec<Self>) {
        let (removed, added) = differing_ranges(old, new);
        let first = removed.start;
        let old = &old[removed];
        let new = &new[added];
        let old_names = old.iter().map(|item| &item["Name"]);
        if old_names.eq(new.iter().map(|item| &item["Name"])) {
            for ((old, new), position) in old.iter().zip(new).zip(first..) {
                let label = match old["Name"].as_str() {
                    Some(name) if !self.is_sensitive => name.escape_debug().to_string(),
                    _ => position.to_string(),
                };
                self.part(&format!("[{label}]"), old, new)
                    .split_into(changes);
            }
            return;
        }
        let count_before = changes.len();
        let old_items = HashSet::<_>::from_iter(old);
        let new_items = HashSet::<_>::from_iter(new);
        let removed = old.iter().filter(|item| !new_items.contains(item));
        changes.extend(removed.map(|item| self.part("", item, &Value::Null)));
        let added = new.iter().filter(|item| !old_items.contains(item));
        changes.extend(added.map(|item| self.part("", &Value::Null, item)));
        if changes.len() == count_before {
            // The same items are in another order.
            changes.push(self.part("", &old.into(), &new.into()));
        }
    }

    /// Returns the change of the part that `step` adds to the path.
    fn part(&self, step: &str, old: &Value, new: &Value) -> Self {
        Self {
            path: format!("{}{step}", self.path),
            is_sensitive: self.is_sensitive,
            old: old.clone(),
            new: new.clone(),
        }
    }
}

fn hide_secrets(value: &mut Value, is_sensitive: bool) {
    match value {
        Value::Null => {}
        _ if is_sensitive => *value = HIDDEN.into(),
        Value::Array(items) => {
            for item in items {
                hide_secrets(item, false);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                hide_secrets(field, SENSITIVE_FIELDS.contains(&&**name));
            }
        }
        _ => {}
    }
}

impl fmt::Display for FieldChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.old, &self.new) {
            (Value::Null, new) => write!(f, "+ {}: {new}", self.path),
            (old, Value::Null) => write!(f, "- {}: {old}", self.path),
            (old, new) => write!(f, "~ {}: {old} -> {new}", self.path),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(old: &Value, new: &Value) -> Vec<String> {
        let changes = field_changes(Some(old), Some(new)).into_iter();
        changes.map(|it| it.without_secrets().to_string()).collect()
    }

    #[test]
    fn a_list_item_is_named_where_it_changes_and_shown_whole_where_it_is_added_or_removed() {
        let source = |name, action| json!({"Name": name, "Action": action});
        let old = json!({"Sources": [source("api", "allow"), source("web", "allow")]});
        let changed = json!({"Sources": [source("api", "allow"), source("web", "deny")]});
        assert_eq!(
            lines(&old, &changed),
            [r#"~ Sources[web].Action: "allow" -> "deny""#]
        );
        let replaced = json!({"Sources": [source("job", "deny"), source("web", "allow")]});
        assert_eq!(
            lines(&old, &replaced),
            [
                r#"- Sources: {"Action":"allow","Name":"api"}"#,
                r#"+ Sources: {"Action":"deny","Name":"job"}"#
            ]
        );
    }

    #[test]
    fn a_new_order_is_a_change_and_a_new_index_is_not() {
        let old = json!({"Items": [{"Name": "a"}, {"Name": "b"}], "ModifyIndex": 1});
        let new = json!({"Items": [{"Name": "b"}, {"Name": "a"}], "ModifyIndex": 2});
        assert_eq!(
            lines(&old, &new),
            [r#"~ Items: [{"Name":"a"},{"Name":"b"}] -> [{"Name":"b"},{"Name":"a"}]"#]
        );
    }

    #[test]
    fn values_that_may_be_credentials_are_hidden_at_any_depth() {
        let headers = |key| json!({"RequestHeaders": {"Set": {"x-key": key}}});
        let old = json!({"Routes": [headers("one")]});
        let changed = json!({"Routes": [headers("two")]});
        assert_eq!(
            lines(&old, &changed),
            [r#"~ Routes[0].RequestHeaders.Set.x-key: "<hidden>" -> "<hidden>""#]
        );
        assert_eq!(
            lines(&json!({}), &old),
            [r#"+ Routes: {"RequestHeaders":"<hidden>"}"#]
        );
    }
}
