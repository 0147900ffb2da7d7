//! The proxy that is injected into a pod. It logs in with the pod's service account, and does not register
//! itself, because the controller lists the pod.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use meshpact::{Admin, Error, Limits, Remote, Result, Sidecar, Target, shutdown_signal};
use tokio::net::TcpListener;

use super::{
    inject::{ADMIN_PORT, PROBE_PORT},
    keep_trying, probes,
};
use crate::error::invalid;

/// The kubelet stops a sidecar after the application, so little is left to drain.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The service that the pod runs as
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = Target::from_str)]
    service: Target,
    /// The pod's address
    #[arg(long, env = "POD_IP")]
    pod_ip: IpAddr,
    /// The port on which to accept mTLS
    #[arg(long, value_name = "PORT")]
    mesh_port: u16,
    /// The port of the application, if it takes calls
    #[arg(long, value_name = "PORT")]
    app_port: Option<u16>,
    /// A service that the application calls, and the local port at which it does so; may be repeated
    #[arg(long, value_name = "[NAMESPACE/]NAME[@PEER]:PORT")]
    upstream: Vec<Upstream>,
    /// The probes to run for the kubelet, in JSON
    #[arg(long, value_name = "JSON", default_value = "{}")]
    probes: String,
}

#[derive(Clone)]
pub(super) struct Upstream {
    target: Target,
    pub(super) port: u16,
}

impl FromStr for Upstream {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || invalid(format_args!("{text:?} is not [NAMESPACE/]NAME[@PEER]:PORT"));
        let (target, port) = text.split_once(':').ok_or_else(malformed)?;
        Ok(Self {
            port: port
                .parse()
                .ok()
                .filter(|port| *port != 0)
                .ok_or_else(malformed)?,
            target: target.parse()?,
        })
    }
}

pub(super) async fn run(args: Args) -> Result<()> {
    let mut stop = std::pin::pin!(shutdown_signal()?);
    let probes = serde_json::from_str(&args.probes)
        .map_err(|cause| invalid(format_args!("--probes: {cause}")))?;
    let probe_port = TcpListener::bind((args.pod_ip, PROBE_PORT)).await;
    let probe_port =
        probe_port.map_err(|cause| invalid(format_args!("the port {PROBE_PORT}: {cause}")))?;
    // After a restart during an outage, the application's liveness probe must keep passing.
    tokio::spawn(probes::serve(probe_port, probes));
    let sidecar = tokio::select! {
        sidecar = keep_trying("the meshpact servers", async || start(&args).await) => sidecar?,
        () = &mut stop => return Ok(()),
    };
    let limits = Limits::default();
    let _admin = Admin::bind(
        (args.pod_ip, ADMIN_PORT),
        sidecar.readiness(),
        sidecar.metrics(),
        &limits,
    )
    .await?;
    tracing::info!("the sidecar of {} is ready", args.service);
    stop.await;
    sidecar.shutdown(DRAIN_TIMEOUT).await;
    Ok(())
}

async fn start(args: &Args) -> Result<Sidecar> {
    let local = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let remote = Remote::builder()
        .env()
        .read_only_catalog()
        .connect()
        .await?;
    let mut definition = Sidecar::define(&remote, &args.service);
    if let Some(port) = args.app_port {
        definition = definition.application(local(port));
    }
    for Upstream { target, port } in &args.upstream {
        let namespace = target.namespace_name().or(args.service.namespace_name());
        definition = definition.upstream(
            target.clone().namespace(namespace.unwrap_or("default")),
            local(*port),
        );
    }
    definition
        .bind((args.pod_ip, args.mesh_port))
        .await?
        .start()
        .await
}
