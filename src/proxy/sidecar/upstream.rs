//! From the application into the mesh.

use tokio::net::{TcpListener, TcpStream};

use super::{Plan, Port};
use crate::{
    base::{admission, capacity::Capacity, error::Result, watch::Watch},
    model::{HostPort, target::Target},
    proxy::{
        forward::{Forwarder, NextHop},
        relay,
    },
    workload::{Workload, serve_plain},
};

pub(super) async fn serve(socket: TcpListener, address: HostPort, workload: Workload, plan: Watch<Plan>) {
    let capacity = Capacity::new(workload.limits());
    loop {
        let (client, _) = admission::accept(&socket).await;
        let Ok(place) = capacity.take() else { continue };
        let Some(Port::Upstream(target)) = plan.peek().ports.get(&address).cloned() else { continue };
        let caller = workload.clone();
        workload.lifecycle().spawn(async move {
            if let Err(error) = carry(client, caller, target).await {
                tracing::warn!(%error, "an upstream cannot be reached");
            }
            drop(place);
        });
    }
}

async fn carry(client: TcpStream, workload: Workload, target: Target) -> Result<()> {
    let busy = workload.lifecycle().busy();
    let protocol = Box::pin(workload.protocol_of(&target)).await?;
    if protocol.is_http_like() {
        // Each request holds up a drain by itself, and a connection that is idle should not.
        drop(busy);
        let forwarder = Forwarder::new(workload.clone(), NextHop::Upstream(target, protocol));
        _ = Box::pin(serve_plain(client, forwarder, workload.limits())).await;
    } else {
        _ = relay(client, Box::pin(workload.connect(target)).await?, workload.limits()).await;
    }
    Ok(())
}
