//! Serves the [feed](crate::feed), at a server and at an agent.
//!
//! A change costs each client only its own share of the work, and none of that work is done while the
//! store's replica is locked:
//!
//! 1. The watch behind a topic changes, which only marks the topic's *channel* in the `hub`.
//! 2. The hub reads all marked channels at one revision, and converts each to its `content` once.
//! 3. The `session` of each subscriber sends the difference between that content and what it sent last
//!    (`delta`), leaving out what the subscriber's token may not read.
//!
//! A session that is slow skips versions, so nothing is ever queued for it. `subscribe` opens the
//! channels of new subscriptions. A [`FeedSource`] supplies the watches behind them: a server's come from
//! its parts, and an agent's from its own feed.

pub(crate) mod content;
mod delta;
pub(crate) mod hub;
mod session;
mod subscribe;

use std::sync::Arc;

use axum::{Extension, response::IntoResponse};
use http::{
    HeaderMap, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

use self::{
    content::{Content, Viewer},
    hub::{Hub, Origin, TokenDigest},
    session::Session,
};
use super::{Api, bearer::Bearer, reply::Reply};
use crate::{
    feed::{PROTOCOL, topic::Topic},
    model::Partition,
    runtime::{
        BoxFuture,
        error::{Error, Result},
        limits::Limits,
        secret::Secret,
        watch::Watch,
        weak_cache::WeakCache,
    },
    server::node::connection_limiter::ConnectionSlot,
};

/// The steps of serving the feed in which a server and an agent differ.
pub(crate) trait FeedSource: Send + Sync {
    /// Runs `read` while no change is being applied to the watches, and passes it their index.
    fn read_consistent(&self, api: &Api, read: &mut dyn FnMut(u64));

    /// Waits until the watches reflect every write that is complete by now. Returns `false` if an agent
    /// cannot confirm that, and fails if clients had better try another node.
    fn catch_up(&self) -> BoxFuture<'_, Result<bool>>;

    /// Waits for a reason to end the sessions, after which their clients reconnect.
    fn interrupted(&self) -> BoxFuture<'_, Error>;

    /// Returns the token that a client acts with if it has sent none. `None` leaves that to
    /// [`viewer`](Self::viewer).
    fn default_token(&self) -> Option<Secret>;

    /// Watches what `token` may see of `partition`.
    fn viewer<'a>(
        &'a self,
        api: &'a Api,
        token: Option<&'a Secret>,
        partition: &'a Partition,
    ) -> BoxFuture<'a, Result<Watch<Result<Viewer>>>>;

    /// Fails unless `viewer` may subscribe to `topic`. Its items are then filtered one by one.
    fn authorize(&self, topic: &Topic, viewer: &Viewer) -> Result<()>;

    /// Returns the channel that a new subscription to `topic` follows.
    fn channel<'a>(&'a self, api: &'a Api, topic: &'a Topic) -> BoxFuture<'a, ChannelKey>;

    /// Opens the watch behind the channel of `topic`.
    fn open<'a>(&'a self, request: OpenRequest<'a>) -> BoxFuture<'a, Result<Origin<Content>>>;
}

/// Says which subscriptions share a channel.
pub(crate) struct ChannelKey {
    pub(crate) topic: Topic,
    /// Whether only subscriptions under the same token share it.
    pub(crate) is_per_token: bool,
}

/// The subscription for which a channel is being opened.
#[derive(Clone, Copy)]
pub(crate) struct OpenRequest<'a> {
    pub(crate) api: &'a Api,
    pub(crate) topic: &'a Topic,
    pub(crate) token: Option<&'a Secret>,
    /// The subscriber's permissions, or `None` for a public topic.
    pub(crate) viewer: Option<&'a Viewer>,
}

/// The state that all sessions of one node share.
pub(crate) struct FeedServer {
    source: Arc<dyn FeedSource>,
    pub(crate) hub: Arc<Hub>,
    /// One permit for each subscription of an authenticated client.
    authenticated: Arc<Semaphore>,
    /// The same for all other clients, so that they cannot crowd out authenticated ones.
    unauthenticated: Arc<Semaphore>,
    /// The permits of each token that has subscriptions.
    by_token: WeakCache<TokenDigest, Semaphore>,
}

impl FeedServer {
    pub(crate) fn new(source: Arc<dyn FeedSource>, limits: &Limits) -> Self {
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Self {
            source,
            hub: Arc::default(),
            by_token: WeakCache::default(),
            authenticated: permits(limits.max_subscriptions),
            unauthenticated: permits(limits.max_subscriptions.min(limits.max_waiting_queries)),
        }
    }

    /// Passes each change on to the sessions. Never returns.
    pub(crate) async fn run(&self, api: &Api) {
        loop {
            self.hub.changed().await;
            self.publish(api).await;
        }
    }

    async fn publish(&self, api: &Api) {
        self.hub
            .publish(|read| self.source.read_consistent(api, read))
            .await;
    }
}

/// Upgrades the connection to a feed. The request needs no valid token, because each subscription is
/// authorized by itself.
pub(crate) async fn upgrade(
    api: Api,
    bearer: Bearer,
    headers: HeaderMap,
    slot: Option<Extension<ConnectionSlot>>,
    on_upgrade: Option<Extension<OnUpgrade>>,
) -> Reply {
    let upgrade_headers = [(CONNECTION, "upgrade"), (UPGRADE, PROTOCOL)];
    let is_offered = headers.get(UPGRADE).is_some_and(|name| name == PROTOCOL);
    let (Some(Extension(on_upgrade)), Some(Extension(slot)), true) = (on_upgrade, slot, is_offered)
    else {
        let message = format!("this route needs an upgrade to {PROTOCOL}");
        return Ok((StatusCode::UPGRADE_REQUIRED, upgrade_headers, message).into_response());
    };
    api.lifecycle.clone().spawn(async move {
        if let Ok(io) = on_upgrade.await {
            let error = Session::serve(&api, bearer.client_secret, slot, TokioIo::new(io)).await;
            tracing::debug!(%error, "a feed has ended");
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, upgrade_headers).into_response())
}
