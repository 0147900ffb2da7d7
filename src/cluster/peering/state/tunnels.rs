//! What the gateways' reports of their tunnels mean for each peering: its status, and the addresses
//! and health of its imports. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    activity::Activity,
    record::{PeeringRecord, PeeringStage},
};
use crate::model::{
    Check, Health, HostPort, Instance, Node, PeerName, Service,
    config::networks::GatewayNetworks,
    gateway::internal_address,
    instance::Instances,
    tunnel::{Tunnel, TunnelReport, dials_out},
};

const NO_TUNNEL: &str =
    "the peer's gateway dials out, and has no tunnel open to a healthy gateway of this cluster";

/// The tunnels of each peer of one partition. A peer without tunnels or errors is left out.
pub(crate) type PartitionTunnels = BTreeMap<PeerName, PeerTunnels>;

/// The tunnels between a partition's healthy gateways and one peer.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PeerTunnels {
    pub(super) open: Vec<Tunnel>,
    /// The addresses at which local callers reach the gateways that hold a tunnel from the peer.
    pub(crate) entrances: Vec<HostPort>,
    /// Why a dial-out gateway cannot open one of its tunnels to the peer.
    error: Option<String>,
}

/// Collects the reports of the healthy ones among `gateways`.
pub(crate) fn collect(
    gateways: &[Arc<Instance>],
    networks: Option<&GatewayNetworks>,
) -> PartitionTunnels {
    let mut by_peer = PartitionTunnels::new();
    let addresses = Vec::from_iter(gateways.iter().map(|it| internal_address(it, networks)));
    for (gateway, address) in gateways.iter().zip(&addresses) {
        if gateway.weight() == 0 {
            continue;
        }
        let report = TunnelReport::read_from(gateway);
        // An address that several gateways share could lead a call to one that lacks the tunnel.
        let is_shared =
            address.is_some() && addresses.iter().filter(|it| *it == address).count() > 1;
        let entrance = match report.arrival {
            _ if dials_out(gateway) => None,
            Some(arrival) if is_shared => Some(arrival),
            _ => address.clone(),
        };
        for (peer, addresses) in report.open {
            let tunnels = by_peer.entry(peer).or_default();
            let open = addresses.iter().map(|it| Tunnel::new(gateway, it));
            tunnels.open.extend(open);
            let is_new = |address: &HostPort| !tunnels.entrances.contains(address);
            tunnels.entrances.extend(entrance.clone().filter(is_new));
        }
        for (peer, error) in report.errors {
            let error = format!("the gateway {} {error}", gateway.service.id);
            by_peer.entry(peer).or_default().error = Some(error);
        }
    }
    by_peer
}

impl PeerTunnels {
    /// Returns what is wrong with the tunnels of the peering that has `record` and `activity`.
    pub(super) fn problem(&self, record: &PeeringRecord, activity: &Activity) -> Option<String> {
        if self.error.is_some() || record.stage != PeeringStage::Live {
            return self.error.clone();
        }
        let has_exports = activity.exports_use_tunnels && !activity.exported.is_empty();
        if has_exports && record.gateway_addresses.is_empty() {
            return Some("the peer has no healthy gateway that accepts tunnels".into());
        }
        if !activity.imports_use_tunnels || !self.entrances.is_empty() {
            return None;
        }
        let problem = if self.open.iter().all(|tunnel| tunnel.is_outbound) {
            NO_TUNNEL
        } else {
            "no gateway that has a tunnel from the peer listens on a trusted network"
        };
        Some(problem.into())
    }
}

/// Returns the sidecars of an imported service as this cluster's callers should see them, or `None` if
/// none of the `imported` sidecars stands for the peer's dial-out gateways.
///
/// That sidecar is replaced by one sidecar at each of `entrances`, or by a critical one if there is no
/// entrance. Callers dial these addresses without the restrictions that apply to a peer's addresses, so
/// no address from the peer may remain in a sidecar that is marked `via_tunnel`.
pub(super) fn through_tunnels(imported: &Instances, entrances: &[HostPort]) -> Option<Instances> {
    let placeholder = imported.iter().find(|it| it.is_via_tunnel())?;
    let sidecar = |entrance: Option<&HostPort>| {
        let sent = &placeholder.service;
        let mut service = Service {
            kind: sent.kind,
            address: entrance.map_or("", HostPort::host).into(),
            port: entrance.map_or(0, HostPort::port),
            proxy: sent.proxy.clone(),
            connect: sent.connect.clone(),
            namespace: sent.namespace.clone(),
            partition: sent.partition.clone(),
            peer: sent.peer.clone(),
            ..Service::new(sent.name.clone())
        };
        if let Some(entrance) = entrance {
            service.id = format!("{}-via-{entrance}", service.name);
        }
        let (status, output) = match entrance {
            Some(_) => (
                Health::Passing,
                "the peer has a tunnel open to this gateway",
            ),
            None => (Health::Critical, NO_TUNNEL),
        };
        let check = Check {
            name: "Tunnel".into(),
            output: output.into(),
            ..Check::for_service(&service.id, status)
        };
        let mut instance = Instance::on_node(Node::new("tunnel", ""), service);
        instance.checks.push(check);
        Arc::new(instance)
    };
    let direct = imported.iter().filter(|it| !it.is_via_tunnel());
    let mut sidecars: Instances = direct.cloned().collect();
    sidecars.extend(entrances.iter().map(Some).map(sidecar));
    sidecars.extend(entrances.is_empty().then(|| sidecar(None)));
    Some(sidecars)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ServiceAddress;

    /// Returns a gateway that is registered at `address`. With an `arrival`, it has a tunnel from `shop`.
    fn gateway(address: &str, arrival: Option<&str>) -> Arc<Instance> {
        let mut gateway = Instance::new("mesh-gateway", address).unwrap();
        let tunnel = arrival.map(|_| ("shop".parse().unwrap(), vec![ServiceAddress::default()]));
        let report = TunnelReport {
            open: tunnel.into_iter().collect(),
            arrival: arrival.map(|it| it.parse().unwrap()),
            ..TunnelReport::default()
        };
        report.write_to(&mut gateway);
        Arc::new(gateway)
    }

    #[test]
    fn a_gateway_is_entered_at_its_registered_address_unless_another_gateway_shares_that() {
        for (other, entrance) in [
            ("other:443", "balancer:443"),
            ("balancer:443", "10.0.0.1:8443"),
        ] {
            let gateways = [
                gateway("balancer:443", Some("10.0.0.1:8443")),
                gateway(other, None),
            ];
            let tunnels = Vec::from_iter(collect(&gateways, None).into_values());
            assert_eq!(tunnels[0].entrances, [entrance.parse().unwrap()]);
        }
    }
}
