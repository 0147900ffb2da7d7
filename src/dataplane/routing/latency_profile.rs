//! How long one endpoint's responses usually take. Nothing here reads the clock.

use std::{collections::VecDeque, time::Duration};

use super::path_scope::{PathScope, significant_part};

/// No response that comes within this time counts as slow.
pub(crate) const MIN_SLOW_LATENCY: Duration = Duration::from_millis(25);
/// Another endpoint's response is slow if it takes this many times this endpoint's median.
const MEDIAN_FACTOR: u32 = 5;
/// On a path that is slow at this endpoint too, it must also take this many times as long as here.
const SLOW_PATH_FACTOR: u32 = 2;
/// The factor by which each response moves the estimate of the median.
const MEDIAN_STEP: f64 = 1.1;
const MAX_SLOW_PATHS: usize = 8;

#[derive(Default)]
pub(super) struct LatencyProfile {
    median: Option<Duration>,
    /// The paths whose latest response took far longer than the median, the newest first.
    slow_paths: VecDeque<(Vec<u8>, Duration)>,
}

impl LatencyProfile {
    pub(super) fn median(&self) -> Option<Duration> {
        self.median
    }

    /// Records a successful response. The median moves only one step towards `latency`, so unlike an
    /// average it is not thrown off by a few long polls.
    pub(super) fn record(&mut self, path: &str, latency: Duration) {
        let median = match self.median {
            Some(median) if latency > median => {
                latency.min(median.mul_f64(MEDIAN_STEP) + Duration::from_micros(10))
            }
            Some(median) => latency.max(median.div_f64(MEDIAN_STEP)),
            None => latency,
        };
        self.median = Some(median);
        let path = significant_part(path);
        self.slow_paths
            .retain(|(other, _)| !differ_only_in_ids(other, path));
        if latency * SLOW_PATH_FACTOR > MIN_SLOW_LATENCY.max(median * MEDIAN_FACTOR) {
            self.slow_paths.truncate(MAX_SLOW_PATHS - 1);
            self.slow_paths.push_front((path.to_vec(), latency));
        }
    }

    /// Returns the time after which another endpoint's response for `path` is slow by
    /// comparison with this endpoint, if this one has had any response. The paths in `similar` count
    /// as that path too.
    pub(super) fn slow_latency(&self, path: &str, similar: &PathScope) -> Option<Duration> {
        let by_median = MIN_SLOW_LATENCY.max(self.median? * MEDIAN_FACTOR);
        let by_path = self
            .slow_paths
            .iter()
            .filter(|(other, _)| {
                differ_only_in_ids(other, significant_part(path)) || similar.covers(other)
            })
            .map(|(_, latency)| *latency * SLOW_PATH_FACTOR);
        Some(by_path.fold(by_median, Duration::max))
    }
}

/// Returns whether two paths probably lead to one handler. A segment with a digit is taken for an ID.
fn differ_only_in_ids(a: &[u8], b: &[u8]) -> bool {
    fn fixed_segments(path: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
        path.split(|byte| *byte == b'/')
            .map(|segment| (!segment.iter().any(u8::is_ascii_digit)).then_some(segment))
    }
    fixed_segments(a).eq(fixed_segments(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow_millis(profile: &LatencyProfile, path: &str) -> u128 {
        profile
            .slow_latency(path, &PathScope::default())
            .unwrap()
            .as_millis()
    }

    #[test]
    fn the_median_ignores_a_few_long_polls() {
        let mut profile = LatencyProfile::default();
        for millis in [10, 10, 30_000, 10].repeat(50) {
            profile.record("/", Duration::from_millis(millis));
        }
        assert!(profile.median().unwrap() < Duration::from_millis(12));
    }

    #[test]
    fn a_slow_path_has_its_own_standard_until_it_is_fast_again() {
        let mut profile = LatencyProfile::default();
        for (path, millis) in [("/get", 1), ("/report/7", 200), ("/get", 1)] {
            profile.record(path, Duration::from_millis(millis));
        }
        assert_eq!(slow_millis(&profile, "/report/8"), 400);
        assert_eq!(slow_millis(&profile, "/get"), 25);
        profile.record("/report/9", Duration::from_millis(1));
        assert_eq!(slow_millis(&profile, "/report/7"), 25);
    }
}
