//! Runs peered clusters through a random series of changes and faults, and compares what each
//! cluster imports with a reference model.
//!
//! The clusters, sockets and TLS are real, but time is simulated. The seed determines the steps, so
//! `MESHPACT_SEEDS=7..8` reruns seed 7.
//!
//! `step` generates the steps, `world` applies them to the clusters and to the model, `model`
//! tracks the expected state, and `time` drives the simulated clock. Some clusters have gateways that
//! dial out, and `tunnels` checks those. `seeds` runs a simulation for many seeds.
//! `feed` is a second simulation, of one server and its clients.

#[cfg(feature = "server")]
#[allow(dead_code)]
#[path = "../api/harness.rs"]
mod api;
#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "server")]
mod feed;
mod model;
mod seeds;
mod step;
mod time;
mod tunnels;
mod world;

use std::ops::Range;

use self::{step::Step, world::World};

const DEFAULT_SEEDS: Range<u64> = 0..200;
const STEPS: usize = 30;

/// A bug injected into the clusters but not the model, to prove that the simulation detects it.
#[derive(Clone, Copy, PartialEq)]
enum InjectedBug {
    ExportsToEveryPeer,
    IgnoresDeregistrations,
    LeavesTunnelsCut,
}

/// Runs the simulation for one seed. The error lists the seed and the steps up to the failure.
fn simulate(seed: u64, bug: Option<InjectedBug>) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut steps = Vec::new();
    let run = async {
        let mut world = World::new(&mut random, bug).await;
        for _ in 0..STEPS {
            let step = Step::random(&mut random, world.cluster_count());
            steps.push(format!("{step:?}"));
            world.run_step(step).await;
            // Yield 0, 1 or 16 times. That is often too few for the step to propagate, so steps
            // overlap.
            time::yield_times(random.usize(..3).pow(4)).await;
        }
        world.heal_and_verify().await;
    };
    seeds::run(run).map_err(|cause| format!("seed {seed} fails: {cause}\n{}", steps.join("\n")))
}

#[test]
fn no_peer_holds_what_was_never_exported_to_it_and_imports_end_up_equal_to_exports() {
    seeds::assert_all_pass(DEFAULT_SEEDS, |seed| simulate(seed, None));
}

#[test]
fn injected_bugs_are_caught() {
    for (bug, message) in [
        (InjectedBug::ExportsToEveryPeer, "never exported"),
        (InjectedBug::IgnoresDeregistrations, "should hold"),
        (InjectedBug::LeavesTunnelsCut, "should have a tunnel"),
    ] {
        let mut failures = (0..100).filter_map(|seed| simulate(seed, Some(bug)).err());
        assert!(
            failures.any(|failure| failure.starts_with("seed ") && failure.contains(message)),
            "none says {message:?}"
        );
    }
}
