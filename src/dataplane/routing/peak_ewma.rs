//! An endpoint's latency as a peak-sensitive, exponentially weighted moving average (peak EWMA), as
//! Finagle and linkerd balance by. Nothing here reads the clock.

use std::time::Duration;

use tokio::time::Instant;

/// The time in which the weight of a measurement falls to 1/e.
const DECAY: Duration = Duration::from_secs(10);
/// The latency, in seconds, that is assumed for an endpoint whose first call is still in progress.
const UNMEASURED_LATENCY: f64 = 1.0;
/// The least latency that a refusal is taken to have.
const MIN_REFUSAL_LATENCY: Duration = Duration::from_micros(250);
/// The most consecutive refusals that each double an endpoint's cost.
const MAX_REFUSALS: u32 = 12;

#[derive(Default)]
pub(super) struct PeakEwma {
    /// The estimate in seconds and the time of the last measurement, once there has been one.
    latest: Option<(f64, Instant)>,
    /// The number of requests that have been refused since the last useful response.
    refusals: u32,
}

impl PeakEwma {
    /// Raises the estimate to `latency` at once, or lowers it towards `latency` gradually.
    pub(super) fn record(&mut self, latency: Duration, now: Instant) {
        let latency = latency.as_secs_f64();
        let estimate = match self.latest {
            Some((estimate, at)) if estimate > latency => {
                latency + (estimate - latency) * weight(now - at)
            }
            _ => latency,
        };
        self.latest = Some((estimate, now));
        self.refusals = 0;
    }

    /// Raises the estimate to `waited`, the time that a call has waited without a useful response.
    pub(super) fn record_at_least(&mut self, waited: Duration, now: Instant) {
        let estimate = self.estimate(now).unwrap_or(0.0);
        self.latest = Some((estimate.max(waited.as_secs_f64()), now));
    }

    /// Records a refusal. A refusal is quick, so by latency alone an endpoint that refuses every
    /// request would attract them all.
    pub(super) fn record_refusal(&mut self, latency: Duration, now: Instant) {
        self.record_at_least(latency.max(MIN_REFUSAL_LATENCY), now);
        self.refusals = MAX_REFUSALS.min(self.refusals + 1);
    }

    /// Returns how long one more call can be expected to take beside `active_calls` others.
    pub(super) fn cost(&self, active_calls: usize, now: Instant) -> f64 {
        match self.estimate(now) {
            Some(estimate) => estimate * f64::from(1 << self.refusals) * (active_calls + 1) as f64,
            None => UNMEASURED_LATENCY * active_calls as f64,
        }
    }

    /// The estimate of an unused endpoint decays, so that the endpoint is tried again eventually.
    fn estimate(&self, now: Instant) -> Option<f64> {
        let (estimate, at) = self.latest?;
        Some(estimate * weight(now - at))
    }
}

fn weight(age: Duration) -> f64 {
    (-age.div_duration_f64(DECAY)).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_a_peak_at_once_and_forgets_it_slowly() {
        let start = Instant::now();
        let mut ewma = PeakEwma::default();
        ewma.record(Duration::from_secs(1), start);
        ewma.record(Duration::from_secs(3), start);
        assert_eq!(ewma.cost(0, start), 3.0);
        assert_eq!(ewma.cost(1, start), 6.0);
        ewma.record(Duration::from_secs(1), start + DECAY);
        let expected = 1.0 + 2.0 / std::f64::consts::E;
        assert!((ewma.cost(0, start + DECAY) - expected).abs() < 1e-9);
    }

    #[test]
    fn an_unmeasured_endpoint_gets_one_call_and_then_waits_for_its_result() {
        let now = Instant::now();
        assert_eq!(PeakEwma::default().cost(0, now), 0.0);
        assert_eq!(PeakEwma::default().cost(1, now), UNMEASURED_LATENCY);
    }
}
