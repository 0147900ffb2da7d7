//! The status of a peering, as programs read it and as the HTTP API writes it.

pub(crate) mod json;
pub(crate) mod remote;
pub(crate) mod status;
