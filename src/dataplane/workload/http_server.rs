//! The HTTP server: every request is decided before the service sees it.

use std::sync::Arc;

use http::{Method, Request, Response, Version};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
};
use tracing::{Instrument, Span};

use super::{
    Workload,
    caller::Caller,
    inbound::{Authenticated, Purpose},
    stream::Closer,
};
use crate::{
    dataplane::http::{
        body::Body,
        connection::{ResponseFuture, opens_a_tunnel, or_failure, serve},
        service::HttpService,
    },
    policy::{error_format::ErrorFormat, intentions::normalize::Refusal},
    runtime::{
        clock,
        error::{Error, Result},
        lifecycle::Phase,
        log, ready,
        watch::Permit,
    },
};

impl Workload {
    /// Runs the server's side of mTLS over `io`, and serves HTTP on it until it closes, as
    /// [`Listener::serve_http`](crate::Listener::serve_http) does for each of its connections.
    pub async fn serve_http(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        service: impl HttpService,
    ) -> Result<()> {
        let connection = self.authenticate(Box::new(io), true).await?;
        self.serve_authenticated(
            connection,
            service,
            self.0.lifecycle.reached(Phase::Draining),
        )
        .await
    }

    /// After `closing`, requests in progress finish and no more are taken.
    pub(crate) fn spawn_http(
        &self,
        connection: Authenticated,
        service: impl HttpService,
        closing: impl Future<Output = ()> + Send + 'static,
    ) {
        let workload = self.clone();
        self.0.lifecycle.spawn(async move {
            if let Err(error) = workload.serve_authenticated(connection, service, closing).await {
                tracing::debug!(service = %workload.0.service, %error, "an HTTP connection has failed");
            }
        });
    }

    async fn serve_authenticated(
        &self,
        connection: Authenticated,
        service: impl HttpService,
        closing: impl Future<Output = ()> + Send,
    ) -> Result<()> {
        let stream = match self.permit(&connection.caller, Purpose::Requests) {
            Ok(permit) => self.open(connection, permit),
            Err(denial) => return Box::pin(self.refuse(connection, denial)).await,
        };
        let (workload, caller, closer) = (self.clone(), stream.caller.clone(), stream.io.closer());
        let handle =
            move |request| workload.handle(&caller, closer.clone(), service.clone(), request);
        serve(
            Box::new(stream),
            Box::pin(closing),
            Box::new(handle),
            self.limits(),
        )
        .await
    }

    /// Answers one request with a 403, which tells a client more than a closed connection does.
    async fn refuse(&self, connection: Authenticated, denial: Error) -> Result<()> {
        log::limited!(info, service = %self.0.service, error = %denial, "connection denied");
        let permit = self.permit(&connection.caller, Purpose::Refusal)?;
        let (refusal, asked) = (Refusal::from(denial.clone()), Arc::new(Notify::new()));
        let (answered, workload, caller) = (asked.clone(), self.clone(), connection.caller.clone());
        let mut stream = self.open(connection, permit);
        stream
            .io
            .tally
            .iter_mut()
            .for_each(|tally| tally.turn_away(&denial));
        let handle = move |request: Request<Body>| {
            asked.notify_one();
            workload
                .request_from(&caller, &request)
                .into_iter()
                .for_each(|tally| tally.fail(refusal.error()));
            let mut response = refusal
                .clone()
                .in_dialect(ErrorFormat::of(request.headers()))
                .to_response();
            if request.version() != Version::HTTP_2 {
                response.headers_mut().insert(
                    http::header::CONNECTION,
                    http::HeaderValue::from_static("close"),
                );
            }
            ready(response)
        };
        let answering = serve(
            Box::new(stream),
            Box::pin(answered.notified()),
            Box::new(handle),
            self.limits(),
        );
        _ = clock::within(self.limits().handshake_timeout, "refusing", answering).await;
        Err(denial)
    }

    fn handle(
        &self,
        caller: &Caller,
        closer: Closer,
        service: impl HttpService,
        mut request: Request<Body>,
    ) -> ResponseFuture {
        let (permit, tally) = match self.decide(caller, &mut request) {
            Ok(admitted) => admitted,
            Err(refusal) => {
                log::limited!(info, service = %self.0.service, error = %refusal, "request refused");
                return ready(refusal.to_response());
            }
        };
        let span = tally.as_ref().map_or_else(Span::none, |tally| {
            tally.span(request.method(), request.uri())
        });
        let is_connect = request.method() == Method::CONNECT;
        let is_shared = caller.is_gateway() && request.version() == Version::HTTP_2 && !is_connect;
        let answering = async move {
            let response = if is_shared {
                Box::pin(answer_until_revoked(service, request, permit)).await
            } else {
                closer.clone().close_on_revocation(&permit);
                let response = or_failure(service.respond(request).await);
                if opens_a_tunnel(is_connect, &response) {
                    closer.keep(permit.clone());
                }
                response.map(|body| body.under(permit))
            };
            tally
                .into_iter()
                .for_each(|tally| tally.answered(&response));
            response
        };
        Box::pin(answering.instrument(span))
    }
}

/// A gateway's connection carries many callers' requests, so a revocation ends only this one.
async fn answer_until_revoked(
    service: impl HttpService,
    request: Request<Body>,
    permit: Permit,
) -> Response<Body> {
    let revocable = |body: Body| body.until_revoked(permit.clone());
    let dialect = ErrorFormat::of(request.headers());
    permit.on_revocation(|reason| log::limited!(info, %reason, "ending a request"));
    tokio::select! {
        biased;
        reason = permit.revoked() => Refusal::from(reason).in_dialect(dialect).to_response(),
        outcome = service.respond(request.map(revocable)) => or_failure(outcome).map(revocable),
    }
}
