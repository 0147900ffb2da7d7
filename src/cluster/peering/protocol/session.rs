//! The replication stream as a state machine: messages and the time go in, and messages and things
//! to store come out. No I/O.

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
        MAX_SEND_BYTES, ResourceId, ResourceType, pb, pb::replication_message::Payload as Message,
    },
};
use crate::runtime::error::{Error, Quoted};

pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the other side gets to answer the end of a peering by closing the stream.
pub(crate) const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);
/// Replies waiting for a peer that sends but does not read.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

pub(crate) struct Session {
    /// The token's peer ID if we dialed; `None` if we accepted.
    token_peer_id: Option<String>,
    subscribed: HashSet<ResourceType>,
    /// Everything but resources. It goes out first, and in order.
    control_queue: VecDeque<Message>,
    backlog_bytes: usize,
    outbox: Outbox,
    last_nonce: u64,
    pending_nonces: PendingNonces,
    heartbeat_interval: Duration,
    next_heartbeat: Instant,
    last_heartbeat_received: Instant,
    /// Set once either side has ended the peering.
    close_deadline: Option<Instant>,
    pub(crate) report: StatusReport,
}

/// What the driver must do about a message.
pub(crate) enum SessionAction {
    /// Store this, then pass the result to [`Session::reply`].
    Import(Import),
    RecordHeartbeat,
    /// The peer has ended the peering.
    Terminate,
}

pub(crate) struct Import {
    pub(crate) id: ResourceId,
    pub(crate) payload: Bytes,
    nonce: String,
}

/// The latest nonce of each resource that awaits a reply, so that a NACK can be given a name.
#[derive(Default)]
struct PendingNonces {
    resource_by_nonce: HashMap<String, ResourceId>,
    nonce_by_resource: HashMap<ResourceId, String>,
}

impl Session {
    /// A session whose `Open` has been sent or accepted.
    pub(crate) fn new(
        token_peer_id: Option<String>,
        heartbeat_interval: Duration,
        now: Instant,
    ) -> Self {
        let types = ResourceType::ALL
            .into_iter()
            .filter(|kind| token_peer_id.is_some() || *kind != ResourceType::Addresses);
        let subscribe = |kind: ResourceType| {
            let peer_id = token_peer_id.clone().unwrap_or_default();
            Message::Request(pb::Request {
                peer_id,
                resource_url: kind.url().into(),
                ..pb::Request::default()
            })
        };
        Self {
            control_queue: types.map(subscribe).collect(),
            token_peer_id,
            subscribed: HashSet::new(),
            backlog_bytes: 0,
            outbox: Outbox::default(),
            last_nonce: 0,
            pending_nonces: PendingNonces::default(),
            heartbeat_interval,
            next_heartbeat: now + heartbeat_interval,
            last_heartbeat_received: now,
            close_deadline: None,
            report: StatusReport::default(),
        }
    }

    /// Takes in one message. An error ends the stream with that status.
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

    /// Acknowledges an import, or refuses it.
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

    pub(crate) fn upsert(&mut self, id: ResourceId, resource: LazyResource) {
        self.outbox.upsert(id, resource);
    }

    pub(crate) fn withdraw(&mut self, service: &ResourceId, sidecar: &ResourceId) {
        self.outbox.withdraw(service, sidecar);
        for id in [service, sidecar] {
            self.pending_nonces.remove(id);
            self.report.set(&id.name, None);
        }
    }

    /// Tells the peer that the peering has been deleted here.
    pub(crate) fn terminate(&mut self, now: Instant) {
        if !self.is_terminating() {
            self.begin_termination(now);
            self.control_queue
                .push_back(Message::Terminated(pb::Terminated {}));
        }
    }

    pub(crate) fn is_terminating(&self) -> bool {
        self.close_deadline.is_some()
    }

    /// Whether we should now close our half. The dialer does, and the acceptor then ends the call.
    pub(crate) fn should_half_close(&self) -> bool {
        self.token_peer_id.is_some() && self.is_terminating() && self.control_queue.is_empty()
    }

    /// When [`tick`](Self::tick) is next due.
    pub(crate) fn deadline(&self) -> Instant {
        self.close_deadline.unwrap_or(
            self.next_heartbeat
                .min(self.last_heartbeat_received + HEARTBEAT_TIMEOUT),
        )
    }

    pub(crate) fn tick(&mut self, now: Instant) -> Result<(), Status> {
        if let Some(deadline) = self.close_deadline {
            return if now < deadline {
                Ok(())
            } else {
                Err(Status::aborted("the peering has ended"))
            };
        }
        // Only heartbeats count: other messages could be a backlog from a peer that has since died.
        if now >= self.last_heartbeat_received + HEARTBEAT_TIMEOUT {
            return Err(Status::unknown("no heartbeat for 2 minutes"));
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat_interval;
            self.enqueue(Message::Heartbeat(pb::Heartbeat {}));
        }
        Ok(())
    }

    /// The next message to send. Call it only when there is room, so that changes coalesce meanwhile.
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

    fn build_response(&mut self, id: ResourceId, resource: &LazyResource) -> Option<Message> {
        let encoded = resource.encoded();
        let url = id.kind.url();
        let nonce = format!("{:08x}", self.last_nonce + 1);
        let message = Message::Response(pb::Response {
            nonce: nonce.clone(),
            resource_url: url.into(),
            resource_id: id.name.clone(),
            resource: Some(pb::Resource {
                type_url: url.into(),
                value: encoded.bytes.clone(),
            }),
            operation: pb::Operation::Upsert.into(),
        });
        // Sending it would end the stream, and so would every stream after it.
        let size = message.encoded_len();
        let oversized = size > MAX_SEND_BYTES;
        if !self.outbox.mark_sent(&id, &encoded.bytes) {
            return None;
        }
        let problem = if oversized {
            Some(format!(
                "not sent, because its {size} bytes are over the limit of 8 MiB a message"
            ))
        } else {
            encoded.problem.clone()
        };
        self.report.set(&id.name, problem);
        self.pending_nonces.remove(&id);
        if oversized {
            return None;
        }
        if id.kind == ResourceType::Bundle {
            self.report.roots_acknowledged = false;
        }
        self.last_nonce += 1;
        self.pending_nonces.insert(nonce, id);
        Some(message)
    }

    fn on_request(&mut self, request: pb::Request) -> Result<(), Status> {
        let url = Quoted(&request.resource_url);
        let kind = ResourceType::from_url(&request.resource_url)
            .ok_or_else(|| Status::invalid_argument(format!("ResourceURL: {url} is unknown")))?;
        if self.subscribed.insert(kind) {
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
        } else if let Some(id) = self.pending_nonces.take(&request.response_nonce) {
            match request.error {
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

    fn on_response(&mut self, response: pb::Response) -> Option<Import> {
        let pb::Response {
            nonce,
            resource_url,
            resource_id,
            resource,
            operation,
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
                    payload: resource.value,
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
            peer_id: String::new(),
            response_nonce,
            resource_url,
            error,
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

fn backlog_size(message: &Message) -> usize {
    size_of::<Message>() + message.encoded_len()
}

impl PendingNonces {
    fn insert(&mut self, nonce: String, id: ResourceId) {
        self.resource_by_nonce.insert(nonce.clone(), id.clone());
        self.nonce_by_resource.insert(id, nonce);
    }

    fn remove(&mut self, id: &ResourceId) {
        if let Some(nonce) = self.nonce_by_resource.remove(id) {
            self.resource_by_nonce.remove(&nonce);
        }
    }

    fn take(&mut self, nonce: &str) -> Option<ResourceId> {
        let id = self.resource_by_nonce.remove(nonce)?;
        self.nonce_by_resource.remove(&id);
        Some(id)
    }
}
