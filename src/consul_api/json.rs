//! The request and response bodies that the client and the server both handle.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    model::{
        Action, ConfigEntry, ConfigKey, ConfigKind, IdMapping, Namespace, Partition, PeerName,
        Period, ServiceName, TrustDomain,
        config::{
            Opaque,
            intentions::{IntentionSource, Permission},
            is_set, refuse_if,
        },
        document::{Document, UnknownKeys},
        is_default,
        name::Pattern,
    },
    parts::identity::Rotation,
    runtime::{
        error::{Result, error},
        log,
        secret::Secret,
    },
};

/// Deserializes one item of a list, or logs it and returns `None`. One unusable item must not hide
/// the rest of the list.
pub(crate) fn read_or_skip<T: DeserializeOwned>(item: &Document) -> Option<T> {
    item.read(UnknownKeys::Ignore)
        .inspect_err(
            |error| log::limited!(warn, %error, "skipping a list item that cannot be read"),
        )
        .ok()
}

/// A single intention, as `/v1/connect/intentions` represents it outside its `service-intentions`
/// entry.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Intention {
    #[serde(rename = "ID")]
    pub(crate) id: String,
    pub(crate) description: String,
    #[serde(rename = "SourceNS")]
    pub(crate) source_namespace: Pattern<Namespace>,
    pub(crate) source_name: Option<Pattern<ServiceName>>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) source_partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) source_peer: Option<PeerName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) source_sameness_group: Option<ServiceName>,
    #[serde(rename = "DestinationNS")]
    pub(crate) destination_namespace: Pattern<Namespace>,
    pub(crate) destination_name: Option<Pattern<ServiceName>>,
    #[serde(skip_serializing)]
    pub(crate) destination_partition: Option<Partition>,
    pub(crate) source_type: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) action: Option<Action>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) permissions: Vec<Permission>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) precedence: u8,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
    /// Consul's JWT requirement. It is read only so that `check_supported` can reject it.
    #[serde(rename = "JWT", skip_serializing)]
    pub(crate) jwt: Opaque,
}

impl Intention {
    /// Fails if the intention requires a JSON web token, which meshpact cannot check.
    pub(crate) fn check_supported(&self) -> Result<()> {
        refuse_if(is_set(&self.jwt), "JWT", "checking JSON web tokens")
    }

    /// Converts the intention into the key of its `service-intentions` entry in `partition`, and
    /// the source that represents it in that entry.
    pub(crate) fn into_key_and_source(
        self,
        partition: &Partition,
    ) -> Result<(ConfigKey, IntentionSource)> {
        let missing_field = |field| error!(Invalid, "is required").at(field);
        let name = self
            .destination_name
            .ok_or_else(|| missing_field("DestinationName"))?;
        let mut key = ConfigKey::new(ConfigKind::ServiceIntentions, &name.to_string())?
            .in_partition(partition);
        key.namespace = self.destination_namespace;
        let mut source = IntentionSource::new(
            self.source_name
                .ok_or_else(|| missing_field("SourceName"))?,
        );
        source.peer = self.source_peer;
        source.sameness_group = self.source_sameness_group;
        source.partition = self
            .source_partition
            .filter(|partition| *partition != key.partition);
        source.set_namespace(self.source_namespace, &key);
        source.action = self.action;
        source.permissions = self.permissions;
        source.description = self.description;
        source.legacy_id = self.id;
        source.legacy_meta = self.meta;
        Ok((key, source))
    }
}

/// One change of `POST /v1/meshpact/config`: an entry to write, or the name of one to delete.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ConfigChangeJson {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) write: Option<ConfigEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) delete: Option<EntryName>,
    /// If set, the change applies only if this is the entry's current modify index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) if_index: Option<u64>,
}

/// Identifies a config entry to delete.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct EntryName {
    pub(crate) kind: ConfigKind,
    #[serde(default)]
    pub(crate) namespace: Pattern<Namespace>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
    pub(crate) name: String,
}

/// An item of `GET /v1/meshpact/services`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ServiceListing {
    pub(crate) namespace: Namespace,
    pub(crate) name: ServiceName,
}

/// An item of `GET /v1/meshpact/bundles`: the trust bundle of one peer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Bundle {
    pub(crate) peer_name: PeerName,
    pub(crate) trust_domain: TrustDomain,
    pub(crate) exported_partition: Partition,
    #[serde(rename = "RootPEMs")]
    pub(crate) roots: Vec<String>,
    pub(crate) over_loopback: bool,
    #[serde(rename = "IDMapping", default, skip_serializing_if = "is_default")]
    pub(crate) id_mapping: IdMapping,
}

/// The body of `POST /v1/meshpact/sign`.
#[derive(Serialize, Deserialize)]
pub(crate) struct SigningRequest {
    /// The SPIFFE ID that the certificate is requested for.
    #[serde(rename = "URI")]
    pub(crate) id: String,
    #[serde(rename = "CSR")]
    pub(crate) csr: String,
}

/// The response to `POST /v1/meshpact/sign`, and to `GET /v1/agent/connect/ca/leaf/<name>`. Only
/// the response to the `GET`, and an agent's spare certificate, include the private key.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Leaf {
    pub(crate) serial_number: String,
    #[serde(rename = "CertPEM")]
    pub(crate) chain: String,
    #[serde(rename = "PrivateKeyPEM", skip_serializing_if = "Option::is_none")]
    pub(crate) key: Option<Secret>,
    pub(crate) service: String,
    #[serde(rename = "ServiceURI")]
    pub(crate) id: String,
    pub(crate) valid_after: String,
    pub(crate) valid_before: String,
}

/// The body of `POST /v1/peering/token`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct TokenRequestJson {
    pub(crate) peer_name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) meta: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) server_external_addresses: Vec<String>,
    /// How long the token stays usable. This field is a meshpact extension, which Consul does not
    /// have.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) expires_in: Option<Period>,
}

/// The body of `POST /v1/peering/establish`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct EstablishRequestJson {
    pub(crate) peer_name: PeerName,
    pub(crate) peering_token: Secret,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) meta: BTreeMap<String, String>,
}

/// The sources of one `service-intentions` entry, collected from individual intentions.
pub(crate) type IntentionSources = Vec<Arc<IntentionSource>>;

/// The body of `POST /v1/meshpact/ca/rotate`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct RotationRequest {
    pub(crate) rotation: Rotation,
}
