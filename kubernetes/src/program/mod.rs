//! The `meshpact-kubernetes` program, which the Helm chart runs. This module is not part of the API.
//!
//! - `controller` keeps a meshpact server in step with the cluster.
//! - `webhook` serves the admission requests for pods, which `inject` answers.
//! - `sidecar` is the proxy that is injected, and `probes` runs the kubelet's probes for it.
//! - `serve` accepts the connections of the webhook and of the probes.

mod controller;
mod inject;
mod probes;
mod serve;
mod sidecar;
mod webhook;

use std::{io::IsTerminal, process::ExitCode, time::Duration};

use clap::Parser;
use meshpact::{ErrorKind, Result};
use tracing_subscriber::EnvFilter;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// meshpact on Kubernetes. The Helm chart runs these commands
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Keep the meshpact servers in step with the cluster, and inject sidecars into pods
    Controller(Box<controller::Args>),
    /// Run the proxy of the pod that this process is in
    Sidecar(sidecar::Args),
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let command = Command::parse();
    // `kube` logs each failed request, without its cause. The controller reports an outage once.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,kube=off".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(crate::error::invalid)
        .and_then(|runtime| {
            runtime.block_on(async {
                match command {
                    Command::Controller(args) => controller::run(*args).await,
                    Command::Sidecar(args) => sidecar::run(args).await,
                }
            })
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// Calls `attempt` until it succeeds, or fails with `Invalid`. The pods of a release start in any order, so
/// what is missing or refused at first is usually there a moment later.
async fn keep_trying<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut failures = 0_u32;
    loop {
        match attempt().await {
            Err(error) if error.kind() != ErrorKind::Invalid => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(%error, "waiting for {what}");
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
            outcome => return outcome,
        }
    }
}
