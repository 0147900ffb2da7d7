//! Compiles config entries into access and routing decisions. Nothing in this folder does I/O.
//!
//! - `intentions` decides whether a caller may reach a service, and `error_format` builds the
//!   response that a rejected caller gets.
//! - `exports` decides which services each peer and each other partition may use.
//! - `chain` compiles routers, splitters and resolvers into a discovery chain.
//! - `config_snapshot` and `config_index` are the collections of entries that the other modules
//!   read.
//! - `validation` checks that entries are consistent with each other before they are written.
//! - `plan` predicts the effects of a config change, and `why` diagnoses a failing call. Both use
//!   the same compiled policy as the data plane.

pub(crate) mod chain;
pub(crate) mod config_index;
pub(crate) mod config_snapshot;
pub(crate) mod error_format;
pub(crate) mod exports;
pub(crate) mod intentions;
pub(crate) mod plan;
pub(crate) mod validation;
pub(crate) mod why;
