//! Runs a server, an agent and their clients through a random series of writes and faults.
//!
//! The oracle is the server's in-process cluster, filtered by the simulation's own record of what each
//! token may read. Two properties are checked:
//!
//! - A client only ever holds what its token could read at some moment while the server held it.
//! - Once the faults have ended, every client holds exactly what its token may read.
//!
//! `step` generates the steps, `world` applies them and checks the properties, `client` runs one
//! client, and `view` reduces what a client or the server holds to comparable facts.

mod client;
mod step;
mod view;
mod world;

use std::ops::Range;

use self::{step::Step, world::World};
use crate::{seeds, time};

const DEFAULT_SEEDS: Range<u64> = 0..20;
const STEPS: usize = 50;

/// A bug injected into the system but not the oracle, to prove that the simulation detects it.
#[derive(Clone, Copy, PartialEq)]
enum InjectedBug {
    /// A token keeps the rights that are taken from its policy.
    IgnoresNarrowing,
    /// A token does not get the rights that are added to its policy.
    IgnoresWidening,
}

/// Runs the simulation for one seed. The error lists the seed and the steps up to the failure.
fn simulate(seed: u64, bug: Option<InjectedBug>) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut steps = Vec::new();
    let run = async {
        let mut world = World::new(&mut random, bug).await;
        for _ in 0..STEPS {
            let step = Step::random(&mut random);
            steps.push(format!("{step:?}"));
            world.run_step(step).await;
            // Yield 0, 1, 16 or 81 times, so that some steps overlap and others do not.
            time::yield_times(random.usize(..4).pow(4)).await;
        }
        world.heal_and_verify().await;
    };
    seeds::run(run).map_err(|cause| format!("seed {seed} fails: {cause}\n{}", steps.join("\n")))
}

#[test]
fn no_client_holds_what_its_token_may_not_read_and_views_end_up_equal_to_the_servers() {
    seeds::assert_all_pass(DEFAULT_SEEDS, |seed| simulate(seed, None));
}

#[test]
fn injected_bugs_are_caught() {
    for (bug, message) in [
        (InjectedBug::IgnoresNarrowing, "could never read"),
        (InjectedBug::IgnoresWidening, "should hold"),
    ] {
        let mut failures = (0..20).filter_map(|seed| simulate(seed, Some(bug)).err());
        assert!(
            failures.any(|failure| failure.starts_with("seed ") && failure.contains(message)),
            "none says {message:?}"
        );
    }
}
