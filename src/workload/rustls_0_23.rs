//! rustls 0.23 configurations for a proxy that runs TLS itself. They follow renewals and trust changes,
//! so they can be made once. Only the TLS versions are fixed when they are made.
//!
//! A connection made with them is yours to end: take a [`Permit`](crate::Permit) from
//! [`Workload::authorize`] or [`Workload::authorize_request`], and close when it is revoked.

use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::ServerName;

use super::{Caller, Workload, inbound::Purpose, outbound};
use crate::{
    base::error::Result,
    identity::{Side, tls},
    routing::Endpoint,
};

/// Accepts mesh callers as `workload`. A caller that the intentions deny outright fails the handshake;
/// one whose intention depends on the request passes it, and each request must then be authorised.
pub fn server_config(workload: &Workload) -> Result<ServerConfig> {
    let (view, home) = (workload.0.inbound.view.clone(), workload.0.service.partition.clone());
    workload
        .0
        .inbound
        .config_with(move |verified| view.get().admit(&Caller::new(verified, &home)?, Purpose::Requests))
}

/// The caller of a connection whose handshake with [`server_config`] has finished.
pub fn caller(workload: &Workload, connection: &CommonState) -> Result<Caller> {
    // Before that, a chain may have come without the proof that its sender holds the key.
    let chain = connection.peer_certificates().filter(|_| !connection.is_handshaking()).unwrap_or_default();
    Caller::new(
        workload.0.inbound.trust.get().verify(chain, Side::Client, tls::now())?,
        &workload.0.service.partition,
    )
}

/// Connects to `endpoint` as `workload`, and accepts only the service that it is for. The second
/// value is the name to connect with.
pub fn client_config(
    workload: &Workload,
    endpoint: &Endpoint,
) -> Result<(ClientConfig, ServerName<'static>)> {
    Ok((workload.0.outbound.config_for(endpoint)?, outbound::server_name(endpoint)))
}
