//! `meshpact sidecar`: runs the proxy of one registered service.

use std::num::NonZeroUsize;

use clap::Args;
use meshpact::{ErrorKind, Result, Sidecar};

use crate::{
    client::ClientFlags,
    limits::Role,
    proxy_flags::{ProxyFlags, RunningProxy},
    signals::StopSignals,
    startup::retry_while,
};

#[derive(Args)]
pub struct SidecarArgs {
    /// The ID of the service. The sidecar waits until that service is registered with a sidecar
    #[arg(long, value_name = "ID")]
    sidecar_for: String,
    /// The number of worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    #[command(flatten)]
    pub proxy: ProxyFlags,
}

pub async fn run(args: SidecarArgs, client: &ClientFlags) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let limits = args.proxy.limits.resolve(Role::Proxy)?;
    // An agent answers while its servers are away, so any of these steps can be the one that fails.
    let start = async || {
        let remote = args.proxy.connect(client, &limits).await?;
        let registration = remote.sidecar_for(&args.sidecar_for).await?;
        Sidecar::start(&args.proxy.with_identity(&remote).await?, registration).await
    };
    // A sidecar is often started together with the application that registers it.
    let awaited = "the server and the service's registration";
    let Some(sidecar) = retry_while(ErrorKind::NotFound, awaited, &mut signals, start).await?
    else {
        // A stop signal arrived first.
        return Ok(());
    };
    let proxy = RunningProxy {
        name: format!("the sidecar of {}", args.sidecar_for),
        readiness: sidecar.readiness(),
        metrics: sidecar.metrics(),
        shutdown: async |timeout| sidecar.shutdown(timeout).await,
    };
    args.proxy
        .serve_until_stopped(proxy, &limits, &mut signals)
        .await
}
