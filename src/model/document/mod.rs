//! An untyped tree of parsed HCL or JSON.
//!
//! Unlike `serde_json::Value`, a [`Document`] keeps line numbers and repeated keys. This file
//! defines the tree and the lookups in it. `reader` deserializes the tree into Rust types with the
//! lenient rules that Consul applies to its input.

mod reader;

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};

use self::reader::Reader;
use crate::runtime::error::{Result, error};

/// A parsed value and its position in the source text.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Document {
    /// The line on which the value starts, or 0 if the line is unknown.
    pub(crate) line: u32,
    pub(crate) value: Value,
}

/// The content of one node of a [`Document`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    List(Vec<Document>),
    /// The entries in source order, including repeated keys.
    Map(Vec<(String, Document)>),
}

/// What to do with a key for which the target type has no field.
#[derive(Clone, Copy)]
pub(crate) enum UnknownKeys {
    Ignore,
    Refuse,
    /// Refuses unknown keys, except for the listed top-level keys. Use this variant when other code
    /// reads the listed keys, as with the `Kind` and `Name` of a config entry.
    RefuseExcept(&'static [&'static str]),
}

impl Document {
    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|cause| error!(Invalid, "not valid JSON: {cause}"))
    }

    /// Deserializes the document with Consul's lenient rules:
    ///
    /// - Keys are matched without regard to case or underscores.
    /// - A field that is `null` or `""` is treated as absent.
    /// - A single block is accepted where a list is expected.
    pub(crate) fn read<T: DeserializeOwned>(&self, unknown_keys: UnknownKeys) -> Result<T> {
        T::deserialize(Reader {
            document: self,
            unknown_keys,
        })
        .map_err(|read_error| read_error.0)
    }

    /// Returns the line of the field at `path`, such as `Sources[1].Action`. If the field does not
    /// exist, returns the line of its nearest ancestor.
    pub(crate) fn line_of(&self, path: &str) -> u32 {
        let mut current = self;
        for segment in path.split(['.', '[']) {
            let next = match (&current.value, list_index(segment)) {
                (Value::List(items), Some(index)) => items.get(index),
                // A single block is accepted in place of a list, so the block is its own item 0.
                (Value::Map(_), Some(0)) => Some(current),
                // If a key is repeated, report its second occurrence, which is the one that causes
                // the error.
                _ => current.get_all(segment).take(2).last(),
            };
            let Some(next) = next else { break };
            current = next;
        }
        current.line
    }

    /// Returns the value at `path`, such as `Sources[1].Action`.
    pub(crate) fn find_mut(&mut self, path: &str) -> Option<&mut Self> {
        let mut segments = path.split(['.', '[']).filter(|segment| !segment.is_empty());
        segments.try_fold(self, |parent, segment| match &mut parent.value {
            Value::List(items) => items.get_mut(list_index(segment)?),
            Value::Map(entries) => {
                let entry = entries.iter_mut().find(|(key, _)| same_key(key, segment));
                entry.map(|(_, value)| value)
            }
            _ => None,
        })
    }

    /// Removes the field or the list item at `path`, and returns whether it existed.
    pub(crate) fn remove(&mut self, path: &str) -> bool {
        let (parent, last) = path.rsplit_once(['.', '[']).unwrap_or(("", path));
        match (
            self.find_mut(parent).map(|it| &mut it.value),
            list_index(last),
        ) {
            (Some(Value::List(items)), Some(index)) if index < items.len() => {
                items.remove(index);
                true
            }
            (Some(Value::Map(entries)), None) => {
                entries
                    .extract_if(.., |(key, _)| same_key(key, last))
                    .count()
                    > 0
            }
            _ => false,
        }
    }

    /// Sets the field at `path` to `text`, and returns whether that changed the document. The field's
    /// parent must exist.
    pub(crate) fn replace_text(&mut self, path: &str, text: &str) -> bool {
        if self.find_mut(path).and_then(|it| it.as_str()) == Some(text) {
            return false;
        }
        self.remove(path);
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        let Some(Value::Map(entries)) = self.find_mut(parent).map(|it| &mut it.value) else {
            return false;
        };
        let value = Value::Text(text.into());
        entries.push((key.into(), Self { line: 0, value }));
        true
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the items of a list. `null` counts as an empty list, and any other value as a list
    /// with one item.
    pub(crate) fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    /// Returns the first value of `key`, ignoring case and underscores in keys.
    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        self.get_all(key).next()
    }

    /// Returns every value of `key`, ignoring case and underscores in keys.
    pub(crate) fn get_all<'a, 'k>(
        &'a self,
        key: &'k str,
    ) -> impl Iterator<Item = &'a Self> + use<'a, 'k> {
        self.entries()
            .into_iter()
            .flatten()
            .filter(move |(name, _)| same_key(name, key))
            .map(|(_, value)| value)
    }

    /// Returns the value of each of the document's `entries`.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Self> {
        self.entries().into_iter().flatten().map(|(_, value)| value)
    }

    /// Returns the entries of a map, or the concatenated entries of a list of maps, which is how
    /// repeated HCL blocks are parsed. Returns `None` for any other value.
    pub(crate) fn entries(&self) -> Option<Vec<&(String, Self)>> {
        match &self.value {
            Value::Map(entries) => Some(entries.iter().collect()),
            Value::List(blocks) => blocks.iter().try_fold(Vec::new(), |mut merged, block| {
                let Value::Map(entries) = &block.value else {
                    return None;
                };
                merged.extend(entries);
                Some(merged)
            }),
            _ => None,
        }
    }
}

/// Parses a path segment such as `1]`, which is what follows the `[` of a list index.
fn list_index(segment: &str) -> Option<usize> {
    segment.strip_suffix(']')?.parse().ok()
}

fn normalized_key_chars(key: &str) -> impl Iterator<Item = char> + '_ {
    key.chars()
        .filter(|ch| *ch != '_')
        .map(|ch| ch.to_ascii_lowercase())
}

/// Returns whether two keys are equal, ignoring case and underscores.
pub(crate) fn same_key(first: &str, second: &str) -> bool {
    normalized_key_chars(first).eq(normalized_key_chars(second))
}

/// Returns a hint to append to an error about the unrecognised `input`: "; did you mean …?" if one
/// of the `candidates` is similar, and otherwise a list of all the candidates.
pub(crate) fn suggestion<'a>(
    input: &str,
    candidates: impl Iterator<Item = &'a str> + Clone,
) -> String {
    let input: String = normalized_key_chars(input).take(64).collect();
    let distance = |name: &str| {
        strsim::damerau_levenshtein(&input, &normalized_key_chars(name).collect::<String>())
    };
    match candidates.clone().map(|name| (distance(name), name)).min() {
        Some((distance, name)) if distance <= 1 + input.len() / 4 => {
            format!("; did you mean {name}?")
        }
        Some(_) => format!(
            "; expected one of {}",
            candidates
                .filter(|name| !name.is_empty())
                .collect::<Vec<_>>()
                .join(", ")
        ),
        None => String::new(),
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(ValueVisitor)
            .map(|value| Self { line: 0, value })
    }
}

/// Builds a [`Value`] from any self-describing serde format.
struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(serde_json::Number::from_f64(value).map_or(Value::Null, Value::Number))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Value::Map)
    }
}
