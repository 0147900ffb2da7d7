//! The built-in certificate authority, and the rotation of its root.
//!
//! `authority` signs certificates with one fixed key. `rotation` is the state machine that replaces
//! the root. `stored` keeps that state in the store, and drives the rotation on the leader.

pub(crate) mod authority;
pub(crate) mod rotation;
pub(crate) mod stored;
