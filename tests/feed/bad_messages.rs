//! Tests that a bad message affects only the client that sent it, at a server and at an agent.

use serde_json::json;

use crate::{api::Api, harness::*, raw::*};

#[tokio::test]
async fn a_malformed_or_oversized_message_closes_only_its_own_connection() {
    let server = Api::start("east").await;
    let agent = TappedAgent::start(&server).await;
    let messages = [
        frame(""),
        frame("not JSON"),
        frame([0xff, 0xfe, 0]),
        frame("7"),
        frame(r#"{"ID": -1}"#),
        frame(r#"{"Subscribe": [{"ID": 1}]}"#),
        frame(r#"{"Subscribe": [{"ID": 1, "Topic": "Roots", "Resume": ["x"]}]}"#),
        frame(format!(r#"{{"Unknown": {}"#, "[".repeat(50_000))),
        // These are lengths without a message, which the other end must not wait for.
        ((256_u32 << 10) + 1).to_be_bytes().into(),
        u32::MAX.to_be_bytes().into(),
    ];
    for (node, service) in [(&server, "a"), (&agent.api, "b")] {
        let mut bystander = RawFeed::connect(node.address(), "").await;
        bystander.subscribe(1, instances_topic(service)).await;
        let subscriptions = gauge(node, "meshpact_feed_subscriptions");
        for (port, message) in (1..).zip(&messages) {
            let mut feed = RawFeed::connect(node.address(), "").await;
            feed.subscribe(9, instances_topic(service)).await;
            feed.send_bytes(message).await;
            feed.wait_until_closed().await;
            register(&server.cluster, service, port).await;
            assert_eq!(ports_put(&bystander.catch_up().await), [u64::from(port)]);
        }
        assert_eq!(gauge(node, "meshpact_feed_subscriptions"), subscriptions);
    }
}

#[tokio::test]
async fn an_unknown_topic_fails_only_its_subscription_and_unknown_fields_are_ignored() {
    let server = Api::start("east").await;
    let agent = TappedAgent::start(&server).await;
    for (node, service) in [(&server, "a"), (&agent.api, "b")] {
        register(&server.cluster, service, 1).await;
        let mut feed = RawFeed::connect(node.address(), "").await;
        let request = json!({
            "Subscribe": [
                {"ID": 1, "Topic": {"FromALaterRelease": 1}},
                {"ID": 2, "Topic": instances_topic("not\ta name")},
                {"ID": 3, "Topic": instances_topic(service), "Resume": [], "Unknown": 1},
            ],
            "Unsubscribe": [99],
            "Unknown": {"a": 1},
        });
        let events = feed.request(request).await;
        assert_eq!(failures(&events), [400, 400]);
        assert_eq!(ports_put(&events), [1]);

        assert_eq!(failures(&feed.subscribe(3, json!("Roots")).await), [400]);
        register(&server.cluster, service, 2).await;
        assert_eq!(ports_put(&feed.catch_up().await), [2]);
    }
}

#[tokio::test]
async fn a_message_that_never_ends_holds_nobody_up() {
    let server = Api::start("east").await;
    let mut unfinished = [
        RawFeed::connect(server.address(), "").await,
        RawFeed::connect(server.address(), "").await,
    ];
    let request = json!({"Subscribe": [{"ID": 1, "Topic": instances_topic("db")}], "More": true});
    let message = frame(request.to_string());
    unfinished[0].send_bytes(&message).await;
    unfinished[1].send_bytes(&message[..20]).await;

    let client = server.remote().await;
    let db = watch_instances(&client, "db").await;
    register(&server.cluster, "db", 1).await;
    until_ports(&db, &[1]).await;
    for feed in &mut unfinished {
        assert_eq!(feed.next_update().await.unwrap().get("Events"), None);
    }
}

#[tokio::test]
async fn a_request_without_an_upgrade_is_told_which_protocol_to_ask_for() {
    let server = Api::start("east").await;
    let agent = TappedAgent::start(&server).await;
    for node in [&server, &agent.api] {
        let reply = node.get("meshpact/feed").await;
        reply.assert_status_and_body(426, "meshpact-feed/1");
    }
}
