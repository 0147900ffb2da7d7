//! Combines a cluster's local services and the services imported from its peers into one catalog.

use std::sync::Arc;

use crate::{
    model::{Partition, PeerName, Scope, ServiceKey, instance::Instances},
    parts::catalog::{Catalog, Registry},
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A catalog that sends each query to `local` or to `imports`, depending on whether the query names
/// a peer.
pub(crate) struct LayeredCatalog {
    pub(crate) local: Arc<dyn Catalog>,
    pub(crate) imports: Arc<dyn Catalog>,
    /// The catalog in which the cluster's own gateway is registered, if `local` is supplied by the
    /// embedding program. Its gateways are listed together with those of `local`.
    pub(crate) built_in_gateways: Option<Arc<dyn Catalog>>,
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

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.source(service.peer.as_ref()).instances(service)
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.source(service.peer.as_ref()).mesh_instances(service)
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            let local_gateways = self.local.gateways(partition.clone()).await?;
            let Some(built_in) = &self.built_in_gateways else {
                return Ok(local_gateways);
            };
            Ok(local_gateways.combine(
                &built_in.gateways(partition).await?,
                |local_gateways, built_in| [local_gateways.as_slice(), built_in].concat(),
            ))
        })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        self.local.registry()
    }
}
