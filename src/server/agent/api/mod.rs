//! The part of the HTTP API that is specific to an agent.
//!
//! `routes` builds the router. Requests about the agent's own node go to the handlers that agents
//! share with servers. `forward` sends every other request to the servers, and falls back on the
//! handlers in `cached_discovery` while no server is reachable.

mod cached_discovery;
mod forward;
pub(crate) mod routes;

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
}

impl FromRequestParts<Arc<ServerLink>> for AgentApi {
    type Rejection = ErrorResponse;

    async fn from_request_parts(
        parts: &mut Parts,
        link: &Arc<ServerLink>,
    ) -> Result<Self, ErrorResponse> {
        Ok(Self {
            api: Api::from_request_parts(parts, link).await?,
            link: link.clone(),
        })
    }
}

impl Deref for AgentApi {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
