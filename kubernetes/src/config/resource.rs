//! The custom resources that stand for config entries, and the conversion of one resource.

use std::time::SystemTime;

use kube::api::{ApiResource, DynamicObject};
use meshpact::{
    Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

use super::scope::{self, is_mesh_wide};
use crate::{collection::api_resource, error::invalid};

pub(crate) const API_VERSION: &str = "consul.hashicorp.com/v1alpha1";

/// The kind and the plural of each resource, and the kind of its entry.
pub(crate) const ENTRY_KINDS: [(&str, &str, ConfigKind); 9] = [
    ("Mesh", "meshes", ConfigKind::Mesh),
    ("ProxyDefaults", "proxydefaults", ConfigKind::ProxyDefaults),
    (
        "ServiceDefaults",
        "servicedefaults",
        ConfigKind::ServiceDefaults,
    ),
    ("SamenessGroup", "samenessgroups", ConfigKind::SamenessGroup),
    (
        "ServiceResolver",
        "serviceresolvers",
        ConfigKind::ServiceResolver,
    ),
    (
        "ServiceSplitter",
        "servicesplitters",
        ConfigKind::ServiceSplitter,
    ),
    ("ServiceRouter", "servicerouters", ConfigKind::ServiceRouter),
    (
        "ServiceIntentions",
        "serviceintentions",
        ConfigKind::ServiceIntentions,
    ),
    (
        "ExportedServices",
        "exportedservices",
        ConfigKind::ExportedServices,
    ),
];

/// What every custom resource has.
#[derive(Clone, PartialEq)]
pub(crate) struct Header {
    pub(crate) api: ApiResource,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) generation: i64,
    pub(crate) status: Value,
}

#[derive(PartialEq)]
pub(crate) struct Resource {
    pub(crate) header: Header,
    pub(crate) kind: ConfigKind,
    pub(crate) created: Option<SystemTime>,
    /// The key of the entry that the resource is meant to be, if that much can be told and is allowed.
    pub(crate) key: Option<ConfigKey>,
    pub(crate) entry: Result<ConfigEntry>,
    /// The entry of the latest version of this resource that was valid.
    pub(crate) last_valid: Option<ConfigEntry>,
}

impl Header {
    pub(crate) fn new(api: ApiResource, object: &DynamicObject) -> Self {
        let metadata = &object.metadata;
        Self {
            api,
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            status: object.data["status"].clone(),
        }
    }
}

impl Resource {
    pub(crate) fn extract(
        object: DynamicObject,
        previous: Option<&Self>,
        admin_namespace: &str,
    ) -> Option<Self> {
        let types = object.types.as_ref()?;
        let &(resource_kind, plural, kind) =
            ENTRY_KINDS.iter().find(|(kind, ..)| *kind == types.kind)?;
        let header = Header::new(api_resource(API_VERSION, resource_kind, plural), &object);
        let spec = &object.data["spec"];
        // The API server keeps any field, so that one in the wrong place is reported and not dropped.
        let mut resource = object.data.clone();
        resource["apiVersion"] = json!(API_VERSION);
        resource["kind"] = json!(resource_kind);
        resource["metadata"] = json!({"name": header.name, "namespace": header.namespace});
        let is_admin = header.namespace == admin_namespace;
        let entry = ConfigEntry::from_resource(resource.to_string()).and_then(|entry| {
            if entry.key().partition() != "default" {
                return Err(invalid(
                    "metadata.name: must be default, the name of the partition",
                ));
            }
            if !is_admin {
                scope::check(&entry, &header.namespace, admin_namespace)?;
            }
            Ok(entry)
        });
        let previous = previous.filter(|previous| previous.header.uid == header.uid);
        let last_valid = entry
            .as_ref()
            .ok()
            .or(previous.and_then(|it| it.last_valid.as_ref()))
            .cloned();
        Some(Self {
            kind,
            created: object
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0.into()),
            key: last_valid
                .as_ref()
                .map(|it| it.key().clone())
                .or_else(|| intended_key(kind, &header, spec))
                .filter(|key| is_admin || scope::may_define(&header.namespace, key)),
            entry,
            last_valid,
            header,
        })
    }
}

/// Returns the key that an invalid resource would have had.
fn intended_key(kind: ConfigKind, header: &Header, spec: &Value) -> Option<ConfigKey> {
    let destination = |field| {
        spec["destination"][field]
            .as_str()
            .filter(|it| !it.is_empty())
    };
    let (namespace, name) = match kind {
        ConfigKind::ServiceIntentions => (
            destination("namespace").unwrap_or(&header.namespace),
            destination("name")?,
        ),
        ConfigKind::ExportedServices => ("default", "default"),
        _ if is_mesh_wide(kind) => ("default", header.name.as_str()),
        _ => (header.namespace.as_str(), header.name.as_str()),
    };
    ConfigKey::new(kind, name)
        .and_then(|key| key.in_namespace(namespace))
        .ok()
}
