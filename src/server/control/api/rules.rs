//! The authorisation rules of a server's routes: which permissions each route needs.
//!
//! A rule parses the request with the same functions as its handler, so that the two cannot
//! disagree about what the request means.

use super::{
    certificates, config, decisions, intentions,
    kv::key_resource,
    peering,
    registration::{CatalogDeregistration, CatalogRegistration},
    service_selector::ServiceSelector,
    sessions,
    sessions::session_resource,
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

/// Defines rules that each need one level of access to one resource in the request's partition.
macro_rules! partition_rules {
    ($($rule:ident: $level:ident $resource:ident;)+) => {$(
        pub(crate) fn $rule(input: &RuleInput<'_>) -> Result<()> {
            input.need($level, input.whole(Resource::$resource))
        }
    )+};
}

partition_rules! {
    acl_read: Read Acl;
    acl_write: Write Acl;
    mesh_read: Read Mesh;
    peering_read: Read Peering;
    peering_write: Write Peering;
}

pub(super) fn operator_read(input: &RuleInput<'_>) -> Result<()> {
    input.need(Read, Resource::Operator.of(&Partition::default()))
}

pub(super) fn operator_write(input: &RuleInput<'_>) -> Result<()> {
    input.need(Write, Resource::Operator.of(&Partition::default()))
}

/// Needs `acl:write` in the default partition. A token with that permission can grant itself any
/// other permission.
pub(super) fn management(input: &RuleInput<'_>) -> Result<()> {
    input.need(Write, Resource::Acl.of(&Partition::default()))
}

pub(super) fn node_write(input: &RuleInput<'_>) -> Result<()> {
    input.need(Write, input.whole(Resource::Node).named(input.last()))
}

/// Needs read access to at least one service. The handler omits the services that the token may not
/// read.
pub(super) fn any_service_read(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .rights
        .need_some(Read, input.whole(Resource::Service))
}

/// Needs, for each reported edge, permission to act as the service or gateway that observed the
/// edge.
pub(super) fn traffic_write(input: &RuleInput<'_>) -> Result<()> {
    traffic::parse_edges(input.content)?
        .iter()
        .try_for_each(|edge| match edge.observer {
            Observer::Source => input.need(Write, Object::service(&edge.source)),
            Observer::Destination => input.need(Write, Object::service(&edge.destination)),
            Observer::Gateway => input.need(Write, Resource::Mesh.of(&edge.source.partition)),
        })
}

pub(super) fn service_write(input: &RuleInput<'_>) -> Result<()> {
    input.need(Write, Object::service(&input.params.service(input.last())?))
}

/// Needs write access to everything that the registration changes: the node, the service, and the
/// current and new owners of its checks.
pub(super) fn catalog_register(input: &RuleInput<'_>) -> Result<()> {
    let (api, request) =
        CatalogRegistration::parse(input.api.clone(), input.params, &input.content.json()?)?;
    let live_node = api.catalog.node(api.partition(), &request.node);
    let namespace = request.namespace(input.params)?;
    let node = Resource::Node.of(api.partition()).named(&request.node);
    let is_node_unchanged = live_node
        .get()
        .is_some_and(|stored| request.leaves_node_unchanged(&api, &stored));
    if !is_node_unchanged {
        input.need(Write, node)?;
    }
    if let Some(service) = &request.service {
        api.rights.need_to_register(service)?;
    }
    let new_service_id = request.service.as_ref().map(|service| service.id.as_str());
    let service_ids = request
        .all_checks()
        .map(|check| check.service_id.as_str())
        .chain(new_service_id);
    for id in service_ids {
        match live_node.instance(&namespace, id) {
            None if new_service_id == Some(id) => {}
            owner => input.need_for_check(owner, node)?,
        }
    }
    // TTL reports and sessions refer to a check by its ID alone, so taking over an ID needs write
    // access to the check's current owner.
    for check in request.all_checks() {
        let id = if check.id.is_empty() {
            &check.name
        } else {
            &check.id
        };
        if let Some((_, owner)) = live_node.check(id) {
            input.need_for_check(owner, node)?;
        }
    }
    // A request without a service may change nothing. Its success would still reveal that the
    // client has guessed the node's record, so it needs read access to the node.
    if new_service_id.is_none() {
        input.need(Read, node)?;
    }
    Ok(())
}

/// Needs write access to the affected service, or to the node. A token that may write the node may
/// remove anything from it.
pub(super) fn catalog_deregister(input: &RuleInput<'_>) -> Result<()> {
    let (api, request) = CatalogDeregistration::parse(input.api.clone(), &input.content.json()?)?;
    let live_node = api.catalog.node(api.partition(), &request.node);
    let namespace = request.namespace(input.params)?;
    let owner = match (&request.service_id, &request.check_id) {
        (Some(id), _) => live_node.instance(&namespace, id),
        (None, Some(id)) => live_node.check(id).and_then(|(_, owner)| owner),
        (None, None) => None,
    };
    match owner {
        Some(owner) if input.need_to_change(&owner.service).is_ok() => Ok(()),
        _ => input.need(
            Write,
            Resource::Node.of(api.partition()).named(&request.node),
        ),
    }
}

pub(crate) fn authorize(input: &RuleInput<'_>) -> Result<()> {
    let (destination, _) =
        decisions::parse_authorize_request(input.params, &input.content.json()?)?;
    input.need(Write, Object::service(&destination))
}

/// Needs write access to the service that the certificate is for, or `mesh:write` for a gateway's
/// certificate.
pub(super) fn sign(input: &RuleInput<'_>) -> Result<()> {
    let (id, _) = certificates::parse_signing_request(&input.content.json()?)?;
    match id.holder() {
        Holder::Service(namespace, name) => {
            let service =
                Scope::new(id.partition().clone(), None).service(namespace.clone(), name.clone());
            input.need(Write, Object::service(&service))
        }
        _ => input.need(Write, Resource::Mesh.of(id.partition())),
    }
}

/// Needs `peering:read` or a workload's token. A workload needs the trust bundles of peers to
/// verify its clients.
pub(super) fn bundles_read(input: &RuleInput<'_>) -> Result<()> {
    if input.api.rights.is_workload(input.api.partition()) {
        Ok(())
    } else {
        peering_read(input)
    }
}

pub(super) fn peering_create(input: &RuleInput<'_>) -> Result<()> {
    let api = peering::with_body_partition(input.api.clone(), &input.content.json()?)?;
    input.need(Write, Resource::Peering.of(api.partition()))
}

pub(super) fn entry_read(input: &RuleInput<'_>) -> Result<()> {
    need_entry_read(input, &entry_in_path(input)?)
}

pub(super) fn entry_delete(input: &RuleInput<'_>) -> Result<()> {
    input.need(Write, Object::entry(&entry_in_path(input)?))
}

pub(super) fn entry_write(input: &RuleInput<'_>) -> Result<()> {
    need_entry_write(
        input,
        ConfigEntry::from_document(&input.content.json()?.0)?.key(),
    )
}

pub(super) fn entries_write(input: &RuleInput<'_>) -> Result<()> {
    config::parse_changes(&input.content.json()?)?
        .iter()
        .try_for_each(|change| need_entry_write(input, &change.key))
}

fn entry_in_path(input: &RuleInput<'_>) -> Result<ConfigKey> {
    let kind = input.path.first().copied().unwrap_or_default();
    Ok(config::parse_key(kind, input.last(), input.params)?.in_partition(input.api.partition()))
}

fn need_entry_read(input: &RuleInput<'_>, key: &ConfigKey) -> Result<()> {
    if input.api.rights.see_entry(key) {
        Ok(())
    } else {
        input.need(Read, Object::entry(key))
    }
}

/// Needs write access to the entry at `key`. An entry that names no partition belongs to the
/// request's partition.
fn need_entry_write(input: &RuleInput<'_>, key: &ConfigKey) -> Result<()> {
    let api = input.api.clone().narrowed(key.partition())?;
    input.need(
        Write,
        Object::entry(&key.clone().in_partition(api.partition())),
    )
}

/// Returns the key of the config entry that holds the intentions for the destination `selector`.
fn intentions_key(input: &RuleInput<'_>, selector: &ServiceSelector) -> Result<ConfigKey> {
    let key = ConfigKey::new(ConfigKind::ServiceIntentions, &selector.name.to_string())?;
    Ok(key
        .in_namespace(&selector.namespace.to_string())?
        .in_partition(input.api.partition()))
}

pub(super) fn intention_create(input: &RuleInput<'_>) -> Result<()> {
    let intention = intentions::parse_body(input.params, &input.content.json()?)?;
    let (key, _) = intention.split(input.api.partition())?;
    input.need(Write, Object::entry(&key))
}

/// Needs read access to the destination's intentions. An ID does not reveal the destination, so for
/// an ID the handler searches only the intentions that the token may read.
pub(super) fn intention_read(input: &RuleInput<'_>) -> Result<()> {
    match input.last() {
        "exact" => need_entry_read(
            input,
            &intentions_key(
                input,
                &ServiceSelector::from_param(input.params, "destination")?,
            )?,
        ),
        _ => input
            .api
            .rights
            .need_some(Read, input.whole(Resource::Intentions)),
    }
}

/// Needs write access to the destination's intentions. The destination behind an ID can change, so
/// the handler checks the entry that it actually edits.
pub(super) fn intention_write(input: &RuleInput<'_>) -> Result<()> {
    match input.last() {
        "exact" => input.need(
            Write,
            Object::entry(&intentions_key(
                input,
                &ServiceSelector::from_param(input.params, "destination")?,
            )?),
        ),
        _ => input
            .api
            .rights
            .need_some(Write, input.whole(Resource::Intentions)),
    }
}

/// Needs read access to the intentions of every `?name`. The matches for a destination are never
/// filtered instead, because a proxy that missed a deny would let the connection in.
pub(super) fn intention_match(input: &RuleInput<'_>) -> Result<()> {
    input.params.required("name")?;
    input.params.all("name").try_for_each(|name| {
        input.need(
            Read,
            Object::entry(&intentions_key(
                input,
                &ServiceSelector::parse(name).at("name")?,
            )?),
        )
    })
}

pub(super) fn intention_check(input: &RuleInput<'_>) -> Result<()> {
    let destination = ServiceSelector::from_param(input.params, "destination")?
        .key(input.api.partition())
        .at("destination")?;
    input.need(Read, Object::service(&destination))
}

/// Needs read access to the key. A listing needs no permission, because the handler filters it.
pub(super) fn key_read(input: &RuleInput<'_>) -> Result<()> {
    let is_listing = input.params.has("recurse") || input.params.has("keys");
    if is_listing {
        Ok(())
    } else {
        input.need(
            Read,
            key_resource(&input.params.kv_scope()?).named(input.last()),
        )
    }
}

pub(super) fn key_write(input: &RuleInput<'_>) -> Result<()> {
    let scope = input.params.kv_scope()?;
    input.need(Write, key_resource(&scope).named(input.last()))?;
    if input.params.has("recurse") {
        input.need(Write, key_resource(&scope).under(input.last()))
    } else {
        Ok(())
    }
}

pub(super) fn session_create(input: &RuleInput<'_>) -> Result<()> {
    let node = sessions::SessionRequest::parse(input.params, input.content)?.node;
    input.need(
        Write,
        session_resource(&input.params.kv_scope()?).named(&node),
    )
}

/// Needs write access to the sessions of at least one node. The handler checks the node that the
/// session belongs to.
pub(super) fn session_write(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .rights
        .need_some(Write, session_resource(&input.params.kv_scope()?))
}
