//! Property-based tests. A failure prints the smallest input that reproduces it.
//!
//! `intentions` compares compiled intentions with a reference evaluator, `server_parsing` checks
//! them against the ways in which application servers parse requests, and `round_trips` checks
//! serialisation.

mod intentions;
mod round_trips;
mod server_parsing;

use proptest::test_runner::Config;

fn config_with_cases(cases: u32) -> Config {
    Config {
        cases,
        failure_persistence: None,
        ..Config::default()
    }
}
