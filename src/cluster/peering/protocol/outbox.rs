//! The resources that a peer should have, and which of them still need to be sent. No I/O.
//!
//! A *resource* is one unit of data on a peering stream: the trust bundle, the servers' addresses,
//! the list of exported services, or the instances of one service. An exported service can also
//! have a *sidecar resource*, `<name>-sidecar-proxy`, which tells the peer where to send its calls.
//!
//! The outbox holds only the latest value of each resource. While the peer is slow to read, each
//! change replaces the previous one, so the outbox does not grow with the number of changes.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, LazyLock},
};

use bytes::Bytes;

use super::wire::{ResourceId, ResourceType, encode::Encoded};

/// A resource that is encoded when a stream first needs it. Clones share the encoded bytes, so a
/// service is encoded once however many peers import it.
#[derive(Clone)]
pub(crate) struct LazyResource(Arc<LazyLock<Encoded, Box<dyn FnOnce() -> Encoded + Send>>>);

/// The resources of one stream, and the order in which to send them.
#[derive(Default)]
pub(super) struct Outbox {
    entries: HashMap<ResourceId, OutboxEntry>,
    /// The services that are waiting to be sent, oldest change first. The queue may still contain
    /// services that have since been withdrawn; `next` skips them.
    service_queue: VecDeque<ResourceId>,
    /// The `<name>-sidecar-proxy` resources of withdrawn services. Each is sent once more with no
    /// instances, ahead of the service list that no longer names the service.
    sidecars_to_clear: VecDeque<ResourceId>,
}

#[derive(Default)]
struct OutboxEntry {
    /// The latest value, if it has not been taken for sending yet.
    unsent: Option<LazyResource>,
    /// The bytes last passed to `mark_sent`, kept to avoid sending the same value twice.
    last_sent: Option<Bytes>,
}

impl LazyResource {
    pub(crate) fn new(encode: impl FnOnce() -> Encoded + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(encode))))
    }

    /// Returns the encoded resource, and encodes it first if no stream has done so yet.
    pub(super) fn encoded(&self) -> &Encoded {
        &self.0
    }
}

impl Outbox {
    /// Queues `resource` to be sent, replacing any unsent value of `id`.
    pub(crate) fn upsert(&mut self, id: ResourceId, resource: LazyResource) {
        let entry = self.entries.entry(id.clone()).or_default();
        let was_queued = entry.unsent.replace(resource).is_some();
        if !was_queued && id.kind == ResourceType::Service {
            self.service_queue.push_back(id);
        }
    }

    /// Queues the value of `id` that was last sent once more, unless a newer value is queued.
    pub(super) fn repeat(&mut self, id: ResourceId) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        if let Some(bytes) = entry.last_sent.take().filter(|_| entry.unsent.is_none()) {
            self.upsert(
                id,
                LazyResource::new(|| Encoded {
                    bytes,
                    problem: None,
                }),
            );
        }
    }

    /// Removes a service and its sidecar resource from the outbox. The peer deletes the service
    /// when it receives the next service list, which the caller must queue.
    pub(crate) fn withdraw(&mut self, service: &ResourceId, sidecar: &ResourceId) {
        self.entries.remove(service);
        let sent_sidecar = self
            .entries
            .remove(sidecar)
            .and_then(|entry| entry.last_sent);
        if sent_sidecar.is_some_and(|bytes| !bytes.is_empty()) {
            self.sidecars_to_clear.push_back(sidecar.clone());
        }
        // Compact the queue, or repeated exports and withdrawals would grow it without bound while
        // the peer is not reading.
        if self.service_queue.len() > 2 * self.entries.len() + 64 {
            let mut seen = HashSet::new();
            self.service_queue
                .retain(|id| self.entries.contains_key(id) && seen.insert(id.clone()));
        }
    }

    /// Takes the next changed resource among the types that the peer has subscribed to. The service
    /// list always precedes the services that it names.
    pub(crate) fn next(
        &mut self,
        is_subscribed: impl Fn(ResourceType) -> bool,
    ) -> Option<(ResourceId, LazyResource)> {
        let mut singletons = [
            ResourceType::Bundle,
            ResourceType::Addresses,
            ResourceType::Gateways,
        ]
        .into_iter()
        .filter(|kind| is_subscribed(*kind));
        if let Some(next) = singletons.find_map(|kind| self.take_unsent(kind.into())) {
            return Some(next);
        }
        // As in Consul, the subscription to services also starts the service list. The peer
        // subscribes to the list separately a moment later, but waiting for that second
        // subscription would let services be sent before the list.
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

    /// Returns the value of `id` that was sent last.
    pub(super) fn last_sent(&self, id: &ResourceId) -> Option<Bytes> {
        self.entries.get(id)?.last_sent.clone()
    }

    /// Records that `bytes` are about to be sent for `id`. Returns `false` if the same bytes were
    /// sent last time, in which case the caller should skip them.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str) -> ResourceId {
        ResourceId::service(name.into())
    }

    fn resource(payload: &'static str) -> LazyResource {
        LazyResource::new(move || Encoded {
            bytes: payload.into(),
            problem: None,
        })
    }

    /// Sends everything that is queued, as a peering stream would, and returns each `name=payload`.
    fn drain(outbox: &mut Outbox, subscribed: &[ResourceType]) -> Vec<String> {
        let mut sent = Vec::new();
        while let Some((id, resource)) = outbox.next(|kind| subscribed.contains(&kind)) {
            let bytes = &resource.encoded().bytes;
            if outbox.mark_sent(&id, bytes) {
                sent.push(format!("{}={}", id.name, String::from_utf8_lossy(bytes)));
            }
        }
        sent
    }

    fn drain_all(outbox: &mut Outbox) -> Vec<String> {
        drain(outbox, &ResourceType::ALL)
    }

    #[test]
    fn roots_addresses_and_the_list_are_sent_before_services() {
        let mut outbox = Outbox::default();
        outbox.upsert(service("api"), resource("1"));
        outbox.upsert(ResourceType::List.into(), resource("2"));
        outbox.upsert(ResourceType::Addresses.into(), resource("3"));
        outbox.upsert(ResourceType::Bundle.into(), resource("4"));
        assert_eq!(
            drain_all(&mut outbox),
            [
                "roots=4",
                "server-addrs=3",
                "exported-service-list=2",
                "api=1"
            ]
        );
    }

    #[test]
    fn resources_wait_for_their_subscription_and_the_list_waits_for_services() {
        let mut outbox = Outbox::default();
        outbox.upsert(ResourceType::Bundle.into(), resource("1"));
        outbox.upsert(ResourceType::List.into(), resource("2"));
        outbox.upsert(service("api"), resource("3"));
        assert!(drain(&mut outbox, &[ResourceType::List]).is_empty());
        assert_eq!(
            drain(&mut outbox, &[ResourceType::Service]),
            ["exported-service-list=2", "api=3"]
        );
        assert_eq!(drain(&mut outbox, &[ResourceType::Bundle]), ["roots=1"]);
    }

    #[test]
    fn changes_coalesce_without_being_encoded_and_keep_their_queue_position() {
        let mut outbox = Outbox::default();
        outbox.upsert(
            service("api"),
            LazyResource::new(|| panic!("a superseded value was encoded")),
        );
        outbox.upsert(service("db"), resource("1"));
        outbox.upsert(service("api"), resource("2"));
        assert_eq!(outbox.service_queue.len(), 2);
        assert_eq!(drain_all(&mut outbox), ["api=2", "db=1"]);
    }

    #[test]
    fn an_unchanged_value_is_not_sent_again() {
        let mut outbox = Outbox::default();
        outbox.upsert(service("api"), resource("1"));
        assert_eq!(drain_all(&mut outbox), ["api=1"]);
        outbox.upsert(service("api"), resource("1"));
        assert!(drain_all(&mut outbox).is_empty());
        outbox.upsert(service("api"), resource("2"));
        assert_eq!(drain_all(&mut outbox), ["api=2"]);
    }

    #[test]
    fn a_withdrawn_sidecar_is_emptied_before_the_new_list() {
        let mut outbox = Outbox::default();
        outbox.upsert(service("api-sidecar-proxy"), resource("1"));
        drain_all(&mut outbox);
        outbox.upsert(ResourceType::List.into(), resource("2"));
        outbox.withdraw(&service("api"), &service("api-sidecar-proxy"));
        assert_eq!(
            drain_all(&mut outbox),
            ["api-sidecar-proxy=", "exported-service-list=2"]
        );
    }

    #[test]
    fn a_service_that_is_withdrawn_and_exported_again_is_resent() {
        let mut outbox = Outbox::default();
        outbox.upsert(service("api"), resource("1"));
        outbox.upsert(service("api-sidecar-proxy"), resource("2"));
        drain_all(&mut outbox);
        outbox.withdraw(&service("api"), &service("api-sidecar-proxy"));
        outbox.upsert(service("api"), resource("1"));
        outbox.upsert(service("api-sidecar-proxy"), resource("2"));
        assert_eq!(
            drain_all(&mut outbox),
            ["api-sidecar-proxy=", "api=1", "api-sidecar-proxy=2"]
        );
    }

    #[test]
    fn services_withdrawn_before_sending_are_dropped_and_do_not_grow_the_queue() {
        let mut outbox = Outbox::default();
        outbox.upsert(service("db"), resource("1"));
        for _ in 0..1000 {
            outbox.upsert(service("api"), resource("2"));
            outbox.upsert(service("api-sidecar-proxy"), resource("3"));
            outbox.withdraw(&service("api"), &service("api-sidecar-proxy"));
        }
        assert!(outbox.service_queue.len() < 100);
        assert_eq!(drain_all(&mut outbox), ["db=1"]);
    }
}
