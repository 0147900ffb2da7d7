//! `EtcdStore`, and the servers that share one, against real etcd.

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
    store_contract::{Setting, contract, put},
    support::soon,
};

impl Setting for Etcd {
    const TTL: Duration = Duration::from_secs(3);
    const MARGIN: Duration = Duration::from_millis(1300);

    async fn pass(&self, time: Duration) {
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

/// The commits after `from`, until the feed has reached `to`.
async fn read_changes(store: &impl Store, from: u64, to: u64) -> Vec<Commit> {
    let mut commits: Vec<Commit> = Vec::new();
    loop {
        let position = commits.last().map_or(from, |last| last.revision);
        if position >= to {
            return commits;
        }
        commits.extend(soon(store.changes(position)).await.unwrap().unwrap());
    }
}
