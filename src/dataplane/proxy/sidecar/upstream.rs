//! The outbound half of a sidecar, which serves the local port of one upstream and passes the
//! application's traffic into the mesh.

use std::net::IpAddr;

use tokio::net::TcpListener;

use super::{
    config::{Port, SidecarConfig},
    port_slots::PortSlots,
};
use crate::{
    dataplane::{
        proxy::{
            forwarder::{Forwarder, NextHop},
            layers::ProxyService,
            relay::relay,
        },
        workload::{Workload, stream::OutboundStream},
    },
    model::{HostPort, target::Target},
    runtime::{
        accept,
        error::Result,
        lifecycle::{Lifecycle, Phase},
        log,
        reset::Reset,
        watch::Watch,
    },
};

/// How one connection from the application is proxied, which depends on the upstream's protocol.
enum UpstreamMode {
    Http(Forwarder),
    Tcp(OutboundStream),
}

/// Loads the routes of all the upstreams in `config`. An upstream that cannot be loaded does not keep
/// the sidecar from serving the others.
pub(super) async fn declare_all(workload: &Workload, config: &SidecarConfig) {
    let declarations = config.ports.values().map(async |port| {
        if let Port::Upstream(target) = port
            && let Err(error) = workload.declare_upstream(target).await
        {
            log::limited!(warn, %target, %error, "an upstream cannot be loaded yet");
        }
    });
    futures_util::future::join_all(declarations).await;
}

/// Accepts the application's connections on `socket`, and proxies each to the upstream that is
/// currently configured for `address`. Never returns.
///
/// HTTP connections run in the lifecycle `app_connections`, which is shut down after the workload,
/// so that they can finish sending their responses.
pub(super) async fn serve(
    socket: TcpListener,
    address: HostPort,
    workload: Workload,
    layers: ProxyService,
    app_connections: Lifecycle,
    config: Watch<SidecarConfig>,
) {
    let mut slots = PortSlots::new(workload.capacity("upstream"));
    loop {
        let (mut client, client_address) = accept::accept(&socket).await;
        // Reset a connection that ends up not being served, so that the application does not
        // mistake it for an empty response.
        client.set_reset_on_drop(true);
        let Some(slot) = slots.admit() else {
            continue;
        };
        let Some(Port::Upstream(target)) = config.peek().ports.get(&address).cloned() else {
            continue;
        };
        let task_workload = workload.clone();
        let layers = layers.clone();
        let app_connections = app_connections.clone();
        workload.lifecycle().spawn(async move {
            let connecting = slot.activity.begin();
            let mode = open_upstream(&task_workload, target, layers, client_address.ip()).await;
            drop(connecting);
            // Each branch spawns a new task, so that a long-lived connection does not keep the
            // memory of the future that connected it.
            match mode {
                Ok(UpstreamMode::Http(forwarder)) => {
                    let closing = Box::pin(app_connections.reached(Phase::Draining));
                    let drain_guard = app_connections.drain_guard();
                    app_connections.spawn(async move {
                        let activity = slot.activity.clone();
                        tokio::select! {
                            biased;
                            () = slot.evicted() => {}
                            _ = task_workload.serve_plaintext(client, forwarder, closing, activity) => {}
                        }
                        drop(drain_guard);
                    });
                }
                Ok(UpstreamMode::Tcp(mut stream)) => {
                    task_workload.lifecycle().clone().spawn(async move {
                        let client = slot.busy_once_used(&mut client);
                        let stream = slot.busy_once_used(&mut stream);
                        tokio::select! {
                            biased;
                            () = slot.evicted() => {}
                            _ = relay(client, stream, task_workload.limits()) => {}
                        }
                    })
                }
                Err(error) => log::limited!(warn, %error, "an upstream cannot be reached"),
            }
        });
    }
}

/// Finds the upstream's protocol, and for a TCP upstream also connects to it.
async fn open_upstream(
    workload: &Workload,
    target: Target,
    layers: ProxyService,
    client_ip: IpAddr,
) -> Result<UpstreamMode> {
    // Make a graceful shutdown wait for this step. Afterwards, a TCP stream and each HTTP request
    // hold their own guards, so an idle HTTP connection does not delay the workload's shutdown.
    let _drain_guard = workload.lifecycle().drain_guard();
    let protocol = workload.protocol_of(&target).await?;
    if protocol.is_http_like() {
        let mut forwarder = Forwarder::new(
            workload.clone(),
            NextHop::Upstream(target, protocol),
            layers,
        );
        forwarder.client_ip = Some(client_ip);
        return Ok(UpstreamMode::Http(forwarder));
    }
    workload
        .connect_from(Some(client_ip), target)
        .await
        .map(UpstreamMode::Tcp)
}
