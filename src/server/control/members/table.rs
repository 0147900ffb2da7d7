//! The in-memory index of the cluster's members, which are its servers and agents, and their
//! leases.
//!
//! ```text
//! node/<partition>/<name>     the member; kept until the member leaves or is removed
//! ~alive/<partition>/<name>   the ID of the member's lease; deleted when that lease expires
//! ```

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    cluster::store::{
        record::{Record, key_segment},
        replica::{Replica, Table, Update},
    },
    model::Partition,
    runtime::{error::Result, watch::Batch},
    server::node::member::Member,
};

const MEMBER_PREFIX: &str = "node/";
const LEASE_PREFIX: &str = "~alive/";

/// The members and their lease IDs, kept up to date by the replica.
pub(crate) struct MemberTable {
    members: Arc<MemberRows<Member>>,
    leases: Arc<MemberRows<u64>>,
}

/// The records under one prefix, by [`key_suffix`].
struct MemberRows<T> {
    prefix: &'static str,
    rows: Mutex<BTreeMap<String, T>>,
    /// Signals every update. The member rows and the lease rows share this channel.
    changed: watch::Sender<()>,
}

impl Member {
    /// Returns the store key of the member's record.
    pub(super) fn key(&self) -> String {
        format!("{MEMBER_PREFIX}{}", key_suffix(&self.partition, &self.name))
    }

    /// Returns the store key of the record that exists only while the member has a lease.
    pub(super) fn lease_key(&self) -> String {
        format!("{LEASE_PREFIX}{}", key_suffix(&self.partition, &self.name))
    }
}

impl MemberTable {
    /// Creates the table, and attaches it to `replica`, which loads and updates it.
    pub(crate) fn open(replica: &Replica) -> Result<Self> {
        let changed = watch::Sender::new(());
        let members = Arc::new(MemberRows {
            prefix: MEMBER_PREFIX,
            rows: Mutex::default(),
            changed: changed.clone(),
        });
        let leases = Arc::new(MemberRows {
            prefix: LEASE_PREFIX,
            rows: Mutex::default(),
            changed,
        });
        replica.attach(members.clone())?;
        replica.attach(leases.clone())?;
        Ok(Self { members, leases })
    }

    pub(crate) fn member(&self, partition: &Partition, name: &str) -> Option<Member> {
        self.members
            .rows
            .lock()
            .get(&key_suffix(partition, name))
            .cloned()
    }

    pub(crate) fn all(&self) -> Vec<Member> {
        self.members.rows.lock().values().cloned().collect()
    }

    /// Returns the ID of the member's lease, or `None` if the member has no lease.
    pub(super) fn lease(&self, member: &Member) -> Option<u64> {
        self.leases
            .rows
            .lock()
            .get(&key_suffix(&member.partition, &member.name))
            .copied()
    }

    /// Returns the members that have no lease. Locks the member rows before the lease rows.
    pub(super) fn without_lease(&self) -> Vec<Member> {
        let members = self.members.rows.lock();
        let leases = self.leases.rows.lock();
        members
            .iter()
            .filter(|(suffix, _)| !leases.contains_key(*suffix))
            .map(|(_, member)| member.clone())
            .collect()
    }

    /// Returns a receiver that is notified whenever a member or a lease changes.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.members.changed.subscribe()
    }
}

impl<T: serde::de::DeserializeOwned + Send> Table for MemberRows<T> {
    fn prefix(&self) -> &'static str {
        self.prefix
    }

    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let parse = |update: &&Update| {
            Ok((
                update.key[self.prefix.len()..].to_owned(),
                update.parse(Record::json)?,
            ))
        };
        let parsed = updates
            .iter()
            .map(parse)
            .collect::<Result<HashMap<_, Option<T>>>>()?;
        let mut rows = self.rows.lock();
        for (suffix, row) in parsed {
            match row {
                Some(row) => rows.insert(suffix, row),
                None => rows.remove(&suffix),
            };
        }
        self.changed.send_replace(());
        Ok(())
    }
}

/// Returns the part of a member's keys that follows the prefix. Node names are case-insensitive.
fn key_suffix(partition: &Partition, name: &str) -> String {
    format!("{partition}/{}", key_segment(&name.to_ascii_lowercase()))
}
