//! The subscriptions that an agent holds for its clients.
//!
//! Each is made under the client's own token, so the servers decide what a client gets, and the agent's
//! token need not be able to read it. A subscription *lingers* after its last client has gone, so that
//! a proxy which restarts during an outage finds its view again.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::server_link::{ATTEMPT_TIMEOUT, ServerLink};
use crate::{
    feed::topic::Topic,
    remote::feed::{TopicState, decode},
    runtime::{
        clock,
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    server::node::auth::resolved_token::ResolvedToken,
};

/// How long a subscription lingers while the servers are reachable. During an outage, none ends.
const LINGER_TIME: Duration = Duration::from_secs(300);
const MAX_LINGERING: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();
/// How long the agent waits for a subscription that it does not hold yet.
const LOAD_TIMEOUT: Duration = Duration::from_secs(8);

/// The lingering subscriptions, by topic and token digest, each with the time since which it lingers.
pub(super) struct Lingering(Mutex<LruCache<LingerKey, (Watch<TopicState>, Instant)>>);

type LingerKey = (Topic, Option<String>);

/// Makes a subscription linger when it is dropped.
struct LingerOnDrop {
    lingering: Weak<Lingering>,
    key: LingerKey,
    state: Watch<TopicState>,
}

impl Default for Lingering {
    fn default() -> Self {
        // `LruCache::new` would allocate the full capacity up front.
        let mut subscriptions = LruCache::unbounded();
        subscriptions.resize(MAX_LINGERING);
        Self(Mutex::new(subscriptions))
    }
}

impl ServerLink {
    /// Returns the subscription to `topic` under `token`, or for `None` under the agent's own token.
    ///
    /// If the agent does not hold it and no server answers, starts it with the result of `seed`.
    pub(super) async fn relay(
        &self,
        topic: &Topic,
        token: Option<&Secret>,
        seed: impl FnOnce() -> Option<TopicState>,
    ) -> Result<Watch<TopicState>> {
        let feed = self.remote.feed();
        let held = feed.held(topic, token);
        if let Some(state) = held.clone().filter(|state| state.get().items().is_ok()) {
            return Ok(state);
        }
        let mut offline_since = self.offline_since();
        let opened = tokio::select! {
            biased;
            _ = offline_since.wait_for(Option::is_some) => Err(error!(Unavailable, "no server answers")),
            opened = clock::with_timeout(LOAD_TIMEOUT, "subscribing", feed.open(topic, token)) => opened,
        };
        match (opened, held) {
            (Err(error), None) if error.is_transient() => {
                Ok(feed.subscribe(topic, token, Some(seed().ok_or(error)?)))
            }
            // What the servers last said about the subscription still stands.
            (Err(error), Some(held)) if error.is_transient() => held.get().items().and(Err(error)),
            (opened, _) => opened,
        }
    }

    /// Returns `state`, which is the subscription to `topic` under `token`, changed to linger once it is
    /// dropped.
    pub(super) fn lingering(
        &self,
        topic: &Topic,
        token: Option<&Secret>,
        state: Watch<TopicState>,
    ) -> Watch<TopicState> {
        state.clone().attach(LingerOnDrop {
            lingering: Arc::downgrade(&self.lingering),
            key: (
                topic.clone(),
                token.map(|token| token.digest().expose().into()),
            ),
            state,
        })
    }

    /// Watches the permissions of a client's `token`, as the servers push them.
    pub(super) async fn watch_permissions(
        &self,
        token: &Secret,
    ) -> Result<Watch<Result<ResolvedToken>>> {
        let topic = Topic::Permissions;
        let state = self
            .relay(&topic, Some(token), || self.cached_permissions(token))
            .await?;
        Ok(self
            .lingering(&topic, Some(token), state)
            .map(decode_permissions))
    }

    /// Waits briefly until the agent's subscriptions reflect every complete write. Returns whether they
    /// do.
    pub(super) async fn catch_up(&self) -> bool {
        if self.is_offline() {
            return false;
        }
        let catching_up = tokio::time::timeout(ATTEMPT_TIMEOUT, self.remote.feed().catch_up());
        catching_up.await.unwrap_or(false)
    }

    /// Ends the subscriptions that have lingered for long enough. Never returns.
    pub(super) async fn end_lingering(self: Arc<Self>) {
        let mut online_since = Instant::now();
        loop {
            tokio::time::sleep(LINGER_TIME / 30).await;
            if self.cache_age().is_some() {
                online_since = Instant::now();
            }
            let mut subscriptions = self.lingering.0.lock();
            while let Some((_, (_, since))) = subscriptions.peek_lru()
                && online_since.max(*since).elapsed() >= LINGER_TIME
            {
                subscriptions.pop_lru();
            }
        }
    }
}

pub(super) fn decode_permissions(state: &TopicState) -> Result<ResolvedToken> {
    decode::whole(state.items()?)
}

impl Drop for LingerOnDrop {
    fn drop(&mut self) {
        if let Some(lingering) = self.lingering.upgrade() {
            let entry = (self.state.clone(), Instant::now());
            lingering.0.lock().put(self.key.clone(), entry);
        }
    }
}
