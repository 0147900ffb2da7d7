//! Tests of the pieces from which a host program builds a proxy or a server of its own.
//!
//! `forward` and `grpc` cover `Forward`, `paths` covers the paths that a gateway lets through, and
//! `authorize` covers `AuthorizeLayer`. `fixtures` has the application and the client that they share.
//! `hostile_clients` covers requests that try to leave their route or to hurt other clients, and
//! `origin` covers `Forward::to_origin`.

mod authorize;
pub(crate) mod fixtures;
mod forward;
mod grpc;
mod hostile_clients;
#[cfg(feature = "egress")]
mod origin;
mod paths;
