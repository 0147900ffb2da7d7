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
        let types = ResourceType::ALL
            .into_iter()
            .filter(|kind| token_peer_id.is_some() || *kind != ResourceType::Addresses);
        let subscribe = |kind: ResourceType| {
            let peer_id = token_peer_id.clone().unwrap_or_default();
            Message::Request(pb::Request {
                peer_id,
                resource_url: kind.url().into(),
                accepts_patches: true,
                ..pb::Request::default()
            })
        };
        Self {
            control_queue: types.map(subscribe).collect(),
            token_peer_id,
            subscribed: HashSet::new(),
            peer_accepts_patches: false,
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
mod tests {
    use super::*;
    use crate::{cluster::peering::protocol::wire::encode::Encoded, runtime::error::error};

    const PEER_ID: &str = "peer-id";

    /// Returns a session whose initial subscriptions have been sent.
    fn open_session(token_peer_id: Option<&str>, now: Instant) -> Session {
        let mut session = Session::new(token_peer_id.map(Into::into), HEARTBEAT_INTERVAL, now);
        drain(&mut session);
        session
    }

    /// Returns an acceptor's session in which the peer has subscribed to every resource type.
    fn subscribed_session() -> Session {
        let mut session = open_session(None, Instant::now());
        for kind in ResourceType::ALL {
            receive(&mut session, Message::Request(subscription(kind))).unwrap();
        }
        session
    }

    fn receive(session: &mut Session, message: Message) -> Result<Option<SessionAction>, Status> {
        session.receive(message.into(), Instant::now())
    }

    fn drain(session: &mut Session) -> Vec<Message> {
        std::iter::from_fn(|| session.next_message()).collect()
    }

    fn next_request(session: &mut Session) -> pb::Request {
        match session.next_message() {
            Some(Message::Request(request)) => request,
            other => panic!("expected a request, got {other:?}"),
        }
    }

    /// Queues a resource, and returns the response that the session sends for it, if any.
    fn export(
        session: &mut Session,
        id: ResourceId,
        payload: impl Into<Bytes>,
    ) -> Option<pb::Response> {
        let bytes = payload.into();
        session.upsert(
            id,
            LazyResource::new(|| Encoded {
                bytes,
                problem: None,
            }),
        );
        match session.next_message()? {
            Message::Response(response) => Some(response),
            other => panic!("expected a response, got {other:?}"),
        }
    }

    fn api() -> ResourceId {
        ResourceId::service("api".into())
    }

    fn subscription(kind: ResourceType) -> pb::Request {
        pb::Request {
            resource_url: kind.url().into(),
            ..pb::Request::default()
        }
    }

    /// Returns the peer's ACK of `response`, or its NACK if there is an `error`.
    fn reply_to(response: &pb::Response, error: Option<&str>) -> Message {
        Message::Request(pb::Request {
            resource_url: response.resource_url.clone(),
            response_nonce: response.nonce.clone(),
            error: error.map(|message| pb::Rejection {
                code: Code::Internal.into(),
                message: message.into(),
            }),
            ..pb::Request::default()
        })
    }

    /// Returns a well-formed response in which the peer exports the service `db`.
    fn db_response(nonce: &str) -> pb::Response {
        let url = ResourceType::Service.url();
        pb::Response {
            nonce: nonce.into(),
            resource_url: url.into(),
            resource_id: "db".into(),
            resource: Some(pb::Resource {
                type_url: url.into(),
                value: "payload".into(),
            }),
            operation: pb::Operation::Upsert.into(),
            patch: None,
        }
    }

    fn receive_db(session: &mut Session, nonce: &str) -> Import {
        match receive(session, Message::Response(db_response(nonce))) {
            Ok(Some(SessionAction::Import(import))) => import,
            _ => panic!("expected an import"),
        }
    }

    #[test]
    fn only_the_dialer_subscribes_to_addresses_and_sends_a_peer_id() {
        use ResourceType::{Addresses, Bundle, List, Service};
        for (token_peer_id, kinds) in [
            (Some(PEER_ID), &[Service, List, Bundle, Addresses][..]),
            (None, &[Service, List, Bundle][..]),
        ] {
            let mut session = Session::new(
                token_peer_id.map(Into::into),
                HEARTBEAT_INTERVAL,
                Instant::now(),
            );
            for kind in kinds {
                let request = next_request(&mut session);
                assert_eq!(request.resource_url, kind.url());
                assert_eq!(request.peer_id, token_peer_id.unwrap_or_default());
            }
            assert!(session.next_message().is_none());
        }
    }

    #[test]
    fn an_invalid_subscription_ends_the_stream() {
        let valid = subscription(ResourceType::Service);
        for request in [
            pb::Request {
                resource_url: "unknown".into(),
                ..valid.clone()
            },
            pb::Request {
                response_nonce: "1".into(),
                ..valid.clone()
            },
            pb::Request {
                error: Some(pb::Rejection::default()),
                ..valid.clone()
            },
            pb::Request {
                peer_id: "another-id".into(),
                ..valid.clone()
            },
        ] {
            let mut session = open_session(Some(PEER_ID), Instant::now());
            let status = receive(&mut session, Message::Request(request))
                .err()
                .unwrap();
            assert_eq!(status.code(), Code::InvalidArgument);
        }
    }

    #[test]
    fn resources_are_sent_after_the_subscription_with_increasing_nonces() {
        let mut session = open_session(None, Instant::now());
        assert!(export(&mut session, api(), "1").is_none());
        receive(
            &mut session,
            Message::Request(subscription(ResourceType::Service)),
        )
        .unwrap();

        let first = export(&mut session, api(), "2").unwrap();
        assert_eq!(first.nonce, "00000001");
        assert_eq!(first.resource_id, "api");
        assert_eq!(first.resource.unwrap().value, "2");
        assert!(export(&mut session, api(), "2").is_none());
        assert_eq!(export(&mut session, api(), "3").unwrap().nonce, "00000002");
    }

    #[test]
    fn a_nack_is_reported_until_the_resource_is_sent_again() {
        let mut session = subscribed_session();
        let first = export(&mut session, api(), "1").unwrap();
        receive(&mut session, reply_to(&first, Some("bad port"))).unwrap();
        assert!(session.report.problems["api"].contains("bad port"));

        export(&mut session, api(), "2").unwrap();
        assert!(session.report.problems.is_empty());
    }

    #[test]
    fn a_nack_of_a_withdrawn_service_is_ignored() {
        let mut session = subscribed_session();
        let response = export(&mut session, api(), "1").unwrap();
        session.withdraw(&api(), &ResourceId::service("api-sidecar-proxy".into()));
        receive(&mut session, reply_to(&response, Some("bad port"))).unwrap();
        assert!(session.report.problems.is_empty());
    }

    #[test]
    fn only_an_ack_of_the_latest_bundle_acknowledges_the_roots() {
        let mut session = subscribed_session();
        let old = export(&mut session, ResourceType::Bundle.into(), "1").unwrap();
        let new = export(&mut session, ResourceType::Bundle.into(), "2").unwrap();
        receive(&mut session, reply_to(&old, None)).unwrap();
        assert!(!session.report.roots_acknowledged);
        receive(&mut session, reply_to(&new, None)).unwrap();
        assert!(session.report.roots_acknowledged);

        export(&mut session, ResourceType::Bundle.into(), "3").unwrap();
        assert!(!session.report.roots_acknowledged);
    }

    #[test]
    fn an_oversized_resource_is_reported_instead_of_sent() {
        let mut session = subscribed_session();
        assert!(export(&mut session, api(), vec![0; MAX_SEND_BYTES]).is_none());
        assert!(session.report.problems["api"].contains("8 MiB"));

        assert!(export(&mut session, api(), "small").is_some());
        assert!(session.report.problems.is_empty());
    }

    #[test]
    fn an_import_is_acked_or_nacked_once_the_driver_has_its_outcome() {
        let mut session = subscribed_session();
        let import = receive_db(&mut session, "a");
        assert_eq!(import.id, ResourceId::service("db".into()));
        assert_eq!(import.payload, "payload");
        assert!(session.next_message().is_none());

        session.reply(import, Err(&error!(Invalid, "bad port")));
        let nack = next_request(&mut session);
        assert_eq!(nack.response_nonce, "a");
        assert_eq!(nack.error.unwrap().message, "bad port");
        assert_eq!(session.report.problems.len(), 1);

        let import = receive_db(&mut session, "b");
        session.reply(import, Ok(()));
        let ack = next_request(&mut session);
        assert_eq!(ack.response_nonce, "b");
        assert!(ack.error.is_none());
        assert!(session.report.problems.is_empty());
    }

    #[test]
    fn a_malformed_response_is_nacked_without_ending_the_stream() {
        let valid = db_response("a");
        let untyped = Some(pb::Resource::default());
        for (response, code) in [
            (
                pb::Response {
                    resource_url: "unknown".into(),
                    ..valid.clone()
                },
                Code::InvalidArgument,
            ),
            (db_response(""), Code::InvalidArgument),
            (
                pb::Response {
                    operation: 0,
                    ..valid.clone()
                },
                Code::InvalidArgument,
            ),
            (
                pb::Response {
                    resource: None,
                    ..valid.clone()
                },
                Code::InvalidArgument,
            ),
            (
                pb::Response {
                    resource: untyped,
                    ..valid.clone()
                },
                Code::Internal,
            ),
        ] {
            let mut session = subscribed_session();
            let action = receive(&mut session, Message::Response(response)).unwrap();
            assert!(action.is_none());
            assert_eq!(
                next_request(&mut session).error.unwrap().code,
                i32::from(code)
            );
        }
    }

    #[test]
    fn unread_replies_end_the_stream_but_read_replies_do_not() {
        let mut session = subscribed_session();
        // A reply repeats the nonce, so each of these replies takes just over half of the limit.
        let nonce = "n".repeat(MAX_BACKLOG_BYTES / 2);
        for peer_reads in [true, true, false, false] {
            let import = receive_db(&mut session, &nonce);
            session.reply(import, Ok(()));
            if peer_reads {
                drain(&mut session);
            }
        }
        let status = receive(&mut session, Message::Heartbeat(pb::Heartbeat {}))
            .err()
            .unwrap();
        assert_eq!(status.code(), Code::ResourceExhausted);
    }

    #[test]
    fn a_heartbeat_is_sent_at_each_interval() {
        let start = Instant::now();
        let mut session = open_session(None, start);
        session.tick(start + HEARTBEAT_INTERVAL / 2).unwrap();
        assert!(session.next_message().is_none());

        assert_eq!(session.deadline(), start + HEARTBEAT_INTERVAL);
        session.tick(session.deadline()).unwrap();
        assert!(matches!(drain(&mut session)[..], [Message::Heartbeat(_)]));
        assert_eq!(session.deadline(), start + 2 * HEARTBEAT_INTERVAL);
    }

    #[test]
    fn only_a_heartbeat_postpones_the_heartbeat_timeout() {
        let start = Instant::now();
        for (message, stays_open) in [
            (Message::Heartbeat(pb::Heartbeat {}), true),
            (Message::Response(db_response("a")), false),
        ] {
            let mut session = open_session(None, start);
            session
                .receive(message.into(), start + HEARTBEAT_TIMEOUT / 2)
                .unwrap();
            assert_eq!(session.tick(start + HEARTBEAT_TIMEOUT).is_ok(), stays_open);
        }
    }

    #[test]
    fn terminating_sends_only_terminated_and_then_times_out() {
        let now = Instant::now();
        let mut session = subscribed_session();
        let import = receive_db(&mut session, "a");
        session.reply(import, Ok(()));
        session.upsert(api(), LazyResource::new(Encoded::default));

        session.terminate(now);
        assert!(matches!(drain(&mut session)[..], [Message::Terminated(_)]));
        assert!(!session.should_half_close());
        let action = receive(&mut session, Message::Response(db_response("b"))).unwrap();
        assert!(action.is_none());

        assert_eq!(session.deadline(), now + TERMINATION_TIMEOUT);
        session.tick(now + TERMINATION_TIMEOUT / 2).unwrap();
        let status = session.tick(session.deadline()).unwrap_err();
        assert_eq!(status.code(), Code::Aborted);
    }

    #[test]
    fn the_dialer_half_closes_after_it_has_sent_terminated() {
        let mut session = open_session(Some(PEER_ID), Instant::now());
        session.terminate(Instant::now());
        assert!(!session.should_half_close());
        drain(&mut session);
        assert!(session.should_half_close());
    }

    #[test]
    fn terminated_from_the_peer_is_not_echoed() {
        let mut session = open_session(Some(PEER_ID), Instant::now());
        let action = receive(&mut session, Message::Terminated(pb::Terminated {})).unwrap();
        assert!(matches!(action, Some(SessionAction::Terminate)));
        session.terminate(Instant::now());
        assert!(session.next_message().is_none());
        assert!(session.should_half_close());
    }

    #[test]
    fn a_probe_repeats_the_bundle_and_ends_only_a_silent_stream() {
        for is_answered in [true, false] {
            let mut session = subscribed_session();
            export(&mut session, ResourceType::Bundle.into(), "roots").unwrap();
            let now = Instant::now();
            session.probe(now);
            let [Message::Response(repeated)] = &drain(&mut session)[..] else {
                panic!("the bundle was not sent again");
            };
            assert_eq!(repeated.resource.as_ref().unwrap().value, "roots");
            assert_eq!(session.deadline(), now + PROBE_TIMEOUT);
            if is_answered {
                let acknowledgement = pb::Request {
                    response_nonce: repeated.nonce.clone(),
                    ..subscription(ResourceType::Bundle)
                };
                receive(&mut session, Message::Request(acknowledgement)).unwrap();
            }
            assert_eq!(session.tick(now + PROBE_TIMEOUT).is_ok(), is_answered);
        }
    }
}
