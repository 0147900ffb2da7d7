//! When a certificate ends.

use std::time::SystemTime;

/// When a certificate expires, or the first of those in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expiry {
    /// What an operator knows it by, such as a root's ID or a file's path.
    pub name: String,
    /// Its last valid moment.
    pub at: SystemTime,
}

impl Expiry {
    /// An expiry, for implementations of [`Store`](crate::parts::Store).
    pub fn new(name: impl Into<String>, at: SystemTime) -> Self {
        Self {
            name: name.into(),
            at,
        }
    }
}
