//! The routes that only a server answers.

mod acl;
pub(crate) mod catalog;
mod certificates;
mod config;
mod decisions;
mod intentions;
mod kv;
mod nodes;
mod operator;
mod peering;
mod registration;
pub(crate) mod routes;
mod rules;
mod service_selector;
mod sessions;
mod traffic;

use std::{ops::Deref, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::role::ControlPlane;
use crate::server::node::api::{Api, reply::ErrorResponse};

/// The context of a handler that only a server has. It can be extracted only on a server's router.
#[derive(Clone)]
pub(crate) struct ServerApi {
    api: Api,
    server: Arc<ControlPlane>,
}

impl FromRequestParts<Arc<ControlPlane>> for ServerApi {
    type Rejection = ErrorResponse;

    async fn from_request_parts(
        parts: &mut Parts,
        server: &Arc<ControlPlane>,
    ) -> Result<Self, ErrorResponse> {
        Ok(Self {
            api: Api::from_request_parts(parts, server).await?,
            server: server.clone(),
        })
    }
}

impl Deref for ServerApi {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
