//! The TLS server names (SNI) by which gateways route connections. There are four forms: a service
//! exported to a peer, a service within its own cluster, a cluster's peering port, and the gateways
//! that accept a tunnel.

use std::fmt;

use super::{
    key::{Scope, ServiceKey},
    name::{Datacenter, Partition, PeerName, SubsetName, TrustDomain, check_labels},
};
use crate::runtime::error::{Quoted, Result, error};

/// The server name of a service that is exported to one peer:
/// `<service>.<namespace>.<partition>.<peer>.external.<trust domain>`.
///
/// Every component is named from the exporting cluster's point of view.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExportedSni {
    pub(crate) service: ServiceKey,
    /// The exporting cluster's name for the importing peer.
    pub(crate) consumer: PeerName,
    pub(crate) trust_domain: TrustDomain,
}

impl ExportedSni {
    /// Parses `name`, or returns `None` if it is not the name of a service exported from
    /// `trust_domain`. The service name is converted to lower case.
    pub(crate) fn parse(name: &str, trust_domain: &TrustDomain) -> Option<Self> {
        check_labels(name).ok()?;
        let name = name.to_ascii_lowercase();
        let head = name
            .strip_suffix(trust_domain.as_str())?
            .strip_suffix(".external.")?;
        // Split from the right, because only the service name can contain dots.
        let mut parts = head.rsplitn(4, '.');
        let consumer = parts.next()?.parse().ok()?;
        let scope = Scope::new(parts.next()?.parse().ok()?, None);
        let service = scope.service(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Self {
            service,
            consumer,
            trust_domain: trust_domain.clone(),
        })
    }

    /// Formats the server name. Fails if the result is not a valid DNS name.
    pub(crate) fn to_name(&self) -> Result<String> {
        let name = self.to_string();
        match check_labels(&name) {
            Ok(()) => Ok(name),
            Err(rule) => Err(error!(
                Invalid,
                "{} cannot be a TLS server name: {rule}",
                Quoted(&name)
            )),
        }
    }
}

impl fmt::Display for ExportedSni {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ServiceKey {
            name,
            namespace,
            partition,
            ..
        } = &self.service;
        write!(
            f,
            "{name}.{namespace}.{partition}.{}.external.{}",
            self.consumer, self.trust_domain
        )
    }
}

/// Returns the server name of a service, or of one of its subsets, within the service's own
/// cluster.
pub(crate) fn internal_server_name(
    (service, subset): (&ServiceKey, Option<&SubsetName>),
    datacenter: &Datacenter,
    trust_domain: &TrustDomain,
) -> String {
    let ServiceKey {
        name,
        namespace,
        partition,
        ..
    } = service;
    let subset = subset
        .map(|subset| format!("{subset}."))
        .unwrap_or_default();
    if partition.is_default() {
        format!("{subset}{name}.{namespace}.{datacenter}.internal.{trust_domain}")
    } else {
        format!("{subset}{name}.{namespace}.{partition}.{datacenter}.internal-v1.{trust_domain}")
    }
}

/// Parses a server name made by [`internal_server_name`], and returns the service's key in lower
/// case. Returns `None` for any other name.
///
/// A subset is not split off: `v2.web` is returned as the service name, because service names can
/// contain dots too.
pub(crate) fn parse_internal(
    name: &str,
    datacenter: &Datacenter,
    trust_domain: &TrustDomain,
) -> Option<ServiceKey> {
    let name = name.to_ascii_lowercase();
    let head = name
        .strip_suffix(trust_domain.as_str())?
        .strip_suffix('.')?;
    let (head, scheme) = head.rsplit_once('.')?;
    let head = head.strip_suffix(datacenter.as_str())?.strip_suffix('.')?;
    let (head, partition) = match scheme {
        "internal" => (head, "default"),
        "internal-v1" => head.rsplit_once('.')?,
        _ => return None,
    };
    let (service, namespace) = head.rsplit_once('.')?;
    Some(
        Scope::new(partition.parse().ok()?, None)
            .service(namespace.parse().ok()?, service.parse().ok()?),
    )
}

/// Returns the server name of a cluster's peering port.
pub(crate) fn peering_server_name(datacenter: &Datacenter, trust_domain: &TrustDomain) -> String {
    format!("server.{datacenter}.peering.{trust_domain}")
}

/// Extracts the trust domain from a server name made by [`peering_server_name`].
pub(crate) fn peering_trust_domain(name: &str) -> Option<TrustDomain> {
    let (_datacenter, rest) = name.strip_prefix("server.")?.split_once('.')?;
    rest.strip_prefix("peering.")?.parse().ok()
}

/// Returns the server name with which a peer opens a tunnel to a gateway of `partition`.
pub(crate) fn tunnel_server_name(partition: &Partition, trust_domain: &TrustDomain) -> String {
    format!("{partition}.tunnel.{trust_domain}")
}
