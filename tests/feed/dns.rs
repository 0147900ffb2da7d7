//! Tests that an agent answers DNS from its own view, and tests the TTL of the answers.

use std::time::Duration;

use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{
        Name, Record,
        RecordType::{self, A, SRV},
    },
};
use meshpact::{ErrorKind, Server, parts::MemoryStore};
use serde_json::json;
use tokio::net::UdpSocket;

use crate::{api::Api, harness::*, support::*};

async fn query(node: &Server, name: &str, record_type: RecordType) -> Message {
    let name = Name::from_ascii(format!("{name}.consul.")).unwrap();
    let mut message = Message::query();
    message.add_query(Query::query(name, record_type));
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.connect(node.dns_addr().unwrap()).await.unwrap();
    socket.send(&message.to_vec().unwrap()).await.unwrap();
    let mut response = vec![0; 4096];
    let length = with_timeout(socket.recv(&mut response)).await.unwrap();
    Message::from_vec(&response[..length]).unwrap()
}

fn ttls(records: &[Record]) -> Vec<u32> {
    records.iter().map(|record| record.ttl).collect()
}

/// Starts a server with ACLs and the services `s0` to `s9`, and an agent whose DNS may read them.
async fn start_server_and_agent() -> (Api, TappedAgent) {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    for number in 0..10 {
        register(&server.cluster, &format!("s{number}"), 1).await;
    }
    let agent = TappedAgent::start(&server).await;
    let token = json!({"Token": service_token(&server, "dns").await});
    agent.api.put("agent/token/dns", token).await;
    agent.catch_up().await;
    (server, agent)
}

/// Asserts that `agent` knows the service `s<number>` and the server's node, and no absent service.
async fn assert_answers(agent: &Server, number: u32) {
    for name in [&format!("s{number}.service"), "east-server.node"] {
        assert_eq!(query(agent, name, A).await.answers.len(), 1, "{name}");
    }
    let absent = query(agent, &format!("absent{number}.service"), A).await;
    assert_eq!(absent.metadata.response_code, ResponseCode::NXDomain);
}

#[tokio::test]
async fn a_dns_query_at_an_agent_sends_nothing_to_the_server() {
    let (server, agent) = start_server_and_agent().await;
    // With the clock stopped, the agent sends no heartbeats either.
    let clock = Clock::pause();
    clock.advance(Duration::ZERO).await;
    agent.tap.take_sent();
    for number in 0..10 {
        assert_answers(&agent.api.server, number).await;
    }
    register(&server.cluster, "new", 1).await;
    let is_known = async || {
        query(&agent.api.server, "new.service", A)
            .await
            .answers
            .len()
            == 1
    };
    eventually(is_known).await;
    assert_eq!(agent.tap.take_sent(), "");
}

#[tokio::test]
async fn an_agents_dns_does_not_wait_for_frozen_servers() {
    let (_server, agent) = start_server_and_agent().await;
    let clock = Clock::pause();
    agent.tap.link.stall();
    // The clock stands still during each query, so one that waited for a timeout would never return.
    // The queries span the time before and after the agent notices the outage.
    for step in 0..30 {
        assert_answers(&agent.api.server, step % 10).await;
        clock.advance(Duration::from_millis(500)).await;
    }
    assert_eq!(gauge(&agent.api, "meshpact_servers_reachable"), 0);
}

#[tokio::test]
async fn the_ttl_applies_to_every_record_but_not_to_the_absence_of_one() {
    let default = Api::start("east").await;
    register(&default.cluster, "db", 1).await;
    let answers = query(&default.server, "db.service", A).await.answers;
    assert_eq!(ttls(&answers), [0]);

    let agent = Server::agent(default.remote_builder(), MemoryStore::new()).node_name("n1");
    let cluster = cluster("west").await;
    register(&cluster, "db", 1).await;
    for (builder, seconds) in [(agent, 30), (Server::builder(&cluster), 86_400)] {
        let builder = builder
            .dns_port("127.0.0.1:0")
            .dns_ttl(Duration::from_secs(seconds.into()));
        let node = builder.bind("127.0.0.1:0").await.unwrap();
        let answers = query(&node, "db.service", A).await.answers;
        assert_eq!(ttls(&answers), [seconds]);
        let response = query(&node, "db.service", SRV).await;
        assert_eq!(ttls(&response.answers), [seconds]);
        assert_eq!(ttls(&response.additionals), [seconds]);
        let absent = query(&node, "absent.service", A).await;
        assert_eq!(ttls(&absent.authorities), [0]);
    }
}

#[tokio::test]
async fn a_ttl_must_be_whole_seconds_and_at_most_one_day() {
    let server = Api::start("east").await;
    let cluster = cluster("west").await;
    for ttl in [
        Duration::from_millis(1500),
        Duration::from_nanos(1),
        Duration::from_secs(86_401),
        Duration::from_secs(1 << 32),
        Duration::MAX,
    ] {
        let agent = Server::agent(server.remote_builder(), MemoryStore::new()).node_name("n1");
        for builder in [agent, Server::builder(&cluster)] {
            let outcome = builder.dns_ttl(ttl).bind("127.0.0.1:0").await;
            assert_error(outcome.map(drop), ErrorKind::Invalid, "dns_ttl");
        }
    }
}

#[tokio::test]
async fn an_agent_whose_token_is_deleted_stops_answering_from_its_view() {
    let (server, agent) = start_server_and_agent().await;
    assert_answers(&agent.api.server, 0).await;
    delete_token(&server, &agent.token).await;
    let answers = async || query(&agent.api.server, "s0.service", A).await.answers;
    eventually(async || answers().await.is_empty()).await;
}
