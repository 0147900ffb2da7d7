//! The state that an agent stores besides its registrations, so that it can restart while the
//! servers are unreachable.
//!
//! ```text
//! agent/memory                  `AgentState`: the agent's identity, default token and DNS token
//! agent/view                    the cached snapshot of the catalog
//! agent/view-time               when that snapshot was fetched
//! agent/token/<namespace>/<id>  the token that a service was registered with
//! ```

use serde::{Deserialize, Serialize};

use crate::{
    cluster::{
        AGENT_STATE_KEY,
        store::{replica::Replica, writer::Writer},
    },
    model::{Datacenter, Partition},
    remote::{Remote, builder::RemoteBuilder, request::ApiRequest},
    runtime::{
        error::{Quoted, Result, ensure},
        secret::Secret,
    },
    server::node::auth::{
        anonymous_secret, node_tokens::NodeTokens, resolved_token::ResolvedToken,
    },
};

/// The identity and the tokens of an agent. The names of the fields are part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct AgentState {
    /// A random ID, by which the servers tell apart two agents that claim the same node name.
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(super) node: String,
    datacenter: Datacenter,
    partition: Partition,
    /// The permissions of a request without a token. `None` if the default token is not valid, or
    /// has not been resolved yet.
    #[serde(rename = "DefaultWarrant")]
    pub(super) default_permissions: Option<ResolvedToken>,
    /// The permissions of DNS queries. `None` if their token is not valid, or has not been resolved
    /// yet.
    #[serde(default, rename = "DnsWarrant")]
    pub(super) dns_permissions: Option<ResolvedToken>,
    #[serde(default)]
    pub(super) tokens: NodeTokens,
}

impl AgentState {
    /// Loads the stored state, or creates the state of a new agent without storing it. Also returns
    /// a client for the servers. Only a new agent needs a server to be reachable.
    pub(super) async fn load_or_create(
        replica: &Replica,
        servers: RemoteBuilder,
        node: Option<&str>,
    ) -> Result<(Self, Remote)> {
        let read = |writer: &mut Writer<'_>| {
            // Only a server's store has the CA's record, `authority`, or is shared between nodes.
            let belongs_to_server =
                writer.record("authority").is_some() || replica.store.is_shared();
            ensure!(
                !belongs_to_server,
                Conflict,
                "the store is a server's; give the agent one of its own"
            );
            writer.get::<Self>(AGENT_STATE_KEY)
        };
        if let Some(stored) = replica.write(read).await? {
            let remote = servers
                .connect_with_datacenter(Some(stored.datacenter.clone()))
                .await?;
            ensure!(
                node.is_none_or(|node| node.eq_ignore_ascii_case(&stored.node))
                    && *remote.partition_name() == stored.partition,
                Conflict,
                "the data directory belongs to the node {} of the partition {}",
                Quoted(&stored.node),
                stored.partition
            );
            return Ok((stored, remote));
        }
        ensure!(
            node.is_some(),
            Invalid.resolved_by("node_name"),
            "a new agent needs a name for its node"
        );
        let remote = servers.connect().await?;
        let response = remote.client().read(&resolve_token_request(None)).await?;
        ensure!(
            response.status != http::StatusCode::NOT_FOUND,
            Unsupported,
            "an agent needs meshpact servers, and this is Consul"
        );
        let state = Self {
            id: uuid::Uuid::new_v4().to_string(),
            node: node.unwrap_or_default().into(),
            datacenter: remote.datacenter().clone(),
            partition: remote.partition_name().clone(),
            default_permissions: (response.status != http::StatusCode::FORBIDDEN)
                .then(|| response.decode())
                .transpose()?,
            dns_permissions: None,
            tokens: NodeTokens::default(),
        };
        Ok((state, remote))
    }

    /// Returns whether the cluster has ACLs. Assumes that it does if the default token's
    /// permissions are unknown.
    pub(super) fn has_acls(&self) -> bool {
        // `acls_disabled` is true only in a cluster without ACLs, not for a management token.
        !self
            .default_permissions
            .as_ref()
            .is_some_and(ResolvedToken::acls_disabled)
    }

    /// Stores this state, unless the store already has a state.
    pub(super) async fn store_if_new(&self, replica: &Replica) -> Result<()> {
        if replica.record(AGENT_STATE_KEY).is_some() {
            return Ok(());
        }
        replica
            .write(|writer| writer.put(AGENT_STATE_KEY, self))
            .await
    }

    /// Applies `change` to the stored state. Does nothing if no state has been stored yet.
    pub(super) async fn update(replica: &Replica, change: impl Fn(&mut Self) + Sync) -> Result<()> {
        let write = |writer: &mut Writer<'_>| {
            let Some(mut state) = writer.get::<Self>(AGENT_STATE_KEY)? else {
                return Ok(());
            };
            change(&mut state);
            writer.put(AGENT_STATE_KEY, &state)
        };
        replica.write(write).await
    }
}

/// Builds the request that asks a server for the permissions of `token`.
///
/// For `None`, the request carries the anonymous token. If it carried no token, the server would
/// use its own default token.
pub(super) fn resolve_token_request(token: Option<&Secret>) -> ApiRequest {
    ApiRequest::get("/v1/meshpact/rights")
        .with_token(Some(token.cloned().unwrap_or_else(anonymous_secret)))
}
