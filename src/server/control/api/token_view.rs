//! A read-only copy of a server's mesh that holds only what one ACL token may read. Code that runs
//! on this copy cannot reveal more than the token could get from the other routes.

use std::sync::Arc;

use crate::{
    mesh::Mesh,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, ServiceKey, instance::Instances,
        peering::status::Peering,
    },
    parts::{
        catalog::Catalog, config::Config, exports::Exports, intentions::Intentions,
        peerings::Peerings,
    },
    policy::{exports::set::ExportSet, intentions::policy::Policy},
    runtime::{BoxFuture, error::Result, watch::Watch},
    server::node::{
        api::Api,
        auth::{
            authorizer::{AclObject, Authorizer},
            rules::{Level::Read, Resource},
        },
    },
    tls::bundle::PeerBundle,
};

type OpenWatch<'a, T> = BoxFuture<'a, Result<Watch<T>>>;

/// The parts of the restricted mesh. Their lists are not kept current, because the mesh serves only one
/// request.
struct TokenView {
    mesh: Mesh,
    authorizer: Authorizer,
}

/// Returns the request's mesh, restricted to what the request's token may read.
pub(super) fn restricted_mesh(api: &Api) -> Result<Mesh> {
    let view = Arc::new(TokenView {
        mesh: api.mesh.clone(),
        authorizer: api.authorizer.clone(),
    });
    Mesh::builder(api.mesh.datacenter().as_str())
        .partition(api.partition().as_str())
        .identity(api.mesh.identity_part().clone())
        .catalog(view.clone())
        .config(view.clone())
        .intentions(view.clone())
        .exports(view.clone())
        .peerings(view)
        .build()
}

/// Fails unless the token may see every instance that `service` could have. The result depends only
/// on the token's rules, so it does not reveal whether there are hidden instances.
pub(super) fn require_all_instances(authorizer: &Authorizer, service: &ServiceKey) -> Result<()> {
    require_service(authorizer, service)?;
    if service.peer.is_some() && authorizer.can_write_any_service(&service.partition) {
        return Ok(());
    }
    authorizer.require(Read, Resource::Node.in_partition(&service.partition))
}

/// Like [`require_all_instances`], for the sidecars of `service` that have the default name.
pub(super) fn require_all_sidecars(authorizer: &Authorizer, service: &ServiceKey) -> Result<()> {
    require_all_instances(authorizer, &service.with_name(service.name.sidecar()))
}

/// Fails unless the token may see `service`. The error names the missing permission.
pub(super) fn require_service(authorizer: &Authorizer, service: &ServiceKey) -> Result<()> {
    if authorizer.can_see_service(service) {
        return Ok(());
    }
    let object = match service.peer {
        Some(_) => Resource::Service
            .in_partition(&service.partition)
            .in_namespace("default"),
        None => AclObject::service(service),
    };
    authorizer.require(Read, object)
}

impl TokenView {
    /// Returns the `instances` that the token may see. `sees_all` says whether the token's rules
    /// cover every such instance. If they do not, an empty list would wrongly suggest that there is
    /// no instance, so the missing permission is returned instead.
    fn visible(
        &self,
        instances: &Watch<Instances>,
        sees_all: Result<()>,
    ) -> Result<Watch<Instances>> {
        let mut visible = instances.get().to_vec();
        visible.retain(|instance| self.authorizer.can_see_instance(instance));
        if visible.is_empty() {
            sees_all?;
        }
        Ok(Watch::fixed(visible))
    }

    /// Fails unless the token may read the whole entry at `key`. A workload of another partition may
    /// read only parts of some entries, which is not enough.
    fn require_entry(&self, key: &ConfigKey) -> Result<()> {
        if self.authorizer.guest_partition_for_entry(key).is_some() {
            return self.authorizer.require(Read, AclObject::config_entry(key));
        }
        self.authorizer.require_entry_read(key)
    }
}

impl Catalog for TokenView {
    fn services(&self, scope: Scope) -> OpenWatch<'_, Vec<ServiceKey>> {
        Box::pin(async move {
            let all = self.mesh.catalog_part().services(scope).await?;
            let mut services = all.get().to_vec();
            services.retain(|service| self.authorizer.can_see_service(service));
            Ok(Watch::fixed(services))
        })
    }

    fn instances(&self, service: ServiceKey) -> OpenWatch<'_, Instances> {
        Box::pin(async move {
            let sees_all = require_all_instances(&self.authorizer, &service);
            let all = self.mesh.catalog_part().instances(service).await?;
            self.visible(&all, sees_all)
        })
    }

    fn mesh_instances(&self, service: ServiceKey) -> OpenWatch<'_, Instances> {
        Box::pin(async move {
            // A peer's instances are unusable without its trust bundle. See `bundles`.
            if service.peer.is_some() {
                self.authorizer.require_bundles_read(&service.partition)?;
            }
            let sees_all = require_all_sidecars(&self.authorizer, &service);
            let all = self.mesh.catalog_part().mesh_instances(service).await?;
            self.visible(&all, sees_all)
        })
    }

    fn gateways(&self, partition: Partition) -> OpenWatch<'_, Instances> {
        Box::pin(async move {
            // Gateways register in the default namespace.
            let services = Resource::Service
                .in_partition(&partition)
                .in_namespace("default");
            let sees_all = [services, Resource::Node.in_partition(&partition)]
                .into_iter()
                .try_for_each(|object| self.authorizer.require(Read, object));
            let all = self.mesh.catalog_part().gateways(partition).await?;
            self.visible(&all, sees_all)
        })
    }
}

impl Config for TokenView {
    fn entries(&self, kind: ConfigKind, partition: Partition) -> OpenWatch<'_, Vec<ConfigEntry>> {
        Box::pin(async move {
            let all = self.mesh.config_part().entries(kind, partition).await?;
            let mut entries = all.get().to_vec();
            entries.retain(|entry| self.require_entry(entry.key()).is_ok());
            Ok(Watch::fixed(entries))
        })
    }

    fn entry(&self, key: ConfigKey) -> OpenWatch<'_, Option<ConfigEntry>> {
        Box::pin(async move {
            self.require_entry(&key)?;
            self.mesh.config_part().entry(key).await
        })
    }
}

impl Intentions for TokenView {
    fn policy(&self, destination: ServiceKey) -> OpenWatch<'_, Policy> {
        Box::pin(async move {
            let key = ConfigKey::for_service(ConfigKind::ServiceIntentions, &destination);
            self.require_entry(&key)?;
            self.mesh.intentions_part().policy(destination).await
        })
    }
}

impl Exports for TokenView {
    fn exports(&self, partition: Partition) -> OpenWatch<'_, ExportSet> {
        Box::pin(async move {
            self.require_entry(&ConfigKey::exports(&partition)?)?;
            self.mesh.exports_part().exports(partition).await
        })
    }
}

impl Peerings for TokenView {
    fn list(&self, partition: Partition) -> OpenWatch<'_, Vec<Peering>> {
        Box::pin(async move {
            let peerings = Resource::Peering.in_partition(&partition);
            self.authorizer.require(Read, peerings)?;
            self.mesh.peerings_part().list(partition).await
        })
    }

    /// Routing reads the bundles even for a call within the cluster, so a token that may not read
    /// them gets an empty list instead of an error.
    fn bundles(&self, partition: Partition) -> OpenWatch<'_, Vec<PeerBundle>> {
        Box::pin(async move {
            if self.authorizer.require_bundles_read(&partition).is_err() {
                return Ok(Watch::fixed(Vec::new()));
            }
            self.mesh.peerings_part().bundles(partition).await
        })
    }
}
