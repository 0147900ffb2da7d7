//! Tests several servers that share one store.

use std::time::Duration;

use futures_util::future::join_all;
use meshpact::{
    Cluster, ErrorKind, PeeringState, Server, Target, TokenRequest,
    parts::{MemoryStore, Store, Transaction},
};
use serde_json::{Value, json};

use crate::{harness::*, sessions::*, support::*};

/// Starts a server on `store`. Also returns the server's own handle to the store, through which the
/// test can inject faults.
async fn start_server(store: &MemoryStore, node: &str) -> meshpact::Result<(Api, SharedStore)> {
    let shared_store = SharedStore::new(store);
    let cluster = Cluster::builder("east")
        .store(shared_store.clone())
        .start()
        .await?;
    let server = Server::builder(&cluster)
        .node_name(node)
        .bind("127.0.0.1:0")
        .await?;
    Ok((
        Api {
            cluster,
            server,
            admin_token: String::new(),
        },
        shared_store,
    ))
}

/// Starts three servers on one store, and returns them with their handles to the store. The first
/// server is the leader.
pub async fn start_three_servers() -> ([Api; 3], [SharedStore; 3]) {
    let store = MemoryStore::new();
    let (a, store_a) = start_server(&store, "a").await.unwrap();
    eventually(async || a.cluster.is_leader()).await;
    let (b, store_b) = start_server(&store, "b").await.unwrap();
    let (c, store_c) = start_server(&store, "c").await.unwrap();
    ([a, b, c], [store_a, store_b, store_c])
}

/// Waits until one of `servers` is the leader, and returns its position.
async fn wait_for_leader(servers: &[Api]) -> usize {
    eventually(async || servers.iter().any(|server| server.cluster.is_leader())).await;
    servers
        .iter()
        .position(|server| server.cluster.is_leader())
        .unwrap()
}

#[tokio::test]
async fn a_dialer_finds_each_new_leader_and_keeps_its_imports_during_failover() {
    let (servers, stores) = start_three_servers().await;
    let west = cluster("west").await;
    // List the followers first, so that the dialer has to look for the leader.
    let addresses = servers
        .iter()
        .rev()
        .map(|server| server.cluster.peering_addr().unwrap());
    let request = addresses.fold(TokenRequest::new("west"), TokenRequest::external_address);
    let token = servers[1]
        .cluster
        .peerings()
        .generate_token(request)
        .await
        .unwrap();
    servers[2]
        .cluster
        .catalog()
        .register(instance("api", 1))
        .await
        .unwrap();
    export_and_allow(&servers[2].cluster, "api", "west").await;
    west.peerings().establish("east", &token).await.unwrap();
    wait_for_ports(&west, Target::peer("east", "api"), &[1]).await;
    let names = west.catalog().imported_services("east").await.unwrap();
    let mut was_empty = false;
    let ever_empty = names.map(move |names| {
        was_empty |= names.is_empty();
        was_empty
    });

    stores[0].set_reachable(false);
    servers[1]
        .cluster
        .catalog()
        .register(instance("api", 2))
        .await
        .unwrap();
    wait_for_ports(&west, Target::peer("east", "api"), &[1, 2]).await;
    assert!(!servers[0].cluster.is_leader());

    let (second_leader, third_leader) = if wait_for_leader(&servers[1..]).await == 0 {
        (1, 2)
    } else {
        (2, 1)
    };
    servers[second_leader]
        .cluster
        .shutdown(Duration::from_secs(5))
        .await;
    servers[third_leader]
        .cluster
        .catalog()
        .register(instance("api", 3))
        .await
        .unwrap();
    wait_for_ports(&west, Target::peer("east", "api"), &[1, 2, 3]).await;
    assert!(!*ever_empty.get());
}

#[tokio::test]
async fn only_the_leader_dials_and_every_server_shows_the_same_status() {
    let (servers, _stores) = start_three_servers().await;
    let west = cluster("west").await;
    let token = west.peerings().generate_token("east").await.unwrap();
    servers[2]
        .cluster
        .peerings()
        .establish("west", &token)
        .await
        .unwrap();
    assert_eq!(
        peering_status(&servers[2].cluster, "west").await.state,
        PeeringState::Active
    );
    eventually(async || {
        let peerings = join_all(servers.iter().map(|server| server.get_json("peering/west"))).await;
        peerings[0]["StreamStatus"]["LastReceive"].is_string()
            && peerings.iter().all(|peering| *peering == peerings[0])
    })
    .await;
    assert_eq!(peering_status(&west, "east").await.last_error, None);

    west.shutdown(Duration::ZERO).await;
    assert!(
        wait_for_peering_state(&servers[1].cluster, "west", PeeringState::Failing)
            .await
            .last_error
            .is_some()
    );
}

#[tokio::test]
async fn a_peering_token_lists_every_server_and_the_raft_endpoint_shows_their_formats() {
    let (servers, _stores) = start_three_servers().await;
    let configuration = servers[0].get_json("operator/raft/configuration").await;
    let row = |server: &Value| json!([server["Node"], server["Leader"], server["Formats"]]);
    let rows: Vec<_> = configuration["Servers"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect();
    assert_eq!(
        rows,
        [
            json!(["a", true, [1]]),
            json!(["b", false, [1]]),
            json!(["c", false, [1]])
        ]
    );
    assert_eq!(configuration["Format"], 1);
    assert_eq!(
        servers[2].get_json("status/leader").await,
        servers[0].cluster.peering_addr().unwrap().to_string()
    );

    let west = cluster("west").await;
    peer(&servers[0].cluster, &west).await;
    assert_eq!(peering_status(&west, "east").await.addresses.len(), 3);
}

#[tokio::test]
async fn a_server_cut_off_from_the_store_serves_only_stale_reads_and_reports_it() {
    let (servers, stores) = start_three_servers().await;
    let [isolated, healthy, _] = &servers;
    isolated.put("kv/a", json!("1")).await;
    let blocking_path = format!("kv/a?index={}", isolated.get("kv/a").await.index());
    let remote = connect_remote(format!("{},{}", isolated.address(), healthy.address())).await;
    stores[0].set_reachable(false);
    isolated
        .get(&blocking_path)
        .await
        .assert_status_and_body(503, "cut off");

    remote.kv().put("a", "2").await.unwrap();
    for (method, path) in [
        ("PUT", "kv/a"),
        ("GET", "kv/a"),
        ("PUT", "session/create"),
        ("POST", "meshpact/sign"),
        ("GET", "agent/connect/ca/leaf/web?stale"),
    ] {
        isolated
            .request(method, path, Value::Null)
            .await
            .assert_status_and_body(503, "cut off from the store's quorum");
    }
    let lock_monitor = isolated.get("kv/a?consistent").await;
    lock_monitor.assert_status_and_body(500, "cut off from the store's quorum");
    assert_error(
        isolated.cluster.catalog().register(instance("db", 1)).await,
        ErrorKind::Unavailable,
        "cut off",
    );
    let stale = isolated.get("kv/a?stale&raw").await;
    assert_eq!(
        (
            stale.text.as_str(),
            stale.headers["x-consul-knownleader"].to_str().unwrap()
        ),
        ("1", "false")
    );
    assert!(
        stale.headers["x-consul-lastcontact"]
            .to_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >= 4000
    );
    assert_eq!(isolated.get_json("status/leader").await, "");
    assert_eq!(
        isolated.get_json("agent/self").await["Stats"]["meshpact"]["in_touch"],
        "false"
    );
    let metrics = isolated.get("agent/metrics").await.text;
    assert_eq!(
        (
            metric_value(&metrics, "meshpact_store_reachable"),
            metric_value(&metrics, "meshpact_leader")
        ),
        (0.0, 0.0)
    );

    eventually(async || healthy.list_field("health/state/critical", "/Node").await == json!(["a"]))
        .await;
    stores[0].set_reachable(true);
    eventually(async || isolated.get("kv/a?raw").await.text == "2").await;
    eventually(async || healthy.get_json("health/state/critical").await == json!([])).await;
    assert_eq!(
        servers
            .iter()
            .filter(|server| server.cluster.is_leader())
            .count(),
        1
    );
}

#[tokio::test]
async fn a_deposed_leader_writes_nothing_before_it_learns_that_it_was_deposed() {
    let store = MemoryStore::new();
    let (leader, shared_store) = start_server(&store, "a").await.unwrap();
    let west = cluster("west").await;
    peer(&leader.cluster, &west).await;
    west.catalog().register(instance("db", 1)).await.unwrap();
    let (successor, _) = start_server(&store, "b").await.unwrap();

    // Pause the leader's change feed, so that it does not see that it is deposed.
    shared_store.set_feed_enabled(false);
    let depose = Transaction::default().delete("~servers/leader");
    store.commit(depose).await.unwrap();
    export_and_allow(&west, "db", "east").await;
    peering_status_when(&west, "east", |peering| {
        peering.exported_services.len() == 1
    })
    .await;
    // The peering stream has delivered the export by the time the old leader learns that it is
    // deposed. The import must not be stored while that server still believes that it leads.
    eventually(async || {
        let stored = store.snapshot().await.unwrap().entries;
        let is_imported = stored
            .iter()
            .any(|entry| entry.key.starts_with(b"import/") || entry.value.ends_with(b"[\"db\"]"));
        let is_leader = leader.cluster.is_leader();
        assert!(!(is_leader && is_imported));
        !is_leader
    })
    .await;
    wait_for_imports(&successor.cluster, "west", &["db"]).await;
}

#[tokio::test]
async fn a_read_shows_what_another_server_has_acknowledged() {
    let (servers, stores) = start_three_servers().await;
    stores[1].set_feed_enabled(false);
    servers[0].put("kv/a", json!("1")).await;
    servers[1]
        .get("kv/a?stale")
        .await
        .assert_status_and_body(404, "");
    let (read, ()) = tokio::join!(servers[1].get("kv/a?raw"), async {
        servers[2].get("kv/a").await;
        stores[1].set_feed_enabled(true);
    });
    assert_eq!(read.text, "1");
}

#[tokio::test]
async fn a_session_is_renewed_through_any_server_and_its_lock_delay_holds_on_all() {
    let clock = Clock::pause();
    let (servers, _stores) = start_three_servers().await;
    let advance_seconds = async |seconds: u64| {
        for _ in 0..2 * seconds {
            clock.advance(Duration::from_millis(500)).await;
        }
    };
    let holder = create_session(&servers[1], json!({"TTL": "10s", "LockDelay": "5s"})).await;
    let successor = create_session(&servers[2], Value::Null).await;
    assert!(try_lock(&servers[2], "lock", &holder).await);
    advance_seconds(15).await;
    servers[2]
        .put(&format!("session/renew/{holder}"), Value::Null)
        .await;
    advance_seconds(15).await;
    assert!(is_alive(&servers[0], &holder).await);
    advance_seconds(6).await;
    assert!(!is_alive(&servers[1], &holder).await);
    for server in &servers {
        assert!(!try_lock(server, "lock", &successor).await);
    }
    advance_seconds(5).await;
    assert!(try_lock(&servers[1], "lock", &successor).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_on_a_tree_is_isolated_from_concurrent_writes() {
    let (servers, _stores) = start_three_servers().await;
    let writing = async {
        for number in 0..150 {
            servers[0]
                .put(&format!("kv/queue/{number}"), json!("x"))
                .await;
        }
    };
    let operations = json!([
        {"KV": {"Verb": "get-tree", "Key": "queue/"}},
        {"KV": {"Verb": "delete-tree", "Key": "queue/"}},
    ]);
    let drain = async || {
        servers[1].put("txn", operations.clone()).await["Results"]
            .as_array()
            .unwrap()
            .len()
    };
    let mut drained = 0;
    let mut writing = std::pin::pin!(writing);
    let mut is_done = false;
    while !is_done {
        let mut draining = std::pin::pin!(drain());
        tokio::select! {
            count = &mut draining => drained += count,
            () = &mut writing => {
                drained += draining.await;
                is_done = true;
            }
        }
    }
    assert_eq!(drained + drain().await, 150);
}

#[tokio::test]
async fn the_node_name_of_a_running_server_is_refused() {
    let store = MemoryStore::new();
    let clock = Clock::pause();
    let _first = start_server(&store, "a").await.unwrap();
    let second = clock
        .run(Duration::from_millis(500), start_server(&store, "A"))
        .await;
    assert_error(
        second.map(drop),
        ErrorKind::Conflict,
        "another server is running as the node",
    );
}
