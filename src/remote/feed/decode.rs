//! Turns the items of a topic into the value that a part returns.
//!
//! Each function here returns a *decoder*: a closure that is called with every version of the items,
//! and decodes only the items that have changed since its last call.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use crate::{
    consul_api::json::ServiceListing,
    feed::{
        items::{Item, Items, PeeringItem},
        topic::{LISTABLE, WHOLE},
    },
    model::{Instance, Partition, Scope, instance::Instances, peering::status::Peering},
    policy::exports::view::ServiceSet,
    runtime::{
        error::{Result, error},
        persistent_map::{MapChange, PersistentMap, Projection},
    },
};

/// Returns a decoder that converts each item to an entry of a map, or leaves it out.
pub(crate) fn map<K: Ord, V: PartialEq>(
    convert: impl Fn(&Arc<str>, &Item) -> Result<Option<(K, V)>>,
) -> impl FnMut(&Items) -> Result<PersistentMap<K, V>> {
    let mut projection = Projection::default();
    move |items| projection.update(items, |key, item| convert(key, item))
}

/// Returns a decoder that lists the converted items in the order of their keys, and leaves out those
/// that are converted to `None`.
pub(crate) fn filtered_list<T: Clone>(
    convert: impl Fn(&Arc<str>, &Item) -> Result<Option<T>>,
) -> impl FnMut(&Items) -> Result<Vec<T>> {
    let mut seen = Items::default();
    let mut list = Vec::<(Arc<str>, T)>::new();
    move |items| {
        let mut changes = Vec::new();
        for MapChange { key, new, .. } in items.changes_since(&seen) {
            let value = new.map(|item| convert(key, item)).transpose()?;
            changes.push((key.clone(), value.flatten()));
        }
        seen = items.clone();
        let mut old = std::mem::replace(&mut list, Vec::with_capacity(items.len())).into_iter();
        for (key, value) in changes {
            let position = old
                .as_slice()
                .binary_search_by(|(other, _)| other.cmp(&key));
            let (Ok(unchanged) | Err(unchanged)) = position;
            list.extend(old.by_ref().take(unchanged));
            if position.is_ok() {
                old.next();
            }
            list.extend(value.map(|value| (key, value)));
        }
        list.extend(old);
        Ok(list.iter().map(|(_, value)| value.clone()).collect())
    }
}

/// Returns a decoder that lists the converted items in the order of their keys.
pub(crate) fn list<T: Clone>(
    convert: impl Fn(&Item) -> Result<T>,
) -> impl FnMut(&Items) -> Result<Vec<T>> {
    filtered_list(move |_, item| convert(item).map(Some))
}

/// Decodes the topic's single item, if it has one.
pub(crate) fn optional<T: DeserializeOwned>(items: &Items) -> Result<Option<T>> {
    items.get(WHOLE).map(|item| item.decode()).transpose()
}

/// Decodes the single item of a topic that always has one.
pub(crate) fn whole<T: DeserializeOwned>(items: &Items) -> Result<T> {
    optional(items)?.ok_or_else(|| error!(Invalid, "the server has sent no value"))
}

/// Decodes an instance. One that this release cannot read is left out, so that it hides no other.
pub(crate) fn instance(item: &Item) -> Option<Arc<Instance>> {
    item.decode()
        .inspect_err(|error| tracing::warn!(%error, "skipping an instance that cannot be read"))
        .ok()
}

pub(crate) fn instances() -> impl FnMut(&Items) -> Result<Instances> {
    filtered_list(|_, item| Ok(instance(item)))
}

pub(crate) fn services(scope: Scope) -> impl FnMut(&Items) -> Result<ServiceSet> {
    map(move |_, item| {
        let ServiceListing { namespace, name } = item.decode()?;
        Ok(Some((scope.service(namespace, name), ())))
    })
}

/// Returns `None` if the server cannot list its partitions.
pub(crate) fn partitions(items: &Items) -> Result<Option<Vec<Partition>>> {
    let partitions = items.iter().filter(|(key, _)| &***key != LISTABLE);
    let partitions = partitions.map(|(_, item)| item.decode());
    items
        .contains_key(LISTABLE)
        .then(|| partitions.collect())
        .transpose()
}

/// The items of one peering.
#[derive(Default)]
struct PeeringParts {
    status: Option<Peering>,
    imported: NameList,
    exported: NameList,
}

#[derive(Default)]
struct NameList {
    names: BTreeSet<String>,
    /// The same names, until they change.
    list: Option<Arc<[String]>>,
}

pub(crate) fn peerings() -> impl FnMut(&Items) -> Result<Vec<Peering>> {
    let mut seen = Items::default();
    let mut peerings = BTreeMap::<String, PeeringParts>::new();
    move |items| {
        for change in items.changes_since(&seen.clone()) {
            let (peer, part) = PeeringItem::parse(change.key);
            let parts = peerings.entry(peer.into()).or_default();
            match part {
                PeeringItem::Status => {
                    parts.status = change.new.map(|item| item.decode()).transpose()?;
                }
                PeeringItem::Imported(name) => parts.imported.set(name, change.new.is_some()),
                PeeringItem::Exported(name) => parts.exported.set(name, change.new.is_some()),
            }
            // Record each step, so that a failure above leaves the two in agreement.
            seen.set(change.key.clone(), change.new.cloned());
        }
        seen = items.clone();
        peerings.retain(|_, parts| parts.status.is_some());
        let assembled = peerings.values_mut().filter_map(|parts| {
            Some(Peering {
                imported_services: parts.imported.list(),
                exported_services: parts.exported.list(),
                ..parts.status.clone()?
            })
        });
        Ok(assembled.collect())
    }
}

impl NameList {
    fn set(&mut self, name: &str, is_listed: bool) {
        if is_listed {
            self.names.insert(name.into());
        } else {
            self.names.remove(name);
        }
        self.list = None;
    }

    fn list(&mut self) -> Arc<[String]> {
        let collect = || self.names.iter().cloned().collect();
        self.list.get_or_insert_with(collect).clone()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_list_follows_its_items_and_survives_an_item_that_fails(
            updates in prop::collection::vec(
                prop::collection::vec((0..9_u8, prop::option::of(0..9_u8)), 0..4),
                1..12,
            ),
        ) {
            let convert = |_: &Arc<str>, item: &Item| match item.decode()? {
                0_u8 => Err(error!(Invalid, "unreadable")),
                value => Ok((value > 1).then_some(value)),
            };
            let mut decode = filtered_list(convert);
            let mut items = Items::default();
            for update in updates {
                for (key, value) in update {
                    let key = key.to_string();
                    let item = value.map(|value| Item::new(&key, &value).unwrap());
                    items.set(key.into(), item);
                }
                let values = items.iter().filter_map(|(key, it)| convert(key, it).transpose());
                prop_assert_eq!(decode(&items), values.collect());
            }
        }
    }
}
