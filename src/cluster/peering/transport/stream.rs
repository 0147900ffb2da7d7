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
    heartbeat,
    importer::{Importer, is_ours},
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
pub(super) const PING_AFTER: Duration = Duration::from_secs(30);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(10);
const CONTACT_INTERVAL: Duration = Duration::from_secs(60);

/// A stream that has been opened.
pub(super) struct PeeringStream {
    importer: Importer,
    session: Session,
    dials: bool,
    contact_due: Instant,
    /// Whether the peer has sent anything, which for a dialer is the only sign of being admitted.
    pub(super) answered: bool,
    _seat: OwnedMutexGuard<()>,
}

impl PeeringStream {
    pub(crate) fn new(
        importer: Importer,
        dialed_as: Option<String>,
        seat: OwnedMutexGuard<()>,
    ) -> Self {
        let (dials, now) = (dialed_as.is_some(), Instant::now());
        let interval = if importer.engine.servers.are_several() {
            heartbeat::INTERVAL
        } else {
            HEARTBEAT_INTERVAL
        };
        let link = Self {
            importer,
            session: Session::new(dialed_as, interval, now),
            dials,
            contact_due: now,
            answered: false,
            _seat: seat,
        };
        if !dials {
            link.note(|activity| activity.connected = true);
        }
        link
    }

    /// Runs until the stream ends, and records how. `Ok` means that the peering is over.
    pub(crate) async fn run(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: mpsc::Sender<pb::ReplicationMessage>,
    ) -> Result<(), Status> {
        let ended = self.replicate(incoming, outgoing).await;
        if self.session.is_ending() {
            return Ok(());
        }
        let text = describe(&ended);
        log::limited!(warn, peer = %self.importer.key.name, "the peering stream has ended: {text}");
        self.note(|activity| {
            (activity.connected, activity.failed, activity.last_error) = (false, true, Some(text))
        });
        Err(ended)
    }

    /// Reading and writing are separate arms, so a write that is blocked never holds up a read.
    async fn replicate(
        &mut self,
        incoming: impl Stream<Item = Result<pb::ReplicationMessage, Status>>,
        outgoing: mpsc::Sender<pb::ReplicationMessage>,
    ) -> Status {
        let Importer { engine, key, .. } = self.importer.clone();
        let mut exporter = match Exporter::new(&engine, &key, !self.dials).await {
            Ok(exporter) => exporter,
            Err(error) => return unavailable(&error),
        };
        let mut record = engine.table.watch_record(&key);
        let (mut incoming, mut outgoing) = (pin!(incoming), Some(outgoing));
        let mut may_have_output = true;
        let mut step = self.on_record(&record.get());
        while step.is_ok() {
            if self.session.should_half_close() {
                outgoing = None;
            }
            let room = async { outgoing.as_ref()?.reserve().await.ok() };
            let mut drained = false;
            step = tokio::select! {
                message = incoming.next() => match message {
                    Some(Ok(message)) => self.on_message(message).await,
                    // That is tonic's code for an oversized message. Peers back off on gRPC's usual one.
                    Some(Err(status)) if status.code() == Code::OutOfRange => {
                        Err(Status::resource_exhausted(status.message()))
                    }
                    Some(Err(status)) => Err(status),
                    None => Err(Status::unknown("the peer closed the stream without ending the peering")),
                },
                Some(room) = room, if may_have_output => {
                    match self.session.next_message() {
                        Some(message) => room.send(self.on_send(message, &exporter.names)),
                        None => drained = true,
                    }
                    Ok(())
                }
                Some(event) = exporter.next() => {
                    exporter.apply(event, &mut self.session);
                    Ok(())
                }
                () = self.importer.needs_resync() => Err(Status::unavailable("this cluster can store imports again")),
                current = record.changed() => self.on_record(&current),
                () = tokio::time::sleep_until(self.session.deadline()) => self.session.tick(Instant::now()),
            };
            may_have_output = !drained;
            self.publish_report();
        }
        step.err().unwrap_or_else(|| Status::ok(""))
    }

    async fn on_message(&mut self, message: pb::ReplicationMessage) -> Result<(), Status> {
        let (now, wall) = (Instant::now(), Some(clock::now()));
        let action = self.session.receive(message, now)?;
        let heartbeat = matches!(action, Some(SessionAction::NoteHeartbeat));
        if !std::mem::replace(&mut self.answered, true) {
            log::limited!(info, peer = %self.importer.key.name, "the peering stream is up");
        }
        self.note_routine(|activity| {
            let is_news = heartbeat || !activity.connected || activity.failed;
            (activity.connected, activity.failed, activity.last_receive) = (true, false, wall);
            activity.last_heartbeat = if heartbeat {
                wall
            } else {
                activity.last_heartbeat
            };
            is_news
        });
        match action {
            Some(SessionAction::Import(import)) => match self.importer.store(&import).await {
                // A peer does not send again after a NACK, so only a new stream would repair this.
                Err(error) if is_ours(&error) => {
                    return Err(unavailable(&error));
                }
                outcome => {
                    if outcome.is_ok() && import.id.kind == ResourceType::List {
                        self.session
                            .report
                            .keep_refusals(|service| self.importer.is_listed(service));
                    }
                    self.session.reply(import, outcome.as_ref().copied());
                }
            },
            Some(SessionAction::Terminate) => {
                self.importer.terminate().await;
                return Ok(());
            }
            Some(SessionAction::NoteHeartbeat) | None => {}
        }
        if now >= self.contact_due {
            self.contact_due = now + CONTACT_INTERVAL;
            // Failing only makes the data look older than it is after a restart.
            _ = self.importer.note_contact().await;
        }
        Ok(())
    }

    fn on_send(&self, message: Message, names: &Arc<[String]>) -> pb::ReplicationMessage {
        if let Message::Response(response) = &message {
            self.note_routine(|activity| {
                let is_first = activity.last_send.replace(clock::now()).is_none();
                if response.resource_url == ResourceType::List.url() {
                    activity.exported = names.clone();
                } else if response.resource_url == ResourceType::Bundle.url() {
                    let sent = response
                        .resource
                        .as_ref()
                        .map(|resource| resource.value.clone());
                    (activity.roots_sent, activity.roots_acknowledged) =
                        (sent.unwrap_or_default(), false);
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
                let what = if self.dials {
                    "was established anew"
                } else {
                    "has been opened with a newer token"
                };
                return Err(Status::permission_denied(format!("the peering {what}")));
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
        let (news, problems, acknowledged) = (
            report.news.take(),
            report.problems.clone(),
            report.roots_acknowledged,
        );
        if let Some(news) = &news {
            log::limited!(warn, peer = %self.importer.key.name, "{news}");
        }
        self.note(|activity| {
            (activity.problems, activity.roots_acknowledged) = (problems, acknowledged);
            activity.last_error = news.or(activity.last_error.take());
        });
    }

    fn note(&self, change: impl FnOnce(&mut Activity)) {
        self.importer
            .engine
            .table
            .note(&self.importer.key, &self.importer.id, change);
    }

    fn note_routine(&self, change: impl FnOnce(&mut Activity) -> bool) {
        self.importer
            .engine
            .table
            .note_routine(&self.importer.key, &self.importer.id, change);
    }
}

/// In `Drop`, so that a stream that is cancelled does not go on looking active.
impl Drop for PeeringStream {
    fn drop(&mut self) {
        self.note(Activity::disconnect);
    }
}

/// The details stay in our log: they are about this cluster, and the status goes to the peer.
pub(super) fn unavailable(error: &Error) -> Status {
    log::limited!(warn, %error, "cannot serve a peer");
    Status::unavailable("this cluster cannot read or write its state just now")
}

/// A status may be the peer's own words.
pub(super) fn describe(status: &Status) -> String {
    let broken = std::error::Error::source(status)
        .map(|source| Error::from_chain(ErrorKind::Unavailable, source));
    match broken.map(|cause| cause.to_string()) {
        // h2 keeps only the text of the error with which rustls reports a closed socket.
        Some(cause) if cause.contains("close_notify") => {
            "the peer closed the connection; it may have shut down".into()
        }
        Some(cause) => format!("the connection broke: {}", Quoted(&cause)),
        None => format!("{} ({:?})", Quoted(status.message()), status.code()),
    }
}
