//! Reading `/v1/catalog` and `/v1/health`.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    sync::Arc,
};

use axum::extract::Path;
use serde::Serialize;
use serde_json::json;

use super::{
    Api,
    render::{CatalogItem, CheckItem, HealthItem},
    reply::{Answer, Reply, json},
    request::{Params, Sieve},
};
use crate::{
    base::error::{Quoted, Result, error},
    catalog::{Instances, NodeView},
    model::{Health, Instance, Namespace, Node, Partition, ServiceKey, filter::Listing},
    remote::json::ServiceListing,
    server::acl::Rights,
};

/// What the token may see, and of that what `?tag`, `?node-meta`, `?passing` and `?filter` leave.
pub(super) struct Selection {
    rights: Rights,
    sieve: Sieve,
    tags: Vec<String>,
    node_meta: Vec<(String, String)>,
    passing: bool,
}

impl Selection {
    pub(super) fn of(api: &Api, params: &Params, listing: Listing) -> Result<Self> {
        let pair = |text: &str| {
            text.split_once(':')
                .map_or((text.into(), String::new()), |(key, value)| (key.into(), value.into()))
        };
        let tags = params.all("tag").filter(|tag| !tag.is_empty()).map(Into::into).collect();
        Ok(Self {
            rights: api.rights.clone(),
            sieve: params.filter(listing)?,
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
                && self.rights.see_instance(instance)
                && (!self.passing || instance.health() == Health::Passing)
        })
    }

    pub(super) fn instances(&self, all: &Instances, listing: Listing) -> Answer {
        let instances = self.apply(all);
        match listing {
            Listing::Health => self.list(instances.map(HealthItem::new)),
            Listing::Checks => self.list(CheckItem::in_order(instances.flat_map(own_checks))),
            _ => self.list(instances.map(CatalogItem::new)),
        }
    }

    pub(super) fn nodes<'a>(
        &self,
        partition: &Partition,
        all: impl Iterator<Item = &'a Arc<Node>>,
    ) -> Answer {
        self.list(all.filter(|node| self.has_node(node) && self.rights.see_node(partition, &node.name)))
    }

    /// Each name with the tags of all its instances.
    pub(super) fn names<'a>(
        &self,
        namespace: &Namespace,
        all: impl Iterator<Item = &'a Arc<Instance>>,
    ) -> Answer {
        let mut tags = BTreeMap::<_, BTreeSet<_>>::new();
        for instance in all.filter(|it| it.service.namespace == *namespace && self.has_node(&it.node)) {
            if self.rights.see_service(&instance.service.key())
                && self.sieve.passes(&CatalogItem::new(instance))
            {
                tags.entry(&instance.service.name).or_default().extend(&instance.service.tags);
            }
        }
        Answer::json(&tags)
    }

    fn list(&self, items: impl Iterator<Item = impl Serialize>) -> Answer {
        Answer::list(items.filter(|item| self.sieve.passes(item)))
    }
}

pub(super) async fn datacenters(api: Api) -> Reply {
    json(&[api.mesh.datacenter()])
}

async fn instances(api: &Api, params: &Params, name: &str, mesh: bool, listing: Listing) -> Reply {
    let (service, selection, catalog) =
        (params.service(name)?, Selection::of(api, params, listing)?, &api.mesh.parts.catalog);
    let open =
        async { if mesh { catalog.mesh_instances(service) } else { catalog.instances(service) }.await };
    api.block(params, open, move |all| selection.instances(all, listing)).await
}

fn own_checks(instance: &Instance) -> impl Iterator<Item = CheckItem<'_>> {
    instance.own_checks().map(|check| CheckItem::new(&instance.node, check, Some(&instance.service)))
}

/// The handlers that answer about one service, each through the `instances` of the module that they are in.
macro_rules! by_service {
    () => {
        by_service! {
            service: mesh = false, Catalog;
            connect: mesh = true, Catalog;
            service_health: mesh = false, Health;
            connect_health: mesh = true, Health;
            service_checks: mesh = false, Checks;
        }
    };
    ($($handler:ident: mesh = $mesh:literal, $listing:ident;)+) => {$(
        pub(super) async fn $handler(api: Api, Path(name): Path<String>, params: Params) -> Reply {
            instances(&api, &params, &name, $mesh, Listing::$listing).await
        }
    )+};
}

pub(super) use by_service;

by_service!();

/// Answers from all the nodes that `?node-meta` selects. What the token may see is for `render` to say.
async fn everywhere(
    api: &Api,
    params: &Params,
    listing: Listing,
    render: impl Fn(&Selection, Vec<NodeView>) -> Answer + Send + Sync + 'static,
) -> Reply {
    let (table, selection, partition) =
        (api.catalog.table.clone(), Selection::of(api, params, listing)?, api.partition().clone());
    api.block(params, ready(Ok(table.watch_everything())), move |_| {
        let mut nodes = table.nodes(&partition);
        nodes.retain(|view| selection.has_node(&view.node));
        render(&selection, nodes)
    })
    .await
}

pub(super) async fn nodes(api: Api, params: Params) -> Reply {
    let partition = api.partition().clone();
    everywhere(&api, &params, Listing::Nodes, move |selection, nodes| {
        selection.nodes(&partition, nodes.iter().map(|view| &view.node))
    })
    .await
}

pub(super) async fn checks_in_state(api: Api, Path(state): Path<String>, params: Params) -> Reply {
    let wanted = [Health::Passing, Health::Warning, Health::Critical]
        .into_iter()
        .find(|health| health.to_string() == state);
    if wanted.is_none() && state != "any" {
        return Err(error!(Invalid, "{} is not any, passing, warning or critical", Quoted(&state)).into());
    }
    let partition = api.partition().clone();
    everywhere(&api, &params, Listing::Checks, move |selection, nodes| {
        let nodes =
            Vec::from_iter(nodes.into_iter().filter_map(|view| selection.rights.visible(&partition, view)));
        let checks = nodes.iter().flat_map(CheckItem::all_on);
        selection.list(checks.filter(|check| wanted.is_none_or(|wanted| check.status == wanted)))
    })
    .await
}

pub(super) async fn services(api: Api, params: Params) -> Reply {
    let (scope, namespace) = (params.scope()?, params.namespace()?);
    if scope.peer.is_none() {
        return everywhere(&api, &params, Listing::Catalog, move |selection, nodes| {
            selection.names(&namespace, nodes.iter().flat_map(|view| &view.instances))
        })
        .await;
    }
    let selection = Selection::of(&api, &params, Listing::Catalog)?;
    let open = async { Ok(api.server()?.cluster.stored.imports.watch_all(scope)) };
    api.block(&params, open, move |all: &Instances| selection.names(&namespace, all.iter())).await
}

/// The ordinary services of every namespace.
pub(super) async fn ordinary_services(api: Api, params: Params) -> Reply {
    let listing =
        |key: &ServiceKey| ServiceListing { namespace: key.namespace.clone(), name: key.name.clone() };
    let rights = api.rights.clone();
    api.block(&params, api.mesh.parts.catalog.services(params.scope()?), move |keys| {
        Answer::list(keys.iter().filter(|key| rights.see_service(key)).map(listing))
    })
    .await
}

pub(super) async fn node(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let namespace = params.namespace()?;
    on_node(&api, &params, &name, Listing::Services, move |selection, view| {
        Answer::json(&view.as_ref().map(|view| {
            let services = view.instances.iter().map(|instance| &instance.service);
            let services = services.filter(|service| service.namespace == namespace && selection.sieve.passes(service));
            json!({"Node": view.node, "Services": BTreeMap::from_iter(services.map(|service| (&service.id, service)))})
        }))
    })
    .await
}

pub(super) async fn node_checks(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    on_node(&api, &params, &name, Listing::Checks, |selection, view| {
        selection.list(view.iter().flat_map(CheckItem::all_on))
    })
    .await
}

async fn on_node(
    api: &Api,
    params: &Params,
    name: &str,
    listing: Listing,
    render: impl Fn(&Selection, Option<NodeView>) -> Answer + Send + Sync + 'static,
) -> Reply {
    let (selection, partition) = (Selection::of(api, params, listing)?, api.partition().clone());
    api.block(params, async { Ok(api.catalog.watch_node(api.partition(), name)) }, move |view| {
        render(&selection, view.clone().and_then(|view| selection.rights.visible(&partition, view)))
    })
    .await
}
