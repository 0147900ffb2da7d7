//! Which nodes are alive. Each renews a lease, and the leader turns one that stops critical.

mod mirror;
mod own;
mod roll;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;

pub(super) use self::{
    mirror::{Holding, NodeState, Receipt},
    roll::{Member, Roll},
};
use crate::{
    base::{
        clock,
        error::{ErrorKind, Quoted, Result, ensure, error},
        lifecycle::Lifecycle,
    },
    catalog::{StoredCatalog, upsert},
    cluster::Inside,
    model::{Check, Health, Node, Partition},
    store::{Servers, Writer},
    telemetry::Exposition,
};

/// Consul's name for the check that a node is up.
pub(super) const LIVENESS_CHECK: &str = "serfHealth";
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
/// Time for a heartbeat to try every server, and still less than the 10 s in which a dead node is critical.
const LEASE: Duration = Duration::from_secs(7);
const FORGET_AFTER: Duration = Duration::from_secs(72 * 3600);

pub(super) struct Members {
    pub(super) roll: Roll,
    /// This server.
    pub(super) own: Member,
    catalog: Arc<StoredCatalog>,
    servers: Arc<Servers>,
}

impl Members {
    pub(super) async fn start(
        cluster: &Inside,
        own: Member,
        node: &Arc<Node>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let (catalog, servers) = (cluster.stored.catalog.clone(), cluster.servers.clone());
        let members = Arc::new(Self { roll: Roll::open(&catalog.replica)?, own, catalog, servers });
        members.attend(node).await?;
        lifecycle.spawn(members.clone().keep_attending(node.clone()));
        let tended = members.clone();
        members.servers.lead(lifecycle, move |_| tended.clone().tend());
        Ok(members)
    }

    /// Whether `name` is a server that has not been found dead. Such a node need not list a liveness check.
    pub(super) fn is_live_server(&self, name: &str) -> bool {
        let member = self.roll.member(&Partition::default(), name);
        name.eq_ignore_ascii_case(&self.own.name)
            || member.is_some_and(|it| it.is_server() && it.failed_since.is_none())
    }

    pub(super) fn measure(&self, out: &mut Exposition) {
        let all = self.roll.all();
        let failed = all.iter().filter(|member| member.failed_since.is_some()).count();
        let mut members = out.gauge("members", "The nodes that run a server or an agent.");
        members.with(&[("status", "alive")], all.len() - failed);
        members.with(&[("status", "failed")], failed);
    }

    /// Removes an agent that says it is leaving, or with `None` any member that is not running.
    pub(super) async fn remove(
        &self,
        partition: &Partition,
        name: &str,
        agent_id: Option<&str>,
    ) -> Result<()> {
        let member = self.roll.member(partition, name);
        let member = member.ok_or_else(|| error!(NotFound, "there is no member {}", Quoted(name)))?;
        let plan = |writer: &mut Writer<'_>| {
            let Some(stored) = writer.get::<Member>(&member.key())? else { return Ok(()) };
            let is_running = writer.record(&stored.lease_key()).is_some() || stored == self.own;
            let may = agent_id.map_or(!is_running, |id| stored.agent_id.as_deref() == Some(id));
            ensure!(may, Conflict, "the node {} is running; stop it instead", Quoted(name));
            self.forget(writer, &stored)
        };
        self.catalog.replica.write(plan).await
    }

    /// False if there is no lease to renew.
    async fn renew(&self, member: &Member) -> Result<bool> {
        let Some(lease) = self.roll.lease(member) else { return Ok(false) };
        match self.catalog.replica.store.renew_lease(lease).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Records `member` as alive together with what `plan` writes, unless its name is another's.
    async fn admit(&self, member: &Member, plan: impl Fn(&mut Writer<'_>) -> Result<()>) -> Result<()> {
        let is_alone = *member == self.own && !self.servers.are_several();
        let is_known = self
            .roll
            .member(&member.partition, &member.name)
            .is_some_and(|it| it.agent_id == member.agent_id);
        let lease = match is_alone || (is_known && self.renew(member).await?) {
            true => None,
            false => Some(self.catalog.replica.store.grant_lease(LEASE).await?),
        };
        let admit = |writer: &mut Writer<'_>| {
            let is_running = writer.record(&member.lease_key()).is_some();
            if let Some(holder) =
                writer.get::<Member>(&member.key())?.filter(|it| it.agent_id != member.agent_id)
            {
                let name = Quoted(&member.name);
                ensure!(!holder.is_server(), Conflict, "the node {name} is a server; choose another name");
                ensure!(!is_running, Conflict, "another agent is running as the node {name}");
            }
            writer.put(&member.key(), member)?;
            lease.map_or(Ok(()), |lease| writer.put_leased(&member.lease_key(), &lease, lease))?;
            plan(writer)
        };
        self.catalog.replica.write(admit).await
    }

    /// Never returns.
    async fn tend(self: Arc<Self>) {
        // With no server to hear them, the nodes could not renew. They get one lease's time to return.
        tokio::time::sleep(LEASE).await;
        let mut news = self.roll.news();
        loop {
            news.mark_unchanged();
            let is_due = |it: &Member| {
                it.key() != self.own.key()
                    && it.failed_since.is_none_or(|since| clock::since(since) >= FORGET_AFTER)
            };
            let due = Vec::from_iter(self.roll.without_lease().into_iter().filter(is_due));
            let outcomes = join_all(Vec::from_iter(due.iter().map(|member| self.give_up_on(member)))).await;
            let failure = outcomes.into_iter().find_map(Result::err);
            let failure =
                failure.inspect(|error| tracing::warn!(%error, "cannot record that a node has failed"));
            _ = tokio::time::timeout(
                if failure.is_some() { HEARTBEAT } else { FORGET_AFTER / 72 },
                news.changed(),
            )
            .await;
        }
    }

    async fn give_up_on(&self, member: &Member) -> Result<()> {
        let is_still_gone = |writer: &mut Writer<'_>| {
            Ok(writer.record(&member.lease_key()).is_none()
                && writer.get(&member.key())?.as_ref() == Some(member))
        };
        if member.failed_since.is_none() {
            tracing::warn!(node = member.name, "a node has stopped renewing its lease, and is critical");
        }
        for partition in self.partitions_of(member) {
            let mark = |writer: &mut Writer<'_>| {
                if is_still_gone(writer)? {
                    let fail = |checks: &mut Vec<Check>| upsert(checks, &liveness(Health::Critical));
                    self.catalog.edit_checks(writer, (&partition, &member.name), None, fail)?;
                }
                Ok(())
            };
            self.servers.write(mark).await?;
        }
        let close = |writer: &mut Writer<'_>| match (is_still_gone(writer)?, member.failed_since) {
            (false, _) => Ok(()),
            (true, None) => {
                writer.put(&member.key(), &Member { failed_since: Some(clock::now()), ..member.clone() })
            }
            (true, Some(_)) => self.forget(writer, member),
        };
        self.servers.write(close).await
    }

    fn forget(&self, writer: &mut Writer<'_>, member: &Member) -> Result<()> {
        for partition in self.partitions_of(member) {
            self.catalog.delete_node(writer, &partition, &member.name);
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
