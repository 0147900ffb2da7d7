//! Builds the DNS records for one question from the catalog.

use std::{collections::HashSet, net::IpAddr};

use hickory_proto::rr::{
    Name, RData, Record, RecordType,
    rdata::{CNAME, NS, SOA, SRV, TXT},
};

use super::{
    name,
    name::{DOMAIN, DnsQuestion, LookupError, absolute_name, address_label},
    source::DnsSource,
};
use crate::{
    model::{Health, Instance, Node, Partition},
    runtime::{BoxFuture, clock},
    server::node::auth::authorizer::Authorizer,
};

/// How many CNAMEs in a row are followed within the `.consul` domain. The same number also limits
/// how many `RecordGroup`s a response includes for the target of one CNAME or SRV record.
const MAX_CNAME_DEPTH: u8 = 3;

/// The records that one instance adds to a response. If the response is too large, a group is kept
/// or dropped as a whole.
#[derive(Default)]
pub(super) struct RecordGroup {
    pub(super) answers: Vec<Record>,
    pub(super) additionals: Vec<Record>,
}

/// The context for resolving one query.
pub(super) struct DnsLookup<'a> {
    pub(super) source: &'a dyn DnsSource,
    pub(super) own_node: &'a Node,
    pub(super) authorizer: Authorizer,
    /// The worst health with which an instance is still listed.
    pub(super) worst_health: Health,
    /// An upper bound on the number of groups that fit in the response.
    pub(super) max_groups: usize,
}

impl DnsLookup<'_> {
    /// Returns the records of `query_type` for `name`, with the instances in random order. The list
    /// is empty if the name exists but has no records of that type. `depth` is the number of CNAMEs
    /// that were followed to reach `name`.
    pub(super) async fn groups(
        &self,
        name: &Name,
        query_type: RecordType,
        depth: u8,
    ) -> Result<Vec<RecordGroup>, LookupError> {
        let query_includes =
            |record_type| query_type == record_type || query_type == RecordType::ANY;
        let answers = match name::parse(name, self.source.datacenter())? {
            DnsQuestion::Apex if query_type == RecordType::NS => {
                return Ok(Vec::from_iter(self.ns_group(name)));
            }
            DnsQuestion::Apex => {
                Vec::from_iter(start_of_authority().filter(|_| query_includes(RecordType::SOA)))
            }
            DnsQuestion::Address(ip) => Vec::from_iter(address_record(name, ip, query_type)),
            DnsQuestion::Node(partition, node) => {
                let node = self
                    .source
                    .node(&partition, &node)
                    .await
                    .map_err(|_| LookupError::CatalogUnavailable)?;
                let node = node
                    .filter(|node| self.authorizer.can_see_node(&partition, &node.name))
                    .ok_or(LookupError::NoSuchName)?;
                let mut answers = self
                    .host_records(name, &node.address, query_type, depth)
                    .await;
                if query_includes(RecordType::TXT) {
                    answers.extend(
                        node.meta
                            .iter()
                            .filter_map(|(key, value)| txt_record(name, &format!("{key}={value}"))),
                    );
                }
                answers
            }
            DnsQuestion::Service { key, tag, mesh } => {
                let instances = self
                    .source
                    .instances(key, mesh)
                    .await
                    .map_err(|_| LookupError::CatalogUnavailable)?;
                let mut instances_to_serve: Vec<&Instance> = instances
                    .iter()
                    .map(|instance| &**instance)
                    .filter(|instance| {
                        instance.health() <= self.worst_health
                            && tag.as_ref().is_none_or(|tag| instance.service.has_tag(tag))
                            && self.authorizer.can_see_instance(instance)
                    })
                    .collect();
                fastrand::shuffle(&mut instances_to_serve);
                return match query_type {
                    _ if instances_to_serve.is_empty() => Err(LookupError::NoSuchName),
                    RecordType::SRV => Ok(self.srv_groups(name, &instances_to_serve, depth).await),
                    _ => Ok(self
                        .address_groups(name, &instances_to_serve, query_type, depth)
                        .await),
                };
            }
        };
        Ok(Vec::from_iter((!answers.is_empty()).then(|| RecordGroup {
            answers,
            ..RecordGroup::default()
        })))
    }

    /// Returns one A or AAAA record for each distinct IP address of `instances`. If they all have
    /// host names instead, returns a CNAME to the first.
    async fn address_groups(
        &self,
        name: &Name,
        instances: &[&Instance],
        query_type: RecordType,
        depth: u8,
    ) -> Vec<RecordGroup> {
        let mut seen_ips = HashSet::new();
        let ips = instances
            .iter()
            .filter_map(|instance| parse_ip(instance_host(instance)))
            .filter(|ip| seen_ips.insert(*ip));
        let mut answer_sets: Vec<_> = ips
            .filter_map(|ip| address_record(name, ip, query_type))
            .map(|record| vec![record])
            .take(self.max_groups)
            .collect();
        // A name that has a CNAME may have no other record, not even a second CNAME.
        if let Some(first) = instances.first().filter(|_| seen_ips.is_empty()) {
            let records = self
                .host_records(name, instance_host(first), query_type, depth)
                .await;
            if !records.is_empty() {
                answer_sets.push(records);
            }
        }
        answer_sets
            .into_iter()
            .map(|answers| RecordGroup {
                answers,
                ..RecordGroup::default()
            })
            .collect()
    }

    /// Returns one SRV record for each distinct host and port of `instances`. The first record for
    /// each host also carries that host's address as an additional record.
    async fn srv_groups(
        &self,
        name: &Name,
        instances: &[&Instance],
        depth: u8,
    ) -> Vec<RecordGroup> {
        let mut groups = Vec::new();
        let mut seen_endpoints = HashSet::new();
        let mut seen_targets = HashSet::new();
        for instance in instances {
            if groups.len() == self.max_groups {
                break;
            }
            let host = instance_host(instance);
            let port = instance.service.port;
            let Some(target) = self
                .srv_target(instance)
                .filter(|target| seen_endpoints.insert((target.clone(), port)))
            else {
                continue;
            };
            let additionals = match parse_ip(host) {
                _ if !seen_targets.insert(target.clone()) => Vec::new(),
                Some(ip) => Vec::from_iter(address_record(&target, ip, RecordType::ANY)),
                None => self.resolve_target(&target, RecordType::A, depth).await,
            };
            groups.push(RecordGroup {
                answers: vec![record(
                    name,
                    RData::SRV(SRV::new(1, instance.weight(), port, target)),
                )],
                additionals,
            });
        }
        groups
    }

    /// Returns the target for the instance's SRV record: a name that resolves to the instance's
    /// address in a separate query. The target is the address itself if that is a host name.
    /// Otherwise it is the node's `.node` name if that gives the same address, or else an `.addr`
    /// name.
    fn srv_target(&self, instance: &Instance) -> Option<Name> {
        let Instance { node, service, .. } = instance;
        let datacenter = self.source.datacenter();
        let Some(ip) = parse_ip(instance_host(instance)) else {
            return absolute_name(instance_host(instance));
        };
        if service.peer.is_some() {
            return absolute_name(&format!("{}.addr.{DOMAIN}", address_label(ip)));
        }
        let node_target = self
            .node_name(&service.partition, node)
            .filter(|_| instance_host(instance) == node.address);
        node_target
            .or_else(|| absolute_name(&format!("{}.addr.{datacenter}.{DOMAIN}", address_label(ip))))
    }

    /// Returns the node's name under `.node`, or `None` if the node's name is not a valid host
    /// name.
    fn node_name(&self, partition: &Partition, Node { name, .. }: &Node) -> Option<Name> {
        let datacenter = self.source.datacenter();
        let is_host_name = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        if !is_host_name {
            None
        } else if partition.is_default() {
            absolute_name(&format!("{name}.node.{datacenter}.{DOMAIN}"))
        } else {
            absolute_name(&format!(
                "{name}.node.{partition}.ap.{datacenter}.dc.{DOMAIN}"
            ))
        }
    }

    /// Returns the records that point `name` at `host`: an address record if `host` is an IP
    /// address, and otherwise a CNAME followed by the records of the CNAME's target.
    async fn host_records(
        &self,
        name: &Name,
        host: &str,
        query_type: RecordType,
        depth: u8,
    ) -> Vec<Record> {
        if let Some(ip) = parse_ip(host) {
            return Vec::from_iter(address_record(name, ip, query_type));
        }
        let is_address_query = matches!(
            query_type,
            RecordType::A | RecordType::AAAA | RecordType::CNAME | RecordType::ANY
        );
        let Some(target) = absolute_name(host).filter(|_| is_address_query) else {
            return Vec::new();
        };
        let target_records = self.resolve_target(&target, query_type, depth).await;
        [
            vec![record(name, RData::CNAME(CNAME(target)))],
            target_records,
        ]
        .concat()
    }

    /// Returns the records of the target of a CNAME or SRV record. Returns none for a name outside
    /// the domain, which the client's resolver must look up itself.
    fn resolve_target<'a>(
        &'a self,
        target: &'a Name,
        query_type: RecordType,
        depth: u8,
    ) -> BoxFuture<'a, Vec<Record>> {
        Box::pin(async move {
            let target_groups = if depth < MAX_CNAME_DEPTH {
                self.groups(target, query_type, depth + 1).await.ok()
            } else {
                None
            };
            target_groups
                .into_iter()
                .flatten()
                .take(MAX_CNAME_DEPTH.into())
                .flat_map(|group| group.answers)
                .collect()
        })
    }

    /// Returns the domain's NS record, which points at this node.
    fn ns_group(&self, apex: &Name) -> Option<RecordGroup> {
        let ip = parse_ip(&self.own_node.address)?;
        let server = absolute_name(&format!("{}.addr.{DOMAIN}", address_label(ip)))?;
        let additionals = Vec::from_iter(address_record(&server, ip, RecordType::ANY));
        Some(RecordGroup {
            answers: vec![record(apex, RData::NS(NS(server)))],
            additionals,
        })
    }
}

/// Returns the domain's SOA record. Its minimum TTL is 0, so that resolvers do not cache a negative
/// response and keep serving it after the service has a healthy instance again.
pub(super) fn start_of_authority() -> Option<Record> {
    let serial = clock::now()
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as u32;
    let server = absolute_name(&format!("ns.{DOMAIN}"))?;
    let mailbox = absolute_name(&format!("hostmaster.{DOMAIN}"))?;
    Some(record(
        &absolute_name(DOMAIN)?,
        RData::SOA(SOA::new(server, mailbox, serial, 3600, 600, 86400, 0)),
    ))
}

/// Returns the service's address, or the node's if the service has none.
fn instance_host(Instance { node, service, .. }: &Instance) -> &str {
    if service.address.is_empty() {
        &node.address
    } else {
        &service.address
    }
}

fn parse_ip(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Returns an A or AAAA record for `ip`, or `None` if the query asks for a different type.
fn address_record(name: &Name, ip: IpAddr, query_type: RecordType) -> Option<Record> {
    Some(record(name, ip.into()))
        .filter(|record| query_type == RecordType::ANY || query_type == record.record_type())
}

fn txt_record(name: &Name, text: &str) -> Option<Record> {
    Some(record(
        name,
        RData::TXT(TXT::try_new(text.as_bytes().chunks(255)).ok()?),
    ))
}

/// Returns a record with a TTL of 0, which `Responder` may raise.
fn record(name: &Name, data: RData) -> Record {
    Record::from_rdata(name.clone(), 0, data)
}
