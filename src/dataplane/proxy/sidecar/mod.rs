//! The sidecar proxy: a workload with local listeners that follow its service registration.
//!
//! This file has the public API. `config` parses the registration, and `listeners` opens and closes
//! ports to match it. `inbound` serves the mesh port, on which other services connect with mTLS,
//! and `upstream` serves the local port of each upstream.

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

/// A proxy that connects an unmodified application to the mesh. It runs until it is dropped.
///
/// The sidecar accepts mTLS on its registered port and passes allowed connections to the local
/// service. It also offers each upstream on a local port. For a service whose protocol is `tcp` it
/// relays bytes. For other protocols it forwards each request, with the same routing and
/// authorization as a [`Workload`].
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
/// If the sidecar is registered with a server, `Remote::sidecar_for` returns a watch of its
/// registration.
pub struct Sidecar {
    workload: Workload,
    ready: Watch<bool>,
    /// The lifecycle of the HTTP connections from the application. They outlive the workload until
    /// their responses have been sent.
    app_connections: Lifecycle,
    _listeners_task: JoinSet<()>,
    _stop_on_drop: StopOnDrop,
}

impl Sidecar {
    /// Starts the proxy that `registration` describes. Fails if any of its ports cannot be bound.
    ///
    /// Later changes to the registration open and close listeners, and do not affect open
    /// connections. If the registration becomes invalid or is removed, the sidecar logs that and
    /// keeps its last configuration.
    pub async fn start(mesh: &Mesh, mut registration: Watch<Option<Service>>) -> Result<Self> {
        let config = SidecarConfig::from_registration(&*registration.wait_for(|_| true).await)?;
        let mesh = mesh.for_partition_or_own(&config.service.partition);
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
            accept_tasks: HashMap::new(),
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

    /// Returns whether every port is open and the sidecar's workload is
    /// [ready](Workload::readiness), for an [`Admin`](crate::Admin) port.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Returns the sidecar's metrics, for an [`Admin`](crate::Admin) port.
    pub fn metrics(&self) -> Metrics {
        with_readiness(self.workload.metrics(), self.readiness())
    }

    /// Stops accepting connections from the mesh, lets open connections finish for up to
    /// `deadline`, and then closes the connections that remain. The upstream ports stay open until
    /// then, because the application may need them to finish its work.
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
