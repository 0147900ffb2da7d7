//! Parsing and formatting of the SPIFFE IDs that Consul uses.

use std::{fmt, str::FromStr};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{
    key::{Scope, ServiceKey},
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain},
};
use crate::runtime::error::{Error, Quoted, Result, ResultExt, ensure, error};

/// The identity in a certificate: a service, a mesh gateway, a server or an agent of one cluster.
///
/// ```
/// use meshpact::model::SpiffeId;
///
/// let id: SpiffeId = "spiffe://example.consul/ns/default/dc/east/svc/api".parse()?;
/// assert_eq!(id.service().unwrap(), "api");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SpiffeId {
    trust_domain: TrustDomain,
    partition: Partition,
    datacenter: Datacenter,
    principal: Principal,
}

/// The kind of entity that a SPIFFE ID identifies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Principal {
    Service(Namespace, ServiceName),
    Gateway,
    Server,
    /// A client agent, with the name of its node.
    Agent(String),
}

impl SpiffeId {
    /// The maximum length of an ID in bytes, as in the SPIFFE specification.
    const MAX_LEN: usize = 2048;

    /// Creates the ID of `service` in the cluster with the given trust domain and datacenter name.
    pub fn for_service(
        trust_domain: &TrustDomain,
        datacenter: &Datacenter,
        service: &ServiceKey,
    ) -> Self {
        let principal = Principal::Service(service.namespace.clone(), service.name.clone());
        Self::new(trust_domain, &service.partition, datacenter, principal)
    }

    pub(crate) fn new(
        trust_domain: &TrustDomain,
        partition: &Partition,
        datacenter: &Datacenter,
        principal: Principal,
    ) -> Self {
        Self {
            trust_domain: trust_domain.clone(),
            partition: partition.clone(),
            datacenter: datacenter.clone(),
            principal,
        }
    }

    /// Returns the trust domain of the cluster that issued the ID.
    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    /// Returns the partition, as it is named in the cluster that issued the ID.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// Returns the datacenter name of the cluster that issued the ID.
    pub fn datacenter(&self) -> &Datacenter {
        &self.datacenter
    }

    /// Returns the service's name, or `None` if the ID belongs to a gateway, a server or an agent.
    pub fn service(&self) -> Option<&ServiceName> {
        match &self.principal {
            Principal::Service(_, name) => Some(name),
            _ => None,
        }
    }

    /// Returns the key by which the intentions of `local_partition` refer to this caller.
    ///
    /// `peer` is the peering whose roots verified the caller's certificate, or `None` for a local
    /// caller. A peer's service is keyed under `local_partition`, which owns the peering. Fails
    /// with `Denied` if the ID does not belong to a service.
    pub(crate) fn caller_key(
        &self,
        peer: Option<&PeerName>,
        local_partition: &Partition,
    ) -> Result<ServiceKey> {
        let Principal::Service(namespace, name) = &self.principal else {
            return Err(error!(Denied, "{self} is not a service"));
        };
        let partition = if peer.is_some() {
            local_partition
        } else {
            &self.partition
        };
        Ok(Scope::new(partition.clone(), peer.cloned()).service(namespace.clone(), name.clone()))
    }

    pub(crate) fn principal(&self) -> &Principal {
        &self.principal
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= Self::MAX_LEN,
            TooLarge,
            "it is over {} bytes",
            Self::MAX_LEN
        );
        let rest = text
            .strip_prefix("spiffe://")
            .ok_or_else(|| error!(Invalid, "it must start with spiffe://"))?;
        ensure!(
            !rest.contains(['?', '#']),
            Invalid,
            "it may not have a query or a fragment"
        );
        let mut segments = rest.split('/');
        let trust_domain = segments.next().unwrap_or_default().parse()?;
        let segments: Vec<&str> = segments.collect();
        let (partition, path) = match segments.as_slice() {
            ["ap", partition, path @ ..] => (Some(percent_decode(partition)?.parse()?), path),
            path => (None, path),
        };
        let (datacenter, principal) = match path {
            ["ns", namespace, "dc", datacenter, "svc", name] => (
                datacenter,
                Principal::Service(
                    percent_decode(namespace)?.parse()?,
                    percent_decode(name)?.parse()?,
                ),
            ),
            ["gateway", "mesh", "dc", datacenter] => (datacenter, Principal::Gateway),
            ["agent", "server", "dc", datacenter] if partition.is_none() => {
                (datacenter, Principal::Server)
            }
            ["agent", "client", "dc", datacenter, "id", node] if !node.is_empty() => {
                let node = percent_decode(node)?;
                // Apply the same limit as for a service name, so that the ID stays within `MAX_LEN`
                // after percent-encoding.
                ensure!(
                    node.len() <= 255,
                    TooLarge,
                    "its node's name is over 255 bytes"
                );
                (datacenter, Principal::Agent(node.into_owned()))
            }
            _ => {
                return Err(error!(
                    Invalid,
                    "its path names no service, gateway, server or agent"
                ));
            }
        };
        let datacenter = percent_decode(datacenter)?.parse()?;
        Ok(Self {
            trust_domain,
            partition: partition.unwrap_or_default(),
            datacenter,
            principal,
        })
    }
}

impl FromStr for SpiffeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).context(format_args!("SPIFFE ID {}", Quoted(text)))
    }
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
            .remove(b'-')
            .remove(b'.')
            .remove(b'_')
            .remove(b'~');
        let datacenter = &self.datacenter;
        write!(f, "spiffe://{}", self.trust_domain)?;
        if !self.partition.is_default() {
            write!(f, "/ap/{}", self.partition)?;
        }
        match &self.principal {
            Principal::Service(namespace, name) => {
                write!(
                    f,
                    "/ns/{namespace}/dc/{datacenter}/svc/{}",
                    utf8_percent_encode(name.as_str(), ESCAPED)
                )
            }
            Principal::Gateway => write!(f, "/gateway/mesh/dc/{datacenter}"),
            Principal::Server => write!(f, "/agent/server/dc/{datacenter}"),
            Principal::Agent(node) => {
                write!(
                    f,
                    "/agent/client/dc/{datacenter}/id/{}",
                    utf8_percent_encode(node, ESCAPED)
                )
            }
        }
    }
}

impl fmt::Debug for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn percent_decode(segment: &str) -> Result<std::borrow::Cow<'_, str>> {
    percent_decode_str(segment)
        .decode_utf8()
        .map_err(|_| error!(Invalid, "a segment is not UTF-8"))
}
