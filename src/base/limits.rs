//! The bounds that a host may change.

use std::time::Duration;

/// Bounds on time and memory. The defaults sit well above ordinary use.
///
/// ```
/// let mut limits = meshpact::Limits::default();
/// limits.half_close_timeout = std::time::Duration::from_secs(600);
/// let builder = meshpact::Cluster::builder("east").limits(limits);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How long one TCP connection attempt may take, and how long the first calls to a service
    /// wait for it to be discovered. 5 s.
    pub connect_timeout: Duration,
    /// How long a TLS handshake may take. 10 s.
    pub handshake_timeout: Duration,
    /// How long an `http` or `http2` service may take to begin its answer once a request has been sent,
    /// unless a route or resolver sets a `RequestTimeout`. 15 s.
    pub response_timeout: Duration,
    /// Handshakes in flight on one listener. One more pushes out the oldest. 1,024.
    pub max_handshakes: usize,
    /// Open connections through one gateway, or into one workload. One more is closed. 65,536.
    pub max_connections: usize,
    /// How long a relayed connection may stay silent once one side has closed. 60 s.
    pub half_close_timeout: Duration,
    /// Roughly how much memory the imports from one peer may take. 256 MiB.
    pub max_import_bytes: usize,
    /// The [edges](crate::Edge) that one workload or gateway counts apart, of which one peer's callers may take
    /// half. A cluster keeps 16 times as many. 1,024.
    pub max_edges: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(5),
            handshake_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(15),
            max_handshakes: 1024,
            max_connections: 65_536,
            half_close_timeout: Duration::from_secs(60),
            max_import_bytes: 256 << 20,
            max_edges: 1024,
        }
    }
}
