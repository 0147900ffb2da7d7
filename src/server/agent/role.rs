//! The agent's implementation of [`NodeRole`], which authorizes and runs the requests that an agent
//! handles itself instead of forwarding them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    consul_api::acl::Token,
    model::{ConfigEntry, Partition},
    remote::request::ApiRequest,
    runtime::{
        BoxFuture,
        error::{Result, error},
        ready,
        secret::Secret,
    },
    server::node::{
        api::{
            Api,
            bearer::Bearer,
            gate::{PendingRequest, RequestContext, StoreAccess},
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

    /// Asks a server, because the agent knows only what a token may do.
    fn token_of<'a>(&'a self, bearer: &'a Bearer) -> BoxFuture<'a, Option<Token>> {
        Box::pin(async move {
            let default_token = || self.node_tokens().get().default.clone();
            let secret = bearer.client_secret.clone().or_else(default_token);
            let secret = secret.filter(|_| !self.is_offline())?;
            let request = ApiRequest::get("/v1/acl/token/self").with_token(Some(secret));
            self.send_with_failover(request).await.ok()?.read().ok()
        })
    }

    fn check_token_exists<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let holder = TokenHolder::Client(secret);
            self.resolve_token(holder, Duration::ZERO).await.map(drop)
        })
    }

    fn store_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.replace_node_token(token_use, secret))
    }

    fn seed_entries<'a>(&'a self, entries: &'a [ConfigEntry]) -> BoxFuture<'a, Result<()>> {
        ready(refuse_entries(entries))
    }

    fn sync_after_reload(&self) -> BoxFuture<'_, BTreeMap<String, String>> {
        Box::pin(self.resync())
    }

    fn leave(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.leave_cluster())
    }

    fn stay_after_shutdown(&self) {
        self.membership.stay();
    }
}

/// Fails if an agent's files have config entries.
pub(super) fn refuse_entries(entries: &[ConfigEntry]) -> Result<()> {
    match entries.first() {
        Some(entry) => Err(error!(
            Invalid,
            "{} is a config entry, which only a server loads from its files; move it there, or \
             write it through the API",
            entry.key()
        )),
        None => Ok(()),
    }
}
