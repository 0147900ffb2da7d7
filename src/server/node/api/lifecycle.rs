//! The handlers that concern the running process: whether it is ready, reloading its files, and
//! leaving the cluster.

use axum::response::IntoResponse;
use http::StatusCode;

use super::{
    Api, audit,
    reply::{Reply, empty_response},
};
use crate::runtime::{error::error, lifecycle::Phase};

/// Handles `/ready`. A server that cannot reach its store is not ready, because it refuses most
/// requests. An agent stays ready without its servers, because its machine has no other agent to use.
pub(super) async fn ready(api: Api) -> Reply {
    let (status, text) = if *api.lifecycle.phase().get() != Phase::Running {
        (StatusCode::SERVICE_UNAVAILABLE, "this node is stopping\n")
    } else if api.role.is_server() && api.role.stale_for().is_some() {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the store is unreachable\n",
        )
    } else {
        (StatusCode::OK, "ready\n")
    };
    Ok((status, text).into_response())
}

pub(super) async fn reload(api: Api) -> Reply {
    api.audit.note(audit::RELOAD);
    empty_response(api.loader.reload().await)
}

/// Takes an agent out of its cluster, and then has the host program stop the agent.
pub(super) async fn leave(api: Api) -> Reply {
    if api.role.is_server() {
        let error = error!(
            Unsupported,
            "a server cannot leave by itself; stop it, and then force it to leave through another server"
        );
        return Err(error.into());
    }
    let stop = api.loader.hooks.on_leave.clone();
    let stop =
        stop.ok_or_else(|| error!(Unsupported, "only its host program can stop this agent"))?;
    api.audit.note("leave the cluster");
    // The agent sends no more heartbeats once it has begun to leave. So it has to stop even if the
    // servers cannot be told, or if this request's client disconnects.
    let role = api.role.clone();
    let leaving = tokio::spawn(async move {
        let outcome = role.leave().await;
        stop();
        outcome
    });
    let outcome = leaving.await;
    empty_response(outcome.map_err(|cause| error!(Internal, "leaving was cut short: {cause}"))?)
}
