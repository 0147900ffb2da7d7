//! The serde `Deserializer` behind [`Document::read`]. Its errors include the path of the field
//! that is wrong.

use std::{collections::HashSet, fmt};

use serde::{
    Deserializer, de,
    de::{DeserializeSeed, Expected, IntoDeserializer, Unexpected, Visitor},
    forward_to_deserialize_any,
};

use super::{Document, UnknownKeys, Value, same_key, suggestion};
use crate::runtime::error::{Error, Quoted, error};

/// A deserializer for one node of a document.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub(super) document: &'a Document,
    pub(super) unknown_keys: UnknownKeys,
}

/// Wraps [`Error`], so that the public error type does not have to implement `serde::de::Error`.
#[derive(Debug)]
pub(super) struct ReadError(pub(super) Error);

type Result<T> = std::result::Result<T, ReadError>;

impl<'a> Reader<'a> {
    /// Returns a reader for a nested value. The exceptions in `UnknownKeys::RefuseExcept` apply
    /// only at the top level, so the child does not inherit them.
    fn child(self, document: &'a Document) -> Self {
        let unknown_keys = match self.unknown_keys {
            UnknownKeys::Ignore => UnknownKeys::Ignore,
            _ => UnknownKeys::Refuse,
        };
        Self {
            document,
            unknown_keys,
        }
    }

    fn entries(self) -> Result<Vec<&'a (String, Document)>> {
        self.document
            .entries()
            .ok_or_else(|| ReadError(error!(Invalid, "expected an object with keys")))
    }

    /// Matches the document's keys to a struct's `fields`, and returns each field's name with its
    /// value. Fields that are `null` or `""` are omitted.
    fn fields(self, fields: &'static [&'static str]) -> Result<Vec<(&'a str, &'a Document)>> {
        let allowed_extra_keys = match self.unknown_keys {
            UnknownKeys::RefuseExcept(allowed_extra_keys) => allowed_extra_keys,
            _ => &[],
        };
        let mut matched_fields = Vec::new();
        for (key, document) in self.entries()? {
            match fields.iter().find(|field| same_key(field, key)) {
                Some(_) if matches!(&document.value, Value::Null) => {}
                Some(_) if matches!(&document.value, Value::Text(text) if text.is_empty()) => {}
                Some(field) => matched_fields.push((*field, document)),
                None if matches!(self.unknown_keys, UnknownKeys::Ignore) => {}
                None if allowed_extra_keys.iter().any(|other| same_key(other, key)) => {}
                None => {
                    let hint = suggestion(key, allowed_extra_keys.iter().chain(fields).copied());
                    return Err(ReadError(
                        error!(Invalid, "unknown key{hint}").at(PathKey(key)),
                    ));
                }
            }
        }
        Ok(matched_fields)
    }

    /// Passes `entries` to `visitor` as a map, and refuses repeated keys.
    fn visit_entries<'de, V: Visitor<'de>>(
        self,
        entries: Vec<(&'a str, &'a Document)>,
        visitor: V,
    ) -> Result<V::Value> {
        let mut seen = HashSet::new();
        if let Some((key, _)) = entries.iter().find(|(key, _)| !seen.insert(*key)) {
            return Err(ReadError(
                error!(Invalid, "is given more than once").at(PathKey(key)),
            ));
        }
        visitor.visit_map(MapEntries {
            parent: self,
            rest: entries.into_iter(),
            current: None,
        })
    }

    fn visit_items<'de, V: Visitor<'de>>(
        self,
        items: &'a [Document],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_seq(ListItems {
            parent: self,
            rest: items.iter().enumerate(),
        })
    }
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.document.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::Text(text) => visitor.visit_str(text),
            Value::List(items) => self.visit_items(items, visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.document.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.document.value {
            Value::Map(_) => self.visit_items(std::slice::from_ref(self.document), visitor),
            Value::Null => self.visit_items(&[], visitor),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let entries = self
            .entries()?
            .into_iter()
            .map(|(key, value)| (key.as_str(), value));
        self.visit_entries(entries.collect(), visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.visit_entries(self.fields(fields)?, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let Value::Text(text) = &self.document.value else {
            return Err(ReadError(error!(
                Invalid,
                "expected one of {}",
                variants.join(", ")
            )));
        };
        match variants
            .iter()
            .find(|variant| variant.eq_ignore_ascii_case(text))
        {
            Some(variant) => visitor.visit_enum(variant.into_deserializer()),
            None => Err(de::Error::unknown_variant(text, variants)),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        tuple tuple_struct identifier
    }
}

/// Feeds a map's entries to serde, and adds the key to the path of any error in a value.
struct MapEntries<'a> {
    parent: Reader<'a>,
    rest: std::vec::IntoIter<(&'a str, &'a Document)>,
    /// The entry whose key serde has read, and whose value it reads next.
    current: Option<(&'a str, &'a Document)>,
}

impl<'de> de::MapAccess<'de> for MapEntries<'_> {
    type Error = ReadError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.current = self.rest.next();
        self.current
            .map(|(key, _)| seed.deserialize(key.into_deserializer()))
            .transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let (key, value) = self
            .current
            .take()
            .ok_or_else(|| ReadError(error!(Internal, "a value without a key")))?;
        seed.deserialize(self.parent.child(value))
            .map_err(|read_error| ReadError(read_error.0.at(PathKey(key))))
    }
}

/// Feeds a list's items to serde, and adds the index to the path of any error.
struct ListItems<'a> {
    parent: Reader<'a>,
    rest: std::iter::Enumerate<std::slice::Iter<'a, Document>>,
}

impl<'de> de::SeqAccess<'de> for ListItems<'_> {
    type Error = ReadError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some((index, item)) = self.rest.next() else {
            return Ok(None);
        };
        let result = seed.deserialize(self.parent.child(item));
        result
            .map(Some)
            .map_err(|read_error| ReadError(read_error.0.at(format_args!("[{index}]"))))
    }
}

/// Formats a key for an error's field path. The key is quoted unless it is a short, plain word.
struct PathKey<'a>(&'a str);

impl fmt::Display for PathKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_word_byte = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
        if (1..=64).contains(&self.0.len()) && self.0.bytes().all(is_word_byte) {
            f.write_str(self.0)
        } else {
            Quoted(self.0).fmt(f)
        }
    }
}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self(error!(Invalid, "{cause}"))
    }

    /// Reports the type that was found but not the value, which may be a secret that was put in the
    /// wrong field.
    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Str(_) => "text",
            Unexpected::Bool(_) => "true or false",
            Unexpected::Unsigned(_) | Unexpected::Signed(_) => "a whole number",
            Unexpected::Float(_) => "a fraction",
            Unexpected::Seq => "a list",
            Unexpected::Map => "an object",
            _ => "nothing",
        };
        Self(error!(
            Invalid,
            "expected {}, found {found}",
            describe_expected(expected)
        ))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self(error!(
            Invalid,
            "expected {}, found {found}",
            describe_expected(expected)
        ))
    }

    fn missing_field(field: &'static str) -> Self {
        Self(error!(Invalid, "is required").at(field))
    }

    fn unknown_variant(text: &str, variants: &'static [&'static str]) -> Self {
        Self(error!(
            Invalid,
            "unknown value {}{}",
            Quoted(text),
            suggestion(text, variants.iter().copied())
        ))
    }
}

/// Rewords serde's description of an expected type, such as `u16`, for readers who do not know
/// Rust.
fn describe_expected(expected: &dyn Expected) -> String {
    let text = expected.to_string();
    match text.as_str() {
        "u16" => "a number from 0 to 65535".into(),
        "u8" | "u32" | "u64" | "usize" => "a whole number, 0 or more".into(),
        "i64" => "a whole number".into(),
        "a sequence" => "a list".into(),
        "a string" => "text in quotes".into(),
        _ => text,
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for ReadError {}
