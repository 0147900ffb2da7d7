//! What each route needs of a token. A rule reads a request with the same functions as its handler.

use super::{
    certificates, config, decisions, intentions,
    kv::keys,
    peering,
    registration::{CatalogDeregistration, CatalogRegistration},
    service_selector::ServiceSelector,
    sessions,
    sessions::sessions_in,
    traffic,
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, spiffe::Holder,
        traffic::edge::Observer,
    },
    runtime::error::{Result, ResultExt},
    server::node::{
        api::rules::RuleInput,
        auth::{
            authorizer::Object,
            rules::{
                Level::{Read, Write},
                Resource,
            },
        },
    },
};

macro_rules! for_the_partition {
    ($($rule:ident: $level:ident $resource:ident;)+) => {$(
        pub(crate) fn $rule(asked: &RuleInput<'_>) -> Result<()> {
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

pub(super) fn operator_read(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Read, Resource::Operator.of(&Partition::default()))
}

pub(super) fn operator_write(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, Resource::Operator.of(&Partition::default()))
}

/// Whoever may write the default partition's ACLs can give itself any right.
pub(super) fn management(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, Resource::Acl.of(&Partition::default()))
}

pub(super) fn node_write(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, asked.whole(Resource::Node).named(asked.last()))
}

/// The handler leaves out the others.
pub(super) fn some_service_read(asked: &RuleInput<'_>) -> Result<()> {
    asked
        .api
        .rights
        .need_some(Read, asked.whole(Resource::Service))
}

/// Each edge takes the right to be its observer.
pub(super) fn traffic_write(asked: &RuleInput<'_>) -> Result<()> {
    traffic::edges(asked.content)?
        .iter()
        .try_for_each(|edge| match edge.observer {
            Observer::Source => asked.need(Write, Object::service(&edge.source)),
            Observer::Destination => asked.need(Write, Object::service(&edge.destination)),
            Observer::Gateway => asked.need(Write, Resource::Mesh.of(&edge.source.partition)),
        })
}

pub(super) fn service_write(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, Object::service(&asked.params.service(asked.last())?))
}

pub(super) fn register_in_catalog(asked: &RuleInput<'_>) -> Result<()> {
    let (api, request) =
        CatalogRegistration::read(asked.api.clone(), asked.params, &asked.content.json()?)?;
    let (live, namespace) = (
        api.catalog.node(api.partition(), &request.node),
        request.namespace(asked.params)?,
    );
    let node = Resource::Node.of(api.partition()).named(&request.node);
    if !live
        .get()
        .is_some_and(|stored| request.leaves_alone(&api, &stored))
    {
        asked.need(Write, node)?;
    }
    request
        .service
        .iter()
        .try_for_each(|service| api.rights.need_to_register(service))?;
    let given = request.service.as_ref().map(|service| service.id.as_str());
    for id in request
        .all_checks()
        .map(|check| check.service_id.as_str())
        .chain(given)
    {
        match live.instance(&namespace, id) {
            None if given == Some(id) => {}
            owner => asked.need_for_check(owner, node)?,
        }
    }
    // Reports and sessions name a check by its ID alone.
    for taken in request.all_checks().filter_map(|new| {
        live.check(if new.id.is_empty() {
            &new.name
        } else {
            &new.id
        })
    }) {
        asked.need_for_check(taken.1, node)?;
    }
    // A request that changes nothing would still tell whether it had guessed the node right.
    asked
        .need(Read, node)
        .or_else(|error| given.map(drop).ok_or(error))
}

/// Whoever may write the node may remove anything from it.
pub(super) fn deregister_in_catalog(asked: &RuleInput<'_>) -> Result<()> {
    let (api, request) = CatalogDeregistration::read(asked.api.clone(), &asked.content.json()?)?;
    let (live, namespace) = (
        api.catalog.node(api.partition(), &request.node),
        request.namespace(asked.params)?,
    );
    let owner = match (&request.service_id, &request.check_id) {
        (Some(id), _) => live.instance(&namespace, id),
        (None, id) => id.as_ref().and_then(|id| live.check(id)?.1),
    };
    match owner {
        Some(owner) if asked.need_to_change(&owner.service).is_ok() => Ok(()),
        _ => asked.need(
            Write,
            Resource::Node.of(api.partition()).named(&request.node),
        ),
    }
}

pub(crate) fn authorize(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(
        Write,
        Object::service(&decisions::question(asked.params, &asked.content.json()?)?.0),
    )
}

pub(super) fn sign(asked: &RuleInput<'_>) -> Result<()> {
    let (id, _) = certificates::signing_request(&asked.content.json()?)?;
    match id.holder() {
        Holder::Service(namespace, name) => {
            let service =
                Scope::new(id.partition().clone(), None).service(namespace.clone(), name.clone());
            asked.need(Write, Object::service(&service))
        }
        _ => asked.need(Write, Resource::Mesh.of(id.partition())),
    }
}

/// A workload cannot verify its callers without them.
pub(super) fn bundles_read(asked: &RuleInput<'_>) -> Result<()> {
    if asked.api.rights.is_workload(asked.api.partition()) {
        Ok(())
    } else {
        peering_read(asked)
    }
}

pub(super) fn peering_create(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(
        Write,
        Resource::Peering
            .of(peering::placed(asked.api.clone(), &asked.content.json()?)?.partition()),
    )
}

pub(super) fn entry_read(asked: &RuleInput<'_>) -> Result<()> {
    need_to_see(asked, &entry_in_path(asked)?)
}

pub(super) fn entry_delete(asked: &RuleInput<'_>) -> Result<()> {
    asked.need(Write, Object::entry(&entry_in_path(asked)?))
}

pub(super) fn entry_write(asked: &RuleInput<'_>) -> Result<()> {
    need_to_write(
        asked,
        ConfigEntry::from_document(&asked.content.json()?.0)?.key(),
    )
}

pub(super) fn entries_write(asked: &RuleInput<'_>) -> Result<()> {
    config::changes(&asked.content.json()?)?
        .iter()
        .try_for_each(|change| need_to_write(asked, &change.key))
}

fn entry_in_path(asked: &RuleInput<'_>) -> Result<ConfigKey> {
    let kind = asked.path.first().copied().unwrap_or_default();
    Ok(config::key(kind, asked.last(), asked.params)?.in_partition(asked.api.partition()))
}

fn need_to_see(asked: &RuleInput<'_>, key: &ConfigKey) -> Result<()> {
    if asked.api.rights.see_entry(key) {
        Ok(())
    } else {
        asked.need(Read, Object::entry(key))
    }
}

/// An entry that names no partition goes into that of the request.
fn need_to_write(asked: &RuleInput<'_>, key: &ConfigKey) -> Result<()> {
    let api = asked.api.clone().narrowed(key.partition())?;
    asked.need(
        Write,
        Object::entry(&key.clone().in_partition(api.partition())),
    )
}

fn intentions_of(asked: &RuleInput<'_>, party: &ServiceSelector) -> Result<ConfigKey> {
    let key = ConfigKey::new(ConfigKind::ServiceIntentions, &party.name.to_string())?;
    Ok(key
        .in_namespace(&party.namespace.to_string())?
        .in_partition(asked.api.partition()))
}

pub(super) fn intention_create(asked: &RuleInput<'_>) -> Result<()> {
    let intention = intentions::read_body(asked.params, &asked.content.json()?)?;
    asked.need(
        Write,
        Object::entry(&intention.split(asked.api.partition())?.0),
    )
}

/// One that is asked for by ID is looked for among those that the token may read.
pub(super) fn intention_read(asked: &RuleInput<'_>) -> Result<()> {
    match asked.last() {
        "exact" => need_to_see(
            asked,
            &intentions_of(asked, &ServiceSelector::of(asked.params, "destination")?)?,
        ),
        _ => asked
            .api
            .rights
            .need_some(Read, asked.whole(Resource::Intentions)),
    }
}

/// What an ID leads to can change, so the handler asks again about the entry that it edits.
pub(super) fn intention_write(asked: &RuleInput<'_>) -> Result<()> {
    match asked.last() {
        "exact" => asked.need(
            Write,
            Object::entry(&intentions_of(
                asked,
                &ServiceSelector::of(asked.params, "destination")?,
            )?),
        ),
        _ => asked
            .api
            .rights
            .need_some(Write, asked.whole(Resource::Intentions)),
    }
}

/// The matches for a destination are never filtered: a proxy that missed a deny would let the call in.
pub(super) fn intention_match(asked: &RuleInput<'_>) -> Result<()> {
    asked.params.required("name")?;
    asked.params.all("name").try_for_each(|name| {
        asked.need(
            Read,
            Object::entry(&intentions_of(
                asked,
                &ServiceSelector::parse(name).at("name")?,
            )?),
        )
    })
}

pub(super) fn intention_check(asked: &RuleInput<'_>) -> Result<()> {
    let destination = ServiceSelector::of(asked.params, "destination")?
        .key(asked.api.partition())
        .at("destination")?;
    asked.need(Read, Object::service(&destination))
}

/// Listings are filtered.
pub(super) fn key_read(asked: &RuleInput<'_>) -> Result<()> {
    let is_listing = asked.params.has("recurse") || asked.params.has("keys");
    if is_listing {
        Ok(())
    } else {
        asked.need(Read, keys(&asked.params.space()?).named(asked.last()))
    }
}

pub(super) fn key_write(asked: &RuleInput<'_>) -> Result<()> {
    let space = asked.params.space()?;
    asked.need(Write, keys(&space).named(asked.last()))?;
    if asked.params.has("recurse") {
        asked.need(Write, keys(&space).under(asked.last()))
    } else {
        Ok(())
    }
}

pub(super) fn session_create(asked: &RuleInput<'_>) -> Result<()> {
    let node = sessions::SessionRequest::read(asked.params, asked.content)?.node;
    asked.need(Write, sessions_in(&asked.params.space()?).named(&node))
}

/// The handler checks the right to the session's own node.
pub(super) fn session_write(asked: &RuleInput<'_>) -> Result<()> {
    asked
        .api
        .rights
        .need_some(Write, sessions_in(&asked.params.space()?))
}
