//! Enforces the `RateLimits` and `MaxInboundConnections` of a service on the callers that the
//! intentions have allowed.
//!
//! This file compiles the limits, and applies them to a workload. `limiter` decides on each request,
//! and `slots` has the guards that count a connection or request for as long as it lasts.

mod limiter;
pub(super) mod slots;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use http::Request;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{
    limiter::{Limiter, RouteRate},
    slots::{ConnectionSlot, RequestSlot},
};
use super::{Workload, authorize::ConnectionPurpose, caller::Caller};
use crate::{
    model::{
        ConfigEntry,
        config::{
            defaults::rate_limits::{InstanceLimits, RouteLimit},
            http_match::{HttpMatch, RequestHead},
        },
        traffic::{edge::Observer, limit_kind::LimitKind},
    },
    policy::intentions::normalize::Refusal,
    runtime::{error::Result, log},
};

/// The compiled limits of a `service-defaults` entry.
#[derive(Default)]
pub(super) struct ServiceLimits {
    /// `MaxInboundConnections`, or 0 if it is not set.
    max_connections: u32,
    requests: Option<RequestLimits>,
}

struct RequestLimits {
    config: InstanceLimits,
    routes: Vec<Route>,
}

struct Route {
    criteria: HttpMatch,
    rate: RouteRate,
}

/// How much of its service's limits a workload is using. This state outlasts changes of the limits.
#[derive(Default)]
pub(super) struct LimitUsage {
    /// The number of admitted connections. They are counted even while there is no limit, so that a
    /// new limit takes the open connections into account.
    connections: Arc<AtomicU32>,
    limiter: Arc<Mutex<Limiter>>,
}

impl ServiceLimits {
    pub(super) fn compile(entry: Option<&ConfigEntry>) -> Self {
        let Some(defaults) = entry.and_then(ConfigEntry::as_defaults) else {
            return Self::default();
        };
        let config = &defaults.rate_limits.instance_level;
        Self {
            max_connections: defaults.max_inbound_connections,
            requests: defaults.rate_limits.is_set().then(|| RequestLimits {
                config: config.clone(),
                routes: config.routes.iter().filter_map(Route::compile).collect(),
            }),
        }
    }
}

impl Route {
    /// Returns `None` only for a route that the validation of its entry would have refused.
    fn compile(route: &RouteLimit) -> Option<Self> {
        Some(Self {
            criteria: route.criteria().ok()?,
            rate: RouteRate {
                name: route.name()?.into(),
                limit: route.limit(),
            },
        })
    }
}

impl Workload {
    /// Counts a connection from `caller` against `MaxInboundConnections`.
    ///
    /// Limits on requests cannot be enforced on a byte stream, so such a stream is only logged.
    /// Refusing it would let an entry that Consul has accepted stop a working service.
    pub(super) fn limit_connection(
        &self,
        caller: &Caller,
        purpose: ConnectionPurpose,
    ) -> Result<ConnectionSlot, Refusal> {
        let view = self.0.inbound.view.peek();
        if view.limits.requests.is_some() && matches!(purpose, ConnectionPurpose::Tcp) {
            let service = &self.0.service;
            log::limited!(warn, %service, "RateLimits has no effect on a TCP stream; serve HTTP");
        }
        let overrides = self.0.inbound.overrides();
        let max = overrides
            .max_connections
            .unwrap_or(view.limits.max_connections);
        let connections = &self.0.inbound.usage.connections;
        connections
            .fetch_update(Relaxed, Relaxed, |open| {
                (max == 0 || open < max).then(|| open + 1)
            })
            .map(|_| ConnectionSlot(connections.clone()))
            .map_err(|_| self.refuse_over_limit(caller, LimitKind::Connections))
    }

    /// Counts a normalized request from `caller` against `limits`. Returns a slot if a concurrency
    /// limit applies. Without limits on requests, this method takes no lock and reads no clock.
    pub(super) fn limit_request<B>(
        &self,
        limits: &ServiceLimits,
        caller: &Caller,
        request: &Request<B>,
    ) -> Result<Option<RequestSlot>, Refusal> {
        let Some(RequestLimits { config, routes }) = &limits.requests else {
            return Ok(None);
        };
        let head = RequestHead {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
        };
        let route = routes.iter().find(|route| route.criteria.matches(head));
        let rate = route.map(|route| &route.rate);
        let now = Instant::now();
        let limiter = &self.0.inbound.usage.limiter;
        let decision = limiter.lock().admit(config, rate, caller.key(), now);
        let admission = decision.map_err(|limit| self.refuse_over_limit(caller, limit))?;
        Ok((!admission.is_empty()).then(|| RequestSlot {
            limiter: limiter.clone(),
            admission,
        }))
    }

    /// Counts that `caller` has exceeded `limit`, and returns the refusal.
    fn refuse_over_limit(&self, caller: &Caller, limit: LimitKind) -> Refusal {
        let meters = &self.0.meters;
        let meter = meters.meter(Observer::Destination, caller.key(), &self.0.service);
        meter.counts.record_limited(limit);
        Refusal::over_limit(limit, caller)
    }
}
