//! The fields that a filter can select in each of the HTTP API's listings.

use super::{FIELDS, FieldShape, Filter, parser};
use crate::runtime::error::Result;

/// What the API adds to a check from its node and service.
const CHECK_FIELDS: [(&str, FieldShape); 4] = [
    ("Checks.Node", FieldShape::Text),
    ("Checks.ServiceName", FieldShape::Text),
    ("Checks.ServiceTags", FieldShape::Collection),
    ("Checks.Type", FieldShape::Text),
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
    pub(crate) fn filter(self, written: &str) -> Result<Filter> {
        let all = FIELDS.iter().chain(&CHECK_FIELDS);
        let named =
            Vec::from_iter(all.filter_map(|(field, shape)| Some((self.name_of(field)?, *shape))));
        let fields = Vec::from_iter(named.iter().map(|(name, shape)| (name.as_str(), *shape)));
        Ok(Filter {
            expression: parser::parse(written, &fields)?,
            written: written.into(),
        })
    }

    /// What this listing calls a field of the health listing, if it has it.
    fn name_of(self, field: &str) -> Option<String> {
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
