//! [`NodesHandle`], which writes to the catalog directly, for nodes that run no agent.

use std::{collections::HashMap, sync::Arc};

use serde::Deserialize;
use serde_json::json;

use super::{Remote, request::ApiRequest};
use crate::{
    model::{Check, Instance, InstanceKey, Namespace, Node, Service},
    runtime::error::Result,
};

/// Maintains the instances on nodes that run no agent, for a program that copies another inventory into
/// the catalog. Created by [`Remote::nodes`].
///
/// [`Mesh::catalog`](crate::Mesh::catalog) registers an instance on the node of the agent or server that
/// takes the request, so the instance depends on that node's health. This handle registers an instance on
/// its own [`node`](Instance::node). Nothing runs its checks: they keep the status that you give them.
///
/// # Errors
///
/// Each method fails with `Denied` if the ACL token lacks the permission, and with `Unavailable` or
/// `TimedOut` if no server responds.
#[derive(Clone, Debug)]
pub struct NodesHandle(pub(super) Remote);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeServices {
    node: Arc<Node>,
    services: Vec<Service>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedCheck {
    #[serde(default)]
    namespace: Namespace,
    #[serde(flatten)]
    check: Check,
}

impl NodesHandle {
    /// Adds or replaces `instance`, its node, and each of its checks.
    ///
    /// # Errors
    ///
    /// Also fails with `Invalid` or `TooLarge` if the instance breaks a rule of the catalog.
    pub async fn register(&self, instance: &Instance) -> Result<()> {
        let node = &instance.node;
        let body = json!({
            "ID": node.id,
            "Node": node.name,
            "Address": node.address,
            "TaggedAddresses": node.tagged_addresses,
            "NodeMeta": node.meta,
            "Locality": node.locality,
            "Service": instance.service,
            "Checks": instance.checks,
        });
        self.write(ApiRequest::put("/v1/catalog/register").json(&body)?)
            .await
    }

    /// Removes an instance and its checks. Succeeds if there is no such instance.
    ///
    /// # Errors
    ///
    /// See [the handle](Self#errors).
    pub async fn deregister(&self, instance: &InstanceKey) -> Result<()> {
        let body = json!({"Node": instance.node, "ServiceID": instance.id});
        let request = ApiRequest::put("/v1/catalog/deregister").namespace(&instance.namespace);
        self.write(request.json(&body)?).await
    }

    /// Returns the instances on `node` in every namespace, each with its own checks.
    ///
    /// # Errors
    ///
    /// See [the handle](Self#errors).
    pub async fn instances(&self, node: &str) -> Result<Vec<Instance>> {
        let request = |path| {
            ApiRequest::get(path)
                .segment(node)
                .partition(self.0.partition_name())
        };
        let mut services = request("/v1/catalog/node-services");
        if self.0.backend.0.is_meshpact {
            services = services.param("ns", "*");
        }
        let listing = self.0.client().read(&services).await?;
        let listed_checks = self.0.client().read(&request("/v1/health/node")).await?;
        let Some(NodeServices { node, services }) = listing.read()? else {
            return Ok(Vec::new());
        };
        let mut checks = HashMap::<_, Vec<_>>::new();
        for ListedCheck { namespace, check } in listed_checks.decode::<Vec<_>>()? {
            checks
                .entry((namespace, check.service_id.clone()))
                .or_default()
                .push(check);
        }
        let instance = |service: Service| {
            let key = (service.namespace.clone(), service.id.clone());
            Instance {
                checks: checks.remove(&key).unwrap_or_default(),
                node: node.clone(),
                service,
            }
        };
        Ok(services.into_iter().map(instance).collect())
    }

    async fn write(&self, request: ApiRequest) -> Result<()> {
        let request = request.partition(self.0.partition_name());
        let response = self.0.client().send(&request).await;
        self.0.backend.note_catalog_write();
        response?.error_for_status().map(drop)
    }
}
