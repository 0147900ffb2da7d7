//! What can happen. Clusters are given by number.

use fastrand::Rng;
use meshpact::{Rotation, model::Health};

pub const SERVICES: [&str; 3] = ["api", "db", "web"];

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Register {
        at: usize,
        service: &'static str,
    },
    /// `nth` counts round the instances that there are.
    Deregister {
        at: usize,
        nth: usize,
    },
    SetHealth {
        at: usize,
        nth: usize,
        health: Health,
    },
    Export {
        at: usize,
        to: usize,
        service: &'static str,
    },
    Unexport {
        at: usize,
        to: usize,
        service: &'static str,
    },
    Cut(usize, usize),
    Stall(usize, usize),
    Mend(usize, usize),
    Establish(usize, usize),
    DeletePeering {
        at: usize,
        with: usize,
    },
    Restart(usize),
    Rotate(usize, Rotation),
    Wait {
        seconds: u64,
    },
}

impl Step {
    pub fn random(random: &mut Rng, clusters: usize) -> Self {
        let (at, nth) = (random.usize(..clusters), random.usize(..8));
        let to = (at + random.usize(1..clusters)) % clusters;
        let service = random.choice(SERVICES).unwrap();
        let exported = if random.u8(..5) == 0 { "*" } else { service };
        let health = random
            .choice([Health::Passing, Health::Warning, Health::Critical])
            .unwrap();
        let rotation = random
            .choice([Rotation::NewKey, Rotation::SameKey, Rotation::RetireOld])
            .unwrap();
        let weighted = [
            (6, Self::Register { at, service }),
            (2, Self::Deregister { at, nth }),
            (2, Self::SetHealth { at, nth, health }),
            (
                6,
                Self::Export {
                    at,
                    to,
                    service: exported,
                },
            ),
            (
                4,
                Self::Unexport {
                    at,
                    to,
                    service: exported,
                },
            ),
            (2, Self::Cut(at, to)),
            (1, Self::Stall(at, to)),
            (2, Self::Mend(at, to)),
            (1, Self::Establish(at, to)),
            (1, Self::DeletePeering { at, with: to }),
            (2, Self::Restart(at)),
            (2, Self::Rotate(at, rotation)),
            (
                2,
                Self::Wait {
                    seconds: random.choice([1, 1, 12, 50, 130]).unwrap(),
                },
            ),
        ];
        let all = weighted
            .into_iter()
            .flat_map(|(weight, step)| std::iter::repeat_n(step, weight));
        random.choice(Vec::from_iter(all)).unwrap()
    }
}
