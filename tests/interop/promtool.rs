//! Runs Prometheus' linter, `promtool`, on the metrics of every component that has metrics.

use std::fs;

use meshpact::{Cluster, Gateway, Remote, Server, Target, parts::MemoryStore};

use crate::{
    process::{command, installed_path, run},
    support::*,
};

async fn lint(metrics: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, metrics).unwrap();
    let mut promtool = command(installed_path("MESHPACT_PROMTOOL"));
    promtool
        .args(["check", "metrics"])
        .stdin(file.reopen().unwrap());
    run(promtool).await
}

#[tokio::test]
#[ignore = "needs promtool; run scripts/interop"]
async fn promtool_accepts_the_metrics() {
    let east = Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    let server = Server::builder(&east).bind("127.0.0.1:0").await.unwrap();
    let agent = Server::agent(
        Remote::builder().address(server.local_addr()),
        MemoryStore::new(),
    );
    let agent = agent.node_name("n1").bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    peer(&east, &west).await;
    configure(&east, [default_protocol_entry("http")]).await;
    let api =
        TestSidecar::inbound(&east, "api", serve_plain_http(error_status_router()).await).await;
    let web = workload(&west, "web").await;
    export_and_allow(&east, "api", "west").await;
    get_repeatedly(&web, Target::peer("east", "api"), ("/", 200), 3).await;
    eventually(async || server.metrics().edges().len() == 2).await;

    let expected_metrics = [
        (
            server.metrics(),
            "reported_requests_total peering_active peering_data_age_seconds store_reachable certificate_expiring",
        ),
        (agent.metrics(), "servers_reachable view_age_seconds"),
        (
            gateway.metrics(),
            "requests_total latency_seconds_bucket ready certificate_expiry_timestamp_seconds",
        ),
        (
            api.sidecar.metrics(),
            "requests_total latency_seconds_count ready view_age_seconds",
        ),
        (
            web.metrics(),
            "connections_total errors_total denials_total sent_bytes_total received_bytes_total",
        ),
    ];
    for (metrics, names) in expected_metrics {
        let text = metrics.to_string();
        assert!(
            names
                .split(' ')
                .all(|name| text.contains(&format!("\nmeshpact_{name}"))),
            "wanted {names}:\n{text}"
        );
        assert_eq!(lint(&text).await, Ok(String::new()));
        // Make sure that promtool does reject bad input.
        assert!(
            lint(&text.replace("# HELP", "# "))
                .await
                .unwrap_err()
                .contains("no help text")
        );
    }
}
