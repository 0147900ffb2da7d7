//! Runs the node's checks. Those that look beyond it have a task each. The rest are decided here, whenever their
//! service changes, what they follow changes, or their time is up.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{
    LocalRegistry, alias, probe,
    probe::{CheckResult, MIN_INTERVAL},
};
use crate::{
    cluster::catalog::by_node::OwnerId,
    model::{Check, Health, InstanceKey, check::CheckDefinition, is_default},
    runtime::log,
    server::node::{auth::authorizer::Authorizer, running_clock::Uptime},
};

const MIN_DEREGISTER_AFTER: Duration = Duration::from_secs(60);

struct Checker {
    agent: Arc<LocalRegistry>,
    tended: HashMap<OwnerId, OwnerChecks>,
    deadlines: BTreeSet<(Uptime, OwnerId)>,
    /// What is followed, and then whose alias follows it.
    aliases: BTreeSet<(OwnerId, OwnerId)>,
}

/// What is kept about the checks of one owner, by their IDs.
#[derive(Default)]
struct OwnerChecks {
    probes: HashMap<String, (CheckDefinition, JoinSet<()>)>,
    /// The checks that have an entry in the agent's `CheckStates`.
    tracked: BTreeSet<String>,
    critical_since: HashMap<String, Uptime>,
    follows: BTreeSet<OwnerId>,
    deadline: Option<Uptime>,
}

/// What there is to write.
#[derive(Default)]
struct PendingWrites {
    statuses: Vec<(Check, Option<InstanceKey>, CheckResult)>,
    abandoned: Vec<InstanceKey>,
    /// The keys of the report times of owners that no longer have a TTL check.
    stale_reports: Vec<String>,
}

pub(super) async fn run(agent: Arc<LocalRegistry>) {
    let changes = agent.here().changes();
    let (tended, deadlines, aliases) = Default::default();
    let mut checker = Checker {
        agent: agent.clone(),
        tended,
        deadlines,
        aliases,
    };
    loop {
        let mut due = checker.due(changes.take());
        due.retain(|owner| checker.needs_writing(owner));
        if !due.is_empty() {
            let _alone = agent.news.write().await;
            checker.settle(due).await;
        }
        agent.has_checked_all.publish(true);
        let deadline = checker.deadlines.first().map(|(deadline, _)| *deadline);
        agent.clock.wait_until(deadline, changes.arrived()).await;
    }
}

impl Checker {
    /// Those that have changed, those that follow them, and those whose time is up.
    fn due(&self, changed: BTreeSet<OwnerId>) -> BTreeSet<OwnerId> {
        let followers = changed.iter().flat_map(|owner| {
            let from = self.aliases.range((owner.clone(), None)..);
            from.take_while(move |(followed, _)| followed == owner)
                .map(|(_, follower)| follower)
        });
        let now = self.agent.clock.now();
        let timed_out = self
            .deadlines
            .iter()
            .take_while(|(at, _)| *at <= now)
            .map(|(_, owner)| owner);
        changed
            .iter()
            .chain(followers)
            .chain(timed_out)
            .cloned()
            .collect()
    }

    fn needs_writing(&mut self, owner: &OwnerId) -> bool {
        let mut findings = PendingWrites::default();
        self.visit(owner, &mut findings);
        !findings.statuses.is_empty()
            || !findings.abandoned.is_empty()
            || !findings.stale_reports.is_empty()
    }

    /// Decides again, since news may have come meanwhile, and writes what it finds.
    async fn settle(&mut self, owners: BTreeSet<OwnerId>) {
        let (mut findings, agent, by) = (
            PendingWrites::default(),
            self.agent.clone(),
            &Authorizer::UNLIMITED,
        );
        owners
            .iter()
            .for_each(|owner| self.visit(owner, &mut findings));
        let statuses = findings
            .statuses
            .iter()
            .map(|(check, owner, (status, output))| {
                agent.set_status(by, check, owner.as_ref(), *status, output)
            });
        let removals = findings
            .abandoned
            .iter()
            .map(|key| agent.deregister(by, &key.namespace, &key.id));
        let cleanups = findings
            .stale_reports
            .iter()
            .map(|key| agent.write(by, move |writer| writer.delete(key)));
        let mut outcomes = join_all(Vec::from_iter(statuses)).await;
        outcomes.extend(join_all(Vec::from_iter(removals)).await);
        outcomes.extend(join_all(Vec::from_iter(cleanups)).await);
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            log::limited!(warn, %error, "cannot record the result of a check");
            for owner in owners {
                let mut tended = self.take(&owner);
                tended.wake_by(agent.clock.now() + MIN_INTERVAL);
                self.keep(owner, tended);
            }
        }
    }

    fn visit(&mut self, owner: &OwnerId, findings: &mut PendingWrites) {
        let (mut old, mut new, agent) = (self.take(owner), OwnerChecks::default(), &self.agent);
        let instance = owner
            .as_ref()
            .and_then(|(namespace, id)| agent.here().instance(namespace, id));
        let node_checks = if owner.is_none() {
            agent.here().node_checks()
        } else {
            Vec::new()
        };
        let key = owner
            .as_ref()
            .map(|(namespace, id)| agent.key(namespace, id));
        let now = agent.clock.now();
        let mut has_ttl_check = false;
        for check in instance
            .iter()
            .flat_map(|instance| instance.own_checks())
            .chain(&node_checks)
        {
            let Some(definition) = check.definition.as_deref() else {
                continue;
            };
            agent.states.track(check, |_| ());
            new.tracked.insert(check.id.clone());
            let mut result = None;
            if !is_default(&definition.interval) || agent.follows_another_node(definition) {
                let start =
                    || JoinSet::from_iter([probe::run(agent.clone(), check.clone(), key.clone())]);
                let running = old
                    .probes
                    .remove(&check.id)
                    .filter(|(running, _)| running == definition);
                new.probes.insert(
                    check.id.clone(),
                    running.unwrap_or_else(|| (definition.clone(), start())),
                );
            } else if definition.is_ttl() {
                has_ttl_check = true;
                match agent.ttl_expiry(check, key.as_ref(), definition.ttl.0) {
                    lapses if now < lapses => new.wake_by(lapses),
                    _ if check.status == Health::Critical => {}
                    _ => result = Some((Health::Critical, "TTL expired".into())),
                }
            } else {
                let namespace = key
                    .as_ref()
                    .map(|key| key.namespace.clone())
                    .unwrap_or_default();
                let health = agent.aliased_health(&namespace, definition, &mut new.follows);
                result = Some(alias::finding(definition, health));
            }
            result.take_if(|(status, output)| (*status, &*output) == (check.status, &check.output));
            findings
                .statuses
                .extend(result.map(|finding| (check.clone(), key.clone(), finding)));
            let patience = definition.deregister_critical_service_after;
            if let (Health::Critical, Some(key), false) =
                (check.status, &key, is_default(&patience))
            {
                let since = old.critical_since.remove(&check.id).unwrap_or(now);
                new.critical_since.insert(check.id.clone(), since);
                match since + patience.0.max(MIN_DEREGISTER_AFTER) {
                    due if now < due => new.wake_by(due),
                    _ => findings.abandoned.push(key.clone()),
                }
            }
        }
        let service_id = key.as_ref().map_or("", |key| &key.id);
        for gone in old.tracked.difference(&new.tracked) {
            // The check may have moved to a service with the same ID in another namespace.
            if agent.here().check(gone).is_none_or(|(check, _)| {
                check.service_id != service_id || check.definition.is_none()
            }) {
                agent.states.remove(service_id, gone);
            }
        }
        let reports_key = agent.reports_key(key.as_ref());
        if !has_ttl_check && agent.catalog.replica.record(&reports_key).is_some() {
            findings.stale_reports.push(reports_key);
        }
        self.keep(owner.clone(), new);
    }

    fn take(&mut self, owner: &OwnerId) -> OwnerChecks {
        let tended = self.tended.remove(owner).unwrap_or_default();
        tended
            .deadline
            .iter()
            .for_each(|at| _ = self.deadlines.remove(&(*at, owner.clone())));
        tended
            .follows
            .iter()
            .for_each(|other| _ = self.aliases.remove(&(other.clone(), owner.clone())));
        tended
    }

    fn keep(&mut self, owner: OwnerId, tended: OwnerChecks) {
        self.deadlines
            .extend(tended.deadline.map(|at| (at, owner.clone())));
        self.aliases.extend(
            tended
                .follows
                .iter()
                .map(|other| (other.clone(), owner.clone())),
        );
        if !tended.tracked.is_empty() || tended.deadline.is_some() {
            self.tended.insert(owner, tended);
        }
    }
}

impl OwnerChecks {
    fn wake_by(&mut self, deadline: Uptime) {
        self.deadline = Some(
            self.deadline
                .map_or(deadline, |earlier| earlier.min(deadline)),
        );
    }
}
