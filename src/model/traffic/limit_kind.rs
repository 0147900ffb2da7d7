//! The limits that a service can set on its callers, as metrics and responses name them.

/// The limit that a connection or request has exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LimitKind {
    Connections,
    ServiceRate,
    ServiceConcurrency,
    RouteRate,
    PeerRate,
    PeerConcurrency,
    CallerRate,
    CallerConcurrency,
}

impl LimitKind {
    pub(crate) const ALL: [Self; 8] = [
        Self::Connections,
        Self::ServiceRate,
        Self::ServiceConcurrency,
        Self::RouteRate,
        Self::PeerRate,
        Self::PeerConcurrency,
        Self::CallerRate,
        Self::CallerConcurrency,
    ];

    /// Returns the value of the `limit` label in metrics.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::ServiceRate => "service_rate",
            Self::ServiceConcurrency => "service_concurrency",
            Self::RouteRate => "route_rate",
            Self::PeerRate => "peer_rate",
            Self::PeerConcurrency => "peer_concurrency",
            Self::CallerRate => "caller_rate",
            Self::CallerConcurrency => "caller_concurrency",
        }
    }

    /// Returns the text for the caller. It reveals neither the limit's value nor any other caller.
    pub(crate) fn message(self) -> &'static str {
        match self {
            Self::Connections => "the service's MaxInboundConnections is reached",
            Self::ServiceRate => "the service's rate limit is reached",
            Self::ServiceConcurrency => "the service's concurrency limit is reached",
            Self::RouteRate => "the rate limit for this path is reached",
            Self::PeerRate => "the rate limit for this peer is reached",
            Self::PeerConcurrency => "the concurrency limit for this peer is reached",
            Self::CallerRate => "the rate limit for this caller is reached",
            Self::CallerConcurrency => "the concurrency limit for this caller is reached",
        }
    }
}
