//! What an agent passes on to the servers. A request keeps its own token, or else gets the agent's default token.
//! It never gets the token with which the agent itself calls the servers.

use std::time::Duration;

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

use super::AgentApi;
use crate::{
    consul_api::headers::{INDEX_HEADER, is_turned_away},
    dataplane::http::{body::Body, fields::remove_hop_by_hop},
    remote::client::token_header,
    runtime::{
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
                reply::{Reply, turned_away},
                request::{MAX_WAIT, NODE_HEADER, PARTITION_HEADER, Params},
            },
            auth::anonymous_secret,
            local_user::{LocalUser, UNPRIVILEGED_HEADER},
        },
    },
};

/// A body up to this size is kept, so that it can go to the next server.
const MAX_KEPT_BYTES: usize = 1 << 20;
const RIGHTS_AGE: Duration = Duration::from_secs(60);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(1800);
/// Between the attempts of a read whose server has failed.
const RETRY: Duration = Duration::from_millis(50);

pub(super) async fn into_own_partition(State(api): State<Api>, mut request: Request) -> Request {
    if let Ok(own) = HeaderValue::from_str(api.partition().as_str()) {
        request.headers_mut().entry(PARTITION_HEADER).or_insert(own);
    }
    request
}

/// `discovery` answers what it can while the servers are away.
pub(super) async fn pass_on(api: AgentApi, mut discovery: Router, request: Request) -> Reply {
    let (mut head, body) = request.into_parts();
    let params = Params::of(&head, &api)?;
    remove_hop_by_hop(&mut head.headers);
    // They have passed this agent's guard, and are not the server's name.
    [HOST, ORIGIN, EXPECT]
        .into_iter()
        .for_each(|name| _ = head.headers.remove(name));
    head.headers
        .insert(NODE_HEADER, escaped(&api.agents.node.name)?);
    if head.extensions.get() != Some(&LocalUser::Owner) {
        head.headers
            .insert(UNPRIVILEGED_HEADER, HeaderValue::from_static("1"));
    }
    if head.method != Method::GET {
        return write(&api, &head, body).await;
    }
    if params.has("consistent") {
        return Ok(read(&api, &head, &params).await.unwrap_or_else(turned_away));
    }
    let (uplink, until, known) = (
        &api.uplink,
        Instant::now() + params.wait()?,
        params.number("index"),
    );
    let (mut away, known) = (uplink.away_since(), known.ok().flatten());
    loop {
        let was_away = away.get().is_some();
        let mut stale = if was_away {
            last_view(&mut discovery, &head).await
        } else {
            None
        };
        if stale.is_none() {
            let outcome = tokio::select! {
                outcome = read(&api, &head, &params) => outcome,
                _ = away.wait_for(Option::is_some), if !was_away => Err(error!(Unavailable, "no server answers")),
            };
            let response = outcome.unwrap_or_else(turned_away);
            if !is_turned_away(&response) || *api.lifecycle.phase().get() != Phase::Running {
                return Ok(response);
            }
            uplink.note_absence();
            stale = last_view(&mut discovery, &head).await.or(Some(response));
        }
        let Some(stale) = stale else { continue };
        if known
            .zip(index_of(&stale))
            .is_none_or(|(known, index)| index > known)
        {
            return Ok(stale);
        }
        tokio::select! {
            _ = away.wait_for(Option::is_none) => tokio::time::sleep(RETRY).await,
            () = tokio::time::sleep_until(until) => return Ok(last_view(&mut discovery, &head).await.unwrap_or(stale)),
            () = api.lifecycle.reached(Phase::Draining) => return Ok(stale),
        }
    }
}

/// `None` for what is not discovery.
async fn last_view(discovery: &mut Router, head: &Parts) -> Option<Response> {
    let mut request = Request::new(axum::body::Body::empty());
    (*request.uri_mut(), *request.headers_mut()) = (head.uri.clone(), head.headers.clone());
    discovery
        .call(request)
        .await
        .ok()
        .filter(|response| response.status() != StatusCode::NOT_FOUND)
}

async fn read(api: &AgentApi, head: &Parts, params: &Params) -> Result<Response> {
    let (uplink, client) = (&api.uplink, api.uplink.client());
    let mut attempts = client.server_count();
    loop {
        let moved_on = client.moved_on();
        let mut node_tokens = uplink.node_tokens();
        let sent = client.dispatch(MAX_WAIT + WRITE_TIMEOUT, || {
            Some(request(api, head, Body::empty()))
        });
        // A frozen server would hold the query for its whole wait. `dispatch` itself moves on too, and is then
        // left to finish.
        let frozen = async {
            moved_on.await;
            tokio::time::sleep(10 * RETRY).await;
        };
        let outcome = tokio::select! {
                    outcome = sent => outcome,
                    () = frozen => continue,
        // A waiting query must not outlive the default token that it was sent with.
        _ = node_tokens.changed() => continue,
                    () = api.lifecycle.reached(Phase::Draining) => return Err(error!(Unavailable, "the agent is stopping")),
                };
        attempts -= 1;
        match outcome {
            Ok((response, _)) => {
                let response = passed_back(response);
                if let Some(((name, mesh), index)) = looked_up(head).zip(index_of(&response)) {
                    uplink.catch_up(&params.service(&name)?, mesh, index).await;
                    // So that this caller is known if the servers go away.
                    _ = uplink
                        .rights(
                            TokenHolder::of_request(Bearer::of(head, params).shown.as_ref()),
                            RIGHTS_AGE,
                        )
                        .await;
                }
                return Ok(response);
            }
            Err(error) if attempts == 0 => return Err(error),
            Err(_) => {}
        }
    }
}

async fn write(api: &AgentApi, head: &Parts, body: axum::body::Body) -> Reply {
    let client = api.uplink.client();
    // Nobody has looked at the token yet, so only so many are kept at once.
    let place = api.room_for_a_body();
    let room = if place.is_some() {
        MAX_KEPT_BYTES as u64
    } else {
        0
    };
    let sent = if body.size_hint().upper().is_some_and(|size| size <= room) {
        let kept = body::read(body, MAX_KEPT_BYTES, BODY_TIMEOUT).await?;
        client
            .dispatch(WRITE_TIMEOUT, || {
                Some(request(api, head, kept.clone().into()))
            })
            .await
    } else {
        let mut once = Some(Body::wrap(body));
        client
            .dispatch(UPLOAD_TIMEOUT, || Some(request(api, head, once.take()?)))
            .await
    };
    Ok(passed_back(sent?.0))
}

fn request(api: &AgentApi, head: &Parts, body: Body) -> Result<http::Request<Body>> {
    let target = head
        .uri
        .path_and_query()
        .filter(|target| target.path().starts_with('/'));
    let mut request = http::Request::new(body);
    *request.uri_mut() = target
        .ok_or_else(|| error!(Invalid, "the request has no path"))?
        .clone()
        .into();
    (*request.method_mut(), *request.headers_mut()) = (head.method.clone(), head.headers.clone());
    let default_token = api
        .uplink
        .node_tokens()
        .get()
        .default
        .clone()
        .unwrap_or_else(anonymous_secret);
    request
        .headers_mut()
        .insert(DEFAULT_TOKEN_HEADER, token_header(&default_token)?);
    Ok(request)
}

fn escaped(text: &str) -> Result<HeaderValue> {
    let escaped = utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    escaped
        .try_into()
        .map_err(|cause| error!(Internal, "{cause}"))
}

fn passed_back(mut response: http::Response<hyper::body::Incoming>) -> Response {
    remove_hop_by_hop(response.headers_mut());
    response.map(axum::body::Body::new)
}

fn index_of(response: &Response) -> Option<u64> {
    response
        .headers()
        .get(INDEX_HEADER)?
        .to_str()
        .ok()?
        .parse()
        .ok()
}

/// The service that a request is about, and whether it asks for those that accept mTLS.
fn looked_up(head: &Parts) -> Option<(String, bool)> {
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
