//! Names, identities, catalog records and config entries.
//!
//! Each is validated when it is made, and reads and writes as Consul's JSON.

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
pub(crate) mod instance;
mod key;
pub(crate) mod metrics;
pub(crate) mod name;
pub(crate) mod peering;
mod proxy;
mod service;
pub(crate) mod sni;
pub(crate) mod spiffe;
pub(crate) mod target;
pub(crate) mod traffic;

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
    instance::{Instance, InstanceKey, Node},
    key::{Scope, ServiceKey},
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain},
    proxy::{Connect, PeerMeta, Proxy, Upstream},
    service::{Service, ServiceAddress, ServiceKind, Weights},
    spiffe::SpiffeId,
};

/// For `skip_serializing_if`: Consul leaves zero values out.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Compares, writes and reads a parsed value as the text in one of its fields.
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
