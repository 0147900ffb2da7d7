//! Drives one [`Session`], the peering protocol's state machine, over an open gRPC stream, as
//! either the dialer or the acceptor.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use tokio::{
    sync::{OwnedMutexGuard, mpsc},
    time::Instant,
};
use tonic::{Code, Status};

use super::{
    exporter::Exporter,
    heartbeat::FAST_HEARTBEAT_INTERVAL,
    importer::{Importer, is_local_failure},
    service_list::ServiceList,
};
use crate::{
    cluster::peering::{
        protocol::{
            session::{HEARTBEAT_INTERVAL, Import, Session, SessionAction},
            wire::{
                MAX_SEND_BYTES, ResourceId, ResourceType, pb,
                pb::replication_message::Payload as Message,
            },
        },
        state::{
            activity::Activity,
            record::{PeeringRecord, PeeringStage},
        },
    },
    runtime::{
        clock,
        error::{Error, ErrorKind, Quoted},
        log,
    },
};

/// The interval of HTTP/2 keep-alive pings, which detect a dead connection sooner than Consul's
/// heartbeats do. Consul disconnects a client that pings more often than every 15 s.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(30);
/// How long to wait for the acknowledgement of a ping before closing the connection.
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How much a peer's patches may build. A few bytes of a patch can cause the work of a whole resource.
const PATCHED_BYTES_PER_SECOND: f64 = 64e6;
/// How far a peer may get ahead of that rate.
const PATCH_BURST: Duration = Duration::from_secs(1);
const REPORT_DELAY_PER_100_NAMES: Duration = Duration::from_millis(5);
/// How often the time of the last received message is written to the store.
const LAST_CONTACT_WRITE_INTERVAL: Duration = Duration::from_secs(60);

/// Takes the messages to send. They are boxed, because a channel always allocates room for 32.
type Sender = mpsc::Sender<Box<pb::ReplicationMessage>>;

/// Returns the channel through which [`PeeringStream::run`] passes its messages to tonic.
pub(super) fn outgoing_channel() -> (Sender, impl Stream<Item = pb::ReplicationMessage>) {
    let (sender, mut receiver): (Sender, _) = mpsc::channel(1);
    let messages = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, messages.map(|message| *message))
}

/// An open peering stream. It connects a [`Session`] to the network, an [`Importer`] and an
/// [`Exporter`].
pub(super) struct PeeringStream {
    importer: Importer,
    session: Session,
    service_list: ServiceList,
    is_dialer: bool,
    last_contact_write_due: Instant,
    patches_paid_until: Instant,
    has_unreported_exports: bool,
    exports_report_due: Instant,
    /// Whether the peer has sent any message. For a dialer, this is the only sign that the acceptor
    /// has accepted its secret.
    pub(super) peer_responded: bool,
    /// The peering's stream lock, which keeps a second stream from starting.
    _stream_guard: OwnedMutexGuard<()>,
}

impl PeeringStream {
    /// Creates the driver of a stream. A dialer passes the `PeerID` in its peering token as
    /// `token_peer_id`, and an acceptor passes `None`.
    pub(crate) fn new(
        importer: Importer,
        token_peer_id: Option<String>,
        stream_guard: OwnedMutexGuard<()>,
    ) -> Self {
        let is_dialer = token_peer_id.is_some();
        let now = Instant::now();
        // With a shared store, another server can take over from this one. Fast heartbeats let the
        // peer notice sooner that this server has died, and reconnect.
        let interval = if importer.context.election.is_store_shared() {
            FAST_HEARTBEAT_INTERVAL
        } else {
            HEARTBEAT_INTERVAL
        };
        let stream = Self {
            service_list: ServiceList::new(importer.key.clone()),
            importer,
            session: Session::new(token_peer_id, interval, now),
            is_dialer,
            last_contact_write_due: now,
            patches_paid_until: now,
            has_unreported_exports: false,
            exports_report_due: now,
            peer_responded: false,
            _stream_guard: stream_guard,
        };
        // The acceptor has already authenticated the dialer. A dialer counts as connected only once
        // it has received a message.
        if !is_dialer {
            stream.update_activity(|activity| activity.connected = true);
        }
        stream
    }

    /// Runs the stream until it ends. Returns `Ok` if either side has terminated the peering.
    /// Otherwise records the failure in the peering's status, and returns it.
    pub(crate) async fn run(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: Sender,
    ) -> Result<(), Status> {
        let status = self.replicate(incoming, outgoing).await;
        if self.session.is_terminating() {
            return Ok(());
        }
        let reason = describe_status(&status);
        log::limited!(
            warn,
            peer = %self.importer.key.name,
            "the peering stream has ended: {reason}"
        );
        self.update_activity(|activity| {
            activity.connected = false;
            activity.failed = true;
            activity.last_error = Some(reason);
        });
        Err(status)
    }

    /// Runs the event loop, and returns the status that ended it. Reading and writing are separate
    /// branches of the `select!`, so a blocked write never holds up a read.
    async fn replicate(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: Sender,
    ) -> Status {
        let Importer { context, key, .. } = self.importer.clone();
        // Only the acceptor is dialed, so only its exporter advertises addresses to the peer.
        let mut exporter = match Exporter::new(&context, &key, !self.is_dialer).await {
            Ok(exporter) => exporter,
            Err(error) => return unavailable_status(&error),
        };
        let mut record = context.table.watch_record(&key);
        let redialed = context
            .table
            .read(&key, |row| row.redialed.clone())
            .unwrap_or_default();
        let mut incoming = pin!(incoming);
        let mut outgoing = Some(outgoing);
        // This flag is cleared when the session has nothing to send, and set again by any other
        // event. Without it, the loop would spin while the outgoing channel has room.
        let mut may_have_output = true;
        let mut result = self.on_record(&record.get());
        while result.is_ok() {
            if self.session.should_half_close() {
                outgoing = None;
            }
            let send_permit = async { outgoing.as_ref()?.reserve().await.ok() };
            let mut has_nothing_to_send = false;
            result = tokio::select! {
                message = incoming.next() => match message {
                    Some(Ok(message)) => self.on_message(message).await,
                    // tonic reports an oversized message as `OutOfRange`. Use gRPC's usual code
                    // instead, which makes peers back off.
                    Some(Err(status)) if status.code() == Code::OutOfRange => {
                        Err(Status::resource_exhausted(status.message()))
                    }
                    Some(Err(status)) => Err(status),
                    None => Err(Status::unknown(
                        "the peer closed the stream without ending the peering",
                    )),
                },
                Some(send_permit) = send_permit, if may_have_output => {
                    match self.session.next_message() {
                        Some(message) => {
                            send_permit.send(Box::new(self.on_send(message)));
                        }
                        None => has_nothing_to_send = true,
                    }
                    Ok(())
                }
                // What is exported depends on what the peer is, which its first subscription shows.
                Some(event) = exporter.next(), if self.session.is_peer_meshpact().is_some() => {
                    exporter.apply(event, &mut self.session);
                    Ok(())
                }
                // The store refused some imports earlier, and now accepts writes. End the stream,
                // so that the peer sends everything again on the next one.
                () = self.importer.wait_until_resync_needed() => {
                    Err(Status::unavailable(
                        "the store is writable again; reconnect to resend imports",
                    ))
                }
                () = tokio::time::sleep_until(self.exports_report_due), if self.has_unreported_exports => {
                    Ok(())
                }
                current = record.changed() => self.on_record(&current),
                () = redialed.notified() => {
                    self.session.probe(Instant::now());
                    Ok(())
                }
                () = tokio::time::sleep_until(self.session.deadline()) => {
                    self.session.tick(Instant::now())
                }
            };
            let has_namespaces = self.session.is_peer_meshpact() == Some(true)
                || record
                    .get()
                    .as_deref()
                    .is_some_and(PeeringRecord::declares_namespaces);
            exporter.set_peer_has_namespaces(has_namespaces, &mut self.session);
            may_have_output = !has_nothing_to_send;
            self.publish_report();
            self.report_exports(&exporter.exported_names);
            self.report_tunnel_use(exporter.uses_tunnels(&self.session));
        }
        result.err().unwrap_or_else(|| Status::ok(""))
    }

    /// Passes a received message to the session, and carries out the action that the session
    /// returns.
    async fn on_message(&mut self, message: pb::ReplicationMessage) -> Result<(), Status> {
        let now = Instant::now();
        let received_at = clock::now();
        let was_peer_known = self.session.peer_supports_tunnels().is_some();
        let action = self.session.receive(message, now)?;
        if !was_peer_known && self.session.peer_supports_tunnels() == Some(false) {
            Box::pin(self.forget_gateway_addresses()).await;
        }
        let is_heartbeat = matches!(action, Some(SessionAction::RecordHeartbeat));
        if !std::mem::replace(&mut self.peer_responded, true) {
            log::limited!(info, peer = %self.importer.key.name, "the peering stream is up");
        }
        let table = &self.importer.context.table;
        let shows_heartbeat = is_heartbeat && table.admit_heartbeat_notification(now);
        self.update_activity_and_notify_if(|activity| {
            let should_notify = shows_heartbeat || !activity.connected || activity.failed;
            activity.connected = true;
            activity.failed = false;
            activity.last_receive = Some(received_at);
            if is_heartbeat {
                activity.last_heartbeat = Some(received_at);
            }
            should_notify
        });
        match action {
            // The large futures are boxed, so that an idle stream does not hold their memory.
            Some(SessionAction::Import(import)) => Box::pin(self.on_import(import)).await?,
            Some(SessionAction::Terminate) => {
                Box::pin(self.importer.terminate()).await;
                return Ok(());
            }
            Some(SessionAction::RecordHeartbeat) | None => {}
        }
        if now >= self.last_contact_write_due {
            self.last_contact_write_due = now + LAST_CONTACT_WRITE_INTERVAL;
            // A failure is harmless: after a restart, the imports only look older than they are.
            _ = Box::pin(self.importer.store_last_contact()).await;
        }
        Ok(())
    }

    /// Removes the gateway addresses that an earlier peer of this name has sent. A peer that does not
    /// support tunnels would never replace them.
    async fn forget_gateway_addresses(&self) {
        let Importer { context, key, .. } = &self.importer;
        let is_empty = context
            .table
            .read(key, |row| row.record.gateway_addresses.is_empty());
        if is_empty == Some(false) {
            // After a failure, the gateways go on dialing in vain until the next stream tries again.
            _ = self.importer.store_gateway_addresses(Vec::new()).await;
        }
    }

    /// Stores a resource that the peer has sent, and queues the reply.
    async fn on_import(&mut self, import: Import) -> Result<(), Status> {
        let previous = |id: &ResourceId| match id.kind {
            ResourceType::List => Some(self.service_list.payload().clone()),
            _ => self.importer.service_payload(&id.name),
        };
        let is_patch = import.is_patch();
        let import = self.session.unpatch(import, previous);
        if is_patch {
            let built = import.as_ref().map(|import| import.payload.len());
            self.pace_patches(built.unwrap_or(MAX_SEND_BYTES)).await;
        }
        let Some(import) = import else {
            return Ok(());
        };
        let outcome = self.importer.store(&import, &mut self.service_list).await;
        match &outcome {
            // End the stream rather than sending a NACK. A peer does not resend a resource after a
            // NACK, but it resends everything on a new stream.
            Err(error) if is_local_failure(error) => return Err(unavailable_status(error)),
            // Stop reporting the rejected imports that the peer no longer exports.
            Ok(()) if import.id.kind == ResourceType::List => {
                let report = &mut self.session.report;
                report.retain_rejections(|service| self.importer.is_listed(service));
            }
            _ => {}
        }
        self.session.reply(import, outcome.as_ref().copied());
        Ok(())
    }

    /// Waits if the peer's patches, the last of which built `bytes`, exceed [`PATCHED_BYTES_PER_SECOND`].
    async fn pace_patches(&mut self, bytes: usize) {
        let cost = Duration::from_secs_f64(bytes as f64 / PATCHED_BYTES_PER_SECOND);
        let now = Instant::now();
        self.patches_paid_until = self.patches_paid_until.max(now) + cost;
        if self.patches_paid_until > now + PATCH_BURST {
            tokio::time::sleep_until(self.patches_paid_until - PATCH_BURST).await;
        }
    }

    /// Records an outgoing resource in the peering's activity, and wraps the message for sending.
    fn on_send(&mut self, message: Message) -> pb::ReplicationMessage {
        if let Message::Response(response) = &message {
            self.has_unreported_exports |= response.resource_url == ResourceType::List.url();
            self.update_activity_and_notify_if(|activity| {
                let is_first = activity.last_send.replace(clock::now()).is_none();
                if response.resource_url == ResourceType::Bundle.url() {
                    let sent = response
                        .resource
                        .as_ref()
                        .map(|resource| resource.value.clone());
                    activity.roots_sent = sent.unwrap_or_default();
                    activity.roots_acknowledged = false;
                }
                // Notifying the peering table's watchers is too expensive to do for every service.
                let kind = ResourceType::from_url(&response.resource_url);
                is_first || !matches!(kind, Some(ResourceType::Service | ResourceType::List))
            });
        }
        message.into()
    }

    /// Reacts to the peering's current record. Fails if a new token has superseded this stream, and
    /// terminates the session if the peering is no longer live.
    fn on_record(&mut self, record: &Option<Arc<PeeringRecord>>) -> Result<(), Status> {
        match record
            .as_deref()
            .filter(|record| record.id == self.importer.id)
        {
            Some(record) if record.epoch != self.importer.epoch => {
                let reason = if self.is_dialer {
                    "has been established again with a new token"
                } else {
                    "has been opened with a newer token"
                };
                return Err(Status::permission_denied(format!("the peering {reason}")));
            }
            Some(record) if record.stage == PeeringStage::Live => {}
            _ => self.session.terminate(Instant::now()),
        }
        Ok(())
    }

    /// Copies the session's report into the peering's activity if it has changed, and logs the
    /// latest problem. The report lists the stream's current problems, and says whether the peer
    /// has acknowledged our roots.
    fn publish_report(&mut self) {
        let report = &mut self.session.report;
        if !std::mem::take(&mut report.changed) {
            return;
        }
        let latest_problem = report.latest_problem.take();
        let problems = report.problems.clone();
        let roots_acknowledged = report.roots_acknowledged;
        if let Some(problem) = &latest_problem {
            log::limited!(warn, peer = %self.importer.key.name, "{problem}");
        }
        self.update_activity(|activity| {
            activity.problems = problems;
            activity.roots_acknowledged = roots_acknowledged;
            activity.last_error = latest_problem.or(activity.last_error.take());
        });
    }

    /// Copies the names of the exported services into the peering's activity, if a new list has been sent.
    /// The copy takes longer with more names, so a long list is copied less often.
    fn report_exports(&mut self, names: &[String]) {
        let now = Instant::now();
        if self.has_unreported_exports && now >= self.exports_report_due {
            self.has_unreported_exports = false;
            self.exports_report_due = now + REPORT_DELAY_PER_100_NAMES * (names.len() / 100) as u32;
            self.update_activity(|activity| activity.exported = names.into());
        }
    }

    /// Records in the peering's activity whether its exports and its imports are called through tunnels.
    fn report_tunnel_use(&self, by_exports: bool) {
        let Importer { context, key, .. } = &self.importer;
        let by_imports = context.imports.uses_tunnels(&key.scope());
        self.update_activity_and_notify_if(|activity| {
            let has_changed = activity.exports_use_tunnels != by_exports
                || activity.imports_use_tunnels != by_imports;
            activity.exports_use_tunnels = by_exports;
            activity.imports_use_tunnels = by_imports;
            has_changed
        });
    }

    fn update_activity(&self, change: impl FnOnce(&mut Activity)) {
        self.importer
            .context
            .table
            .update_activity(&self.importer.key, &self.importer.id, change);
    }

    fn update_activity_and_notify_if(&self, change: impl FnOnce(&mut Activity) -> bool) {
        self.importer.context.table.update_activity_and_notify_if(
            &self.importer.key,
            &self.importer.id,
            change,
        );
    }
}

/// Marks the peering as disconnected. Doing this on drop also covers a stream whose task is
/// cancelled.
impl Drop for PeeringStream {
    fn drop(&mut self) {
        self.update_activity(Activity::disconnect);
    }
}

/// Logs a local failure, and returns a generic status for the peer. The details concern this
/// cluster only, so they are not sent.
pub(super) fn unavailable_status(error: &Error) -> Status {
    log::limited!(warn, %error, "cannot serve a peer");
    Status::unavailable("this cluster cannot read or write its state just now")
}

/// Describes why an RPC failed, for logs and the peering's status. The text may come from the peer,
/// so it is quoted and truncated.
pub(super) fn describe_status(status: &Status) -> String {
    let transport_error = std::error::Error::source(status)
        .map(|source| Error::from_chain(ErrorKind::Unavailable, source));
    match transport_error.map(|cause| cause.to_string()) {
        // rustls reports a closed socket as a missing `close_notify`, and h2 keeps only the text of
        // that error.
        Some(cause) if cause.contains("close_notify") => {
            "the peer closed the connection; it may have shut down".into()
        }
        Some(cause) => format!("the connection broke: {}", Quoted(&cause)),
        None => format!("{} ({:?})", Quoted(status.message()), status.code()),
    }
}
