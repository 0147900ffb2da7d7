//! Puts each HTTP request in a trace, and runs the request in a `tracing` span.
//!
//! A hop changes a valid `traceparent` only if it exports a span of its own through OpenTelemetry.
//! Otherwise the next hop's span would name a parent that no tracing backend has seen.

use futures_util::FutureExt;
use http::{HeaderMap, Method, Response, Uri};
use tracing::{Instrument, Span, field};

use super::{
    otel::ExportedSpan,
    trace_context::{TraceContext, TraceId, TraceParent},
};
use crate::{
    dataplane::http::body::Body,
    model::traffic::edge::{Observer, Series},
    runtime::error::Result,
};

tokio::task_local! {
    /// The trace context of the request that this task is handling.
    static INBOUND_CONTEXT: Option<Box<TraceContext>>;
}

/// One hop's part in a request's trace. It holds no allocation if the request has no trace.
pub(crate) struct Trace {
    span: Span,
    pub(super) id: Option<TraceId>,
    /// The context that the handler's own requests inherit. Only the destination's side has one.
    inbound_context: Option<Box<TraceContext>>,
    pub(super) exported: Option<Box<ExportedSpan>>,
}

/// The output of a future that sends or handles a request.
pub(crate) trait MaybeResponse {
    fn response_mut(&mut self) -> Option<&mut Response<Body>>;
}

impl Trace {
    /// Returns the trace of a request that this hop does not record.
    pub(crate) fn none() -> Self {
        Self {
            span: Span::none(),
            id: None,
            inbound_context: None,
            exported: None,
        }
    }

    /// Joins the request's trace or starts one, and updates `headers` for the next hop or the
    /// handler. `is_logged` says whether the request gets a line in the access log.
    pub(super) fn start(
        series: &Series,
        method: &Method,
        uri: &Uri,
        headers: &mut HeaderMap,
        is_logged: bool,
    ) -> Self {
        let is_server = series.observer == Observer::Destination;
        if let Some((exported, context)) = ExportedSpan::start(series, method, uri, headers) {
            context.write(headers);
            return Self {
                span: exported.span().clone(),
                id: Some(context.parent.trace_id),
                inbound_context: is_server.then(|| Box::new(context)),
                exported: Some(exported),
            };
        }

        let span = tracing::debug_span!(
            "request",
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            %method,
            path = uri.path(),
            trace_id = field::Empty,
        );
        let needs_id = is_logged || !span.is_disabled();
        let (id, inbound_context) = if is_server {
            let context = receive(headers, needs_id);
            let id = context.as_ref().map(|context| context.parent.trace_id);
            (id, context.map(Box::new))
        } else {
            (propagate(headers, needs_id), None)
        };
        if let Some(id) = id {
            span.record("trace_id", field::display(id));
        }
        Self {
            span,
            id,
            inbound_context,
            exported: None,
        }
    }

    /// Runs `work`, which sends or handles the request, in this trace.
    ///
    /// This is not an `async fn`, because its future would then be twice the size of `work`.
    pub(crate) fn scope<F>(self, work: F) -> impl Future<Output = F::Output>
    where
        F: Future<Output: MaybeResponse>,
    {
        let exported = self.exported;
        INBOUND_CONTEXT
            .scope(self.inbound_context, work)
            .instrument(self.span)
            .map(move |mut output| {
                if let Some(exported) = exported
                    && let Some(response) = output.response_mut()
                {
                    exported.extend_over(response.body_mut());
                }
                output
            })
    }
}

impl MaybeResponse for Response<Body> {
    fn response_mut(&mut self) -> Option<&mut Response<Body>> {
        Some(self)
    }
}

impl MaybeResponse for Result<Response<Body>> {
    fn response_mut(&mut self) -> Option<&mut Response<Body>> {
        self.as_mut().ok()
    }
}

/// Returns the trace context of the request that the current task is handling.
pub(super) fn inbound_context() -> Option<TraceContext> {
    INBOUND_CONTEXT
        .try_with(|context| context.as_deref().cloned())
        .ok()
        .flatten()
}

/// Returns the context of a request that is about to go to the application.
///
/// A *log-only* trace has no exported spans, and only gives the log lines of several hops the same
/// ID. Its headers are removed here, because the application's tracer would take them for a
/// decision not to sample.
fn receive(headers: &mut HeaderMap, needs_id: bool) -> Option<TraceContext> {
    let Some(context) = TraceContext::read(headers) else {
        return needs_id.then(|| TraceParent::log_only().into());
    };
    context.parent.hide_if_log_only(headers);
    Some(context)
}

/// Returns the trace ID of an outgoing request. A request without a context inherits that of the
/// request being handled. If there is none either, it gets a log-only context if `needs_id`.
fn propagate(headers: &mut HeaderMap, needs_id: bool) -> Option<TraceId> {
    if let Some(parent) = TraceParent::read(headers) {
        return Some(parent.trace_id);
    }
    let context = inbound_context().or_else(|| needs_id.then(|| TraceParent::log_only().into()))?;
    context.write(headers);
    Some(context.parent.trace_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_adds_little_to_the_size_of_a_future() {
        let buffer = [0_u8; 4096];
        let work = async move { Response::new(Body::from(buffer.to_vec())) };
        let size = size_of_val(&work);
        assert!(size_of_val(&Trace::none().scope(work)) <= size + 128);
    }
}
