//! The topic `Catalog`, from which an agent keeps its copy of a whole partition.

use std::{sync::Arc, time::Duration};

use futures_util::future::select_all;
use tokio::time::Instant;

use crate::{
    cluster::{catalog::table::PartitionCatalog, peering::state::import_table::PartitionImports},
    feed::items::{instance_key, node_key},
    model::{Instance, Node, Partition, Scope},
    runtime::{
        backoff::Backoff,
        error::Result,
        lifecycle::Lifecycle,
        persistent_map::differing_ranges,
        watch::{Publisher, Watch},
    },
    server::{
        control::{api::ServerApi, inventory::Inventories},
        node::api::feed::{
            content::{Content, SharedItem, Subject},
            hub::Origin,
        },
    },
};

/// A host program's catalog can only be listed whole. After each listing, the server waits this many
/// times as long as the listing took.
const LISTING_PAUSE_FACTOR: u32 = 10;
const MIN_LISTING_PAUSE: Duration = Duration::from_millis(10);
const MAX_LISTING_PAUSE: Duration = Duration::from_secs(5);

pub(super) async fn open(api: &ServerApi) -> Result<Origin<Content>> {
    match &api.server.inventories {
        Some(inventories) => from_inventories(api.clone(), inventories.clone()).await,
        None => Ok(from_tables(api)),
    }
}

/// Follows the store's tables, at a cost that follows each change.
fn from_tables(api: &ServerApi) -> Origin<Content> {
    let partition = api.partition().clone();
    let local = api.catalog.table.watch_partition(&partition);
    let imports = api
        .server
        .cluster
        .stored
        .imports
        .watch_partition(&partition);
    let both = Watch::derive_always((local, imports), |both| both);
    let mut content = Content::default();
    let mut previous = Arc::<(Arc<PartitionCatalog>, Arc<PartitionImports>)>::default();
    Origin::new(both, move |both| {
        let (local, imports) = &**both;
        let (old_local, old_imports) = &*previous;
        for change in local.nodes.changes_since(&old_local.nodes) {
            if let Some(old) = change.old {
                content.remove(&node_key(&old.name));
            }
            if let Some((key, item)) = change.new.map(|node| node_item(&partition, node)) {
                content.insert(key, item);
            }
        }
        for change in local.instances.changes_since(&old_local.instances) {
            replace_instances(&mut content, change.old, change.new);
        }
        for change in imports.changes_since(old_imports) {
            let [old, new] = [change.old, change.new].map(|it| it.map_or(&[][..], |it| &it[..]));
            let (removed, added) = differing_ranges(old, new);
            replace_instances(&mut content, &old[removed], &new[added]);
        }
        previous = both.clone();
        Ok(content.clone())
    })
}

fn replace_instances<'a>(
    content: &mut Content,
    old: impl IntoIterator<Item = &'a Arc<Instance>>,
    new: impl IntoIterator<Item = &'a Arc<Instance>>,
) {
    for instance in old {
        content.remove(&instance_key(instance));
    }
    for (key, item) in new.into_iter().map(SharedItem::instance) {
        content.insert(key, item);
    }
}

fn node_item(partition: &Partition, node: &Arc<Node>) -> (Arc<str>, SharedItem) {
    let item = Subject::Node(partition.clone(), node.clone());
    (node_key(&node.name), item.into())
}

/// Lists a catalog that the host program has replaced or wrapped, again after each change.
async fn from_inventories(
    api: ServerApi,
    inventories: Arc<Inventories>,
) -> Result<Origin<Content>> {
    let (content, mut changes) = list(&api, &inventories).await?;
    let publisher = Publisher::new(content);
    let (lifecycle, stop_on_drop) = Lifecycle::new(Some(&api.lifecycle));
    let watch = publisher.watch().attach(stop_on_drop);
    lifecycle.spawn(async move {
        let mut backoff = Backoff::NEARBY;
        loop {
            select_all(changes.iter_mut().map(|watch| Box::pin(watch.changed()))).await;
            let started_at = Instant::now();
            changes = loop {
                match list(&api, &inventories).await {
                    Ok((content, changes)) => {
                        publisher.publish(content);
                        break changes;
                    }
                    Err(_) => backoff.wait().await,
                }
            };
            backoff.reset();
            let pause = started_at.elapsed() * LISTING_PAUSE_FACTOR;
            tokio::time::sleep(pause.clamp(MIN_LISTING_PAUSE, MAX_LISTING_PAUSE)).await;
        }
    });
    Ok(Origin::new(watch, |content| Ok(Content::clone(content))))
}

/// Returns the partition's items, and the watches that change when the items may have changed.
async fn list(api: &ServerApi, inventories: &Inventories) -> Result<(Content, Vec<Watch<()>>)> {
    let partition = api.partition();
    let peerings = api.mesh.peerings().list().await?;
    let peers = peerings.map(|all| Vec::from_iter(all.iter().map(|peering| peering.name.clone())));
    let mut changes = vec![Watch::derive_always(peers.clone(), drop)];
    let peers = Vec::clone(&peers.get()).into_iter().map(Some);
    let mut content = Content::default();
    for peer in [None].into_iter().chain(peers) {
        let is_local = peer.is_none();
        let inventory = inventories.get(Scope::new(partition.clone(), peer)).await?;
        let version = inventory.watch_version().attach(inventory.clone());
        changes.push(Watch::derive_always(version, drop));
        replace_instances(&mut content, [], &inventory.instances());
        if is_local {
            for view in inventory.nodes_by_name().values() {
                let (key, item) = node_item(partition, &view.node);
                content.insert(key, item);
            }
        }
    }
    Ok((content, changes))
}
