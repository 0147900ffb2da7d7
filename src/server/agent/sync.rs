//! Keeping this node alive at the servers, and their copy of it as it is here.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use http::Method;

use super::client::{ATTEMPT_TIMEOUT, ServerLink};
use crate::{
    cluster::store::writer::Writer,
    model::name::SIDECAR_SUFFIX,
    remote::call::ApiRequest,
    runtime::{
        error::{Quoted, Result, ResultExt},
        lifecycle::{Lifecycle, Phase},
    },
    server::node::{
        protocol::{HEARTBEAT, NodeState, RegisteredService, SyncResponse, VERSION},
        registry::token_key,
    },
};

/// It is sent again after this long even if nothing seems to have changed.
const REPEAT: Duration = Duration::from_secs(60);
/// How long a registration waits to be seen by the servers before it is acknowledged all the same.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct SyncProgress {
    /// The last change of the local catalog that was sent, whatever came of it.
    attempted: u64,
    /// Of the servers' copy when it was last right. `None` if it is not.
    pub(super) fingerprint: Option<String>,
    pub(super) refused: BTreeMap<String, String>,
    /// Whether a server has failed to store the last state, as one with a full store does.
    is_unstored: bool,
}

impl ServerLink {
    /// Waits until the servers show the changes made here so far, if they are there to.
    pub(crate) async fn flush(&self) {
        let (wanted, mut progress) = (
            *self.catalog.table.watch_everything().get(),
            self.progress.watch(),
        );
        if !self.is_away() {
            _ = tokio::time::timeout(
                FLUSH_TIMEOUT,
                progress.wait_for(|it| it.attempted >= wanted),
            )
            .await;
        }
    }

    /// Fails if the servers refuse this node, but not if they are away.
    pub(crate) async fn join(&self) -> Result<()> {
        let joined = async {
            self.beat().await?;
            self.send_state().await
        };
        match joined.await {
            Err(error) if error.is_transient() => {
                self.note_absence();
                Ok(())
            }
            outcome => outcome.context("the servers refuse this agent"),
        }
    }

    /// Leaves the cluster when `lifecycle` drains.
    pub(super) async fn keep_mirroring(self: Arc<Self>, lifecycle: Lifecycle) {
        let _busy = lifecycle.busy();
        let beating = async {
            loop {
                tokio::time::sleep(if self.is_away() {
                    HEARTBEAT / 4
                } else {
                    HEARTBEAT
                })
                .await;
                _ = self.beat().await;
            }
        };
        tokio::select! {
            () = lifecycle.reached(Phase::Draining) => {}
            () = beating => {}
            () = self.send_changes() => {}
        }
        let left = self
            .ask(
                self.call(Method::DELETE, "node")
                    .param("id", &self.agent_id),
            )
            .await;
        if let Err(error) = left.and_then(|reply| reply.optional()) {
            tracing::warn!(%error, "cannot leave the cluster; this node will turn critical instead");
        }
    }

    async fn beat(&self) -> Result<()> {
        let known = self.progress.watch().get().fingerprint.clone();
        let reply = self
            .ask(
                self.call(Method::PUT, "heartbeat")
                    .param("id", &self.agent_id),
            )
            .await;
        let reply = reply.inspect_err(|_| self.note_absence())?;
        self.note_presence();
        let receipt = reply
            .optional()
            .and_then(|reply| reply.map(|it| it.decode::<SyncResponse>()).transpose());
        if receipt
            .as_ref()
            .ok()
            .and_then(Option::as_ref)
            .map(|it| &it.fingerprint)
            != known.as_ref()
        {
            self.progress.update(|now| {
                (now.fingerprint == known).then(|| SyncProgress {
                    fingerprint: None,
                    ..now.clone()
                })
            });
        }
        receipt.map(drop)
    }

    /// Never returns.
    async fn send_changes(&self) {
        let (mut changes, mut progress, mut failures) = (
            self.catalog.table.watch_everything(),
            self.progress.watch(),
            0_u32,
        );
        loop {
            let attempted = progress.get().attempted;
            tokio::select! {
                _ = changes.wait_for(|count| *count > attempted) => {}
                _ = progress.wait_for(|it| it.fingerprint.is_none()) => {}
                () = tokio::time::sleep(REPEAT) => {}
            }
            self.away_since().wait_for(Option::is_none).await;
            let moved_on = self.client().moved_on();
            let sent = tokio::select! {
                sent = self.send_state() => sent,
                () = moved_on => {
                    tokio::time::sleep(HEARTBEAT / 10).await;
                    continue;
                }
            };
            if sent.is_ok() && failures >= 3 {
                tracing::info!("the servers take this node's state again");
            }
            failures = if sent.is_ok() { 0 } else { failures + 1 };
            if let Err(error) = sent {
                if failures % 64 == 3 {
                    tracing::warn!(%error, "the servers do not take this node's state");
                }
                tokio::time::sleep(HEARTBEAT).await;
            }
        }
    }

    async fn send_state(&self) -> Result<()> {
        let attempted = *self.catalog.table.watch_everything().get();
        let before = self.progress.watch().get();
        let mut is_unstored = before.is_unstored;
        let sent = async {
            let state = self
                .catalog
                .replica
                .write(|writer| self.state(writer))
                .await?;
            let call = self.call(Method::PUT, "node").json(&state)?;
            let reply = self.client().send(&call).await?;
            is_unstored = reply.status.is_server_error();
            // The other servers cannot learn this state from the store, so each is told: for as long as that lasts,
            // and once more to withdraw the failures that they show from memory.
            if (is_unstored || before.is_unstored) && self.client().server_count() > 1 {
                self.client()
                    .broadcast(&call.timeout(ATTEMPT_TIMEOUT))
                    .await;
            }
            reply.decode::<SyncResponse>()
        };
        let sent = sent.await;
        let refused = sent
            .as_ref()
            .map_or(&before.refused, |receipt| &receipt.refused)
            .clone();
        for (id, why) in refused
            .iter()
            .filter(|(id, why)| before.refused.get(*id) != Some(why))
        {
            tracing::warn!(
                "the servers will not list the service {}: {}",
                Quoted(id),
                Quoted(why)
            );
        }
        let fingerprint = sent
            .as_ref()
            .ok()
            .map(|receipt| receipt.fingerprint.clone());
        self.progress.publish(SyncProgress {
            attempted,
            fingerprint,
            refused,
            is_unstored,
        });
        sent.map(drop)
    }

    fn state(&self, writer: &Writer<'_>) -> Result<NodeState> {
        let view = self
            .catalog
            .watch_node(self.remote.partition_name(), &self.node.name)
            .get();
        let mut services = Vec::new();
        for instance in view.iter().flat_map(|view| &view.instances) {
            let service = instance.service.clone();
            let owner = service
                .id
                .strip_suffix(SIDECAR_SUFFIX)
                .filter(|_| service.made_as_sidecar);
            let key = token_key(&service.namespace, owner.unwrap_or(&service.id));
            // Not guarded, since there can be more of them than a write has conditions.
            let token = writer
                .scan(&key)
                .next()
                .filter(|(found, _)| ***found == *key);
            let token = token.map(|(_, record)| record.json()).transpose()?;
            let token = token.or_else(|| self.node_tokens().get().default.clone());
            services.push(RegisteredService {
                service,
                checks: instance.checks.clone(),
                token,
            });
        }
        Ok(NodeState {
            agent_id: self.agent_id.clone(),
            address: self.node.address.clone(),
            port: self.port,
            version: VERSION.into(),
            checks: view
                .iter()
                .flat_map(|view| view.node_checks.clone())
                .collect(),
            services,
            known_servers: self.client().server_count(),
        })
    }

    /// The datacenter is named, so that an agent that is pointed at another cluster is refused.
    fn call(&self, method: Method, route: &str) -> ApiRequest {
        let call = ApiRequest::new(method, "/v1/meshpact")
            .segment(route)
            .segment(&self.node.name);
        call.partition(self.remote.partition_name())
            .param("dc", self.remote.datacenter())
    }
}
