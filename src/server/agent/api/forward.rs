//! Forwards API requests from an agent to the servers.
//!
//! A forwarded request keeps its own token. If it has none, it gets the agent's default token. It
//! never gets the token with which the agent authenticates itself to the servers.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    response::Response,
};
use http::{
    HeaderValue, Method, StatusCode,
    header::{EXPECT, HOST, ORIGIN},
    request::Parts,
};
use http_body::Body as _;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio::time::Instant;
use tower_service::Service;

use super::{AgentApi, StaleRead, spare::Spares};
use crate::{
    consul_api::headers::{INDEX_HEADER, is_rejected_without_effect},
    dataplane::http::{body::Body, fields::remove_hop_by_hop},
    remote::client::token_header,
    runtime::{
        backoff::Backoff,
        error::{Result, error},
        lifecycle::Phase,
    },
    server::{
        agent::token_cache::TokenHolder,
        node::{
            api::{
                Api,
                bearer::{Bearer, DEFAULT_TOKEN_HEADER},
                body,
                body::BODY_TIMEOUT,
                reply::{Reply, retryable_error},
                request::{MAX_WAIT, NODE_HEADER, PARTITION_HEADER, Params},
            },
            auth::anonymous_secret,
            local_user::{LocalUser, UNPRIVILEGED_HEADER},
        },
    },
};

/// A request body up to this size is buffered, so that it can be sent again to the next server.
const MAX_BUFFERED_BODY_BYTES: usize = 1 << 20;
/// How often a client's token is resolved again just to keep it in the token cache.
const TOKEN_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// How long a server gets to respond, not counting the wait of a blocking query.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// The time limit for a write whose body is streamed, such as the restore of a snapshot.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long a read may continue after a failover before it is restarted on the new server.
const FAILOVER_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Middleware that puts a request in the agent's partition, unless the request names a partition.
pub(super) async fn set_default_partition(State(api): State<Api>, mut request: Request) -> Request {
    if let Ok(partition) = HeaderValue::from_str(api.partition().as_str()) {
        request
            .headers_mut()
            .entry(PARTITION_HEADER)
            .or_insert(partition);
    }
    request
}

/// Forwards `request` to the servers. A stale read, and any read while no server is reachable, is served
/// by `offline_routes` instead if that router has a route for it.
pub(super) async fn handle(
    api: AgentApi,
    mut offline_routes: Router,
    spares: Arc<Spares>,
    request: Request,
) -> Reply {
    let (mut head, body) = request.into_parts();
    let params = Params::from_request(&head, &api)?;
    remove_hop_by_hop(&mut head.headers);
    // These headers were meant for this agent, which has already handled them. `Host` and `Origin`
    // name the agent, so the server would reject them.
    for name in [HOST, ORIGIN, EXPECT] {
        head.headers.remove(name);
    }
    head.headers
        .insert(NODE_HEADER, percent_encoded(&api.registries.node.name)?);
    if head.extensions.get() != Some(&LocalUser::Owner) {
        head.headers
            .insert(UNPRIVILEGED_HEADER, HeaderValue::from_static("1"));
    }
    if head.method == Method::POST && head.uri.path() == "/v1/meshpact/sign" {
        return spares.sign(&api, &head, &params, body).await;
    }
    if head.method != Method::GET {
        return forward_write(&api, &head, body).await;
    }
    if params.has("consistent") {
        return Ok(forward_read(&api, &head, &params)
            .await
            .unwrap_or_else(retryable_error));
    }
    if view_can_serve(&api, &head, &params).await {
        let mut stale_read = head.clone();
        stale_read.extensions.insert(StaleRead);
        if let Some(response) = read_from_cache(&mut offline_routes, &stale_read).await {
            return Ok(response);
        }
    }
    read_with_fallback(&api, offline_routes, &head, &params).await
}

/// Returns whether the request is a stale read to which the agent's view has the same answer as a
/// server. The view lacks whatever the agent's own token may not read.
async fn view_can_serve(api: &AgentApi, head: &Parts, params: &Params) -> bool {
    let is_discovery = ["/v1/catalog/", "/v1/health/"]
        .iter()
        .any(|prefix| head.uri.path().starts_with(prefix));
    let is_complete = |namespace| api.link.view.has_all_of(&params.partition, &namespace);
    if !is_discovery || !params.allows_stale() || !params.namespace().is_ok_and(is_complete) {
        return false;
    }
    // Only a server knows what is exported to a token from another partition.
    let bearer = Bearer::from_request(head, params);
    let holder = TokenHolder::for_request(bearer.client_secret.as_ref());
    let permissions = api.link.pushed_permissions(holder).await;
    permissions.is_ok_and(|it| it.foreign_partition(&params.partition).is_none())
}

/// Forwards a read, and falls back on the cached catalog if no server can serve it.
///
/// If the cache has nothing newer than the index of a blocking query, the query keeps waiting, and
/// goes back to the servers as soon as they are reachable again.
async fn read_with_fallback(
    api: &AgentApi,
    mut offline_routes: Router,
    head: &Parts,
    params: &Params,
) -> Reply {
    let deadline = Instant::now() + params.wait()?;
    let client_index = params.number("index").ok().flatten();
    let mut offline_since = api.link.offline_since();
    // Each retry also waits until the agent is online again, so this delay need not grow.
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(50));
    loop {
        let was_offline = offline_since.get().is_some();
        let cached = if was_offline {
            read_from_cache(&mut offline_routes, head).await
        } else {
            None
        };
        let fallback = match cached {
            Some(cached) => cached,
            None => {
                let result = tokio::select! {
                    result = forward_read(api, head, params) => result,
                    _ = offline_since.wait_for(Option::is_some), if !was_offline => {
                        Err(error!(Unavailable, "no server answers"))
                    }
                };
                let response = result.unwrap_or_else(retryable_error);
                if !is_rejected_without_effect(&response)
                    || *api.lifecycle.phase().get() != Phase::Running
                {
                    return Ok(response);
                }
                api.link.mark_offline();
                read_from_cache(&mut offline_routes, head)
                    .await
                    .unwrap_or(response)
            }
        };
        let is_unchanged = client_index
            .zip(response_index(&fallback))
            .is_some_and(|(client_index, cached_index)| cached_index <= client_index);
        if !is_unchanged {
            return Ok(fallback);
        }
        tokio::select! {
            _ = offline_since.wait_for(Option::is_none) => backoff.wait().await,
            () = tokio::time::sleep_until(deadline) => {
                return Ok(read_from_cache(&mut offline_routes, head).await.unwrap_or(fallback));
            }
            () = api.lifecycle.reached(Phase::Draining) => return Ok(fallback),
        }
    }
}

/// Serves a read from the cached catalog. Returns `None` if the read is not a discovery request.
async fn read_from_cache(offline_routes: &mut Router, head: &Parts) -> Option<Response> {
    let mut request = Request::new(axum::body::Body::empty());
    *request.uri_mut() = head.uri.clone();
    *request.headers_mut() = head.headers.clone();
    if head.extensions.get::<StaleRead>().is_some() {
        request.extensions_mut().insert(StaleRead);
    }
    let response = offline_routes.call(request).await.ok()?;
    (response.status() != StatusCode::NOT_FOUND).then_some(response)
}

/// Forwards a read. A read is safe to repeat, so it gets as many attempts as there are servers.
async fn forward_read(api: &AgentApi, head: &Parts, params: &Params) -> Result<Response> {
    let client = api.link.client();
    let mut untried_servers = client.server_count();
    let response = loop {
        let failover = client.next_failover();
        let mut node_tokens = api.link.node_tokens();
        let sending = client.dispatch(MAX_WAIT + RESPONSE_TIMEOUT, || {
            Some(build_request(api, head, Body::empty()))
        });
        // A server that hangs would hold a blocking query for its whole wait, so restart this
        // read whenever the client switches to another server. If `sending` itself caused the
        // switch, it is already using the new server, and the grace period gives it time to finish.
        let server_abandoned = async {
            failover.await;
            tokio::time::sleep(FAILOVER_GRACE_PERIOD).await;
        };
        let result = tokio::select! {
            result = sending => result,
            () = server_abandoned => continue,
            // A blocking query must not outlive the default token that it was sent with.
            _ = node_tokens.changed() => continue,
            () = api.lifecycle.reached(Phase::Draining) => {
                return Err(error!(Unavailable, "the agent is stopping"));
            }
        };
        untried_servers -= 1;
        match result {
            Ok((response, _)) => break into_client_response(response),
            Err(error) if untried_servers == 0 => return Err(error),
            Err(_) => {}
        }
    };
    // Cache the service and the client's token, so that the agent can serve the same request again
    // if it goes offline. `mesh` is true if the request is for the service's mTLS endpoints.
    if let Some((name, mesh)) = requested_service(head)
        && let Some(index) = response_index(&response)
    {
        api.link
            .refresh_if_older(&params.service_key(&name)?, mesh, index)
            .await;
        let bearer = Bearer::from_request(head, params);
        let holder = TokenHolder::for_request(bearer.client_secret.as_ref());
        _ = api.link.resolve_token(holder, TOKEN_REFRESH_INTERVAL).await;
    }
    Ok(response)
}

/// Forwards a write. A small body is buffered, so that the write can fail over. A body that is
/// large or of unknown size is streamed to one server.
pub(super) async fn forward_write(api: &AgentApi, head: &Parts, body: axum::body::Body) -> Reply {
    let client = api.link.client();
    // The request has not been authenticated yet, so limit how many bodies are buffered at once.
    let buffer_permit = api.try_acquire_body_permit();
    let max_buffered_bytes = if buffer_permit.is_some() {
        MAX_BUFFERED_BODY_BYTES as u64
    } else {
        0
    };
    let (response, _) = if body
        .size_hint()
        .upper()
        .is_some_and(|size| size <= max_buffered_bytes)
    {
        let buffered = body::read(body, MAX_BUFFERED_BODY_BYTES, BODY_TIMEOUT).await?;
        let make_request = || Some(build_request(api, head, buffered.clone().into()));
        client.dispatch(RESPONSE_TIMEOUT, make_request).await?
    } else {
        let mut stream = Some(Body::wrap(body));
        let make_request = || Some(build_request(api, head, stream.take()?));
        client.dispatch(UPLOAD_TIMEOUT, make_request).await?
    };
    Ok(into_client_response(response))
}

/// Builds the request for a server from the client's `head`, and adds the agent's default token in
/// a header of its own, so that any token from the client is left in place.
fn build_request(api: &AgentApi, head: &Parts, body: Body) -> Result<http::Request<Body>> {
    let path_and_query = head
        .uri
        .path_and_query()
        .filter(|target| target.path().starts_with('/'))
        .ok_or_else(|| error!(Invalid, "the request has no path"))?;
    let mut request = http::Request::new(body);
    *request.uri_mut() = path_and_query.clone().into();
    *request.method_mut() = head.method.clone();
    *request.headers_mut() = head.headers.clone();
    let default_token = api.link.node_tokens().get().default.clone();
    let header = token_header(&default_token.unwrap_or_else(anonymous_secret))?;
    request.headers_mut().insert(DEFAULT_TOKEN_HEADER, header);
    Ok(request)
}

fn percent_encoded(text: &str) -> Result<HeaderValue> {
    let encoded = utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    encoded
        .try_into()
        .map_err(|cause| error!(Internal, "{cause}"))
}

fn into_client_response(mut response: http::Response<hyper::body::Incoming>) -> Response {
    remove_hop_by_hop(response.headers_mut());
    response.map(axum::body::Body::new)
}

fn response_index(response: &Response) -> Option<u64> {
    let header = response.headers().get(INDEX_HEADER)?;
    header.to_str().ok()?.parse().ok()
}

/// If the request looks up one service, returns the name of that service, and whether the request
/// is for the endpoints that accept mTLS for it.
fn requested_service(head: &Parts) -> Option<(String, bool)> {
    let path = head.uri.path();
    let (kind, name) = path
        .strip_prefix("/v1/health/")
        .or(path.strip_prefix("/v1/catalog/"))?
        .split_once('/')?;
    let name = percent_decode_str(name).decode_utf8().ok()?.into_owned();
    ["service", "checks", "connect"]
        .contains(&kind)
        .then_some((name, kind == "connect"))
}
