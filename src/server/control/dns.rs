//! The [`DnsSource`] of a server, which answers from the cluster's own catalog.

use std::sync::Arc;

use super::{acl::Acls, inventory::Inventories};
use crate::{
    cluster::Cluster,
    model::{Datacenter, Node, Partition, Scope, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result, ready},
    server::node::{auth::authorizer::Authorizer, dns::source::DnsSource},
};

/// Looks up nodes and instances in `cluster` for DNS queries.
pub(crate) struct ClusterDnsSource {
    pub(crate) cluster: Cluster,
    /// `None` if ACLs are off, in which case DNS may see everything.
    pub(crate) acls: Option<Arc<Acls>>,
    /// Lists the nodes of the host program's own `Catalog`. A node that is not in the built-in
    /// catalog is looked up here. `None` if the built-in catalog holds every node.
    pub(crate) inventories: Option<Arc<Inventories>>,
}

impl DnsSource for ClusterDnsSource {
    fn datacenter(&self) -> &Datacenter {
        self.cluster.datacenter()
    }

    fn dns_authorizer(&self) -> BoxFuture<'_, Result<Authorizer>> {
        ready(
            self.acls
                .as_ref()
                .map_or(Ok(Authorizer::ALLOW_ALL), |acls| acls.dns_authorizer()),
        )
    }

    fn node<'a>(
        &'a self,
        partition: &'a Partition,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<Node>>>> {
        Box::pin(async move {
            let catalog = &self.cluster.inner.stored.catalog;
            match (catalog.node(partition, name).get(), &self.inventories) {
                (None, Some(inventories)) => {
                    let scope = Scope::new(partition.clone(), None);
                    if !self.dns_authorizer().await?.can_see_any_of(&scope) {
                        return Ok(None);
                    }
                    let nodes = inventories.get(scope).await?.nodes_by_name();
                    Ok(nodes
                        .get(&name.to_ascii_lowercase())
                        .map(|view| view.node.clone()))
                }
                (registered, _) => Ok(registered),
            }
        })
    }

    fn instances(
        &self,
        service: ServiceKey,
        mesh_only: bool,
    ) -> BoxFuture<'_, Result<Arc<Instances>>> {
        let catalog = self.cluster.catalog_part();
        let watch = if mesh_only {
            catalog.mesh_instances(service)
        } else {
            catalog.instances(service)
        };
        Box::pin(async move { Ok(watch.await?.get()) })
    }
}
