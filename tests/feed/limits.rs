//! Tests of `Limits::max_subscriptions`.

use meshpact::ErrorKind;
use serde_json::{Value, json};

use crate::{api::Api, harness::*, raw::*, support::*};

/// Starts a server that allows 16 subscriptions, and 3 more to clients without a token.
async fn start_server() -> Api {
    let limits = limits(|limits| {
        limits.max_subscriptions = 16;
        limits.max_waiting_queries = 3;
    });
    Api::start_with_acls(cluster_builder("east").limits(limits)).await
}

async fn new_token(server: &Api) -> String {
    Reader::create(server, &["db"]).await.secret
}

/// Asks for 10 subscriptions on a new feed. Returns the feed, and how many of them it was granted.
async fn take_all(server: &Api, token: &str) -> (RawFeed, usize) {
    let mut feed = RawFeed::connect(server.address(), token).await;
    let wanted = (0..10).map(|id| json!({"ID": id, "Topic": instances_topic("db")}));
    let request = json!({"Subscribe": Value::from_iter(wanted)});
    let refusals = failures(&feed.request(request).await);
    assert!(refusals.iter().all(|status| *status == 503), "{refusals:?}");
    (feed, 10 - refusals.len())
}

#[tokio::test]
async fn one_token_gets_a_quarter_of_the_subscriptions_and_returns_those_that_it_ends() {
    let server = start_server().await;
    let token = &server.admin_token;
    let (mut first, first_share) = take_all(&server, token).await;
    assert_eq!(first_share, 4);
    assert_eq!(take_all(&server, token).await.1, 0);
    let (other, other_share) = take_all(&server, &new_token(&server).await).await;
    assert_eq!(other_share, 4);

    register(&server.cluster, "db", 1).await;
    assert_eq!(ports_put(&first.catch_up().await), [1; 4]);

    first.request(json!({"Unsubscribe": [0]})).await;
    let (_second, second_share) = take_all(&server, token).await;
    assert_eq!(second_share, 1);
    drop((first, other));
    eventually(async || gauge(&server, "meshpact_feed_subscriptions") == 1).await;
    assert_eq!(take_all(&server, token).await.1, 3);
}

#[tokio::test]
async fn one_client_gets_half_of_the_subscriptions() {
    let limits = limits(|limits| limits.max_subscriptions = 16);
    let server = Api::from_builder(cluster_builder("east").limits(limits)).await;
    let first = take_all(&server, "").await;
    let second = take_all(&server, "").await;
    assert_eq!((first.1, second.1), (8, 8));
    assert_eq!(take_all(&server, "").await.1, 0);
}

#[tokio::test]
async fn a_subscription_that_an_agent_could_not_pass_on_fails_alone() {
    let server = start_server().await;
    let mut feed = RawFeed::connect(server.address(), &server.admin_token).await;
    let huge = json!({"ID": 1, "Topic": instances_topic("db"), "Token": "x".repeat(9000)});
    assert_eq!(
        failures(&feed.request(json!({"Subscribe": [huge]})).await),
        [413]
    );
    register(&server.cluster, "db", 1).await;
    assert_eq!(
        ports_put(&feed.subscribe(2, instances_topic("db")).await),
        [1]
    );
}

#[tokio::test]
async fn clients_without_a_valid_token_have_an_allowance_of_their_own() {
    let server = start_server().await;
    let (_anonymous, share) = take_all(&server, "").await;
    assert_eq!(share, 3);
    for token in ["", "not-a-token"] {
        assert_eq!(take_all(&server, token).await.1, 0, "{token:?}");
    }
    let first = take_all(&server, &server.admin_token).await;
    let second = take_all(&server, &new_token(&server).await).await;
    assert_eq!((first.1, second.1), (4, 4));
}

#[tokio::test]
async fn a_watch_beyond_the_limit_fails_until_another_is_dropped() {
    let server = start_server().await;
    let client = try_connect(server.address(), &server.admin_token).await;
    let client = client.unwrap();
    let mut watches = Vec::new();
    for name in ["a", "b", "c", "d"] {
        watches.push(watch_instances(&client, name).await);
    }
    assert_error(
        with_timeout(client.catalog().instances("e")).await,
        ErrorKind::Unavailable,
        "limit on subscriptions",
    );
    watches.pop();
    register(&server.cluster, "e", 1).await;
    assert_eq!(ports(&watch_instances(&client, "e").await.get()), [1]);
}
