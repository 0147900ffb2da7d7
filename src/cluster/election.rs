//! The servers that share a store, and which of them leads. One that has its store to itself always does.
//!
//! ```text
//! ~servers/each/<id>   a server, under its lease
//! ~servers/leader      the ID of the leader, under the same lease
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
    model::HostPort,
    runtime::{
        clock,
        error::{ErrorKind, Result, ensure},
        lifecycle::{Lifecycle, Phase, StopOnDrop},
        watch::{Batch, Publisher, Watch},
    },
};

const EACH: &str = "~servers/each/";
const LEADER: &str = "~servers/leader";
/// How long the others wait for a leader that has died.
pub(crate) const LEASE: Duration = Duration::from_secs(5);
const RENEWAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(200);

pub(crate) struct Election {
    pub(crate) replica: Arc<Replica>,
    id: String,
    own: Publisher<ServerRecord>,
    roster: Arc<ServerListTable>,
    lease: Publisher<Option<u64>>,
    /// The scope of the leader's tasks, while this server leads.
    term: Publisher<Option<Lifecycle>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServerRecord {
    /// Empty for a cluster that serves no HTTP API.
    pub(crate) node: String,
    /// Where peers reach it.
    pub(crate) addresses: Vec<HostPort>,
    pub(crate) version: String,
    /// The formats of record that it reads.
    pub(crate) formats: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ServerList {
    /// By ID, which is new at each start.
    pub(crate) members: BTreeMap<String, ServerRecord>,
    pub(crate) leader: Option<String>,
}

struct ServerListTable(Publisher<ServerList>);

impl Election {
    pub(crate) async fn join(
        replica: &Arc<Replica>,
        addresses: Vec<HostPort>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let version = env!("CARGO_PKG_VERSION").into();
        let servers = Arc::new(Self {
            replica: replica.clone(),
            id: uuid::Uuid::new_v4().to_string(),
            own: Publisher::new(ServerRecord {
                node: String::new(),
                addresses,
                version,
                formats: vec![FORMAT],
            }),
            roster: Arc::new(ServerListTable(Publisher::new(ServerList::default()))),
            lease: Publisher::new(None),
            term: Publisher::new(None),
        });
        if servers.are_several() {
            replica.attach(servers.roster.clone())?;
            replica.unless_read_only(servers.attend().await)?;
            lifecycle.spawn(servers.clone().keep_attending(lifecycle.clone()));
        } else {
            let (this, mut restores) = (servers.clone(), replica.restored_at());
            let (mut term, parent) = (servers.begin_term(lifecycle), lifecycle.clone());
            lifecycle.spawn(async move {
                loop {
                    restores.changed().await;
                    drop(term);
                    term = this.begin_term(&parent);
                }
            });
        }
        Ok(servers)
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// Whether there can be others.
    pub(crate) fn are_several(&self) -> bool {
        self.replica.store.is_shared()
    }

    pub(crate) fn roster(&self) -> Watch<ServerList> {
        if self.are_several() {
            return self.roster.0.watch();
        }
        let id = self.id.clone();
        self.own.watch().map(move |own| ServerList {
            members: [(id.clone(), own.clone())].into(),
            leader: Some(id.clone()),
        })
    }

    /// Where peers reach the servers. One that has gone is listed for a day more, since it may be the first
    /// to return after all have stopped.
    pub(crate) fn peering_addresses(&self) -> Watch<Vec<HostPort>> {
        const REMEMBERED: Duration = Duration::from_secs(86_400);
        const MAX_GONE: usize = 8;
        let (own, mut known) = (
            self.own.watch().get(),
            Vec::<(HostPort, Option<Instant>)>::new(),
        );
        self.roster().map(move |roster| {
            // One that was refused as it started never got a name, and is not worth remembering.
            let have_names = roster
                .members
                .values()
                .any(|member| !member.node.is_empty());
            let (mut listed, mut running) = (Vec::new(), Vec::new());
            for member in roster.members.values().chain([&*own]) {
                listed.extend(member.addresses.iter().cloned());
                let lasting = member
                    .addresses
                    .iter()
                    .filter(|_| !have_names || !member.node.is_empty());
                running.extend(lasting.map(|address| (address.clone(), None)));
            }
            let gone = known
                .iter()
                .filter(|(address, _)| running.iter().all(|(other, _)| other != address));
            let gone =
                gone.map(|(address, since)| (address.clone(), since.or(Some(Instant::now()))));
            let gone =
                gone.filter(|(_, since)| since.is_some_and(|since| since.elapsed() < REMEMBERED));
            known = running.iter().cloned().chain(gone.take(MAX_GONE)).collect();
            listed.extend(known.iter().map(|(address, _)| address.clone()));
            let mut seen = HashSet::new();
            listed.retain(|address| seen.insert(address.clone()));
            listed
        })
    }

    /// The scope of this server's term, if it leads. A restore starts a new one.
    pub(crate) fn term(&self) -> Option<Lifecycle> {
        Option::clone(&self.term.watch().get()).filter(|term| *term.phase().get() != Phase::Stopped)
    }

    /// Runs `task` in each of this server's terms, for as long as `lifecycle` runs.
    pub(crate) fn lead<F: Future<Output = ()> + Send + 'static>(
        &self,
        lifecycle: &Lifecycle,
        task: impl Fn(Lifecycle) -> F + Send + 'static,
    ) {
        let mut terms = self.term.watch();
        lifecycle.spawn(async move {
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

    /// Makes a write fail unless this server still leads when it commits.
    pub(crate) fn fence(&self, writer: &mut Writer<'_>) -> Result<()> {
        let leads = !self.are_several() || writer.get::<String>(LEADER)?.as_ref() == Some(&self.id);
        ensure!(leads, Unavailable, "this server is no longer the leader");
        Ok(())
    }

    /// [`Replica::write`] behind the [`fence`](Self::fence).
    pub(crate) async fn write<T>(
        &self,
        mut plan: impl FnMut(&mut Writer<'_>) -> Result<T>,
    ) -> Result<T> {
        self.replica
            .write(|writer| self.fence(writer).and_then(|()| plan(writer)))
            .await
    }

    /// Writes a record that the other servers see, and that ends with this one.
    pub(crate) async fn post(&self, prefix: &str, notice: &impl Serialize) -> Result<()> {
        let (key, lease) = (format!("{prefix}{}", self.id), self.lease.watch());
        self.replica
            .write(|writer| {
                lease
                    .get()
                    .map_or(Ok(()), |lease| writer.put_leased(&key, notice, lease))
            })
            .await
    }

    /// Gives this server its node's name. One that has just died holds it until its lease ends.
    pub(crate) async fn take_name(&self, node: &str) -> Result<()> {
        let named = ServerRecord {
            node: node.into(),
            ..ServerRecord::clone(&self.own.watch().get())
        };
        if self.are_several() {
            let is_free = |roster: &ServerList| {
                roster
                    .members
                    .iter()
                    .all(|(id, it)| *id == self.id || !it.node.eq_ignore_ascii_case(node))
            };
            let mut roster = self.roster();
            _ = tokio::time::timeout(2 * LEASE, roster.wait_for(is_free)).await;
            let claim = |writer: &mut Writer<'_>| {
                writer.exclusive("servers");
                ensure!(
                    is_free(&roster.get()),
                    Conflict,
                    "another server is running as the node {node:?}"
                );
                self.lease
                    .watch()
                    .get()
                    .map_or(Ok(()), |lease| self.enrol(writer, &named, lease))
            };
            self.replica
                .unless_read_only(self.replica.write(claim).await)?;
        }
        self.own.publish(named);
        Ok(())
    }

    async fn keep_attending(self: Arc<Self>, lifecycle: Lifecycle) {
        let busy = lifecycle.busy();
        let renewing = async {
            loop {
                let attended = self.attend().await;
                let attended =
                    attended.inspect_err(|error| tracing::debug!(%error, "cannot renew the lease"));
                tokio::time::sleep(if attended.is_ok() { RENEWAL } else { RETRY }).await;
            }
        };
        tokio::select! {
            () = lifecycle.reached(Phase::Draining) => {}
            () = renewing => {}
            () = self.campaign(&lifecycle) => {}
        }
        // So that the next leader need not wait for the lease.
        if let (Some(lease), None) = (*self.lease.watch().get(), &*self.replica.cut_off().get()) {
            _ = tokio::time::timeout(2 * RENEWAL, self.replica.store.revoke_lease(lease)).await;
        }
        drop(busy);
    }

    /// The lease is renewed only after catching up, so that a server that cannot follow the store steps down.
    async fn attend(&self) -> Result<()> {
        self.replica.probe().await?;
        let store = &self.replica.store;
        let renewal = async {
            let Some(held) = *self.lease.watch().get() else {
                return self.replica.grant_lease(LEASE).await;
            };
            match store.renew_lease(held).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.replica.grant_lease(LEASE).await
                }
                outcome => outcome.map(|()| held),
            }
        };
        let lease = clock::within(STORE_TIMEOUT, "renewing the lease", renewal).await?;
        self.lease.publish(Some(lease));
        if !self.roster().get().members.contains_key(&self.id) {
            self.replica
                .write(|writer| self.enrol(writer, &self.own.watch().get(), lease))
                .await?;
        }
        Ok(())
    }

    fn enrol(&self, writer: &mut Writer<'_>, member: &ServerRecord, lease: u64) -> Result<()> {
        writer.put_leased(&format!("{EACH}{}", self.id), member, lease)
    }

    /// Never returns.
    async fn campaign(&self, lifecycle: &Lifecycle) {
        let (mut roster, mut cut_off) = (self.roster(), self.replica.cut_off());
        let is_open = |leader: Option<&String>| leader.is_none_or(|leader| *leader == self.id);
        loop {
            cut_off.wait_for(Option::is_none).await;
            roster
                .wait_for(|it| it.members.contains_key(&self.id) && is_open(it.leader.as_ref()))
                .await;
            let mut restores = self.replica.restored_at();
            // Written even if it is ours already, which fences whatever the last term still has in flight.
            let claim = |writer: &mut Writer<'_>| match *self.lease.watch().get() {
                Some(lease) if is_open(writer.get(LEADER)?.as_ref()) => {
                    writer.put_leased(LEADER, &self.id, lease).map(|()| true)
                }
                _ => Ok(false),
            };
            if !self.replica.write(claim).await.unwrap_or(false) {
                tokio::time::sleep(RETRY).await;
                continue;
            }
            tracing::info!("this server is the leader");
            let _term = self.begin_term(lifecycle);
            tokio::select! {
                _ = roster.wait_for(|it| it.leader.as_ref() != Some(&self.id)) => {}
                _ = self.replica.lost() => {}
                _ = restores.changed() => continue,
            }
            tracing::warn!("this server is no longer the leader");
        }
    }

    fn begin_term(&self, lifecycle: &Lifecycle) -> StopOnDrop {
        let (term, owner) = Lifecycle::new(Some(lifecycle));
        self.term.update(|_| Some(Some(term)));
        owner
    }
}

impl ServerList {
    pub(crate) fn leading(&self) -> Option<&ServerRecord> {
        self.members.get(self.leader.as_ref()?)
    }

    /// The newest format that every running server reads. No later one may be written.
    pub(crate) fn common_format(&self) -> u8 {
        let read_by_all = |format: &u8| self.members.values().all(|it| it.formats.contains(format));
        self.members
            .values()
            .flat_map(|it| it.formats.clone())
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
        let mut roster = ServerList::clone(&self.0.watch().get());
        for update in updates {
            match update.key.strip_prefix(EACH) {
                Some(id) => match update.parse(Record::json)? {
                    Some(member) => _ = roster.members.insert(id.into(), member),
                    None => _ = roster.members.remove(id),
                },
                None if *update.key == *LEADER => roster.leader = update.parse(Record::json)?,
                None => {}
            }
        }
        self.0.publish_in(roster, batch);
        Ok(())
    }
}
