//! The store that several servers share: etcd, over its v3 gRPC API.
//!
//! - `builder` validates the settings, connects, and starts the background tasks.
//! - `connection` is one connection to one etcd member, and `monitor` keeps it open and probes it.
//! - `members` sends each request to a healthy member. `failure` decides which requests can be
//!   retried.
//! - `keys` translates to and from etcd's messages, and defines the *marker*: an extra key that
//!   every write sets.
//! - `commit` and `snapshot` implement the `Store` methods of the same names.
//! - `feed` serves the change feed from the watches in `watcher`.
//! - `rollback` detects an etcd that has lost writes, and `compactor` bounds etcd's history.

pub(crate) mod builder;
mod commit;
mod compactor;
mod connection;
mod failure;
mod feed;
mod keys;
mod members;
mod monitor;
mod rollback;
mod snapshot;
mod watcher;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::stream;
use tonic::Status;

use self::{
    builder::EtcdBuilder, compactor::Compactor, connection::Channel, feed::Feed, keys::Keys,
    members::EtcdMembers, rollback::RollbackGuard,
};
use super::local::contents::lease_ended;
use crate::{
    parts::{
        store::{Commit, Outcome, Snapshot, Store},
        transaction::Transaction,
    },
    runtime::{
        BoxFuture,
        error::{ErrorKind, Result},
        expiry::Expiry,
        lifecycle::StopOnDrop,
    },
    tls::client_files::ClientTls,
};

/// Generated from `proto/etcd.proto` by the test `generated_code`.
#[allow(
    clippy::all,
    dead_code,
    missing_debug_implementations,
    unnameable_types,
    unreachable_pub
)]
mod pb {
    include!("generated.rs");
}

/// A [`Store`] under one prefix of an etcd cluster, version 3.4 or later. Clones share their
/// connections, which close when the last clone is dropped.
///
/// The store uses one member at a time. It fails over within about 2 s if that member is down,
/// hangs or has lost its quorum. A request fails after 5 s without a response.
///
/// A write that etcd may have received is never sent again: it fails as `TimedOut`, and may still
/// take effect. A write that fails as `Unavailable` has had no effect.
///
/// The store [compacts](EtcdBuilder::without_compaction) etcd's history. Once the store finds that
/// etcd has lost committed writes, as after a restore from a backup, every read and write fails
/// for the rest of this `EtcdStore`'s life.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// use meshpact::{Cluster, parts::EtcdStore};
///
/// let store = EtcdStore::builder("etcd-1:2379,etcd-2:2379,etcd-3:2379")
///     .ca_file("ca.pem")
///     .connect()
///     .await?;
/// let cluster = Cluster::builder("east").store(store).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct EtcdStore(Arc<EtcdInner>);

struct EtcdInner {
    members: Arc<EtcdMembers>,
    keys: Keys,
    feed: Feed,
    rollback_guard: Arc<RollbackGuard>,
    compactor: Arc<Compactor>,
    tls: ClientTls,
    _tasks: StopOnDrop,
}

impl EtcdStore {
    /// Starts building a store. `endpoints` lists members of one etcd cluster, separated by commas,
    /// each as `host:port`, `http://host:port` or `https://host:port`. The store initially sends
    /// its requests to the first member in the list, if that member responds promptly.
    pub fn builder(endpoints: impl fmt::Display) -> EtcdBuilder {
        EtcdBuilder::new(endpoints.to_string())
    }
}

impl Store for EtcdStore {
    fn is_shared(&self) -> bool {
        true
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        Box::pin(async {
            let snapshot = snapshot::read_snapshot(&self.0.members, &self.0.keys).await?;
            self.0.rollback_guard.check_history().await?;
            Ok(snapshot)
        })
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        Box::pin(async move { self.0.commit(&transaction).await })
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(self.0.feed.changes(revision))
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        // Round up, because etcd counts whole seconds and a lease must not end early.
        let ttl = ttl
            .as_nanos()
            .div_ceil(1_000_000_000)
            .try_into()
            .unwrap_or(i64::MAX);
        // A retry is safe. If the response to a grant is lost, the lease that was granted never
        // gets any keys, and simply expires.
        Box::pin(self.0.members.send_idempotent(move |channel| async move {
            Ok(channel
                .lease_client()
                .lease_grant(pb::LeaseGrantRequest { ttl })
                .await?
                .get_ref()
                .id
                .cast_unsigned())
        }))
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        let renew = move |channel: Channel| async move {
            let request = stream::iter([pb::LeaseKeepAliveRequest {
                id: lease.cast_signed(),
            }]);
            match channel
                .lease_client()
                .lease_keep_alive(request)
                .await?
                .into_inner()
                .message()
                .await?
            {
                Some(reply) if reply.ttl > 0 => Ok(()),
                Some(_) => Err(Status::not_found(failure::LEASE_NOT_FOUND)),
                None => Err(Status::unavailable("the renewal got no answer")),
            }
        };
        Box::pin(async move {
            let renewed = self.0.members.send_hedged(renew).await;
            renewed.map_err(|error| {
                if error.kind() == ErrorKind::NotFound {
                    lease_ended(lease)
                } else {
                    error
                }
            })
        })
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.0.members.send_idempotent(move |channel| async move {
            match channel
                .lease_client()
                .lease_revoke(pb::LeaseRevokeRequest {
                    id: lease.cast_signed(),
                })
                .await
            {
                Err(status) if !status.message().contains(failure::LEASE_NOT_FOUND) => Err(status),
                _ => Ok(()),
            }
        }))
    }

    fn certificate_expiries(&self) -> Vec<Expiry> {
        self.0.tls.expiries()
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdStore")
            .field("endpoints", &self.0.members.addresses())
            .field("prefix", self.0.keys.prefix())
            .finish_non_exhaustive()
    }
}

/// Returns etcd's revision from a response's header, or 0 if there is none.
fn header_revision(header: Option<pb::ResponseHeader>) -> u64 {
    header
        .and_then(|header| header.revision.try_into().ok())
        .unwrap_or(0)
}
