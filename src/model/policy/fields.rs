//! [`Fields`]: the unvalidated content of a config entry's builder.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    model::{Period, config::ConfigEntry, document::Document, target::Target},
    runtime::error::{Error, Result, error},
};

/// The fields of an entry, or of a block within an entry, in the layout of a JSON file.
///
/// A field is addressed by a path such as `MeshGateway.Mode`. Each segment but the last must name a
/// block. For a field that is not set, a getter returns `None` or an empty iterator.
#[derive(Clone)]
pub(super) struct Fields {
    /// Always an object.
    json: Value,
    /// The error for the first value that a setter refused, such as a value that a file could not
    /// express. `into_entry` returns this error.
    refused: Option<Error>,
}

impl Fields {
    pub(super) fn new() -> Self {
        Self::from_json(Map::new().into())
    }

    pub(super) fn from_entry(entry: &ConfigEntry) -> Self {
        let fields = Self::from_json(json!(entry))
            .without("CreateIndex")
            .without("ModifyIndex");
        // The JSON omits the default partition. Name it, so that writing the entry through another
        // partition's handle does not move the entry there.
        match entry.explicit_partition() {
            Some(partition) => fields.with("Partition", partition),
            None => fields,
        }
    }

    fn from_json(json: Value) -> Self {
        Self {
            json,
            refused: None,
        }
    }

    /// Validates the fields as a whole entry.
    pub(super) fn into_entry(self) -> Result<ConfigEntry> {
        self.check_refused()?;
        let document =
            Document::deserialize(self.json).map_err(|cause| error!(Internal, "{cause}"))?;
        ConfigEntry::from_document(&document)
    }

    /// Fails if a setter has refused a value.
    pub(super) fn check_refused(&self) -> Result<()> {
        self.refused.clone().map_or(Ok(()), Err)
    }

    /// Records `error` for `into_entry` to return, unless there is an earlier error.
    pub(super) fn refuse(mut self, error: Error) -> Self {
        self.refused.get_or_insert(error);
        self
    }

    /// Sets a field, or removes the field if `value` is `None`.
    pub(super) fn with(mut self, path: &str, value: impl Serialize) -> Self {
        let value = json!(value);
        if value.is_null() {
            return self.without(path);
        }
        *self.slot(path) = value;
        self
    }

    pub(super) fn without(self, path: &str) -> Self {
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        self.without_key(parent, key)
    }

    /// Sets a text field, and refuses an empty string. In a file, an empty string means that the
    /// field is not set, so an empty peer name would silently select the local cluster.
    pub(super) fn with_text<'a>(self, path: &str, text: impl Into<Option<&'a str>>) -> Self {
        match text.into() {
            Some("") => self.refuse(error!(Invalid, "may not be empty").at(path)),
            text => self.with(path, text),
        }
    }

    /// Sets the fields that name `service`.
    pub(super) fn with_service(self, service: &Target) -> Self {
        self.with_text("Name", service.name())
            .with_text("Namespace", service.namespace_name())
            .with_text("Partition", service.partition_name())
            .with_text("Peer", service.peer_name())
    }

    /// Sets a timeout that a file writes as a duration, such as `"1.5s"`.
    pub(super) fn with_timeout(self, path: &str, timeout: Option<Duration>) -> Self {
        match timeout.filter(|timeout| !timeout.is_zero()) {
            Some(timeout) if timeout < Duration::from_millis(1) => {
                self.refuse(error!(Invalid, "{timeout:?} is under 1ms").at(path))
            }
            timeout => self.with(path, timeout.map(Period)),
        }
    }

    /// Sets a timeout that a file writes in milliseconds. The timeout is rounded up, because 0
    /// would leave it unset.
    pub(super) fn with_millis(self, path: &str, timeout: Option<Duration>) -> Self {
        let millis = timeout.unwrap_or_default().as_nanos().div_ceil(1_000_000);
        match u32::try_from(millis) {
            Ok(0) => self.without(path),
            Ok(millis) => self.with(path, millis),
            Err(_) => self.refuse(error!(TooLarge, "is over {}ms", u32::MAX).at(path)),
        }
    }

    pub(super) fn with_block(mut self, path: &str, block: Option<Self>) -> Self {
        let Some(block) = block else {
            return self.without(path);
        };
        *self.slot(path) = self.adopt(block, path);
        self
    }

    /// Replaces the list at `path`.
    pub(super) fn with_list(self, path: &str, items: impl IntoIterator<Item = Self>) -> Self {
        items
            .into_iter()
            .fold(self.without(path), |fields, item| fields.push(path, item))
    }

    /// Appends `item` to the list at `path`.
    pub(super) fn push(mut self, path: &str, item: Self) -> Self {
        let index = self.items(path).len();
        let item = self.adopt(item, format_args!("{path}[{index}]"));
        self.push_value(path, item)
    }

    pub(super) fn push_value(mut self, path: &str, item: Value) -> Self {
        match self.slot(path) {
            Value::Array(items) => items.push(item),
            unset => *unset = Value::Array(vec![item]),
        }
        self
    }

    /// Sets `key` in the map at `path`. Unlike a path segment, the key may contain dots.
    pub(super) fn with_key(mut self, path: &str, key: &str, value: &str) -> Self {
        self.slot(path)[key] = value.into();
        self
    }

    /// Like `with_key`, for a map of blocks.
    pub(super) fn with_keyed_block(mut self, path: &str, key: &str, block: Self) -> Self {
        self.slot(path)[key] = self.adopt(block, format_args!("{path}.{}", key.escape_debug()));
        self
    }

    fn without_key(mut self, path: &str, key: &str) -> Self {
        let map = segments(path).try_fold(&mut self.json, |json, segment| json.get_mut(segment));
        if let Some(Value::Object(map)) = map {
            map.remove(key);
        }
        self
    }

    /// Removes `key` from the map at `path`. If the map has no such key, records the error from
    /// `check`, if any, so that the caller finds out that a malformed key removed nothing.
    pub(super) fn without_checked_key(
        self,
        path: &str,
        key: &str,
        check: impl FnOnce(&str) -> Result<()>,
    ) -> Self {
        let exists = self.json_at(path).is_some_and(|map| map.get(key).is_some());
        match check(key) {
            Err(error) if !exists => self.refuse(error.at(path)),
            _ => self.without_key(path, key),
        }
    }

    pub(super) fn get<'a, T: Deserialize<'a>>(&'a self, path: &str) -> Option<T> {
        T::deserialize(self.json_at(path)?).ok()
    }

    pub(super) fn text(&self, path: &str) -> Option<&str> {
        self.get(path)
    }

    pub(super) fn block(&self, path: &str) -> Option<Self> {
        self.json_at(path).cloned().map(Self::from_json)
    }

    pub(super) fn list(&self, path: &str) -> impl Iterator<Item = Self> {
        self.items(path).iter().cloned().map(Self::from_json)
    }

    pub(super) fn keyed_blocks(&self, path: &str) -> impl Iterator<Item = (&str, Self)> {
        let map = self.json_at(path).and_then(Value::as_object);
        map.into_iter()
            .flatten()
            .map(|(key, block)| (key.as_str(), Self::from_json(block.clone())))
    }

    pub(super) fn json_at(&self, path: &str) -> Option<&Value> {
        segments(path).try_fold(&self.json, |json, segment| json.get(segment))
    }

    fn items(&self, path: &str) -> &[Value] {
        let items = self.json_at(path).and_then(Value::as_array);
        items.map_or(&[], Vec::as_slice)
    }

    /// Returns the value at `path`, and creates the blocks that lead to it.
    fn slot(&mut self, path: &str) -> &mut Value {
        segments(path).fold(&mut self.json, |json, segment| &mut json[segment])
    }

    /// Takes over the error of `child`, which is about to be stored at `path`, and returns the
    /// child's content.
    fn adopt(&mut self, child: Self, path: impl fmt::Display) -> Value {
        if let Some(error) = child.refused {
            self.refused.get_or_insert(error.at(path));
        }
        child.json
    }
}

/// Splits a path. The empty path has no segments, and addresses the whole block.
fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split_terminator('.')
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.json, f)?;
        match &self.refused {
            Some(error) => write!(f, ", refused: {error}"),
            None => Ok(()),
        }
    }
}
