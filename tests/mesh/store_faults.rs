//! Tests a cluster whose store has a lagging change feed, or fails partway through an operation.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{
    Cluster, Error, ErrorKind, PeeringState, Result,
    model::{ConfigEntry, ConfigKind},
    parts::*,
};
use serde_json::json;

use crate::support::*;

/// A store whose change feed can be paused, and whose commits fail once `commits_left` is zero.
#[derive(Clone)]
struct FaultyStore {
    inner: MemoryStore,
    is_feed_enabled: Arc<Publisher<bool>>,
    commits_left: Arc<AtomicUsize>,
    commit_attempts: Arc<AtomicUsize>,
}

impl FaultyStore {
    async fn cluster(name: &str) -> (Self, Cluster) {
        let store = Self {
            inner: MemoryStore::new(),
            is_feed_enabled: Arc::new(Publisher::new(true)),
            commits_left: Arc::new(usize::MAX.into()),
            commit_attempts: Arc::default(),
        };
        (
            store.clone(),
            cluster_builder(name).store(store).start().await.unwrap(),
        )
    }

    /// Starts another server of `east` on the same data, without the injected faults.
    async fn other_server(&self) -> Cluster {
        Cluster::builder("east")
            .store(self.inner.clone())
            .start()
            .await
            .unwrap()
    }

    /// Runs `work`, and resumes the change feed once `work` has attempted a commit.
    async fn resume_feed_during<T>(&self, work: impl Future<Output = T>) -> T {
        let before = self.commit_attempts.load(SeqCst);
        let release = async {
            eventually(async || self.commit_attempts.load(SeqCst) > before).await;
            self.is_feed_enabled.publish(true);
        };
        with_timeout(async { tokio::join!(work, release) }).await.0
    }
}

impl Store for FaultyStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.inner.snapshot()
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        self.commit_attempts.fetch_add(1, SeqCst);
        match self
            .commits_left
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
        {
            Ok(_) => self.inner.commit(transaction),
            Err(_) => {
                Box::pin(async { Err(Error::new(ErrorKind::Unavailable, "the store is down")) })
            }
        }
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            let commits = self.inner.changes(revision).await;
            self.is_feed_enabled
                .watch()
                .wait_for(|is_feed_enabled| *is_feed_enabled)
                .await;
            commits
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.inner.grant_lease(ttl)
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.renew_lease(lease)
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.revoke_lease(lease)
    }
}

#[tokio::test]
async fn removing_a_record_that_this_server_has_not_seen_yet_still_takes_effect() {
    let (store, east) = FaultyStore::cluster("east").await;
    let other = store.other_server().await;

    store.is_feed_enabled.publish(false);
    other.intentions().allow("web", "db").await.unwrap();
    store
        .resume_feed_during(east.intentions().remove("web", "db"))
        .await
        .unwrap();
    store.is_feed_enabled.publish(false);
    other.catalog().register(instance("db", 1)).await.unwrap();
    store
        .resume_feed_during(east.catalog().deregister(&instance("db", 1).key()))
        .await
        .unwrap();

    let restarted = store.other_server().await;
    assert!(
        !restarted
            .intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );
    assert!(
        restarted
            .catalog()
            .instances("db")
            .await
            .unwrap()
            .get()
            .is_empty()
    );
}

fn service_defaults(number: usize, protocol: &str) -> ConfigEntry {
    entry_from_json(
        json!({"Kind": "service-defaults", "Name": format!("s{number}"), "Protocol": protocol}),
    )
}

async fn all_service_defaults(cluster: &Cluster) -> serde_json::Value {
    json!(
        *cluster
            .config()
            .list(ConfigKind::ServiceDefaults)
            .await
            .unwrap()
            .get()
    )
}

#[tokio::test]
async fn a_large_config_batch_is_atomic_whichever_commit_fails() {
    for commits in 0..7 {
        let (store, east) = FaultyStore::cluster("east").await;
        east.config()
            .apply([0, 999].map(|number| ConfigChange::put(service_defaults(number, "tcp"))))
            .await
            .unwrap();
        let sizes = east
            .config()
            .list(ConfigKind::ServiceDefaults)
            .await
            .unwrap();
        let sizes = sizes.map(|entries| assert!([2, 200].contains(&entries.len())));

        store.commits_left.store(commits, SeqCst);
        let puts = (0..200).map(|number| ConfigChange::put(service_defaults(number, "http")));
        let outcome = east
            .config()
            .apply(puts.chain([ConfigChange::delete(
                service_defaults(999, "tcp").key().clone(),
            )]))
            .await;
        let seen = all_service_defaults(&east).await;
        assert_eq!(outcome.is_ok(), commits > 0);
        assert_eq!(
            seen.as_array().unwrap().len(),
            if commits > 0 { 200 } else { 2 }
        );

        // The next writer completes the interrupted batch. Readers see no change from that, not
        // even in an index.
        let other = store.other_server().await;
        assert_eq!(all_service_defaults(&other).await, seen);
        other.intentions().allow("web", "db").await.unwrap();
        assert!(
            !crate::store::contents(&store)
                .await
                .iter()
                .any(|entry| entry.starts_with("config/pending"))
        );
        assert_eq!(
            all_service_defaults(&store.other_server().await).await,
            seen
        );
        assert_eq!(sizes.stale_for(), None, "a part of the set was seen");
    }
}

#[tokio::test]
async fn a_peers_termination_is_recorded_once_the_store_is_back() {
    let (store, east) = FaultyStore::cluster("east").await;
    let west = cluster("west").await;
    peer(&east, &west).await;
    store.commits_left.store(0, SeqCst);
    let before = store.commit_attempts.load(SeqCst);
    west.peerings().delete("east").await.unwrap();
    eventually(async || store.commit_attempts.load(SeqCst) > before).await;

    store.commits_left.store(usize::MAX, SeqCst);
    wait_for_peering_state(&east, "west", PeeringState::Terminated).await;
}
