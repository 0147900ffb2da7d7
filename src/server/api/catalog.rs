//! Reading `/v1/catalog` and `/v1/health`.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    sync::Arc,
};

use axum::extract::Path;
use serde_json::json;

use super::{
    Api,
    render::{CatalogItem, CheckItem, HealthItem},
    reply::{Answer, Reply},
    request::Params,
};
use crate::{
    base::error::{Quoted, Result, error},
    catalog::{Instances, NodeView},
    model::{Health, Instance, Node, ServiceKey},
    remote::json::ServiceListing,
};

/// What `?tag`, `?node-meta` and `?passing` leave.
struct Selection {
    tags: Vec<String>,
    node_meta: Vec<(String, String)>,
    passing: bool,
}

impl Selection {
    fn of(params: &Params) -> Result<Self> {
        let pair = |text: &str| {
            text.split_once(':')
                .map_or((text.into(), String::new()), |(key, value)| (key.into(), value.into()))
        };
        let tags = params.all("tag").filter(|tag| !tag.is_empty()).map(Into::into).collect();
        Ok(Self {
            tags,
            node_meta: params.all("node-meta").map(pair).collect(),
            passing: params.boolean("passing")?,
        })
    }

    fn has_node(&self, node: &Node) -> bool {
        self.node_meta.iter().all(|(key, value)| node.meta.get(key) == Some(value))
    }

    fn apply<'a>(&'a self, instances: &'a Instances) -> impl Iterator<Item = &'a Instance> {
        instances.iter().map(Arc::as_ref).filter(|instance| {
            self.tags.iter().all(|tag| instance.service.has_tag(tag))
                && self.has_node(&instance.node)
                && (!self.passing || instance.health() == Health::Passing)
        })
    }
}

async fn instances(
    api: &Api,
    params: &Params,
    name: &str,
    mesh: bool,
    render: fn(Vec<&Instance>) -> Answer,
) -> Reply {
    let (service, selection, catalog) =
        (params.service(name)?, Selection::of(params)?, &api.mesh.parts.catalog);
    let open =
        async { if mesh { catalog.mesh_instances(service) } else { catalog.instances(service) }.await };
    api.block(params, open, move |all| render(selection.apply(all).collect())).await
}

fn flat(instances: Vec<&Instance>) -> Answer {
    Answer::list(instances.into_iter().map(CatalogItem::new))
}

fn with_checks(instances: Vec<&Instance>) -> Answer {
    Answer::list(instances.into_iter().map(HealthItem::new))
}

fn own_checks(instances: Vec<&Instance>) -> Answer {
    Answer::list(instances.into_iter().flat_map(|Instance { node, service, checks }| {
        checks
            .iter()
            .filter(|check| !check.service_id.is_empty())
            .map(move |check| CheckItem::new(node, check, Some(service)))
    }))
}

macro_rules! by_service {
    ($($handler:ident: mesh = $mesh:literal, $render:ident;)+) => {$(
        pub(super) async fn $handler(api: Api, Path(name): Path<String>, params: Params) -> Reply {
            instances(&api, &params, &name, $mesh, $render).await
        }
    )+};
}

by_service! {
    service: mesh = false, flat;
    connect: mesh = true, flat;
    service_health: mesh = false, with_checks;
    connect_health: mesh = true, with_checks;
    service_checks: mesh = false, own_checks;
}

/// Answers from all the nodes that the parameters select.
async fn everywhere(
    api: &Api,
    params: &Params,
    render: impl Fn(&[NodeView]) -> Answer + Send + Sync + 'static,
) -> Reply {
    let (table, selection, partition) =
        (api.catalog.table.clone(), Selection::of(params)?, api.partition().clone());
    api.block(params, ready(Ok(table.watch_everything())), move |_| {
        let mut nodes = table.nodes(&partition);
        nodes.retain(|view| selection.has_node(&view.node));
        render(&nodes)
    })
    .await
}

pub(super) async fn nodes(api: Api, params: Params) -> Reply {
    everywhere(&api, &params, |nodes| Answer::list(nodes.iter().map(|view| &view.node))).await
}

pub(super) async fn checks_in_state(api: Api, Path(state): Path<String>, params: Params) -> Reply {
    let wanted = [Health::Passing, Health::Warning, Health::Critical]
        .into_iter()
        .find(|health| health.to_string() == state);
    if wanted.is_none() && state != "any" {
        return Err(error!(Invalid, "{} is not any, passing, warning or critical", Quoted(&state)).into());
    }
    everywhere(&api, &params, move |nodes| {
        Answer::list(
            nodes
                .iter()
                .flat_map(CheckItem::all_on)
                .filter(|check| wanted.is_none_or(|wanted| check.status == wanted)),
        )
    })
    .await
}

/// Each name with the tags of all its instances.
pub(super) async fn services(api: Api, params: Params) -> Reply {
    let (scope, namespace) = (params.scope()?, params.namespace()?);
    let by_name = move |instances: Vec<&Arc<Instance>>| {
        let mut tags = BTreeMap::<_, BTreeSet<_>>::new();
        for instance in instances.into_iter().filter(|instance| instance.service.namespace == namespace) {
            tags.entry(&instance.service.name).or_default().extend(&instance.service.tags);
        }
        Answer::json(&tags)
    };
    if scope.peer.is_none() {
        return everywhere(&api, &params, move |nodes| {
            by_name(nodes.iter().flat_map(|view| &view.instances).collect())
        })
        .await;
    }
    let selection = Selection::of(&params)?;
    let open = async { Ok(api.imports.watch_all(scope)) };
    api.block(&params, open, move |all: &Instances| {
        by_name(all.iter().filter(|instance| selection.has_node(&instance.node)).collect())
    })
    .await
}

/// The ordinary services of every namespace.
pub(super) async fn ordinary_services(api: Api, params: Params) -> Reply {
    let listing =
        |key: &ServiceKey| ServiceListing { namespace: key.namespace.clone(), name: key.name.clone() };
    api.block(&params, api.mesh.parts.catalog.services(params.scope()?), move |keys| {
        Answer::list(keys.iter().map(listing))
    })
    .await
}

pub(super) async fn node(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let namespace = params.namespace()?;
    on_node(&api, &params, &name, move |view| {
        Answer::json(&view.as_ref().map(|view| {
            let services = view
                .instances
                .iter()
                .map(|instance| &instance.service)
                .filter(|service| service.namespace == namespace);
            let services: BTreeMap<_, _> = services.map(|service| (&service.id, service)).collect();
            json!({"Node": view.node, "Services": services})
        }))
    })
    .await
}

pub(super) async fn node_checks(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    on_node(&api, &params, &name, |view| Answer::list(view.iter().flat_map(CheckItem::all_on))).await
}

async fn on_node(
    api: &Api,
    params: &Params,
    name: &str,
    render: impl Fn(&Option<NodeView>) -> Answer + Send + Sync + 'static,
) -> Reply {
    api.block(params, async { Ok(api.catalog.watch_node(api.partition(), name)) }, render).await
}
