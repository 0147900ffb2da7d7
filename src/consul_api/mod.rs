//! The JSON bodies, headers and snapshot archives of Consul's HTTP API, which the client and the server share.

pub(crate) mod acl;
pub(crate) mod archive;
pub(crate) mod headers;
pub(crate) mod json;
