//! Tests that a client which reconnects is sent what it has missed, and little else.

use std::time::Duration;

use meshpact::{
    Mesh, Remote, Watch,
    model::{ConfigEntry, ConfigKey, ConfigKind, InstanceKey},
    parts::MemoryStore,
};
use serde_json::json;

use crate::{
    api::{Api, connect_remote},
    harness::*,
    support::*,
    tap::Tap,
};

const INSTANCES: u16 = 500;

/// A client that watches a large service and the resolvers, and has been cut off from its server.
struct CutOffClient {
    tap: Tap,
    _remote: Remote,
    keys: Vec<InstanceKey>,
    db: Watch<Instances>,
    resolvers: Watch<Vec<ConfigEntry>>,
    first_sync_bytes: usize,
}

impl CutOffClient {
    async fn start(server: &Api) -> Self {
        let keys = register_many(&server.cluster, "db", INSTANCES).await;
        let resolver = json!({"Kind": "service-resolver", "Name": "db"});
        configure(&server.cluster, [resolver]).await;
        let tap = Tap::start(server.address()).await;
        let remote = connect_remote(tap.address()).await;
        let db = watch_instances(&remote, "db").await;
        let resolvers = remote.config().list(ConfigKind::ServiceResolver).await;
        let resolvers = resolvers.unwrap();
        assert_eq!((db.get().len(), resolvers.get().len()), (keys.len(), 1));
        tap.link.cut();
        eventually(async || db.stale_for().is_some()).await;
        Self {
            first_sync_bytes: tap.take_received().len(),
            tap,
            _remote: remote,
            keys,
            db,
            resolvers,
        }
    }

    /// Removes an instance and the resolver, and adds an instance.
    async fn miss_changes(&self, mesh: &Mesh) {
        mesh.catalog().deregister(&self.keys[0]).await.unwrap();
        register(mesh, "db", INSTANCES + 1).await;
        let resolver = ConfigKey::new(ConfigKind::ServiceResolver, "db").unwrap();
        mesh.config().delete(resolver).await.unwrap();
    }

    async fn assert_resumes_cheaply(&self, server: &Api) {
        assert_eq!(ports(&self.db.get()), Vec::from_iter(1..=INSTANCES));
        self.tap.take_sent();
        self.tap.link.forward_to(server.address());
        eventually(async || self.db.stale_for().is_none()).await;
        assert_eq!(ports(&self.db.get()), Vec::from_iter(2..=INSTANCES + 1));
        assert_eq!(*self.resolvers.get(), []);
        let bytes = self.tap.take_received().len() + self.tap.take_sent().len();
        let first = self.first_sync_bytes;
        assert!(bytes * 5 < first, "{bytes} bytes, after {first} at first");
    }
}

#[tokio::test]
async fn after_a_cut_a_client_gets_the_changes_and_removals_that_it_missed() {
    let server = Api::start("east").await;
    let client = CutOffClient::start(&server).await;
    client.miss_changes(&server.cluster).await;
    client.assert_resumes_cheaply(&server).await;
}

#[tokio::test]
async fn a_restarted_server_does_not_send_everything_again() {
    let store = MemoryStore::new();
    let server = Api::start_on_store(store.clone(), "s1").await;
    let client = CutOffClient::start(&server).await;
    client.miss_changes(&server.cluster).await;
    server.server.shutdown(Duration::ZERO).await;
    server.cluster.shutdown(Duration::ZERO).await;
    drop(server);
    let server = Api::start_on_store(store, "s1").await;
    client.assert_resumes_cheaply(&server).await;
}
