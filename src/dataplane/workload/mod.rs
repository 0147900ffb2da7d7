//! One service identity: it connects and accepts with mTLS, and enforces intentions.

mod authorize;
pub(crate) mod caller;
pub(crate) mod http_client;
mod http_request;
mod http_server;
pub(crate) mod inbound;
pub(crate) mod listener;
pub(crate) mod local_app;
mod outbound;
#[cfg(feature = "rustls_0_23")]
pub mod rustls_0_23;
pub(crate) mod stream;
pub(crate) mod upstream;
mod xfcc;

use std::{fmt, sync::Arc, time::Duration};

use self::{inbound::Inbound, outbound::Outbound, upstream::Upstreams};
use super::{http::guards::WorkGuard, routing::table::CallerKind, telemetry::meters::Meters};
use crate::{
    mesh::{Mesh, refusals::TokenStatus},
    model::{
        Action, ConfigKey, ServiceKey, SpiffeId, config::mesh::MeshConfig, metrics::Metrics,
        spiffe::Holder, target::Target,
    },
    policy::intentions::policy::Policy,
    runtime::{
        capacity::Capacity,
        error::{Result, ResultExt},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        limits::Limits,
        watch::Watch,
    },
    tls::{
        bundle::{PeerBundle, TrustBundle},
        credential::Credential,
        trust::Trust,
    },
};

/// One service identity in a mesh. From [`Mesh::workload`].
///
/// Its certificate renews by itself. Clones are cheap; dropping the last of them, and of its listeners
/// and streams, ends its tasks.
///
/// | To | With our sockets | With your own |
/// |---|---|---|
/// | accept | [`listen`](Self::listen) | [`register`](Self::register), then [`accept`](Self::accept) or [`serve_http`](Self::serve_http) |
/// | accept, with your own HTTP stack | | [`accept_for_requests`](Self::accept_for_requests), then [`authorize_request`](Self::authorize_request) |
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
pub struct Workload(Arc<WorkloadInner>);

struct WorkloadInner {
    mesh: Mesh,
    service: ServiceKey,
    id: SpiffeId,
    lifecycle: Lifecycle,
    /// Whether the cluster's trust domain is still the one in `id`.
    in_trust_domain: Watch<bool>,
    credential: Watch<Credential>,
    meters: Arc<Meters>,
    inbound: Inbound,
    outbound: Arc<Outbound>,
    _stop_on_drop: StopOnDrop,
}

/// What both directions are compiled from.
struct TrustSources {
    phase: Watch<Phase>,
    token_status: Watch<TokenStatus>,
    roots: Watch<TrustBundle>,
    bundles: Watch<Vec<PeerBundle>>,
    settings: Watch<Option<MeshConfig>>,
    credential: Watch<Credential>,
}

/// The identity that a new workload takes.
struct WorkloadIdentity {
    service: ServiceKey,
    /// The subject of its SPIFFE ID.
    holder: Holder,
    caller_kind: CallerKind,
}

impl Mesh {
    /// Becomes `service`: gets it a certificate, and loads the intentions that protect it.
    pub async fn workload(&self, service: impl Into<Target>) -> Result<Workload> {
        let service = self.local_key(&service.into())?;
        service.name.check_mesh().at("Name")?;
        let policy = self.intentions_part().policy(service.clone()).await?;
        let exports = self.exports().watch().await?;
        let key = service.clone();
        let trust = |TrustSources { roots, bundles, .. }: &TrustSources| {
            Watch::derive(
                (roots.clone(), bundles.clone(), exports.clone()),
                move |(roots, bundles, exports)| exports.trust_of(&key, &roots, &bundles),
            )
        };
        let holder = Holder::Service(service.namespace.clone(), service.name.clone());
        let caller_kind = CallerKind::Service(service.clone());
        self.start_workload(
            WorkloadIdentity {
                service,
                holder,
                caller_kind,
            },
            &policy,
            trust,
            None,
            self.lifecycle(),
        )
        .await
    }

    /// The gateway's own identity, with which it ends peers' HTTP connections and passes their requests on.
    /// It lets in any peer: what each may reach is the gateway's to check, and the rest the service's.
    pub(crate) async fn gateway_workload(
        &self,
        meters: &Arc<Meters>,
        lifecycle: &Lifecycle,
    ) -> Result<Workload> {
        let service = self.local_key(&"mesh-gateway".into())?;
        let partition = self.partition_name().clone();
        let policy = Watch::fixed(Policy::new(&service, Action::Allow, []));
        let trust = |TrustSources { roots, bundles, .. }: &TrustSources| {
            roots.combine(bundles, move |roots, bundles| {
                Trust::new(roots, bundles).within(&partition, Default::default())
            })
        };
        self.start_workload(
            WorkloadIdentity {
                service,
                holder: Holder::Gateway,
                caller_kind: CallerKind::GatewayIngress,
            },
            &policy,
            trust,
            Some(meters),
            lifecycle,
        )
        .await
    }

    async fn start_workload(
        &self,
        identity: WorkloadIdentity,
        policy: &Watch<Policy>,
        trust: impl FnOnce(&TrustSources) -> Watch<Trust>,
        meters: Option<&Arc<Meters>>,
        parent: &Lifecycle,
    ) -> Result<Workload> {
        let WorkloadIdentity {
            service,
            holder,
            caller_kind,
        } = identity;
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(parent));
        lifecycle.phase().get().before(Phase::Draining)?;
        let roots = self.identity_part().roots().await?;
        let id = SpiffeId::new(
            roots.get().trust_domain(),
            self.partition_name(),
            self.datacenter(),
            holder,
        );
        let settings = self
            .config_part()
            .entry(ConfigKey::mesh(self.partition_name())?)
            .await?;
        let certificate_id = id.clone();
        let sources = TrustSources {
            phase: lifecycle.phase().clone(),
            token_status: self
                .refusals()
                .standing_of(self.partition_name(), Some(&service)),
            bundles: self.peerings().bundles().await?,
            settings: settings.map(|entry| entry.as_ref()?.as_mesh().cloned()),
            credential: Credential::maintain(
                self.identity_part().clone(),
                move |_| certificate_id.clone(),
                &roots,
                &lifecycle,
            )
            .await?,
            roots,
        };
        let original_domain = id.trust_domain().clone();
        let in_trust_domain = sources.roots.map(move |roots| {
            let domain = roots.trust_domain();
            if *domain != original_domain {
                tracing::error!(
                    "the cluster {original_domain} has been replaced by {domain}; restart this \
                     workload to join it"
                );
            }
            *domain == original_domain
        });
        let meters = meters
            .cloned()
            .unwrap_or_else(|| Meters::start(self, &lifecycle));
        let capacity = Capacity::new("inbound", self.limits(), &meters.shed);
        let inbound = Inbound::new(&sources, trust(&sources), policy, capacity);
        let upstreams = Upstreams::new(
            self,
            id.trust_domain(),
            &sources.bundles,
            caller_kind,
            &lifecycle,
        );
        let outbound = Arc::new(Outbound::new(&sources, upstreams, self.limits()));
        Ok(Workload(Arc::new(WorkloadInner {
            mesh: self.clone(),
            service,
            id,
            meters,
            lifecycle,
            in_trust_domain,
            credential: sources.credential,
            inbound,
            outbound,
            _stop_on_drop: stop_on_drop,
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
        self.0.mesh.limits()
    }

    /// How long its intentions, roots or certificate have gone without word from their source, or
    /// `None` while they are current. Meanwhile it goes on with what it last knew.
    pub fn stale_for(&self) -> Option<Duration> {
        self.0.inbound.stale_for()
    }

    /// Its traffic, and when its certificate expires. Holding this does not keep the workload running.
    pub fn metrics(&self) -> Metrics {
        let credential = self.0.credential.clone();
        let expiry = Metrics::new(move |out| credential.get().expiry().measure(out));
        self.0.meters.add_to(expiry, self.0.mesh.datacenter())
    }

    /// Deregisters and closes its listeners, lets open connections finish for up to `deadline`, and
    /// then closes the rest. HTTP callers are told to go elsewhere first.
    pub async fn shutdown(&self, deadline: Duration) {
        self.0.lifecycle.shutdown(deadline).await;
        self.0.meters.flush().await;
    }

    /// Whether it can take calls, for a readiness probe or an [`Admin`](crate::Admin) port. The watch reports the age
    /// of its view too.
    ///
    /// It is false while the workload shuts down, while its certificate is not valid by the wall clock, while the
    /// control plane refuses its token, and once the cluster has been replaced by another. An outage leaves it true.
    pub fn readiness(&self) -> Watch<bool> {
        let is_admitting = self
            .0
            .inbound
            .view
            .map(|view| view.phase == Phase::Running && view.token_status == TokenStatus::Good);
        let has_identity = self
            .0
            .credential
            .combine(&self.0.in_trust_domain, |credential, in_trust_domain| {
                credential.is_valid && *in_trust_domain
            });
        is_admitting.combine(&has_identity, |is_admitting, has_identity| {
            *is_admitting && *has_identity
        })
    }

    pub(crate) fn token_status(&self) -> Watch<TokenStatus> {
        self.0.inbound.view.map(|view| view.token_status)
    }

    /// The bound on a further port of this workload's.
    pub(crate) fn capacity(&self, port: &'static str) -> Capacity {
        Capacity::new(port, self.limits(), &self.0.meters.shed)
    }

    pub(crate) fn service(&self) -> &ServiceKey {
        &self.0.service
    }

    pub(crate) fn upstreams(&self) -> &Arc<Upstreams> {
        &self.0.outbound.upstreams
    }

    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.0.lifecycle
    }

    /// A gateway counts the calls that it passes on as its callers', and has none of its own.
    fn service_meters(&self) -> Option<&Meters> {
        (*self.0.id.holder() != Holder::Gateway).then_some(&self.0.meters)
    }

    fn work_guard(&self) -> WorkGuard {
        WorkGuard {
            _workload: self.0.clone(),
            _drain: self.0.lifecycle.busy(),
        }
    }
}

impl fmt::Debug for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workload").field(&self.0.id).finish()
    }
}
