//! Combines a cluster's local services and the services imported from its peers into one catalog.

use std::sync::Arc;

use crate::{
    model::{Partition, PeerName, Scope, ServiceKey, instance::Instances},
    parts::catalog::{Catalog, Registry},
    policy::exports::view::ServiceSet,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A catalog that sends each query to `local` or to `imports`, depending on whether the query names
/// a peer.
pub(crate) struct LayeredCatalog {
    pub(crate) local: Arc<dyn Catalog>,
    pub(crate) imports: Arc<dyn Catalog>,
}

impl LayeredCatalog {
    /// Returns the catalog that holds the services of `peer`, or the local services for `None`.
    fn source(&self, peer: Option<&PeerName>) -> &dyn Catalog {
        if peer.is_some() {
            &*self.imports
        } else {
            &*self.local
        }
    }
}

impl Catalog for LayeredCatalog {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        self.source(scope.peer.as_ref()).services(scope)
    }

    fn service_set(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<ServiceSet>>> {
        self.source(scope.peer.as_ref()).service_set(scope)
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.source(service.peer.as_ref()).instances(service)
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.source(service.peer.as_ref()).mesh_instances(service)
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.local.gateways(partition)
    }

    fn registry(&self) -> Option<&dyn Registry> {
        self.local.registry()
    }
}
