//! Parsing and formatting of SPIFFE IDs.
//!
//! An ID in one of Consul's forms says by itself what it identifies. Any other ID is *ordinary*, and
//! means nothing until its trust domain's [`IdMapping`](super::IdMapping) has resolved it.

use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{
    key::{Scope, ServiceKey},
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain},
};
use crate::runtime::error::{Error, Quoted, Result, ResultExt, ensure, error};

/// The identity in a certificate: a service, a mesh gateway, a server or an agent of one cluster.
///
/// An ID has either one of Consul's paths, or an ordinary path such as `/ns/shop/sa/web`. Which
/// service an ordinary ID names depends on the [`IdMapping`](super::IdMapping) of its trust domain.
/// The IDs that a mesh hands out know their service, but an ordinary ID that you parse does not. Two
/// IDs are equal if their texts are.
///
/// ```
/// use meshpact::model::SpiffeId;
///
/// let id: SpiffeId = "spiffe://example.consul/ns/default/dc/east/svc/api".parse()?;
/// assert_eq!(id.service().unwrap(), "api");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone)]
pub struct SpiffeId {
    trust_domain: TrustDomain,
    partition: Partition,
    datacenter: Datacenter,
    principal: Principal,
    /// The path of an ordinary ID. The path of any other ID follows from the fields above.
    ordinary_path: Option<Arc<str>>,
}

/// The kind of entity that a SPIFFE ID identifies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Principal {
    Service(Namespace, ServiceName),
    Gateway,
    Server,
    /// A client agent, with the name of its node.
    Agent(String),
    /// The ID is ordinary, and has not been resolved.
    Unresolved,
}

/// The parts of an ID's path that decide whether two IDs are equal.
#[derive(PartialEq, Hash)]
enum PathKey<'a> {
    Consul(&'a Partition, &'a Datacenter, &'a Principal),
    Ordinary(&'a str),
}

impl SpiffeId {
    /// The maximum length of an ID in bytes, as in the SPIFFE specification.
    const MAX_LEN: usize = 2048;

    /// Creates the ID that `service` has, in Consul's form, in the cluster with the given trust
    /// domain and datacenter name.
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
            ordinary_path: None,
        }
    }

    /// Returns this ordinary ID as the ID of `service`.
    pub(super) fn resolved_to(&self, service: ServiceKey) -> Self {
        Self {
            partition: service.partition,
            principal: Principal::Service(service.namespace, service.name),
            ..self.clone()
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

    /// Returns the datacenter name of the cluster that issued the ID. An ordinary ID does not say
    /// which that is, and returns `(unknown)`.
    pub fn datacenter(&self) -> &Datacenter {
        &self.datacenter
    }

    /// Returns the service's name. Returns `None` if the ID belongs to a gateway, a server or an
    /// agent, and for an ordinary ID that was parsed from text.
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

    pub(crate) fn ordinary_path(&self) -> Option<&str> {
        self.ordinary_path.as_deref()
    }

    /// Returns whether `other` identifies the same entity. Equal ordinary IDs do not if different
    /// mappings have resolved them.
    pub(crate) fn has_same_principal(&self, other: &Self) -> bool {
        self.principal == other.principal && self.partition == other.partition
    }

    fn comparison_key(&self) -> (&TrustDomain, PathKey<'_>) {
        let path = match &self.ordinary_path {
            Some(path) => PathKey::Ordinary(path),
            None => PathKey::Consul(&self.partition, &self.datacenter, &self.principal),
        };
        (&self.trust_domain, path)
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
        let (authority, whole_path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let trust_domain: TrustDomain = authority.parse()?;
        let segments: Vec<&str> = whole_path.split('/').skip(1).collect();
        let (partition, path) = match segments.as_slice() {
            ["ap", partition, path @ ..] => (Some(partition), path),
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
            ["agent", "server", "dc", datacenter] => {
                ensure!(
                    partition.is_none(),
                    Invalid,
                    "a server belongs to no partition"
                );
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
                ensure!(
                    trust_domain == authority,
                    Invalid,
                    "its trust domain must be in lower case"
                );
                check_ordinary_path(whole_path)?;
                return Ok(Self {
                    trust_domain,
                    partition: Partition::default(),
                    datacenter: Datacenter::unknown(),
                    principal: Principal::Unresolved,
                    ordinary_path: Some(whole_path.into()),
                });
            }
        };
        let partition = partition.map(|name| percent_decode(name)?.parse());
        Ok(Self {
            trust_domain,
            partition: partition.transpose()?.unwrap_or_default(),
            datacenter: percent_decode(datacenter)?.parse()?,
            principal,
            ordinary_path: None,
        })
    }
}

/// Checks `path` against the SPIFFE specification, under which each path has a single spelling.
fn check_ordinary_path(path: &str) -> Result<()> {
    let segments = path
        .strip_prefix('/')
        .ok_or_else(|| error!(Invalid, "it has no path"))?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    for segment in segments.split('/') {
        ensure!(
            !["", ".", ".."].contains(&segment),
            Invalid,
            "a segment of its path is empty, . or .."
        );
        ensure!(
            segment.bytes().all(is_allowed),
            Invalid,
            "its path may hold only letters, digits, dots, - and _"
        );
    }
    Ok(())
}

impl PartialEq for SpiffeId {
    fn eq(&self, other: &Self) -> bool {
        self.comparison_key() == other.comparison_key()
    }
}

impl Eq for SpiffeId {}

impl Hash for SpiffeId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.comparison_key().hash(state);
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
        if let Some(path) = &self.ordinary_path {
            return f.write_str(path);
        }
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
            // Only an ordinary ID can be unresolved.
            Principal::Unresolved => Ok(()),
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
