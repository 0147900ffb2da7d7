//! The HTTP client with which a sidecar calls its local application.

use std::time::Duration;

use http::{Response, request::Parts};

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{body::Body, not_delivered::ForwardError, pool::Pool},
        routing::{endpoint::Endpoint, target::RouteTarget},
    },
    model::{HostPort, Protocol},
    policy::chain::ChainSplit,
};

/// Sends requests to one address without TLS, on pooled connections.
pub(crate) struct LocalAppClient(RouteTarget<Pool>);

impl LocalAppClient {
    /// Creates a client for the application at `address`.
    pub(crate) fn new(
        workload: &Workload,
        address: HostPort,
        protocol: Protocol,
        connect_timeout: Option<Duration>,
        request_timeout: Option<Duration>,
    ) -> Self {
        let endpoint = Endpoint::plaintext(address, protocol, workload.0.mesh.dialer());
        let split = ChainSplit {
            connect_timeout,
            request_timeout,
            ..ChainSplit::default()
        };
        Self(RouteTarget::single(
            workload.0.service.clone(),
            endpoint,
            Pool::default(),
            split,
        ))
    }

    pub(crate) async fn send(
        &self,
        workload: &Workload,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>, ForwardError> {
        // The `&mut None` discards the report of which service handled the request, because this
        // client has only one endpoint.
        OutboundRequest {
            workload,
            route_target: &self.0,
            default_host: self.0.service.name.as_str(),
            is_plaintext: true,
        }
        .send(head, body, workload.work_guard(), &mut None)
        .await
    }

    pub(crate) fn close_idle_connections(&self) {
        for backend in self.0.backends() {
            backend.pool.close_idle(backend.endpoint.address());
        }
    }
}
