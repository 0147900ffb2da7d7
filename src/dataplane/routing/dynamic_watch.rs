//! A value compiled from watches that it picks as it goes.
//!
//! Which instances matter depends on the config entries, and opening a watch can take a request to a
//! server. So compiling notes what it lacked, a task opens that, and it is compiled again. While the
//! same watches suffice, a change arrives before its write returns, as with any other watch. Until a
//! missing one opens, it is compiled from the config entries as they were, so that health is still followed.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::inputs::{ConfigCache, OpenWatch, RoutingInputs, RoutingSources, WatchKey};
use crate::runtime::{
    backoff::Backoff,
    error::{Error, Result, error},
    lifecycle::{Lifecycle, Phase},
    watch::Watch,
};

/// How long a call waits for a changed configuration to load before it goes by the last one.
const CONFIG_LOAD_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct DynamicWatch<T> {
    pub(crate) progress: Watch<LoadProgress<T>>,
    lifecycle: Lifecycle,
    _stop_task: oneshot::Sender<()>,
}

pub(crate) struct LoadProgress<T> {
    /// The last one that lacked nothing.
    pub(crate) value: Option<Arc<T>>,
    requested: HashSet<WatchKey>,
    complete: bool,
    /// Whether exactly what was asked for is open.
    settled: bool,
    failure: Option<Error>,
}

#[derive(Default)]
struct OpenWatches {
    open: HashMap<WatchKey, OpenWatch>,
    failure: Option<Error>,
}

impl<T: Send + Sync + 'static> DynamicWatch<T> {
    /// `compile` is also given its last result.
    pub(crate) fn new(
        sources: &RoutingSources,
        compile: impl Fn(&RoutingInputs<'_>, Option<&T>) -> T + Send + 'static,
    ) -> Self {
        let watches = Arc::new(Mutex::new(OpenWatches::default()));
        let mut value = None::<Arc<T>>;
        let compiler_watches = watches.clone();
        let mut last_config = None::<ConfigCache>;
        let progress = Watch::unwired(move || {
            let OpenWatches { open, failure } = &*compiler_watches.lock();
            let mut compile_with = |config_cache| {
                let inputs = RoutingInputs::new(open, config_cache);
                let compiled = compile(&inputs, value.as_deref());
                let (requested, config_cache) = inputs.finish();
                let complete = requested.iter().all(|key| open.contains_key(key));
                if complete {
                    value = Some(Arc::new(compiled));
                }
                (requested, complete, config_cache)
            };
            let (requested, complete, config_cache) = compile_with(ConfigCache::default());
            if complete {
                last_config = Some(config_cache);
            } else if let Some(config_cache) = &last_config {
                compile_with(config_cache.clone());
            }
            let settled = complete && requested.len() == open.len();
            LoadProgress {
                value: value.clone(),
                requested,
                complete,
                settled,
                failure: failure.clone(),
            }
        });
        let (stop, stopped) = oneshot::channel();
        let maintenance = maintain_watches(sources.clone(), progress.clone(), watches);
        sources.lifecycle.spawn(async move {
            tokio::select! {
                _ = stopped => {}
                () = maintenance => {}
            }
        });
        Self {
            progress,
            lifecycle: sources.lifecycle.clone(),
            _stop_task: stop,
        }
    }

    /// Reads the value, once it reflects what has been written so far.
    pub(crate) async fn read<U>(&self, read: impl FnOnce(&T) -> U) -> Result<U> {
        if !self.progress.peek().complete {
            Box::pin(self.wait_for_inputs()).await;
        }
        let progress = self.progress.peek();
        let failure = || {
            progress
                .failure
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "shutting down"))
        };
        progress.value.as_deref().map(read).ok_or_else(failure)
    }

    async fn wait_for_inputs(&self) {
        let mut progress = self.progress.clone();
        let has_fallback = progress.get().value.is_some();
        tokio::select! {
            _ = progress.wait_for(|progress| progress.complete || progress.failure.is_some()) => {}
            () = tokio::time::sleep(CONFIG_LOAD_TIMEOUT), if has_fallback => {}
            () = self.lifecycle.reached(Phase::Stopped) => {}
        }
    }
}

async fn maintain_watches<T: Send + Sync + 'static>(
    sources: RoutingSources,
    mut watch: Watch<LoadProgress<T>>,
    watches: Arc<Mutex<OpenWatches>>,
) {
    let mut backoff = Backoff::NEARBY;
    loop {
        let progress = watch.wait_for(|progress| !progress.settled).await;
        let mut open = watches.lock().open.clone();
        let missing: Vec<_> = progress
            .requested
            .iter()
            .filter(|key| !open.contains_key(key))
            .collect();
        let opened = try_join_all(missing.iter().map(|key| key.open(&sources))).await;
        let added: Vec<_> = opened.iter().flatten().map(OpenWatch::input).collect();
        let failure = opened.as_ref().err().cloned();
        let has_failed = failure.is_some();
        open.extend(
            missing
                .into_iter()
                .cloned()
                .zip(opened.into_iter().flatten()),
        );
        if progress.complete {
            open.retain(|key, _| progress.requested.contains(key));
        }
        let all = open.values().map(OpenWatch::input).collect();
        *watches.lock() = OpenWatches { open, failure };
        watch.rewire(all, &added);
        if has_failed {
            backoff.wait().await;
        } else {
            backoff.reset();
        }
    }
}
