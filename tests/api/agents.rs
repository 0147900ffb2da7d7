//! Tests agents, which run on the machines that are not servers.

use std::time::{Duration, Instant};

use hickory_proto::{op::ResponseCode, rr::RecordType::A};
use meshpact::{
    ErrorKind, Remote, RemoteBuilder, Server, Target,
    model::Health,
    parts::{Entry, MemoryStore, Store},
};
use serde_json::{Value, json};

use crate::{
    dns::{query_over_tcp, record_data},
    harness::*,
    sessions::{create_session, is_alive},
    support::*,
};

/// The node of the test cluster's mesh gateway, which is named after the gateway's address.
const GATEWAY_NODE: &str = "127.0.0.1";
/// The ACL rules for the token of the agent on the node `n1`.
const AGENT_RULES: &str = r#"node "n1" { policy = "write" }
    node_prefix "" { policy = "read" }  service_prefix "" { policy = "read" }"#;

/// Starts an agent of `server`'s cluster, whose node has the address 10.0.0.7.
async fn try_start_agent(
    server: &Api,
    servers: RemoteBuilder,
    store: &MemoryStore,
    node: &str,
) -> meshpact::Result<Api> {
    let agent = Server::agent(servers, store.clone())
        .node_name(node)
        .node_address("10.0.0.7")
        .dns_port("127.0.0.1:0");
    let agent = with_timeout(agent.bind("127.0.0.1:0")).await?;
    Ok(Api {
        cluster: server.cluster.clone(),
        server: agent,
        admin_token: server.admin_token.clone(),
    })
}

/// Starts an agent on the node `n1`. Also returns the link over which the agent reaches `server`,
/// so that the test can cut it.
async fn start_linked_agent(server: &Api, store: &MemoryStore) -> (Api, Link) {
    let link = Link::start(server.address()).await;
    let mut servers = Remote::builder().address(link.address());
    if !server.admin_token.is_empty() {
        servers = servers.token(
            &server
                .create_token_with_rules("default", &[AGENT_RULES])
                .await,
        );
    }
    (
        try_start_agent(server, servers, store, "n1").await.unwrap(),
        link,
    )
}

fn passing_service(name: &str) -> Value {
    json!({"Name": name, "Port": 80, "Check": {"TTL": "1h", "Status": "passing"}})
}

async fn check_statuses(api: &Api, service: &str) -> Value {
    api.list_field(&format!("health/checks/{service}"), "/Status")
        .await
}

/// Returns the addresses in the A records for `name`.
async fn resolve(api: &Api, name: &str) -> Vec<String> {
    record_data(&query_over_tcp(api, name, A).await.answers)
}

/// Waits until the view of the catalog that an agent has saved in `store` mentions `name`.
async fn wait_for_stored_view(name: &str, store: &MemoryStore) {
    let mentions_name = |entry: &Entry| String::from_utf8_lossy(&entry.value).contains(name);
    eventually(async || {
        store
            .snapshot()
            .await
            .unwrap()
            .entries
            .iter()
            .any(mentions_name)
    })
    .await;
}

#[tokio::test]
async fn request_bodies_beyond_the_buffering_limit_are_streamed_to_the_server() {
    use tokio::io::AsyncWriteExt;

    let server = Api::start("east").await;
    let (agent, _link) = start_linked_agent(&server, &MemoryStore::new()).await;
    let mut slow_clients = Vec::new();
    // Start more uploads than the 128 that an agent buffers at once, and leave each unfinished.
    for number in 0..140 {
        let mut socket = tokio::net::TcpStream::connect(agent.address())
            .await
            .unwrap();
        let head = format!(
            "PUT /v1/kv/{number} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: 2"
        );
        socket
            .write_all(format!("{head}\r\n\r\nx").as_bytes())
            .await
            .unwrap();
        slow_clients.push(socket);
    }
    assert_eq!(agent.put("kv/quick", "xy".into()).await, true);
    for socket in slow_clients {
        let (status, _) = raw_http(socket, "y").await;
        assert_eq!(status, 200);
    }
    assert_eq!(
        server.list_field("kv/?recurse", "/Value").await,
        json!(vec!["eHk="; 141])
    );
}

#[tokio::test]
async fn an_agent_syncs_its_node_runs_its_checks_and_forwards_other_requests() {
    let server = Api::start("east").await;
    let (agent, _link) = start_linked_agent(&server, &MemoryStore::new()).await;
    agent.register(passing_service("web")).await;
    assert_eq!(
        server.list_field("catalog/service/web", "/Node").await,
        json!(["n1"])
    );
    assert_eq!(server.get_json("agent/services").await, json!({}));
    agent.put("agent/check/warn/service:web", Value::Null).await;
    assert_eq!(check_statuses(&server, "web").await, json!(["warning"]));

    let (socket, address) = closed_port();
    agent
        .register(json!({"Name": "db", "Check": {"TCP": address, "Interval": "1s"}}))
        .await;
    let _listener = socket.listen(1).unwrap();
    eventually(async || check_statuses(&server, "db").await == json!(["passing"])).await;

    agent.put("kv/a", json!("1")).await;
    let blocking_path = format!("kv/a?raw&index={}", agent.get("kv/a").await.index());
    let (reply, _) = tokio::join!(agent.get(&blocking_path), server.put("kv/a", json!("2")));
    assert_eq!(reply.text, "2");
    assert_eq!(
        agent.list_field("agent/members", "/Tags/role").await,
        json!(["consul", "node"])
    );
    assert_eq!(
        agent.get_json("agent/self").await["Config"]["Server"],
        false
    );
    assert_eq!(resolve(&agent, "web.service.consul").await, ["10.0.0.7"]);

    // The agent is authoritative for its node, so it restores a service that is removed from the
    // catalog.
    server
        .put(
            "catalog/deregister",
            json!({"Node": "n1", "ServiceID": "web"}),
        )
        .await;
    eventually(async || check_statuses(&server, "web").await == json!(["warning"])).await;
    agent.put("agent/service/deregister/web", Value::Null).await;
    assert_eq!(server.get_json("catalog/service/web").await, json!([]));
    let alias = json!({"Name": "far", "AliasNode": "other"});
    agent
        .request("PUT", "agent/check/register", alias)
        .await
        .assert_status_and_body(400, "AliasNode");
}

#[tokio::test]
async fn a_workload_runs_through_an_agent() {
    let server = Api::start("east").await;
    let (agent, link) = start_linked_agent(&server, &MemoryStore::new()).await;
    let remote = agent.remote().await;
    remote.intentions().allow("web", "db").await.unwrap();
    echo_service(&remote, "db").await;
    let web = workload(&remote, "web").await;
    assert!(can_call(&web, "db").await);
    link.cut();
    eventually(async || web.stale_for().is_some()).await;
    assert!(can_call(&web, "db").await);
    link.forward_to(server.address());
    remote.intentions().deny("web", "db").await.unwrap();
    eventually(async || !can_call(&web, "db").await).await;
}

#[tokio::test]
async fn a_peer_sees_instances_turn_critical_when_an_agent_dies_and_vanish_when_it_leaves() {
    let server = Api::start("east").await;
    let west = cluster("west").await;
    let store = MemoryStore::new();
    peer(&server.cluster, &west).await;
    export_and_allow(&server.cluster, "web", "west").await;
    let wait_for_imported_health = async |expected: &[Health]| {
        let instances = west.catalog().instances(Target::peer("east", "web")).await;
        wait_for_value(instances, |instances| {
            instances
                .iter()
                .map(|instance| instance.health())
                .eq(expected.iter().copied())
        })
        .await;
    };
    let (agent, _link) = start_linked_agent(&server, &store).await;
    agent.register(passing_service("web")).await;
    let session_id = create_session(&agent, Value::Null).await;
    assert_eq!(
        server.get_json(&format!("session/info/{session_id}")).await[0]["Node"],
        "n1"
    );
    wait_for_imported_health(&[Health::Passing]).await;
    server
        .request("PUT", "agent/force-leave/n1", Value::Null)
        .await
        .assert_status_and_body(409, "is running");

    let killed_at = Instant::now();
    drop(agent);
    wait_for_imported_health(&[Health::Critical]).await;
    assert!(killed_at.elapsed() < Duration::from_secs(10));
    // In Consul's member statuses, 1 is alive and 4 is failed.
    eventually(async || server.list_field("agent/members", "/Status").await == json!([1, 4])).await;
    eventually(async || !is_alive(&server, &session_id).await).await;

    let (restarted_agent, _link) = start_linked_agent(&server, &store).await;
    wait_for_imported_health(&[Health::Passing]).await;
    restarted_agent
        .server
        .shutdown(Duration::from_secs(5))
        .await;
    assert_eq!(
        server.list_field("catalog/nodes", "/Node").await,
        json!([GATEWAY_NODE, "east-server"])
    );
    wait_for_imported_health(&[]).await;
}

#[tokio::test]
async fn a_dead_node_is_removed_by_an_operator_or_after_three_days() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let reader = server
        .create_token_with_rules(
            "default",
            &[r#"operator = "read"  node_prefix "" { policy = "write" }"#],
        )
        .await;
    let state = json!({
        "AgentID": "1",
        "Address": "10.0.0.1",
        "Port": 1,
        "Version": "",
        "Checks": [],
        "Services": [],
    });
    for node in ["n1", "n2"] {
        server
            .put(&format!("meshpact/node/{node}"), state.clone())
            .await;
    }
    let clock = Clock::pause();
    let wait_for_failed_members = async |step, expected: f64| {
        let count_matches = eventually(async || {
            metric_value(
                server.server.metrics(),
                "meshpact_members{status=\"failed\"}",
            ) == expected
        });
        clock.run(step, count_matches).await;
    };
    wait_for_failed_members(Duration::from_secs(1), 2.0).await;
    server
        .request_with_token(&reader, "PUT", "agent/force-leave/n1", Value::Null)
        .await
        .assert_status_and_body(403, "operator:write");
    server.put("agent/force-leave/n1", Value::Null).await;
    assert_eq!(
        server.list_field("catalog/nodes", "/Node").await,
        json!([GATEWAY_NODE, "east-server", "n2"])
    );
    wait_for_failed_members(Duration::from_secs(3600), 0.0).await;
    assert_eq!(
        server.list_field("catalog/nodes", "/Node").await,
        json!([GATEWAY_NODE, "east-server"])
    );
}

#[tokio::test]
async fn an_agent_serves_its_last_view_while_the_servers_are_down_even_after_a_restart() {
    let server = Api::start("east").await;
    let west = cluster("west").await;
    let store = MemoryStore::new();
    peer(&server.cluster, &west).await;
    west.catalog().register(instance("far", 1)).await.unwrap();
    export_and_allow(&west, "far", "east").await;
    wait_for_imports(&server.cluster, "west", &["far"]).await;
    server
        .register(json!({"Name": "unasked", "Address": "10.0.0.2"}))
        .await;
    let (agent, link) = start_linked_agent(&server, &store).await;
    wait_for_stored_view("unasked", &store).await;
    server
        .register(json!({"Name": "asked", "Address": "10.0.0.3"}))
        .await;
    assert_eq!(resolve(&agent, "asked.service.consul").await, ["10.0.0.3"]);
    link.cut();

    for (name, address) in [
        ("east-server.node", "127.0.0.1"),
        ("asked.service", "10.0.0.3"),
        ("unasked.service", "10.0.0.2"),
        ("far.service.west.peer", "10.0.0.1"),
    ] {
        assert_eq!(resolve(&agent, &format!("{name}.consul")).await, [address]);
    }
    assert_eq!(
        query_over_tcp(&agent, "absent.service.consul", A)
            .await
            .metadata
            .response_code,
        ResponseCode::NXDomain
    );
    let stale = agent.get("health/service/unasked?passing").await;
    assert_eq!(
        (
            &stale.json()[0]["Service"]["Address"],
            stale.headers["x-consul-knownleader"].as_bytes()
        ),
        (&json!("10.0.0.2"), &b"false"[..])
    );
    for path in ["kv/a", "health/service/unasked?consistent"] {
        agent
            .get(path)
            .await
            .assert_status_and_body(503, "no answer");
    }
    assert_eq!(
        metric_value(agent.server.metrics(), "meshpact_servers_reachable"),
        0.0
    );

    drop(agent);
    let agent = try_start_agent(
        &server,
        Remote::builder().address(link.address()),
        &store,
        "n1",
    )
    .await
    .unwrap();
    assert_eq!(
        resolve(&agent, "unasked.service.consul").await,
        ["10.0.0.2"]
    );
    agent.register(passing_service("meanwhile")).await;
    let blocking_path = format!(
        "health/service/meanwhile?index={}",
        agent.get("health/service/meanwhile").await.index()
    );
    let (reply, ()) = tokio::join!(agent.get(&blocking_path), async {
        link.forward_to(server.address())
    });
    assert_eq!(reply.headers["x-consul-knownleader"], "true");
    eventually(async || check_statuses(&server, "meanwhile").await == json!(["passing"])).await;
}

#[tokio::test]
async fn an_agent_sends_only_the_services_that_have_changed() {
    let server = Api::start("east").await;
    let (agent, link) = start_linked_agent(&server, &MemoryStore::new()).await;
    for number in 0..100 {
        let mut service = passing_service(&format!("s{number}"));
        service["Meta"] = json!({"padding": "x".repeat(500)});
        agent.register(service).await;
    }
    let sent_before = link.bytes_from_clients();
    agent.put("agent/check/fail/service:s7", Value::Null).await;
    agent.put("agent/service/deregister/s8", Value::Null).await;
    eventually(async || server.get_json("catalog/service/s8").await == json!([])).await;
    assert_eq!(check_statuses(&server, "s7").await, json!(["critical"]));
    assert_eq!(check_statuses(&server, "s9").await, json!(["passing"]));
    let sent = link.bytes_from_clients() - sent_before;
    assert!(sent < 25_000, "{sent}");
}

#[tokio::test]
async fn a_delta_needs_the_current_fingerprint_and_the_right_to_add_its_services() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let token = server
        .create_token_with_rules("default", &[AGENT_RULES])
        .await;
    let send = async |method, body| {
        server
            .request_with_token(&token, method, "meshpact/node/n1", body)
            .await
    };
    let state = json!({"AgentID": "1", "Address": "127.0.0.1", "Port": 1, "Version": "", "Checks": [], "Services": []});
    let fingerprint = send("PUT", state).await.json()["Fingerprint"].clone();
    let db = json!({"Service": {"ID": "db", "Service": "db"}, "Checks": [], "Token": token});
    for (agent_id, base, status, message) in [
        ("1", &fingerprint, 403, "service:write"),
        ("2", &fingerprint, 409, "whole state"),
        ("1", &json!("0"), 409, "whole state"),
    ] {
        let delta = json!({"AgentID": agent_id, "Base": base, "Changed": [db], "Removed": []});
        send("PATCH", delta)
            .await
            .assert_status_and_body(status, message);
    }
    assert_eq!(server.get_json("catalog/service/db").await, json!([]));
}

#[tokio::test]
async fn an_agent_restores_its_registrations_to_servers_that_have_lost_them() {
    let server = Api::start("east").await;
    let (agent, link) = start_linked_agent(&server, &MemoryStore::new()).await;
    agent.register(passing_service("web")).await;
    agent
        .put("agent/maintenance?enable=true", Value::Null)
        .await;
    let empty_server = Api::start("east").await;
    link.forward_to(empty_server.address());
    eventually(async || check_statuses(&empty_server, "web").await == json!(["passing"])).await;
    assert_eq!(
        empty_server
            .list_field("health/state/critical", "/CheckID")
            .await,
        json!(["_node_maintenance"])
    );
}

#[tokio::test]
async fn an_agent_fails_over_from_a_frozen_server_with_its_blocking_queries() {
    let server = Api::start("east").await;
    let link = Link::start(server.address()).await;
    let servers = Remote::builder().address(format!("{},{}", link.address(), server.address()));
    let agent = try_start_agent(&server, servers, &MemoryStore::new(), "n1")
        .await
        .unwrap();
    let blocking_path = format!("kv/a?raw&index={}", agent.get("kv/a").await.index());
    link.stall();
    let (reply, _) = tokio::join!(agent.get(&blocking_path), server.put("kv/a", json!("1")));
    assert_eq!(reply.text, "1");
    assert_eq!(server.get_json("health/state/critical").await, json!([]));
}

#[tokio::test]
async fn a_request_is_authorized_by_its_own_token_and_never_by_the_agents_token() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let web_token = server
        .create_token(
            "default",
            json!({"ServiceIdentities": [{"ServiceName": "web"}]}),
        )
        .await;
    let uncached_token = server
        .create_token(
            "default",
            json!({"ServiceIdentities": [{"ServiceName": "web"}]}),
        )
        .await;
    let (agent, link) = start_linked_agent(&server, &MemoryStore::new()).await;
    let register = async |token: &str, name: &str| {
        agent
            .request_with_token(
                token,
                "PUT",
                "agent/service/register",
                passing_service(name),
            )
            .await
    };
    register("", "web")
        .await
        .assert_status_and_body(403, "service:write");
    register(&web_token, "db")
        .await
        .assert_status_and_body(403, "service:write");
    register("unknown", "web")
        .await
        .assert_status_and_body(403, "ACL not found");
    register(&web_token, "web").await.json();
    assert_eq!(check_statuses(&server, "web").await, json!(["passing"]));
    let read_anonymously = async || {
        agent
            .request_with_token("", "GET", "health/service/web", Value::Null)
            .await
            .json()
    };
    assert_eq!(
        (
            read_anonymously().await,
            resolve(&agent, "web.service.consul").await
        ),
        (json!([]), vec![])
    );
    assert_eq!(
        agent.list_field("health/service/web", "/Node/Node").await,
        json!(["n1"])
    );

    link.cut();
    agent
        .request_with_token(
            &web_token,
            "PUT",
            "agent/check/fail/service:web",
            Value::Null,
        )
        .await
        .json();
    assert_eq!(
        agent
            .request_with_token(&web_token, "GET", "health/service/web", Value::Null)
            .await
            .json()[0]["Node"]["Node"],
        "n1"
    );
    assert_eq!(
        (
            read_anonymously().await,
            resolve(&agent, "web.service.consul").await
        ),
        (json!([]), vec![])
    );
    register(&uncached_token, "web")
        .await
        .assert_status_and_body(503, "has not seen the token");

    // The node's token reports health, so the check's status still reaches the server after the
    // service's token is deleted.
    let accessor = server
        .request_with_token(&web_token, "GET", "acl/token/self", Value::Null)
        .await
        .json()["AccessorID"]
        .take();
    server
        .request(
            "DELETE",
            &format!("acl/token/{}", json_string(&accessor)),
            Value::Null,
        )
        .await
        .json();
    link.forward_to(server.address());
    eventually(async || check_statuses(&server, "web").await == json!(["critical"])).await;
    register(&web_token, "web")
        .await
        .assert_status_and_body(403, "ACL not found");
}

#[tokio::test]
async fn a_nodes_token_alone_cannot_add_a_service_or_touch_another_node() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let token = server
        .create_token_with_rules("default", &[AGENT_RULES])
        .await;
    let services =
        json!([{"Service": {"ID": "db", "Service": "db"}, "Checks": [], "Token": token}]);
    let state = json!({
        "AgentID": "1",
        "Address": "10.0.0.1",
        "Port": 1,
        "Version": "",
        "Checks": [],
        "Services": services,
    });
    let receipt = server
        .request_with_token(&token, "PUT", "meshpact/node/n1", state.clone())
        .await
        .json();
    assert!(json_string(&receipt["Refused"]["db"]).contains("service:write"));
    assert_eq!(server.get_json("catalog/service/db").await, json!([]));
    let invalid_checks = [
        (json!([{}]), 400, "CheckID: is required"),
        (json!([{"CheckID": "a"}, {"CheckID": "a"}]), 400, "twice"),
        (
            json!([{"CheckID": "a", "Output": "x".repeat(70_000)}]),
            413,
            "64 KiB",
        ),
        (
            Value::from_iter((0..65).map(|id| json!({"CheckID": id.to_string()}))),
            413,
            "64 checks",
        ),
    ];
    for (checks, status, message) in invalid_checks {
        let mut state = state.clone();
        state["Checks"] = checks;
        server
            .request_with_token(&token, "PUT", "meshpact/node/n1", state)
            .await
            .assert_status_and_body(status, message);
    }
    server
        .request_with_token(&token, "PUT", "meshpact/node/n2", state)
        .await
        .assert_status_and_body(403, "node:write");
}

#[tokio::test]
async fn a_node_name_or_a_store_that_belongs_to_another_node_is_refused() {
    let server = Api::start("east").await;
    let store = MemoryStore::new();
    let (_agent, _link) = start_linked_agent(&server, &store).await;
    let start = async |store: &MemoryStore, node| {
        try_start_agent(
            &server,
            Remote::builder().address(server.address()),
            store,
            node,
        )
        .await
        .map(drop)
    };
    let unused_store = MemoryStore::new();
    assert_error(
        start(&unused_store, "N1").await,
        ErrorKind::Conflict,
        "another agent is running",
    );
    assert_error(
        start(&unused_store, "east-server").await,
        ErrorKind::Conflict,
        "is a server",
    );
    start(&unused_store, "n2").await.unwrap();
    assert_error(
        start(&store, "n3").await,
        ErrorKind::Conflict,
        "belongs to the node \"n1\"",
    );
    assert_error(
        cluster_builder("east").store(store).start().await,
        ErrorKind::Conflict,
        "an agent's",
    );
    let server_store = MemoryStore::new();
    cluster_builder("west")
        .store(server_store.clone())
        .start()
        .await
        .unwrap();
    assert_error(
        start(&server_store, "n4").await,
        ErrorKind::Conflict,
        "a server's",
    );
}

#[tokio::test]
async fn an_agent_belongs_to_one_partition() {
    let server = Api::start("east").await;
    let servers = Remote::builder()
        .address(server.address())
        .partition("retail");
    let agent = try_start_agent(&server, servers, &MemoryStore::new(), "n1")
        .await
        .unwrap();
    agent.register(passing_service("stock")).await;
    assert_eq!(
        agent.list_field("catalog/service/stock", "/Node").await,
        json!(["n1"])
    );
    assert_eq!(server.get_json("catalog/service/stock").await, json!([]));
    assert_eq!(
        server
            .list_field("catalog/service/stock?partition=retail", "/Node")
            .await,
        json!(["n1"])
    );
    agent
        .request(
            "PUT",
            "agent/service/register?partition=bank",
            passing_service("x"),
        )
        .await
        .assert_status_and_body(400, "retail");
    assert_eq!(
        agent.get_json("catalog/service/stock?partition=bank").await,
        json!([])
    );
    assert_eq!(
        resolve(&agent, "east-server.node.consul").await,
        ["127.0.0.1"]
    );
}

#[tokio::test]
async fn a_restart_does_not_reset_the_age_of_an_agents_view() {
    let server = Api::start("east").await;
    let store = MemoryStore::new();
    server.register(json!({"Name": "elsewhere"})).await;
    let (agent, link) = start_linked_agent(&server, &store).await;
    wait_for_stored_view("elsewhere", &store).await;
    link.cut();
    drop(agent);
    Clock::pause().advance(Duration::from_secs(86_400)).await;
    tokio::time::resume();
    let agent = try_start_agent(
        &server,
        Remote::builder().address(link.address()),
        &store,
        "n1",
    )
    .await
    .unwrap();
    assert!(metric_value(agent.server.metrics(), "meshpact_view_age_seconds") >= 86_400.0);
}

#[tokio::test]
async fn an_agent_honours_only_recently_used_tokens_while_the_servers_are_down() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    let create_web_token = || {
        server.create_token(
            "default",
            json!({"ServiceIdentities": [{"ServiceName": "web"}]}),
        )
    };
    let (old_token, recent_token) = tokio::join!(create_web_token(), create_web_token());
    let (agent, link) = start_linked_agent(&server, &MemoryStore::new()).await;
    let look_up = async |token: &str| {
        agent
            .request_with_token(token, "GET", "health/service/web", Value::Null)
            .await
    };
    look_up(&old_token).await.json();
    Clock::pause().advance(Duration::from_secs(7200)).await;
    tokio::time::resume();
    eventually(async || look_up(&recent_token).await.headers["x-consul-knownleader"] == "true")
        .await;
    link.cut();
    look_up(&recent_token).await.json();
    look_up(&old_token)
        .await
        .assert_status_and_body(503, "has not seen the token lately");
}
