//! The HTTP routes that only a server handles.
//!
//! `routes` lists every route with its authorisation rule and its handler, and `rules` defines
//! those rules. A rule runs before its handler, so a handler only checks what its rule cannot.
//! `service_selector` parses the service names in intention URLs. `host_policy` serves the
//! intentions and exports of a host program that has replaced those parts. `refusal` responds with
//! 403 while the backend of such a part rejects this process's credentials. `feed` opens the
//! topics of the feed. `token_view` restricts the mesh to what a token may read. Each of the other
//! modules holds the handlers for one area of the API.

mod acl;
pub(crate) mod catalog;
mod certificates;
mod config;
mod decisions;
pub(super) mod feed;
mod host_policy;
mod intentions;
mod kv;
mod login;
mod nodes;
mod operator;
mod peering;
mod refusal;
mod registration;
pub(crate) mod routes;
mod rules;
mod service_selector;
mod sessions;
mod token_view;
mod traffic;
mod why;

use std::{ops::Deref, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::{inventory::Inventory, role::ControlPlane};
use crate::{
    model::Scope,
    runtime::error::Result,
    server::node::api::{Api, reply::ErrorResponse},
};

/// The request context of a handler that needs the server's state. It dereferences to [`Api`], and
/// can only be extracted on a server's router.
#[derive(Clone)]
pub(crate) struct ServerApi {
    api: Api,
    server: Arc<ControlPlane>,
}

impl ServerApi {
    /// Returns the listing of the request's partition in a catalog that the host program has
    /// replaced or wrapped. Returns `None` if the store's tables are enough: the catalog is the
    /// built-in one, or the request's token may see nothing in the partition.
    async fn local_inventory(&self) -> Result<Option<Arc<Inventory>>> {
        let scope = Scope::new(self.partition().clone(), None);
        self.server.inventory(scope, &self.authorizer).await
    }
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
