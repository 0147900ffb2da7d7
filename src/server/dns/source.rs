//! Where the answers come from: a server's own tables, or an agent's servers and its last view of them.

use std::{sync::Arc, time::Duration};

use crate::{
    base::error::Result,
    catalog::Instances,
    cluster::Cluster,
    model::{Datacenter, Node, Partition, ServiceKey},
    server::{
        acl::{Acls, Rights},
        uplink::{Subject, Uplink},
    },
};

/// How long an agent goes by the DNS token's rights before it asks again.
const RIGHTS_AGE: Duration = Duration::from_secs(1);

pub(in crate::server) enum Source {
    Server(Cluster, Option<Arc<Acls>>),
    Agent(Arc<Uplink>),
}

impl Source {
    pub(super) fn datacenter(&self) -> &Datacenter {
        match self {
            Self::Server(cluster, _) => cluster.datacenter(),
            Self::Agent(uplink) => uplink.remote.datacenter(),
        }
    }

    /// Those of this node's DNS token.
    pub(super) async fn rights(&self) -> Result<Rights> {
        match self {
            Self::Server(_, Some(acls)) => acls.dns_rights(),
            Self::Server(_, None) => Ok(Rights::UNLIMITED),
            Self::Agent(uplink) => uplink.rights(Subject::Dns, RIGHTS_AGE).await,
        }
    }

    pub(super) async fn node(&self, partition: &Partition, name: &str) -> Result<Option<Arc<Node>>> {
        match self {
            Self::Server(cluster, _) => {
                let view = cluster.inside.stored.catalog.watch_node(partition, name).get();
                Ok(Option::as_ref(&view).map(|view| view.node.clone()))
            }
            Self::Agent(uplink) => uplink.look_up_node(partition, name).await,
        }
    }

    pub(super) async fn instances(&self, service: ServiceKey, mesh: bool) -> Result<Arc<Instances>> {
        match self {
            Self::Server(cluster, _) if mesh => {
                Ok(cluster.parts.catalog.mesh_instances(service).await?.get())
            }
            Self::Server(cluster, _) => Ok(cluster.parts.catalog.instances(service).await?.get()),
            Self::Agent(uplink) => uplink.look_up(&service, mesh).await.map(Arc::new),
        }
    }
}
