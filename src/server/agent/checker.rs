//! Runs the node's checks. TCP checks have a task each; the rest are decided in one pass over the node.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{task::JoinSet, time::Instant};

use super::Agent;
use crate::{
    catalog::NodeView,
    model::{
        Check, Health, HostPort, Instance, InstanceKey, Namespace, address::Reach, check::CheckDefinition,
        is_default,
    },
};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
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
    let mut views = agent.view.clone();
    let mut checker =
        Checker { agent: agent.clone(), probes: HashMap::new(), critical_since: HashMap::new() };
    loop {
        let mut findings = checker.survey(&*views.wait_for(|_| true).await);
        let mut alone = None;
        if !findings.statuses.is_empty() || !findings.abandoned.is_empty() {
            alone = Some(agent.news.write().await);
            findings = checker.survey(&*views.wait_for(|_| true).await);
        }
        let statuses = findings
            .statuses
            .iter()
            .map(|(check, owner, status, output)| agent.set_status(check, owner.as_ref(), *status, output));
        let removals = findings.abandoned.iter().map(|key| agent.deregister(&key.namespace, &key.id));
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
            if let Some(address) = &definition.tcp {
                let id = (check.id.clone(), check.service_id.clone());
                let running = old_probes
                    .remove(&id)
                    .filter(|(running, _)| running == definition)
                    .unwrap_or_else(|| {
                        let owner = instance.map(Instance::key);
                        let probing = probe(
                            self.agent.clone(),
                            check.clone(),
                            owner,
                            definition.clone(),
                            address.clone(),
                        );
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
                result = Some(match aliased_health(&by_id, &namespace, &definition.alias_service) {
                    Some(health) => (health, format!("{} is {health}", definition.alias_service)),
                    None => (Health::Critical, format!("{} is not registered", definition.alias_service)),
                });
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
fn aliased_health(by_id: &ById<'_>, namespace: &Namespace, id: &str) -> Option<Health> {
    let (mut pending, mut seen) = (vec![*by_id.get(&(namespace, id))?], HashSet::from([id]));
    let mut worst = Health::Passing;
    while let Some(instance) = pending.pop() {
        for check in &instance.checks {
            match check.definition.as_ref().map_or("", |definition| &definition.alias_service) {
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

async fn probe(
    agent: Arc<Agent>,
    check: Check,
    owner: Option<InstanceKey>,
    definition: CheckDefinition,
    address: HostPort,
) {
    let timeout = if is_default(&definition.timeout) { DEFAULT_TIMEOUT } else { definition.timeout.0 };
    let (mut streak, mut last_worked, mut ever_worked) = (0_u32, false, false);
    loop {
        let outcome = agent.dialer.dial(&address, Reach::Local, timeout).await.map(drop);
        streak = if outcome.is_ok() == last_worked { streak.saturating_add(1) } else { 1 };
        (last_worked, ever_worked) = (outcome.is_ok(), ever_worked || outcome.is_ok());
        let (needed, status, output) = match outcome {
            Ok(()) => (
                definition.success_before_passing,
                Health::Passing,
                format!("TCP connect {address}: Success"),
            ),
            Err(error) => (definition.failures_before_critical, Health::Critical, error.to_string()),
        };
        if streak >= needed
            && let Err(error) = agent.set_status(&check, owner.as_ref(), status, &output).await
        {
            tracing::warn!(%error, "cannot record the result of a check");
        }
        // A service is usually registered just before it starts, so for a minute look again soon.
        // Not while it still counts as healthy, since that would hurry `failures_before_critical`.
        let is_critical = check.status == Health::Critical || streak >= needed;
        let starting = !ever_worked && is_critical && streak < 60;
        tokio::time::sleep(if starting { MIN_INTERVAL } else { definition.interval.0.max(MIN_INTERVAL) })
            .await;
    }
}
