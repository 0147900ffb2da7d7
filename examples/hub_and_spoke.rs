//! Two spokes peer with one hub. Each runs its own `api`, and fails over to the hub's.
//!
//! Under steady requests, `north` loses its instances and then gets one back.

use std::time::{Duration, Instant};

use axum::Router;
use meshpact::{Cluster, Consumer, Source, Target, Workload, model::ConfigEntry};
use tokio::{sync::watch, task::JoinHandle};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const HTTP: &str =
    r#"{"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}}"#;
const FAILOVER: &str = r#"{"Kind": "service-resolver", "Name": "api", "Failover": {"*": {"Targets": [{"Peer": "hub"}]}}}"#;

#[derive(Default)]
struct Tally {
    answered_by: String,
    /// How many answers in a row have come from there.
    streak: usize,
    requests: usize,
    failures: usize,
}

async fn cluster(name: &str) -> Result<Cluster> {
    let cluster = Cluster::builder(name)
        .gateway("127.0.0.1:0")
        .start()
        .await?;
    cluster
        .config()
        .write(ConfigEntry::from_json(HTTP)?)
        .await?;
    Ok(cluster)
}

async fn spoke(name: &str, hub: &Cluster) -> Result<Cluster> {
    let spoke = cluster(name).await?;
    spoke
        .peerings()
        .establish("hub", &hub.peerings().generate_token(name).await?)
        .await?;
    spoke
        .config()
        .write(ConfigEntry::from_json(FAILOVER)?)
        .await?;
    spoke.intentions().allow("web", "api").await?;
    // All that the spoke has goes to the hub, and all that the hub has to the spoke.
    spoke.exports().add("*", Consumer::peer("hub")).await?;
    hub.exports().add("*", Consumer::peer(name)).await?;
    hub.intentions()
        .allow(Source::peer(name, "web"), "api")
        .await?;
    Ok(spoke)
}

/// An instance that answers with its cluster's name.
async fn serve(cluster: &Cluster, service: &str) -> Result<Workload> {
    let (workload, name) = (
        cluster.workload(service).await?,
        cluster.datacenter().to_string(),
    );
    tokio::spawn(
        workload
            .listen("127.0.0.1:0")
            .await?
            .serve_http(Router::new().fallback(async move || name)),
    );
    Ok(workload)
}

async fn call(web: &Workload, target: Target) -> Result<String> {
    let (head, body) = web.http_client().get(target, "/").await?.into_parts();
    let text = String::from_utf8(body.bytes(4096).await?.into())?;
    if head.status.is_success() {
        Ok(text)
    } else {
        Err(text.into())
    }
}

fn call_steadily(web: Workload, tally: watch::Sender<Tally>) -> JoinHandle<()> {
    tokio::spawn(async move {
        loop {
            let answer = call(&web, "api".into()).await;
            tally.send_modify(|tally| {
                tally.requests += 1;
                match answer {
                    Ok(name) if name == tally.answered_by => tally.streak += 1,
                    Ok(name) => (tally.answered_by, tally.streak) = (name, 1),
                    Err(_) => tally.failures += 1,
                }
            });
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
}

#[tokio::main]
async fn main() -> Result {
    let hub = cluster("hub").await?;
    let (north, south) = (spoke("north", &hub).await?, spoke("south", &hub).await?);
    serve(&hub, "api").await?;
    serve(&south, "ledger").await?;
    let instances = [serve(&north, "api").await?, serve(&north, "api").await?];
    let web = north.workload("web").await?;
    call(&web, Target::peer("hub", "api")).await?;

    let (sender, mut tally) = watch::channel(Tally::default());
    let calls = call_steadily(web.clone(), sender);
    tally
        .wait_for(|tally| tally.streak >= 50 && tally.answered_by == "north")
        .await?;
    println!("north's api answers");

    let stopped = Instant::now();
    for instance in instances {
        instance.shutdown(Duration::ZERO).await;
    }
    tally.wait_for(|tally| tally.answered_by == "hub").await?;
    println!(
        "it stops, and the hub's answers after {} ms",
        stopped.elapsed().as_millis()
    );
    tally.wait_for(|tally| tally.streak >= 50).await?;

    let started = Instant::now();
    serve(&north, "api").await?;
    tally.wait_for(|tally| tally.answered_by == "north").await?;
    println!(
        "it starts again, and traffic is home after {} ms",
        started.elapsed().as_millis()
    );
    tally.wait_for(|tally| tally.streak >= 50).await?;
    calls.abort();
    println!(
        "{} of {} requests failed",
        tally.borrow().failures,
        tally.borrow().requests
    );

    // The hub imports south's `ledger`, and does not pass it on.
    hub.catalog()
        .imported_services("south")
        .await?
        .wait_for(|all| !all.is_empty())
        .await;
    let ways = ["south", "hub"].map(|peer| call(&web, Target::peer(peer, "ledger")));
    for outcome in futures_util::future::join_all(ways).await {
        println!(
            "north calls south's ledger: {}",
            outcome.err().ok_or("a spoke has reached another")?
        );
    }
    Ok(())
}
