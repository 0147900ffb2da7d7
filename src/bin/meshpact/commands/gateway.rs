//! `meshpact gateway`: runs the mesh gateway through which peers reach exported services.

use clap::Args;
use meshpact::{Gateway, Result};

use crate::{
    client::ClientFlags,
    limits::Role,
    proxy_flags::{ProxyFlags, RunningProxy},
    signals::StopSignals,
    startup::retry_while_unavailable,
};

#[derive(Args)]
pub struct GatewayArgs {
    /// Where to listen [default: 127.0.0.1:8443, or a free loopback port with --dial-out]
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Open tunnels to the peers' gateways, through which peers call this cluster although they cannot
    /// connect to it. Such a gateway has no --wan-address
    #[arg(long, conflicts_with = "wan_address")]
    dial_out: bool,
    /// The address that peers dial, if it differs from --address
    #[arg(long, value_name = "HOST:PORT")]
    wan_address: Option<String>,
    /// The gateway's ID in the catalog [default: derived from its address]
    #[arg(long)]
    id: Option<String>,
    #[command(flatten)]
    pub proxy: ProxyFlags,
}

pub async fn run(args: GatewayArgs, client: &ClientFlags) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let limits = args.proxy.limits.resolve(Role::Proxy)?;
    // An agent answers while its servers are away, so either step can be the one that fails.
    let start = async || {
        let remote = args.proxy.connect(client, &limits).await?;
        let mesh = args.proxy.with_identity(&remote).await?;
        let mut builder = Gateway::builder(&mesh);
        if let Some(address) = &args.wan_address {
            builder = builder.wan_address(address);
        }
        if let Some(id) = &args.id {
            builder = builder.id(id);
        }
        let mut default_address = "127.0.0.1:8443";
        if args.dial_out {
            builder = builder.dial_out();
            default_address = "127.0.0.1:0";
        }
        builder
            .bind(args.address.as_deref().unwrap_or(default_address))
            .await
    };
    let Some(gateway) = retry_while_unavailable("the server", &mut signals, start).await? else {
        return Ok(());
    };
    let proxy = RunningProxy {
        name: format!("the gateway on {}", gateway.local_addr()),
        readiness: gateway.readiness(),
        metrics: gateway.metrics(),
        shutdown: async |timeout| gateway.shutdown(timeout).await,
    };
    args.proxy
        .serve_until_stopped(proxy, &limits, &mut signals)
        .await
}
