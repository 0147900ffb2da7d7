//! The builders of `service-defaults` and `proxy-defaults` entries.

use super::{
    accessors::accessors,
    circuit_breaking::{PassiveHealthCheck, UpstreamLimits},
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
    resolver::{locality_mode, with_locality_mode},
};
use crate::model::{
    config::defaults::{GatewayMode, Protocol, parse_protocol_setting},
    target::Target,
};

const OVERRIDES: &str = "UpstreamConfig.Overrides";

/// A `service-defaults` entry, which holds the settings of one service.
///
/// ```
/// use std::time::Duration;
///
/// use meshpact::model::{Protocol, policy::{ServiceDefaults, UpstreamSettings}};
///
/// let db = UpstreamSettings::new().service("db").connect_timeout(Duration::from_secs(1));
/// ServiceDefaults::new("api").protocol(Protocol::Http).upstream_override(db).build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceDefaults(Fields);

/// The settings that a service uses to call its upstreams. See [`ServiceDefaults`].
#[derive(Clone, Debug)]
pub struct UpstreamSettings(Fields);

/// The limits on the requests that each instance of a service accepts. A request over a limit gets a
/// 429, or `RESOURCE_EXHAUSTED` for gRPC. The service's protocol must be based on HTTP.
///
/// ```
/// use meshpact::model::{
///     Protocol,
///     policy::{CallerLimit, RateLimits, RouteRateLimit, ServiceDefaults},
/// };
///
/// let limits = RateLimits::new()
///     .requests_per_second(1000)
///     .route(RouteRateLimit::new().path_prefix("/reports/").requests_per_second(10))
///     .per_caller(CallerLimit::new().max_concurrent_requests(50));
/// ServiceDefaults::new("api").protocol(Protocol::Http).rate_limits(limits).build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RateLimits(Fields);

/// The limits on the requests of one calling service, or of one peer. See [`RateLimits`].
#[derive(Clone, Debug)]
pub struct CallerLimit(Fields);

/// A rate limit for some of a service's paths. It needs a rate, and exactly one of the three ways
/// to match a path. See [`RateLimits`].
#[derive(Clone, Debug)]
pub struct RouteRateLimit(Fields);

/// The `proxy-defaults` entry, named `global`, which holds the defaults for every service in a
/// partition.
#[derive(Clone, Debug)]
pub struct ProxyDefaults(Fields);

typed_entry!(ServiceDefaults, ServiceDefaults);
typed_entry!(ProxyDefaults, ProxyDefaults);
default_is_new!(
    UpstreamSettings,
    RateLimits,
    CallerLimit,
    RouteRateLimit,
    ProxyDefaults
);

impl ServiceDefaults {
    /// Starts the entry of `service`. Pass a [`Target`] to name a namespace or a partition.
    pub fn new(service: impl Into<Target>) -> Self {
        Self(entry::for_service(Self::KIND, &service.into()))
    }

    accessors! {
        /// Sets the service's protocol. If it is not set, [`ProxyDefaults`] decides.
        protocol, get_protocol: option(Protocol) = "Protocol";
        /// Sets which gateways the service's outgoing calls pass through.
        gateway_mode, get_gateway_mode: option(GatewayMode) = "MeshGateway.Mode";
        /// Sets the timeout for a sidecar's attempt to connect to its application.
        local_connect_timeout, get_local_connect_timeout: millis = "LocalConnectTimeoutMs";
        /// Sets the timeout for a sidecar's request to its application.
        local_request_timeout, get_local_request_timeout: millis = "LocalRequestTimeoutMs";
        /// Sets the most connections that each instance accepts at a time.
        max_inbound_connections, get_max_inbound_connections: option(u32) = "MaxInboundConnections";
        /// Sets the limits on the requests that each instance accepts.
        rate_limits, get_rate_limits: block(RateLimits) = "RateLimits.InstanceLevel";
        /// Sets the settings that apply to every upstream. These settings must not name a service.
        upstream_defaults, get_upstream_defaults: block(UpstreamSettings)
            = "UpstreamConfig.Defaults";
        /// Replaces the settings for individual upstreams, which take precedence over the
        /// [`upstream_defaults`](Self::upstream_defaults). Each must name a service.
        upstream_overrides, get_upstream_overrides: list(UpstreamSettings)
            = "UpstreamConfig.Overrides";
    }

    /// Sets the settings for the upstream that `settings` names, in place of any earlier override
    /// that sets the same service, namespace, partition and peer.
    #[must_use]
    pub fn upstream_override(self, settings: UpstreamSettings) -> Self {
        let mut others = self.get_upstream_overrides();
        others.retain(|other| other.selector() != settings.selector());
        Self(
            self.upstream_overrides(others)
                .0
                .push(OVERRIDES, settings.0),
        )
    }
}

impl UpstreamSettings {
    /// Starts with nothing set.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Names the upstream that an override applies to.
        service, get_service: text = "Name";
        /// Sets the upstream's namespace. The default is the calling service's namespace.
        namespace, get_namespace: text = "Namespace";
        /// Sets the upstream's partition. The default is the calling service's partition.
        partition, get_partition: text = "Partition";
        /// Sets the peer that the upstream is imported from.
        peer, get_peer: text = "Peer";
        /// Sets the protocol with which the service calls the upstream.
        protocol, get_protocol: option(Protocol) = "Protocol";
        /// Sets the timeout for one connection attempt. It overrides the timeout in the upstream's
        /// `service-resolver` entry.
        connect_timeout, get_connect_timeout: millis = "ConnectTimeoutMs";
        /// Sets which gateways the calls to the upstream pass through.
        gateway_mode, get_gateway_mode: option(GatewayMode) = "MeshGateway.Mode";
        /// Limits the connections and requests to the upstream.
        limits, get_limits: block(UpstreamLimits) = "Limits";
        /// Tunes when an endpoint of the upstream is ejected.
        passive_health_check, get_passive_health_check: block(PassiveHealthCheck)
            = "PassiveHealthCheck";
    }

    /// Returns the names that select the upstream, in lower case.
    fn selector(&self) -> [Option<String>; 4] {
        ["Name", "Namespace", "Partition", "Peer"]
            .map(|field| self.0.text(field).map(str::to_ascii_lowercase))
    }
}

impl RateLimits {
    /// Starts with no limit.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Sets the average rate of requests from all callers together.
        requests_per_second, get_requests_per_second: option(u32) = "RequestsPerSecond";
        /// Sets how many requests may arrive at once. The default is one second's requests.
        requests_max_burst, get_requests_max_burst: option(u32) = "RequestsMaxBurst";
        /// Sets how many requests from all callers together may be in progress.
        max_concurrent_requests, get_max_concurrent_requests: option(u32) = "MaxConcurrentRequests";
        /// Replaces the rate limits for paths. The first route that matches a request applies to it
        /// in place of [`requests_per_second`](Self::requests_per_second).
        routes, get_routes: list(RouteRateLimit, route) = "Routes";
        /// Sets the limits that apply to each calling service.
        per_caller, get_per_caller: block(CallerLimit) = "PerCaller";
        /// Sets the limits that apply to all the callers from each peer together.
        per_peer, get_per_peer: block(CallerLimit) = "PerPeer";
    }
}

impl CallerLimit {
    /// Starts with no limit.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Sets the average rate of requests.
        requests_per_second, get_requests_per_second: option(u32) = "RequestsPerSecond";
        /// Sets how many requests may arrive at once. The default is one second's requests.
        requests_max_burst, get_requests_max_burst: option(u32) = "RequestsMaxBurst";
        /// Sets how many requests may be in progress.
        max_concurrent_requests, get_max_concurrent_requests: option(u32) = "MaxConcurrentRequests";
    }
}

impl RouteRateLimit {
    /// Starts with nothing set.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Matches requests with exactly this path.
        path_exact, get_path_exact: text = "PathExact";
        /// Matches requests whose path starts with this text.
        path_prefix, get_path_prefix: text = "PathPrefix";
        /// Matches requests whose whole path matches this regular expression.
        path_regex, get_path_regex: text = "PathRegex";
        /// Sets the average rate of matching requests from all callers together.
        requests_per_second, get_requests_per_second: option(u32) = "RequestsPerSecond";
        /// Sets how many requests may arrive at once. The default is one second's requests.
        requests_max_burst, get_requests_max_burst: option(u32) = "RequestsMaxBurst";
    }
}

impl ProxyDefaults {
    /// Starts the entry with nothing set.
    pub fn new() -> Self {
        Self(entry::named(Self::KIND, "global"))
    }

    /// Sets the partition. The default is the partition of the mesh that writes the entry.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.with_text("Partition", partition))
    }

    /// Sets the protocol of the services whose [`ServiceDefaults`] set none.
    ///
    /// In a file, this field is `Config.protocol`.
    #[must_use]
    pub fn protocol(self, protocol: impl Into<Option<Protocol>>) -> Self {
        Self(self.0.with("Config.protocol", protocol.into()))
    }

    /// Returns what [`protocol`](Self::protocol) sets.
    pub fn get_protocol(&self) -> Option<Protocol> {
        // `Config` is stored as its author wrote it, so the protocol may be in upper case.
        parse_protocol_setting(self.0.json_at("Config.protocol")).unwrap_or_default()
    }

    /// Sets [`ServiceResolver::prioritize_by_locality`](super::ServiceResolver::prioritize_by_locality)
    /// for the services whose resolver does not set it.
    ///
    /// In a file, this field is `PrioritizeByLocality.Mode`.
    #[must_use]
    pub fn prioritize_by_locality(self, enabled: impl Into<Option<bool>>) -> Self {
        Self(with_locality_mode(self.0, enabled.into()))
    }

    /// Returns what [`prioritize_by_locality`](Self::prioritize_by_locality) sets.
    pub fn get_prioritize_by_locality(&self) -> Option<bool> {
        locality_mode(&self.0)
    }

    accessors! {
        /// Sets which gateways outgoing calls pass through, unless a service sets its own mode.
        gateway_mode, get_gateway_mode: option(GatewayMode) = "MeshGateway.Mode";
    }
}
