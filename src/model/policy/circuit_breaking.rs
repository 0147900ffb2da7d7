//! The builders of the `Limits` and `PassiveHealthCheck` blocks of an upstream.

use super::{accessors::accessors, entry::default_is_new, fields::Fields};

/// The limits on the calls that each instance of a service makes to one upstream. A call over a limit
/// fails at once with `Unavailable`, which a sidecar reports as a 503.
///
/// ```
/// use meshpact::model::policy::{ServiceDefaults, UpstreamLimits, UpstreamSettings};
///
/// let limits = UpstreamLimits::new().max_connections(20);
/// let db = UpstreamSettings::new().service("db").limits(limits);
/// ServiceDefaults::new("api").upstream_override(db).build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct UpstreamLimits(pub(super) Fields);

/// Tunes the outlier detection by which a service avoids an upstream's failing or slow endpoints.
/// Pass it to [`UpstreamSettings::passive_health_check`](super::UpstreamSettings::passive_health_check).
#[derive(Clone, Debug)]
pub struct PassiveHealthCheck(pub(super) Fields);

default_is_new!(UpstreamLimits, PassiveHealthCheck);

impl UpstreamLimits {
    /// Starts with no limit.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Sets how many connections may be open. An HTTP request waits for one to become free.
        max_connections, get_max_connections: option(u32) = "MaxConnections";
        /// Sets how many calls may be waiting for a connection.
        max_pending_requests, get_max_pending_requests: option(u32) = "MaxPendingRequests";
        /// Sets how many HTTP requests may be in progress.
        max_concurrent_requests, get_max_concurrent_requests: option(u32) = "MaxConcurrentRequests";
    }
}

impl PassiveHealthCheck {
    /// Starts with the defaults.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    accessors! {
        /// Sets how many failures eject an endpoint. The default is 5.
        max_failures, get_max_failures: option(u32) = "MaxFailures";
        /// Sets the chance, in percent, that an outlier is ejected. The default is 100.
        enforcing_percent, get_enforcing_percent: option(u32) = "EnforcingConsecutive5xx";
        /// Sets the percentage of the endpoints from which on no further endpoint is ejected. The
        /// default is 100.
        max_ejection_percent, get_max_ejection_percent: option(u32) = "MaxEjectionPercent";
        /// Sets the length of an endpoint's first ejection. The default is 0.5 s.
        base_ejection_time, get_base_ejection_time: timeout = "BaseEjectionTime";
        /// Rounds the length of each ejection up to a multiple of this period.
        interval, get_interval: timeout = "Interval";
    }
}
