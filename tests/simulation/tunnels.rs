//! Checks the tunnels between two peered clusters, of which either may have a gateway that dials out.

use meshpact::{Cluster, Consumer, Source, Target};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::time;

/// The service that is exported at the end of a simulation, to make a real call through each tunnel.
pub const PROBE: &str = "probe";

/// Returns an error unless both clusters list a tunnel from `exporter` to `importer` if one
/// `is_expected`, and none otherwise.
pub async fn check_status(
    exporter: &Cluster,
    importer: &Cluster,
    is_expected: bool,
) -> Result<(), String> {
    for (cluster, peer, is_outbound) in [(exporter, importer, true), (importer, exporter, false)] {
        let status = cluster
            .peerings()
            .get(peer.datacenter().as_str())
            .await
            .unwrap()
            .get();
        let tunnels = status.iter().flat_map(|peering| &peering.tunnels);
        let count = tunnels
            .filter(|tunnel| tunnel.is_outbound == is_outbound)
            .count();
        if count != usize::from(is_expected) {
            let expected = if is_expected { "a tunnel" } else { "no tunnel" };
            let name = cluster.datacenter();
            return Err(format!(
                "{name} should have {expected}, and has the peering {status:?}"
            ));
        }
    }
    Ok(())
}

/// Exports a new service, and calls it through the tunnel until it answers with its caller's name.
pub async fn call_through(exporter: &Cluster, importer: &Cluster) {
    let peer = importer.datacenter().as_str();
    let mut listener = exporter
        .workload(PROBE)
        .await
        .unwrap()
        .listen("127.0.0.1:0")
        .await
        .unwrap();
    exporter
        .exports()
        .add(PROBE, Consumer::peer(peer))
        .await
        .unwrap();
    exporter
        .intentions()
        .allow(Source::peer(peer, "caller"), PROBE)
        .await
        .unwrap();
    let serving = tokio::spawn(async move {
        while let Ok(mut stream) = listener.accept().await {
            let caller = stream.caller().to_string();
            _ = stream.write_all(caller.as_bytes()).await;
        }
    });
    let caller = importer.workload("caller").await.unwrap();
    let call = async || {
        let mut reply = String::new();
        let target = Target::peer(exporter.datacenter().as_str(), PROBE);
        caller
            .connect(target)
            .await?
            .read_to_string(&mut reply)
            .await?;
        Ok::<_, std::io::Error>(reply)
    };
    // Simulated time can run ahead of the real sockets, so a call may time out.
    let attempt = async || {
        time::run_to_completion(call())
            .await
            .map_err(|error| error.to_string())
    };
    assert_eq!(time::retry(attempt).await, format!("caller@{peer}"));
    serving.abort();
}
