//! The `service-router` config entry, which routes a service's HTTP requests by their path, method,
//! headers and query.

use http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};

use super::{headers::HeaderEdits, http_match::HttpMatch, resolver::ServiceReference};
use crate::{
    model::{
        duration::Period,
        is_default,
        name::{Namespace, Partition, ServiceName, SubsetName},
    },
    runtime::error::{Result, ResultExt, ensure, try_map_items},
};

/// The largest `NumRetries` that a route may set.
const MAX_RETRIES: u32 = 100;

/// The body of a `service-router` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceRouter {
    pub(crate) routes: Vec<Route>,
}

/// A route, which sends the requests that match `criteria` to `destination`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Route {
    #[serde(rename = "Match", skip_serializing_if = "is_default")]
    pub(crate) criteria: Criteria,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) destination: RouteDestination,
}

/// A route's `Match` block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Criteria {
    #[serde(rename = "HTTP")]
    pub(crate) http: HttpMatch,
}

/// Where a route sends requests, and the rewrites, timeouts and retries that apply to them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RouteDestination {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) service_subset: Option<SubsetName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) namespace: Option<Namespace>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) prefix_rewrite: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) request_timeout: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) idle_timeout: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) num_retries: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) retry_on_connect_failure: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) retry_on_status_codes: Vec<u16>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) retry_on: Vec<RetryOn>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) request_headers: HeaderEdits,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) response_headers: HeaderEdits,
}

/// A condition for retrying a request. The serialized names are Envoy's `retry_on` values. The
/// variants from `Cancelled` onwards are gRPC status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RetryOn {
    /// The response has a 5xx status, or the connection fails or is reset.
    #[serde(rename = "5xx")]
    ServerError,
    /// The response has the status 502, 503 or 504, or the connection fails or is reset.
    GatewayError,
    /// The connection fails or is reset before a response arrives.
    Reset,
    /// No connection can be made.
    ConnectFailure,
    /// The response has the header `x-envoy-ratelimited`.
    EnvoyRatelimited,
    /// The response has the status 409, which is the only 4xx status that this condition retries.
    #[serde(rename = "retriable-4xx")]
    Conflict,
    /// The server refuses the HTTP/2 stream without processing the request.
    RefusedStream,
    /// The response has the gRPC status `CANCELLED`.
    Cancelled,
    /// The response has the gRPC status `DEADLINE_EXCEEDED`.
    DeadlineExceeded,
    /// The response has the gRPC status `INTERNAL`.
    Internal,
    /// The response has the gRPC status `RESOURCE_EXHAUSTED`.
    ResourceExhausted,
    /// The response has the gRPC status `UNAVAILABLE`.
    Unavailable,
}

impl ServiceRouter {
    pub(super) fn validate(&self) -> Result<()> {
        try_map_items("Routes", &self.routes, |route| {
            let criteria = &route.criteria.http;
            criteria.validate().at("Match.HTTP")?;
            route.destination.validate(criteria).at("Destination")
        })?;
        Ok(())
    }

    /// Returns warnings about routes that are valid but unlikely to do what their author intended.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (index, route) in self.routes.iter().enumerate() {
            warnings.extend(route.criteria.http.warning());
            if route.destination.num_retries > 0 && !route.destination.has_retry_condition() {
                warnings.push(format!(
                    "Routes[{index}] has NumRetries, but does not say what to retry on"
                ));
            }
        }
        warnings
    }
}

impl Route {
    /// Returns the service that the route leads to.
    pub(crate) fn reference(&self) -> ServiceReference {
        ServiceReference {
            service: self.destination.service.clone(),
            service_subset: self.destination.service_subset.clone(),
            namespace: self.destination.namespace.clone(),
            partition: self.destination.partition.clone(),
            ..ServiceReference::default()
        }
    }
}

impl RouteDestination {
    /// Returns whether the route sets any condition for retrying a request.
    pub(crate) fn has_retry_condition(&self) -> bool {
        self.retry_on_connect_failure
            || !self.retry_on.is_empty()
            || !self.retry_on_status_codes.is_empty()
    }

    fn validate(&self, criteria: &HttpMatch) -> Result<()> {
        if let Some(prefix) = &self.prefix_rewrite {
            let has_prefix_to_replace = criteria.matched_prefix().is_some();
            ensure!(
                has_prefix_to_replace,
                Invalid.at("PrefixRewrite"),
                "needs a PathExact or PathPrefix to replace"
            );
            let is_path = prefix
                .parse::<PathAndQuery>()
                .is_ok_and(|parsed| parsed.path() == prefix);
            ensure!(
                is_path && prefix.starts_with('/'),
                Invalid.at("PrefixRewrite"),
                "must be a path that starts with /"
            );
        }
        self.request_timeout.check_timeout().at("RequestTimeout")?;
        self.idle_timeout.check_timeout().at("IdleTimeout")?;
        ensure!(
            self.num_retries <= MAX_RETRIES,
            TooLarge.at("NumRetries"),
            "is over {MAX_RETRIES}"
        );
        try_map_items(
            "RetryOnStatusCodes",
            &self.retry_on_status_codes,
            |status| {
                ensure!(
                    (200..600).contains(status),
                    Invalid,
                    "{status} is not a final HTTP status"
                );
                Ok(())
            },
        )?;
        self.request_headers.parse().at("RequestHeaders")?;
        self.response_headers
            .parse()
            .at("ResponseHeaders")
            .map(drop)
    }
}
