//! Implements [`Mesh::check_call`]: tests a diagnosis with a real connection.

use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::workload::{Workload, stream::OutboundStream};
use crate::{
    mesh::Mesh,
    model::target::Target,
    policy::why::{Diagnosis, Finding, Step},
    runtime::error::{ErrorKind, Result, ResultExt, ensure},
};

/// How long the connection is watched for a refusal. A destination checks its intentions, and
/// connects to its application, only after the handshake.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

impl Mesh {
    /// Connects from this process to the destination of `diagnosis`, with the identity of its
    /// source, and adds the outcome as the step `call`. The connection reveals what the catalog
    /// cannot, such as a firewall or a proxy that has just died.
    ///
    /// The connection takes the same route as [`Workload::connect`], and sends no data. If the
    /// diagnosis already has a broken step, no connection is made.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the source is in a peer cluster, and otherwise as
    /// [`workload`](Self::workload) does for the source. A connection that fails is not an error.
    pub async fn check_call(&self, diagnosis: Diagnosis) -> Result<Diagnosis> {
        let source = diagnosis.source();
        ensure!(
            source.peer.is_none(),
            Invalid,
            "only the peer's cluster can make a call as {source}"
        );
        if diagnosis.broken().is_some() {
            return Ok(diagnosis);
        }
        let workload = self
            .in_partition(&source.partition)
            .workload(source)
            .await
            .context(format_args!("cannot act as {source}"))?;
        let destination = diagnosis.destination();
        let step = connect(&workload, destination.into(), destination.peer.is_some()).await;
        workload.shutdown(Duration::ZERO).await;
        Ok(diagnosis.with_step(step))
    }
}

async fn connect(workload: &Workload, target: Target, is_in_peer: bool) -> Step {
    let stream = match workload.connect(&target).await {
        Ok(stream) => stream,
        Err(error) => {
            let advice = if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut) {
                ". Check that the process at that address runs, and that no firewall blocks it"
            } else {
                ""
            };
            let mut text = format!("from this machine: {error}{advice}");
            if is_in_peer {
                text += ". The peer's gateway also ends a connection if the service's sidecar is \
                         down, which `meshpact why` shows in the peer";
            }
            return Step::new("call", Finding::Broken, text);
        }
    };
    let connected = format!("this machine connected to {}", stream.server_id());
    let protocol = workload.protocol_of(&target).await;
    let is_http = protocol.is_ok_and(|protocol| protocol.is_http_like());
    let (finding, outcome) = await_refusal(stream, is_http).await;
    Step::new("call", finding, format!("{connected}, {outcome}"))
}

/// Waits to see whether the destination ends the connection, and describes what happens.
async fn await_refusal(mut stream: OutboundStream, is_http: bool) -> (Finding, String) {
    match tokio::time::timeout(REFUSAL_TIMEOUT, stream.read(&mut [0])).await {
        Ok(Err(error)) => (Finding::Broken, format!("but then {error}")),
        Ok(Ok(0)) => (
            Finding::Unknown,
            "which closed the connection without sending anything".into(),
        ),
        _ if is_http => (
            Finding::Ok,
            "but sent no HTTP request, so nothing beyond that proxy was tested".into(),
        ),
        _ => (Finding::Ok, "which accepted the connection".into()),
    }
}
