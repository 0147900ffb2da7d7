//! The proxy itself. Pingora handles HTTP and connection pooling, and the mesh handles discovery
//! and mTLS.

use std::{
    hash::{BuildHasher, RandomState},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use meshpact::{Endpoint, Target, Workload};
use pingora_core::{
    ErrorType::{ConnectError, HTTPStatus, SocketError, TLSHandshakeFailure},
    OkOrErr, OrErr, Result,
    connectors::L4Connect,
    protocols::l4::{socket::SocketAddr, stream::Stream},
    upstreams::peer::HttpPeer,
};
use pingora_proxy::{ProxyHttp, Session};
use tokio::{
    io,
    net::{TcpStream, UnixStream},
    time::timeout,
};

/// How long to wait for a healthy endpoint, and then again for the TCP connection to it.
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(5);

/// Forwards each request to the service in `peer` that its `Host` header names, using the identity
/// of `workload`.
pub struct MeshProxy {
    pub workload: Workload,
    pub peer: &'static str,
    /// Hashes an endpoint into its key in pingora's connection pool.
    pub pool_keys: RandomState,
}

#[async_trait]
impl ProxyHttp for MeshProxy {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, session: &mut Session, _: &mut ()) -> Result<Box<HttpPeer>> {
        let host = session
            .get_header("host")
            .and_then(|host| host.to_str().ok());
        let target = Target::peer(self.peer, host.or_err(HTTPStatus(400), "no host")?);
        let mut endpoints = self
            .workload
            .resolve(target)
            .await
            .or_err(HTTPStatus(400), "bad host")?;
        let discovery = timeout(
            UPSTREAM_TIMEOUT,
            endpoints.wait_for(|endpoints| !endpoints.is_empty()),
        );
        let healthy = discovery.await.or_err(HTTPStatus(503), "no endpoint")?;
        let endpoint = healthy[fastrand::usize(..healthy.len())].clone();

        // This address is a placeholder, because `Dialer` makes the connection. Pingora reuses a
        // pooled socket only if the socket is connected to this address, or if this address is
        // unspecified.
        let mut upstream = HttpPeer::new((Ipv4Addr::UNSPECIFIED, 0), false, String::new());
        // Many services share a gateway's address. The hash of an endpoint also covers its
        // identity, which keeps their connections apart in the pool.
        upstream.group_key = self.pool_keys.hash_one(&endpoint);
        upstream.options.custom_l4 = Some(Arc::new(Dialer {
            workload: self.workload.clone(),
            endpoint,
        }));
        Ok(Box::new(upstream))
    }
}

/// Opens an mTLS connection to `endpoint`. Pingora calls it when the pool has no such connection.
#[derive(Debug)]
struct Dialer {
    workload: Workload,
    endpoint: Endpoint,
}

#[async_trait]
impl L4Connect for Dialer {
    async fn connect(&self, _: &SocketAddr) -> Result<Stream> {
        let Self { workload, endpoint } = self;
        let addresses = endpoint
            .socket_addrs()
            .await
            .or_err(ConnectError, "resolving")?;
        let dial = timeout(UPSTREAM_TIMEOUT, TcpStream::connect(addresses.as_slice()));
        let socket = dial
            .await
            .or_err(ConnectError, "no answer")?
            .or_err(ConnectError, "dialing")?;
        socket
            .set_nodelay(true)
            .or_err(SocketError, "setting TCP_NODELAY")?;
        let mut tls = workload
            .connect_over(socket, endpoint)
            .await
            .or_err(TLSHandshakeFailure, "mTLS")?;
        println!(
            "proxy: reached {} through {}",
            tls.server_id(),
            endpoint.address()
        );

        // Pingora only reuses connections that have a file descriptor, so it gets one end of a
        // socket pair. A `VirtualSocket` would avoid the extra copy, but would never be reused.
        let (pingora_end, mut mesh_end) =
            UnixStream::pair().or_err(SocketError, "making a socket pair")?;
        tokio::spawn(async move { io::copy_bidirectional(&mut mesh_end, &mut tls).await });
        Ok(pingora_end.into())
    }
}
