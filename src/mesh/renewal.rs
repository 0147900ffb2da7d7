//! Keeps a [`Credential`] valid, by renewing it before it expires.

use std::time::{Duration, SystemTime};

use super::issuer::Issuer;
use crate::{
    model::SpiffeId,
    runtime::{
        backoff::Backoff,
        clock,
        error::{ErrorKind, Result, ensure},
        lifecycle::Lifecycle,
        log,
        watch::{Publisher, Watch},
    },
    tls::{
        bundle::TrustBundle,
        credential::Credential,
        provider,
        trust::{Side, Trust},
    },
};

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
    /// `id_under` returns the SPIFFE ID to request under a given trust bundle. It is called again for
    /// each certificate, because restoring a snapshot can change the trust domain.
    pub(crate) async fn maintain(
        issuer: Issuer,
        id_under: impl Fn(&TrustBundle) -> Result<SpiffeId> + Send + Sync + 'static,
        roots: &Watch<TrustBundle>,
        lifecycle: &Lifecycle,
    ) -> Result<Watch<Self>> {
        let mut roots = roots.clone();
        // `wait_for(|_| true)` reads the current roots and marks them as seen, so that only a later
        // change wakes `roots.changed()`.
        let mut roots_at_issue = roots.wait_for(|_| true).await;
        let publisher = Publisher::new(issuer.obtain(&id_under(&roots_at_issue)?, false).await?);
        let current = publisher.watch();
        lifecycle.spawn(async move {
            let renew = async {
                loop {
                    let credential = publisher.watch().get();
                    let mut validity = publisher.watch();
                    tokio::select! {
                        () = credential.wait_until_renewal_due(&roots_at_issue, &mut roots) => {}
                        _ = validity.wait_for(|current| !current.is_valid) => {}
                        () = credential.wait_until_superseded() => {}
                    }
                    roots_at_issue = roots.wait_for(|_| true).await;
                    let id = || id_under(&roots.get());
                    publisher.publish(credential.renew_with_retries(&issuer, id, &publisher).await);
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
        issuer: &Issuer,
        id: impl Fn() -> Result<SpiffeId>,
        publisher: &Publisher<Self>,
    ) -> Self {
        let was_valid = self.is_valid_now();
        let mut backoff = RENEWAL_BACKOFF;
        loop {
            let was_superseded = self.is_superseded.as_ref().is_some_and(|it| *it.get());
            let renewed =
                async { issuer.obtain(&id()?, true).await?.wait_until_valid().await }.await;
            match renewed {
                Ok(renewed) if renewed.key.cert != self.key.cert => return renewed,
                // The issuer had withdrawn this certificate, and hands it out again.
                Ok(renewed) if publisher.watch().get().is_withdrawn => return renewed,
                Err(error) if was_superseded && error.kind() == ErrorKind::Denied => {
                    log::limited!(warn, %error, "the issuer has withdrawn the certificate");
                    publisher.update(|current| {
                        (!current.is_withdrawn).then(|| Self {
                            is_withdrawn: true,
                            is_valid: false,
                            ..current.clone()
                        })
                    });
                }
                _ if !was_valid && !was_superseded && self.is_valid_now() => {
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
            let mut validity = publisher.watch();
            backoff.use_delays_of(validity.get().renewal_backoff());
            tokio::select! {
                () = backoff.wait() => {}
                _ = validity.changed() => {}
                () = self.wait_until_superseded(), if !was_superseded => {}
            }
        }
    }

    /// Waits until the issuer says that it has replaced or withdrawn this certificate. Most issuers
    /// never do.
    async fn wait_until_superseded(&self) {
        match self.is_superseded.clone() {
            Some(mut is_superseded) => _ = is_superseded.wait_for(|it| *it).await,
            None => std::future::pending().await,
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
}
