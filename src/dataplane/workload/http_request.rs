//! One request on its way out: the route's edits, then attempts until one stands.

use std::{pin::pin, sync::Arc, time::Duration};

use http::{Request, Response, Version, header::UPGRADE, request::Parts};
use hyper::body::Incoming;

use super::Workload;
use crate::{
    dataplane::{
        http::{
            address::{address, rewrite_prefix},
            body::{Body, InFlightRequest, WorkGuard},
            deadlines::Deadlines,
            fields::check_request_size,
            pool::{HttpVersion, Pool, PooledConnection},
            replay_body::ReplayBody,
            retry::{AttemptError, Retries, is_server_error},
            transport::transport,
            unreached::{ForwardError, NotDelivered},
        },
        routing::{backend::Backend, target::RouteTarget},
    },
    model::{Protocol, ServiceKey},
    runtime::error::{Error, Result, ResultExt, error},
};

pub(super) struct OutboundRequest<'a> {
    pub(crate) workload: &'a Workload,
    pub(super) branch: &'a RouteTarget<Pool>,
    /// For a request that names none.
    pub(crate) default_host: &'a str,
    /// Whether it goes to a sidecar's application, without TLS.
    pub(super) plain: bool,
}

/// How the turn of an endpoint that could be connected to has ended.
enum AttemptOutcome {
    Sent(Result<Response<Incoming>, AttemptError>, InFlightRequest),
    /// No other attempt may follow.
    Final(Error),
}

impl<'a> OutboundRequest<'a> {
    /// `taker` is set to the service of the last endpoint that the request went to.
    pub(super) async fn make(
        &self,
        head: &mut Parts,
        body: Body,
        hold: WorkGuard,
        taker: &mut Option<&'a ServiceKey>,
    ) -> Result<Response<Body>, ForwardError> {
        let RouteTarget {
            route,
            leg,
            service,
            ..
        } = self.branch;
        if let Some((prefix, replacement)) = route
            .criteria
            .http
            .matched_prefix()
            .zip(route.destination.prefix_rewrite.as_ref())
        {
            rewrite_prefix(&mut head.uri, prefix, replacement)?;
        }
        leg.request_headers
            .iter()
            .try_for_each(|edit| edit.apply(&mut head.headers))?;
        check_request_size(head, self.default_host)?;
        let payload = ReplayBody::new(body);
        let deadlines = Deadlines::new(self.branch, &payload);
        let (mut retries, mut avoid) = (Retries::new(&route.destination, &head.method), None);
        loop {
            let attempt = |backend| self.attempt(backend, head, &payload, &deadlines);
            let turn = self.branch.first_success(avoid, attempt).await;
            *taker = turn
                .as_ref()
                .ok()
                .and_then(|(_, backend)| backend.endpoint.service.as_deref());
            let pause = match turn {
                Ok((AttemptOutcome::Final(error), _)) => return Err(error.context(service).into()),
                Ok((AttemptOutcome::Sent(outcome, ongoing), backend)) => {
                    avoid = Some(backend);
                    let pause = payload
                        .can_replay()
                        .then(|| retries.after(&outcome))
                        .flatten();
                    match (pause.filter(|_| payload.recall()), outcome) {
                        (Some(pause), _) => pause,
                        (None, Err(failure)) => {
                            let error = payload.failure().unwrap_or(failure.error);
                            return Err(error
                                .context(format_args!("the call to {service} failed"))
                                .into());
                        }
                        (None, Ok(mut response)) => {
                            payload.stop_keeping();
                            leg.response_headers
                                .iter()
                                .try_for_each(|edit| edit.apply(response.headers_mut()))?;
                            let ongoing = InFlightRequest {
                                _hold: Some(hold),
                                ..ongoing
                            };
                            return Ok(response.map(|body| {
                                deadlines.during_answer(Body::wrap(body)).holding(ongoing)
                            }));
                        }
                    }
                }
                Err(error) => retries.after_connecting().ok_or(ForwardError {
                    error,
                    unreached: Some(NotDelivered),
                })?,
            };
            if !pause.is_zero() {
                deadlines
                    .before_answer(None, Box::pin(tokio::time::sleep(pause)))
                    .await
                    .context(service)?;
            }
        }
    }

    /// Sends the request once, and notes what that says about the endpoint. Fails if the service could not be
    /// connected to there, and the request can go elsewhere.
    async fn attempt(
        &self,
        backend: &Arc<Backend<Pool>>,
        head: &Parts,
        payload: &ReplayBody,
        deadlines: &Deadlines,
    ) -> Result<AttemptOutcome> {
        let wire = self.wire(backend, head);
        let lease = match backend.pool.reuse(wire) {
            Some(lease) => lease,
            None => match deadlines
                .before_answer(None, Box::pin(self.open(backend, wire)))
                .await
            {
                Ok(lease) => lease?,
                Err(late) => return Ok(AttemptOutcome::Final(late)),
            },
        };
        let ongoing = InFlightRequest {
            _hold: None,
            _slot: lease.slot(),
            _load: self.branch.load_on(backend),
        };
        let is_ours = lease.is_ours();
        let sending = pin!({
            let mut request = Request::from_parts(head.clone(), payload.body());
            if let Err(invalid) = address(&mut request, self.default_host, lease.is_http2()) {
                return Ok(AttemptOutcome::Final(invalid));
            }
            lease.send(request)
        });
        let mut outcome = match deadlines
            .before_answer(self.patience(backend), sending)
            .await
        {
            Ok(outcome) => outcome,
            Err(late) => {
                if !payload.is_at_fault() {
                    // Its connections may lead nowhere, and would take long to notice.
                    backend.pool.close_all();
                    backend.failed();
                }
                return Ok(AttemptOutcome::Final(late));
            }
        };
        if outcome.as_mut().is_ok_and(NotDelivered::take) && is_ours {
            let address = backend.endpoint.address();
            let error = error!(
                Unavailable,
                "the sidecar at {address} cannot reach its application"
            );
            backend.eject();
            return if payload.recall() {
                Err(error)
            } else {
                Ok(AttemptOutcome::Final(error))
            };
        }
        match &outcome {
            Ok(response) if !is_server_error(response) => backend.succeeded(),
            Err(failure) if !failure.is_the_servers() => {}
            // Or one caller could have it ejected for all.
            _ if payload.is_at_fault() => {}
            _ => backend.failed(),
        }
        Ok(AttemptOutcome::Sent(outcome, ongoing))
    }

    /// gRPC has deadlines of its own, and a stream's answer may begin at any time.
    fn patience(&self, backend: &Backend<Pool>) -> Option<Duration> {
        let applies = !self.plain
            && matches!(
                backend.endpoint.protocol(),
                Protocol::Http | Protocol::Http2
            );
        applies.then(|| self.workload.limits().response_timeout)
    }

    fn wire(&self, backend: &Backend<Pool>, head: &Parts) -> HttpVersion {
        match backend.endpoint.protocol() {
            _ if head.headers.contains_key(UPGRADE) => HttpVersion::Http1,
            Protocol::Http2 | Protocol::Grpc => HttpVersion::Http2,
            _ if head.version == Version::HTTP_2 => HttpVersion::Http2,
            Protocol::Http if !self.plain && head.uri.path().starts_with('/') => {
                HttpVersion::Negotiated
            }
            Protocol::Http | Protocol::Tcp => HttpVersion::Http1,
        }
    }

    async fn open(
        &self,
        backend: &Arc<Backend<Pool>>,
        wire: HttpVersion,
    ) -> Result<PooledConnection> {
        let (workload, timeout) = (self.workload, self.branch.leg.connect_timeout);
        let usual = timeout.unwrap_or(workload.limits().connect_timeout);
        let dial = async {
            if self.plain {
                return Ok((transport(backend.endpoint.dial(usual).await?), false));
            }
            let stream = workload.dial(backend, wire.offered(), timeout).await?;
            let multiplexes = stream.multiplexes;
            Ok((Box::new(stream) as _, multiplexes))
        };
        backend
            .pool
            .open(wire, dial, usual, workload.lifecycle())
            .await
    }
}
