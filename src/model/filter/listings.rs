//! The fields that a filter can select in each of the HTTP API's listings.

use super::{FIELDS, FieldType, Filter, parser};
use crate::runtime::error::Result;

/// What the API adds to a check from its node and service.
const CHECK_FIELDS: [(&str, FieldType); 4] = [
    ("Checks.Node", FieldType::Text),
    ("Checks.ServiceName", FieldType::Text),
    ("Checks.ServiceTags", FieldType::Collection),
    ("Checks.Type", FieldType::Text),
];

/// What a listing's items are.
#[derive(Clone, Copy)]
pub(crate) enum Listing {
    Nodes,
    Services,
    Checks,
    /// A node, a service and their checks.
    Health,
    /// A node and a service, with their fields side by side.
    Catalog,
}

impl Listing {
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

    /// What this listing calls a field of the health listing, if it has it.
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
