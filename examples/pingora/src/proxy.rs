//! The proxy. Pingora does HTTP and pooling, and the mesh does discovery and mTLS.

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

const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends each request, as `workload`, to the service of `peer` that its `Host` names.
pub struct MeshProxy {
    pub workload: Workload,
    pub peer: &'static str,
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

        // Never dialed. Pingora reuses a socket only if it leads to this address, or this is unspecified.
        let mut upstream = HttpPeer::new((Ipv4Addr::UNSPECIFIED, 0), false, String::new());
        // Many services share a gateway's address. An endpoint's hash covers its identity too.
        upstream.group_key = self.pool_keys.hash_one(&endpoint);
        upstream.options.custom_l4 = Some(Arc::new(Dialer {
            workload: self.workload.clone(),
            endpoint,
        }));
        Ok(Box::new(upstream))
    }
}

/// What pingora calls when its pool has no connection to `endpoint`.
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

        // A `VirtualSocket` would save this copy, but pingora reuses only what has a file descriptor.
        let (pingora_end, mut mesh_end) =
            UnixStream::pair().or_err(SocketError, "making a socket pair")?;
        tokio::spawn(async move { io::copy_bidirectional(&mut mesh_end, &mut tls).await });
        Ok(pingora_end.into())
    }
}
