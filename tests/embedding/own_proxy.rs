//! Tests of the pieces from which a host program builds a proxy or a server of its own.
//!
//! `forward` and `grpc` cover `Forward`, `paths` covers the paths that a gateway lets through, and
//! `authorize` covers `AuthorizeLayer`. `fixtures` has the application and the client that they share.

mod authorize;
pub(crate) mod fixtures;
mod forward;
mod grpc;
mod paths;
