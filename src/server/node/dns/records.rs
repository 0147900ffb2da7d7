//! The records for one question, from the catalog.

use std::{collections::HashSet, net::IpAddr};

use hickory_proto::rr::{
    Name, RData, Record, RecordType,
    rdata::{CNAME, NS, SOA, SRV, TXT},
};

use super::{
    name,
    name::{DOMAIN, DnsQuestion, LookupError, absolute, address_label},
    source::DnsSource,
};
use crate::{
    model::{Health, Instance, Node, Partition},
    runtime::{BoxFuture, clock},
    server::node::auth::authorizer::Authorizer,
};

/// How many host names in a row are followed inside the domain.
const MAX_CHAIN: u8 = 3;

/// What one instance adds to a response, which is kept or cut as a whole.
#[derive(Default)]
pub(super) struct RecordGroup {
    pub(super) answers: Vec<Record>,
    pub(super) additionals: Vec<Record>,
}

pub(super) struct DnsLookup<'a> {
    pub(super) source: &'a dyn DnsSource,
    pub(super) own_node: &'a Node,
    pub(super) rights: Authorizer,
    /// How many groups the response can hold at best.
    pub(super) most: usize,
}

impl DnsLookup<'_> {
    /// In random order. None at all for a name that exists without that type.
    pub(super) async fn groups(
        &self,
        name: &Name,
        wanted: RecordType,
        depth: u8,
    ) -> Result<Vec<RecordGroup>, LookupError> {
        let is_wanted = |kind| wanted == kind || wanted == RecordType::ANY;
        let answers = match name::parse(name, self.source.datacenter())? {
            DnsQuestion::Apex if wanted == RecordType::NS => {
                return Ok(Vec::from_iter(self.name_server(name)));
            }
            DnsQuestion::Apex => {
                Vec::from_iter(start_of_authority().filter(|_| is_wanted(RecordType::SOA)))
            }
            DnsQuestion::Address(ip) => Vec::from_iter(address(name, ip, wanted)),
            DnsQuestion::Node(partition, node) => {
                let node = self
                    .source
                    .node(&partition, &node)
                    .await
                    .map_err(|_| LookupError::CatalogAway)?;
                let node = node
                    .filter(|node| self.rights.see_node(&partition, &node.name))
                    .ok_or(LookupError::NoSuchName)?;
                let mut answers = self.host(name, &node.address, wanted, depth).await;
                if is_wanted(RecordType::TXT) {
                    answers.extend(
                        node.meta
                            .iter()
                            .filter_map(|(key, value)| text(name, &format!("{key}={value}"))),
                    );
                }
                answers
            }
            DnsQuestion::Service { key, tag, mesh } => {
                let all = self
                    .source
                    .instances(key, mesh)
                    .await
                    .map_err(|_| LookupError::CatalogAway)?;
                let mut usable = Vec::from_iter(all.iter().map(|it| &**it).filter(|it| {
                    it.health() != Health::Critical
                        && tag.as_ref().is_none_or(|tag| it.service.has_tag(tag))
                        && self.rights.see_instance(it)
                }));
                fastrand::shuffle(&mut usable);
                return match wanted {
                    _ if usable.is_empty() => Err(LookupError::NoSuchName),
                    RecordType::SRV => Ok(self.locations(name, &usable, depth).await),
                    _ => Ok(self.addresses(name, &usable, wanted, depth).await),
                };
            }
        };
        Ok(Vec::from_iter((!answers.is_empty()).then(|| RecordGroup {
            answers,
            ..RecordGroup::default()
        })))
    }

    async fn addresses(
        &self,
        name: &Name,
        instances: &[&Instance],
        wanted: RecordType,
        depth: u8,
    ) -> Vec<RecordGroup> {
        let mut seen = HashSet::new();
        let ips = instances
            .iter()
            .filter_map(|it| ip_of(host_of(it)))
            .filter(|ip| seen.insert(*ip));
        let mut found = Vec::from_iter(
            ips.filter_map(|ip| address(name, ip, wanted))
                .map(|record| vec![record])
                .take(self.most),
        );
        // A name can have only one alias, and then nothing else.
        if let Some(first) = instances.first().filter(|_| seen.is_empty()) {
            found.extend(
                Some(self.host(name, host_of(first), wanted, depth).await)
                    .filter(|it| !it.is_empty()),
            );
        }
        found
            .into_iter()
            .map(|answers| RecordGroup {
                answers,
                ..RecordGroup::default()
            })
            .collect()
    }

    async fn locations(&self, name: &Name, instances: &[&Instance], depth: u8) -> Vec<RecordGroup> {
        let (mut groups, mut places, mut targets) = (Vec::new(), HashSet::new(), HashSet::new());
        for instance in instances {
            if groups.len() == self.most {
                break;
            }
            let (host, port) = (host_of(instance), instance.service.port);
            let Some(target) = self
                .target(instance)
                .filter(|target| places.insert((target.clone(), port)))
            else {
                continue;
            };
            let additionals = match ip_of(host) {
                _ if !targets.insert(target.clone()) => Vec::new(),
                Some(ip) => Vec::from_iter(address(&target, ip, RecordType::ANY)),
                None => self.chase(&target, RecordType::A, depth).await,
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

    /// A name that leads to the instance's address by itself.
    fn target(&self, instance: &Instance) -> Option<Name> {
        let (Instance { node, service, .. }, datacenter) = (instance, self.source.datacenter());
        let Some(ip) = ip_of(host_of(instance)) else {
            return absolute(host_of(instance));
        };
        if service.peer.is_some() {
            return absolute(&format!("{}.addr.{DOMAIN}", address_label(ip)));
        }
        let by_node = self
            .node_name(&service.partition, node)
            .filter(|_| host_of(instance) == node.address);
        by_node.or_else(|| absolute(&format!("{}.addr.{datacenter}.{DOMAIN}", address_label(ip))))
    }

    fn node_name(&self, partition: &Partition, Node { name, .. }: &Node) -> Option<Name> {
        let datacenter = self.source.datacenter();
        let is_host_name = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        match partition.is_default() {
            true => absolute(&format!("{name}.node.{datacenter}.{DOMAIN}")),
            false => absolute(&format!(
                "{name}.node.{partition}.ap.{datacenter}.dc.{DOMAIN}"
            )),
        }
        .filter(|_| is_host_name)
    }

    /// The address of `name`, or an alias for it with whatever that leads to.
    async fn host(&self, name: &Name, host: &str, wanted: RecordType, depth: u8) -> Vec<Record> {
        if let Some(ip) = ip_of(host) {
            return Vec::from_iter(address(name, ip, wanted));
        }
        let about_addresses = matches!(
            wanted,
            RecordType::A | RecordType::AAAA | RecordType::CNAME | RecordType::ANY
        );
        let Some(target) = absolute(host).filter(|_| about_addresses) else {
            return Vec::new();
        };
        let beyond = self.chase(&target, wanted, depth).await;
        [vec![record(name, RData::CNAME(CNAME(target)))], beyond].concat()
    }

    /// Nothing for a name outside the domain, which is the resolver's to follow.
    fn chase<'a>(
        &'a self,
        target: &'a Name,
        wanted: RecordType,
        depth: u8,
    ) -> BoxFuture<'a, Vec<Record>> {
        Box::pin(async move {
            let found = if depth < MAX_CHAIN {
                self.groups(target, wanted, depth + 1).await.ok()
            } else {
                None
            };
            found
                .into_iter()
                .flatten()
                .take(MAX_CHAIN.into())
                .flat_map(|group| group.answers)
                .collect()
        })
    }

    fn name_server(&self, apex: &Name) -> Option<RecordGroup> {
        let ip = ip_of(&self.own_node.address)?;
        let server = absolute(&format!("{}.addr.{DOMAIN}", address_label(ip)))?;
        let additionals = Vec::from_iter(address(&server, ip, RecordType::ANY));
        Some(RecordGroup {
            answers: vec![record(apex, RData::NS(NS(server)))],
            additionals,
        })
    }
}

/// With a minimum of 0, so that no resolver remembers an absence past a failover.
pub(super) fn start_of_authority() -> Option<Record> {
    let serial = clock::now()
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs() as u32;
    let (server, keeper) = (
        absolute(&format!("ns.{DOMAIN}"))?,
        absolute(&format!("hostmaster.{DOMAIN}"))?,
    );
    Some(record(
        &absolute(DOMAIN)?,
        RData::SOA(SOA::new(server, keeper, serial, 3600, 600, 86400, 0)),
    ))
}

fn host_of(Instance { node, service, .. }: &Instance) -> &str {
    if service.address.is_empty() {
        &node.address
    } else {
        &service.address
    }
}

fn ip_of(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn address(name: &Name, ip: IpAddr, wanted: RecordType) -> Option<Record> {
    Some(record(name, ip.into()))
        .filter(|record| wanted == RecordType::ANY || wanted == record.record_type())
}

fn text(name: &Name, text: &str) -> Option<Record> {
    Some(record(
        name,
        RData::TXT(TXT::try_new(text.as_bytes().chunks(255)).ok()?),
    ))
}

fn record(name: &Name, data: RData) -> Record {
    Record::from_rdata(name.clone(), 0, data)
}
