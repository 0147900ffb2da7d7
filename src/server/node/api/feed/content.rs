//! The items of a topic as a node holds them, and which of them a token may read.
//!
//! All subscribers share the same items. Each item is encoded when it is first sent.

use std::{
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use serde::Serialize;

use super::hub::Origin;
use crate::{
    consul_api::json::ServiceListing,
    feed::{
        items::{Item, instance_key},
        topic::WHOLE,
    },
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Instance, Namespace, Node, Partition, ServiceKey,
        instance::Instances,
    },
    runtime::{
        clock,
        error::Result,
        persistent_map::{ListIndex, PersistentMap},
        watch::Watch,
    },
    server::node::{
        api::Api,
        auth::{acl_not_found, authorizer::Authorizer},
        registry::SERVER_SERVICE,
    },
};

/// The items of one topic, by key.
pub(crate) type Content = PersistentMap<Arc<str>, SharedItem>;

pub(crate) struct SharedItem {
    subject: Subject,
    encoded: OnceLock<Result<Arc<Item>>>,
}

/// What an item is about, which decides who may read it.
#[derive(PartialEq)]
pub(crate) enum Subject {
    Instance(Arc<Instance>),
    /// The service of an instance on this node, without its node and checks.
    Registration(Arc<Instance>),
    Node(Partition, Arc<Node>),
    Service(ServiceKey),
    Entry(ConfigEntry),
    Partition(Partition),
    /// An encoded item that every subscriber of the topic may read.
    Open(Arc<Item>),
}

/// What one token may see of one partition.
#[derive(Clone)]
pub(crate) struct Viewer {
    pub(crate) authorizer: Authorizer,
    pub(crate) expires: Option<SystemTime>,
    /// The partition's sameness groups if the token is a guest there, because they decide what it sees
    /// of an entry.
    pub(crate) groups: Vec<ConfigEntry>,
}

impl From<Subject> for SharedItem {
    fn from(subject: Subject) -> Self {
        Self {
            subject,
            encoded: OnceLock::new(),
        }
    }
}

impl SharedItem {
    /// Returns the key and the item for a value that every subscriber may read.
    pub(crate) fn open(
        key: impl Into<Arc<str>>,
        value: &impl Serialize,
    ) -> Result<(Arc<str>, Self)> {
        let key = key.into();
        let item = Item::new(&key, value)?;
        Ok((key, Subject::Open(item).into()))
    }

    pub(crate) fn instance(instance: &Arc<Instance>) -> (Arc<str>, Self) {
        (
            instance_key(instance),
            Subject::Instance(instance.clone()).into(),
        )
    }

    pub(crate) fn service(service: &ServiceKey) -> (Arc<str>, Self) {
        let key = format!("{}\t{}", service.namespace, service.name);
        (key.into(), Subject::Service(service.clone()).into())
    }

    pub(crate) fn entry(entry: &ConfigEntry) -> (Arc<str>, Self) {
        (entry_key(entry.key()), Subject::Entry(entry.clone()).into())
    }

    /// Returns the item as `viewer` sees it, or `None` if `viewer` may not read it.
    pub(crate) fn seen_by(&self, key: &str, viewer: Option<&Viewer>) -> Result<Option<Arc<Item>>> {
        let viewer = match (&self.subject, viewer) {
            (Subject::Open(item), _) => return Ok(Some(item.clone())),
            (subject, Some(viewer)) if subject.is_visible_to(&viewer.authorizer) => viewer,
            _ => return Ok(None),
        };
        if let Subject::Entry(entry) = &self.subject
            && let Some(guest) = viewer.authorizer.guest_partition_for_entry(entry.key())
        {
            let part = entry.for_guest(guest, &viewer.groups);
            return part.map(|part| Item::new(key, &part)).transpose();
        }
        let encoded = self.encoded.get_or_init(|| self.subject.encode(key));
        encoded.clone().map(Some)
    }
}

/// Returns whether `content` is known to look the same to both viewers without a look at every item.
/// That is worth knowing for the sameness groups, because every proxy subscribes to all of them.
pub(super) fn looks_the_same(content: &Content, viewers: [&Viewer; 2]) -> bool {
    let Some(Subject::Entry(entry)) = content.values().next().map(|item| &item.subject) else {
        return false;
    };
    let key = entry.key();
    // Only a guest can see one group and not another.
    let [first, second] = viewers.map(|Viewer { authorizer, .. }| {
        let is_guest = authorizer.guest_partition_for_entry(key).is_some();
        (!is_guest).then(|| authorizer.can_see_config_entry(key))
    });
    key.kind() == ConfigKind::SamenessGroup && first.is_some() && first == second
}

impl PartialEq for SharedItem {
    fn eq(&self, other: &Self) -> bool {
        self.subject == other.subject
    }
}

impl Subject {
    fn is_visible_to(&self, authorizer: &Authorizer) -> bool {
        match self {
            Self::Instance(instance) => authorizer.can_see_instance(instance),
            Self::Registration(instance) => authorizer.can_see_service(&instance.service.key()),
            Self::Node(partition, node) => authorizer.can_see_node(partition, &node.name),
            Self::Service(service) => authorizer.can_see_service(service),
            Self::Entry(entry) => authorizer.can_see_config_entry(entry.key()),
            Self::Partition(partition) => authorizer.can_see_partition(partition),
            Self::Open(_) => true,
        }
    }

    fn encode(&self, key: &str) -> Result<Arc<Item>> {
        match self {
            Self::Instance(instance) => Item::for_instance(key, instance),
            Self::Registration(instance) => Item::new(key, &instance.service),
            Self::Node(_, node) => Item::new(key, node),
            Self::Service(service) => {
                let listing = ServiceListing {
                    namespace: service.namespace.clone(),
                    name: service.name.clone(),
                };
                Item::new(key, &listing)
            }
            Self::Entry(entry) => Item::new(key, entry),
            Self::Partition(partition) => Item::new(key, partition),
            Self::Open(item) => Ok(item.clone()),
        }
    }
}

impl Viewer {
    pub(crate) fn ensure_not_expired(&self) -> Result<()> {
        match self.expires {
            Some(expiry) if expiry <= clock::now() => Err(acl_not_found("the token has expired")),
            _ => Ok(()),
        }
    }
}

impl PartialEq for Viewer {
    fn eq(&self, other: &Self) -> bool {
        self.authorizer.fingerprint() == other.authorizer.fingerprint()
            && self.expires == other.expires
            && self.groups == other.groups
    }
}

pub(crate) fn entry_key(key: &ConfigKey) -> Arc<str> {
    format!("{}\t{}", key.namespace(), key.name().to_ascii_lowercase()).into()
}

/// Returns the content of a topic whose only item is `value`.
pub(crate) fn whole(value: &impl Serialize) -> Result<Content> {
    Ok(Content::from_iter([SharedItem::open(WHOLE, value)?]))
}

/// Returns a conversion for an [`Origin`] that makes one item of each element of a list.
pub(crate) fn each_of<T: PartialEq>(
    item: impl Fn(&T) -> Option<(Arc<str>, SharedItem)>,
) -> impl FnMut(&Arc<Vec<T>>) -> Result<Content> {
    let mut index = ListIndex::default();
    move |list| Ok(index.update(list, &item).clone())
}

pub(crate) fn instances(watch: Watch<Instances>) -> Origin<Content> {
    Origin::new(
        watch,
        each_of(|instance| Some(SharedItem::instance(instance))),
    )
}

/// Opens the topic `NodeService`, which servers and agents both serve from their own node.
pub(crate) fn node_service(
    api: &Api,
    partition: &Partition,
    namespace: &Namespace,
    id: &str,
) -> Origin<Content> {
    let node = api.catalog.node(partition, &api.registries.node.name);
    let item = |instance: &Arc<Instance>| {
        let item = Subject::Registration(instance.clone()).into();
        (instance.service.id != SERVER_SERVICE).then(|| (WHOLE.into(), item))
    };
    Origin::new(node.watch_instance(namespace, id), each_of(item))
}
