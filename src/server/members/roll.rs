//! The nodes that run a server or an agent, in the store and in memory.
//!
//! ```text
//! node/<partition>/<name>     a member, until it leaves
//! ~alive/<partition>/<name>   its lease, under that lease
//! ```

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    base::{error::Result, watch::Batch},
    model::Partition,
    store::{Record, Replica, Table, Update, key_segment},
};

const MEMBERS: &str = "node/";
const LEASES: &str = "~alive/";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(in crate::server) struct Member {
    pub(in crate::server) name: String,
    pub(in crate::server) partition: Partition,
    pub(in crate::server) address: String,
    pub(in crate::server) port: u16,
    pub(in crate::server) version: String,
    /// That of an agent's data directory. A server has none.
    #[serde(rename = "AgentID")]
    pub(in crate::server) agent_id: Option<String>,
    #[serde(default)]
    pub(in crate::server) failed_since: Option<SystemTime>,
}

pub(in crate::server) struct Roll {
    members: Arc<Rows<Member>>,
    leases: Arc<Rows<u64>>,
}

/// By what follows the prefix in their keys.
struct Rows<T> {
    prefix: &'static str,
    rows: Mutex<BTreeMap<String, T>>,
    news: watch::Sender<()>,
}

impl Member {
    pub(in crate::server) fn is_server(&self) -> bool {
        self.agent_id.is_none()
    }

    pub(super) fn key(&self) -> String {
        format!("{MEMBERS}{}", place(&self.partition, &self.name))
    }

    pub(super) fn lease_key(&self) -> String {
        format!("{LEASES}{}", place(&self.partition, &self.name))
    }
}

impl Roll {
    pub(in crate::server) fn open(replica: &Replica) -> Result<Self> {
        let news = watch::Sender::new(());
        let members = Arc::new(Rows { prefix: MEMBERS, rows: Mutex::default(), news: news.clone() });
        let leases = Arc::new(Rows { prefix: LEASES, rows: Mutex::default(), news });
        replica.attach(members.clone())?;
        replica.attach(leases.clone())?;
        Ok(Self { members, leases })
    }

    pub(in crate::server) fn member(&self, partition: &Partition, name: &str) -> Option<Member> {
        self.members.rows.lock().get(&place(partition, name)).cloned()
    }

    pub(in crate::server) fn all(&self) -> Vec<Member> {
        self.members.rows.lock().values().cloned().collect()
    }

    pub(super) fn lease(&self, member: &Member) -> Option<u64> {
        self.leases.rows.lock().get(&place(&member.partition, &member.name)).copied()
    }

    pub(super) fn without_lease(&self) -> Vec<Member> {
        let (members, leases) = (self.members.rows.lock(), self.leases.rows.lock());
        members.iter().filter(|(place, _)| !leases.contains_key(*place)).map(|(_, it)| it.clone()).collect()
    }

    pub(super) fn news(&self) -> watch::Receiver<()> {
        self.members.news.subscribe()
    }
}

impl<T: serde::de::DeserializeOwned + Send> Table for Rows<T> {
    fn prefix(&self) -> &'static str {
        self.prefix
    }

    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let parse =
            |update: &&Update| Ok((update.key[self.prefix.len()..].to_owned(), update.parse(Record::json)?));
        let parsed = updates.iter().map(parse).collect::<Result<HashMap<_, Option<T>>>>()?;
        let mut rows = self.rows.lock();
        for (place, row) in parsed {
            match row {
                Some(row) => rows.insert(place, row),
                None => rows.remove(&place),
            };
        }
        self.news.send_replace(());
        Ok(())
    }
}

fn place(partition: &Partition, name: &str) -> String {
    format!("{partition}/{}", key_segment(&name.to_ascii_lowercase()))
}
