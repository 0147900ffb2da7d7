//! The benchmark scenarios that link against the library. `scripts/bench` runs them, and each
//! prints its results as one JSON object.

mod calls;
mod decisions;
mod peering;
mod registrar;

use std::time::Duration;

use serde_json::Value;
use tokio::runtime::Builder;

type Outcome<T = Value> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Outcome<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let one_thread = || Builder::new_current_thread().enable_all().build();
    let all_threads = || Builder::new_multi_thread().enable_all().build();
    let results = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["calls", seconds] => {
            one_thread()?.block_on(calls::measure(Duration::from_secs(seconds.parse()?)))
        }
        ["decisions"] => decisions::measure(),
        ["health", services, frozen] => {
            all_threads()?.block_on(peering::health(services.parse()?, frozen.parse()?))
        }
        ["hub", address] => all_threads()?.block_on(peering::hub(address)),
        _ => Err(
            "usage: calls SECONDS | decisions | health SERVICES FROZEN_PEERS | hub ADDRESS".into(),
        ),
    };
    println!("{}", results?);
    Ok(())
}
