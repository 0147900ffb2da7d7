//! Serves a part's watch from the feed, if the server offers one.
//!
//! Each part tries the feed first, and otherwise falls back on the blocking queries in `poll`. That is
//! how it reads from Consul, and from a meshpact server behind an HTTP proxy that does not pass
//! upgrades on.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{
    RemoteBackend,
    feed::{self, Feed, TopicState},
};
use crate::{
    feed::{items::Items, topic::Topic},
    runtime::{
        error::{Result, ResultExt},
        watch::Watch,
        weak_cache::WeakCache,
    },
};

/// The feed, and the values that have been decoded from it.
pub(super) struct FollowedTopics {
    pub(super) feed: Arc<Feed>,
    is_offered: AtomicBool,
    /// Each value is a `Watch` of the one type that its topic is decoded to.
    decoded: WeakCache<Topic, Box<dyn Any + Send + Sync>>,
}

impl FollowedTopics {
    pub(super) fn new(feed: Arc<Feed>, is_offered: bool) -> Self {
        Self {
            feed,
            is_offered: is_offered.into(),
            decoded: WeakCache::default(),
        }
    }
}

impl RemoteBackend {
    /// Returns whether `topic` is being watched already.
    pub(super) fn holds(&self, topic: &Topic) -> bool {
        self.0.topics.decoded.get(topic).is_some()
    }

    /// Watches `topic`, and converts its items with `decode`. Returns `None` if the server does not
    /// offer the feed.
    pub(super) async fn follow<T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        topic: Topic,
        mut decode: impl FnMut(&Items) -> Result<T> + Send + 'static,
    ) -> Result<Option<Watch<T>>> {
        self.follow_state(topic, move |state| {
            decode(&state.held.clone().unwrap_or_default())
        })
        .await
    }

    /// Like [`follow`](Self::follow), but `decode` also sees whether the subscription is failing.
    pub(super) async fn follow_state<T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        topic: Topic,
        decode: impl FnMut(&TopicState) -> Result<T> + Send + 'static,
    ) -> Result<Option<Watch<T>>> {
        let topics = &self.0.topics;
        if !topics.is_offered.load(Relaxed) {
            return Ok(None);
        }
        let state = match topics.feed.open(&topic, None).await {
            Err(error) if feed::is_not_offered(&error) => {
                if topics.is_offered.swap(false, Relaxed) {
                    tracing::warn!(%error, "falling back on one blocking query for each watch");
                }
                return Ok(None);
            }
            state => state.context(format_args!("cannot read {topic}"))?,
        };
        if let Some(shared) = topics.decoded.get(&topic)
            && let Some(watch) = shared.downcast_ref::<Watch<T>>()
        {
            return Ok(Some(watch.clone().attach(shared.clone())));
        }
        let watch = state
            .try_map(decode)
            .context(format_args!("cannot read {topic}"))?;
        let shared = topics
            .decoded
            .get_or_create(topic, || Arc::new(Box::new(watch.clone())));
        Ok(Some(watch.attach(shared)))
    }
}
