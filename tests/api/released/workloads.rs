//! Pins the public API of workloads, sidecars and gateways.

use std::{
    fmt::{Debug, Display},
    net::SocketAddr,
    time::Duration,
};

use axum::{Router, extract::FromRequestParts};
use bytes::Bytes;
use http::{Request, Response};
use meshpact::{model::*, *};
use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};

use super::{Shared, implements, spawnable};

implements!([Shared + Clone] Workload, HttpClient, Channel, Permit);
implements!([Shared] Listener, Registration, Gateway, GatewayBuilder, Sidecar, Admin);
implements!([Shared + Clone + Display + FromRequestParts<()>] Caller);
implements!([Shared + Clone + Eq + std::hash::Hash] Endpoint);
implements!([Shared + Clone + std::error::Error + From<Error>] Refusal);
implements!([Shared + AsyncRead + AsyncWrite + Unpin] InboundStream, OutboundStream);
implements!([Send + Debug + Default + Unpin + http_body::Body<Data = Bytes, Error = Error>] Body);
implements!([From<&'static str> + From<String> + From<Vec<u8>> + From<Bytes>] Body);
implements!([tower_service::Service<Request<String>, Response = Response<Body>, Error = Error>] Channel);
implements!([HttpService] Router);

fn accepting(
    mesh: Mesh,
    sockets: [TcpStream; 3],
    own: TcpListener,
    instance: Instance,
    service: impl HttpService,
) {
    spawnable(async move {
        let (it, [one, two, three]): (Workload, _) = (mesh.workload("api").await?, sockets);
        let _: (&SpiffeId, &Limits, Option<Duration>, Metrics) =
            (it.id(), it.limits(), it.stale_for(), it.metrics());
        let [mut listener, _]: [Listener; 2] = [
            it.listen("host:1").await?,
            it.listen_as(own, instance).await?,
        ];
        let _: (SocketAddr, &InstanceKey) = (listener.local_addr(), listener.instance());
        let [stream, ..]: [InboundStream; 3] = [
            listener.accept().await?,
            it.accept(one).await?,
            it.accept_for_requests(two).await?,
        ];
        let (caller, _): (&Caller, &Permit) = (stream.caller(), stream.permit());
        let registration: Registration = it.register(Instance::new("api", "host:1")?).await?;
        let _: (&InstanceKey, Body) = (
            registration.instance(),
            Body::empty().until_revoked(stream.permit().clone()),
        );
        let _: (
            &ServiceName,
            Option<&PeerName>,
            &ServiceKey,
            &SpiffeId,
            bool,
        ) = (
            caller.name(),
            caller.peer(),
            caller.key(),
            caller.id(),
            caller.is_gateway(),
        );
        let permit: Permit = it.authorize(caller)?;
        let _: (Option<Error>, Error) = (permit.revocation(), permit.revoked().await);
        let decided: Result<Permit, Refusal> = it.authorize_request(caller, &mut Request::new(()));
        let _: (&Error, Response<String>) = (
            decided.as_ref().unwrap_err().error(),
            decided.as_ref().unwrap_err().to_response(),
        );
        let _: [(); 3] = [
            listener.serve_http(service.clone()).await,
            it.serve_http(three, service).await?,
            it.shutdown(Duration::ZERO).await,
        ];
        Ok(())
    });
}

fn calling(it: Workload, socket: TcpStream, endpoint: Endpoint) {
    spawnable(async move {
        let _: Watch<Vec<Endpoint>> = it.resolve("db").await?;
        let _: (&HostPort, Vec<SocketAddr>, Option<&str>) = (
            endpoint.address(),
            endpoint.socket_addrs().await?,
            endpoint.server_name(),
        );
        let _: (u16, Protocol) = (endpoint.weight(), endpoint.protocol());
        let [one, other]: [OutboundStream; 2] = [
            it.connect("db").await?,
            it.connect_over(socket, &endpoint).await?,
        ];
        let _: &SpiffeId = one.server_id();
        let _: Watch<bool> = it.readiness();
        let _: std::io::Result<(u64, u64)> = relay(one, other, it.limits()).await;
        let client: HttpClient = it.http_client();
        let _: Response<Body> = client.get("api", "/").await?;
        let _: Response<Body> = client.request("api", Request::new(String::new())).await?;
        let _: (Channel, Bytes) = (
            client.channel("api"),
            Body::wrap(Body::empty()).bytes(1usize).await?,
        );
        Ok(())
    });
}

fn own_tls(it: &Workload, endpoint: &Endpoint, connection: &CommonState) -> Result<()> {
    use meshpact::rustls_0_23::*;

    let _: [ServerConfig; 2] = [server_config(it)?, server_config_for_requests(it)?];
    let _: (ClientConfig, ServerName<'static>) = client_config(it, endpoint)?;
    let _: [Permit; 2] = [
        server_permit_for_requests(it, &caller(it, connection)?)?,
        client_permit(it, endpoint, connection)?,
    ];
    Ok(())
}

fn proxies(mesh: Mesh, registration: Watch<Option<Service>>, time: Duration) {
    spawnable(async move {
        let it: Gateway = Gateway::builder(&mesh)
            .id("id")
            .wan_address("host:1")
            .bind("host:1")
            .await?;
        let _: (SocketAddr, Watch<bool>, Metrics, ()) = (
            it.local_addr(),
            it.readiness(),
            it.metrics(),
            it.shutdown(time).await,
        );
        let it: Sidecar = Sidecar::start(&mesh, registration).await?;
        let admin: Admin =
            Admin::bind("host:1", it.readiness(), it.metrics(), &Limits::default()).await?;
        let _: (SocketAddr, ()) = (admin.local_addr(), it.shutdown(time).await);
        Ok(())
    });
}
