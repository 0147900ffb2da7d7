//! The application behind a sidecar.

use std::time::Duration;

use http::{Response, request::Parts};

use super::{Workload, http_request::OutboundRequest};
use crate::{
    dataplane::{
        http::{body::Body, pool::Pool, unreached::ForwardError},
        routing::{endpoint::Endpoint, target::RouteTarget},
    },
    model::{HostPort, Protocol},
    policy::chain::ChainSplit,
};

/// Sends requests to one address without TLS, on pooled connections.
pub(crate) struct LocalAppClient(RouteTarget<Pool>);

impl LocalAppClient {
    /// The time-outs are for connecting, and for a request.
    pub(crate) fn new(
        workload: &Workload,
        address: HostPort,
        protocol: Protocol,
        timeouts: [Option<Duration>; 2],
    ) -> Self {
        let [connect_timeout, request_timeout] = timeouts;
        let endpoint = Endpoint::plain(address, protocol, workload.0.mesh.dialer());
        let leg = ChainSplit {
            connect_timeout,
            request_timeout,
            ..ChainSplit::default()
        };
        Self(RouteTarget::to(
            workload.0.service.clone(),
            endpoint,
            Pool::default(),
            leg,
        ))
    }

    pub(crate) async fn send(
        &self,
        workload: &Workload,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>, ForwardError> {
        OutboundRequest {
            workload,
            branch: &self.0,
            default_host: self.0.service.name.as_str(),
            plain: true,
        }
        .make(head, body, workload.hold(), &mut None)
        .await
    }

    pub(crate) fn close_old_connections(&self) {
        self.0
            .backends()
            .for_each(|backend| backend.pool.close_old(backend.endpoint.address()));
    }
}
