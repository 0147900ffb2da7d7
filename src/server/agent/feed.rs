//! An agent's [`FeedSource`]: passes its clients' subscriptions on over its own feed.

use std::sync::Arc;

use super::{relay::decode_permissions, server_link::ServerLink};
use crate::{
    feed::{items::Items, topic::Topic},
    model::{ConfigEntry, ConfigKey, Partition},
    remote::feed::TopicState,
    runtime::{
        BoxFuture,
        error::{Error, Result, error},
        persistent_map::Projection,
        ready,
        secret::Secret,
        watch::Watch,
    },
    server::node::{
        api::Api,
        api::feed::{
            ChannelKey, FeedSource, OpenRequest,
            content::{self, Content, SharedItem, Subject, Viewer},
            hub::Origin,
        },
        auth::anonymous_secret,
    },
};

impl FeedSource for ServerLink {
    fn read_consistent(&self, _: &Api, read: &mut dyn FnMut(u64)) {
        self.remote.feed().read_consistent(read);
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(ServerLink::catch_up(self).await) })
    }

    fn interrupted(&self) -> BoxFuture<'_, Error> {
        let mut default_token = self.node_tokens().map(|tokens| tokens.default.clone());
        Box::pin(async move {
            default_token.changed().await;
            error!(Unavailable, "the agent's default token has changed")
        })
    }

    /// Never returns `None`, because a subscription without a token would get the agent's own.
    fn default_token(&self) -> Option<Secret> {
        let default = self.node_tokens().get().default.clone();
        Some(default.unwrap_or_else(anonymous_secret))
    }

    fn viewer<'a>(
        &'a self,
        _: &'a Api,
        token: Option<&'a Secret>,
        _: &'a Partition,
    ) -> BoxFuture<'a, Result<Watch<Result<Viewer>>>> {
        Box::pin(async move {
            let token = token.cloned().unwrap_or_else(anonymous_secret);
            let permissions = self.watch_permissions(&token).await?;
            Ok(permissions.map(|permissions| {
                let permissions = permissions.as_ref().map_err(Error::clone)?;
                Ok(Viewer {
                    authorizer: permissions.authorizer()?,
                    expires: permissions.expires,
                    groups: Vec::new(),
                })
            }))
        })
    }

    /// Allows everything. The servers authorize the subscription that the agent makes in turn.
    fn authorize(&self, _: &Topic, _: &Viewer) -> Result<()> {
        Ok(())
    }

    fn channel<'a>(&'a self, _: &'a Api, topic: &'a Topic) -> BoxFuture<'a, ChannelKey> {
        ready(ChannelKey {
            topic: topic.clone(),
            is_per_token: true,
        })
    }

    fn open<'a>(&'a self, request: OpenRequest<'a>) -> BoxFuture<'a, Result<Origin<Content>>> {
        Box::pin(async move {
            let OpenRequest {
                api,
                topic,
                token,
                viewer,
            } = request;
            if let Topic::NodeService(partition, namespace, id) = topic {
                return Ok(content::node_service(api, partition, namespace, id));
            }
            let token = token.cloned().unwrap_or_else(anonymous_secret);
            let mut state = self
                .relay(topic, Some(&token), || self.seed(topic, viewer?))
                .await?;
            // Only a token that could run a proxy can make the agent keep anything.
            if viewer.is_none_or(|viewer| viewer.authorizer.can_write_anything()) {
                state = self.lingering(topic, Some(&token), state);
            }
            let mut items = Projection::default();
            Ok(Origin::new(state, move |state: &Arc<TopicState>| {
                items.update(state.items()?, |key, item| {
                    Ok(Some((key.clone(), Subject::Open(item.clone()).into())))
                })
            }))
        })
    }
}

impl ServerLink {
    /// Returns what the agent's own view says about `topic`, as far as `viewer` may read it. This serves
    /// a client that first asks for the topic during an outage.
    fn seed(&self, topic: &Topic, viewer: &Viewer) -> Option<TopicState> {
        let partition = topic.partition()?;
        // The agent does not know what is exported to a token from another partition.
        if viewer.authorizer.guest_partition(partition).is_some() {
            return None;
        }
        let catalog = || self.view.catalog(partition).ok();
        let items: Vec<_> = match topic {
            Topic::Instances(service) | Topic::MeshInstances(service) => {
                let mesh = matches!(topic, Topic::MeshInstances(_));
                let found = catalog()?.service(service, mesh);
                found.instances.iter().map(SharedItem::instance).collect()
            }
            Topic::Services(scope) => catalog()?
                .services(scope)
                .iter()
                .map(SharedItem::service)
                .collect(),
            Topic::Entry(key) => self.own_entry(key)?.iter().map(SharedItem::entry).collect(),
            _ => return None,
        };
        let visible = items.into_iter().filter_map(|(key, item)| {
            let item = item.seen_by(&key, Some(viewer)).ok()??;
            Some((key, item))
        });
        Some(TopicState::seed(Items::from_iter(visible), 0))
    }

    /// Returns the routing entry at `key` from the agent's own view. The outer `None` means that the
    /// agent cannot tell whether the entry exists.
    fn own_entry(&self, key: &ConfigKey) -> Option<Option<ConfigEntry>> {
        let permissions = decode_permissions(&self.view.permissions.get()).ok()?;
        let may_read = permissions.authorizer().ok()?.can_see_config_entry(key);
        self.view.entry(key).filter(|_| may_read)
    }
}
