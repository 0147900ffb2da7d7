//! Sends one outbound request whose route is known: applies the route's rewrites, and then makes
//! attempts until one gives a final result.

use std::{pin::pin, sync::Arc, time::Duration};

use http::{Request, Response, request::Parts};

use super::{Workload, http_observer::AttemptObserver};
use crate::{
    dataplane::{
        http::{
            body::Body,
            deadlines::Deadlines,
            expect::expects_continue,
            fields::check_request_size,
            grpc::GrpcDeadline,
            guards::{InFlightRequest, WorkGuard},
            not_delivered::{ForwardError, NotDelivered},
            pool::Pool,
            replay_body::ReplayBody,
            retry::{AttemptError, Retries},
            uri::{adapt_to_version, rewrite_prefix},
        },
        routing::{
            backend::LoadGuard, breaker::Resource, call::Call, candidate::Candidate,
            target::RouteTarget,
        },
    },
    model::{
        Protocol, ServiceKey,
        traffic::call_event::{CallEvent, CallEventCounts},
    },
    runtime::{
        cause::Cause,
        error::{Error, Result, ResultExt, error},
    },
};

/// Where and how one request is sent.
pub(super) struct OutboundRequest<'a> {
    pub(super) workload: &'a Workload,
    pub(super) route_target: &'a RouteTarget<Pool>,
    /// The host to send if the request does not have one.
    pub(super) default_host: &'a str,
    /// Whether the request goes to a sidecar's local application, without TLS.
    pub(super) is_plaintext: bool,
    /// The hash of the request, if its service balances by one.
    pub(super) hash_key: Option<u64>,
    /// The service on whose behalf a proxy sends the request, if it has connections of its own.
    pub(super) caller: Option<&'a ServiceKey>,
    /// The counters for the request's retries, overflows and ejections.
    pub(super) events: Option<&'a Arc<CallEventCounts>>,
}

/// The result of one attempt to send a request. If the request did not reach the service and can be
/// sent to the next endpoint, `attempt` returns `Err` instead of this type.
enum AttemptOutcome {
    /// The request was handed to a connection. The retry rules decide what happens next.
    Sent(Result<Response<Body>, AttemptError>, Option<LoadGuard>),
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
            breaker,
            ..
        } = self.route_target;
        self.rewrite(head)?;
        let head = &*head;
        let call = Call {
            caller: self.caller,
            hash_key: self.hash_key,
            path: head.uri.path(),
            events: self.events,
        };
        let slot = breaker
            .admit(Resource::ConcurrentRequests, &call)
            .context(service)?;
        // An HTTP/2 stream stays open until its request body ends, so a gRPC call's deadline must
        // end that body too.
        let body = match head.extensions.get::<GrpcDeadline>() {
            Some(deadline) => deadline.limit_body(body),
            None => body,
        };
        let replay_body = ReplayBody::new(body, head.extensions.get());
        let mut deadlines = Deadlines::new(self.route_target, &replay_body);
        if expects_continue(&head.headers) {
            deadlines.allow_for_continue();
        }
        let mut retries = Retries::new(&route.destination, &head.method);
        if retries.has_policy() {
            breaker.earn_retries(&call);
        }
        // Automatic retries, which have no delay, are not charged to the budget.
        let is_affordable = |delay: &Duration| delay.is_zero() || breaker.try_spend_retry(&call);
        let mut previous_backend = None;
        let mut may_be_delivered = false;
        loop {
            let attempt = |candidate| self.attempt(candidate, head, &replay_body, &deadlines);
            let result = self
                .route_target
                .try_endpoints(&call, previous_backend, attempt)
                .await;
            *served_by = result
                .as_ref()
                .ok()
                .and_then(|(_, backend)| backend.endpoint.service.as_deref());
            let delay = match result {
                Ok((AttemptOutcome::Final(error), _)) => return Err(error.context(service).into()),
                Ok((AttemptOutcome::Sent(outcome, load), backend)) => {
                    previous_backend = Some(backend);
                    may_be_delivered |= !outcome.as_ref().is_err_and(AttemptError::is_unprocessed);
                    let delay = replay_body
                        .can_replay()
                        .then(|| retries.delay_after(&outcome))
                        .flatten()
                        .filter(is_affordable);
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
                                _work: work_guard,
                                _slot: slot,
                                _load: load,
                            };
                            return Ok(response.map(|body| {
                                deadlines
                                    .limit_response_body(body)
                                    .with_in_flight(in_flight)
                            }));
                        }
                    }
                }
                Err(error) => {
                    let delay = retries.delay_after_connect_failure().filter(is_affordable);
                    delay.ok_or(ForwardError {
                        error,
                        // The caller would otherwise take a request that has crashed this
                        // application to every other instance.
                        not_delivered: (!may_be_delivered).then_some(NotDelivered),
                    })?
                }
            };
            call.count(CallEvent::Retry);
            if !delay.is_zero() {
                deadlines
                    .run(None, Box::pin(tokio::time::sleep(delay)))
                    .await
                    .context(service)?;
            }
        }
    }

    /// Applies the route's changes to the path and the headers, and checks the size of the result.
    fn rewrite(&self, head: &mut Parts) -> Result<()> {
        let RouteTarget { route, split, .. } = self.route_target;
        let prefix = route.criteria.http.matched_prefix();
        if let Some((prefix, replacement)) = prefix.zip(route.destination.prefix_rewrite.as_ref()) {
            rewrite_prefix(&mut head.uri, prefix, replacement)?;
        }
        for edit in &split.request_headers {
            edit.apply(&mut head.headers)?;
        }
        check_request_size(head, self.default_host)
    }

    /// Sends the request to `candidate` once, and updates the endpoint's health from the result.
    ///
    /// Returns `Err` only if the request did not reach the service, so that it can be sent to
    /// another endpoint.
    async fn attempt(
        &self,
        candidate: Candidate<'_, Pool>,
        head: &Parts,
        replay_body: &ReplayBody,
        deadlines: &Deadlines,
    ) -> Result<AttemptOutcome> {
        let backend = candidate.backend;
        let load = candidate.load_guard();
        let version = self.http_version(backend.endpoint.protocol(), head);
        let connection = match self.reuse_connection(&candidate.state.pool, version) {
            Some(connection) => connection,
            None => match deadlines
                .run(None, Box::pin(self.connect(&candidate, version)))
                .await
            {
                Ok(Ok(connection)) => connection,
                // The limits apply to the whole upstream, so another endpoint would not help.
                Ok(Err(error)) if error.response_cause() != Cause::CircuitOpen => {
                    return Err(error);
                }
                Ok(Err(error)) | Err(error) => return Ok(AttemptOutcome::Final(error)),
            },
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
        let mut observer = AttemptObserver::new(&candidate, replay_body);
        let default_timeout = self.default_response_timeout(backend.endpoint.protocol());
        let outcome = tokio::select! {
            biased;
            outcome = deadlines.run(default_timeout, sending) => outcome,
            never = observer.watch_latency() => match never {},
        };
        let mut outcome = match outcome {
            Ok(outcome) => outcome,
            Err(timed_out) => {
                observer.record_timeout();
                return Ok(AttemptOutcome::Final(timed_out));
            }
        };
        // Always remove the not-delivered header, but trust it only if the endpoint runs meshpact.
        // Behind any other proxy, the application could have set it.
        if outcome.as_mut().is_ok_and(NotDelivered::take_header) && is_meshpact {
            observer.record_not_delivered();
            let address = backend.endpoint.address();
            let error = error!(
                Unavailable,
                "the sidecar at {address} cannot reach its application"
            )
            .caused_by(Cause::ApplicationUnreachable);
            return if replay_body.reclaim() {
                Err(error)
            } else {
                Ok(AttemptOutcome::Final(error))
            };
        }
        observer.record_outcome(&outcome);
        Ok(AttemptOutcome::Sent(outcome, load))
    }

    /// Returns the timeout for the response head that applies when no request timeout is
    /// configured. Only `http` and `http2` services in the mesh have this timeout. gRPC has its own
    /// deadlines, and its streaming responses may begin at any time.
    fn default_response_timeout(&self, protocol: Protocol) -> Option<Duration> {
        let applies = !self.is_plaintext && matches!(protocol, Protocol::Http | Protocol::Http2);
        applies.then(|| self.workload.limits().response_timeout)
    }
}
