//! Several servers on one store.

use std::time::Duration;

use futures_util::future::join_all;
use meshpact::{
    Cluster, ErrorKind, PeeringState, Server, Target, TokenRequest,
    parts::{MemoryStore, Store, Transaction},
};
use serde_json::{Value, json};

use crate::{harness::*, sessions::*, support::*};

async fn server(store: &MemoryStore, node: &str) -> meshpact::Result<(Api, SharedStore)> {
    let way = SharedStore::over(store);
    let cluster = Cluster::builder("east").store(way.clone()).start().await?;
    let server = Server::builder(&cluster)
        .node_name(node)
        .bind("127.0.0.1:0")
        .await?;
    Ok((
        Api {
            cluster,
            server,
            admin: String::new(),
        },
        way,
    ))
}

/// The first of them leads.
pub async fn three() -> ([Api; 3], [SharedStore; 3]) {
    let store = MemoryStore::new();
    let first = server(&store, "a").await.unwrap();
    eventually(async || first.0.cluster.is_leader()).await;
    let (b, c) = (
        server(&store, "b").await.unwrap(),
        server(&store, "c").await.unwrap(),
    );
    ([first.0, b.0, c.0], [first.1, b.1, c.1])
}

async fn leader_among(servers: &[Api]) -> usize {
    eventually(async || servers.iter().any(|it| it.cluster.is_leader())).await;
    servers
        .iter()
        .position(|it| it.cluster.is_leader())
        .unwrap()
}

/// Scenario P5.
#[tokio::test]
async fn a_dialer_finds_the_leader_each_time_and_keeps_its_imports_meanwhile() {
    let ((servers, ways), west) = (three().await, cluster("west").await);
    // Followers first.
    let addresses = servers
        .iter()
        .rev()
        .map(|it| it.cluster.peering_addr().unwrap());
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
    share(&servers[2].cluster, "api", "west").await;
    west.peerings().establish("east", &token).await.unwrap();
    ports_become(&west, Target::peer("east", "api"), &[1]).await;
    let names = west.catalog().imported_services("east").await.unwrap();
    let mut was_empty = false;
    let ever_empty = names.map(move |names| {
        was_empty |= names.is_empty();
        was_empty
    });

    ways[0].set_up(false);
    servers[1]
        .cluster
        .catalog()
        .register(instance("api", 2))
        .await
        .unwrap();
    ports_become(&west, Target::peer("east", "api"), &[1, 2]).await;
    assert!(!servers[0].cluster.is_leader());

    let (second, third) = if leader_among(&servers[1..]).await == 0 {
        (1, 2)
    } else {
        (2, 1)
    };
    servers[second]
        .cluster
        .shutdown(Duration::from_secs(5))
        .await;
    servers[third]
        .cluster
        .catalog()
        .register(instance("api", 3))
        .await
        .unwrap();
    ports_become(&west, Target::peer("east", "api"), &[1, 2, 3]).await;
    assert!(!*ever_empty.get());
}

#[tokio::test]
async fn only_the_leader_dials_and_every_server_shows_the_same_status() {
    let ((servers, _ways), west) = (three().await, cluster("west").await);
    let token = west.peerings().generate_token("east").await.unwrap();
    servers[2]
        .cluster
        .peerings()
        .establish("west", &token)
        .await
        .unwrap();
    assert_eq!(
        status(&servers[2].cluster, "west").await.state,
        PeeringState::Active
    );
    eventually(async || {
        let shown = join_all(servers.iter().map(|it| it.read("peering/west"))).await;
        shown[0]["StreamStatus"]["LastReceive"].is_string()
            && shown.iter().all(|it| *it == shown[0])
    })
    .await;
    assert_eq!(status(&west, "east").await.last_error, None);

    west.shutdown(Duration::ZERO).await;
    assert!(
        reaches(&servers[1].cluster, "west", PeeringState::Failing)
            .await
            .last_error
            .is_some()
    );
}

#[tokio::test]
async fn a_token_lists_every_server_and_the_operator_sees_them_with_their_formats() {
    let (servers, _ways) = three().await;
    let listed = servers[0].read("operator/raft/configuration").await;
    let row = |it: &Value| json!([it["Node"], it["Leader"], it["Formats"]]);
    let rows = Vec::from_iter(listed["Servers"].as_array().unwrap().iter().map(row));
    assert_eq!(
        rows,
        [
            json!(["a", true, [1]]),
            json!(["b", false, [1]]),
            json!(["c", false, [1]])
        ]
    );
    assert_eq!(listed["Format"], 1);
    assert_eq!(
        servers[2].read("status/leader").await,
        servers[0].cluster.peering_addr().unwrap().to_string()
    );

    let west = cluster("west").await;
    peer(&servers[0].cluster, &west).await;
    assert_eq!(status(&west, "east").await.addresses.len(), 3);
}

#[tokio::test]
async fn a_server_that_is_cut_off_refuses_all_but_stale_reads_and_says_so() {
    let (servers, ways) = three().await;
    let [cut, other, _] = &servers;
    cut.put("kv/a", json!("1")).await;
    let parked = format!("kv/a?index={}", cut.get("kv/a").await.index());
    let both = remote_at(format!("{},{}", cut.address(), other.address())).await;
    ways[0].set_up(false);
    cut.get(&parked).await.is(503, "cut off");

    both.kv().put("a", "2").await.unwrap();
    for (method, path) in [
        ("PUT", "kv/a"),
        ("GET", "kv/a"),
        ("GET", "kv/a?consistent"),
        ("PUT", "session/create"),
        ("POST", "meshpact/sign"),
        ("GET", "agent/connect/ca/leaf/web?stale"),
    ] {
        cut.call(method, path, Value::Null)
            .await
            .is(503, "cut off from the store's quorum");
    }
    refused(
        cut.cluster.catalog().register(instance("db", 1)).await,
        ErrorKind::Unavailable,
        "cut off",
    );
    let stale = cut.get("kv/a?stale&raw").await;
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
    assert_eq!(cut.read("status/leader").await, "");
    assert_eq!(
        cut.read("agent/self").await["Stats"]["meshpact"]["in_touch"],
        "false"
    );
    let metrics = cut.get("agent/metrics").await.text;
    assert_eq!(
        (
            sample(&metrics, "meshpact_store_reachable"),
            sample(&metrics, "meshpact_leader")
        ),
        (0.0, 0.0)
    );

    eventually(async || other.column("health/state/critical", "/Node").await == json!(["a"])).await;
    ways[0].set_up(true);
    eventually(async || cut.get("kv/a?raw").await.text == "2").await;
    eventually(async || other.read("health/state/critical").await == json!([])).await;
    assert_eq!(
        servers.iter().filter(|it| it.cluster.is_leader()).count(),
        1
    );
}

#[tokio::test]
async fn a_deposed_leader_that_has_not_heard_writes_nothing() {
    let store = MemoryStore::new();
    let ((leader, way), west) = (server(&store, "a").await.unwrap(), cluster("west").await);
    peer(&leader.cluster, &west).await;
    west.catalog().register(instance("db", 1)).await.unwrap();
    let (heir, _) = server(&store, "b").await.unwrap();

    way.set_feeding(false);
    let depose = Transaction::default().delete("~servers/leader");
    store.commit(depose).await.unwrap();
    share(&west, "db", "east").await;
    status_when(&west, "east", |it| it.exported_services.len() == 1).await;
    // Its stream has delivered the export by the time that it finds out.
    eventually(async || {
        let stored = store.snapshot().await.unwrap().entries;
        let is_imported = stored
            .iter()
            .any(|it| it.key.starts_with(b"import/") || it.value.ends_with(b"[\"db\"]"));
        let leads = leader.cluster.is_leader();
        assert!(!(leads && is_imported));
        !leads
    })
    .await;
    imports_become(&heir.cluster, "west", &["db"]).await;
}

#[tokio::test]
async fn a_read_shows_what_another_server_has_acknowledged() {
    let (servers, ways) = three().await;
    ways[1].set_feeding(false);
    servers[0].put("kv/a", json!("1")).await;
    servers[1].get("kv/a?stale").await.is(404, "");
    let (read, ()) = tokio::join!(servers[1].get("kv/a?raw"), async {
        servers[2].get("kv/a").await;
        ways[1].set_feeding(true);
    });
    assert_eq!(read.text, "1");
}

#[tokio::test]
async fn a_session_is_renewed_through_any_server_and_its_lock_delay_holds_on_all() {
    let (clock, (servers, _ways)) = (Clock::stop(), three().await);
    let pass = async |seconds: u64| {
        for _ in 0..2 * seconds {
            clock.advance(Duration::from_millis(500)).await;
        }
    };
    let holder = session(&servers[1], json!({"TTL": "10s", "LockDelay": "5s"})).await;
    let heir = session(&servers[2], Value::Null).await;
    assert!(locks(&servers[2], "lock", &holder).await);
    pass(15).await;
    servers[2]
        .put(&format!("session/renew/{holder}"), Value::Null)
        .await;
    pass(15).await;
    assert!(is_alive(&servers[0], &holder).await);
    pass(6).await;
    assert!(!is_alive(&servers[1], &holder).await);
    for server in &servers {
        assert!(!locks(server, "lock", &heir).await);
    }
    pass(5).await;
    assert!(locks(&servers[1], "lock", &heir).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_on_a_tree_sees_no_key_come_between_its_read_and_its_write() {
    let (servers, _ways) = three().await;
    let writing = async {
        for number in 0..150 {
            servers[0]
                .put(&format!("kv/queue/{number}"), json!("x"))
                .await;
        }
    };
    let take = json!([{"KV": {"Verb": "get-tree", "Key": "queue/"}}, {"KV": {"Verb": "delete-tree", "Key": "queue/"}}]);
    let take = async || {
        servers[1].put("txn", take.clone()).await["Results"]
            .as_array()
            .unwrap()
            .len()
    };
    let (mut taken, mut writing, mut is_done) = (0, std::pin::pin!(writing), false);
    while !is_done {
        let mut taking = std::pin::pin!(take());
        tokio::select! {
            count = &mut taking => taken += count,
            () = &mut writing => (taken, is_done) = (taken + taking.await, true),
        }
    }
    assert_eq!(taken + take().await, 150);
}

#[tokio::test]
async fn a_name_that_a_running_server_has_is_refused() {
    let (store, clock) = (MemoryStore::new(), Clock::stop());
    let _first = server(&store, "a").await.unwrap();
    let second = clock
        .run(Duration::from_millis(500), server(&store, "A"))
        .await;
    refused(
        second.map(drop),
        ErrorKind::Conflict,
        "another server is running as the node",
    );
}
