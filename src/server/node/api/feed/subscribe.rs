//! Serves one request of a client: finds or opens the channels of its subscriptions.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    OpenRequest,
    content::{Content, Viewer},
    hub::{Channel, Origin, TokenDigest},
};
use crate::{
    feed::{message::Subscribe, topic::Topic},
    model::Partition,
    runtime::{
        clock,
        error::{Result, ensure, error},
        secret::Secret,
    },
    server::node::api::Api,
};

/// How long a part may take to open a watch.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

/// A subscription that has been received.
pub(super) struct Reserved {
    pub(super) subscribe: Subscribe,
    /// Counts the subscription against the limit, even if the client has since cancelled it.
    pub(super) _permits: Arc<Permits>,
}

/// A subscription's part of the limits.
pub(super) struct Permits {
    pub(super) of_node: OwnedSemaphorePermit,
    pub(super) _of_token: Option<OwnedSemaphorePermit>,
}

/// The result of one request.
pub(super) struct Served {
    pub(super) request: u64,
    pub(super) subscriptions: Vec<(Subscribe, Result<Channels>)>,
}

/// The channels that one subscription follows.
pub(super) struct Channels {
    pub(super) topic: Topic,
    pub(super) content: Arc<Channel<Content>>,
    /// This is `None` for a public topic.
    pub(super) viewer: Option<Arc<Channel<Viewer>>>,
}

/// A subscription whose topic has been parsed.
struct Wanted {
    topic: Topic,
    token: Option<Secret>,
    /// The key of its viewer's channel, or `None` for a public topic.
    viewer: Option<(Partition, TokenDigest)>,
}

/// Catches up with the cluster, and opens the channels of `reserved`. `token` is the connection's.
/// Fails only if the session has to end.
pub(super) async fn serve(
    api: &Api,
    token: Option<Secret>,
    request: u64,
    reserved: Vec<Reserved>,
) -> Result<Served> {
    let feed = &api.feed;
    let is_current = feed.source.catch_up().await?;
    let parse = |Reserved { subscribe, .. }: &Reserved| {
        // An agent that is cut off may hold older data than the client. Withdrawn access must not come
        // back that way.
        ensure!(
            is_current || subscribe.resume.is_none(),
            Unavailable,
            "no server answers"
        );
        Wanted::parse(api, subscribe, token.as_ref())
    };
    let wanted: Vec<_> = reserved.iter().map(parse).collect();

    let tokens = wanted.iter().flatten();
    let tokens = tokens.filter_map(|wanted| Some((wanted.viewer.as_ref()?, wanted.token.as_ref())));
    let opening = HashMap::<_, _>::from_iter(tokens)
        .into_iter()
        .map(|(key, token)| async move { (key.clone(), viewer(api, token, &key.0).await) });
    let viewers = HashMap::from_iter(join_all(Vec::from_iter(opening)).await);
    feed.publish(api).await;

    let opening = wanted.into_iter().map(|wanted| open(api, wanted, &viewers));
    let channels = join_all(Vec::from_iter(opening)).await;
    feed.publish(api).await;
    let subscriptions = reserved.into_iter().map(|reserved| reserved.subscribe);
    Ok(Served {
        request,
        subscriptions: subscriptions.zip(channels).collect(),
    })
}

impl Wanted {
    fn parse(api: &Api, subscribe: &Subscribe, default_token: Option<&Secret>) -> Result<Self> {
        let topic: Topic = serde_json::from_str(subscribe.topic.get())
            .map_err(|_| error!(Invalid, "this release does not know the topic"))?;
        let partition = topic.partition().unwrap_or(api.partition()).clone();
        let token = subscribe.token.as_ref().or(default_token);
        let token = token.filter(|_| !topic.is_public()).cloned();
        Ok(Self {
            viewer: (!topic.is_public()).then(|| (partition, digest(token.as_ref()))),
            topic,
            token,
        })
    }
}

/// Returns the channel of what `token` may see of `partition`.
pub(super) async fn viewer(
    api: &Api,
    token: Option<&Secret>,
    partition: &Partition,
) -> Result<Arc<Channel<Viewer>>> {
    let feed = &api.feed;
    let key = (partition.clone(), digest(token));
    if let Some(channel) = feed.hub.viewers.get(&key) {
        return Ok(channel);
    }
    let opening = feed.source.viewer(api, token, partition);
    let watch = clock::with_timeout(OPEN_TIMEOUT, "resolving the token", opening).await?;
    let origin = Origin::new(watch, |viewer| Result::clone(viewer));
    Ok(feed
        .hub
        .viewers
        .get_or_create(key, || feed.hub.channel(origin)))
}

async fn open(
    api: &Api,
    wanted: Result<Wanted>,
    viewers: &HashMap<(Partition, TokenDigest), Result<Arc<Channel<Viewer>>>>,
) -> Result<Channels> {
    let feed = &api.feed;
    let Wanted {
        topic,
        token,
        viewer,
    } = wanted?;
    let viewer = viewer
        .and_then(|key| viewers.get(&key).cloned())
        .transpose()?;
    let permissions = viewer
        .as_ref()
        .map(|viewer| viewer.published())
        .transpose()?;
    if let Some(permissions) = &permissions {
        feed.source.authorize(&topic, permissions)?;
    }
    let shared = feed.source.channel(api, &topic).await;
    let key = (
        shared.topic,
        digest(token.as_ref().filter(|_| shared.is_per_token)),
    );
    let content = match feed.hub.topics.get(&key) {
        Some(channel) => channel,
        None => {
            let opening = feed.source.open(OpenRequest {
                api,
                topic: &topic,
                token: token.as_ref(),
                viewer: permissions.as_deref(),
            });
            let origin = clock::with_timeout(OPEN_TIMEOUT, "opening the watch", opening).await?;
            feed.hub
                .topics
                .get_or_create(key, || feed.hub.channel(origin))
        }
    };
    Ok(Channels {
        topic,
        content,
        viewer,
    })
}

pub(super) fn digest(token: Option<&Secret>) -> TokenDigest {
    token.map(|token| token.digest().expose().to_owned())
}
