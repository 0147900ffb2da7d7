//! Keeps a spare certificate for each proxy, so that a proxy which restarts during an outage can start.
//!
//! A proxy's private key never leaves it, and so is lost with the process. Whenever the servers sign a
//! client's request, the agent therefore has a key of its own signed for the same identity, under the
//! same token. The spare is held in memory only. It is handed out only while no server answers, and only
//! to a client with that token, if the token may still have that identity.

use std::{num::NonZeroUsize, time::Duration};

use axum::response::{IntoResponse, Response};
use http::{StatusCode, header::CONTENT_LENGTH, request::Parts};
use lru::LruCache;
use parking_lot::Mutex;

use super::{AgentApi, forward::forward_write};
use crate::{
    consul_api::json::{Leaf, SigningRequest},
    mesh::issuer::signing_request,
    model::SpiffeId,
    runtime::{
        clock,
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    server::{
        agent::server_link::ATTEMPT_TIMEOUT,
        node::{
            api::feed::FeedSource,
            api::{
                bearer::Bearer,
                body::{self, BODY_TIMEOUT},
                reply::{Reply, json, retryable_error},
                request::Params,
            },
            auth::resolved_token::ResolvedToken,
            local_user::LocalUser,
        },
    },
    tls::certificate::pem_block,
};

const MAX_SPARES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The limit on a signing request, and on the response to one.
const MAX_BODY_BYTES: usize = 64 << 10;
/// How long the response to a client may wait for the client's spare.
const SPARE_TIMEOUT: Duration = ATTEMPT_TIMEOUT;

pub(super) struct Spares(Mutex<LruCache<SpareKey, Spare>>);

/// Everything on which the servers based their decision to sign.
#[derive(PartialEq, Eq, Hash)]
struct SpareKey {
    id: String,
    token_digest: String,
    is_owner: bool,
}

struct Spare {
    /// The response with which the spare is handed out.
    leaf: Leaf,
    /// The certificate's ID, resolved so that its service can be checked against `permissions`.
    id: SpiffeId,
    permissions: Watch<Result<ResolvedToken>>,
}

impl Default for Spares {
    fn default() -> Self {
        let mut spares = LruCache::unbounded();
        spares.resize(MAX_SPARES);
        Self(Mutex::new(spares))
    }
}

impl Spares {
    /// Forwards a signing request. If no server answers and the request has `?spare`, responds with the
    /// spare certificate and its key instead.
    pub(super) async fn sign(
        &self,
        api: &AgentApi,
        head: &Parts,
        params: &Params,
        body: axum::body::Body,
    ) -> Reply {
        let body = body::read(body, MAX_BODY_BYTES, BODY_TIMEOUT).await?;
        let request = serde_json::from_slice::<SigningRequest>(&body).ok();
        let id = request.and_then(|request| request.id.parse::<SpiffeId>().ok());
        let token = Bearer::from_request(head, params).client_secret;
        let forwarding = forward_write(api, head, body.into());
        // The servers explain what is wrong with a malformed request.
        let Some((id, token)) = id.zip(token.or_else(|| api.link.default_token())) else {
            return forwarding.await;
        };
        let key = SpareKey {
            id: id.to_string(),
            token_digest: token.digest().expose().into(),
            is_owner: head.extensions.get() == Some(&LocalUser::Owner),
        };
        let has_spare = params.has("spare") && self.usable(&key).is_some();
        let mut offline_since = api.link.offline_since();
        let response = tokio::select! {
            biased;
            _ = offline_since.wait_for(Option::is_some), if has_spare => {
                retryable_error(error!(Unavailable, "no server answers"))
            }
            reply = forwarding => reply.into_response(),
        };
        if response.status().is_success() {
            let issuing =
                clock::with_timeout(SPARE_TIMEOUT, "signing", issue(api, head, &id, &token));
            match issuing.await {
                Ok(spare) => _ = self.0.lock().put(key, spare),
                Err(error) => tracing::warn!(%error, "cannot get a spare certificate for {id}"),
            }
        } else if response.status() == StatusCode::FORBIDDEN {
            self.0.lock().pop(&key);
        } else if is_unanswered(&response)
            && has_spare
            // The token may have lost its right while the request was waiting.
            && let Some(spare) = self.usable(&key)
        {
            return Ok(spare);
        }
        Ok(response)
    }

    /// Returns the response with the spare for `key`, unless it has expired, or its token has lost the
    /// right to it.
    fn usable(&self, key: &SpareKey) -> Option<Response> {
        let mut spares = self.0.lock();
        let Spare {
            leaf,
            id,
            permissions,
        } = spares.get(key)?;
        let authorizer = Result::clone(&permissions.get()).ok()?.authorizer().ok()?;
        authorizer.require_can_act_as(id).ok()?;
        clock::from_rfc3339(&leaf.valid_before).filter(|expiry| *expiry > clock::now())?;
        json(leaf).ok()
    }
}

fn is_unanswered(response: &Response) -> bool {
    [StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT].contains(&response.status())
}

/// Has a new key signed for `id`, with the headers of the client's own request.
async fn issue(api: &AgentApi, head: &Parts, id: &SpiffeId, token: &Secret) -> Result<Spare> {
    let (request, key) = signing_request(id)?;
    let request = SigningRequest {
        id: id.to_string(),
        csr: pem_block("CERTIFICATE REQUEST", &request.csr),
    };
    let request = serde_json::to_vec(&request).map_err(|cause| error!(Internal, "{cause}"))?;
    let mut head = head.clone();
    head.headers.remove(CONTENT_LENGTH);
    let response = forward_write(api, &head, request.into())
        .await
        .into_response();
    let status = response.status();
    let body = body::read(response.into_body(), MAX_BODY_BYTES, BODY_TIMEOUT).await?;
    let leaf = serde_json::from_slice(&body)
        .ok()
        .filter(|_| status.is_success());
    let leaf = leaf.ok_or_else(|| error!(Unavailable, "the server answered {status}"))?;
    let roots = api.mesh.identity().roots().await?.get();
    Ok(Spare {
        id: roots.id_mapping().resolve(id)?.into_owned(),
        leaf: Leaf {
            key: Some(Secret::new(pem_block("PRIVATE KEY", key.secret_der()))),
            ..leaf
        },
        permissions: api.link.watch_permissions(token).await?,
    })
}
