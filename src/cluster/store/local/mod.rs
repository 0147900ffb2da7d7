//! What the two in-process stores, in memory and on disk, have in common.

pub(crate) mod contents;
mod log;
pub(crate) mod view;
