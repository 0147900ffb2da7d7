//! The source of an agent's DNS answers: its own view, so that a query needs no server.
//!
//! The view lacks what the agent's own token may not read. Consul's usual token for an agent may read
//! no other node. With such a token, the agent looks names up with its DNS token instead.

use std::{sync::Arc, time::Duration};

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    model::{Datacenter, Namespace, Node, Partition, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result, secret::Secret},
    server::node::{
        auth::{anonymous_secret, authorizer::Authorizer},
        dns::source::DnsSource,
    },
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
        Box::pin(async move {
            if let Some(token) = self.token_beyond_view(partition, &Namespace::default())
                && !self.is_offline()
                && let Ok(found @ Some(_)) = self.fetch_node(partition, name, Some(&token)).await
            {
                return Ok(found);
            }
            self.look_up_node(partition, name).await
        })
    }

    fn instances(&self, service: ServiceKey, mesh: bool) -> BoxFuture<'_, Result<Arc<Instances>>> {
        Box::pin(async move {
            if let Some(token) = self.token_beyond_view(&service.partition, &service.namespace)
                && let Ok(found) = self.fetch_service(&service, mesh, Some(&token)).await
                && !found.instances.is_empty()
            {
                return Ok(Arc::new(found.instances));
            }
            Ok(Arc::new(
                self.look_up_service(&service, mesh).await?.instances,
            ))
        })
    }
}

impl ServerLink {
    /// Returns the token of DNS queries, if the view may lack some of what they ask for.
    fn token_beyond_view(&self, partition: &Partition, namespace: &Namespace) -> Option<Secret> {
        let is_incomplete = self.view.may_read_all_of(partition, namespace) == Some(false);
        is_incomplete.then(|| {
            self.node_tokens()
                .get()
                .for_dns()
                .cloned()
                .unwrap_or_else(anonymous_secret)
        })
    }
}
