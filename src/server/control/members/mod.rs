//! Tracks the cluster's *members*: the nodes that run a server or an agent.
//!
//! Each member keeps renewing a lease in the store. When a lease expires, the leader marks the
//! member as failed, and makes the liveness check of its node critical.
//!
//! - `table` indexes the member and lease records.
//! - `local_server` registers this server and renews its lease.
//! - `node_sync` handles the heartbeats of agents, and copies their state into the catalog.
//!   `node_delta` applies just the services that have changed. Both use `service_writer`.
//! - `fingerprint` lets an agent tell that the catalog still has what the agent sent.
//! - `failures` detects the members that have died.

mod failures;
mod fingerprint;
mod local_server;
mod node_delta;
mod node_sync;
mod service_writer;
pub(crate) mod table;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use self::{fingerprint::NodeFingerprint, table::MemberTable};
use super::other_users::require_owner_for_node;
use crate::{
    cluster::{
        ClusterInner, catalog::stored::StoredCatalog, election::Election, store::writer::Writer,
    },
    model::{Check, Health, Node, Partition, metrics::Encoder},
    runtime::{
        error::{ErrorKind, Quoted, Result, ensure, error},
        lifecycle::Lifecycle,
    },
    server::node::{
        auth::authorizer::Authorizer,
        member::Member,
        protocol::LIVENESS_CHECK,
        registry::ttl::report_times_prefix,
        running_clock::{RunningClock, Uptime},
    },
};

/// How long a member's lease lasts without a renewal. This is long enough for an agent to try its
/// heartbeat on every server, and short enough that a dead node is critical within 10 s.
const LEASE_TTL: Duration = Duration::from_secs(7);

/// The cluster's members as this server sees them, and the operations that change them.
pub(crate) struct Members {
    pub(super) table: MemberTable,
    /// The member record of this server.
    pub(crate) local: Member,
    catalog: Arc<StoredCatalog>,
    election: Arc<Election>,
    clock: RunningClock,
    /// When each agent last contacted this server, by the key of the agent's member record.
    last_contact: Mutex<HashMap<String, Uptime>>,
    /// The fingerprint of each agent's node, by the same key.
    fingerprints: Mutex<HashMap<String, NodeFingerprint>>,
}

impl Members {
    /// Registers this server as the member `local`, and starts the background tasks. If the store
    /// refuses writes, the registration is retried in the background.
    pub(crate) async fn start(
        cluster: &ClusterInner,
        local: Member,
        node: &Arc<Node>,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let catalog = cluster.stored.catalog.clone();
        let election = cluster.election.clone();
        let table = MemberTable::open(&catalog.replica)?;
        let members = Arc::new(Self {
            table,
            local,
            catalog,
            election,
            clock: clock.clone(),
            last_contact: Mutex::default(),
            fingerprints: Mutex::default(),
        });
        let outcome = members.register_local_server(node).await;
        let is_registered = outcome.is_ok();
        members.catalog.replica.ignore_if_read_only(outcome)?;
        lifecycle.spawn(
            members
                .clone()
                .keep_local_server_registered(node.clone(), is_registered),
        );
        lifecycle.spawn(members.clone().show_failures_while_read_only());
        let leader_members = members.clone();
        members
            .election
            .spawn_while_leader(lifecycle, move |_| leader_members.clone().record_failures());
        Ok(members)
    }

    /// Returns whether `name` is this server, or another server that has not been marked as failed.
    /// The catalog cannot always answer this: the node of a cluster's only server has no liveness
    /// check.
    pub(super) fn is_live_server(&self, name: &str) -> bool {
        let member = self.table.member(&Partition::default(), name);
        name.eq_ignore_ascii_case(&self.local.name)
            || member.is_some_and(|member| member.is_server() && member.failed_since.is_none())
    }

    /// Writes the `members` gauge, which counts the live and the failed members.
    pub(crate) fn encode_metrics(&self, encoder: &mut Encoder) {
        let all_members = self.table.all();
        let failed = all_members
            .iter()
            .filter(|member| member.failed_since.is_some())
            .count();
        let mut members = encoder.gauge("members", "The nodes that run a server or an agent.");
        members.labeled_sample(&[("status", "alive")], all_members.len() - failed);
        members.labeled_sample(&[("status", "failed")], failed);
    }

    /// Removes a member, along with its node and that node's instances.
    ///
    /// With an `agent_id`, the agent itself is leaving, and the ID must match. With `None`, an
    /// operator is forcing the member out, and the member must not be running.
    pub(crate) async fn remove(
        &self,
        partition: &Partition,
        name: &str,
        agent_id: Option<&str>,
        authorizer: &Authorizer,
    ) -> Result<()> {
        let member = self.table.member(partition, name);
        let member =
            member.ok_or_else(|| error!(NotFound, "there is no member {}", Quoted(name)))?;
        let plan = |writer: &mut Writer<'_>| {
            let Some(stored) = writer.get::<Member>(&member.key())? else {
                return Ok(());
            };
            let is_running = writer.record(&stored.lease_key()).is_some() || stored == self.local;
            let may_remove =
                agent_id.map_or(!is_running, |id| stored.agent_id.as_deref() == Some(id));
            ensure!(
                may_remove,
                Conflict,
                "the node {} is running; stop it instead",
                Quoted(name)
            );
            for partition in self.partitions_of(&stored) {
                require_owner_for_node(authorizer, &self.catalog, &partition, &stored.name)?;
            }
            self.delete_member(writer, &stored)
        };
        self.catalog.replica.write(plan).await
    }

    /// Returns the fingerprint of the catalog's copy of the member's node.
    fn fingerprint(&self, member: &Member) -> String {
        self.fingerprint_and_size(member).0
    }

    /// Returns that fingerprint, and the number of instances on the node.
    fn fingerprint_and_size(&self, member: &Member) -> (String, usize) {
        let node = self.catalog.node(&member.partition, &member.name);
        let mut fingerprints = self.fingerprints.lock();
        let fingerprint = fingerprints
            .entry(member.key())
            .or_insert_with(|| NodeFingerprint::new(&node));
        (fingerprint.update(&node), fingerprint.instance_count())
    }

    /// Renews the lease of `member`. Returns `false` if the member has no lease.
    async fn renew_lease(&self, member: &Member) -> Result<bool> {
        let Some(lease) = self.table.lease(member) else {
            return Ok(false);
        };
        match self.catalog.replica.store.renew_lease(lease).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Records `member` as alive, and calls `plan` to add further writes to the same transaction.
    /// Fails if the member's name belongs to a server or to another running agent.
    async fn register(
        &self,
        member: &Member,
        plan: impl Fn(&mut Writer<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let is_only_server = *member == self.local && !self.election.is_store_shared();
        let is_registered_already = self
            .table
            .member(&member.partition, &member.name)
            .is_some_and(|stored| stored.agent_id == member.agent_id);
        // `lease` is `Some` only if a new lease has to be stored. The only server of a cluster
        // needs no lease, and any other member keeps its current lease if that can be renewed.
        let lease = if is_only_server || (is_registered_already && self.renew_lease(member).await?)
        {
            None
        } else {
            Some(self.catalog.replica.grant_lease(LEASE_TTL).await?)
        };
        let register = |writer: &mut Writer<'_>| {
            let is_running = writer.record(&member.lease_key()).is_some();
            if let Some(holder) = writer
                .get::<Member>(&member.key())?
                .filter(|holder| holder.agent_id != member.agent_id)
            {
                let name = Quoted(&member.name);
                ensure!(
                    !holder.is_server(),
                    Conflict,
                    "the node {name} is a server; choose another name"
                );
                ensure!(
                    !is_running,
                    Conflict,
                    "another agent is running as the node {name}"
                );
            }
            writer.put(&member.key(), member)?;
            if let Some(lease) = lease {
                writer.put_leased(&member.lease_key(), &lease, lease)?;
            }
            plan(writer)
        };
        self.catalog.replica.write(register).await
    }

    /// Deletes the member's records, its node with all instances, and its TTL check reports.
    fn delete_member(&self, writer: &mut Writer<'_>, member: &Member) -> Result<()> {
        for partition in self.partitions_of(member) {
            self.catalog.delete_node(writer, &partition, &member.name);
            writer.delete_prefix(&report_times_prefix(&partition, &member.name));
        }
        writer.delete(&member.lease_key())?;
        writer.delete(&member.key())
    }

    /// Returns the partitions in which `member` has a node. An agent belongs to one partition, but
    /// a server accepts registrations for every partition.
    fn partitions_of(&self, member: &Member) -> Vec<Partition> {
        if member.is_server() {
            self.catalog.table.partitions_with_node(&member.name)
        } else {
            vec![member.partition.clone()]
        }
    }
}

/// Builds the node check that shows whether a member is alive.
fn liveness_check(status: Health) -> Check {
    let output = if status == Health::Passing {
        "The node is alive"
    } else {
        "The node has stopped renewing its lease"
    };
    Check {
        id: LIVENESS_CHECK.into(),
        name: "Node liveness".into(),
        status,
        output: output.into(),
        ..Check::default()
    }
}
