//! One request on its way out: the route's edits, then attempts until one stands.

use std::time::Duration;

use http::{Request, Response, Version, header::UPGRADE, request::Parts};
use hyper::body::Incoming;

use super::{
    Body, Pool,
    address::{address, rewrite_prefix},
    body::Ongoing,
    deadlines::Deadlines,
    payload::Payload,
    pool::{Lease, Wire},
    retry::{Failure, Retries, is_server_error},
};
use crate::{
    base::error::{Result, ResultExt},
    model::Protocol,
    routing::{Backend, Branch, Endpoint},
    workload::{Hold, Workload, stream::Transport},
};

pub(super) struct Call<'a> {
    pub(super) workload: &'a Workload,
    pub(super) branch: &'a Branch<Pool>,
    /// For a request that names none.
    pub(super) default_host: &'a str,
    /// Whether it goes to a sidecar's application, without TLS.
    pub(super) plain: bool,
}

impl Call<'_> {
    pub(super) async fn make(&self, mut head: Parts, body: Body, hold: Hold) -> Result<Response<Body>> {
        let Branch { route, leg, service, .. } = self.branch;
        if let Some((prefix, replacement)) =
            route.criteria.http.matched_prefix().zip(route.destination.prefix_rewrite.as_ref())
        {
            rewrite_prefix(&mut head.uri, prefix, replacement)?;
        }
        leg.request_headers.iter().try_for_each(|edit| edit.apply(&mut head.headers))?;
        let payload = Payload::new(body);
        let deadlines = Deadlines::new(self.branch, &payload);
        let (mut retries, mut avoid) = (Retries::new(&route.destination, &head.method), None);
        loop {
            let connecting = self.branch.first_success(avoid, |backend| self.lease(backend, &head));
            let pause = match deadlines.before_answer(None, connecting).await.context(service)? {
                Ok((lease, backend)) => {
                    let ongoing =
                        Ongoing { _hold: None, _slot: lease.slot(), _load: self.branch.load_on(backend) };
                    let outcome = self.attempt((lease, backend), &head, &payload, &deadlines).await?;
                    avoid = Some(backend);
                    match (payload.can_replay().then(|| retries.after(&outcome)).flatten(), outcome) {
                        (Some(pause), _) => pause,
                        (None, Err(failure)) => {
                            return Err(failure.error.context(format_args!("the call to {service} failed")));
                        }
                        (None, Ok(mut response)) => {
                            payload.stop_keeping();
                            leg.response_headers
                                .iter()
                                .try_for_each(|edit| edit.apply(response.headers_mut()))?;
                            let ongoing = Ongoing { _hold: Some(hold), ..ongoing };
                            return Ok(response
                                .map(|body| deadlines.during_answer(Body::wrap(body)).holding(ongoing)));
                        }
                    }
                }
                Err(error) => retries.after_connecting().ok_or(error)?,
            };
            if !pause.is_zero() {
                deadlines.before_answer(None, tokio::time::sleep(pause)).await.context(service)?;
            }
        }
    }

    /// Sends the request once, and notes what that says about the endpoint. Fails when time is up.
    async fn attempt(
        &self,
        (lease, backend): (Lease, &Backend<Pool>),
        head: &Parts,
        payload: &Payload,
        deadlines: &Deadlines,
    ) -> Result<Result<Response<Incoming>, Failure>> {
        let (mut request, reused) = (Request::from_parts(head.clone(), payload.body()), lease.reused);
        address(&mut request, self.default_host, lease.is_http2())?;
        let outcome = deadlines.before_answer(self.patience(backend), lease.send(request)).await;
        let outcome = outcome.context(&self.branch.service).inspect_err(|_| {
            // Its connections may lead nowhere, and would take long to notice.
            backend.pool.close_all();
            backend.failed();
        })?;
        let outcome = outcome.map_err(|error| Failure::new(&error, reused));
        match &outcome {
            Ok(response) if is_server_error(response) => backend.failed(),
            Ok(_) => backend.succeeded(),
            Err(failure) if failure.is_the_servers() && !payload.is_broken() => backend.failed(),
            Err(_) => {}
        }
        Ok(outcome)
    }

    /// gRPC has deadlines of its own, and a stream's answer may begin at any time.
    fn patience(&self, backend: &Backend<Pool>) -> Option<Duration> {
        let applies = !self.plain && matches!(backend.endpoint.protocol(), Protocol::Http | Protocol::Http2);
        applies.then(|| self.workload.limits().response_timeout)
    }

    async fn lease(&self, Backend { endpoint, pool, .. }: &Backend<Pool>, head: &Parts) -> Result<Lease> {
        let wire = match endpoint.protocol() {
            _ if head.headers.contains_key(UPGRADE) => Wire::Http1,
            Protocol::Http2 | Protocol::Grpc => Wire::Http2,
            _ if head.version == Version::HTTP_2 => Wire::Http2,
            Protocol::Http if !self.plain && head.uri.path().starts_with('/') => Wire::Negotiated,
            Protocol::Http | Protocol::Tcp => Wire::Http1,
        };
        match pool.reuse(wire) {
            Some(lease) => Ok(lease),
            None => Box::pin(self.open(endpoint, pool, wire)).await,
        }
    }

    async fn open(&self, endpoint: &Endpoint, pool: &Pool, wire: Wire) -> Result<Lease> {
        let (workload, timeout) = (self.workload, self.branch.leg.connect_timeout);
        let usual = timeout.unwrap_or(workload.limits().connect_timeout);
        let dial = async {
            if self.plain {
                return Ok((Box::new(endpoint.dial(usual).await?) as Box<dyn Transport>, false));
            }
            let stream = workload.dial(endpoint, wire.offered(), timeout).await?;
            let multiplexes = stream.multiplexes;
            Ok((Box::new(stream) as _, multiplexes))
        };
        pool.open(wire, dial, usual, workload.lifecycle()).await
    }
}
