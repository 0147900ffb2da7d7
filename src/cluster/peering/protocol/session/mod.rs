//! The state machine of one peering stream. No I/O.
//!
//! The protocol resembles xDS, and runs in both directions at once. Each side subscribes to a
//! resource type with a `Request`. The other side sends each resource in a `Response` with a nonce,
//! and the subscriber replies with a further `Request` that repeats the nonce as an ACK or a NACK.
//!
//! The driver, in `transport/stream.rs`, passes in received messages, local changes and the current
//! time. The session returns messages to send and resources to store.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;
use tonic::{Code, Status};

use super::{
    outbox::{LazyResource, Outbox},
    report::StatusReport,
    wire::{
        MAX_SEND_BYTES, ResourceId, ResourceType, patch, pb,
        pb::replication_message::Payload as Message,
    },
};
use crate::runtime::error::{Error, Quoted};

/// The default interval between the heartbeats that this side sends.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
/// How long the peer may go without sending a heartbeat before the stream is ended.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the peer has to respond to a [probe](Session::probe).
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stream may stay open after either side has sent `Terminated`.
pub(crate) const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit on queued control messages, which pile up if a peer keeps sending but does not read.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// The protocol state of one stream, in either role.
pub(crate) struct Session {
    /// The peer ID from the token if this side is the dialer, or `None` if it is the acceptor.
    token_peer_id: Option<String>,
    /// The resource types that the peer has subscribed to.
    subscribed: HashSet<ResourceType>,
    /// Whether the peer has said in a subscription that it can apply patches.
    peer_accepts_patches: bool,
    /// Whether the peer has said in a subscription that it supports tunnels.
    peer_supports_tunnels: bool,
    has_subscribed_to_gateways: bool,
    /// Outgoing subscriptions, ACKs, NACKs, heartbeats and `Terminated`. They are sent in order,
    /// and ahead of any resource.
    control_queue: VecDeque<Message>,
    /// The approximate memory that `control_queue` uses.
    backlog_bytes: usize,
    outbox: Outbox,
    /// The nonce of the last `Response` that was sent. Nonces count up from 1.
    last_nonce: u64,
    pending_nonces: PendingNonces,
    heartbeat_interval: Duration,
    next_heartbeat: Instant,
    last_heartbeat_received: Instant,
    /// When to end the stream unless a message has arrived, while a probe is under way.
    probe_deadline: Option<Instant>,
    /// When to stop waiting for the stream to close. It is set once either side has terminated the
    /// peering.
    close_deadline: Option<Instant>,
    pub(crate) report: StatusReport,
}

/// What the driver must do in response to a received message.
pub(crate) enum SessionAction {
    /// Store the resource, and then pass the result to [`Session::reply`].
    Import(Import),
    /// Record the time of the heartbeat in the peering's status.
    RecordHeartbeat,
    /// Record that the peer has deleted the peering.
    Terminate,
}

/// A resource that the peer has sent, with its payload still encoded.
pub(crate) struct Import {
    pub(crate) id: ResourceId,
    pub(crate) payload: Bytes,
    /// If this is set, the payload has yet to be built from the resource's previous one.
    patch: Option<Bytes>,
    nonce: String,
}

impl Import {
    pub(crate) fn is_patch(&self) -> bool {
        self.patch.is_some()
    }
}

/// The latest nonce of each resource that awaits an ACK or a NACK. A reply carries only the nonce,
/// so this map is needed to tell which resource the reply is about.
#[derive(Default)]
struct PendingNonces {
    /// Each resource, and whether it was sent as a patch.
    resource_by_nonce: HashMap<String, (ResourceId, bool)>,
    nonce_by_resource: HashMap<ResourceId, String>,
}

impl Session {
    /// Creates a session for a stream whose `Open` message has been sent or accepted, and queues
    /// this side's subscriptions.
    pub(crate) fn new(
        token_peer_id: Option<String>,
        heartbeat_interval: Duration,
        now: Instant,
    ) -> Self {
        // Only the dialer needs the other side's server addresses.
        let types = [
            ResourceType::Service,
            ResourceType::List,
            ResourceType::Bundle,
        ]
        .into_iter()
        .chain(token_peer_id.is_some().then_some(ResourceType::Addresses));
        let subscribe = |kind| subscribe_message(kind, token_peer_id.as_deref());
        Self {
            control_queue: types.map(subscribe).collect(),
            token_peer_id,
            subscribed: HashSet::new(),
            peer_accepts_patches: false,
            peer_supports_tunnels: false,
            has_subscribed_to_gateways: false,
            backlog_bytes: 0,
            outbox: Outbox::default(),
            last_nonce: 0,
            pending_nonces: PendingNonces::default(),
            heartbeat_interval,
            next_heartbeat: now + heartbeat_interval,
            last_heartbeat_received: now,
            probe_deadline: None,
            close_deadline: None,
            report: StatusReport::default(),
        }
    }

    /// Handles one message from the peer, and returns the action that the driver must take, if any.
    /// If this fails, the driver must end the stream with the returned status.
    pub(crate) fn receive(
        &mut self,
        message: pb::ReplicationMessage,
        now: Instant,
    ) -> Result<Option<SessionAction>, Status> {
        if self.is_terminating() {
            return Ok(None);
        }
        if self.backlog_bytes > MAX_BACKLOG_BYTES {
            return Err(Status::resource_exhausted(
                "the peer keeps sending but does not read our replies",
            ));
        }
        self.probe_deadline = None;
        Ok(match message.payload {
            Some(Message::Request(request)) => {
                self.on_request(request)?;
                None
            }
            Some(Message::Response(response)) => {
                self.on_response(response).map(SessionAction::Import)
            }
            Some(Message::Heartbeat(_)) => {
                self.last_heartbeat_received = now;
                Some(SessionAction::RecordHeartbeat)
            }
            Some(Message::Terminated(_)) => {
                self.begin_termination(now);
                Some(SessionAction::Terminate)
            }
            Some(Message::Open(_)) | None => None,
        })
    }

    /// Returns `import` with its whole payload. `previous` returns the payload that the resource had
    /// before. If a patch does not fit that, asks the peer for the whole resource and returns `None`.
    pub(crate) fn unpatch(
        &mut self,
        import: Import,
        previous: impl FnOnce(&ResourceId) -> Option<Bytes>,
    ) -> Option<Import> {
        let Some(patch) = &import.patch else {
            return Some(import);
        };
        if let Some(payload) = previous(&import.id).and_then(|old| patch::apply(&old, patch)) {
            return Some(Import { payload, ..import });
        }
        self.enqueue(Message::Request(pb::Request {
            response_nonce: import.nonce,
            resource_url: import.id.kind.url().into(),
            error: Some(pb::Rejection {
                code: Code::FailedPrecondition.into(),
                message: "the patch is for another value".into(),
            }),
            ..pb::Request::default()
        }));
        None
    }

    /// Queues an ACK for `import`, or a NACK if `outcome` is an error.
    pub(crate) fn reply(&mut self, import: Import, outcome: Result<(), &Error>) {
        let rejection = outcome.err().map(|error| pb::Rejection {
            code: Code::Internal.into(),
            message: error.to_string(),
        });
        self.enqueue_reply(
            import.id.kind.url().into(),
            import.nonce,
            &import.id.name,
            rejection,
        );
    }

    /// Queues a new value of the resource `id` for the peer.
    pub(crate) fn upsert(&mut self, id: ResourceId, resource: LazyResource) {
        self.outbox.upsert(id, resource);
    }

    /// Stops exporting a service, and clears its problems from `report`. A service is sent as two
    /// resources: `service`, and `sidecar`, whose name ends in `-sidecar-proxy`.
    pub(crate) fn withdraw(&mut self, service: &ResourceId, sidecar: &ResourceId) {
        self.outbox.withdraw(service, sidecar);
        for id in [service, sidecar] {
            self.pending_nonces.remove(id);
            self.report.set(&id.name, None);
        }
    }

    /// Tests whether the peer is still there, and ends the stream unless it responds in time. The
    /// protocol has no ping, so the trust bundle is sent again, which every peer acknowledges.
    pub(crate) fn probe(&mut self, now: Instant) {
        if self.probe_deadline.is_none() {
            self.probe_deadline = Some(now + PROBE_TIMEOUT);
            self.outbox.repeat(ResourceType::Bundle.into());
        }
    }

    /// Queues a `Terminated` message, which tells the peer that the peering has been deleted on
    /// this side.
    pub(crate) fn terminate(&mut self, now: Instant) {
        if !self.is_terminating() {
            self.begin_termination(now);
            self.control_queue
                .push_back(Message::Terminated(pb::Terminated {}));
        }
    }

    /// Returns whether the peer is a meshpact cluster, or `None` until it has subscribed to something.
    pub(crate) fn is_peer_meshpact(&self) -> Option<bool> {
        (!self.subscribed.is_empty()).then_some(self.peer_accepts_patches)
    }

    /// Returns whether the peer supports tunnels, or `None` until it has subscribed to something.
    pub(crate) fn peer_supports_tunnels(&self) -> Option<bool> {
        (!self.subscribed.is_empty()).then_some(self.peer_supports_tunnels)
    }

    /// Asks the peer, once, for the addresses at which its gateways accept tunnels. Does nothing if
    /// the peer does not support tunnels, because such a peer would end the stream.
    pub(crate) fn subscribe_to_gateways(&mut self) {
        if self.peer_supports_tunnels && !self.has_subscribed_to_gateways && !self.is_terminating()
        {
            self.has_subscribed_to_gateways = true;
            let peer_id = self.token_peer_id.as_deref();
            self.enqueue(subscribe_message(ResourceType::Gateways, peer_id));
        }
    }

    /// Returns whether either side has terminated the peering.
    pub(crate) fn is_terminating(&self) -> bool {
        self.close_deadline.is_some()
    }

    /// Returns whether the driver should close the sending half of the stream now. After a
    /// termination the dialer half-closes, and the acceptor then ends the RPC.
    pub(crate) fn should_half_close(&self) -> bool {
        self.token_peer_id.is_some() && self.is_terminating() && self.control_queue.is_empty()
    }

    /// Returns the time at which the driver must next call [`tick`](Self::tick).
    pub(crate) fn deadline(&self) -> Instant {
        let heartbeat = self
            .next_heartbeat
            .min(self.last_heartbeat_received + HEARTBEAT_TIMEOUT);
        let earliest = self
            .probe_deadline
            .map_or(heartbeat, |probe| probe.min(heartbeat));
        self.close_deadline.unwrap_or(earliest)
    }

    /// Queues a heartbeat if one is due. Fails if the peer's heartbeats have stopped, if a probe has
    /// had no response, or if the stream is still open [`TERMINATION_TIMEOUT`] after a termination.
    pub(crate) fn tick(&mut self, now: Instant) -> Result<(), Status> {
        if let Some(deadline) = self.close_deadline {
            return if now < deadline {
                Ok(())
            } else {
                Err(Status::aborted("the peering has ended"))
            };
        }
        if self.probe_deadline.is_some_and(|deadline| now >= deadline) {
            return Err(Status::unavailable(
                "the peer has dialed again, and this stream is silent",
            ));
        }
        // Only heartbeats show that the peer is alive. Other messages could be a backlog from a
        // peer that has since died.
        if now >= self.last_heartbeat_received + HEARTBEAT_TIMEOUT {
            return Err(Status::unknown("no heartbeat for 2 minutes"));
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_interval;
            self.enqueue(Message::Heartbeat(pb::Heartbeat {}));
        }
        Ok(())
    }

    /// Takes the next message to send. Call this only when the transport can accept a message, so
    /// that changes keep coalescing in the outbox until then.
    pub(crate) fn next_message(&mut self) -> Option<Message> {
        if let Some(message) = self.control_queue.pop_front() {
            self.backlog_bytes = self.backlog_bytes.saturating_sub(backlog_size(&message));
            return Some(message);
        }
        while !self.is_terminating() {
            let (id, resource) = self.outbox.next(|kind| self.subscribed.contains(&kind))?;
            if let Some(response) = self.build_response(id, &resource) {
                return Some(response);
            }
        }
        None
    }

    /// Wraps a resource in a `Response` with a new nonce. Returns `None` if the resource is
    /// unchanged since it was last sent, or is too large to send.
    fn build_response(&mut self, id: ResourceId, resource: &LazyResource) -> Option<Message> {
        let encoded = resource.encoded();
        let url = id.kind.url();
        let nonce = format!("{:08x}", self.last_nonce + 1);
        let mut response = pb::Response {
            nonce: nonce.clone(),
            resource_url: url.into(),
            resource_id: id.name.clone(),
            resource: Some(pb::Resource {
                type_url: url.into(),
                value: encoded.bytes.clone(),
            }),
            operation: pb::Operation::Upsert.into(),
            patch: None,
        };
        // An oversized message would make the peer end this stream, and every later stream that
        // sent it again. Report the resource as a problem instead.
        let size = Message::Response(response.clone()).encoded_len();
        let is_oversized = size > MAX_SEND_BYTES;
        let is_patchable = matches!(id.kind, ResourceType::Service | ResourceType::List);
        let previous = self.outbox.last_sent(&id);
        let base = previous.filter(|_| self.peer_accepts_patches && is_patchable);
        // `mark_sent` returns `false` if it was given the same bytes for this resource last time.
        if !self.outbox.mark_sent(&id, &encoded.bytes) {
            return None;
        }
        let problem = if is_oversized {
            Some(format!(
                "not sent, because its {size} bytes are over the limit of 8 MiB a message"
            ))
        } else {
            encoded.problem.clone()
        };
        self.report.set(&id.name, problem);
        self.pending_nonces.remove(&id);
        if is_oversized {
            return None;
        }
        if id.kind == ResourceType::Bundle {
            self.report.roots_acknowledged = false;
        }
        self.last_nonce += 1;
        response.patch = base.and_then(|base| patch::between(&base, &encoded.bytes));
        if let Some(resource) = response
            .resource
            .as_mut()
            .filter(|_| response.patch.is_some())
        {
            resource.value = Bytes::new();
        }
        self.pending_nonces
            .insert(nonce, id, response.patch.is_some());
        Some(Message::Response(response))
    }

    /// Handles a `Request`. The first request for a resource type is the subscription, and each
    /// later one is an ACK or a NACK.
    fn on_request(&mut self, request: pb::Request) -> Result<(), Status> {
        let url = Quoted(&request.resource_url);
        let kind = ResourceType::from_url(&request.resource_url)
            .ok_or_else(|| Status::invalid_argument(format!("ResourceURL: {url} is unknown")))?;
        if self.subscribed.insert(kind) {
            self.peer_accepts_patches |= request.accepts_patches;
            self.peer_supports_tunnels |= request.supports_tunnels;
            if !request.response_nonce.is_empty() || request.error.is_some() {
                return Err(Status::invalid_argument(format!(
                    "the first request for {url} has a nonce or an error"
                )));
            }
            if self.token_peer_id.as_ref().is_some_and(|token_peer_id| {
                !request.peer_id.is_empty() && request.peer_id != *token_peer_id
            }) {
                return Err(Status::invalid_argument(
                    "PeerID: the subscription is for another peering",
                ));
            }
        } else if let Some((id, was_patch)) = self.pending_nonces.take(&request.response_nonce) {
            match request.error {
                Some(error) if was_patch && error.code == i32::from(Code::FailedPrecondition) => {
                    self.outbox.repeat(id);
                }
                Some(error) => self.report.set(
                    &id.name,
                    Some(format!("refused by the peer: {}", Quoted(&error.message))),
                ),
                None if id.kind == ResourceType::Bundle => {
                    self.report.roots_acknowledged = true;
                    self.report.changed = true;
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Returns the resource in a well-formed `Response`, or queues a NACK for a malformed one.
    fn on_response(&mut self, response: pb::Response) -> Option<Import> {
        let pb::Response {
            nonce,
            resource_url,
            resource_id,
            resource,
            operation,
            patch,
        } = response;
        let (code, message) = match (ResourceType::from_url(&resource_url), resource) {
            (None, _) => (Code::InvalidArgument, "ResourceURL: is unknown"),
            _ if nonce.is_empty() => (Code::InvalidArgument, "Nonce: is required"),
            _ if operation != i32::from(pb::Operation::Upsert) => {
                (Code::InvalidArgument, "operation: must be upsert")
            }
            (_, None) => (Code::InvalidArgument, "Resource: is required"),
            (_, Some(resource)) if resource.type_url != resource_url => (
                Code::Internal,
                "Resource.type_url: differs from ResourceURL",
            ),
            (Some(kind), Some(resource)) => {
                return Some(Import {
                    id: ResourceId::new(kind, &resource_id),
                    // A slice would keep the whole receive buffer alive in the store, and the import
                    // limit would not count that memory.
                    payload: Bytes::copy_from_slice(&resource.value),
                    patch,
                    nonce,
                });
            }
        };
        self.enqueue_reply(
            resource_url,
            nonce,
            &resource_id,
            Some(pb::Rejection {
                code: code.into(),
                message: message.into(),
            }),
        );
        None
    }

    /// Queues an ACK, or a NACK if there is an `error`, and updates the report to match.
    fn enqueue_reply(
        &mut self,
        resource_url: String,
        response_nonce: String,
        name: &str,
        error: Option<pb::Rejection>,
    ) {
        let kind = ResourceType::from_url(&resource_url).unwrap_or(ResourceType::Service);
        self.report.set_rejection(
            ResourceId::new(kind, name),
            error.as_ref().map(|error| error.message.clone()),
        );
        self.enqueue(Message::Request(pb::Request {
            response_nonce,
            resource_url,
            error,
            ..pb::Request::default()
        }));
    }

    fn enqueue(&mut self, message: Message) {
        self.backlog_bytes += backlog_size(&message);
        self.control_queue.push_back(message);
    }

    fn begin_termination(&mut self, now: Instant) {
        self.close_deadline = Some(now + TERMINATION_TIMEOUT);
        self.control_queue.clear();
    }
}

fn subscribe_message(kind: ResourceType, token_peer_id: Option<&str>) -> Message {
    Message::Request(pb::Request {
        peer_id: token_peer_id.unwrap_or_default().into(),
        resource_url: kind.url().into(),
        accepts_patches: true,
        supports_tunnels: true,
        ..pb::Request::default()
    })
}

/// Estimates the memory that a queued message uses.
fn backlog_size(message: &Message) -> usize {
    size_of::<Message>() + message.encoded_len()
}

impl PendingNonces {
    fn insert(&mut self, nonce: String, id: ResourceId, is_patch: bool) {
        self.resource_by_nonce
            .insert(nonce.clone(), (id.clone(), is_patch));
        self.nonce_by_resource.insert(id, nonce);
    }

    fn remove(&mut self, id: &ResourceId) {
        if let Some(nonce) = self.nonce_by_resource.remove(id) {
            self.resource_by_nonce.remove(&nonce);
        }
    }

    fn take(&mut self, nonce: &str) -> Option<(ResourceId, bool)> {
        let (id, was_patch) = self.resource_by_nonce.remove(nonce)?;
        self.nonce_by_resource.remove(&id);
        Some((id, was_patch))
    }
}

#[cfg(test)]
mod tests;
