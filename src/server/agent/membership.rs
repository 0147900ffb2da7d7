//! Ends an agent's work for its node: the agent either leaves the cluster, or stays a member because
//! it is about to be restarted.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::Method;
use tokio_util::sync::CancellationToken;

use super::server_link::ServerLink;
use crate::runtime::{
    error::{Result, ResultExt},
    lifecycle::{Lifecycle, Phase},
};

#[derive(Default)]
pub(super) struct Membership {
    /// Whether the node stays in the cluster when the agent shuts down.
    stays: AtomicBool,
    is_leaving: CancellationToken,
    /// Locked while the agent sends heartbeats and changes, either of which would bring back a node
    /// that has just left.
    syncing: tokio::sync::Mutex<()>,
}

impl Membership {
    pub(super) fn stay(&self) {
        self.stays.store(true, Relaxed);
    }
}

impl ServerLink {
    /// Keeps the node in the cluster until the agent leaves or `lifecycle` drains.
    pub(super) async fn remain_member(self: Arc<Self>, lifecycle: Lifecycle) {
        let _drain_guard = lifecycle.drain_guard();
        let syncing = self.membership.syncing.lock().await;
        tokio::select! {
            biased;
            () = self.membership.is_leaving.cancelled() => return,
            () = lifecycle.reached(Phase::Draining) => {}
            () = self.keep_in_sync() => {}
        }
        drop(syncing);
        if !self.membership.stays.load(Relaxed) {
            if let Err(error) = self.leave_cluster().await {
                tracing::warn!("{error}");
            }
        } else if !self.is_offline() {
            // This gives the restart the whole time of the lease.
            _ = self.send_heartbeat().await;
        }
    }

    /// Removes the node and its services from the catalog, which also ends its sessions.
    pub(super) async fn leave_cluster(&self) -> Result<()> {
        self.membership.is_leaving.cancel();
        let _not_syncing = self.membership.syncing.lock().await;
        let request = self
            .node_request(Method::DELETE, "node")
            .param("id", &self.agent_id);
        let response = self.send_with_failover(request).await;
        response
            .and_then(|response| response.optional().map(drop))
            .context("cannot leave the cluster, so this node will turn critical instead")
    }
}
