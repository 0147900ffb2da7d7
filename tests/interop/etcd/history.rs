//! Tests the store's snapshots and change feed: with a lot of data, after compaction, and when
//! other clients share the etcd cluster.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use meshpact::{
    Cluster, ErrorKind,
    parts::{Store, Transaction},
};

use super::{
    members::{Etcd, Options},
    read_changes,
};
use crate::{
    store_contract::{contents, put},
    support::*,
};

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn the_feed_advances_past_a_write_under_another_prefix() {
    let etcd = Etcd::start(1).await;
    let store_with_prefix = async |prefix| etcd.builder().prefix(prefix).connect().await.unwrap();
    let east = store_with_prefix("east").await;
    let other = store_with_prefix("east-2").await;
    let start = east.commit(put("a", "east")).await.unwrap().revision;
    let other_revision = other.commit(put("a", "other")).await.unwrap().revision;
    assert_eq!(
        east.commit(Transaction::default()).await.unwrap().revision,
        other_revision
    );

    let commits = read_changes(&east, start, other_revision).await;
    assert!(
        matches!(&commits[..], [empty] if empty.written.is_empty() && empty.deleted.is_empty()),
        "{commits:?}"
    );
    assert_eq!(
        [contents(&east).await, contents(&other).await],
        [["a=east"], ["a=other"]]
    );
    // The store made one empty commit to advance its feed. It must not make another.
    let empty_revision = commits[0].revision;
    assert_eq!(
        east.commit(Transaction::default()).await.unwrap().revision,
        empty_revision
    );
    tokio::time::timeout(Duration::from_millis(200), east.changes(empty_revision))
        .await
        .unwrap_err();
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn clusters_share_state_only_under_the_same_prefix() {
    let etcd = Etcd::start(1).await;
    let start = async |name| {
        let store = etcd.builder().prefix(name).connect().await.unwrap();
        with_timeout(Cluster::builder(name).store(store).start())
            .await
            .unwrap()
    };
    let east = start("east").await;
    let second_east = start("east").await;
    let west = start("west").await;
    east.catalog().register(instance("db", 1)).await.unwrap();
    west.catalog().register(instance("db", 2)).await.unwrap();
    // This write changes nothing, so its result carries the revision of the other cluster's write.
    with_timeout(east.catalog().register(instance("db", 1)))
        .await
        .unwrap();
    wait_for_ports(&second_east, "db", &[1]).await;
    wait_for_ports(&west, "db", &[2]).await;
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_reader_that_would_miss_a_compacted_deletion_must_resync() {
    let etcd = Etcd::start(1).await;
    let store = etcd.store().await;
    let written = store.commit(put("a", "1")).await.unwrap().revision;
    let deleted = store
        .commit(Transaction::default().delete("a"))
        .await
        .unwrap()
        .revision;
    let last = store.commit(put("b", "1")).await.unwrap().revision;
    etcd.compact(deleted).await;
    assert!(
        with_timeout(store.changes(written))
            .await
            .unwrap()
            .is_none()
    );
    assert_eq!(
        read_changes(&store, deleted, last).await[0].written[0].key,
        "b"
    );
    // Ask for a revision in the future, as a reader would after etcd was restored from a backup.
    assert!(
        with_timeout(store.changes(last + 1))
            .await
            .unwrap()
            .is_none()
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_large_store_is_read_at_one_revision_and_deleted_in_one_commit() {
    const KEYS: usize = 100_000;
    let etcd = Etcd::start(1).await;
    let store = etcd.store().await;
    let small = (0..KEYS).step_by(125).map(|first| {
        (first..first + 125).fold(Transaction::default(), |transaction, key| {
            transaction.put(format!("small/{key:040}"), "", None)
        })
    });
    // These keys sort after the small ones, so the first page that includes them is too large.
    let large = (0..20)
        .map(|key| Transaction::default().put(format!("vast/{key}"), vec![1; 1 << 20], None));
    let fill = async |transaction| _ = store.commit(transaction).await.unwrap();
    stream::iter(small.chain(large))
        .for_each_concurrent(4, fill)
        .await;

    let rewriting = eventually(async || {
        !store
            .commit(put("a", "").put("z", "", None))
            .await
            .unwrap()
            .committed
    });
    store.commit(put("a", "").put("z", "", None)).await.unwrap();
    let snapshot = tokio::select! {
        snapshot = store.snapshot() => snapshot.unwrap(),
        () = rewriting => unreachable!(),
    };
    let entries = &snapshot.entries;
    assert!(entries.len() == KEYS + 22 && entries.is_sorted_by(|entry, next| entry.key < next.key));
    assert_eq!(
        [entries[0].revision, entries[KEYS + 21].revision],
        [snapshot.revision; 2]
    );

    // On a busy machine, this deletion can take etcd longer than the store's write timeout.
    if let Err(error) = store
        .commit(Transaction::default().delete_prefix("small/"))
        .await
    {
        assert!(
            error.to_string().contains("may or may not take effect"),
            "{error}"
        );
    }
    let mut end = None;
    eventually(async || {
        end = store.commit(put("a", "")).await.ok();
        end.is_some()
    })
    .await;
    let commits = read_changes(&store, snapshot.revision, end.unwrap().revision).await;
    assert!(
        commits
            .iter()
            .map(|commit| commit.deleted.len())
            .filter(|count| *count > 0)
            .eq([KEYS])
    );
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_full_etcd_refuses_writes_and_can_still_be_read() {
    let etcd = Etcd::start_with(
        1,
        Options {
            flags: &["--quota-backend-bytes=500000"],
            ..Options::default()
        },
    )
    .await;
    let store = etcd.store().await;
    store.commit(put("a", "1")).await.unwrap();
    let large = Transaction::default().put("b", vec![0; 1 << 20], None);
    assert_error(
        store.commit(large).await,
        ErrorKind::Unavailable,
        "space quota",
    );
    assert_eq!(contents(&etcd.store().await).await, ["a=1"]);
}
