//! Gathers the config entries and catalog state from which a [`Plan`] is computed.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use super::{Mesh, lint};
use crate::{
    model::{ConfigEntry, ConfigKind, Partition, Scope, config::change::ConfigChange},
    policy::{
        config_snapshot::ConfigSnapshot,
        plan::{Plan, PlanInputs},
        validation,
    },
    runtime::error::Result,
};

/// Validates `changes` against the current entries, and returns their effects.
pub(super) async fn plan(mesh: &Mesh, changes: &[ConfigChange]) -> Result<Plan> {
    let changed_partitions: BTreeSet<_> = changes
        .iter()
        .map(|change| change.key.partition.clone())
        .collect();
    let mut to_visit: Vec<_> = changes
        .iter()
        .filter_map(|change| change.entry.as_ref())
        .flat_map(partitions_referenced_by)
        .collect();
    to_visit.extend(
        changed_partitions
            .iter()
            .cloned()
            .chain([mesh.partition.clone()]),
    );
    // A discovery chain in any partition can refer to the changed partitions. A real write
    // validates all those chains, so read every partition if the backend can list the partitions.
    if let Some(partitions) = mesh.parts.config.partitions().await? {
        to_visit.extend_from_slice(&partitions.get());
    }
    let mut entries = Vec::new();
    let mut visited = BTreeSet::new();
    while let Some(partition) = to_visit.pop() {
        if visited.insert(partition.clone()) {
            let lists =
                ConfigKind::ALL.map(|kind| mesh.parts.config.entries(kind, partition.clone()));
            let partition_entries: Vec<_> = try_join_all(lists)
                .await?
                .iter()
                .flat_map(|list| Vec::clone(&list.get()))
                .collect();
            to_visit.extend(partition_entries.iter().flat_map(partitions_referenced_by));
            entries.extend(partition_entries);
        }
    }
    let current: ConfigSnapshot = entries.into_iter().collect();
    validation::check_changes(&current, changes)?;
    let inputs = try_join_all(
        changed_partitions
            .into_iter()
            .map(|partition| read_plan_inputs(mesh, partition)),
    )
    .await?;
    let written: Vec<_> = changes
        .iter()
        .filter_map(|change| change.entry.clone())
        .collect();
    Ok(Plan::new(
        &current,
        changes,
        &inputs,
        lint::warnings(mesh, &written).await,
    ))
}

/// Reads what a plan needs to know about `partition`, apart from its config entries.
async fn read_plan_inputs(mesh: &Mesh, partition: Partition) -> Result<PlanInputs> {
    let parts = &mesh.parts;
    let scope = Scope::new(partition.clone(), None);
    // The default action is the same for every service, so any name will do to look it up.
    let any_service = scope.service(Default::default(), "consul".parse()?);
    Ok(PlanInputs {
        services: parts.catalog.services(scope).await?.get(),
        gateways: parts.catalog.gateways(partition.clone()).await?.get(),
        default_action: parts
            .intentions
            .policy(any_service)
            .await?
            .get()
            .default_action(),
        peerings: parts.peerings.list(partition.clone()).await?.get(),
        partition,
    })
}

/// Returns the partitions whose entries a discovery chain may read because of `entry`.
fn partitions_referenced_by(entry: &ConfigEntry) -> Vec<Partition> {
    let from_resolver = entry
        .as_resolver()
        .into_iter()
        .flat_map(|resolver| resolver.references())
        .map(|reference| reference.partition);
    let from_routes = entry
        .as_router()
        .into_iter()
        .flat_map(|router| &router.routes)
        .map(|route| route.destination.partition.clone());
    let from_splits = entry
        .as_splitter()
        .into_iter()
        .flat_map(|splitter| &splitter.splits)
        .map(|split| split.partition.clone());
    let members = entry
        .as_group()
        .into_iter()
        .flat_map(|group| group.members(&entry.key().partition));
    from_resolver
        .chain(from_routes)
        .chain(from_splits)
        .flatten()
        .chain(members.map(|member| member.partition))
        .collect()
}
