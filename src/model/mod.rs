//! The data model: names, identities, catalog records and config entries.
//!
//! Names and config entries are validated when they are created. Catalog records and config entries
//! serialize in the JSON format of Consul's HTTP API.
//!
//! - [`ServiceName`], [`Namespace`], [`Partition`] and [`PeerName`] combine into a [`ServiceKey`],
//!   which identifies a service. A [`SpiffeId`] is the identity in a certificate.
//! - An [`Instance`] is a catalog record: a [`Service`] on a [`Node`], with its [`Check`]s. A
//!   [`ServiceDefinition`] is the form in which a service is registered with an agent.
//! - A [`ConfigEntry`] holds routing or access policy, and is identified by a [`ConfigKey`].
//!   The module [`policy`] has a type for each kind of entry, which builds and reads that kind.

// `name`, `key`, `target`, `spiffe`, `sni`, `address` and `duration` are the basic value types.
// `instance`, `service`, `proxy`, `health` and `gateway` describe catalog records, and `definition`
// and `check` describe their registration with an agent. `config` holds the config entries, whose
// subsets use `filter`. `files` parses HCL and JSON into a `document`, from which entries and
// definitions are deserialized. `peering`, `traffic` and `metrics` report status.
pub(crate) mod address;
pub(crate) mod check;
pub(crate) mod config;
mod definition;
pub(crate) mod document;
mod duration;
pub(crate) mod files;
pub(crate) mod filter;
pub(crate) mod gateway;
pub(crate) mod health;
mod id_mapping;
pub(crate) mod instance;
pub(crate) mod json_diff;
mod key;
mod locality;
pub(crate) mod metrics;
pub(crate) mod name;
pub(crate) mod peering;
pub mod policy;
mod proxy;
pub(crate) mod service;
pub(crate) mod sni;
pub(crate) mod spiffe;
pub(crate) mod target;
mod target_syntax;
pub(crate) mod traffic;
pub(crate) mod tunnel;

pub use self::{
    address::HostPort,
    config::{
        ConfigEntry,
        defaults::Protocol,
        intentions::Action,
        key::{ConfigKey, ConfigKind},
    },
    definition::ServiceDefinition,
    duration::Period,
    health::{Check, Health},
    id_mapping::IdMapping,
    instance::{Instance, InstanceKey, Node},
    key::{Scope, ServiceKey},
    locality::Locality,
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain},
    proxy::{Connect, PeerMeta, Proxy, Upstream},
    service::{Service, ServiceAddress, ServiceKind, Weights},
    spiffe::SpiffeId,
};

/// Returns whether `value` equals its type's default. Used with `skip_serializing_if`, because
/// Consul omits zero values from its JSON.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Implements `PartialEq`, `Serialize` and `Deserialize` for types that are parsed from a string.
///
/// Each argument is `Type.field`, where the field's `as_str()` gives the text. Comparison and
/// serialization use that text, and deserialization uses the type's `FromStr`.
macro_rules! impl_traits_via_text {
    ($($name:ident.$field:tt),+) => {$(
        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.$field == other.$field
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.$field.as_str())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::model::name::from_text(deserializer)
            }
        }
    )+};
}

use impl_traits_via_text;
