//! What one request may do and see.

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
    model::{ConfigKey, ConfigKind, Instance, Partition, Service, ServiceKey, ServiceKind},
    runtime::{
        error::{Error, Quoted, Result, error},
        secret::Secret,
    },
    server::node::local_user::LocalUser,
};

/// Clones are cheap.
#[derive(Clone)]
pub(crate) struct Authorizer {
    /// `None` without ACLs, when everything is allowed.
    pub(crate) grants: Option<Arc<Grants>>,
    /// What the partition being read exports to the token's own, folded.
    exported_services: Option<Arc<BTreeSet<ServiceKey>>>,
    /// Who is asking, in a cluster that keeps its keys and its policy from other local users for want of ACLs.
    pub(super) local_user: Option<LocalUser>,
}

/// Something that a rule can be about. A namespace or a name of `*`, other than a key's, stands for all.
#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    scope: ResourceScope<'a>,
    name: &'a str,
    is_prefix: bool,
}

impl Resource {
    /// The resource as a whole. [`Object::named`] narrows it.
    pub(crate) fn of(self, partition: &Partition) -> Object<'_> {
        let scope = ResourceScope {
            resource: self,
            partition: partition.as_str(),
            namespace: "*",
        };
        Object {
            scope,
            name: "",
            is_prefix: true,
        }
    }
}

impl<'a> Object<'a> {
    pub(crate) fn within(self, namespace: &'a str) -> Self {
        Self {
            scope: ResourceScope {
                namespace,
                ..self.scope
            },
            ..self
        }
    }

    pub(crate) fn named(self, name: &'a str) -> Self {
        Self {
            name,
            is_prefix: false,
            ..self
        }
    }

    pub(crate) fn under(self, prefix: &'a str) -> Self {
        Self {
            name: prefix,
            is_prefix: true,
            ..self
        }
    }

    pub(crate) fn service(key: &'a ServiceKey) -> Self {
        Resource::Service
            .of(&key.partition)
            .within(key.namespace.as_str())
            .named(key.name.as_str())
    }

    /// What guards a config entry.
    pub(crate) fn entry(key: &'a ConfigKey) -> Self {
        let resource = match key.kind() {
            ConfigKind::ServiceIntentions => Resource::Intentions,
            ConfigKind::ServiceDefaults
            | ConfigKind::ServiceResolver
            | ConfigKind::ServiceRouter
            | ConfigKind::ServiceSplitter => Resource::Service,
            _ => return Resource::Mesh.of(key.partition()),
        };
        let all_entries = resource.of(key.partition()).within(key.namespace());
        if key.name() == "*" {
            all_entries
        } else {
            all_entries.named(key.name())
        }
    }
}

impl Authorizer {
    pub(crate) const UNLIMITED: Self = Self {
        grants: None,
        exported_services: None,
        local_user: None,
    };

    /// The rights in a durable cluster without ACLs, until [`with_local_user`](Self::used_by) says who is asking.
    pub(crate) const OWNER_ONLY: Self = Self {
        grants: None,
        exported_services: None,
        local_user: Some(LocalUser::Other),
    };

    pub(crate) fn of(grants: Arc<Grants>) -> Self {
        Self {
            grants: Some(grants),
            ..Self::UNLIMITED
        }
    }

    pub(crate) fn none() -> Self {
        Self::of(Arc::default())
    }

    pub(crate) fn with_local_user(self, user: LocalUser) -> Self {
        Self {
            local_user: self.local_user.map(|_| user),
            ..self
        }
    }

    /// Guards what hands out keys or changes who has access, where no ACLs do.
    pub(crate) fn need_owner(&self) -> Result<()> {
        if self.local_user == Some(LocalUser::Other) {
            return Err(denied(
                "without ACLs, only root and the user that the server or agent runs as may have \
                 keys or change who has access, and only on Linux can it tell who is calling; start \
                 the server with --acl, or let every local user do everything with \
                 --insecure-without-acl",
            ));
        }
        Ok(())
    }

    /// [`need_owner`](Self::need_owner) for a change to `service`, if that is part of the mesh. A proxy's registration
    /// decides which ports reach its upstreams, and which port its callers reach.
    pub(crate) fn need_owner_for(&self, service: &Service) -> Result<()> {
        if service.kind != ServiceKind::Typical || service.connect.native {
            self.need_owner()
        } else {
            Ok(())
        }
    }

    /// The token's partition, if it belongs to a workload that is a guest in `partition`.
    pub(crate) fn guest_from(&self, partition: &Partition) -> Option<&Partition> {
        self.grants
            .as_ref()
            .map(|grants| &grants.token_partition)
            .filter(|token_partition| {
                *token_partition != partition && self.is_workload(token_partition)
            })
    }

    pub(crate) fn with_lent(self, services: Arc<BTreeSet<ServiceKey>>) -> Self {
        Self {
            exported_services: Some(services).filter(|services| !services.is_empty()),
            ..self
        }
    }

    /// The same for all who may do and see the same.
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

    pub(crate) fn allow(&self, level: Level, object: Object<'_>) -> bool {
        let Some(grants) = &self.grants else {
            return true;
        };
        let Object {
            scope,
            name,
            is_prefix,
        } = object;
        match scope.resource {
            Resource::Mesh | Resource::Peering => {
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

    /// Whether `level` is allowed on some part of `object`.
    pub(super) fn allows_any(&self, level: Level, object: Object<'_>) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.allows_any(object.scope, level))
    }

    pub(crate) fn need(&self, level: Level, object: Object<'_>) -> Result<()> {
        if self.allow(level, object) {
            Ok(())
        } else {
            Err(self.denial(level, object))
        }
    }

    pub(crate) fn need_some(&self, level: Level, object: Object<'_>) -> Result<()> {
        let denial = || {
            denied(format_args!(
                "the token has {}:{level} on nothing",
                object.scope.resource
            ))
        };
        if self.allows_any(level, object) {
            Ok(())
        } else {
            Err(denial())
        }
    }

    pub(crate) fn allows_all(&self) -> bool {
        self.grants.is_none()
    }

    pub(crate) fn are_none(&self) -> bool {
        self.grants.as_ref().is_some_and(|grants| grants.is_empty())
    }

    pub(crate) fn can_write_anything(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.writes_anything())
    }

    /// Whether it may run as some service of `partition`.
    pub(crate) fn is_workload(&self, partition: &Partition) -> bool {
        self.allows_any(Write, Resource::Service.of(partition))
    }

    pub(crate) fn is_workload_at_home(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| self.is_workload(&grants.token_partition))
    }

    /// A proxy takes the calls of its destination, and a gateway those of everyone.
    pub(crate) fn need_to_register(&self, service: &Service) -> Result<()> {
        self.need_owner_for(service)?;
        let key = service.key();
        self.need(Write, Object::service(&key))?;
        if let Some(destination) = service
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.destination_service_name.clone())
        {
            self.need(Write, Object::service(&key.sibling(destination)))?;
        }
        match service.kind {
            ServiceKind::MeshGateway => self.need(Write, Resource::Mesh.of(&service.partition)),
            _ => Ok(()),
        }
    }

    /// Commits `plan`, which changes one node's records. A route's rule saw the catalog as it was when the
    /// request came, so this looks again at what is replaced: nothing registered since can be taken over.
    pub(crate) async fn write_on_node<T>(
        &self,
        catalog: &StoredCatalog,
        (partition, node): (&Partition, &str),
        plan: impl Fn(&mut Writer<'_>) -> Result<T>,
    ) -> Result<T> {
        let may_write_node = self.allow(Write, Resource::Node.of(partition).named(node));
        let authorized_plan = |writer: &mut Writer<'_>| {
            let value = plan(writer)?;
            if self.need_owner().is_err() {
                let (services, _) = catalog.overwritten(writer)?;
                for service in &services {
                    self.need_owner_for(service)?;
                }
            }
            if !may_write_node {
                let (services, changes_node_checks) = catalog.overwritten(writer)?;
                let may_write =
                    |service: &Service| self.allow(Write, Object::service(&service.key()));
                if changes_node_checks || !services.iter().all(may_write) {
                    return Err(denied("this would change another's registration"));
                }
            }
            Ok(value)
        };
        catalog.replica.write(authorized_plan).await
    }

    /// A peer's names mean nothing to local rules, so imports are for workloads and for those who read all.
    pub(crate) fn see_service(&self, key: &ServiceKey) -> bool {
        match key.peer {
            Some(_) => {
                self.is_workload(&key.partition)
                    || self.allow(Read, Resource::Service.of(&key.partition).within("default"))
            }
            None => self.allow(Read, Object::service(key)) || self.is_exported(key),
        }
    }

    pub(crate) fn see_node(&self, partition: &Partition, name: &str) -> bool {
        self.allow(Read, Resource::Node.of(partition).named(name))
    }

    pub(crate) fn see_instance(&self, instance: &Instance) -> bool {
        if self.grants.is_none() {
            return true;
        }
        let key = instance.service.key();
        let sees_node = match key.peer {
            Some(_) => {
                self.is_workload(&key.partition)
                    || self.allow(Read, Resource::Node.of(&key.partition))
            }
            None => self.see_node(&key.partition, &instance.node.name),
        };
        let leads_to_exported_service = self
            .is_exported(&instance.mesh_service().unwrap_or_else(|| key.clone()))
            || (instance.service.kind == ServiceKind::MeshGateway
                && key.peer.is_none()
                && self.exported_services.is_some());
        (sees_node && self.see_service(&key)) || leads_to_exported_service
    }

    /// `view` without what may not be seen of it.
    pub(crate) fn visible(&self, partition: &Partition, mut view: NodeView) -> Option<NodeView> {
        view.instances
            .retain(|instance| self.see_instance(instance));
        self.see_node(partition, &view.node.name).then_some(view)
    }

    /// A workload sees the entries for the whole mesh, since it cannot route or accept without them.
    pub(crate) fn see_entry(&self, key: &ConfigKey) -> bool {
        let object = Object::entry(key);
        let is_exported = |exported_services: &Arc<BTreeSet<ServiceKey>>| {
            exported_services.iter().any(|service| {
                service.namespace == key.namespace()
                    && service.name.as_str().eq_ignore_ascii_case(key.name())
            })
        };
        self.allow(Read, object)
            || match object.scope.resource {
                Resource::Mesh => {
                    self.is_workload(key.partition()) || self.exported_services.is_some()
                }
                Resource::Intentions => object.is_prefix && self.allows_any(Read, object),
                _ => self.exported_services.as_ref().is_some_and(is_exported),
            }
    }

    /// The token's partition, if it sees the entry at `key` only because something there is exported to it.
    pub(crate) fn sees_only_as_guest(&self, key: &ConfigKey) -> Option<&Partition> {
        let sees_all = self.allow(Read, Object::entry(key)) || self.is_workload(key.partition());
        self.guest_from(key.partition()).filter(|_| !sees_all)
    }

    fn is_exported(&self, key: &ServiceKey) -> bool {
        self.exported_services
            .as_ref()
            .is_some_and(|exported_services| exported_services.contains(&key.folded()))
    }

    fn denial(
        &self,
        level: Level,
        Object {
            scope,
            name,
            is_prefix,
        }: Object<'_>,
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
                " in the partition {}; it belongs to {token_partition}",
                scope.partition
            )
        });
        denied(format_args!(
            "the token lacks {}:{level}{name_note}{}",
            scope.resource,
            partition_note.unwrap_or_default()
        ))
    }
}

/// Consul's clients look for the first two words.
pub(crate) fn denied(why: impl std::fmt::Display) -> Error {
    error!(Denied, "Permission denied: {why}")
}
