//! The headers of [W3C Trace Context](https://www.w3.org/TR/trace-context/): `traceparent` and
//! `tracestate`.

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};
use uuid::Uuid;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

/// The longest `tracestate` that is copied to another request. The standard asks that this limit be
/// at least 512 bytes. Without a limit, a caller could make a handler's own requests too large to
/// send.
const MAX_TRACESTATE_BYTES: usize = 2048;

/// The parent ID of a [log-only](TraceParent::log_only) trace. A tracer that continues a trace
/// replaces the parent ID, and so removes this mark.
const LOG_ONLY_PARENT_ID: u64 = u64::from_be_bytes(*b"meshpact");

/// The ID that all the spans of one trace share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TraceId(pub(super) u128);

/// The value of a `traceparent` header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TraceParent {
    pub(super) trace_id: TraceId,
    /// The ID of the span that sent the request.
    pub(super) parent_id: u64,
    /// The lowest bit says whether that span is sampled.
    pub(super) flags: u8,
}

/// The values of both headers.
#[derive(Clone)]
pub(super) struct TraceContext {
    pub(super) parent: TraceParent,
    pub(super) state: Option<HeaderValue>,
}

impl TraceParent {
    /// Reads the header without allocating. Returns `None` if it is absent, malformed or repeated.
    pub(super) fn read(headers: &HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(TRACEPARENT).into_iter();
        match (values.next(), values.next()) {
            (Some(value), None) => Self::parse(value.as_bytes()),
            _ => None,
        }
    }

    /// Starts a trace that has no spans, and only gives the log lines of several hops the same ID.
    pub(super) fn log_only() -> Self {
        Self {
            trace_id: TraceId(Uuid::new_v4().as_u128()),
            parent_id: LOG_ONLY_PARENT_ID,
            flags: 0,
        }
    }

    pub(super) fn is_log_only(&self) -> bool {
        self.parent_id == LOG_ONLY_PARENT_ID
    }

    /// Removes the headers that this value was read from, if its trace is log-only.
    ///
    /// A log-only `traceparent` has its sampled flag unset, which an application's tracer would
    /// read as the caller's decision not to sample. Turning on an access log must not turn off the
    /// application's traces.
    pub(super) fn hide_if_log_only(&self, headers: &mut HeaderMap) {
        if self.is_log_only() {
            headers.remove(TRACEPARENT);
            headers.remove(TRACESTATE);
        }
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut fields = text.split(|byte| *byte == b'-');
        let mut next_field = |digits| parse_hex(fields.next()?, digits);
        let version = next_field(2)?;
        let trace_id = next_field(32)?;
        let parent_id = next_field(16)?;
        let flags = next_field(2)?;
        let is_valid_version = match version {
            0 => fields.next().is_none(),
            0xff => false,
            // A later version may add fields.
            _ => true,
        };
        (is_valid_version && trace_id != 0 && parent_id != 0).then_some(Self {
            trace_id: TraceId(trace_id),
            parent_id: parent_id as u64,
            flags: flags as u8,
        })
    }
}

impl TraceContext {
    /// Reads both headers. Returns `None` unless there is a valid `traceparent`.
    pub(super) fn read(headers: &HeaderMap) -> Option<Self> {
        let parent = TraceParent::read(headers)?;
        let lines = headers.get_all(TRACESTATE);
        let lines: Vec<_> = lines.iter().map(HeaderValue::as_bytes).collect();
        let state = Some(lines.join(&b','))
            .filter(|state| (1..=MAX_TRACESTATE_BYTES).contains(&state.len()))
            .and_then(|state| HeaderValue::try_from(state).ok());
        Some(Self { parent, state })
    }

    /// Replaces both headers.
    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let Ok(parent) = HeaderValue::try_from(self.parent.to_string()) else {
            return;
        };
        // Inserting fails only if the map is full. Such a request is refused for its size later.
        _ = headers.try_insert(TRACEPARENT, parent);
        match &self.state {
            Some(state) => _ = headers.try_insert(TRACESTATE, state.clone()),
            None => _ = headers.remove(TRACESTATE),
        }
    }
}

impl From<TraceParent> for TraceContext {
    fn from(parent: TraceParent) -> Self {
        Self {
            parent,
            state: None,
        }
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            trace_id,
            parent_id,
            flags,
        } = self;
        write!(f, "00-{trace_id}-{parent_id:016x}-{flags:02x}")
    }
}

/// Parses exactly `digits` lowercase hexadecimal digits.
fn parse_hex(text: &[u8], digits: usize) -> Option<u128> {
    if text.len() != digits {
        return None;
    }
    text.iter().try_fold(0, |value: u128, byte| {
        let digit = match byte {
            b'0'..=b'9' => byte - b'0',
            b'a'..=b'f' => byte - b'a' + 10,
            _ => return None,
        };
        Some((value << 4) | u128::from(digit))
    })
}
