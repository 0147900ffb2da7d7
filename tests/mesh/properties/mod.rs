//! What must hold for any input. A failure prints the smallest input that shows it.

mod intentions;
mod readings;
mod round_trips;

use proptest::test_runner::Config;

fn cases(cases: u32) -> Config {
    Config {
        cases,
        failure_persistence: None,
        ..Config::default()
    }
}
