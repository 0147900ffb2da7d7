//! What one request may do and see.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    grants::{Area, Grants},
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
    lent: Option<Arc<BTreeSet<ServiceKey>>>,
    /// Who is asking, in a cluster that keeps its keys and its policy from other local users for want of ACLs.
    pub(super) local_user: Option<LocalUser>,
}

/// Something that a rule can be about. A namespace or a name of `*`, other than a key's, stands for all.
#[derive(Clone, Copy)]
pub(crate) struct Object<'a> {
    area: Area<'a>,
    name: &'a str,
    is_prefix: bool,
}

impl Resource {
    /// The resource as a whole. [`Object::named`] narrows it.
    pub(crate) fn of(self, partition: &Partition) -> Object<'_> {
        let area = Area {
            resource: self,
            partition: partition.as_str(),
            namespace: "*",
        };
        Object {
            area,
            name: "",
            is_prefix: true,
        }
    }
}

impl<'a> Object<'a> {
    pub(crate) fn within(self, namespace: &'a str) -> Self {
        Self {
            area: Area {
                namespace,
                ..self.area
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
        let all = resource.of(key.partition()).within(key.namespace());
        if key.name() == "*" {
            all
        } else {
            all.named(key.name())
        }
    }
}

impl Authorizer {
    pub(crate) const UNLIMITED: Self = Self {
        grants: None,
        lent: None,
        local_user: None,
    };

    /// The rights in a durable cluster without ACLs, until [`used_by`](Self::used_by) says who is asking.
    pub(crate) const OWNER_ONLY: Self = Self {
        grants: None,
        lent: None,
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

    pub(crate) fn used_by(self, user: LocalUser) -> Self {
        Self {
            local_user: self.local_user.map(|_| user),
            ..self
        }
    }

    /// Guards what hands out keys or changes who has access, where no ACLs do.
    pub(crate) fn need_owner(&self) -> Result<()> {
        if self.local_user == Some(LocalUser::Other) {
            return Err(denied(
                "without ACLs, only root and the user that the server or agent runs as may have keys or change who \
                 has access, and only on Linux can it tell who is calling; start the server with --acl, or let every \
                 local user do everything with --insecure-without-acl",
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
            .map(|grants| &grants.home)
            .filter(|home| *home != partition && self.is_workload(home))
    }

    pub(crate) fn with_lent(self, services: Arc<BTreeSet<ServiceKey>>) -> Self {
        Self {
            lent: Some(services).filter(|services| !services.is_empty()),
            ..self
        }
    }

    /// The same for all who may do and see the same.
    pub(crate) fn fingerprint(&self) -> String {
        let lent = self
            .lent
            .as_ref()
            .map(|lent| Secret::new(format!("{lent:?}")).digest())
            .unwrap_or_default();
        format!(
            "{}{}",
            self.grants
                .as_ref()
                .map_or("", |grants| &grants.fingerprint),
            lent.expose()
        )
    }

    pub(crate) fn allow(&self, level: Level, object: Object<'_>) -> bool {
        let Some(grants) = &self.grants else {
            return true;
        };
        let Object {
            area,
            name,
            is_prefix,
        } = object;
        match area.resource {
            Resource::Mesh | Resource::Peering => {
                let as_operator = || {
                    grants.decide(
                        Area {
                            resource: Resource::Operator,
                            ..area
                        },
                        "",
                        level,
                    )
                };
                grants
                    .decide(area, "", level)
                    .or_else(as_operator)
                    .unwrap_or(false)
            }
            Resource::Acl | Resource::Operator => grants.decide(area, "", level).unwrap_or(false),
            _ if is_prefix => grants.all(area, name, level),
            _ => grants.decide(area, name, level).unwrap_or(false),
        }
    }

    /// Whether `level` is allowed on some part of `object`.
    pub(super) fn allow_some(&self, level: Level, object: Object<'_>) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.any(object.area, level))
    }

    pub(crate) fn need(&self, level: Level, object: Object<'_>) -> Result<()> {
        if self.allow(level, object) {
            Ok(())
        } else {
            Err(self.refusal(level, object))
        }
    }

    pub(crate) fn need_some(&self, level: Level, object: Object<'_>) -> Result<()> {
        let lacking = || {
            denied(format_args!(
                "the token has {}:{level} on nothing",
                object.area.resource
            ))
        };
        if self.allow_some(level, object) {
            Ok(())
        } else {
            Err(lacking())
        }
    }

    pub(crate) fn are_unlimited(&self) -> bool {
        self.grants.is_none()
    }

    pub(crate) fn are_none(&self) -> bool {
        self.grants.as_ref().is_some_and(|grants| grants.is_empty())
    }

    pub(crate) fn write_anything(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| grants.writes_anything())
    }

    /// Whether it may run as some service of `partition`.
    pub(crate) fn is_workload(&self, partition: &Partition) -> bool {
        self.allow_some(Write, Resource::Service.of(partition))
    }

    pub(crate) fn is_workload_at_home(&self) -> bool {
        self.grants
            .as_ref()
            .is_none_or(|grants| self.is_workload(&grants.home))
    }

    /// A proxy takes the calls of its destination, and a gateway those of everyone.
    pub(crate) fn need_to_register(&self, service: &Service) -> Result<()> {
        self.need_owner_for(service)?;
        let key = service.key();
        self.need(Write, Object::service(&key))?;
        if let Some(destination) = service
            .proxy
            .as_ref()
            .and_then(|it| it.destination_service_name.clone())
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
        let owns_node = self.allow(Write, Resource::Node.of(partition).named(node));
        let checked = |writer: &mut Writer<'_>| {
            let value = plan(writer)?;
            if self.need_owner().is_err() {
                catalog
                    .overwritten(writer)?
                    .0
                    .iter()
                    .try_for_each(|service| self.need_owner_for(service))?;
            }
            let (services, node_checks) = if owns_node {
                Default::default()
            } else {
                catalog.overwritten(writer)?
            };
            let own = !node_checks
                && services
                    .iter()
                    .all(|it| self.allow(Write, Object::service(&it.key())));
            if own {
                Ok(value)
            } else {
                Err(denied("this would change another's registration"))
            }
        };
        catalog.replica.write(checked).await
    }

    /// A peer's names mean nothing to local rules, so imports are for workloads and for those who read all.
    pub(crate) fn see_service(&self, key: &ServiceKey) -> bool {
        match key.peer {
            Some(_) => {
                self.is_workload(&key.partition)
                    || self.allow(Read, Resource::Service.of(&key.partition).within("default"))
            }
            None => self.allow(Read, Object::service(key)) || self.is_lent(key),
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
        let leads_to_lent = self.is_lent(&instance.mesh_service().unwrap_or_else(|| key.clone()))
            || (instance.service.kind == ServiceKind::MeshGateway
                && key.peer.is_none()
                && self.lent.is_some());
        (sees_node && self.see_service(&key)) || leads_to_lent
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
        let is_lent = |lent: &Arc<BTreeSet<ServiceKey>>| {
            lent.iter().any(|it| {
                it.namespace == key.namespace() && it.name.as_str().eq_ignore_ascii_case(key.name())
            })
        };
        self.allow(Read, object)
            || match object.area.resource {
                Resource::Mesh => self.is_workload(key.partition()) || self.lent.is_some(),
                Resource::Intentions => object.is_prefix && self.allow_some(Read, object),
                _ => self.lent.as_ref().is_some_and(is_lent),
            }
    }

    /// The token's partition, if it sees the entry at `key` only because something there is exported to it.
    pub(crate) fn sees_only_as_guest(&self, key: &ConfigKey) -> Option<&Partition> {
        let sees_all = self.allow(Read, Object::entry(key)) || self.is_workload(key.partition());
        self.guest_from(key.partition()).filter(|_| !sees_all)
    }

    fn is_lent(&self, key: &ServiceKey) -> bool {
        self.lent
            .as_ref()
            .is_some_and(|lent| lent.contains(&key.folded()))
    }

    fn refusal(
        &self,
        level: Level,
        Object {
            area,
            name,
            is_prefix,
        }: Object<'_>,
    ) -> Error {
        let what = match area.resource {
            Resource::Acl | Resource::Mesh | Resource::Operator | Resource::Peering => {
                String::new()
            }
            _ if is_prefix => format!(" on all under {}", Quoted(name)),
            _ => format!(" on {}", Quoted(name)),
        };
        let home = self
            .grants
            .as_ref()
            .map(|grants| &grants.home)
            .filter(|home| **home != area.partition);
        let place =
            home.map(|home| format!(" in the partition {}; it belongs to {home}", area.partition));
        denied(format_args!(
            "the token lacks {}:{level}{what}{}",
            area.resource,
            place.unwrap_or_default()
        ))
    }
}

/// Consul's clients look for the first two words.
pub(crate) fn denied(why: impl std::fmt::Display) -> Error {
    error!(Denied, "Permission denied: {why}")
}
