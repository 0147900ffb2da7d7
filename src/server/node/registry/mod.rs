//! The services and health checks that are registered on this node, on a server or on an agent.
//!
//! Registrations are stored only in the catalog, and each check is stored with its definition. A
//! registration is therefore a single write, and needs nothing else to survive a restart.
//!
//! - This file registers and deregisters services and checks. `partitions` keeps one
//!   [`LocalRegistry`] for each partition, and `from_files` makes the node match its files.
//! - `checker` is the task that watches the stored checks and runs them. It evaluates `ttl` and
//!   `alias` checks itself, and starts a `probe` task for each of the others. `http_check` makes
//!   the HTTP and gRPC requests of probes, and `script` runs their programs.
//! - `status` stores the results.

mod alias;
mod checker;
pub(super) mod from_files;
mod http_check;
pub(crate) mod partitions;
mod probe;
mod script;
mod status;
pub(crate) mod ttl;

use std::{ops::RangeInclusive, sync::Arc};

use self::{probe::Stagger, script::Scripts, status::CheckStates};
use super::{auth::authorizer::Authorizer, protocol::LIVENESS_CHECK, running_clock::RunningClock};
use crate::{
    cluster::{
        catalog::{nodes::NodeHandle, stored::StoredCatalog},
        store::{record::key_segment, writer::Writer},
    },
    mesh::dialer::Dialer,
    model::check::MAX_OUTPUT_BYTES,
    model::{
        Check, HostPort, Instance, InstanceKey, Namespace, Node, Partition, Scope,
        ServiceDefinition,
        check::{
            CheckDefinition, NODE_MAINTENANCE_CHECK, SERVICE_MAINTENANCE_PREFIX,
            SIDECAR_LISTENING_CHECK, is_maintenance,
        },
        name::SIDECAR_SUFFIX,
    },
    runtime::{
        error::{Quoted, Result, ResultExt, ensure, error},
        secret::Secret,
        watch::{Publisher, Watch},
    },
};

/// The ports that are assigned to sidecars that do not specify one.
const SIDECAR_PORTS: RangeInclusive<u16> = 21000..=21255;
/// The name and ID under which a server lists itself in the catalog. The `/v1/agent` routes neither
/// show nor change this service.
pub(crate) const SERVER_SERVICE: &str = "consul";

/// The services and checks of this node in one partition.
pub(crate) struct LocalRegistry {
    catalog: Arc<StoredCatalog>,
    node: Arc<Node>,
    partition: Partition,
    /// Whether this node is an agent. An agent's catalog holds only its own node, and is copied to
    /// the servers.
    is_agent: bool,
    dialer: Dialer,
    clock: RunningClock,
    states: CheckStates,
    /// The commands of the script checks, or `None` until the node has loaded its files.
    scripts: Watch<Option<Scripts>>,
    /// Spreads out the first probes of checks that start together.
    stagger: Stagger,
    /// Becomes true once the checker has evaluated every stored check.
    first_pass_done: Publisher<bool>,
    /// This lock is held from the choice of a sidecar's port until the catalog shows the port as
    /// taken. The registries of all partitions share it. It is taken before `check_update_lock`.
    port_allocation_lock: Arc<tokio::sync::Mutex<()>>,
    /// Registrations and TTL reports take the read lock. The checker holds the write lock from when
    /// it decides to expire a check or deregister a service until it has stored that change. It
    /// therefore never expires a check that has just reported, or deregisters a service that has
    /// just registered.
    check_update_lock: tokio::sync::RwLock<()>,
}

impl LocalRegistry {
    /// Registers a service, with its sidecar if the definition has one. `token` is the ACL token of
    /// the request, which an agent stores and later sends to the servers with the service.
    ///
    /// A check that already exists keeps its status. An existing check that the definition leaves
    /// out is kept too, unless `replace_checks` is true.
    pub(crate) async fn register(
        &self,
        authorizer: &Authorizer,
        token: Option<&Secret>,
        definition: &ServiceDefinition,
        replace_checks: bool,
    ) -> Result<()> {
        check_service_id(definition.id()).at("ID")?;
        let definition = &definition.clone().with_default_partition(&self.partition);
        let sidecar_key = self.sidecar_key(definition.namespace(), definition.id());
        let _port_guard = if definition.needs_sidecar_port() {
            Some(self.port_allocation_lock.lock().await)
        } else {
            None
        };
        let _update_guard = self.check_update_lock.read().await;
        let plan = |writer: &mut Writer<'_>| {
            let old_sidecar = self.catalog.get_instance(writer, &sidecar_key)?;
            self.store_service_token(writer, definition.namespace(), definition.id(), token)?;
            let (service, sidecar) =
                definition.instances(&self.node, || self.sidecar_port(old_sidecar.as_ref()))?;
            if sidecar.is_none()
                && replace_checks
                && old_sidecar.is_some_and(|old| old.service.registered_as_sidecar)
            {
                self.catalog.delete_instance(writer, &sidecar_key)?;
            }
            let main_service = service.service.clone();
            for mut instance in [Some(service), sidecar].into_iter().flatten() {
                authorizer.require_can_register(&instance.service)?;
                for check in &mut instance.checks {
                    self.restrict_alias_target(
                        authorizer,
                        definition.namespace(),
                        check,
                        Some(&main_service),
                    )?;
                }
                self.put_instance(writer, instance, replace_checks)?;
            }
            Ok(())
        };
        // An earlier deregistration that the store refused may still be waiting for a retry, and
        // must not remove this registration.
        self.catalog
            .cancel_removal(&self.key(definition.namespace(), definition.id()));
        self.catalog.cancel_removal(&sidecar_key);
        self.write(authorizer, plan).await
    }

    /// Removes a service, and the sidecar that was registered with it. Succeeds if they do not
    /// exist.
    pub(crate) async fn deregister(
        &self,
        authorizer: &Authorizer,
        namespace: &Namespace,
        id: &str,
    ) -> Result<()> {
        check_service_id(id)?;
        let key = self.key(namespace, id);
        let sidecar_key = self.sidecar_key(namespace, id);
        let plan = |writer: &mut Writer<'_>| {
            if self
                .catalog
                .get_instance(writer, &sidecar_key)?
                .is_some_and(|sidecar| sidecar.service.registered_as_sidecar)
            {
                self.catalog.delete_instance(writer, &sidecar_key)?;
            }
            self.store_service_token(writer, namespace, id, None)?;
            writer.delete(&self.report_times_key(Some(&key)))?;
            self.catalog.delete_instance(writer, &key)
        };
        let outcome = self.write(authorizer, plan).await;
        // If the store refused the write, the catalog shows the instances as critical until they
        // can be deleted.
        self.catalog.track_removal(&key, &outcome);
        if self
            .own_node()
            .instance(namespace, &sidecar_key.id)
            .is_some_and(|sidecar| sidecar.service.registered_as_sidecar)
        {
            self.catalog.track_removal(&sidecar_key, &outcome);
        }
        outcome
    }

    /// Adds or replaces one check, on the service that the definition names or else on the node.
    pub(super) async fn register_check(
        &self,
        authorizer: &Authorizer,
        namespace: &Namespace,
        definition: &CheckDefinition,
    ) -> Result<()> {
        ensure!(
            !definition.name.is_empty(),
            Invalid.at("Name"),
            "is required"
        );
        let mut check = definition.to_check(&definition.name, &definition.service_id)?;
        self.restrict_alias_target(authorizer, namespace, &mut check, None)?;
        let owner = (!check.service_id.is_empty()).then(|| self.key(namespace, &check.service_id));
        let _update_guard = self.check_update_lock.read().await;
        self.claim_check_id(&check, owner.as_ref())?;
        let added = self.write(authorizer, |writer| {
            self.record_ttl_reports(writer, owner.as_ref(), [&check])?;
            self.catalog.edit_checks(
                writer,
                (&self.partition, &self.node.name),
                owner.as_ref(),
                |checks| {
                    let check = with_previous_status(&check, checks);
                    checks.push(check);
                },
            )
        });
        added.await?.ok_or_else(|| {
            error!(Invalid, "there is no service {}", Quoted(&check.service_id)).at("ServiceID")
        })
    }

    /// Removes a check. Succeeds if the check does not exist.
    pub(super) async fn deregister_check(&self, authorizer: &Authorizer, id: &str) -> Result<()> {
        let Ok((_, owner)) = self.find_check(id) else {
            return Ok(());
        };
        self.edit_checks(authorizer, owner.as_ref(), |checks| {
            checks.retain(|check| check.id != id)
        })
        .await
        .map(drop)
    }

    /// Puts `service`, or the node if that is `None`, in maintenance mode by adding a critical
    /// check. A `reason` of `None` ends maintenance mode.
    pub(super) async fn set_maintenance(
        &self,
        authorizer: &Authorizer,
        service: Option<(&Namespace, &str)>,
        reason: Option<&str>,
    ) -> Result<()> {
        let owner = service.map(|(namespace, id)| self.key(namespace, id));
        let service_id = owner
            .as_ref()
            .map(|owner| owner.id.clone())
            .unwrap_or_default();
        let (id, name) = match &owner {
            Some(_) => (
                format!("{SERVICE_MAINTENANCE_PREFIX}{service_id}"),
                "Service Maintenance Mode",
            ),
            None => (NODE_MAINTENANCE_CHECK.into(), "Node Maintenance Mode"),
        };
        let notes = reason.map(|reason| {
            if reason.is_empty() {
                "No reason was given"
            } else {
                truncate_output(reason)
            }
        });
        // The default status of a `Check` is critical.
        let check = notes.map(|notes| Check {
            id: id.clone(),
            name: name.into(),
            notes: notes.into(),
            service_id,
            ..Check::default()
        });
        // The node may not be in this partition's catalog yet, so write it together with the check.
        if let (None, Some(check)) = (&owner, &check) {
            return self
                .write(authorizer, |writer| {
                    self.catalog
                        .put_node(writer, &self.partition, &self.node, [check].into_iter())
                })
                .await;
        }
        let edited = self.edit_checks(authorizer, owner.as_ref(), |checks| {
            checks.retain(|other| other.id != id);
            checks.extend(check.clone());
        });
        match (edited.await?, owner) {
            (None, Some(owner)) => Err(error!(
                NotFound,
                "there is no service with the ID {}",
                Quoted(&owner.id)
            )),
            _ => Ok(()),
        }
    }

    /// Stores the node's address and details if they have changed since the last start. A sidecar without
    /// an address of its own listens on the node's address, so its generated TCP check is updated
    /// too.
    async fn update_node_address(&self) -> Result<()> {
        let authorizer = &Authorizer::ALLOW_ALL;
        if self
            .own_node()
            .get()
            .is_some_and(|stored| stored != self.node)
        {
            self.write(authorizer, |writer| {
                self.catalog
                    .put_node(writer, &self.partition, &self.node, [].into_iter())
            })
            .await?;
        }
        let view = self
            .catalog
            .watch_node(&self.partition, &self.node.name)
            .get();
        let instances = view.iter().flat_map(|view| &view.instances);
        for sidecar in instances.filter(|instance| {
            instance.service.registered_as_sidecar && instance.service.address.is_empty()
        }) {
            let listen_address = HostPort::new(&self.node.address, sidecar.service.port)?;
            let is_outdated = |definition: &CheckDefinition| {
                definition.name == SIDECAR_LISTENING_CHECK
                    && definition.tcp.as_ref().is_some_and(|old| {
                        old.port() == listen_address.port() && *old != listen_address
                    })
            };
            if !sidecar
                .service_checks()
                .filter_map(|check| check.definition.as_deref())
                .any(is_outdated)
            {
                continue;
            }
            let edit = |checks: &mut Vec<Check>| {
                for definition in checks
                    .iter_mut()
                    .filter_map(|check| check.definition.as_deref_mut())
                {
                    if is_outdated(definition) {
                        definition.tcp = Some(listen_address.clone());
                    }
                }
            };
            self.edit_checks(authorizer, Some(&sidecar.key()), edit)
                .await?;
        }
        Ok(())
    }

    /// On an agent, stores the token that a service was registered with, or deletes the stored
    /// token if `token` is `None`. The servers check that token when the agent sends them the
    /// service.
    fn store_service_token(
        &self,
        writer: &mut Writer<'_>,
        namespace: &Namespace,
        id: &str,
        token: Option<&Secret>,
    ) -> Result<()> {
        match token {
            _ if !self.is_agent => Ok(()),
            Some(token) => writer.put(&service_token_key(namespace, id), token),
            None => writer.delete(&service_token_key(namespace, id)),
        }
    }

    /// Writes `instance`, merging its checks with the checks that it already has. Even with
    /// `replace_checks`, the service stays in maintenance mode if it was.
    fn put_instance(
        &self,
        writer: &mut Writer<'_>,
        mut instance: Instance,
        replace_checks: bool,
    ) -> Result<()> {
        let key = instance.key();
        let mut previous_checks = self
            .catalog
            .get_instance(writer, &key)?
            .map(|old| old.checks)
            .unwrap_or_default();
        // An instance also lists the checks of its node, which have an empty `service_id`.
        previous_checks.retain(|check| !check.service_id.is_empty());
        for check in &mut instance.checks {
            self.claim_check_id(check, Some(&key)).at("Checks")?;
            *check = with_previous_status(check, &mut previous_checks);
        }
        self.record_ttl_reports(writer, Some(&key), &instance.checks)?;
        previous_checks
            .retain(|check| !replace_checks || check.id.starts_with(SERVICE_MAINTENANCE_PREFIX));
        instance.checks.extend(previous_checks);
        self.catalog.put_instance(writer, &instance)
    }

    /// Verifies that `owner` may register `check` under its ID, and starts the check's TTL. A check
    /// ID must be unique on its node, because a TTL report identifies its check by ID alone.
    fn claim_check_id(&self, check: &Check, owner: Option<&InstanceKey>) -> Result<()> {
        self.validate_check(check)?;
        let is_taken = self
            .find_check(&check.id)
            .is_ok_and(|(_, current_owner)| current_owner.as_ref() != owner);
        ensure!(
            !is_taken,
            Conflict,
            "the check ID {} belongs to another service",
            Quoted(&check.id)
        );
        self.restart_ttl(check);
        Ok(())
    }

    /// Refuses a reserved check ID, and a kind of check that this node cannot run.
    fn validate_check(&self, check: &Check) -> Result<()> {
        ensure!(
            !is_maintenance(check),
            Invalid,
            "the check ID {} is reserved for maintenance mode",
            Quoted(&check.id)
        );
        ensure!(
            check.id != LIVENESS_CHECK,
            Invalid,
            "the check ID {LIVENESS_CHECK} is reserved for the node's liveness"
        );
        let aliases_other_node = check
            .definition
            .as_ref()
            .is_some_and(|definition| self.is_alias_of_other_node(definition));
        ensure!(
            !(self.is_agent && aliases_other_node),
            Unsupported.at("AliasNode"),
            "only a server's checks can follow another node"
        );
        Ok(())
    }

    /// Edits the checks of the instance `owner`, or of the node if `owner` is `None`. Returns
    /// `None` if that instance or node does not exist.
    async fn edit_checks(
        &self,
        authorizer: &Authorizer,
        owner: Option<&InstanceKey>,
        edit: impl Fn(&mut Vec<Check>) + Sync,
    ) -> Result<Option<()>> {
        self.write(authorizer, |writer| {
            self.catalog
                .edit_checks(writer, (&self.partition, &self.node.name), owner, &edit)
        })
        .await
    }

    /// Commits `plan`, provided that `authorizer` may change everything that the plan overwrites.
    async fn write<T: Send>(
        &self,
        authorizer: &Authorizer,
        plan: impl Fn(&mut Writer<'_>) -> Result<T> + Sync,
    ) -> Result<T> {
        authorizer
            .write_on_node(&self.catalog, (&self.partition, &self.node.name), plan)
            .await
    }

    fn own_node(&self) -> NodeHandle<'_> {
        self.catalog.node(&self.partition, &self.node.name)
    }

    /// Returns the check with this ID, and the instance that owns it, which is `None` for a node
    /// check.
    fn find_check(&self, id: &str) -> Result<(Check, Option<InstanceKey>)> {
        let entry = self.own_node().check(id);
        let (check, owner) =
            entry.ok_or_else(|| error!(NotFound, "there is no check {}", Quoted(id)))?;
        Ok((check, owner.as_deref().map(Instance::key)))
    }

    /// Returns the port for a sidecar that specifies none: the port that was assigned to the `old`
    /// sidecar, unless another service has been given that port since, or else a free port.
    fn sidecar_port(&self, old: Option<&Instance>) -> Result<u16> {
        let view = self
            .catalog
            .watch_node(&self.partition, &self.node.name)
            .get();
        let is_still_its_own = |old: &&Instance| {
            let mut others = view.iter().flat_map(|view| &view.instances);
            !others.any(|other| share_a_port(old, other) && other.key() != old.key())
        };
        match old.filter(is_still_its_own).map(|old| old.service.port) {
            Some(port) if SIDECAR_PORTS.contains(&port) => Ok(port),
            _ => self.free_port(),
        }
    }

    /// Returns the lowest sidecar port that no service on this node uses, in any partition.
    fn free_port(&self) -> Result<u16> {
        let partitions = self.catalog.table.partitions_with_node(&self.node.name);
        let views: Vec<_> = partitions
            .iter()
            .map(|partition| self.catalog.watch_node(partition, &self.node.name).get())
            .collect();
        let instances = views
            .iter()
            .flat_map(|view| view.iter())
            .flat_map(|view| &view.instances);
        let used_ports: Vec<u16> = instances.map(|instance| instance.service.port).collect();
        let free = SIDECAR_PORTS
            .into_iter()
            .find(|port| !used_ports.contains(port));
        free.ok_or_else(|| {
            error!(
                Conflict,
                "every port in {SIDECAR_PORTS:?} is taken; specify the sidecar's port"
            )
            .at("Port")
        })
    }

    fn key(&self, namespace: &Namespace, id: &str) -> InstanceKey {
        InstanceKey::new(
            Scope::new(self.partition.clone(), None),
            &self.node.name,
            namespace.clone(),
            id,
        )
    }

    fn sidecar_key(&self, namespace: &Namespace, id: &str) -> InstanceKey {
        self.key(namespace, &format!("{id}{SIDECAR_SUFFIX}"))
    }
}

fn check_service_id(id: &str) -> Result<()> {
    ensure!(
        id != SERVER_SERVICE,
        Invalid,
        "{SERVER_SERVICE} is reserved for the server's own service"
    );
    Ok(())
}

/// Returns the store key under which an agent keeps the token that a service was registered with.
pub(crate) fn service_token_key(namespace: &Namespace, id: &str) -> String {
    format!("agent/token/{namespace}/{}", key_segment(id))
}

/// Returns `check` with the status and output of the previous check that has the same ID, if there
/// is one. Removes that check from `previous_checks`.
fn with_previous_status(check: &Check, previous_checks: &mut Vec<Check>) -> Check {
    match previous_checks
        .extract_if(.., |old| old.id == check.id)
        .last()
    {
        Some(Check { status, output, .. }) => Check {
            status,
            output,
            ..check.clone()
        },
        None => check.clone(),
    }
}

fn truncate_output(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_OUTPUT_BYTES)]
}

/// Returns whether two instances of one node would listen on the same address and port.
fn share_a_port(first: &Instance, second: &Instance) -> bool {
    let [first, second] = [first, second].map(|it| (&it.service.address, it.service.port));
    first == second
}
