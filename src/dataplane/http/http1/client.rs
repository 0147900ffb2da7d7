//! The client's side of an HTTP/1.1 connection, and the list in which idle connections wait.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    MAX_BUFFER_BYTES,
    client_io::{ClientIo, Spellings},
    early_response::ReadAfterWriteError,
    keep_alive::reuse_period,
    trailers::{TrailerSlot, TrailerWriter},
};
use crate::{
    dataplane::http::{
        MAX_HEADER_FIELDS, body::Body, expect::hold_body, retry::AttemptError, transport::Transport,
    },
    runtime::{
        error::{Error, ErrorKind, Result},
        lifecycle::Lifecycle,
    },
};

/// The most idle connections that one list keeps.
const MAX_IDLE_CONNECTIONS: usize = 256;

/// A connection that can send one request at a time.
pub(crate) struct Connection {
    sender: http1::SendRequest<Body>,
    opened_at: Instant,
    trailer_slot: Arc<TrailerSlot>,
    spellings: Arc<Mutex<Spellings>>,
    /// When the connection stops taking requests, if the server has announced an idle timeout. The
    /// time counts from the head of the last response, because the server's own timer may start
    /// long before a slow client has read the body.
    reusable_until: Option<Instant>,
    /// The list to which the connection returns after a request.
    home: Weak<IdleConnections>,
}

/// The idle connections to one endpoint.
pub(crate) struct IdleConnections {
    /// Each connection with the time of its last use. The most recently used is last.
    list: Mutex<Vec<(Connection, Instant)>>,
    idle_timeout: Duration,
    /// Notified whenever a connection joins the list.
    returned: Arc<Notify>,
}

impl Connection {
    /// Starts HTTP/1.1 on `io`.
    pub(crate) async fn open(
        io: Box<dyn Transport>,
        home: &Arc<IdleConnections>,
        lifecycle: &Lifecycle,
    ) -> Result<Self> {
        let trailer_slot = Arc::new(TrailerSlot::default());
        let spellings = Arc::new(Mutex::default());
        let io = ClientIo::new(ReadAfterWriteError::new(io), spellings.clone());
        let io = TrailerWriter::new(io, trailer_slot.clone());
        // HTTP asks a proxy to repair the two faults in a response that are allowed here.
        let (sender, connection) = http1::Builder::new()
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADER_FIELDS)
            .max_buf_size(MAX_BUFFER_BYTES)
            .writev(true)
            .handshake(TokioIo::new(io))
            .await
            .map_err(|error| Error::from_source(ErrorKind::Unavailable, error))?;
        lifecycle.spawn(async move { _ = connection.with_upgrades().await });
        Ok(Self {
            sender,
            opened_at: Instant::now(),
            trailer_slot,
            spellings,
            reusable_until: None,
            home: Arc::downgrade(home),
        })
    }

    /// Sends `request`. After a response, the connection returns to its list as soon as it can take
    /// another request. `is_reused` says whether the connection came from that list.
    pub(crate) fn send(
        mut self,
        mut request: Request<Body>,
        is_reused: bool,
    ) -> impl Future<Output = Result<Response<Body>, AttemptError>> {
        let continue_signal = hold_body(&mut request);
        if let Some(signal) = continue_signal.clone() {
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    signal.release();
                }
            });
        }
        self.trailer_slot.divert(request.body_mut());
        let spelling = request.extensions_mut().remove();
        self.spellings.lock().begin_request(spelling);
        self.sender.try_send_request(request).map(move |outcome| {
            let mut response =
                outcome.map_err(|error| AttemptError::from_http1(&error, is_reused))?;
            if let Some(signal) = continue_signal {
                signal.on_response(response.status());
            }
            if let Some(spelling) = self.spellings.lock().take_response() {
                response.extensions_mut().insert(spelling);
            }
            self.reusable_until =
                reuse_period(response.headers()).map(|period| Instant::now() + period);
            self.put_back_when_ready();
            Ok(response.map(Body::wrap))
        })
    }

    /// Returns whether a request that is sent now reaches the server before the server closes the
    /// connection.
    fn is_reusable(&self) -> bool {
        self.sender.is_ready()
            && self
                .reusable_until
                .is_none_or(|until| Instant::now() < until)
    }

    fn put_back_when_ready(mut self) {
        if self.sender.is_ready() {
            return self.put_back();
        }
        // The connection is ready again once the request and response bodies have both ended. This
        // task also ends if the connection closes.
        tokio::spawn(async move { _ = self.sender.ready().await.map(|()| self.put_back()) });
    }

    fn put_back(self) {
        let Some(home) = self.home.upgrade() else {
            return;
        };
        let mut list = home.list.lock();
        let now = Instant::now();
        let expired = list.partition_point(|(_, last_used)| now - *last_used >= home.idle_timeout);
        list.drain(..expired);
        if list.len() < MAX_IDLE_CONNECTIONS {
            list.push((self, now));
        }
        drop(list);
        home.returned.notify_waiters();
    }
}

impl IdleConnections {
    pub(crate) fn new(idle_timeout: Duration, returned: Arc<Notify>) -> Arc<Self> {
        Arc::new(Self {
            list: Mutex::default(),
            idle_timeout,
            returned,
        })
    }

    /// Takes the most recently used connection that can send a request now.
    pub(crate) fn take(&self) -> Option<Connection> {
        let mut list = self.list.lock();
        std::iter::from_fn(|| list.pop())
            .map(|(connection, _)| connection)
            .find(Connection::is_reusable)
    }

    /// Closes the connections that have been idle for too long, and those whose time of opening
    /// `is_fresh` rejects.
    pub(crate) fn close_stale(&self, is_fresh: impl Fn(Instant) -> bool) {
        self.list.lock().retain(|(connection, last_used)| {
            !connection.sender.is_closed()
                && last_used.elapsed() < self.idle_timeout
                && is_fresh(connection.opened_at)
        });
    }

    pub(crate) fn close_all(&self) {
        self.list.lock().clear();
    }
}
