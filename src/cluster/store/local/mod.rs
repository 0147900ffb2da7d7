//! The logic that the two in-process stores, in memory and on disk, share.
//!
//! `contents` is the state machine, and `log` holds the recent commits. `state` puts both behind a
//! lock, and adds the lease timers and the change feed.

pub(crate) mod contents;
mod log;
pub(crate) mod state;
