//! Names as a program spells them. They are checked where they are used, so that making one cannot
//! fail.

use std::sync::Arc;

use super::{
    key::{Scope, ServiceKey},
    name::{Partition, ServiceName},
};
use crate::base::error::{Quoted, Result, ResultExt, error};

/// A service to call, look up or be: local by default, or imported from a peer.
///
/// ```
/// use meshpact::Target;
///
/// let local = Target::from("api");
/// let imported = Target::peer("east", "api").namespace("shop");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub(crate) name: Arc<str>,
    pub(crate) namespace: Option<Arc<str>>,
    pub(crate) peer: Option<Arc<str>>,
}

/// The callers that an intention covers. A name of `*` means every service.
#[derive(Clone, Debug)]
pub struct Source(pub(crate) Target);

/// Who a service is exported to.
#[derive(Clone, Debug)]
pub struct Consumer {
    pub(crate) peer: String,
}

impl Target {
    /// `service` as imported from the cluster that this one calls `peer`.
    pub fn peer(peer: &str, service: &str) -> Self {
        Self { peer: Some(peer.into()), ..service.into() }
    }

    /// The same name in `namespace` instead of `default`.
    #[must_use]
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Refuses a name, other than `*`, that no service in a mesh can have.
    pub(crate) fn check_mesh(&self) -> Result<()> {
        check_mesh_name(&self.name, "Target").at("Name")
    }

    pub(crate) fn key(&self, partition: &Partition) -> Result<ServiceKey> {
        let peer = self.peer.as_deref().map(str::parse).transpose().at("Peer")?;
        let namespace = self.namespace.as_deref().map(str::parse).transpose().at("Namespace")?;
        let name = self.name.parse().at("Name")?;
        Ok(Scope::new(partition.clone(), peer).service(namespace.unwrap_or_default(), name))
    }
}

impl From<&str> for Target {
    fn from(service: &str) -> Self {
        Self { name: service.into(), namespace: None, peer: None }
    }
}

impl From<&String> for Target {
    fn from(service: &String) -> Self {
        service.as_str().into()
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

    /// Refuses a name, other than `*`, that no caller can have.
    pub(crate) fn check_mesh(&self) -> Result<()> {
        check_mesh_name(&self.0.name, "Source").at("Source.Name")
    }
}

impl From<&str> for Source {
    fn from(service: &str) -> Self {
        Self(service.into())
    }
}

impl Consumer {
    /// The cluster that this one calls `name`.
    pub fn peer(name: &str) -> Self {
        Self { peer: name.into() }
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
