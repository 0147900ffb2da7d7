//! Defines the flags that `sidecar` and `gateway` share. This module also serves a running proxy's
//! admin port, and drains the proxy when a signal arrives.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use meshpact::{
    Admin, Error, ErrorKind, Limits, Mesh, Metrics, Remote, Result, Watch,
    model::{IdMapping, Period},
    parts::WorkloadApi,
};

use crate::{
    client::ClientFlags, limits::LimitFlags, peer_proxy::PeerProxyFlag, signals::StopSignals,
    systemd,
};

#[derive(Args)]
pub struct ProxyFlags {
    /// Where to serve /ready and /metrics
    #[arg(long, value_name = "ADDRESS")]
    admin_addr: Option<String>,
    /// Append a line of JSON to this file for each connection and request; - means standard output
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// How long open connections may continue after SIGTERM. A second signal closes them at once
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    drain_timeout: Period,
    /// Get the certificate and the roots from the SPIFFE Workload API at this address, such as
    /// unix:///run/spire/agent.sock, and not from the server
    #[arg(long, value_name = "ADDRESS")]
    workload_api: Option<String>,
    /// The SPIFFE IDs of the services under --workload-api [default: the server's mapping if it has
    /// ordinary IDs, or else '/ns/{namespace}/sa/{service}']
    #[arg(long, value_name = "RULES", requires = "workload_api")]
    id_mapping: Option<IdMapping>,
    #[command(flatten)]
    peer_proxy: PeerProxyFlag,
    #[command(flatten)]
    pub limits: LimitFlags,
}

/// A sidecar or a gateway that has started.
pub struct RunningProxy<F> {
    /// The proxy's name in log messages.
    pub name: String,
    pub readiness: Watch<bool>,
    pub metrics: Metrics,
    /// An async function that drains the proxy within the given timeout.
    pub shutdown: F,
}

impl ProxyFlags {
    /// Connects to the server or the agent that `client` names.
    pub async fn connect(&self, client: &ClientFlags, limits: &Limits) -> Result<Remote> {
        let mut builder = client.builder().limits(limits.clone());
        if let Some(proxy) = self.peer_proxy.parse()? {
            builder = builder.peer_proxy(proxy);
        }
        builder.connect().await
    }

    /// Returns `mesh`, with the Workload API as its identity if these flags name one.
    pub async fn with_identity(&self, mesh: &Mesh) -> Result<Mesh> {
        let Some(address) = &self.workload_api else {
            return Ok(mesh.clone());
        };
        let roots = mesh.identity().roots().await?.get();
        let of_server = Some(roots.id_mapping()).filter(|it| **it != IdMapping::default());
        if let Some((own, of_server)) = self.id_mapping.as_ref().zip(of_server)
            && own != of_server
        {
            let cause = format_args!("--id-mapping: the cluster has another mapping, {of_server}");
            return Err(Error::new(ErrorKind::Conflict, cause));
        }
        let id_mapping = self.id_mapping.as_ref().or(of_server).cloned();
        let api = WorkloadApi::builder(address)
            .id_mapping(id_mapping.unwrap_or_else(IdMapping::kubernetes));
        // SPIRE often learns of a new pod after the pod has started, so the proxy waits for its identity.
        let api = api.connect().await.map_err(|error| match error.kind() {
            ErrorKind::Denied => Error::new(ErrorKind::Unavailable, error),
            _ => error,
        })?;
        mesh.to_builder().identity(api).build()
    }

    /// Serves the admin port of `proxy` until a signal arrives and the proxy has drained.
    pub async fn serve_until_stopped(
        &self,
        proxy: RunningProxy<impl AsyncFnOnce(Duration)>,
        limits: &Limits,
        signals: &mut StopSignals,
    ) -> Result<()> {
        let admin = match &self.admin_addr {
            Some(address) => Admin::bind(address, proxy.readiness, proxy.metrics, limits)
                .await
                .map(Some),
            None => Ok(None),
        };
        if let Ok(admin) = &admin {
            let address = admin
                .as_ref()
                .map(|admin| tracing::field::display(admin.local_addr()));
            tracing::info!(admin = address, "{} is ready", proxy.name);
            systemd::notify_ready();
            signals.recv().await;
            systemd::notify_stopping();
            tracing::info!("draining for up to {}", self.drain_timeout);
        }
        // Shut down even if the admin port could not be bound, so that a gateway does not leave its
        // registration in the catalog.
        let draining = (proxy.shutdown)(self.drain_timeout.into());
        // A further signal cuts the drain short.
        signals.run_until_stopped(draining).await;
        admin.map(drop)
    }
}
