//! Reports of traffic, and the graph that is made of them.

use std::{
    collections::{BTreeSet, btree_map::Entry},
    time::Duration,
};

use super::ServerApi;
use crate::{
    cluster::traffic::store::RETENTION,
    model::{
        ConfigKey, ConfigKind, Period, Scope, ServiceKey,
        traffic::edge::{Edge, Observer},
    },
    runtime::error::{Quoted, Result, each, ensure, error},
    server::{
        node::{
            api::{
                reply::{Reply, done, json, turned_away},
                request::{Params, RawBody},
            },
            auth::rules::{Level, Resource},
            registry::OWN_SERVICE,
        },
        ui::{graph::Graph, graph_input::GraphInput, layout::Boxes},
    },
};

const USUAL_WINDOW: Duration = Duration::from_secs(60);

pub(super) async fn report(api: ServerApi, content: RawBody) -> Reply {
    // The other servers would not hear of it.
    if let Some(cut_off) = &*api.catalog.replica.cut_off().get() {
        return Ok(turned_away(cut_off.error.clone()));
    }
    api.server.cluster.ledger.record(edges(&content)?, true);
    done(Ok(()))
}

pub(super) fn edges(RawBody(body): &RawBody) -> Result<Vec<Edge>> {
    let edges: Vec<Edge> = serde_json::from_slice(body).map_err(|cause| {
        error!(
            Invalid,
            "the body is not a list of edges: {}",
            Quoted(&cause.to_string())
        )
    })?;
    let check = |Edge {
                     observer,
                     source,
                     destination,
                     ..
                 }: &Edge| {
        let is_ours = match observer {
            Observer::Source => source.peer.is_none(),
            Observer::Destination => destination.peer.is_none(),
            Observer::Gateway => source.peer.is_none() || destination.peer.is_none(),
        };
        ensure!(is_ours, Invalid.at("Observer"), "is not in this cluster");
        // Peerings belong to a partition, and only calls within this cluster leave one.
        let is_across = source.peer.is_some() || destination.peer.is_some();
        ensure!(
            !is_across || source.partition == destination.partition,
            Invalid,
            "the ends' partitions differ"
        );
        Ok(())
    };
    each("", &edges, check).map(|_| edges)
}

pub(super) async fn graph(api: ServerApi, params: Params) -> Reply {
    let window = params
        .parsed::<Period>("window")?
        .map_or(USUAL_WINDOW, Duration::from);
    let wanted = params
        .all("layout")
        .next()
        .map(str::parse::<Boxes>)
        .transpose()
        .map_err(|it| it.at("layout"))?;
    if window.is_zero() || window > RETENTION {
        return Err(error!(Invalid, "must be more than 0 and at most 1h")
            .at("window")
            .into());
    }
    let mut graph = Graph::new(survey(&api, window).await?);
    if let Some(boxes) = wanted {
        graph.layout = Some(api.server.layouts.of(&graph, boxes).await?);
    }
    json(&graph)
}

/// All that the token may see, and nothing else.
async fn survey(api: &ServerApi, window: Duration) -> Result<GraphInput> {
    let home = api.partition();
    let rights = &api.rights;
    let (edges, time) = api.server.cluster.ledger.window(window, |ends| {
        ends.iter().any(|end| end.partition == *home)
            && ends.iter().all(|end| rights.see_service(end))
    });
    let peerings = api.mesh.peerings().list().await?.get();
    let mut listed = BTreeSet::new();
    for peer in peerings
        .iter()
        .map(|peering| Some(peering.name.clone()))
        .chain([None])
    {
        let all = api
            .mesh
            .catalog_part()
            .services(Scope::new(home.clone(), peer))
            .await?
            .get();
        let is_shown = |it: &&ServiceKey| {
            rights.see_service(it) && (it.peer.is_some() || it.name != OWN_SERVICE)
        };
        listed.extend(all.iter().filter(is_shown).cloned());
    }
    let sees_peerings = rights.allow(Level::Read, Resource::Peering.of(home));
    let mut survey = GraphInput::new(&api.mesh, (edges, time), listed);
    survey
        .peerings
        .extend(peerings.iter().filter(|_| sees_peerings).cloned());
    for (service, instances) in &mut survey.services {
        let mut all = api
            .mesh
            .catalog_part()
            .instances(service.clone())
            .await?
            .get()
            .to_vec();
        all.retain(|instance| rights.see_instance(instance));
        *instances = all;
    }
    for (_, destination) in survey
        .traffic
        .keys()
        .filter(|(_, destination)| destination.peer.is_none())
    {
        let may_read = rights.see_entry(&ConfigKey::for_service(
            ConfigKind::ServiceIntentions,
            destination,
        ));
        if let (Entry::Vacant(place), true) = (survey.policies.entry(destination.clone()), may_read)
        {
            place.insert(
                api.mesh
                    .intentions_part()
                    .policy(destination.clone())
                    .await?
                    .get(),
            );
        }
    }
    Ok(survey)
}
