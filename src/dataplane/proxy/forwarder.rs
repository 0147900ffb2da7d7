//! The HTTP service of sidecars and gateways, which proxies each request to its next hop.

use std::{net::IpAddr, sync::Arc};

use futures_util::FutureExt;
use http::{Extensions, HeaderValue, Request, Response, Version, request::Parts};

use super::{
    hop::{Hop, refuse_connect},
    layers::ProxyService,
    redirect,
};
use crate::{
    dataplane::{
        http::{
            body::Body, failure::Failure, grpc::GrpcDeadline, not_delivered::ForwardError,
            replay_body::ReplayShare, service::Respond, spelling::Spelling, uri::target_of,
            xfcc::FORWARDED_CLIENT_CERT,
        },
        workload::{Workload, caller::Caller, local_app::LocalAppClient},
    },
    model::{Protocol, target::Target},
    policy::{error_format::ErrorFormat, intentions::normalize::normalize},
    runtime::{
        BoxError,
        cause::Cause,
        error::{Result, error},
        log, ready,
        watch::Watch,
    },
};

/// An HTTP service that passes every request through the host program's layers, and then forwards
/// it to one [`NextHop`].
#[derive(Clone)]
pub(super) struct Forwarder {
    pub(super) workload: Workload,
    pub(super) next_hop: Arc<NextHop>,
    layers: ProxyService,
    /// The address of a sidecar's client, for a `SourceIP` hash policy.
    pub(super) client_ip: Option<IpAddr>,
}

/// Where a [`Forwarder`] sends its requests.
pub(super) enum NextHop {
    /// From the mesh to a sidecar's local application. The value is `None` if the service has no
    /// local port.
    Application(Watch<Option<LocalApp>>),
    /// From a sidecar's local application to an upstream in the mesh.
    Upstream(Target, Protocol),
    /// From the host program to the service that each request's host names.
    NamedByHost,
    /// From a service in a peer cluster, through the gateway, to an exported service. The header
    /// value is the `x-forwarded-client-cert` that identifies the caller.
    Export(Target, HeaderValue),
}

/// The application behind a sidecar.
pub(super) struct LocalApp {
    pub(super) client: LocalAppClient,
    /// Whether the application receives each caller's identity in `x-forwarded-client-cert`.
    pub(super) sends_xfcc: bool,
}

impl Respond for Forwarder {
    fn respond(
        self,
        mut request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, BoxError>> {
        // The future is large. In a box, it is not copied again by each future that wraps it.
        if self.layers.is_empty() {
            return self.forward(request).boxed().left_future().map(Ok);
        }
        // A layer must see the request that the destination will serve. Requests from the mesh have
        // been normalized already, by the check of the intentions.
        if matches!(*self.next_hop, NextHop::Upstream(..))
            && let Err(refusal) = normalize(&mut request)
        {
            return ready(refusal.to_response()).right_future().map(Ok);
        }
        if let NextHop::Upstream(target, _) | NextHop::Export(target, _) = &*self.next_hop {
            request.extensions_mut().insert(target.clone());
        }
        let layers = self.layers.clone();
        // The service below the innermost layer takes the forwarder out again, and calls `forward`.
        request.extensions_mut().insert(self);
        layers.run(request).right_future().map(Ok)
    }
}

impl Forwarder {
    pub(super) fn new(workload: Workload, next_hop: NextHop, layers: ProxyService) -> Self {
        Self {
            workload,
            next_hop: Arc::new(next_hop),
            layers,
            client_ip: None,
        }
    }

    /// Forwards a request that has passed the layers. A failure becomes an error response.
    pub(super) fn forward(self, request: Request<Body>) -> impl Future<Output = Response<Body>> {
        let error_format = ErrorFormat::for_request(request.headers());
        // The head is stored in this future and passed down by reference, because each `async fn`
        // that took it by value would add two copies to the size of the future.
        let (mut head, body) = request.into_parts();
        async move {
            let outcome = self.try_forward(&mut head, body).await;
            outcome.unwrap_or_else(|failure| self.error_response(failure, error_format))
        }
    }

    async fn try_forward(
        &self,
        head: &mut Parts,
        body: Body,
    ) -> Result<Response<Body>, ForwardError> {
        if let Some(refusal) = refuse_connect(head) {
            return Ok(refusal);
        }
        let hop = Hop::begin(head);
        // Each attempt to send the request clones the head, so keep only the extensions that the
        // outbound HTTP client reads.
        let mut extensions = std::mem::take(&mut head.extensions);
        move_extension::<GrpcDeadline>(&mut extensions, &mut head.extensions);
        move_extension::<Spelling>(&mut extensions, &mut head.extensions);
        move_extension::<ReplayShare>(&mut extensions, &mut head.extensions);
        let caller = extensions.remove::<Caller>();
        drop(extensions);
        let mut response = self.send(head, body, caller).await?;
        if let Some(tunnel) = hop.finish(&mut response)? {
            let workload = self.workload.clone();
            let drain_guard = workload.lifecycle().drain_guard();
            self.workload.lifecycle().spawn(async move {
                tunnel.relay(workload.limits()).await;
                drop(drain_guard);
            });
        }
        Ok(response)
    }

    /// Sets or removes `x-forwarded-client-cert` as the next hop requires, and sends the request
    /// there.
    async fn send(
        &self,
        head: &mut Parts,
        body: Body,
        caller: Option<Caller>,
    ) -> Result<Response<Body>, ForwardError> {
        let workload = &self.workload;
        head.headers.remove(FORWARDED_CLIENT_CERT);
        let (target, on_behalf_of) = match &*self.next_hop {
            NextHop::Application(app) => {
                let app = app.get();
                let app = Option::as_ref(&app).ok_or_else(|| {
                    error!(Unavailable, "this service has no port")
                        .caused_by(Cause::ApplicationUnreachable)
                })?;
                if let Some(caller) = caller.as_ref().filter(|_| app.sends_xfcc) {
                    head.headers
                        .insert(FORWARDED_CLIENT_CERT, caller.sidecar_xfcc(workload.id())?);
                }
                return app
                    .client
                    .send(workload, caller.as_ref().map(Caller::key), head, body)
                    .await;
            }
            NextHop::Upstream(target, protocol) => {
                if matches!(protocol, Protocol::Http2 | Protocol::Grpc) {
                    head.version = Version::HTTP_2;
                }
                (target, None)
            }
            NextHop::NamedByHost => {
                return Ok(Box::pin(self.send_to_named_target(head, body)).await?);
            }
            NextHop::Export(target, xfcc) => {
                head.headers.insert(FORWARDED_CLIENT_CERT, xfcc.clone());
                (target, caller.as_ref().map(Caller::key))
            }
        };
        let source_ip = self
            .client_ip
            .or_else(|| Some(caller.as_ref()?.remote_addr()?.ip()));
        Ok(workload
            .http_client()
            .with_source_ip(source_ip)
            .send(on_behalf_of, target, head, body)
            .await?)
    }

    /// Sends the request to the service that its host names. A redirect to another service becomes
    /// a 502, because the host program's client could follow it under this workload's identity.
    async fn send_to_named_target(&self, head: &mut Parts, body: Body) -> Result<Response<Body>> {
        if ErrorFormat::for_request(&head.headers) == ErrorFormat::Grpc {
            head.version = Version::HTTP_2;
        }
        let target = target_of(head)?;
        let client = self.workload.http_client();
        let response = client.send(None, &target, head, body).await?;
        if redirect::leaves_target(&response, &target) {
            let text = format!("{target} redirected the request to another service in the mesh");
            return Ok(ErrorFormat::Http.error_response(Cause::RedirectRefused, text));
        }
        Ok(response)
    }

    /// Builds the response for a request that could not be forwarded.
    fn error_response(&self, failure: ForwardError, error_format: ErrorFormat) -> Response<Body> {
        let ForwardError {
            error,
            not_delivered,
        } = failure;
        let service = self.workload.service();
        let cause = error.response_cause().name();
        log::limited!(warn, %service, cause, %error, "a request could not be forwarded");
        let failure = Failure::from(error);
        let mut response = match *self.next_hop {
            NextHop::Upstream(..) | NextHop::NamedByHost => failure.detailed_response(error_format),
            NextHop::Application(_) | NextHop::Export(..) => failure.summary_response(error_format),
        };
        if let Some(not_delivered) = not_delivered {
            response.extensions_mut().insert(not_delivered);
        }
        response
    }
}

fn move_extension<T: Clone + Send + Sync + 'static>(from: &mut Extensions, to: &mut Extensions) {
    if let Some(value) = from.remove::<T>() {
        to.insert(value);
    }
}
