//! The source of the indexes that blocking queries return.

use std::time::UNIX_EPOCH;

use crate::runtime::clock;

/// What an `X-Consul-Index` counts.
#[derive(Clone, Copy)]
pub(crate) enum IndexSource {
    /// The writes to the store.
    Store,
    /// The microseconds since the Unix epoch.
    ///
    /// A server uses this source if the host program has replaced or wrapped a part, because such a
    /// part can change without a write to the store. With `Store`, each such change would push the
    /// cached query's index further ahead of the store's. If the client then moved to another
    /// server, or its query left the cache, the client would hold a higher index than the next
    /// change gets, and would sleep through that change.
    Clock,
}

/// A point in time, as each [`IndexSource`] counts it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moment {
    store_index: u64,
    unix_micros: u64,
}

impl IndexSource {
    pub(crate) fn index_at(self, moment: Moment) -> u64 {
        match self {
            Self::Store => moment.store_index,
            Self::Clock => moment.unix_micros.max(moment.store_index),
        }
    }
}

impl Moment {
    /// Returns the present moment, at which the store's index is `store_index`.
    pub(crate) fn now(store_index: u64) -> Self {
        let since_epoch = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            store_index,
            unix_micros: since_epoch.as_micros().try_into().unwrap_or_default(),
        }
    }
}
