//! Selects and filters the instances that a discovery request asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Serialize;

use super::{
    Api,
    render::{CatalogItem, CheckItem, HealthItem},
    reply::RenderedResponse,
    request::{Params, RequestFilter},
};
use crate::{
    model::{
        Health, Instance, Namespace, Node, Partition, filter::listings::Listing,
        instance::Instances,
    },
    runtime::error::Result,
    server::node::auth::authorizer::Authorizer,
};

/// Filters catalog results down to what the token may see and what the parameters `tag`,
/// `node-meta`, `passing` and `filter` select.
pub(crate) struct InstanceFilter {
    pub(crate) authorizer: Authorizer,
    /// The expression in `?filter=`.
    pub(crate) expression: RequestFilter,
    tags: Vec<String>,
    node_meta: Vec<(String, String)>,
    only_passing: bool,
}

impl InstanceFilter {
    pub(crate) fn from_request(api: &Api, params: &Params, listing: Listing) -> Result<Self> {
        let parse_meta_pair = |text: &str| {
            text.split_once(':')
                .map_or((text.into(), String::new()), |(key, value)| {
                    (key.into(), value.into())
                })
        };
        let tags = params
            .all("tag")
            .filter(|tag| !tag.is_empty())
            .map(Into::into)
            .collect();
        Ok(Self {
            authorizer: api.authorizer.clone(),
            expression: params.filter(listing)?,
            tags,
            node_meta: params.all("node-meta").map(parse_meta_pair).collect(),
            only_passing: params.boolean("passing")?,
        })
    }

    /// Returns whether `node` has all the metadata that `?node-meta=` asks for.
    pub(crate) fn matches_node(&self, node: &Node) -> bool {
        self.node_meta
            .iter()
            .all(|(key, value)| node.meta.get(key) == Some(value))
    }

    /// Applies every filter except the `?filter=` expression, which is evaluated on the rendered
    /// item.
    fn apply<'a>(&'a self, instances: &'a Instances) -> impl Iterator<Item = &'a Instance> {
        instances.iter().map(Arc::as_ref).filter(|instance| {
            self.tags.iter().all(|tag| instance.service.has_tag(tag))
                && self.matches_node(&instance.node)
                && self.authorizer.can_see_instance(instance)
                && (!self.only_passing || instance.health() == Health::Passing)
        })
    }

    /// Renders the selected instances in the JSON shape of `listing`.
    pub(crate) fn render_instances(&self, all: &Instances, listing: Listing) -> RenderedResponse {
        let instances = self.apply(all);
        match listing {
            Listing::Health => self.render_list(instances.map(HealthItem::new)),
            Listing::Checks => {
                self.render_list(CheckItem::sorted(instances.flat_map(service_check_items)))
            }
            _ => self.render_list(instances.map(CatalogItem::new)),
        }
    }

    /// Renders the selected nodes.
    pub(crate) fn render_nodes<'a>(
        &self,
        partition: &Partition,
        all: impl Iterator<Item = &'a Arc<Node>>,
    ) -> RenderedResponse {
        self.render_list(all.filter(|node| {
            self.matches_node(node) && self.authorizer.can_see_node(partition, &node.name)
        }))
    }

    /// Renders a map from each selected service name to the tags of all its instances.
    pub(crate) fn render_service_names<'a>(
        &self,
        namespace: &Namespace,
        all: impl Iterator<Item = &'a Arc<Instance>>,
    ) -> RenderedResponse {
        let mut tags = BTreeMap::<_, BTreeSet<_>>::new();
        for instance in all.filter(|instance| {
            instance.service.namespace == *namespace && self.matches_node(&instance.node)
        }) {
            if self.authorizer.can_see_service(&instance.service.key())
                && self.expression.matches(&CatalogItem::new(instance))
            {
                tags.entry(&instance.service.name)
                    .or_default()
                    .extend(&instance.service.tags);
            }
        }
        RenderedResponse::json(&tags)
    }

    /// Renders the items that match the `?filter=` expression as a JSON array.
    pub(crate) fn render_list(
        &self,
        items: impl Iterator<Item = impl Serialize>,
    ) -> RenderedResponse {
        RenderedResponse::list(items.filter(|item| self.expression.matches(item)))
    }
}

/// Returns the items for the instance's service checks, leaving out the checks of its node.
fn service_check_items(instance: &Instance) -> impl Iterator<Item = CheckItem<'_>> {
    instance
        .service_checks()
        .map(|check| CheckItem::new(&instance.node, check, Some(&instance.service)))
}

/// Defines the five handlers that look up one service by name. Each handler calls the function
/// `instances` of the module in which the macro is used. `$context` is the type of the first
/// argument of each handler. `mesh = true` selects the service's sidecars and Connect-native
/// instances, instead of the instances that are registered under its name.
macro_rules! by_service {
    ($context:ty) => {
        by_service! {
            $context;
            service: mesh = false, Catalog;
            connect: mesh = true, Catalog;
            service_health: mesh = false, Health;
            connect_health: mesh = true, Health;
            service_checks: mesh = false, Checks;
        }
    };
    ($context:ty; $($handler:ident: mesh = $mesh:literal, $listing:ident;)+) => {$(
        pub(crate) async fn $handler(
            api: $context,
            Path(name): Path<String>,
            params: Params,
        ) -> Reply {
            instances(&api, &params, &name, $mesh, Listing::$listing).await
        }
    )+};
}

pub(crate) use by_service;
