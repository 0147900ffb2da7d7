//! The source of an agent's DNS answers: its own view, so that a query needs no server.

use std::{sync::Arc, time::Duration};

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    model::{Datacenter, Node, Partition, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result},
    server::node::{auth::authorizer::Authorizer, dns::source::DnsSource},
};

impl DnsSource for ServerLink {
    fn datacenter(&self) -> &Datacenter {
        self.remote.datacenter()
    }

    fn dns_authorizer(&self) -> BoxFuture<'_, Result<Authorizer>> {
        // The servers push each change to these permissions, so a cached copy is never too old.
        Box::pin(self.resolve_token(TokenHolder::Dns, Duration::MAX))
    }

    fn node<'a>(
        &'a self,
        partition: &'a Partition,
        name: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<Node>>>> {
        Box::pin(self.look_up_node(partition, name))
    }

    fn instances(&self, service: ServiceKey, mesh: bool) -> BoxFuture<'_, Result<Arc<Instances>>> {
        Box::pin(async move {
            Ok(Arc::new(
                self.look_up_service(&service, mesh).await?.instances,
            ))
        })
    }
}
