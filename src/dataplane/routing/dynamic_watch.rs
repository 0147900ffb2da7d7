//! A derived value whose set of input watches is only discovered by computing it.
//!
//! Which instances a route table needs depends on the config entries, and opening a watch can take
//! a request to a server. So the compiler (the function that computes the value) records every
//! input that it reads, a background task opens the watches that were missing, and the compiler
//! runs again.
//!
//! While every watch that the compiler needs is open, a write to an input recompiles the value
//! before that write returns, as with any other derived watch. While a watch is missing, the value
//! is compiled from the config entries of the last complete compilation, so that it still follows
//! changes in instance health.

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

/// How long a call waits for a changed configuration to load before it uses the previous
/// configuration.
const CONFIG_LOAD_TIMEOUT: Duration = Duration::from_secs(1);

/// A compiled value that is kept current, together with the task that opens its input watches.
pub(crate) struct DynamicWatch<T> {
    /// The result of the latest compilation, which changes whenever an input does.
    pub(crate) progress: Watch<LoadProgress<T>>,
    lifecycle: Lifecycle,
    /// Dropping this sender ends the task.
    _stop_task: oneshot::Sender<()>,
}

/// The result of the latest compilation.
pub(crate) struct LoadProgress<T> {
    /// The latest value that was compiled with all of its inputs available.
    pub(crate) value: Option<Arc<T>>,
    /// The inputs that the latest compilation read.
    requested_inputs: HashSet<WatchKey>,
    /// Whether all of the requested inputs were open.
    is_complete: bool,
    /// Whether exactly the requested inputs are open, so that no watch needs to be opened or
    /// closed.
    is_settled: bool,
    /// Why the last attempt to open the missing watches failed, if it did.
    failure: Option<Error>,
}

/// The state that the compiler shares with the task that opens watches.
#[derive(Default)]
struct OpenWatches {
    open: HashMap<WatchKey, OpenWatch>,
    failure: Option<Error>,
}

impl<T: Send + Sync + 'static> DynamicWatch<T> {
    /// Starts compiling the value. `compile` receives the inputs, and its previous result if there
    /// is one.
    pub(crate) fn new(
        sources: &RoutingSources,
        compile: impl Fn(&RoutingInputs<'_>, Option<&T>) -> T + Send + 'static,
    ) -> Self {
        let watches = Arc::new(Mutex::new(OpenWatches::default()));
        let mut value = None::<Arc<T>>;
        let compiler_watches = watches.clone();
        let mut last_config = None::<ConfigCache>;
        let progress = Watch::with_dynamic_inputs(move || {
            let OpenWatches { open, failure } = &*compiler_watches.lock();
            let mut compile_with = |config_cache| {
                let inputs = RoutingInputs::new(open, config_cache);
                let compiled = compile(&inputs, value.as_deref());
                let (requested_inputs, config_cache) = inputs.finish();
                let is_complete = requested_inputs.iter().all(|key| open.contains_key(key));
                if is_complete {
                    value = Some(Arc::new(compiled));
                }
                (requested_inputs, is_complete, config_cache)
            };
            let (requested_inputs, is_complete, config_cache) =
                compile_with(ConfigCache::default());
            if is_complete {
                last_config = Some(config_cache);
            } else if let Some(config_cache) = &last_config {
                compile_with(config_cache.clone());
            }
            let is_settled = is_complete && requested_inputs.len() == open.len();
            LoadProgress {
                value: value.clone(),
                requested_inputs,
                is_complete,
                is_settled,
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

    /// Calls `read` on the value. If inputs are still loading, waits for them first, so that the
    /// value reflects the writes that have been made so far.
    pub(crate) async fn read<U>(&self, read: impl FnOnce(&T) -> U) -> Result<U> {
        if !self.progress.peek().is_complete {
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

    /// Waits until the inputs have loaded or failed to load. If an earlier value can be used
    /// instead, waits for at most [`CONFIG_LOAD_TIMEOUT`].
    async fn wait_for_inputs(&self) {
        let mut progress = self.progress.clone();
        let has_fallback = progress.get().value.is_some();
        tokio::select! {
            _ = progress.wait_for(|progress| progress.is_complete || progress.failure.is_some()) => {}
            () = tokio::time::sleep(CONFIG_LOAD_TIMEOUT), if has_fallback => {}
            () = self.lifecycle.reached(Phase::Stopped) => {}
        }
    }
}

/// Opens the watches that the compiler has requested, closes the watches that it no longer reads,
/// and triggers a recompilation. Never returns.
async fn maintain_watches<T: Send + Sync + 'static>(
    sources: RoutingSources,
    mut watch: Watch<LoadProgress<T>>,
    watches: Arc<Mutex<OpenWatches>>,
) {
    let mut backoff = Backoff::NEARBY;
    loop {
        let progress = watch.wait_for(|progress| !progress.is_settled).await;
        let mut open = watches.lock().open.clone();
        let missing_keys: Vec<_> = progress
            .requested_inputs
            .iter()
            .filter(|key| !open.contains_key(key))
            .collect();
        let open_result = try_join_all(missing_keys.iter().map(|key| key.open(&sources))).await;
        let added_inputs: Vec<_> = open_result.iter().flatten().map(OpenWatch::input).collect();
        let failure = open_result.as_ref().err().cloned();
        let has_failed = failure.is_some();
        open.extend(
            missing_keys
                .into_iter()
                .cloned()
                .zip(open_result.into_iter().flatten()),
        );
        // An incomplete compilation may not have requested every input that is needed, so close
        // watches only after a complete compilation.
        if progress.is_complete {
            open.retain(|key, _| progress.requested_inputs.contains(key));
        }
        let all_inputs = open.values().map(OpenWatch::input).collect();
        *watches.lock() = OpenWatches { open, failure };
        watch.set_inputs(all_inputs, &added_inputs);
        if has_failed {
            backoff.wait().await;
        } else {
            backoff.reset();
        }
    }
}
