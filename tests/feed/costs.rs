//! Tests that connections and bytes follow what has changed, and not the size of the cluster.

use meshpact::{
    Consumer, Target, TokenRequest,
    model::{ConfigKind, Health},
};
use serde_json::json;

use crate::{
    api::{Api, connect_remote},
    harness::*,
    raw::*,
    support::*,
    tap::Tap,
};

fn has_critical(instances: &Instances) -> bool {
    instances.iter().any(|it| it.health() == Health::Critical)
}

#[tokio::test]
async fn a_process_with_many_watches_uses_one_connection() {
    let server = Api::start("east").await;
    let tap = Tap::start(server.address()).await;
    let client = connect_remote(tap.address()).await;
    let names: Vec<_> = (0..50).map(|number| format!("s{number}")).collect();
    let opening = names.iter().map(|name| watch_instances(&client, name));
    let watches = futures_util::future::join_all(opening).await;
    let others = (
        client.catalog().services().await.unwrap(),
        client.config().list(ConfigKind::ServiceResolver).await,
        client.intentions().policy("db").await.unwrap(),
        client.identity().roots().await.unwrap(),
        client.peerings().bundles().await.unwrap(),
        client.peerings().list().await.unwrap(),
    );
    for (name, watch) in names.iter().zip(&watches) {
        register(&server.cluster, name, 1).await;
        until_ports(watch, &[1]).await;
    }
    assert_eq!(gauge(&server, "meshpact_feed_clients"), 1);
    // The connection on which the client first contacted the server may still be in its pool.
    assert!(tap.accepted() <= 2, "{}", tap.accepted());

    assert!(gauge(&server, "meshpact_feed_subscriptions") > names.len());
    drop((watches, others));
    eventually(async || gauge(&server, "meshpact_feed_subscriptions") == 0).await;
}

#[tokio::test]
async fn a_change_to_one_instance_of_a_thousand_sends_only_that_instance() {
    let server = Api::start("east").await;
    let keys = register_many(&server.cluster, "db", 1000).await;
    let agent = TappedAgent::start(&server).await;
    let client_tap = Tap::start(agent.api.address()).await;
    let client = connect_remote(client_tap.address()).await;
    let db = watch_instances(&client, "db").await;
    assert_eq!(db.get().len(), 1000);
    let taps = [&agent.tap, &client_tap];
    for tap in taps {
        assert!(tap.take_received().len() > 200_000);
    }

    let catalog = server.cluster.catalog();
    catalog
        .set_health(&keys[500], Health::Critical)
        .await
        .unwrap();
    wait_for_value(Ok(db.clone()), has_critical).await;
    catalog.deregister(&keys[7]).await.unwrap();
    wait_for_value(Ok(db), |instances| instances.len() == 999).await;
    for tap in taps {
        let received = tap.take_received();
        assert!(received.len() < 8000, "{received}");
    }
}

#[tokio::test]
async fn a_workload_is_sent_nothing_about_a_resolver_that_it_does_not_use() {
    let resolver = |name: &str| json!({"Kind": "service-resolver", "Name": name});
    let server = Api::start("east").await;
    configure(&server.cluster, [resolver("unrelated-old")]).await;
    echo_service(&server.cluster, "db").await;
    let tap = Tap::start(server.address()).await;
    let client = connect_remote(tap.address()).await;
    let web = workload(&client, "web").await;
    let endpoints = web.resolve("db").await;
    assert_eq!(endpoints.as_ref().unwrap().get().len(), 1);

    configure(&server.cluster, [resolver("unrelated-new")]).await;
    // The feed is ordered, so once this write has arrived, the one before it would have too.
    let mut redirect = resolver("db");
    redirect["Redirect"] = json!({"Service": "nowhere"});
    configure(&server.cluster, [redirect]).await;
    wait_for_value(endpoints, Vec::is_empty).await;
    let received = tap.take_received();
    assert!(received.contains("nowhere"));
    assert!(!received.contains("unrelated"), "{received}");
}

#[tokio::test]
async fn a_client_that_does_not_read_skips_versions_and_holds_nobody_up() {
    const WRITES: u16 = 400;
    let server = Api::start("east").await;
    let mut stalled = RawFeed::connect(server.address(), "").await;
    stalled.subscribe(1, instances_topic("db")).await;
    let mut reading = RawFeed::connect(server.address(), "").await;
    reading.subscribe(1, instances_topic("db")).await;

    // The versions add up to 12 MB, which is several times what the sockets can buffer.
    let mut instance = loopback_instance("db", 1);
    let padding = (0..60).map(|key| (format!("key{key}"), "x".repeat(500)));
    instance.service.meta.extend(padding);
    for port in 1..=WRITES {
        instance.service.port = port;
        let catalog = server.cluster.catalog();
        catalog.register(instance.clone()).await.unwrap();
        assert_eq!(ports_put(&reading.catch_up().await), [u64::from(port)]);
    }
    let versions = ports_put(&stalled.catch_up().await);
    assert!(versions.len() < usize::from(WRITES / 2), "{versions:?}");
    assert!(versions.is_sorted());
    assert_eq!(versions.last(), Some(&WRITES.into()));
}

#[tokio::test]
async fn a_health_change_in_a_large_service_sends_a_peer_few_bytes() {
    let (east, west) = tokio::join!(cluster("east"), cluster("west"));
    let keys = register_many(&east, "db", 500).await;
    let tap = Tap::start(east.peering_addr().unwrap()).await;
    let request = TokenRequest::new("west").external_address(tap.address());
    let token = east.peerings().generate_token(request).await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    let exports = east.exports();
    exports.add("db", Consumer::peer("west")).await.unwrap();
    let imported = west.catalog().instances(Target::peer("east", "db")).await;
    wait_for_value(imported.clone(), |instances| instances.len() == 500).await;
    let whole = tap.take_received().len();

    east.catalog()
        .set_health(&keys[250], Health::Critical)
        .await
        .unwrap();
    let instances = wait_for_value(imported, has_critical).await;
    let change = tap.take_received().len();
    assert!(change * 10 < whole, "{change} of {whole} bytes");
    let critical = instances.iter().filter(|it| it.health() != Health::Passing);
    assert_eq!(ports(&critical.cloned().collect()), [251]);
    assert_eq!(instances.len(), 500);
}
