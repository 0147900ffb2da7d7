//! Builds the `meshpact` commands that a diagnosis suggests.

use super::{DiagnosisInputs, Remedy};
use crate::model::{Instance, Partition, PeerName, ServiceKey};

impl DiagnosisInputs {
    /// Returns a remedy that runs `command` in this cluster, in the partition being diagnosed.
    pub(super) fn run_locally(&self, command: &str) -> Remedy {
        in_partition(&self.local_partition, command)
    }

    /// Returns a remedy that runs `command` in the destination's cluster and partition.
    pub(super) fn run_at_destination(&self, command: &str) -> Remedy {
        match &self.destination.peer {
            Some(peer) => self.run_in_peer(peer, command),
            None => in_partition(&self.destination.partition, command),
        }
    }

    /// Returns a remedy that runs `command` in `peer`, in the partition at that peer's end of the
    /// peering.
    pub(super) fn run_in_peer(&self, peer: &PeerName, command: &str) -> Remedy {
        let partition = self
            .bundle
            .as_ref()
            .map(|bundle| bundle.exported_partition.clone())
            .unwrap_or_default();
        Remedy {
            peer: Some(peer.to_string()),
            ..in_partition(&partition, command)
        }
    }

    /// Returns the commands that establish the peering with a new token. The side that generated
    /// the previous token generates the new one, unless this cluster has a gateway that dials out.
    pub(super) fn reestablish_peering(&self, peer: &PeerName) -> [Remedy; 2] {
        let issue = |name: &str| format!("peering token {name} > TOKEN_FILE");
        let redeem = |name: &str| format!("peering establish {name} TOKEN_FILE");
        let local_name = self.datacenter.as_str();
        // Only a dialer's status lists the peer's addresses.
        let is_dialer = self
            .peering
            .as_ref()
            .is_some_and(|peering| !peering.addresses.is_empty());
        if is_dialer || !self.dial_out_gateways.is_empty() {
            [
                self.run_in_peer(peer, &issue(local_name)),
                self.run_locally(&redeem(peer.as_str())),
            ]
        } else {
            [
                self.run_locally(&issue(peer.as_str())),
                self.run_in_peer(peer, &redeem(local_name)),
            ]
        }
    }

    /// Returns the `why` command that diagnoses the same call in `peer`, with the services named
    /// from that peer's point of view.
    pub(super) fn diagnose_in_peer(&self, peer: &PeerName) -> Remedy {
        let name_in_peer = |service: &ServiceKey| match service.peer {
            Some(_) => short_name(service),
            None => format!("{}@{}", short_name(service), self.datacenter),
        };
        // For an outgoing call, the peer sees only the destination that this cluster's routing has
        // chosen. For an incoming call, the peer asks for the service by its name before routing.
        let called = if self.destination.peer.is_some() {
            &self.destination
        } else {
            &self.called
        };
        self.run_in_peer(
            peer,
            &format!(
                "why {} {}",
                name_in_peer(&self.source),
                name_in_peer(called)
            ),
        )
    }

    /// Formats the source as it must be written in an intention for the destination.
    pub(super) fn intention_source(&self) -> String {
        let ServiceKey {
            partition,
            peer,
            namespace,
            name,
        } = &self.source;
        match peer {
            Some(peer) => format!("{}@{peer}", short_name(&self.source)),
            None if *partition != self.destination.partition => {
                format!("{partition}/{namespace}/{name}")
            }
            None => short_name(&self.source),
        }
    }
}

/// Returns a remedy that runs `command` in `partition` of this cluster.
pub(super) fn in_partition(partition: &Partition, command: &str) -> Remedy {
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

/// Returns the arguments of the command that runs `sidecar`.
pub(super) fn start_sidecar(sidecar: &Instance) -> String {
    let proxy = sidecar.service.proxy.as_ref();
    let application_id = proxy
        .map(|proxy| proxy.destination_service_id.as_str())
        .filter(|id| !id.is_empty());
    format!(
        "sidecar --sidecar-for {}",
        application_id.map_or_else(|| "SERVICE_ID".into(), shell_quote)
    )
}

/// Names the permissions without which a sidecar of `service` is missing from the catalog, although
/// its registration is correct.
pub(super) fn describe_refused_sidecar(service: &ServiceKey) -> String {
    format!(
        "If it has that already, suspect ACLs: the token that registers the sidecar needs \
         service:write on \"{}\" (the agent logs a refusal), and your token needs service:read on \
         that name",
        service.name.sidecar()
    )
}

/// Formats `service` without its partition or peer.
pub(super) fn short_name(service: &ServiceKey) -> String {
    ServiceKey {
        namespace: service.namespace.clone(),
        ..ServiceKey::new(service.name.clone())
    }
    .to_string()
}

/// Quotes `text`, if necessary, so that a POSIX shell reads it as one word.
pub(super) fn shell_quote(text: &str) -> String {
    let is_safe = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/@".contains(&byte));
    if is_safe {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
