//! Keeps the feed's connection open, sends the subscriptions on it, and applies the updates.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Feed, subscriptions::Outcome};
use crate::{
    feed::{
        CLIENT_HEARTBEAT_INTERVAL, PATH, PROTOCOL, SERVER_TIMEOUT,
        framing::{self, MAX_UPDATE_BYTES, MessageReader},
        message::{Event, Request, Update},
        topic::Topic,
    },
    remote::request::ApiRequest,
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ensure},
        log,
        watch::{Batch, LivenessGuard},
    },
};

/// The delays between attempts to connect, and between retries of failed subscriptions. They stay
/// short because proxies meanwhile work from stale data, or reject their callers.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
/// The longest that a server can make its clients wait before they reconnect.
const MAX_RECONNECT_SPREAD: Duration = Duration::from_secs(5);
/// The number of consecutive failures at which a warning is logged. A quick restart of the server
/// causes fewer failures than this.
const FAILURES_BEFORE_WARNING: u32 = 3;
/// While connecting keeps failing, the warning is repeated after this many more failures.
const FAILURES_BETWEEN_WARNINGS: u32 = 64;
/// The limit on the messages of one update together.
const MAX_PENDING_BYTES: usize = 1 << 30;

/// What outlasts a connection.
struct Link {
    backoff: Backoff,
    /// When a server last sent anything.
    last_heard: Option<SystemTime>,
    /// Over how long the last server wants its clients to spread their reconnections.
    spread: Duration,
}

impl Feed {
    /// Holds a connection for as long as there is a subscription. Never returns.
    pub(super) async fn stay_connected(self: Arc<Self>) {
        let _stale_once_stopped = LivenessGuard(self.freshness.clone());
        let mut link = Link {
            backoff: RETRY_BACKOFF,
            last_heard: None,
            spread: Duration::ZERO,
        };
        loop {
            while self.subscriptions.lock().is_empty() {
                self.has_requests.notified().await;
            }
            let Err(mut error) = self.run_connection(&mut link).await else {
                continue;
            };
            // Once the feed has worked, a refused upgrade is more likely a load balancer's error page.
            if link.last_heard.is_some() {
                error = error.with_kind(ErrorKind::Unavailable);
            }
            if self.freshness.stale_since().is_none() {
                let since = link.last_heard.unwrap_or_else(clock::now);
                self.freshness.set_stale_since(Some(since));
            }
            let delay = link.backoff.next_delay() + link.spread.mul_f64(fastrand::f64());
            link.spread = Duration::ZERO;
            if link.backoff.failures() % FAILURES_BETWEEN_WARNINGS == FAILURES_BEFORE_WARNING {
                tracing::warn!(%error, "the feed from the control plane is failing; keeping the last view");
            }
            // Listen before reporting the failure, since a waiter may react to it at once.
            let connect_now = self.connect_now.notified();
            self.status.send_modify(|status| {
                status.failures += 1;
                status.failure = Some(error);
            });
            _ = timeout(delay, connect_now).await;
        }
    }

    /// Runs one connection. Returns `Ok` if the client has closed it because it is idle, or in order to
    /// use another token or server.
    async fn run_connection(&self, link: &mut Link) -> Result<()> {
        let token = self.client.latest_token().await?;
        let request = ApiRequest::get(PATH).timeout(SERVER_TIMEOUT);
        let (io, generation) = self.client.upgrade(&request, PROTOCOL, &token).await?;
        let first_request = self.subscriptions.lock().start_over();
        let (reader, writer) = tokio::io::split(io);
        let outcome = tokio::select! {
            Err(error) = self.receive(reader, first_request, link) => Err(error),
            outcome = self.send(writer) => outcome,
            () = self.client.token_replaced(&token) => Ok(()),
            // Registrations are made with the current server, so the feed must come from it too.
            () = self.client.moved_from(generation) => Ok(()),
        };
        outcome.map_err(|error| {
            self.client.fail_over(generation);
            error.with_kind(ErrorKind::Unavailable).context("the feed")
        })
    }

    /// Sends each change to the subscriptions, and retries those that have failed. Returns `Ok` once
    /// the connection is idle.
    async fn send(&self, mut writer: impl AsyncWrite + Unpin) -> Result<()> {
        let mut backoff = RETRY_BACKOFF;
        let mut retry_at = None;
        let mut heartbeat_at = Instant::now() + CLIENT_HEARTBEAT_INTERVAL;
        loop {
            let requests = self.subscriptions.lock().take_requests()?;
            for request in requests {
                framing::write(&mut writer, &request).await?;
                heartbeat_at = Instant::now() + CLIENT_HEARTBEAT_INTERVAL;
            }
            if retry_at.is_none() && self.subscriptions.lock().has_failed() {
                retry_at = Some(Instant::now() + backoff.next_delay());
            }
            tokio::select! {
                // Let the other watches that are being opened together join the same request.
                () = self.has_requests.notified() => tokio::task::yield_now().await,
                () = sleep_until(retry_at.unwrap_or(heartbeat_at)), if retry_at.is_some() => {
                    retry_at = None;
                    self.subscriptions.lock().retry_all();
                    self.client.reload_token();
                }
                () = sleep_until(heartbeat_at) => {
                    if self.subscriptions.lock().is_empty() {
                        return Ok(());
                    }
                    framing::write(&mut writer, &Request::default()).await?;
                    heartbeat_at = Instant::now() + CLIENT_HEARTBEAT_INTERVAL;
                    backoff.reset();
                }
            }
        }
    }

    /// Applies each update. The subscriptions are current once `first_request` has been served.
    async fn receive(
        &self,
        reader: impl AsyncRead + Unpin,
        first_request: u64,
        link: &mut Link,
    ) -> Result<Infallible> {
        let mut reader = MessageReader::new(reader, MAX_UPDATE_BYTES);
        let mut events = Vec::new();
        let mut pending_bytes = 0;
        loop {
            let buffered_bytes = reader.buffered_bytes();
            let mut update: Update = tokio::select! {
                biased;
                update = reader.next() => update?,
                () = sleep(SERVER_TIMEOUT) => {
                    // One large item on a slow link is not silence.
                    let is_arriving = reader.buffered_bytes() > buffered_bytes;
                    ensure!(is_arriving, TimedOut, "the server has been silent for {SERVER_TIMEOUT:?}");
                    continue;
                }
            };
            pending_bytes += update
                .events
                .iter()
                .map(|(_, event)| Event::size(event))
                .sum::<usize>();
            ensure!(
                pending_bytes <= MAX_PENDING_BYTES,
                TooLarge,
                "an update is over 1 GiB"
            );
            events.append(&mut update.events);
            if update.more {
                continue;
            }
            pending_bytes = 0;
            update.events = std::mem::take(&mut events);
            link.spread = Duration::from_millis(update.reconnect_within).min(MAX_RECONNECT_SPREAD);
            let is_resumed = update.acknowledged >= first_request;
            if is_resumed {
                if link.backoff.failures() >= FAILURES_BEFORE_WARNING {
                    tracing::info!("the feed from the control plane has recovered");
                }
                link.backoff.reset();
                link.last_heard = Some(clock::now());
            }
            self.apply(update, is_resumed);
        }
    }

    fn apply(&self, update: Update, is_resumed: bool) {
        if is_resumed {
            let age = update.stale_for.map(Duration::from_millis);
            let since = age.map(|age| {
                clock::now()
                    .checked_sub(age)
                    .unwrap_or(SystemTime::UNIX_EPOCH)
            });
            self.freshness.set_stale_since(since);
        }
        let outcomes = {
            let mut index = self.index.lock();
            *index = update.index;
            // The batch recomputes the derived watches when it is dropped. That may drop a watch, which
            // locks the subscriptions, so their lock must have been released by then.
            let mut batch = Batch::default();
            let outcomes = self
                .subscriptions
                .lock()
                .apply(update.events, update.index, &mut batch);
            drop(batch);
            outcomes
        };
        outcomes.into_iter().for_each(record);
        if self.subscriptions.lock().has_failed() {
            self.has_requests.notify_one();
        }
        self.status.send_if_modified(|status| {
            let is_news = update.acknowledged > status.acknowledged;
            status.acknowledged = status.acknowledged.max(update.acknowledged);
            status.failure.take().is_some() || is_news
        });
    }
}

/// Marks a subscription as current, stale or refused. This comes after its items have been applied, so
/// that no caller is accepted on the basis of the items from before a refusal.
fn record(outcome: Outcome) {
    let Some(error) = outcome.failure else {
        return outcome.freshness.mark_fresh();
    };
    let is_refused = error.kind() == ErrorKind::Denied;
    if is_refused {
        outcome.freshness.mark_refused();
    } else {
        outcome.freshness.mark_stale();
    }
    if outcome.was_working && outcome.is_own {
        report(&outcome.topic, &error, is_refused);
    }
}

fn report(topic: &Topic, error: &Error, is_refused: bool) {
    if is_refused && topic.controls_access() {
        log::limited!(
            error,
            %error,
            "the token may no longer read {topic}, so callers will be rejected until there is a \
             valid token"
        );
    } else {
        log::limited!(warn, %error, "the watch of {topic} is failing; keeping its last value");
    }
}
