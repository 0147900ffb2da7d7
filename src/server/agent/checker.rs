//! Runs the node's checks. Those that look beyond it have a task each. The rest are decided here, whenever their
//! service changes, what they follow changes, or their time is up.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{task::JoinSet, time::Instant};

use super::{
    Agent, Rights,
    probe::{self, Finding, MIN_INTERVAL},
};
use crate::{
    catalog::Owner,
    model::{Check, Health, Instance, InstanceKey, Namespace, check::CheckDefinition, is_default},
};

const MIN_DEREGISTER_AFTER: Duration = Duration::from_secs(60);

struct Checker {
    agent: Arc<Agent>,
    tended: HashMap<Owner, Tended>,
    deadlines: BTreeSet<(Instant, Owner)>,
    /// What is followed, and then whose alias follows it.
    aliases: BTreeSet<(Owner, Owner)>,
}

/// What is kept about the checks of one owner, by their IDs.
#[derive(Default)]
struct Tended {
    probes: HashMap<String, (CheckDefinition, JoinSet<()>)>,
    ttls: BTreeSet<String>,
    critical_since: HashMap<String, Instant>,
    follows: BTreeSet<Owner>,
    deadline: Option<Instant>,
}

/// What there is to write.
#[derive(Default)]
struct Findings {
    statuses: Vec<(Check, Option<InstanceKey>, Finding)>,
    abandoned: Vec<InstanceKey>,
}

pub(super) async fn run(agent: Arc<Agent>) {
    let changes = agent.here().changes();
    let (tended, deadlines, aliases) = Default::default();
    let mut checker = Checker { agent: agent.clone(), tended, deadlines, aliases };
    loop {
        let mut due = checker.due(changes.take());
        due.retain(|owner| checker.needs_writing(owner));
        if !due.is_empty() {
            let _alone = agent.news.write().await;
            checker.settle(due).await;
        }
        match checker.deadlines.first() {
            Some((deadline, _)) => _ = tokio::time::timeout_at(*deadline, changes.arrived()).await,
            None => changes.arrived().await,
        }
    }
}

impl Checker {
    /// Those that have changed, those that follow them, and those whose time is up.
    fn due(&self, changed: BTreeSet<Owner>) -> BTreeSet<Owner> {
        let followers = changed.iter().flat_map(|owner| {
            let from = self.aliases.range((owner.clone(), None)..);
            from.take_while(move |(followed, _)| followed == owner).map(|(_, follower)| follower)
        });
        let now = Instant::now();
        let timed_out = self.deadlines.iter().take_while(|(at, _)| *at <= now).map(|(_, owner)| owner);
        changed.iter().chain(followers).chain(timed_out).cloned().collect()
    }

    fn needs_writing(&mut self, owner: &Owner) -> bool {
        let mut findings = Findings::default();
        self.visit(owner, &mut findings);
        !findings.statuses.is_empty() || !findings.abandoned.is_empty()
    }

    /// Decides again, since news may have come meanwhile, and writes what it finds.
    async fn settle(&mut self, owners: BTreeSet<Owner>) {
        let (mut findings, agent, by) = (Findings::default(), self.agent.clone(), &Rights::UNLIMITED);
        owners.iter().for_each(|owner| self.visit(owner, &mut findings));
        let statuses = findings.statuses.iter().map(|(check, owner, (status, output))| {
            agent.set_status(by, check, owner.as_ref(), *status, output)
        });
        let removals = findings.abandoned.iter().map(|key| agent.deregister(by, &key.namespace, &key.id));
        let (statuses, removals) = (join_all(Vec::from_iter(statuses)), join_all(Vec::from_iter(removals)));
        if let Some(error) = statuses.await.into_iter().chain(removals.await).find_map(Result::err) {
            tracing::warn!(%error, "cannot record the result of a check");
            for owner in owners {
                let mut tended = self.take(&owner);
                tended.wake_by(Instant::now() + MIN_INTERVAL);
                self.keep(owner, tended);
            }
        }
    }

    fn visit(&mut self, owner: &Owner, findings: &mut Findings) {
        let (mut old, mut new, agent) = (self.take(owner), Tended::default(), &self.agent);
        let instance = owner.as_ref().and_then(|(namespace, id)| agent.here().instance(namespace, id));
        let node_checks = if owner.is_none() { agent.here().node_checks() } else { Vec::new() };
        let (key, now) = (instance.as_deref().map(Instance::key), Instant::now());
        for check in instance.iter().flat_map(|instance| instance.own_checks()).chain(&node_checks) {
            let Some(definition) = check.definition.as_deref() else { continue };
            let mut result = None;
            if !is_default(&definition.interval) || agent.follows_another_node(definition) {
                let start = || JoinSet::from_iter([probe::run(agent.clone(), check.clone(), key.clone())]);
                let running = old.probes.remove(&check.id).filter(|(running, _)| running == definition);
                new.probes.insert(check.id.clone(), running.unwrap_or_else(|| (definition.clone(), start())));
            } else if definition.is_ttl() {
                new.ttls.insert(check.id.clone());
                let id = (check.service_id.clone(), check.id.clone());
                match *agent.heard.lock().entry(id).or_insert(now) + definition.ttl.0 {
                    lapses if now < lapses => new.wake_by(lapses),
                    _ if check.status == Health::Critical => {}
                    _ => result = Some((Health::Critical, "TTL expired".into())),
                }
            } else {
                let namespace = key.as_ref().map(|key| key.namespace.clone()).unwrap_or_default();
                let health = aliased_health(agent, &namespace, &definition.alias_service, &mut new.follows);
                result = Some(probe::mirrored(definition, health));
            }
            result.take_if(|(status, output)| (*status, &*output) == (check.status, &check.output));
            findings.statuses.extend(result.map(|finding| (check.clone(), key.clone(), finding)));
            let patience = definition.deregister_critical_service_after;
            if let (Health::Critical, Some(key), false) = (check.status, &key, is_default(&patience)) {
                let since = old.critical_since.remove(&check.id).unwrap_or(now);
                new.critical_since.insert(check.id.clone(), since);
                match since + patience.0.max(MIN_DEREGISTER_AFTER) {
                    due if now < due => new.wake_by(due),
                    _ => findings.abandoned.push(key.clone()),
                }
            }
        }
        for gone in old.ttls.difference(&new.ttls) {
            let service_id = owner.as_ref().map(|(_, id)| id.clone()).unwrap_or_default();
            // It may have moved to a namesake in another namespace.
            let is_ttl = |check: &Check| check.definition.as_ref().is_some_and(|it| it.is_ttl());
            if agent
                .here()
                .check(gone)
                .is_none_or(|(check, _)| check.service_id != service_id || !is_ttl(&check))
            {
                agent.heard.lock().remove(&(service_id, gone.clone()));
            }
        }
        self.keep(owner.clone(), new);
    }

    fn take(&mut self, owner: &Owner) -> Tended {
        let tended = self.tended.remove(owner).unwrap_or_default();
        tended.deadline.iter().for_each(|at| _ = self.deadlines.remove(&(*at, owner.clone())));
        tended.follows.iter().for_each(|other| _ = self.aliases.remove(&(other.clone(), owner.clone())));
        tended
    }

    fn keep(&mut self, owner: Owner, tended: Tended) {
        self.deadlines.extend(tended.deadline.map(|at| (at, owner.clone())));
        self.aliases.extend(tended.follows.iter().map(|other| (other.clone(), owner.clone())));
        let Tended { probes, ttls, critical_since, follows, deadline } = &tended;
        if probes.len() + ttls.len() + critical_since.len() + follows.len() > 0 || deadline.is_some() {
            self.tended.insert(owner, tended);
        }
    }
}

/// The worst of the checks that the service `id` has, itself or through aliases; of the node's, if `id` is empty.
/// An alias's own status is not used, since aliases that name each other would pass it round for ever.
fn aliased_health(
    agent: &Agent,
    namespace: &Namespace,
    id: &str,
    consulted: &mut BTreeSet<Owner>,
) -> Option<Health> {
    if id.is_empty() {
        consulted.insert(None);
        let is_own = |check: &&Check| check.definition.as_ref().is_none_or(|it| it.alias_node.is_empty());
        return Some(Health::worst_of(agent.here().node_checks().iter().filter(is_own)));
    }
    let mut find = |id: &str| {
        consulted.insert(Some((namespace.clone(), id.into())));
        agent.here().instance(namespace, id)
    };
    let (mut pending, mut seen) = (vec![find(id)?], BTreeSet::from([id.to_owned()]));
    let mut worst = Health::Passing;
    while let Some(instance) = pending.pop() {
        for check in &instance.checks {
            let here = check.definition.as_ref().filter(|definition| !agent.follows_another_node(definition));
            match here.map_or("", |definition| &definition.alias_service) {
                "" => worst = worst.max(check.status),
                next if !seen.insert(next.into()) => {}
                next => match find(next) {
                    Some(instance) => pending.push(instance),
                    None => worst = Health::Critical,
                },
            }
        }
    }
    Some(worst)
}

impl Tended {
    fn wake_by(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }
}
