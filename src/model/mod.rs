//! Names, identities, catalog records and config entries.
//!
//! Each is validated when it is made, and reads and writes as Consul's JSON.

pub(crate) mod address;
pub(crate) mod check;
pub(crate) mod config;
mod definition;
pub(crate) mod document;
mod duration;
pub(crate) mod instance;
pub(crate) mod key;
pub(crate) mod name;
pub(crate) mod proxy;
pub(crate) mod sni;
pub(crate) mod spiffe;
pub(crate) mod target;

pub use self::{
    address::HostPort,
    config::{Action, ConfigEntry, ConfigKey, ConfigKind, Protocol},
    definition::ServiceDefinition,
    duration::Period,
    instance::{Check, Health, Instance, InstanceKey, Node, Service, ServiceAddress, ServiceKind, Weights},
    key::{Scope, ServiceKey},
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain},
    proxy::{Connect, PeerMeta, Proxy, Upstream},
    spiffe::SpiffeId,
};

/// For `skip_serializing_if`: Consul leaves zero values out.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
