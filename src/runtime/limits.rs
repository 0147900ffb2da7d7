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
    /// How long a served HTTP connection may go without a request, or take over the head of one. Keep it above
    /// 90 s, for which callers pool their connections. 120 s.
    pub idle_timeout: Duration,
    /// Handshakes in flight on one listener. One more pushes out the oldest. It is held to an eighth of the
    /// process's limit on open files, so that strangers cannot use those up. 1,024.
    pub max_handshakes: usize,
    /// Open connections into one workload, gateway, upstream port, HTTP API or DNS port. One more is closed. 65,536.
    pub max_connections: usize,
    /// How long a relayed connection may stay silent once one side has closed. 60 s.
    pub half_close_timeout: Duration,
    /// Roughly how much memory the imports from one peer may take. 256 MiB.
    pub max_import_bytes: usize,
    /// The [edges](crate::Edge) that one workload or gateway counts apart, of which one peer's callers may take
    /// half. A cluster keeps 16 times as many. 1,024.
    pub max_edges: usize,
    /// Services whose instances one workload follows. One more pushes out the least recently called. 4,096.
    pub max_upstreams: usize,
    /// The body of a request to the HTTP API. 16 MiB.
    pub max_request_bytes: usize,
    /// Blocking queries that wait at one server or agent. Callers without a token get as many again. 20,000.
    pub max_waiting_queries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(5),
            handshake_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(15),
            idle_timeout: Duration::from_secs(120),
            max_handshakes: 1024,
            max_connections: 65_536,
            half_close_timeout: Duration::from_secs(60),
            max_import_bytes: 256 << 20,
            max_edges: 1024,
            max_upstreams: 4096,
            max_request_bytes: 16 << 20,
            max_waiting_queries: 20_000,
        }
    }
}
