//! The routes of an agent that are not about its own node.

mod forward;
mod last_view;
pub(crate) mod routes;

use std::{ops::Deref, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::client::ServerLink;
use crate::server::node::api::{Api, reply::ErrorResponse};

/// The context of a handler that only an agent has. It can be extracted only on an agent's router.
#[derive(Clone)]
pub(crate) struct AgentApi {
    api: Api,
    uplink: Arc<ServerLink>,
}

impl FromRequestParts<Arc<ServerLink>> for AgentApi {
    type Rejection = ErrorResponse;

    async fn from_request_parts(
        parts: &mut Parts,
        uplink: &Arc<ServerLink>,
    ) -> Result<Self, ErrorResponse> {
        Ok(Self {
            api: Api::from_request_parts(parts, uplink).await?,
            uplink: uplink.clone(),
        })
    }
}

impl Deref for AgentApi {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
