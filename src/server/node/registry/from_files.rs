//! Registers the services and checks from a node's files, and removes those that are no longer there.
//!
//! A service or check that has not changed is not written again. Writing it would restart its TTL,
//! so repeated reloads could keep a dead application passing.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    LocalRegistry, check_service_id, partitions::LocalRegistries, script::Scripts, share_a_port,
};
use crate::{
    model::{
        Check, Instance, InstanceKey, Namespace, Partition, ServiceDefinition,
        check::CheckDefinition,
    },
    runtime::{
        error::{Quoted, Result, ResultExt, ensure},
        secret::Secret,
    },
    server::node::{auth::authorizer::Authorizer, config::Definitions, protocol::MAX_NODE_CHECKS},
};

/// The node's own files need no permission to change the node.
const FILES: &Authorizer = &Authorizer::ALLOW_ALL;

/// The IDs of services, of their sidecars, and of checks. The names of the fields are part of the
/// stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Registered {
    services: BTreeSet<(Partition, Namespace, String)>,
    checks: BTreeSet<(Partition, String)>,
}

/// The registrations that a node's files ask for, once they are known to be acceptable.
#[derive(Default)]
pub(crate) struct FileRegistrations {
    /// What the files asked for at the last load.
    previous: Registered,
    wanted: Registered,
    services: Vec<FileService>,
    node_checks: Vec<(Arc<LocalRegistry>, Check)>,
    /// The checks that the files have moved to another service, or between a service and the node.
    moved_checks: Vec<(Partition, String)>,
    scripts: Scripts,
}

struct FileService {
    registry: Arc<LocalRegistry>,
    definition: ServiceDefinition,
    token: Option<Secret>,
    /// The service and its sidecar, as they should be.
    instances: Vec<Instance>,
}

impl Registered {
    pub(crate) fn union(&self, other: &Self) -> Self {
        Self {
            services: &self.services | &other.services,
            checks: &self.checks | &other.checks,
        }
    }

    pub(crate) fn has_service_id(&self, id: &str) -> bool {
        self.services.iter().any(|(.., other)| other == id)
    }

    fn has_service(&self, key: &InstanceKey) -> bool {
        self.services.contains(&service_id(key))
    }
}

impl FileRegistrations {
    /// Expands `definitions`, and fails if the node would refuse any of them. Changes nothing.
    pub(crate) fn plan(
        registries: &LocalRegistries,
        default_partition: &Partition,
        definitions: &Definitions,
        previous: Registered,
    ) -> Result<Self> {
        let mut plan = Self {
            previous,
            ..Self::default()
        };
        for definition in &definitions.services {
            let token = definition
                .token()
                .or(definitions.registration_token.as_ref());
            let located = definition.clone().with_default_partition(default_partition);
            plan.add_service(registries, located, token.cloned())
                .context(format_args!("the service {}", Quoted(definition.id())))?;
        }
        ensure!(
            definitions.node_checks.len() < MAX_NODE_CHECKS,
            TooLarge,
            "a node may have at most {} checks that belong to no service",
            MAX_NODE_CHECKS - 1
        );
        for definition in &definitions.node_checks {
            let registry = registries.get_or_start(default_partition)?;
            let check = definition.to_check(&definition.name, "")?;
            plan.add_check(&registry, &check, None)?;
            plan.node_checks.push((registry, check));
        }
        Ok(plan)
    }

    pub(crate) fn wanted(&self) -> &Registered {
        &self.wanted
    }

    /// Lets the script checks run the commands from the files.
    pub(crate) fn publish_scripts(&self, registries: &LocalRegistries) {
        registries.scripts.publish(Some(self.scripts.clone()));
    }

    /// Makes the node match the files. A service loses its old checks only once it has its new ones,
    /// so that it is not passing in between.
    pub(crate) async fn apply(self, registries: &LocalRegistries) -> Result<()> {
        for (partition, namespace, id) in self.previous.services.difference(&self.wanted.services) {
            let registry = registries.get_or_start(partition)?;
            registry.deregister(FILES, namespace, id).await?;
        }
        for (partition, id) in &self.moved_checks {
            let registry = registries.get_or_start(partition)?;
            registry.deregister_check(FILES, id).await?;
        }
        // The ports that the files give are taken first, so that no assigned port is one of them.
        let (assigned, given): (Vec<_>, Vec<_>) = self
            .services
            .iter()
            .partition(|service| service.definition.needs_sidecar_port());
        for service in given.into_iter().chain(assigned) {
            service.register().await?;
        }
        for (registry, check) in &self.node_checks {
            if let Some(definition) = check.definition.as_deref()
                && !registry.has_check(check)
            {
                let namespace = Namespace::default();
                registry
                    .register_check(FILES, &namespace, definition)
                    .await?;
            }
        }
        for (partition, id) in self.previous.checks.difference(&self.wanted.checks) {
            let registry = registries.get_or_start(partition)?;
            registry.deregister_check(FILES, id).await?;
        }
        Ok(())
    }

    fn add_service(
        &mut self,
        registries: &LocalRegistries,
        definition: ServiceDefinition,
        token: Option<Secret>,
    ) -> Result<()> {
        check_service_id(definition.id())?;
        let registry = registries.get_or_start(definition.partition())?;
        let sidecar_key = registry.sidecar_key(definition.namespace(), definition.id());
        let old_sidecar = registry
            .own_node()
            .instance(&sidecar_key.namespace, &sidecar_key.id);
        let (service, sidecar) = definition.instances(&registry.node, || {
            registry.sidecar_port(old_sidecar.as_deref())
        })?;
        if let Some(sidecar) = sidecar
            .as_ref()
            .filter(|_| !definition.needs_sidecar_port())
        {
            self.check_given_port(sidecar)?;
        }
        let instances: Vec<_> = [service].into_iter().chain(sidecar).collect();
        for instance in &instances {
            let key = instance.key();
            let is_new = self.wanted.services.insert(service_id(&key));
            ensure!(is_new, Conflict, "the ID {} is used twice", Quoted(&key.id));
            for check in &instance.checks {
                self.add_check(&registry, check, Some(&key))?;
            }
            self.check_letter_case(instance)?;
            let catalog = &registry.catalog;
            catalog
                .replica
                .dry_run(|writer| catalog.put_instance(writer, instance))?;
        }
        self.services.push(FileService {
            registry,
            definition,
            token,
            instances,
        });
        Ok(())
    }

    /// Fails if the files give an earlier sidecar the address and the port of `sidecar`. The check of
    /// the sidecar that cannot listen would pass, and its callers would reach the other.
    fn check_given_port(&self, sidecar: &Instance) -> Result<()> {
        let given = self
            .services
            .iter()
            .filter(|service| !service.definition.needs_sidecar_port());
        for other in given.filter_map(|service| service.instances.get(1)) {
            ensure!(
                !share_a_port(sidecar, other),
                Conflict,
                "its sidecar has the port {}, as {} does; give it another port, or none",
                other.service.port,
                Quoted(&other.service.id)
            );
        }
        Ok(())
    }

    /// Fails if an earlier service in the files spells the name of `instance` in another letter
    /// case. The catalog would refuse the second of them.
    fn check_letter_case(&self, instance: &Instance) -> Result<()> {
        let key = instance.service.key();
        let earlier = self.services.iter().flat_map(|service| &service.instances);
        for other in earlier.map(|other| &other.service) {
            let is_misspelt = other.name != key.name
                && other.name.as_str().eq_ignore_ascii_case(key.name.as_str())
                && other.key().lowercased() == key.lowercased();
            ensure!(
                !is_misspelt,
                Conflict,
                "its name differs from {} only in letter case",
                other.name
            );
        }
        Ok(())
    }

    fn add_check(
        &mut self,
        registry: &LocalRegistry,
        check: &Check,
        owner: Option<&InstanceKey>,
    ) -> Result<()> {
        registry.validate_check(check)?;
        let id = (registry.partition.clone(), check.id.clone());
        let is_new = self.wanted.checks.insert(id.clone());
        ensure!(
            is_new,
            Conflict,
            "the check ID {} is used twice",
            Quoted(&check.id)
        );
        if let Ok((_, current_owner)) = registry.find_check(&check.id)
            && current_owner.as_ref() != owner
        {
            let is_from_files = self.previous.checks.contains(&id)
                || current_owner.is_some_and(|key| self.previous.has_service(&key));
            ensure!(
                is_from_files,
                Conflict,
                "the check ID {} belongs to a registration that did not come from these files; give \
                 the check another ID",
                Quoted(&check.id)
            );
            self.moved_checks.push(id.clone());
        }
        if let Some(command) = check
            .definition
            .as_deref()
            .and_then(CheckDefinition::command)
        {
            self.scripts.insert(id, command);
        }
        Ok(())
    }
}

impl FileService {
    async fn register(&self) -> Result<()> {
        let Self {
            registry,
            definition,
            token,
            instances,
        } = self;
        let is_current = |wanted: &Instance| {
            let service = &wanted.service;
            let stored = registry
                .own_node()
                .instance(&service.namespace, &service.id);
            stored.is_some_and(|stored| stored.service == *service)
                && wanted.checks.iter().all(|check| registry.has_check(check))
        };
        let sidecar = instances.get(1).filter(|_| definition.needs_sidecar_port());
        let has_lost_port = sidecar.is_some_and(|sidecar| {
            registry.sidecar_port(Some(sidecar)).ok() != Some(sidecar.service.port)
        });
        if has_lost_port || !instances.iter().all(is_current) {
            // The checks that were added through the API stay.
            let replace_checks = false;
            return registry
                .register(FILES, token.as_ref(), definition, replace_checks)
                .await;
        }
        let namespace = definition.namespace();
        let id = definition.id();
        registry
            .write(FILES, |writer| {
                registry.store_service_token(writer, namespace, id, token.as_ref())
            })
            .await
    }
}

impl LocalRegistry {
    /// Returns whether the node has `check` with the same definition. The two are compared in their
    /// stored form, which leaves out a script's command.
    fn has_check(&self, check: &Check) -> bool {
        let stored_form = |check: &Check| serde_json::to_value(&check.definition).ok();
        self.find_check(&check.id)
            .is_ok_and(|(stored, _)| stored_form(&stored) == stored_form(check))
    }
}

fn service_id(key: &InstanceKey) -> (Partition, Namespace, String) {
    (
        key.scope.partition.clone(),
        key.namespace.clone(),
        key.id.clone(),
    )
}
