//! Converts catalog records to the JSON shapes of Consul's API.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Serialize;

use crate::{
    cluster::catalog::nodes::NodeView,
    model::{
        Check, Connect, Health, Instance, Locality, Namespace, Node, PeerName, Proxy, Service,
        ServiceAddress, ServiceKind, ServiceName, Weights, check::is_maintenance, config::Opaque,
    },
};

/// An item of `/v1/health/service`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct HealthItem<'a> {
    node: NodeItem<'a>,
    service: ServiceItem<'a>,
    checks: Vec<CheckItem<'a>>,
}

/// The service of a [`HealthItem`].
#[derive(Serialize)]
struct ServiceItem<'a> {
    #[serde(flatten)]
    service: &'a Service,
    /// Present if the service is not a proxy.
    #[serde(rename = "Proxy", skip_serializing_if = "Option::is_none")]
    empty_proxy: Option<&'a Proxy>,
}

/// What Consul gives as the `Proxy` of a service that is not one. Its Go clients crash on a `null`.
static EMPTY_PROXY: LazyLock<Proxy> = LazyLock::new(Proxy::default);

/// The node of a [`HealthItem`], with the name of the peer that it was imported from, if any.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NodeItem<'a> {
    #[serde(flatten)]
    node: &'a Node,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer_name: Option<&'a PeerName>,
}

/// A health check, as the health and agent routes list it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct CheckItem<'a> {
    node: &'a str,
    #[serde(rename = "CheckID")]
    pub(crate) id: &'a str,
    name: &'a str,
    pub(crate) status: Health,
    notes: &'a str,
    output: &'a str,
    #[serde(rename = "ServiceID")]
    service_id: &'a str,
    service_name: &'a str,
    service_tags: &'a [String],
    #[serde(rename = "Type")]
    kind: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    definition: Option<&'a Opaque>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer_name: Option<&'a PeerName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a Namespace>,
}

/// An item of `/v1/catalog/service`, which has the node's and the service's fields in one object.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CatalogItem<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    node: &'a str,
    address: &'a str,
    datacenter: &'a str,
    tagged_addresses: &'a BTreeMap<String, String>,
    node_meta: &'a BTreeMap<String, String>,
    service_kind: ServiceKind,
    #[serde(rename = "ServiceID")]
    service_id: &'a str,
    service_name: &'a ServiceName,
    service_tags: &'a [String],
    service_address: &'a str,
    service_tagged_addresses: &'a BTreeMap<String, ServiceAddress>,
    service_weights: Weights,
    service_meta: &'a BTreeMap<String, String>,
    service_port: u16,
    service_enable_tag_override: bool,
    service_proxy: &'a Proxy,
    service_connect: &'a Connect,
    service_locality: Option<&'a Locality>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer_name: Option<&'a PeerName>,
}

impl<'a> HealthItem<'a> {
    pub(crate) fn new(
        Instance {
            node,
            service,
            checks,
        }: &'a Instance,
    ) -> Self {
        let mut checks: Vec<_> = checks
            .iter()
            .map(|check| CheckItem::new(node, check, Some(service)))
            .collect();
        // List the node's checks before the service's.
        checks.sort_by_key(|check| (!check.service_id.is_empty(), check.id));
        Self {
            node: NodeItem {
                node,
                peer_name: service.peer.as_ref(),
            },
            service: ServiceItem {
                service,
                empty_proxy: service.proxy.is_none().then_some(&EMPTY_PROXY),
            },
            checks,
        }
    }
}

impl<'a> CheckItem<'a> {
    /// Creates the item for `check`. If `check` is a node check, which has an empty service ID,
    /// `service` supplies only the item's `PeerName`.
    pub(crate) fn new(node: &'a Node, check: &'a Check, service: Option<&'a Service>) -> Self {
        let checked_service = service.filter(|_| !check.service_id.is_empty());
        Self {
            node: &node.name,
            id: &check.id,
            name: &check.name,
            status: check.status,
            notes: &check.notes,
            output: &check.output,
            service_id: &check.service_id,
            service_name: checked_service.map_or("", |service| service.name.as_str()),
            service_tags: checked_service.map_or(&[], |service| &service.tags),
            kind: check
                .definition
                .as_ref()
                .and_then(|definition| definition.kinds().next())
                .or(is_maintenance(check).then_some("maintenance"))
                .unwrap_or_default(),
            definition: check.external_definition.as_deref(),
            peer_name: service.and_then(|service| service.peer.as_ref()),
            namespace: checked_service
                .map(|service| &service.namespace)
                .filter(|it| !it.is_default()),
        }
    }

    /// Returns the checks of a node and of all its services, sorted.
    pub(crate) fn all_on_node(view: &'a NodeView) -> impl Iterator<Item = Self> {
        Self::sorted(view.checks().map(|(check, owner)| {
            Self::new(&view.node, check, owner.map(|instance| &instance.service))
        }))
    }

    /// Sorts `checks` by node and then by ID, as Consul lists them.
    pub(crate) fn sorted(checks: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        let mut checks: Vec<_> = checks.collect();
        checks.sort_by_key(|check| (check.node, check.id));
        checks.into_iter()
    }
}

impl<'a> CatalogItem<'a> {
    pub(crate) fn new(Instance { node, service, .. }: &'a Instance) -> Self {
        Self {
            id: &node.id,
            node: &node.name,
            address: &node.address,
            datacenter: &node.datacenter,
            tagged_addresses: &node.tagged_addresses,
            node_meta: &node.meta,
            service_kind: service.kind,
            service_id: &service.id,
            service_name: &service.name,
            service_tags: &service.tags,
            service_address: &service.address,
            service_tagged_addresses: &service.tagged_addresses,
            service_weights: service.weights,
            service_meta: &service.meta,
            service_port: service.port,
            service_enable_tag_override: service.enable_tag_override,
            service_proxy: service.proxy.as_deref().unwrap_or(&EMPTY_PROXY),
            service_connect: &service.connect,
            service_locality: service.locality.as_ref(),
            peer_name: service.peer.as_ref(),
        }
    }
}
