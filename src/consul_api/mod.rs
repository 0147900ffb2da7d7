//! The parts of Consul's HTTP API that the client (`remote`) and the server share.
//!
//! [`json`], [`acl`] and [`login`] define the request and response bodies, [`headers`] defines the
//! headers and status codes, and [`archive`] defines the file format of snapshots.

pub(crate) mod acl;
pub(crate) mod archive;
pub(crate) mod headers;
pub(crate) mod json;
pub(crate) mod login;
