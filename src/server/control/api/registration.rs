//! The handlers for `/v1/catalog/register` and `/v1/catalog/deregister`.
//!
//! These routes write to the catalog directly. A check's status is stored as given, and the check
//! is never run.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Deserialize;

use super::ServerApi;
use crate::{
    cluster::{
        catalog::{member_id::has_member_id, nodes::NodeView, unstored::CheckOwner},
        store::writer::Writer,
    },
    model::{
        Check, Instance, InstanceKey, Locality, Namespace, Node, Partition, Scope, Service,
        Weights,
        config::{Opaque, is_set},
        instance::Instances,
        is_default,
    },
    runtime::error::{Quoted, Result, ensure, error},
    server::{
        control::other_users::require_owner_for_node,
        node::api::{
            Api,
            reply::{Reply, json},
            request::{JsonBody, Params},
        },
    },
};

/// The body of `/v1/catalog/register`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CatalogRegistration {
    #[serde(rename = "ID", default)]
    id: String,
    pub(crate) node: String,
    #[serde(default)]
    address: String,
    #[serde(default)]
    tagged_addresses: BTreeMap<String, String>,
    #[serde(default)]
    node_meta: BTreeMap<String, String>,
    locality: Option<Locality>,
    #[serde(default)]
    skip_node_update: bool,
    pub(crate) service: Option<Service>,
    #[serde(default)]
    check: Check,
    #[serde(default)]
    checks: Vec<Check>,
}

/// The body of `/v1/catalog/deregister`. It removes the service if one is named, or else the check
/// if one is named, or else the whole node.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CatalogDeregistration {
    pub(crate) node: String,
    namespace: Option<Namespace>,
    #[serde(rename = "ServiceID")]
    pub(crate) service_id: Option<String>,
    #[serde(rename = "CheckID")]
    pub(super) check_id: Option<String>,
}

/// Registers or updates a node, and optionally a service and checks on it.
pub(crate) async fn register(api: Api, params: Params, body: JsonBody) -> Reply {
    let (api, request) = CatalogRegistration::parse(api, &params, &body)?;
    let namespace = request.namespace(&params)?;
    if let Some(service) = &request.service {
        api.authorizer.require_can_register(service)?;
        // `cancel_removal` drops any deregistration of this instance that is waiting for the store
        // to accept writes. That takes effect even if the write below is refused. So check here, as
        // the write does, that this local user may replace the instance (see `other_users`).
        let live_node = api.catalog.node(api.partition(), &request.node);
        if let Some(replaced) = live_node.instance(&namespace, &service.id) {
            api.authorizer.require_owner_for(&replaced.service)?;
        }
        api.catalog
            .cancel_removal(&instance_key(&api, &request.node, &namespace, &service.id));
    }
    let plan = |writer: &mut Writer<'_>| request.write(&api, writer, &namespace);
    let outcome = api
        .authorizer
        .write_on_node(&api.catalog, (api.partition(), &request.node), plan)
        .await;
    // If the store refused the write, the catalog keeps in memory each check whose status got
    // worse, and shows that status anyway.
    for check in request.all_checks().map(normalize_check) {
        let instance = instance_key(&api, &request.node, &namespace, &check.service_id);
        api.catalog
            .track_check_write(&CheckOwner::for_check(&check, &instance), &check, &outcome);
    }
    outcome?;
    json(&true)
}

impl CatalogRegistration {
    /// Parses the body and fills in the service's defaults. Also returns `api` for the partition
    /// that the body names.
    pub(crate) fn parse(api: Api, params: &Params, body: &JsonBody) -> Result<(Api, Self)> {
        let mut api = with_body_partition(api, body)?;
        let mut request: Self = body.parse_lenient()?;
        if let Some(service) = &mut request.service {
            params.check_namespace_matches(service.namespace.as_str())?;
            api = api.with_body_partition(&service.partition)?;
            service.partition = api.partition().clone();
            if service.id.is_empty() {
                service.id = service.name.to_string();
            }
            api.registries.ensure_not_server_entry(
                api.partition(),
                &request.node,
                Some(&service.id),
            )?;
            // Go clients send an empty proxy and zero weights for "none".
            service.normalize();
            service
                .proxy
                .take_if(|proxy| proxy.destination_service_name.is_none());
            if service.weights.passing == 0 && service.weights.warning == 0 {
                service.weights = Weights::default();
            }
        }
        Ok((api, request))
    }

    /// Returns the service's namespace, or the query's if the body has no service.
    pub(crate) fn namespace(&self, params: &Params) -> Result<Namespace> {
        self.service
            .as_ref()
            .map_or(params.namespace(), |service| Ok(service.namespace.clone()))
    }

    /// Returns the checks from both the `Check` and the `Checks` field.
    pub(super) fn all_checks(&self) -> impl Iterator<Item = &Check> {
        Some(&self.check)
            .filter(|check| !is_default(*check))
            .into_iter()
            .chain(&self.checks)
    }

    /// Returns whether this registration keeps the node record `stored` as it is.
    pub(super) fn leaves_node_unchanged(&self, api: &Api, stored: &Node) -> bool {
        self.skip_node_update
            || self
                .node(api, Some(stored))
                .is_ok_and(|node| *node == *stored)
    }

    /// Writes the node, the service, and every instance whose checks this registration changes.
    fn write(&self, api: &Api, writer: &mut Writer<'_>, namespace: &Namespace) -> Result<()> {
        let catalog = &api.catalog;
        let partition = api.partition().clone();
        let stored_node = catalog.get_node(writer, &partition, &self.node)?;
        let node = match &stored_node {
            Some(stored) if self.skip_node_update => stored.clone(),
            _ => self.node(api, stored_node.as_deref())?,
        };
        if stored_node.is_some_and(|stored| stored != node) {
            require_owner_for_node(&api.authorizer, catalog, &partition, &self.node)?;
        }
        let mut new_checks = BTreeMap::new();
        for check in self.all_checks().map(normalize_check) {
            ensure!(
                !check.id.is_empty(),
                Invalid.at("Check.CheckID"),
                "is required"
            );
            new_checks.insert(check.id.clone(), check);
        }
        // Check IDs are unique within a node, so an instance loses any check whose ID this
        // registration assigns elsewhere.
        let live_node = catalog.node(&partition, &self.node);
        let mut previous_owners: Vec<_> = new_checks
            .keys()
            .flat_map(|id| live_node.instances_with_check(id))
            .collect();
        previous_owners.retain(|instance| instance.service.namespace == *namespace);
        let owner_ids = previous_owners
            .iter()
            .map(|instance| &instance.service.id)
            .chain(new_checks.values().map(|check| &check.service_id));
        let service_ids: BTreeSet<_> = owner_ids
            .filter(|id| !id.is_empty())
            .chain(self.service.iter().map(|service| &service.id))
            .collect();
        ensure!(
            service_ids.len() < Writer::MAX_RECORDS,
            TooLarge.at("Checks"),
            "affect too many services for one request"
        );
        for id in service_ids {
            let old =
                catalog.get_instance(writer, &instance_key(api, &self.node, namespace, id))?;
            let service = self
                .service
                .as_ref()
                .filter(|service| service.id == *id)
                .or(old.as_ref().map(|old| &old.service));
            let service = service.ok_or_else(|| {
                error!(Invalid, "there is no service {} on this node", Quoted(id))
                    .at("Check.ServiceID")
            })?;
            let is_unchanged = |check: &&Check| !new_checks.contains_key(&check.id);
            let service_checks = new_checks.values().filter(|check| check.service_id == *id);
            let mut checks: Vec<_> = old
                .iter()
                .flat_map(Instance::service_checks)
                .filter(is_unchanged)
                .chain(service_checks)
                .cloned()
                .collect();
            checks.sort_by(|a, b| a.id.cmp(&b.id));
            catalog.put_instance(
                writer,
                &Instance {
                    node: node.clone(),
                    service: service.clone(),
                    checks,
                },
            )?;
        }
        catalog.put_node(writer, &partition, &node, new_checks.values())
    }

    /// Builds and validates the node record that the body describes. If `stored` is the node of a server or
    /// an agent, it keeps the ID and the tagged addresses that the body leaves out.
    fn node(&self, api: &Api, stored: Option<&Node>) -> Result<Arc<Node>> {
        // Consul lets a client that skips the node's update create a node without an address.
        ensure!(
            !self.address.is_empty() || self.skip_node_update,
            Invalid.at("Address"),
            "is required"
        );
        let mut node = Node {
            id: self.id.clone(),
            datacenter: api.mesh.datacenter().to_string(),
            tagged_addresses: self.tagged_addresses.clone(),
            meta: self.node_meta.clone(),
            locality: self.locality.clone(),
            ..Node::new(&self.node, &self.address)
        };
        if let Some(member) = stored.filter(|it| has_member_id(it) && node.id.is_empty()) {
            node.id.clone_from(&member.id);
            if node.tagged_addresses.is_empty() && node.address == member.address {
                node.tagged_addresses.clone_from(&member.tagged_addresses);
            }
        }
        node.validate().map(|()| Arc::new(node))
    }
}

impl CatalogDeregistration {
    /// Parses the body. Also returns `api` for the partition that the body names.
    pub(crate) fn parse(api: Api, body: &JsonBody) -> Result<(Api, Self)> {
        Ok((with_body_partition(api, body)?, body.parse_lenient()?))
    }

    /// Returns the namespace in the body, or else the query's.
    pub(crate) fn namespace(&self, params: &Params) -> Result<Namespace> {
        self.namespace.clone().map_or(params.namespace(), Ok)
    }

    /// Fails if the request would remove an instance or a check that comes from the host program's
    /// own `Catalog`, because the server can remove only what the store holds. `listed` is the node
    /// with all its instances, from either source.
    fn ensure_not_from_host(
        &self,
        api: &Api,
        namespace: &Namespace,
        listed: &NodeView,
    ) -> Result<()> {
        let mut host_instances = listed
            .instances
            .iter()
            .filter(|instance| !api.catalog.contains(&instance.key()));
        let is_from_host =
            host_instances.any(|instance| match (&self.service_id, &self.check_id) {
                (Some(id), _) => {
                    instance.service.namespace == *namespace && instance.service.id == *id
                }
                (None, Some(id)) => instance.checks.iter().any(|check| check.id == *id),
                (None, None) => true,
            });
        ensure!(
            !is_from_host,
            Unsupported,
            "cannot remove what the host's own `Catalog` lists on the node {}",
            Quoted(&self.node)
        );
        Ok(())
    }
}

/// Removes a service, a check or a whole node from the catalog.
pub(crate) async fn deregister(api: ServerApi, params: Params, body: JsonBody) -> Reply {
    let ServerApi { api, server } = api;
    let (api, request) = CatalogDeregistration::parse(api, &body)?;
    let catalog = &api.catalog;
    let partition = api.partition().clone();
    let namespace = request.namespace(&params)?;
    let inventory = server
        .inventory(Scope::new(partition.clone(), None), &api.authorizer)
        .await?;
    if let Some(listed) = inventory.and_then(|inventory| inventory.node(&request.node)) {
        request.ensure_not_from_host(&api, &namespace, &listed)?;
    }
    let CatalogDeregistration {
        node,
        service_id,
        check_id,
        ..
    } = request;
    if service_id.is_some() || check_id.is_none() {
        api.registries
            .ensure_not_server_entry(&partition, &node, service_id.as_deref())?;
    }
    let removed_instances: Instances = match (&service_id, &check_id) {
        (Some(id), _) => catalog
            .node(&partition, &node)
            .instance(&namespace, id)
            .into_iter()
            .collect(),
        (None, Some(_)) => Vec::new(),
        (None, None) => catalog
            .watch_node(&partition, &node)
            .get()
            .iter()
            .flat_map(|view| view.instances.clone())
            .collect(),
    };
    for instance in &removed_instances {
        api.authorizer.require_owner_for(&instance.service)?;
    }
    let plan = |writer: &mut Writer<'_>| match (&service_id, &check_id) {
        (Some(id), _) => {
            catalog.delete_instance(writer, &instance_key(&api, &node, &namespace, id))
        }
        (None, Some(id)) => {
            let owner = catalog
                .node(&partition, &node)
                .check(id)
                .and_then(|(_, owner)| Some(owner?.key()));
            let remove = |checks: &mut Vec<Check>| checks.retain(|check| check.id != *id);
            catalog
                .edit_checks(writer, (&partition, &node), owner.as_ref(), remove)
                .map(drop)
        }
        (None, None) => {
            // `write_on_node` does not see the instances that are deleted together with a node.
            require_owner_for_node(&api.authorizer, catalog, &partition, &node)?;
            catalog.delete_node(writer, &partition, &node);
            Ok(())
        }
    };
    let outcome = api
        .authorizer
        .write_on_node(catalog, (&partition, &node), plan)
        .await;
    for instance in &removed_instances {
        catalog.track_removal(&instance.key(), &outcome);
    }
    outcome?;
    json(&true)
}

/// Returns `check` as it is stored. The ID defaults to the name. An agent's definition is dropped because
/// the check is never run, and so is the `Definition` of zero values that Go clients send.
fn normalize_check(check: &Check) -> Check {
    let id = if check.id.is_empty() {
        &check.name
    } else {
        &check.id
    };
    let has_settings = |definition: &Opaque| {
        let mut values = definition
            .as_object()
            .into_iter()
            .flat_map(|it| it.values());
        values.any(|value| is_set(value) && value != "0s")
    };
    Check {
        id: id.clone(),
        definition: None,
        external_definition: check
            .external_definition
            .clone()
            .filter(|it| has_settings(it)),
        ..check.clone()
    }
}

fn instance_key(api: &Api, node: &str, namespace: &Namespace, id: &str) -> InstanceKey {
    InstanceKey::new(
        Scope::new(api.partition().clone(), None),
        node,
        namespace.clone(),
        id,
    )
}

/// Returns `api` for the partition that `body` names.
///
/// These routes ignore unknown fields, as Consul does. A body that names another datacenter or a
/// peer is refused though, because ignoring that would write to the wrong place.
fn with_body_partition(api: Api, body: &JsonBody) -> Result<Api> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct TargetFields {
        datacenter: Option<String>,
        partition: Option<Partition>,
        peer_name: Option<String>,
    }
    let TargetFields {
        datacenter,
        partition,
        peer_name,
    } = body.parse_lenient()?;
    let local_datacenter = api.mesh.datacenter();
    ensure!(
        datacenter.is_none_or(|name| name.eq_ignore_ascii_case(local_datacenter.as_str())),
        Invalid.at("Datacenter"),
        "must be this server's datacenter, {local_datacenter}"
    );
    ensure!(
        peer_name.is_none(),
        Invalid.at("PeerName"),
        "only a peering can change a peer's services"
    );
    api.with_body_partition(&partition.unwrap_or_default())
}
