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
    pub(crate) rights: Authorizer,
    /// The expression in `?filter=`.
    pub(crate) sieve: RequestFilter,
    tags: Vec<String>,
    node_meta: Vec<(String, String)>,
    only_passing: bool,
}

impl InstanceFilter {
    pub(crate) fn of(api: &Api, params: &Params, listing: Listing) -> Result<Self> {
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
            rights: api.rights.clone(),
            sieve: params.filter(listing)?,
            tags,
            node_meta: params.all("node-meta").map(parse_meta_pair).collect(),
            only_passing: params.boolean("passing")?,
        })
    }

    /// Returns whether `node` has all the metadata that `?node-meta=` asks for.
    pub(crate) fn has_node(&self, node: &Node) -> bool {
        self.node_meta
            .iter()
            .all(|(key, value)| node.meta.get(key) == Some(value))
    }

    /// Applies every filter except the `?filter=` expression, which is evaluated on the rendered
    /// item.
    fn apply<'a>(&'a self, instances: &'a Instances) -> impl Iterator<Item = &'a Instance> {
        instances.iter().map(Arc::as_ref).filter(|instance| {
            self.tags.iter().all(|tag| instance.service.has_tag(tag))
                && self.has_node(&instance.node)
                && self.rights.see_instance(instance)
                && (!self.only_passing || instance.health() == Health::Passing)
        })
    }

    /// Renders the selected instances in the JSON shape of `listing`.
    pub(crate) fn instances(&self, all: &Instances, listing: Listing) -> RenderedResponse {
        let instances = self.apply(all);
        match listing {
            Listing::Health => self.list(instances.map(HealthItem::new)),
            Listing::Checks => self.list(CheckItem::in_order(instances.flat_map(own_checks))),
            _ => self.list(instances.map(CatalogItem::new)),
        }
    }

    /// Renders the selected nodes.
    pub(crate) fn nodes<'a>(
        &self,
        partition: &Partition,
        all: impl Iterator<Item = &'a Arc<Node>>,
    ) -> RenderedResponse {
        self.list(
            all.filter(|node| self.has_node(node) && self.rights.see_node(partition, &node.name)),
        )
    }

    /// Renders a map from each selected service name to the tags of all its instances.
    pub(crate) fn names<'a>(
        &self,
        namespace: &Namespace,
        all: impl Iterator<Item = &'a Arc<Instance>>,
    ) -> RenderedResponse {
        let mut tags = BTreeMap::<_, BTreeSet<_>>::new();
        for instance in all.filter(|instance| {
            instance.service.namespace == *namespace && self.has_node(&instance.node)
        }) {
            if self.rights.see_service(&instance.service.key())
                && self.sieve.passes(&CatalogItem::new(instance))
            {
                tags.entry(&instance.service.name)
                    .or_default()
                    .extend(&instance.service.tags);
            }
        }
        RenderedResponse::json(&tags)
    }

    /// Renders the items that match the `?filter=` expression as a JSON array.
    pub(crate) fn list(&self, items: impl Iterator<Item = impl Serialize>) -> RenderedResponse {
        RenderedResponse::list(items.filter(|item| self.sieve.passes(item)))
    }
}

fn own_checks(instance: &Instance) -> impl Iterator<Item = CheckItem<'_>> {
    instance
        .own_checks()
        .map(|check| CheckItem::new(&instance.node, check, Some(&instance.service)))
}

/// Defines the five handlers that look up one service by name. Each handler calls the function
/// `instances` of the module in which the macro is used.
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
