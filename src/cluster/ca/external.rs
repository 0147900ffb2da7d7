//! Supervises an [`ExternalCa`]: checks what goes to it and what comes back, and keeps track of whether
//! it works and of which root it has.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustls_pki_types::CertificateDer;
use tokio::sync::Notify;

use super::request::{server_id, verify_issued};
use crate::{
    mesh::issuer::signing_request,
    model::{Datacenter, metrics::Encoder},
    parts::{external_ca::ExternalCa, identity::CertificateRequest},
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, ResultExt, error},
        expiry::Expiry,
        watch::{Publisher, Watch},
    },
    tls::{
        bundle::{TrustBundle, root_id},
        certificate::{self, ParsedCertificate},
    },
};

const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The least time between two checks, however many requests fail.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How far in the future a leaf may start, because the CA's clock is ahead. Its holder waits for that.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

type Chain = Vec<CertificateDer<'static>>;

pub(crate) struct SupervisedCa {
    ca: Arc<dyn ExternalCa>,
    datacenter: Datacenter,
    status: Publisher<CaStatus>,
    /// Notified when a request has failed, which brings the next check forward.
    has_failed: Notify,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct CaStatus {
    /// The latest chain under which the CA has passed a test. It is empty until then.
    chain: Chain,
    /// When the checks began to fail, if the last one failed.
    pub(super) failing_since: Option<SystemTime>,
}

impl CaStatus {
    pub(super) fn root(&self) -> Option<&CertificateDer<'static>> {
        self.chain.last()
    }
}

impl SupervisedCa {
    pub(super) fn new(ca: Arc<dyn ExternalCa>, datacenter: &Datacenter) -> Self {
        Self {
            ca,
            datacenter: datacenter.clone(),
            status: Publisher::new(CaStatus::default()),
            has_failed: Notify::new(),
        }
    }

    pub(super) fn status(&self) -> Watch<CaStatus> {
        self.status.watch()
    }

    /// Returns the CA's chain, and the root at its end.
    pub(super) async fn fetch_chain(&self) -> Result<(Chain, CertificateDer<'static>)> {
        let chain = clock::with_timeout(CALL_TIMEOUT, "reading its chain", self.ca.chain()).await?;
        let root = chain.last().cloned();
        Ok((
            chain,
            root.ok_or_else(|| error!(Invalid, "its chain is empty"))?,
        ))
    }

    /// Has `request` signed, and returns the leaf with its intermediates. The leaf must chain to `roots`.
    pub(super) async fn sign(
        &self,
        request: CertificateRequest,
        roots: &TrustBundle,
    ) -> Result<Chain> {
        certificate::verify_request_for_copying(&request.csr, &request.id).at("CSR")?;
        let signing = self.sign_and_verify(request, roots).await;
        signing.map_err(|error| {
            self.has_failed.notify_one();
            // The fault is not the client's, which should try again. A client that was told `Denied` would
            // take that for a refusal of its ACL token.
            error
                .with_kind(ErrorKind::Unavailable)
                .context("the external CA")
        })
    }

    /// Checks the CA regularly, and soon after each failed request. Never returns.
    pub(super) async fn keep_checking(&self, roots: Watch<TrustBundle>) {
        loop {
            tokio::time::sleep(MIN_CHECK_INTERVAL).await;
            let rest = CHECK_INTERVAL - MIN_CHECK_INTERVAL;
            let has_failed = tokio::time::timeout(rest, self.has_failed.notified())
                .await
                .is_ok();
            _ = self.check(&roots.get(), has_failed).await;
        }
    }

    /// Finds out whether the CA works for the cluster whose bundle is `roots`, and publishes the result.
    ///
    /// A CA keeps a record of each certificate, so it is asked to sign one only if there is a doubt: if its
    /// chain is new, if the last check failed, or if `must_sign` is set.
    pub(super) async fn check(&self, roots: &TrustBundle, must_sign: bool) -> Result<()> {
        let before = self.status().get();
        let test = async {
            let (chain, root) = self.fetch_chain().await?;
            if must_sign || before.failing_since.is_some() || chain != before.chain {
                let own_root = TrustBundle::new(roots.trust_domain().clone(), vec![root])?;
                // The key is discarded, so nobody can use this certificate.
                let (request, _key) = signing_request(&server_id(&self.datacenter, roots))?;
                self.sign_and_verify(request, &own_root).await?;
            }
            Ok::<_, Error>(chain)
        };
        match test.await.context("the external CA") {
            Ok(chain) => {
                if before.failing_since.is_some() {
                    tracing::info!("the external CA is available again");
                }
                self.status.publish(CaStatus {
                    chain,
                    failing_since: None,
                });
                Ok(())
            }
            Err(error) => {
                if before.failing_since.is_none() {
                    tracing::warn!(%error, "cannot issue certificates; those in use keep working");
                    self.status.publish(CaStatus {
                        failing_since: Some(clock::now()),
                        ..CaStatus::clone(&before)
                    });
                }
                Err(error)
            }
        }
    }

    pub(crate) fn measure(&self, out: &mut Encoder) {
        let failing_for = self.status().get().failing_since.map(clock::since);
        out.gauge("ca_available", "Whether this server's external CA works.")
            .sample(failing_for.is_none());
        out.gauge(
            "ca_unavailable_seconds",
            "How long this server's external CA has not worked.",
        )
        .sample(failing_for.unwrap_or_default());
    }

    /// Returns the expiry of each certificate in the CA's chain, except the root.
    pub(crate) fn intermediate_expiries(&self) -> Vec<Expiry> {
        let status = self.status().get();
        let expiry = |der| {
            Some(Expiry::new(
                root_id(der),
                ParsedCertificate::new(der).ok()?.not_after(),
            ))
        };
        status
            .chain
            .iter()
            .rev()
            .skip(1)
            .filter_map(expiry)
            .collect()
    }

    async fn sign_and_verify(
        &self,
        request: CertificateRequest,
        roots: &TrustBundle,
    ) -> Result<Chain> {
        let id = request.id.clone();
        let mut chain = clock::with_timeout(CALL_TIMEOUT, "signing", self.ca.sign(request)).await?;
        // A verifier has the root already, and may know it only through a bridge.
        chain.retain(|certificate| !roots.roots().contains(certificate));
        let leaf = chain
            .first()
            .ok_or_else(|| error!(Invalid, "it returned no certificate"))?;
        let leaf = ParsedCertificate::new(leaf)?;
        leaf.check_names(&id)
            .context("the certificate that it signed")?;
        let start = leaf.not_before().min(clock::now() + MAX_CLOCK_SKEW);
        verify_issued(&chain, roots, start.max(clock::now()))
            .map_err(|error| error.with_kind(ErrorKind::Invalid))
            .context("the certificate that it signed is not trusted")?;
        Ok(chain)
    }
}
