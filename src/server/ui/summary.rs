//! Traffic as the page shows it, for one edge or for many.

use std::time::Duration;

use serde::Serialize;

use crate::model::traffic::figures::Figures;

/// The share of an edge's calls that must fail, or be denied, for it to be marked so.
const NOTABLE: f64 = 0.01;

#[derive(Clone, Default)]
pub(super) struct Summary {
    figures: Figures,
    /// Requests, and the connections of edges that have none.
    calls: u64,
    time: Duration,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TrafficStatus {
    Idle,
    Healthy,
    Failing,
    Denied,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Shown {
    calls: u64,
    /// Calls a second.
    rate: f64,
    connections: u64,
    requests: u64,
    errors: u64,
    denials: u64,
    bytes_sent: u64,
    bytes_received: u64,
    #[serde(rename = "P50Seconds")]
    median: Option<f64>,
    #[serde(rename = "P99Seconds")]
    slow: Option<f64>,
}

impl Summary {
    pub(super) fn of(figures: Figures, time: Duration) -> Self {
        Self {
            calls: if figures.requests > 0 {
                figures.requests
            } else {
                figures.connections
            },
            figures,
            time,
        }
    }

    pub(super) fn add(&mut self, more: &Self) {
        self.figures.add(&more.figures);
        (self.calls, self.time) = (self.calls.saturating_add(more.calls), more.time);
    }

    pub(super) fn state(&self) -> TrafficStatus {
        let Figures {
            errors, denials, ..
        } = self.figures;
        match errors.max(denials) as f64 {
            _ if self.figures.is_empty() => TrafficStatus::Idle,
            worst if worst == 0.0 || worst < NOTABLE * self.calls as f64 => TrafficStatus::Healthy,
            _ if denials >= errors => TrafficStatus::Denied,
            _ => TrafficStatus::Failing,
        }
    }
}

impl Serialize for Summary {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Figures {
            connections,
            requests,
            errors,
            denials,
            bytes_sent,
            bytes_received,
            ..
        } = self.figures;
        let [median, slow] =
            [0.5, 0.99].map(|share| self.figures.latency(share).map(|time| time.as_secs_f64()));
        let (calls, rate) = (
            self.calls,
            self.calls as f64 / self.time.as_secs_f64().max(1.0),
        );
        Shown {
            calls,
            rate,
            connections,
            requests,
            errors,
            denials,
            bytes_sent,
            bytes_received,
            median,
            slow,
        }
        .serialize(serializer)
    }
}
