//! The fields that a filter can select in each of the HTTP API's list responses.
//!
//! The fields are defined once, by their names in the *health listing*, which is the response of
//! `/v1/health/service`. The names in the other listings are derived from those names.

use super::{FIELDS, FieldType, Filter, parser};
use crate::runtime::error::Result;

/// The additional fields that the HTTP API gives each check, such as its node and its service's
/// name.
const CHECK_FIELDS: [(&str, FieldType); 4] = [
    ("Checks.Node", FieldType::Text),
    ("Checks.ServiceName", FieldType::Text),
    ("Checks.ServiceTags", FieldType::Collection),
    ("Checks.Type", FieldType::Text),
];

/// The type of item in a list response.
#[derive(Clone, Copy)]
pub(crate) enum Listing {
    Nodes,
    Services,
    Checks,
    /// The items of the health API, each with nested `Node`, `Service` and `Checks` fields.
    Health,
    /// The items of the catalog API, each with the fields of a node and a service in one flat
    /// object.
    Catalog,
}

impl Listing {
    /// Parses `source` as a filter over this listing's items.
    pub(crate) fn filter(self, source: &str) -> Result<Filter> {
        let renamed: Vec<_> = FIELDS
            .iter()
            .chain(&CHECK_FIELDS)
            .filter_map(|(field, field_type)| Some((self.field_name(field)?, *field_type)))
            .collect();
        let fields: Vec<_> = renamed
            .iter()
            .map(|(name, field_type)| (name.as_str(), *field_type))
            .collect();
        Ok(Filter {
            expression: parser::parse(source, &fields)?,
            source: source.into(),
        })
    }

    /// Translates the name of a field in the health listing to its name in this listing. Returns
    /// `None` if this listing does not have the field.
    fn field_name(self, field: &str) -> Option<String> {
        match (self, field.split_once('.')) {
            (Self::Health, _) => Some(field.into()),
            (Self::Catalog, Some(("Service", "Service"))) => Some("ServiceName".into()),
            (Self::Catalog, Some(("Service", rest))) => Some(format!("Service{rest}")),
            (Self::Catalog, Some(("Node", rest))) if rest.starts_with("Meta") => {
                Some(format!("Node{rest}"))
            }
            (Self::Catalog | Self::Nodes, Some(("Node", rest)))
            | (Self::Services, Some(("Service", rest)))
            | (Self::Checks, Some(("Checks", rest))) => Some(rest.into()),
            _ => None,
        }
    }
}
