//! The expiry time of a certificate, as it is reported in metrics and warnings.

use std::time::SystemTime;

/// The expiry time of a certificate, or the earliest expiry among the certificates in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expiry {
    /// The name that an operator knows the certificate by, such as a root's ID or a file's path.
    pub name: String,
    /// The last moment at which the certificate is valid.
    pub at: SystemTime,
}

impl Expiry {
    /// Creates an expiry. An implementation of [`Store`](crate::parts::Store) uses this to report
    /// when the certificates for its own connection expire.
    pub fn new(name: impl Into<String>, at: SystemTime) -> Self {
        Self {
            name: name.into(),
            at,
        }
    }
}
