//! Names as a program spells them. They are checked where they are used, so that making one cannot
//! fail.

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

/// A service to call, look up or be: local by default, or that of a peer or of another partition.
///
/// ```
/// use meshpact::Target;
///
/// let local = Target::from("api");
/// let imported = Target::peer("east", "api").namespace("shop");
/// let siblings = Target::from("api").partition("retail");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) name: Arc<str>,
    pub(crate) namespace: Option<Arc<str>>,
    pub(crate) peer: Option<Arc<str>>,
    pub(crate) partition: Option<Arc<str>>,
    pub(crate) hints: Hints,
}

/// What a proxy knows about how to call a service, beyond its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Hints {
    /// The gateway mode of the proxy's registration.
    pub(crate) proxy_mode: Option<GatewayMode>,
    /// That of the upstream in it.
    pub(crate) upstream_mode: Option<GatewayMode>,
    pub(crate) protocol: Option<Protocol>,
    /// The subset in a TLS server name that a gateway relays.
    pub(crate) subset: Option<SubsetName>,
}

/// The callers that an intention covers. A name of `*` means every service.
#[derive(Clone, Debug)]
pub struct Source(pub(crate) Target);

/// Who a service is exported to.
#[derive(Clone, Debug)]
pub struct Consumer(ConsumerName);

#[derive(Clone, Debug)]
enum ConsumerName {
    Peer(String),
    Partition(String),
    SamenessGroup(String),
}

impl Target {
    /// `service` as imported from the cluster that this one calls `peer`.
    pub fn peer(peer: &str, service: &str) -> Self {
        Self {
            peer: Some(peer.into()),
            ..service.into()
        }
    }

    /// The same name in `namespace` instead of `default`.
    #[must_use]
    pub fn namespace(self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self
        }
    }

    /// The same name in another `partition` of this cluster, which must export it to the caller's.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self {
            partition: Some(partition.into()),
            ..self
        }
    }

    /// Refuses a name, other than `*`, that no service in a mesh can have.
    pub(crate) fn check_mesh(&self) -> Result<()> {
        check_mesh_name(&self.name, "Target").at("Name")
    }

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
            hints: Hints::default(),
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

/// As `[partition/][namespace/]name[@peer]`.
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
            hints: Hints::default(),
        }
    }
}

impl Source {
    /// `service` in the cluster that this one calls `peer`.
    pub fn peer(peer: &str, service: &str) -> Self {
        Self(Target::peer(peer, service))
    }

    /// The same name in `namespace`, which may be `*`, instead of `default`.
    #[must_use]
    pub fn namespace(self, namespace: &str) -> Self {
        Self(self.0.namespace(namespace))
    }

    /// The same name in another `partition` of this cluster.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.partition(partition))
    }

    /// Refuses a name, other than `*`, that no caller can have.
    pub(crate) fn check_mesh(&self) -> Result<()> {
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
        // A peer's service is named by its peering alone.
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
    /// The cluster that this one calls `name`.
    pub fn peer(name: &str) -> Self {
        Self(ConsumerName::Peer(name.into()))
    }

    /// Another partition of this cluster.
    pub fn partition(name: &str) -> Self {
        Self(ConsumerName::Partition(name.into()))
    }

    /// Every member of a `sameness-group` entry, which must exist.
    pub fn sameness_group(name: &str) -> Self {
        Self(ConsumerName::SamenessGroup(name.into()))
    }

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

/// `web@west` is how a peer's service is printed, so people write it back to us.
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
        None => name.parse::<ServiceName>()?.check_mesh(),
    }
}
