//! The agent's implementation of [`NodeRole`], which authorizes and runs the requests that an agent
//! handles itself instead of forwarding them.

use std::time::Duration;

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    model::Partition,
    runtime::{BoxFuture, error::Result, ready, secret::Secret},
    server::node::{
        api::{
            Api,
            bearer::Bearer,
            gate::{PendingRequest, RequestContext, StoreAccess},
            node_tokens::unknown_secret_error,
            reply::Reply,
            role::NodeRole,
        },
        auth::{authorizer::Authorizer, node_tokens::TokenUse},
    },
};

impl NodeRole for ServerLink {
    fn is_server(&self) -> bool {
        false
    }

    fn is_leader(&self) -> bool {
        false
    }

    fn stale_for(&self) -> Option<Duration> {
        self.cache_age()
    }

    fn home_partition(&self) -> Partition {
        self.remote.partition_name().clone()
    }

    fn authorizer_for<'a>(
        &'a self,
        bearer: &'a Bearer,
        is_open_route: bool,
    ) -> BoxFuture<'a, Result<Authorizer>> {
        // An open route needs no token, so its handler gets no permissions.
        if is_open_route {
            return ready(Ok(Authorizer::deny_all()));
        }
        let holder = TokenHolder::for_request(bearer.client_secret.as_ref());
        if bearer.allows_stale {
            return Box::pin(self.pushed_permissions(holder));
        }
        // With a maximum cache age of zero, the agent asks the servers unless they are unreachable.
        Box::pin(self.resolve_token(holder, Duration::ZERO))
    }

    /// Handles a read request. After a blocking query has waited, the agent resolves the token again, and
    /// repeats the query if the permissions are different.
    fn read<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply> {
        Box::pin(async move {
            let RequestContext { api, params, .. } = &request.context;
            let is_blocking_query = params.has("hash") || params.has("index");
            let mut api = api.clone();
            loop {
                let response = request.handle(api.clone()).await?;
                if !is_blocking_query {
                    return Ok(response);
                }
                let current_authorizer = request.current_authorizer().await?;
                if current_authorizer.fingerprint() == api.authorizer.fingerprint() {
                    return Ok(response);
                }
                api = Api {
                    authorizer: current_authorizer,
                    ..api
                };
            }
        })
    }

    fn write<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply> {
        Box::pin(async move {
            let response = request.handle(request.context.api.clone()).await?;
            // After a change to this node's registrations, wait briefly for the change to be sent
            // to the servers.
            if request.store_access == StoreAccess::OwnNode && response.status().is_success() {
                self.wait_for_sync().await;
            }
            Ok(response)
        })
    }

    fn set_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            // Check the secret first. The agent uses it for the HTTP requests that carry no token,
            // or for DNS queries, so a mistyped secret would make all of those fail.
            if let Some(secret) = &secret {
                self.resolve_token(TokenHolder::Client(secret), Duration::ZERO)
                    .await
                    .map_err(unknown_secret_error)?;
            }
            self.store_node_token(token_use, secret).await
        })
    }
}
