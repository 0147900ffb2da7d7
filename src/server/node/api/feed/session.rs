//! Serves one client's connection to the feed.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    content::{Content, Viewer},
    delta::{Held, View},
    hub::{Follower, Mailbox},
    subscribe::{self, Channels, Permits, Reserved, Served},
};
use crate::{
    feed::{
        CLIENT_TIMEOUT, SERVER_HEARTBEAT_INTERVAL,
        framing::{self, MAX_REQUEST_BYTES, MessageReader, SPLIT_AT_BYTES},
        message::{Event, Request, Subscribe, SubscriptionId, Update},
        topic::Topic,
    },
    runtime::{
        clock,
        error::{Error, Result, ensure, error},
        lifecycle::Phase,
        secret::Secret,
    },
    server::node::{api::Api, connection_limiter::ConnectionSlot},
};

/// How many of a client's requests are served at once. Further requests wait in the socket.
const MAX_CONCURRENT_REQUESTS: usize = 64;
/// A subscription counts once more against the limit for every this many bytes that it takes.
const BYTES_PER_PERMIT: usize = 2048;
/// One client can use at most this fraction of the node's subscriptions.
const CLIENT_SHARE: usize = 2;
/// One token can use at most this fraction, over all connections. It is smaller than a client's share,
/// so that one of an agent's clients cannot use up the agent's share at a server.
const TOKEN_SHARE: usize = 4;
/// The most bytes in a subscription's topic and token. An agent must be able to pass them on.
const MAX_SUBSCRIPTION_BYTES: usize = 8 << 10;
/// How long a session may work out events before it lets other tasks run.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// How much time each connected client adds to the period over which they all reconnect.
const RECONNECT_TIME_PER_CLIENT: Duration = Duration::from_micros(500);

/// The state of one connection.
pub(super) struct Session<'a> {
    api: &'a Api,
    /// The token of the subscriptions that name none.
    token: Option<Secret>,
    allowance: Arc<Semaphore>,
    /// Whether the cluster has ACLs, without which tokens say nothing about a client.
    has_acls: bool,
    /// The number of permits in `slots` together.
    permits_held: usize,
    mailbox: Arc<Mailbox>,
    slots: HashMap<SubscriptionId, Slot>,
    /// The subscriptions of a request whose last message has not arrived yet.
    incomplete: Vec<Reserved>,
    /// The events that did not come from a channel, and have not been sent yet.
    failures: Vec<(SubscriptionId, Event)>,
    /// The highest ID of a request that has been served.
    last_served: u64,
    /// The requests that resume subscriptions, and are still being served. No later request is
    /// acknowledged before them, because the client would take its old items for current ones.
    resuming: BTreeSet<u64>,
    /// Whether an update is due even if it has no events.
    must_send: bool,
    /// The earliest time at which a token of a subscription may expire.
    next_expiry: Option<SystemTime>,
}

/// A subscription that the client has asked for.
struct Slot {
    permits: Arc<Permits>,
    /// This is `None` while the subscription's channels are being opened.
    subscription: Option<Subscription>,
}

struct Subscription {
    topic: Topic,
    content: Follower<Content>,
    viewer: Option<Follower<Viewer>>,
    held: Held,
}

impl<'a> Session<'a> {
    /// Serves the client until either end closes the connection, and returns why that happened.
    pub(super) async fn serve(
        api: &'a Api,
        sent_token: Option<Secret>,
        slot: ConnectionSlot,
        io: impl AsyncRead + AsyncWrite,
    ) -> Error {
        let feed = &api.feed;
        let serving = async {
            let has_token = sent_token.is_some();
            let token = sent_token.or_else(|| feed.source.default_token());
            // Holding the channel lets the subscriptions that follow share it.
            let viewer = subscribe::viewer(api, token.as_ref(), api.partition()).await;
            feed.publish(api).await;
            let viewer = viewer.ok().filter(|viewer| viewer.published().is_ok());
            let permissions = viewer.as_ref().and_then(|viewer| viewer.published().ok());
            let authorizer = permissions.as_ref().map(|viewer| &viewer.authorizer);
            let has_acls = !authorizer.is_some_and(|it| it.acls_disabled());
            let is_authenticated =
                !has_acls || (has_token && authorizer.is_some_and(|it| !it.denies_all()));
            let allowance = if is_authenticated {
                slot.mark_authenticated();
                &feed.authenticated
            } else {
                &feed.unauthenticated
            };
            Self::new(api, token, allowance, has_acls).run(io).await
        };
        tokio::select! {
            biased;
            error = feed.source.interrupted() => error,
            () = api.lifecycle.reached(Phase::Draining) => error!(Unavailable, "this node is stopping"),
            () = slot.evicted() => error!(Unavailable, "the port is nearly full"),
            Err(error) = serving => error,
        }
    }

    fn new(
        api: &'a Api,
        token: Option<Secret>,
        allowance: &Arc<Semaphore>,
        has_acls: bool,
    ) -> Self {
        api.feed.hub.sessions.fetch_add(1, SeqCst);
        Self {
            api,
            token,
            allowance: allowance.clone(),
            has_acls,
            permits_held: 0,
            mailbox: Arc::default(),
            slots: HashMap::new(),
            incomplete: Vec::new(),
            failures: Vec::new(),
            last_served: 0,
            resuming: BTreeSet::new(),
            must_send: false,
            next_expiry: None,
        }
    }

    async fn run(mut self, io: impl AsyncRead + AsyncWrite) -> Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(io);
        let mut reader = MessageReader::new(reader, MAX_REQUEST_BYTES);
        // Opening a channel can take long, and must not hold up the updates of other subscriptions. It
        // also takes locks that all sessions share, so it must go on while this client is slow to read.
        let mut serving = JoinSet::new();
        let mut last_heard = Instant::now();
        let mut heartbeat = pin!(sleep_until(last_heard + SERVER_HEARTBEAT_INTERVAL));
        loop {
            tokio::select! {
                request = reader.next(), if serving.len() < MAX_CONCURRENT_REQUESTS => {
                    last_heard = Instant::now();
                    if let Some((id, subscriptions)) = self.receive(request?) {
                        let api = self.api.clone();
                        let token = self.token.clone();
                        serving.spawn(async move { subscribe::serve(&api, token, id, subscriptions).await });
                    }
                }
                Some(served) = serving.join_next() => {
                    self.install(served.map_err(|cause| error!(Internal, "{cause}"))??);
                }
                () = self.mailbox.woken() => {}
                () = &mut heartbeat => self.must_send = true,
            }
            ensure!(
                last_heard.elapsed() < CLIENT_TIMEOUT,
                TimedOut,
                "the client is silent"
            );
            if self.send_update(&mut writer).await? {
                heartbeat
                    .as_mut()
                    .reset(Instant::now() + SERVER_HEARTBEAT_INTERVAL);
            }
        }
    }

    /// Handles one message. If it completes a request, returns the request's ID and subscriptions.
    fn receive(&mut self, request: Request) -> Option<(u64, Vec<Reserved>)> {
        for id in request.unsubscribe {
            self.remove(id);
        }
        for subscribe in request.subscribe {
            match self.reserve(&subscribe) {
                Ok(permits) => self.incomplete.push(Reserved {
                    subscribe,
                    _permits: permits,
                }),
                Err(error) => self.failures.push((subscribe.id, Event::failed(&error))),
            }
        }
        let is_complete = !request.more && (request.id > 0 || !self.incomplete.is_empty());
        if is_complete
            && self
                .incomplete
                .iter()
                .any(|it| it.subscribe.resume.is_some())
        {
            self.resuming.insert(request.id);
        }
        is_complete.then(|| (request.id, std::mem::take(&mut self.incomplete)))
    }

    /// Makes room for a subscription, within the limits of the client, the token and the node.
    fn reserve(&mut self, subscribe: &Subscribe) -> Result<Arc<Permits>> {
        let is_new = !self.slots.contains_key(&subscribe.id);
        ensure!(is_new, Invalid, "the subscription's ID is in use");
        ensure!(
            subscribe.size() <= MAX_SUBSCRIPTION_BYTES,
            TooLarge,
            "the subscription's topic and token are over 8 KiB"
        );
        let digests = subscribe
            .resume
            .as_ref()
            .map_or(0, |digests| digests.0.len());
        let count = 1 + (subscribe.size() + 8 * digests) / BYTES_PER_PERMIT;
        let limit = self.api.mesh.limits().max_subscriptions;
        let acquire = |from: Arc<Semaphore>| from.try_acquire_many_owned(count as u32);
        let of_token = self.has_acls.then(|| {
            let token = subscribe::digest(subscribe.token.as_ref().or(self.token.as_ref()));
            let share = limit.div_ceil(TOKEN_SHARE).min(Semaphore::MAX_PERMITS);
            let by_token = &self.api.feed.by_token;
            acquire(by_token.get_or_create(token, || Arc::new(Semaphore::new(share))))
        });
        let is_within_share = self.permits_held + count <= limit.div_ceil(CLIENT_SHARE);
        let (true, Ok(of_node), Ok(_of_token)) = (
            is_within_share,
            acquire(self.allowance.clone()),
            of_token.transpose(),
        ) else {
            return Err(error!(Unavailable, "the limit on subscriptions is reached"));
        };
        let permits = Arc::new(Permits { of_node, _of_token });
        self.permits_held += count;
        self.api.feed.hub.subscriptions.fetch_add(1, SeqCst);
        let slot = Slot {
            permits: permits.clone(),
            subscription: None,
        };
        self.slots.insert(subscribe.id, slot);
        Ok(permits)
    }

    fn remove(&mut self, id: SubscriptionId) {
        if let Some(slot) = self.slots.remove(&id) {
            self.permits_held -= slot.permits.of_node.num_permits();
            self.api.feed.hub.subscriptions.fetch_sub(1, SeqCst);
        }
    }

    fn fail(&mut self, id: SubscriptionId, error: &Error) {
        self.remove(id);
        self.failures.push((id, Event::failed(error)));
    }

    /// Starts the subscriptions of one request together.
    fn install(&mut self, served: Served) {
        for (subscribe, channels) in served.subscriptions {
            let id = subscribe.id;
            let slot = self.slots.get_mut(&id);
            // The client may have unsubscribed meanwhile.
            let Some(slot) = slot.filter(|slot| slot.subscription.is_none()) else {
                continue;
            };
            match channels {
                Ok(Channels {
                    topic,
                    content,
                    viewer,
                }) => {
                    slot.subscription = Some(Subscription {
                        topic,
                        content: content.follow(&self.mailbox, id),
                        viewer: viewer.map(|viewer| viewer.follow(&self.mailbox, id)),
                        held: Held::Initial(subscribe.resume),
                    });
                    self.mailbox.post(id);
                }
                Err(error) => self.fail(id, &error),
            }
        }
        self.last_served = self.last_served.max(served.request);
        self.resuming.remove(&served.request);
        self.must_send = true;
    }

    /// Sends everything that has changed as one update. Returns whether there was anything to send.
    async fn send_update(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> Result<bool> {
        if self
            .next_expiry
            .take_if(|expiry| *expiry <= clock::now())
            .is_some()
        {
            for id in self.slots.keys() {
                self.mailbox.post(*id);
            }
        }
        let hub = &self.api.feed.hub;
        let (index, changed) = hub.collect(&self.mailbox, |id| {
            Some((id, self.slots.get(&id)?.subscription.as_ref()?.view()))
        });
        let clients = u32::try_from(hub.sessions.load(SeqCst)).unwrap_or(u32::MAX);
        let before_resuming = self.resuming.first().map(|id| id.saturating_sub(1));
        let mut outgoing = OutgoingUpdate {
            writer,
            message: Update {
                index,
                acknowledged: self.last_served.min(before_resuming.unwrap_or(u64::MAX)),
                stale_for: self.api.role.stale_for().map(|age| age.as_millis() as u64),
                reconnect_within: (RECONNECT_TIME_PER_CLIENT * clients).as_millis() as u64,
                ..Update::default()
            },
            bytes: 0,
        };
        let mut slice_started = std::time::Instant::now();
        for (id, view) in changed {
            match view.and_then(|view| self.advance(id, view)) {
                Ok(events) => outgoing.add(events.into_iter().map(|it| (id, it))).await?,
                Err(error) => self.fail(id, &error),
            }
            if slice_started.elapsed() > TIME_SLICE {
                tokio::task::yield_now().await;
                slice_started = std::time::Instant::now();
            }
        }
        outgoing.add(std::mem::take(&mut self.failures)).await?;
        if !std::mem::take(&mut self.must_send) && outgoing.message.events.is_empty() {
            return Ok(false);
        }
        outgoing.write(false).await.map(|()| true)
    }

    /// Returns the events that bring the subscription `id` to `view`, and notes that they are sent.
    fn advance(&mut self, id: SubscriptionId, view: View) -> Result<Vec<Event>> {
        let slot = self.slots.get_mut(&id);
        let Some(subscription) = slot.and_then(|slot| slot.subscription.as_mut()) else {
            return Ok(Vec::new());
        };
        if let Some(viewer) = &view.viewer {
            viewer.ensure_not_expired()?;
            self.api
                .feed
                .source
                .authorize(&subscription.topic, viewer)?;
            self.next_expiry = self.next_expiry.into_iter().chain(viewer.expires).min();
        }
        let events = view.events_since(&subscription.held)?;
        subscription.held = Held::Sent(view);
        Ok(events)
    }
}

/// An update that is written a message at a time, so that it is never held in memory as a whole.
struct OutgoingUpdate<'w, W> {
    writer: &'w mut W,
    /// The next message. Once an event has been added, it always has one.
    message: Update,
    bytes: usize,
}

impl<W: AsyncWrite + Unpin> OutgoingUpdate<'_, W> {
    async fn add(
        &mut self,
        events: impl IntoIterator<Item = (SubscriptionId, Event)>,
    ) -> Result<()> {
        for (id, event) in events {
            if self.bytes >= SPLIT_AT_BYTES {
                self.write(true).await?;
            }
            self.bytes += event.size();
            self.message.events.push((id, event));
        }
        Ok(())
    }

    async fn write(&mut self, has_more: bool) -> Result<()> {
        self.message.more = has_more;
        let writing = framing::write(self.writer, &self.message);
        clock::with_timeout(CLIENT_TIMEOUT, "sending an update", writing).await?;
        self.message.events.clear();
        self.bytes = 0;
        Ok(())
    }
}

impl Subscription {
    fn view(&self) -> Result<View> {
        Ok(View {
            viewer: self.viewer.as_ref().map(Follower::published).transpose()?,
            content: self.content.published()?,
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let hub = &self.api.feed.hub;
        hub.sessions.fetch_sub(1, SeqCst);
        hub.subscriptions.fetch_sub(self.slots.len(), SeqCst);
    }
}
