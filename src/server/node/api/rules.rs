//! The ACL rule that each route is declared with, and the rules of the routes about this node.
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
            authorizer::{Object, denied},
            rules::{
                Level,
                Level::{Read, Write},
                Resource,
            },
        },
        registry::OWN_SERVICE,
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
    pub(crate) path: Vec<&'a str>,
    pub(crate) content: &'a RawBody,
}

impl RuleInput<'_> {
    /// Fails unless the token has `level` access to `object`.
    pub(crate) fn need(&self, level: Level, object: Object<'_>) -> Result<()> {
        self.api.rights.need(level, object)
    }

    /// Returns the object that covers all of `resource` in the request's partition.
    pub(crate) fn whole(&self, resource: Resource) -> Object<'_> {
        resource.of(self.api.partition())
    }

    /// Returns the object of type `resource` that has this node's name.
    fn own_node(&self, resource: Resource) -> Object<'_> {
        self.whole(resource).named(&self.api.agents.node.name)
    }

    /// Returns the value of the route's last path parameter.
    pub(crate) fn last(&self) -> &str {
        self.path.last().copied().unwrap_or_default()
    }

    /// Fails unless the token may write the registered service `existing`. The error leaves out the
    /// service's name, which the token may not be allowed to read.
    pub(crate) fn need_to_change(&self, existing: &Service) -> Result<()> {
        self.need(Write, Object::service(&existing.key()))
            .map_err(|_| denied("the token may not write that service"))
    }

    /// Fails unless the token may change a check. That takes write access to the service `owner`,
    /// or to `node` for a node check.
    pub(crate) fn need_for_check(
        &self,
        owner: Option<Arc<Instance>>,
        node: Object<'_>,
    ) -> Result<()> {
        owner.map_or_else(
            || self.need(Write, node),
            |owner| self.need_to_change(&owner.service),
        )
    }

    /// Fails unless the token may read the target of `check`, if that is an alias check. An alias
    /// reveals the health of its target.
    ///
    /// `sibling` supplies the partition and namespace of the target. Its name is ignored.
    fn require_alias_target_read(
        &self,
        sibling: &ServiceKey,
        check: &CheckDefinition,
    ) -> Result<()> {
        let CheckDefinition {
            alias_node,
            alias_service: service_id,
            ..
        } = check;
        if !alias_node.is_empty() {
            self.need(
                Read,
                Resource::Node.of(&sibling.partition).named(alias_node),
            )?;
        }
        if service_id.is_empty() {
            return Ok(());
        }
        let node = if alias_node.is_empty() {
            &self.api.agents.node.name
        } else {
            alias_node
        };
        let instance = self
            .api
            .catalog
            .node(&sibling.partition, node)
            .instance(&sibling.namespace, service_id);
        // If the target is not registered yet, assume that its service name equals its ID.
        let name = instance.as_ref().map_or(service_id.as_str(), |instance| {
            instance.service.name.as_str()
        });
        let result = self.need(Read, Object::service(sibling).named(name));
        result.map_err(|_| denied("the token may not read the service that the alias follows"))
    }
}

pub(super) fn metrics_read(request: &RuleInput<'_>) -> Result<()> {
    require_process_access(request, Read)
}

pub(super) fn agent_read(request: &RuleInput<'_>) -> Result<()> {
    request.need(Read, request.own_node(Resource::Agent))
}

pub(super) fn agent_write(request: &RuleInput<'_>) -> Result<()> {
    require_process_access(request, Write)
}

/// Fails unless the token has `level` access to this process's metrics and settings. A server's
/// affect every partition, so the rule must be in the default partition. An agent's affect only the
/// agent's partition.
fn require_process_access(request: &RuleInput<'_>, level: Level) -> Result<()> {
    let partition = &request.api.role.home_partition();
    request.need(
        level,
        Resource::Agent
            .of(partition)
            .named(&request.api.agents.node.name),
    )
}

pub(super) fn own_node_write(request: &RuleInput<'_>) -> Result<()> {
    request.need(Write, request.own_node(Resource::Node))
}

pub(super) fn service_read(request: &RuleInput<'_>) -> Result<()> {
    request.need(
        Read,
        Object::service(&request.params.service(request.last())?),
    )
}

/// Requires permission to register the service and its sidecar, to read the targets of their alias
/// checks, and to write any services that they replace.
pub(super) fn register_service(request: &RuleInput<'_>) -> Result<()> {
    let JsonBody(document) = request.content.json()?;
    let definition = ServiceDefinition::from_document(&document)?;
    let api = request.api.clone().narrowed(definition.partition())?;
    // The sidecar's port does not affect permissions, so any placeholder will do.
    let (service, sidecar) = definition
        .or_in_partition(api.partition())
        .instances(&api.agents.node, || Ok(1))?;
    let node = api.own_node();
    let service_id = service.service.id.clone();
    for Instance {
        service, checks, ..
    } in [Some(service), sidecar].iter().flatten()
    {
        api.rights.need_to_register(service)?;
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
            request.need_to_change(&replaced.service)?;
        }
    }
    Ok(())
}

/// Requires write access to the service of this node that the path names. If there is no such
/// service, write access to any service is enough.
pub(super) fn own_service_write(request: &RuleInput<'_>) -> Result<()> {
    match request
        .api
        .own_node()
        .instance(&request.params.namespace()?, request.last())
    {
        Some(instance) => request.need_to_change(&instance.service),
        None => request
            .api
            .rights
            .need_some(Write, request.whole(Resource::Service)),
    }
}

/// Requires write access to the service or node that the check is for, and read access to the
/// target of an alias check.
pub(super) fn register_check(request: &RuleInput<'_>) -> Result<()> {
    let check: CheckDefinition = request.content.json()?.strict()?;
    let namespace = request.params.namespace()?;
    request.require_alias_target_read(&request.params.service(OWN_SERVICE)?, &check)?;
    match request
        .api
        .own_node()
        .instance(&namespace, &check.service_id)
    {
        Some(instance) => request.need_to_change(&instance.service),
        None if check.service_id.is_empty() => own_node_write(request),
        None => request
            .api
            .rights
            .need_some(Write, request.whole(Resource::Service)),
    }
}

/// Requires write access to the service or node that owns the check in the path. If there is no
/// such check, write access to this node or to any service is enough.
pub(super) fn own_check_write(request: &RuleInput<'_>) -> Result<()> {
    match request.api.own_node().check(request.last()) {
        Some((_, owner)) => request.need_for_check(owner, request.own_node(Resource::Node)),
        None if request.api.rights.is_workload(request.api.partition()) => Ok(()),
        None => own_node_write(request),
    }
}
