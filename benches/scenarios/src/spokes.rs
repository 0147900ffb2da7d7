//! Runs many clusters that dial out to one hub, and the hub's callers of those clusters. Each spoke is a
//! complete cluster in this process, with an in-memory store.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use meshpact::{
    Cluster, Consumer, HttpClient, Remote, Source, Target,
    model::{Protocol, policy::ServiceDefaults},
};
use serde_json::json;
use tokio::time::{interval_at, sleep};

use crate::{Outcome, calls::Hello, harness, hub::JOINING_AT_ONCE};

/// How often each spoke is called while the hub is under calls.
const CALL_INTERVAL: Duration = Duration::from_secs(1);

/// Peers `count` spokes with the server at `address`, and reports when each has a tunnel open.
///
/// Each message from the harness then starts one phase. A number calls every spoke for that many
/// seconds, and anything else calls every spoke until it has answered.
pub async fn run(address: &str, count: usize) -> Outcome {
    let hub = Remote::builder().address(address).connect().await?;
    let names = Vec::from_iter((0..count).map(|number| format!("spoke-{number}")));
    let started = Instant::now();
    let joins = stream::iter(&names).map(|name| join(&hub, name));
    let _spokes: Vec<_> = joins
        .buffer_unordered(JOINING_AT_ONCE)
        .try_collect()
        .await?;
    let mut peerings = hub.peerings().list().await?;
    peerings
        .wait_for(|all| all.iter().filter(|it| !it.tunnels.is_empty()).count() == count)
        .await;
    harness::send(&json!({"joined_s": started.elapsed().as_secs_f64()}));

    let client = hub.workload("billing").await?.http_client();
    let targets = Vec::from_iter(names.iter().map(|name| Target::peer(name, "till")));
    while let Some(message) = harness::receive().await? {
        let started = Instant::now();
        let Some(seconds) = message.as_u64() else {
            let calls = stream::iter(&targets).map(|target| call_until_answered(&client, target));
            calls.buffer_unordered(JOINING_AT_ONCE).count().await;
            harness::send(&json!({"all_answered_s": started.elapsed().as_secs_f64()}));
            continue;
        };
        let callers = targets
            .iter()
            .map(|target| call_regularly(&client, target, seconds));
        let mut delays = try_join_all(callers).await?.concat();
        delays.sort();
        let percentile = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e3;
        harness::send(&json!({"call_p50_ms": percentile(50), "call_p99_ms": percentile(99)}));
    }
    Ok(json!({}))
}

/// Starts the spoke `name`, which exports the HTTP service `till` to the hub.
async fn join(hub: &Remote, name: &str) -> Outcome<Cluster> {
    let spoke = Cluster::builder(name)
        .without_peering_port()
        .dial_out()
        .start()
        .await?;
    spoke
        .config()
        .write(ServiceDefaults::new("till").protocol(Protocol::Http))
        .await?;
    spoke.exports().add("till", Consumer::peer("hub")).await?;
    spoke
        .intentions()
        .allow(Source::peer("hub", "billing"), "till")
        .await?;
    let till = spoke.workload("till").await?.listen("127.0.0.1:0").await?;
    tokio::spawn(till.serve_http(Hello));
    let token = hub.peerings().generate_token(name).await?;
    spoke.peerings().establish("hub", &token).await?;
    Ok(spoke)
}

async fn call(client: &HttpClient, target: &Target) -> Outcome<()> {
    let response = client.get(target, "/").await?;
    if !response.status().is_success() {
        return Err(format!("a spoke has answered with {}", response.status()).into());
    }
    response.into_body().bytes(1 << 10).await?;
    Ok(())
}

async fn call_until_answered(client: &HttpClient, target: &Target) {
    while call(client, target).await.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
}

/// Calls `target` once in each second, and returns how long each call has taken.
async fn call_regularly(
    client: &HttpClient,
    target: &Target,
    seconds: u64,
) -> Outcome<Vec<Duration>> {
    let first_call = tokio::time::Instant::now() + CALL_INTERVAL.mul_f64(fastrand::f64());
    let mut ticks = interval_at(first_call, CALL_INTERVAL);
    let mut delays = Vec::new();
    for _ in 0..seconds {
        ticks.tick().await;
        let started = Instant::now();
        call(client, target).await?;
        delays.push(started.elapsed());
    }
    Ok(delays)
}
