//! From the application into the mesh.

use tokio::net::TcpListener;

use super::{Port, SidecarConfig};
use crate::{
    dataplane::{
        http::connection::serve_plain,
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
    Requests(Forwarder),
    Bytes(OutboundStream),
}

pub(super) async fn serve(
    socket: TcpListener,
    address: HostPort,
    workload: Workload,
    callers: Lifecycle,
    plan: Watch<SidecarConfig>,
) {
    let capacity = workload.capacity("upstream");
    loop {
        let (mut client, _) = accept::accept(&socket).await;
        // A connection that is not served must not read as an empty answer.
        client.set_reset_on_drop(true);
        let Ok(place) = capacity.take() else { continue };
        let Some(Port::Upstream(target)) = plan.peek().ports.get(&address).cloned() else {
            continue;
        };
        let (caller, callers) = (workload.clone(), callers.clone());
        workload.lifecycle().spawn(async move {
            // Tasks of their own follow, which hold only what an open connection needs.
            match open(&caller, target).await {
                Ok(UpstreamMode::Requests(forwarder)) => {
                    let (closing, busy) = (callers.reached(Phase::Draining), callers.busy());
                    callers.spawn(async move {
                        _ = serve_plain(client, forwarder, Box::pin(closing), caller.limits())
                            .await;
                        drop((place, busy));
                    });
                }
                Ok(UpstreamMode::Bytes(mut stream)) => {
                    caller.lifecycle().clone().spawn(async move {
                        _ = relay(&mut client, &mut stream, caller.limits()).await;
                        drop(place);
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
        return Ok(UpstreamMode::Requests(Forwarder::new(
            workload.clone(),
            NextHop::Upstream(target, protocol),
        )));
    }
    workload.connect(target).await.map(UpstreamMode::Bytes)
}
