//! Takes the place of `otel.rs` when the feature `opentelemetry` is off.

use http::{HeaderMap, Method, Response, Uri};
use tracing::Span;

use super::trace_context::TraceContext;
use crate::{dataplane::http::body::Body, model::traffic::edge::Series, runtime::error::Error};

/// This enum has no variants, so no exported span can exist, and the compiler removes the code that
/// handles one.
#[derive(Clone)]
pub(super) enum ExportedSpan {}

impl ExportedSpan {
    pub(super) fn start(
        _: &Series,
        _: &Method,
        _: &Uri,
        _: &HeaderMap,
    ) -> Option<(Box<Self>, TraceContext)> {
        None
    }

    pub(super) fn span(&self) -> &Span {
        match *self {}
    }

    pub(super) fn record_response<B>(&self, _: &Response<B>) {}

    pub(super) fn record_error(&self, _: &Error) {}

    pub(super) fn record_cancellation(&self) {}

    pub(super) fn record_destination(&self, _: &Series) {}

    pub(super) fn extend_over(&self, _: &mut Body) {}
}
