//! Consul's filter expressions, such as `Service.Meta.version == "v2"`. They are used in resolver
//! subsets and in the HTTP API's `filter` parameter.
//!
//! This file defines the expression tree and evaluates it against an item's JSON. `parser` builds
//! the tree from text, and `listings` gives the field names for each of the API's list responses.

pub(crate) mod listings;
mod parser;

use std::str::FromStr;

use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use super::{document::suggestion, impl_traits_via_text};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// The fields of an instance that a filter can select. A `*` segment matches any map key.
const FIELDS: &[(&str, FieldType)] = &[
    ("Checks", FieldType::Records),
    ("Checks.CheckID", FieldType::Text),
    ("Checks.Name", FieldType::Text),
    ("Checks.Notes", FieldType::Text),
    ("Checks.Output", FieldType::Text),
    ("Checks.ServiceID", FieldType::Text),
    ("Checks.Status", FieldType::Text),
    ("Node.Address", FieldType::Text),
    ("Node.Datacenter", FieldType::Text),
    ("Node.ID", FieldType::Text),
    ("Node.Meta", FieldType::Collection),
    ("Node.Meta.*", FieldType::MapValue),
    ("Node.Node", FieldType::Text),
    ("Node.TaggedAddresses", FieldType::Collection),
    ("Node.TaggedAddresses.*", FieldType::MapValue),
    ("Service.Address", FieldType::Text),
    ("Service.Connect.Native", FieldType::Bool),
    ("Service.EnableTagOverride", FieldType::Bool),
    ("Service.ID", FieldType::Text),
    ("Service.Kind", FieldType::Text),
    ("Service.Meta", FieldType::Collection),
    ("Service.Meta.*", FieldType::MapValue),
    ("Service.Port", FieldType::Number),
    ("Service.Proxy.DestinationServiceID", FieldType::Text),
    ("Service.Proxy.DestinationServiceName", FieldType::Text),
    ("Service.Proxy.LocalServiceAddress", FieldType::Text),
    ("Service.Proxy.LocalServicePort", FieldType::Number),
    ("Service.Service", FieldType::Text),
    ("Service.TaggedAddresses", FieldType::Collection),
    ("Service.TaggedAddresses.*.Address", FieldType::MapValue),
    ("Service.TaggedAddresses.*.Port", FieldType::Number),
    ("Service.Tags", FieldType::Collection),
    ("Service.Weights.Passing", FieldType::Number),
    ("Service.Weights.Warning", FieldType::Number),
];

/// A parsed filter expression, with its source text for serialization.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    source: String,
    expression: Expression,
}

#[derive(Clone, Debug)]
enum Expression {
    /// Operands joined by `or`.
    Any(Vec<Expression>),
    /// Operands joined by `and`.
    All(Vec<Expression>),
    Not(Box<Expression>),
    /// Applies `operator` to the field at `path`.
    Comparison {
        path: Vec<String>,
        field_type: FieldType,
        operator: Operator,
    },
}

/// A comparison operator with its operand. Negated operators, such as `!=`, are represented with
/// `Expression::Not`.
#[derive(Clone, Debug)]
enum Operator {
    Equals(String),
    Contains(String),
    Matches(Regex),
    IsEmpty,
}

/// The type of a field, which determines the operators that can be applied to it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FieldType {
    Text,
    /// A string under a map key. Unlike `Text`, an absent value does not count as an empty string.
    MapValue,
    Number,
    Bool,
    /// A list of strings, or a map whose keys are searched.
    Collection,
    /// A list of objects. Only `is empty` can be applied to the list itself.
    Records,
}

impl Filter {
    /// Parses `source` as a filter over items whose only fields are these texts and lists of texts.
    pub(crate) fn over_fields(source: &str, texts: &[String], lists: &[String]) -> Result<Self> {
        let texts = texts.iter().map(|name| (name.as_str(), FieldType::Text));
        let lists = lists
            .iter()
            .map(|name| (name.as_str(), FieldType::Collection));
        Ok(Self {
            expression: parser::parse(source, &Vec::from_iter(texts.chain(lists)))?,
            source: source.into(),
        })
    }

    /// Returns whether the JSON form of `item` matches the filter.
    pub(crate) fn matches(&self, item: &impl Serialize) -> bool {
        serde_json::to_value(item).is_ok_and(|item| self.expression.evaluate(&item))
    }
}

impl Expression {
    /// Creates a comparison. Fails if `path` is not one of `fields`, or if `operator` cannot be
    /// applied to the field's type.
    fn comparison(
        fields: &[(&str, FieldType)],
        path: Vec<String>,
        operator: Operator,
    ) -> Result<Self> {
        let selector = path.join(".");
        let matches_path = |field: &str| {
            field.split('.').count() == path.len()
                && field
                    .split('.')
                    .zip(&path)
                    .all(|(pattern, segment)| pattern == "*" || pattern == segment)
        };
        let &(_, field_type) = fields
            .iter()
            .find(|(field, _)| matches_path(field))
            .ok_or_else(|| {
                let hint = suggestion(&selector, fields.iter().map(|(field, _)| *field));
                error!(Invalid, "there is no field {}{hint}", Quoted(&selector))
            })?;
        let (is_applicable, expected) = match (field_type, &operator) {
            (FieldType::Text | FieldType::MapValue, _) => (true, ""),
            (FieldType::Number, Operator::Equals(value)) => {
                (value.parse::<u64>().is_ok(), "a whole number")
            }
            (FieldType::Bool, Operator::Equals(value)) => {
                (value.parse::<bool>().is_ok(), "true or false")
            }
            (FieldType::Number | FieldType::Bool, _) => (false, "== or !="),
            (FieldType::Collection, _) => (
                matches!(operator, Operator::Contains(_) | Operator::IsEmpty),
                "in, contains or is empty",
            ),
            (FieldType::Records, _) => (matches!(operator, Operator::IsEmpty), "is empty"),
        };
        ensure!(
            is_applicable,
            Invalid,
            "{} takes {expected}",
            Quoted(&selector)
        );
        Ok(Self::Comparison {
            path,
            field_type,
            operator,
        })
    }

    fn evaluate(&self, item: &Value) -> bool {
        match self {
            Self::Any(parts) => parts.iter().any(|part| part.evaluate(item)),
            Self::All(parts) => parts.iter().all(|part| part.evaluate(item)),
            Self::Not(inner) => !inner.evaluate(item),
            Self::Comparison {
                path,
                field_type,
                operator,
            } => any_at_path(item, path, &|value| operator.matches(value, *field_type)),
        }
    }
}

/// Returns whether the value at `path` satisfies `predicate`. If the path passes through a list, it
/// is enough for one of the list's items to match.
fn any_at_path(value: &Value, path: &[String], predicate: &impl Fn(&Value) -> bool) -> bool {
    match (path.split_first(), value) {
        (None, _) => predicate(value),
        (Some(_), Value::Array(items)) => {
            items.iter().any(|item| any_at_path(item, path, predicate))
        }
        (Some((segment, rest)), _) => any_at_path(&value[segment], rest, predicate),
    }
}

impl Operator {
    fn matches(&self, value: &Value, field_type: FieldType) -> bool {
        match (self, value, field_type) {
            // Serialization omits zero values, so treat an absent field as its type's zero value.
            (_, Value::Null, FieldType::Text) => self.matches(&"".into(), field_type),
            (_, Value::Null, FieldType::Number) => self.matches(&0.into(), field_type),
            (_, Value::Null, FieldType::Bool) => self.matches(&false.into(), field_type),
            (Self::Equals(expected), Value::String(text), _) => text == expected,
            (Self::Equals(expected), Value::Number(number), _) => {
                expected.parse().ok() == number.as_u64()
            }
            (Self::Equals(expected), Value::Bool(flag), _) => expected.parse() == Ok(*flag),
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

    fn from_str(source: &str) -> Result<Self> {
        Ok(Self {
            expression: parser::parse(source, FIELDS)?,
            source: source.into(),
        })
    }
}

impl_traits_via_text!(Filter.source);
