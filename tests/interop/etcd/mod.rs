//! Tests `EtcdStore`, and servers that share one, against real etcd.
//!
//! This file runs the store contract that every `Store` must pass. `members` starts an etcd
//! cluster, `deployment` starts meshpact servers and agents on it, and `peers` gives those servers
//! clusters to peer with. The other modules hold the tests.

mod access;
mod cut_off;
mod deployment;
mod failover;
mod faults;
mod format;
mod history;
pub mod members;
mod peers;
mod quota;
mod rollback;
mod roster;
mod snapshots;

use std::time::Duration;

use meshpact::parts::{Commit, Store};

use self::members::Etcd;
use crate::{
    store_contract::{StoreFixture, contract, put},
    support::with_timeout,
};

impl StoreFixture for Etcd {
    const TTL: Duration = Duration::from_secs(3);
    const MARGIN: Duration = Duration::from_millis(1300);

    async fn advance_time(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    async fn forget_history(&self, store: &impl Store) {
        self.compact(store.commit(put("a", "")).await.unwrap().revision)
            .await;
    }
}

contract!(
    #[ignore = "needs etcd; run scripts/interop"]
    contract,
    {
        let etcd = Etcd::start(1).await;
        (etcd.store().await, etcd)
    }
);

/// Reads the store's change feed after revision `from`, until it has reached revision `to`.
async fn read_changes(store: &impl Store, from: u64, to: u64) -> Vec<Commit> {
    let mut commits: Vec<Commit> = Vec::new();
    loop {
        let position = commits.last().map_or(from, |last| last.revision);
        if position >= to {
            return commits;
        }
        commits.extend(
            with_timeout(store.changes(position))
                .await
                .unwrap()
                .unwrap(),
        );
    }
}
