//! One simulated client, which watches every topic and records all that it ever holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use meshpact::{Remote, Result, Watch};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::view::{Fact, Facts, Topic};

/// A client that runs until it is dropped.
pub struct Client {
    state: Arc<Mutex<State>>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    watches: BTreeMap<Topic, Watch<Facts>>,
    seen: BTreeSet<(Topic, Fact)>,
}

impl Client {
    /// Starts the client in the background. It retries whatever it cannot open.
    pub fn start(address: SocketAddr, token: &str) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let mut task = JoinSet::new();
        let (shared, token) = (state.clone(), token.to_owned());
        task.spawn(async move {
            let remote = retry(|| Remote::builder().address(address).token(&token).connect()).await;
            let opening = Topic::all().map(|topic| open(&remote, topic, &shared));
            futures_util::future::join_all(Vec::from_iter(opening)).await;
            std::future::pending().await
        });
        Self { state, _task: task }
    }

    /// Returns what the client holds of `topic`, or `None` if its watch is stale or not open yet.
    pub fn current(&self, topic: Topic) -> Option<Arc<Facts>> {
        let watch = self.state.lock().watches.get(&topic)?.clone();
        watch.stale_for().is_none().then(|| watch.get())
    }

    /// Returns every fact that the client has been given since the last call, however briefly.
    pub fn take_seen(&self) -> BTreeSet<(Topic, Fact)> {
        std::mem::take(&mut self.state.lock().seen)
    }
}

async fn open(remote: &Remote, topic: Topic, state: &Arc<Mutex<State>>) {
    let recorder = Arc::downgrade(state);
    let watch = retry(|| topic.watch(remote)).await.map(move |facts| {
        if let Some(state) = recorder.upgrade() {
            let seen = facts.iter().map(|fact| (topic, fact.clone()));
            state.lock().seen.extend(seen);
        }
        facts.clone()
    });
    state.lock().watches.insert(topic, watch);
}

async fn retry<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        if let Ok(value) = attempt().await {
            return value;
        }
        tokio::time::sleep(Duration::from_secs(3)).await;
    }
}
