//! The builder of `service-router` entries.

use http::StatusCode;

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
    http::{HeaderEdits, HeaderMatch, QueryMatch, request_criteria},
};
use crate::model::{config::router::RetryOn, target::Target};

const RETRY_STATUSES: &str = "Destination.RetryOnStatusCodes";

/// A `service-router` entry, which routes a service's HTTP requests by their path, method, headers
/// and query.
///
/// ```
/// use std::time::Duration;
///
/// use meshpact::model::policy::{RetryOn, Route, ServiceRouter};
///
/// let v2 = Route::new()
///     .path_prefix("/v2/")
///     .service("api-v2")
///     .prefix_rewrite("/")
///     .request_timeout(Duration::from_secs(5))
///     .retry_on([RetryOn::GatewayError]);
/// ServiceRouter::new("api").route(v2).build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceRouter(Fields);

/// One route of a [`ServiceRouter`]: the requests that it matches, where it sends them, and their
/// timeouts and retries.
#[derive(Clone, Debug)]
pub struct Route(Fields);

typed_entry!(ServiceRouter, ServiceRouter);
default_is_new!(Route);

impl ServiceRouter {
    /// Starts the entry of `service`. Pass a [`Target`] to name a namespace or a partition.
    pub fn new(service: impl Into<Target>) -> Self {
        Self(entry::for_service(Self::KIND, &service.into()))
    }

    accessors! {
        /// Replaces the routes. A request takes the first route that matches it. A request that
        /// matches no route goes to the service itself.
        routes, get_routes: list(Route, route) = "Routes";
    }
}

impl Route {
    /// Starts a route that matches every request, and sends it to the router's own service.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    request_criteria!("Match.HTTP");

    accessors! {
        /// Replaces the criteria on query parameters. A request must meet all of them.
        query_params, get_query_params: list(QueryMatch, query_param) = "Match.HTTP.QueryParam";
        /// Sends the requests to this service.
        service, get_service: text = "Destination.Service";
        /// Sends the requests to this subset of the service.
        subset, get_subset: text = "Destination.ServiceSubset";
        /// Sets the service's namespace. The default is the router's namespace.
        namespace, get_namespace: text = "Destination.Namespace";
        /// Sets the service's partition. The default is the router's partition.
        partition, get_partition: text = "Destination.Partition";
        /// Replaces the part of the path that [`path_prefix`](Self::path_prefix) or
        /// [`path_exact`](Self::path_exact) matched.
        prefix_rewrite, get_prefix_rewrite: text = "Destination.PrefixRewrite";
        /// Limits the time until the whole response has arrived, including all retries.
        request_timeout, get_request_timeout: timeout = "Destination.RequestTimeout";
        /// Limits the time with no data in either direction.
        idle_timeout, get_idle_timeout: timeout = "Destination.IdleTimeout";
        /// Sets the maximum number of retries, up to 100. The default is 0, which means one retry
        /// if the route sets any retry condition.
        num_retries, get_num_retries: value(u32) = "Destination.NumRetries";
        /// Sets the conditions on which a request is retried, whatever its method.
        retry_on, get_retry_on: values(RetryOn) = "Destination.RetryOn";
        /// Sets whether a request is retried when no connection can be made.
        retry_on_connect_failure, get_retry_on_connect_failure: value(bool)
            = "Destination.RetryOnConnectFailure";
        /// Sets the changes to each request's headers.
        request_headers, get_request_headers: block(HeaderEdits) = "Destination.RequestHeaders";
        /// Sets the changes to each response's headers.
        response_headers, get_response_headers: block(HeaderEdits) = "Destination.ResponseHeaders";
    }

    /// Sets the response statuses on which a request is retried, whatever its method.
    ///
    /// In a file, this field is `Destination.RetryOnStatusCodes`.
    #[must_use]
    pub fn retry_on_status_codes(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        let codes: Vec<u16> = statuses.into_iter().map(u16::from).collect();
        Self(self.0.with(RETRY_STATUSES, codes))
    }

    /// Returns what [`retry_on_status_codes`](Self::retry_on_status_codes) sets.
    pub fn get_retry_on_status_codes(&self) -> Vec<StatusCode> {
        let codes: Vec<u16> = self.0.get(RETRY_STATUSES).unwrap_or_default();
        codes.into_iter().flat_map(StatusCode::from_u16).collect()
    }
}
