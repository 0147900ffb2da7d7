//! A session between a hostile peer and a changing catalog, both scripted by the fuzzer.

use std::{collections::HashMap, time::Duration};

use bytes::{Buf, Bytes};
use prost::Message as _;
use tokio::time::Instant;

use super::{
    outbox::LazyResource,
    session::{HEARTBEAT_INTERVAL, Import, Session, SessionAction},
    wire::{
        ResourceId, ResourceType, decode, decode::ImportedService, encode::Encoded, pb,
        pb::replication_message::Payload as Message,
    },
};
use crate::{
    model::{Partition, Scope},
    runtime::error::Result,
};

const MAX_IMPORT_BYTES: usize = 64 << 10;

struct Harness {
    session: Session,
    now: Instant,
    scope: Scope,
    imports: HashMap<String, ImportedService>,
    /// What the peer should have, and what it has been sent.
    exported: HashMap<String, Bytes>,
    sent: HashMap<String, Bytes>,
    peer_subscribed: bool,
    last_nonce: String,
}

/// The first byte picks our role. Then each step is a kind, an argument and, for a message, that many bytes.
pub fn stream(script: &[u8]) {
    let mut script = Bytes::copy_from_slice(script);
    let now = Instant::now();
    let token_peer_id = script
        .try_get_u8()
        .is_ok_and(|role| role % 2 == 1)
        .then(|| "id".into());
    let mut harness = Harness {
        session: Session::new(token_peer_id, HEARTBEAT_INTERVAL, now),
        now,
        scope: Scope::new(Partition::default(), "far".parse().ok()),
        imports: HashMap::new(),
        exported: HashMap::new(),
        sent: HashMap::new(),
        peer_subscribed: false,
        last_nonce: String::new(),
    };
    while let (Ok(kind), Ok(argument)) = (script.try_get_u8(), script.try_get_u16()) {
        if harness.step(kind, argument, &mut script).is_err() {
            return;
        }
    }
    harness.send(usize::MAX);
    if harness.peer_subscribed && !harness.session.is_terminating() {
        assert!(
            harness
                .exported
                .iter()
                .all(|(name, bytes)| harness.sent.get(name) == Some(bytes)),
            "an offer was lost"
        );
    }
}

impl Harness {
    fn step(&mut self, kind: u8, argument: u16, script: &mut Bytes) -> Result<(), tonic::Status> {
        let [service, version] = argument.to_be_bytes();
        let names = ["", "-sidecar-proxy"].map(|suffix| format!("s{}{suffix}", service % 4));
        match kind % 8 {
            0 | 1 => self.receive(script.split_to(script.len().min(argument.into())))?,
            2 | 3 => {
                let name = &names[usize::from(kind % 2)];
                let bytes = Bytes::from(vec![version]);
                self.exported.insert(name.clone(), bytes.clone());
                self.session.upsert(
                    ResourceId::service(name.clone()),
                    LazyResource::new(|| Encoded {
                        bytes,
                        problem: None,
                    }),
                );
            }
            4 => {
                self.exported.retain(|name, _| !names.contains(name));
                let [instances, sidecar] = names.map(ResourceId::service);
                self.session.withdraw(&instances, &sidecar);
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
        if let Some(Message::Request(request)) = &message.payload
            && request.resource_url == ResourceType::Service.url()
        {
            self.peer_subscribed = true;
        }
        if let Some(SessionAction::Import(import)) = self.session.receive(message, self.now)? {
            let outcome = self.import(&import);
            self.session.reply(import, outcome.as_ref().copied());
        }
        Ok(())
    }

    fn import(&mut self, import: &Import) -> Result<()> {
        let Import { id, payload, .. } = import;
        let payload = payload.clone();
        match id.kind {
            ResourceType::Bundle => _ = decode::bundle(payload)?,
            ResourceType::Addresses => _ = decode::addresses(payload)?,
            ResourceType::List => {
                assert!(
                    decode::list(&self.scope, payload)?
                        .iter()
                        .all(|service| service.scope() == self.scope)
                )
            }
            ResourceType::Service => {
                let key = decode::service_key(&self.scope, &id.name)?;
                let previous = self.imports.entry(id.name.clone()).or_default();
                let [from_scratch, incremental] =
                    [&ImportedService::default(), previous].map(|previous| {
                        decode::service_instances(&key, payload.clone(), MAX_IMPORT_BYTES, previous)
                    });
                assert_eq!(
                    from_scratch.map(|imported| imported.instances),
                    incremental.clone().map(|imported| imported.instances)
                );
                *previous = incremental?;
                assert!(
                    previous
                        .instances
                        .iter()
                        .all(|instance| instance.service.key().scope() == self.scope)
                );
            }
        }
        Ok(())
    }

    fn send(&mut self, max_messages: usize) {
        let messages: Vec<_> = std::iter::from_fn(|| self.session.next_message())
            .take(max_messages)
            .collect();
        for message in messages {
            let Message::Response(response) = message else {
                continue;
            };
            assert!(
                self.peer_subscribed
                    && !self.session.is_terminating()
                    && response.nonce > self.last_nonce
            );
            let bytes = response.resource.unwrap_or_default().value;
            assert!(
                bytes.is_empty() || self.exported.get(&response.resource_id) == Some(&bytes),
                "not on offer"
            );
            self.sent.insert(response.resource_id, bytes);
            self.last_nonce = response.nonce;
        }
    }
}
