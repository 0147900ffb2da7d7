//! The sidecar proxy: a workload with local listeners that follow its service registration.
//!
//! The public API is in this file, in `builder` and in `definition`.
//!
//! `config` parses the registration, and `listeners` opens and closes ports to match it. `inbound`
//! serves the mesh port, on which other services connect with mTLS, and `upstream` serves the local
//! port of each upstream. `app_status` turns TCP callers away while the application is down, and
//! `port_slots` makes room on an upstream's port.

mod app_status;
pub(crate) mod builder;
mod config;
pub(crate) mod definition;
mod inbound;
mod listeners;
mod port_slots;
mod upstream;

use std::{fmt, time::Duration};

use tokio::task::JoinSet;

use self::{
    builder::SidecarBuilder,
    config::{Port, SidecarConfig},
};
use super::admin::with_readiness;
use crate::{
    dataplane::workload::Workload,
    mesh::{Mesh, registration::Registration},
    model::{HostPort, Service, metrics::Metrics, target::Target},
    runtime::{
        error::Result,
        lifecycle::{Lifecycle, StopOnDrop},
        watch::Watch,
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
/// let sidecar = meshpact::Sidecar::define(&mesh, "web")
///     .application("127.0.0.1:8080")
///     .upstream("db", "127.0.0.1:0")
///     .bind("127.0.0.1:0")
///     .await?
///     .start()
///     .await?;
/// let db_address = sidecar.upstream_addr("db");
/// # assert!(db_address.is_some());
/// # Ok(()) }
/// ```
///
/// A sidecar from [`define`](Self::define) registers itself. A sidecar from [`start`](Self::start) or
/// [`builder`](Self::builder) follows a registration that something else maintains, such as the one
/// that `Remote::sidecar_for` watches, and does not deregister it.
pub struct Sidecar {
    workload: Workload,
    config: Watch<SidecarConfig>,
    ready: Watch<bool>,
    /// The sidecar's entry in the catalog, if it has registered itself.
    _own_instance: Option<Registration>,
    /// The lifecycle of the HTTP connections from the application. It shuts down after the
    /// workload, so that those connections can finish sending their responses.
    app_connections: Lifecycle,
    _listeners_task: JoinSet<()>,
    _stop_on_drop: StopOnDrop,
}

impl Sidecar {
    /// Starts the proxy that `registration` describes, with the default settings.
    ///
    /// # Errors
    ///
    /// Fails as [`SidecarBuilder::start`] does.
    pub async fn start(mesh: &Mesh, registration: Watch<Option<Service>>) -> Result<Self> {
        Self::builder(mesh, registration).start().await
    }

    /// Returns a builder for the proxy that `registration` describes.
    pub fn builder(mesh: &Mesh, registration: Watch<Option<Service>>) -> SidecarBuilder {
        SidecarBuilder::new(mesh, registration, None)
    }

    /// Returns the local address at which the application reaches `target`, or `None` if that is not
    /// one of the sidecar's upstreams.
    pub fn upstream_addr(&self, target: impl Into<Target>) -> Option<HostPort> {
        let config = self.config.get();
        let key = |target: &Target| target.key(&config.service.partition).ok();
        let wanted = key(&target.into())?;
        config.ports.iter().find_map(|(address, port)| match port {
            Port::Upstream(target) if key(target)? == wanted => Some(address.clone()),
            Port::Upstream(_) | Port::Inbound => None,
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
