//! The command lines that mend a step.

use super::{DiagnosisInputs, Remedy};
use crate::model::{Partition, PeerName, ServiceKey};

impl DiagnosisInputs {
    /// In the partition that the question was put to.
    pub(super) fn here(&self, command: &str) -> Remedy {
        within(&self.home, command)
    }

    /// Wherever the destination lives.
    pub(super) fn at_destination(&self, command: &str) -> Remedy {
        match &self.destination.peer {
            Some(peer) => self.there(peer, command),
            None => within(&self.destination.partition, command),
        }
    }

    pub(super) fn there(&self, peer: &PeerName, command: &str) -> Remedy {
        let partition = self
            .bundle
            .as_ref()
            .map(|it| it.exported_partition.clone())
            .unwrap_or_default();
        Remedy {
            peer: Some(peer.to_string()),
            ..within(&partition, command)
        }
    }

    /// A new token, from the side that issued the last.
    pub(super) fn peer_again(&self, peer: &PeerName) -> [Remedy; 2] {
        let issue = |name: &str| format!("peering token {name} > TOKEN_FILE");
        let redeem = |name: &str| format!("peering establish {name} TOKEN_FILE");
        let (us, we_dial) = (
            self.datacenter.as_str(),
            self.peering
                .as_ref()
                .is_some_and(|it| !it.addresses.is_empty()),
        );
        match we_dial {
            true => [
                self.there(peer, &issue(us)),
                self.here(&redeem(peer.as_str())),
            ],
            false => [
                self.here(&issue(peer.as_str())),
                self.there(peer, &redeem(us)),
            ],
        }
    }

    /// The same question, as the other cluster would put it.
    pub(super) fn ask(&self, peer: &PeerName) -> Remedy {
        let theirs = |service: &ServiceKey| match service.peer {
            Some(_) => short(service),
            None => format!("{}@{}", short(service), self.datacenter),
        };
        let called = if self.destination.peer.is_some() {
            &self.destination
        } else {
            &self.called
        };
        self.there(
            peer,
            &format!("why {} {}", theirs(&self.source), theirs(called)),
        )
    }

    /// The source, as an intention of the destination names it.
    pub(super) fn caller(&self) -> String {
        let ServiceKey {
            partition,
            peer,
            namespace,
            name,
        } = &self.source;
        match peer {
            Some(peer) => format!("{}@{peer}", short(&self.source)),
            None if *partition != self.destination.partition => {
                format!("{partition}/{namespace}/{name}")
            }
            None => short(&self.source),
        }
    }
}

pub(super) fn within(partition: &Partition, command: &str) -> Remedy {
    let flag = if partition.is_default() {
        String::new()
    } else {
        format!("--partition {partition} ")
    };
    Remedy {
        peer: None,
        command: format!("meshpact {flag}{command}"),
    }
}

/// Without its partition or peer.
pub(super) fn short(service: &ServiceKey) -> String {
    ServiceKey {
        namespace: service.namespace.clone(),
        ..ServiceKey::new(service.name.clone())
    }
    .to_string()
}

/// An ID as one word of a shell.
pub(super) fn word(text: &str) -> String {
    match text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
