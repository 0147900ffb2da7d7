//! Sends heartbeats to the servers, and keeps their copy of this node's services and checks up to
//! date. Consul calls this anti-entropy.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use http::Method;
use tokio::time::Instant;

use super::server_link::{ATTEMPT_TIMEOUT, ServerLink};
use crate::{
    cluster::{
        catalog::{by_node::OwnerId, nodes::NodeHandle},
        store::writer::Writer,
    },
    model::{Instance, Service, name::SIDECAR_SUFFIX},
    remote::request::ApiRequest,
    runtime::{
        backoff::Backoff,
        error::{Error, Quoted, Result, ResultExt},
        secret::Secret,
    },
    server::node::{
        protocol::{
            HEARTBEAT_INTERVAL, NodeDelta, NodeState, RegisteredService, SyncResponse, VERSION,
        },
        registry::service_token_key,
    },
};

/// How often the node's whole state is sent even if nothing seems to have changed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);
/// The longest time that the agent delays its response to a local write while it sends the change
/// to the servers. After that, the write is acknowledged anyway.
const SYNC_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The result of the last attempt to send the node's state to the servers.
#[derive(Clone, Default, PartialEq)]
pub(super) struct SyncStatus {
    /// The version of the local catalog that was sent, whether or not the attempt succeeded.
    attempted_version: u64,
    /// The fingerprint of the servers' copy of this node, or `None` if that copy is out of date.
    pub(super) fingerprint: Option<String>,
    /// The servers' reason for each service that they refuse to list, by service ID.
    pub(super) refused: BTreeMap<String, String>,
    /// Whether a server failed to store the state, for example because its store is full.
    store_failed: bool,
}

impl ServerLink {
    /// Waits until the changes made to this node so far have come back from the servers. Returns at
    /// once if the agent is offline, and otherwise within [`SYNC_WAIT_TIMEOUT`].
    pub(super) async fn wait_for_sync(&self) {
        let version = self.local_version();
        let mut status = self.sync_status.watch();
        if !self.is_offline() {
            let sent = status.wait_for(|status| status.attempted_version >= version);
            // DNS answers from the agent's view, which must show the changes too.
            let shown = async {
                sent.await;
                self.catch_up().await
            };
            _ = tokio::time::timeout(SYNC_WAIT_TIMEOUT, shown).await;
        }
    }

    /// Has the whole state sent again, because a service may have a new token, which is no change to
    /// the catalog. Returns the servers' reason for each service that they then refuse, by its ID.
    pub(super) async fn resync(&self) -> BTreeMap<String, String> {
        // A sync that is under way may have read the old tokens, and would undo the mark.
        self.wait_for_sync().await;
        self.mark_out_of_date();
        if self.is_offline() {
            return BTreeMap::new();
        }
        let mut status = self.sync_status.watch();
        let sent = status.wait_for(|status| status.fingerprint.is_some());
        let status = tokio::time::timeout(SYNC_WAIT_TIMEOUT, sent).await;
        status
            .map(|status| status.refused.clone())
            .unwrap_or_default()
    }

    /// Registers this node with the servers. Fails if they refuse the node, but succeeds if they
    /// are unreachable.
    pub(super) async fn join(&self) -> Result<()> {
        let joining = async {
            self.send_heartbeat().await?;
            self.send_state().await
        };
        match joining.await {
            Err(error) if error.is_transient() => {
                self.mark_offline();
                Ok(())
            }
            result => result.context("the servers refuse this agent"),
        }
    }

    /// Sends heartbeats and changes forever.
    pub(super) async fn keep_in_sync(&self) {
        tokio::join!(self.send_heartbeats(), self.send_changes());
    }

    /// Makes the agent send its node's whole state again.
    pub(super) fn mark_out_of_date(&self) {
        self.sync_status.update(|status| {
            Some(SyncStatus {
                fingerprint: None,
                ..status.clone()
            })
        });
    }

    /// Sends heartbeats forever.
    async fn send_heartbeats(&self) {
        // Only a heartbeat brings the agent back online, so the delay is short and does not grow.
        let mut backoff = Backoff::new(HEARTBEAT_INTERVAL / 4, HEARTBEAT_INTERVAL / 4);
        loop {
            if self.is_offline() {
                backoff.wait().await;
            } else {
                backoff.reset();
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            }
            _ = self.send_heartbeat().await;
        }
    }

    /// Sends one heartbeat, and triggers a sync if the response shows that the servers' copy of
    /// this node is not the copy that the last sync left there.
    pub(super) async fn send_heartbeat(&self) -> Result<()> {
        let expected_fingerprint = self.sync_status.watch().get().fingerprint.clone();
        let request = self
            .node_request(Method::PUT, "heartbeat")
            .param("id", &self.agent_id);
        let response = self
            .send_with_failover(request)
            .await
            .inspect_err(|_| self.mark_offline())?;
        self.mark_online();
        let decoded = response.optional().and_then(|response| {
            response
                .map(|response| response.decode::<SyncResponse>())
                .transpose()
        });
        let actual_fingerprint = match &decoded {
            Ok(Some(response)) => Some(&response.fingerprint),
            Ok(None) | Err(_) => None,
        };
        if actual_fingerprint != expected_fingerprint.as_ref() {
            // Leave the status alone if a sync has finished since the heartbeat was sent.
            self.sync_status.update(|status| {
                (status.fingerprint == expected_fingerprint).then(|| SyncStatus {
                    fingerprint: None,
                    ..status.clone()
                })
            });
        }
        decoded.map(drop)
    }

    /// Sends each change to the node, or its whole state if the servers' copy is out of date. Never
    /// returns.
    async fn send_changes(&self) {
        /// How many attempts in a row must fail before a warning is logged.
        const FIRST_LOGGED_FAILURE: u32 = 3;
        const FAILURES_BETWEEN_LOGS: u32 = 64;

        let mut local_version = self.local_catalog.table.watch_change_count();
        let mut status = self.sync_status.watch();
        let mut backoff = Backoff::new(HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        // At first, everything on the node counts as changed.
        let changes = self.own_node().changes();
        let mut resync_at = Instant::now() + RESYNC_INTERVAL;
        // An attempt that a failover interrupts has not failed, and is repeated sooner.
        let mut failover_backoff = Backoff::new(HEARTBEAT_INTERVAL / 10, HEARTBEAT_INTERVAL / 10);
        loop {
            let attempted_version = status.get().attempted_version;
            tokio::select! {
                _ = local_version.wait_for(|version| *version > attempted_version) => {}
                _ = status.wait_for(|status| status.fingerprint.is_none()) => {}
                () = tokio::time::sleep_until(resync_at) => {}
            }
            self.offline_since().wait_for(Option::is_none).await;
            let failover = self.client().next_failover();
            let sending = async {
                // The whole state is due until this attempt has succeeded, even if it is interrupted.
                let was_due_at = std::mem::replace(&mut resync_at, Instant::now());
                // The version is read first, so that it covers no change that is not sent.
                let version = self.local_version();
                let changed = changes.take();
                if resync_at < was_due_at && self.send_delta(version, changed).await.is_some() {
                    resync_at = was_due_at;
                } else {
                    self.send_state().await?;
                    resync_at = Instant::now() + RESYNC_INTERVAL;
                }
                Ok::<_, Error>(())
            };
            let result = tokio::select! {
                result = sending => result,
                () = failover => {
                    failover_backoff.wait().await;
                    continue;
                }
            };
            match result {
                Ok(()) => {
                    if backoff.failures() >= FIRST_LOGGED_FAILURE {
                        tracing::info!("the servers accept this node's state again");
                    }
                    backoff.reset();
                }
                Err(error) => {
                    // `backoff` counts this failure only in `wait` below, so its count is one too
                    // low here.
                    if backoff.failures() % FAILURES_BETWEEN_LOGS == FIRST_LOGGED_FAILURE - 1 {
                        tracing::warn!(%error, "the servers do not accept this node's state");
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    /// Sends only the services in `changed`, which bring the servers' copy up to the local `version`.
    /// Returns `None` if the whole state has to be sent instead. That includes a server of an earlier
    /// release, which does not know the method.
    async fn send_delta(&self, version: u64, changed: BTreeSet<OwnerId>) -> Option<()> {
        let status = self.sync_status.watch().get();
        let base = status
            .fingerprint
            .clone()
            .filter(|_| status.refused.is_empty())?;
        // An owner of `None` is the node itself, whose checks are part of every instance.
        let changed: Vec<_> = changed.into_iter().collect::<Option<_>>()?;
        let node = self.own_node();
        let collect = |writer: &mut Writer<'_>| {
            let mut delta = NodeDelta {
                agent_id: self.agent_id.clone(),
                base: base.clone(),
                changed: Vec::new(),
                removed: Vec::new(),
            };
            for (namespace, id) in &changed {
                match node.instance(namespace, id) {
                    Some(instance) => delta.changed.push(self.registered(writer, &instance)?),
                    None => delta.removed.push((namespace.clone(), id.clone())),
                }
            }
            Ok(delta)
        };
        let delta = self.local_catalog.replica.write(collect).await.ok()?;
        let request = self.node_request(Method::PATCH, "node").json(&delta).ok()?;
        let response: SyncResponse = self.client().send(&request).await.ok()?.decode().ok()?;
        self.sync_status.publish(SyncStatus {
            attempted_version: version,
            fingerprint: Some(response.fingerprint),
            ..SyncStatus::default()
        });
        Some(())
    }

    /// Sends the node's whole state once, and publishes the result in `sync_status`.
    async fn send_state(&self) -> Result<()> {
        let attempted_version = self.local_version();
        let previous = self.sync_status.watch().get();
        let mut store_failed = previous.store_failed;
        let result = async {
            let replica = &self.local_catalog.replica;
            // This transaction writes nothing. `node_state` reads the services' tokens through it.
            let state = replica.write(|writer| self.node_state(writer)).await?;
            let request = self.node_request(Method::PUT, "node").json(&state)?;
            let response = self.client().send(&request).await?;
            store_failed = response.status.is_server_error();
            // While the servers' shared store refuses the write, only the server that was asked
            // knows the new state. So send the state to every server, which then serves this node's
            // failing checks from memory. Send it once more after the store has recovered, so that
            // the servers stop doing so.
            if (store_failed || previous.store_failed) && self.client().server_count() > 1 {
                self.client()
                    .broadcast(&request.timeout(ATTEMPT_TIMEOUT))
                    .await;
            }
            response.decode::<SyncResponse>()
        }
        .await;
        let (fingerprint, refused) = match &result {
            Ok(response) => (Some(response.fingerprint.clone()), response.refused.clone()),
            Err(_) => (None, previous.refused.clone()),
        };
        for (id, reason) in &refused {
            if previous.refused.get(id) != Some(reason) {
                tracing::warn!(
                    "the servers will not list the service {}: {}",
                    Quoted(id),
                    Quoted(reason)
                );
            }
        }
        self.sync_status.publish(SyncStatus {
            attempted_version,
            fingerprint,
            refused,
            store_failed,
        });
        result.map(drop)
    }

    /// Returns a counter that increases with every change to the local catalog.
    fn local_version(&self) -> u64 {
        *self.local_catalog.table.watch_change_count().get()
    }

    /// Collects this node's services and checks from the local catalog.
    fn node_state(&self, writer: &Writer<'_>) -> Result<NodeState> {
        let node_view = self
            .local_catalog
            .watch_node(self.remote.partition_name(), &self.node.name)
            .get();
        let mut services = Vec::new();
        let mut checks = Vec::new();
        if let Some(node_view) = Option::as_ref(&node_view) {
            checks.extend(node_view.node_checks.clone());
            for instance in &node_view.instances {
                services.push(self.registered(writer, instance)?);
            }
        }
        Ok(NodeState {
            agent_id: self.agent_id.clone(),
            address: self.node.address.clone(),
            details: self.node_details.clone(),
            port: self.port,
            version: VERSION.into(),
            checks,
            services,
            known_servers: self.client().server_count(),
        })
    }

    fn own_node(&self) -> NodeHandle<'_> {
        self.local_catalog
            .node(self.remote.partition_name(), &self.node.name)
    }

    fn registered(&self, writer: &Writer<'_>, instance: &Instance) -> Result<RegisteredService> {
        Ok(RegisteredService {
            service: instance.service.clone(),
            checks: instance.checks.clone(),
            token: self.registration_token(writer, &instance.service)?,
        })
    }

    /// Returns the token that `service` was registered with, or else the agent's default token. A
    /// sidecar that was registered as part of its service uses the token of that service.
    fn registration_token(&self, writer: &Writer<'_>, service: &Service) -> Result<Option<Secret>> {
        let parent_id = service
            .id
            .strip_suffix(SIDECAR_SUFFIX)
            .filter(|_| service.registered_as_sidecar);
        let key = service_token_key(&service.namespace, parent_id.unwrap_or(&service.id));
        // `get` would add a condition to the transaction for each key, and a node can have more
        // services than a transaction may have conditions. `scan` adds no condition.
        match writer.scan(&key).next() {
            Some((found_key, record)) if **found_key == *key => record.json().map(Some),
            _ => Ok(self.node_tokens().get().default.clone()),
        }
    }

    /// Builds a request to `/v1/meshpact/<route>/<node>`. The request names the datacenter, so that
    /// the servers of a different cluster refuse an agent that was pointed at them by mistake.
    pub(super) fn node_request(&self, method: Method, route: &str) -> ApiRequest {
        ApiRequest::new(method, "/v1/meshpact")
            .segment(route)
            .segment(&self.node.name)
            .partition(self.remote.partition_name())
            .param("dc", self.remote.datacenter())
    }
}
