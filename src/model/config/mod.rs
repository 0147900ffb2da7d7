//! Config entries: a key, and a body that depends on the kind.

pub(crate) mod defaults;
pub(crate) mod exports;
pub(crate) mod http_match;
pub(crate) mod intentions;
pub(crate) mod mesh;
pub(crate) mod sameness;

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use self::{defaults::Protocol, intentions::Action};
use self::{
    defaults::ServiceDefaults, exports::ExportedServices, intentions::ServiceIntentions, mesh::MeshConfig,
    sameness::SamenessGroup,
};
use super::{
    document::{Document, UnknownKeys, Value},
    instance::check_meta,
    is_default,
    key::{Scope, ServiceKey},
    name::{Namespace, Partition, Pattern, ServiceName, check_wildcards},
};
use crate::base::error::{Error, Result, ResultExt, ensure};

/// One validated config entry, read and written as Consul's JSON.
///
/// Keys may be CamelCase or snake_case. An unknown key is refused, and so is a field that would
/// change routing or access but is not supported.
///
/// ```
/// use meshpact::model::{ConfigEntry, ConfigKind};
///
/// let entry = ConfigEntry::from_json(r#"{
///     "Kind": "service-intentions", "Name": "api",
///     "Sources": [{"Name": "web", "Peer": "west", "Action": "allow"}]
/// }"#)?;
/// assert_eq!(entry.key().kind(), ConfigKind::ServiceIntentions);
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ConfigEntry {
    content: Arc<Content>,
    create_index: u64,
    modify_index: u64,
}

#[derive(Debug, PartialEq)]
struct Content {
    key: ConfigKey,
    meta: BTreeMap<String, String>,
    body: Body,
}

/// The kinds of config entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ConfigKind {
    /// `exported-services`: which peers get which services.
    ExportedServices,
    /// `mesh`: TLS versions and request normalisation.
    Mesh,
    /// `sameness-group`: partitions and peers whose services count as the same.
    SamenessGroup,
    /// `service-defaults`: a service's protocol.
    ServiceDefaults,
    /// `service-intentions`: who may call a service.
    ServiceIntentions,
}

/// What tells a config entry from every other. Names compare without case.
#[derive(Clone, Debug)]
pub struct ConfigKey {
    kind: ConfigKind,
    pub(crate) partition: Partition,
    pub(crate) namespace: Pattern<Namespace>,
    pub(crate) name: Pattern<ServiceName>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Body {
    Exports(ExportedServices),
    Mesh(MeshConfig),
    Group(SamenessGroup),
    Defaults(Box<ServiceDefaults>),
    Intentions(ServiceIntentions),
}

/// The keys that every kind has.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Header {
    kind: ConfigKind,
    name: Option<Pattern<ServiceName>>,
    #[serde(default, skip_serializing_if = "is_default")]
    namespace: Pattern<Namespace>,
    #[serde(default, skip_serializing_if = "is_default")]
    partition: Partition,
    #[serde(default, skip_serializing_if = "is_default")]
    meta: BTreeMap<String, String>,
    #[serde(default)]
    create_index: u64,
    #[serde(default)]
    modify_index: u64,
}

impl ConfigEntry {
    /// Reads one entry from JSON.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        Self::from_document(&Document::from_json(json.as_ref())?)
    }

    /// Its kind and name.
    pub fn key(&self) -> &ConfigKey {
        &self.content.key
    }

    /// The index of the write that created it; 0 if it has not been stored.
    pub fn create_index(&self) -> u64 {
        self.create_index
    }

    /// The index of the write that last changed it; 0 if it has not been stored.
    pub fn modify_index(&self) -> u64 {
        self.modify_index
    }

    /// What is stored but may not do what was meant: fields that only tune Envoy, and a `*` in a path
    /// that is matched literally.
    pub fn warnings(&self) -> Vec<String> {
        let inert = |fields: Vec<&str>| {
            fields.iter().map(|field| format!("{field} is stored but has no effect")).collect()
        };
        let warnings: Vec<String> = match self.body() {
            Body::Defaults(defaults) => inert(defaults.inert_fields()),
            Body::Mesh(mesh) => inert(mesh.inert_fields()),
            Body::Intentions(intentions) => intentions.warnings(),
            Body::Exports(_) | Body::Group(_) => Vec::new(),
        };
        warnings.iter().map(|warning| format!("{}: {warning}", self.key())).collect()
    }

    pub(crate) fn from_document(document: &Document) -> Result<Self> {
        const HEADER: &[&str] =
            &["Kind", "Name", "Namespace", "Partition", "Meta", "CreateIndex", "ModifyIndex", "Hash"];
        Self::read(document, UnknownKeys::RefuseBut(HEADER))
    }

    pub(crate) fn read(document: &Document, unknown: UnknownKeys) -> Result<Self> {
        if let Some(Value::Text(kind)) = document.get("Kind").map(|kind| &kind.value) {
            refuse_missing_kind(kind)?;
        }
        let header: Header = document.read(UnknownKeys::Ignore)?;
        let body = match header.kind {
            ConfigKind::ExportedServices => Body::Exports(document.read(unknown)?),
            ConfigKind::Mesh => Body::Mesh(document.read(unknown)?),
            ConfigKind::SamenessGroup => Body::Group(document.read(unknown)?),
            ConfigKind::ServiceDefaults => Body::Defaults(document.read(unknown)?),
            ConfigKind::ServiceIntentions => Body::Intentions(document.read(unknown)?),
        };
        let name = match header.name {
            Some(name) => name,
            None => {
                ensure!(header.kind == ConfigKind::Mesh, Invalid.at("Name"), "is required");
                "mesh".parse()?
            }
        };
        let key =
            ConfigKey { kind: header.kind, partition: header.partition, namespace: header.namespace, name };
        Ok(Self::new(key, header.meta, body)?.with_indexes(header.create_index, header.modify_index))
    }

    /// Validates the parts, which must agree in kind.
    pub(crate) fn new(key: ConfigKey, meta: BTreeMap<String, String>, mut body: Body) -> Result<Self> {
        key.validate()?;
        check_meta(&meta).at("Meta")?;
        match &mut body {
            Body::Exports(exports) => exports.validate(&key)?,
            Body::Mesh(mesh) => mesh.validate()?,
            Body::Group(group) => group.validate()?,
            Body::Defaults(defaults) => defaults.validate()?,
            Body::Intentions(intentions) => intentions.normalize(&key)?,
        }
        Ok(Self { content: Arc::new(Content { key, meta, body }), create_index: 0, modify_index: 0 })
    }

    pub(crate) fn with_indexes(self, create_index: u64, modify_index: u64) -> Self {
        Self { create_index, modify_index, ..self }
    }

    pub(crate) fn meta(&self) -> &BTreeMap<String, String> {
        &self.content.meta
    }

    pub(crate) fn body(&self) -> &Body {
        &self.content.body
    }
}

macro_rules! body_accessors {
    ($($method:ident: $variant:ident => $body:ty),+ $(,)?) => {
        impl ConfigEntry {$(
            pub(crate) fn $method(&self) -> Option<&$body> {
                match self.body() {
                    Body::$variant(body) => Some(body),
                    _ => None,
                }
            }
        )+}
    };
}

body_accessors! {
    as_exports: Exports => ExportedServices,
    as_mesh: Mesh => MeshConfig,
    as_group: Group => SamenessGroup,
    as_defaults: Defaults => ServiceDefaults,
    as_intentions: Intentions => ServiceIntentions,
}

impl PartialEq for ConfigEntry {
    fn eq(&self, other: &Self) -> bool {
        (self.create_index, self.modify_index) == (other.create_index, other.modify_index)
            && (Arc::ptr_eq(&self.content, &other.content) || self.content == other.content)
    }
}

impl Serialize for ConfigEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            header: Header,
            #[serde(flatten)]
            body: &'a Body,
        }
        let ConfigKey { kind, partition, namespace, name } = self.key().clone();
        let header = Header {
            kind,
            name: Some(name),
            namespace,
            partition,
            meta: self.meta().clone(),
            create_index: self.create_index,
            modify_index: self.modify_index,
        };
        Whole { header, body: self.body() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ConfigEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_document(&Document::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl ConfigKey {
    /// The entry of `kind` called `name`, in the default partition and namespace.
    pub fn new(kind: ConfigKind, name: &str) -> Result<Self> {
        let name = name.parse().at("Name")?;
        Ok(Self { kind, partition: Partition::default(), namespace: Pattern::default(), name })
    }

    /// The same entry in `namespace`, which may be `*` for intentions.
    pub fn in_namespace(self, namespace: &str) -> Result<Self> {
        Ok(Self { namespace: namespace.parse().at("Namespace")?, ..self })
    }

    /// The entry's kind.
    pub fn kind(&self) -> ConfigKind {
        self.kind
    }

    /// The entry's partition.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The entry's namespace, or `*`.
    pub fn namespace(&self) -> &str {
        self.namespace.exact().map_or("*", Namespace::as_str)
    }

    /// The entry's name, or `*`.
    pub fn name(&self) -> &str {
        self.name.exact().map_or("*", ServiceName::as_str)
    }

    pub(crate) fn in_partition(self, partition: &Partition) -> Self {
        Self { partition: partition.clone(), ..self }
    }

    pub(crate) fn for_service(kind: ConfigKind, service: &ServiceKey) -> Self {
        Self {
            kind,
            partition: service.partition.clone(),
            namespace: Pattern::Exact(service.namespace.clone()),
            name: Pattern::Exact(service.name.clone()),
        }
    }

    /// The `exported-services` entry of a partition, which is named after it.
    pub(crate) fn exports(partition: &Partition) -> Result<Self> {
        Ok(Self::new(ConfigKind::ExportedServices, partition.as_str())?.in_partition(partition))
    }

    pub(crate) fn mesh(partition: &Partition) -> Result<Self> {
        Ok(Self::new(ConfigKind::Mesh, "mesh")?.in_partition(partition))
    }

    /// The service that the entry is about, unless its key has a wildcard.
    pub(crate) fn service(&self) -> Option<ServiceKey> {
        let scope = Scope::new(self.partition.clone(), None);
        Some(scope.service(self.namespace.exact()?.clone(), self.name.exact()?.clone()))
    }

    fn validate(&self) -> Result<()> {
        let kind = self.kind;
        if kind == ConfigKind::ServiceIntentions {
            return check_wildcards(&self.namespace, &self.name);
        }
        ensure!(!self.name.is_any(), Invalid.at("Name"), "a {kind} entry cannot be named *");
        let namespaced = kind == ConfigKind::ServiceDefaults && !self.namespace.is_any();
        let fits = namespaced || is_default(&self.namespace);
        ensure!(
            fits,
            Invalid.at("Namespace"),
            "a {kind} entry cannot be in the namespace {}",
            self.namespace
        );
        let required = match kind {
            ConfigKind::ExportedServices => self.partition.as_str(),
            ConfigKind::Mesh => "mesh",
            _ => self.name(),
        };
        ensure!(self.name() == required, Invalid.at("Name"), "must be {required:?} for this {kind} entry");
        Ok(())
    }

    fn identity(&self) -> (ConfigKind, &Partition, &Pattern<Namespace>, Option<ServiceName>) {
        (self.kind, &self.partition, &self.namespace, self.name.exact().map(ServiceName::folded))
    }
}

impl PartialEq for ConfigKey {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for ConfigKey {}

impl PartialOrd for ConfigKey {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ConfigKey {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl std::hash::Hash for ConfigKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for ConfigKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.kind)?;
        if !is_default(&self.namespace) {
            write!(f, "{}/", self.namespace)?;
        }
        write!(f, "{}", self.name)
    }
}

impl FromStr for ConfigKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        refuse_missing_kind(text)?;
        Document { line: 0, value: Value::Text(text.into()) }.read(UnknownKeys::Refuse).at("Kind")
    }
}

impl fmt::Display for ConfigKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Tells a kind of Consul's that we lack from a misspelt one.
fn refuse_missing_kind(kind: &str) -> Result<()> {
    const MISSING: &[&str] = &[
        "api-gateway",
        "bound-api-gateway",
        "control-plane-request-limit",
        "file-system-certificate",
        "http-route",
        "ingress-gateway",
        "inline-certificate",
        "jwt-provider",
        "proxy-defaults",
        "service-resolver",
        "service-router",
        "service-splitter",
        "tcp-route",
        "terminating-gateway",
    ];
    let kind = kind.to_ascii_lowercase();
    let hint =
        if kind == "proxy-defaults" { "; set Protocol in each service's service-defaults" } else { "" };
    ensure!(
        !MISSING.contains(&kind.as_str()),
        Unsupported.at("Kind"),
        "{kind} entries are not supported{hint}"
    );
    Ok(())
}

/// A field that is kept as written and not interpreted.
pub(crate) type Opaque = serde_json::Value;

/// Whether an opaque field says anything. Go clients send empty objects and zeros for "nothing".
pub(crate) fn is_set(value: &Opaque) -> bool {
    match value {
        Opaque::Null => false,
        Opaque::Bool(value) => *value,
        Opaque::Number(number) => number.as_f64() != Some(0.0),
        Opaque::String(text) => !text.is_empty(),
        Opaque::Array(items) => items.iter().any(is_set),
        Opaque::Object(fields) => fields.values().any(is_set),
    }
}

/// Refuses a field that would change routing or access, rather than accept and ignore it.
pub(crate) fn refuse_if(set: bool, field: &str, missing: &str) -> Result<()> {
    ensure!(!set, Unsupported.at(field), "{missing} is not supported; remove the field");
    Ok(())
}

/// The names whose flag is set.
pub(crate) fn flagged<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter_map(|(name, set)| set.then_some(name)).collect()
}
