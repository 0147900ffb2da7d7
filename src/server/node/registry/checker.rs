//! The task that runs the checks of one registry.
//!
//! An *alias* is a check that copies the health of its *target*, which is a service or a node. Each
//! check that makes a network request, or whose target is on another node, gets a `probe` task. TTL
//! checks and the other aliases are evaluated here, whenever their service changes, their target
//! changes, or a deadline passes.
//!
//! Checks are grouped by *owner*: the service instance that they belong to, or the node itself. An
//! `OwnerId` is the instance's namespace and ID, or `None` for the node.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{task::JoinSet, time::Instant};

use super::{LocalRegistry, alias, probe, probe::CheckResult};
use crate::{
    cluster::catalog::by_node::OwnerId,
    model::{Check, Health, InstanceKey, check::CheckDefinition, is_default},
    runtime::{backoff::Backoff, error::Result, log},
    server::node::{auth::authorizer::Authorizer, running_clock::Uptime},
};

/// The lower bound for `DeregisterCriticalServiceAfter`.
const MIN_DEREGISTER_AFTER: Duration = Duration::from_secs(60);

/// The state of the checker task.
struct Checker {
    registry: Arc<LocalRegistry>,
    owners: HashMap<OwnerId, OwnerChecks>,
    /// When each owner must next be evaluated, earliest first.
    deadlines: BTreeSet<(Uptime, OwnerId)>,
    /// Pairs of an alias's target and the alias's owner, sorted by target.
    aliases: BTreeSet<(OwnerId, OwnerId)>,
}

/// The checker's state for the checks of one owner. The maps are keyed by check ID.
#[derive(Default)]
struct OwnerChecks {
    probes: HashMap<String, RunningProbe>,
    /// The checks that have an entry in the registry's `CheckStates`.
    tracked: BTreeSet<String>,
    /// When each check with `DeregisterCriticalServiceAfter` was first seen to be critical.
    critical_since: HashMap<String, Uptime>,
    /// The owners whose health this owner's alias checks depend on.
    alias_targets: BTreeSet<OwnerId>,
    /// The earliest time at which a TTL expires or the service is due to be deregistered.
    deadline: Option<Uptime>,
}

/// A probe task, and the definition that it was started with.
struct RunningProbe {
    definition: CheckDefinition,
    /// Dropping the set aborts the task.
    _task: JoinSet<()>,
}

/// A new result for a check.
struct StatusUpdate {
    check: Check,
    owner: Option<InstanceKey>,
    result: CheckResult,
}

/// The writes that an evaluation of checks has found to be necessary, and that have not been made
/// yet.
#[derive(Default)]
struct PendingWrites {
    statuses: Vec<StatusUpdate>,
    /// The services that have been critical for longer than `DeregisterCriticalServiceAfter`.
    deregistrations: Vec<InstanceKey>,
    /// The store keys to delete. Each holds the TTL report times of an owner that no longer has a
    /// TTL check.
    stale_reports: Vec<String>,
}

/// Runs the registry's checks. Never returns.
pub(super) async fn run(registry: Arc<LocalRegistry>) {
    let changes = registry.own_node().changes();
    let mut checker = Checker {
        registry: registry.clone(),
        owners: HashMap::new(),
        deadlines: BTreeSet::new(),
        aliases: BTreeSet::new(),
    };
    let mut backoff = Backoff::NEARBY;
    // The owners whose writes have failed, and the time at which they are tried again.
    let mut failed_owners = BTreeSet::new();
    let mut retry_at = Instant::now();
    loop {
        let mut due = checker.due_owners(changes.take());
        if retry_at <= Instant::now() {
            due.append(&mut failed_owners);
        }
        due.retain(|owner| checker.needs_writing(owner));
        if !due.is_empty() {
            let _exclusive = registry.check_update_lock.write().await;
            if let Err(error) = checker.evaluate_and_write(&due).await {
                log::limited!(warn, %error, "cannot record the result of a check");
                if failed_owners.is_empty() {
                    retry_at = Instant::now() + backoff.next_delay();
                }
                failed_owners.extend(due);
            }
        }
        if failed_owners.is_empty() {
            backoff.reset();
        }
        registry.first_pass_done.publish(true);
        let deadline = checker.deadlines.first().map(|(deadline, _)| *deadline);
        // The backoff must not delay other checks, so a change or a deadline ends it early.
        tokio::select! {
            () = registry.clock.wait_until(deadline, changes.changed()) => {}
            () = tokio::time::sleep_until(retry_at), if !failed_owners.is_empty() => {}
        }
    }
}

impl Checker {
    /// Returns the owners to evaluate: the `changed` owners, the owners with an alias of a changed
    /// owner, and the owners whose deadline has passed.
    fn due_owners(&self, changed: BTreeSet<OwnerId>) -> BTreeSet<OwnerId> {
        let alias_owners = changed.iter().flat_map(|owner| {
            // `None` is the lowest `OwnerId`, so the range starts at the first alias of `owner`.
            let edges = self.aliases.range((owner.clone(), None)..);
            edges
                .take_while(move |(target, _)| target == owner)
                .map(|(_, alias_owner)| alias_owner)
        });
        let now = self.registry.clock.now();
        let timed_out = self
            .deadlines
            .iter()
            .take_while(|(deadline, _)| *deadline <= now)
            .map(|(_, owner)| owner);
        changed
            .iter()
            .chain(alias_owners)
            .chain(timed_out)
            .cloned()
            .collect()
    }

    /// Evaluates the checks of `owner`, and returns whether anything must be written.
    fn needs_writing(&mut self, owner: &OwnerId) -> bool {
        let mut pending = PendingWrites::default();
        self.evaluate(owner, &mut pending);
        !pending.statuses.is_empty()
            || !pending.deregistrations.is_empty()
            || !pending.stale_reports.is_empty()
    }

    /// Evaluates `owners` again and writes the results. The caller holds `check_update_lock`. A TTL
    /// report or a registration may have arrived before the caller got the lock, so the evaluation
    /// that `needs_writing` made cannot be reused.
    async fn evaluate_and_write(&mut self, owners: &BTreeSet<OwnerId>) -> Result<()> {
        let registry = self.registry.clone();
        let authorizer = &Authorizer::ALLOW_ALL;
        let mut pending = PendingWrites::default();
        for owner in owners {
            self.evaluate(owner, &mut pending);
        }
        let statuses = pending.statuses.iter().map(|update| {
            let (status, output) = &update.result;
            registry.set_status(
                authorizer,
                &update.check,
                update.owner.as_ref(),
                *status,
                output,
            )
        });
        let removals = pending
            .deregistrations
            .iter()
            .map(|key| registry.deregister(authorizer, &key.namespace, &key.id));
        let cleanups = pending
            .stale_reports
            .iter()
            .map(|key| registry.write(authorizer, move |writer| writer.delete(key)));
        let mut outcomes = join_all(Vec::from_iter(statuses)).await;
        outcomes.extend(join_all(Vec::from_iter(removals)).await);
        outcomes.extend(join_all(Vec::from_iter(cleanups)).await);
        outcomes.into_iter().collect()
    }

    /// Evaluates the checks of `owner`, and adds the writes that they need to `pending`. Also
    /// starts and stops the owner's probes, and updates its deadline and alias targets.
    fn evaluate(&mut self, owner: &OwnerId, pending: &mut PendingWrites) {
        let mut old = self.remove_owner(owner);
        let mut new = OwnerChecks::default();
        let registry = &self.registry;
        let instance = owner
            .as_ref()
            .and_then(|(namespace, id)| registry.own_node().instance(namespace, id));
        let node_checks = if owner.is_none() {
            registry.own_node().node_checks()
        } else {
            Vec::new()
        };
        let key = owner
            .as_ref()
            .map(|(namespace, id)| registry.key(namespace, id));
        let now = registry.clock.now();
        let mut has_ttl_check = false;
        for check in instance
            .iter()
            .flat_map(|instance| instance.service_checks())
            .chain(&node_checks)
        {
            let Some(definition) = check.definition.as_deref() else {
                continue;
            };
            // Create the check's in-memory state if it has none.
            registry.states.get_or_create(check, |_| ());
            new.tracked.insert(check.id.clone());
            let mut result = None;
            if !is_default(&definition.interval) || registry.is_alias_of_other_node(definition) {
                // Keep the running probe, unless the check's definition has changed.
                let running = old
                    .probes
                    .remove(&check.id)
                    .filter(|running| running.definition == *definition)
                    .unwrap_or_else(|| {
                        let task = probe::run(registry.clone(), check.clone(), key.clone());
                        RunningProbe {
                            definition: definition.clone(),
                            _task: JoinSet::from_iter([task]),
                        }
                    });
                new.probes.insert(check.id.clone(), running);
            } else if definition.is_ttl() {
                has_ttl_check = true;
                match registry.ttl_expiry(check, key.as_ref(), definition.ttl.0) {
                    expiry if now < expiry => new.wake_by(expiry),
                    _ if check.status == Health::Critical => {}
                    _ => result = Some((Health::Critical, "TTL expired".into())),
                }
            } else {
                // The check is an alias of a target on this node.
                let namespace = key
                    .as_ref()
                    .map(|key| key.namespace.clone())
                    .unwrap_or_default();
                let health =
                    registry.aliased_health(&namespace, definition, &mut new.alias_targets);
                result = Some(alias::check_result(definition, health));
            }
            if let Some((status, output)) = result
                && (status != check.status || output != check.output)
            {
                pending.statuses.push(StatusUpdate {
                    check: check.clone(),
                    owner: key.clone(),
                    result: (status, output),
                });
            }
            let deregister_after = definition.deregister_critical_service_after;
            if check.status == Health::Critical
                && !is_default(&deregister_after)
                && let Some(key) = &key
            {
                let since = old.critical_since.remove(&check.id).unwrap_or(now);
                new.critical_since.insert(check.id.clone(), since);
                match since + deregister_after.0.max(MIN_DEREGISTER_AFTER) {
                    due if now < due => new.wake_by(due),
                    _ => pending.deregistrations.push(key.clone()),
                }
            }
        }
        let service_id = key.as_ref().map_or("", |key| &key.id);
        for check_id in old.tracked.difference(&new.tracked) {
            // The key of a check's state has no namespace. If the check has moved to a service with
            // the same ID in another namespace, it still uses this state, so keep the state.
            if registry
                .own_node()
                .check(check_id)
                .is_none_or(|(check, _)| {
                    check.service_id != service_id || check.definition.is_none()
                })
            {
                registry.states.remove(service_id, check_id);
            }
        }
        let report_times_key = registry.report_times_key(key.as_ref());
        if !has_ttl_check && registry.catalog.replica.record(&report_times_key).is_some() {
            pending.stale_reports.push(report_times_key);
        }
        self.insert_owner(owner.clone(), new);
    }

    /// Removes and returns the state of `owner`, and drops its entries from `deadlines` and
    /// `aliases`.
    fn remove_owner(&mut self, owner: &OwnerId) -> OwnerChecks {
        let checks = self.owners.remove(owner).unwrap_or_default();
        if let Some(deadline) = checks.deadline {
            self.deadlines.remove(&(deadline, owner.clone()));
        }
        for target in &checks.alias_targets {
            self.aliases.remove(&(target.clone(), owner.clone()));
        }
        checks
    }

    /// Stores the state of `owner`, and adds its entries to `deadlines` and `aliases`.
    fn insert_owner(&mut self, owner: OwnerId, checks: OwnerChecks) {
        if let Some(deadline) = checks.deadline {
            self.deadlines.insert((deadline, owner.clone()));
        }
        self.aliases.extend(
            checks
                .alias_targets
                .iter()
                .map(|target| (target.clone(), owner.clone())),
        );
        if !checks.tracked.is_empty() {
            self.owners.insert(owner, checks);
        }
    }
}

impl OwnerChecks {
    /// Makes sure that the owner is evaluated again no later than `deadline`.
    fn wake_by(&mut self, deadline: Uptime) {
        self.deadline = Some(
            self.deadline
                .map_or(deadline, |earlier| earlier.min(deadline)),
        );
    }
}
