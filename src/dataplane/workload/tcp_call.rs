//! Opens a TCP call to one endpoint, on a carrier or on a dedicated connection.
//!
//! Whenever a carrier cannot take a call, the call gets a dedicated connection. Its handshake then finds
//! out whether the endpoint has gone, is turning callers away, or denies this one.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{Workload, stream::OutboundStream};
use crate::{
    dataplane::{
        http::{
            alpn::{Alpn, CARRIER_PROTOCOLS},
            carrier_pool::{Carrier, GATEWAY_CARRIER_LIFETIME, OpenCarrier},
            http2::client::Connection,
            pool::Pool,
        },
        routing::candidate::Candidate,
    },
    runtime::{
        cause::Cause,
        clock,
        error::{Result, ResultExt},
    },
};

/// How long a call waits for a carrier that is already open. A firewall may have forgotten that connection.
const REUSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What has come of trying a carrier.
enum Attempt {
    Carried(OutboundStream),
    /// The endpoint has declined to multiplex, so the new connection is the call's own.
    Declined(OutboundStream),
    Refused,
}

impl Workload {
    /// Opens a call to `candidate`. `timeout` is the connect timeout that the route sets, if any.
    pub(super) async fn open_tcp_call(
        &self,
        candidate: &Candidate<'_, Pool>,
        timeout: Option<Duration>,
    ) -> Result<OutboundStream> {
        let pool = &candidate.state.pool.carriers;
        let endpoint = &candidate.backend.endpoint;
        let max_dedicated = self.limits().dedicated_connections;
        let attempt = match pool.choose(max_dedicated, endpoint.is_gateway, Instant::now()) {
            Some(carrier) => {
                let is_new = !carrier.initialized();
                // The box keeps this future small, since a task holds it for as long as the call lasts.
                let outcome = Box::pin(self.call_on(&carrier, is_new, candidate, timeout)).await;
                if !matches!(outcome, Ok(Attempt::Carried(_))) {
                    pool.retire(&carrier);
                    // An old carrier may just have been closed, but a new one shows how the endpoint behaves.
                    if is_new && outcome.is_ok() {
                        pool.mark_declined();
                    }
                }
                outcome?
            }
            None => Attempt::Refused,
        };
        let mut stream = match attempt {
            Attempt::Carried(stream) | Attempt::Declined(stream) => stream,
            Attempt::Refused => {
                let dedicated = pool.count_dedicated();
                let mut stream = self.dial(candidate, &[], timeout).await?;
                stream._dedicated = Some(dedicated);
                stream
            }
        };
        stream.io.recorder = self.outbound_connection_recorder(endpoint.service.as_deref());
        Ok(stream)
    }

    /// Makes a call on `carrier`. If that `is_new`, it is opened first.
    async fn call_on(
        &self,
        carrier: &Arc<Carrier>,
        is_new: bool,
        candidate: &Candidate<'_, Pool>,
        timeout: Option<Duration>,
    ) -> Result<Attempt> {
        let mut declined = None;
        let open = async {
            let started = Instant::now();
            let stream = match self.dial(candidate, CARRIER_PROTOCOLS, timeout).await {
                // A busy listener may have shed the handshake, which must not fail every waiting call.
                Err(error)
                    if error.response_cause() == Cause::HandshakeFailed
                        && started.elapsed() < self.limits().handshake_timeout =>
                {
                    return Ok(None);
                }
                outcome => outcome?,
            };
            if stream.alpn != Alpn::Carrier {
                declined = Some(stream);
                return Ok(None);
            }
            Ok(self.start_carrier(stream, carrier, candidate).await)
        };
        let Some(open) = carrier
            .get_or_init(|| Box::pin(open))
            .await
            .as_ref()
            .map_err(Clone::clone)?
        else {
            return Ok(declined.map_or(Attempt::Refused, Attempt::Declined));
        };
        // The server's certificate may have expired since the handshake.
        let outbound = &self.0.outbound;
        let server = outbound.trust.peek().verify_for_new_call(&open.server);
        let (Ok(server), Some(stream)) = (server, open.connection.try_reserve()) else {
            return Ok(Attempt::Refused);
        };
        let backend = candidate.backend;
        let timeout = timeout.unwrap_or(self.limits().connect_timeout);
        let connection = open.connection.clone();
        let connecting = Box::pin(async move {
            let timeout = if is_new {
                timeout
            } else {
                timeout.min(REUSE_TIMEOUT)
            };
            match clock::with_timeout(timeout, "opening a stream", stream.connect().map(Ok)).await {
                // The fault may be this connection's alone, so it must not eject the endpoint.
                Err(_) if !is_new => {
                    connection.stop_reuse();
                    Ok(None)
                }
                outcome => outcome,
            }
        });
        let connected = backend
            .dial_paced(connecting, candidate.call, self.lifecycle())
            .await;
        let connected = connected.map_err(|error| error.caused_by(Cause::ConnectFailed));
        let Some(mut stream) = connected.context(backend.endpoint.address())? else {
            return Ok(Attempt::Refused);
        };
        stream.pool_guard = Some(carrier.clone());
        let permit = outbound.permit(&backend.endpoint, server)?;
        let server = open.server.clone();
        Ok(Attempt::Carried(OutboundStream::new(
            Box::new(stream),
            permit,
            server,
            Alpn::Carrier,
        )))
    }

    /// Starts HTTP/2 on the new connection of `carrier`. Returns `None` if the server has closed that.
    async fn start_carrier(
        &self,
        stream: OutboundStream,
        carrier: &Arc<Carrier>,
        candidate: &Candidate<'_, Pool>,
    ) -> Option<OpenCarrier> {
        let endpoint = &candidate.backend.endpoint;
        if endpoint.is_gateway {
            let (state, carrier) = (candidate.state.clone(), Arc::downgrade(carrier));
            self.lifecycle().spawn(async move {
                tokio::time::sleep(GATEWAY_CARRIER_LIFETIME).await;
                if let Some(carrier) = carrier.upgrade() {
                    state.pool.carriers.retire(&carrier);
                }
            });
        }
        let server = stream.server.clone();
        let account = self.own_account(endpoint.service.as_deref().unwrap_or(self.service()));
        let io = Box::new(stream);
        let opening =
            Connection::open(io, Alpn::Carrier, account, Arc::default(), self.lifecycle());
        let (connection, _) = opening.await.ok()?;
        Some(OpenCarrier { connection, server })
    }
}
