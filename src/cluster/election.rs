//! Membership and leader election among the servers that share a store.
//!
//! Each server registers itself under a lease. The leader is the server whose ID is in the leader
//! key, which is deleted when that server's lease ends. A server whose store is not shared is
//! always the leader, and writes neither of the keys below.
//!
//! A *term* is one uninterrupted period as the leader. Each term has a [`Lifecycle`], which stops
//! the leader's tasks when the term ends.
//!
//! ```text
//! ~servers/each/<id>   one server's record, under that server's lease
//! ~servers/leader      the ID of the leader, under the leader's lease
//! ```

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::store::{
    health::STORE_TIMEOUT,
    record::{FORMAT, Record},
    replica::{Replica, Table, Update},
    writer::Writer,
};
use crate::{
    model::{HostPort, is_default},
    runtime::{
        backoff::Backoff,
        clock,
        error::{ErrorKind, Result, ensure},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::{Batch, Publisher, Watch},
    },
};

const SERVER_PREFIX: &str = "~servers/each/";
const LEADER_KEY: &str = "~servers/leader";
/// The time to live of a server's lease, and so how long the other servers wait before they replace
/// a leader that has died.
pub(crate) const LEASE_TTL: Duration = Duration::from_secs(5);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// The backoff for renewing the lease and for claiming the leader key. The delays stay short, so
/// that several attempts to renew fit into a lease's remaining time, and so that the cluster has a
/// leader again soon after the store recovers.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(200));
/// How long a server that is shutting down waits for its lease to be revoked.
const REVOKE_TIMEOUT: Duration = Duration::from_secs(2);

/// This server's membership and election state: its ID, its lease and its term as leader.
pub(crate) struct Election {
    pub(crate) replica: Arc<Replica>,
    /// This server's ID, which is new at each start.
    id: String,
    /// The record that this server publishes about itself.
    own_record: Publisher<ServerRecord>,
    /// Held while `own_record` is changed and stored.
    record_lock: tokio::sync::Mutex<()>,
    server_table: Arc<ServerListTable>,
    /// The ID of this server's lease, once one has been granted.
    lease: Publisher<Option<u64>>,
    /// The lifecycle of this server's latest term as leader. It is stopped when the term ends.
    term: Publisher<Option<Lifecycle>>,
}

/// What a server publishes about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServerRecord {
    /// The server's node name. It is empty for a cluster that serves no HTTP API.
    pub(crate) node: String,
    /// The addresses at which peers reach the server.
    pub(crate) addresses: Vec<HostPort>,
    /// The version of meshpact that the server runs.
    pub(crate) version: String,
    /// The record formats that the server can read.
    pub(crate) formats: Vec<u8>,
    /// The ID of the root of the server's external CA, while that CA works for the server.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) external_root: Option<String>,
}

/// The running servers and their leader.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ServerList {
    /// The servers by ID. A server has a new ID at each start.
    pub(crate) members: BTreeMap<String, ServerRecord>,
    /// The ID of the leader.
    pub(crate) leader: Option<String>,
}

/// The table that keeps a [`ServerList`] current from the records under `~servers/`.
struct ServerListTable(Publisher<ServerList>);

impl Election {
    /// Registers this server and starts campaigning for leadership. `addresses` are the addresses
    /// at which peers reach this server. If the store is not shared, this server becomes the leader
    /// at once.
    pub(crate) async fn join(
        replica: &Arc<Replica>,
        addresses: Vec<HostPort>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let version = env!("CARGO_PKG_VERSION").into();
        let election = Arc::new(Self {
            replica: replica.clone(),
            id: uuid::Uuid::new_v4().to_string(),
            own_record: Publisher::new(ServerRecord {
                node: String::new(),
                addresses,
                version,
                formats: vec![FORMAT],
                external_root: None,
            }),
            record_lock: Default::default(),
            server_table: Arc::new(ServerListTable(Publisher::new(ServerList::default()))),
            lease: Publisher::new(None),
            term: Publisher::new(None),
        });
        if election.is_store_shared() {
            replica.attach(election.server_table.clone())?;
            replica.ignore_if_read_only(election.renew_lease().await)?;
            lifecycle.spawn(election.clone().run(lifecycle.clone()));
        } else {
            let mut restores = replica.restored_at();
            let mut term = election.begin_term(lifecycle);
            let election = election.clone();
            let parent = lifecycle.clone();
            // Each restore starts a new term, so that the leader's tasks restart on the new
            // records.
            lifecycle.spawn(async move {
                loop {
                    restores.changed().await;
                    drop(term);
                    term = election.begin_term(&parent);
                }
            });
        }
        Ok(election)
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// Returns whether the store is shared, so that there can be other servers.
    pub(crate) fn is_store_shared(&self) -> bool {
        self.replica.store.is_shared()
    }

    /// Watches the running servers and their leader.
    pub(crate) fn server_list(&self) -> Watch<ServerList> {
        if self.is_store_shared() {
            return self.server_table.0.watch();
        }
        let id = self.id.clone();
        self.own_record.watch().map(move |own_record| ServerList {
            members: [(id.clone(), own_record.clone())].into(),
            leader: Some(id.clone()),
        })
    }

    /// Watches the addresses at which peers can reach the servers. A server that has stopped stays
    /// listed for a day. If all servers stop, that server may be the first to come back, and peers
    /// must still have its address.
    pub(crate) fn peering_addresses(&self) -> Watch<Vec<HostPort>> {
        const DEPARTED_RETENTION: Duration = Duration::from_secs(86_400);
        const MAX_DEPARTED: usize = 8;
        let own_record = self.own_record.watch().get();
        // This list holds each address with the time at which its server left, or `None` while that
        // server runs.
        let mut remembered_addresses = Vec::<(HostPort, Option<Instant>)>::new();
        self.server_list().map(move |server_list| {
            let any_has_name = server_list
                .members
                .values()
                .any(|server| !server.node.is_empty());
            let mut addresses = Vec::new();
            let mut running_addresses = Vec::new();
            for server in server_list.members.values().chain([&*own_record]) {
                addresses.extend(server.addresses.iter().cloned());
                // A server that was refused at start-up never got a node name, so its addresses are
                // not remembered after it has left. The exception is a cluster that serves no HTTP
                // API, in which no server has a name.
                if !any_has_name || !server.node.is_empty() {
                    running_addresses.extend(server.addresses.iter().cloned());
                }
            }
            let departed: Vec<_> = remembered_addresses
                .iter()
                .filter(|(address, _)| !running_addresses.contains(address))
                .map(|(address, left_at)| (address, left_at.unwrap_or_else(Instant::now)))
                .filter(|(_, left_at)| left_at.elapsed() < DEPARTED_RETENTION)
                .take(MAX_DEPARTED)
                .map(|(address, left_at)| (address.clone(), Some(left_at)))
                .collect();
            remembered_addresses = running_addresses
                .into_iter()
                .map(|address| (address, None))
                .chain(departed)
                .collect();
            addresses.extend(
                remembered_addresses
                    .iter()
                    .map(|(address, _)| address.clone()),
            );
            let mut seen = HashSet::new();
            addresses.retain(|address| seen.insert(address.clone()));
            addresses
        })
    }

    /// Returns the lifecycle of the current term, or `None` if this server is not the leader. A
    /// snapshot restore ends the term and starts a new one.
    pub(crate) fn term(&self) -> Option<Lifecycle> {
        Option::clone(&self.term.watch().get()).filter(|term| *term.phase().get() != Phase::Stopped)
    }

    /// Runs `task` in each of this server's terms as leader, for as long as `lifecycle` runs.
    /// `task` receives the term's lifecycle, and is cancelled when the term ends.
    pub(crate) fn spawn_while_leader<F: Future<Output = ()> + Send + 'static>(
        &self,
        lifecycle: &Lifecycle,
        task: impl Fn(Lifecycle) -> F + Send + 'static,
    ) {
        let mut terms = self.term.watch();
        lifecycle.spawn(async move {
            // Read the current term and mark it as seen, so that `changed` waits for the next one.
            let mut current = terms.wait_for(|_| true).await;
            loop {
                if let Some(term) = Option::clone(&current) {
                    tokio::select! {
                        biased;
                        () = term.reached(Phase::Stopped) => {}
                        () = task(term.clone()) => {}
                    }
                }
                current = terms.changed().await;
            }
        });
    }

    /// Makes a write fail unless this server is still the leader when the write commits.
    pub(crate) fn fence(&self, writer: &mut Writer<'_>) -> Result<()> {
        let is_leader =
            !self.is_store_shared() || writer.get::<String>(LEADER_KEY)?.as_ref() == Some(&self.id);
        ensure!(
            is_leader,
            Unavailable,
            "this server is no longer the leader"
        );
        Ok(())
    }

    /// Like [`Replica::write`], but with the [`fence`](Self::fence), so only the leader can commit.
    pub(crate) async fn write<T: Send>(
        &self,
        mut plan: impl FnMut(&mut Writer<'_>) -> Result<T> + Send,
    ) -> Result<T> {
        self.replica
            .write(|writer| self.fence(writer).and_then(|()| plan(writer)))
            .await
    }

    /// Writes `value` at `prefix` followed by this server's ID, for the other servers to read. The
    /// record is deleted when this server's lease ends. Does nothing if there is no lease yet.
    pub(crate) async fn put_under_lease(
        &self,
        prefix: &str,
        value: &(impl Serialize + Sync),
    ) -> Result<()> {
        let key = format!("{prefix}{}", self.id);
        let lease = self.lease.watch();
        self.replica
            .write(|writer| {
                lease
                    .get()
                    .map_or(Ok(()), |lease| writer.put_leased(&key, value, lease))
            })
            .await
    }

    /// Claims the node name `node` for this server, and fails if another running server has that
    /// name. A server that has just died keeps its name until its lease ends, so this method first
    /// waits up to twice [`LEASE_TTL`] for the name to become free.
    pub(crate) async fn claim_node_name(&self, node: &str) -> Result<()> {
        let _changing = self.record_lock.lock().await;
        let named_record = ServerRecord {
            node: node.into(),
            ..ServerRecord::clone(&self.own_record.watch().get())
        };
        if self.is_store_shared() {
            let is_free = |server_list: &ServerList| {
                server_list
                    .members
                    .iter()
                    .all(|(id, server)| *id == self.id || !server.node.eq_ignore_ascii_case(node))
            };
            let mut server_list = self.server_list();
            _ = tokio::time::timeout(2 * LEASE_TTL, server_list.wait_for(is_free)).await;
            let claim = |writer: &mut Writer<'_>| {
                // Conflict with every concurrent claim, so that two servers cannot take one name.
                writer.exclusive("servers");
                ensure!(
                    is_free(&server_list.get()),
                    Conflict,
                    "another server is running as the node {node:?}"
                );
                self.lease
                    .watch()
                    .get()
                    .map_or(Ok(()), |lease| self.register(writer, &named_record, lease))
            };
            self.replica
                .ignore_if_read_only(self.replica.write(claim).await)?;
        }
        self.own_record.publish(named_record);
        Ok(())
    }

    /// Tells the other servers which root this server's external CA has, or that the CA does not work.
    pub(crate) async fn announce_external_root(&self, external_root: Option<String>) -> Result<()> {
        let _changing = self.record_lock.lock().await;
        let record = ServerRecord {
            external_root,
            ..ServerRecord::clone(&self.own_record.watch().get())
        };
        self.own_record.publish(record.clone());
        let register = |writer: &mut Writer<'_>| match *self.lease.watch().get() {
            Some(lease) => self.register(writer, &record, lease),
            // The store is not shared, or the record will be stored with the next lease.
            None => Ok(()),
        };
        self.replica.write(register).await
    }

    /// Renews the lease and campaigns until `lifecycle` starts draining. Then revokes the lease.
    async fn run(self: Arc<Self>, lifecycle: Lifecycle) {
        let drain_guard = lifecycle.drain_guard();
        let renewing = async {
            let mut backoff = BACKOFF;
            loop {
                if let Err(error) = self.renew_lease().await {
                    tracing::debug!(%error, "cannot renew the lease");
                    backoff.wait().await;
                } else {
                    backoff.reset();
                    tokio::time::sleep(RENEWAL_INTERVAL).await;
                }
            }
        };
        tokio::select! {
            () = lifecycle.reached(Phase::Draining) => {}
            () = renewing => {}
            () = self.campaign(&lifecycle) => {}
        }
        // Revoke the lease, so that the next leader need not wait for it to expire.
        if let Some(lease) = *self.lease.watch().get()
            && self.replica.cut_off().get().is_none()
        {
            _ = tokio::time::timeout(REVOKE_TIMEOUT, self.replica.store.revoke_lease(lease)).await;
        }
        drop(drain_guard);
    }

    /// Renews this server's lease, or gets a new lease if it has none or the lease has ended. Then
    /// registers this server if it is not in the server list.
    ///
    /// The replica must catch up with the store first, so that a server which cannot follow the
    /// store loses its lease and steps down.
    async fn renew_lease(&self) -> Result<()> {
        self.replica.sync_even_if_cut_off().await?;
        let store = &self.replica.store;
        let renewal = async {
            let Some(current) = *self.lease.watch().get() else {
                return self.replica.grant_lease(LEASE_TTL).await;
            };
            match store.renew_lease(current).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.replica.grant_lease(LEASE_TTL).await
                }
                outcome => outcome.map(|()| current),
            }
        };
        let lease = clock::with_timeout(STORE_TIMEOUT, "renewing the lease", renewal).await?;
        self.lease.publish(Some(lease));
        if !self.server_list().get().members.contains_key(&self.id) {
            self.replica
                .write(|writer| self.register(writer, &self.own_record.watch().get(), lease))
                .await?;
        }
        Ok(())
    }

    /// Writes `server` as this server's record, under `lease`.
    fn register(&self, writer: &mut Writer<'_>, server: &ServerRecord, lease: u64) -> Result<()> {
        writer.put_leased(&format!("{SERVER_PREFIX}{}", self.id), server, lease)
    }

    /// Claims the leader key whenever it is free, and starts a term. The term lasts until this
    /// server loses the key, applies a snapshot restore, or is *cut off*, which means that it has
    /// been unable to reach the store for `STORE_TIMEOUT`. Never returns.
    async fn campaign(&self, lifecycle: &Lifecycle) {
        let mut server_list = self.server_list();
        let mut cut_off = self.replica.cut_off();
        let mut backoff = BACKOFF;
        let is_claimable = |leader: Option<&String>| leader.is_none_or(|leader| *leader == self.id);
        loop {
            cut_off.wait_for(Option::is_none).await;
            server_list
                .wait_for(|list| {
                    list.members.contains_key(&self.id) && is_claimable(list.leader.as_ref())
                })
                .await;
            let mut restores = self.replica.restored_at();
            // Write the key even if it already holds our ID. The key's revision then changes, so
            // any write that the previous term still has in flight fails its `fence` condition.
            let claim = |writer: &mut Writer<'_>| match *self.lease.watch().get() {
                Some(lease) if is_claimable(writer.get(LEADER_KEY)?.as_ref()) => writer
                    .put_leased(LEADER_KEY, &self.id, lease)
                    .map(|()| true),
                _ => Ok(false),
            };
            let claimed = self.replica.write(claim).await;
            if claimed.is_ok() {
                // Losing the election to another server is not a failure of the store.
                backoff.reset();
            }
            if !claimed.unwrap_or(false) {
                backoff.wait().await;
                continue;
            }
            tracing::info!("this server is the leader");
            let _term = self.begin_term(lifecycle);
            tokio::select! {
                _ = server_list.wait_for(|list| list.leader.as_ref() != Some(&self.id)) => {}
                _ = self.replica.wait_until_cut_off() => {}
                _ = restores.changed() => continue,
            }
            tracing::warn!("this server is no longer the leader");
        }
    }

    /// Starts a term as leader. The term ends when the returned guard is dropped.
    fn begin_term(&self, lifecycle: &Lifecycle) -> StopOnDrop {
        let (term, stop_on_drop) = Lifecycle::new(Some(lifecycle));
        self.term.update(|_| Some(Some(term)));
        stop_on_drop
    }
}

impl ServerList {
    /// Returns the leader's record, if there is a leader.
    pub(crate) fn leader_record(&self) -> Option<&ServerRecord> {
        self.members.get(self.leader.as_ref()?)
    }

    /// Returns the newest record format that every running server can read. No newer format may be
    /// written.
    pub(crate) fn common_format(&self) -> u8 {
        let read_by_all = |format: &u8| {
            self.members
                .values()
                .all(|server| server.formats.contains(format))
        };
        self.members
            .values()
            .flat_map(|server| server.formats.clone())
            .filter(read_by_all)
            .max()
            .unwrap_or(FORMAT)
    }
}

impl Table for ServerListTable {
    fn prefix(&self) -> &'static str {
        "~servers/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let mut server_list = ServerList::clone(&self.0.watch().get());
        for update in updates {
            match update.key.strip_prefix(SERVER_PREFIX) {
                Some(id) => match update.parse(Record::json)? {
                    Some(server) => _ = server_list.members.insert(id.into(), server),
                    None => _ = server_list.members.remove(id),
                },
                None if *update.key == *LEADER_KEY => {
                    server_list.leader = update.parse(Record::json)?
                }
                None => {}
            }
        }
        self.0.publish_in(server_list, batch);
        Ok(())
    }
}
