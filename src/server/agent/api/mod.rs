//! The part of the HTTP API that is specific to an agent.
//!
//! `routes` builds the router. Requests about the agent's own node go to the handlers that agents
//! share with servers. `forward` sends every other request to the servers, except that it gives stale
//! reads, and all reads while no server is reachable, to the handlers in `cached_discovery`. `spare`
//! keeps a certificate in reserve for each proxy.

mod cached_discovery;
mod forward;
pub(crate) mod routes;
mod spare;

use std::{ops::Deref, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::server_link::ServerLink;
use crate::server::node::api::{Api, reply::ErrorResponse};

/// The context of the handlers that only an agent has. It can be extracted only on an agent's
/// router.
#[derive(Clone)]
pub(crate) struct AgentApi {
    api: Api,
    link: Arc<ServerLink>,
    /// Whether a blocking query waits on the agent's view.
    blocks: bool,
}

/// The extension that marks a request as a stale read, which the agent serves without the servers.
#[derive(Clone, Copy)]
struct StaleRead;

impl FromRequestParts<Arc<ServerLink>> for AgentApi {
    type Rejection = ErrorResponse;

    async fn from_request_parts(
        parts: &mut Parts,
        link: &Arc<ServerLink>,
    ) -> Result<Self, ErrorResponse> {
        Ok(Self {
            api: Api::from_request_parts(parts, link).await?,
            link: link.clone(),
            blocks: parts.extensions.get::<StaleRead>().is_some(),
        })
    }
}

impl Deref for AgentApi {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
