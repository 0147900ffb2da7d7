//! The source of an agent's DNS answers: the servers, or the cached catalog while no server is
//! reachable.

use std::{sync::Arc, time::Duration};

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    model::{Datacenter, Node, Partition, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result},
    server::node::{auth::authorizer::Authorizer, dns::source::DnsSource},
};

/// How long an agent uses the DNS token's cached permissions before it asks the servers again.
const DNS_TOKEN_MAX_AGE: Duration = Duration::from_secs(1);

impl DnsSource for ServerLink {
    fn datacenter(&self) -> &Datacenter {
        self.remote.datacenter()
    }

    fn dns_authorizer(&self) -> BoxFuture<'_, Result<Authorizer>> {
        Box::pin(self.resolve_token(TokenHolder::Dns, DNS_TOKEN_MAX_AGE))
    }

    fn node<'a>(
        &'a self,
        partition: &'a Partition,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<Node>>>> {
        Box::pin(self.look_up_node(partition, name))
    }

    fn instances(&self, service: ServiceKey, mesh: bool) -> BoxFuture<'_, Result<Arc<Instances>>> {
        Box::pin(async move { self.look_up_service(&service, mesh).await.map(Arc::new) })
    }
}
