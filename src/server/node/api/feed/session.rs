//! Serves one client's connection to the feed.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use super::{
    content::{Content, Viewer},
    delta::{Held, View},
    hub::{Follower, Mailbox},
    subscribe::{self, Channels, Reserved, Served},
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
/// How much time each connected client adds to the period over which they all reconnect.
const RECONNECT_TIME_PER_CLIENT: Duration = Duration::from_micros(500);

/// The state of one connection.
pub(super) struct Session<'a> {
    api: &'a Api,
    /// The token of the subscriptions that name none.
    token: Option<Secret>,
    allowance: Arc<Semaphore>,
    /// The number of permits in `slots` together.
    permits_held: usize,
    mailbox: Arc<Mailbox>,
    slots: HashMap<SubscriptionId, Slot>,
    /// The subscriptions of a request whose last message has not arrived yet.
    incomplete: Vec<Reserved>,
    /// The events that did not come from a channel, and have not been sent yet.
    failures: Vec<(SubscriptionId, Event)>,
    acknowledged: u64,
    /// Whether an update is due even if it has no events.
    must_send: bool,
    /// The earliest time at which a token of a subscription may expire.
    next_expiry: Option<SystemTime>,
}

/// A subscription that the client has asked for.
struct Slot {
    permit: Arc<OwnedSemaphorePermit>,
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
            let is_authenticated = permissions.is_some_and(|viewer| {
                viewer.authorizer.acls_disabled() || (has_token && !viewer.authorizer.denies_all())
            });
            let allowance = if is_authenticated {
                slot.mark_authenticated();
                &feed.authenticated
            } else {
                &feed.unauthenticated
            };
            Self::new(api, token, allowance).run(io).await
        };
        tokio::select! {
            biased;
            error = feed.source.interrupted() => error,
            () = api.lifecycle.reached(Phase::Draining) => error!(Unavailable, "this node is stopping"),
            () = slot.evicted() => error!(Unavailable, "the port is nearly full"),
            Err(error) = serving => error,
        }
    }

    fn new(api: &'a Api, token: Option<Secret>, allowance: &Arc<Semaphore>) -> Self {
        api.feed.hub.sessions.fetch_add(1, SeqCst);
        Self {
            api,
            token,
            allowance: allowance.clone(),
            permits_held: 0,
            mailbox: Arc::default(),
            slots: HashMap::new(),
            incomplete: Vec::new(),
            failures: Vec::new(),
            acknowledged: 0,
            must_send: false,
            next_expiry: None,
        }
    }

    async fn run(mut self, io: impl AsyncRead + AsyncWrite) -> Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(io);
        let mut reader = MessageReader::new(reader, MAX_REQUEST_BYTES);
        // Opening a channel can take long, and must not hold up the updates of other subscriptions.
        let mut serving = FuturesUnordered::new();
        let mut last_heard = Instant::now();
        let mut heartbeat = pin!(sleep_until(last_heard + SERVER_HEARTBEAT_INTERVAL));
        loop {
            tokio::select! {
                request = reader.next(), if serving.len() < MAX_CONCURRENT_REQUESTS => {
                    last_heard = Instant::now();
                    if let Some((id, subscriptions)) = self.receive(request?) {
                        serving.push(subscribe::serve(self.api, self.token.clone(), id, subscriptions));
                    }
                }
                Some(served) = serving.next() => self.install(served?),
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
                Ok(permit) => self.incomplete.push(Reserved {
                    subscribe,
                    _permit: permit,
                }),
                Err(error) => self.failures.push((subscribe.id, Event::failed(&error))),
            }
        }
        let is_complete = !request.more && (request.id > 0 || !self.incomplete.is_empty());
        is_complete.then(|| (request.id, std::mem::take(&mut self.incomplete)))
    }

    /// Makes room for a subscription, within the limits of the client and of the node.
    fn reserve(&mut self, subscribe: &Subscribe) -> Result<Arc<OwnedSemaphorePermit>> {
        let is_new = !self.slots.contains_key(&subscribe.id);
        ensure!(is_new, Invalid, "the subscription's ID is in use");
        let digests = subscribe
            .resume
            .as_ref()
            .map_or(0, |digests| digests.0.len());
        let count = 1 + (subscribe.size() + 8 * digests) / BYTES_PER_PERMIT;
        let limit = self.api.mesh.limits().max_subscriptions;
        let is_within_share = self.permits_held + count <= limit.div_ceil(CLIENT_SHARE);
        let permit = self.allowance.clone().try_acquire_many_owned(count as u32);
        let permit = permit.ok().filter(|_| is_within_share).map(Arc::new);
        let permit =
            permit.ok_or_else(|| error!(Unavailable, "the limit on subscriptions is reached"))?;
        self.permits_held += count;
        self.api.feed.hub.subscriptions.fetch_add(1, SeqCst);
        let slot = Slot {
            permit: permit.clone(),
            subscription: None,
        };
        self.slots.insert(subscribe.id, slot);
        Ok(permit)
    }

    fn remove(&mut self, id: SubscriptionId) {
        if let Some(slot) = self.slots.remove(&id) {
            self.permits_held -= slot.permit.num_permits();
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
        self.acknowledged = self.acknowledged.max(served.request);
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
        let mut events = Vec::new();
        for (id, view) in changed {
            match view.and_then(|view| self.advance(id, view)) {
                Ok(changes) => events.extend(changes.into_iter().map(|event| (id, event))),
                Err(error) => self.fail(id, &error),
            }
        }
        events.append(&mut self.failures);
        if !std::mem::take(&mut self.must_send) && events.is_empty() {
            return Ok(false);
        }
        let clients = u32::try_from(hub.sessions.load(SeqCst)).unwrap_or(u32::MAX);
        let mut update = Update {
            index,
            acknowledged: self.acknowledged,
            stale_for: self.api.role.stale_for().map(|age| age.as_millis() as u64),
            reconnect_within: (RECONNECT_TIME_PER_CLIENT * clients).as_millis() as u64,
            ..Update::default()
        };
        let mut events = events.into_iter().peekable();
        loop {
            let mut size = 0;
            while let Some((id, event)) = events.next_if(|_| size < SPLIT_AT_BYTES) {
                size += event.size();
                update.events.push((id, event));
            }
            update.more = events.peek().is_some();
            let writing = framing::write(writer, &update);
            clock::with_timeout(CLIENT_TIMEOUT, "sending an update", writing).await?;
            if !update.more {
                return Ok(true);
            }
            update.events.clear();
        }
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
