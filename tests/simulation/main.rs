//! Peered clusters under a random series of changes and faults.
//!
//! A seed fixes the steps. The clusters, sockets and TLS are real, and time is the test's own. `MESHPACT_SEEDS=7..8`
//! runs one seed again.

#[path = "../support/mod.rs"]
mod support;

mod model;
mod step;
mod time;
mod world;

use std::{ops::Range, panic::AssertUnwindSafe};

use self::{step::Step, world::World};

const DEFAULT_SEEDS: Range<u64> = 0..200;
const STEPS: usize = 30;

/// A fault of the clusters that the model is not told of.
#[derive(Clone, Copy, PartialEq)]
enum InjectedBug {
    ExportsToEveryPeer,
    IgnoresDeregistrations,
}

/// An error gives the seed, and the steps up to the failure.
fn simulate(seed: u64, bug: Option<InjectedBug>) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut steps = Vec::new();
    let run = async {
        let mut world = World::new(&mut random, bug).await;
        for _ in 0..STEPS {
            let step = Step::random(&mut random, world.cluster_count());
            steps.push(format!("{step:?}"));
            world.run_step(step).await;
            // Often too few for the step to have spread before the next.
            time::yield_times(random.usize(..3).pow(4)).await;
        }
        world.heal_and_verify().await;
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    std::panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(run))).map_err(|panic| {
        let cause = panic
            .downcast_ref::<String>()
            .map_or("see above", String::as_str);
        format!("seed {seed} fails: {cause}\n{}", steps.join("\n"))
    })
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("MESHPACT_SEEDS") else {
        return DEFAULT_SEEDS;
    };
    let (first, end) = range
        .split_once("..")
        .expect("MESHPACT_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_peer_holds_what_was_never_exported_to_it_and_imports_end_up_equal_to_exports() {
    let threads = std::thread::available_parallelism().unwrap().get();
    let run_worker = |first| {
        seeds()
            .skip(first)
            .step_by(threads)
            .filter_map(|seed| simulate(seed, None).err())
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

#[test]
fn injected_bugs_are_caught() {
    for (bug, message) in [
        (InjectedBug::ExportsToEveryPeer, "never exported"),
        (InjectedBug::IgnoresDeregistrations, "should hold"),
    ] {
        let mut failures = (0..100).filter_map(|seed| simulate(seed, Some(bug)).err());
        assert!(
            failures.any(|failure| failure.starts_with("seed ") && failure.contains(message)),
            "none says {message:?}"
        );
    }
}
