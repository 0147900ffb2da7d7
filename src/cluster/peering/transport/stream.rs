//! Drives one [`Session`] over a gRPC call, in either role.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use tokio::{
    sync::{OwnedMutexGuard, mpsc},
    time::Instant,
};
use tonic::{Code, Status};

use super::{
    exporter::Exporter,
    heartbeat::FAST_HEARTBEAT_INTERVAL,
    importer::{Importer, is_local_failure},
};
use crate::{
    cluster::peering::{
        protocol::{
            session::{HEARTBEAT_INTERVAL, Session, SessionAction},
            wire::{ResourceType, pb, pb::replication_message::Payload as Message},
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

/// HTTP/2 pings find a dead link sooner than heartbeats do. Consul drops a client that pings more
/// often than every 15 s.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(30);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_CONTACT_WRITE_INTERVAL: Duration = Duration::from_secs(60);

/// A stream that has been opened.
pub(super) struct PeeringStream {
    importer: Importer,
    session: Session,
    is_dialer: bool,
    last_contact_write_due: Instant,
    /// Whether the peer has sent anything, which for a dialer is the only sign of being admitted.
    pub(super) peer_responded: bool,
    _stream_guard: OwnedMutexGuard<()>,
}

impl PeeringStream {
    pub(crate) fn new(
        importer: Importer,
        token_peer_id: Option<String>,
        stream_guard: OwnedMutexGuard<()>,
    ) -> Self {
        let is_dialer = token_peer_id.is_some();
        let now = Instant::now();
        let interval = if importer.context.election.are_several() {
            FAST_HEARTBEAT_INTERVAL
        } else {
            HEARTBEAT_INTERVAL
        };
        let stream = Self {
            importer,
            session: Session::new(token_peer_id, interval, now),
            is_dialer,
            last_contact_write_due: now,
            peer_responded: false,
            _stream_guard: stream_guard,
        };
        if !is_dialer {
            stream.update_activity(|activity| activity.connected = true);
        }
        stream
    }

    /// Runs until the stream ends, and records how. `Ok` means that the peering is over.
    pub(crate) async fn run(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: mpsc::Sender<pb::ReplicationMessage>,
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

    /// Reading and writing are separate arms, so a write that is blocked never holds up a read.
    async fn replicate(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: mpsc::Sender<pb::ReplicationMessage>,
    ) -> Status {
        let Importer { context, key, .. } = self.importer.clone();
        let mut exporter = match Exporter::new(&context, &key, !self.is_dialer).await {
            Ok(exporter) => exporter,
            Err(error) => return unavailable_status(&error),
        };
        let mut record = context.table.watch_record(&key);
        let mut incoming = pin!(incoming);
        let mut outgoing = Some(outgoing);
        let mut may_have_output = true;
        let mut result = self.on_record(&record.get());
        while result.is_ok() {
            if self.session.should_half_close() {
                outgoing = None;
            }
            let permit = async { outgoing.as_ref()?.reserve().await.ok() };
            let mut drained = false;
            result = tokio::select! {
                message = incoming.next() => match message {
                    Some(Ok(message)) => self.on_message(message).await,
                    // That is tonic's code for an oversized message. Peers back off on gRPC's usual one.
                    Some(Err(status)) if status.code() == Code::OutOfRange => {
                        Err(Status::resource_exhausted(status.message()))
                    }
                    Some(Err(status)) => Err(status),
                    None => Err(Status::unknown(
                        "the peer closed the stream without ending the peering",
                    )),
                },
                Some(permit) = permit, if may_have_output => {
                    match self.session.next_message() {
                        Some(message) => {
                            permit.send(self.on_send(message, &exporter.exported_names));
                        }
                        None => drained = true,
                    }
                    Ok(())
                }
                Some(event) = exporter.next() => {
                    exporter.apply(event, &mut self.session);
                    Ok(())
                }
                () = self.importer.wait_until_resync_needed() => {
                    Err(Status::unavailable("this cluster can store imports again"))
                }
                current = record.changed() => self.on_record(&current),
                () = tokio::time::sleep_until(self.session.deadline()) => {
                    self.session.tick(Instant::now())
                }
            };
            may_have_output = !drained;
            self.publish_report();
        }
        result.err().unwrap_or_else(|| Status::ok(""))
    }

    async fn on_message(&mut self, message: pb::ReplicationMessage) -> Result<(), Status> {
        let now = Instant::now();
        let received_at = clock::now();
        let action = self.session.receive(message, now)?;
        let is_heartbeat = matches!(action, Some(SessionAction::RecordHeartbeat));
        if !std::mem::replace(&mut self.peer_responded, true) {
            log::limited!(info, peer = %self.importer.key.name, "the peering stream is up");
        }
        self.update_activity_and_notify_if(|activity| {
            let should_notify = is_heartbeat || !activity.connected || activity.failed;
            activity.connected = true;
            activity.failed = false;
            activity.last_receive = Some(received_at);
            if is_heartbeat {
                activity.last_heartbeat = Some(received_at);
            }
            should_notify
        });
        match action {
            Some(SessionAction::Import(import)) => match self.importer.store(&import).await {
                // A peer does not send again after a NACK, so only a new stream would repair this.
                Err(error) if is_local_failure(&error) => {
                    return Err(unavailable_status(&error));
                }
                outcome => {
                    if outcome.is_ok() && import.id.kind == ResourceType::List {
                        self.session
                            .report
                            .retain_rejections(|service| self.importer.is_listed(service));
                    }
                    self.session.reply(import, outcome.as_ref().copied());
                }
            },
            Some(SessionAction::Terminate) => {
                self.importer.terminate().await;
                return Ok(());
            }
            Some(SessionAction::RecordHeartbeat) | None => {}
        }
        if now >= self.last_contact_write_due {
            self.last_contact_write_due = now + LAST_CONTACT_WRITE_INTERVAL;
            // Failing only makes the data look older than it is after a restart.
            _ = self.importer.store_last_contact().await;
        }
        Ok(())
    }

    fn on_send(&self, message: Message, exported_names: &Arc<[String]>) -> pb::ReplicationMessage {
        if let Message::Response(response) = &message {
            self.update_activity_and_notify_if(|activity| {
                let is_first = activity.last_send.replace(clock::now()).is_none();
                if response.resource_url == ResourceType::List.url() {
                    activity.exported = exported_names.clone();
                } else if response.resource_url == ResourceType::Bundle.url() {
                    let sent = response
                        .resource
                        .as_ref()
                        .map(|resource| resource.value.clone());
                    activity.roots_sent = sent.unwrap_or_default();
                    activity.roots_acknowledged = false;
                }
                is_first || response.resource_url != ResourceType::Service.url()
            });
        }
        message.into()
    }

    fn on_record(&mut self, record: &Option<Arc<PeeringRecord>>) -> Result<(), Status> {
        match record
            .as_deref()
            .filter(|record| record.id == self.importer.id)
        {
            Some(record) if record.epoch != self.importer.epoch => {
                let reason = if self.is_dialer {
                    "was established anew"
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

/// In `Drop`, so that a stream that is cancelled does not go on looking active.
impl Drop for PeeringStream {
    fn drop(&mut self) {
        self.update_activity(Activity::disconnect);
    }
}

/// The details stay in our log: they are about this cluster, and the status goes to the peer.
pub(super) fn unavailable_status(error: &Error) -> Status {
    log::limited!(warn, %error, "cannot serve a peer");
    Status::unavailable("this cluster cannot read or write its state just now")
}

/// A status may be the peer's own words.
pub(super) fn describe_status(status: &Status) -> String {
    let transport_error = std::error::Error::source(status)
        .map(|source| Error::from_chain(ErrorKind::Unavailable, source));
    match transport_error.map(|cause| cause.to_string()) {
        // h2 keeps only the text of the error with which rustls reports a closed socket.
        Some(cause) if cause.contains("close_notify") => {
            "the peer closed the connection; it may have shut down".into()
        }
        Some(cause) => format!("the connection broke: {}", Quoted(&cause)),
        None => format!("{} ({:?})", Quoted(status.message()), status.code()),
    }
}
