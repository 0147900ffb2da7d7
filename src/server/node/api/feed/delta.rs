//! Works out the events that bring a client from what it holds to the current content. No I/O.

use std::sync::Arc;

use super::content::{Content, SharedItem, Viewer, looks_the_same};
use crate::{
    feed::{
        items::{Digests, bucket_of},
        message::Event,
    },
    runtime::error::Result,
};

/// What a client holds for one subscription.
pub(super) enum Held {
    /// The subscription is new. The client holds nothing, or items with these digests.
    Initial(Option<Digests>),
    Sent(View),
}

/// The content of a topic, as one subscriber sees it.
#[derive(Clone)]
pub(super) struct View {
    pub(super) content: Arc<Content>,
    /// The subscriber's permissions, or `None` for a public topic.
    pub(super) viewer: Option<Arc<Viewer>>,
}

impl View {
    /// Returns the events that turn `held` into this view.
    pub(super) fn events_since(&self, held: &Held) -> Result<Vec<Event>> {
        match held {
            Held::Initial(digests) => self.start(digests.as_ref()),
            Held::Sent(old) => self.changes_since(old),
        }
    }

    fn start(&self, held: Option<&Digests>) -> Result<Vec<Event>> {
        let mut items = Vec::new();
        for (key, item) in self.content.iter() {
            let item = item.seen_by(key, self.viewer.as_deref())?;
            items.extend(item.map(|item| (key, item)));
        }
        let mut outdated = Vec::new();
        if let Some(Digests(held)) = held.filter(|digests| !digests.0.is_empty()) {
            let versions = items.iter().map(|(key, item)| (&***key, item.version));
            let Digests(current) = Digests::in_buckets(held.len(), versions);
            let differs = |bucket: usize| held.get(bucket) != current.get(bucket);
            outdated.extend((0..held.len()).filter(|bucket| differs(*bucket)));
            items.retain(|(key, _)| differs(bucket_of(key, held.len())));
        }
        let puts = items
            .into_iter()
            .map(|(key, item)| Event::Put(key.clone(), item));
        Ok([Event::Started(outdated)].into_iter().chain(puts).collect())
    }

    fn changes_since(&self, old: &Self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        let mut compare =
            |key: &Arc<str>, before: Option<&SharedItem>, now: Option<&SharedItem>| {
                let seen = |item: Option<&SharedItem>, view: &Self| {
                    item.map_or(Ok(None), |item| item.seen_by(key, view.viewer.as_deref()))
                };
                match (seen(before, old)?, seen(now, self)?) {
                    (before, Some(now)) if before.as_ref() != Some(&now) => {
                        events.push(Event::Put(key.clone(), now));
                    }
                    (Some(_), None) => events.push(Event::Remove(key.clone())),
                    _ => {}
                }
                Result::<()>::Ok(())
            };
        let has_same_permissions = match (&self.viewer, &old.viewer) {
            (Some(new), Some(old)) => {
                Arc::ptr_eq(new, old) || looks_the_same(&self.content, [new, old])
            }
            _ => true,
        };
        for change in self.content.changes_since(&old.content) {
            compare(change.key, change.old, change.new)?;
        }
        if !has_same_permissions {
            for (key, item) in self.content.iter() {
                if old.content.get(key) == Some(item) {
                    compare(key, Some(item), Some(item))?;
                }
            }
        }
        Ok(events)
    }
}
