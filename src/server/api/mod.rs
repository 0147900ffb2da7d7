//! The HTTP API. `routes` lists every route with its rule, and `gate` applies the rule.

mod acl;
mod agent;
mod blocking;
mod catalog;
mod certificates;
mod config;
mod decisions;
mod gate;
mod intentions;
mod kv;
mod party;
mod peering;
mod registration;
mod render;
mod reply;
mod request;
mod routes;
mod rules;
mod sessions;

use std::{ops::Deref, sync::Arc};

use axum::Router;

use self::blocking::Answers;
pub(super) use self::reply::Failure;
use super::{
    acl::{Acls, Rights},
    agent::{Agent, Agents},
    kv::Kv,
};
use crate::{
    base::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
        watch::Watch,
    },
    catalog::{NodeView, StoredCatalog},
    cluster::Cluster,
    mesh::Mesh,
    model::{HostPort, Partition},
    peering::ImportTable,
};

/// What a handler works with: the partition that the request names, and the rights of its token. Only
/// the gate hands one out.
#[derive(Clone)]
struct Api {
    mesh: Mesh,
    rights: Rights,
    /// The revision since which the caller has had them.
    rights_since: u64,
    shared: Arc<Shared>,
}

struct Shared {
    catalog: Arc<StoredCatalog>,
    imports: Arc<ImportTable>,
    agents: Agents,
    kv: Arc<Kv>,
    acls: Option<Arc<Acls>>,
    answers: Answers,
    /// This server, as other servers would name it.
    address: HostPort,
    lifecycle: Lifecycle,
}

pub(super) fn router(
    cluster: &Cluster,
    agents: Agents,
    acls: Option<Arc<Acls>>,
    address: HostPort,
    lifecycle: &Lifecycle,
) -> Result<Router> {
    let shared = Arc::new(Shared {
        catalog: cluster.stored_catalog.clone(),
        imports: cluster.imports.clone(),
        kv: Kv::start(&cluster.stored_catalog, &agents.node.name, lifecycle)?,
        agents,
        acls,
        answers: Answers::default(),
        address,
        lifecycle: lifecycle.clone(),
    });
    Ok(routes::all(Api { mesh: Mesh::clone(cluster), rights: Acls::no_rights(), rights_since: 0, shared }))
}

impl Api {
    /// For the partition that a body names, if it names one.
    fn narrowed(self, named: &Partition) -> Result<Self> {
        let own = &self.mesh.parts.partition;
        let agrees = own.is_default() || named.is_default() || own == named;
        ensure!(agrees, Invalid.at("Partition"), "differs from the query's {own}");
        Ok(Self { mesh: self.mesh.holding(named), ..self })
    }

    fn partition(&self) -> &Partition {
        &self.mesh.parts.partition
    }

    /// This server's node. Reading it starts no agent for the partition.
    fn own_node(&self) -> Watch<Option<NodeView>> {
        self.catalog.watch_node(self.partition(), &self.agents.node.name)
    }

    fn agent(&self) -> Result<Arc<Agent>> {
        self.agents.of(self.partition())
    }
}

impl Deref for Api {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
