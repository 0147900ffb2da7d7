//! Runs the store contract against the in-process stores, and tests how a cluster uses its store.

use std::{cell::OnceCell, time::Duration};

#[cfg(feature = "redb")]
use meshpact::parts::RedbStore;
use meshpact::{
    Cluster, ErrorKind,
    parts::{MemoryStore, Store, Transaction},
};

pub use crate::store_contract::{contents, put};
use crate::{
    store_contract::{StoreFixture, contract},
    support::*,
};

#[derive(Default)]
struct InProcess {
    clock: OnceCell<Clock>,
    _directory: Option<tempfile::TempDir>,
}

impl StoreFixture for InProcess {
    const TTL: Duration = Duration::from_secs(10);
    const MARGIN: Duration = Duration::from_secs(1);

    async fn advance_time(&self, time: Duration) {
        self.clock.get_or_init(Clock::pause).advance(time).await;
    }

    async fn forget_history(&self, store: &impl Store) {
        for _ in 0..20 {
            store
                .commit(Transaction::default().put("a", vec![0; 1 << 20], None))
                .await
                .unwrap();
        }
    }
}

contract!(memory, (MemoryStore::new(), InProcess::default()));
#[cfg(feature = "redb")]
contract!(redb, {
    let directory = tempfile::tempdir().unwrap();
    (
        RedbStore::open(&directory).unwrap(),
        InProcess {
            _directory: Some(directory),
            ..Default::default()
        },
    )
});

#[tokio::test]
async fn a_record_larger_than_a_transaction_is_stored_whole_and_deleted_whole() {
    let store = MemoryStore::new();
    let start = async || {
        Cluster::builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap()
    };
    let size = async || {
        store
            .snapshot()
            .await
            .unwrap()
            .entries
            .iter()
            .map(|entry| entry.value.len())
            .sum::<usize>()
    };
    let east = start().await;
    for letter in ["a", "b"] {
        east.catalog()
            .register(instance("db", 1).with_tag(&letter.repeat(4 << 20)))
            .await
            .unwrap();
    }
    assert!(
        start().await.catalog().instances("db").await.unwrap().get()[0]
            .service
            .tags
            == ["b".repeat(4 << 20)]
    );
    assert!(size().await < 5 << 20);
    east.catalog()
        .deregister(&instance("db", 1).key())
        .await
        .unwrap();
    assert!(size().await < 10_000);
}

#[tokio::test]
async fn a_damaged_or_newer_format_record_is_rejected_with_its_key() {
    let damaged = [&[1][..], &[0; 17], b"{"].concat();
    for (value, kind, message) in [
        (vec![2; 30], ErrorKind::Unsupported, "format 2"),
        (damaged, ErrorKind::Invalid, "JSON"),
    ] {
        let store = MemoryStore::new();
        store
            .commit(Transaction::default().put("config/default/mesh/default/mesh", value, None))
            .await
            .unwrap();
        let error = assert_error(
            Cluster::builder("east").store(store.clone()).start().await,
            kind,
            message,
        );
        assert!(error.to_string().contains("config/default/mesh"), "{error}");
        assert_eq!(contents(&store).await.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_edits_through_two_clusters_on_one_store_are_all_kept() {
    let store = MemoryStore::new();
    let start = async || {
        Cluster::builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap()
    };
    let servers = [start().await, start().await];
    let edits = (0..40).map(|number| {
        let intentions = servers[number % 2].intentions();
        tokio::spawn(async move {
            intentions
                .allow(format!("web-{number}").as_str(), "db")
                .await
                .unwrap()
        })
    });
    with_timeout(futures_util::future::try_join_all(edits))
        .await
        .unwrap();
    let restarted = start().await;
    for number in 0..40 {
        assert!(
            restarted
                .intentions()
                .check(format!("web-{number}").as_str(), "db")
                .await
                .unwrap()
                .is_allowed()
        );
    }
}
