//! The types with which API users name a service, an intention's source, or an export's consumer.
//!
//! These types hold unvalidated strings, so their constructors cannot fail. The names are validated
//! when they are used.

use std::sync::Arc;

use super::{
    config::{
        defaults::{GatewayMode, Protocol},
        exports::ExportConsumer,
    },
    key::{Scope, ServiceKey},
    name::{Partition, ServiceName, SubsetName},
};
use crate::runtime::error::{Quoted, Result, ResultExt, ensure, error};

/// Names a service to connect to, to look up, or to run as.
///
/// The service is local by default. It can also be imported from a peer or belong to another
/// partition.
///
/// ```
/// use meshpact::Target;
///
/// let local = Target::from("api");
/// let imported = Target::peer("east", "api").namespace("shop");
/// let in_other_partition = Target::from("api").partition("retail");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) name: Arc<str>,
    pub(crate) namespace: Option<Arc<str>>,
    pub(crate) peer: Option<Arc<str>>,
    pub(crate) partition: Option<Arc<str>>,
    pub(crate) options: UpstreamOptions,
}

/// Settings other than the service's name that affect how a proxy connects to the service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct UpstreamOptions {
    /// The mesh gateway mode set in the proxy's registration.
    pub(crate) proxy_mode: Option<GatewayMode>,
    /// The mesh gateway mode set on the upstream in the proxy's registration.
    pub(crate) upstream_mode: Option<GatewayMode>,
    /// The protocol set on the upstream in the proxy's registration.
    pub(crate) protocol: Option<Protocol>,
    /// The connect timeout set on the upstream in the proxy's registration.
    pub(crate) connect_timeout: Option<std::time::Duration>,
    /// The limits and outlier detection set on the upstream in the proxy's registration.
    pub(crate) circuit_breaking: Option<std::sync::Arc<super::proxy::settings::CircuitBreaking>>,
    /// The subset named in the TLS server name of a connection that a gateway is relaying.
    pub(crate) subset: Option<SubsetName>,
}

/// The callers that an intention applies to. The name `*` matches every service.
#[derive(Clone, Debug)]
pub struct Source(pub(crate) Target);

/// A peer, partition or sameness group that a service is exported to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer(ConsumerName);

#[derive(Clone, Debug, PartialEq, Eq)]
enum ConsumerName {
    Peer(String),
    Partition(String),
    SamenessGroup(String),
}

impl Target {
    /// Names `service` as imported from the peer named `peer`.
    pub fn peer(peer: &str, service: &str) -> Self {
        Self {
            peer: Some(peer.into()),
            ..service.into()
        }
    }

    /// Sets the service's namespace. The default is `default`.
    #[must_use]
    pub fn namespace(self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self
        }
    }

    /// Selects another partition of this cluster. That partition must export the service to the
    /// caller's partition.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self {
            partition: Some(partition.into()),
            ..self
        }
    }

    /// Returns the service's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the service's namespace, if the target sets one.
    pub fn namespace_name(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Returns the name of the service's partition, if the target sets one.
    pub fn partition_name(&self) -> Option<&str> {
        self.partition.as_deref()
    }

    /// Returns the name of the peer that the service is imported from, or `None` for a service in
    /// this cluster.
    pub fn peer_name(&self) -> Option<&str> {
        self.peer.as_deref()
    }

    /// Refuses a name that is neither `*` nor a valid name for a mesh service.
    pub(crate) fn check_mesh_name(&self) -> Result<()> {
        check_mesh_name(&self.name, "Target").at("Name")
    }

    /// Validates the names and returns the service's key. The partition defaults to
    /// `local_partition`.
    pub(crate) fn key(&self, local_partition: &Partition) -> Result<ServiceKey> {
        let partition = self
            .partition
            .as_deref()
            .map_or(Ok(local_partition.clone()), str::parse)
            .at("Partition")?;
        ensure!(
            self.peer.is_none() || partition == *local_partition,
            Invalid.at("Partition"),
            "a peer's service is reached through the partition that holds the peering"
        );
        let peer = self
            .peer
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Peer")?;
        let namespace = self
            .namespace
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Namespace")?;
        let name = self.name.parse().at("Name")?;
        Ok(Scope::new(partition, peer).service(namespace.unwrap_or_default(), name))
    }
}

impl From<&str> for Target {
    fn from(service: &str) -> Self {
        Self {
            name: service.into(),
            namespace: None,
            peer: None,
            partition: None,
            options: UpstreamOptions::default(),
        }
    }
}

impl From<&String> for Target {
    fn from(service: &String) -> Self {
        service.as_str().into()
    }
}

impl From<String> for Target {
    fn from(service: String) -> Self {
        service.as_str().into()
    }
}

impl From<&ServiceName> for Target {
    fn from(service: &ServiceName) -> Self {
        service.as_str().into()
    }
}

/// Formats the target as `[[partition/]namespace/]name[@peer]`.
impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let partition = self
            .partition
            .as_deref()
            .filter(|partition| *partition != "default" && self.peer.is_none());
        let namespace = self.namespace.as_deref().or(partition.map(|_| "default"));
        for part in partition.into_iter().chain(namespace) {
            write!(f, "{}/", part.escape_debug())?;
        }
        write!(f, "{}", self.name.escape_debug())?;
        if let Some(peer) = &self.peer {
            write!(f, "@{}", peer.escape_debug())?;
        }
        Ok(())
    }
}

impl From<&Self> for Target {
    fn from(target: &Self) -> Self {
        target.clone()
    }
}

impl From<&ServiceKey> for Target {
    fn from(key: &ServiceKey) -> Self {
        Self {
            name: key.name.as_str().into(),
            namespace: (!key.namespace.is_default()).then(|| key.namespace.as_str().into()),
            peer: key.peer.as_ref().map(|peer| peer.as_str().into()),
            partition: Some(key.partition.as_str().into()),
            options: UpstreamOptions::default(),
        }
    }
}

impl Source {
    /// Names `service` in the peer named `peer`.
    pub fn peer(peer: &str, service: &str) -> Self {
        Self(Target::peer(peer, service))
    }

    /// Sets the callers' namespace, which may be `*`. The default is `default`.
    #[must_use]
    pub fn namespace(self, namespace: &str) -> Self {
        Self(self.0.namespace(namespace))
    }

    /// Selects callers in another partition of this cluster.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.partition(partition))
    }

    /// Refuses a name that is neither `*` nor a valid name for a mesh service.
    pub(crate) fn check_mesh_name(&self) -> Result<()> {
        check_mesh_name(&self.0.name, "Source").at("Source.Name")
    }
}

macro_rules! impl_source_from {
    ($($name:ty),+) => {$(
        impl From<$name> for Source {
            fn from(service: $name) -> Self {
                Self(service.into())
            }
        }
    )+};
}

impl_source_from!(&str, String, &String, &ServiceName);

impl From<&ServiceKey> for Source {
    fn from(key: &ServiceKey) -> Self {
        let target = Target::from(key);
        // An intention source may set a peer or a partition, but not both.
        Self(Target {
            partition: target.partition.filter(|_| key.peer.is_none()),
            ..key.into()
        })
    }
}

impl From<&Self> for Source {
    fn from(source: &Self) -> Self {
        source.clone()
    }
}

impl Consumer {
    /// Exports to the peer named `name`.
    pub fn peer(name: &str) -> Self {
        Self(ConsumerName::Peer(name.into()))
    }

    /// Exports to another partition of this cluster.
    pub fn partition(name: &str) -> Self {
        Self(ConsumerName::Partition(name.into()))
    }

    /// Exports to every member of the `sameness-group` entry `name`, which must exist.
    pub fn sameness_group(name: &str) -> Self {
        Self(ConsumerName::SamenessGroup(name.into()))
    }

    /// Returns the peer's name, if the consumer is a peer.
    pub fn peer_name(&self) -> Option<&str> {
        match &self.0 {
            ConsumerName::Peer(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the partition's name, if the consumer is a partition.
    pub fn partition_name(&self) -> Option<&str> {
        match &self.0 {
            ConsumerName::Partition(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the group's name, if the consumer is a sameness group.
    pub fn sameness_group_name(&self) -> Option<&str> {
        match &self.0 {
            ConsumerName::SamenessGroup(name) => Some(name),
            _ => None,
        }
    }

    /// Validates the name and converts the consumer to its form in an `exported-services` entry.
    pub(crate) fn parse(&self) -> Result<ExportConsumer> {
        let mut parsed = ExportConsumer::default();
        match &self.0 {
            ConsumerName::Peer(name) => parsed.peer = Some(name.parse().at("Peer")?),
            ConsumerName::Partition(name) => parsed.partition = Some(name.parse().at("Partition")?),
            ConsumerName::SamenessGroup(name) => {
                parsed.sameness_group = Some(name.parse().at("SamenessGroup")?)
            }
        }
        Ok(parsed)
    }
}

/// Refuses a name that is neither `*` nor a valid name for a mesh service.
///
/// A peer's service is displayed as `web@west`, so users are likely to pass that form back as a
/// name. The error for such a name points to the `peer` constructor of the type `type_name`.
fn check_mesh_name(name: &str, type_name: &str) -> Result<()> {
    match name.split_once('@') {
        Some((service, peer)) => Err(error!(
            Invalid,
            "{} cannot be a mesh service's name; a peer's service is {type_name}::peer({}, {})",
            Quoted(name),
            Quoted(peer),
            Quoted(service)
        )),
        None if name == "*" => Ok(()),
        None => name.parse::<ServiceName>()?.check_mesh_name(),
    }
}
