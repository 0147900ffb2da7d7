//! From the application into the mesh.

use tokio::net::TcpListener;

use super::config::{Port, SidecarConfig};
use crate::{
    dataplane::{
        http::server::serve_plaintext,
        proxy::{
            forward::{Forwarder, NextHop},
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

enum UpstreamMode {
    Http(Forwarder),
    Tcp(OutboundStream),
}

pub(super) async fn serve(
    socket: TcpListener,
    address: HostPort,
    workload: Workload,
    app_connections: Lifecycle,
    config: Watch<SidecarConfig>,
) {
    let capacity = workload.capacity("upstream");
    loop {
        let (mut client, _) = accept::accept(&socket).await;
        // A connection that is not served must not read as an empty answer.
        client.set_reset_on_drop(true);
        let Ok(slot) = capacity.take() else { continue };
        let Some(Port::Upstream(target)) = config.peek().ports.get(&address).cloned() else {
            continue;
        };
        let task_workload = workload.clone();
        let app_connections = app_connections.clone();
        workload.lifecycle().spawn(async move {
            // Tasks of their own follow, which hold only what an open connection needs.
            match open(&task_workload, target).await {
                Ok(UpstreamMode::Http(forwarder)) => {
                    let closing = app_connections.reached(Phase::Draining);
                    let busy = app_connections.busy();
                    app_connections.spawn(async move {
                        _ = serve_plaintext(
                            client,
                            forwarder,
                            Box::pin(closing),
                            task_workload.limits(),
                        )
                        .await;
                        drop((slot, busy));
                    });
                }
                Ok(UpstreamMode::Tcp(mut stream)) => {
                    task_workload.lifecycle().clone().spawn(async move {
                        _ = relay(&mut client, &mut stream, task_workload.limits()).await;
                        drop(slot);
                    })
                }
                Err(error) => log::limited!(warn, %error, "an upstream cannot be reached"),
            }
        });
    }
}

async fn open(workload: &Workload, target: Target) -> Result<UpstreamMode> {
    // Afterwards a stream holds up a drain by itself, as does each request. An idle HTTP connection should not.
    let _busy = workload.lifecycle().busy();
    let protocol = workload.protocol_of(&target).await?;
    if protocol.is_http_like() {
        return Ok(UpstreamMode::Http(Forwarder::new(
            workload.clone(),
            NextHop::Upstream(target, protocol),
        )));
    }
    workload.connect(target).await.map(UpstreamMode::Tcp)
}
