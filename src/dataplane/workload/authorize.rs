//! Authorizes inbound connections and requests against the intentions.
//!
//! Each decision returns a [`Permit`], which is checked again whenever the [`InboundView`] changes, and is revoked if the decision no longer holds.

use std::sync::Arc;

use http::Request;

use super::{Workload, caller::Caller, xfcc};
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

/// Everything that a decision reads, as one value so that its parts agree.
pub(super) struct InboundView {
    pub(super) phase: Phase,
    pub(super) token_status: TokenStatus,
    pub(super) trust: Arc<Trust>,
    pub(super) policy: Policy,
}

/// What a connection is admitted for.
#[derive(Clone, Copy)]
pub(crate) enum ConnectionPurpose {
    /// Bytes that nobody will look at.
    Tcp,
    /// Requests, each of which will be decided.
    Http,
    /// Being told that it is denied.
    DenialResponse,
}

impl InboundView {
    pub(super) fn admit(&self, caller: &Caller, purpose: ConnectionPurpose) -> Result<()> {
        self.check_preconditions(caller)?;
        if caller.is_gateway() {
            ensure!(
                !matches!(purpose, ConnectionPurpose::Tcp),
                Denied,
                "the gateway brings HTTP requests, and this service takes bytes"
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

    fn check_preconditions(&self, caller: &Caller) -> Result<()> {
        self.phase.before(Phase::Stopped)?;
        self.token_status.check_admits()?;
        caller.check_still_trusted(&self.trust)
    }

    /// Normalises `request`, and returns who is making it.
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
            Some(id) => Ok(sender.forwarded_caller(id?, &self.trust)?),
            None => Ok(sender.clone()),
        }
    }
}

impl Workload {
    /// Decides whether `caller` may have a connection, and counts one. It takes no lock and does not wait.
    ///
    /// It is for a proxy that runs TLS itself: [`accept`](Self::accept) has done this already.
    pub fn authorize(&self, caller: &Caller) -> Result<Permit> {
        self.permit_or_record_denial(
            caller,
            ConnectionPurpose::Tcp,
            &mut self.inbound_connection_recorder(caller),
        )
    }

    /// Normalises `request` in place, and decides whether `caller` may make it. It takes no lock and
    /// does not wait. Pass on the request as it is afterwards.
    ///
    /// If the connection is from this cluster's gateway, the request is a peer's and is decided as such.
    /// Either way it is left with its real [`Caller`] among its extensions.
    ///
    /// The stream closes by itself only when its sender may make no request at all. To end this one if a later rule
    /// denies it, await the permit, and pass it to [`Body::until_revoked`](crate::Body::until_revoked) with the answer.
    pub fn authorize_request<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<Permit, Refusal> {
        let (permit, recorder) = self.authorize_and_record(caller, request)?;
        if let Some(recorder) = recorder {
            recorder.record_authorized();
        }
        Ok(permit)
    }

    /// [`authorize_request`](Self::authorize_request), with what is to be told of the answer.
    pub(super) fn authorize_and_record<B>(
        &self,
        caller: &Caller,
        request: &mut Request<B>,
    ) -> Result<(Permit, Option<RequestRecorder>), Refusal> {
        let view = &self.0.inbound.view;
        let mut real_caller = None;
        let permit = view
            .peek()
            .normalize_and_identify(caller, request)
            .and_then(|caller| {
                real_caller = Some(caller.clone());
                request.extensions_mut().insert(caller.clone());
                // Kept so that a rule which arrives while the request is running can be tried on it.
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
        let recorder =
            self.inbound_request_recorder(real_caller.as_ref().unwrap_or(caller), request);
        match permit {
            Ok(permit) => Ok((permit, recorder)),
            Err(refusal) => {
                if let Some(recorder) = recorder {
                    recorder.fail(refusal.error());
                }
                Err(refusal.in_dialect(ErrorFormat::of(request.headers())))
            }
        }
    }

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

    /// The gateway's connections carry many callers' requests, so it is the one to count them.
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
