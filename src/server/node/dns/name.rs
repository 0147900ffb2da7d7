//! Parses a DNS name under `consul.` into the lookup that it asks for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hickory_proto::rr::Name;

use crate::model::{Datacenter, Namespace, Partition, Scope, ServiceKey};

/// The top-level domain under which the catalog is served.
pub(super) const DOMAIN: &str = "consul";

/// The lookup that a DNS name asks for.
pub(super) enum DnsQuestion {
    /// The domain itself.
    Apex,
    /// `[<tag>.]<name>.service`, `_<name>._<tag>[.service]` or `<name>.connect`.
    Service {
        key: ServiceKey,
        tag: Option<String>,
        /// Whether the name asks for the instances that accept mTLS for the service (`.connect`).
        mesh: bool,
    },
    /// `<name>.node`.
    Node(Partition, String),
    /// `<hex>.addr`, which resolves to the IP address that the label encodes.
    Address(IpAddr),
}

/// The reason why a name has no records.
pub(super) enum LookupError {
    /// The name is not under `consul.`.
    OutsideDomain,
    /// The name specifies a datacenter other than this cluster's.
    OtherDatacenter,
    CatalogUnavailable,
    NoSuchName,
}

/// The labels that say which kind of lookup a name is. `virtual` and `query` exist in Consul, and
/// never resolve here.
const KINDS: [&str; 6] = ["service", "connect", "node", "addr", "virtual", "query"];

/// Parses a name of the form `<subject>.<kind>[.<qualifiers>].consul`, where the kind is one of
/// [`KINDS`] and the subject names the service, node or address. The qualifiers are a bare
/// datacenter name, or any of the pairs `<namespace>.ns`, `<partition>.ap`, `<peer>.peer` and
/// `<datacenter>.dc`.
pub(super) fn parse(name: &Name, own_datacenter: &Datacenter) -> Result<DnsQuestion, LookupError> {
    let lowercased: Vec<_> = name
        .iter()
        .map(|label| String::from_utf8_lossy(label).to_ascii_lowercase())
        .collect();
    let labels: Vec<_> = lowercased.iter().map(String::as_str).collect();
    let [labels @ .., DOMAIN] = labels.as_slice() else {
        return Err(LookupError::OutsideDomain);
    };
    if labels.is_empty() {
        return Ok(DnsQuestion::Apex);
    }
    // Strip `<value>.<keyword>` pairs from the end, taking each keyword at most once. At least two
    // labels must remain, for the subject and the kind.
    let mut labels = labels;
    let mut qualifiers = [("ns", None), ("ap", None), ("peer", None), ("dc", None)];
    while let [rest @ .., value, keyword] = labels
        && rest.len() >= 2
        && let Some((_, slot @ None)) = qualifiers.iter_mut().find(|(name, _)| name == keyword)
    {
        labels = rest;
        *slot = Some(*value);
    }
    let [(_, namespace), (_, partition), (_, peer), (_, datacenter)] = qualifiers;
    // RFC 2782 names look like `_web._tcp`. A second label other than `_tcp` is taken as a tag.
    let is_srv = |service: &str, tag: &str| service.starts_with('_') && tag.starts_with('_');
    let (subject, kind, datacenter) = match labels {
        [subject @ .., kind] if KINDS.contains(kind) => (subject, *kind, datacenter),
        [subject @ .., kind, dc] if KINDS.contains(kind) && datacenter.is_none() => {
            (subject, *kind, Some(*dc))
        }
        [service, tag] if is_srv(service, tag) => (labels, "service", datacenter),
        [service, tag, dc] if is_srv(service, tag) && datacenter.is_none() => {
            (&labels[..2], "service", Some(*dc))
        }
        _ => return Err(LookupError::NoSuchName),
    };
    if datacenter.is_some_and(|name| !name.eq_ignore_ascii_case(own_datacenter.as_str())) {
        return Err(LookupError::OtherDatacenter);
    }
    let parse_subject = || {
        let partition = Partition::or_default(partition.unwrap_or_default()).ok()?;
        let (name, tag) = match (kind, subject) {
            ("node", [_, ..]) if peer.is_none() => {
                return Some(DnsQuestion::Node(partition, subject.join(".")));
            }
            ("addr", [digits]) => return parse_address_label(digits).map(DnsQuestion::Address),
            ("service", [service, tag]) if is_srv(service, tag) => {
                (&service[1..], (*tag != "_tcp").then(|| tag[1..].into()))
            }
            ("service", [tag @ .., name]) => (*name, (!tag.is_empty()).then(|| tag.join("."))),
            ("connect", [name]) => (*name, None),
            _ => return None,
        };
        let scope = Scope::new(partition, peer.map(str::parse).transpose().ok()?);
        let key = scope.service(
            Namespace::or_default(namespace.unwrap_or_default()).ok()?,
            name.parse().ok()?,
        );
        Some(DnsQuestion::Service {
            key,
            tag,
            mesh: kind == "connect",
        })
    };
    parse_subject().ok_or(LookupError::NoSuchName)
}

/// Parses an IPv4 address from 8 hex digits, or an IPv6 address from 32.
fn parse_address_label(digits: &str) -> Option<IpAddr> {
    let number = u128::from_str_radix(digits, 16)
        .ok()
        .filter(|_| !digits.starts_with('+'))?;
    match digits.len() {
        8 => Some(Ipv4Addr::from_bits(number.try_into().ok()?).into()),
        32 => Some(Ipv6Addr::from_bits(number).into()),
        _ => None,
    }
}

/// Encodes `ip` as the hex label of an `.addr` name.
pub(super) fn address_label(ip: IpAddr) -> String {
    match ip {
        IpAddr::V4(ip) => format!("{:08x}", ip.to_bits()),
        IpAddr::V6(ip) => format!("{:032x}", ip.to_bits()),
    }
}

/// Converts `text` to a fully qualified DNS name. Returns `None` if it is not a valid name.
pub(super) fn absolute_name(text: &str) -> Option<Name> {
    Name::from_labels(
        text.strip_suffix('.')
            .unwrap_or(text)
            .split('.')
            .map(str::as_bytes),
    )
    .ok()
}
