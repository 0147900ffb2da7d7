//! How an agent authorises the requests that it answers itself.

use std::time::Duration;

use super::{client::Uplink, token_cache::Subject};
use crate::{
    model::Partition,
    runtime::{BoxFuture, error::Result, ready, secret::Secret},
    server::node::{
        api::{
            Api,
            bearer::Bearer,
            gate::{Admitted, Kind, Pending},
            node_tokens::unknown_secret,
            reply::Reply,
            role::Role,
        },
        auth::{authorizer::Rights, node_tokens::TokenUse},
    },
};

impl Role for Uplink {
    fn is_server(&self) -> bool {
        false
    }

    fn is_leader(&self) -> bool {
        false
    }

    fn stale_for(&self) -> Option<Duration> {
        self.view_age()
    }

    fn home_partition(&self) -> Partition {
        self.remote.parts.partition.clone()
    }

    fn rights_of<'a>(&'a self, bearer: &'a Bearer, is_open_route: bool) -> BoxFuture<'a, Result<Rights>> {
        if is_open_route {
            return ready(Ok(Rights::none()));
        }
        Box::pin(self.rights(Subject::of_request(bearer.shown.as_ref()), Duration::ZERO))
    }

    /// An agent is not told when rights change, so after a query has waited it asks the servers again.
    fn read<'a>(&'a self, request: &'a Pending) -> BoxFuture<'a, Reply> {
        Box::pin(async move {
            let Admitted { api, params, .. } = &request.admitted;
            let may_wait = params.has("hash") || params.has("index");
            let mut api = api.clone();
            loop {
                let response = request.handle(api.clone()).await?;
                if !may_wait {
                    return Ok(response);
                }
                let rights = request.current_rights().await?;
                if rights.fingerprint() == api.rights.fingerprint() {
                    return Ok(response);
                }
                api = Api { rights, ..api };
            }
        })
    }

    fn write<'a>(&'a self, request: &'a Pending) -> BoxFuture<'a, Reply> {
        Box::pin(async move {
            let response = request.handle(request.admitted.api.clone()).await?;
            if request.kind == Kind::OwnNode && response.status().is_success() {
                self.flush().await;
            }
            Ok(response)
        })
    }

    fn set_node_token(&self, token_use: TokenUse, secret: Option<Secret>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            // A mistyped secret would make every request without a token fail.
            if let Some(secret) = &secret {
                self.rights(Subject::Token(secret), Duration::ZERO).await.map_err(unknown_secret)?;
            }
            self.store_node_token(token_use, secret).await
        })
    }
}
