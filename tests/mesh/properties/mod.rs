//! What must hold for any input. A failure prints the smallest input that shows it.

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
