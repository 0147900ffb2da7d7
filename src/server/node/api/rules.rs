//! Defines `RouteRule`, the ACL rule that each route is declared with. This module also has the
//! rules for the routes that concern this node.
//!
//! A rule is a function that fails unless the request's token has the permissions that the route
//! needs. The `gate` middleware calls it before the handler.

use std::sync::Arc;

use super::{
    Api,
    request::{JsonBody, Params, RawBody},
};
use crate::{
    model::{Instance, Service, ServiceDefinition, ServiceKey, check::CheckDefinition},
    runtime::error::Result,
    server::node::{
        auth::{
            authorizer::{AclObject, permission_denied},
            rules::{
                Level,
                Level::{Read, Write},
                Resource,
            },
        },
        registry::SERVER_SERVICE,
    },
};

/// A route's access check, or `None` for a route that needs no token.
pub(crate) type RouteRule = Option<fn(&RuleInput<'_>) -> Result<()>>;

/// The rule for a route that needs no token. With ACLs on, the handler gets no permissions.
pub(crate) const ANYONE: RouteRule = None;

/// The rule for a route that accepts any valid token. The handler must leave out each item that the
/// token may not see.
pub(crate) const FILTERED: RouteRule = Some(|_| Ok(()));

/// The parts of a request that a rule can inspect.
pub(crate) struct RuleInput<'a> {
    pub(crate) api: &'a Api,
    pub(crate) params: &'a Params,
    /// The values of the route's path parameters, in order.
    pub(crate) path_params: Vec<&'a str>,
    pub(crate) body: &'a RawBody,
}

impl RuleInput<'_> {
    /// Fails unless the token has `level` access to `object`.
    pub(crate) fn require(&self, level: Level, object: AclObject<'_>) -> Result<()> {
        self.api.authorizer.require(level, object)
    }

    /// Returns the object that covers all of `resource` in the request's partition.
    pub(crate) fn all_in_partition(&self, resource: Resource) -> AclObject<'_> {
        resource.in_partition(self.api.partition())
    }

    /// Returns the object of type `resource` that has this node's name.
    fn own_node_object(&self, resource: Resource) -> AclObject<'_> {
        self.all_in_partition(resource)
            .named(&self.api.registries.node.name)
    }

    /// Returns the value of the route's last path parameter.
    pub(crate) fn last_path_param(&self) -> &str {
        self.path_params.last().copied().unwrap_or_default()
    }

    /// Fails unless the token may write the registered service `existing`. The error leaves out the
    /// service's name, which the token may not be allowed to read.
    pub(crate) fn require_service_write(&self, existing: &Service) -> Result<()> {
        self.require(Write, AclObject::service(&existing.key()))
            .map_err(|_| permission_denied("the token may not write that service"))
    }

    /// Fails unless the token may change a check. That takes write access to the service `owner`,
    /// or to `node` for a node check.
    pub(crate) fn require_check_write(
        &self,
        owner: Option<Arc<Instance>>,
        node: AclObject<'_>,
    ) -> Result<()> {
        owner.map_or_else(
            || self.require(Write, node),
            |owner| self.require_service_write(&owner.service),
        )
    }

    /// Fails unless the token may read the target of `check`, if that is an alias check. An alias
    /// reveals the health of its target.
    ///
    /// `scope_key` is the key of any service in the same partition and namespace as the target. Its
    /// name is ignored.
    fn require_alias_target_read(
        &self,
        scope_key: &ServiceKey,
        check: &CheckDefinition,
    ) -> Result<()> {
        let CheckDefinition {
            alias_node,
            alias_service: service_id,
            ..
        } = check;
        if !alias_node.is_empty() {
            self.require(
                Read,
                Resource::Node
                    .in_partition(&scope_key.partition)
                    .named(alias_node),
            )?;
        }
        if service_id.is_empty() {
            return Ok(());
        }
        let node = if alias_node.is_empty() {
            &self.api.registries.node.name
        } else {
            alias_node
        };
        let instance = self
            .api
            .catalog
            .node(&scope_key.partition, node)
            .instance(&scope_key.namespace, service_id);
        // If the target is not registered yet, assume that its service name equals its ID.
        let name = instance.as_ref().map_or(service_id.as_str(), |instance| {
            instance.service.name.as_str()
        });
        let result = self.require(Read, AclObject::service(scope_key).named(name));
        result.map_err(|_| permission_denied("the token may not read the alias's target service"))
    }
}

pub(super) fn metrics_read(request: &RuleInput<'_>) -> Result<()> {
    require_process_access(request, Read)
}

pub(super) fn agent_read(request: &RuleInput<'_>) -> Result<()> {
    request.require(Read, request.own_node_object(Resource::Agent))
}

pub(super) fn agent_write(request: &RuleInput<'_>) -> Result<()> {
    require_process_access(request, Write)
}

/// Fails unless the token has `level` access to this process's metrics and settings. A server's
/// metrics and settings affect every partition, so the token needs an `agent` rule in the default
/// partition. On an agent, the token needs that rule in the agent's own partition.
fn require_process_access(request: &RuleInput<'_>, level: Level) -> Result<()> {
    let partition = &request.api.role.home_partition();
    request.require(
        level,
        Resource::Agent
            .in_partition(partition)
            .named(&request.api.registries.node.name),
    )
}

pub(super) fn own_node_read(request: &RuleInput<'_>) -> Result<()> {
    request.require(Read, request.own_node_object(Resource::Node))
}

pub(super) fn own_node_write(request: &RuleInput<'_>) -> Result<()> {
    request.require(Write, request.own_node_object(Resource::Node))
}

pub(super) fn service_read(request: &RuleInput<'_>) -> Result<()> {
    request.require(
        Read,
        AclObject::service(&request.params.service_key(request.last_path_param())?),
    )
}

/// Requires permission to register the service and its sidecar, to read the targets of their alias
/// checks, and to write any services that they replace.
pub(super) fn register_service(request: &RuleInput<'_>) -> Result<()> {
    let JsonBody(document) = request.body.json()?;
    let definition = ServiceDefinition::from_document(&document)?;
    let api = request
        .api
        .clone()
        .with_body_partition(definition.partition())?;
    // The sidecar's port does not affect permissions, so any placeholder will do.
    let (service, sidecar) = definition
        .with_default_partition(api.partition())
        .instances(&api.registries.node, || Ok(1))?;
    let node = api.own_node();
    let service_id = service.service.id.clone();
    for Instance {
        service, checks, ..
    } in [Some(service), sidecar].iter().flatten()
    {
        api.authorizer.require_can_register(service)?;
        let definitions = checks
            .iter()
            .filter_map(|check| check.definition.as_deref());
        for check in definitions {
            let aliases_this_service =
                check.alias_service == service_id && check.alias_node.is_empty();
            if !aliases_this_service {
                request.require_alias_target_read(&service.key(), check)?;
            }
        }
        if let Some(replaced) = node.instance(&service.namespace, &service.id) {
            request.require_service_write(&replaced.service)?;
        }
    }
    Ok(())
}

/// Requires write access to the service of this node that the path names. If there is no such
/// service, write access to at least one service in the partition is enough.
pub(super) fn own_service_write(request: &RuleInput<'_>) -> Result<()> {
    match request
        .api
        .own_node()
        .instance(&request.params.namespace()?, request.last_path_param())
    {
        Some(instance) => request.require_service_write(&instance.service),
        None => request
            .api
            .authorizer
            .require_any(Write, request.all_in_partition(Resource::Service)),
    }
}

/// Requires write access to the service or node that the check is for, and read access to the
/// target of an alias check.
pub(super) fn register_check(request: &RuleInput<'_>) -> Result<()> {
    let (namespace, check) = super::agent::parse_check(request.params, request.body.json()?)?;
    // Only the key's partition and namespace matter, so `SERVER_SERVICE` is just a placeholder
    // name.
    let mut placeholder = request.params.service_key(SERVER_SERVICE)?;
    placeholder.namespace = namespace.clone();
    request.require_alias_target_read(&placeholder, &check)?;
    match request
        .api
        .own_node()
        .instance(&namespace, &check.service_id)
    {
        Some(instance) => request.require_service_write(&instance.service),
        None if check.service_id.is_empty() => own_node_write(request),
        None => request
            .api
            .authorizer
            .require_any(Write, request.all_in_partition(Resource::Service)),
    }
}

/// Requires write access to the service or node that owns the check in the path. If there is no
/// such check, write access to this node or to any service is enough.
pub(super) fn own_check_write(request: &RuleInput<'_>) -> Result<()> {
    match request.api.own_node().check(request.last_path_param()) {
        Some((_, owner)) => {
            request.require_check_write(owner, request.own_node_object(Resource::Node))
        }
        None if request
            .api
            .authorizer
            .can_write_any_service(request.api.partition()) =>
        {
            Ok(())
        }
        None => own_node_write(request),
    }
}
