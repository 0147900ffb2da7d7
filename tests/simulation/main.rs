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

const USUAL_SEEDS: Range<u64> = 0..200;
const STEPS: usize = 30;

/// A fault of the clusters that the model is not told of.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    ExportsToEveryPeer,
    IgnoresDeregistrations,
}

/// An error gives the seed, and the steps up to the failure.
fn simulate(seed: u64, flaw: Option<Flaw>) -> Result<(), String> {
    let (mut random, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new());
    let run = async {
        let mut world = World::new(&mut random, flaw).await;
        for _ in 0..STEPS {
            let step = Step::random(&mut random, world.size());
            steps.push(format!("{step:?}"));
            world.take(step).await;
            // Often too few for the step to have spread before the next.
            time::turns(random.usize(..3).pow(4)).await;
        }
        world.mend_and_compare().await;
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
        return USUAL_SEEDS;
    };
    let (first, end) = range
        .split_once("..")
        .expect("MESHPACT_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_peer_holds_what_was_never_exported_to_it_and_imports_end_up_equal_to_exports() {
    let threads = std::thread::available_parallelism().unwrap().get();
    let share = |first| {
        Vec::from_iter(
            seeds()
                .skip(first)
                .step_by(threads)
                .filter_map(|seed| simulate(seed, None).err()),
        )
    };
    let failures = std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        Vec::from_iter(
            workers
                .into_iter()
                .flat_map(|worker| worker.join().unwrap()),
        )
    });
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn planted_flaws_are_caught() {
    for (flaw, words) in [
        (Flaw::ExportsToEveryPeer, "never exported"),
        (Flaw::IgnoresDeregistrations, "should hold"),
    ] {
        let mut failures = (0..100).filter_map(|seed| simulate(seed, Some(flaw)).err());
        assert!(
            failures.any(|it| it.starts_with("seed ") && it.contains(words)),
            "none says {words:?}"
        );
    }
}
