//! Config entries in a sorted map, so that all entries of one kind and partition can be listed,
//! and the indexes with which a write is validated without reading them all.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
    ops::Bound,
    sync::Arc,
};

use super::config_snapshot::EntryMap;
use crate::model::{
    Partition, Scope, ServiceKey, ServiceName,
    config::{
        ConfigEntry,
        key::{ConfigKey, ConfigKind},
    },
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
struct ReverseIndex<K>(HashMap<K, BTreeSet<Arc<str>>>);

impl<K: Hash + Eq> ReverseIndex<K> {
    /// Notes that the entry at `key` refers to `new` instead of `old`.
    fn replace(&mut self, key: &Arc<str>, old: Option<Vec<K>>, new: Option<Vec<K>>) {
        for target in old.into_iter().flatten() {
            if let Some(keys) = self.0.get_mut(&target)
                && keys.remove(key)
                && keys.is_empty()
            {
                self.0.remove(&target);
            }
        }
        for target in new.into_iter().flatten() {
            self.0.entry(target).or_default().insert(key.clone());
        }
    }
}

impl<K> Default for ReverseIndex<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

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
        self.mentions.replace(
            &key,
            before.map(mentioned_names),
            after.map(mentioned_names),
        );
        self.group_users
            .replace(&key, before.map(group_keys), after.map(group_keys));
        self.group_claims
            .replace(&key, before.map(claims_of), after.map(claims_of));
        if let Some(exports) = before.or(after).filter(|it| it.as_exports().is_some()) {
            let partition = exports.key().partition.clone();
            self.exported.remove(&partition);
            self.exported
                .extend(after.map(|new| (partition, exported_by_name(new))));
        }
        self.entries.extend(entry.map(|entry| (key, entry)));
        old
    }

    /// Returns the routers, splitters and resolvers that belong to, or lead to, a service called
    /// `name` in any namespace or partition.
    pub(crate) fn mentioning(
        &self,
        name: &ServiceName,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        let keys = self
            .mentions
            .0
            .get(&name.lowercased())
            .into_iter()
            .flatten();
        keys.filter_map(|key| self.entries.get(key))
    }

    /// Returns the entries that refer to the sameness group `group`.
    pub(super) fn using_group(
        &self,
        group: &ConfigKey,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        let keys = self.group_users.0.get(group).into_iter().flatten();
        keys.filter_map(|key| self.entries.get(key))
    }

    /// Returns the sameness groups that make `claim`.
    pub(super) fn claiming(
        &self,
        claim: &GroupClaim,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        let keys = self.group_claims.0.get(claim).into_iter().flatten();
        keys.filter_map(|key| self.entries.get(key))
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

/// Returns the lowercased names of the service of a router, splitter or resolver, and of the services
/// that it leads to.
fn mentioned_names(entry: &ConfigEntry) -> Vec<ServiceName> {
    let mut names = Vec::new();
    if let Some(router) = entry.as_router() {
        names.extend(
            router
                .routes
                .iter()
                .map(|route| route.destination.service.clone()),
        );
    } else if let Some(splitter) = entry.as_splitter() {
        names.extend(splitter.splits.iter().map(|split| split.service.clone()));
    } else if let Some(resolver) = entry.as_resolver() {
        names.extend(resolver.references().map(|reference| reference.service));
    } else {
        return Vec::new();
    }
    names.push(entry.key().service().map(|service| service.name));
    names
        .iter()
        .flatten()
        .map(ServiceName::lowercased)
        .collect()
}

/// Returns the names of the sameness groups that `entry` refers to.
pub(super) fn referenced_groups(entry: &ConfigEntry) -> impl Iterator<Item = ServiceName> {
    let sources = entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources);
    let consumers = entry
        .as_exports()
        .into_iter()
        .flat_map(|body| &body.services)
        .flat_map(|item| &item.consumers);
    let references = entry
        .as_resolver()
        .into_iter()
        .flat_map(|resolver| resolver.references());
    sources
        .map(|source| source.sameness_group.clone())
        .chain(consumers.map(|consumer| consumer.sameness_group.clone()))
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
