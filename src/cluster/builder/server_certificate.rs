//! Obtains the certificate of a server's peering port.

use std::time::Duration;

use crate::{
    cluster::ca::request::server_id,
    mesh::Mesh,
    runtime::{
        backoff::Backoff,
        error::{Error, Result},
        lifecycle::Lifecycle,
        watch::{Publisher, Watch},
    },
    tls::{bundle::TrustBundle, credential::Credential},
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));

/// Obtains the server's certificate, and keeps renewing it.
///
/// If the first attempt fails with an error that `is_tolerated`, the server starts without a certificate
/// and keeps trying. Until then it can dial its peers, but they cannot dial it.
pub(super) async fn maintain(
    mesh: &Mesh,
    roots: &Watch<TrustBundle>,
    lifecycle: &Lifecycle,
    is_tolerated: impl Fn(&Error) -> bool,
) -> Result<Watch<Option<Credential>>> {
    let issuer = mesh.issuer();
    let datacenter = mesh.datacenter().clone();
    let roots = roots.clone();
    let renewals = lifecycle.clone();
    let attempt = move || {
        let issuer = issuer.clone();
        let datacenter = datacenter.clone();
        let roots = roots.clone();
        let renewals = renewals.clone();
        let id = move |roots: &TrustBundle| Ok(server_id(&datacenter, roots));
        async move { Credential::maintain(issuer, id, &roots, &renewals).await }
    };
    match attempt().await {
        Ok(credential) => return Ok(credential.map(|it| Some(it.clone()))),
        Err(error) if !is_tolerated(&error) => return Err(error),
        Err(error) => {
            tracing::warn!(%error, "peers cannot dial this server until it has a certificate")
        }
    }
    let publisher = Publisher::new(None);
    let watch = publisher.watch();
    lifecycle.spawn(async move {
        let mut backoff = BACKOFF;
        let mut credential = loop {
            backoff.wait().await;
            if let Ok(credential) = attempt().await {
                break credential;
            }
        };
        tracing::info!("this server has a certificate for its peering port now");
        let mut current = credential.get();
        loop {
            publisher.publish(Some(Credential::clone(&current)));
            current = credential.changed().await;
        }
    });
    Ok(watch)
}
