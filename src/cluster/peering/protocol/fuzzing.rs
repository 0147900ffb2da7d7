//! A session between a hostile peer and a changing catalog, both scripted by the fuzzer.

use std::{collections::HashMap, time::Duration};

use bytes::{Buf, Bytes};
use prost::Message as _;
use tokio::time::Instant;

use super::{
    outbox::Offer,
    session::{HEARTBEAT_INTERVAL, Import, Session, SessionAction},
    wire::{
        ResourceId, ResourceType, decode, decode::Imported, encode::Encoded, pb,
        pb::replication_message::Payload as Message,
    },
};
use crate::{
    model::{Partition, Scope},
    runtime::error::Result,
};

const ROOM: usize = 64 << 10;

struct Run {
    session: Session,
    now: Instant,
    scope: Scope,
    imports: HashMap<String, Imported>,
    /// What the peer should have, and what it has been sent.
    offered: HashMap<String, Bytes>,
    sent: HashMap<String, Bytes>,
    wants_services: bool,
    last_nonce: String,
}

/// The first byte picks our role. Then each step is a kind, an argument and, for a message, that many bytes.
pub fn stream(script: &[u8]) {
    let (mut script, now) = (Bytes::copy_from_slice(script), Instant::now());
    let dialed_as = script
        .try_get_u8()
        .is_ok_and(|role| role % 2 == 1)
        .then(|| "id".into());
    let mut run = Run {
        session: Session::new(dialed_as, HEARTBEAT_INTERVAL, now),
        now,
        scope: Scope::new(Partition::default(), "far".parse().ok()),
        imports: HashMap::new(),
        offered: HashMap::new(),
        sent: HashMap::new(),
        wants_services: false,
        last_nonce: String::new(),
    };
    while let (Ok(kind), Ok(argument)) = (script.try_get_u8(), script.try_get_u16()) {
        if run.step(kind, argument, &mut script).is_err() {
            return;
        }
    }
    run.send(usize::MAX);
    if run.wants_services && !run.session.is_ending() {
        assert!(
            run.offered
                .iter()
                .all(|(name, bytes)| run.sent.get(name) == Some(bytes)),
            "an offer was lost"
        );
    }
}

impl Run {
    fn step(&mut self, kind: u8, argument: u16, script: &mut Bytes) -> Result<(), tonic::Status> {
        let [service, version] = argument.to_be_bytes();
        let names = ["", "-sidecar-proxy"].map(|suffix| format!("s{}{suffix}", service % 4));
        match kind % 8 {
            0 | 1 => self.receive(script.split_to(script.len().min(argument.into())))?,
            2 | 3 => {
                let (name, bytes) = (&names[usize::from(kind % 2)], Bytes::from(vec![version]));
                self.offered.insert(name.clone(), bytes.clone());
                self.session.offer(
                    ResourceId::service(name.clone()),
                    Offer::new(|| Encoded {
                        bytes,
                        problem: None,
                    }),
                );
            }
            4 => {
                self.offered.retain(|name, _| !names.contains(name));
                let [plain, sidecar] = names.map(ResourceId::service);
                self.session.withdraw(&plain, &sidecar);
            }
            5 => {
                self.now += Duration::from_secs(version.into());
                self.session.tick(self.now)?;
                assert!(self.session.deadline() > self.now, "the driver would spin");
            }
            6 => self.send(version.into()),
            _ => self.session.terminate(self.now),
        }
        Ok(())
    }

    fn receive(&mut self, bytes: Bytes) -> Result<(), tonic::Status> {
        let Ok(message) = pb::ReplicationMessage::decode(bytes) else {
            return Ok(());
        };
        self.wants_services |= matches!(&message.payload, Some(Message::Request(it)) if it.resource_url == ResourceType::Service.url());
        if let Some(SessionAction::Import(import)) = self.session.receive(message, self.now)? {
            let outcome = self.import(&import);
            self.session.reply(import, outcome.as_ref().copied());
        }
        Ok(())
    }

    fn import(&mut self, Import { id, payload, .. }: &Import) -> Result<()> {
        let payload = payload.clone();
        match id.kind {
            ResourceType::Bundle => _ = decode::bundle(payload)?,
            ResourceType::Addresses => _ = decode::addresses(payload)?,
            ResourceType::List => {
                assert!(
                    decode::list(&self.scope, payload)?
                        .iter()
                        .all(|it| it.scope() == self.scope)
                )
            }
            ResourceType::Service => {
                let key = decode::service_key(&self.scope, &id.name)?;
                let earlier = self.imports.entry(id.name.clone()).or_default();
                let [afresh, by_difference] = [&Imported::default(), earlier]
                    .map(|earlier| decode::service_instances(&key, payload.clone(), ROOM, earlier));
                assert_eq!(
                    afresh.map(|it| it.instances),
                    by_difference.clone().map(|it| it.instances)
                );
                *earlier = by_difference?;
                assert!(
                    earlier
                        .instances
                        .iter()
                        .all(|it| it.service.key().scope() == self.scope)
                );
            }
        }
        Ok(())
    }

    fn send(&mut self, room: usize) {
        for message in Vec::from_iter(std::iter::from_fn(|| self.session.next_message()).take(room))
        {
            let Message::Response(response) = message else {
                continue;
            };
            assert!(
                self.wants_services
                    && !self.session.is_ending()
                    && response.nonce > self.last_nonce
            );
            let bytes = response.resource.unwrap_or_default().value;
            assert!(
                bytes.is_empty() || self.offered.get(&response.resource_id) == Some(&bytes),
                "not on offer"
            );
            self.sent.insert(response.resource_id, bytes);
            self.last_nonce = response.nonce;
        }
    }
}
