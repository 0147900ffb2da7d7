//! An endpoint's latency as a peak-sensitive, exponentially weighted moving average (peak EWMA), as
//! Finagle and linkerd balance by. Nothing here reads the clock.

use std::time::Duration;

use tokio::time::Instant;

/// The time in which the weight of a measurement falls to 1/e.
const DECAY: Duration = Duration::from_secs(10);
/// The latency, in seconds, that is assumed for an endpoint whose first call is still in progress.
const UNMEASURED_LATENCY: f64 = 1.0;

/// The estimate in seconds and the time of the last measurement, once there has been one.
#[derive(Default)]
pub(super) struct PeakEwma(Option<(f64, Instant)>);

impl PeakEwma {
    /// Raises the estimate to `latency` at once, or lowers it towards `latency` gradually.
    pub(super) fn record(&mut self, latency: Duration, now: Instant) {
        let latency = latency.as_secs_f64();
        let estimate = match self.0 {
            Some((estimate, at)) if estimate > latency => {
                latency + (estimate - latency) * weight(now - at)
            }
            _ => latency,
        };
        self.0 = Some((estimate, now));
    }

    /// Raises the estimate to `waited`, the time that a call has waited without a useful response.
    pub(super) fn record_at_least(&mut self, waited: Duration, now: Instant) {
        if self
            .0
            .is_none_or(|(estimate, _)| estimate < waited.as_secs_f64())
        {
            self.record(waited, now);
        }
    }

    /// Returns how long one more call can be expected to take beside `active_calls` others. The
    /// estimate of an unused endpoint decays, so that the endpoint is tried again eventually.
    pub(super) fn cost(&self, active_calls: usize, now: Instant) -> f64 {
        match self.0 {
            Some((estimate, at)) => estimate * weight(now - at) * (active_calls + 1) as f64,
            None => UNMEASURED_LATENCY * active_calls as f64,
        }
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
