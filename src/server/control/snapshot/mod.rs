//! Saves and restores snapshots of the cluster's state.
//!
//! This file decides what is restored, and `state` holds the binary format of the records.

pub(crate) mod state;

use std::sync::Arc;

use bytes::Bytes;

use super::{acl::Acls, kv::table::KvTable, members::table::MemberTable};
use crate::{
    cluster::{
        ClusterInner,
        ca::stored::StoredAuthority,
        store::{memory::MemoryStore, replica::Replica, restore::RecordSnapshot},
        tables::StoredTables,
    },
    model::Datacenter,
    runtime::{
        blocking::run_blocking,
        error::{ErrorKind, Result, ResultExt, ensure},
        lifecycle::Lifecycle,
    },
    server::node::running_clock::RunningClock,
};

/// Returns a snapshot archive, and the index at which it was taken.
pub(super) async fn save(replica: &Replica) -> Result<(Bytes, u64)> {
    let snapshot = replica.snapshot_records();
    run_blocking(move || Ok((state::encode(&snapshot)?, snapshot.index))).await
}

/// Replaces the cluster's state with the snapshot in `archive`.
///
/// `has_acl_setting` is whether the server was explicitly configured to enforce ACLs or to ignore
/// them. If it was not, a snapshot that has ACLs is refused.
pub(super) async fn restore(
    cluster: &ClusterInner,
    archive: Bytes,
    datacenter: &Datacenter,
    has_acl_setting: bool,
) -> Result<()> {
    let replica = &cluster.stored.replica;
    let mut snapshot = run_blocking(move || state::decode(&archive)).await?;
    let contains_key = |snapshot: &RecordSnapshot, wanted_key: &str| {
        snapshot.records.iter().any(|(key, _)| **key == *wanted_key)
    };
    ensure!(
        has_acl_setting || !contains_key(&snapshot, "acl/bootstrap"),
        Conflict,
        "the snapshot's cluster has ACLs; restore it to a server that has ACLs turned on"
    );
    // If the snapshot has no ACLs or no CA, keep the cluster's current ACLs or CA. A snapshot
    // without ACLs would otherwise hand the cluster to whoever bootstraps first.
    //
    // The first row below is for the ACLs, and the second is for the CA. A row's records are under
    // `prefix`, and the snapshot has them if it contains `marker_key`. Every write to those records
    // changes `guard_key`, so a condition on that key makes the restore fail if the kept records
    // change in the meantime.
    let mut conditions = Vec::new();
    for (marker_key, prefix, guard_key) in [
        ("acl/bootstrap", "acl/", "guard/acl"),
        ("authority", "authority", "authority"),
    ] {
        if !contains_key(&snapshot, marker_key) {
            conditions.push(replica.require_unchanged(guard_key));
            let current = replica.snapshot_records();
            snapshot.records.retain(|(key, _)| !key.starts_with(prefix));
            snapshot.records.extend(
                current
                    .records
                    .into_iter()
                    .filter(|(key, _)| key.starts_with(prefix)),
            );
            snapshot.records.sort_by(|(a, _), (b, _)| a.cmp(b));
            snapshot.index = snapshot.index.max(current.index);
        }
    }
    validate_image(&snapshot, datacenter, cluster.external_ca().is_some())
        .await
        .map_err(|error| match error.kind() {
            ErrorKind::Internal => error.with_kind(ErrorKind::Invalid),
            _ => error,
        })?;
    replica.restore(&snapshot, conditions).await?;
    tracing::info!(index = snapshot.index, "a snapshot has been restored");
    Ok(())
}

/// Checks `snapshot` by loading it into a temporary in-memory store. Once restored, an unreadable
/// record would stop every server permanently.
pub(crate) async fn validate_image(
    snapshot: &RecordSnapshot,
    datacenter: &Datacenter,
    has_external_ca: bool,
) -> Result<()> {
    let store = Arc::new(MemoryStore::new());
    let (lifecycle, _stop_on_drop) = Lifecycle::new(None);
    Replica::open(store.clone(), Vec::new(), Arc::default(), &lifecycle)
        .await?
        .restore(snapshot, Vec::new())
        .await?;
    let load = async {
        let replica = StoredTables::open(store, &lifecycle).await?.replica;
        replica.attach(KvTable::new(&RunningClock::start(&lifecycle)))?;
        MemberTable::open(&replica)?;
        // Loading the records needs no node name (`""`), and no index that would permit a second
        // ACL bootstrap (`None`).
        Acls::open(&replica, datacenter, "", None)?;
        StoredAuthority::validate(&replica, datacenter, has_external_ca)
    };
    load.await
        .context("the snapshot cannot be loaded into this cluster")
}
