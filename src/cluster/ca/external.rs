//! Supervises an [`ExternalCa`]: checks what goes to it and what comes back, and keeps track of whether
//! it works and of which root it has.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rustls_pki_types::CertificateDer;
use tokio::sync::Notify;

use super::request::{server_id, verify_issued};
use crate::{
    cluster::election::Election,
    mesh::issuer::signing_request,
    model::{Datacenter, Namespace, Partition, Scope, metrics::Encoder},
    parts::{external_ca::ExternalCa, identity::CertificateRequest},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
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
/// How long after a failure every workload has tried again to renew its certificate.
const RENEWAL_RETRY_PERIOD: Duration = Duration::from_secs(90);

type Chain = Vec<CertificateDer<'static>>;

pub(crate) struct SupervisedCa {
    ca: Arc<dyn ExternalCa>,
    datacenter: Datacenter,
    status: Publisher<CaStatus>,
    /// Notified when a request has failed, which brings the next check forward.
    has_failed: Notify,
    /// When a request or a check last failed.
    last_failure: Mutex<Option<SystemTime>>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct CaStatus {
    /// The latest chain under which the CA has passed a test. It is empty until then.
    chain: Chain,
    /// When the checks began to fail, if the last one failed.
    failing_since: Option<SystemTime>,
    /// When the CA first passed a test under the root of `chain`.
    root_since: Option<SystemTime>,
}

impl CaStatus {
    /// Returns the CA's root, unless the CA is failing.
    pub(super) fn working_root(&self) -> Option<&CertificateDer<'static>> {
        self.chain.last().filter(|_| self.failing_since.is_none())
    }
}

impl SupervisedCa {
    pub(super) fn new(ca: Arc<dyn ExternalCa>, datacenter: &Datacenter) -> Self {
        Self {
            ca,
            datacenter: datacenter.clone(),
            status: Publisher::new(CaStatus::default()),
            has_failed: Notify::new(),
            last_failure: Mutex::default(),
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
            *self.last_failure.lock() = Some(clock::now());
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

    /// Keeps the other servers informed of the CA's root. Never returns.
    pub(super) async fn keep_announcing(&self, election: &Election) {
        let mut root = self
            .status()
            .map(|status| status.working_root().map(root_id));
        let mut backoff = Backoff::NEARBY;
        loop {
            let current = Option::clone(&*root.wait_for(|_| true).await);
            if election.announce_external_root(current).await.is_ok() {
                backoff.reset();
                root.changed().await;
            } else {
                backoff.wait().await;
            }
        }
    }

    /// Fails if the CA is failing, or has failed so recently that a workload may still depend on an old root.
    pub(super) fn check_workloads_could_renew(&self) -> Result<()> {
        let since_failure = self.last_failure.lock().map(clock::since);
        let is_working = self.status().get().failing_since.is_none();
        ensure!(
            is_working && since_failure.is_none_or(|age| age >= RENEWAL_RETRY_PERIOD),
            Conflict,
            "the external CA has failed, so some workloads may not have replaced their certificates; try \
             again when it has worked for {} s",
            RENEWAL_RETRY_PERIOD.as_secs()
        );
        Ok(())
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
                let own_root = TrustBundle::new(roots.trust_domain().clone(), vec![root])?
                    .with_id_mapping(roots.id_mapping().clone());
                let service = Scope::new(Partition::default(), None)
                    .service(Namespace::default(), "meshpact-ca-test".parse()?);
                let service_id = roots.id_of(&self.datacenter, &service).ok();
                for id in [server_id(&self.datacenter, roots)]
                    .into_iter()
                    .chain(service_id)
                {
                    // The key is discarded, so nobody can use this certificate.
                    let (request, _key) = signing_request(&id)?;
                    self.sign_and_verify(request, &own_root).await?;
                }
            }
            Ok::<_, Error>(chain)
        };
        match test.await.context("the external CA") {
            Ok(chain) => {
                if before.failing_since.is_some() {
                    tracing::info!("the external CA is available again");
                }
                let is_same_root = chain.last() == before.chain.last();
                self.status.publish(CaStatus {
                    root_since: before
                        .root_since
                        .filter(|_| is_same_root)
                        .or(Some(clock::now())),
                    chain,
                    failing_since: None,
                });
                Ok(())
            }
            Err(error) => {
                *self.last_failure.lock() = Some(clock::now());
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

    /// A CA that works still counts as unavailable if its root is not among `required_roots`.
    pub(super) fn measure(&self, required_roots: Option<&TrustBundle>, out: &mut Encoder) {
        let status = self.status().get();
        let is_untrusted = required_roots
            .zip(status.working_root())
            .is_some_and(|(trusted, root)| !trusted.roots().contains(root));
        let untrusted_since = status.root_since.filter(|_| is_untrusted);
        let failing_for = status.failing_since.or(untrusted_since).map(clock::since);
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
