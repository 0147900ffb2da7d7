//! The hub, which brings the changes of many watches to many sessions, a whole revision at a time.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::content::{Content, Viewer};
use crate::{
    feed::{message::SubscriptionId, topic::Topic},
    model::{Partition, metrics::Encoder},
    runtime::{
        error::{Error, Result, error},
        watch::Watch,
        weak_cache::WeakCache,
    },
};

/// The digest of a token's secret, or `None` for no token.
pub(super) type TokenDigest = Option<String>;

/// The channels that are in use at one node.
#[derive(Default)]
pub(crate) struct Hub {
    pub(super) topics: WeakCache<(Topic, TokenDigest), Channel<Content>>,
    pub(super) viewers: WeakCache<(Partition, TokenDigest), Channel<Viewer>>,
    pub(super) sessions: AtomicUsize,
    pub(super) subscriptions: AtomicUsize,
    /// The channels whose watches have changed since they were last published.
    marked: Mutex<Vec<Weak<dyn Publish>>>,
    has_marked: Notify,
    /// Lets one call of [`publish`](Self::publish) run at a time, so that no channel goes back.
    publishing: tokio::sync::Mutex<()>,
    /// The index of the published values. It is write-locked while they change.
    index: RwLock<u64>,
}

/// Converts the value that a watch had at one moment.
type Conversion<T> = Box<dyn FnOnce() -> Result<T> + Send + Sync>;

/// A watch, and how its values become those of a channel.
pub(crate) struct Origin<T> {
    /// Changes whenever the watch does.
    changes: Watch<()>,
    capture: Box<dyn Fn() -> Conversion<T> + Send + Sync>,
}

/// One value that sessions follow: the content of a topic, or the permissions of a token.
pub(super) struct Channel<T> {
    capture: Box<dyn Fn() -> Conversion<T> + Send + Sync>,
    /// Marks the channel when its origin changes.
    _marker: Watch<()>,
    is_marked: Arc<AtomicBool>,
    published: Mutex<Result<Arc<T>>>,
    /// The subscriptions, by the address of their mailbox and their ID.
    followers: Mutex<HashMap<(usize, SubscriptionId), Arc<Mailbox>>>,
}

/// A channel of any type.
trait Publish: Send + Sync {
    /// Reads the origin, and returns the two later steps: converting its value, and publishing that.
    fn capture(self: Arc<Self>) -> Box<dyn FnOnce() -> Publication + Send>;
}

/// Stores a channel's new value, and lists the mailboxes that have to be woken for it.
type Publication = Box<dyn FnOnce(&mut Vec<Arc<Mailbox>>) + Send>;

/// Tells a session which of its subscriptions have something new.
#[derive(Default)]
pub(super) struct Mailbox {
    changed: Mutex<BTreeSet<SubscriptionId>>,
    wake: Notify,
}

/// One subscription's use of a channel.
pub(super) struct Follower<T> {
    channel: Arc<Channel<T>>,
    key: (usize, SubscriptionId),
}

impl<T: 'static> Origin<T> {
    /// `convert` is called outside the replica's lock, and not for every value of `watch`.
    pub(crate) fn new<V: Send + Sync + 'static>(
        watch: Watch<V>,
        convert: impl FnMut(&Arc<V>) -> Result<T> + Send + 'static,
    ) -> Self {
        let convert = Arc::new(Mutex::new(convert));
        Self {
            changes: Watch::derive_always(watch.clone(), drop),
            capture: Box::new(move || {
                let value = watch.get();
                let convert = convert.clone();
                Box::new(move || convert.lock()(&value))
            }),
        }
    }

    /// Like [`new`](Self::new), but the channel fails with `refusal` while `watch` is refused.
    pub(crate) fn unless_refused<V: Send + Sync + 'static>(
        watch: Watch<V>,
        refusal: fn() -> Error,
        mut convert: impl FnMut(&Arc<V>) -> Result<T> + Send + 'static,
    ) -> Self {
        let watch = Watch::derive_always((watch.refused(), watch), |(is_refused, value)| {
            (!*is_refused).then_some(value)
        });
        Self::new(watch, move |value| {
            convert(Option::as_ref(value).ok_or_else(refusal)?)
        })
    }
}

impl Hub {
    /// Creates a channel. It has a value after the next call of [`publish`](Self::publish).
    pub(super) fn channel<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        origin: Origin<T>,
    ) -> Arc<Channel<T>> {
        let is_marked = Arc::new(AtomicBool::new(true));
        let channel = Arc::new_cyclic(|channel: &Weak<Channel<T>>| {
            let hub = self.clone();
            let channel = channel.clone();
            let flag = is_marked.clone();
            let mark = move |(): &()| {
                if !flag.swap(true, SeqCst) {
                    hub.mark(channel.clone());
                }
            };
            Channel {
                _marker: origin.changes.map(mark),
                capture: origin.capture,
                is_marked,
                published: Mutex::new(Err(error!(Unavailable, "this has not been read yet"))),
                followers: Mutex::default(),
            }
        });
        self.mark(Arc::downgrade(&channel) as _);
        channel
    }

    fn mark(&self, channel: Weak<dyn Publish>) {
        self.marked.lock().push(channel);
        self.has_marked.notify_one();
    }

    pub(super) async fn changed(&self) {
        self.has_marked.notified().await;
    }

    /// Publishes the marked channels together. `read_consistent` must call its argument while no change
    /// is half applied, with the current index.
    pub(super) async fn publish(&self, read_consistent: impl FnOnce(&mut dyn FnMut(u64))) {
        let _publishing = self.publishing.lock().await;
        let mut index = 0;
        let mut conversions = Vec::new();
        read_consistent(&mut |current| {
            index = current;
            let marked = std::mem::take(&mut *self.marked.lock());
            conversions.extend(
                marked
                    .iter()
                    .filter_map(Weak::upgrade)
                    .map(Publish::capture),
            );
        });
        let publications: Vec<_> = conversions.into_iter().map(|convert| convert()).collect();
        let mut mailboxes = Vec::new();
        {
            let mut published_index = self.index.write();
            *published_index = index;
            for publish in publications {
                publish(&mut mailboxes);
            }
        }
        for mailbox in mailboxes {
            mailbox.wake.notify_one();
        }
    }

    /// Takes the changed subscriptions out of `mailbox`, and calls `read` for each of them while all
    /// channels show the same revision. Returns that revision's index with the results.
    pub(super) fn collect<T>(
        &self,
        mailbox: &Mailbox,
        read: impl FnMut(SubscriptionId) -> Option<T>,
    ) -> (u64, Vec<T>) {
        let index = self.index.read();
        let changed = std::mem::take(&mut *mailbox.changed.lock());
        (*index, changed.into_iter().filter_map(read).collect())
    }

    pub(crate) fn encode_metrics(&self, out: &mut Encoder) {
        out.gauge(
            "feed_clients",
            "The clients that are connected to the feed.",
        )
        .sample(self.sessions.load(SeqCst));
        out.gauge("feed_subscriptions", "The subscriptions of those clients.")
            .sample(self.subscriptions.load(SeqCst));
    }
}

impl<T> Channel<T> {
    /// Reports the channel's changes to `mailbox` as those of the subscription `id`.
    pub(super) fn follow(
        self: Arc<Self>,
        mailbox: &Arc<Mailbox>,
        id: SubscriptionId,
    ) -> Follower<T> {
        let key = (Arc::as_ptr(mailbox).addr(), id);
        self.followers.lock().insert(key, mailbox.clone());
        Follower { channel: self, key }
    }

    pub(super) fn published(&self) -> Result<Arc<T>> {
        self.published.lock().clone()
    }
}

impl<T: Send + Sync + 'static> Publish for Channel<T> {
    fn capture(self: Arc<Self>) -> Box<dyn FnOnce() -> Publication + Send> {
        self.is_marked.store(false, SeqCst);
        let convert = (self.capture)();
        Box::new(move || {
            let value = convert().map(Arc::new);
            Box::new(move |woken| {
                *self.published.lock() = value;
                for ((_, id), mailbox) in &*self.followers.lock() {
                    if mailbox.post(*id) {
                        woken.push(mailbox.clone());
                    }
                }
            })
        })
    }
}

impl Mailbox {
    /// Notes that the subscription `id` has changed. Returns whether it is the first to have done so.
    pub(super) fn post(&self, id: SubscriptionId) -> bool {
        let mut changed = self.changed.lock();
        changed.insert(id) && changed.len() == 1
    }

    pub(super) async fn woken(&self) {
        self.wake.notified().await;
    }
}

impl<T> Follower<T> {
    pub(super) fn published(&self) -> Result<Arc<T>> {
        self.channel.published()
    }
}

impl<T> Drop for Follower<T> {
    fn drop(&mut self) {
        self.channel.followers.lock().remove(&self.key);
    }
}
