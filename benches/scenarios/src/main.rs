//! The benchmark scenarios that link against the library. `scripts/bench` runs them, and each
//! prints its results as JSON.

mod calls;
mod catalog;
mod decisions;
mod harness;
mod hub;
mod peering;
mod proxies;
mod registrar;
mod spokes;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::Builder;

use crate::registrar::Registrar;

const USAGE: &str = "usage: calls SECONDS | decisions | fill ADDRESS TOKEN SERVICES | \
                     health SERVICES FROZEN_PEERS | hub ADDRESS PEERS COMMON_SERVICES | \
                     proxies ADDRESS | spokes ADDRESS COUNT";

/// The allocator of the `meshpact` program, for whose sidecars some of the scenarios stand in.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
        ["fill", address, token, services] => {
            let connect = async || Registrar::connect_to_mesh(address, token).await;
            one_thread()?.block_on(catalog::fill(services.parse()?, connect))?;
            Ok(json!({}))
        }
        ["health", services, frozen] => {
            all_threads()?.block_on(peering::health(services.parse()?, frozen.parse()?))
        }
        ["hub", address, peers, common] => {
            all_threads()?.block_on(hub::measure(address, peers.parse()?, common.parse()?))
        }
        ["proxies", address] => all_threads()?.block_on(proxies::run(address)),
        ["spokes", address, count] => all_threads()?.block_on(spokes::run(address, count.parse()?)),
        _ => Err(USAGE.into()),
    };
    harness::send(&results?);
    Ok(())
}
