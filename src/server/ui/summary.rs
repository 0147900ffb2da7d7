//! The traffic totals that the web UI shows for one edge, or for all the edges of a service, a
//! namespace or a cluster.

use std::time::Duration;

use serde::Serialize;

use crate::model::traffic::figures::Figures;

/// An edge is marked as failing or denied if at least this fraction of its calls fail or are
/// denied.
const PROBLEM_THRESHOLD: f64 = 0.01;

/// The traffic of one or more edges during one period.
#[derive(Clone, Default)]
pub(super) struct Summary {
    figures: Figures,
    /// The number of requests. An edge that has no requests, such as a TCP edge, contributes its
    /// number of connections instead.
    calls: u64,
    /// The period that the counts cover.
    window: Duration,
}

/// The health of an edge, which decides how the page draws it.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TrafficStatus {
    Idle,
    Healthy,
    Failing,
    Denied,
}

/// The form in which a [`Summary`] is serialized.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct SummaryJson {
    calls: u64,
    /// Calls per second.
    rate: f64,
    connections: u64,
    requests: u64,
    errors: u64,
    denials: u64,
    bytes_sent: u64,
    bytes_received: u64,
    #[serde(rename = "P50Seconds")]
    p50_latency: Option<f64>,
    #[serde(rename = "P99Seconds")]
    p99_latency: Option<f64>,
}

impl Summary {
    /// Creates the summary of one edge.
    pub(super) fn new(figures: Figures, window: Duration) -> Self {
        let calls = if figures.requests > 0 {
            figures.requests
        } else {
            figures.connections
        };
        Self {
            figures,
            calls,
            window,
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.figures.add(&other.figures);
        self.calls = self.calls.saturating_add(other.calls);
        self.window = other.window;
    }

    /// Classifies the traffic. If errors and denials both reach [`PROBLEM_THRESHOLD`], the more
    /// frequent of the two decides, and denials win a tie.
    pub(super) fn status(&self) -> TrafficStatus {
        let Figures {
            errors, denials, ..
        } = self.figures;
        let problems = errors.max(denials);
        if self.figures.is_empty() {
            TrafficStatus::Idle
        } else if problems == 0 || (problems as f64) < PROBLEM_THRESHOLD * self.calls as f64 {
            TrafficStatus::Healthy
        } else if denials >= errors {
            TrafficStatus::Denied
        } else {
            TrafficStatus::Failing
        }
    }
}

impl Serialize for Summary {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let figures = &self.figures;
        let latency = |quantile| figures.latency(quantile).map(|time| time.as_secs_f64());
        let json = SummaryJson {
            calls: self.calls,
            rate: self.calls as f64 / self.window.as_secs_f64().max(1.0),
            connections: figures.connections,
            requests: figures.requests,
            errors: figures.errors,
            denials: figures.denials,
            bytes_sent: figures.bytes_sent,
            bytes_received: figures.bytes_received,
            p50_latency: latency(0.5),
            p99_latency: latency(0.99),
        };
        json.serialize(serializer)
    }
}
