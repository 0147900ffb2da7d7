//! The HTTP client with which a sidecar calls its local application.

use std::{sync::Arc, time::Duration};

use http::{Response, request::Parts};

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{body::Body, not_delivered::ForwardError, pool::Pool},
        routing::{endpoint::Endpoint, target::RouteTarget},
    },
    model::{HostPort, Protocol, ServiceKey, config::router::Route},
    policy::chain::ChainSplit,
};

/// The timeouts that apply to a sidecar's calls to its local application.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct AppTimeouts {
    /// The timeout for connecting, or `None` for the workload's default.
    pub(crate) connect: Option<Duration>,
    /// The timeout for a whole response, if there is one.
    pub(crate) request: Option<Duration>,
    /// The longest time that a request may have no data in either direction, if there is one.
    pub(crate) idle: Option<Duration>,
}

/// Sends requests to one address without TLS, on pooled connections.
pub(crate) struct LocalAppClient(RouteTarget<Pool>);

impl LocalAppClient {
    /// Creates a client for the application at `address`.
    pub(crate) fn new(
        workload: &Workload,
        address: HostPort,
        protocol: Protocol,
        timeouts: AppTimeouts,
    ) -> Self {
        let endpoint = Endpoint::plaintext(address, protocol, workload.0.mesh.dialer());
        let split = ChainSplit {
            connect_timeout: timeouts.connect,
            request_timeout: timeouts.request,
            ..ChainSplit::default()
        };
        let mut target = RouteTarget::single(workload.0.service.clone(), endpoint, split);
        let mut route = Route::default();
        route.destination.idle_timeout.0 = timeouts.idle.unwrap_or_default();
        target.route = Arc::new(route);
        Self(target)
    }

    /// Sends a request from `caller`.
    pub(crate) async fn send(
        &self,
        workload: &Workload,
        caller: Option<&ServiceKey>,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>, ForwardError> {
        // Callers do not share an HTTP/2 connection, because one of them could make the application
        // close it. An HTTP/1.1 connection carries one request at a time.
        let is_multiplexed = self
            .0
            .backends()
            .any(|app| app.endpoint.protocol() != Protocol::Http);
        // The `&mut None` discards the report of which service handled the request, because this
        // client has only one endpoint.
        OutboundRequest {
            workload,
            route_target: &self.0,
            default_host: self.0.service.name.as_str(),
            is_plaintext: true,
            hash_key: None,
            caller: caller.filter(|_| is_multiplexed),
            events: None,
        }
        .send(head, body, workload.work_guard(), &mut None)
        .await
    }

    pub(crate) fn close_idle_connections(&self) {
        for backend in self.0.backends() {
            backend.sweep(|pool| pool.close_idle(backend.endpoint.address()));
        }
    }
}
