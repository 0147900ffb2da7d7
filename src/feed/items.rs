//! The items of a topic, and the digests with which a client resumes a subscription.
//!
//! A client that reconnects spreads the items that it holds over *buckets*, by their keys, and sends a
//! digest of each bucket. The server sends only the buckets whose digests differ from its own. That
//! needs no history, so it also works after a restart, and on another server.
//!
//! The parts of a key are separated by tabs, which no name or ID can contain.

use std::sync::Arc;

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{
    dataplane::routing::stable_hash::hash_bytes,
    model::{Instance, Node, Service},
    runtime::{
        error::{Result, error},
        persistent_map::PersistentMap,
    },
};

const ITEMS_PER_BUCKET: usize = 16;
const MAX_BUCKETS: usize = 4096;
/// The start of the key of a node in the topic `Catalog`. An instance's key never starts like this.
pub(crate) const NODE_PREFIX: &str = "\n";

/// The items of one topic, by key.
pub(crate) type Items = PersistentMap<Arc<str>, Arc<Item>>;

/// One value, as it is sent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Item {
    /// A hash of the key and the value.
    pub(crate) version: u64,
    value: Box<RawValue>,
}

/// The digests of a topic's buckets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Digests(pub(crate) Vec<u64>);

/// What a key in the topic `Peerings` stands for.
pub(crate) enum PeeringItem<'a> {
    Status,
    Imported(&'a str),
    Exported(&'a str),
}

impl Item {
    pub(crate) fn new(key: &str, value: &impl Serialize) -> Result<Arc<Self>> {
        let value = serde_json::value::to_raw_value(value)
            .map_err(|cause| error!(Internal, "cannot encode an item of the feed: {cause}"))?;
        let mut hasher = digest::Context::new(&digest::SHA256);
        for part in [key, "\0", value.get()] {
            hasher.update(part.as_bytes());
        }
        let hash = hasher.finish();
        let version = u64::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default());
        Ok(Arc::new(Self { version, value }))
    }

    /// Encodes an instance without the definitions of its checks, which can contain credentials.
    pub(crate) fn for_instance(key: &str, instance: &Instance) -> Result<Arc<Self>> {
        let mut instance = instance.clone();
        for check in &mut instance.checks {
            check.definition = None;
        }
        Self::new(key, &instance)
    }

    pub(crate) fn json(&self) -> &str {
        self.value.get()
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.json())
            .map_err(|cause| error!(Invalid, "an item of the feed: {cause}"))
    }
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.version == other.version
    }
}

impl Digests {
    /// Returns the digests of `items`, in a number of buckets that suits their count.
    pub(crate) fn of(items: &Items) -> Self {
        let buckets = (items.len() / ITEMS_PER_BUCKET).clamp(1, MAX_BUCKETS);
        let versions = items.iter().map(|(key, item)| (&**key, item.version));
        Self::in_buckets(buckets, versions)
    }

    pub(crate) fn in_buckets<'a>(
        buckets: usize,
        versions: impl Iterator<Item = (&'a str, u64)>,
    ) -> Self {
        let mut digests = vec![0_u64; buckets];
        for (key, version) in versions {
            if let Some(digest) = digests.get_mut(bucket_of(key, buckets)) {
                *digest = digest.wrapping_add(version);
            }
        }
        Self(digests)
    }
}

pub(crate) fn bucket_of(key: &str, buckets: usize) -> usize {
    let bucket = hash_bytes(key.as_bytes()).checked_rem(buckets as u64);
    bucket.unwrap_or_default() as usize
}

/// Returns an instance's key. It orders the instances of a service by node and then by ID.
pub(crate) fn instance_key(instance: &Instance) -> Arc<str> {
    let Service {
        peer,
        namespace,
        id,
        name,
        ..
    } = &instance.service;
    let peer = peer.as_ref().map_or("", |peer| peer.as_str());
    let node = instance.node.name.to_ascii_lowercase();
    format!("{peer}\t{node}\t{namespace}\t{id}\t{name}").into()
}

pub(crate) fn node_key(name: &str) -> Arc<str> {
    format!("{NODE_PREFIX}{}", name.to_ascii_lowercase()).into()
}

/// Encodes nodes and instances as the items of the topic `Catalog`.
pub(crate) fn catalog_items(nodes: &[Arc<Node>], instances: &[Arc<Instance>]) -> Result<Items> {
    let nodes = nodes.iter().map(|node| {
        let key = node_key(&node.name);
        Item::new(&key, node).map(|item| (key, item))
    });
    let instances = instances.iter().map(|instance| {
        let key = instance_key(instance);
        Item::for_instance(&key, instance).map(|item| (key, item))
    });
    nodes.chain(instances).collect()
}

impl<'a> PeeringItem<'a> {
    pub(crate) fn key(&self, peer: &str) -> Arc<str> {
        match self {
            Self::Status => peer.into(),
            Self::Imported(name) => format!("{peer}\timported\t{name}").into(),
            Self::Exported(name) => format!("{peer}\texported\t{name}").into(),
        }
    }

    /// Returns the peer that `key` belongs to, and what the key stands for.
    pub(crate) fn parse(key: &'a str) -> (&'a str, Self) {
        let (peer, rest) = key.split_once('\t').unwrap_or((key, ""));
        match rest.split_once('\t') {
            Some(("imported", name)) => (peer, Self::Imported(name)),
            Some((_, name)) => (peer, Self::Exported(name)),
            None => (peer, Self::Status),
        }
    }
}
