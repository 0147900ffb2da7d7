//! Handles an agent's heartbeats, and copies the state of its node into the catalog.
//!
//! The agent is the source of truth for its own node: whatever it does not report is removed.
//!
//! An *unstored failure* is a failed check or a deregistration that the store has refused to write.
//! The server that received it keeps it in memory, and shows it in the catalog anyway.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use super::{Members, liveness_check, service_writer::ServiceWriter};
use crate::{
    cluster::{catalog::unstored::CheckOwner, store::writer::Writer},
    model::{Check, Health, Node, Partition, instance::check_id},
    runtime::{
        error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
        secret::Secret,
    },
    server::{
        control::other_users::require_owner_for_node,
        node::{
            auth::authorizer::Authorizer,
            member::Member,
            protocol::{
                LIVENESS_CHECK, MAX_NODE_CHECKS, NodeState, RegisteredService, SyncResponse,
            },
        },
    },
};

/// The most services that an agent's node may have.
pub(super) const MAX_SERVICES: usize = 4096;
/// The largest size of one node check, as JSON.
const MAX_CHECK_BYTES: usize = 64 << 10;
/// The largest combined length of an agent's version and address.
const MAX_VERSION_AND_ADDRESS_BYTES: usize = 1024;

impl Members {
    /// Makes the catalog's copy of `node` match the `state` that its agent has sent.
    ///
    /// The route has checked that `authorizer` may write the node, which covers health updates and
    /// removals. Adding or redefining a service also needs permission to register that service.
    /// Either `authorizer` or the token that the service was registered with must have it.
    pub(crate) async fn sync_node(
        &self,
        partition: &Partition,
        node: Node,
        state: NodeState,
        authorizer: &Authorizer,
        resolve_token: impl Fn(Option<&Secret>) -> Result<Authorizer>,
    ) -> Result<SyncResponse> {
        let NodeState {
            agent_id,
            port,
            version,
            mut checks,
            services,
            known_servers,
            ..
        } = state;
        // With a durable store and no ACLs, only the Unix user root and the server's own user may
        // change a node that has mesh instances. Each write below repeats this check. But if the
        // store refuses writes, those repeats may never run, and `show_unstored_state` would queue
        // an unauthorised client's removals for later.
        require_owner_for_node(authorizer, &self.catalog, partition, &node.name)?;
        ensure!(
            services.len() <= MAX_SERVICES,
            TooLarge,
            "a node has over {MAX_SERVICES} services"
        );
        check_id(&agent_id).at("AgentID")?;
        ensure!(
            version.len() + node.address.len() <= MAX_VERSION_AND_ADDRESS_BYTES,
            TooLarge,
            "the version or the address is too long"
        );
        validate_node_checks(&checks)?;
        let name = node.name.clone();
        let address = node.address.clone();
        ensure!(
            !self.is_live_server(&name),
            Conflict,
            "the node {} is a server; choose another name",
            Quoted(&name)
        );
        let member = Member {
            name,
            partition: partition.clone(),
            address,
            port,
            version,
            agent_id: Some(agent_id),
            failed_since: None,
        };
        checks.retain(|check| check.service_id.is_empty() && check.id != LIVENESS_CHECK);
        checks.push(liveness_check(Health::Passing));
        let outcome = self
            .store_state(
                &member,
                Arc::new(node),
                &checks,
                &services,
                authorizer,
                resolve_token,
            )
            .await;
        let is_registered = self
            .table
            .member(partition, &member.name)
            .is_some_and(|stored| stored.agent_id == member.agent_id);
        if is_registered {
            self.record_contact(&member);
            match &outcome {
                Ok(_) => self
                    .catalog
                    .forget_unstored_failures(partition, &member.name),
                Err(_) => self.show_unstored_state(&member, &checks, &services, &outcome),
            }
        }
        // While the store refuses writes, the agent sends its failures to each server that it has
        // discovered. A server that it has not discovered would keep showing a failed check as
        // passing. If there is such a server, revoke the agent's lease, so that every server shows
        // the node as critical.
        let agent_knows_all_servers =
            known_servers >= self.election.server_list().get().members.len();
        if is_registered
            && self.election.is_store_shared()
            && !agent_knows_all_servers
            && self.catalog.has_unstored_failures(partition, &member.name)
            && self.catalog.replica.probe_writes().await.is_err()
            && let Some(lease) = self.table.lease(&member)
        {
            self.catalog.replica.store.revoke_lease(lease).await?;
        }
        Ok(SyncResponse {
            refused: outcome?,
            fingerprint: self.fingerprint(&member),
        })
    }

    /// Writes the parts of the agent's state that differ from the catalog. Returns the reason for
    /// each service that was refused, by service ID.
    async fn store_state(
        &self,
        member: &Member,
        node: Arc<Node>,
        checks: &[Check],
        services: &[RegisteredService],
        authorizer: &Authorizer,
        resolve_token: impl Fn(Option<&Secret>) -> Result<Authorizer>,
    ) -> Result<BTreeMap<String, String>> {
        let partition = &member.partition;
        let view = self.catalog.watch_node(partition, &member.name).get();
        let stored_instances = Option::as_ref(&view)
            .map(|view| view.instances.as_slice())
            .unwrap_or_default();

        // A failed node that comes back stays critical until its services are up to date, so its
        // node record is written last.
        let is_returning = self
            .table
            .member(partition, &member.name)
            .is_some_and(|stored| stored.failed_since.is_some());
        let set_node =
            |writer: &mut Writer<'_>| self.catalog.replace_node(writer, partition, &node, checks);
        self.register(member, |writer| {
            require_owner_for_node(authorizer, &self.catalog, partition, &member.name)?;
            if is_returning {
                Ok(())
            } else {
                set_node(writer)
            }
        })
        .await?;
        let mut refused = BTreeMap::new();
        let mut kept_keys = HashSet::new();
        let service_writer = ServiceWriter {
            members: self,
            member,
            node: &node,
            authorizer,
            resolve_token,
        };
        for registered in services {
            match service_writer.put(registered).await {
                Ok(key) => _ = kept_keys.insert(key),
                Err(error) if error.is_store_failure() => return Err(error),
                Err(error) => _ = refused.insert(registered.service.id.clone(), error.to_string()),
            }
        }
        let stored_keys = stored_instances.iter().map(|old| old.key());
        service_writer
            .delete(stored_keys.filter(|key| !kept_keys.contains(key)).collect())
            .await?;
        if is_returning {
            self.write_as_member(member, authorizer, set_node).await?;
        }
        Ok(refused)
    }

    /// Makes the catalog show the failing checks in an agent's state, after the attempt to store
    /// that state has failed with the error in `outcome`. A store that refuses writes also cannot
    /// delete an instance that the agent no longer has, so that instance is shown as critical.
    fn show_unstored_state<T>(
        &self,
        member: &Member,
        node_checks: &[Check],
        services: &[RegisteredService],
        outcome: &Result<T>,
    ) {
        let node = CheckOwner::node(&member.partition, &member.name);
        for check in node_checks {
            self.catalog.track_check_write(&node, check, outcome);
        }
        let reported_services: HashMap<_, _> = services
            .iter()
            .map(|registered| {
                (
                    (&registered.service.namespace, &registered.service.id),
                    registered,
                )
            })
            .collect();
        let view = self
            .catalog
            .watch_node(&member.partition, &member.name)
            .get();
        for instance in view.iter().flat_map(|view| &view.instances) {
            let catalog_service = &instance.service;
            let owner = CheckOwner::instance(&instance.key());
            let reported = reported_services
                .get(&(&catalog_service.namespace, &catalog_service.id))
                .filter(|registered| {
                    registered.service.address == catalog_service.address
                        && registered.service.port == catalog_service.port
                });
            let checks = reported
                .iter()
                .flat_map(|registered| &registered.checks)
                .filter(|check| check.service_id == catalog_service.id);
            for check in checks {
                self.catalog.track_check_write(&owner, check, outcome);
            }
            match reported {
                Some(_) => self.catalog.cancel_removal(&instance.key()),
                None => self.catalog.track_removal(&instance.key(), outcome),
            }
        }
    }

    /// Renews an agent's lease. Fails with `NotFound` if the agent is unknown or its lease has
    /// expired, which tells the agent to send its whole state.
    pub(crate) async fn heartbeat(
        &self,
        partition: &Partition,
        name: &str,
        agent_id: &str,
    ) -> Result<SyncResponse> {
        let member = self
            .table
            .member(partition, name)
            .filter(|member| member.agent_id.as_deref() == Some(agent_id));
        if let Some(member) = &member {
            self.record_contact(member);
        }
        match member.filter(|member| member.failed_since.is_none()) {
            Some(member) if self.renew_lease(&member).await? => Ok(SyncResponse {
                fingerprint: self.fingerprint(&member),
                ..SyncResponse::default()
            }),
            _ => Err(error!(NotFound, "the node {} has no lease", Quoted(name))),
        }
    }

    /// Commits `plan`, unless `member` has left or failed in the meantime. A late write must not
    /// undo either event.
    pub(super) async fn write_as_member(
        &self,
        member: &Member,
        authorizer: &Authorizer,
        plan: impl Fn(&mut Writer<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let guarded_plan = |writer: &mut Writer<'_>| {
            let is_member = writer.get::<Member>(&member.key())?.as_ref() == Some(member);
            ensure!(
                is_member,
                Unavailable,
                "the node left or failed while its state was being stored"
            );
            require_owner_for_node(authorizer, &self.catalog, &member.partition, &member.name)?;
            plan(writer)
        };
        self.catalog.replica.write(guarded_plan).await
    }
}

/// Checks the number, the IDs and the sizes of the checks that belong to the node itself.
fn validate_node_checks(checks: &[Check]) -> Result<()> {
    ensure!(
        checks.len() <= MAX_NODE_CHECKS,
        TooLarge,
        "a node has over {MAX_NODE_CHECKS} checks that belong to no service"
    );
    let mut seen = HashSet::new();
    let validate = |check: &Check| {
        check_id(&check.id).at("CheckID")?;
        ensure!(
            seen.insert(check.id.clone()),
            Invalid.at("CheckID"),
            "is given twice"
        );
        let size = serde_json::to_vec(check).map_or(0, |json| json.len());
        ensure!(
            size <= MAX_CHECK_BYTES,
            TooLarge,
            "is over {} KiB",
            MAX_CHECK_BYTES >> 10
        );
        Ok(())
    };
    try_map_items("Checks", checks, validate).map(drop)
}
