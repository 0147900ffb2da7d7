//! Where a service lives.

use std::fmt;

use super::name::{Namespace, Partition, PeerName, ServiceName};

/// One catalog: a partition's own services, or those that it imports from one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Scope {
    /// The local partition.
    pub partition: Partition,
    /// The peer that the services come from, or `None` for local ones.
    pub peer: Option<PeerName>,
}

/// A service's full name. An import never has the key of a local service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct ServiceKey {
    /// The local partition. For an import, the one that holds the peering.
    pub partition: Partition,
    /// The peer that it belongs to, or `None` for a local service.
    pub peer: Option<PeerName>,
    /// Its namespace.
    pub namespace: Namespace,
    /// Its name.
    pub name: ServiceName,
}

impl Scope {
    /// The catalog of `partition`, or of what it imports from `peer`.
    pub fn new(partition: Partition, peer: Option<PeerName>) -> Self {
        Self { partition, peer }
    }

    /// The key of a service in this catalog.
    pub fn service(&self, namespace: Namespace, name: ServiceName) -> ServiceKey {
        ServiceKey {
            partition: self.partition.clone(),
            peer: self.peer.clone(),
            namespace,
            name,
        }
    }
}

impl ServiceKey {
    /// A local service in the default partition and namespace.
    pub fn new(name: ServiceName) -> Self {
        Scope::default().service(Namespace::default(), name)
    }

    /// The catalog that the service is in.
    pub fn scope(&self) -> Scope {
        Scope::new(self.partition.clone(), self.peer.clone())
    }

    /// Another service in the same namespace.
    pub(crate) fn sibling(&self, name: ServiceName) -> Self {
        Self {
            name,
            ..self.clone()
        }
    }

    pub(crate) fn folded(&self) -> Self {
        self.sibling(self.name.folded())
    }

    /// Whether a peer means this service by `listed`, which is `name` or `partition/namespace/name`.
    pub(crate) fn is_listed_as(&self, listed: &str) -> bool {
        let mut parts = listed.rsplit('/');
        parts
            .next()
            .is_some_and(|name| name.eq_ignore_ascii_case(self.name.as_str()))
            && self.namespace == parts.next().unwrap_or("default")
    }

    /// As Consul spells it: the bare name, or `partition/namespace/name` outside the default namespace.
    pub(crate) fn qualified_name(&self) -> String {
        if self.namespace.is_default() {
            self.name.to_string()
        } else {
            format!("{}/{}/{}", self.partition, self.namespace, self.name)
        }
    }
}

/// `web`, `shop/web`, `retail/shop/web` or `web@east`: defaults are left out.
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
