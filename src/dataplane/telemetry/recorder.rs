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
const ACCESS: &str = "meshpact::access";
/// The gRPC codes that are the server's fault, as OpenTelemetry has them.
const GRPC_ERRORS: [&str; 6] = ["2", "4", "12", "13", "14", "15"];

#[derive(Clone, Copy, PartialEq)]
enum ConnectionOutcome {
    Ok,
    Error,
    Denied,
    Cancelled,
}

pub(crate) struct ConnectionRecorder {
    meter: Arc<Meter>,
    began: Instant,
    sent: u64,
    received: u64,
    failure: Option<Error>,
    has_finished_writing: bool,
}

/// A connection that is being made. One that opens has a tally of its own, so this counts only those that do not.
pub(crate) struct AttemptRecorder {
    meter: Option<Arc<Meter>>,
    began: Instant,
}

pub(crate) struct RequestRecorder {
    meter: Arc<Meter>,
    began: Instant,
    outcome: ConnectionOutcome,
    /// Only while the access log is on.
    logged: Option<Box<Logged>>,
}

struct Logged {
    method: Method,
    uri: Uri,
    status: Option<StatusCode>,
    error: Option<Error>,
}

impl ConnectionOutcome {
    fn of(error: &Error) -> Self {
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
            began: Instant::now(),
            sent: 0,
            received: 0,
            failure: None,
            has_finished_writing: false,
        }
    }

    pub(crate) fn opened_in(&self, time: Duration) {
        self.meter.counts.time(time);
    }

    /// Only the first failure counts.
    pub(crate) fn fail(&mut self, error: &Error) {
        if self.failure.is_none() {
            ConnectionOutcome::of(error).count(&self.meter);
            self.failure = Some(error.clone());
        }
    }

    /// For the log alone, since its request is what counts as denied.
    pub(crate) fn turn_away(&mut self, denial: &Error) {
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
    pub(crate) fn broke(&mut self, kind: ErrorKind, cause: &io::Error) {
        if self.received == 0 {
            self.fail(&Error::new(kind, cause));
        }
    }

    /// From the end that faces the other service; at a gateway, the caller.
    pub(crate) fn read(&mut self, bytes: usize) {
        self.moved(bytes as u64, self.meter.series.observer != Observer::Source);
    }

    pub(crate) fn wrote(&mut self, bytes: usize) {
        self.moved(bytes as u64, self.meter.series.observer == Observer::Source);
    }

    fn moved(&mut self, bytes: u64, forth: bool) {
        let counts = &self.meter.counts;
        let (own, all) = if forth {
            (&mut self.sent, &counts.bytes_sent)
        } else {
            (&mut self.received, &counts.bytes_received)
        };
        *own += bytes;
        all.fetch_add(bytes, Relaxed);
    }
}

impl Drop for ConnectionRecorder {
    fn drop(&mut self) {
        let series = &self.meter.series;
        tracing::debug!(
            target: ACCESS,
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            outcome = self.failure.as_ref().map_or(ConnectionOutcome::Ok, ConnectionOutcome::of).as_str(),
            error = self.failure.as_ref().map(display),
            bytes_sent = self.sent,
            bytes_received = self.received,
            duration_ms = milliseconds(self.began),
            "connection",
        );
    }
}

impl AttemptRecorder {
    pub(crate) fn new(meter: Arc<Meter>) -> Self {
        Self {
            meter: Some(meter),
            began: Instant::now(),
        }
    }

    pub(crate) fn turn_to(&mut self, meter: Arc<Meter>) {
        self.meter = Some(meter);
    }

    pub(crate) fn succeed(mut self) {
        self.meter = None;
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.count(|| error.clone());
    }

    fn count(&mut self, error: impl FnOnce() -> Error) {
        if let Some(mut tally) = self.meter.take().map(ConnectionRecorder::new) {
            tally.began = self.began;
            tally.fail(&error());
        }
    }
}

impl Drop for AttemptRecorder {
    fn drop(&mut self) {
        self.count(|| Error::new(ErrorKind::TimedOut, "its caller gave up before it was open"));
    }
}

impl RequestRecorder {
    pub(crate) fn new(meter: Arc<Meter>, method: &Method, uri: &Uri) -> Self {
        let logged = tracing::enabled!(target: ACCESS, Level::DEBUG).then(|| {
            Box::new(Logged {
                method: method.clone(),
                uri: uri.clone(),
                status: None,
                error: None,
            })
        });
        Self {
            meter,
            began: Instant::now(),
            outcome: ConnectionOutcome::Cancelled,
            logged,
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

    pub(crate) fn answered<B>(mut self, response: &Response<B>) {
        let grpc_status = response.headers().get(GRPC_STATUS);
        self.outcome = match self.meter.series.observer {
            Observer::Source | Observer::Gateway if is_denial(response) => {
                ConnectionOutcome::Denied
            }
            _ if response.status().is_server_error() => ConnectionOutcome::Error,
            _ if grpc_status
                .is_some_and(|status| GRPC_ERRORS.iter().any(|code| status == code)) =>
            {
                ConnectionOutcome::Error
            }
            _ => ConnectionOutcome::Ok,
        };
        self.meter.counts.time(self.began.elapsed());
        self.logged
            .iter_mut()
            .for_each(|logged| logged.status = Some(response.status()));
    }

    /// For one whose answer is the host's to give.
    pub(crate) fn admitted(mut self) {
        self.outcome = ConnectionOutcome::Ok;
    }

    pub(crate) fn fail(mut self, error: &Error) {
        self.outcome = ConnectionOutcome::of(error);
        self.logged
            .iter_mut()
            .for_each(|logged| logged.error = Some(error.clone()));
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        self.meter.counts.requests.fetch_add(1, Relaxed);
        self.outcome.count(&self.meter);
        let (Some(logged), series) = (&self.logged, &self.meter.series) else {
            return;
        };
        tracing::debug!(
            target: ACCESS,
            observer = series.observer.as_str(),
            source = %series.source,
            destination = %series.destination,
            outcome = self.outcome.as_str(),
            error = logged.error.as_ref().map(display),
            method = logged.method.as_str(),
            // Without the query, which often holds secrets.
            path = logged.uri.path(),
            status = logged.status.map(|status| status.as_u16()),
            duration_ms = milliseconds(self.began),
            "request",
        );
    }
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_micros() as f64 / 1e3
}
