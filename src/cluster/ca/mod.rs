//! A cluster's certificate authority, and the rotation of its root.
//!
//! - `signing` makes certificates with one key, and `request` checks what may be signed.
//! - `authority` is a CA with one fixed key, for a host program to use as its `Identity`.
//! - `stored` is the default `Identity`. It keeps the trusted roots in the store, and drives on the
//!   leader the state machine in `rotation`.
//! - `external` supervises a CA whose key is not in the store. `files` and `vault` are two of those.

pub(crate) mod authority;
pub(crate) mod external;
pub(crate) mod files;
pub(crate) mod request;
pub(crate) mod rotation;
pub(crate) mod signing;
pub(crate) mod stored;
#[cfg(feature = "vault")]
pub(crate) mod vault;
