//! The resources that a peer should have, and which of them it has yet to be sent. No I/O.
//!
//! It holds the latest value of each resource, never a history, so a slow peer grows no queue.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, LazyLock},
};

use bytes::Bytes;

use super::wire::{ResourceId, ResourceType, encode::Encoded};

/// A resource that is encoded when a stream first needs it, and then shared by all.
#[derive(Clone)]
pub(crate) struct LazyResource(Arc<LazyLock<Encoded, Box<dyn FnOnce() -> Encoded + Send>>>);

#[derive(Default)]
pub(super) struct Outbox {
    entries: HashMap<ResourceId, OutboxEntry>,
    /// Services to send, oldest change first. It can hold names that have since been withdrawn.
    service_queue: VecDeque<ResourceId>,
    /// Withdrawn stand-in proxies, to be emptied before the list that leaves them out.
    sidecars_to_clear: VecDeque<ResourceId>,
}

#[derive(Default)]
struct OutboxEntry {
    unsent: Option<LazyResource>,
    last_sent: Option<Bytes>,
}

impl LazyResource {
    pub(crate) fn new(encode: impl FnOnce() -> Encoded + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(encode))))
    }

    pub(super) fn encoded(&self) -> &Encoded {
        &self.0
    }
}

impl Outbox {
    pub(crate) fn upsert(&mut self, id: ResourceId, resource: LazyResource) {
        let entry = self.entries.entry(id.clone()).or_default();
        let was_queued = entry.unsent.replace(resource).is_some();
        if !was_queued && id.kind == ResourceType::Service {
            self.service_queue.push_back(id);
        }
    }

    /// Forgets a service. The list that follows deletes it at the peer.
    pub(crate) fn withdraw(&mut self, service: &ResourceId, sidecar: &ResourceId) {
        self.entries.remove(service);
        let sent_sidecar = self
            .entries
            .remove(sidecar)
            .and_then(|entry| entry.last_sent);
        if sent_sidecar.is_some_and(|bytes| !bytes.is_empty()) {
            self.sidecars_to_clear.push_back(sidecar.clone());
        }
        if self.service_queue.len() > 2 * self.entries.len() + 64 {
            let mut seen = HashSet::new();
            self.service_queue
                .retain(|id| self.entries.contains_key(id) && seen.insert(id.clone()));
        }
    }

    /// The next resource to consider, among the types that are `wanted`. The list always precedes the
    /// services that it names.
    pub(crate) fn next(
        &mut self,
        is_subscribed: impl Fn(ResourceType) -> bool,
    ) -> Option<(ResourceId, LazyResource)> {
        let mut singletons = [ResourceType::Bundle, ResourceType::Addresses]
            .into_iter()
            .filter(|kind| is_subscribed(*kind));
        if let Some(next) = singletons.find_map(|kind| self.take_unsent(kind.into())) {
            return Some(next);
        }
        // As in Consul, it is the subscription to services that starts the list. Its own is on the
        // way, and waiting for that would let services overtake it.
        if !is_subscribed(ResourceType::Service) {
            return None;
        }
        if let Some(id) = self.sidecars_to_clear.pop_front() {
            return Some((id, LazyResource::new(Encoded::default)));
        }
        if let Some(list) = self.take_unsent(ResourceType::List.into()) {
            return Some(list);
        }
        while let Some(id) = self.service_queue.pop_front() {
            if let Some(next) = self.take_unsent(id) {
                return Some(next);
            }
        }
        None
    }

    /// Records that `bytes` are being sent, unless they are what was sent last.
    pub(super) fn mark_sent(&mut self, id: &ResourceId, bytes: &Bytes) -> bool {
        self.entries
            .get_mut(id)
            .is_none_or(|entry| entry.last_sent.replace(bytes.clone()).as_ref() != Some(bytes))
    }

    fn take_unsent(&mut self, id: ResourceId) -> Option<(ResourceId, LazyResource)> {
        let resource = self.entries.get_mut(&id)?.unsent.take()?;
        Some((id, resource))
    }
}
