//! Decides which certificate requests a cluster's CA may sign, and checks what it has signed.

use std::time::SystemTime;

use rustls_pki_types::{CertificateDer, UnixTime};

use crate::{
    model::{Datacenter, Partition, SpiffeId, spiffe::Principal},
    runtime::error::{ErrorKind, Result, ensure},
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
        trust.verify(chain, side, UnixTime::since_unix_epoch(since_epoch))?;
    }
    Ok(())
}
