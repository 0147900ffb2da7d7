//! What a route requires of a token, and the rules of the routes about the node itself.

use std::sync::Arc;

use super::{
    Api,
    request::{Params, RawBody},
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

pub(crate) type RouteRule = Option<fn(&RuleInput<'_>) -> Result<()>>;

/// No token is looked at, and the handler has no rights.
pub(crate) const ANYONE: RouteRule = None;

/// Any valid token. The handler leaves out each item that the token has no right to.
pub(crate) const FILTERED: RouteRule = Some(|_| Ok(()));

pub(crate) struct RuleInput<'a> {
    pub(crate) api: &'a Api,
    pub(crate) params: &'a Params,
    /// The parts of the path that the route leaves open.
    pub(crate) path: Vec<&'a str>,
    pub(crate) content: &'a RawBody,
}

impl RuleInput<'_> {
    pub(crate) fn need(&self, level: Level, object: Object<'_>) -> Result<()> {
        self.api.rights.need(level, object)
    }

    pub(crate) fn whole(&self, resource: Resource) -> Object<'_> {
        resource.of(self.api.partition())
    }

    fn own_node(&self, resource: Resource) -> Object<'_> {
        self.whole(resource).named(&self.api.agents.node.name)
    }

    pub(crate) fn last(&self) -> &str {
        self.path.last().copied().unwrap_or_default()
    }

    /// The refusal does not say whose it is.
    pub(crate) fn need_to_change(&self, stored: &Service) -> Result<()> {
        self.need(Write, Object::service(&stored.key()))
            .map_err(|_| denied("the token may not write that service"))
    }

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

    /// An alias shows the health of what it follows. `beside` is any service of its partition and namespace.
    fn need_to_follow(&self, beside: &ServiceKey, check: &CheckDefinition) -> Result<()> {
        let CheckDefinition {
            alias_node,
            alias_service: id,
            ..
        } = check;
        if !alias_node.is_empty() {
            self.need(Read, Resource::Node.of(&beside.partition).named(alias_node))?;
        }
        if id.is_empty() {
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
            .node(&beside.partition, node)
            .instance(&beside.namespace, id);
        // Until it is registered, its ID stands in for its name.
        let name = instance
            .as_ref()
            .map_or(id.as_str(), |instance| instance.service.name.as_str());
        let followed = self.need(Read, Object::service(beside).named(name));
        followed.map_err(|_| denied("the token may not read the service that the alias follows"))
    }
}

pub(super) fn metrics_read(asked: &RuleInput<'_>) -> Result<()> {
    need_for_process(asked, Read)
}

pub(super) fn agent_read(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Read, asked.own_node(Resource::Agent))
}

pub(super) fn agent_write(asked: &RuleInput<'_>) -> Result<()> {
    need_for_process(asked, Write)
}

/// A server's metrics and settings concern every partition, and an agent's concern its own.
fn need_for_process(asked: &RuleInput<'_>, level: Level) -> Result<()> {
    let partition = &asked.api.role.home_partition();
    asked.need(
        level,
        Resource::Agent
            .of(partition)
            .named(&asked.api.agents.node.name),
    )
}

pub(super) fn own_node_write(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, asked.own_node(Resource::Node))
}

pub(super) fn service_read(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Read, Object::service(&asked.params.service(asked.last())?))
}

pub(super) fn register_service(asked: &RuleInput<'_>) -> Result<()> {
    let definition = ServiceDefinition::from_document(&asked.content.json()?.0)?;
    let api = asked.api.clone().narrowed(definition.partition())?;
    let (service, sidecar) = definition
        .or_in_partition(api.partition())
        .instances(&api.agents.node, || Ok(1))?;
    let (here, own_id) = (api.own_node(), service.service.id.clone());
    for Instance {
        service, checks, ..
    } in [Some(service), sidecar].iter().flatten()
    {
        api.rights.need_to_register(service)?;
        let definitions = checks
            .iter()
            .filter_map(|check| check.definition.as_deref());
        let mut of_others =
            definitions.filter(|it| it.alias_service != own_id || !it.alias_node.is_empty());
        of_others.try_for_each(|check| asked.need_to_follow(&service.key(), check))?;
        let replaced = here.instance(&service.namespace, &service.id);
        replaced
            .iter()
            .try_for_each(|old| asked.need_to_change(&old.service))?;
    }
    Ok(())
}

pub(super) fn own_service_write(asked: &RuleInput<'_>) -> Result<()> {
    match asked
        .api
        .own_node()
        .instance(&asked.params.namespace()?, asked.last())
    {
        Some(instance) => asked.need_to_change(&instance.service),
        None => asked
            .api
            .rights
            .need_some(Write, asked.whole(Resource::Service)),
    }
}

pub(super) fn register_check(asked: &RuleInput<'_>) -> Result<()> {
    let (check, namespace): (CheckDefinition, _) =
        (asked.content.json()?.strict()?, asked.params.namespace()?);
    asked.need_to_follow(&asked.params.service(OWN_SERVICE)?, &check)?;
    match asked.api.own_node().instance(&namespace, &check.service_id) {
        Some(instance) => asked.need_to_change(&instance.service),
        None if check.service_id.is_empty() => own_node_write(asked),
        None => asked
            .api
            .rights
            .need_some(Write, asked.whole(Resource::Service)),
    }
}

pub(super) fn own_check_write(asked: &RuleInput<'_>) -> Result<()> {
    match asked.api.own_node().check(asked.last()) {
        Some((_, owner)) => asked.need_for_check(owner, asked.own_node(Resource::Node)),
        None if asked.api.rights.is_workload(asked.api.partition()) => Ok(()),
        None => own_node_write(asked),
    }
}
