//! The contract that every store keeps. The `mesh` tests hold memory and redb to it, and `interop` etcd.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use meshpact::{
    ErrorKind,
    parts::{Store, Transaction},
};

use crate::support::*;

/// What differs from store to store.
pub trait Setting {
    /// Of the leases under test.
    const TTL: Duration;
    /// How near to the end of a lease a test may come.
    const MARGIN: Duration;

    async fn pass(&self, time: Duration);

    /// Makes `store` forget the commits so far.
    async fn forget_history(&self, store: &impl Store);
}

/// A module of all the tests, each on the store and the [`Setting`] that `$open` gives.
macro_rules! contract {
    ($(#[$attribute:meta])* $module:ident, $open:expr) => {
        mod $module {
            use super::*;
            contract!(@each [$(#[$attribute])*] $open,
                commits_all_or_nothing_at_one_revision
                enforces_etcds_limits
                takes_any_bytes_as_keys
                a_transaction_without_writes_sees_every_commit_and_makes_none
                feeds_changes_in_order_until_it_has_forgotten_them
                a_reader_that_gives_up_waiting_misses_nothing
                ends_a_lease_that_is_not_renewed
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

pub async fn commits_all_or_nothing_at_one_revision(store: impl Store, _setting: impl Setting) {
    let first = store
        .commit(put("b", "1").put("a", "1", None).when("a", 0))
        .await
        .unwrap();
    let lost = store
        .commit(put("c", "2").when("b", first.revision).when("a", 0))
        .await
        .unwrap();
    assert_eq!(
        (first.committed, lost.committed, lost.revision),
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

    let won = store
        .commit(put("ab", "2").delete("b").when("a", first.revision))
        .await
        .unwrap();
    assert_eq!(
        (won.revision, contents(&store).await),
        (first.revision + 1, vec!["a=1".into(), "ab=2".into()])
    );
    // A shared store records each attempt at a change, which is how its servers notice that it has gone back in time.
    let nothing = store
        .commit(Transaction::default().delete("absent"))
        .await
        .unwrap();
    assert_eq!(
        (nothing.committed, nothing.revision),
        (true, won.revision + u64::from(store.is_shared()))
    );
    store
        .commit(put("b", "3").delete_prefix("a"))
        .await
        .unwrap();
    assert_eq!(contents(&store).await, ["b=3"]);
}

pub async fn enforces_etcds_limits(store: impl Store, _setting: impl Setting) {
    let puts = |count| {
        (0..count).fold(Transaction::default(), |all, key: usize| {
            all.put(key.to_string(), "", None)
        })
    };
    refused(
        store.commit(puts(129)).await,
        ErrorKind::TooLarge,
        "129 operations",
    );
    refused(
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
        refused(store.commit(overlapping).await, ErrorKind::Invalid, "twice");
    }
    for empty in [put("", "1"), put("a", "1").when("", 0)] {
        refused(store.commit(empty).await, ErrorKind::Invalid, "empty");
    }
    assert!(contents(&store).await.is_empty());
    let absent = |all| {
        (0..128).fold(all, |all: Transaction, key| {
            all.when(format!("absent-{key}"), 0)
        })
    };
    for fullest in [absent(puts(128)), absent(puts(0))] {
        assert!(store.commit(fullest).await.unwrap().committed);
    }
    let of_size =
        |bytes: usize| store.commit(Transaction::default().put("a", vec![0; bytes - 1], None));
    assert!(
        of_size(Transaction::MAX_BYTES - 1024)
            .await
            .unwrap()
            .committed
    );
    // A store may count its own framing.
    let at_the_limit = of_size(Transaction::MAX_BYTES).await;
    assert!(
        at_the_limit
            .as_ref()
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::TooLarge),
        "{at_the_limit:?}"
    );
}

pub async fn takes_any_bytes_as_keys(store: impl Store, _setting: impl Setting) {
    let all: [&[u8]; 7] = [
        b"\0",
        b"a",
        b"a\xff",
        b"a\xff\xff1",
        b"b",
        b"\xff",
        b"\xff\xff",
    ];
    let keys = async || {
        Vec::from_iter(
            store
                .snapshot()
                .await
                .unwrap()
                .entries
                .into_iter()
                .map(|it| it.key),
        )
    };
    store
        .commit(
            all.iter()
                .fold(Transaction::default(), |puts, key| puts.put(*key, "", None)),
        )
        .await
        .unwrap();
    assert_eq!(keys().await, all);
    let overlapping = Transaction::default()
        .delete_prefix(all[2])
        .delete(all[3])
        .delete_prefix(all[5]);
    store.commit(overlapping).await.unwrap();
    assert_eq!(keys().await, [all[0], all[1], all[4]]);
}

pub async fn a_transaction_without_writes_sees_every_commit_and_makes_none(
    store: impl Store,
    _setting: impl Setting,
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

pub async fn a_reader_that_gives_up_waiting_misses_nothing(
    store: impl Store,
    _setting: impl Setting,
) {
    let (start, mut seen) = (store.snapshot().await.unwrap().revision, Vec::new());
    let reading = eventually(async || {
        let polled_once = store
            .changes(seen.last().copied().unwrap_or(start))
            .now_or_never();
        seen.extend(
            polled_once
                .into_iter()
                .flat_map(|fed| fed.unwrap().unwrap())
                .map(|it| it.revision),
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

pub async fn feeds_changes_in_order_until_it_has_forgotten_them(
    store: impl Store,
    setting: impl Setting,
) {
    let start = store.snapshot().await.unwrap().revision;
    let (fed, _) =
        soon(async { tokio::join!(store.changes(start), store.commit(put("a", "1"))) }).await;
    assert_eq!(fed.unwrap().unwrap()[0].written[0].value, "1");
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

pub async fn ends_a_lease_that_is_not_renewed<S: Setting>(store: impl Store, setting: S) {
    // Stops the clock, if it is one that stops.
    setting.pass(Duration::ZERO).await;
    let (lapses, revoked) = (
        store.grant_lease(S::TTL).await.unwrap(),
        store.grant_lease(S::TTL).await.unwrap(),
    );
    store
        .commit(
            put("plain", "")
                .put("lapses", "", Some(lapses))
                .put("revoked", "", Some(revoked)),
        )
        .await
        .unwrap();
    store.revoke_lease(revoked).await.unwrap();
    store.revoke_lease(revoked).await.unwrap();
    for ended in [revoked, 0] {
        refused(
            store
                .commit(put("late", "").put("x", "", Some(ended)))
                .await,
            ErrorKind::NotFound,
            "has ended",
        );
    }
    setting.pass(S::TTL - S::MARGIN).await;
    store.renew_lease(lapses).await.unwrap();
    setting.pass(S::TTL - S::MARGIN).await;
    assert_eq!(contents(&store).await, ["lapses=", "plain="]);

    let revision = store.snapshot().await.unwrap().revision;
    let (fed, ()) =
        soon(async { tokio::join!(store.changes(revision), setting.pass(2 * S::MARGIN)) }).await;
    assert_eq!(fed.unwrap().unwrap()[0].deleted, ["lapses"]);
    refused(
        store.renew_lease(lapses).await,
        ErrorKind::NotFound,
        "has ended",
    );
}
