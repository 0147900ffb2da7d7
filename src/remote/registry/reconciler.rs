//! The task that keeps exactly one registration of a workload's or gateway's listener in the
//! catalog, with the listener's latest checks.
//!
//! A registration belongs to the node of the server or agent that received it. After a failover,
//! the listener is therefore registered on a second node, and the old *copy* has to be removed.
//!
//! The service ID does not identify a copy: another process may use the same ID on another node,
//! and two addresses may lead to one node. So each registration carries a *stamp* in the notes of
//! its liveness check. The stamp names this task and counts its registrations, and a copy is
//! outdated if it has any of this task's stamps except the latest.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use futures_util::future::{join, join_all};
use http::HeaderValue;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

use super::{
    Tenancy,
    agent::{Agent, REQUEST_TIMEOUT, StoredCheck, worst_first},
    heartbeats::{Desired, ListenerId, Report},
};
use crate::{
    model::{Check, Health, Instance, Period, ServiceName, check::CheckDefinition},
    remote::{RemoteBackend, request::ApiRequest},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Result, ensure, error},
        log,
    },
};

/// The TTL of a listener's liveness check. If this process dies, its listeners become critical
/// after this time. The agent then removes the listeners after [`DEREGISTER_CRITICAL_AFTER`].
const LISTENER_TTL: Duration = Duration::from_secs(30);
const DEREGISTER_CRITICAL_AFTER: Duration = Duration::from_secs(600);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// The delay between heartbeats, as a [`Backoff`] so that it has jitter.
const HEARTBEAT_DELAY: Backoff = Backoff::new(HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
/// The delays between attempts to remove outdated copies. A copy that has been abandoned for
/// [`LISTENER_TTL`] is critical, so its removal is no longer urgent.
const CLEANUP_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), LISTENER_TTL);
/// How long to wait for a server that the listener has left. That server has failed before, and
/// must not hold up a shutdown.
const FORMER_SERVER_TIMEOUT: Duration = Duration::from_secs(2);

/// Stores one listener's desired state, and tracks where the listener may have copies.
pub(super) struct Reconciler {
    backend: RemoteBackend,
    /// The listener's tenancy (its partition and namespace), and its service ID.
    id: ListenerId,
    /// The start of each of this task's stamps.
    stamp_prefix: String,
    /// The number of registrations that have been attempted.
    registrations: u64,
    /// The latest registration, if it succeeded.
    current: Option<CurrentCopy>,
    /// The servers that may have a copy, by their position in the client's list. Each value is a
    /// *generation*: the client's count of failovers at a time when it was using that server. A
    /// request that is pinned to that generation goes to that server.
    servers: BTreeMap<usize, usize>,
    /// The names under which the listener has been registered.
    names: HashSet<ServiceName>,
    /// Whether the catalog may list an outdated copy.
    is_catalog_suspect: bool,
}

struct CurrentCopy {
    /// The server's position in the client's list.
    server: usize,
    /// The [`Desired::registered_at`] of the instance that was registered. It is not a time, but
    /// the version of the desired state at which the instance was last replaced as a whole.
    registered_at: u64,
    /// An agent keeps this token, and the servers stop listing the copy once it has expired.
    token: Option<HeaderValue>,
    check_ids: HashSet<String>,
}

/// The fields that are read from an item of `/v1/health/service`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedCopy {
    node: ListedNode,
    checks: Vec<StoredCheck>,
}

#[derive(Deserialize)]
struct ListedNode {
    #[serde(rename = "Node")]
    name: String,
}

impl Reconciler {
    pub(super) fn new(backend: RemoteBackend, id: ListenerId) -> Self {
        Self {
            backend,
            id,
            stamp_prefix: format!("Heartbeat of the listener {}, ", Uuid::new_v4()),
            registrations: 0,
            current: None,
            servers: BTreeMap::new(),
            names: HashSet::new(),
            is_catalog_suspect: false,
        }
    }

    /// Stores the desired state after each change and at each heartbeat, and reports each outcome.
    /// Returns once the listener has been deregistered and its copies are gone.
    pub(super) async fn run(
        mut self,
        mut changes: watch::Receiver<Desired>,
        reports: watch::Sender<Report>,
    ) {
        _ = changes.changed().await;
        let mut retry = Backoff::NEARBY;
        let mut cleanup = CleanupSchedule::new();
        loop {
            let desired = changes.borrow_and_update().clone();
            let version = desired.version;
            let Some(instance) = &desired.instance else {
                let outcome = self.deregister().await;
                reports.send_replace(Report { version, outcome });
                cleanup = CleanupSchedule::new();
                let cleaning = self.clean_up(&mut cleanup);
                tokio::select! {
                    _ = changes.changed() => {}
                    _ = tokio::time::timeout(DEREGISTER_CRITICAL_AFTER, cleaning) => {}
                }
                // `retire` returns `false` if the desired state has changed since `version`.
                if self.backend.0.heartbeats.retire(&self.id, version) {
                    return;
                }
                continue;
            };

            let registrations = self.registrations;
            let client = self.backend.0.client.clone();
            let token = client.token();
            let outcome = self.store(instance, desired.registered_at).await;
            let delay = match &outcome {
                Ok(()) => {
                    retry.reset();
                    HEARTBEAT_DELAY.delay_after(1)
                }
                Err(error) => {
                    log::limited!(warn, %error, "cannot renew a listener's registration");
                    retry.next_delay()
                }
            };
            let heartbeat_at = Instant::now() + delay;
            if outcome.is_ok() && self.registrations != registrations {
                // An outdated copy may still be passing, so try to remove it before `reports` says
                // that a failing check has been stored. If the removal fails, `clean_up` retries.
                _ = self.remove_from_catalog().await;
                cleanup = CleanupSchedule::new();
            }
            let is_stored = outcome.is_ok();
            reports.send_replace(Report { version, outcome });

            let idle = async {
                // Without a current copy, an outdated copy may be the only one that callers have.
                if is_stored {
                    self.clean_up(&mut cleanup).await;
                }
                std::future::pending::<()>().await;
            };
            tokio::select! {
                _ = changes.changed() => {}
                () = client.token_replaced(&token) => {}
                _ = tokio::time::timeout_at(heartbeat_at, idle) => {}
            }
        }
    }

    /// Stores `instance` on the current server, or on the next one that responds.
    async fn store(&mut self, instance: &Instance, registered_at: u64) -> Result<()> {
        let mut outcome = Err(error!(Unavailable, "there is no server"));
        for _ in 0..self.backend.0.client.server_count() {
            let generation = self.backend.0.client.generation();
            outcome = self.store_on(generation, instance, registered_at).await;
            if outcome.is_ok() {
                break;
            }
            if self.has_failed_over(generation) {
                continue;
            }
            // The server responds, but refuses the instance's state. The liveness check has not
            // been renewed, and will expire. A failing instance should not have to wait for that.
            if instance.health() == Health::Critical {
                let failed = self.liveness(Health::Critical, "A failing check cannot be stored");
                _ = self.agent(generation).update_check(&failed).await;
            }
            break;
        }
        outcome
    }

    /// Renews the copy on the server of `generation`, or registers one if that server has none.
    async fn store_on(
        &mut self,
        generation: usize,
        instance: &Instance,
        registered_at: u64,
    ) -> Result<()> {
        let server = self.backend.0.client.server_index(generation);
        let token = self.backend.0.client.token();
        let is_registered = self.current.as_ref().is_some_and(|copy| {
            copy.server == server && copy.registered_at == registered_at && copy.token == token
        });
        if is_registered {
            let outcome = self.renew(generation, instance).await;
            // Any refusal may mean that the server has lost the registration, because Consul
            // reports an unknown check in the same way as other failures.
            if outcome.is_ok() || self.has_failed_over(generation) {
                return outcome;
            }
        }

        // A request that fails may still have taken effect, so record the copy first.
        self.current = None;
        self.is_catalog_suspect |= self.registrations > 0;
        self.registrations += 1;
        self.servers.insert(server, generation);
        self.names.insert(instance.service.name.clone());
        let mut liveness_check =
            CheckDefinition::ttl(&self.liveness_id(), LISTENER_TTL, Health::Passing);
        liveness_check.notes = self.latest_stamp();
        liveness_check.deregister_critical_service_after = Period(DEREGISTER_CRITICAL_AFTER);
        self.agent(generation)
            .register(instance, Some(&liveness_check))
            .await?;
        self.current = Some(CurrentCopy {
            server,
            registered_at,
            token,
            check_ids: check_ids(instance),
        });
        Ok(())
    }

    /// Stores every check of `instance`, and only then renews the liveness check.
    ///
    /// Unchanged checks are sent too. The server may have gone back to an older status, through a
    /// snapshot restore or a request that arrived after its timeout.
    async fn renew(&mut self, generation: usize, instance: &Instance) -> Result<()> {
        let agent = self.agent(generation);
        for check in worst_first(&instance.checks) {
            let is_registered = |copy: &CurrentCopy| copy.check_ids.contains(&check.id);
            if !self.current.as_ref().is_some_and(is_registered) {
                agent.register_check(check).await?;
            }
            agent.update_check(check).await?;
        }
        let passing = self.liveness(Health::Passing, "");
        agent.update_check(&passing).await?;
        if let Some(copy) = &mut self.current {
            copy.check_ids = check_ids(instance);
        }
        Ok(())
    }

    /// Tries once to remove every copy. Succeeds if the catalog no longer lists the listener, even
    /// if a server that may have a copy cannot be reached.
    async fn deregister(&mut self) -> Result<()> {
        if let Some(copy) = self.current.take()
            && let Some(&generation) = self.servers.get(&copy.server)
            && self.agent(generation).deregister(&self.id.1).await.is_ok()
        {
            self.servers.remove(&copy.server);
        }
        self.is_catalog_suspect |= !self.servers.is_empty();
        self.remove_outdated_copies().await
    }

    /// Removes outdated copies, with retries, and returns when none can be left. This future may be
    /// dropped at any time.
    async fn clean_up(&mut self, schedule: &mut CleanupSchedule) {
        while self.is_catalog_suspect || self.former_servers().next().is_some() {
            schedule.next_attempt().await;
            if let Err(error) = self.remove_outdated_copies().await {
                tracing::debug!(%error, "cannot remove a listener's old registration");
            }
        }
    }

    /// Removes outdated copies both from the catalog and from each former server. Returns the
    /// outcome of the removal from the catalog.
    ///
    /// Removal from the catalog works while the copy's own node is down. But an agent has its own
    /// record of its services, and would put the copy back, so each node is asked as well.
    async fn remove_outdated_copies(&mut self) -> Result<()> {
        let removals: Vec<_> = self
            .former_servers()
            .map(|(server, generation)| self.remove_from_server(server, generation))
            .collect();
        let (cleared_servers, outcome) = join(join_all(removals), self.remove_from_catalog()).await;
        for server in cleared_servers.into_iter().flatten() {
            self.servers.remove(&server);
        }
        self.is_catalog_suspect = outcome.is_err() || self.former_servers().next().is_some();
        outcome
    }

    /// Deregisters the copy on a former server if it is outdated. Returns `server` if that server
    /// is known to have no outdated copy.
    async fn remove_from_server(&self, server: usize, generation: usize) -> Option<usize> {
        let agent = self.agent(generation);
        let removal = async {
            let checks = agent.checks_of(&self.id.1).await?;
            if checks.values().any(|check| self.is_outdated(check)) {
                agent.deregister(&self.id.1).await?;
            }
            Ok(server)
        };
        let outcome = clock::with_timeout(FORMER_SERVER_TIMEOUT, "deregistering", removal).await;
        outcome.ok()
    }

    /// Removes the outdated copies that the catalog lists, through any server.
    async fn remove_from_catalog(&self) -> Result<()> {
        if !self.is_catalog_suspect {
            return Ok(());
        }
        let (tenancy, id) = &self.id;
        let mut copies = Vec::new();
        for name in &self.names {
            let request = ApiRequest::get("/v1/health/service")
                .segment(name.as_str())
                .param("filter", format_args!("Service.ID == {}", json!(id)))
                .timeout(REQUEST_TIMEOUT);
            let response = self.backend.0.client.send(&tenancy.scope(request)).await?;
            copies.extend(response.decode::<Vec<ListedCopy>>()?);
        }
        // An agent's changes reach the catalog after a delay. Until the latest registration has
        // arrived, a copy with an older stamp may be on the same node, and must not be removed.
        let stamp = self.latest_stamp();
        let mut checks = copies.iter().flat_map(|copy| &copy.checks);
        ensure!(
            self.current.is_none() || checks.any(|check| check.notes == stamp),
            Unavailable,
            "the catalog does not list the latest registration yet"
        );
        for copy in &copies {
            if copy.checks.iter().any(|check| self.is_outdated(check)) {
                let request = catalog_deregistration(tenancy, &copy.node.name, id)?;
                self.backend.write(request).await?;
            }
        }
        Ok(())
    }

    /// Returns the servers that may have a copy, other than the server of the current copy.
    fn former_servers(&self) -> impl Iterator<Item = (usize, usize)> {
        let current = self.current.as_ref().map(|copy| copy.server);
        self.servers
            .iter()
            .map(|(server, generation)| (*server, *generation))
            .filter(move |(server, _)| Some(*server) != current)
    }

    /// Returns whether `check` is the liveness check of an outdated copy of this listener.
    fn is_outdated(&self, check: &StoredCheck) -> bool {
        check.notes.starts_with(&self.stamp_prefix)
            && (self.current.is_none() || check.notes != self.latest_stamp())
    }

    fn latest_stamp(&self) -> String {
        format!("{}registration {}", self.stamp_prefix, self.registrations)
    }

    /// Returns whether the client has left the server of `generation`, as it does when that server
    /// does not respond.
    fn has_failed_over(&self, generation: usize) -> bool {
        self.backend.0.client.generation() != generation
    }

    fn agent(&self, generation: usize) -> Agent<'_> {
        Agent::pinned(&self.backend, &self.id.0, generation)
    }

    fn liveness_id(&self) -> String {
        format!("service:{}:alive", self.id.1)
    }

    fn liveness(&self, status: Health, output: &str) -> Check {
        Check {
            id: self.liveness_id(),
            status,
            output: output.into(),
            ..Check::default()
        }
    }
}

/// When to try again to remove outdated copies. Each heartbeat cancels `clean_up`, so the schedule
/// is kept outside that future, where a heartbeat does not reset the backoff.
struct CleanupSchedule {
    due: Instant,
    backoff: Backoff,
}

impl CleanupSchedule {
    fn new() -> Self {
        Self {
            due: Instant::now(),
            backoff: CLEANUP_BACKOFF,
        }
    }

    async fn next_attempt(&mut self) {
        tokio::time::sleep_until(self.due).await;
        self.due = Instant::now() + self.backoff.next_delay();
    }
}

fn check_ids(instance: &Instance) -> HashSet<String> {
    let ids = instance.checks.iter().map(|check| check.id.clone());
    ids.collect()
}

/// Returns the request that removes the service `id` of `node` from the catalog.
fn catalog_deregistration(tenancy: &Tenancy, node: &str, id: &str) -> Result<ApiRequest> {
    let request = ApiRequest::put("/v1/catalog/deregister")
        .timeout(REQUEST_TIMEOUT)
        .json(&json!({"Node": node, "ServiceID": id}))?;
    Ok(tenancy.scope(request))
}
