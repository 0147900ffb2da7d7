//! One service identity: it connects and accepts with mTLS, and enforces intentions.

mod caller;
mod http;
mod inbound;
mod listener;
mod outbound;
#[cfg(feature = "rustls_0_23")]
pub mod rustls_0_23;
mod stream;
mod upstream;

use std::{fmt, sync::Arc, time::Duration};

pub use self::{
    caller::Caller,
    http::{Body, HttpClient, HttpService},
    listener::Listener,
    stream::{InboundStream, OutboundStream},
};
use self::{inbound::Inbound, outbound::Outbound};
use crate::{
    base::{
        error::{Result, ResultExt},
        lifecycle::{Busy, Lifecycle, Owner, Phase},
        limits::Limits,
        watch::Watch,
    },
    identity::{Credential, PeerBundle, TrustBundle},
    mesh::Mesh,
    model::{ConfigKey, ServiceKey, SpiffeId, config::mesh::MeshConfig, target::Target},
};

/// One service identity in a mesh. From [`Mesh::workload`].
///
/// Its certificate renews by itself. Clones are cheap; dropping the last of them, and of its listeners
/// and streams, ends its tasks.
///
/// | To | With our sockets | With your own |
/// |---|---|---|
/// | accept | [`listen`](Self::listen) | [`accept`](Self::accept), [`serve_http`](Self::serve_http), [`authorize`](Self::authorize) |
/// | connect | [`connect`](Self::connect), [`http_client`](Self::http_client) | [`resolve`](Self::resolve), [`connect_over`](Self::connect_over) |
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// let cluster = meshpact::Cluster::builder("east").start().await?;
/// cluster.intentions().allow("web", "db").await?;
///
/// let mut listener = cluster.workload("db").await?.listen("127.0.0.1:0").await?;
/// tokio::spawn(async move {
///     while let Ok(mut stream) = listener.accept().await {
///         let greeting = format!("hello, {}", stream.caller());
///         _ = stream.write_all(greeting.as_bytes()).await;
///     }
/// });
///
/// let mut reply = String::new();
/// cluster.workload("web").await?.connect("db").await?.read_to_string(&mut reply).await?;
/// assert_eq!(reply, "hello, web");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Workload(Arc<Inner>);

struct Inner {
    mesh: Mesh,
    service: ServiceKey,
    id: SpiffeId,
    lifecycle: Lifecycle,
    /// Whether the cluster's trust domain is still the one in `id`.
    belongs: Watch<bool>,
    inbound: Inbound,
    outbound: Outbound,
    _owner: Owner,
}

/// What both directions are compiled from.
struct Sources {
    phase: Watch<Phase>,
    roots: Watch<TrustBundle>,
    bundles: Watch<Vec<PeerBundle>>,
    settings: Watch<Option<MeshConfig>>,
    credential: Watch<Credential>,
}

/// Work in progress: it keeps the workload running, and holds up a drain.
struct Hold {
    _workload: Workload,
    _busy: Busy,
}

impl Mesh {
    /// Becomes `service`: gets it a certificate, and loads the intentions that protect it.
    pub async fn workload(&self, service: impl Into<Target>) -> Result<Workload> {
        let (parts, service) = (&self.parts, self.local_key(&service.into())?);
        service.name.check_mesh().at("Name")?;
        let (lifecycle, owner) = Lifecycle::new(Some(&parts.lifecycle));
        lifecycle.phase().get().before(Phase::Draining)?;
        let roots = parts.identity.roots().await?;
        let id = SpiffeId::for_service(roots.get().trust_domain(), &parts.datacenter, &service);
        let settings = parts.config.entry(ConfigKey::mesh(&parts.partition)?).await?;
        let sources = Sources {
            phase: lifecycle.phase().clone(),
            bundles: self.peerings().bundles().await?,
            settings: settings.map(|entry| entry.as_ref()?.as_mesh().cloned()),
            credential: Credential::maintain(parts.identity.clone(), id.clone(), &roots, &lifecycle).await?,
            roots,
        };
        let joined = id.trust_domain().clone();
        let belongs = sources.roots.map(move |roots| {
            let domain = roots.trust_domain();
            if *domain != joined {
                tracing::error!(
                    "the cluster {joined} has been replaced by {domain}; restart this workload to join it"
                );
            }
            *domain == joined
        });
        let inbound = Inbound::new(self, &service, &sources).await?;
        let outbound = Outbound::new(&sources, &lifecycle);
        Ok(Workload(Arc::new(Inner {
            mesh: self.clone(),
            service,
            id,
            lifecycle,
            belongs,
            inbound,
            outbound,
            _owner: owner,
        })))
    }
}

impl Workload {
    /// The identity in its certificate.
    pub fn id(&self) -> &SpiffeId {
        &self.0.id
    }

    /// The limits that it runs under.
    pub fn limits(&self) -> &Limits {
        &self.0.mesh.parts.limits
    }

    /// How long its intentions, roots or certificate have gone without word from their source, or
    /// `None` while they are current. Meanwhile it goes on with what it last knew.
    pub fn stale_for(&self) -> Option<Duration> {
        self.0.inbound.stale_for()
    }

    /// Deregisters and closes its listeners, lets open connections finish for up to `deadline`, and
    /// then closes the rest. HTTP callers are told to go elsewhere first.
    pub async fn shutdown(&self, deadline: Duration) {
        self.0.lifecycle.shutdown(deadline).await;
    }

    /// Whether it is running, in the cluster that it joined. The watch reports its view's age too.
    pub(crate) fn readiness(&self) -> Watch<bool> {
        self.0.inbound.view.combine(&self.0.belongs, |view, belongs| view.phase == Phase::Running && *belongs)
    }

    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.0.lifecycle
    }

    fn hold(&self) -> Hold {
        Hold { _workload: self.clone(), _busy: self.0.lifecycle.busy() }
    }
}

impl fmt::Debug for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workload").field(&self.0.id).finish()
    }
}
