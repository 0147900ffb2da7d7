//! The [`Authorizer`], which decides what one request may do and see.
//!
//! A token counts as a *workload* of a partition if it may write at least one service there. A
//! workload that reads a partition other than its own is a *guest* there, and may see the services
//! that are exported to its own partition.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    grants::{Grants, ResourceScope},
    rules::{
        Level,
        Level::{Read, Write},
        Resource,
    },
};
use crate::{
    cluster::{
        catalog::{nodes::NodeView, stored::StoredCatalog},
        store::writer::Writer,
    },
    model::{
        ConfigKey, ConfigKind, Instance, Partition, Scope, Service, ServiceKey, ServiceKind,
        SpiffeId, spiffe::Principal,
    },
    runtime::{
        error::{Error, Quoted, Result, error},
        secret::Secret,
    },
    server::node::local_user::LocalUser,
};

/// The permissions of one request. Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Authorizer {
    /// The token's merged rules. `None` if the cluster has no ACLs, in which case all is allowed.
    pub(crate) grants: Option<Arc<Grants>>,
    /// For a guest, the services that the request's partition exports to the token's partition,
    /// with their names in lowercase. `None` if there are none.
    exported_services: Option<Arc<BTreeSet<ServiceKey>>>,
    /// The local user who made the request. This is set only in a cluster that has no ACLs and is
    /// *durable*, which means that its store survives a restart. There, only the Unix user root and
    /// the user that this process runs as may get private keys or change who has access.
    pub(super) local_user: Option<LocalUser>,
}

/// The object of an access check: one name, or all names with a prefix, of one resource type.
///
/// A namespace or a name of `*` means all of them, except that `*` is an ordinary name for a KV
/// key.
#[derive(Clone, Copy)]
pub(crate) struct AclObject<'a> {
    scope: ResourceScope<'a>,
    name: &'a str,
    is_prefix: bool,
}

impl Resource {
    /// Returns the object that covers every name of this resource type, in all namespaces of
    /// `partition`. The methods of [`AclObject`] narrow it.
    pub(crate) fn in_partition(self, partition: &Partition) -> AclObject<'_> {
        let scope = ResourceScope {
            resource: self,
            partition: partition.as_str(),
            namespace: "*",
        };
        AclObject {
            scope,
            name: "",
            is_prefix: true,
        }
    }
}

impl<'a> AclObject<'a> {
    /// Narrows the object to one namespace.
    pub(crate) fn in_namespace(self, namespace: &'a str) -> Self {
        Self {
            scope: ResourceScope {
                namespace,
                ..self.scope
            },
            ..self
        }
    }

    /// Narrows the object to one name.
    pub(crate) fn named(self, name: &'a str) -> Self {
        Self {
            name,
            is_prefix: false,
            ..self
        }
    }

    /// Narrows the object to the names that start with `prefix`.
    pub(crate) fn with_prefix(self, prefix: &'a str) -> Self {
        Self {
            name: prefix,
            is_prefix: true,
            ..self
        }
    }

    pub(crate) fn service(key: &'a ServiceKey) -> Self {
        Resource::Service
            .in_partition(&key.partition)
            .in_namespace(key.namespace.as_str())
            .named(key.name.as_str())
    }

    /// Returns the object whose ACL rules control access to the config entry at `key`.
    pub(crate) fn config_entry(key: &'a ConfigKey) -> Self {
        let resource = match key.kind() {
            ConfigKind::ServiceIntentions => Resource::Intentions,
            ConfigKind::ServiceDefaults
            | ConfigKind::ServiceResolver
            | ConfigKind::ServiceRouter
            | ConfigKind::ServiceSplitter => Resource::Service,
            _ => return Resource::Mesh.in_partition(key.partition()),
        };
        let all_entries = resource
            .in_partition(key.partition())
            .in_namespace(key.namespace());
        if key.name() == "*" {
            all_entries
        } else {
            all_entries.named(key.name())
        }
    }
}

impl Authorizer {
    /// Allows everything. Used when the cluster has no ACLs, and for the node's internal writes.
    pub(crate) const ALLOW_ALL: Self = Self {
        grants: None,
        exported_services: None,
        local_user: None,
    };

    /// The authorizer for a durable cluster without ACLs. It assumes that the caller is neither
    /// root nor the user that this process runs as, until
    /// [`with_local_user`](Self::with_local_user) says who the caller is.
    pub(crate) const OWNER_ONLY: Self = Self {
        grants: None,
        exported_services: None,
        local_user: Some(LocalUser::Other),
    };

    pub(crate) fn from_grants(grants: Arc<Grants>) -> Self {
        Self {
            grants: Some(grants),
            ..Self::ALLOW_ALL
        }
    }

    /// Returns an authorizer that denies everything.
    pub(crate) fn deny_all() -> Self {
        Self::from_grants(Arc::default())
    }

    /// Records which local user made the request, if this authorizer distinguishes local users.
    pub(crate) fn with_local_user(self, user: LocalUser) -> Self {
        Self {
            local_user: self.local_user.map(|_| user),
            ..self
        }
    }

    /// Fails if this is a durable cluster without ACLs, and the caller is neither root nor the user
    /// that this process runs as. Protects the operations that return private keys or change who
    /// has access.
    pub(crate) fn require_owner(&self) -> Result<()> {
        if self.local_user == Some(LocalUser::Other) {
            return Err(permission_denied(
                "without ACLs, only root and the user that the server or agent runs as may get \
                 private keys or change who has access, and the calling user can be identified \
                 only on Linux; start the server with --acl, or let every local user do everything \
                 with --insecure-without-acl",
            ));
        }
        Ok(())
    }

    /// Applies [`require_owner`](Self::require_owner) to a change to `service`, if that is a proxy,
    /// a gateway or a Connect-native service. Such a registration affects access: it decides which
    /// local ports lead to the proxy's upstreams, and which port the service's callers connect to.
    pub(crate) fn require_owner_for(&self, service: &Service) -> Result<()> {
        if service.kind != ServiceKind::Typical || service.connect.native {
            self.require_owner()
        } else {
            Ok(())
        }
    }

    /// Returns the token's partition if the token is a *guest* in `partition`, which means that it
    /// belongs to a workload of a different partition. A guest may see the services that
    /// `partition` exports to the guest's partition.
    pub(crate) fn guest_partition(&self, partition: &Partition) -> Option<&Partition> {
        self.foreign_partition(partition)
            .filter(|token_partition| self.can_write_any_service(token_partition))
    }

    /// Returns the token's partition if that is not `partition`.
    pub(crate) fn foreign_partition(&self, partition: &Partition) -> Option<&Partition> {
        let token_partition = &self.grants.as_ref()?.token_partition;
        (token_partition != partition).then_some(token_partition)
    }

    /// Lets a guest token see `services`, which are exported to its partition. The names must be in
    /// lowercase.
    pub(crate) fn with_exported_services(self, services: Arc<BTreeSet<ServiceKey>>) -> Self {
        Self {
            exported_services: Some(services).filter(|services| !services.is_empty()),
            ..self
        }
    }

    /// Returns a string that is equal for authorizers with the same rules and the same exported
    /// services.
    pub(crate) fn fingerprint(&self) -> String {
        let exported_services = self
            .exported_services
            .as_ref()
            .map(|exported_services| Secret::new(format!("{exported_services:?}")).digest())
            .unwrap_or_default();
        format!(
            "{}{}",
            self.grants
                .as_ref()
                .map_or("", |grants| &grants.fingerprint),
            exported_services.expose()
        )
    }

    /// Returns whether the token has `level` access to `object`.
    pub(crate) fn allows(&self, level: Level, object: AclObject<'_>) -> bool {
        let Some(grants) = &self.grants else {
            return true;
        };
        let AclObject {
            scope,
            name,
            is_prefix,
        } = object;
        // Rules for `mesh`, `peering`, `acl` and `operator` name no object, so their name is empty.
        match scope.resource {
            Resource::Mesh | Resource::Peering => {
                // Without a `mesh` or `peering` rule, the `operator` rule decides.
                let operator_decision = || {
                    grants.decide(
                        ResourceScope {
                            resource: Resource::Operator,
                            ..scope
                        },
                        "",
                        level,
                    )
                };
                grants
                    .decide(scope, "", level)
                    .or_else(operator_decision)
                    .unwrap_or(false)
            }
            Resource::Acl | Resource::Operator => grants.decide(scope, "", level).unwrap_or(false),
            _ if is_prefix => grants.allows_all_under(scope, name, level),
            _ => grants.decide(scope, name, level).unwrap_or(false),
        }
    }

    /// Returns whether the token has `level` access to at least one name of the resource type of
    /// `object`, in that object's partition and namespace.
    pub(super) fn allows_any(&self, level: Level, object: AclObject<'_>) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.allows_any(object.scope, level))
    }

    /// Fails with a permission error unless the token has `level` access to `object`.
    pub(crate) fn require(&self, level: Level, object: AclObject<'_>) -> Result<()> {
        if self.allows(level, object) {
            Ok(())
        } else {
            Err(self.denial(level, object))
        }
    }

    /// Fails with a permission error unless [`allows_any`](Self::allows_any) is true.
    pub(crate) fn require_any(&self, level: Level, object: AclObject<'_>) -> Result<()> {
        let denial = || {
            permission_denied(format_args!(
                "the token does not have {}:{level} on any name",
                object.scope.resource
            ))
        };
        if self.allows_any(level, object) {
            Ok(())
        } else {
            Err(denial())
        }
    }

    /// Returns whether no ACL rules apply, because the cluster has no ACLs.
    pub(crate) fn acls_disabled(&self) -> bool {
        self.grants.is_none()
    }

    /// Returns whether ACLs apply and the token has no rules at all.
    pub(crate) fn denies_all(&self) -> bool {
        self.grants.as_ref().is_some_and(|grants| grants.is_empty())
    }

    pub(crate) fn can_write_anything(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.writes_anything())
    }

    /// Returns whether the token may act as a service of `partition`, which takes `service:write`
    /// on at least one service.
    pub(crate) fn can_write_any_service(&self, partition: &Partition) -> bool {
        self.allows_any(Write, Resource::Service.in_partition(partition))
    }

    /// Returns whether the token may act as a service of its own partition.
    fn is_workload_in_token_partition(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| self.can_write_any_service(&grants.token_partition))
    }

    /// Fails unless the token may register `service`.
    ///
    /// A proxy receives the traffic of its destination service, so it also needs write access to
    /// that service. A mesh gateway receives the traffic of every service, so it needs
    /// `mesh:write`.
    pub(crate) fn require_can_register(&self, service: &Service) -> Result<()> {
        self.require_owner_for(service)?;
        let key = service.key();
        self.require(Write, AclObject::service(&key))?;
        if let Some(destination) = service
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.destination_service_name.clone())
        {
            self.require(Write, AclObject::service(&key.with_name(destination)))?;
        }
        match service.kind {
            ServiceKind::MeshGateway => {
                self.require(Write, Resource::Mesh.in_partition(&service.partition))
            }
            _ => Ok(()),
        }
    }

    /// Commits `plan`, which changes the catalog records of one node, provided that the token may
    /// change every record that the plan overwrites.
    ///
    /// The HTTP route's own access check saw the catalog as it was when the request arrived.
    /// Checking again inside the transaction keeps the request from overwriting a service or check
    /// that was registered since. `plan` is the function that adds the writes to the transaction.
    pub(crate) async fn write_on_node<T: Send>(
        &self,
        catalog: &StoredCatalog,
        (partition, node): (&Partition, &str),
        plan: impl Fn(&mut Writer<'_>) -> Result<T> + Sync,
    ) -> Result<T> {
        let may_write_node = self.allows(Write, Resource::Node.in_partition(partition).named(node));
        let authorized_plan = |writer: &mut Writer<'_>| {
            let value = plan(writer)?;
            if self.require_owner().is_err() {
                let (services, _) = catalog.overwritten(writer)?;
                for service in &services {
                    self.require_owner_for(service)?;
                }
            }
            if !may_write_node {
                let (services, changes_node_checks) = catalog.overwritten(writer)?;
                let may_write =
                    |service: &Service| self.allows(Write, AclObject::service(&service.key()));
                if changes_node_checks || !services.iter().all(may_write) {
                    return Err(permission_denied(
                        "this would change a registration that the token may not write",
                    ));
                }
            }
            Ok(value)
        };
        catalog.replica.write(authorized_plan).await
    }

    /// Returns whether the token may see the service at `key`.
    ///
    /// Local rules do not apply to the names of a peer's services. An imported service is therefore
    /// visible to any workload of the partition, and to tokens that may read all services.
    pub(crate) fn can_see_service(&self, key: &ServiceKey) -> bool {
        match key.peer {
            Some(_) => self.can_see_imports(&key.partition),
            None => self.allows(Read, AclObject::service(key)) || self.is_exported(key),
        }
    }

    fn can_see_imports(&self, partition: &Partition) -> bool {
        let all_services = Resource::Service.in_partition(partition);
        self.can_write_any_service(partition)
            || self.allows(Read, all_services.in_namespace("default"))
    }

    /// Returns whether there can be a service or a node in `scope` that the token may see.
    pub(crate) fn can_see_any_of(&self, scope: &Scope) -> bool {
        let partition = &scope.partition;
        if scope.peer.is_some() {
            return self.can_see_imports(partition);
        }
        self.allows_any(Read, Resource::Service.in_partition(partition))
            || self.allows_any(Read, Resource::Node.in_partition(partition))
            || self.exported_services.is_some()
    }

    /// Returns whether the token may know that `partition` exists. A workload's token sees every
    /// partition, because a gateway must know where to look for the services that are exported to its
    /// own partition.
    pub(crate) fn can_see_partition(&self, partition: &Partition) -> bool {
        self.is_workload_in_token_partition()
            || self.allows(Read, Resource::Mesh.in_partition(partition))
    }

    /// Fails unless the token may read the trust bundles of the peers of `partition`. That takes
    /// `peering:read` or a workload's token, because a workload needs the bundles to verify its clients.
    pub(crate) fn require_bundles_read(&self, partition: &Partition) -> Result<()> {
        if self.can_write_any_service(partition) {
            return Ok(());
        }
        self.require(Read, Resource::Peering.in_partition(partition))
    }

    /// Fails unless the token may see the entry at `key`. The error names the missing read permission.
    pub(crate) fn require_entry_read(&self, key: &ConfigKey) -> Result<()> {
        if self.can_see_config_entry(key) {
            return Ok(());
        }
        self.require(Read, AclObject::config_entry(key))
    }

    /// Fails unless the token may have a certificate for `id`. That takes write access to its service,
    /// or `mesh:write` for a gateway.
    pub(crate) fn require_can_act_as(&self, id: &SpiffeId) -> Result<()> {
        match id.principal() {
            Principal::Service(namespace, name) => {
                let scope = Scope::new(id.partition().clone(), None);
                let service = scope.service(namespace.clone(), name.clone());
                self.require(Write, AclObject::service(&service))
            }
            Principal::Unresolved => Err(permission_denied(format_args!("{id} names no service"))),
            _ => self.require(Write, Resource::Mesh.in_partition(id.partition())),
        }
    }

    pub(crate) fn can_see_node(&self, partition: &Partition, name: &str) -> bool {
        self.allows(Read, Resource::Node.in_partition(partition).named(name))
    }

    /// Returns whether the token may see `instance`. That takes read access to both its service and
    /// its node. A guest may also see the instances that it needs to reach an exported service:
    /// that service's instances, its proxies, and the mesh gateways.
    pub(crate) fn can_see_instance(&self, instance: &Instance) -> bool {
        if self.grants.is_none() {
            return true;
        }
        let key = instance.service.key();
        let can_see_node = match key.peer {
            Some(_) => {
                self.can_write_any_service(&key.partition)
                    || self.allows(Read, Resource::Node.in_partition(&key.partition))
            }
            None => self.can_see_node(&key.partition, &instance.node.name),
        };
        let leads_to_exported_service = self
            .is_exported(&instance.mesh_service().unwrap_or_else(|| key.clone()))
            || (instance.service.kind == ServiceKind::MeshGateway
                && key.peer.is_none()
                && self.exported_services.is_some());
        (can_see_node && self.can_see_service(&key)) || leads_to_exported_service
    }

    /// Removes from `view` the instances that the token may not see. Returns `None` if the token
    /// may not see the node.
    pub(crate) fn filter_node_view(
        &self,
        partition: &Partition,
        mut view: NodeView,
    ) -> Option<NodeView> {
        view.instances
            .retain(|instance| self.can_see_instance(instance));
        self.can_see_node(partition, &view.node.name)
            .then_some(view)
    }

    /// Returns whether the token may see the config entry at `key`. Every workload may see the
    /// mesh-wide entries, because it needs them to route and to accept connections. `proxy-defaults` is
    /// part of every service's routing, so whoever may read a service may see it, as an agent must.
    pub(crate) fn can_see_config_entry(&self, key: &ConfigKey) -> bool {
        let object = AclObject::config_entry(key);
        let is_exported = |exported_services: &Arc<BTreeSet<ServiceKey>>| {
            exported_services.iter().any(|service| {
                service.namespace == key.namespace()
                    && service.name.as_str().eq_ignore_ascii_case(key.name())
            })
        };
        self.allows(Read, object)
            || match object.scope.resource {
                Resource::Mesh => {
                    let routes_calls = key.kind() == ConfigKind::ProxyDefaults
                        && self.allows_any(Read, Resource::Service.in_partition(key.partition()));
                    routes_calls
                        || self.can_write_any_service(key.partition())
                        || self.exported_services.is_some()
                }
                // The intentions for the destination `*` apply to every service, so read access to
                // any service's intentions is enough to see them.
                Resource::Intentions => object.is_prefix && self.allows_any(Read, object),
                _ => self.exported_services.as_ref().is_some_and(is_exported),
            }
    }

    /// Returns the token's partition if the token is a guest in the partition of `key`, and could
    /// see that config entry only because of a service that is exported to the guest.
    pub(crate) fn guest_partition_for_entry(&self, key: &ConfigKey) -> Option<&Partition> {
        let is_visible_without_exports = self.allows(Read, AclObject::config_entry(key))
            || self.can_write_any_service(key.partition());
        self.guest_partition(key.partition())
            .filter(|_| !is_visible_without_exports)
    }

    /// Returns whether the service at `key` is exported to the token's partition.
    fn is_exported(&self, key: &ServiceKey) -> bool {
        self.exported_services
            .as_ref()
            .is_some_and(|exported_services| exported_services.contains(&key.lowercased()))
    }

    /// Builds the error that says which permission the token lacks.
    fn denial(
        &self,
        level: Level,
        AclObject {
            scope,
            name,
            is_prefix,
        }: AclObject<'_>,
    ) -> Error {
        let name_note = match scope.resource {
            Resource::Acl | Resource::Mesh | Resource::Operator | Resource::Peering => {
                String::new()
            }
            _ if is_prefix => format!(" on all under {}", Quoted(name)),
            _ => format!(" on {}", Quoted(name)),
        };
        let token_partition = self
            .grants
            .as_ref()
            .map(|grants| &grants.token_partition)
            .filter(|token_partition| **token_partition != scope.partition);
        let partition_note = token_partition.map(|token_partition| {
            format!(
                " in the partition {}; the token belongs to {token_partition}",
                scope.partition
            )
        });
        permission_denied(format_args!(
            "the token lacks {}:{level}{name_note}{}",
            scope.resource,
            partition_note.unwrap_or_default()
        ))
    }
}

/// Returns the error for a denied request. Consul's clients match on "Permission denied".
pub(crate) fn permission_denied(why: impl std::fmt::Display) -> Error {
    error!(Denied, "Permission denied: {why}")
}
