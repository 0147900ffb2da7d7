//! The HTTP API. `routes` lists every route with its rule, and `gate` applies the rule.

mod acl;
mod agent;
mod bearer;
mod blocking;
mod body;
mod catalog;
mod certificates;
mod config;
mod decisions;
mod gate;
mod intentions;
mod kv;
mod last_view;
mod node_tokens;
mod nodes;
mod operator;
mod other_users;
mod party;
mod peering;
mod registration;
mod relay;
mod render;
mod reply;
mod request;
mod routes;
mod rules;
mod sessions;
mod traffic;

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::Router;

pub(super) use self::reply::Failure;
use self::{blocking::Answers, body::Readers};
use super::{
    acl::{Acls, Rights},
    agent::{Agent, Agents},
    kv::Kv,
    members::Members,
    ui::{self, Layouts},
    uplink::Uplink,
};
use crate::{
    base::{
        clock,
        error::{Result, ensure, error},
        lifecycle::Lifecycle,
        secret::Secret,
    },
    catalog::{LiveNode, NodeView, StoredCatalog},
    cluster::Inside,
    mesh::Mesh,
    model::Partition,
    telemetry::Metrics,
};

/// What a handler works with: the partition that the request names, and the rights of its token. Only
/// the gate hands one out.
#[derive(Clone)]
struct Api {
    mesh: Mesh,
    rights: Rights,
    /// The index since which the caller has had them.
    rights_since: u64,
    /// Whether it has shown no token with rights, where there are ACLs. Strangers have bounds of their own.
    is_stranger: bool,
    shared: Arc<Shared>,
}

struct Shared {
    node: Host,
    answers: Answers,
    layouts: Layouts,
    readers: Readers,
}

/// The server or agent that answers.
pub(super) struct Host {
    /// The cluster's at a server. At an agent it holds that node alone.
    pub(super) catalog: Arc<StoredCatalog>,
    pub(super) agents: Arc<Agents>,
    pub(super) role: Role,
    pub(super) port: u16,
    pub(super) metrics: Metrics,
    pub(super) lifecycle: Lifecycle,
}

pub(super) enum Role {
    Server(Services),
    Agent(Arc<Uplink>),
}

/// What only a server has.
pub(super) struct Services {
    pub(super) cluster: Arc<Inside>,
    pub(super) members: Arc<Members>,
    pub(super) kv: Arc<Kv>,
    pub(super) acls: Option<Arc<Acls>>,
    /// Whether it was told either to enforce ACLs or to ignore them.
    pub(super) heeds_acls: bool,
    /// Whether keys and changes of access are kept from the other users of the machine, for want of ACLs.
    pub(super) is_owner_only: bool,
}

pub(super) fn router(mesh: &Mesh, node: Host) -> Router {
    let shared = Arc::new(Shared {
        node,
        answers: Answers::new(mesh.parts.limits.max_waiting_queries),
        layouts: Layouts::default(),
        readers: Readers::default(),
    });
    let tidied = shared.clone();
    shared.node.lifecycle.spawn(async move { tidied.answers.keep_tidy(&tidied.node.catalog.replica).await });
    let api =
        Api { mesh: mesh.clone(), rights: Acls::no_rights(), rights_since: 0, is_stranger: true, shared };
    ui::page().merge(match api.role {
        Role::Server(_) => routes::of_server(&api),
        Role::Agent(_) => routes::of_agent(&api),
    })
}

impl Services {
    /// The rights of `secret`, or with `None` of the anonymous token, and when they expire.
    fn rights(&self, secret: Option<&Secret>) -> Result<(Rights, Option<SystemTime>)> {
        match &self.acls {
            Some(acls) => acls.rights(secret),
            None if self.is_owner_only => Ok((Rights::OWNER_ONLY, None)),
            None => Ok((Rights::UNLIMITED, None)),
        }
    }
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

    /// This node. Reading it starts no agent for the partition.
    fn own_node(&self) -> LiveNode<'_> {
        self.catalog.node(self.partition(), &self.agents.node.name)
    }

    fn all_on_own_node(&self) -> Arc<Option<NodeView>> {
        self.catalog.watch_node(self.partition(), &self.agents.node.name).get()
    }

    fn agent(&self) -> Result<Arc<Agent>> {
        self.agents.of(self.partition())
    }

    fn server(&self) -> Result<&Services> {
        match &self.role {
            Role::Server(services) => Ok(services),
            Role::Agent(_) => Err(error!(Internal, "this route is a server's")),
        }
    }

    fn uplink(&self) -> Result<&Uplink> {
        match &self.role {
            Role::Agent(uplink) => Ok(uplink),
            Role::Server(_) => Err(error!(Internal, "this route is an agent's")),
        }
    }

    /// How long it has been out of touch with the store, or with the servers.
    fn stale_for(&self) -> Option<Duration> {
        match &self.role {
            Role::Server(_) => {
                Option::as_ref(&self.catalog.replica.cut_off().get()).map(|it| clock::since(it.since))
            }
            Role::Agent(uplink) => uplink.stale_for(),
        }
    }
}

impl Deref for Api {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.shared.node
    }
}
