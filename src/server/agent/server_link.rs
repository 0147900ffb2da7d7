//! An agent's shared state, and its client for the servers. This file also tracks whether any
//! server is reachable.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    membership::Membership, relay::Lingering, state::AgentState, sync::SyncStatus,
    token_cache::TokenCache, view::AgentView,
};
use crate::{
    cluster::catalog::stored::StoredCatalog,
    model::{Node, metrics::Encoder},
    remote::{Remote, client::Client, request::ApiRequest, response::ApiResponse},
    runtime::{
        clock,
        error::Result,
        lifecycle::Lifecycle,
        watch::{Publisher, Watch},
    },
    server::node::{auth::node_tokens::NodeTokens, member::NodeDetails},
};

/// How long one server gets to respond before the next server is tried. The timeout is short
/// because a client of the agent is usually waiting for the result.
pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(1500);

/// An agent's connection to the servers, with the state that the agent syncs to them and the data
/// that it caches from them.
pub(crate) struct ServerLink {
    pub(super) remote: Remote,
    pub(super) view: AgentView,
    pub(super) lingering: Arc<Lingering>,
    /// The catalog in the agent's own store, which contains only this node.
    pub(super) local_catalog: Arc<StoredCatalog>,
    pub(super) node: Arc<Node>,
    pub(super) node_details: NodeDetails,
    pub(super) membership: Membership,
    /// The port of the agent's HTTP API.
    pub(super) port: u16,
    pub(super) agent_id: String,
    offline_since: Publisher<Option<SystemTime>>,
    pub(super) sync_status: Publisher<SyncStatus>,
    pub(super) token_cache: TokenCache,
    /// The agent's default token and DNS token.
    pub(super) node_tokens: Publisher<NodeTokens>,
    /// This lock is held while a change to `node_tokens`, or to their permissions, is being stored.
    pub(super) node_tokens_lock: tokio::sync::Mutex<()>,
}

impl ServerLink {
    /// Creates the link, and loads its caches from the agent's store. Waits for no server.
    pub(super) async fn open(
        remote: Remote,
        state: AgentState,
        local_catalog: &Arc<StoredCatalog>,
        node: &Arc<Node>,
        node_details: NodeDetails,
        port: u16,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            view: AgentView::open(&remote, &local_catalog.replica).await?,
            lingering: Arc::default(),
            token_cache: TokenCache::new(&state),
            node_tokens: Publisher::new(state.tokens),
            node_tokens_lock: Default::default(),
            remote,
            local_catalog: local_catalog.clone(),
            node: node.clone(),
            node_details,
            membership: Membership::default(),
            port,
            agent_id: state.id,
            offline_since: Publisher::new(None),
            sync_status: Publisher::new(SyncStatus::default()),
        }))
    }

    /// Spawns the background tasks, and waits briefly for the node's state to reach the servers.
    pub(super) async fn start(self: &Arc<Self>, lifecycle: &Lifecycle) {
        lifecycle.spawn(self.clone().remain_member(lifecycle.clone()));
        lifecycle.spawn(self.clone().store_view());
        lifecycle.spawn(self.clone().end_lingering());
        lifecycle.spawn(self.clone().follow_node_tokens());
        self.wait_for_sync().await;
    }

    pub(super) fn client(&self) -> &Client {
        self.remote.client()
    }

    /// Sends an idempotent request to each server in turn, until one responds within
    /// [`ATTEMPT_TIMEOUT`] with a status other than 5xx.
    pub(super) async fn send_with_failover(&self, request: ApiRequest) -> Result<ApiResponse> {
        let client = self.client();
        let request = request.timeout(ATTEMPT_TIMEOUT);
        // The last server is tried after the loop, so that its error is returned.
        for _ in 1..client.server_count() {
            match client.send(&request).await {
                Ok(response) if !response.status.is_server_error() => return Ok(response),
                // `generation` identifies the server that responded, so that concurrent requests
                // fail over from it only once.
                Ok(response) => client.fail_over(response.generation),
                // After a transport error, `Client::send` has already moved on to the next server.
                Err(_) => {}
            }
        }
        let response = client.send(&request).await?;
        if response.status.is_server_error() {
            return response.error_for_status();
        }
        Ok(response)
    }

    /// Watches the time at which the agent went offline, which is `None` while it is online.
    ///
    /// The agent is *offline* while it cannot reach any server that can in turn reach the store.
    pub(super) fn offline_since(&self) -> Watch<Option<SystemTime>> {
        self.offline_since.watch()
    }

    pub(super) fn is_offline(&self) -> bool {
        self.offline_since().get().is_some()
    }

    /// Records that no server is reachable. The agent stays offline until a heartbeat succeeds.
    pub(super) fn mark_offline(&self) {
        self.offline_since.update(|since| {
            since.is_none().then(|| {
                tracing::warn!("no server answers; serving from the cached catalog");
                Some(clock::now())
            })
        });
    }

    pub(super) fn mark_online(&self) {
        self.offline_since.update(|since| {
            since.is_some().then(|| {
                tracing::info!("the servers answer again");
                self.remote.feed().reconnect_now();
                None
            })
        });
    }

    /// Returns how far out of date the agent's data may be, or `None` while it is current.
    pub(super) fn cache_age(&self) -> Option<Duration> {
        let feed_stale_since = self.remote.feed().freshness().stale_since();
        let offline_since = *self.offline_since().get();
        feed_stale_since
            .into_iter()
            .chain(offline_since)
            .min()
            .map(clock::since)
            .max(self.view.stale_for())
    }

    pub(super) fn encode_metrics(&self, out: &mut Encoder) {
        let cache_age = self.cache_age();
        let sync_status = self.sync_status.watch().get();
        out.gauge(
            "servers_reachable",
            "Whether this agent can reach a server.",
        )
        .sample(!self.is_offline());
        out.view_age(cache_age);
        out.gauge(
            "store_writable",
            "Whether the store accepts this agent's writes.",
        )
        .sample(self.local_catalog.replica.write_failure().get().is_none());
        // `fingerprint` is `None` while the servers' copy of this node is out of date.
        out.gauge(
            "node_mirrored",
            "Whether the servers accepted this node's last change.",
        )
        .sample(sync_status.fingerprint.is_some());
        out.gauge(
            "services_refused",
            "This node's services that the servers will not list.",
        )
        .sample(sync_status.refused.len());
    }
}
