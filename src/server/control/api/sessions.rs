//! `/v1/session`.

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
                authorizer::Object,
                rules::{Level, Resource},
            },
            protocol::LIVENESS_CHECK,
        },
    },
};

const TTLS: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(24 * 3600);
const USUAL_LOCK_DELAY: Duration = Duration::from_secs(15);
const MAX_TEXT_BYTES: usize = 8 << 10;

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
    pub(crate) fn read(params: &Params, content: &RawBody) -> Result<Self> {
        ensure!(
            content.0.len() <= MAX_TEXT_BYTES,
            TooLarge,
            "a session's body is over {MAX_TEXT_BYTES} bytes"
        );
        let wanted: Self = content.json_or_nothing()?.lenient()?;
        Ok(if wanted.node.is_empty() {
            Self {
                node: params.node.clone(),
                ..wanted
            }
        } else {
            wanted
        })
    }

    fn lock_delay(&self) -> Result<Duration> {
        let Some(given) = &self.lock_delay else {
            return Ok(USUAL_LOCK_DELAY);
        };
        let delay = given.read::<Period>(UnknownKeys::Refuse).at("LockDelay")?.0;
        let means_seconds =
            matches!(given.value, Value::Number(_)) && delay < Duration::from_nanos(1000);
        Ok(if means_seconds {
            delay * 1_000_000_000
        } else {
            delay
        })
    }
}

pub(super) async fn create(api: ServerApi, params: Params, content: RawBody) -> Reply {
    let wanted = SessionRequest::read(&params, &content)?;
    let lock_delay = wanted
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
    } = wanted;
    if !ttl.is_empty()
        && !ttl
            .parse::<Period>()
            .is_ok_and(|ttl| ttl.0.is_zero() || TTLS.contains(&ttl.0))
    {
        // Patroni knows this status and the first words.
        let words = format!(
            "Invalid Session TTL {}: it must be from 10s to 24h",
            Quoted(&ttl)
        );
        return Err(ErrorResponse(RenderedResponse::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            words,
        )));
    }
    let usual = (checks.is_none() && node_checks.is_none()).then(|| LIVENESS_CHECK.into());
    let named = checks
        .into_iter()
        .chain(node_checks)
        .flatten()
        .chain(service_checks.into_iter().map(|it| it.id));
    let node_checks = usual.into_iter().chain(named).collect();
    let session = Session {
        name,
        node,
        node_checks,
        lock_delay,
        behavior,
        ttl,
        ..Session::default()
    };
    json(&json!({"ID": api.server.kv.create_session(&params.space()?, session).await?}))
}

pub(super) async fn destroy(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    authorize_change(&api, &params.space()?, &id)?;
    api.server.kv.destroy_session(&params.space()?, &id).await?;
    json(&true)
}

pub(super) async fn renew(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    authorize_change(&api, &params.space()?, &id)?;
    let renewed = api.server.kv.renew_session(&params.space()?, &id).await?;
    json(&[renewed.ok_or_else(|| error!(NotFound, "Session id {} not found", Quoted(&id)))?])
}

pub(super) async fn info(api: ServerApi, Path(id): Path<String>, params: Params) -> Reply {
    those(&api, &params, move |session| session.id == id).await
}

pub(crate) async fn list(api: ServerApi, node: Option<Path<String>>, params: Params) -> Reply {
    those(&api, &params, move |session| {
        node.as_ref()
            .is_none_or(|node| node.eq_ignore_ascii_case(&session.node))
    })
    .await
}

fn authorize_change(api: &ServerApi, space: &KvScope, id: &str) -> Result<()> {
    match api.server.kv.table.session(space, id) {
        Some(session) => api
            .rights
            .need(Level::Write, sessions_in(space).named(&session.node)),
        None => Ok(()),
    }
}

async fn those(
    api: &ServerApi,
    params: &Params,
    wanted: impl Fn(&Session) -> bool + Send + Sync + 'static,
) -> Reply {
    let (table, rights, space) = (
        api.server.kv.table.clone(),
        api.rights.clone(),
        params.space()?,
    );
    api.block(
        params,
        async { Ok(api.server.kv.table.watch_sessions()) },
        move |_| {
            let readable = |session: &Session| {
                rights.allow(Level::Read, sessions_in(&space).named(&session.node))
            };
            RenderedResponse::list(
                table
                    .sessions(&space)
                    .iter()
                    .filter(|session| wanted(session) && readable(session)),
            )
        },
    )
    .await
}

pub(super) fn sessions_in(space: &KvScope) -> Object<'_> {
    Resource::Session
        .of(&space.partition)
        .within(space.namespace.as_str())
}
