//! rustls 0.23 configurations for a proxy that runs TLS itself. They follow renewals and trust changes,
//! so they can be made once. Only the TLS versions are fixed when they are made.
//!
//! A connection made with them is yours to end: take a [`Permit`] from [`Workload::authorize`],
//! [`server_permit_for_requests`] or [`client_permit`], and close when it is revoked.

use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::{CertificateDer, ServerName};

use super::{Workload, authorize::ConnectionPurpose, caller::Caller, outbound};
use crate::{
    dataplane::{routing::endpoint::Endpoint, telemetry::recorder::ConnectionRecorder},
    model::traffic::edge::Observer,
    runtime::{error::Result, watch::Permit},
    tls::{provider, trust::Side},
};

/// Accepts mesh callers as `workload`. Whoever [`Workload::accept`] would turn away fails the handshake:
/// a caller that is denied, one whose intention depends on the request, and the gateway.
pub fn server_config(workload: &Workload) -> Result<ServerConfig> {
    server_config_for(workload, ConnectionPurpose::Tcp)
}

/// [`server_config`] for a proxy with its own HTTP stack. It also admits a caller whose intention depends on
/// the request, and the gateway, so **every request must then pass [`Workload::authorize_request`]**.
pub fn server_config_for_requests(workload: &Workload) -> Result<ServerConfig> {
    server_config_for(workload, ConnectionPurpose::Http)
}

fn server_config_for(workload: &Workload, purpose: ConnectionPurpose) -> Result<ServerConfig> {
    let view = workload.0.inbound.view.clone();
    let service = workload.0.service.clone();
    let meters = workload.0.meters.clone();
    workload.0.inbound.config_with(move |verified| {
        let caller = Caller::new(verified, &service.partition)?;
        // One that is let in is counted when its permit is taken.
        let record_denial = |error: &_| {
            ConnectionRecorder::new(meters.meter(Observer::Destination, caller.key(), &service))
                .fail(error)
        };
        view.get()
            .admit(&caller, purpose)
            .inspect_err(record_denial)
    })
}

/// The caller of a connection whose handshake with either server configuration has finished.
pub fn caller(workload: &Workload, connection: &CommonState) -> Result<Caller> {
    Caller::new(
        workload.0.inbound.trust.get().verify(
            proven_chain(connection),
            Side::Client,
            provider::now(),
        )?,
        &workload.0.service.partition,
    )
}

/// The permit for a connection that carries HTTP. Unlike [`Workload::authorize`] it admits a caller
/// whose intention depends on the request, and the gateway, so **every request must then pass
/// [`Workload::authorize_request`]**.
pub fn server_permit_for_requests(workload: &Workload, caller: &Caller) -> Result<Permit> {
    workload.permit_or_record_denial(
        caller,
        ConnectionPurpose::Http,
        &mut workload.inbound_connection_recorder(caller),
    )
}

/// Connects to `endpoint` as `workload`, and accepts only the service that it is for. The second
/// value is the name to connect with.
pub fn client_config(
    workload: &Workload,
    endpoint: &Endpoint,
) -> Result<(ClientConfig, ServerName<'static>)> {
    Ok((
        workload.0.outbound.config_for(endpoint)?,
        outbound::server_name(endpoint),
    ))
}

/// The permit for a connection to `endpoint` whose handshake with [`client_config`] has finished. It is
/// revoked when the server is no longer trusted, or the workload has shut down.
pub fn client_permit(
    workload: &Workload,
    endpoint: &Endpoint,
    connection: &CommonState,
) -> Result<Permit> {
    let outbound = &workload.0.outbound;
    let server =
        outbound
            .trust
            .get()
            .verify(proven_chain(connection), Side::Server, provider::now())?;
    drop(workload.outbound_connection_recorder(endpoint.service.as_deref()));
    outbound.permit(endpoint, server)
}

/// Until the handshake ends, a chain may have come without the proof that its sender holds the key.
fn proven_chain(connection: &CommonState) -> &[CertificateDer<'static>] {
    connection
        .peer_certificates()
        .filter(|_| !connection.is_handshaking())
        .unwrap_or_default()
}
