//! The routes of an agent that are not about its own node.

mod forward;
mod last_view;
pub(crate) mod routes;

use std::{ops::Deref, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::client::Uplink;
use crate::server::node::api::{Api, reply::Failure};

/// The context of a handler that only an agent has. It can be extracted only on an agent's router.
#[derive(Clone)]
pub(crate) struct AgentApi {
    api: Api,
    uplink: Arc<Uplink>,
}

impl FromRequestParts<Arc<Uplink>> for AgentApi {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, uplink: &Arc<Uplink>) -> Result<Self, Failure> {
        Ok(Self { api: Api::from_request_parts(parts, uplink).await?, uplink: uplink.clone() })
    }
}

impl Deref for AgentApi {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
