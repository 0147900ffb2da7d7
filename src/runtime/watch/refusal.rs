//! Records that a source is *refused*: the system that supplies it, such as a remote control plane,
//! rejects this process's credentials. A *source* is a value that a publisher writes, as opposed to
//! a value that is derived from other watches.
//!
//! Like staleness, a refusal applies to every watch that is derived from the source. Unlike
//! staleness, a refusal can itself be watched, because the mesh has to react to it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use tokio::time::Instant;

use super::{Watch, cell::Cell};

/// The time since which a source has been refused, or `None` if it is not refused.
pub(crate) type RefusedSince = Option<Instant>;

/// The refusal state of one source. The cell is created on first use, because most sources are
/// never refused, and are never asked whether they are.
#[derive(Default)]
pub(super) struct RefusalFlag(OnceLock<Arc<Cell<RefusedSince>>>);

impl RefusalFlag {
    /// Marks the source as refused from now on, unless it is refused already.
    pub(super) fn set(&self) {
        self.cell()
            .update(|since| since.is_none().then(|| Some(Instant::now())));
    }

    pub(super) fn clear(&self) {
        if let Some(cell) = self.0.get().filter(|cell| cell.value.load().is_some()) {
            cell.update(|since| since.is_some().then_some(None));
        }
    }

    pub(super) fn watch(&self) -> Watch<RefusedSince> {
        Watch::from_cell(self.cell().clone())
    }

    fn cell(&self) -> &Arc<Cell<RefusedSince>> {
        self.0.get_or_init(|| Cell::source(None, Arc::default()))
    }
}

impl<T: Send + Sync + 'static> Watch<T> {
    /// Watches whether any source of this value has been
    /// [marked as refused](super::Publisher::mark_refused).
    ///
    /// A part needs this method only if it copies another part's values into a publisher of its
    /// own. [`map`](Self::map) and [`combine`](Self::combine) pass a refusal on by themselves.
    pub fn refused(&self) -> Watch<bool> {
        match self.refused_since() {
            Some(since) => since.map(Option::is_some),
            None => Watch::fixed(false),
        }
    }

    /// Watches the earliest time since which a source of this value has been refused. Returns
    /// `None` if none of the sources can be refused.
    pub(crate) fn refused_since(&self) -> Option<Watch<RefusedSince>> {
        let mut flags = Vec::new();
        self.cell.collect_refusal_flags(&mut flags);
        (!flags.is_empty()).then(|| {
            Watch::derive(flags, |flags| {
                flags.iter().filter_map(|since| **since).min()
            })
        })
    }
}

impl fmt::Debug for RefusalFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since = self.0.get().and_then(|cell| **cell.value.load());
        f.debug_tuple("RefusalFlag").field(&since).finish()
    }
}
