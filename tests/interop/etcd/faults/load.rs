//! Clients that keep going in the background, and a tally of how they fare.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::JoinSet};

use crate::support::soon;

/// Between one client's steps.
const PACE: Duration = Duration::from_millis(50);
/// The steps that count as progress.
const PROGRESS: usize = 3;

#[derive(Default)]
pub struct Load {
    tallies: Arc<Mutex<BTreeMap<String, Tally>>>,
    stopping: watch::Sender<bool>,
    clients: JoinSet<()>,
}

pub trait Client: Send + 'static {
    /// False if it went well and yet achieved nothing.
    fn step(&mut self) -> impl Future<Output = Result<bool, String>> + Send;
}

/// Each step is listed with the time when it began.
#[derive(Default)]
struct Tally {
    successes: Vec<Instant>,
    failures: Vec<(Instant, String)>,
}

impl Load {
    /// Clients of one `kind` are tallied together.
    pub fn add(&mut self, kind: &str, mut client: impl Client) {
        let (kind, tallies, stopping) = (
            kind.to_owned(),
            self.tallies.clone(),
            self.stopping.subscribe(),
        );
        tallies.lock().unwrap().entry(kind.clone()).or_default();
        self.clients.spawn(async move {
            while !*stopping.borrow() {
                let (began, outcome) = (Instant::now(), client.step().await);
                tallies
                    .lock()
                    .unwrap()
                    .entry(kind.clone())
                    .and_modify(|tally| match outcome {
                        Ok(achieved) => tally.successes.extend(achieved.then_some(began)),
                        Err(error) => tally.failures.push((began, error)),
                    });
                tokio::time::sleep(PACE).await;
            }
        });
    }

    /// Waits until every kind that is not `excused` has succeeded in steps that began after this call.
    pub async fn progresses(&mut self, excused: &[&str]) {
        let since = Instant::now();
        loop {
            if let Some(ended) = self.clients.try_join_next() {
                ended.expect("a client has found a fault");
            }
            let is_stuck = |(kind, tally): &(&String, &Tally)| {
                !excused.contains(&kind.as_str())
                    && tally
                        .successes
                        .iter()
                        .filter(|began| **began > since)
                        .count()
                        < PROGRESS
            };
            let describe =
                |(kind, tally): (&String, &Tally)| format!("{kind}: {:?}", tally.failures.last());
            let stuck = Vec::from_iter(
                self.tallies
                    .lock()
                    .unwrap()
                    .iter()
                    .filter(is_stuck)
                    .map(describe),
            );
            if stuck.is_empty() {
                return;
            }
            assert!(
                since.elapsed() < Duration::from_secs(30),
                "no progress: {stuck:#?}"
            );
            tokio::time::sleep(PACE).await;
        }
    }

    /// For the kinds that start with `prefix`.
    #[track_caller]
    pub fn assert_no_failure(&self, prefix: &str, since: Instant) {
        let mut found = Vec::new();
        for (kind, tally) in self
            .tallies
            .lock()
            .unwrap()
            .iter()
            .filter(|(kind, _)| kind.starts_with(prefix))
        {
            for (began, error) in tally.failures.iter().filter(|(began, _)| *began >= since) {
                found.push(format!("{kind}, {:.1?} ago: {error}", began.elapsed()));
            }
        }
        assert!(found.is_empty(), "{} failed: {found:#?}", found.len());
    }

    /// Lets each client finish its step, and prints the tally.
    pub async fn stop(&mut self) {
        self.stopping.send_replace(true);
        soon(std::mem::take(&mut self.clients).join_all()).await;
        for (
            kind,
            Tally {
                successes,
                failures,
            },
        ) in &*self.tallies.lock().unwrap()
        {
            println!(
                "{kind}: {} succeeded, {} failed",
                successes.len(),
                failures.len()
            );
        }
    }
}
