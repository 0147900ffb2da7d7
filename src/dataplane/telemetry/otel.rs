//! Client and server spans for a host program that has a `tracing-opentelemetry` layer.
//!
//! Names, attributes and statuses follow OpenTelemetry's semantic conventions for HTTP and gRPC.

use std::{
    cell::RefCell,
    pin::Pin,
    task::{self, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, Uri};
use http_body::{Body as _, Frame, SizeHint};
use opentelemetry::{
    Context,
    trace::{self as otel, SpanContext, Status, TraceContextExt},
};
use tracing::{
    Span,
    dispatcher::{self, Dispatch, WeakDispatch},
    field,
};
use tracing_opentelemetry::{OpenTelemetrySpanExt, SetParentError};
use tracing_subscriber::Registry;

use super::{
    recorder::is_grpc_server_error,
    trace::inbound_context,
    trace_context::{TraceContext, TraceId, TraceParent},
};
use crate::{
    dataplane::http::body::Body,
    model::traffic::edge::{Observer, Series},
    policy::error_format::{ErrorFormat, GRPC_STATUS},
    runtime::error::{Error, Result},
};

/// The methods that may appear in a span's name. A caller could invent any number of others.
const KNOWN_METHODS: [&str; 9] = [
    "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE",
];

thread_local! {
    /// The last subscriber that this thread found to have no OpenTelemetry layer.
    ///
    /// The only way to look for the layer is to create a span. Remembering the result spares a
    /// program without the layer an info-level span for every request.
    static WITHOUT_LAYER: RefCell<Option<KnownSubscriber>> = const { RefCell::new(None) };
}

/// The identity of a subscriber.
struct KnownSubscriber {
    registry_address: usize,
    /// Keeps the subscriber's memory allocated, so that no other subscriber gets the same address.
    _allocation: WeakDispatch,
}

/// The span of one request at one hop, which the host program's layer exports.
#[derive(Clone)]
pub(super) struct ExportedSpan {
    span: Span,
    is_server: bool,
}

/// A response body that keeps the request's span open until the body ends.
struct TracedBody {
    body: Body,
    exported: Option<ExportedSpan>,
}

impl ExportedSpan {
    /// Starts the span of a request, and returns it with the context for its children. Returns
    /// `None` if the subscriber has no OpenTelemetry layer, or if a filter rejects the span.
    pub(super) fn start(
        series: &Series,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Option<(Box<Self>, TraceContext)> {
        if !dispatcher::get_default(may_have_layer) {
            return None;
        }
        let is_server = series.observer == Observer::Destination;
        let known_method = KNOWN_METHODS
            .into_iter()
            .find(|known| *known == method.as_str());
        let grpc_method = grpc_method(uri, headers);
        let (prefix, separator, suffix) = match grpc_method {
            Some((service, method)) => (service, '/', method),
            None => (
                known_method.unwrap_or("HTTP"),
                ' ',
                series.destination.name.as_str(),
            ),
        };
        let span = tracing::info_span!(
            "request",
            otel.name = %format_args!("{prefix}{separator}{suffix}"),
            otel.kind = if is_server { "server" } else { "client" },
            meshpact.source = %series.source,
            trace_id = field::Empty,
        );
        if span.is_disabled() {
            return None;
        }

        span.set_attribute("meshpact.observer", series.observer.as_str());
        span.set_attribute("http.request.method", known_method.unwrap_or("_OTHER"));
        // The query string is left out, because it often contains secrets.
        span.set_attribute("url.path", uri.path().to_owned());
        span.set_attribute("server.address", series.destination.name.to_string());
        if let Some((service, method)) = grpc_method {
            span.set_attribute("rpc.system", "grpc");
            span.set_attribute("rpc.service", service.to_owned());
            span.set_attribute("rpc.method", method.to_owned());
        }
        if let Some(parent) = remote_parent(headers, is_server) {
            _ = span.set_parent(Context::new().with_remote_span_context(to_otel(&parent)));
        }

        // Asking for the context starts the span, and the sampler sees the attributes set so far.
        let Some(context) = from_otel(span.context().span().span_context()) else {
            // `set_parent` is called only for its error, which says whether the layer is missing.
            if let Err(SetParentError::LayerNotFound) = span.set_parent(Context::new()) {
                dispatcher::get_default(remember_missing_layer);
            }
            return None;
        };
        span.record("trace_id", field::display(context.parent.trace_id));
        Some((Box::new(Self { span, is_server }), context))
    }

    pub(super) fn span(&self) -> &Span {
        &self.span
    }

    /// Records the head of the response. A 4xx status is an error only on a client span.
    pub(super) fn record_response<B>(&self, response: &Response<B>) {
        let status = response.status();
        self.span
            .set_attribute("http.response.status_code", i64::from(status.as_u16()));
        if status.is_server_error() || (status.is_client_error() && !self.is_server) {
            self.set_error(status.as_str().to_owned(), String::new());
        }
        self.record_grpc_status(response.headers());
    }

    pub(super) fn record_error(&self, error: &Error) {
        self.set_error(format!("{:?}", error.kind()), error.to_string());
    }

    pub(super) fn record_cancellation(&self) {
        self.set_error(
            "Cancelled".into(),
            "the caller gave up before the response arrived".into(),
        );
    }

    /// Records the service that received the request, which is known only after routing.
    pub(super) fn record_destination(&self, series: &Series) {
        self.span
            .set_attribute("meshpact.destination", series.destination.to_string());
    }

    /// Makes the span last until the end of the response's `body`, where gRPC puts its status.
    pub(super) fn extend_over(&self, body: &mut Body) {
        if !body.is_end_stream() {
            *body = Body::wrap(TracedBody {
                body: std::mem::take(body),
                exported: Some(self.clone()),
            });
        }
    }

    /// Records the gRPC status in a response's headers or trailers, if there is one. On a client
    /// span, every status but `OK` is an error. On a server span, only a server error is.
    fn record_grpc_status(&self, fields: &HeaderMap) {
        let Some(status) = fields.get(GRPC_STATUS) else {
            return;
        };
        let Some(code) = status
            .to_str()
            .ok()
            .and_then(|text| text.parse::<u8>().ok())
        else {
            return;
        };
        self.span
            .set_attribute("rpc.grpc.status_code", i64::from(code));
        if is_grpc_server_error(status) || (code != 0 && !self.is_server) {
            self.span
                .set_status(Status::error(format!("gRPC status {code}")));
        }
    }

    fn set_error(&self, error_type: String, description: String) {
        self.span.set_attribute("error.type", error_type);
        self.span.set_status(Status::error(description));
    }
}

impl http_body::Body for TracedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let body = Pin::new(&mut this.body);
        let Some(exported) = &this.exported else {
            return body.poll_frame(cx);
        };
        // The layer takes the last exit from a span as the span's end time.
        let frame = ready!(exported.span.in_scope(|| body.poll_frame(cx)));
        match &frame {
            Some(Ok(frame)) => {
                if let Some(trailers) = frame.trailers_ref() {
                    exported.record_grpc_status(trailers);
                }
            }
            Some(Err(error)) => exported.record_error(error),
            None => {}
        }
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
            this.exported = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Returns false if `subscriber` is known to have no OpenTelemetry layer.
fn may_have_layer(subscriber: &Dispatch) -> bool {
    let Some(address) = registry_address(subscriber) else {
        return false;
    };
    WITHOUT_LAYER.with_borrow(|known| {
        known
            .as_ref()
            .is_none_or(|known| known.registry_address != address)
    })
}

fn remember_missing_layer(subscriber: &Dispatch) {
    let known = registry_address(subscriber).map(|registry_address| KnownSubscriber {
        registry_address,
        _allocation: subscriber.downgrade(),
    });
    WITHOUT_LAYER.set(known);
}

/// Returns the address of the registry on which the layers of `subscriber` are stacked.
fn registry_address(subscriber: &Dispatch) -> Option<usize> {
    let registry = subscriber.downcast_ref::<Registry>()?;
    Some(std::ptr::from_ref(registry).addr())
}

/// Returns the parent for a request's span, or `None` to leave the span under the current one.
fn remote_parent(headers: &HeaderMap, is_server: bool) -> Option<TraceContext> {
    // A log-only trace exists only to give the access log a trace ID, and has no parent span.
    let is_real = |context: &TraceContext| !context.parent.is_log_only();
    let stated = TraceContext::read(headers).filter(is_real);
    if is_server {
        return stated;
    }
    let current =
        trace_id_of(&Context::current()).or_else(|| trace_id_of(&Span::current().context()));
    match (stated, current) {
        // A handler that forwards a request passes on the header that it received. The current span
        // is then a later part of the same trace, and so the better parent.
        (Some(stated), Some(current)) if stated.parent.trace_id == current => None,
        (Some(stated), _) => Some(stated),
        (None, Some(_)) => None,
        (None, None) => inbound_context().filter(is_real),
    }
}

/// Returns the service and the method of a gRPC call.
fn grpc_method<'a>(uri: &'a Uri, headers: &HeaderMap) -> Option<(&'a str, &'a str)> {
    if ErrorFormat::for_request(headers) != ErrorFormat::Grpc {
        return None;
    }
    uri.path().strip_prefix('/')?.split_once('/')
}

fn trace_id_of(context: &Context) -> Option<TraceId> {
    let id = u128::from_be_bytes(context.span().span_context().trace_id().to_bytes());
    (id != 0).then_some(TraceId(id))
}

fn to_otel(context: &TraceContext) -> SpanContext {
    let TraceContext { parent, state } = context;
    let state = state
        .as_ref()
        .and_then(|state| state.to_str().ok()?.parse::<otel::TraceState>().ok());
    SpanContext::new(
        otel::TraceId::from_bytes(parent.trace_id.0.to_be_bytes()),
        otel::SpanId::from_bytes(parent.parent_id.to_be_bytes()),
        otel::TraceFlags::new(parent.flags),
        true, // The context is remote.
        state.unwrap_or_default(),
    )
}

fn from_otel(context: &SpanContext) -> Option<TraceContext> {
    context.is_valid().then(|| TraceContext {
        parent: TraceParent {
            trace_id: TraceId(u128::from_be_bytes(context.trace_id().to_bytes())),
            parent_id: u64::from_be_bytes(context.span_id().to_bytes()),
            // A hop that writes its own header must clear the flags that it does not know.
            flags: u8::from(context.is_sampled()),
        },
        state: HeaderValue::try_from(context.trace_state().header())
            .ok()
            .filter(|state| !state.is_empty()),
    })
}
