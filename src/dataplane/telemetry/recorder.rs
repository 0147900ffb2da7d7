//! One connection or request, as it is counted and logged. That is finished on drop, so cancelled work counts too.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, Response, StatusCode, Uri};
use tokio::time::Instant;
use tracing::{Level, Span};

use super::meters::Meter;
use crate::{
    model::traffic::edge::Observer,
    policy::error_format::{GRPC_STATUS, is_denial},
    runtime::error::{Error, ErrorKind},
};

/// The `tracing` target of the access log.
const ACCESS_LOG_TARGET: &str = "meshpact::access";
/// The gRPC codes that are the server's fault, as OpenTelemetry has them.
const GRPC_SERVER_ERRORS: [&str; 6] = ["2", "4", "12", "13", "14", "15"];

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Ok,
    Error,
    Denied,
    Cancelled,
}

pub(crate) struct ConnectionRecorder {
    meter: Arc<Meter>,
    started: Instant,
    sent: u64,
    received: u64,
    failure: Option<Error>,
    has_finished_writing: bool,
}

/// A connection that is being made. One that opens has a tally of its own, so this counts only those that do not.
pub(crate) struct AttemptRecorder {
    meter: Option<Arc<Meter>>,
    started: Instant,
}

pub(crate) struct RequestRecorder {
    meter: Arc<Meter>,
    started: Instant,
    outcome: Outcome,
    /// Only while the access log is on.
    log_fields: Option<Box<AccessLogFields>>,
}

struct AccessLogFields {
    method: Method,
    uri: Uri,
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

    fn count(self, meter: &Meter) {
        match self {
            // A service that hangs shows only in its callers giving up.
            Self::Error | Self::Cancelled => _ = meter.counts.errors.fetch_add(1, Relaxed),
            Self::Denied => _ = meter.counts.denials.fetch_add(1, Relaxed),
            Self::Ok => {}
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Denied => "denied",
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
            sent: 0,
            received: 0,
            failure: None,
            has_finished_writing: false,
        }
    }

    pub(crate) fn record_connect_latency(&self, latency: Duration) {
        self.meter.counts.record_latency(latency);
    }

    /// Only the first failure counts.
    pub(crate) fn fail(&mut self, error: &Error) {
        if self.failure.is_none() {
            Outcome::from_error(error).count(&self.meter);
            self.failure = Some(error.clone());
        }
    }

    /// For the log alone, since its request is what counts as denied.
    pub(crate) fn log_denial(&mut self, denial: &Error) {
        self.failure = Some(denial.clone());
    }

    pub(crate) fn finished_writing(&mut self) {
        self.has_finished_writing = true;
    }

    /// A server that hangs up first, having said nothing, is how a sidecar's dead application looks from afar.
    pub(crate) fn finished_reading(&mut self) {
        if self.meter.series.observer == Observer::Source
            && self.received == 0
            && !self.has_finished_writing
        {
            self.fail(&Error::new(
                ErrorKind::Unavailable,
                "it was closed without an answer",
            ));
        }
    }

    /// A server that denies a connection closes it without a word, and that is all that its caller learns.
    pub(crate) fn record_read_error(&mut self, kind: ErrorKind, cause: &io::Error) {
        if self.received == 0 {
            self.fail(&Error::new(kind, cause));
        }
    }

    /// From the end that faces the other service; at a gateway, the caller.
    pub(crate) fn record_read(&mut self, bytes: usize) {
        self.record_bytes(bytes as u64, self.meter.series.observer != Observer::Source);
    }

    pub(crate) fn record_written(&mut self, bytes: usize) {
        self.record_bytes(bytes as u64, self.meter.series.observer == Observer::Source);
    }

    fn record_bytes(&mut self, bytes: u64, is_towards_destination: bool) {
        let counts = &self.meter.counts;
        let (connection_total, edge_total) = if is_towards_destination {
            (&mut self.sent, &counts.bytes_sent)
        } else {
            (&mut self.received, &counts.bytes_received)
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
            bytes_sent = self.sent,
            bytes_received = self.received,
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
            Error::new(ErrorKind::TimedOut, "its caller gave up before it was open")
        });
    }
}

impl RequestRecorder {
    pub(crate) fn new(meter: Arc<Meter>, method: &Method, uri: &Uri) -> Self {
        let log_fields = tracing::enabled!(target: ACCESS_LOG_TARGET, Level::DEBUG).then(|| {
            Box::new(AccessLogFields {
                method: method.clone(),
                uri: uri.clone(),
                status: None,
                error: None,
            })
        });
        Self {
            meter,
            started: Instant::now(),
            outcome: Outcome::Cancelled,
            log_fields,
        }
    }

    pub(crate) fn span(&self, method: &Method, uri: &Uri) -> Span {
        let series = &self.meter.series;
        tracing::debug_span!(
            "request",
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            %method,
            path = uri.path(),
        )
    }

    pub(crate) fn meter_mut(&mut self) -> &mut Arc<Meter> {
        &mut self.meter
    }

    pub(crate) fn record_response<B>(mut self, response: &Response<B>) {
        let grpc_status = response.headers().get(GRPC_STATUS);
        self.outcome = match self.meter.series.observer {
            Observer::Source | Observer::Gateway if is_denial(response) => Outcome::Denied,
            _ if response.status().is_server_error() => Outcome::Error,
            _ if grpc_status
                .is_some_and(|status| GRPC_SERVER_ERRORS.iter().any(|code| status == code)) =>
            {
                Outcome::Error
            }
            _ => Outcome::Ok,
        };
        self.meter.counts.record_latency(self.started.elapsed());
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.status = Some(response.status());
        }
    }

    /// For one whose answer is the host's to give.
    pub(crate) fn record_authorized(mut self) {
        self.outcome = Outcome::Ok;
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.outcome = Outcome::from_error(error);
        if let Some(log_fields) = &mut self.log_fields {
            log_fields.error = Some(error.clone());
        }
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        self.meter.counts.requests.fetch_add(1, Relaxed);
        self.outcome.count(&self.meter);
        let Some(log_fields) = &self.log_fields else {
            return;
        };
        let series = &self.meter.series;
        tracing::debug!(
            target: ACCESS_LOG_TARGET,
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            outcome = self.outcome.as_str(),
            error = log_fields.error.as_ref().map(display),
            method = log_fields.method.as_str(),
            // Without the query, which often holds secrets.
            path = log_fields.uri.path(),
            status = log_fields.status.map(|status| status.as_u16()),
            duration_ms = elapsed_ms(self.started),
            "request",
        );
    }
}

fn elapsed_ms(since: Instant) -> f64 {
    since.elapsed().as_micros() as f64 / 1e3
}
