//! Config entries. A [`ConfigEntry`] consists of a key, metadata, and a body whose type depends on
//! the entry's kind.
//!
//! - `key` defines the kinds and the key, and `change` describes a write or a deletion.
//! - `defaults`, `exports`, `intentions`, `mesh`, `networks`, `resolver`, `router`, `sameness` and
//!   `splitter` define the bodies and validate them.
//! - `http_match` and `headers` hold the request criteria and header modifications that several
//!   kinds share.
//! - `resource` converts Kubernetes resources to entries.
//! - `guest` redacts an entry for readers in another partition.

pub(crate) mod change;
pub(crate) mod defaults;
pub(crate) mod exports;
mod guest;
pub(crate) mod hash_policy;
pub(crate) mod headers;
pub(crate) mod http_match;
pub(crate) mod intentions;
pub(crate) mod key;
pub(crate) mod locality;
pub(crate) mod mesh;
pub(crate) mod networks;
pub(crate) mod proxy_settings;
pub(crate) mod resolver;
pub(crate) mod resource;
pub(crate) mod router;
mod sameness;
pub(crate) mod splitter;

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use self::{
    defaults::{ProxyDefaults, ServiceDefaults},
    exports::{ExportConsumer, ExportedServices},
    intentions::{IntentionSource, ServiceIntentions},
    key::{ConfigKey, ConfigKind, refuse_unsupported_kind},
    mesh::MeshConfig,
    networks::GatewayNetworks,
    resolver::ServiceResolver,
    router::ServiceRouter,
    sameness::SamenessGroup,
    splitter::ServiceSplitter,
};
use super::{
    document::{Document, UnknownKeys, Value},
    instance::check_meta_sizes,
    is_default,
    name::{Namespace, Partition, Pattern, ServiceName},
};
use crate::runtime::error::{Result, ResultExt, ensure, error};

/// A validated config entry, which serializes in Consul's JSON format.
///
/// Create an entry with one of the builders in [`policy`](super::policy), which also give typed
/// access to an entry's fields, or load entries from [`Files`](crate::Files).
///
/// ```
/// use meshpact::model::{ConfigKind, Protocol, policy::ServiceDefaults};
///
/// let entry = ServiceDefaults::new("api").protocol(Protocol::Grpc).build()?;
/// assert_eq!(entry.key().kind(), ConfigKind::ServiceDefaults);
/// assert_eq!(ServiceDefaults::try_from(&entry)?.get_protocol(), Some(Protocol::Grpc));
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ConfigEntry {
    content: Arc<EntryContent>,
    create_index: u64,
    modify_index: u64,
    /// Whether the input had no `Partition` field. If so, the entry belongs to the partition that
    /// the writing request or handle addresses. See `with_default_partition`.
    partition_omitted: bool,
}

/// The immutable part of an entry, which clones of the entry share.
#[derive(Clone, Debug, PartialEq)]
struct EntryContent {
    key: ConfigKey,
    meta: BTreeMap<String, String>,
    body: EntryBody,
    omissions: Omissions,
}

/// What was left out of an entry that Consul holds, because meshpact cannot honour it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Omissions {
    /// The error of each field that was left out.
    pub(crate) fields: Vec<String>,
    /// The name of an Envoy extension among them that may reject callers.
    pub(crate) access_check: Option<String>,
}

/// The fields of an entry that are specific to its kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum EntryBody {
    Exports(ExportedServices),
    Mesh(MeshConfig),
    Group(SamenessGroup),
    Defaults(Box<ServiceDefaults>),
    Intentions(ServiceIntentions),
    ProxyDefaults(Box<ProxyDefaults>),
    Resolver(Box<ServiceResolver>),
    Router(ServiceRouter),
    Splitter(ServiceSplitter),
    Networks(GatewayNetworks),
    /// A placeholder for an entry that is stored in Consul but that meshpact cannot use. Only the
    /// traffic that depends on the entry fails.
    Unsupported {
        #[serde(rename = "Unsupported")]
        reason: String,
    },
}

/// The fields that entries of every kind have.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EntryHeader {
    kind: ConfigKind,
    name: Option<Pattern<ServiceName>>,
    #[serde(default, skip_serializing_if = "is_default")]
    namespace: Pattern<Namespace>,
    #[serde(default, skip_serializing_if = "is_default")]
    partition: Option<Partition>,
    #[serde(default, skip_serializing_if = "is_default")]
    meta: BTreeMap<String, String>,
    #[serde(default)]
    create_index: u64,
    #[serde(default)]
    modify_index: u64,
}

impl ConfigEntry {
    /// Parses and validates one entry from JSON. Keys may be CamelCase or snake_case.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the JSON is malformed, has an unknown key or breaks a rule of its kind.
    /// - `TooLarge` if a value exceeds a limit.
    /// - `Unsupported` for a kind that meshpact lacks, or for an unsupported field that would
    ///   change routing or access.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        Self::from_document(&Document::from_json(json.as_ref())?)
    }

    /// Returns the key that identifies the entry.
    pub fn key(&self) -> &ConfigKey {
        &self.content.key
    }

    /// Returns the index of the write that created the entry, or 0 if the entry has not been
    /// stored.
    pub fn create_index(&self) -> u64 {
        self.create_index
    }

    /// Returns the index of the write that last changed the entry, or 0 if the entry has not been
    /// stored.
    pub fn modify_index(&self) -> u64 {
        self.modify_index
    }

    /// Returns warnings about settings that are accepted but may not do what their author intended.
    /// Examples are a field that only tunes Envoy, and a `*` in a path that is matched literally.
    pub fn warnings(&self) -> Vec<String> {
        fn no_effect(fields: Vec<impl std::fmt::Display>) -> Vec<String> {
            fields
                .iter()
                .map(|field| format!("{field} is stored but has no effect"))
                .collect()
        }
        let warnings: Vec<String> = match self.body() {
            EntryBody::Defaults(defaults) => no_effect(defaults.ignored_fields()),
            EntryBody::Mesh(mesh) => no_effect(mesh.ignored_fields()),
            EntryBody::Intentions(intentions) => intentions.warnings(),
            EntryBody::ProxyDefaults(defaults) => no_effect(defaults.ignored_fields()),
            EntryBody::Router(router) => router.warnings(),
            EntryBody::Group(group) => group.warning(&self.key().partition).into_iter().collect(),
            _ => Vec::new(),
        };
        warnings
            .iter()
            .map(|warning| format!("{}: {warning}", self.key()))
            .collect()
    }

    /// Deserializes and validates an entry, and refuses unknown keys.
    pub(crate) fn from_document(document: &Document) -> Result<Self> {
        const HEADER_KEYS: &[&str] = &[
            "Kind",
            "Name",
            "Namespace",
            "Partition",
            "Meta",
            "CreateIndex",
            "ModifyIndex",
            "Hash",
        ];
        Self::read(document, UnknownKeys::RefuseExcept(HEADER_KEYS))
    }

    /// Deserializes and validates an entry. `unknown_keys` says how to treat keys that the entry's
    /// body does not have.
    pub(crate) fn read(document: &Document, unknown_keys: UnknownKeys) -> Result<Self> {
        if let Some(Value::Text(kind)) = document.get("Kind").map(|kind| &kind.value) {
            refuse_unsupported_kind(kind)?;
        }
        let header: EntryHeader = document.read(UnknownKeys::Ignore)?;
        let body = match header.kind {
            ConfigKind::ExportedServices => EntryBody::Exports(document.read(unknown_keys)?),
            ConfigKind::Mesh => EntryBody::Mesh(document.read(unknown_keys)?),
            ConfigKind::SamenessGroup => EntryBody::Group(document.read(unknown_keys)?),
            ConfigKind::ServiceDefaults => EntryBody::Defaults(document.read(unknown_keys)?),
            ConfigKind::ServiceIntentions => EntryBody::Intentions(document.read(unknown_keys)?),
            ConfigKind::ProxyDefaults => EntryBody::ProxyDefaults(document.read(unknown_keys)?),
            ConfigKind::ServiceResolver => EntryBody::Resolver(document.read(unknown_keys)?),
            ConfigKind::ServiceRouter => EntryBody::Router(document.read(unknown_keys)?),
            ConfigKind::ServiceSplitter => EntryBody::Splitter(document.read(unknown_keys)?),
            ConfigKind::GatewayNetworks => {
                GatewayNetworks::check_version(document)?;
                EntryBody::Networks(document.read(unknown_keys)?)
            }
        };
        Self::from_parts(header, body)
    }

    /// Creates a placeholder for the entry in `document`, whose body could not be read because of
    /// `reason`.
    pub(crate) fn unsupported(document: &Document, reason: String) -> Result<Self> {
        Self::from_parts(
            document.read(UnknownKeys::Ignore)?,
            EntryBody::Unsupported { reason },
        )
    }

    /// Creates a placeholder for an entry that a [`Config`](crate::parts::Config) of your own holds, but
    /// cannot parse. The calls that depend on the entry then fail with `reason`. Leaving the entry out could
    /// widen access instead, by dropping a deny.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if no entry can have `key`.
    pub fn unusable(key: ConfigKey, reason: &str) -> Result<Self> {
        let reason = reason.into();
        Self::new(key, BTreeMap::new(), EntryBody::Unsupported { reason })
    }

    fn from_parts(header: EntryHeader, body: EntryBody) -> Result<Self> {
        let EntryHeader {
            kind,
            name,
            namespace,
            partition,
            meta,
            create_index,
            modify_index,
        } = header;
        let name = match (name, kind.singleton_name()) {
            (Some(name), _) => name,
            (None, singleton_name) => singleton_name
                .ok_or_else(|| error!(Invalid, "is required").at("Name"))?
                .parse()?,
        };
        let partition_omitted = partition.is_none();
        let key = ConfigKey {
            kind,
            partition: partition.unwrap_or_default(),
            namespace,
            name,
        };
        Ok(Self {
            create_index,
            modify_index,
            partition_omitted,
            ..Self::new(key, meta, body)?
        })
    }

    /// Moves the entry to `partition` if its input did not name a partition. An `exported-services`
    /// entry is also renamed, because it is named after its partition.
    pub(crate) fn with_default_partition(self, partition: &Partition) -> Result<Self> {
        if !self.partition_omitted || self.key().partition == *partition {
            return Ok(self);
        }
        let key = match self.key().kind {
            ConfigKind::ExportedServices => ConfigKey::exports(partition)?,
            _ => self.key().clone().in_partition(partition),
        };
        Self::new(key, self.meta().clone(), self.body().clone())
    }

    /// Validates and creates an entry. The caller must ensure that `body` is of the kind in `key`.
    pub(crate) fn new(
        key: ConfigKey,
        meta: BTreeMap<String, String>,
        mut body: EntryBody,
    ) -> Result<Self> {
        key.validate()?;
        check_meta_sizes(&meta).at("Meta")?;
        match &mut body {
            EntryBody::Exports(exports) => exports.validate()?,
            EntryBody::Mesh(mesh) => mesh.validate()?,
            EntryBody::Group(group) => group.validate()?,
            EntryBody::Defaults(defaults) => defaults.validate()?,
            EntryBody::Intentions(intentions) => intentions.normalize(&key)?,
            EntryBody::ProxyDefaults(defaults) => defaults.validate()?,
            EntryBody::Resolver(resolver) => resolver.validate(&key)?,
            EntryBody::Router(router) => router.validate()?,
            EntryBody::Splitter(splitter) => splitter.normalize(&key)?,
            EntryBody::Networks(networks) => networks.validate()?,
            EntryBody::Unsupported { .. } => {}
        }
        let content = Arc::new(EntryContent {
            key,
            meta,
            body,
            omissions: Omissions::default(),
        });
        Ok(Self {
            content,
            create_index: 0,
            modify_index: 0,
            partition_omitted: false,
        })
    }

    /// Sets the indexes of a stored entry. The entry's partition is final from then on.
    ///
    /// A writable [`Config`](crate::parts::Config) calls this method on each entry that it stores,
    /// because conditional writes compare the [`modify_index`](Self::modify_index).
    #[must_use]
    pub fn with_indexes(self, create_index: u64, modify_index: u64) -> Self {
        Self {
            create_index,
            modify_index,
            partition_omitted: false,
            ..self
        }
    }

    /// Returns the entry unchanged, unless it is a placeholder for an unsupported entry. In that
    /// case, returns an `Unsupported` error with the reason.
    pub(crate) fn require_supported(self) -> Result<Self> {
        if let EntryBody::Unsupported { reason } = self.body() {
            return Err(error!(Unsupported, "{reason}").context(self.key()));
        }
        Ok(self)
    }

    pub(crate) fn with_omissions(mut self, omissions: Omissions) -> Self {
        Arc::make_mut(&mut self.content).omissions = omissions;
        self
    }

    pub(crate) fn omissions(&self) -> &Omissions {
        &self.content.omissions
    }

    /// Fails unless the entry has everything that Consul holds, so that writing it back loses nothing.
    pub(crate) fn require_complete(&self) -> Result<()> {
        self.clone().require_supported()?;
        match self.omissions().fields.first() {
            Some(field) => Err(
                error!(Unsupported, "cannot be edited here without losing {field}")
                    .context(self.key()),
            ),
            None => Ok(()),
        }
    }

    /// Returns the entry's partition, or `None` if the entry has yet to be assigned one.
    pub(crate) fn explicit_partition(&self) -> Option<&Partition> {
        (!self.partition_omitted).then(|| self.key().partition())
    }

    /// Returns the entry's free-form metadata.
    pub fn meta(&self) -> &BTreeMap<String, String> {
        &self.content.meta
    }

    /// Adds an item to the entry's metadata, for example to mark the entries that a controller owns.
    ///
    /// # Errors
    ///
    /// Fails with `TooLarge` beyond 64 items, a key of 128 bytes or a value of 512 bytes.
    pub fn with_meta(mut self, key: &str, value: &str) -> Result<Self> {
        let meta = &mut Arc::make_mut(&mut self.content).meta;
        meta.insert(key.into(), value.into());
        check_meta_sizes(meta).at("Meta")?;
        Ok(self)
    }

    pub(crate) fn body(&self) -> &EntryBody {
        &self.content.body
    }
}

/// Defines methods such as `as_router`, which return the entry's body if the entry is of that kind.
macro_rules! body_accessors {
    ($($method:ident: $variant:ident => $body:ty),+ $(,)?) => {
        impl ConfigEntry {$(
            pub(crate) fn $method(&self) -> Option<&$body> {
                match self.body() {
                    EntryBody::$variant(body) => Some(body),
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
    as_proxy_defaults: ProxyDefaults => ProxyDefaults,
    as_resolver: Resolver => ServiceResolver,
    as_router: Router => ServiceRouter,
    as_splitter: Splitter => ServiceSplitter,
    as_networks: Networks => GatewayNetworks,
}

impl ConfigEntry {
    /// Returns the sources of a `service-intentions` entry. Other kinds have none.
    pub(crate) fn intention_sources(&self) -> impl Iterator<Item = &Arc<IntentionSource>> {
        let body = self.as_intentions().into_iter();
        body.flat_map(|body| &body.sources)
    }

    /// Returns the consumers of every service in an `exported-services` entry. Other kinds have none.
    pub(crate) fn export_consumers(&self) -> impl Iterator<Item = &ExportConsumer> {
        let services = self.as_exports().into_iter().flat_map(|it| &it.services);
        services.flat_map(|service| &service.consumers)
    }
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
        struct EntryJson<'a> {
            #[serde(flatten)]
            header: EntryHeader,
            #[serde(flatten)]
            body: &'a EntryBody,
        }
        let ConfigKey {
            kind,
            partition,
            namespace,
            name,
        } = self.key().clone();
        let header = EntryHeader {
            kind,
            name: Some(name),
            namespace,
            partition: Some(partition).filter(|partition| !partition.is_default()),
            meta: self.meta().clone(),
            create_index: self.create_index,
            modify_index: self.modify_index,
        };
        EntryJson {
            header,
            body: self.body(),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ConfigEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_document(&Document::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// The value of a field that meshpact holds as raw JSON, without a type of its own.
pub(crate) type Opaque = serde_json::Value;

/// Returns whether `value` contains anything other than zero values. Go clients send empty objects,
/// empty strings and zeros for fields that are not set.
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

/// Returns an `Unsupported` error for `field` if `is_present` is true. `feature` describes what the
/// field would enable.
///
/// Use this function for a field that would change routing or access. Such a field must never be
/// accepted and then ignored.
pub(crate) fn refuse_if(is_present: bool, field: &str, feature: &str) -> Result<()> {
    ensure!(
        !is_present,
        Unsupported.at(field),
        "{feature} is not supported; remove the field"
    );
    Ok(())
}

/// Returns an `Unsupported` error for `field`, which names a federated datacenter, if `is_present`
/// is true. The error tells the user to name a peer in `replacement_field` instead.
pub(crate) fn refuse_federation(
    is_present: bool,
    field: &str,
    replacement_field: &str,
) -> Result<()> {
    ensure!(
        !is_present,
        Unsupported.at(field),
        "federation is not supported; peer with that cluster, and name it in {replacement_field}"
    );
    Ok(())
}

/// Takes pairs of a field's name and whether the field is set, and returns the names of the fields
/// that are set.
pub(crate) fn names_of_set_fields<const N: usize>(
    fields: [(&'static str, bool); N],
) -> Vec<&'static str> {
    fields
        .into_iter()
        .filter_map(|(name, is_present)| is_present.then_some(name))
        .collect()
}
