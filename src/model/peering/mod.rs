//! The status of a peering.
//!
//! `status` defines the public `Peering` type, and `json` converts it to and from the format of
//! Consul's HTTP API. `remote` holds the names that the peer reports for itself.

pub(crate) mod json;
pub(crate) mod remote;
pub(crate) mod status;
