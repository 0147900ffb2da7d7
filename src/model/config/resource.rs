//! Converts the custom resources of Consul on Kubernetes to config entries.

use super::ConfigEntry;
use crate::{
    model::document::{Document, Value, same_key, suggestion},
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
};

const API_GROUP: &str = "consul.hashicorp.com";
const API_VERSION: &str = "consul.hashicorp.com/v1alpha1";

/// Each kind of resource, and its kind of entry.
const KINDS: [(&str, &str); 9] = [
    ("ExportedServices", "exported-services"),
    ("Mesh", "mesh"),
    ("ProxyDefaults", "proxy-defaults"),
    ("SamenessGroup", "sameness-group"),
    ("ServiceDefaults", "service-defaults"),
    ("ServiceIntentions", "service-intentions"),
    ("ServiceResolver", "service-resolver"),
    ("ServiceRouter", "service-router"),
    ("ServiceSplitter", "service-splitter"),
];

impl ConfigEntry {
    /// Parses and validates one of Consul's custom resources for Kubernetes, such as a `ServiceIntentions`,
    /// from JSON. The resource's namespace becomes the namespace of the service that it configures.
    ///
    /// # Errors
    ///
    /// Fails as [`from_json`](Self::from_json) does, and with `Invalid` for a resource that is not a config
    /// entry.
    pub fn from_resource(json: impl AsRef<[u8]>) -> Result<Self> {
        let entry = to_entry(&Document::from_json(json.as_ref())?)?;
        Self::from_document(
            &entry.ok_or_else(|| error!(Invalid, "is not a config entry").at("kind"))?,
        )
    }
}

/// Returns whether `text`, which could not be parsed, may have been meant as a config entry.
pub(crate) fn may_be_entry(text: &str) -> bool {
    let is_kind =
        |line: &str| line.contains("ind") && KINDS.iter().any(|(kind, _)| line.contains(kind));
    text.contains(API_VERSION) || text.lines().any(is_kind)
}

/// Returns the fields of the config entry that `resource` stands for. Returns `None` for a resource of
/// another kind, and for a document that is not a resource.
pub(crate) fn to_entry(resource: &Document) -> Result<Option<Document>> {
    let Some(kind) = entry_kind(resource)? else {
        return Ok(None);
    };
    // A field that is indented too little must not be lost.
    check_keys(
        resource,
        &["apiVersion", "kind", "metadata", "spec", "status"],
    )?;
    let metadata = resource.get("metadata").unwrap_or(resource);
    let mut name = metadata
        .get("name")
        .ok_or_else(|| error!(Invalid, "is required").at("metadata.name"))?;
    let mut namespace = metadata
        .get("namespace")
        .filter(|_| kind.starts_with("service-"));
    let spec = resource
        .get("spec")
        .ok_or_else(|| error!(Invalid, "is required").at("spec"))?;
    let mut fields = match &spec.value {
        Value::Map(fields) => fields.clone(),
        _ => return Err(error!(Invalid, "must hold the entry's fields").at("spec")),
    };
    for key in ["kind", "name", "namespace", "partition"] {
        ensure!(
            spec.get(key).is_none(),
            Invalid.at(format_args!("spec.{key}")),
            "does not belong in spec"
        );
    }
    if kind == "service-intentions" {
        fields.retain(|(key, _)| !same_key(key, "destination"));
        let missing = || error!(Invalid, "is required").at("spec.destination.name");
        let destination = spec.get("destination").ok_or_else(missing)?;
        check_keys(destination, &["name", "namespace"]).at("spec.destination")?;
        name = destination.get("name").ok_or_else(missing)?;
        let is_set = |it: &&Document| it.value != Value::Null && it.as_str() != Some("");
        namespace = destination.get("namespace").filter(is_set).or(namespace);
    }
    let line = resource.line;
    let value = Value::Text(kind.into());
    fields.push(("Kind".into(), Document { line, value }));
    fields.push(("Name".into(), name.clone()));
    fields.extend(namespace.map(|namespace| ("Namespace".into(), namespace.clone())));
    if kind == "exported-services" && name.as_str() != Some("default") {
        // This resource is named after its partition.
        fields.push(("Partition".into(), name.clone()));
    }
    Ok(Some(Document {
        line,
        value: Value::Map(fields),
    }))
}

fn entry_kind(resource: &Document) -> Result<Option<&'static str>> {
    let text = |key| resource.get(key).and_then(Document::as_str);
    let kind = text("kind").unwrap_or_default();
    let api_version = text("apiVersion").unwrap_or_default();
    if let Some((_, entry_kind)) = KINDS.iter().find(|(name, _)| *name == kind) {
        ensure!(
            api_version == API_VERSION,
            Invalid.at("apiVersion"),
            "must be {API_VERSION} for a {kind}"
        );
        return Ok(Some(entry_kind));
    }
    ensure!(
        !api_version.is_empty() || KINDS.iter().all(|(_, entry_kind)| *entry_kind != kind),
        Invalid.at("kind"),
        "a config entry in YAML must be a Kubernetes resource; otherwise write it in HCL or JSON"
    );
    let is_peering = ["PeeringAcceptor", "PeeringDialer"].contains(&kind);
    ensure!(
        is_peering || !api_version.starts_with(API_GROUP),
        Unsupported.at("kind"),
        "{} is not supported{}",
        Quoted(kind),
        suggestion(kind, KINDS.iter().map(|(name, _)| *name))
    );
    Ok(None)
}

fn check_keys(document: &Document, known: &[&str]) -> Result<()> {
    for (key, _) in document.entries().unwrap_or_default() {
        ensure!(
            known.contains(&key.as_str()),
            Invalid.at(key.escape_debug()),
            "is not a known field{}",
            suggestion(key, known.iter().copied())
        );
    }
    Ok(())
}
