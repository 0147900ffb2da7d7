//! What each route needs of a token. A rule reads a request with the same functions as its handler.

use std::sync::Arc;

use super::{
    Api, Role, certificates, config, decisions, intentions,
    party::Party,
    peering,
    registration::{Deregistration, Registration},
    request::{Content, Params},
    sessions, traffic,
};
use crate::{
    base::error::{Result, ResultExt},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Instance, Partition, Scope, Service, ServiceDefinition,
        ServiceKey, check::CheckDefinition, spiffe::Holder,
    },
    server::{
        acl::{
            Level::{self, Read, Write},
            Object, Resource, denied,
        },
        agent::OWN_SERVICE,
        kv::{Operation, Space, Verb},
    },
    telemetry::Observer,
};

pub(super) type Rule = Option<fn(&Asked<'_>) -> Result<()>>;

/// No token is looked at, and the handler has no rights.
pub(super) const ANYONE: Rule = None;
/// Any valid token. The handler leaves out each item that the token has no right to.
pub(super) const FILTERED: Rule = Some(|_| Ok(()));

pub(super) struct Asked<'a> {
    pub(super) api: &'a Api,
    pub(super) params: &'a Params,
    /// The parts of the path that the route leaves open.
    pub(super) path: Vec<&'a str>,
    pub(super) content: &'a Content,
}

impl Asked<'_> {
    fn need(&self, level: Level, object: Object<'_>) -> Result<()> {
        self.api.rights.need(level, object)
    }

    fn whole(&self, resource: Resource) -> Object<'_> {
        resource.of(self.api.partition())
    }

    fn own_node(&self, resource: Resource) -> Object<'_> {
        self.whole(resource).named(&self.api.agents.node.name)
    }

    fn last(&self) -> &str {
        self.path.last().copied().unwrap_or_default()
    }

    /// The refusal does not say whose it is.
    fn need_to_change(&self, stored: &Service) -> Result<()> {
        self.need(Write, Object::service(&stored.key()))
            .map_err(|_| denied("the token may not write that service"))
    }

    fn need_for_check(&self, owner: Option<Arc<Instance>>, node: Object<'_>) -> Result<()> {
        owner.map_or_else(|| self.need(Write, node), |owner| self.need_to_change(&owner.service))
    }

    /// An alias shows the health of what it follows. `beside` is any service of its partition and namespace.
    fn need_to_follow(&self, beside: &ServiceKey, check: &CheckDefinition) -> Result<()> {
        let CheckDefinition { alias_node, alias_service: id, .. } = check;
        if !alias_node.is_empty() {
            self.need(Read, Resource::Node.of(&beside.partition).named(alias_node))?;
        }
        if id.is_empty() {
            return Ok(());
        }
        let node = if alias_node.is_empty() { &self.api.agents.node.name } else { alias_node };
        let instance = self.api.catalog.node(&beside.partition, node).instance(&beside.namespace, id);
        // Until it is registered, its ID stands in for its name.
        let name = instance.as_ref().map_or(id.as_str(), |instance| instance.service.name.as_str());
        let followed = self.need(Read, Object::service(beside).named(name));
        followed.map_err(|_| denied("the token may not read the service that the alias follows"))
    }
}

macro_rules! for_the_partition {
    ($($rule:ident: $level:ident $resource:ident;)+) => {$(
        pub(super) fn $rule(asked: &Asked<'_>) -> Result<()> {
            asked.need($level, asked.whole(Resource::$resource))
        }
    )+};
}

for_the_partition! {
    acl_read: Read Acl;
    acl_write: Write Acl;
    mesh_read: Read Mesh;
    peering_read: Read Peering;
    peering_write: Write Peering;
}

pub(super) fn operator_read(asked: &Asked<'_>) -> Result<()> {
    asked.need(Read, Resource::Operator.of(&Partition::default()))
}

pub(super) fn operator_write(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, Resource::Operator.of(&Partition::default()))
}

/// Whoever may write the default partition's ACLs can give itself any right.
pub(super) fn management(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, Resource::Acl.of(&Partition::default()))
}

pub(super) fn node_write(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, asked.whole(Resource::Node).named(asked.last()))
}

pub(super) fn agent_read(asked: &Asked<'_>) -> Result<()> {
    asked.need(Read, asked.own_node(Resource::Agent))
}

pub(super) fn metrics_read(asked: &Asked<'_>) -> Result<()> {
    need_for_process(asked, Read)
}

pub(super) fn agent_write(asked: &Asked<'_>) -> Result<()> {
    need_for_process(asked, Write)
}

/// A server's metrics and settings concern every partition, and an agent's concern its own.
fn need_for_process(asked: &Asked<'_>, level: Level) -> Result<()> {
    let partition = match &asked.api.role {
        Role::Server(_) => &Partition::default(),
        Role::Agent(uplink) => &uplink.remote.parts.partition,
    };
    asked.need(level, Resource::Agent.of(partition).named(&asked.api.agents.node.name))
}

/// The handler leaves out the others.
pub(super) fn some_service_read(asked: &Asked<'_>) -> Result<()> {
    asked.api.rights.need_some(Read, asked.whole(Resource::Service))
}

/// Each edge takes the right to be its observer.
pub(super) fn traffic_write(asked: &Asked<'_>) -> Result<()> {
    traffic::edges(asked.content)?.iter().try_for_each(|edge| match edge.observer {
        Observer::Source => asked.need(Write, Object::service(&edge.source)),
        Observer::Destination => asked.need(Write, Object::service(&edge.destination)),
        Observer::Gateway => asked.need(Write, Resource::Mesh.of(&edge.source.partition)),
    })
}

pub(super) fn own_node_write(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, asked.own_node(Resource::Node))
}

pub(super) fn service_read(asked: &Asked<'_>) -> Result<()> {
    asked.need(Read, Object::service(&asked.params.service(asked.last())?))
}

pub(super) fn service_write(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, Object::service(&asked.params.service(asked.last())?))
}

pub(super) fn register_service(asked: &Asked<'_>) -> Result<()> {
    let definition = ServiceDefinition::from_document(&asked.content.json()?.0)?;
    let api = asked.api.clone().narrowed(definition.partition())?;
    let (service, sidecar) =
        definition.or_in_partition(api.partition()).instances(&api.agents.node, || Ok(1))?;
    let (here, own_id) = (api.own_node(), service.service.id.clone());
    for Instance { service, checks, .. } in [Some(service), sidecar].iter().flatten() {
        api.rights.need_to_register(service)?;
        let definitions = checks.iter().filter_map(|check| check.definition.as_deref());
        let mut of_others = definitions.filter(|it| it.alias_service != own_id || !it.alias_node.is_empty());
        of_others.try_for_each(|check| asked.need_to_follow(&service.key(), check))?;
        let replaced = here.instance(&service.namespace, &service.id);
        replaced.iter().try_for_each(|old| asked.need_to_change(&old.service))?;
    }
    Ok(())
}

pub(super) fn own_service_write(asked: &Asked<'_>) -> Result<()> {
    match asked.api.own_node().instance(&asked.params.namespace()?, asked.last()) {
        Some(instance) => asked.need_to_change(&instance.service),
        None => asked.api.rights.need_some(Write, asked.whole(Resource::Service)),
    }
}

pub(super) fn register_check(asked: &Asked<'_>) -> Result<()> {
    let (check, namespace): (CheckDefinition, _) =
        (asked.content.json()?.strict()?, asked.params.namespace()?);
    asked.need_to_follow(&asked.params.service(OWN_SERVICE)?, &check)?;
    match asked.api.own_node().instance(&namespace, &check.service_id) {
        Some(instance) => asked.need_to_change(&instance.service),
        None if check.service_id.is_empty() => own_node_write(asked),
        None => asked.api.rights.need_some(Write, asked.whole(Resource::Service)),
    }
}

pub(super) fn own_check_write(asked: &Asked<'_>) -> Result<()> {
    match asked.api.own_node().check(asked.last()) {
        Some((_, owner)) => asked.need_for_check(owner, asked.own_node(Resource::Node)),
        None if asked.api.rights.is_workload(asked.api.partition()) => Ok(()),
        None => own_node_write(asked),
    }
}

pub(super) fn register_in_catalog(asked: &Asked<'_>) -> Result<()> {
    let (api, request) = Registration::read(asked.api.clone(), asked.params, &asked.content.json()?)?;
    let (live, namespace) =
        (api.catalog.node(api.partition(), &request.node), request.namespace(asked.params)?);
    let node = Resource::Node.of(api.partition()).named(&request.node);
    if !live.get().is_some_and(|stored| request.leaves_alone(&api, &stored)) {
        asked.need(Write, node)?;
    }
    request.service.iter().try_for_each(|service| api.rights.need_to_register(service))?;
    let given = request.service.as_ref().map(|service| service.id.as_str());
    for id in request.all_checks().map(|check| check.service_id.as_str()).chain(given) {
        match live.instance(&namespace, id) {
            None if given == Some(id) => {}
            owner => asked.need_for_check(owner, node)?,
        }
    }
    // Reports and sessions name a check by its ID alone.
    for taken in
        request.all_checks().filter_map(|new| live.check(if new.id.is_empty() { &new.name } else { &new.id }))
    {
        asked.need_for_check(taken.1, node)?;
    }
    // A request that changes nothing would still tell whether it had guessed the node right.
    asked.need(Read, node).or_else(|error| given.map(drop).ok_or(error))
}

/// Whoever may write the node may remove anything from it.
pub(super) fn deregister_in_catalog(asked: &Asked<'_>) -> Result<()> {
    let (api, request) = Deregistration::read(asked.api.clone(), &asked.content.json()?)?;
    let (live, namespace) =
        (api.catalog.node(api.partition(), &request.node), request.namespace(asked.params)?);
    let owner = match (&request.service_id, &request.check_id) {
        (Some(id), _) => live.instance(&namespace, id),
        (None, id) => id.as_ref().and_then(|id| live.check(id)?.1),
    };
    match owner {
        Some(owner) if asked.need_to_change(&owner.service).is_ok() => Ok(()),
        _ => asked.need(Write, Resource::Node.of(api.partition()).named(&request.node)),
    }
}

pub(super) fn authorize(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, Object::service(&decisions::question(asked.params, &asked.content.json()?)?.0))
}

pub(super) fn sign(asked: &Asked<'_>) -> Result<()> {
    let (id, _) = certificates::signing_request(&asked.content.json()?)?;
    match id.holder() {
        Holder::Service(namespace, name) => {
            let service = Scope::new(id.partition().clone(), None).service(namespace.clone(), name.clone());
            asked.need(Write, Object::service(&service))
        }
        _ => asked.need(Write, Resource::Mesh.of(id.partition())),
    }
}

/// A workload cannot verify its callers without them.
pub(super) fn bundles_read(asked: &Asked<'_>) -> Result<()> {
    if asked.api.rights.is_workload(asked.api.partition()) { Ok(()) } else { peering_read(asked) }
}

pub(super) fn peering_create(asked: &Asked<'_>) -> Result<()> {
    asked.need(
        Write,
        Resource::Peering.of(peering::placed(asked.api.clone(), &asked.content.json()?)?.partition()),
    )
}

pub(super) fn entry_read(asked: &Asked<'_>) -> Result<()> {
    need_to_see(asked, &entry_in_path(asked)?)
}

pub(super) fn entry_delete(asked: &Asked<'_>) -> Result<()> {
    asked.need(Write, Object::entry(&entry_in_path(asked)?))
}

pub(super) fn entry_write(asked: &Asked<'_>) -> Result<()> {
    need_to_write(asked, ConfigEntry::from_document(&asked.content.json()?.0)?.key())
}

pub(super) fn entries_write(asked: &Asked<'_>) -> Result<()> {
    config::changes(&asked.content.json()?)?.iter().try_for_each(|change| need_to_write(asked, &change.key))
}

fn entry_in_path(asked: &Asked<'_>) -> Result<ConfigKey> {
    let kind = asked.path.first().copied().unwrap_or_default();
    Ok(config::key(kind, asked.last(), asked.params)?.in_partition(asked.api.partition()))
}

fn need_to_see(asked: &Asked<'_>, key: &ConfigKey) -> Result<()> {
    if asked.api.rights.see_entry(key) { Ok(()) } else { asked.need(Read, Object::entry(key)) }
}

/// An entry that names no partition goes into that of the request.
fn need_to_write(asked: &Asked<'_>, key: &ConfigKey) -> Result<()> {
    let api = asked.api.clone().narrowed(key.partition())?;
    asked.need(Write, Object::entry(&key.clone().in_partition(api.partition())))
}

fn intentions_of(asked: &Asked<'_>, party: &Party) -> Result<ConfigKey> {
    let key = ConfigKey::new(ConfigKind::ServiceIntentions, &party.name.to_string())?;
    Ok(key.in_namespace(&party.namespace.to_string())?.in_partition(asked.api.partition()))
}

pub(super) fn intention_create(asked: &Asked<'_>) -> Result<()> {
    let intention = intentions::read_body(asked.params, &asked.content.json()?)?;
    asked.need(Write, Object::entry(&intention.split(asked.api.partition())?.0))
}

/// One that is asked for by ID is looked for among those that the token may read.
pub(super) fn intention_read(asked: &Asked<'_>) -> Result<()> {
    match asked.last() {
        "exact" => need_to_see(asked, &intentions_of(asked, &Party::of(asked.params, "destination")?)?),
        _ => asked.api.rights.need_some(Read, asked.whole(Resource::Intentions)),
    }
}

/// What an ID leads to can change, so the handler asks again about the entry that it edits.
pub(super) fn intention_write(asked: &Asked<'_>) -> Result<()> {
    match asked.last() {
        "exact" => {
            asked.need(Write, Object::entry(&intentions_of(asked, &Party::of(asked.params, "destination")?)?))
        }
        _ => asked.api.rights.need_some(Write, asked.whole(Resource::Intentions)),
    }
}

/// The matches for a destination are never filtered: a proxy that missed a deny would let the call in.
pub(super) fn intention_match(asked: &Asked<'_>) -> Result<()> {
    asked.params.required("name")?;
    asked.params.all("name").try_for_each(|name| {
        asked.need(Read, Object::entry(&intentions_of(asked, &Party::parse(name).at("name")?)?))
    })
}

pub(super) fn intention_check(asked: &Asked<'_>) -> Result<()> {
    let destination = Party::of(asked.params, "destination")?.key(asked.api.partition()).at("destination")?;
    asked.need(Read, Object::service(&destination))
}

/// Listings are filtered.
pub(super) fn key_read(asked: &Asked<'_>) -> Result<()> {
    let is_listing = asked.params.has("recurse") || asked.params.has("keys");
    if is_listing { Ok(()) } else { asked.need(Read, keys(&asked.params.space()?).named(asked.last())) }
}

pub(super) fn key_write(asked: &Asked<'_>) -> Result<()> {
    let space = asked.params.space()?;
    asked.need(Write, keys(&space).named(asked.last()))?;
    if asked.params.has("recurse") { asked.need(Write, keys(&space).under(asked.last())) } else { Ok(()) }
}

/// For each operation of a transaction, which fails by itself.
pub(super) fn operation(api: &Api, space: &Space, Operation { verb, key, .. }: &Operation) -> Result<()> {
    match verb {
        Verb::GetTree => api.rights.need_some(Read, keys(space)),
        Verb::Get | Verb::CheckIndex | Verb::CheckSession => api.rights.need(Read, keys(space).named(key)),
        Verb::DeleteTree => {
            api.rights.need(Write, keys(space).named(key)).and(api.rights.need(Write, keys(space).under(key)))
        }
        _ => api.rights.need(Write, keys(space).named(key)),
    }
}

pub(super) fn keys(space: &Space) -> Object<'_> {
    Resource::Key.of(&space.partition).within(space.namespace.as_str())
}

pub(super) fn sessions_in(space: &Space) -> Object<'_> {
    Resource::Session.of(&space.partition).within(space.namespace.as_str())
}

pub(super) fn session_create(asked: &Asked<'_>) -> Result<()> {
    let node = sessions::Wanted::read(asked.params, asked.content)?.node;
    asked.need(Write, sessions_in(&asked.params.space()?).named(&node))
}

pub(super) fn session_write(asked: &Asked<'_>) -> Result<()> {
    let space = asked.params.space()?;
    match asked.api.server()?.kv.table.session(&space, asked.last()) {
        Some(session) => asked.need(Write, sessions_in(&space).named(&session.node)),
        None => asked.api.rights.need_some(Write, sessions_in(&space)),
    }
}
