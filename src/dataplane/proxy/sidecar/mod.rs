//! The sidecar: a workload with local listeners, following its registration.

mod config;
mod inbound;
mod listeners;
mod upstream;

use std::{collections::HashMap, fmt, time::Duration};

use tokio::task::JoinSet;

use self::{config::SidecarConfig, inbound::InboundProxy, listeners::SidecarListeners};
use super::admin::with_readiness;
use crate::{
    dataplane::workload::Workload,
    mesh::Mesh,
    model::{Service, metrics::Metrics, target::Target},
    runtime::{
        error::Result,
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::{Publisher, Watch},
    },
};

/// How often a port that could not be bound is tried again.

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
/// instance.service.kind = ServiceKind::ConnectProxy;
/// instance.service.proxy = Some(proxy.into());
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
    app_connections: Lifecycle,
    _listeners_task: JoinSet<()>,
    _stop_on_drop: StopOnDrop,
}

impl Sidecar {
    /// Starts the proxy that `registration` describes, and fails if any of its ports cannot be bound.
    ///
    /// Later changes open and close listeners and leave open connections alone. One that is invalid, or
    /// the registration's removal, is logged, and the proxy goes on as it was.
    pub async fn start(mesh: &Mesh, mut registration: Watch<Option<Service>>) -> Result<Self> {
        let config = SidecarConfig::from_registration(&*registration.wait_for(|_| true).await)?;
        let mesh = mesh.holding(&config.service.partition);
        let workload = mesh
            .workload(Target {
                partition: None,
                ..Target::from(&config.service)
            })
            .await?;
        let config = Publisher::new(config);
        let inbound = InboundProxy::new(&mesh, &workload, &config.watch()).await?;
        let (app_connections, stop_on_drop) = Lifecycle::new(None);
        let mut listeners = SidecarListeners {
            workload: workload.clone(),
            config,
            token_status: workload.token_status(),
            inbound,
            app_connections: app_connections.clone(),
            open: HashMap::new(),
        };
        listeners.reconcile().await?;
        let all_bound = Publisher::new(true);
        let ready = workload
            .readiness()
            .combine(&all_bound.watch(), |running, all_bound| {
                *running && *all_bound
            });
        let mut listeners_task = JoinSet::new();
        listeners_task.spawn(async move {
            tokio::select! {
                () = listeners.workload.lifecycle().reached(Phase::Stopped) => {}
                () = listeners.run(registration, &all_bound) => {}
            }
        });
        Ok(Self {
            workload,
            ready,
            app_connections,
            _listeners_task: listeners_task,
            _stop_on_drop: stop_on_drop,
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
        let started = tokio::time::Instant::now();
        self.workload.shutdown(deadline).await;
        self.app_connections
            .shutdown(deadline.saturating_sub(started.elapsed()))
            .await;
    }
}

impl fmt::Debug for Sidecar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sidecar").field(self.workload.id()).finish()
    }
}
