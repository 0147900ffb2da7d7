//! A key with its certificate, renewed in the background.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::sign::CertifiedKey;
use rustls_pki_types::PrivateKeyDer;

use super::{
    CertificateRequest, Identity, Side, Trust, TrustBundle, authority::names_of, certificate::Parsed, tls,
};
use crate::{
    base::{
        clock,
        error::{Result, ResultExt, ensure, error},
        expiry::Expiry,
        lifecycle::Lifecycle,
        watch::{Publisher, Watch},
    },
    model::{SpiffeId, TrustDomain},
    telemetry::{Certificate, Expiring},
};

const ISSUE_TIMEOUT: Duration = Duration::from_secs(30);
/// After the signing root changes, holders spread their requests over this long.
pub(super) const ROTATION_SPREAD: Duration = Duration::from_secs(30);

pub(crate) struct Credential {
    pub(crate) key: Arc<CertifiedKey>,
    /// Consul's API hands the key out.
    #[cfg(feature = "server")]
    pub(crate) private_key: zeroize::Zeroizing<PrivateKeyDer<'static>>,
    not_before: SystemTime,
    not_after: SystemTime,
    id: SpiffeId,
}

impl Credential {
    /// Gets a first certificate, and keeps it current while `lifecycle` runs. `id_in` is asked each time,
    /// since a restore can change the trust domain.
    pub(crate) async fn maintain(
        identity: Arc<dyn Identity>,
        id_in: impl Fn(&TrustDomain) -> SpiffeId + Send + Sync + 'static,
        roots: &Watch<TrustBundle>,
        lifecycle: &Lifecycle,
    ) -> Result<Watch<Self>> {
        let mut roots = roots.clone();
        let mut issued_under = roots.wait_for(|_| true).await;
        let publisher = Publisher::new(Self::obtain(&*identity, &id_in(issued_under.trust_domain())).await?);
        let current = publisher.watch();
        lifecycle.spawn(async move {
            loop {
                let held = publisher.watch().get();
                held.until_due(&issued_under, &mut roots).await;
                issued_under = roots.wait_for(|_| true).await;
                let id = || id_in(roots.get().trust_domain());
                publisher.publish(held.replace(&*identity, id, &publisher).await);
            }
        });
        Ok(current)
    }

    pub(crate) fn expiry(&self) -> Expiring {
        Expiring::new(Certificate::Leaf, Expiry::new(self.id.to_string(), self.not_after))
    }

    async fn until_due(&self, issued_under: &TrustBundle, roots: &mut Watch<TrustBundle>) {
        let mut due = self.renewal_time(fastrand::f64());
        loop {
            let now = tokio::select! {
                () = clock::sleep_until(due) => return,
                now = roots.changed() => now,
            };
            if Trust::new(&now, &[]).verify(&self.key.cert, Side::Server, tls::now()).is_err() {
                return;
            }
            if now.roots().first() != issued_under.roots().first() {
                due = due.min(clock::now() + ROTATION_SPREAD.mul_f64(fastrand::f64()));
            }
        }
    }

    /// Between 60% and 90% of the lifetime, as `luck` runs from 0 to 1, and never in a tight loop.
    fn renewal_time(&self, luck: f64) -> SystemTime {
        let lifetime = self.not_after.duration_since(self.not_before).unwrap_or_default();
        (self.not_before + lifetime.mul_f64(0.6 + 0.3 * luck)).max(clock::now() + Duration::from_secs(1))
    }

    /// Asks until there is a new certificate. An agent that caches may return the old one for a while.
    async fn replace(
        &self,
        identity: &dyn Identity,
        id: impl Fn() -> SpiffeId,
        publisher: &Publisher<Self>,
    ) -> Self {
        let mut attempts = 0;
        loop {
            match Self::obtain(identity, &id()).await {
                Ok(renewed) if renewed != *self => return renewed,
                Ok(_) => {}
                Err(error) => {
                    publisher.mark_stale();
                    let expiry = clock::to_rfc3339(self.not_after);
                    tracing::warn!(%error, "keeping the current certificate, which expires at {expiry}");
                }
            }
            attempts += 1;
            tokio::time::sleep(clock::backoff(Duration::from_secs(1), Duration::from_secs(60), attempts))
                .await;
        }
    }

    async fn obtain(identity: &dyn Identity, id: &SpiffeId) -> Result<Self> {
        let obtained = clock::within(ISSUE_TIMEOUT, "issuing", async {
            let (request, own_key) = signing_request(id)?;
            let issued = identity.issue(request).await?;
            let leaf =
                Parsed::new(issued.chain.first().ok_or_else(|| error!(Invalid, "the chain is empty"))?)?;
            let (holder, not_before, not_after) = (leaf.leaf_id()?, leaf.not_before(), leaf.not_after());
            ensure!(holder == *id, Invalid, "it was issued to {holder}");
            ensure!(not_after > clock::now(), Invalid, "it has already expired");
            let private_key = zeroize::Zeroizing::new(issued.key.unwrap_or(own_key));
            let key = CertifiedKey::from_der(issued.chain, private_key.clone_key(), tls::provider());
            let key = key.map_err(|cause| error!(Invalid, "its key cannot be used: {cause}"))?;
            Ok(Self {
                key: Arc::new(key),
                #[cfg(feature = "server")]
                private_key,
                not_before,
                not_after,
                id: holder,
            })
        });
        obtained.await.context(format_args!("no certificate for {id}"))
    }
}

/// A new P-256 key, and a request that claims `id` with it.
pub(crate) fn signing_request(id: &SpiffeId) -> Result<(CertificateRequest, PrivateKeyDer<'static>)> {
    let failed = |cause| error!(Internal, "cannot make a signing request: {cause}");
    // Not rcgen's default: as a client, Envoy refuses a server whose key is on any other curve.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(failed)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = names_of(id)?;
    let csr = params.serialize_request(&key).map_err(failed)?;
    Ok((CertificateRequest::new(id.clone(), csr.into()), key.into()))
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("not_after", &self.not_after).finish_non_exhaustive()
    }
}
