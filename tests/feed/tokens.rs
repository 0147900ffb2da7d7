//! Tests that an open feed follows the rights of its token. Each test has one client at the server, and
//! one behind an agent whose own token may read every service.

use std::time::Duration;

use meshpact::model::ConfigKind;
use serde_json::json;

use crate::{api::Api, harness::*, raw::*, support::*, tap::Tap};

async fn start_server_and_agent() -> (Api, TappedAgent) {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    register(&server.cluster, "db", 1).await;
    let agent = TappedAgent::start(&server).await;
    (server, agent)
}

#[tokio::test]
async fn narrowing_a_policy_removes_items_and_widening_it_adds_them() {
    let (server, agent) = start_server_and_agent().await;
    register(&server.cluster, "api", 2).await;
    for node in [&server, &agent.api] {
        let reader = Reader::create(&server, &["db"]).await;
        let client = node.remote_with_token(&reader.secret, "default").await;
        let db = watch_instances(&client, "db").await;
        let api = watch_instances(&client, "api").await;
        assert_eq!((ports(&db.get()), ports(&api.get())), (vec![1], vec![]));

        reader.set_services(&server, &["db", "api"]).await;
        until_ports(&api, &[2]).await;
        reader.set_services(&server, &["api"]).await;
        until_ports(&db, &[]).await;
        assert_eq!(ports(&api.get()), [2]);
    }
}

#[tokio::test]
async fn a_workload_rejects_callers_while_its_token_may_not_read_its_intentions() {
    let (server, agent) = start_server_and_agent().await;
    let web = workload(&server.cluster, "web").await;
    let clock = Clock::pause();
    for (node, name) in [(&server, "direct"), (&agent.api, "relayed")] {
        let intentions = server.cluster.intentions();
        intentions.allow("web", name).await.unwrap();
        let rules = format!(r#"service "{name}" {{ policy = "write" }}"#);
        let policy = json!({"Name": name, "Rules": rules});
        let id = server.put("acl/policy", policy.clone()).await["ID"].take();
        let token = json!({"Policies": [{"ID": id}]});
        let token = server.create_token("default", token).await;
        echo_service(&*node.remote_with_token(&token, "default").await, name).await;
        eventually(async || can_call(&web, name).await).await;

        let path = format!("acl/policy/{}", id.as_str().unwrap());
        let rules = format!(r#"service "{name}" {{ policy = "write"  intentions = "deny" }}"#);
        server
            .put(&path, json!({"Name": name, "Rules": rules}))
            .await;
        // A proxy whose token is refused admits callers for another 10 s.
        for _ in 0..120 {
            clock.advance(Duration::from_millis(100)).await;
        }
        assert!(!can_call(&web, name).await);
        server.put(&path, policy).await;
        let recovered = eventually(async || can_call(&web, name).await);
        clock.run(Duration::from_millis(20), recovered).await;
    }
}

#[tokio::test]
async fn deleting_a_token_ends_its_subscriptions() {
    let (server, agent) = start_server_and_agent().await;
    for node in [&server, &agent.api] {
        let reader = Reader::create(&server, &["db"]).await;
        let mut feed = RawFeed::connect(node.address(), &reader.secret).await;
        let events = feed.subscribe(1, instances_topic("db")).await;
        assert_eq!(ports_put(&events), [1]);
        let client = node.remote_with_token(&reader.secret, "default").await;
        let db = watch_instances(&client, "db").await;

        delete_token(&server, &reader.secret).await;
        let later = register(&server.cluster, "db", 2).await;
        for events in [
            feed.catch_up().await,
            feed.subscribe(2, instances_topic("db")).await,
        ] {
            assert_eq!((failures(&events), ports_put(&events)), (vec![403], vec![]));
        }
        eventually(async || db.stale_for().is_some()).await;
        assert_eq!(ports(&db.get()), [1]);
        server.cluster.catalog().deregister(&later).await.unwrap();
    }
}

#[tokio::test]
async fn a_subscription_ends_when_its_token_expires() {
    let (server, agent) = start_server_and_agent().await;
    let clock = Clock::pause();
    let reader = Reader::with_fields(&server, &["db"], json!({"ExpirationTTL": "10s"})).await;
    let mut feeds = Vec::new();
    for node in [&server, &agent.api] {
        let mut feed = RawFeed::connect(node.address(), &reader.secret).await;
        let events = feed.subscribe(1, instances_topic("db")).await;
        assert_eq!(ports_put(&events), [1]);
        feeds.push(feed);
    }
    // Nothing is written, so only the passing of time can end the subscriptions.
    for (seconds, expected) in [(8, &[][..]), (4, &[403])] {
        for _ in 0..seconds * 10 {
            clock.advance(Duration::from_millis(100)).await;
        }
        for feed in &mut feeds {
            assert_eq!(failures(&feed.catch_up().await), expected);
        }
    }
}

#[tokio::test]
async fn the_name_of_an_invisible_item_never_appears_on_the_wire() {
    let (server, agent) = start_server_and_agent().await;
    let mesh = &server.cluster;
    let reader = Reader::create(&server, &["db"]).await;
    let write = async |name: &str| {
        let sources = json!([{"Name": "web", "Action": "allow"}]);
        let intentions = json!({"Kind": "service-intentions", "Name": name, "Sources": sources});
        let resolver = json!({"Kind": "service-resolver", "Name": name});
        configure(mesh, [intentions, resolver]).await;
        register(mesh, name, 1).await
    };
    write("db").await;
    for node in [&server, &agent.api] {
        let old = write("hidden-old").await;
        let tap = Tap::start(node.address()).await;
        let mut feed = RawFeed::connect(tap.address(), &reader.secret).await;
        let topics = [
            json!({"Catalog": "default"}),
            json!({"Services": {"Partition": "default", "Peer": null}}),
            json!({"Entries": [ConfigKind::ServiceResolver, "default"]}),
            json!({"Entries": [ConfigKind::ServiceIntentions, "default"]}),
        ];
        for (id, topic) in (1..).zip(topics) {
            let events = json!(feed.subscribe(id, topic).await).to_string();
            assert!(events.contains("\"db\""), "{events}");
        }
        let events = feed.subscribe(10, instances_topic("hidden-old")).await;
        assert_eq!(events, [json!([10, {"Started": []}])]);

        // An addition, a change, a removal and new rights each take another path through the server.
        let new = write("hidden-new").await;
        feed.catch_up().await;
        let changed = loopback_instance("hidden-new", 1).with_tag("changed");
        mesh.catalog().register(changed).await.unwrap();
        feed.catch_up().await;
        mesh.catalog().deregister(&old).await.unwrap();
        feed.catch_up().await;
        for services in [&[][..], &["db"]] {
            reader.set_services(&server, services).await;
            assert!(!feed.catch_up().await.is_empty());
        }
        let received = tap.take_received();
        assert!(!received.contains("hidden"), "{received}");
        mesh.catalog().deregister(&new).await.unwrap();
    }
}
