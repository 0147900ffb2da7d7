//! A client's subscriptions: what each one holds, and what the server has yet to be told. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    feed::{
        framing::SPLIT_AT_BYTES,
        items::{Digests, Items, bucket_of},
        message::{self, Event, Request, Subscribe, SubscriptionId},
        topic::Topic,
    },
    runtime::{
        error::{Error, Result, error},
        secret::Secret,
        watch::{Batch, Freshness, Publisher, Watch},
    },
};

/// The most subscriptions that one message cancels.
const CANCELLATIONS_PER_MESSAGE: usize = 2048;

/// What a client knows about one topic.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TopicState {
    /// The items, or `None` until the first have arrived. They are kept after a failure.
    pub(crate) held: Option<Items>,
    /// The index of the update that last changed the items.
    pub(crate) index: u64,
    /// Why the server has ended the subscription, until it serves the subscription again.
    failure: Option<Error>,
    pub(super) failures: u64,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    all: HashMap<SubscriptionId, Subscription>,
    last_id: SubscriptionId,
    /// The subscriptions that are waiting to be sent on the current connection.
    unsent: BTreeSet<SubscriptionId>,
    cancelled: Vec<SubscriptionId>,
    /// The subscriptions that the server has ended, and that are waiting to be retried.
    failed: BTreeSet<SubscriptionId>,
    last_request: u64,
    is_acknowledgement_wanted: bool,
}

struct Subscription {
    topic: Topic,
    token: Option<Secret>,
    publisher: Publisher<TopicState>,
    /// The number of buckets with which the subscription was last resumed.
    buckets: usize,
}

/// A subscription that has started or failed.
pub(super) struct Outcome {
    pub(super) topic: Topic,
    pub(super) freshness: Arc<Freshness>,
    pub(super) failure: Option<Error>,
    /// Whether the subscription was working before, and so has watchers that depend on it.
    pub(super) was_working: bool,
    /// Whether the subscription is under the client's own token.
    pub(super) is_own: bool,
}

impl TopicState {
    /// Returns a state that holds `items` as they were at `index`.
    pub(crate) fn seed(items: Items, index: u64) -> Self {
        Self {
            held: Some(items),
            index,
            ..Self::default()
        }
    }

    /// Returns the items, or the reason why the server does not keep them current.
    pub(crate) fn items(&self) -> Result<&Items> {
        match (&self.failure, &self.held) {
            (None, Some(items)) => Ok(items),
            (Some(failure), _) => Err(failure.clone()),
            (None, None) => Err(error!(Unavailable, "no server has answered yet")),
        }
    }

    fn apply(&mut self, event: Event, buckets: usize) {
        match event {
            Event::Started(outdated) => {
                self.failure = None;
                let items = self.held.get_or_insert_default();
                if !outdated.is_empty() {
                    let outdated = BTreeSet::from_iter(outdated);
                    for key in items.clone().keys() {
                        if outdated.contains(&bucket_of(key, buckets)) {
                            items.remove(key);
                        }
                    }
                }
            }
            Event::Put(key, item) => self.held.get_or_insert_default().insert(key, item),
            Event::Remove(key) => self.held.get_or_insert_default().remove(&key),
            Event::Failed(status, text) => {
                self.failure = Some(message::failure(status, &text));
                self.failures += 1;
            }
        }
    }
}

impl Subscriptions {
    /// Adds a subscription, which counts as stale whenever `link` is.
    pub(super) fn add(
        &mut self,
        topic: &Topic,
        token: Option<&Secret>,
        seed: Option<TopicState>,
        link: &Arc<Freshness>,
    ) -> (SubscriptionId, Watch<TopicState>) {
        let subscription = Subscription {
            topic: topic.clone(),
            token: token.cloned(),
            publisher: Publisher::with_parent(seed.unwrap_or_default(), link),
            buckets: 0,
        };
        let watch = subscription.publisher.watch();
        self.last_id += 1;
        self.all.insert(self.last_id, subscription);
        self.unsent.insert(self.last_id);
        (self.last_id, watch)
    }

    pub(super) fn remove(&mut self, id: SubscriptionId) {
        self.all.remove(&id);
        if !self.unsent.remove(&id) && !self.failed.remove(&id) {
            self.cancelled.push(id);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty() && !self.is_acknowledgement_wanted
    }

    /// Returns the number of a request that has yet to be sent, and makes sure that it will be.
    pub(super) fn request_acknowledgement(&mut self) -> u64 {
        self.is_acknowledgement_wanted = true;
        self.last_request + 1
    }

    /// Forgets what the server of a lost connection had been told. Returns the number of the request
    /// that will resume the subscriptions.
    pub(super) fn start_over(&mut self) -> u64 {
        self.unsent = self.all.keys().copied().collect();
        self.cancelled.clear();
        self.failed.clear();
        self.request_acknowledgement()
    }

    /// Queues a failed subscription again. Returns `false` if it is queued or under way already.
    pub(super) fn retry(&mut self, id: SubscriptionId) -> bool {
        self.failed.remove(&id) && self.unsent.insert(id)
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    pub(super) fn retry_all(&mut self) {
        self.unsent.append(&mut self.failed);
    }

    /// Takes the messages that tell the server about every change since the last call.
    pub(super) fn take_requests(&mut self) -> Result<Vec<Request>> {
        let cancelled = std::mem::take(&mut self.cancelled);
        let cancel = |ids: &[SubscriptionId]| Request {
            unsubscribe: ids.to_vec(),
            ..Request::default()
        };
        let mut requests: Vec<_> = cancelled
            .chunks(CANCELLATIONS_PER_MESSAGE)
            .map(cancel)
            .collect();
        if !std::mem::take(&mut self.is_acknowledgement_wanted) && self.unsent.is_empty() {
            return Ok(requests);
        }
        let mut request = Request::default();
        let mut size = 0;
        for id in std::mem::take(&mut self.unsent) {
            let Some(subscription) = self.all.get_mut(&id) else {
                continue;
            };
            if size >= SPLIT_AT_BYTES {
                request.more = true;
                requests.push(std::mem::take(&mut request));
                size = 0;
            }
            let subscribe = subscription.subscribe(id)?;
            // A digest takes up to 21 characters.
            size += 21 * subscription.buckets + subscribe.size();
            request.subscribe.push(subscribe);
        }
        self.last_request += 1;
        request.id = self.last_request;
        requests.push(request);
        Ok(requests)
    }

    /// Applies the events of one update as part of `batch`.
    pub(super) fn apply(
        &mut self,
        events: Vec<(SubscriptionId, Event)>,
        index: u64,
        batch: &mut Batch,
    ) -> Vec<Outcome> {
        let mut by_subscription = BTreeMap::<_, Vec<_>>::new();
        for (id, event) in events {
            by_subscription.entry(id).or_default().push(event);
        }
        let mut outcomes = Vec::new();
        for (id, events) in by_subscription {
            let Some(subscription) = self.all.get(&id) else {
                continue;
            };
            let old = subscription.publisher.watch().get();
            let mut new = TopicState::clone(&old);
            for event in events {
                new.apply(event, subscription.buckets);
            }
            if new.held != old.held {
                new.index = index;
            }
            if new.failure.is_some() {
                self.failed.insert(id);
            }
            if new.failure != old.failure {
                outcomes.push(Outcome {
                    topic: subscription.topic.clone(),
                    freshness: subscription.publisher.freshness().clone(),
                    failure: new.failure.clone(),
                    was_working: old.items().is_ok(),
                    is_own: subscription.token.is_none(),
                });
            }
            subscription.publisher.publish_in(new, batch);
        }
        outcomes
    }
}

impl Subscription {
    fn subscribe(&mut self, id: SubscriptionId) -> Result<Subscribe> {
        let resume = self.publisher.watch().get().held.as_ref().map(Digests::of);
        self.buckets = resume.as_ref().map_or(0, |digests| digests.0.len());
        Ok(Subscribe {
            id,
            topic: serde_json::value::to_raw_value(&self.topic)
                .map_err(|cause| error!(Internal, "cannot encode a topic: {cause}"))?,
            token: self.token.clone(),
            resume,
        })
    }
}
