//! The handlers for `/v1/session`.

use std::{ops::RangeInclusive, time::Duration};

use axum::extract::Path;
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::ServerApi;
use crate::{
    model::{
        Period,
        document::{Document, UnknownKeys, Value},
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
    server::{
        control::kv::{
            sessions::{Behavior, Session},
            table::KvScope,
        },
        node::{
            api::{
                reply::{ErrorResponse, RenderedResponse, Reply, json},
                request::{Params, RawBody},
            },
            auth::{
                authorizer::AclObject,
                rules::{Level, Resource},
            },
            protocol::LIVENESS_CHECK,
        },
    },
};

/// The TTLs that a session may have. A TTL of zero is also accepted, and means no TTL.
const TTL_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(24 * 3600);
/// How long the keys of an ended session cannot be locked, unless the session says otherwise.
const DEFAULT_LOCK_DELAY: Duration = Duration::from_secs(15);
const MAX_BODY_BYTES: usize = 8 << 10;

/// The body of `/v1/session/create`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct SessionRequest {
    name: String,
    pub(crate) node: String,
    checks: Option<Vec<String>>,
    node_checks: Option<Vec<String>>,
    service_checks: Vec<ServiceCheck>,
    lock_delay: Option<Document>,
    behavior: Behavior,
    #[serde(rename = "TTL")]
    ttl: String,
}

#[derive(Deserialize)]
struct ServiceCheck {
    #[serde(rename = "ID")]
    id: String,
}

impl SessionRequest {
    /// Parses the body. The session's node defaults to the node that received the request.
    pub(crate) fn parse(params: &Params, body: &RawBody) -> Result<Self> {
        ensure!(
            body.0.len() <= MAX_BODY_BYTES,
            TooLarge,
            "a session's body is over {MAX_BODY_BYTES} bytes"
        );
        let request: Self = body.json_or_empty()?.parse_lenient()?;
        Ok(if request.node.is_empty() {
            Self {
                node: params.node.clone(),
                ..request
            }
        } else {
            request
        })
    }

    /// Returns the lock delay. A JSON number is in nanoseconds, except that a number below 1000 is
    /// in seconds.
    fn lock_delay(&self) -> Result<Duration> {
        let Some(document) = &self.lock_delay else {
            return Ok(DEFAULT_LOCK_DELAY);
        };
        let delay = document
            .read::<Period>(UnknownKeys::Refuse)
            .at("LockDelay")?
            .0;
        let means_seconds =
            matches!(document.value, Value::Number(_)) && delay < Duration::from_nanos(1000);
        Ok(if means_seconds {
            // The number was parsed as nanoseconds, so scale it to the same number of seconds.
            delay * 1_000_000_000
        } else {
            delay
        })
    }
}

/// Creates a session. Unless the body has `Checks` or `NodeChecks`, the session depends on its
/// node's liveness check.
pub(super) async fn create(api: ServerApi, params: Params, body: RawBody) -> Reply {
    let request = SessionRequest::parse(&params, &body)?;
    let lock_delay = request
        .lock_delay()?
        .as_nanos()
        .try_into()
        .unwrap_or(u64::MAX);
    let SessionRequest {
        name,
        node,
        checks,
        node_checks,
        service_checks,
        behavior,
        ttl,
        ..
    } = request;
    if !ttl.is_empty()
        && !ttl
            .parse::<Period>()
            .is_ok_and(|ttl| ttl.0.is_zero() || TTL_RANGE.contains(&ttl.0))
    {
        // Patroni, a PostgreSQL cluster manager that uses Consul's API, recognises an invalid TTL
        // by this status and by the start of the message.
        let message = format!(
            "Invalid Session TTL {}: it must be from 10s to 24h",
            Quoted(&ttl)
        );
        return Err(ErrorResponse(RenderedResponse::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            message,
        )));
    }
    let default_check = (checks.is_none() && node_checks.is_none()).then(|| LIVENESS_CHECK.into());
    let listed_checks = checks
        .into_iter()
        .chain(node_checks)
        .flatten()
        .chain(service_checks.into_iter().map(|check| check.id));
    let node_checks = default_check.into_iter().chain(listed_checks).collect();
    let session = Session {
        name,
        node,
        node_checks,
        lock_delay,
        behavior,
        ttl,
        ..Session::default()
    };
    json(&json!({"ID": api.server.kv.create_session(&params.kv_scope()?, session).await?}))
}

pub(super) async fn destroy(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    authorize_change(&api, &params.kv_scope()?, &id)?;
    api.server
        .kv
        .destroy_session(&params.kv_scope()?, &id)
        .await?;
    json(&true)
}

pub(super) async fn renew(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    authorize_change(&api, &params.kv_scope()?, &id)?;
    let renewed = api
        .server
        .kv
        .renew_session(&params.kv_scope()?, &id)
        .await?;
    json(&[renewed.ok_or_else(|| error!(NotFound, "Session id {} not found", Quoted(&id)))?])
}

/// Returns a list that holds the session `id`, or an empty list if there is no such session or the
/// token may not read it.
pub(super) async fn info(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    query_sessions(&api, &params, move |session| session.id == id).await
}

/// Lists the sessions of `node`, or of all nodes if the path names none.
pub(crate) async fn list(api: ServerApi, node: Option<Path<String>>, params: Params) -> Reply {
    query_sessions(&api, &params, move |session| {
        node.as_ref()
            .is_none_or(|node| node.eq_ignore_ascii_case(&session.node))
    })
    .await
}

/// Checks that the token may write the sessions of the node that the session `id` belongs to.
/// Succeeds if there is no such session.
fn authorize_change(api: &ServerApi, scope: &KvScope, id: &str) -> Result<()> {
    match api.server.kv.table.session(scope, id) {
        Some(session) => api
            .authorizer
            .require(Level::Write, session_resource(scope).named(&session.node)),
        None => Ok(()),
    }
}

/// Runs a blocking query for the selected sessions that the token may read.
async fn query_sessions(
    api: &ServerApi,
    params: &Params,
    is_selected: impl Fn(&Session) -> bool + Send + Sync + 'static,
) -> Reply {
    let table = api.server.kv.table.clone();
    let authorizer = api.authorizer.clone();
    let scope = params.kv_scope()?;
    api.blocking_query(
        params,
        async { Ok(api.server.kv.table.watch_sessions()) },
        move |_| {
            let is_readable = |session: &Session| {
                authorizer.allows(Level::Read, session_resource(&scope).named(&session.node))
            };
            RenderedResponse::list(
                table
                    .sessions(&scope)
                    .iter()
                    .filter(|session| is_selected(session) && is_readable(session)),
            )
        },
    )
    .await
}

/// Returns the ACL resource that stands for all sessions in `scope`.
pub(super) fn session_resource(scope: &KvScope) -> AclObject<'_> {
    Resource::Session
        .in_partition(&scope.partition)
        .in_namespace(scope.namespace.as_str())
}
