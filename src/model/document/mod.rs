//! Structured text as people and Go programs write it, before it has a type.

mod reader;

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};

use self::reader::Reader;
use crate::runtime::error::{Result, error};

/// A value, and the line that it starts on (0 if unknown).
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Document {
    pub(crate) line: u32,
    pub(crate) value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    List(Vec<Document>),
    /// In written order, repeats included.
    Map(Vec<(String, Document)>),
}

/// What to do with a key that the type does not have.
#[derive(Clone, Copy)]
pub(crate) enum UnknownKeys {
    Ignore,
    Refuse,
    /// Refuse, but for these at the top, which another type reads.
    RefuseBut(&'static [&'static str]),
}

impl Document {
    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|cause| error!(Invalid, "not valid JSON: {cause}"))
    }

    /// Gives the document a type, with Consul's leniency: keys ignore case and underscores, `null`
    /// and `""` mean absent, and one block stands for a list of one.
    pub(crate) fn read<T: DeserializeOwned>(&self, unknown: UnknownKeys) -> Result<T> {
        T::deserialize(Reader {
            document: self,
            unknown,
        })
        .map_err(|read_error| read_error.0)
    }

    /// The line of the field at `path` (such as `Sources[1].Action`), or of its nearest parent.
    pub(crate) fn line_of(&self, path: &str) -> u32 {
        let mut current = self;
        for segment in path.split(['.', '[']) {
            let index = segment
                .strip_suffix(']')
                .and_then(|index| index.parse::<usize>().ok());
            let next = match (&current.value, index) {
                (Value::List(items), Some(index)) => items.get(index),
                (Value::Map(_), Some(0)) => Some(current),
                // Of a repeated key, it is the second that is at fault.
                _ => current.get_all(segment).take(2).last(),
            };
            let Some(next) = next else { break };
            current = next;
        }
        current.line
    }

    /// Removes the field at `path`, and says whether it was there.
    pub(crate) fn remove(&mut self, path: &str) -> bool {
        let (segment, rest) = path.split_once(['.', '[']).unwrap_or((path, ""));
        let index = segment
            .strip_suffix(']')
            .and_then(|index| index.parse::<usize>().ok());
        match (&mut self.value, index) {
            (Value::List(items), Some(index)) => {
                items.get_mut(index).is_some_and(|item| item.remove(rest))
            }
            (Value::Map(entries), _) if rest.is_empty() => {
                entries
                    .extract_if(.., |(key, _)| same_key(key, segment))
                    .count()
                    > 0
            }
            (Value::Map(entries), _) => entries
                .iter_mut()
                .any(|(key, value)| same_key(key, segment) && value.remove(rest)),
            _ => false,
        }
    }

    /// The items of a list, or a lone block as a list of one.
    pub(crate) fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        self.get_all(key).next()
    }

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

    pub(crate) fn values(&self) -> impl Iterator<Item = &Self> {
        self.entries().into_iter().flatten().map(|(_, value)| value)
    }

    /// The entries of a map, or of a list of maps, which is what repeated blocks parse to.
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

fn normalized_key_chars(key: &str) -> impl Iterator<Item = char> + '_ {
    key.chars()
        .filter(|ch| *ch != '_')
        .map(|ch| ch.to_ascii_lowercase())
}

pub(crate) fn same_key(first: &str, second: &str) -> bool {
    normalized_key_chars(first).eq(normalized_key_chars(second))
}

/// "; did you mean …?" for a near miss, or else the whole choice.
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
