//! Tests that the clients of an agent share its stream to the servers, but not each other's rights.

use meshpact::ErrorKind;
use serde_json::json;

use crate::{api::Api, harness::*, raw::*, support::*};

#[tokio::test]
async fn many_proxies_behind_an_agent_share_one_feed_from_the_server() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    echo_service(&server.cluster, "db").await;
    server.cluster.intentions().allow("*", "db").await.unwrap();
    let agent = TappedAgent::start(&server).await;
    let mut proxies = Vec::new();
    for number in 0..20 {
        let name = format!("web{number}");
        let token = service_token(&server, &name).await;
        let client = agent.api.remote_with_token(&token, "default").await;
        let proxy = workload(&client, &name).await;
        assert!(can_call(&proxy, "db").await);
        proxies.push(proxy);
    }
    eventually(async || gauge(&agent.api, "meshpact_feed_clients") == proxies.len()).await;
    assert_eq!(gauge(&server, "meshpact_feed_clients"), 1);
    // The agent also needs a few connections for its heartbeats and for the requests that it forwards.
    let connections = agent.tap.open_connections();
    assert!(connections <= 8, "{connections}");
}

#[tokio::test]
async fn an_agent_never_serves_the_view_of_one_token_to_another() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    register(&server.cluster, "db", 1).await;
    register(&server.cluster, "api", 2).await;
    let agent = TappedAgent::start(&server).await;
    let address = agent.api.address();
    let owner = try_connect(address, &service_token(&server, "db").await).await;
    let owner = owner.unwrap();
    let db = watch_instances(&owner, "db").await;
    let _policy = owner.intentions().policy("db").await.unwrap();
    assert_eq!(ports(&db.get()), [1]);

    let [asks_online, asks_offline] = [
        Reader::create(&server, &["api"]).await,
        Reader::create(&server, &["api"]).await,
    ];
    let other = try_connect(address, &asks_online.secret).await.unwrap();
    assert_eq!(ports(&watch_instances(&other, "db").await.get()), [0; 0]);
    assert_error(other.intentions().policy("db").await, ErrorKind::Denied, "");
    let mut anonymous = RawFeed::connect(address, "").await;
    let events = anonymous.subscribe(1, instances_topic("db")).await;
    assert_eq!(events, [json!([1, {"Started": []}])]);
    let other = try_connect(address, &asks_offline.secret).await.unwrap();
    let api = watch_instances(&other, "api").await;
    assert_eq!(ports(&api.get()), [2]);

    // The agent now has to apply the rules itself.
    agent.cut_off().await;
    assert_eq!(ports(&watch_instances(&other, "db").await.get()), [0; 0]);
    assert!(other.intentions().policy("db").await.is_err());
    let mut unknown = RawFeed::connect(address, "not-a-token").await;
    let events = unknown.subscribe(1, instances_topic("db")).await;
    assert_eq!((failures(&events), ports_put(&events)), (vec![503], vec![]));
}

#[tokio::test]
async fn a_client_gets_what_its_token_may_read_even_if_the_agents_token_may_not() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let agent = TappedAgent::with_rules(&server, r#"service "api" { policy = "read" }"#).await;
    let reader = Reader::create(&server, &["db"]).await;
    let client = agent.api.remote_with_token(&reader.secret, "default").await;
    let db = watch_instances(&client, "db").await;
    register(&server.cluster, "db", 1).await;
    until_ports(&db, &[1]).await;
}
