//! A workload: one service identity, which connects and accepts with mTLS and enforces intentions.
//!
//! This file creates a [`Workload`]. The other files add its methods:
//!
//! - Inbound: `listener` accepts sockets, `inbound` runs the handshake and identifies the `caller`,
//!   `authorize` checks the intentions, `limits` applies the service's rate limits, and
//!   `http_server` serves requests. `xfcc` carries a caller's identity across a proxy.
//!   `authorize_layer` and `frameworks` fit all this to tower, axum and tonic.
//! - Outbound: `upstream` keeps the route table of each service that is called, and `outbound`
//!   dials and runs the handshake. `tcp_call` lets TCP calls share a connection. `http_client` routes a request, and `http_request` sends and
//!   retries it. For each attempt, `http_connection` finds a connection, and `http_observer` reports
//!   on the endpoint's health. `local_app` sends requests to a sidecar's own application, without
//!   TLS.
//! - Both directions: `stream` has the mTLS streams and `channel` what they run on, `accounts` charges buffers to their callers, and
//!   `rustls_0_23` has configurations for host programs that run TLS themselves.
//!   `tunnel_handshake` connects the gateways at the two ends of a tunnel.

mod accounts;
mod authorize;
pub(crate) mod authorize_layer;
pub(crate) mod caller;
mod channel;
mod frameworks;
pub(crate) mod http_client;
mod http_connection;
mod http_observer;
mod http_request;
mod http_server;
pub(crate) mod inbound;
mod limits;
pub(crate) mod listener;
pub(crate) mod local_app;
mod outbound;
#[cfg(feature = "rustls_0_23")]
pub mod rustls_0_23;
pub(crate) mod stream;
mod tcp_call;
pub(crate) mod tunnel_handshake;
pub(crate) mod upstream;
mod xfcc;

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use self::{inbound::Inbound, limits::ServiceLimits, outbound::Outbound, upstream::Upstreams};
use super::{http::guards::WorkGuard, routing::table::CallerKind, telemetry::meters::Meters};
use crate::{
    mesh::{Mesh, refusals::TokenStatus},
    model::{
        Action, ConfigKey, ConfigKind, Locality, ServiceKey, SpiffeId, config::mesh::MeshConfig,
        metrics::Metrics, spiffe::Principal, target::Target,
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

/// One service identity in a mesh. Created by [`Mesh::workload`].
///
/// The workload renews its certificate automatically. Clones are cheap. Its background tasks end
/// when the last clone, listener and stream have been dropped.
///
/// | To | With the library's sockets | With your own sockets |
/// |---|---|---|
/// | accept | [`listen`](Self::listen), [`listener`](Self::listener) | [`register`](Self::register), then [`accept`](Self::accept) or [`serve_http`](Self::serve_http) |
/// | accept, with your own HTTP stack | | [`accept_for_requests`](Self::accept_for_requests), then [`authorize_layer`](Self::authorize_layer) or [`authorize_request`](Self::authorize_request) |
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

/// A reference to a workload that does not keep it running.
pub(crate) struct WeakWorkload(Weak<WorkloadInner>);

impl WeakWorkload {
    pub(crate) fn upgrade(&self) -> Option<Workload> {
        self.0.upgrade().map(Workload)
    }
}

struct WorkloadInner {
    mesh: Mesh,
    service: ServiceKey,
    id: SpiffeId,
    lifecycle: Lifecycle,
    /// Whether the cluster still has the trust domain and the ID mapping that `id` is from. They change
    /// if the cluster is replaced by another cluster.
    in_trust_domain: Watch<bool>,
    credential: Watch<Credential>,
    meters: Arc<Meters>,
    inbound: Inbound,
    outbound: Arc<Outbound>,
    _stop_on_drop: StopOnDrop,
}

/// The watches from which both the inbound and the outbound state are derived.
struct TrustSources {
    phase: Watch<Phase>,
    token_status: Watch<TokenStatus>,
    roots: Watch<TrustBundle>,
    /// The trust bundle of each peer.
    bundles: Watch<Vec<PeerBundle>>,
    /// The partition's `mesh` config entry, if it has one.
    settings: Watch<Option<MeshConfig>>,
    credential: Watch<Credential>,
}

/// The identity that a new workload takes.
struct WorkloadIdentity {
    service: ServiceKey,
    /// The service or gateway that the workload's SPIFFE ID names.
    principal: Principal,
    caller_kind: CallerKind,
}

impl Mesh {
    /// Creates a workload with the identity of `service`: obtains its certificate, and loads the
    /// intentions that protect it.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `service` is not a valid name of a local service or has no ID under the
    /// cluster's [`IdMapping`](crate::model::IdMapping), with `Denied` if
    /// the certificate comes from a server and the ACL token may not act as the service, and with
    /// `Unavailable` if the control plane cannot be reached or the mesh is shutting down.
    pub async fn workload(&self, service: impl Into<Target>) -> Result<Workload> {
        let service = self.local_key(&service.into())?;
        service.name.check_mesh_name().at("Name")?;
        let (policy, exports) = tokio::try_join!(
            self.intentions_part().policy(service.clone()),
            self.effective_exports().watch_for(&service),
        )?;
        let key = service.clone();
        let trust = |TrustSources { roots, bundles, .. }: &TrustSources| {
            Watch::derive(
                (roots.clone(), bundles.clone(), exports.clone()),
                move |(roots, bundles, exports)| exports.trust_for(&key, &roots, &bundles),
            )
        };
        let principal = Principal::Service(service.namespace.clone(), service.name.clone());
        let caller_kind = CallerKind::Service(service.clone());
        self.start_workload(
            WorkloadIdentity {
                service,
                principal,
                caller_kind,
            },
            &policy,
            trust,
            None,
            self.lifecycle(),
        )
        .await
    }

    /// Creates the gateway's own workload, with which it terminates HTTP connections from peers and
    /// forwards their requests.
    ///
    /// Its policy allows every peer. The gateway itself checks which services are exported to each
    /// peer, and the destination service checks the intentions.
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
                Trust::new(roots, bundles).restricted_to_partitions(&partition, Default::default())
            })
        };
        self.start_workload(
            WorkloadIdentity {
                service,
                principal: Principal::Gateway,
                caller_kind: CallerKind::GatewayIngress,
            },
            &policy,
            trust,
            Some(meters),
            lifecycle,
        )
        .await
    }

    /// Obtains a certificate and builds a workload. `trust` derives the roots that inbound callers
    /// are verified against. A gateway passes its own `meters`, and a service passes `None` to get
    /// new meters.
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
            principal,
            caller_kind,
        } = identity;
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(parent));
        lifecycle.phase().get().ensure_before(Phase::Draining)?;
        // A gateway has no limits of its own. The destination of each call enforces them.
        let defaults = if principal == Principal::Gateway {
            Watch::fixed(None)
        } else {
            let key = ConfigKey::for_service(ConfigKind::ServiceDefaults, &service);
            self.config_part().entry(key).await?
        };
        let limits = Watch::derive_always(defaults, |entry| {
            ServiceLimits::compile(Option::as_ref(&entry))
        });
        let roots = self.identity_part().roots().await?;
        let original_roots = roots.get();
        let id = if principal == Principal::Gateway {
            let domain = original_roots.trust_domain();
            SpiffeId::new(domain, self.partition_name(), self.datacenter(), principal)
        } else {
            original_roots.id_of(self.datacenter(), &service)?
        };
        let settings = self
            .config_part()
            .entry(ConfigKey::mesh(self.partition_name())?)
            .await?;
        let certificate_id = id.clone();
        let sources = TrustSources {
            phase: lifecycle.phase().clone(),
            token_status: self
                .refusals()
                .watch_status(self.partition_name(), Some(&service)),
            bundles: self.peerings().bundles().await?,
            settings: settings.map(|entry| entry.as_ref()?.as_mesh().cloned()),
            credential: Credential::maintain(
                self.issuer(),
                move |_| Ok(certificate_id.clone()),
                &roots,
                &lifecycle,
            )
            .await?,
            roots,
        };
        let original = original_roots.clone();
        let in_trust_domain = sources.roots.map(move |roots| {
            let domain = roots.trust_domain();
            let is_same_cluster =
                domain == original.trust_domain() && roots.id_mapping() == original.id_mapping();
            if !is_same_cluster {
                tracing::error!(
                    "the cluster {} has been replaced by {domain}, or has another ID mapping; \
                     restart this workload to join it",
                    original.trust_domain()
                );
            }
            is_same_cluster
        });
        let meters = meters
            .cloned()
            .unwrap_or_else(|| Meters::start(self, &lifecycle));
        let capacity = Capacity::new("inbound", self.limits(), &meters.shed);
        let inbound = Inbound::new(&sources, trust(&sources), policy, limits, capacity);
        let upstreams = Upstreams::new(
            self,
            &original_roots,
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
    /// Returns the SPIFFE ID in the workload's certificate.
    pub fn id(&self) -> &SpiffeId {
        &self.0.id
    }

    /// Returns the limits that apply to the workload.
    pub fn limits(&self) -> &Limits {
        self.0.mesh.limits()
    }

    /// Says where the workload runs, so that it prefers nearby instances of the services that have
    /// [`PrioritizeByLocality`](crate::model::policy::ServiceResolver::prioritize_by_locality).
    ///
    /// [Registering](Self::register) an instance that has a locality does the same, and so does a
    /// listener's [`locality`](crate::ListenerBuilder::locality).
    pub fn set_locality(&self, locality: impl Into<Option<Locality>>) {
        self.upstreams().locality.publish(locality.into());
    }

    /// Returns how long the workload has been unable to get updates of its intentions, roots or
    /// certificate, or `None` while they are current. In the meantime the workload keeps using the
    /// last values that it received.
    pub fn stale_for(&self) -> Option<Duration> {
        self.0.inbound.stale_for()
    }

    /// Returns the workload's metrics: its traffic, and the expiry of its certificate. Holding the
    /// result does not keep the workload running.
    pub fn metrics(&self) -> Metrics {
        let credential = self.0.credential.clone();
        let expiry = Metrics::new(move |out| credential.get().expiry().encode_metrics(out));
        self.0.meters.add_to(expiry, self.0.mesh.datacenter())
    }

    /// Deregisters and closes the workload's listeners, lets open connections finish for up to
    /// `deadline`, and then closes the connections that remain. Callers that use HTTP are first
    /// asked to stop using their connections.
    pub async fn shutdown(&self, deadline: Duration) {
        self.0.lifecycle.shutdown(deadline).await;
        self.0.meters.flush().await;
    }

    /// Returns whether the workload can accept calls, for a readiness probe or an
    /// [`Admin`](crate::Admin) port. The watch also reports how stale the workload's copy of the
    /// control plane's data is.
    ///
    /// The value is false while the workload shuts down, while its certificate is not valid by the
    /// wall clock, while the control plane refuses its ACL token, and once the cluster has been
    /// replaced by another. It stays true during an outage of the control plane.
    pub fn readiness(&self) -> Watch<bool> {
        let is_admitting =
            self.0.inbound.view.map(|view| {
                view.phase == Phase::Running && view.token_status == TokenStatus::Accepted
            });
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

    /// Returns whether the control plane accepts the workload's ACL token.
    pub(crate) fn token_status(&self) -> Watch<TokenStatus> {
        self.0.inbound.view.map(|view| view.token_status)
    }

    /// Returns a new connection limit for an additional listener of this workload. `port` names
    /// the kind of listener in log lines.
    pub(crate) fn capacity(&self, port: &'static str) -> Capacity {
        Capacity::new(port, self.limits(), &self.0.meters.shed)
    }

    pub(crate) fn downgrade(&self) -> WeakWorkload {
        WeakWorkload(Arc::downgrade(&self.0))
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

    fn is_gateway(&self) -> bool {
        *self.0.id.principal() == Principal::Gateway
    }

    /// Returns the meters for the workload's own calls, or `None` for a gateway, which counts the
    /// calls that it forwards under their original callers.
    fn service_meters(&self) -> Option<&Meters> {
        (!self.is_gateway()).then_some(&self.0.meters)
    }

    fn work_guard(&self) -> WorkGuard {
        WorkGuard {
            _workload: self.0.clone(),
            _drain: self.0.lifecycle.drain_guard(),
        }
    }
}

impl fmt::Debug for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workload").field(&self.0.id).finish()
    }
}
