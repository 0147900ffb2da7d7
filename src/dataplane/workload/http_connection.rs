//! Finds a connection for one attempt of an outbound request: reuses one, opens one, or waits for one
//! if the upstream's `MaxConnections` is reached.

use std::pin::pin;

use http::{Version, header::UPGRADE, request::Parts};

use super::http_request::OutboundRequest;
use crate::{
    dataplane::{
        http::{
            alpn::Alpn,
            grpc::ForwardedCall,
            pool::{Dialed, HttpVersion, Pool, PooledConnection},
            transport::transport,
        },
        routing::{
            breaker::{BreakerSlot, Resource},
            candidate::Candidate,
        },
    },
    model::Protocol,
    runtime::{cause::Cause, error::Result},
};

/// The end of a request's wait under `MaxConnections`.
enum Grant {
    Reuse(PooledConnection),
    Open(BreakerSlot),
}

impl OutboundRequest<'_> {
    /// Chooses the HTTP version for a connection to a service that speaks `protocol`.
    ///
    /// `ForwardedCall` marks a gRPC call that the host program forwards for a client of its own.
    /// That client must not be able to force HTTP/2 on a service that may not speak it.
    pub(super) fn http_version(&self, protocol: Protocol, head: &Parts) -> HttpVersion {
        match protocol {
            _ if head.headers.contains_key(UPGRADE) => HttpVersion::Http1,
            Protocol::Http2 | Protocol::Grpc => HttpVersion::Http2,
            _ if head.extensions.get::<ForwardedCall>().is_some() => HttpVersion::Negotiated,
            _ if head.version == Version::HTTP_2 => HttpVersion::Http2,
            Protocol::Http if !self.is_plaintext && head.uri.path().starts_with('/') => {
                HttpVersion::Negotiated
            }
            Protocol::Http | Protocol::Tcp => HttpVersion::Http1,
        }
    }

    /// Returns a pooled connection, unless there is none or other requests are waiting for one.
    pub(super) fn reuse_connection(
        &self,
        pool: &Pool,
        version: HttpVersion,
    ) -> Option<PooledConnection> {
        let has_queue =
            self.route_target.breaker.limits_connections() && pool.queue.try_lock().is_err();
        if has_queue { None } else { pool.reuse(version) }
    }

    /// Returns a connection for a request that has found none ready. The request counts as pending
    /// meanwhile.
    pub(super) async fn connect(
        &self,
        candidate: &Candidate<'_, Pool>,
        version: HttpVersion,
    ) -> Result<PooledConnection> {
        let breaker = &self.route_target.breaker;
        let limits = self.workload.limits();
        let pool = &candidate.state.pool;
        let _pending = breaker.admit(Resource::PendingRequests, candidate.call)?;
        let grant =
            tokio::time::timeout(limits.response_timeout, self.wait_in_queue(pool, version));
        let slot = match grant.await {
            Ok(Grant::Reuse(connection)) => return Ok(connection),
            Ok(Grant::Open(slot)) => slot,
            Err(_) => return Err(breaker.overflow(Resource::Connections, candidate.call)),
        };
        let timeout = self
            .route_target
            .split
            .connect_timeout
            .unwrap_or(limits.connect_timeout);
        let dial = self.dial(candidate, version, slot);
        pool.open(version, dial, timeout, self.workload.lifecycle())
            .await
    }

    /// Waits, in order of arrival, until a connection is free or another one may be opened.
    async fn wait_in_queue(&self, pool: &Pool, version: HttpVersion) -> Grant {
        let breaker = &self.route_target.breaker;
        let _first_in_queue = pool.queue.lock().await;
        loop {
            // Both futures see every notification from now on, even before they are polled.
            let became_free = pin!(pool.became_free.notified());
            let closed = pin!(breaker.connection_closed().notified());
            if let Some(connection) = pool.reuse(version) {
                return Grant::Reuse(connection);
            }
            if let Some(slot) =
                breaker.try_add_connection(&pool.connections, pool.is_empty_for(version))
            {
                return Grant::Open(slot);
            }
            // Any unused connection has the wrong HTTP version, and only takes up a slot.
            pool.close_unused();
            futures_util::future::select(became_free, closed).await;
        }
    }

    async fn dial(
        &self,
        candidate: &Candidate<'_, Pool>,
        version: HttpVersion,
        slot: BreakerSlot,
    ) -> Result<Dialed> {
        let workload = self.workload;
        let timeout = self.route_target.split.connect_timeout;
        let account = match self.caller {
            Some(caller) => workload.account_of(caller),
            None => workload.own_account(&self.route_target.service),
        };
        if self.is_plaintext {
            let timeout = timeout.unwrap_or(workload.limits().connect_timeout);
            let socket = candidate.backend.endpoint.dial(timeout).await;
            let socket = socket.map_err(|error| error.caused_by(Cause::ApplicationUnreachable))?;
            return Ok(Dialed {
                io: transport(socket),
                alpn: Alpn::Standard,
                account,
            });
        }
        let mut stream = workload
            .dial(candidate, version.alpn_protocols(), timeout)
            .await?;
        stream.breaker_slot = Some(slot);
        let service = candidate.backend.endpoint.service.as_deref();
        stream.io.recorder = workload.outbound_connection_recorder(service);
        Ok(Dialed {
            alpn: stream.alpn,
            io: Box::new(stream),
            account,
        })
    }
}
