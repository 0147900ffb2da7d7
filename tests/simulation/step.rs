//! The changes and faults that a simulation can apply. Clusters are identified by index.

use fastrand::Rng;
use meshpact::{Rotation, model::Health};

pub const SERVICES: [&str; 3] = ["api", "db", "web"];

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Register {
        cluster: usize,
        service: &'static str,
    },
    /// `nth` is taken modulo the number of instances in the cluster.
    Deregister {
        cluster: usize,
        nth: usize,
    },
    SetHealth {
        cluster: usize,
        nth: usize,
        health: Health,
    },
    Export {
        cluster: usize,
        peer: usize,
        service: &'static str,
    },
    Unexport {
        cluster: usize,
        peer: usize,
        service: &'static str,
    },
    /// Closes the link between two clusters.
    Cut(usize, usize),
    /// Makes the link between two clusters stop forwarding, without closing it.
    Stall(usize, usize),
    /// Restores the link between two clusters.
    Heal(usize, usize),
    /// Closes the link in front of a cluster's gateway, which carries the tunnels to that cluster.
    CutTunnels(usize),
    /// Makes that link forget its open connections, as a NAT does. New connections work.
    ForgetTunnels(usize),
    /// Peers two clusters with a new token.
    Establish(usize, usize),
    DeletePeering {
        cluster: usize,
        peer: usize,
    },
    Restart(usize),
    Rotate(usize, Rotation),
    Wait {
        seconds: u64,
    },
}

impl Step {
    pub fn random(random: &mut Rng, clusters: usize) -> Self {
        let cluster = random.usize(..clusters);
        let nth = random.usize(..8);
        let peer = (cluster + random.usize(1..clusters)) % clusters;
        let service = random.choice(SERVICES).unwrap();
        let exported = if random.u8(..5) == 0 { "*" } else { service };
        let health = random
            .choice([Health::Passing, Health::Warning, Health::Critical])
            .unwrap();
        let rotation = random
            .choice([Rotation::NewKey, Rotation::SameKey, Rotation::RetireOld])
            .unwrap();
        let weighted = [
            (6, Self::Register { cluster, service }),
            (2, Self::Deregister { cluster, nth }),
            (
                2,
                Self::SetHealth {
                    cluster,
                    nth,
                    health,
                },
            ),
            (
                6,
                Self::Export {
                    cluster,
                    peer,
                    service: exported,
                },
            ),
            (
                4,
                Self::Unexport {
                    cluster,
                    peer,
                    service: exported,
                },
            ),
            (2, Self::Cut(cluster, peer)),
            (1, Self::Stall(cluster, peer)),
            (2, Self::Heal(cluster, peer)),
            (1, Self::CutTunnels(cluster)),
            (1, Self::ForgetTunnels(cluster)),
            (1, Self::Establish(cluster, peer)),
            (1, Self::DeletePeering { cluster, peer }),
            (2, Self::Restart(cluster)),
            (2, Self::Rotate(cluster, rotation)),
            (
                2,
                Self::Wait {
                    seconds: random.choice([1, 1, 12, 50, 130]).unwrap(),
                },
            ),
        ];
        let choices = weighted
            .into_iter()
            .flat_map(|(weight, step)| std::iter::repeat_n(step, weight));
        random.choice(choices.collect::<Vec<_>>()).unwrap()
    }
}
