//! Decides which certificate requests a cluster's CA may sign, and checks what it has signed.

use std::time::SystemTime;

use rustls_pki_types::{CertificateDer, UnixTime};

use crate::{
    model::{Datacenter, Partition, SpiffeId, spiffe::Principal},
    runtime::error::{Error, ErrorKind, Result, ensure, error},
    tls::{
        bundle::TrustBundle,
        trust::{Side, Trust},
    },
};

/// Fails unless `id` identifies something in the cluster `datacenter`, whose bundle is `roots`.
pub(super) fn check_id(id: &SpiffeId, datacenter: &Datacenter, roots: &TrustBundle) -> Result<()> {
    let is_in_datacenter = id.ordinary_path().is_some() || id.datacenter() == datacenter;
    ensure!(
        is_in_datacenter && id.trust_domain() == roots.trust_domain(),
        Denied,
        "{id} is not in the datacenter {datacenter} of {}",
        roots.trust_domain()
    );
    let id = roots.id_mapping().resolve(id);
    let id = id.map_err(|error| error.with_kind(ErrorKind::Denied))?;
    id.service().map_or(Ok(()), |name| name.check_mesh_name())
}

/// Returns the ID of the servers of the cluster `datacenter`.
pub(crate) fn server_id(datacenter: &Datacenter, roots: &TrustBundle) -> SpiffeId {
    let partition = Partition::default();
    SpiffeId::new(
        roots.trust_domain(),
        &partition,
        datacenter,
        Principal::Server,
    )
}

/// Checks that a client and a server can both prove their identity with `chain`, under `roots`, at
/// the given `time`.
pub(super) fn verify_issued(
    chain: &[CertificateDer<'_>],
    roots: &TrustBundle,
    time: SystemTime,
) -> Result<()> {
    let since_epoch = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    let trust = Trust::new(roots, &[]);
    for side in [Side::Client, Side::Server] {
        let verified = trust.verify(chain, side, UnixTime::since_unix_epoch(since_epoch));
        verified.map_err(explain)?;
    }
    Ok(())
}

/// Rewords the faults that a company's CA certificates often have.
fn explain(error: Error) -> Error {
    let fault = match error.find_source() {
        Some(webpki::Error::RequiredEkuNotFoundContext(_)) => {
            "an extended key usage that does not allow both serverAuth and clientAuth"
        }
        Some(webpki::Error::NameConstraintViolation) => {
            "a name constraint on URIs, or one that forbids the DNS name server.DATACENTER.peering.TRUST_DOMAIN"
        }
        Some(webpki::Error::UnsupportedCriticalExtension) => {
            "a critical extension that is not supported, such as certificatePolicies"
        }
        _ => return error,
    };
    error!(Invalid, "a certificate in the chain has {fault}")
}
