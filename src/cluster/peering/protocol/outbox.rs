//! The resources that a peer should have, and which of them it has yet to be sent. No I/O.
//!
//! It holds the latest value of each resource, never a history, so a slow peer grows no queue.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, LazyLock},
};

use bytes::Bytes;

use super::wire::{ResourceId, ResourceType, encode::Encoded};

/// A resource that is encoded when a stream first needs it, and then shared by all.
#[derive(Clone)]
pub(crate) struct Offer(Arc<LazyLock<Encoded, Box<dyn FnOnce() -> Encoded + Send>>>);

#[derive(Default)]
pub(super) struct Outbox {
    slots: HashMap<ResourceId, OutboxEntry>,
    /// Services to send, oldest change first. It can hold names that have since been withdrawn.
    services: VecDeque<ResourceId>,
    /// Withdrawn stand-in proxies, to be emptied before the list that leaves them out.
    retractions: VecDeque<ResourceId>,
}

#[derive(Default)]
struct OutboxEntry {
    unsent: Option<Offer>,
    sent: Option<Bytes>,
}

impl Offer {
    pub(crate) fn new(encode: impl FnOnce() -> Encoded + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(encode))))
    }

    pub(super) fn encoded(&self) -> &Encoded {
        &self.0
    }
}

impl Outbox {
    pub(crate) fn offer(&mut self, id: ResourceId, offer: Offer) {
        let waiting = self
            .slots
            .entry(id.clone())
            .or_default()
            .unsent
            .replace(offer)
            .is_some();
        if !waiting && id.kind == ResourceType::Service {
            self.services.push_back(id);
        }
    }

    /// Forgets a service. The list that follows deletes it at the peer.
    pub(crate) fn withdraw(&mut self, plain: &ResourceId, sidecar: &ResourceId) {
        self.slots.remove(plain);
        if self
            .slots
            .remove(sidecar)
            .and_then(|slot| slot.sent)
            .is_some_and(|sent| !sent.is_empty())
        {
            self.retractions.push_back(sidecar.clone());
        }
        if self.services.len() > 2 * self.slots.len() + 64 {
            let mut listed = std::collections::HashSet::new();
            self.services
                .retain(|id| self.slots.contains_key(id) && listed.insert(id.clone()));
        }
    }

    /// The next resource to consider, among the types that are `wanted`. The list always precedes the
    /// services that it names.
    pub(crate) fn next(
        &mut self,
        wanted: impl Fn(ResourceType) -> bool,
    ) -> Option<(ResourceId, Offer)> {
        let mut singletons = [ResourceType::Bundle, ResourceType::Addresses]
            .into_iter()
            .filter(|kind| wanted(*kind));
        if let Some(next) = singletons.find_map(|kind| self.take(kind.into())) {
            return Some(next);
        }
        // As in Consul, it is the subscription to services that starts the list. Its own is on the
        // way, and waiting for that would let services overtake it.
        if !wanted(ResourceType::Service) {
            return None;
        }
        if let Some(id) = self.retractions.pop_front() {
            return Some((id, Offer::new(Encoded::default)));
        }
        if let Some(list) = self.take(ResourceType::List.into()) {
            return Some(list);
        }
        while let Some(id) = self.services.pop_front() {
            if let Some(next) = self.take(id) {
                return Some(next);
            }
        }
        None
    }

    /// Records that `bytes` are being sent, unless they are what was sent last.
    pub(super) fn mark_sent(&mut self, id: &ResourceId, bytes: &Bytes) -> bool {
        self.slots
            .get_mut(id)
            .is_none_or(|slot| slot.sent.replace(bytes.clone()).as_ref() != Some(bytes))
    }

    fn take(&mut self, id: ResourceId) -> Option<(ResourceId, Offer)> {
        let offer = self.slots.get_mut(&id)?.unsent.take()?;
        Some((id, offer))
    }
}
