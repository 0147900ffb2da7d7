//! Tests the decisions that a server or an agent makes at startup.

use std::time::Duration;

use meshpact::{
    Cluster, ErrorKind, Files, Server,
    parts::{MemoryStore, Store, Transaction},
};
use serde_json::json;

use crate::{harness::*, support::*};

/// Starts a server on `store`, with config files that allow `web` to call each of `destinations`.
async fn start_seeded(store: &(impl Store + Clone), destinations: &[&str]) -> (Cluster, Server) {
    let directory = tempfile::tempdir().unwrap();
    for name in destinations {
        let entry = json!({
            "Kind": "service-intentions",
            "Name": name,
            "Sources": [{"Name": "web", "Action": "allow"}],
        });
        std::fs::write(
            directory.path().join(format!("{name}.json")),
            entry.to_string(),
        )
        .unwrap();
    }
    let cluster = Cluster::builder("east")
        .store(store.clone())
        .start()
        .await
        .unwrap();
    let files = Files::open(directory.path()).unwrap();
    let server = Server::builder(&cluster)
        .load(files)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    (cluster, server)
}

async fn web_may_call(cluster: &Cluster, destination: &str) -> bool {
    cluster
        .intentions()
        .check("web", destination)
        .await
        .unwrap()
        .is_allowed()
}

#[tokio::test]
async fn a_restart_does_not_bring_back_an_entry_that_was_removed() {
    let store = MemoryStore::new();
    let (east, _server) = start_seeded(&store, &["db", "api"]).await;
    assert!(web_may_call(&east, "db").await);
    east.intentions().remove("web", "db").await.unwrap();
    east.shutdown(Duration::ZERO).await;

    let (east, _server) = start_seeded(&store, &["db", "api", "added"]).await;
    assert_eq!(
        [
            web_may_call(&east, "db").await,
            web_may_call(&east, "api").await,
            web_may_call(&east, "added").await
        ],
        [false, true, true]
    );
    east.shutdown(Duration::ZERO).await;

    // A store of format 1 may lack the record of which entries have been seeded.
    store
        .commit(Transaction::default().delete("seeded-config"))
        .await
        .unwrap();
    let (east, _server) = start_seeded(&store, &["db", "api"]).await;
    assert_eq!(
        [
            web_may_call(&east, "db").await,
            web_may_call(&east, "api").await
        ],
        [false, true]
    );
}

#[tokio::test]
async fn a_failed_first_start_leaves_the_store_empty_and_a_later_failure_keeps_its_data() {
    let store = MemoryStore::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let on_taken_port = |name| {
        Cluster::builder(name)
            .store(store.clone())
            .gateway(taken.local_addr().unwrap())
    };
    // The datacenter's name is deliberately mistyped. A failed start must not tie the store to it.
    on_taken_port("eats").start().await.unwrap_err();
    Cluster::builder("esat")
        .store(store.clone())
        .start()
        .await
        .unwrap()
        .abort_start(Duration::ZERO)
        .await;
    assert_eq!(store.snapshot().await.unwrap().entries, []);

    let start = async || {
        Cluster::builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap()
    };
    start().await.intentions().allow("web", "db").await.unwrap();
    on_taken_port("east").start().await.unwrap_err();
    start().await.abort_start(Duration::ZERO).await;
    assert!(web_may_call(&start().await, "db").await);
}

#[tokio::test]
async fn acls_beyond_loopback_need_tls() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    // The address is refused before it is bound, so it does not have to belong to this machine.
    let exposed = "192.0.2.1:8500";
    assert_error(
        Server::builder(&cluster("west").await)
            .acl()
            .bind(exposed)
            .await,
        ErrorKind::Denied,
        "in the clear",
    );
    let agent = Server::agent(
        server.remote_builder().token(&server.admin_token),
        MemoryStore::new(),
    )
    .node_name("n1");
    assert_error(agent.bind(exposed).await, ErrorKind::Denied, "in the clear");
}

#[tokio::test]
async fn an_agent_is_listed_at_the_address_from_which_it_reaches_the_servers() {
    let cluster = cluster("east").await;
    let server = Server::builder(&cluster).bind("[::1]:0").await.unwrap();
    let server = Api {
        cluster,
        server,
        admin_token: String::new(),
    };
    let _agent = server
        .start_agent(server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    assert_eq!(
        server.get_json("catalog/node/n1").await["Node"]["Address"],
        "::1"
    );
}

#[tokio::test]
async fn the_check_of_a_sidecar_follows_its_node_to_a_new_address() {
    let server = Api::start("east").await;
    let store = MemoryStore::new();
    let agent = server
        .start_agent(server.remote_builder(), &store, "n1")
        .await;
    let port = free_port();
    agent
        .register(json!({"Name": "db", "Connect": {"SidecarService": {"Port": port}}}))
        .await;
    drop(agent);

    let _sidecar = tokio::net::TcpListener::bind(("127.0.0.2", port))
        .await
        .unwrap();
    let moved = Server::agent(server.remote_builder(), store).node_address("127.0.0.2");
    let _agent = moved.bind("127.0.0.1:0").await.unwrap();
    eventually(async || server.is_passing("db-sidecar-proxy").await).await;
}

#[tokio::test]
async fn an_entry_that_a_full_store_refuses_is_seeded_when_there_is_room() {
    let store = QuotaStore::default();
    let first_run = start_seeded(&store, &["api"]).await;
    let (east, _) = &first_run;
    east.shutdown(Duration::ZERO).await;
    drop(first_run);
    store.set_full(true);
    let (east, _server) = start_seeded(&store, &["db"]).await;
    store.set_full(false);
    eventually(async || web_may_call(&east, "db").await).await;
}
