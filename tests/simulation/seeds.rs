//! Runs a simulation for many seeds, and collects the failures.

use std::{ops::Range, panic::AssertUnwindSafe};

/// Runs `simulation` on a runtime of its own. If it panics, returns the panic's message.
pub fn run(simulation: impl Future<Output = ()>) -> Result<(), String> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    std::panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(simulation))).map_err(|panic| {
        let cause = panic.downcast_ref::<String>();
        cause.map_or("see above", String::as_str).into()
    })
}

/// Calls `simulate` on all cores for each seed in `MESHPACT_SEEDS`, or else for each in `default`.
pub fn assert_all_pass(default: Range<u64>, simulate: impl Fn(u64) -> Result<(), String> + Sync) {
    let seeds = from_environment().unwrap_or(default);
    let threads = std::thread::available_parallelism().unwrap().get();
    let run_worker = |first| {
        seeds
            .clone()
            .skip(first)
            .step_by(threads)
            .filter_map(|seed| simulate(seed).err())
            .collect::<Vec<_>>()
    };
    let failures = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|first| scope.spawn(move || run_worker(first)))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect::<Vec<_>>()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn from_environment() -> Option<Range<u64>> {
    let range = std::env::var("MESHPACT_SEEDS").ok()?;
    let (first, end) = range
        .split_once("..")
        .expect("MESHPACT_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}
