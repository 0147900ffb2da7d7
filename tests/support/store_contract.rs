//! The tests that every `Store` implementation must pass. The `mesh` target runs them against the
//! memory and redb stores, and the `interop` target against etcd.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use meshpact::{
    ErrorKind,
    parts::{Store, Transaction},
};

use crate::support::*;

/// The store-specific parts of the contract tests.
pub trait StoreFixture {
    /// The TTL of the leases that the tests grant.
    const TTL: Duration;
    /// The safety margin that a test keeps on either side of a lease's expiry.
    const MARGIN: Duration;

    /// Lets `time` pass, by sleeping or by advancing a paused clock.
    async fn advance_time(&self, time: Duration);

    /// Makes `store` discard the history of the commits so far, as a compaction does.
    async fn forget_history(&self, store: &impl Store);
}

/// Defines a module that runs every contract test. Each test evaluates `$open` to get a new store
/// and its [`StoreFixture`].
macro_rules! contract {
    ($(#[$attribute:meta])* $module:ident, $open:expr) => {
        mod $module {
            use super::*;
            contract!(@each [$(#[$attribute])*] $open,
                commits_all_or_nothing_at_one_revision
                enforces_etcds_limits
                accepts_any_bytes_as_keys
                a_read_only_transaction_sees_the_latest_revision_and_creates_no_commit
                reports_changes_in_order_until_history_is_compacted
                cancelling_a_wait_for_changes_loses_no_commit
                expires_a_lease_that_is_not_renewed
            );
        }
    };
    (@each $attributes:tt $open:expr, $($test:ident)+) => {
        $(contract!(@one $attributes $open, $test);)+
    };
    (@one [$($attribute:tt)*] $open:expr, $test:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $test() {
            let (store, setting) = $open;
            crate::store_contract::$test(store, setting).await;
        }
    };
}

pub(crate) use contract;

/// Returns a transaction that puts one key.
pub fn put(key: &'static str, value: &'static str) -> Transaction {
    Transaction::default().put(key, value, None)
}

/// Returns every entry of `store` as `key=value`, in key order.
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

pub async fn commits_all_or_nothing_at_one_revision(
    store: impl Store,
    _setting: impl StoreFixture,
) {
    let first = store
        .commit(put("b", "1").put("a", "1", None).when("a", 0))
        .await
        .unwrap();
    let rejected = store
        .commit(put("c", "2").when("b", first.revision).when("a", 0))
        .await
        .unwrap();
    assert_eq!(
        (first.committed, rejected.committed, rejected.revision),
        (true, false, first.revision)
    );
    let snapshot = store.snapshot().await.unwrap();
    assert!(
        snapshot.revision == first.revision
            && snapshot
                .entries
                .iter()
                .all(|entry| entry.revision == first.revision)
    );

    let accepted = store
        .commit(put("ab", "2").delete("b").when("a", first.revision))
        .await
        .unwrap();
    assert_eq!(
        (accepted.revision, contents(&store).await),
        (first.revision + 1, vec!["a=1".into(), "ab=2".into()])
    );
    // A shared store takes a new revision for every attempted write, even one that changes nothing.
    // Its servers rely on that to detect that the store has been rolled back.
    let no_op = store
        .commit(Transaction::default().delete("absent"))
        .await
        .unwrap();
    assert_eq!(
        (no_op.committed, no_op.revision),
        (true, accepted.revision + u64::from(store.is_shared()))
    );
    store
        .commit(put("b", "3").delete_prefix("a"))
        .await
        .unwrap();
    assert_eq!(contents(&store).await, ["b=3"]);
}

pub async fn enforces_etcds_limits(store: impl Store, _setting: impl StoreFixture) {
    let puts = |count| {
        (0..count).fold(Transaction::default(), |transaction, key: usize| {
            transaction.put(key.to_string(), "", None)
        })
    };
    assert_error(
        store.commit(puts(129)).await,
        ErrorKind::TooLarge,
        "129 operations",
    );
    assert_error(
        store
            .commit(Transaction::default().put("a", vec![0; 3 << 19], None))
            .await,
        ErrorKind::TooLarge,
        "bytes",
    );
    for overlapping in [
        put("ab", "1").put("ab", "2", None),
        put("ab", "1").delete_prefix("a"),
    ] {
        assert_error(store.commit(overlapping).await, ErrorKind::Invalid, "twice");
    }
    for empty in [put("", "1"), put("a", "1").when("", 0)] {
        assert_error(store.commit(empty).await, ErrorKind::Invalid, "empty");
    }
    assert!(contents(&store).await.is_empty());
    let with_128_conditions = |transaction| {
        (0..128).fold(transaction, |transaction: Transaction, key| {
            transaction.when(format!("absent-{key}"), 0)
        })
    };
    for largest in [with_128_conditions(puts(128)), with_128_conditions(puts(0))] {
        assert!(store.commit(largest).await.unwrap().committed);
    }
    let commit_bytes =
        |bytes: usize| store.commit(Transaction::default().put("a", vec![0; bytes - 1], None));
    assert!(
        commit_bytes(Transaction::MAX_BYTES - 1024)
            .await
            .unwrap()
            .committed
    );
    // A store may count its own framing towards the limit, so it may reject this transaction.
    let at_the_limit = commit_bytes(Transaction::MAX_BYTES).await;
    assert!(
        at_the_limit
            .as_ref()
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::TooLarge),
        "{at_the_limit:?}"
    );
}

pub async fn accepts_any_bytes_as_keys(store: impl Store, _setting: impl StoreFixture) {
    let sorted_keys: [&[u8]; 7] = [
        b"\0",
        b"a",
        b"a\xff",
        b"a\xff\xff1",
        b"b",
        b"\xff",
        b"\xff\xff",
    ];
    let stored_keys = async || {
        store
            .snapshot()
            .await
            .unwrap()
            .entries
            .into_iter()
            .map(|entry| entry.key)
            .collect::<Vec<_>>()
    };
    store
        .commit(
            sorted_keys
                .iter()
                .fold(Transaction::default(), |puts, key| puts.put(*key, "", None)),
        )
        .await
        .unwrap();
    assert_eq!(stored_keys().await, sorted_keys);
    let overlapping = Transaction::default()
        .delete_prefix(sorted_keys[2])
        .delete(sorted_keys[3])
        .delete_prefix(sorted_keys[5]);
    store.commit(overlapping).await.unwrap();
    assert_eq!(
        stored_keys().await,
        [sorted_keys[0], sorted_keys[1], sorted_keys[4]]
    );
}

pub async fn a_read_only_transaction_sees_the_latest_revision_and_creates_no_commit(
    store: impl Store,
    _setting: impl StoreFixture,
) {
    let written = store.commit(put("a", "1")).await.unwrap();
    let barrier = Transaction::default;
    assert_eq!(store.commit(barrier()).await.unwrap(), written);
    assert_eq!(
        store
            .commit(barrier().when("a", written.revision))
            .await
            .unwrap(),
        written
    );
    let stale = store.commit(barrier().when("a", 0)).await.unwrap();
    assert_eq!((stale.committed, stale.revision), (false, written.revision));
    assert_eq!(store.snapshot().await.unwrap().revision, written.revision);
}

pub async fn cancelling_a_wait_for_changes_loses_no_commit(
    store: impl Store,
    _setting: impl StoreFixture,
) {
    let start = store.snapshot().await.unwrap().revision;
    let mut seen = Vec::new();
    let reading = eventually(async || {
        let polled_once = store
            .changes(seen.last().copied().unwrap_or(start))
            .now_or_never();
        seen.extend(
            polled_once
                .into_iter()
                .flat_map(|changes| changes.unwrap().unwrap())
                .map(|commit| commit.revision),
        );
        seen.len() >= 20
    });
    tokio::join!(reading, async {
        for _ in 0..20 {
            store
                .commit(put("a", "1").put("b", "1", None))
                .await
                .unwrap();
        }
    });
    assert_eq!(seen, Vec::from_iter(start + 1..=start + 20));
}

pub async fn reports_changes_in_order_until_history_is_compacted(
    store: impl Store,
    setting: impl StoreFixture,
) {
    let start = store.snapshot().await.unwrap().revision;
    let (changes, _) =
        with_timeout(async { tokio::join!(store.changes(start), store.commit(put("a", "1"))) })
            .await;
    assert_eq!(changes.unwrap().unwrap()[0].written[0].value, "1");
    store
        .commit(Transaction::default().delete_prefix("a"))
        .await
        .unwrap();
    let commits = store.changes(start).await.unwrap().unwrap();
    assert_eq!(
        commits
            .iter()
            .map(|commit| commit.revision)
            .collect::<Vec<_>>(),
        [start + 1, start + 2]
    );
    assert_eq!(commits[1].deleted, ["a"]);

    setting.forget_history(&store).await;
    assert!(store.changes(start).await.unwrap().is_none());
}

pub async fn expires_a_lease_that_is_not_renewed<S: StoreFixture>(store: impl Store, setting: S) {
    // If the store runs on a clock that can be paused, pause it before granting the leases.
    setting.advance_time(Duration::ZERO).await;
    let expiring = store.grant_lease(S::TTL).await.unwrap();
    let revoked = store.grant_lease(S::TTL).await.unwrap();
    store
        .commit(put("plain", "").put("lapses", "", Some(expiring)).put(
            "revoked",
            "",
            Some(revoked),
        ))
        .await
        .unwrap();
    store.revoke_lease(revoked).await.unwrap();
    store.revoke_lease(revoked).await.unwrap();
    for ended in [revoked, 0] {
        assert_error(
            store
                .commit(put("late", "").put("x", "", Some(ended)))
                .await,
            ErrorKind::NotFound,
            "has ended",
        );
    }
    setting.advance_time(S::TTL - S::MARGIN).await;
    store.renew_lease(expiring).await.unwrap();
    setting.advance_time(S::TTL - S::MARGIN).await;
    assert_eq!(contents(&store).await, ["lapses=", "plain="]);

    let revision = store.snapshot().await.unwrap().revision;
    let (changes, ()) = with_timeout(async {
        tokio::join!(store.changes(revision), setting.advance_time(2 * S::MARGIN))
    })
    .await;
    assert_eq!(changes.unwrap().unwrap()[0].deleted, ["lapses"]);
    assert_error(
        store.renew_lease(expiring).await,
        ErrorKind::NotFound,
        "has ended",
    );
}
