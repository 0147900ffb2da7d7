//! The nodes that run a server or an agent, in the store and in memory.
//!
//! ```text
//! node/<partition>/<name>     a member, until it leaves
//! ~alive/<partition>/<name>   its lease, under that lease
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

pub(crate) struct MemberTable {
    members: Arc<MemberRows<Member>>,
    leases: Arc<MemberRows<u64>>,
}

/// By what follows the prefix in their keys.
struct MemberRows<T> {
    prefix: &'static str,
    rows: Mutex<BTreeMap<String, T>>,
    changed: watch::Sender<()>,
}

impl Member {
    pub(super) fn key(&self) -> String {
        format!("{MEMBER_PREFIX}{}", key_suffix(&self.partition, &self.name))
    }

    pub(super) fn lease_key(&self) -> String {
        format!("{LEASE_PREFIX}{}", key_suffix(&self.partition, &self.name))
    }
}

impl MemberTable {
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

    pub(super) fn lease(&self, member: &Member) -> Option<u64> {
        self.leases
            .rows
            .lock()
            .get(&key_suffix(&member.partition, &member.name))
            .copied()
    }

    pub(super) fn without_lease(&self) -> Vec<Member> {
        let members = self.members.rows.lock();
        let leases = self.leases.rows.lock();
        members
            .iter()
            .filter(|(suffix, _)| !leases.contains_key(*suffix))
            .map(|(_, member)| member.clone())
            .collect()
    }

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

fn key_suffix(partition: &Partition, name: &str) -> String {
    format!("{partition}/{}", key_segment(&name.to_ascii_lowercase()))
}
