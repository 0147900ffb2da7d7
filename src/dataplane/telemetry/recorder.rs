//! Recorders that count one connection or request and write its access log line.
//!
//! A recorder finishes its work when it is dropped, so cancelled connections and requests are
//! recorded too.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Uri};
use tokio::time::Instant;
use tracing::Level;

use super::{
    meters::Meter,
    otel::ExportedSpan,
    trace::Trace,
    trace_context::{TraceId, TraceParent},
};
use crate::{
    model::traffic::edge::Observer,
    policy::{
        error_format::{ErrorFormat, GRPC_STATUS, is_denial},
        intentions::normalize::Refusal,
    },
    runtime::error::{Error, ErrorKind},
};

/// The `tracing` target of the access log.
const ACCESS_LOG_TARGET: &str = "meshpact::access";
/// The gRPC status codes that OpenTelemetry classifies as server errors: `UNKNOWN`,
/// `DEADLINE_EXCEEDED`, `UNIMPLEMENTED`, `INTERNAL`, `UNAVAILABLE` and `DATA_LOSS`.
const GRPC_SERVER_ERRORS: [&str; 6] = ["2", "4", "12", "13", "14", "15"];

/// How a connection or request ended.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Ok,
    Error,
    Denied,
    /// The request was over a limit of its destination, which is not a failure of the service.
    Limited,
    Cancelled,
}

/// Records one connection. "Sent" is always the direction from the source to the destination,
/// whichever end is recording.
pub(crate) struct ConnectionRecorder {
    meter: Arc<Meter>,
    started: Instant,
    bytes_sent: u64,
    bytes_received: u64,
    failure: Option<Error>,
    has_finished_writing: bool,
}

/// Records an outbound connection attempt that fails or is cancelled. An attempt that succeeds is
/// not counted here, because the open connection has its own [`ConnectionRecorder`].
pub(crate) struct AttemptRecorder {
    /// The meter that a failure is counted in, or `None` once the attempt has succeeded or failed.
    meter: Option<Arc<Meter>>,
    started: Instant,
}

/// Records one HTTP request. The request counts as cancelled unless a method sets another outcome.
pub(crate) struct RequestRecorder {
    meter: Arc<Meter>,
    started: Instant,
    outcome: Outcome,
    /// The fields for the access log, or `None` if that log is disabled.
    log_fields: Option<Box<AccessLogFields>>,
    /// The request's span, or `None` unless the host program exports spans with OpenTelemetry.
    exported: Option<Box<ExportedSpan>>,
}

struct AccessLogFields {
    method: Method,
    uri: Uri,
    trace_id: Option<TraceId>,
    status: Option<StatusCode>,
    error: Option<Error>,
}

impl Outcome {
    fn from_error(error: &Error) -> Self {
        if error.kind() == ErrorKind::Denied {
            Self::Denied
        } else {
            Self::Error
        }
    }

    /// Adds the outcome to the error or denial counter of `meter`, unless it is a success.
    fn count(self, meter: &Meter) {
        match self {
            // Cancellations count as errors, because the only sign of a hung service is that its
            // callers give up.
            Self::Error | Self::Cancelled => _ = meter.counts.errors.fetch_add(1, Relaxed),
            Self::Denied => _ = meter.counts.denials.fetch_add(1, Relaxed),
            Self::Ok | Self::Limited => {}
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Denied => "denied",
            Self::Limited => "limited",
            Self::Cancelled => "cancelled",
        }
    }
}

impl ConnectionRecorder {
    pub(crate) fn new(meter: Arc<Meter>) -> Self {
        meter.counts.connections.fetch_add(1, Relaxed);
        Self {
            meter,
            started: Instant::now(),
            bytes_sent: 0,
            bytes_received: 0,
            failure: None,
            has_finished_writing: false,
        }
    }

    pub(crate) fn record_connect_latency(&self, latency: Duration) {
        self.meter.counts.record_latency(latency);
    }

    /// Records that the connection has failed. Only the first failure is counted.
    pub(crate) fn fail(&mut self, error: &Error) {
        if self.failure.is_none() {
            Outcome::from_error(error).count(&self.meter);
            self.failure = Some(error.clone());
        }
    }

    /// Marks the connection as denied in the access log without counting a denial. The denial is
    /// counted for the request that gets the 403.
    pub(crate) fn log_denial(&mut self, denial: &Error) {
        self.failure = Some(denial.clone());
    }

    pub(crate) fn record_end_of_writing(&mut self) {
        self.has_finished_writing = true;
    }

    /// Records the end of the incoming stream.
    ///
    /// On the client's side, the connection counts as failed if the server closes first without
    /// having sent anything. That is what a caller sees when the application behind a sidecar is
    /// down.
    pub(crate) fn record_end_of_reading(&mut self) {
        if self.meter.series.observer == Observer::Source
            && self.bytes_received == 0
            && !self.has_finished_writing
        {
            self.fail(&Error::new(
                ErrorKind::Unavailable,
                "the server closed the connection without sending anything",
            ));
        }
    }

    /// Records a read error as a failure if no bytes have been received yet. A server denies a TCP
    /// connection by closing it without sending anything, so this is the client's only sign of a
    /// denial.
    pub(crate) fn record_read_error(&mut self, kind: ErrorKind, cause: &io::Error) {
        if self.bytes_received == 0 {
            self.fail(&Error::new(kind, cause));
        }
    }

    /// Counts bytes read from the socket that faces the other service. At a gateway, that is the
    /// caller's socket.
    pub(crate) fn record_read(&mut self, bytes: usize) {
        self.record_bytes(bytes as u64, self.meter.series.observer != Observer::Source);
    }

    pub(crate) fn record_written(&mut self, bytes: usize) {
        self.record_bytes(bytes as u64, self.meter.series.observer == Observer::Source);
    }

    fn record_bytes(&mut self, bytes: u64, is_towards_destination: bool) {
        let counts = &self.meter.counts;
        let (connection_total, edge_total) = if is_towards_destination {
            (&mut self.bytes_sent, &counts.bytes_sent)
        } else {
            (&mut self.bytes_received, &counts.bytes_received)
        };
        *connection_total += bytes;
        edge_total.fetch_add(bytes, Relaxed);
    }
}

impl Drop for ConnectionRecorder {
    fn drop(&mut self) {
        let outcome = self
            .failure
            .as_ref()
            .map_or(Outcome::Ok, Outcome::from_error);
        let series = &self.meter.series;
        tracing::debug!(
            target: ACCESS_LOG_TARGET,
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            outcome = outcome.as_str(),
            error = self.failure.as_ref().map(display),
            bytes_sent = self.bytes_sent,
            bytes_received = self.bytes_received,
            duration_ms = elapsed_ms(self.started),
            "connection",
        );
    }
}

impl AttemptRecorder {
    pub(crate) fn new(meter: Arc<Meter>) -> Self {
        Self {
            meter: Some(meter),
            started: Instant::now(),
        }
    }

    /// Attributes the attempt to another edge, once routing has chosen the destination.
    pub(crate) fn set_meter(&mut self, meter: Arc<Meter>) {
        self.meter = Some(meter);
    }

    pub(crate) fn succeed(mut self) {
        self.meter = None;
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.record_failure(|| error.clone());
    }

    fn record_failure(&mut self, error: impl FnOnce() -> Error) {
        if let Some(mut recorder) = self.meter.take().map(ConnectionRecorder::new) {
            recorder.started = self.started;
            recorder.fail(&error());
        }
    }
}

impl Drop for AttemptRecorder {
    fn drop(&mut self) {
        self.record_failure(|| {
            Error::new(
                ErrorKind::TimedOut,
                "the caller gave up before the connection was open",
            )
        });
    }
}

impl RequestRecorder {
    pub(crate) fn new(meter: Arc<Meter>, method: &Method, uri: &Uri) -> Self {
        let log_fields = tracing::enabled!(target: ACCESS_LOG_TARGET, Level::DEBUG).then(|| {
            Box::new(AccessLogFields {
                method: method.clone(),
                uri: uri.clone(),
                trace_id: None,
                status: None,
                error: None,
            })
        });
        Self {
            meter,
            started: Instant::now(),
            outcome: Outcome::Cancelled,
            log_fields,
            exported: None,
        }
    }

    /// Puts the request in a trace, and updates its `headers` for the next hop or the handler.
    pub(crate) fn start_trace(
        &mut self,
        method: &Method,
        uri: &Uri,
        headers: &mut HeaderMap,
    ) -> Trace {
        let is_logged = self.log_fields.is_some();
        let trace = Trace::start(&self.meter.series, method, uri, headers, is_logged);
        self.exported.clone_from(&trace.exported);
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.trace_id = trace.id;
        }
        trace
    }

    /// Takes the place of [`start_trace`](Self::start_trace) for a request that the host program
    /// serves itself. The library creates no span for such a request. Trace headers that were added
    /// only to correlate access logs are removed, so the host program's tracer never sees them.
    pub(crate) fn join_trace(&mut self, headers: &mut HeaderMap) {
        if let Some(parent) = TraceParent::read(headers) {
            parent.hide_if_log_only(headers);
            if let Some(log_fields) = &mut self.log_fields {
                log_fields.trace_id = Some(parent.trace_id);
            }
        }
    }

    /// Returns the meter, so that it can be replaced if routing chooses another destination.
    pub(crate) fn meter_mut(&mut self) -> &mut Arc<Meter> {
        &mut self.meter
    }

    /// Records the latency, and sets the outcome from the response's head.
    pub(crate) fn record_response<B>(mut self, response: &Response<B>) {
        let grpc_status = response.headers().get(GRPC_STATUS);
        self.outcome = match self.meter.series.observer {
            Observer::Source | Observer::Gateway if is_denial(response) => Outcome::Denied,
            _ if response.status().is_server_error() => Outcome::Error,
            _ if grpc_status.is_some_and(is_grpc_server_error) => Outcome::Error,
            _ => Outcome::Ok,
        };
        self.meter.counts.record_latency(self.started.elapsed());
        self.record_status(response.status());
        if let Some(exported) = &self.exported {
            exported.record_response(response);
        }
    }

    /// Records that the request was authorized. This is for requests that the host program serves
    /// itself, whose responses the library never sees.
    pub(crate) fn record_authorized(mut self) {
        self.outcome = Outcome::Ok;
    }

    /// Records that the destination refused the request. `headers` are the request's headers.
    pub(crate) fn refuse(mut self, refusal: &Refusal, headers: &HeaderMap) {
        let error_format = ErrorFormat::for_request(headers);
        let response = refusal
            .clone()
            .with_error_format(error_format)
            .to_response::<&str>();
        self.record_status(response.status());
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.trace_id = TraceParent::read(headers).map(|parent| parent.trace_id);
        }
        self.record_error(refusal.error());
        if refusal.is_over_limit() {
            self.outcome = Outcome::Limited;
        }
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.record_error(error);
    }

    fn record_error(&mut self, error: &Error) {
        self.outcome = Outcome::from_error(error);
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.error = Some(error.clone());
        }
        if let Some(exported) = &self.exported {
            exported.record_error(error);
        }
    }

    fn record_status(&mut self, status: StatusCode) {
        self.meter.counts.record_status(status);
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.status = Some(status);
        }
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        self.meter.counts.requests.fetch_add(1, Relaxed);
        self.outcome.count(&self.meter);
        let series = &self.meter.series;
        if let Some(exported) = &self.exported {
            exported.record_destination(series);
            if self.outcome == Outcome::Cancelled {
                exported.record_cancellation();
            }
        }
        let Some(log_fields) = &self.log_fields else {
            return;
        };
        tracing::debug!(
            target: ACCESS_LOG_TARGET,
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            outcome = self.outcome.as_str(),
            error = log_fields.error.as_ref().map(display),
            method = log_fields.method.as_str(),
            // The query string is left out, because it often contains secrets.
            path = log_fields.uri.path(),
            status = log_fields.status.map(|status| status.as_u16()),
            duration_ms = elapsed_ms(self.started),
            trace_id = log_fields.trace_id.map(display),
            "request",
        );
    }
}

/// Returns whether the value of a `grpc-status` field reports a fault of the server.
pub(super) fn is_grpc_server_error(status: &HeaderValue) -> bool {
    GRPC_SERVER_ERRORS.iter().any(|code| status == code)
}

fn elapsed_ms(since: Instant) -> f64 {
    since.elapsed().as_micros() as f64 / 1e3
}
