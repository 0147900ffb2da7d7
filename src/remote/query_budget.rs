//! Keeps the watches of one process from using up the connections of a Consul agent.
//!
//! Over HTTP/1.1, every blocking query occupies a connection, and an agent accepts only 200 from each
//! client address. So only a few watches get a *slot*, in which they may block. The others poll, one
//! at a time, over a shared connection. Over HTTP/2, the limit is that of a connection's streams.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{client::Client, request::ApiRequest};
use crate::consul_api::headers::INDEX_HEADER;

/// Enough for a sidecar's intentions, its peers' roots and one upstream.
const HTTP1_SLOTS: usize = 3;
/// Consul allows 250 streams on a connection. The rest are left for polls and writes.
const HTTP2_SLOTS: usize = 200;
/// How often data that controls access is polled. Withdrawn access must take effect within 1 s.
const ACCESS_POLL_INTERVAL: Duration = Duration::from_millis(400);
/// How often any other data is polled.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The pause before each such poll, so that thousands of watches cannot keep the agent busy.
const POLL_SPACING: Duration = Duration::from_millis(5);

/// The slots and the polling connections of one `Remote`.
pub(super) struct QueryBudget {
    slots: Arc<Semaphore>,
    /// Whether each request needs a connection of its own, of which the server has few.
    has_few_connections: bool,
    /// Held during a request that does not block. Data that controls access has its own lane, so that
    /// it never waits behind other polls.
    access_lane: Mutex<()>,
    ordinary_lane: Mutex<()>,
    /// When the index of the config entries was last requested, and the result.
    config_index: Mutex<(Instant, Option<String>)>,
}

impl QueryBudget {
    /// Returns the budget for a meshpact server, at which every watch may block.
    pub(super) fn unlimited() -> Self {
        Self::new(Semaphore::MAX_PERMITS, false)
    }

    pub(super) fn for_consul(speaks_http2: bool) -> Self {
        let slots = if speaks_http2 {
            HTTP2_SLOTS
        } else {
            HTTP1_SLOTS
        };
        Self::new(slots, !speaks_http2)
    }

    fn new(slots: usize, has_few_connections: bool) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(slots)),
            has_few_connections,
            access_lane: Mutex::default(),
            ordinary_lane: Mutex::default(),
            config_index: Mutex::new((Instant::now(), None)),
        }
    }

    /// Returns a slot in which `request` may block for `wait`, if one is free and worth using. An agent
    /// answers its own routes from memory, and one poll serves all kinds of config entry.
    pub(super) fn try_slot(
        &self,
        request: &ApiRequest,
        wait: Duration,
    ) -> Option<OwnedSemaphorePermit> {
        let is_cheap_to_poll =
            request.is_under("/v1/agent/") || reads_config(request) || wait <= POLL_INTERVAL;
        if self.has_few_connections && is_cheap_to_poll {
            return None;
        }
        self.slots.clone().try_acquire_owned().ok()
    }

    /// Runs `send`, which sends `request` without blocking, once the request's lane is free.
    pub(super) async fn in_lane<T>(
        &self,
        request: &ApiRequest,
        send: impl Future<Output = T>,
    ) -> T {
        let _lane = match request.controls_access {
            _ if !self.has_few_connections => None,
            // Consul can take seconds to refuse this list, and other requests must not wait for that.
            _ if request.is_under("/v1/peerings") => None,
            // Any defaults can gain an Envoy extension that denies every caller.
            _ if reads_config(request) => Some(self.access_lane.lock().await),
            true => Some(self.access_lane.lock().await),
            false => Some(self.ordinary_lane.lock().await),
        };
        send.await
    }

    /// Waits until it is time to poll `request`, whose last response had the index or hash `cursor`, and
    /// then runs `send`. The wait is never longer than `limit`.
    pub(super) async fn poll<T>(
        &self,
        client: &Client,
        request: &ApiRequest,
        cursor: &str,
        limit: Duration,
        send: impl Future<Output = T>,
    ) -> T {
        if reads_config(request) {
            let deadline = Instant::now() + limit;
            while self.next_config_index(client).await.as_deref() == Some(cursor)
                && Instant::now() < deadline
            {}
        } else if request.controls_access {
            tokio::time::sleep(ACCESS_POLL_INTERVAL).await;
        } else {
            tokio::time::sleep(POLL_INTERVAL).await;
            let _lane = self.ordinary_lane.lock().await;
            tokio::time::sleep(POLL_SPACING).await;
            return send.await;
        }
        self.in_lane(request, send).await
    }

    /// Waits for the next poll of the config entries' index, and returns the index, or `None` if the
    /// poll failed. Consul has one index for all kinds of entry, so it is enough to ask for a small kind
    /// that every token may read. A blocking query would wake only if that kind changed.
    async fn next_config_index(&self, client: &Client) -> Option<String> {
        let (last_polled, _) = *self.config_index.lock().await;
        tokio::time::sleep_until(last_polled + ACCESS_POLL_INTERVAL).await;
        let mut latest = self.config_index.lock().await;
        // Another watch may have polled in the meantime.
        if latest.0 == last_polled {
            let request = ApiRequest::get("/v1/config/proxy-defaults").for_access_control();
            let response = self.in_lane(&request, client.send(&request)).await.ok();
            let response = response.filter(|it| it.status.is_success() && !it.is_stale());
            let index = response.and_then(|it| Some(it.header(INDEX_HEADER)?.to_owned()));
            *latest = (Instant::now(), index);
        }
        latest.1.clone()
    }
}

fn reads_config(request: &ApiRequest) -> bool {
    request.is_under("/v1/config/")
}
