//! Tests how `EtcdStore` fails over when etcd members fail.

use std::time::{Duration, Instant};

use meshpact::{
    ErrorKind,
    parts::{EtcdStore, Store, Transaction},
};
use tokio::time::timeout;

use super::{
    members::{Etcd, Options},
    read_changes,
};
use crate::{
    store_contract::{contents, put},
    support::*,
};

/// How long a failover may take: 2 s, plus a margin for a busy machine.
const FAILOVER_LIMIT: Duration = Duration::from_secs(3);
const LEASE_TTL: Duration = Duration::from_secs(5);

async fn connect(endpoints: String) -> EtcdStore {
    EtcdStore::builder(endpoints).connect().await.unwrap()
}

/// Injects `fault`, and asserts that commits, lease renewals and the change feed all work again
/// within `limit`. Each attempt is cancelled after 500 ms, long before the store's own timeout, so
/// the store must fail over even if its callers give up early.
async fn assert_recovers(store: &EtcdStore, limit: Duration, fault: impl Future<Output = ()>) {
    let lease = store.grant_lease(LEASE_TTL).await.unwrap();
    let start = store
        .commit(Transaction::default().put("held", "", Some(lease)))
        .await
        .unwrap()
        .revision;
    read_changes(store, start - 1, start).await;
    fault.await;
    let started = Instant::now();
    let attempt_timeout = Duration::from_millis(500);
    let renewing =
        eventually(async || timeout(attempt_timeout, store.renew_lease(lease)).await == Ok(Ok(())));
    let writing = async {
        let mut written = None;
        eventually(async || {
            written = timeout(attempt_timeout, store.commit(put("a", "1")))
                .await
                .ok()
                .and_then(Result::ok);
            written.is_some()
        })
        .await;
        let end = written.unwrap().revision;
        let revisions: Vec<_> = read_changes(store, start, end)
            .await
            .iter()
            .map(|commit| commit.revision)
            .collect();
        assert!(
            revisions.starts_with(&Vec::from_iter(start + 1..=end)),
            "{revisions:?}"
        );
    };
    tokio::join!(renewing, writing);
    assert!(started.elapsed() < limit, "took {:?}", started.elapsed());
    assert_eq!(contents(store).await, ["a=1", "held="]);
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn the_store_fails_over_from_a_paused_killed_or_isolated_follower() {
    let mut etcd = Etcd::start_with(
        3,
        Options {
            peer_links: true,
            ..Options::default()
        },
    )
    .await;
    let follower = (etcd.leader().await + 1) % 3;
    assert_recovers(
        &connect(etcd.endpoints_from(follower)).await,
        FAILOVER_LIMIT,
        etcd.pause(follower),
    )
    .await;
    // The paused member must not delay a new store's connection either.
    timeout(FAILOVER_LIMIT, connect(etcd.endpoints_from(follower)))
        .await
        .unwrap();
    etcd.resume(follower).await;
    etcd.wait_until_healthy().await;

    let follower = (etcd.leader().await + 1) % 3;
    assert_recovers(
        &connect(etcd.endpoints_from(follower)).await,
        FAILOVER_LIMIT,
        async { etcd.kill(follower) },
    )
    .await;
    etcd.restart(follower);
    etcd.wait_until_healthy().await;

    let follower = (etcd.leader().await + 1) % 3;
    let store = connect(etcd.endpoints_from(follower)).await;
    let isolated_store = connect(etcd.endpoint(follower)).await;
    assert_recovers(&store, FAILOVER_LIMIT, async { etcd.isolate(follower) }).await;
    // An empty transaction is a read barrier. The isolated member could answer it at once from its
    // own copy, which must not be allowed.
    let barrier = timeout(
        Duration::from_millis(200),
        isolated_store.commit(Transaction::default()),
    )
    .await;
    assert!(!matches!(barrier, Ok(Ok(_))), "{barrier:?}");
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_lease_outlasts_the_loss_of_etcds_leader() {
    let mut etcd = Etcd::start(3).await;
    // These limits also cover an election, which can take more than one round.
    let leader = etcd.leader().await;
    assert_recovers(
        &connect(etcd.endpoints_from(leader)).await,
        2 * LEASE_TTL,
        etcd.pause(leader),
    )
    .await;
    etcd.resume(leader).await;
    etcd.wait_until_healthy().await;
    let leader = etcd.leader().await;
    assert_recovers(
        &connect(etcd.endpoints_from(leader)).await,
        2 * LEASE_TTL,
        async { etcd.kill(leader) },
    )
    .await;
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn the_store_fails_over_from_a_stalled_link_without_resending_the_write() {
    let etcd = Etcd::start(1).await;
    let first = Link::start(etcd.address(0)).await;
    let second = Link::start(etcd.address(0)).await;
    let store = connect(format!(
        "{},{},{}",
        first.address(),
        second.address(),
        etcd.address(0)
    ))
    .await;
    first.stall();
    second.stall();
    let (write, read) = tokio::join!(
        store.commit(put("lost", "")),
        timeout(FAILOVER_LIMIT, store.snapshot())
    );
    assert_error(write, ErrorKind::TimedOut, "may or may not take effect");
    read.unwrap().unwrap();
    assert!(contents(&store).await.is_empty());

    let link = Link::start(etcd.address(0)).await;
    assert_recovers(
        &connect(format!("{},{}", link.address(), etcd.address(0))).await,
        FAILOVER_LIMIT,
        async { link.stall() },
    )
    .await;
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn without_a_quorum_every_call_fails_until_it_is_back() {
    let mut etcd = Etcd::start(3).await;
    let store = etcd.store().await;
    let lease = store.grant_lease(60 * LEASE_TTL).await.unwrap();
    let start = store.commit(put("a", "1")).await.unwrap().revision;
    // The store is connected to the surviving member, which has a complete copy of the data that it
    // could wrongly serve.
    etcd.kill(1);
    etcd.kill(2);
    let started = Instant::now();
    let once_leaderless = async {
        // Until the member notices that it has no leader, it may still renew leases as the leader,
        // and the outcome of a write is unknown.
        etcd.wait_until_leaderless(0).await;
        tokio::join!(store.commit(put("b", "1")), store.renew_lease(lease))
    };
    let (barrier, snapshot, changes, connected, (write, renewed)) = tokio::join!(
        store.commit(Transaction::default()),
        store.snapshot(),
        store.changes(start),
        etcd.builder().connect(),
        once_leaderless
    );
    assert!(started.elapsed() < 2 * LEASE_TTL);
    for result in [
        barrier.map(drop),
        snapshot.map(drop),
        changes.map(drop),
        connected.map(drop),
        write.map(drop),
        renewed,
    ] {
        let error = assert_error(
            result,
            ErrorKind::Unavailable,
            &format!("{}: it has no leader", etcd.address(0)),
        );
        assert!(
            error
                .to_string()
                .contains(&format!("cannot reach {}", etcd.address(2))),
            "{error}"
        );
    }

    etcd.restart(1);
    eventually(async || store.commit(Transaction::default()).await.is_ok()).await;
    let end = store.commit(put("c", "1")).await.unwrap().revision;
    assert_eq!(
        read_changes(&store, start, end)
            .await
            .last()
            .unwrap()
            .written[0]
            .key,
        "c"
    );
    store.renew_lease(lease).await.unwrap();
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_member_of_another_cluster_is_never_used() {
    let (mut ours, other) = tokio::join!(Etcd::start(1), Etcd::start(1));
    let short_timeout = Duration::from_secs(1);
    let link = Link::start(other.address(0)).await;
    link.cut();
    let store = connect(format!("{},{}", ours.address(0), link.address())).await;
    store.commit(put("a", "1")).await.unwrap();
    link.forward_to(other.address(0));
    ours.kill(0);
    timeout(short_timeout, store.snapshot()).await.unwrap_err();
    ours.restart(0);
    assert_eq!(contents(&store).await, ["a=1"]);
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn dropping_the_last_handle_ends_every_task() {
    let etcd = Etcd::start(1).await;
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let before = tasks();
    let store = etcd.store().await;
    let clone = store.clone();
    let revision = store.commit(put("a", "1")).await.unwrap().revision;
    drop(store);
    read_changes(&clone, revision - 1, revision).await;
    drop(clone);
    eventually(async || tasks() == before).await;
}
