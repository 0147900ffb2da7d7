//! State that a proxy keeps separately for each caller whose requests it forwards, so that one
//! caller's connections, ejections and retries cannot affect another's.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::model::{ServiceKey, traffic::edge::other_placeholder};

/// The most callers of one peer or partition that get a value of their own. Further callers share
/// one value, because a peer can invent any number of names.
const MAX_CALLERS_PER_SCOPE: usize = 64;
/// The number of sweeps without a call after which a caller's value is dropped.
const MAX_IDLE_SWEEPS: u8 = 3;

/// One `T` for a workload's own calls, and one for each caller that the workload acts for.
#[derive(Default)]
pub(super) struct PerCaller<T> {
    own: Arc<T>,
    others: Mutex<HashMap<ServiceKey, Entry<T>>>,
}

#[derive(Default)]
struct Entry<T> {
    value: Arc<T>,
    idle_sweeps: u8,
}

impl<T: Default> PerCaller<T> {
    /// Returns the value of `caller`, and creates it if necessary.
    pub(super) fn get(&self, caller: Option<&ServiceKey>) -> Arc<T> {
        let Some(caller) = caller else {
            return self.own.clone();
        };
        let mut others = self.others.lock();
        let entry = match others.get_mut(caller) {
            Some(entry) => entry,
            None => {
                let scope = caller.scope();
                let neighbours = others.keys().filter(|other| other.scope() == scope).count();
                let key = if neighbours < MAX_CALLERS_PER_SCOPE {
                    caller.clone()
                } else {
                    other_placeholder(&scope)
                };
                others.entry(key).or_default()
            }
        };
        entry.idle_sweeps = 0;
        entry.value.clone()
    }
}

impl<T> PerCaller<T> {
    /// Drops the values of the callers that have gone, and calls `visit` with each remaining value.
    pub(super) fn sweep(&self, visit: impl Fn(&T)) {
        visit(&self.own);
        let mut others = self.others.lock();
        others.retain(|_, entry| {
            visit(&entry.value);
            entry.idle_sweeps = entry.idle_sweeps.saturating_add(1);
            entry.idle_sweeps <= MAX_IDLE_SWEEPS || Arc::strong_count(&entry.value) > 1
        });
        others.shrink_to_fit();
    }
}
