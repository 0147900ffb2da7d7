//! The sidecar: a workload with local listeners, following its registration.

mod inbound;
mod upstream;

use std::{collections::HashMap, fmt, time::Duration};

use tokio::task::JoinSet;

use self::inbound::InboundProxy;
use super::admin::with_readiness;
use crate::{
    dataplane::workload::Workload,
    mesh::{Mesh, refusals::TokenStatus},
    model::{
        HostPort, Instance, Node, Protocol, Service, ServiceKey, metrics::Metrics, target::Target,
    },
    runtime::{
        accept,
        error::{Quoted, Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::{Publisher, Watch},
    },
};

/// How often a port that could not be bound is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// Puts an application that knows nothing of the mesh into it. It runs until it is dropped.
///
/// It accepts mTLS on the proxy's registered port and passes allowed connections on to the local
/// service, and it offers each upstream on a local port. Where a service's protocol is `tcp` it relays
/// bytes. For the others it passes on each request as a [`Workload`] would serve or make it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let mesh = meshpact::Cluster::builder("east").start().await?;
/// # let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
/// use meshpact::{Sidecar, Watch, model::{Instance, Proxy, ServiceKind}};
///
/// let mut proxy = Proxy::new("db".parse()?);
/// proxy.local_service_port = 5432;
/// let mut instance = Instance::new("db-sidecar-proxy", format!("127.0.0.1:{port}"))?;
/// (instance.service.kind, instance.service.proxy) = (ServiceKind::ConnectProxy, Some(proxy.into()));
///
/// let sidecar = Sidecar::start(&mesh, Watch::fixed(Some(instance.service.clone()))).await?;
/// mesh.catalog().register(instance).await?;
/// # Ok(()) }
/// ```
///
/// With a server, `Remote::sidecar_for` gives the registration and follows its changes.
pub struct Sidecar {
    workload: Workload,
    ready: Watch<bool>,
    /// The HTTP connections of its application, which outlast the workload until their answers have been sent.
    callers: Lifecycle,
    _held: (JoinSet<()>, StopOnDrop),
}

/// What a registration asks for.
#[derive(Clone, PartialEq)]
struct SidecarConfig {
    service: ServiceKey,
    /// `None` for a service that only makes calls.
    local_service: Option<HostPort>,
    protocol: Option<Protocol>,
    ports: HashMap<HostPort, Port>,
}

#[derive(Clone, PartialEq)]
enum Port {
    Inbound,
    Upstream(Target),
}

/// The open listeners. Each reads the current plan for every connection, so that only a change of
/// address closes one.
struct SidecarListeners {
    workload: Workload,
    plan: Publisher<SidecarConfig>,
    standing: Watch<TokenStatus>,
    inbound: InboundProxy,
    callers: Lifecycle,
    open: HashMap<(HostPort, bool), JoinSet<()>>,
}

impl Sidecar {
    /// Starts the proxy that `registration` describes, and fails if any of its ports cannot be bound.
    ///
    /// Later changes open and close listeners and leave open connections alone. One that is invalid, or
    /// the registration's removal, is logged, and the proxy goes on as it was.
    pub async fn start(mesh: &Mesh, mut registration: Watch<Option<Service>>) -> Result<Self> {
        let plan = SidecarConfig::of(&*registration.wait_for(|_| true).await)?;
        let mesh = mesh.holding(&plan.service.partition);
        let workload = mesh
            .workload(Target {
                partition: None,
                ..Target::from(&plan.service)
            })
            .await?;
        let plan = Publisher::new(plan);
        let inbound = InboundProxy::new(&mesh, &workload, &plan.watch()).await?;
        let (callers, owner) = Lifecycle::new(None);
        let mut listeners = SidecarListeners {
            workload: workload.clone(),
            plan,
            standing: workload.standing(),
            inbound,
            callers: callers.clone(),
            open: HashMap::new(),
        };
        listeners.reconcile().await?;
        let bound = Publisher::new(true);
        let ready = workload
            .readiness()
            .combine(&bound.watch(), |running, bound| *running && *bound);
        let mut follower = JoinSet::new();
        follower.spawn(async move {
            tokio::select! {
                () = listeners.workload.lifecycle().reached(Phase::Stopped) => {}
                () = listeners.follow(registration, &bound) => {}
            }
        });
        Ok(Self {
            workload,
            ready,
            callers,
            _held: (follower, owner),
        })
    }

    /// Whether every port is open and its workload is [ready](Workload::readiness), for an [`Admin`](crate::Admin) port.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Its figures, for that port too.
    pub fn metrics(&self) -> Metrics {
        with_readiness(self.workload.metrics(), self.readiness())
    }

    /// Stops accepting from the mesh, lets open connections finish for up to `deadline`, and then closes
    /// the rest. Upstreams stay open until then, since the application may need them to finish.
    pub async fn shutdown(&self, deadline: Duration) {
        let began = tokio::time::Instant::now();
        self.workload.shutdown(deadline).await;
        self.callers
            .shutdown(deadline.saturating_sub(began.elapsed()))
            .await;
    }
}

impl SidecarConfig {
    fn of(registration: &Option<Service>) -> Result<Self> {
        let service = registration
            .as_ref()
            .ok_or_else(|| error!(NotFound, "the sidecar is not registered"))?;
        let not_a_proxy = || error!(Invalid, "{} is not a connect-proxy", Quoted(&service.id));
        let proxy = service.proxy.as_deref().ok_or_else(not_a_proxy)?;
        proxy.validate().at("Proxy")?;
        let mut ports = HashMap::from([(
            proxy
                .bind_address(&service.address, service.port)
                .at("Proxy")?,
            Port::Inbound,
        )]);
        for upstream in &proxy.upstreams {
            let (address, mut target) = (
                upstream.bind_address()?,
                upstream.target(&service.namespace),
            );
            target.hints.proxy_mode = proxy.mesh_gateway.mode;
            let clash = ports.insert(address.clone(), Port::Upstream(target));
            ensure!(
                clash.is_none(),
                Invalid.at("Proxy.Upstreams"),
                "{address} is the sidecar's own address"
            );
        }
        let name = proxy
            .destination_service_name
            .clone()
            .ok_or_else(not_a_proxy)?;
        let (local_service, protocol) = (proxy.local_service()?, proxy.protocol()?);
        Ok(Self {
            service: service.key().sibling(name),
            local_service,
            protocol,
            ports,
        })
    }
}

impl SidecarListeners {
    async fn follow(&mut self, mut registration: Watch<Option<Service>>, bound: &Publisher<bool>) {
        let mut complete = true;
        loop {
            tokio::select! {
                changed = registration.changed() => {
                    if let Err(error) = self.adopt(&changed) {
                        tracing::warn!(%error, "going on with the earlier registration");
                    }
                }
                _ = self.standing.changed() => {}
                () = tokio::time::sleep(RETRY), if !complete => {}
            }
            complete = self
                .reconcile()
                .await
                .inspect_err(|error| tracing::warn!(%error, "a port is not open"))
                .is_ok();
            bound.publish(complete && self.open.keys().any(|(_, is_inbound)| *is_inbound));
        }
    }

    fn adopt(&self, registration: &Option<Service>) -> Result<()> {
        let (plan, held) = (SidecarConfig::of(registration)?, self.plan.watch().get());
        ensure!(
            plan.service == held.service,
            Conflict,
            "it is now for {}; restart the sidecar to change its identity",
            plan.service
        );
        self.plan.publish(plan);
        Ok(())
    }

    /// Opens what it can, and reports one of the ports that it cannot.
    async fn reconcile(&mut self) -> Result<()> {
        let plan = self.plan.watch().get();
        // A sidecar that admits nobody closes its mesh port, which fails its TCP check and sends callers elsewhere.
        let admits = self.standing.get().check_admits().is_ok();
        let ports = plan
            .ports
            .iter()
            .map(|(address, port)| (address.clone(), *port == Port::Inbound));
        let wanted: Vec<_> = ports
            .filter(|(_, is_inbound)| admits || !is_inbound)
            .collect();
        // Closed first and waited for, because a new listener may want the same port.
        for (_, mut task) in self
            .open
            .extract_if(|key, _| !wanted.contains(key))
            .collect::<Vec<_>>()
        {
            task.shutdown().await;
        }
        let mut outcome = Ok(());
        for key in wanted {
            if !self.open.contains_key(&key) {
                match self.listen(&key.0, key.1).await {
                    Ok(task) => _ = self.open.insert(key, task),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    async fn listen(&self, address: &HostPort, inbound: bool) -> Result<JoinSet<()>> {
        let (socket, _) = accept::bind((address.host(), address.port())).await?;
        let (workload, plan, mut task) = (self.workload.clone(), self.plan.watch(), JoinSet::new());
        if inbound {
            let instance = Instance::on_node(
                Node::default(),
                Service::new(plan.get().service.name.clone()),
            )
            .key();
            task.spawn(
                self.inbound
                    .clone()
                    .serve(workload.listen_unregistered(socket, instance)?),
            );
        } else {
            task.spawn(upstream::serve(
                socket,
                address.clone(),
                workload,
                self.callers.clone(),
                plan,
            ));
        }
        tracing::info!(%address, "listening for {}", if inbound { "the mesh" } else { "an upstream" });
        Ok(task)
    }
}

impl fmt::Debug for Sidecar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sidecar").field(self.workload.id()).finish()
    }
}
