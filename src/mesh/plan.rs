//! Reads what a [`Plan`] is worked out from.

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

pub(super) async fn plan(mesh: &Mesh, changes: &[ConfigChange]) -> Result<Plan> {
    let changed: BTreeSet<_> = changes
        .iter()
        .map(|change| change.key.partition.clone())
        .collect();
    let mut due: Vec<_> = changes
        .iter()
        .filter_map(|change| change.entry.as_ref())
        .flat_map(partitions_named_by)
        .collect();
    due.extend(changed.iter().cloned().chain([mesh.partition.clone()]));
    // Any partition's chains can lead into the changed ones, and a write checks them all.
    due.extend(
        mesh.parts
            .config
            .partitions()
            .await?
            .iter()
            .flat_map(|listed| Vec::clone(&listed.get())),
    );
    let (mut entries, mut seen) = (Vec::new(), BTreeSet::new());
    while let Some(partition) = due.pop() {
        if seen.insert(partition.clone()) {
            let lists =
                ConfigKind::ALL.map(|kind| mesh.parts.config.entries(kind, partition.clone()));
            let found: Vec<_> = try_join_all(lists)
                .await?
                .iter()
                .flat_map(|list| Vec::clone(&list.get()))
                .collect();
            due.extend(found.iter().flat_map(partitions_named_by));
            entries.extend(found);
        }
    }
    let current: ConfigSnapshot = entries.into_iter().collect();
    validation::check_changes(&current, changes)?;
    let surroundings = try_join_all(
        changed
            .into_iter()
            .map(|partition| surroundings(mesh, partition)),
    )
    .await?;
    let written: Vec<_> = changes
        .iter()
        .filter_map(|change| change.entry.clone())
        .collect();
    Ok(Plan::new(
        &current,
        changes,
        &surroundings,
        lint::warnings(mesh, &written).await,
    ))
}

async fn surroundings(mesh: &Mesh, partition: Partition) -> Result<PlanInputs> {
    let (parts, scope) = (&mesh.parts, Scope::new(partition.clone(), None));
    let anything = scope.service(Default::default(), "consul".parse()?);
    Ok(PlanInputs {
        services: parts.catalog.services(scope).await?.get(),
        gateways: parts.catalog.gateways(partition.clone()).await?.get(),
        default: parts
            .intentions
            .policy(anything)
            .await?
            .get()
            .default_action(),
        peerings: parts.peerings.list(partition.clone()).await?.get(),
        partition,
    })
}

/// Those whose entries a chain through `entry` can read.
fn partitions_named_by(entry: &ConfigEntry) -> Vec<Partition> {
    let resolved = entry
        .as_resolver()
        .into_iter()
        .flat_map(|it| it.references())
        .map(|it| it.partition);
    let routed = entry
        .as_router()
        .into_iter()
        .flat_map(|it| &it.routes)
        .map(|it| it.destination.partition.clone());
    let split = entry
        .as_splitter()
        .into_iter()
        .flat_map(|it| &it.splits)
        .map(|it| it.partition.clone());
    let members = entry
        .as_group()
        .into_iter()
        .flat_map(|it| it.members(&entry.key().partition));
    resolved
        .chain(routed)
        .chain(split)
        .flatten()
        .chain(members.map(|member| member.partition))
        .collect()
}
