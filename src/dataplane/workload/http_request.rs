//! Sends one outbound request whose route is known: applies the route's rewrites, and then makes
//! attempts until one gives a final result.

use std::{pin::pin, sync::Arc, time::Duration};

use http::{Request, Response, Version, header::UPGRADE, request::Parts};
use hyper::body::Incoming;

use super::Workload;
use crate::{
    dataplane::{
        http::{
            body::Body,
            deadlines::Deadlines,
            expect::expects_continue,
            fields::check_request_size,
            grpc::{ForwardedCall, GrpcDeadline},
            guards::{InFlightRequest, WorkGuard},
            not_delivered::{ForwardError, NotDelivered},
            pool::{HttpVersion, Pool, PooledConnection},
            replay_body::ReplayBody,
            retry::{AttemptError, Retries, is_server_error},
            transport::transport,
            uri::{adapt_to_version, rewrite_prefix},
        },
        routing::{backend::Backend, target::RouteTarget},
    },
    model::{Protocol, ServiceKey},
    runtime::error::{Error, Result, ResultExt, error},
};

/// Where and how one request is sent.
pub(super) struct OutboundRequest<'a> {
    pub(crate) workload: &'a Workload,
    pub(super) route_target: &'a RouteTarget<Pool>,
    /// The host to send if the request does not have one.
    pub(crate) default_host: &'a str,
    /// Whether the request goes to a sidecar's local application, without TLS.
    pub(super) is_plaintext: bool,
    /// The hash of the request, if its service balances by one.
    pub(super) hash_key: Option<u64>,
}

/// The result of one attempt to send a request. If the request did not reach the service and can be
/// sent to the next endpoint, `attempt` returns `Err` instead of this type.
enum AttemptOutcome {
    /// The request was handed to a connection. The retry rules decide what happens next.
    Sent(Result<Response<Incoming>, AttemptError>, InFlightRequest),
    /// The request has failed, and must not be retried.
    Final(Error),
}

impl<'a> OutboundRequest<'a> {
    /// Sends the request, with failover and retries, and returns the final response.
    ///
    /// `served_by` is set to the service of the last endpoint that the request went to. After a
    /// failover, that service differs from the target's primary service.
    pub(super) async fn send(
        &self,
        head: &mut Parts,
        body: Body,
        work_guard: WorkGuard,
        served_by: &mut Option<&'a ServiceKey>,
    ) -> Result<Response<Body>, ForwardError> {
        let RouteTarget {
            route,
            split,
            service,
            ..
        } = self.route_target;
        if let Some((prefix, replacement)) = route
            .criteria
            .http
            .matched_prefix()
            .zip(route.destination.prefix_rewrite.as_ref())
        {
            rewrite_prefix(&mut head.uri, prefix, replacement)?;
        }
        for edit in &split.request_headers {
            edit.apply(&mut head.headers)?;
        }
        check_request_size(head, self.default_host)?;
        // hyper keeps an HTTP/2 stream open until its request body ends, so a gRPC call's deadline
        // must end that body too.
        let body = match head.extensions.get::<GrpcDeadline>() {
            Some(deadline) => deadline.limit_body(body),
            None => body,
        };
        let replay_body = ReplayBody::new(body);
        let mut deadlines = Deadlines::new(self.route_target, &replay_body);
        if expects_continue(&head.headers) {
            deadlines.allow_for_continue();
        }
        let mut retries = Retries::new(&route.destination, &head.method);
        let mut previous_backend = None;
        loop {
            let attempt = |backend| self.attempt(backend, head, &replay_body, &deadlines);
            let result = self
                .route_target
                .try_endpoints(self.hash_key, previous_backend, attempt)
                .await;
            *served_by = result
                .as_ref()
                .ok()
                .and_then(|(_, backend)| backend.endpoint.service.as_deref());
            let delay = match result {
                Ok((AttemptOutcome::Final(error), _)) => return Err(error.context(service).into()),
                Ok((AttemptOutcome::Sent(outcome, in_flight), backend)) => {
                    previous_backend = Some(backend);
                    let delay = replay_body
                        .can_replay()
                        .then(|| retries.delay_after(&outcome))
                        .flatten();
                    // A `delay` means that a retry is due. `reclaim` takes the body back from this
                    // attempt, and returns `false` if the body can no longer be replayed.
                    match (delay.filter(|_| replay_body.reclaim()), outcome) {
                        (Some(delay), _) => delay,
                        (None, Err(failure)) => {
                            let error = replay_body.source_error().unwrap_or(failure.error);
                            return Err(error
                                .context(format_args!("the call to {service} failed"))
                                .into());
                        }
                        (None, Ok(mut response)) => {
                            replay_body.stop_buffering();
                            for edit in &split.response_headers {
                                edit.apply(response.headers_mut())?;
                            }
                            let in_flight = InFlightRequest {
                                _work: Some(work_guard),
                                ..in_flight
                            };
                            return Ok(response.map(|body| {
                                deadlines
                                    .limit_response_body(Body::wrap(body))
                                    .with_in_flight(in_flight)
                            }));
                        }
                    }
                }
                Err(error) => retries.delay_after_connect_failure().ok_or(ForwardError {
                    error,
                    not_delivered: Some(NotDelivered),
                })?,
            };
            if !delay.is_zero() {
                deadlines
                    .run(None, Box::pin(tokio::time::sleep(delay)))
                    .await
                    .context(service)?;
            }
        }
    }

    /// Sends the request to `backend` once, and updates the backend's health from the result.
    ///
    /// Returns `Err` only if the request did not reach the service, so that it can be sent to
    /// another endpoint.
    async fn attempt(
        &self,
        backend: &Arc<Backend<Pool>>,
        head: &Parts,
        replay_body: &ReplayBody,
        deadlines: &Deadlines,
    ) -> Result<AttemptOutcome> {
        let version = self.http_version(backend, head);
        let connection = match backend.pool.reuse(version) {
            Some(connection) => connection,
            None => match deadlines
                .run(None, Box::pin(self.open(backend, version)))
                .await
            {
                Ok(connection) => connection?,
                Err(timed_out) => return Ok(AttemptOutcome::Final(timed_out)),
            },
        };
        let in_flight = InFlightRequest {
            _work: None,
            _http2_stream: connection.http2_stream(),
            _load: self.route_target.load_guard(backend),
        };
        let is_meshpact = connection.is_meshpact();
        let sending = pin!({
            let mut request = Request::from_parts(head.clone(), replay_body.next_attempt());
            if let Err(invalid) =
                adapt_to_version(&mut request, self.default_host, connection.is_http2())
            {
                return Ok(AttemptOutcome::Final(invalid));
            }
            if let Some(deadline) = head.extensions.get::<GrpcDeadline>() {
                deadline.write_remaining(request.headers_mut());
            }
            connection.send(request)
        });
        let mut outcome = match deadlines
            .run(self.default_response_timeout(backend), sending)
            .await
        {
            Ok(outcome) => outcome,
            Err(timed_out) => {
                // The "source" is the client's request body, which may have stalled or failed.
                if !replay_body.is_source_at_fault() {
                    // Discard the endpoint's pooled connections. They may be dead too, and
                    // detecting that would take a long time.
                    backend.pool.close_all();
                    backend.record_failure();
                }
                return Ok(AttemptOutcome::Final(timed_out));
            }
        };
        // Always remove the not-delivered header, but trust it only if the endpoint runs meshpact.
        // Behind any other proxy, the application could have set it.
        if outcome.as_mut().is_ok_and(NotDelivered::take_header)
            && (is_meshpact || Box::pin(self.negotiates_meshpact(backend, head)).await)
        {
            let address = backend.endpoint.address();
            let error = error!(
                Unavailable,
                "the sidecar at {address} cannot reach its application"
            );
            backend.eject();
            return if replay_body.reclaim() {
                Err(error)
            } else {
                Ok(AttemptOutcome::Final(error))
            };
        }
        match &outcome {
            Ok(response) if !is_server_error(response) => backend.record_success(),
            Err(failure) if !failure.counts_against_endpoint() => {}
            // Don't count the failure if the client's own body stalled or failed: one slow client
            // could otherwise eject a healthy endpoint for everyone.
            _ if replay_body.is_source_at_fault() => {}
            _ => backend.record_failure(),
        }
        Ok(AttemptOutcome::Sent(outcome, in_flight))
    }

    /// Returns whether `head` went over HTTP/1.1 because it expects `100 Continue`, and `backend`
    /// runs meshpact. An HTTP/1.1 connection does not show that, so this negotiates another one.
    async fn negotiates_meshpact(&self, backend: &Arc<Backend<Pool>>, head: &Parts) -> bool {
        if self.is_plaintext || !expects_continue(&head.headers) {
            return false;
        }
        let connection = self.open(backend, HttpVersion::Negotiated).await;
        connection.is_ok_and(|connection| connection.is_meshpact())
    }

    /// Returns the timeout for the response head that applies when no request timeout is
    /// configured. Only `http` and `http2` services in the mesh have this timeout. gRPC has its own
    /// deadlines, and its streaming responses may begin at any time.
    fn default_response_timeout(&self, backend: &Backend<Pool>) -> Option<Duration> {
        let applies = !self.is_plaintext
            && matches!(
                backend.endpoint.protocol(),
                Protocol::Http | Protocol::Http2
            );
        applies.then(|| self.workload.limits().response_timeout)
    }

    /// Chooses the HTTP version for the connection to `backend`. `Negotiated` means HTTP/2 if the
    /// endpoint runs meshpact, and HTTP/1.1 otherwise.
    ///
    /// `ForwardedCall` marks a gRPC call that the host program forwards for a client of its own.
    /// That client must not be able to force HTTP/2 on a service that may not speak it.
    fn http_version(&self, backend: &Backend<Pool>, head: &Parts) -> HttpVersion {
        match backend.endpoint.protocol() {
            _ if head.headers.contains_key(UPGRADE) => HttpVersion::Http1,
            Protocol::Http2 | Protocol::Grpc => HttpVersion::Http2,
            _ if head.extensions.get::<ForwardedCall>().is_some() => HttpVersion::Negotiated,
            _ if head.version == Version::HTTP_2 => HttpVersion::Http2,
            // hyper neither sends nor reports `100 Continue` over HTTP/2. A gateway keeps to shared
            // connections all the same: each of a peer's streams would otherwise cost it a socket.
            Protocol::Http if expects_continue(&head.headers) && !self.workload.is_gateway() => {
                HttpVersion::Http1
            }
            Protocol::Http if !self.is_plaintext && head.uri.path().starts_with('/') => {
                HttpVersion::Negotiated
            }
            Protocol::Http | Protocol::Tcp => HttpVersion::Http1,
        }
    }

    /// Opens a connection to `backend` through its pool.
    async fn open(
        &self,
        backend: &Arc<Backend<Pool>>,
        version: HttpVersion,
    ) -> Result<PooledConnection> {
        let workload = self.workload;
        let timeout = self.route_target.split.connect_timeout;
        let connect_timeout = timeout.unwrap_or(workload.limits().connect_timeout);
        // The dial yields the stream, and whether ALPN has selected meshpact's own HTTP/2.
        let dial = async {
            if self.is_plaintext {
                return Ok((
                    transport(backend.endpoint.dial(connect_timeout).await?),
                    false,
                ));
            }
            let stream = workload
                .dial(backend, version.alpn_protocols(), timeout)
                .await?;
            let is_meshpact_h2 = stream.is_meshpact_h2;
            Ok((Box::new(stream) as _, is_meshpact_h2))
        };
        backend
            .pool
            .open(version, dial, connect_timeout, workload.lifecycle())
            .await
    }
}
