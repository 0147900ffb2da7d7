//! The writes and faults that the simulation can apply. Tokens, policies and clients are identified by
//! index.

use std::collections::BTreeSet;

use fastrand::Rng;

pub const SERVICES: [&str; 4] = ["api", "db", "mail", "web"];
/// The number of tokens, and also of policies.
pub const TOKENS: usize = 3;
/// Each token has one client at the server, and one behind the agent.
pub const CLIENTS: usize = 2 * TOKENS;
/// The instances of a service use the ports from 1 to this one.
pub const LAST_PORT: u16 = 4;

pub type Services = BTreeSet<&'static str>;

/// Each write stores a value that has never been stored before.
#[derive(Clone, Debug)]
pub enum Step {
    /// Adds or replaces the instance of a service on a port.
    Register(&'static str, u16),
    Deregister(&'static str, u16),
    /// Writes the `service-defaults` and the `service-resolver` of a service together.
    WriteEntries(&'static str),
    DeleteEntries(&'static str),
    WriteIntentions(&'static str),
    DeleteIntentions(&'static str),
    /// Makes a policy allow reading exactly these services.
    SetPolicy(usize, Services),
    /// Gives a token another policy. A token that has been deleted is created again.
    SetToken {
        token: usize,
        policy: usize,
    },
    DeleteToken(usize),
    /// Closes a link.
    Cut(Hop),
    /// Makes a link stop forwarding, without closing it.
    Stall(Hop),
    Heal(Hop),
    RestartServer,
    RestartAgent,
    RestartClient(usize),
    Wait {
        seconds: u64,
    },
}

/// The link from the agent to the server, or from a client to its server or agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hop {
    Agent,
    Client(usize),
}

impl Step {
    pub fn random(random: &mut Rng) -> Self {
        let service = random.choice(SERVICES).unwrap();
        let port = random.u16(1..=LAST_PORT);
        let (token, policy) = (random.usize(..TOKENS), random.usize(..TOKENS));
        let client = random.usize(..CLIENTS);
        let hop = random.choice([Hop::Agent, Hop::Client(client)]).unwrap();
        let seconds = random.choice([1, 1, 3, 6, 20]).unwrap();
        let weighted = [
            (8, Self::Register(service, port)),
            (4, Self::Deregister(service, port)),
            (3, Self::WriteEntries(service)),
            (2, Self::DeleteEntries(service)),
            (3, Self::WriteIntentions(service)),
            (2, Self::DeleteIntentions(service)),
            (4, Self::SetPolicy(policy, random_services(random))),
            (3, Self::SetToken { token, policy }),
            (1, Self::DeleteToken(token)),
            (3, Self::Cut(hop)),
            (2, Self::Stall(hop)),
            (5, Self::Heal(hop)),
            (1, Self::RestartServer),
            (1, Self::RestartAgent),
            (2, Self::RestartClient(client)),
            (5, Self::Wait { seconds }),
        ];
        let choices = weighted
            .into_iter()
            .flat_map(|(weight, step)| std::iter::repeat_n(step, weight));
        random.choice(choices.collect::<Vec<_>>()).unwrap()
    }
}

pub fn random_services(random: &mut Rng) -> Services {
    SERVICES.into_iter().filter(|_| random.bool()).collect()
}
