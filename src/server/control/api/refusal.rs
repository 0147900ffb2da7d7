//! Responds with 403 while the backend of a part that controls access refuses this server.
//!
//! A part marks its watch as refused when its backend no longer accepts this process's credentials.
//! The last value may then allow callers whose access has been withdrawn. The server responds with
//! 403 instead of that value. Proxies in other processes then reject all callers after a grace
//! period, as the host program's own workloads do.

use std::sync::Arc;

use crate::{
    runtime::{
        error::{Error, Result, error},
        watch::Watch,
    },
    server::node::api::{
        Api,
        blocking::with_index_headers,
        reply::{ErrorResponse, RenderedResponse, Reply},
        request::Params,
    },
};

/// Like [`Api::blocking_query`], but responds with 403 while the watch is refused. The start of a
/// refusal wakes the query, and so does its end.
pub(super) async fn blocking_query<T: Send + Sync + 'static>(
    api: &Api,
    params: &Params,
    open_watch: impl Future<Output = Result<Watch<T>>>,
    render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let (response, index) = wait_for_index(api, params, open_watch, render).await?;
    Ok(with_index_headers(response, index))
}

/// Runs a query like [`blocking_query`], but returns the result and its index separately.
pub(super) async fn wait_for_index<T: Send + Sync + 'static>(
    api: &Api,
    params: &Params,
    open_watch: impl Future<Output = Result<Watch<T>>>,
    render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
) -> Result<(RenderedResponse, u64), ErrorResponse> {
    let open = async {
        let watch = open_watch.await?;
        Ok(Watch::derive_always(
            (watch.refused(), watch),
            |(is_refused, value)| (!*is_refused).then_some(value),
        ))
    };
    let render = move |value: &Option<Arc<T>>| match value {
        Some(value) => render(value),
        None => refusal().into(),
    };
    api.wait_for_index(params, open, render).await
}

/// Returns the current value of `watch`, or fails with `Denied` if the watch is refused.
pub(super) fn current<T: Send + Sync + 'static>(watch: &Watch<T>) -> Result<Arc<T>> {
    if *watch.refused().get() {
        return Err(refusal());
    }
    Ok(watch.get())
}

pub(super) fn refusal() -> Error {
    error!(
        Denied,
        "the server reads this from a backend that refuses the server's own credentials"
    )
}
