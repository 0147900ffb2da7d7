//! Implements [`Catalog`] over the feed, or the catalog and health endpoints.

use std::{collections::BTreeMap, sync::Arc};

use serde::de::IgnoredAny;

use super::{RemoteBackend, consul, feed::decode, request::ApiRequest};
use crate::{
    consul_api::json,
    feed::topic::Topic,
    model::{
        Namespace, Partition, Scope, ServiceKey, ServiceKind, ServiceName, instance::Instances,
    },
    parts::{
        catalog::{Catalog, Registry},
        peerings::Peerings,
    },
    policy::exports::view::ServiceSet,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

impl Catalog for RemoteBackend {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async move {
            let services = self.service_set(scope).await?;
            Ok(services.map(|services| services.keys().cloned().collect()))
        })
    }

    fn service_set(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<ServiceSet>>> {
        Box::pin(async move {
            let topic = Topic::Services(scope.clone());
            if let Some(watch) = self.follow(topic, decode::services(scope.clone())).await? {
                return Ok(watch);
            }
            let services = self.poll_services(scope).await?;
            Ok(services.to_map(|service| (service.clone(), ())))
        })
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(self.watch_instances(Topic::Instances, "/v1/health/service", service))
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(self.watch_instances(Topic::MeshInstances, "/v1/health/connect", service))
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            if !self.0.is_meshpact {
                return self.consul_gateways(partition).await;
            }
            self.gateways_named(&partition, &["mesh-gateway".parse()?])
                .await
        })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        (!self.0.is_catalog_read_only).then_some(self)
    }
}

impl RemoteBackend {
    /// Watches the mesh gateways among the instances of the services `names`.
    pub(super) async fn gateways_named(
        &self,
        partition: &Partition,
        names: &[ServiceName],
    ) -> Result<Watch<Instances>> {
        let scope = Scope::new(partition.clone(), None);
        let mut services = Vec::new();
        for name in names {
            let service = scope.service(Namespace::default(), name.clone());
            services.push(self.instances(service).await?);
        }
        Ok(Watch::derive(services, |services| {
            let instances = services.iter().flat_map(|instances| instances.iter());
            instances
                .filter(|instance| instance.service.kind == ServiceKind::MeshGateway)
                .cloned()
                .collect()
        }))
    }

    async fn poll_services(&self, scope: Scope) -> Result<Watch<Vec<ServiceKey>>> {
        let is_meshpact = self.0.is_meshpact;
        if scope.peer.is_some() && !is_meshpact {
            return self.consul_imports(scope).await;
        }
        let request = ApiRequest::get(if is_meshpact {
            "/v1/meshpact/services"
        } else {
            "/v1/catalog/services"
        })
        .partition(&scope.partition)
        .peer(scope.peer.as_ref());
        self.watch(request, move |response| {
            if is_meshpact {
                let listed: Vec<json::ServiceListing> = response.read()?;
                return Ok(listed
                    .into_iter()
                    .map(|service| scope.service(service.namespace, service.name))
                    .collect());
            }
            // Consul's list does not give the kind of each service, so recognise sidecars by their
            // names.
            let names = response
                .read::<BTreeMap<String, IgnoredAny>>()?
                .into_keys()
                .filter_map(|name| name.parse().ok());
            let non_sidecars =
                names.filter(|name: &ServiceName| name.strip_sidecar_suffix().is_none());
            Ok(non_sidecars
                .map(|name| scope.service(Namespace::default(), name))
                .collect())
        })
        .await
    }

    /// Watches the instances of `service` through its `topic`, or else the health endpoint at `path`.
    async fn watch_instances(
        &self,
        topic: fn(ServiceKey) -> Topic,
        path: &str,
        service: ServiceKey,
    ) -> Result<Watch<Instances>> {
        if let Some(watch) = self
            .follow(topic(service.clone()), decode::instances())
            .await?
        {
            return Ok(watch);
        }
        let request = ApiRequest::get(path).service(&service);
        self.watch(request, move |response| {
            let document = response.document()?;
            let instances = document
                .items()
                .iter()
                .filter_map(consul::services::read_instance);
            // A version of Consul without peering ignores `?peer=`, and returns the local service
            // of the same name. Drop those instances.
            Ok(instances
                .filter(|instance| instance.service.peer == service.peer)
                .map(Arc::new)
                .collect())
        })
        .await
    }

    /// Watches the services that Consul has imported into `scope`. Its catalog cannot list them, but
    /// the peering's status does.
    async fn consul_imports(&self, scope: Scope) -> Result<Watch<Vec<ServiceKey>>> {
        let peerings = Peerings::list(self, scope.partition.clone()).await?;
        Ok(peerings.map(move |peerings| {
            let mut peerings = peerings.iter();
            let peering = peerings.find(|it| Some(&it.name) == scope.peer.as_ref());
            let names = peering
                .into_iter()
                .flat_map(|it| it.imported_services.iter());
            let services = names.filter_map(|name| scope.parse_qualified_name(name).ok());
            services.collect()
        }))
    }
}
