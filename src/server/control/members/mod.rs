//! Which nodes are alive. Each renews a lease, and the leader turns one that stops critical.

mod failures;
mod mirror;
mod own;
pub(crate) mod table;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use self::table::MemberTable;
use super::other_users::need_owner_for_node;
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
        registry::ttl::reports_prefix,
        running_clock::{RunningClock, Uptime},
    },
};

/// Time for a heartbeat to try every server, and still less than the 10 s in which a dead node is critical.
const LEASE: Duration = Duration::from_secs(7);

pub(crate) struct Members {
    pub(super) roll: MemberTable,
    /// This server.
    pub(crate) own: Member,
    catalog: Arc<StoredCatalog>,
    servers: Arc<Election>,
    clock: RunningClock,
    /// When each agent last called this server, by the key of its member record.
    last_heard: Mutex<HashMap<String, Uptime>>,
}

impl Members {
    pub(crate) async fn start(
        cluster: &ClusterInner,
        own: Member,
        node: &Arc<Node>,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let (catalog, servers) = (cluster.stored.catalog.clone(), cluster.servers.clone());
        let roll = MemberTable::open(&catalog.replica)?;
        let members = Arc::new(Self {
            roll,
            own,
            catalog,
            servers,
            clock: clock.clone(),
            last_heard: Mutex::default(),
        });
        let attended = members.attend(node).await;
        let is_registered = attended.is_ok();
        members.catalog.replica.unless_read_only(attended)?;
        lifecycle.spawn(members.clone().keep_attending(node.clone(), is_registered));
        lifecycle.spawn(members.clone().show_failures_while_read_only());
        let leader = members.clone();
        members
            .servers
            .lead(lifecycle, move |_| leader.clone().record_failures());
        Ok(members)
    }

    /// Whether `name` is a server that has not been found dead. Such a node need not list a liveness check.
    pub(super) fn is_live_server(&self, name: &str) -> bool {
        let member = self.roll.member(&Partition::default(), name);
        name.eq_ignore_ascii_case(&self.own.name)
            || member.is_some_and(|it| it.is_server() && it.failed_since.is_none())
    }

    pub(crate) fn measure(&self, out: &mut Encoder) {
        let all = self.roll.all();
        let failed = all
            .iter()
            .filter(|member| member.failed_since.is_some())
            .count();
        let mut members = out.gauge("members", "The nodes that run a server or an agent.");
        members.with(&[("status", "alive")], all.len() - failed);
        members.with(&[("status", "failed")], failed);
    }

    /// Removes an agent that says it is leaving, or with `None` any member that is not running.
    pub(crate) async fn remove(
        &self,
        partition: &Partition,
        name: &str,
        agent_id: Option<&str>,
        authorizer: &Authorizer,
    ) -> Result<()> {
        let member = self.roll.member(partition, name);
        let member =
            member.ok_or_else(|| error!(NotFound, "there is no member {}", Quoted(name)))?;
        let plan = |writer: &mut Writer<'_>| {
            let Some(stored) = writer.get::<Member>(&member.key())? else {
                return Ok(());
            };
            let is_running = writer.record(&stored.lease_key()).is_some() || stored == self.own;
            let may = agent_id.map_or(!is_running, |id| stored.agent_id.as_deref() == Some(id));
            ensure!(
                may,
                Conflict,
                "the node {} is running; stop it instead",
                Quoted(name)
            );
            for partition in self.partitions_of(&stored) {
                need_owner_for_node(authorizer, &self.catalog, &partition, &stored.name)?;
            }
            self.forget(writer, &stored)
        };
        self.catalog.replica.write(plan).await
    }

    /// False if there is no lease to renew.
    async fn renew(&self, member: &Member) -> Result<bool> {
        let Some(lease) = self.roll.lease(member) else {
            return Ok(false);
        };
        match self.catalog.replica.store.renew_lease(lease).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Records `member` as alive together with what `plan` writes, unless its name is another's.
    async fn admit(
        &self,
        member: &Member,
        plan: impl Fn(&mut Writer<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_alone = *member == self.own && !self.servers.are_several();
        let is_known = self
            .roll
            .member(&member.partition, &member.name)
            .is_some_and(|it| it.agent_id == member.agent_id);
        let lease = match is_alone || (is_known && self.renew(member).await?) {
            true => None,
            false => Some(self.catalog.replica.grant_lease(LEASE).await?),
        };
        let admit = |writer: &mut Writer<'_>| {
            let is_running = writer.record(&member.lease_key()).is_some();
            if let Some(holder) = writer
                .get::<Member>(&member.key())?
                .filter(|it| it.agent_id != member.agent_id)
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
            lease.map_or(Ok(()), |lease| {
                writer.put_leased(&member.lease_key(), &lease, lease)
            })?;
            plan(writer)
        };
        self.catalog.replica.write(admit).await
    }

    fn forget(&self, writer: &mut Writer<'_>, member: &Member) -> Result<()> {
        for partition in self.partitions_of(member) {
            self.catalog.delete_node(writer, &partition, &member.name);
            writer.clear(&reports_prefix(&partition, &member.name));
        }
        writer.delete(&member.lease_key())?;
        writer.delete(&member.key())
    }

    /// An agent belongs to one partition, and a server takes registrations for all.
    fn partitions_of(&self, member: &Member) -> Vec<Partition> {
        match member.is_server() {
            true => self.catalog.table.partitions_with_node(&member.name),
            false => vec![member.partition.clone()],
        }
    }
}

fn liveness(status: Health) -> Check {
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
