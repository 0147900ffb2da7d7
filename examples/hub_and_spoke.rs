//! Failover to a peer, in a hub-and-spoke topology.
//!
//! The clusters `north` and `south` each peer with `hub`, and are configured to fail over to the
//! hub's `api`. While a client in `north` sends a steady stream of requests, north's own `api`
//! instances stop, and later a new instance starts. Finally, the example shows that one spoke
//! cannot reach the other through the hub.

use std::time::{Duration, Instant};

use axum::Router;
use meshpact::{
    Cluster, Consumer, Source, Target, Workload,
    model::{
        Protocol,
        policy::{Destination, ProxyDefaults, ServiceResolver},
    },
};
use tokio::{sync::watch, task::JoinHandle};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What the client has seen so far.
#[derive(Default)]
struct Stats {
    /// The cluster that served the latest successful request.
    served_by: String,
    /// How many successful requests in a row that cluster has served.
    streak: usize,
    requests: usize,
    failures: usize,
}

/// Starts a cluster that has a mesh gateway, and whose services all speak HTTP.
async fn start_cluster(name: &str) -> Result<Cluster> {
    let cluster = Cluster::builder(name)
        .gateway("127.0.0.1:0")
        .start()
        .await?;
    cluster
        .config()
        .write(ProxyDefaults::new().protocol(Protocol::Http))
        .await?;
    Ok(cluster)
}

/// Starts a cluster that is peered with `hub`, and whose `api` fails over to the hub's.
async fn start_spoke(name: &str, hub: &Cluster) -> Result<Cluster> {
    let spoke = start_cluster(name).await?;
    spoke
        .peerings()
        .establish("hub", &hub.peerings().generate_token(name).await?)
        .await?;
    spoke
        .config()
        .write(ServiceResolver::new("api").failover("*", [Destination::new().peer("hub")]))
        .await?;
    spoke.intentions().allow("web", "api").await?;
    // The spoke and the hub export all of their services to each other.
    spoke.exports().add("*", Consumer::peer("hub")).await?;
    hub.exports().add("*", Consumer::peer(name)).await?;
    hub.intentions()
        .allow(Source::peer(name, "web"), "api")
        .await?;
    Ok(spoke)
}

/// Starts an instance of `service` that responds to every request with its cluster's name.
async fn serve(cluster: &Cluster, service: &str) -> Result<Workload> {
    let workload = cluster.workload(service).await?;
    let name = cluster.datacenter().to_string();
    let app = Router::new().fallback(async move || name);
    let listener = workload.listen("127.0.0.1:0").await?;
    tokio::spawn(listener.serve_http(app));
    Ok(workload)
}

/// Sends `GET /` to `target` and returns the response body. An error status becomes an `Err`.
async fn call(web: &Workload, target: Target) -> Result<String> {
    let (head, body) = web.http_client().get(target, "/").await?.into_parts();
    let text = String::from_utf8(body.bytes(4096).await?.into())?;
    if head.status.is_success() {
        Ok(text)
    } else {
        Err(text.into())
    }
}

/// Spawns a task that calls `api` every 5 ms and records the outcomes in `stats`.
fn spawn_client(web: Workload, stats: watch::Sender<Stats>) -> JoinHandle<()> {
    tokio::spawn(async move {
        loop {
            let response = call(&web, "api".into()).await;
            stats.send_modify(|stats| {
                stats.requests += 1;
                match response {
                    Ok(name) if name == stats.served_by => stats.streak += 1,
                    Ok(name) => {
                        stats.served_by = name;
                        stats.streak = 1;
                    }
                    Err(_) => stats.failures += 1,
                }
            });
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
}

#[tokio::main]
async fn main() -> Result {
    let hub = start_cluster("hub").await?;
    let north = start_spoke("north", &hub).await?;
    let south = start_spoke("south", &hub).await?;
    serve(&hub, "api").await?;
    serve(&south, "ledger").await?;
    let instances = [serve(&north, "api").await?, serve(&north, "api").await?];
    let web = north.workload("web").await?;
    call(&web, Target::peer("hub", "api")).await?;

    let (sender, mut stats) = watch::channel(Stats::default());
    let client = spawn_client(web.clone(), sender);
    stats
        .wait_for(|stats| stats.streak >= 50 && stats.served_by == "north")
        .await?;
    println!("north's api serves the requests");

    let stopped = Instant::now();
    for instance in instances {
        instance.shutdown(Duration::ZERO).await;
    }
    stats.wait_for(|stats| stats.served_by == "hub").await?;
    println!(
        "north's api stops, and requests fail over to the hub after {} ms",
        stopped.elapsed().as_millis()
    );
    stats.wait_for(|stats| stats.streak >= 50).await?;

    let started = Instant::now();
    serve(&north, "api").await?;
    stats.wait_for(|stats| stats.served_by == "north").await?;
    println!(
        "north's api starts again, and requests return to it after {} ms",
        started.elapsed().as_millis()
    );
    stats.wait_for(|stats| stats.streak >= 50).await?;
    client.abort();
    println!(
        "{} of {} requests failed",
        stats.borrow().failures,
        stats.borrow().requests
    );

    // The hub imports south's `ledger`, but does not re-export it. So north can reach `ledger`
    // neither directly nor through the hub.
    hub.catalog()
        .imported_services("south")
        .await?
        .wait_for(|services| !services.is_empty())
        .await;
    let attempts = ["south", "hub"].map(|peer| call(&web, Target::peer(peer, "ledger")));
    for outcome in futures_util::future::join_all(attempts).await {
        println!(
            "north calls south's ledger: {}",
            outcome.err().ok_or("a spoke has reached another")?
        );
    }
    Ok(())
}
