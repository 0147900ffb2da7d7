//! The keys that identify a catalog ([`Scope`]) and a service within a catalog ([`ServiceKey`]).

use std::fmt;

use super::name::{Namespace, Partition, PeerName, ServiceName};
use crate::runtime::error::{Quoted, Result, error};

/// Identifies one catalog: either a partition's local services, or the services that the partition
/// imports from one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Scope {
    /// The local partition.
    pub partition: Partition,
    /// The peer that the services are imported from, or `None` for local services.
    pub peer: Option<PeerName>,
}

/// A service's fully qualified name.
///
/// The key includes the peer, so an imported service never has the same key as a local service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct ServiceKey {
    /// The local partition. For an imported service, this is the partition that owns the peering.
    pub partition: Partition,
    /// The peer that the service is imported from, or `None` for a local service.
    pub peer: Option<PeerName>,
    /// The service's namespace.
    pub namespace: Namespace,
    /// The service's name.
    pub name: ServiceName,
}

impl Scope {
    /// Creates the scope of the services that `partition` imports from `peer`, or of the
    /// partition's local services if `peer` is `None`.
    pub fn new(partition: Partition, peer: Option<PeerName>) -> Self {
        Self { partition, peer }
    }

    /// Returns the key of a service in this catalog.
    pub fn service(&self, namespace: Namespace, name: ServiceName) -> ServiceKey {
        ServiceKey {
            partition: self.partition.clone(),
            peer: self.peer.clone(),
            namespace,
            name,
        }
    }

    /// Parses a peer's name for one of its services, `name` or `partition/namespace/name`, into a key in
    /// this catalog. The partition in the name is validated and then ignored.
    pub(crate) fn parse_qualified_name(&self, text: &str) -> Result<ServiceKey> {
        match text.splitn(4, '/').collect::<Vec<_>>()[..] {
            [name] => Ok(self.service(Namespace::default(), name.parse()?)),
            [partition, namespace, name] => {
                Partition::or_default(partition)?;
                Ok(self.service(Namespace::or_default(namespace)?, name.parse()?))
            }
            _ => Err(error!(
                Invalid,
                "{} cannot be imported, because a service's name may not contain /",
                Quoted(text)
            )),
        }
    }
}

impl ServiceKey {
    /// Creates the key of a local service in the default partition and namespace.
    pub fn new(name: ServiceName) -> Self {
        Scope::default().service(Namespace::default(), name)
    }

    /// Returns the catalog that contains the service.
    pub fn scope(&self) -> Scope {
        Scope::new(self.partition.clone(), self.peer.clone())
    }

    /// Returns the key of the service `name` in the same catalog and namespace.
    pub(crate) fn with_name(&self, name: ServiceName) -> Self {
        Self {
            name,
            ..self.clone()
        }
    }

    /// Returns the key with the service name in lower case, for case-insensitive comparison.
    pub(crate) fn lowercased(&self) -> Self {
        self.with_name(self.name.lowercased())
    }

    /// Returns whether `listed`, a service name from a peering stream, refers to this service.
    /// `listed` has the form `name` or `partition/namespace/name`, and its partition is ignored.
    pub(crate) fn is_listed_as(&self, listed: &str) -> bool {
        let mut parts = listed.rsplit('/');
        parts
            .next()
            .is_some_and(|name| name.eq_ignore_ascii_case(self.name.as_str()))
            && self.namespace == parts.next().unwrap_or("default")
    }

    /// Returns the name in Consul's format: the bare name in the default namespace, and
    /// `partition/namespace/name` in any other namespace.
    pub(crate) fn qualified_name(&self) -> String {
        if self.namespace.is_default() {
            self.name.to_string()
        } else {
            format!("{}/{}/{}", self.partition, self.namespace, self.name)
        }
    }
}

/// Formats the key as `web`, `shop/web`, `retail/shop/web` or `web@east`. The default partition is
/// omitted, and within it the default namespace is omitted too.
impl fmt::Display for ServiceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.partition.is_default() {
            write!(f, "{}/{}/", self.partition, self.namespace)?;
        } else if !self.namespace.is_default() {
            write!(f, "{}/", self.namespace)?;
        }
        write!(f, "{}", self.name)?;
        if let Some(peer) = &self.peer {
            write!(f, "@{peer}")?;
        }
        Ok(())
    }
}
