//! Defines the flags that `sidecar` and `gateway` share. This module also serves a running proxy's
//! admin port, and drains the proxy when a signal arrives.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use meshpact::{Admin, Limits, Metrics, Result, Watch, model::Period};

use crate::{limits::LimitFlags, signals::StopSignals, systemd};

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
