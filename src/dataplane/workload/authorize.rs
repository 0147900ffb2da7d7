//! Authorizes inbound connections and requests against the intentions, and then applies the
//! service's limits to those that are allowed.
//!
//! Each decision returns a [`Permit`], which is checked again whenever the [`InboundView`] changes,
//! and is revoked if the decision would now be a denial.

use std::sync::Arc;

use http::Request;

use super::{
    Workload,
    caller::Caller,
    limits::{ServiceLimits, slots::RequestSlot},
    xfcc,
};
use crate::{
    dataplane::{
        http::xfcc::remove_forwarded_identity,
        telemetry::recorder::{ConnectionRecorder, RequestRecorder},
    },
    mesh::refusals::TokenStatus,
    model::{config::http_match::RequestHead, traffic::edge::Observer},
    policy::{
        error_format::ErrorFormat,
        intentions::{normalize::Refusal, policy::Policy},
    },
    runtime::{
        error::{Result, ensure},
        lifecycle::Phase,
        watch::Permit,
    },
    tls::trust::Trust,
};

/// Everything that an authorization decision reads, in one snapshot so that the parts are
/// consistent with each other.
pub(super) struct InboundView {
    pub(super) phase: Phase,
    pub(super) token_status: TokenStatus,
    pub(super) trust: Arc<Trust>,
    pub(super) policy: Policy,
    pub(super) limits: Arc<ServiceLimits>,
}

/// A request that the intentions allow, and that is within the service's limits.
pub(super) struct AdmittedRequest {
    pub(super) permit: Permit,
    /// The request's slot, if a concurrency limit applies to it.
    pub(super) slot: Option<RequestSlot>,
    /// The recorder on which to record the response.
    pub(super) recorder: Option<RequestRecorder>,
}

/// What a connection is authorized for.
#[derive(Clone, Copy)]
pub(crate) enum ConnectionPurpose {
    /// An opaque byte stream, in which no request will be checked.
    Tcp,
    /// HTTP requests, each of which will be authorized separately.
    Http,
    /// Receiving a 403 or 429 response, and nothing else. The caller's certificate must still be trusted,
    /// but the intentions are not checked.
    DenialResponse,
}

impl InboundView {
    /// Decides whether `caller` may have a connection for `purpose`.
    pub(super) fn admit(&self, caller: &Caller, purpose: ConnectionPurpose) -> Result<()> {
        self.check_preconditions(caller)?;
        if caller.is_gateway() {
            ensure!(
                !matches!(purpose, ConnectionPurpose::Tcp),
                Denied,
                "the gateway forwards HTTP requests, but this service accepts only TCP streams"
            );
            return Ok(());
        }
        let decision = self.policy.decide(caller.key());
        match purpose {
            ConnectionPurpose::DenialResponse => Ok(()),
            ConnectionPurpose::Http if decision.depends_on_request() => Ok(()),
            ConnectionPurpose::Tcp | ConnectionPurpose::Http => decision.into_result(caller.key()),
        }
    }

    /// Checks the conditions that apply whatever the intentions say: the workload has not stopped,
    /// it has not been locked out because its ACL token is refused, and the caller is still
    /// trusted.
    fn check_preconditions(&self, caller: &Caller) -> Result<()> {
        self.phase.ensure_before(Phase::Stopped)?;
        self.token_status.ensure_not_locked_out()?;
        caller.check_still_trusted(&self.trust)
    }

    /// Normalizes `request`, and returns its real caller. That is normally `sender`, the caller
    /// that opened the connection. If `sender` is this cluster's gateway, the real caller is the
    /// service that the request's `x-forwarded-client-cert` names.
    fn normalize_and_identify<B>(
        &self,
        sender: &Caller,
        request: &mut Request<B>,
    ) -> Result<Caller, Refusal> {
        let forwarded_id = sender
            .is_gateway()
            .then(|| xfcc::parse_caller_id(request.headers()));
        remove_forwarded_identity(request.headers_mut());
        self.policy.normalize(request)?;
        match forwarded_id {
            Some(id) => Ok(sender.forwarded_caller(&id?, &self.trust)?),
            None => Ok(sender.clone()),
        }
    }
}

impl Workload {
    /// Decides whether `caller` may have a connection, and counts the connection in the metrics. It
    /// takes no lock and does not wait.
    ///
    /// This is for a proxy that runs TLS itself. [`accept`](Self::accept) already includes the
    /// check.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the intentions deny the caller, with `Untrusted` if its certificate
    /// is no longer trusted, and with `Unavailable` if the workload is not admitting callers or
    /// its `MaxInboundConnections` is reached.
    pub fn authorize(&self, caller: &Caller) -> Result<Permit> {
        self.authorize_host_connection(caller, ConnectionPurpose::Tcp)
    }

    /// Authorizes and counts a connection whose TLS the host program runs. The library never sees
    /// that connection close, so the permit holds its slot.
    pub(super) fn authorize_host_connection(
        &self,
        caller: &Caller,
        purpose: ConnectionPurpose,
    ) -> Result<Permit> {
        let mut recorder = self.inbound_connection_recorder(caller);
        let permit = self.permit_or_record_denial(caller, purpose, &mut recorder)?;
        match self.limit_connection(caller, purpose) {
            Ok(slot) => Ok(permit.holding(slot)),
            Err(refusal) => {
                if let Some(recorder) = &mut recorder {
                    recorder.fail(refusal.error());
                }
                Err(refusal.error().clone())
            }
        }
    }

    /// Normalizes `request` in place, and decides whether `caller` may make it. It does not
    /// wait, and takes a lock only if the service has
    /// [`RateLimits`](crate::model::policy::RateLimits). Forward the normalized request, not a copy
    /// of the original. The request counts against the concurrency limits until the permit is dropped.
    ///
    /// If the connection is from this cluster's gateway, the request comes from a service in a peer
    /// cluster, and is authorized as that service. Whether or not the gateway forwarded the
    /// request, the real [`Caller`] is added to the request's extensions.
    ///
    /// The connection is closed automatically only when its caller may no longer make any request.
    /// To end this request if a later rule denies it, await the permit's revocation, and pass the
    /// permit to [`Body::until_revoked`](crate::Body::until_revoked) for the response body.
    ///
    /// # Errors
    ///
    /// The refusal's [error](Refusal::error) is `Invalid` if the request is malformed, `Denied` if
    /// the intentions deny it, `Untrusted` if the caller's certificate is no longer trusted, and
    /// `Unavailable` if the request is [over a limit](Refusal::is_over_limit) or the workload is not
    /// admitting callers.
    pub fn authorize_request<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<Permit, Refusal> {
        let AdmittedRequest {
            permit,
            slot,
            recorder,
        } = self.authorize_and_record(caller, request)?;
        if let Some(mut recorder) = recorder {
            recorder.join_trace(request.headers_mut());
            recorder.record_authorized();
        }
        Ok(match slot {
            Some(slot) => permit.holding(slot),
            None => permit,
        })
    }

    /// Implements [`authorize_request`](Self::authorize_request), and records a refusal.
    pub(super) fn authorize_and_record<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<AdmittedRequest, Refusal> {
        let view = &self.0.inbound.view;
        let mut real_caller = None;
        let current_view = view.peek();
        let permit = current_view
            .normalize_and_identify(caller, request)
            .and_then(|caller| {
                real_caller = Some(caller.clone());
                request.extensions_mut().insert(caller.clone());
                // Keep a copy of the request head, so that the permit can be checked again if the
                // intentions change while the request is running.
                let method = request.method().clone();
                let uri = request.uri().clone();
                let headers = request.headers().clone();
                Ok(view.permit(move |view| {
                    view.check_preconditions(&caller)?;
                    let head = RequestHead {
                        method: &method,
                        uri: &uri,
                        headers: &headers,
                    };
                    view.policy
                        .decide_normalized(caller.key(), head)
                        .into_result(caller.key())
                })?)
            });
        let caller = real_caller.as_ref().unwrap_or(caller);
        let recorder = self.inbound_request_recorder(caller, request);
        let admitted = permit.and_then(|permit| {
            Ok((
                permit,
                self.limit_request(&current_view.limits, caller, request)?,
            ))
        });
        match admitted {
            Ok((permit, slot)) => Ok(AdmittedRequest {
                permit,
                slot,
                recorder,
            }),
            Err(refusal) => {
                if let Some(recorder) = recorder {
                    recorder.refuse(&refusal, request.headers());
                }
                Err(refusal.with_error_format(ErrorFormat::for_request(request.headers())))
            }
        }
    }

    /// Starts recording a request from `caller`. Returns `None` for a gateway's workload, which
    /// records the request when it forwards it.
    pub(super) fn inbound_request_recorder<B>(
        &self,
        caller: &Caller,
        request: &Request<B>,
    ) -> Option<RequestRecorder> {
        let meter =
            self.service_meters()?
                .meter(Observer::Destination, caller.key(), &self.0.service);
        Some(RequestRecorder::new(meter, request.method(), request.uri()))
    }

    /// Starts recording a connection from `caller`. A connection from the gateway is not recorded,
    /// because it carries the requests of many callers, and the gateway counts those callers'
    /// connections.
    pub(super) fn inbound_connection_recorder(
        &self,
        caller: &Caller,
    ) -> Option<ConnectionRecorder> {
        let meters = self.service_meters().filter(|_| !caller.is_gateway())?;
        Some(ConnectionRecorder::new(meters.meter(
            Observer::Destination,
            caller.key(),
            &self.0.service,
        )))
    }

    /// Like [`connection_permit`](Self::connection_permit), and also records a denial in
    /// `recorder`.
    pub(super) fn permit_or_record_denial(
        &self,
        caller: &Caller,
        purpose: ConnectionPurpose,
        recorder: &mut Option<ConnectionRecorder>,
    ) -> Result<Permit> {
        self.connection_permit(caller, purpose)
            .inspect_err(|error| {
                if let Some(recorder) = recorder {
                    recorder.fail(error);
                }
            })
    }

    /// Returns a permit that lasts for as long as `caller` may have a connection for `purpose`.
    pub(crate) fn connection_permit(
        &self,
        caller: &Caller,
        purpose: ConnectionPurpose,
    ) -> Result<Permit> {
        let caller = caller.clone();
        self.0
            .inbound
            .view
            .permit(move |view| view.admit(&caller, purpose))
    }
}
