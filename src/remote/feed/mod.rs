//! The client of the [feed](crate::feed): one connection that serves all of a `Remote`'s watches.
//!
//! - `subscriptions` holds what has been subscribed to and received. It does no I/O.
//! - `connection` keeps a connection open, and moves messages between it and the subscriptions.
//! - `decode` turns a topic's items into the value that a part returns.

mod connection;
pub(crate) mod decode;
mod subscriptions;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::subscriptions::Subscriptions;
pub(crate) use self::subscriptions::TopicState;
use super::client::{Client, READ_BACKOFF};
use crate::{
    feed::{message::SubscriptionId, topic::Topic},
    runtime::{
        error::{Error, ErrorKind, Result},
        lifecycle::{Lifecycle, Phase},
        secret::Secret,
        watch::{Freshness, Watch},
        weak_cache::WeakCache,
    },
};

/// The subscriptions of one client, and the task that keeps them current.
pub(crate) struct Feed {
    client: Arc<Client>,
    subscriptions: Mutex<Subscriptions>,
    handles: WeakCache<(Topic, Option<String>), Handle>,
    /// Wakes the connection because there is something to send.
    has_requests: Notify,
    /// Ends the wait between two attempts to connect.
    connect_now: Notify,
    /// The index of the last update. The lock is held while an update is applied.
    index: Mutex<u64>,
    status: watch::Sender<LinkStatus>,
    /// Whether the connection is current. Every subscription is stale while it is not.
    freshness: Arc<Freshness>,
    /// How many writes this client has made, and how many of them the feed is known to reflect.
    writes: AtomicU64,
    writes_seen: AtomicU64,
    lifecycle: Lifecycle,
}

#[derive(Default)]
struct LinkStatus {
    /// The highest request that a server has served.
    acknowledged: u64,
    /// How many connections have failed or been lost.
    failures: u64,
    /// Why there is no connection, or `None` if the last attempt has not failed.
    failure: Option<Error>,
}

/// One subscription, which ends when its last watch is dropped.
struct Handle {
    feed: Weak<Feed>,
    id: SubscriptionId,
    state: Watch<TopicState>,
}

impl Feed {
    /// Starts the task, which connects once there is a subscription.
    pub(super) fn start(client: Arc<Client>, lifecycle: &Lifecycle) -> Arc<Self> {
        let feed = Arc::new(Self {
            client,
            subscriptions: Mutex::default(),
            handles: WeakCache::default(),
            has_requests: Notify::new(),
            connect_now: Notify::new(),
            index: Mutex::new(0),
            status: watch::Sender::default(),
            freshness: Arc::default(),
            writes: AtomicU64::new(0),
            writes_seen: AtomicU64::new(0),
            lifecycle: lifecycle.clone(),
        });
        lifecycle.spawn(feed.clone().stay_connected());
        feed
    }

    /// Subscribes to `topic` under `token`, or for `None` under the client's own token, without waiting
    /// for a server. A new subscription holds the items of `seed` until a server corrects them.
    pub(crate) fn subscribe(
        self: &Arc<Self>,
        topic: &Topic,
        token: Option<&Secret>,
        seed: Option<TopicState>,
    ) -> Watch<TopicState> {
        let handle = self.handle(topic, token, seed);
        handle.state.clone().attach(handle)
    }

    /// Returns the subscription to `topic` under `token`, if one is in use.
    pub(crate) fn held(&self, topic: &Topic, token: Option<&Secret>) -> Option<Watch<TopicState>> {
        let handle = self.handles.get(&handle_key(topic, token))?;
        Some(handle.state.clone().attach(handle))
    }

    /// Subscribes, and waits for items that reflect this client's writes. While no server is
    /// reachable, items that the client holds already are good enough.
    ///
    /// Fails with `Unsupported` if the server does not offer the feed.
    pub(crate) async fn open(
        self: &Arc<Self>,
        topic: &Topic,
        token: Option<&Secret>,
    ) -> Result<Watch<TopicState>> {
        let handle = self.handle(topic, token, None);
        let state = handle.state.get();
        if state.items().is_ok() {
            if self.writes.load(SeqCst) > self.writes_seen.load(SeqCst) {
                self.catch_up().await;
            }
        } else {
            tokio::select! {
                loaded = self.load(&handle, state.failures) => loaded?,
                () = self.lifecycle.reached(Phase::Stopped) => return Err(Error::shutdown()),
            }
        }
        handle.state.get().items()?;
        Ok(handle.state.clone().attach(handle))
    }

    /// Waits until the subscriptions reflect every write that is complete by now. Returns `false` if no
    /// server has confirmed that.
    pub(crate) async fn catch_up(&self) -> bool {
        let writes = self.writes.load(SeqCst);
        let mut status = self.status.subscribe();
        let request = self.subscriptions.lock().request_acknowledgement();
        self.has_requests.notify_one();
        let outcome =
            status.wait_for(|status| status.acknowledged >= request || status.failure.is_some());
        let is_confirmed = tokio::select! {
            status = outcome => status.is_ok_and(|status| status.acknowledged >= request),
            () = self.lifecycle.reached(Phase::Stopped) => false,
        };
        if is_confirmed {
            self.writes_seen.fetch_max(writes, SeqCst);
        }
        is_confirmed
    }

    /// Notes that this client has made a write, which later watches must reflect.
    pub(super) fn note_write(&self) {
        self.writes.fetch_add(1, SeqCst);
    }

    /// Connects at once if there is no connection, because a server is known to be reachable.
    pub(crate) fn reconnect_now(&self) {
        self.connect_now.notify_waiters();
    }

    /// Runs `read` while no update is being applied, and passes it the index of the last update.
    pub(crate) fn read_consistent<T>(&self, read: impl FnOnce(u64) -> T) -> T {
        read(*self.index.lock())
    }

    pub(crate) fn freshness(&self) -> &Freshness {
        &self.freshness
    }

    fn handle(
        self: &Arc<Self>,
        topic: &Topic,
        token: Option<&Secret>,
        seed: Option<TopicState>,
    ) -> Arc<Handle> {
        self.handles.get_or_create(handle_key(topic, token), || {
            let subscriptions = &mut *self.subscriptions.lock();
            let (id, state) = subscriptions.add(topic, token, seed, &self.freshness);
            self.has_requests.notify_one();
            let feed = Arc::downgrade(self);
            Arc::new(Handle { feed, id, state })
        })
    }

    /// Waits until a server has served the subscription, or has refused it more than `known_failures`
    /// times. Retries like a read while no server can be reached.
    async fn load(&self, handle: &Handle, known_failures: u64) -> Result<()> {
        let mut state = handle.state.clone();
        let is_answered =
            |state: &TopicState| state.failures > known_failures || state.items().is_ok();
        let mut status = self.status.subscribe();
        let mut backoff = READ_BACKOFF;
        // The subscription may have failed because of a token that has since been replaced.
        if known_failures > 0 && self.subscriptions.lock().retry(handle.id) {
            self.has_requests.notify_one();
        }
        loop {
            let failures = status.borrow().failures;
            self.reconnect_now();
            let failure = tokio::select! {
                biased;
                _ = state.wait_for(is_answered) => return Ok(()),
                status = status.wait_for(|status| status.failures > failures) => {
                    status.ok().and_then(|status| status.failure.clone())
                }
            };
            if let Some(error) = failure
                && (!error.is_transient() || backoff.failures() >= self.client.retries())
            {
                return Err(error);
            }
            tokio::select! {
                _ = state.wait_for(is_answered) => return Ok(()),
                () = backoff.wait() => {}
            }
        }
    }
}

/// Returns whether `error`, from [`Feed::open`], means that the server does not offer the feed.
pub(super) fn is_not_offered(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported
}

fn handle_key(topic: &Topic, token: Option<&Secret>) -> (Topic, Option<String>) {
    let digest = token.map(|token| token.digest().expose().to_owned());
    (topic.clone(), digest)
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(feed) = self.feed.upgrade() {
            feed.subscriptions.lock().remove(self.id);
            feed.has_requests.notify_one();
        }
    }
}
