//! Obtains a [`Credential`] from an [`Identity`], and renews it before it expires.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::sign::CertifiedKey;
use rustls_pki_types::PrivateKeyDer;

use crate::{
    model::{SpiffeId, TrustDomain},
    parts::identity::{CertificateRequest, Identity},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        log,
        watch::{Publisher, Watch},
    },
    tls::{
        bundle::TrustBundle,
        certificate::{ParsedCertificate, subject_alt_names},
        credential::Credential,
        provider,
        trust::{Side, Trust},
    },
};

const ISSUE_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a certificate's validity is checked against the wall clock, which can jump forwards or
/// backwards at any time.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How far in the future a new certificate's validity may start.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The backoff for renewing a certificate that is still valid. Renewal starts long before the
/// expiry, so long delays are affordable, and they reduce the load on an issuer that is failing.
const RENEWAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// The backoff for renewing while there is no valid certificate. Every new connection fails until
/// an attempt succeeds, so the delay stays short.
const URGENT_RENEWAL_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(3));

/// When the active root changes, certificate holders spread their renewals randomly over this
/// period. The *active root* is the first root in the trust bundle, which new certificates chain
/// to.
pub(crate) const ROTATION_SPREAD: Duration = Duration::from_secs(30);

impl Credential {
    /// Obtains a first certificate, and keeps renewing it for as long as `lifecycle` runs.
    ///
    /// `id_for_domain` returns the SPIFFE ID to request in a given trust domain. It is called again
    /// for each certificate, because restoring a snapshot can change the trust domain.
    pub(crate) async fn maintain(
        identity: Arc<dyn Identity>,
        id_for_domain: impl Fn(&TrustDomain) -> SpiffeId + Send + Sync + 'static,
        roots: &Watch<TrustBundle>,
        lifecycle: &Lifecycle,
    ) -> Result<Watch<Self>> {
        let mut roots = roots.clone();
        // `wait_for(|_| true)` reads the current roots and marks them as seen, so that only a later
        // change wakes `roots.changed()`.
        let mut roots_at_issue = roots.wait_for(|_| true).await;
        let publisher = Publisher::new(
            Self::obtain(
                &*identity,
                &id_for_domain(roots_at_issue.trust_domain()),
                None,
            )
            .await?,
        );
        let current = publisher.watch();
        lifecycle.spawn(async move {
            let renew = async {
                loop {
                    let credential = publisher.watch().get();
                    let mut validity = publisher.watch();
                    tokio::select! {
                        () = credential.wait_until_renewal_due(&roots_at_issue, &mut roots) => {}
                        _ = validity.wait_for(|current| !current.is_valid) => {}
                    }
                    roots_at_issue = roots.wait_for(|_| true).await;
                    let id = || id_for_domain(roots.get().trust_domain());
                    publisher.publish(
                        credential
                            .renew_with_retries(&*identity, id, &publisher)
                            .await,
                    );
                }
            };
            tokio::join!(renew, Self::track_validity(&publisher));
        });
        Ok(current)
    }

    /// Updates `is_valid` as the wall clock moves. Never returns.
    async fn track_validity(publisher: &Publisher<Self>) {
        loop {
            tokio::time::sleep(CLOCK_CHECK_INTERVAL).await;
            publisher.update(|credential| {
                let is_valid = credential.is_valid_now();
                (is_valid != credential.is_valid).then(|| Self {
                    is_valid,
                    ..credential.clone()
                })
            });
        }
    }

    /// Waits until this certificate should be renewed. Normally that is at its scheduled renewal
    /// time. If the active root changes, it is within [`ROTATION_SPREAD`] of the change. If new
    /// roots no longer verify the certificate, this method returns at once.
    async fn wait_until_renewal_due(
        &self,
        roots_at_issue: &TrustBundle,
        roots: &mut Watch<TrustBundle>,
    ) {
        let mut renew_at = self.renewal_time(fastrand::f64());
        loop {
            let new_roots = tokio::select! {
                () = clock::sleep_until(renew_at) => return,
                changed = roots.changed() => changed,
            };
            if Trust::new(&new_roots, &[])
                .verify(&self.key.cert, Side::Server, provider::now())
                .is_err()
            {
                return;
            }
            if new_roots.roots().first() != roots_at_issue.roots().first() {
                renew_at = renew_at.min(clock::now() + ROTATION_SPREAD.mul_f64(fastrand::f64()));
            }
        }
    }

    /// Returns a time between 60% and 90% of the certificate's lifetime, as `jitter` goes from 0 to
    /// 1. The time is at least a second from now, so that renewal can never become a tight loop.
    fn renewal_time(&self, jitter: f64) -> SystemTime {
        let lifetime = self
            .not_after
            .duration_since(self.not_before)
            .unwrap_or_default();
        (self.not_before + lifetime.mul_f64(0.6 + 0.3 * jitter))
            .max(clock::now() + Duration::from_secs(1))
    }

    /// Requests certificates until the issuer returns a new one that is valid now. An agent that
    /// caches certificates may return the old one for a while.
    ///
    /// If this certificate was invalid and becomes valid again because the clock moved, returns
    /// this certificate instead.
    async fn renew_with_retries(
        &self,
        identity: &dyn Identity,
        id: impl Fn() -> SpiffeId,
        publisher: &Publisher<Self>,
    ) -> Self {
        let was_valid = self.is_valid_now();
        let mut backoff = RENEWAL_BACKOFF;
        loop {
            let renewed = async {
                Self::obtain(identity, &id(), Some(self))
                    .await?
                    .wait_until_valid()
                    .await
            }
            .await;
            match renewed {
                Ok(renewed) if renewed.key.cert != self.key.cert => return renewed,
                _ if !was_valid && self.is_valid_now() => {
                    return Self {
                        is_valid: true,
                        ..self.clone()
                    };
                }
                Ok(_) => {}
                Err(error) => {
                    publisher.mark_stale();
                    let from = clock::to_rfc3339(self.not_before);
                    let until = clock::to_rfc3339(self.not_after);
                    log::limited!(
                        warn,
                        %error,
                        "renewal failed; keeping the current certificate, which is valid from \
                         {from} and expires at {until}"
                    );
                }
            }
            backoff.use_delays_of(self.renewal_backoff());
            let mut validity = publisher.watch();
            tokio::select! {
                () = backoff.wait() => {}
                _ = validity.changed() => {}
            }
        }
    }

    /// Waits until this certificate becomes valid, in case the issuer's clock is a little ahead.
    /// Fails if that would take longer than [`MAX_CLOCK_SKEW`].
    async fn wait_until_valid(self) -> Result<Self> {
        let clock_skew = self
            .not_before
            .duration_since(clock::now())
            .unwrap_or_default();
        ensure!(
            clock_skew <= MAX_CLOCK_SKEW,
            Unavailable,
            "the new certificate is not valid before {}; compare the clocks of this machine and the issuer",
            clock::to_rfc3339(self.not_before)
        );
        if !clock_skew.is_zero() {
            tokio::time::sleep(clock_skew).await;
        }
        Ok(Self {
            is_valid: true,
            ..self
        })
    }

    /// Returns the retry delays for this certificate's remaining lifetime. The delays shrink as the
    /// expiry nears, so that the certificate is renewed in time if the issuer recovers shortly
    /// before the expiry.
    fn renewal_backoff(&self) -> Backoff {
        match self.not_after.duration_since(clock::now()) {
            Ok(remaining) if self.is_valid_now() => RENEWAL_BACKOFF.capped_at(remaining / 4),
            _ => URGENT_RENEWAL_BACKOFF,
        }
    }

    /// Requests one certificate for `id` to replace `current`, and checks that the result is usable.
    async fn obtain(
        identity: &dyn Identity,
        id: &SpiffeId,
        current: Option<&Self>,
    ) -> Result<Self> {
        let issuing = clock::with_timeout(ISSUE_TIMEOUT, "issuing the certificate", async {
            let (mut request, generated_key) = signing_request(id)?;
            request.is_renewal = current.is_some();
            let issued = identity.issue(request).await?;
            let leaf = ParsedCertificate::new(
                issued
                    .chain
                    .first()
                    .ok_or_else(|| error!(Invalid, "the chain is empty"))?,
            )?;
            let issued_id = leaf.leaf_id()?;
            let not_before = leaf.not_before();
            let not_after = leaf.not_after();
            ensure!(issued_id == *id, Invalid, "it was issued to {issued_id}");
            ensure!(not_after > clock::now(), Invalid, "it has already expired");
            let private_key = zeroize::Zeroizing::new(issued.key.unwrap_or(generated_key));
            let key =
                CertifiedKey::from_der(issued.chain, private_key.clone_key(), provider::provider());
            let key = key.map_err(|cause| error!(Invalid, "its key cannot be used: {cause}"))?;
            Ok(Self {
                key: Arc::new(key),
                private_key: Arc::new(private_key),
                is_valid: not_before <= clock::now(),
                not_before,
                not_after,
                id: issued_id,
            })
        });
        issuing
            .await
            .context(format_args!("no certificate for {id}"))
    }
}

/// Generates a P-256 key, and returns a signing request for `id` together with that key.
pub(crate) fn signing_request(
    id: &SpiffeId,
) -> Result<(CertificateRequest, PrivateKeyDer<'static>)> {
    let signing_error = |cause| error!(Internal, "cannot make a signing request: {cause}");
    // Name the curve rather than rely on rcgen's default. Envoy, as a client, rejects a server
    // whose key is on any other curve.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(signing_error)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = subject_alt_names(id)?;
    let csr = params.serialize_request(&key).map_err(signing_error)?;
    Ok((CertificateRequest::new(id.clone(), csr.into()), key.into()))
}
