//! The handlers that receive traffic reports from proxies, and return the service graph that is
//! built from those reports.

use std::{
    collections::{BTreeSet, btree_map::Entry},
    time::Duration,
};

use super::{
    ServerApi,
    token_view::{require_all_instances, require_all_sidecars},
};
use crate::{
    cluster::traffic::store::RETENTION,
    model::{
        ConfigKey, ConfigKind, Partition, Period, Scope, ServiceKey,
        instance::Instances,
        traffic::edge::{Edge, Observer},
    },
    runtime::error::{Quoted, Result, ensure, error, try_map_items},
    server::{
        node::{
            api::{
                reply::{Reply, empty_response, json, retryable_error},
                request::{Params, RawBody},
            },
            auth::rules::{Level, Resource},
            registry::SERVER_SERVICE,
        },
        ui::{
            graph::Graph,
            graph_input::{GraphInput, VisibleInstances},
            layout::BoxKinds,
        },
    },
};

/// The period of traffic that the graph covers if the request has no `?window`.
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);

/// Adds the edges in a traffic report to this server's traffic figures.
pub(super) async fn report(api: ServerApi, body: RawBody) -> Reply {
    // A server that is cut off from the store cannot share the report, so send the client to
    // another server.
    if let Some(cut_off) = &*api.catalog.replica.cut_off().get() {
        return Ok(retryable_error(cut_off.error.clone()));
    }
    api.server
        .cluster
        .traffic
        .record_from_proxy(parse_edges(&body)?);
    empty_response(Ok(()))
}

/// Parses a traffic report, and checks that each edge could have been observed in this cluster.
pub(super) fn parse_edges(RawBody(body): &RawBody) -> Result<Vec<Edge>> {
    let edges: Vec<Edge> = serde_json::from_slice(body).map_err(|cause| {
        error!(
            Invalid,
            "the body is not a list of edges: {}",
            Quoted(&cause.to_string())
        )
    })?;
    let validate = |edge: &Edge| {
        let Edge {
            observer,
            source,
            destination,
            ..
        } = edge;
        let is_observer_local = match observer {
            Observer::Source => source.peer.is_none(),
            Observer::Destination => destination.peer.is_none(),
            Observer::Gateway => source.peer.is_none() || destination.peer.is_none(),
        };
        ensure!(
            is_observer_local,
            Invalid.at("Observer"),
            "is not in this cluster"
        );
        // A peering belongs to one partition, so only traffic within this cluster can cross
        // partitions.
        let crosses_peering = source.peer.is_some() || destination.peer.is_some();
        ensure!(
            !crosses_peering || source.partition == destination.partition,
            Invalid,
            "the source and destination of an edge to or from a peer must be in the same partition"
        );
        Ok(())
    };
    try_map_items("", &edges, validate).map(|_| edges)
}

/// Returns the service graph with the traffic of the last `?window`. With `?layout`, which lists
/// the kinds of box to draw, the response also has the positions of the graph's items.
pub(super) async fn graph(api: ServerApi, params: Params) -> Reply {
    let window = params
        .parsed::<Period>("window")?
        .map_or(DEFAULT_WINDOW, Duration::from);
    let layout_boxes = params
        .all("layout")
        .next()
        .map(str::parse::<BoxKinds>)
        .transpose()
        .map_err(|error| error.at("layout"))?;
    if window.is_zero() || window > RETENTION {
        return Err(error!(Invalid, "must be more than 0 and at most 1h")
            .at("window")
            .into());
    }
    let mut graph = Graph::new(graph_input(&api, window).await?);
    if let Some(boxes) = layout_boxes {
        graph.layout = Some(api.server.layouts.get_or_compute(&graph, boxes).await?);
    }
    json(&graph)
}

/// Collects the traffic, services, peerings and intentions for the graph. Includes only what the
/// token may see.
async fn graph_input(api: &ServerApi, window: Duration) -> Result<GraphInput> {
    let local_partition = api.partition();
    let authorizer = &api.authorizer;
    let (edges, covered_period) = api.server.cluster.traffic.window(window, |ends| {
        ends.iter().any(|end| end.partition == *local_partition)
            && ends.iter().all(|end| authorizer.can_see_service(end))
    });
    let peerings = api.mesh.peerings().list().await?.get();
    let mut services = BTreeSet::new();
    let peers = peerings.iter().map(|peering| Some(peering.name.clone()));
    for peer in peers.chain([None]) {
        let registered = api
            .mesh
            .catalog_part()
            .services(Scope::new(local_partition.clone(), peer))
            .await?
            .get();
        let is_shown = |service: &&ServiceKey| {
            authorizer.can_see_service(service)
                && (service.peer.is_some() || service.name != SERVER_SERVICE)
        };
        services.extend(registered.iter().filter(is_shown).cloned());
    }
    let may_read_peerings =
        authorizer.allows(Level::Read, Resource::Peering.in_partition(local_partition));
    let mut input = GraphInput::new(&api.mesh, edges, covered_period, services);
    input.peerings = may_read_peerings.then(|| peerings.to_vec());
    for (service, visible) in &mut input.services {
        *visible = visible_instances(api, service).await?;
    }
    // To a token that may read only some services, a partition that is in use can look empty.
    let sees_all_services =
        authorizer.allows(Level::Read, Resource::Service.in_partition(local_partition));
    let is_empty = input.services.is_empty() && input.peerings.as_ref().is_none_or(Vec::is_empty);
    if sees_all_services && is_empty {
        let in_use = partitions_in_use(api).await?;
        input.other_partitions = (!in_use.contains(local_partition)).then_some(in_use);
    }
    let edges_to_local_services = input
        .traffic
        .keys()
        .filter(|(_, destination)| destination.peer.is_none());
    for (_, destination) in edges_to_local_services {
        let may_read = authorizer.can_see_config_entry(&ConfigKey::for_service(
            ConfigKind::ServiceIntentions,
            destination,
        ));
        if may_read && let Entry::Vacant(entry) = input.policies.entry(destination.clone()) {
            entry.insert(
                api.mesh
                    .intentions_part()
                    .policy(destination.clone())
                    .await?
                    .get(),
            );
        }
    }
    Ok(input)
}

/// Returns the instances and sidecars of `service` that the token may see.
async fn visible_instances(api: &ServerApi, service: &ServiceKey) -> Result<VisibleInstances> {
    let catalog = api.mesh.catalog_part();
    let authorizer = &api.authorizer;
    let visible = |all: &Instances| -> Instances {
        let visible = all.iter().filter(|it| authorizer.can_see_instance(it));
        visible.cloned().collect()
    };
    let instances = visible(&catalog.instances(service.clone()).await?.get());
    let mut sees_all = require_all_instances(authorizer, service);
    let mut sidecars = Instances::new();
    if service.peer.is_none() {
        sidecars = visible(&catalog.mesh_instances(service.clone()).await?.get());
        sidecars.retain(|instance| instance.service.proxy.is_some());
        sees_all = sees_all.and_then(|()| require_all_sidecars(authorizer, service));
    }
    Ok(VisibleInstances {
        instances,
        sidecars,
        missing_permission: sees_all.err(),
    })
}

/// Returns the default partition, and the partitions with config entries or services in the mesh
/// that the token may know of.
async fn partitions_in_use(api: &ServerApi) -> Result<BTreeSet<Partition>> {
    let mut partitions = BTreeSet::from([Partition::default()]);
    if let Some(configured) = api.mesh.config_part().partitions().await? {
        let configured = configured.get();
        let visible = configured
            .iter()
            .filter(|it| api.authorizer.can_see_partition(it));
        partitions.extend(visible.cloned());
    }
    let services = api.catalog.table.mesh_services().into_iter();
    let visible = services.filter(|service| api.authorizer.can_see_service(service));
    partitions.extend(visible.map(|service| service.partition));
    Ok(partitions)
}
