//! Exports by peer, with wildcards left as they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    base::error::{Result, ResultExt, ensure},
    model::{
        ConfigEntry, Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName,
        config::exports::{ExportConsumer, ExportedService, is_exportable},
        name::{Pattern, check_wildcards},
        target::{Consumer, Target},
    },
};

/// The services of one partition that each peer may see and call. A peer gets the union of all that
/// names it.
///
/// ```
/// use meshpact::{Consumer, parts::ExportSet};
///
/// let exports = ExportSet::default().with("api", Consumer::peer("west"))?.with("*", Consumer::peer("backup"))?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExportSet {
    peers: Arc<BTreeMap<PeerName, Selection>>,
    /// Folded.
    withheld: BTreeSet<ServiceKey>,
}

type Selection = BTreeSet<(Pattern<Namespace>, Pattern<ServiceName>)>;

impl ExportSet {
    /// Adds `service`, which may be `*` for every ordinary local service.
    pub fn with(mut self, service: impl Into<Target>, consumer: Consumer) -> Result<Self> {
        let ExportedService { name, namespace, consumers } = Self::item(&service.into(), &consumer)?;
        for peer in consumers.into_iter().filter_map(|consumer| consumer.peer) {
            self.insert(peer, &namespace, &name);
        }
        Ok(self)
    }

    /// Whether `service` is exported to `peer`. An import never is.
    pub fn covers(&self, service: &ServiceKey, peer: &PeerName) -> bool {
        self.selects(service, peer) && !self.is_withheld(service)
    }

    /// The item of an `exported-services` entry that exports `service` to `consumer`.
    pub(crate) fn item(service: &Target, consumer: &Consumer) -> Result<ExportedService> {
        ensure!(service.peer.is_none(), Invalid.at("Peer"), "an imported service cannot be exported again");
        let namespace =
            service.namespace.as_deref().map(str::parse).transpose().at("Namespace")?.unwrap_or_default();
        let name = service.name.parse().at("Name")?;
        check_wildcards(&namespace, &name)?;
        let consumer =
            ExportConsumer { peer: Some(consumer.peer.parse().at("Peer")?), ..ExportConsumer::default() };
        Ok(ExportedService { name, namespace, consumers: vec![consumer] })
    }

    pub(crate) fn from_entry(entry: &ConfigEntry, groups: &[ConfigEntry]) -> Self {
        let members = |name: &ServiceName| {
            let group = groups.iter().find(|group| group.key().name().eq_ignore_ascii_case(name.as_str()));
            group
                .and_then(ConfigEntry::as_group)
                .into_iter()
                .flat_map(|group| group.members(&entry.key().partition))
        };
        let mut set = Self::default();
        for item in entry.as_exports().into_iter().flat_map(|body| &body.services) {
            for consumer in &item.consumers {
                let grouped =
                    consumer.sameness_group.iter().flat_map(members).filter_map(|member| member.peer);
                for peer in grouped.chain(consumer.peer.clone()) {
                    set.insert(peer, &item.namespace, &item.name);
                }
            }
        }
        set
    }

    pub(super) fn withholding(self, services: impl Iterator<Item = ServiceKey>) -> Self {
        Self { withheld: services.map(|service| service.folded()).collect(), ..self }
    }

    /// Whether `service` stays home whatever selects it.
    pub(crate) fn is_withheld(&self, service: &ServiceKey) -> bool {
        self.withheld.contains(&service.folded())
    }

    /// What is selected for `peer`, withheld or not: the names given, with or without instances, and
    /// those of the `registered` ones that a wildcard covers.
    pub(crate) fn selected(
        &self,
        peer: &PeerName,
        partition: &Partition,
        registered: &[ServiceKey],
    ) -> BTreeSet<ServiceKey> {
        let Some(selection) = self.peers.get(peer) else { return BTreeSet::new() };
        let has_wildcard = selection.iter().any(|(_, name)| name.is_any());
        let candidates =
            named_in(selection, partition).chain(registered.iter().take_while(|_| has_wildcard).cloned());
        candidates.filter(|service| service.partition == *partition && self.selects(service, peer)).collect()
    }

    /// The services that are exported by name, to anyone.
    pub(crate) fn named<'a>(&'a self, partition: &'a Partition) -> impl Iterator<Item = ServiceKey> + 'a {
        self.peers.values().flat_map(|selection| named_in(selection, partition))
    }

    pub(crate) fn consumers(&self) -> impl Iterator<Item = &PeerName> {
        self.peers.keys()
    }

    fn selects(&self, service: &ServiceKey, peer: &PeerName) -> bool {
        let namespace = Pattern::Exact(service.namespace.clone());
        let patterns = [
            (namespace.clone(), Pattern::Exact(service.name.clone())),
            (namespace, Pattern::Any),
            (Pattern::Any, Pattern::Any),
        ];
        service.peer.is_none()
            && self
                .peers
                .get(peer)
                .is_some_and(|selection| patterns.iter().any(|pattern| selection.contains(pattern)))
            && is_exportable(&service.name)
    }

    fn insert(&mut self, peer: PeerName, namespace: &Pattern<Namespace>, name: &Pattern<ServiceName>) {
        Arc::make_mut(&mut self.peers).entry(peer).or_default().insert((namespace.clone(), name.clone()));
    }
}

fn named_in<'a>(
    selection: &'a Selection,
    partition: &Partition,
) -> impl Iterator<Item = ServiceKey> + use<'a> {
    let scope = Scope::new(partition.clone(), None);
    selection.iter().filter_map(move |(namespace, name)| {
        Some(scope.service(namespace.exact()?.clone(), name.exact()?.clone()))
    })
}
