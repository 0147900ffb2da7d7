//! The HTTP server of a workload. Every request is checked against the intentions and the
//! service's limits before the service sees it.

use std::sync::Arc;

use futures_util::FutureExt;
use http::{Method, Request, Response, Version};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
};

use super::{
    Workload,
    authorize::{AdmittedRequest, ConnectionPurpose},
    caller::Caller,
    frameworks,
    inbound::{AuthenticatedConnection, Serves},
};
use crate::{
    dataplane::{
        http::{
            alpn::Alpn,
            body::Body,
            server::{ResponseFuture, Server, opens_tunnel, respond_or_500},
            service::HttpService,
            transport::reset_unless_shut_down,
        },
        telemetry::trace::Trace,
    },
    parts::connector::Socket,
    policy::{error_format::ErrorFormat, intentions::normalize::Refusal},
    runtime::{
        BoxFuture, activity::Activity, cause::Cause, clock, error::Result, lifecycle::Phase, log,
        ready, watch::Permit,
    },
};

impl Workload {
    /// Runs the server side of the mTLS handshake over `io`, and serves HTTP on the connection
    /// until it closes. [`Listener::serve_http`](crate::Listener::serve_http) does the same for
    /// each connection that it accepts.
    ///
    /// # Errors
    ///
    /// Fails as [`accept_for_requests`](Self::accept_for_requests) does, and with `Unavailable` if
    /// the connection breaks.
    pub async fn serve_http(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        service: impl HttpService,
    ) -> Result<()> {
        let connection = self.authenticate_host_stream(io, Serves::Http).await?;
        self.serve_authenticated(
            connection,
            service,
            self.0.lifecycle.reached(Phase::Draining),
        )
        .await
    }

    /// Serves HTTP on `connection` in a new task. Once `closing` resolves, requests in progress
    /// finish and no new ones are accepted.
    pub(crate) fn spawn_http(
        &self,
        connection: AuthenticatedConnection,
        service: impl HttpService,
        closing: impl Future<Output = ()> + Send + 'static,
    ) {
        let serving = self.clone().serve_and_log(connection, service, closing);
        self.0.lifecycle.spawn(serving);
    }

    /// Serves HTTP on `connection` until it closes, and logs why if it fails.
    pub(super) async fn serve_and_log(
        self,
        connection: AuthenticatedConnection,
        service: impl HttpService,
        closing: impl Future<Output = ()> + Send,
    ) {
        if let Err(error) = self.serve_authenticated(connection, service, closing).await {
            let service = &self.0.service;
            tracing::debug!(%service, %error, "an HTTP connection has failed");
        }
    }

    async fn serve_authenticated(
        &self,
        connection: AuthenticatedConnection,
        service: impl HttpService,
        closing: impl Future<Output = ()> + Send,
    ) -> Result<()> {
        let purpose = ConnectionPurpose::Http;
        let alpn = connection.alpn;
        let admitted = self
            .connection_permit(&connection.caller, purpose)
            .map_err(Refusal::from)
            .and_then(|permit| Ok((permit, self.limit_connection(&connection.caller, purpose)?)));
        let stream = match admitted {
            Ok((permit, slot)) => self.open_stream(connection, permit, Some(slot)),
            Err(refusal) => return Box::pin(self.respond_with_refusal(connection, refusal)).await,
        };
        let workload = self.clone();
        let caller = stream.caller.clone();
        let handle = move |request| workload.handle_request(&caller, service.clone(), request);
        let server = self.server_for(&stream.caller, alpn, Box::new(handle));
        server.serve(Box::new(stream), Box::pin(closing)).await
    }

    /// Returns the HTTP server for a connection from `caller`.
    fn server_for(
        &self,
        caller: &Caller,
        alpn: Alpn,
        handle: Box<dyn Fn(Request<Body>) -> ResponseFuture + Send>,
    ) -> Server<'_> {
        Server {
            handle,
            account_of: self.accounts_for_connection(caller),
            alpn,
            limits: self.limits(),
            causes: self.0.meters.causes.clone(),
            activity: Activity::default(),
        }
    }

    /// Serves a connection from the workload's own application, which uses no TLS and needs no
    /// authorization. `activity` shows whether the connection has a request in progress.
    pub(crate) async fn serve_plaintext(
        &self,
        socket: impl Socket + 'static,
        service: impl HttpService,
        closing: BoxFuture<'_, ()>,
        activity: Activity,
    ) -> Result<()> {
        let workload = self.clone();
        let mut account = None;
        let server = Server {
            handle: Box::new(move |request| Box::pin(respond_or_500(service.clone(), request))),
            account_of: Box::new(move |_| {
                Arc::clone(account.get_or_insert_with(|| workload.own_account(workload.service())))
            }),
            alpn: Alpn::Standard,
            limits: self.limits(),
            causes: self.0.meters.causes.clone(),
            activity,
        };
        server.serve(reset_unless_shut_down(socket), closing).await
    }

    /// Responds to the first request on a refused connection with a 403 or 429, and then closes the
    /// connection. Unlike a closed connection, the response shows the client why it was refused,
    /// and does not make the client eject this endpoint.
    async fn respond_with_refusal(
        &self,
        connection: AuthenticatedConnection,
        refusal: Refusal,
    ) -> Result<()> {
        let denial = refusal.error().clone();
        log::limited!(info, service = %self.0.service, error = %denial, "connection denied");
        let permit =
            self.connection_permit(&connection.caller, ConnectionPurpose::DenialResponse)?;
        let request_seen = Arc::new(Notify::new());
        let first_request = request_seen.clone();
        let workload = self.clone();
        let caller = connection.caller.clone();
        let alpn = connection.alpn;
        let mut stream = self.open_stream(connection, permit, None);
        if let Some(recorder) = &mut stream.io.recorder {
            recorder.log_denial(&denial);
        }
        let handle = move |request: Request<Body>| {
            request_seen.notify_one();
            if let Some(recorder) = workload.inbound_request_recorder(&caller, &request) {
                recorder.refuse(&refusal, request.headers());
            }
            let mut response = refusal
                .clone()
                .with_error_format(ErrorFormat::for_request(request.headers()))
                .to_response();
            if request.version() != Version::HTTP_2 {
                response.headers_mut().insert(
                    http::header::CONNECTION,
                    http::HeaderValue::from_static("close"),
                );
            }
            ready(response)
        };
        let server = self.server_for(&stream.caller, alpn, Box::new(handle));
        let responding = server.serve(Box::new(stream), Box::pin(first_request.notified()));
        _ = clock::with_timeout(
            self.limits().handshake_timeout,
            "sending the denial",
            responding,
        )
        .await;
        Err(denial)
    }

    /// Authorizes one request, and passes it to `service`.
    ///
    /// An authorized request holds a permit, which is revoked if the request stops being allowed.
    /// A revocation closes the whole connection, except in the two cases that
    /// `respond_until_revoked` handles.
    pub(super) fn handle_request(
        &self,
        caller: &Caller,
        service: impl HttpService,
        mut request: Request<Body>,
    ) -> ResponseFuture {
        let AdmittedRequest {
            permit,
            slot,
            mut recorder,
        } = match self.authorize_and_record(caller, &mut request) {
            Ok(admitted) => admitted,
            Err(refusal) => {
                log::limited!(info, service = %self.0.service, error = %refusal, "request refused");
                return ready(refusal.to_response());
            }
        };
        let (mut head, body) = request.into_parts();
        frameworks::insert_addresses(caller, &mut head.extensions);
        let trace = recorder.as_mut().map_or_else(Trace::none, |recorder| {
            recorder.start_trace(&head.method, &head.uri, &mut head.headers)
        });
        let is_connect = head.method == Method::CONNECT;
        let is_shared = caller.is_gateway() && head.version == Version::HTTP_2 && !is_connect;
        let close_handle = caller.close_handle().get().filter(|_| !is_shared).cloned();
        let request = Request::from_parts(head, body);
        let responding = async move {
            let response = match close_handle {
                None => Box::pin(respond_until_revoked(service, request, permit)).await,
                Some(close_handle) => {
                    close_handle.clone().close_on_revocation(&permit);
                    let response = respond_or_500(service, request).await;
                    if opens_tunnel(is_connect, &response) {
                        close_handle.keep_permit(permit.clone());
                    }
                    response.map(|body| body.with_permit(permit))
                }
            };
            if let Some(recorder) = recorder {
                recorder.record_response(&response);
            }
            response
        };
        match slot {
            None => Box::pin(trace.scope(responding)),
            Some(slot) => Box::pin(
                trace
                    .scope(responding)
                    .map(|response| response.map(|body| slot.hold_during(body))),
            ),
        }
    }
}

/// Calls `service`, and ends only this request if `permit` is revoked. This is for a gateway's
/// HTTP/2 connection, which carries the requests of many callers and so must stay open, and for a
/// connection whose TLS the host program runs.
async fn respond_until_revoked(
    service: impl HttpService,
    request: Request<Body>,
    permit: Permit,
) -> Response<Body> {
    let revocable = |body: Body| body.until_revoked(permit.clone());
    let error_format = ErrorFormat::for_request(request.headers());
    permit.on_revocation(|reason| log::limited!(info, %reason, "ending a request"));
    let is_connect = request.method() == Method::CONNECT;
    let response = tokio::select! {
        biased;
        reason = permit.revoked() => Refusal::from(reason).with_error_format(error_format).to_response(),
        response = respond_or_500(service, request.map(revocable)) => response.map(revocable),
    };
    if opens_tunnel(is_connect, &response) {
        const CAUSE: &str = "a tunnel cannot be opened, because it could not be closed if its access \
                             is withdrawn; accept the connection with `accept_for_requests`";
        log::limited!(warn, "{CAUSE}");
        return error_format.error_response(Cause::TunnelUnsupported, CAUSE);
    }
    response
}
