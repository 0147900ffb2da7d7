//! Compiles config entries into decisions: intentions, exports and discovery chains. `plan` and `why` explain
//! those decisions with the same code. Nothing in this folder does I/O.

pub(crate) mod chain;
pub(crate) mod config_index;
pub(crate) mod config_snapshot;
pub(crate) mod error_format;
pub(crate) mod exports;
pub(crate) mod intentions;
pub(crate) mod plan;
pub(crate) mod validation;
pub(crate) mod why;
