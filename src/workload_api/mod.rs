//! [`WorkloadApi`], an [`Identity`] that a SPIFFE Workload API supplies.
//!
//! `endpoint` opens the stream on which the API pushes its updates, and `svids` parses each update. An
//! *SVID* is the SPIFFE specification's word for a certificate with its key.

mod endpoint;
pub(crate) mod svids;

use std::{fmt, sync::Arc, time::Duration};

use self::{
    endpoint::{Endpoint, Updates},
    svids::Svids,
};
use crate::{
    model::IdMapping,
    parts::identity::{CertificateRequest, Identity, IssuedCertificate},
    runtime::{
        BoxFuture,
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        log, ready,
        watch::{Publisher, Watch},
    },
    tls::bundle::TrustBundle,
};

/// Generated from `proto/workload_api.proto` by the test `generated_code`.
#[allow(clippy::all, clippy::missing_errors_doc, dead_code, unreachable_pub)]
mod pb {
    include!("generated.rs");
}

const ENDPOINT_VARIABLE: &str = "SPIFFE_ENDPOINT_SOCKET";
/// How long a new stream may take to deliver its first update. The API first has to attest the caller.
const FIRST_UPDATE_TIMEOUT: Duration = Duration::from_secs(30);

/// An [`Identity`] whose certificates, keys and roots come from a SPIFFE Workload API, such as a SPIRE
/// agent's. Workloads use each certificate and each root as soon as the API pushes it.
///
/// A workload can have any of the identities that the API gives this process. While the API is away,
/// workloads keep what they have. If the API withdraws an identity, its workload turns unready, and opens
/// and accepts no more connections.
///
/// Only the roots of the process's own trust domain are used. To trust another domain, peer with it.
///
/// ```no_run
/// # async fn run(remote: meshpact::Mesh) -> meshpact::Result<()> {
/// use meshpact::{Target, parts::WorkloadApi};
///
/// let mesh = remote.to_builder().identity(WorkloadApi::from_env().await?).build()?;
/// // This workload is spiffe://<trust domain>/ns/shop/sa/web.
/// let web = mesh.workload(Target::from("web").namespace("shop")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct WorkloadApi {
    svids: Watch<Svids>,
    _tasks: Arc<StopOnDrop>,
}

/// Settings for a [`WorkloadApi`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkloadApiBuilder {
    address: String,
    id_mapping: IdMapping,
}

impl WorkloadApi {
    /// Starts building a client of the API at `address`: `unix:///path`, a socket's plain path, or
    /// `tcp://IP:PORT` on loopback.
    pub fn builder(address: &str) -> WorkloadApiBuilder {
        WorkloadApiBuilder {
            address: address.into(),
            id_mapping: IdMapping::kubernetes(),
        }
    }

    /// Connects, with the default settings, to the address in the variable `SPIFFE_ENDPOINT_SOCKET`.
    ///
    /// # Errors
    ///
    /// Fails as [`WorkloadApiBuilder::connect`] does, and with `Invalid` if the variable is not set.
    pub async fn from_env() -> Result<Self> {
        let address = std::env::var(ENDPOINT_VARIABLE);
        let address = address.map_err(|cause| error!(Invalid, "{ENDPOINT_VARIABLE}: {cause}"))?;
        Self::builder(&address).connect().await
    }
}

impl WorkloadApiBuilder {
    /// Sets the mapping between services and the API's IDs. The default is [`IdMapping::kubernetes`].
    /// Every process of the cluster must have the same mapping.
    pub fn id_mapping(self, id_mapping: IdMapping) -> Self {
        Self { id_mapping, ..self }
    }

    /// Connects, and waits for the first identities.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the address or the API's answer is malformed, `Denied` if the API has no
    /// identity for this process, and `Unavailable` if the API cannot be reached.
    pub async fn connect(self) -> Result<WorkloadApi> {
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let client = Client {
            endpoint: self.address.parse()?,
            id_mapping: self.id_mapping,
            lifecycle: lifecycle.clone(),
        };
        let (updates, svids) = client.subscribe().await?;
        let publisher = Publisher::new(svids);
        let svids = publisher.watch();
        lifecycle.spawn(client.follow(updates, publisher));
        Ok(WorkloadApi {
            svids,
            _tasks: Arc::new(stop_on_drop),
        })
    }
}

struct Client {
    endpoint: Endpoint,
    id_mapping: IdMapping,
    lifecycle: Lifecycle,
}

impl Client {
    /// Opens a stream, and returns it with its first update.
    async fn subscribe(&self) -> Result<(Updates, Svids)> {
        let opening = clock::with_timeout(FIRST_UPDATE_TIMEOUT, "the first update", async {
            let mut updates = self.endpoint.subscribe(&self.lifecycle).await?;
            let svids = Svids::parse(updates.next().await?, &self.id_mapping)?;
            Ok((updates, svids))
        });
        let opened = opening.await.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        });
        opened.context(format_args!("the Workload API at {}", self.endpoint))
    }

    /// Publishes each update, and opens a new stream whenever one ends.
    async fn follow(self, mut updates: Updates, publisher: Publisher<Svids>) {
        loop {
            match updates.next().await {
                Ok(update) => match Svids::parse(update, &self.id_mapping) {
                    Ok(svids) => publisher.publish(svids),
                    Err(error) => record_failure(&publisher, &error),
                },
                // The stream ends first when the last `WorkloadApi` is dropped.
                Err(_) if *self.lifecycle.phase().get() == Phase::Stopped => return,
                Err(error) => {
                    record_failure(&publisher, &error);
                    updates = self.resubscribe(&publisher).await;
                }
            }
        }
    }

    async fn resubscribe(&self, publisher: &Publisher<Svids>) -> Updates {
        let mut backoff = Backoff::NEARBY;
        loop {
            backoff.wait().await;
            match self.subscribe().await {
                Ok((updates, svids)) => {
                    publisher.publish(svids);
                    return updates;
                }
                Err(error) => record_failure(publisher, &error),
            }
        }
    }
}

/// Drops the identities if the API says that this process has none. Keeps them after any other failure.
fn record_failure(publisher: &Publisher<Svids>, error: &Error) {
    log::limited!(warn, %error, "no update from the Workload API");
    if error.kind() == ErrorKind::Denied {
        publisher.publish(publisher.watch().get().withdrawn());
    } else {
        publisher.mark_stale();
    }
}

impl WorkloadApi {
    fn current_certificate(&self, request: CertificateRequest) -> Result<IssuedCertificate> {
        ensure!(
            !request.is_for_client,
            Unsupported,
            "this server issues no certificates; each process must get its own from the Workload API"
        );
        let id = request.id;
        let svid = self.svids.get().get(&id)?.clone();
        let issued = IssuedCertificate::new(svid.chain.clone()).with_key(svid.key.clone_key());
        let is_superseded = self
            .svids
            .map(move |svids| svids.get(&id).ok() != Some(&svid));
        Ok(issued.superseded_when(is_superseded))
    }
}

impl Identity for WorkloadApi {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        ready(Ok(self.svids.map(|svids| svids.roots.clone())))
    }

    /// Returns the API's current certificate for `request.id`, with its key. The CSR is not used.
    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        ready(self.current_certificate(request))
    }
}

impl fmt::Debug for WorkloadApi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadApi")
            .field("roots", &self.svids.get().roots)
            .finish_non_exhaustive()
    }
}
