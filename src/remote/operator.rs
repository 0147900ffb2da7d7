//! An operator's view of the cluster's members, and control of the server or agent that a `Remote`
//! is connected to.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{Remote, request::ApiRequest, response::ApiResponse};
use crate::{
    model::check::{NODE_MAINTENANCE_CHECK, SERVICE_MAINTENANCE_PREFIX},
    runtime::{
        clock,
        error::{Result, ensure},
    },
};

/// Lists and removes the cluster's members, and controls the server or agent that receives the
/// requests. Returned by [`Remote::operator`].
///
/// Each method fails with `Denied` if the ACL token lacks the permission, and with `Unavailable` or
/// `TimedOut` if no server responds.
#[derive(Clone, Debug)]
pub struct OperatorHandle(pub(super) Remote);

/// A server or an agent.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Member {
    /// The name of the member's node.
    pub name: String,
    /// The host name or IP address of that node.
    pub address: String,
    /// Whether the member is a server rather than an agent.
    #[serde(rename = "Server")]
    pub is_server: bool,
    /// Whether the member is in contact with the cluster.
    #[serde(rename = "Alive")]
    pub is_alive: bool,
    /// The version of the member's program.
    pub version: String,
}

/// A node or a service that is in maintenance mode.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Maintenance {
    /// The service's ID, or `None` for the whole node.
    #[serde(rename = "ServiceID")]
    pub service_id: Option<String>,
    /// The reason that was given.
    pub reason: String,
}

impl OperatorHandle {
    /// Lists the servers, and the agents of this partition, by name. The list leaves out the nodes
    /// that the ACL token may not read.
    ///
    /// # Errors
    ///
    /// Fails as [every method](Self) can.
    pub async fn members(&self) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct ListedMember {
            name: String,
            addr: String,
            status: u8,
            tags: HashMap<String, String>,
        }
        /// The status of a live member in Consul's gossip protocol.
        const ALIVE: u8 = 1;

        let listed: Vec<ListedMember> = self.read("/v1/agent/members").await?.read()?;
        let convert = |mut listed: ListedMember| Member {
            name: listed.name,
            address: listed.addr,
            is_server: listed.tags.get("role").is_some_and(|role| role == "consul"),
            is_alive: listed.status == ALIVE,
            version: listed.tags.remove("build").unwrap_or_default(),
        };
        let mut members: Vec<_> = listed.into_iter().map(convert).collect();
        members.sort_by(|first, second| first.name.cmp(&second.name));
        Ok(members)
    }

    /// Removes a member that is no longer running, together with its node and that node's services.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if there is no such member, and with `Conflict` if it is running.
    pub async fn force_leave(&self, node: &str) -> Result<()> {
        self.write(ApiRequest::put("/v1/agent/force-leave").segment(node))
            .await
    }

    /// Makes the server or agent read its files again.
    ///
    /// # Errors
    ///
    /// Fails with the node's reason if it refuses the files, or if the servers refuse a service in them.
    pub async fn reload(&self) -> Result<()> {
        self.at_one_node()?
            .write(ApiRequest::put("/v1/agent/reload"))
            .await
    }

    /// Takes the agent out of the cluster, and stops it. Its services leave the catalog, and its
    /// sessions end.
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` at a server.
    pub async fn leave(&self) -> Result<()> {
        self.at_one_node()?
            .write(ApiRequest::put("/v1/agent/leave"))
            .await
    }

    /// Puts the service with the ID `service` in maintenance mode, or the whole node if that is
    /// `None`. A service in maintenance mode is critical, and so gets no calls.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the node has no such service.
    pub async fn start_maintenance(&self, service: Option<&str>, reason: &str) -> Result<()> {
        let request = maintenance_request(service, true);
        self.at_one_node()?
            .write(request.param("reason", reason))
            .await
    }

    /// Ends the maintenance of the service with the ID `service`, or of the node if that is `None`.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the node has no such service.
    pub async fn end_maintenance(&self, service: Option<&str>) -> Result<()> {
        self.at_one_node()?
            .write(maintenance_request(service, false))
            .await
    }

    /// Lists what is in maintenance mode on the node.
    ///
    /// # Errors
    ///
    /// Fails as [every method](Self) can.
    pub async fn maintenance(&self) -> Result<Vec<Maintenance>> {
        #[derive(Deserialize)]
        struct ListedCheck {
            #[serde(rename = "Notes")]
            notes: String,
        }
        let checks: BTreeMap<String, ListedCheck> = self
            .at_one_node()?
            .read("/v1/agent/checks")
            .await?
            .decode()?;
        let to_maintenance = |(id, check): (String, ListedCheck)| {
            let service_id = match id.as_str() {
                NODE_MAINTENANCE_CHECK => None,
                _ => Some(id.strip_prefix(SERVICE_MAINTENANCE_PREFIX)?.into()),
            };
            Some(Maintenance {
                service_id,
                reason: check.notes,
            })
        };
        Ok(checks.into_iter().filter_map(to_maintenance).collect())
    }

    /// Returns when the cluster stops trusting each root that a rotation has replaced. The keys are
    /// the names in [`TrustBundle::expiries`](crate::parts::TrustBundle::expiries). The map is empty
    /// for Consul, which does not report these times.
    ///
    /// # Errors
    ///
    /// Fails as [every method](Self) can.
    pub async fn trust_ends(&self) -> Result<BTreeMap<String, SystemTime>> {
        let Some(response) = self.read("/v1/meshpact/ca/trust-ends").await?.optional()? else {
            return Ok(BTreeMap::new());
        };
        let ends: BTreeMap<String, String> = response.decode()?;
        let parse = |(id, end): (String, String)| Some((id, clock::from_rfc3339(&end)?));
        Ok(ends.into_iter().filter_map(parse).collect())
    }

    /// Fails if the client has several addresses, of which any could receive the request.
    fn at_one_node(&self) -> Result<&Self> {
        ensure!(
            self.0.client().server_count() == 1,
            Invalid,
            "this acts on one server or agent, but there are several addresses; give only that node's"
        );
        Ok(self)
    }

    async fn read(&self, path: &str) -> Result<ApiResponse> {
        let request = ApiRequest::get(path).partition(self.0.partition_name());
        self.0.client().read(&request).await
    }

    async fn write(&self, request: ApiRequest) -> Result<()> {
        let request = request.partition(self.0.partition_name());
        self.0.backend.write(request).await.map(drop)
    }
}

fn maintenance_request(service: Option<&str>, enable: bool) -> ApiRequest {
    let request = match service {
        Some(id) => ApiRequest::put("/v1/agent/service/maintenance").segment(id),
        None => ApiRequest::put("/v1/agent/maintenance"),
    };
    request.param("enable", enable)
}
