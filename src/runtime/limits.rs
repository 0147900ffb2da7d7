//! The timeouts and resource limits that a host application can change.

use std::time::Duration;

/// Timeouts and resource limits. The defaults are well above what ordinary use needs.
///
/// ```
/// let mut limits = meshpact::Limits::default();
/// limits.half_close_timeout = std::time::Duration::from_secs(600);
/// let builder = meshpact::Cluster::builder("east").limits(limits);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How long one TCP connection attempt may take. The first requests to a service also wait this
    /// long for its instances to be discovered. Default: 5 s.
    pub connect_timeout: Duration,
    /// How long a TLS handshake may take. Default: 10 s.
    pub handshake_timeout: Duration,
    /// How long an `http` or `http2` service may take to start its response once the request has
    /// been sent, unless a route or resolver sets a `RequestTimeout`. Default: 15 s.
    pub response_timeout: Duration,
    /// How long an inbound HTTP connection may be idle, or may take to send a request's headers.
    /// Keep this above 90 s, which is how long clients keep idle connections in their pools.
    /// Default: 120 s.
    pub idle_timeout: Duration,
    /// The maximum number of concurrent handshakes on one listener. At the limit, a new connection
    /// aborts the oldest handshake. The value is capped at an eighth of the process's limit on open
    /// files, so that unauthenticated clients cannot use up the file descriptors. Default: 1,024.
    pub max_handshakes: usize,
    /// The maximum number of open connections to one workload, gateway, upstream port, HTTP API or
    /// DNS port. Further connections are closed. At a workload or gateway, one caller can use about
    /// eight ninths of the connections that other callers leave free. Default: 65,536.
    pub max_connections: usize,
    /// How many TCP calls to one endpoint get an mTLS connection of their own. While more calls than
    /// this are open, or begin within a second, the further ones share connections if the endpoint runs
    /// meshpact. Set 0 to share always, or `usize::MAX` never to share. Default: 4.
    pub dedicated_connections: usize,
    /// The maximum number of HTTP/2 requests from other services that a mesh's workloads and proxies
    /// serve at once. Callers share them as they share connections, and a request beyond its
    /// caller's share gets a 429. Default: 131,072.
    pub max_streams: usize,
    /// How much HTTP/2 data may wait for slow readers in a mesh's workloads and proxies. Flow control
    /// tightens for a caller long before this limit. Once a caller holds a third of what others
    /// leave free, any of its streams that buffers more is reset. Default: 256 MiB.
    pub max_buffered_bytes: usize,
    /// How long a relayed connection may be idle once one side has shut down its sending half.
    /// Default: 60 s.
    pub half_close_timeout: Duration,
    /// Roughly how much memory the services imported from one peer may use. Default: 256 MiB.
    pub max_import_bytes: usize,
    /// The maximum number of [edges](crate::Edge) for which one workload or gateway keeps separate
    /// counters. The callers from one peer may use at most half of those edges. A cluster, which
    /// collects the counters of all its workloads and gateways, keeps 16 times as many edges.
    /// Default: 1,024.
    pub max_edges: usize,
    /// The maximum number of services whose instances one workload watches. At the limit, a new
    /// service evicts the least recently used one. Default: 4,096.
    pub max_upstreams: usize,
    /// The maximum size of the body of a request to the HTTP API. Default: 16 MiB.
    pub max_request_bytes: usize,
    /// The maximum number of blocking queries that may wait at one server or agent. Clients without
    /// a token have a separate allowance of the same size. Default: 20,000.
    pub max_waiting_queries: usize,
    /// The maximum number of watches that proxies and agents may hold through the feed of one server or
    /// agent. One client can use half of them. Clients without a token have a separate allowance, which
    /// is no larger than `max_waiting_queries`. Default: 1,000,000.
    pub max_subscriptions: usize,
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
            dedicated_connections: 4,
            max_streams: 131_072,
            max_buffered_bytes: 256 << 20,
            half_close_timeout: Duration::from_secs(60),
            max_import_bytes: 256 << 20,
            max_edges: 1024,
            max_upstreams: 4096,
            max_request_bytes: 16 << 20,
            max_waiting_queries: 20_000,
            max_subscriptions: 1_000_000,
        }
    }
}
