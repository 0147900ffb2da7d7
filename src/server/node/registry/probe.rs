//! The tasks for the health checks that the `checker` module cannot evaluate by itself: TCP, HTTP,
//! gRPC and script checks, and alias checks whose target is on another node.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{LocalRegistry, alias, http_check, script};
use crate::{
    model::{Check, Health, InstanceKey, address::DialPolicy, check::CheckDefinition, is_default},
    runtime::{backoff::Backoff, clock, log},
    server::node::auth::authorizer::Authorizer,
};

/// The shortest time between two probes of one check.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The time limit for one probe, if the check's definition sets none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// How many probes in a row run at `MIN_INTERVAL` while a new check has never succeeded.
const STARTUP_PROBES: u32 = 60;

/// A status, and the output that explains it.
pub(super) type CheckResult = (Health, String);

/// The state of the task that runs one check.
struct Probe {
    registry: Arc<LocalRegistry>,
    check: Check,
    /// The instance that the check belongs to, or `None` for a node check.
    owner: Option<InstanceKey>,
}

/// Spreads out the first probes of checks that start together. Simultaneous probes could overflow
/// the listen backlog of a small server.
#[derive(Default)]
pub(super) struct Stagger {
    next_slot: Mutex<Option<Instant>>,
}

impl Stagger {
    /// The time between the first probes of two checks. A check's wait for its first probe wraps
    /// around at the check's interval, or at `MAX_DELAY` if that is shorter. No usual interval is a
    /// multiple of `STEP`, so the probes that wrap around fall between the earlier ones.
    const STEP: Duration = Duration::from_millis(37);
    const MAX_DELAY: Duration = Duration::from_secs(5);

    /// Returns how long a new check waits before its first probe. A check that starts alone does
    /// not wait.
    fn first_delay(&self, interval: Duration) -> Duration {
        let now = Instant::now();
        let mut next_slot = self.next_slot.lock();
        let slot = next_slot.map_or(now, |slot| slot.max(now));
        *next_slot = Some(slot + Self::STEP);
        let window = interval.clamp(MIN_INTERVAL, Self::MAX_DELAY);
        Duration::from_secs_f64((slot - now).as_secs_f64() % window.as_secs_f64())
    }
}

/// Runs `check` and stores its results, until the task is aborted.
pub(super) async fn run(registry: Arc<LocalRegistry>, check: Check, owner: Option<InstanceKey>) {
    let Some(definition) = check.definition.clone() else {
        return;
    };
    let probe = Probe {
        registry,
        check,
        owner,
    };
    if definition.alias_node.is_empty() {
        probe.run_periodically(&definition).await
    } else {
        probe.watch_alias_target(&definition).await
    }
}

impl Probe {
    /// Probes at the check's interval. The status changes only after as many consecutive successes
    /// or failures as the definition requires.
    async fn run_periodically(&self, definition: &CheckDefinition) {
        let mut status = self.check.status;
        // The number of consecutive successes, or of consecutive failures.
        let mut streak = 0_u32;
        let mut last_succeeded = false;
        let mut ever_succeeded = false;
        tokio::time::sleep(self.registry.stagger.first_delay(definition.interval.0)).await;
        loop {
            let (result_status, output) = self.attempt(definition).await;
            let succeeded = result_status != Health::Critical;
            streak = if succeeded == last_succeeded {
                streak.saturating_add(1)
            } else {
                1
            };
            last_succeeded = succeeded;
            ever_succeeded |= succeeded;
            let threshold = if succeeded {
                definition.success_before_passing
            } else {
                definition.failures_before_critical
            };
            // A `failures_before_warning` of 0 means that failures never give a warning.
            let reached_warning_threshold = !succeeded
                && status != Health::Critical
                && (1..=streak).contains(&definition.failures_before_warning);
            if streak >= threshold || reached_warning_threshold {
                status = if streak >= threshold {
                    result_status
                } else {
                    Health::Warning
                };
                self.record((status, output)).await;
            }
            // A service is usually registered just before it starts, so probe quickly for the first
            // minute. Do that only while the check is critical: otherwise the quick probes would
            // reach `failures_before_critical` sooner than configured.
            let is_starting =
                !ever_succeeded && status == Health::Critical && streak < STARTUP_PROBES;
            let interval = if is_starting {
                MIN_INTERVAL
            } else {
                definition.interval.0.max(MIN_INTERVAL)
            };
            tokio::time::sleep(interval).await;
        }
    }

    /// Runs one probe. An error or a timeout gives a critical result.
    async fn attempt(&self, definition: &CheckDefinition) -> CheckResult {
        let timeout = if !is_default(&definition.timeout) {
            definition.timeout.0
        } else if definition.runs_script {
            script::DEFAULT_TIMEOUT
        } else {
            DEFAULT_TIMEOUT
        };
        let dialer = &self.registry.dialer;
        let outcome = match &definition.tcp {
            _ if definition.runs_script => self.registry.run_script(&self.check.id, timeout).await,
            Some(address) if definition.tcp_use_tls => {
                let handshake = http_check::tls(dialer, definition, address);
                clock::with_timeout(timeout, "the check", handshake).await
            }
            Some(address) => {
                let connected = dialer.dial(address, DialPolicy::Local, timeout).await;
                connected.map(|_| (Health::Passing, format!("TCP connect {address}: Success")))
            }
            None if definition.grpc.is_empty() => {
                clock::with_timeout(timeout, "the check", http_check::http(dialer, definition))
                    .await
            }
            None => {
                clock::with_timeout(timeout, "the check", http_check::grpc(dialer, definition))
                    .await
            }
        };
        outcome.unwrap_or_else(|error| (Health::Critical, error.to_string()))
    }

    /// Mirrors the health of an alias's target on another node, whenever that health changes.
    async fn watch_alias_target(&self, definition: &CheckDefinition) {
        let namespace = self
            .owner
            .as_ref()
            .map(|owner| owner.namespace.clone())
            .unwrap_or_default();
        let node = self
            .registry
            .catalog
            .node(&self.registry.partition, &definition.alias_node);
        let mut health = if definition.alias_service.is_empty() {
            node.watch_health()
        } else {
            let alias = definition.clone();
            node.watch_instance(&namespace, &definition.alias_service)
                .map(move |instances| {
                    instances
                        .iter()
                        .find(|instance| alias::is_permitted_target(&alias, instance))
                        .map(|instance| instance.health())
                })
        };
        let mut backoff = Backoff::NEARBY;
        loop {
            let target_health = *health.wait_for(|_| true).await;
            if self
                .record(alias::check_result(definition, target_health))
                .await
            {
                backoff.reset();
                health.changed().await;
            } else {
                backoff.wait().await;
            }
        }
    }

    /// Stores a result, and returns whether that succeeded. Logs a failure.
    async fn record(&self, (status, output): CheckResult) -> bool {
        let written = self
            .registry
            .set_status(
                &Authorizer::ALLOW_ALL,
                &self.check,
                self.owner.as_ref(),
                status,
                &output,
            )
            .await;
        written
            .inspect_err(|error| log::limited!(warn, %error, "cannot record the result of a check"))
            .is_ok()
    }
}
