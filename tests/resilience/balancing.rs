//! Balancing by latency and by locality, and across several peers at once.

use std::time::Duration;

use meshpact::{
    ErrorKind,
    model::{
        ConfigEntry, Locality,
        policy::{Balancing, Destination, ProxyDefaults, ServiceResolver},
    },
};
use serde_json::json;

use crate::{fleet::*, harness::*};

const SLOW: Behaviour = Behaviour::Slow(Duration::from_millis(500));
/// The step by which a paused clock is advanced while requests run.
const TICK: Duration = Duration::from_millis(1);

#[tokio::test]
async fn peak_ewma_prefers_the_faster_instance_until_that_is_busy() {
    let east = open_cluster("east", "http").await;
    let resolver = ServiceResolver::new("api").balancing(Balancing::PeakEwma);
    east.config().write(resolver).await.unwrap();
    let fast = Member::start(&east, "api", "fast").await;
    let slow = Member::start(&east, "api", "slow").await;
    let web = workload(&east, "web").await;
    let clock = Clock::pause();
    fast.set(Behaviour::Slow(Duration::from_millis(20)));
    slow.set(SLOW);
    let tally = clock.run(TICK, tally(&web, "api", "/", 20)).await;
    assert_eq!(tally["slow"], 1);

    // The clock now stands still, so each request stays active.
    let mut active = Vec::new();
    while slow.requests() == 1 {
        active.push(begin_request(&web, &[&fast, &slow]).await);
    }
    assert!((2..30).contains(&active.len()), "{}", active.len());
}

#[tokio::test]
async fn peak_ewma_avoids_an_instance_that_refuses_every_request_at_once() {
    let east = open_cluster("east", "http").await;
    let resolver = ServiceResolver::new("api").balancing(Balancing::PeakEwma);
    east.config().write(resolver).await.unwrap();
    let serving = Member::start(&east, "api", "serving").await;
    let refusing = Member::start(&east, "api", "refusing").await;
    let web = workload(&east, "web").await;
    let clock = Clock::pause();
    serving.set(Behaviour::Slow(Duration::from_millis(20)));
    refusing.set(Behaviour::Forbidding);
    let tally = clock.run(TICK, tally(&web, "api", "/", 50)).await;
    assert!(tally["refusing"] <= 12, "{tally:?}");
}

#[tokio::test]
async fn errors_are_not_compared_with_the_idle_instances_of_another_zone() {
    let east = open_cluster("east", "http").await;
    let resolver = ServiceResolver::new("api").prioritize_by_locality(true);
    east.config().write(resolver).await.unwrap();
    let here = Locality::new("eu", "a");
    let near = Member::start_at(&east, "api", "near", here.clone()).await;
    let _far = Member::start_at(&east, "api", "far", Locality::new("eu", "b")).await;
    let web = workload(&east, "web").await;
    web.set_locality(here);
    near.set(Behaviour::FailingEverySecond);
    assert_eq!(answered_by(&web, "api", "/", 40).await, ["near"]);
}

#[tokio::test]
async fn calls_stay_in_their_zone_and_then_in_their_region() {
    let _clock = Clock::pause();
    let east = open_cluster("east", "http").await;
    let defaults = ProxyDefaults::new().protocol(meshpact::model::Protocol::Http);
    east.config()
        .write(defaults.prioritize_by_locality(true))
        .await
        .unwrap();
    let here = Locality::new("eu", "a");
    let zone = Member::start_at(&east, "api", "zone", here.clone()).await;
    let region = Member::start_at(&east, "api", "region", Locality::new("eu", "b")).await;
    Member::start_at(&east, "api", "far", Locality::new("us", "a")).await;
    let everywhere = ["far", "region", "zone"];
    let web = workload(&east, "web").await;
    assert_eq!(answered_by(&web, "api", "/", 12).await, everywhere);
    web.set_locality(here.clone());
    assert_eq!(answered_by(&web, "api", "/", 12).await, ["zone"]);
    for (member, next) in [(&zone, "region"), (&region, "far")] {
        member.set(Behaviour::Failing);
        tally(&web, "api", "/", 5).await;
        assert_eq!(answered_by(&web, "api", "/", 12).await, [next]);
        member.set(Behaviour::Healthy);
    }

    // A listener gives its workload a locality, and a resolver overrides `proxy-defaults`.
    let shop = workload(&east, "shop").await;
    let _listener = shop
        .listener()
        .locality(here)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    assert_eq!(answered_by(&shop, "api", "/", 12).await, ["zone"]);
    let resolver = ServiceResolver::new("api").prioritize_by_locality(false);
    east.config().write(resolver).await.unwrap();
    eventually(async || answered_by(&shop, "api", "/", 12).await == everywhere).await;
}

#[tokio::test]
async fn a_sidecar_takes_its_locality_from_its_registration() {
    let east = open_cluster("east", "http").await;
    let resolver = json!({"Kind": "service-resolver", "Name": "api", "PrioritizeByLocality": {"Mode": "failover"}});
    configure(&east, [resolver]).await;
    Member::start_at(&east, "api", "a", Locality::new("eu", "a")).await;
    Member::start_at(&east, "api", "b", Locality::new("eu", "b")).await;
    let port = free_port();
    let registration = json!({
        "Locality": {"Region": "eu", "Zone": "b"},
        "Proxy": {"Upstreams": [{"DestinationName": "api", "LocalBindPort": port}]},
    });
    let _web = registered_sidecar(&east, "web", registration).await;
    for _ in 0..6 {
        assert_eq!(raw_get(dial(port).await, "/", "").await.1, "b");
    }
}

#[tokio::test]
async fn a_service_that_is_live_in_several_peers_is_balanced_by_latency() {
    let home = open_cluster("home", "http").await;
    let local = Member::start(&home, "api", "home").await;
    let web = workload(&home, "web").await;
    let mut peers = Vec::new();
    for name in ["east", "west"] {
        let cluster = open_cluster(name, "http").await;
        let member = Member::start(&cluster, "api", name).await;
        peer(&cluster, &home).await;
        export_and_allow(&cluster, "api", "home").await;
        let imported = web.resolve(meshpact::Target::peer(name, "api")).await;
        wait_for_value(imported, |endpoints| !endpoints.is_empty()).await;
        peers.push((cluster, member));
    }
    let targets = ["east", "west"].map(|name| Destination::new().peer(name));
    let resolver = ServiceResolver::new("api").balance_across("*", targets);
    home.config().write(resolver).await.unwrap();
    let stored = home
        .config()
        .read::<ServiceResolver>("api")
        .await
        .unwrap()
        .unwrap();
    assert!(stored.balances_across("*"));
    wait_for_value(web.resolve("api").await, |endpoints| endpoints.len() == 3).await;

    let clock = Clock::pause();
    local.set(SLOW);
    peers[0].1.set(SLOW);
    let tally = clock.run(TICK, tally(&web, "api", "/", 60)).await;
    // Each call compares two of the three, so the fast peer is in two thirds of the draws.
    assert!(tally["west"] >= 25, "{tally:?}");
    assert_eq!(tally.len(), 3, "{tally:?}");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    let by_latency = json!({"*": {"Service": "b", "Policy": {"Mode": "balance-by-latency"}}});
    for (kind, mut entry, field) in [
        (
            ErrorKind::Invalid,
            json!({"Failover": by_latency, "LoadBalancer": {"Policy": "maglev"}}),
            "LoadBalancer.Policy",
        ),
        (
            ErrorKind::Unsupported,
            json!({"PrioritizeByLocality": {"Mode": "nearest"}}),
            "PrioritizeByLocality.Mode",
        ),
    ] {
        entry["Kind"] = "service-resolver".into();
        entry["Name"] = "api".into();
        assert_error(ConfigEntry::from_json(entry.to_string()), kind, field);
    }
}
