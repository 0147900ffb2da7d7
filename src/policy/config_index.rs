//! Config entries in a sorted map, so that all entries of one kind and partition can be listed,
//! and the indexes with which a write is validated without reading them all.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
    ops::Bound,
    sync::Arc,
};

use super::config_snapshot::EntryMap;
use crate::{
    model::{
        Partition, Scope, ServiceKey, ServiceName,
        config::{
            ConfigEntry,
            key::{ConfigKey, ConfigKind},
            router::Route,
            splitter::Split,
        },
    },
    runtime::set_map::SetMap,
};

/// Config entries indexed by [`record_key`]. That key sorts by partition and then by kind, so each
/// listing is a range scan.
#[derive(Default)]
pub(crate) struct ConfigIndex {
    entries: BTreeMap<Arc<str>, ConfigEntry>,
    /// The record keys of the routers, splitters and resolvers that mention each lowercased name.
    mentions: ReverseIndex<ServiceName>,
    /// The record keys of the entries that refer to each sameness group.
    group_users: ReverseIndex<ConfigKey>,
    /// The record keys of the sameness groups that make each claim.
    group_claims: ReverseIndex<GroupClaim>,
    /// The record keys of the entries whose validity depends on each lowercased service's protocol.
    protocol_users: ReverseIndex<ServiceKey>,
    /// The services in `protocol_users` that do not set a protocol of their own.
    on_default_protocol: BTreeSet<ServiceKey>,
    /// The result of [`exported_by_name`] for each partition.
    exported: HashMap<Partition, HashSet<ServiceKey>>,
}

/// Something that only one sameness group of a partition may have.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum GroupClaim {
    DefaultForFailover(Partition),
    Member(Partition, Scope),
}

/// The record keys of the entries that refer to each `K`.
type ReverseIndex<K> = SetMap<K, Arc<str>>;

impl FromIterator<ConfigEntry> for ConfigIndex {
    fn from_iter<I: IntoIterator<Item = ConfigEntry>>(entries: I) -> Self {
        let mut index = Self::default();
        for entry in entries {
            index.set(record_key(entry.key()).into(), Some(entry));
        }
        index
    }
}

impl ConfigIndex {
    /// Stores or removes the entry with the record key `key`, and returns the previous one.
    pub(crate) fn set(&mut self, key: Arc<str>, entry: Option<ConfigEntry>) -> Option<ConfigEntry> {
        let old = self.entries.remove(&key);
        let [before, after] = [old.as_ref(), entry.as_ref()];
        reindex(&mut self.mentions, &key, [before, after], mentioned_names);
        reindex(&mut self.group_users, &key, [before, after], group_keys);
        reindex(&mut self.group_claims, &key, [before, after], claims_of);
        reindex(
            &mut self.protocol_users,
            &key,
            [before, after],
            protocol_dependencies,
        );
        let versions = before.into_iter().chain(after);
        let services: Vec<_> = versions
            .flat_map(|it| {
                protocol_dependencies(it)
                    .into_iter()
                    .chain(it.key().service())
            })
            .collect();
        if let Some(exports) = before.or(after).filter(|it| it.as_exports().is_some()) {
            let partition = exports.key().partition.clone();
            self.exported.remove(&partition);
            self.exported
                .extend(after.map(|new| (partition, exported_by_name(new))));
        }
        self.entries.extend(entry.map(|entry| (key, entry)));
        for service in services {
            self.update_on_default_protocol(service.lowercased());
        }
        old
    }

    fn update_on_default_protocol(&mut self, service: ServiceKey) {
        let defaults = self.get(&ConfigKey::for_service(
            ConfigKind::ServiceDefaults,
            &service,
        ));
        let own_protocol = defaults.and_then(|entry| entry.as_defaults()?.protocol);
        if own_protocol.is_none() && self.protocol_users.contains_key(&service) {
            self.on_default_protocol.insert(service);
        } else {
            self.on_default_protocol.remove(&service);
        }
    }

    /// Returns the entries that a change of the default protocol of `partition` can make invalid.
    pub(super) fn relying_on_default_protocol(
        &self,
        partition: &Partition,
    ) -> impl Iterator<Item = &ConfigEntry> {
        let services = self.on_default_protocol.iter();
        let services = services.filter(move |service| service.partition == *partition);
        services.flat_map(|service| self.entries_under(&self.protocol_users, service))
    }

    fn entries_under<'a, K: Hash + Eq>(
        &'a self,
        index: &'a ReverseIndex<K>,
        target: &K,
    ) -> impl Iterator<Item = &'a ConfigEntry> + use<'a, K> {
        index.get(target).filter_map(|key| self.entries.get(key))
    }

    /// Returns the routers, splitters and resolvers that belong to, or lead to, a service called
    /// `name` in any namespace or partition.
    pub(crate) fn mentioning(
        &self,
        name: &ServiceName,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        self.entries_under(&self.mentions, &name.lowercased())
    }

    /// Returns the entries that refer to the sameness group `group`.
    pub(super) fn using_group(
        &self,
        group: &ConfigKey,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        self.entries_under(&self.group_users, group)
    }

    /// Returns the sameness groups that make `claim`.
    pub(super) fn claiming(
        &self,
        claim: &GroupClaim,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        self.entries_under(&self.group_claims, claim)
    }

    /// Returns whether `service` is in the result of [`exported_by_name`] for its partition.
    pub(super) fn is_exported_by_name(&self, service: &ServiceKey) -> bool {
        let exported = self.exported.get(&service.partition);
        exported.is_some_and(|exported| exported.contains(&service.lowercased()))
    }

    pub(crate) fn get_by_record_key(&self, key: &str) -> Option<&ConfigEntry> {
        self.entries.get(key)
    }

    /// Returns the partitions that have at least one entry, without visiting every entry.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = &Partition> {
        // `0` is the character after `/` in ASCII, so `config/<partition>0` is the first key past
        // all of the partition's entries.
        let first_in_next_partition = |entry: &&ConfigEntry| {
            let partition_end = format!("config/{}0", entry.key().partition);
            self.entries
                .range::<str, _>((Bound::Included(partition_end.as_str()), Bound::Unbounded))
                .next()
                .map(|(_, entry)| entry)
        };
        std::iter::successors(self.entries.values().next(), first_in_next_partition)
            .map(|entry| &entry.key().partition)
    }

    pub(crate) fn get(&self, key: &ConfigKey) -> Option<&ConfigEntry> {
        self.entries.get(record_key(key).as_str())
    }

    /// Returns all entries of `kind` in `partition`.
    pub(crate) fn list<'a>(
        &'a self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a ConfigEntry> + use<'a> {
        let prefix = format!("config/{partition}/{kind}/");
        let from_prefix = self
            .entries
            .range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from_prefix
            .take_while(move |(key, _)| key.starts_with(&prefix))
            .map(|(_, entry)| entry)
    }
}

/// Notes that the entry at `key` has changed from the first of `versions` to the second. `targets` lists
/// what one version refers to.
fn reindex<K: Hash + Eq>(
    index: &mut ReverseIndex<K>,
    key: &Arc<str>,
    versions: [Option<&ConfigEntry>; 2],
    targets: fn(&ConfigEntry) -> Vec<K>,
) {
    let [old, new] = versions.map(|entry| entry.map(targets).unwrap_or_default());
    for target in old {
        index.remove(&target, key);
    }
    for target in new {
        index.insert(target, key.clone());
    }
}

/// Returns the service of a router, splitter or resolver, and the services that it leads to, all
/// lowercased.
fn mentioned_services(entry: &ConfigEntry) -> Vec<ServiceKey> {
    let references: Vec<_> = if let Some(router) = entry.as_router() {
        router.routes.iter().map(Route::reference).collect()
    } else if let Some(splitter) = entry.as_splitter() {
        splitter.splits.iter().map(Split::reference).collect()
    } else if let Some(resolver) = entry.as_resolver() {
        resolver.references().collect()
    } else {
        return Vec::new();
    };
    let Some(own) = entry.key().service() else {
        return Vec::new();
    };
    let targets = references.iter().map(|reference| reference.resolve(&own));
    let targets = targets.map(|service| service.lowercased());
    targets.chain([own.lowercased()]).collect()
}

fn mentioned_names(entry: &ConfigEntry) -> Vec<ServiceName> {
    let services = mentioned_services(entry).into_iter();
    services.map(|service| service.name).collect()
}

/// Returns the lowercased services on whose protocols the validity of `entry` depends.
fn protocol_dependencies(entry: &ConfigEntry) -> Vec<ServiceKey> {
    let needs_http = entry.as_intentions().is_some_and(|it| it.has_permissions())
        || entry
            .as_defaults()
            .is_some_and(|it| it.rate_limits.is_set());
    let own = entry.key().service().filter(|_| needs_http);
    let mut services = mentioned_services(entry);
    services.retain(|service| service.peer.is_none());
    services.extend(own.as_ref().map(ServiceKey::lowercased));
    services
}

/// Returns the names of the sameness groups that `entry` refers to.
pub(super) fn referenced_groups(entry: &ConfigEntry) -> impl Iterator<Item = ServiceName> {
    let references = entry
        .as_resolver()
        .into_iter()
        .flat_map(|resolver| resolver.references());
    entry
        .intention_sources()
        .map(|source| source.sameness_group.clone())
        .chain(
            entry
                .export_consumers()
                .map(|consumer| consumer.sameness_group.clone()),
        )
        .chain(references.map(|reference| reference.sameness_group))
        .flatten()
}

/// Returns the keys of the sameness groups that `entry` refers to.
fn group_keys(entry: &ConfigEntry) -> Vec<ConfigKey> {
    let key = |name| ConfigKey::sameness_group(&name, &entry.key().partition);
    referenced_groups(entry).map(key).collect()
}

/// Picks from `groups` the sameness groups that `entries` refer to, in the order of their names.
pub(crate) fn groups_used_by<'a>(
    entries: impl IntoIterator<Item = &'a ConfigEntry>,
    groups: &EntryMap,
) -> Vec<ConfigEntry> {
    let keys: BTreeSet<_> = entries.into_iter().flat_map(group_keys).collect();
    let used = keys.iter().filter_map(|key| groups.get(key));
    used.cloned().collect()
}

/// Returns the claims of `entry`, if it is a sameness group. Its own partition is not among them,
/// because every group may include that.
pub(super) fn claims_of(entry: &ConfigEntry) -> Vec<GroupClaim> {
    let Some(group) = entry.as_group() else {
        return Vec::new();
    };
    let partition = &entry.key().partition;
    let failover = group
        .default_for_failover
        .then(|| GroupClaim::DefaultForFailover(partition.clone()));
    let members = group
        .members(partition)
        .filter(|member| *member != Scope::new(partition.clone(), None))
        .map(|member| GroupClaim::Member(partition.clone(), member));
    failover.into_iter().chain(members).collect()
}

/// Returns the lowercased services that `entry` exports to a peer or a sameness group by their exact
/// names, rather than through a wildcard.
pub(super) fn exported_by_name(entry: &ConfigEntry) -> HashSet<ServiceKey> {
    let scope = Scope::new(entry.key().partition.clone(), None);
    let items = entry
        .as_exports()
        .into_iter()
        .flat_map(|body| &body.services);
    items
        .filter(|item| {
            item.consumers
                .iter()
                .any(|consumer| consumer.partition.is_none())
        })
        .filter_map(|item| {
            let name = item.name.exact()?.lowercased();
            Some(scope.service(item.namespace.exact()?.clone(), name))
        })
        .collect()
}

/// Returns the key under which an entry is stored. The name is lowercased because entry names are
/// case-insensitive.
pub(crate) fn record_key(key: &ConfigKey) -> String {
    format!(
        "config/{}/{}/{}/{}",
        key.partition,
        key.kind(),
        key.namespace,
        key.name().to_ascii_lowercase()
    )
}
