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
        ConfigEntry, ConfigKey, ConfigKind, Partition, spiffe::Principal, traffic::edge::Observer,
    },
    runtime::error::{Result, ResultExt},
    server::node::{
        api::rules::RuleInput,
        auth::{
            authorizer::AclObject,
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
            input.require($level, input.all_in_partition(Resource::$resource))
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

/// Needs `operator:read` in the default partition, whichever partition the request is for.
pub(super) fn operator_read(input: &RuleInput<'_>) -> Result<()> {
    input.require(Read, Resource::Operator.in_partition(&Partition::default()))
}

/// Needs `operator:write` in the default partition, whichever partition the request is for.
pub(super) fn operator_write(input: &RuleInput<'_>) -> Result<()> {
    input.require(
        Write,
        Resource::Operator.in_partition(&Partition::default()),
    )
}

/// Needs `acl:write` in the default partition. A token with that permission can grant itself any
/// other permission.
pub(super) fn management(input: &RuleInput<'_>) -> Result<()> {
    input.require(Write, Resource::Acl.in_partition(&Partition::default()))
}

/// Needs write access to the node that the path names.
pub(super) fn node_write(input: &RuleInput<'_>) -> Result<()> {
    input.require(
        Write,
        input
            .all_in_partition(Resource::Node)
            .named(input.last_path_param()),
    )
}

/// Needs read access to at least one service. The handler omits the services that the token may not
/// read.
pub(super) fn any_service_read(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .authorizer
        .require_any(Read, input.all_in_partition(Resource::Service))
}

/// Needs, for each reported edge, permission to act as the service or gateway that observed the
/// edge.
pub(super) fn traffic_write(input: &RuleInput<'_>) -> Result<()> {
    traffic::parse_edges(input.body)?
        .iter()
        .try_for_each(|edge| match edge.observer {
            Observer::Source => input.require(Write, AclObject::service(&edge.source)),
            Observer::Destination => input.require(Write, AclObject::service(&edge.destination)),
            Observer::Gateway => {
                input.require(Write, Resource::Mesh.in_partition(&edge.source.partition))
            }
        })
}

/// Needs write access to the service that the path names.
pub(super) fn service_write(input: &RuleInput<'_>) -> Result<()> {
    input.require(
        Write,
        AclObject::service(&input.params.service_key(input.last_path_param())?),
    )
}

/// Needs write access to everything that the registration changes: the node, the service, and the
/// current and new owners of its checks. A check's owner is the service or the node that the check
/// belongs to.
pub(super) fn catalog_register(input: &RuleInput<'_>) -> Result<()> {
    let (api, request) =
        CatalogRegistration::parse(input.api.clone(), input.params, &input.body.json()?)?;
    let live_node = api.catalog.node(api.partition(), &request.node);
    let namespace = request.namespace(input.params)?;
    let node = Resource::Node
        .in_partition(api.partition())
        .named(&request.node);
    let is_node_unchanged = live_node
        .get()
        .is_some_and(|stored| request.leaves_node_unchanged(&api, &stored));
    if !is_node_unchanged {
        input.require(Write, node)?;
    }
    if let Some(service) = &request.service {
        api.authorizer.require_can_register(service)?;
    }
    let new_service_id = request.service.as_ref().map(|service| service.id.as_str());
    let service_ids = request
        .all_checks()
        .map(|check| check.service_id.as_str())
        .chain(new_service_id);
    // An ID that names a stored instance needs write access to that instance's service. The ID of a
    // new instance was authorised above. Any other ID, such as the empty ID of a node check, needs
    // write access to the node.
    for id in service_ids {
        match live_node.instance(&namespace, id) {
            None if new_service_id == Some(id) => {}
            owner => input.require_check_write(owner, node)?,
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
            input.require_check_write(owner, node)?;
        }
    }
    // A request without a service may change nothing. Its success would still reveal that the
    // client has guessed the node's record, so it needs read access to the node.
    if new_service_id.is_none() {
        input.require(Read, node)?;
    }
    Ok(())
}

/// Needs write access to the affected service, or to the node. A token that may write the node may
/// remove anything from it.
pub(super) fn catalog_deregister(input: &RuleInput<'_>) -> Result<()> {
    let (api, request) = CatalogDeregistration::parse(input.api.clone(), &input.body.json()?)?;
    let live_node = api.catalog.node(api.partition(), &request.node);
    let namespace = request.namespace(input.params)?;
    let owner = match (&request.service_id, &request.check_id) {
        (Some(id), _) => live_node.instance(&namespace, id),
        (None, Some(id)) => live_node.check(id).and_then(|(_, owner)| owner),
        (None, None) => None,
    };
    match owner {
        Some(owner) if input.require_service_write(&owner.service).is_ok() => Ok(()),
        _ => input.require(
            Write,
            Resource::Node
                .in_partition(api.partition())
                .named(&request.node),
        ),
    }
}

/// Needs write access to the destination service of a `/v1/agent/connect/authorize` request.
pub(crate) fn authorize(input: &RuleInput<'_>) -> Result<()> {
    let (destination, _) = decisions::parse_authorize_request(input.params, &input.body.json()?)?;
    input.require(Write, AclObject::service(&destination))
}

/// Needs write access to the service that the certificate is for, or `mesh:write` for a gateway's
/// certificate. For an ordinary ID, the handler checks the service once it has resolved the ID.
pub(super) fn sign(input: &RuleInput<'_>) -> Result<()> {
    let (id, _) = certificates::parse_signing_request(&input.body.json()?)?;
    if *id.principal() == Principal::Unresolved {
        let authorizer = &input.api.authorizer;
        return authorizer.require_any(Write, input.all_in_partition(Resource::Service));
    }
    input.api.authorizer.require_can_act_as(&id)
}

pub(super) fn bundles_read(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .authorizer
        .require_bundles_read(input.api.partition())
}

/// Needs `peering:write` in the partition that the body names, or else in the request's partition.
pub(super) fn peering_create(input: &RuleInput<'_>) -> Result<()> {
    let api = peering::with_body_partition(input.api.clone(), &input.body.json()?)?;
    input.require(Write, Resource::Peering.in_partition(api.partition()))
}

/// Needs permission to see the config entry that the path names.
pub(super) fn entry_read(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .authorizer
        .require_entry_read(&entry_in_path(input)?)
}

/// Needs write access to the config entry that the path names.
pub(super) fn entry_delete(input: &RuleInput<'_>) -> Result<()> {
    input.require(Write, AclObject::config_entry(&entry_in_path(input)?))
}

/// Needs write access to the config entry in the body.
pub(super) fn entry_write(input: &RuleInput<'_>) -> Result<()> {
    require_entry_write(
        input,
        ConfigEntry::from_document(&input.body.json()?.0)?.key(),
    )
}

/// Needs write access to every config entry that the body writes or deletes.
pub(super) fn entries_write(input: &RuleInput<'_>) -> Result<()> {
    config::parse_changes(&input.body.json()?)?
        .iter()
        .try_for_each(|change| require_entry_write(input, &change.key))
}

/// Returns the key of the config entry that the path names.
fn entry_in_path(input: &RuleInput<'_>) -> Result<ConfigKey> {
    let kind = input.path_params.first().copied().unwrap_or_default();
    Ok(
        config::parse_key(kind, input.last_path_param(), input.params)?
            .in_partition(input.api.partition()),
    )
}

/// Needs write access to the entry at `key`. An entry that names no partition belongs to the
/// request's partition.
fn require_entry_write(input: &RuleInput<'_>, key: &ConfigKey) -> Result<()> {
    let api = input.api.clone().with_body_partition(key.partition())?;
    input.require(
        Write,
        AclObject::config_entry(&key.clone().in_partition(api.partition())),
    )
}

/// Returns the key of the config entry that holds the intentions for the destination `selector`.
fn intentions_key(input: &RuleInput<'_>, selector: &ServiceSelector) -> Result<ConfigKey> {
    let key = ConfigKey::new(ConfigKind::ServiceIntentions, &selector.name.to_string())?;
    Ok(key
        .in_namespace(&selector.namespace.to_string())?
        .in_partition(input.api.partition()))
}

/// Needs write access to the intentions of the destination in the body.
pub(super) fn intention_create(input: &RuleInput<'_>) -> Result<()> {
    let intention = intentions::parse_body(input.params, &input.body.json()?)?;
    let (key, _) = intention.into_key_and_source(input.api.partition())?;
    input.require(Write, AclObject::config_entry(&key))
}

/// Needs read access to the destination's intentions. The path ends in `exact` or in an intention's
/// ID. An ID does not reveal the destination, so for an ID the handler searches only the intentions
/// that the token may read.
pub(super) fn intention_read(input: &RuleInput<'_>) -> Result<()> {
    match input.last_path_param() {
        "exact" => input.api.authorizer.require_entry_read(&intentions_key(
            input,
            &ServiceSelector::from_param(input.params, "destination")?,
        )?),
        _ => input
            .api
            .authorizer
            .require_any(Read, input.all_in_partition(Resource::Intentions)),
    }
}

/// Needs write access to the destination's intentions. The path ends in `exact` or in an
/// intention's ID. The destination behind an ID can change, so for an ID the handler checks the
/// entry that it actually edits.
pub(super) fn intention_write(input: &RuleInput<'_>) -> Result<()> {
    match input.last_path_param() {
        "exact" => input.require(
            Write,
            AclObject::config_entry(&intentions_key(
                input,
                &ServiceSelector::from_param(input.params, "destination")?,
            )?),
        ),
        _ => input
            .api
            .authorizer
            .require_any(Write, input.all_in_partition(Resource::Intentions)),
    }
}

/// Needs read access to the intentions of every `?name`. The request is refused rather than its
/// results filtered, because a proxy that missed an intention that denies would let the connection
/// in.
pub(super) fn intention_match(input: &RuleInput<'_>) -> Result<()> {
    input.params.required("name")?;
    input.params.all("name").try_for_each(|name| {
        input.require(
            Read,
            AclObject::config_entry(&intentions_key(
                input,
                &ServiceSelector::parse(name).at("name")?,
            )?),
        )
    })
}

/// Needs read access to the service `?destination`.
pub(super) fn intention_check(input: &RuleInput<'_>) -> Result<()> {
    let destination = ServiceSelector::from_param(input.params, "destination")?
        .key(input.api.partition())
        .at("destination")?;
    input.require(Read, AclObject::service(&destination))
}

/// Needs read access to the key. A listing needs no permission, because the handler filters it.
pub(super) fn key_read(input: &RuleInput<'_>) -> Result<()> {
    let is_listing = input.params.has("recurse") || input.params.has("keys");
    if is_listing {
        Ok(())
    } else {
        input.require(
            Read,
            key_resource(&input.params.kv_scope()?).named(input.last_path_param()),
        )
    }
}

/// Needs write access to the key and, with `?recurse`, to every key under that prefix.
pub(super) fn key_write(input: &RuleInput<'_>) -> Result<()> {
    let scope = input.params.kv_scope()?;
    input.require(Write, key_resource(&scope).named(input.last_path_param()))?;
    if input.params.has("recurse") {
        input.require(
            Write,
            key_resource(&scope).with_prefix(input.last_path_param()),
        )
    } else {
        Ok(())
    }
}

/// Needs write access to the sessions of the node that the new session is for.
pub(super) fn session_create(input: &RuleInput<'_>) -> Result<()> {
    let node = sessions::SessionRequest::parse(input.params, input.body)?.node;
    input.require(
        Write,
        session_resource(&input.params.kv_scope()?).named(&node),
    )
}

/// Needs write access to the sessions of at least one node. The handler checks the node that the
/// session belongs to.
pub(super) fn session_write(input: &RuleInput<'_>) -> Result<()> {
    input
        .api
        .authorizer
        .require_any(Write, session_resource(&input.params.kv_scope()?))
}
