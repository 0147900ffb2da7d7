//! rustls 0.23 configurations for a program that runs TLS itself, such as your own proxy. They
//! follow certificate renewals and trust changes, so you only need to create them once. Only the
//! TLS versions are fixed at creation.
//!
//! You are responsible for closing the connections that you make with them. Get a [`Permit`] from
//! [`Workload::authorize`], [`server_permit_for_requests`] or [`client_permit`], and close the
//! connection when the permit is revoked.

use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::{CertificateDer, ServerName};

use super::{Workload, authorize::ConnectionPurpose, caller::Caller, outbound};
use crate::{
    dataplane::{routing::endpoint::Endpoint, telemetry::recorder::ConnectionRecorder},
    model::traffic::edge::Observer,
    runtime::{error::Result, watch::Permit},
    tls::{provider, trust::Side},
};

/// Returns a configuration that accepts mesh callers as `workload`. The handshake fails for every
/// caller that [`Workload::accept`] would reject:
///
/// - a caller that the intentions deny;
/// - a caller whose intention has HTTP permissions, and so depends on the request;
/// - the cluster's gateway, which forwards the HTTP requests of peers' services, and names the
///   original caller in each request.
///
/// # Errors
///
/// Fails with `Invalid` if rustls cannot use the TLS settings in the `mesh` config entry.
pub fn server_config(workload: &Workload) -> Result<ServerConfig> {
    server_config_for(workload, ConnectionPurpose::Tcp)
}

/// Like [`server_config`], for a proxy with its own HTTP stack. It also admits the gateway, and
/// callers whose intention depends on the request, so **every request must then pass
/// [`Workload::authorize_request`]**.
///
/// # Errors
///
/// Fails with `Invalid` if rustls cannot use the TLS settings in the `mesh` config entry.
pub fn server_config_for_requests(workload: &Workload) -> Result<ServerConfig> {
    server_config_for(workload, ConnectionPurpose::Http)
}

fn server_config_for(workload: &Workload, purpose: ConnectionPurpose) -> Result<ServerConfig> {
    let view = workload.0.inbound.view.clone();
    let service = workload.0.service.clone();
    let meters = workload.0.meters.clone();
    workload.0.inbound.config_with(move |verified| {
        let caller = Caller::new(verified, &service.partition, None)?;
        // Count only denials here. An admitted connection is counted when the host program takes
        // its permit.
        let record_denial = |error: &_| {
            ConnectionRecorder::new(meters.meter(Observer::Destination, caller.key(), &service))
                .fail(error)
        };
        view.get()
            .admit(&caller, purpose)
            .inspect_err(record_denial)
    })
}

/// Returns the caller of a connection that has finished its handshake with [`server_config`] or
/// [`server_config_for_requests`].
///
/// # Errors
///
/// Fails with `Untrusted` if the connection has no client certificate, or the certificate is not
/// trusted.
pub fn caller(workload: &Workload, connection: &CommonState) -> Result<Caller> {
    Caller::new(
        workload.0.inbound.trust.get().verify(
            proven_chain(connection),
            Side::Client,
            provider::now(),
        )?,
        &workload.0.service.partition,
        None,
    )
}

/// Returns the permit for a connection that carries HTTP. Unlike [`Workload::authorize`], it admits
/// the gateway, and callers whose intention depends on the request, so **every request must then
/// pass [`Workload::authorize_request`]**.
///
/// # Errors
///
/// Fails as [`Workload::authorize`] does.
pub fn server_permit_for_requests(workload: &Workload, caller: &Caller) -> Result<Permit> {
    workload.authorize_host_connection(caller, ConnectionPurpose::Http)
}

/// Returns a configuration that connects to `endpoint` as `workload`, and the server name to
/// connect with. The configuration accepts only the service that the endpoint expects.
///
/// # Errors
///
/// Fails with `Invalid` if rustls cannot use the TLS settings in the `mesh` config entry.
pub fn client_config(
    workload: &Workload,
    endpoint: &Endpoint,
) -> Result<(ClientConfig, ServerName<'static>)> {
    Ok((
        workload.0.outbound.config_for(endpoint)?,
        outbound::server_name(endpoint),
    ))
}

/// Returns the permit for a connection to `endpoint` that has finished its handshake with
/// [`client_config`]. The permit is revoked when the endpoint's certificate is no longer trusted,
/// or the workload has shut down.
///
/// # Errors
///
/// Fails with `Untrusted` if the server is not the service that the endpoint expects, and with
/// `Unavailable` if the workload has stopped.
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
    // Creating the recorder counts the connection. Its bytes do not pass through this library.
    drop(workload.outbound_connection_recorder(endpoint.service.as_deref()));
    outbound.permit(endpoint, server)
}

/// Returns the other side's certificate chain, or an empty chain while the handshake is running.
/// Until the handshake ends, the sender may not have proved that it holds the private key.
fn proven_chain(connection: &CommonState) -> &[CertificateDer<'static>] {
    connection
        .peer_certificates()
        .filter(|_| !connection.is_handshaking())
        .unwrap_or_default()
}
