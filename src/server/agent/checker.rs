//! Runs the node's checks. Those that look beyond it have a task each; the rest are decided in one pass over the node.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{task::JoinSet, time::Instant};

use super::{
    Agent, Rights,
    probe::{self, MIN_INTERVAL, worst},
};
use crate::{
    catalog::NodeView,
    model::{Check, Health, Instance, InstanceKey, Namespace, check::CheckDefinition, is_default},
};

const MIN_DEREGISTER_AFTER: Duration = Duration::from_secs(60);

type ById<'a> = HashMap<(&'a Namespace, &'a str), &'a Instance>;

struct Checker {
    agent: Arc<Agent>,
    /// By check ID and the ID of the service that has it.
    probes: HashMap<(String, String), (CheckDefinition, JoinSet<()>)>,
    critical_since: HashMap<String, Instant>,
}

/// What one pass has found to do.
#[derive(Default)]
struct Findings {
    statuses: Vec<(Check, Option<InstanceKey>, Health, String)>,
    abandoned: Vec<InstanceKey>,
    next_deadline: Option<Instant>,
}

pub(super) async fn run(agent: Arc<Agent>) {
    let (mut views, by) = (agent.view.clone(), &Rights::UNLIMITED);
    let mut checker =
        Checker { agent: agent.clone(), probes: HashMap::new(), critical_since: HashMap::new() };
    loop {
        let mut findings = checker.survey(&*views.wait_for(|_| true).await);
        let mut alone = None;
        if !findings.statuses.is_empty() || !findings.abandoned.is_empty() {
            alone = Some(agent.news.write().await);
            findings = checker.survey(&*views.wait_for(|_| true).await);
        }
        let statuses = findings.statuses.iter().map(|(check, owner, status, output)| {
            agent.set_status(by, check, owner.as_ref(), *status, output)
        });
        let removals = findings.abandoned.iter().map(|key| agent.deregister(by, &key.namespace, &key.id));
        let (statuses, removals) = (join_all(Vec::from_iter(statuses)), join_all(Vec::from_iter(removals)));
        if let Some(error) = statuses.await.into_iter().chain(removals.await).find_map(Result::err) {
            tracing::warn!(%error, "cannot record the result of a check");
            findings.wake_by(Instant::now() + MIN_INTERVAL);
        }
        drop(alone);
        match findings.next_deadline {
            Some(deadline) => _ = tokio::time::timeout_at(deadline, views.changed()).await,
            None => _ = views.changed().await,
        }
    }
}

impl Checker {
    fn survey(&mut self, view: &Option<NodeView>) -> Findings {
        let Some(view) = view else { return Findings::default() };
        let now = Instant::now();
        let by_id: ById<'_> = view
            .instances
            .iter()
            .map(|it| ((&it.service.namespace, it.service.id.as_str()), &**it))
            .collect();
        let (mut findings, mut heard) = (Findings::default(), self.agent.heard.lock());
        // Whatever is not carried over belongs to a check that has gone, and is dropped with these.
        let (mut old_heard, mut old_probes) = (std::mem::take(&mut *heard), std::mem::take(&mut self.probes));
        let old_critical = std::mem::take(&mut self.critical_since);
        for (check, instance) in view.checks() {
            let Some(definition) = check.definition.as_deref() else { continue };
            let mut result = None;
            if !is_default(&definition.interval) || self.agent.follows_another_node(definition) {
                let id = (check.id.clone(), check.service_id.clone());
                let running = old_probes
                    .remove(&id)
                    .filter(|(running, _)| running == definition)
                    .unwrap_or_else(|| {
                        let probing =
                            probe::run(self.agent.clone(), check.clone(), instance.map(Instance::key));
                        (definition.clone(), JoinSet::from_iter([probing]))
                    });
                self.probes.insert(id, running);
            } else if definition.is_ttl() {
                let last = old_heard.remove(&check.id).unwrap_or(now);
                heard.insert(check.id.clone(), last);
                match last + definition.ttl.0 {
                    lapses if now < lapses => findings.wake_by(lapses),
                    _ if check.status == Health::Critical => {}
                    _ => result = Some((Health::Critical, "TTL expired".into())),
                }
            } else {
                let namespace =
                    instance.map(|instance| instance.service.namespace.clone()).unwrap_or_default();
                let health = match definition.alias_service.as_str() {
                    "" => Some(worst(
                        view.node_checks
                            .iter()
                            .filter(|it| it.definition.as_ref().is_none_or(|it| it.alias_node.is_empty())),
                    )),
                    id => aliased_health(&self.agent, &by_id, &namespace, id),
                };
                result = Some(probe::mirrored(definition, health));
            }
            if let Some((status, output)) =
                result.filter(|(status, output)| (*status, output) != (check.status, &check.output))
            {
                findings.statuses.push((check.clone(), instance.map(Instance::key), status, output));
            }
            let patience =
                Some(definition.deregister_critical_service_after).filter(|after| !is_default(after));
            if let (Health::Critical, Some(instance), Some(patience)) = (check.status, instance, patience) {
                let since = *self
                    .critical_since
                    .entry(check.id.clone())
                    .or_insert(*old_critical.get(&check.id).unwrap_or(&now));
                match since + patience.0.max(MIN_DEREGISTER_AFTER) {
                    due if now < due => findings.wake_by(due),
                    _ => findings.abandoned.push(instance.key()),
                }
            }
        }
        findings
    }
}

/// The worst of the checks that the service `id` has, itself or through aliases. An alias's own status is
/// not used, since aliases that name each other would pass it round for ever.
fn aliased_health(agent: &Agent, by_id: &ById<'_>, namespace: &Namespace, id: &str) -> Option<Health> {
    let (mut pending, mut seen) = (vec![*by_id.get(&(namespace, id))?], HashSet::from([id]));
    let mut worst = Health::Passing;
    while let Some(instance) = pending.pop() {
        for check in &instance.checks {
            let here = check.definition.as_ref().filter(|definition| !agent.follows_another_node(definition));
            match here.map_or("", |definition| &definition.alias_service) {
                "" => worst = worst.max(check.status),
                next if !seen.insert(next) => {}
                next => match by_id.get(&(namespace, next)) {
                    Some(instance) => pending.push(instance),
                    None => worst = Health::Critical,
                },
            }
        }
    }
    Some(worst)
}

impl Findings {
    fn wake_by(&mut self, deadline: Instant) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }
}
