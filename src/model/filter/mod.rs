//! Filter expressions over an item of the health API, such as `Service.Meta.version == "v2"`.

pub(crate) mod listings;
mod parser;

use std::str::FromStr;

use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use super::{as_text, document::suggestion};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// What can be selected of an instance. A `*` stands for a key of the user's own.
const FIELDS: &[(&str, FieldShape)] = &[
    ("Checks", FieldShape::Records),
    ("Checks.CheckID", FieldShape::Text),
    ("Checks.Name", FieldShape::Text),
    ("Checks.Notes", FieldShape::Text),
    ("Checks.Output", FieldShape::Text),
    ("Checks.ServiceID", FieldShape::Text),
    ("Checks.Status", FieldShape::Text),
    ("Node.Address", FieldShape::Text),
    ("Node.Datacenter", FieldShape::Text),
    ("Node.ID", FieldShape::Text),
    ("Node.Meta", FieldShape::Collection),
    ("Node.Meta.*", FieldShape::Entry),
    ("Node.Node", FieldShape::Text),
    ("Node.TaggedAddresses", FieldShape::Collection),
    ("Node.TaggedAddresses.*", FieldShape::Entry),
    ("Service.Address", FieldShape::Text),
    ("Service.Connect.Native", FieldShape::Flag),
    ("Service.EnableTagOverride", FieldShape::Flag),
    ("Service.ID", FieldShape::Text),
    ("Service.Kind", FieldShape::Text),
    ("Service.Meta", FieldShape::Collection),
    ("Service.Meta.*", FieldShape::Entry),
    ("Service.Port", FieldShape::Number),
    ("Service.Proxy.DestinationServiceID", FieldShape::Text),
    ("Service.Proxy.DestinationServiceName", FieldShape::Text),
    ("Service.Proxy.LocalServiceAddress", FieldShape::Text),
    ("Service.Proxy.LocalServicePort", FieldShape::Number),
    ("Service.Service", FieldShape::Text),
    ("Service.TaggedAddresses", FieldShape::Collection),
    ("Service.TaggedAddresses.*.Address", FieldShape::Entry),
    ("Service.TaggedAddresses.*.Port", FieldShape::Number),
    ("Service.Tags", FieldShape::Collection),
    ("Service.Weights.Passing", FieldShape::Number),
    ("Service.Weights.Warning", FieldShape::Number),
];

#[derive(Clone, Debug)]
pub(crate) struct Filter {
    written: String,
    expression: Expression,
}

#[derive(Clone, Debug)]
enum Expression {
    Any(Vec<Expression>),
    All(Vec<Expression>),
    Not(Box<Expression>),
    Holds {
        path: Vec<String>,
        shape: FieldShape,
        test: Test,
    },
}

#[derive(Clone, Debug)]
enum Test {
    Equals(String),
    Contains(String),
    Matches(Regex),
    IsEmpty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FieldShape {
    Text,
    /// Text under a key that may be absent.
    Entry,
    Number,
    Flag,
    /// A list of text, or the keys of a map.
    Collection,
    Records,
}

impl Filter {
    pub(crate) fn accepts(&self, item: &impl Serialize) -> bool {
        serde_json::to_value(item).is_ok_and(|item| self.expression.holds(&item))
    }
}

impl Expression {
    /// Refuses a field that does not exist, and a test that cannot apply to it.
    fn testing(fields: &[(&str, FieldShape)], path: Vec<String>, test: Test) -> Result<Self> {
        let written = path.join(".");
        let fits = |field: &str| {
            field.split('.').count() == path.len()
                && field
                    .split('.')
                    .zip(&path)
                    .all(|(known, step)| known == "*" || known == step)
        };
        let &(_, shape) = fields
            .iter()
            .find(|(field, _)| fits(field))
            .ok_or_else(|| {
                let hint = suggestion(&written, fields.iter().map(|(field, _)| *field));
                error!(Invalid, "there is no field {}{hint}", Quoted(&written))
            })?;
        let (applies, takes) = match (shape, &test) {
            (FieldShape::Text | FieldShape::Entry, _) => (true, ""),
            (FieldShape::Number, Test::Equals(value)) => {
                (value.parse::<u64>().is_ok(), "a whole number")
            }
            (FieldShape::Flag, Test::Equals(value)) => {
                (value.parse::<bool>().is_ok(), "true or false")
            }
            (FieldShape::Number | FieldShape::Flag, _) => (false, "== or !="),
            (FieldShape::Collection, _) => (
                matches!(test, Test::Contains(_) | Test::IsEmpty),
                "in, contains or is empty",
            ),
            (FieldShape::Records, _) => (matches!(test, Test::IsEmpty), "is empty"),
        };
        ensure!(applies, Invalid, "{} takes {takes}", Quoted(&written));
        Ok(Self::Holds { path, shape, test })
    }

    fn holds(&self, item: &Value) -> bool {
        match self {
            Self::Any(parts) => parts.iter().any(|part| part.holds(item)),
            Self::All(parts) => parts.iter().all(|part| part.holds(item)),
            Self::Not(inner) => !inner.holds(item),
            Self::Holds { path, shape, test } => {
                any_at(item, path, &|value| test.passes(value, *shape))
            }
        }
    }
}

/// A path through a list holds if it does for any item.
fn any_at(value: &Value, path: &[String], passes: &impl Fn(&Value) -> bool) -> bool {
    match (path.split_first(), value) {
        (None, _) => passes(value),
        (Some(_), Value::Array(items)) => items.iter().any(|item| any_at(item, path, passes)),
        (Some((step, rest)), _) => any_at(&value[step], rest, passes),
    }
}

impl Test {
    fn passes(&self, value: &Value, shape: FieldShape) -> bool {
        match (self, value, shape) {
            // Zero values are left out of the JSON.
            (_, Value::Null, FieldShape::Text) => self.passes(&"".into(), shape),
            (_, Value::Null, FieldShape::Number) => self.passes(&0.into(), shape),
            (_, Value::Null, FieldShape::Flag) => self.passes(&false.into(), shape),
            (Self::Equals(wanted), Value::String(text), _) => text == wanted,
            (Self::Equals(wanted), Value::Number(number), _) => {
                wanted.parse().ok() == number.as_u64()
            }
            (Self::Equals(wanted), Value::Bool(flag), _) => wanted.parse() == Ok(*flag),
            (Self::Contains(part), Value::String(text), _) => text.contains(part),
            (Self::Contains(item), Value::Array(items), _) => {
                items.iter().any(|other| other == item)
            }
            (Self::Contains(key), Value::Object(map), _) => map.contains_key(key),
            (Self::Matches(regex), Value::String(text), _) => regex.is_match(text),
            (Self::IsEmpty, Value::String(text), _) => text.is_empty(),
            (Self::IsEmpty, Value::Array(items), _) => items.is_empty(),
            (Self::IsEmpty, Value::Object(map), _) => map.is_empty(),
            (Self::IsEmpty, Value::Null, _) => true,
            _ => false,
        }
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        Ok(Self {
            expression: parser::parse(written, FIELDS)?,
            written: written.into(),
        })
    }
}

as_text!(Filter.written);
