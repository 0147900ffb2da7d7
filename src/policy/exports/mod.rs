//! Decides which services each peer and each other partition may discover and call.
//!
//! `set` holds the exports themselves. `routing` adds the effect of discovery chains, through which
//! a peer's call to an exported name can end at a different service. `view` expands wildcards into
//! the services that they cover.

pub(crate) mod routing;
pub(crate) mod set;
pub(crate) mod view;
