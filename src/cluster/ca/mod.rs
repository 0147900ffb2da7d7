//! The built-in certificate authority, and the rotation of its root.

pub(crate) mod authority;
pub(crate) mod rotation;
pub(crate) mod stored;
