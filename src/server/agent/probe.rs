//! The checks that each have a task: those that call out, and those that follow another node.

use std::{sync::Arc, time::Duration};

use super::{Agent, Rights, web};
use crate::{
    base::clock,
    model::{Check, Health, InstanceKey, address::Reach, check::CheckDefinition, is_default},
};

pub(super) const MIN_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A status, and the output that explains it.
pub(super) type Finding = (Health, String);

struct Probe {
    agent: Arc<Agent>,
    check: Check,
    owner: Option<InstanceKey>,
}

impl Agent {
    pub(super) fn follows_another_node(&self, CheckDefinition { alias_node, .. }: &CheckDefinition) -> bool {
        !alias_node.is_empty() && !alias_node.eq_ignore_ascii_case(&self.node.name)
    }
}

pub(super) async fn run(agent: Arc<Agent>, check: Check, owner: Option<InstanceKey>) {
    let Some(definition) = check.definition.clone() else { return };
    let probe = Probe { agent, check, owner };
    if definition.alias_node.is_empty() {
        probe.repeat(&definition).await
    } else {
        probe.follow(&definition).await
    }
}

impl Probe {
    async fn repeat(&self, definition: &CheckDefinition) {
        let (mut streak, mut last_worked, mut ever_worked, mut status) =
            (0_u32, false, false, self.check.status);
        loop {
            let (found, output) = self.attempt(definition).await;
            let worked = found != Health::Critical;
            streak = if worked == last_worked { streak.saturating_add(1) } else { 1 };
            (last_worked, ever_worked) = (worked, ever_worked || worked);
            let needed =
                if worked { definition.success_before_passing } else { definition.failures_before_critical };
            let warns = !worked
                && status != Health::Critical
                && (1..=streak).contains(&definition.failures_before_warning);
            if streak >= needed || warns {
                status = if streak >= needed { found } else { Health::Warning };
                self.record((status, output)).await;
            }
            // A service is usually registered just before it starts, so for a minute look again soon.
            // Not while it still counts as healthy, since that would hurry `failures_before_critical`.
            let starting = !ever_worked && status == Health::Critical && streak < 60;
            tokio::time::sleep(if starting { MIN_INTERVAL } else { definition.interval.0.max(MIN_INTERVAL) })
                .await;
        }
    }

    async fn attempt(&self, definition: &CheckDefinition) -> Finding {
        let timeout = if is_default(&definition.timeout) { DEFAULT_TIMEOUT } else { definition.timeout.0 };
        let dialer = &self.agent.dialer;
        let outcome = match &definition.tcp {
            Some(address) => {
                let connected = dialer.dial(address, Reach::Local, timeout).await;
                connected.map(|_| (Health::Passing, format!("TCP connect {address}: Success")))
            }
            None if definition.grpc.is_empty() => {
                clock::within(timeout, "the check", web::http(dialer, definition)).await
            }
            None => clock::within(timeout, "the check", web::grpc(dialer, definition)).await,
        };
        outcome.unwrap_or_else(|error| (Health::Critical, error.to_string()))
    }

    async fn follow(&self, definition: &CheckDefinition) {
        let namespace = self.owner.as_ref().map(|owner| owner.namespace.clone()).unwrap_or_default();
        let node = self.agent.catalog.node(&self.agent.partition, &definition.alias_node);
        let mut health = node.watch_health(&namespace, &definition.alias_service);
        loop {
            match self.record(mirrored(definition, *health.wait_for(|_| true).await)).await {
                true => _ = health.changed().await,
                false => tokio::time::sleep(MIN_INTERVAL).await,
            }
        }
    }

    async fn record(&self, (status, output): Finding) -> bool {
        let written = self
            .agent
            .set_status(&Rights::UNLIMITED, &self.check, self.owner.as_ref(), status, &output)
            .await;
        written.inspect_err(|error| tracing::warn!(%error, "cannot record the result of a check")).is_ok()
    }
}

/// What an alias reports, given the health of its target if that is registered.
pub(super) fn mirrored(
    CheckDefinition { alias_service, alias_node, .. }: &CheckDefinition,
    health: Option<Health>,
) -> Finding {
    let target = if alias_service.is_empty() { alias_node } else { alias_service };
    match health {
        Some(health) => (health, format!("{target} is {health}")),
        None => (Health::Critical, format!("{target} is not registered")),
    }
}
