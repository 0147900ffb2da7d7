//! The discovery chain: a service's router, splitters and resolvers, flattened into where calls go.

use std::{sync::Arc, time::Duration};

use super::config_snapshot::ConfigReader;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Period, Protocol, ServiceKey,
        config::{
            headers::HeaderEdit,
            resolver::{Balancing, Reference, ServiceResolver, Subset},
            router::Route,
            splitter::WHOLE,
        },
        name::{Pattern, SubsetName},
    },
    runtime::error::{Result, ResultExt, ensure, error},
};

const MAX_DEPTH: usize = 32;
const MAX_LEGS: usize = 1024;

pub(crate) struct DiscoveryChain {
    pub(crate) protocol: Protocol,
    /// The first that matches takes a request. The last matches all.
    pub(crate) routes: Vec<(Arc<Route>, Vec<ChainSplit>)>,
}

/// One share of a route's traffic.
#[derive(Clone, Default)]
pub(crate) struct ChainSplit {
    /// From 0 to 1.
    pub(crate) share: f64,
    pub(crate) request_headers: Vec<HeaderEdit>,
    pub(crate) response_headers: Vec<HeaderEdit>,
    /// The first that has a working endpoint is used.
    pub(crate) targets: Vec<Destination>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) request_timeout: Option<Duration>,
    pub(crate) balancing: Balancing,
}

/// A service, or some of its instances.
#[derive(Clone, PartialEq)]
pub(crate) struct Destination {
    pub(crate) service: ServiceKey,
    pub(crate) subset: Option<(SubsetName, Subset)>,
}

/// Whose calls a chain is for.
#[derive(Clone, Copy)]
pub(crate) enum TrafficOrigin<'a> {
    /// Those of a service in this partition.
    From(&'a Partition),
    /// A peer's, which stay in the exporting partition and never fail over.
    Arriving,
}

/// A destination as it is written, before any resolver has been asked.
#[derive(Clone)]
struct Name {
    service: ServiceKey,
    subset: Option<SubsetName>,
    /// The entry that chose the subset.
    chosen_by: Option<ConfigKey>,
}

struct Compiler<'a> {
    lookup: &'a dyn ConfigReader,
    start: &'a ServiceKey,
    protocol: Protocol,
    traffic: TrafficOrigin<'a>,
    legs: usize,
}

impl DiscoveryChain {
    pub(crate) fn compile(
        lookup: &dyn ConfigReader,
        service: &ServiceKey,
        traffic: TrafficOrigin<'_>,
    ) -> Result<Self> {
        let protocol = lookup.protocol(service);
        let mut compiler = Compiler {
            lookup,
            start: service,
            protocol,
            traffic,
            legs: 0,
        };
        let router = compiler.per_request_entry(ConfigKind::ServiceRouter, service)?;
        let written = router
            .iter()
            .filter_map(ConfigEntry::as_router)
            .flat_map(|router| router.routes.clone());
        let routes = written.chain([Route::default()]).map(|route| {
            let to = &route.destination;
            let start = Name {
                service: service.clone(),
                subset: None,
                chosen_by: None,
            };
            let name = start.towards(
                ConfigKind::ServiceRouter,
                &Reference {
                    service: to.service.clone(),
                    service_subset: to.service_subset.clone(),
                    namespace: to.namespace.clone(),
                    partition: to.partition.clone(),
                    ..Reference::default()
                },
            );
            let whole = ChainSplit {
                share: 1.0,
                request_headers: to.request_headers.parse()?,
                response_headers: to.response_headers.parse()?,
                ..ChainSplit::default()
            };
            let legs = compiler.split(name, whole, &[])?;
            Ok((Arc::new(route), legs))
        });
        Ok(Self {
            protocol,
            routes: routes.collect::<Result<_>>()?,
        })
    }

    /// A chain that no entry has a say in.
    pub(crate) fn straight_to(destination: Destination) -> Self {
        let leg = ChainSplit {
            share: 1.0,
            targets: vec![destination],
            ..ChainSplit::default()
        };
        Self {
            protocol: Protocol::Tcp,
            routes: vec![(Arc::default(), vec![leg])],
        }
    }

    /// Every service that a call can end at, sorted.
    pub(crate) fn services(&self) -> Vec<ServiceKey> {
        let targets = self
            .routes
            .iter()
            .flat_map(|(_, legs)| legs)
            .flat_map(|leg| &leg.targets);
        let mut services: Vec<_> = targets.map(|target| target.service.clone()).collect();
        services.sort();
        services.dedup();
        services
    }
}

impl Compiler<'_> {
    /// `within` lists the splitters that have led here.
    fn split(
        &mut self,
        name: Name,
        leg: ChainSplit,
        within: &[ServiceKey],
    ) -> Result<Vec<ChainSplit>> {
        let service = name.service.folded();
        let entry = match name.subset.is_some() || within.last() == Some(&service) {
            true => None,
            false => self.per_request_entry(ConfigKind::ServiceSplitter, &service)?,
        };
        let Some(splitter) = entry.as_ref().and_then(ConfigEntry::as_splitter) else {
            return Ok(vec![self.resolve(name, leg)?]);
        };
        let within = extended(within, service, "splits")?;
        let mut legs = Vec::new();
        for split in &splitter.splits {
            let part = name.towards(
                ConfigKind::ServiceSplitter,
                &Reference {
                    service: split.service.clone(),
                    service_subset: split.service_subset.clone(),
                    namespace: split.namespace.clone(),
                    partition: split.partition.clone(),
                    ..Reference::default()
                },
            );
            // The outer edits come last, and so win.
            let leg = ChainSplit {
                share: leg.share * f64::from(split.share()) / f64::from(WHOLE),
                request_headers: [split.request_headers.parse()?, leg.request_headers.clone()]
                    .concat(),
                response_headers: [
                    split.response_headers.parse()?,
                    leg.response_headers.clone(),
                ]
                .concat(),
                ..ChainSplit::default()
            };
            legs.extend(self.split(part, leg, &within)?);
        }
        Ok(legs)
    }

    fn resolve(&mut self, name: Name, mut leg: ChainSplit) -> Result<ChainSplit> {
        self.legs += 1;
        ensure!(
            self.legs <= MAX_LEGS,
            TooLarge,
            "{} has over {MAX_LEGS} routes and splits",
            self.start
        );
        let mut resolvers = Vec::new();
        let (name, group) = self.redirected(name, &mut resolvers)?;
        for resolver in resolvers.iter().filter_map(ConfigEntry::as_resolver) {
            let set = |period: Period| Some(period.0).filter(|period| !period.is_zero());
            leg.connect_timeout = set(resolver.connect_timeout).or(leg.connect_timeout);
            leg.request_timeout = set(resolver.request_timeout).or(leg.request_timeout);
            leg.balancing = resolver.balancing();
        }
        let TrafficOrigin::From(home) = self.traffic else {
            let stays = name.service.scope() == self.start.scope();
            ensure!(
                stays,
                Invalid,
                "{} leads to {}, outside its partition",
                self.start,
                name.service
            );
            return Ok(ChainSplit {
                targets: vec![self.checked(&name)?],
                ..leg
            });
        };
        let own = self.resolver(&name.service)?;
        let is_unruled =
            own.is_none() && name.service.peer.is_none() && name.service.partition == *home;
        let group = group.or_else(|| {
            is_unruled
                .then(|| self.lookup.default_group(home))
                .flatten()
        });
        leg.targets = self.expand(&name, group)?;
        let subset = leg
            .targets
            .first()
            .and_then(|primary| primary.subset.clone())
            .map(|(name, _)| name);
        let failover = own.as_ref().and_then(ConfigEntry::as_resolver).and_then(
            |ServiceResolver { failover, .. }| {
                subset
                    .clone()
                    .and_then(|subset| failover.get(&Pattern::Exact(subset)))
                    .or(failover.get(&Pattern::Any))
            },
        );
        for reference in failover.into_iter().flat_map(|failover| failover.targets()) {
            let next = Name {
                subset: subset.clone(),
                ..name.clone()
            }
            .towards(ConfigKind::ServiceResolver, &reference);
            let (next, group) = match self.group(&reference, &name.service)? {
                Some(group) => (next, Some(group)),
                None => self.redirected(next, &mut Vec::new())?,
            };
            for target in self.expand(&next, group)? {
                if !leg.targets.contains(&target) {
                    leg.targets.push(target);
                }
            }
        }
        Ok(leg)
    }

    /// Follows redirects to a service, or to a sameness group in which to look for one.
    fn redirected(
        &self,
        mut name: Name,
        passed: &mut Vec<ConfigEntry>,
    ) -> Result<(Name, Option<ConfigEntry>)> {
        let mut visited = Vec::new();
        while let Some(entry) = self.resolver(&name.service)? {
            passed.push(entry.clone());
            let Some(redirect) = entry
                .as_resolver()
                .and_then(|resolver| resolver.redirect.as_ref())
            else {
                break;
            };
            let (from, group) = (name.service.folded(), self.group(redirect, &name.service)?);
            name = name.towards(ConfigKind::ServiceResolver, redirect);
            if group.is_some() || name.service.folded() == from {
                return Ok((name, group));
            }
            visited = extended(&visited, from, "redirects")?;
        }
        Ok((name, None))
    }

    fn expand(&self, name: &Name, group: Option<ConfigEntry>) -> Result<Vec<Destination>> {
        let Some((key, group)) = group
            .as_ref()
            .and_then(|entry| Some((entry.key(), entry.as_group()?)))
        else {
            return Ok(vec![self.checked(name)?]);
        };
        let ServiceKey {
            namespace,
            name: service,
            ..
        } = &name.service;
        let members = group
            .members(&key.partition)
            .map(|scope| scope.service(namespace.clone(), service.clone()));
        let of_member = |service: ServiceKey| {
            let subset = name.subset.clone().filter(|_| service == name.service);
            self.destination(&Name {
                service,
                subset,
                chosen_by: name.chosen_by.clone(),
            })
        };
        members.map(of_member).collect()
    }

    fn checked(&self, name: &Name) -> Result<Destination> {
        let protocol = name
            .service
            .peer
            .is_none()
            .then(|| self.lookup.protocol(&name.service));
        if let Some(other) = protocol.filter(|other| *other != self.protocol) {
            let (start, ours, service) = (self.start, self.protocol, &name.service);
            return Err(error!(
                Invalid,
                "{start} speaks {ours}, but leads to {service}, which speaks {other}"
            ));
        }
        self.destination(name)
    }

    fn destination(
        &self,
        Name {
            service,
            subset,
            chosen_by,
        }: &Name,
    ) -> Result<Destination> {
        service.name.check_mesh()?;
        let entry = self.resolver(service)?;
        let resolver = entry.as_ref().and_then(ConfigEntry::as_resolver);
        let subset = subset
            .as_ref()
            .or(resolver.and_then(|resolver| resolver.default_subset.as_ref()));
        let defined = |name: &SubsetName| {
            let subset = resolver.and_then(|resolver| resolver.subsets.get(name));
            let missing = || {
                let user = chosen_by
                    .as_ref()
                    .map(|key| format!(", which {key} needs"))
                    .unwrap_or_default();
                error!(
                    Invalid,
                    "{service} has no subset {name}{user}; define it in the service-resolver of {service}"
                )
            };
            subset
                .map(|subset| (name.clone(), subset.clone()))
                .ok_or_else(missing)
        };
        Ok(Destination {
            service: service.clone(),
            subset: subset.map(defined).transpose()?,
        })
    }

    fn group(&self, reference: &Reference, of: &ServiceKey) -> Result<Option<ConfigEntry>> {
        let find = |name| {
            let key = ConfigKey::group(name, &of.partition);
            self.lookup
                .entry(&key)
                .ok_or_else(|| error!(Invalid, "{key} does not exist; write it first"))
        };
        reference
            .sameness_group
            .as_ref()
            .map(find)
            .transpose()
            .at("SamenessGroup")
    }

    fn resolver(&self, service: &ServiceKey) -> Result<Option<ConfigEntry>> {
        let key = service
            .peer
            .is_none()
            .then(|| ConfigKey::for_service(ConfigKind::ServiceResolver, service));
        key.and_then(|key| self.lookup.entry(&key))
            .map(ConfigEntry::usable)
            .transpose()
    }

    fn per_request_entry(
        &self,
        kind: ConfigKind,
        service: &ServiceKey,
    ) -> Result<Option<ConfigEntry>> {
        let entry = self.lookup.entry(&ConfigKey::for_service(kind, service));
        ensure!(
            entry.is_none() || self.lookup.protocol(service).is_http_like(),
            Invalid,
            "{service} has a {kind}, so its service-defaults must set Protocol to http, http2 or grpc"
        );
        entry.map(ConfigEntry::usable).transpose()
    }
}

impl Name {
    /// Where this service's entry of `kind` leads. A subset is one service's own, and so is left behind with it.
    fn towards(&self, kind: ConfigKind, to: &Reference) -> Self {
        let from = &self.service;
        let service = ServiceKey {
            partition: to.partition.as_ref().unwrap_or(&from.partition).clone(),
            peer: to.peer.clone(),
            namespace: to.namespace.as_ref().unwrap_or(&from.namespace).clone(),
            name: to.service.as_ref().unwrap_or(&from.name).clone(),
        };
        let kept = self
            .subset
            .clone()
            .filter(|_| service.folded() == from.folded());
        let chosen_by = to
            .service_subset
            .as_ref()
            .map(|_| ConfigKey::for_service(kind, from));
        Self {
            subset: to.service_subset.clone().or(kept),
            service,
            chosen_by: chosen_by.or_else(|| self.chosen_by.clone()),
        }
    }
}

/// `path` and then `next`, unless that closes a circle.
fn extended(path: &[ServiceKey], next: ServiceKey, steps: &str) -> Result<Vec<ServiceKey>> {
    let circular = path.contains(&next);
    let path = [path, &[next]].concat();
    let spelt = || {
        path.iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(" -> ")
    };
    ensure!(
        !circular,
        Invalid,
        "the {steps} go in a circle: {}",
        spelt()
    );
    ensure!(
        path.len() <= MAX_DEPTH,
        TooLarge,
        "more than {MAX_DEPTH} {steps} follow one another"
    );
    Ok(path)
}
