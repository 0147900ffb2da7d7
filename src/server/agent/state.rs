//! What an agent keeps beside its node, so that it can start while the servers are away.
//!
//! ```text
//! agent/memory                  who it is, and its default and DNS tokens
//! agent/view                    its last view of the catalog
//! agent/token/<namespace>/<id>  the token that a service was registered with
//! ```

use serde::{Deserialize, Serialize};

use crate::{
    cluster::{
        AGENT_KEY,
        store::{replica::Replica, writer::Writer},
    },
    model::{Datacenter, Partition},
    remote::{Remote, builder::RemoteBuilder, call::ApiRequest},
    runtime::{
        error::{Quoted, Result, ensure},
        secret::Secret,
    },
    server::node::auth::{
        anonymous_secret, node_tokens::NodeTokens, resolved_token::ResolvedToken,
    },
};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct AgentState {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub(crate) node: String,
    datacenter: Datacenter,
    partition: Partition,
    /// That of a request without a token. `None` if the default token is not valid.
    pub(super) default_warrant: Option<ResolvedToken>,
    /// Likewise for DNS.
    #[serde(default)]
    pub(super) dns_warrant: Option<ResolvedToken>,
    #[serde(default)]
    pub(super) tokens: NodeTokens,
}

impl AgentState {
    /// Only an agent's first start needs a server.
    pub(super) async fn recall(
        replica: &Replica,
        servers: RemoteBuilder,
        node: Option<&str>,
    ) -> Result<(Self, Remote)> {
        let read = |writer: &mut Writer<'_>| {
            let is_a_clusters = writer.record("authority").is_some() || replica.store.is_shared();
            ensure!(
                !is_a_clusters,
                Conflict,
                "the store is a server's; give the agent one of its own"
            );
            writer.get::<Self>(AGENT_KEY)
        };
        if let Some(known) = replica.write(read).await? {
            let remote = servers.connect_to(Some(known.datacenter.clone())).await?;
            ensure!(
                node.is_none_or(|node| node.eq_ignore_ascii_case(&known.node))
                    && *remote.partition_name() == known.partition,
                Conflict,
                "the data directory belongs to the node {} of the partition {}",
                Quoted(&known.node),
                known.partition
            );
            return Ok((known, remote));
        }
        ensure!(
            node.is_some(),
            Invalid.resolved_by("node_name"),
            "a new agent needs a name for its node"
        );
        let remote = servers.connect().await?;
        let reply = remote.client().read(&rights_call(None)).await?;
        ensure!(
            reply.status != http::StatusCode::NOT_FOUND,
            Unsupported,
            "an agent needs meshpact servers, and this is Consul"
        );
        let memory = Self {
            id: uuid::Uuid::new_v4().to_string(),
            node: node.unwrap_or_default().into(),
            datacenter: remote.datacenter().clone(),
            partition: remote.partition_name().clone(),
            default_warrant: (reply.status != http::StatusCode::FORBIDDEN)
                .then(|| reply.decode())
                .transpose()?,
            dns_warrant: None,
            tokens: NodeTokens::default(),
        };
        Ok((memory, remote))
    }

    pub(crate) fn has_acls(&self) -> bool {
        !self
            .default_warrant
            .as_ref()
            .is_some_and(ResolvedToken::is_unlimited)
    }

    /// Stores the memory of a new agent.
    pub(crate) async fn store(&self, replica: &Replica) -> Result<()> {
        if replica.record(AGENT_KEY).is_some() {
            return Ok(());
        }
        replica.write(|writer| writer.put(AGENT_KEY, self)).await
    }

    /// Changes the stored memory, if it has been stored yet.
    pub(super) async fn edit(replica: &Replica, edit: impl Fn(&mut Self)) -> Result<()> {
        let plan = |writer: &mut Writer<'_>| {
            let Some(mut memory) = writer.get::<Self>(AGENT_KEY)? else {
                return Ok(());
            };
            edit(&mut memory);
            writer.put(AGENT_KEY, &memory)
        };
        replica.write(plan).await
    }
}

/// Asks for the rights of `token`, or else of the anonymous token and not of the server's default one.
pub(super) fn rights_call(token: Option<&Secret>) -> ApiRequest {
    ApiRequest::get("/v1/meshpact/rights")
        .on_behalf_of(Some(token.cloned().unwrap_or_else(anonymous_secret)))
}
