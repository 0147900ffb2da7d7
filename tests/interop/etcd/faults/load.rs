//! Runs clients in a loop in the background, and records their successes and failures.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::JoinSet};

use crate::support::with_timeout;

/// The pause between two steps of one client.
const STEP_INTERVAL: Duration = Duration::from_millis(50);
/// How many successful steps count as progress.
const MIN_SUCCESSES: usize = 3;

#[derive(Default)]
pub struct LoadGenerator {
    results_by_label: Arc<Mutex<BTreeMap<String, Results>>>,
    stopping: watch::Sender<bool>,
    clients: JoinSet<()>,
}

pub trait Client: Send + 'static {
    /// Performs one operation. Returns `Ok(false)` if nothing failed but nothing was achieved
    /// either, as when the lock was taken.
    fn step(&mut self) -> impl Future<Output = Result<bool, String>> + Send;
}

/// The results of the clients with one label. Each step is recorded with its start time.
#[derive(Default)]
struct Results {
    successes: Vec<Instant>,
    failures: Vec<(Instant, String)>,
}

impl LoadGenerator {
    /// Starts running `client`. Clients with the same `label` are counted together.
    pub fn add(&mut self, label: &str, mut client: impl Client) {
        let label = label.to_owned();
        let results_by_label = self.results_by_label.clone();
        let stopping = self.stopping.subscribe();
        results_by_label
            .lock()
            .unwrap()
            .entry(label.clone())
            .or_default();
        self.clients.spawn(async move {
            while !*stopping.borrow() {
                let started = Instant::now();
                let outcome = client.step().await;
                results_by_label
                    .lock()
                    .unwrap()
                    .entry(label.clone())
                    .and_modify(|results| match outcome {
                        Ok(achieved) => results.successes.extend(achieved.then_some(started)),
                        Err(error) => results.failures.push((started, error)),
                    });
                tokio::time::sleep(STEP_INTERVAL).await;
            }
        });
    }

    /// Waits until every label that is not `exempt` has enough successful steps that started after
    /// this call.
    pub async fn wait_for_progress(&mut self, exempt: &[&str]) {
        let since = Instant::now();
        loop {
            if let Some(ended) = self.clients.try_join_next() {
                ended.expect("a client's assertion failed");
            }
            let is_stuck = |(label, results): &(&String, &Results)| {
                !exempt.contains(&label.as_str())
                    && results
                        .successes
                        .iter()
                        .filter(|started| **started > since)
                        .count()
                        < MIN_SUCCESSES
            };
            let describe = |(label, results): (&String, &Results)| {
                format!("{label}: {:?}", results.failures.last())
            };
            let stuck: Vec<_> = self
                .results_by_label
                .lock()
                .unwrap()
                .iter()
                .filter(is_stuck)
                .map(describe)
                .collect();
            if stuck.is_empty() {
                return;
            }
            assert!(
                since.elapsed() < Duration::from_secs(30),
                "no progress: {stuck:#?}"
            );
            tokio::time::sleep(STEP_INTERVAL).await;
        }
    }

    /// Asserts that no step that started at or after `since` has failed, for the labels that start
    /// with `prefix`.
    #[track_caller]
    pub fn assert_no_failure(&self, prefix: &str, since: Instant) {
        let mut failures = Vec::new();
        for (label, results) in self
            .results_by_label
            .lock()
            .unwrap()
            .iter()
            .filter(|(label, _)| label.starts_with(prefix))
        {
            for (started, error) in results
                .failures
                .iter()
                .filter(|(started, _)| *started >= since)
            {
                failures.push(format!("{label}, {:.1?} ago: {error}", started.elapsed()));
            }
        }
        assert!(
            failures.is_empty(),
            "{} failed: {failures:#?}",
            failures.len()
        );
    }

    /// Lets each client finish its current step, and prints the totals.
    pub async fn stop(&mut self) {
        self.stopping.send_replace(true);
        with_timeout(std::mem::take(&mut self.clients).join_all()).await;
        for (label, results) in &*self.results_by_label.lock().unwrap() {
            println!(
                "{label}: {} succeeded, {} failed",
                results.successes.len(),
                results.failures.len()
            );
        }
    }
}
