//! The contract that every store keeps, and what a cluster makes of one.

use std::time::Duration;

use bytes::Bytes;
#[cfg(feature = "redb")]
use meshpact::parts::RedbStore;
use meshpact::{
    Cluster, ErrorKind,
    parts::{MemoryStore, Store, Transaction},
};

use crate::support::*;

pub fn put(key: &'static str, value: &'static str) -> Transaction {
    Transaction::default().put(key, value, None)
}

pub async fn contents(store: &impl Store) -> Vec<String> {
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
    store
        .snapshot()
        .await
        .unwrap()
        .entries
        .iter()
        .map(|entry| format!("{}={}", text(&entry.key), text(&entry.value)))
        .collect()
}

async fn commits_all_or_nothing_at_one_revision(store: impl Store) {
    let first = store.commit(put("b", "1").put("a", "1", None).when("a", 0)).await.unwrap();
    let lost = store.commit(put("c", "2").when("b", first.revision).when("a", 0)).await.unwrap();
    assert_eq!((first.committed, lost.committed, lost.revision), (true, false, first.revision));
    let snapshot = store.snapshot().await.unwrap();
    assert!(
        snapshot.revision == first.revision
            && snapshot.entries.iter().all(|entry| entry.revision == first.revision)
    );

    let won = store.commit(put("ab", "2").delete("b").when("a", first.revision)).await.unwrap();
    assert_eq!(
        (won.revision, contents(&store).await),
        (first.revision + 1, vec!["a=1".into(), "ab=2".into()])
    );
    assert_eq!(store.commit(Transaction::default().delete("absent")).await.unwrap(), won);
    store.commit(put("b", "3").delete_prefix("a")).await.unwrap();
    assert_eq!(contents(&store).await, ["b=3"]);
}

async fn enforces_etcds_limits(store: impl Store) {
    let puts =
        |count| (0..count).fold(Transaction::default(), |all, key: usize| all.put(key.to_string(), "", None));
    refused(store.commit(puts(129)).await, ErrorKind::TooLarge, "129 operations");
    refused(
        store.commit(Transaction::default().put("a", vec![0; 3 << 19], None)).await,
        ErrorKind::TooLarge,
        "bytes",
    );
    for overlapping in [put("ab", "1").put("ab", "2", None), put("ab", "1").delete_prefix("a")] {
        refused(store.commit(overlapping).await, ErrorKind::Invalid, "twice");
    }
    assert!(contents(&store).await.is_empty());
    assert!(store.commit(puts(128)).await.unwrap().committed);
}

async fn feeds_changes_in_order_until_it_has_forgotten_them(store: impl Store) {
    let start = store.snapshot().await.unwrap().revision;
    let (fed, _) = soon(async { tokio::join!(store.changes(start), store.commit(put("a", "1"))) }).await;
    assert_eq!(fed.unwrap().unwrap()[0].written[0].value, "1");
    store.commit(Transaction::default().delete_prefix("a")).await.unwrap();
    let commits = store.changes(start).await.unwrap().unwrap();
    assert_eq!(commits.iter().map(|commit| commit.revision).collect::<Vec<_>>(), [start + 1, start + 2]);
    assert_eq!(commits[1].deleted, ["a"]);

    for _ in 0..20 {
        store.commit(Transaction::default().put("a", vec![0; 1 << 20], None)).await.unwrap();
    }
    assert!(store.changes(start).await.unwrap().is_none());
}

async fn ends_a_lease_that_is_not_renewed(store: impl Store) {
    let (clock, second) = (Clock::stop(), Duration::from_secs(1));
    let (lapses, revoked) =
        (store.grant_lease(10 * second).await.unwrap(), store.grant_lease(10 * second).await.unwrap());
    store
        .commit(put("plain", "").put("lapses", "", Some(lapses)).put("revoked", "", Some(revoked)))
        .await
        .unwrap();
    store.revoke_lease(revoked).await.unwrap();
    refused(
        store.commit(put("late", "").put("x", "", Some(revoked))).await,
        ErrorKind::NotFound,
        "has ended",
    );
    clock.advance(9 * second).await;
    store.renew_lease(lapses).await.unwrap();
    clock.advance(9 * second).await;
    assert_eq!(contents(&store).await, ["lapses=", "plain="]);

    let revision = store.snapshot().await.unwrap().revision;
    let (fed, ()) = soon(async { tokio::join!(store.changes(revision), clock.advance(2 * second)) }).await;
    assert_eq!(fed.unwrap().unwrap()[0].deleted, ["lapses"]);
    refused(store.renew_lease(lapses).await, ErrorKind::NotFound, "has ended");
}

/// `$open` gives the store, and whatever must outlive it.
macro_rules! contract {
    ($store:ident, $open:expr) => {
        contract!($store, $open, [
            commits_all_or_nothing_at_one_revision,
            enforces_etcds_limits,
            feeds_changes_in_order_until_it_has_forgotten_them,
            ends_a_lease_that_is_not_renewed
        ]);
    };
    ($store:ident, $open:expr, [$($test:ident),+]) => {
        mod $store {
            use super::*;
            $(
                #[tokio::test]
                async fn $test() {
                    let (store, _guard) = $open;
                    super::$test(store).await;
                }
            )+
        }
    };
}

contract!(memory, (MemoryStore::new(), ()));
#[cfg(feature = "redb")]
contract!(redb, {
    let directory = tempfile::tempdir().unwrap();
    (RedbStore::open(&directory).unwrap(), directory)
});

#[tokio::test]
async fn a_record_larger_than_a_transaction_is_stored_whole_and_leaves_nothing_behind() {
    let store = MemoryStore::new();
    let start = async || Cluster::builder("east").store(store.clone()).start().await.unwrap();
    let size =
        async || store.snapshot().await.unwrap().entries.iter().map(|entry| entry.value.len()).sum::<usize>();
    let east = start().await;
    for letter in ["a", "b"] {
        east.catalog().register(instance("db", 1).with_tag(&letter.repeat(4 << 20))).await.unwrap();
    }
    assert!(
        start().await.catalog().instances("db").await.unwrap().get()[0].service.tags == ["b".repeat(4 << 20)]
    );
    assert!(size().await < 5 << 20);
    east.catalog().deregister(&instance("db", 1).key()).await.unwrap();
    assert!(size().await < 10_000);
}

#[tokio::test]
async fn a_record_in_a_newer_format_or_damaged_is_refused_by_name() {
    let damaged = [&[1][..], &[0; 17], b"{"].concat();
    for (value, kind, words) in
        [(vec![2; 30], ErrorKind::Unsupported, "format 2"), (damaged, ErrorKind::Invalid, "JSON")]
    {
        let store = MemoryStore::new();
        store
            .commit(Transaction::default().put("config/default/mesh/default/mesh", value, None))
            .await
            .unwrap();
        let error = refused(Cluster::builder("east").store(store.clone()).start().await, kind, words);
        assert!(error.to_string().contains("config/default/mesh"), "{error}");
        assert_eq!(contents(&store).await.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_edits_through_two_clusters_on_one_store_are_all_kept() {
    let store = MemoryStore::new();
    let start = async || Cluster::builder("east").store(store.clone()).start().await.unwrap();
    let servers = [start().await, start().await];
    let edits = (0..40).map(|number| {
        let intentions = servers[number % 2].intentions();
        tokio::spawn(async move { intentions.allow(format!("web-{number}").as_str(), "db").await.unwrap() })
    });
    soon(futures_util::future::try_join_all(edits)).await.unwrap();
    let restarted = start().await;
    for number in 0..40 {
        assert!(
            restarted.intentions().check(format!("web-{number}").as_str(), "db").await.unwrap().is_allowed()
        );
    }
}
