//! A fuzz harness for [`Session`]. The fuzzer's input scripts both a hostile peer and a changing
//! local catalog.
//!
//! A session here is the state machine of one peering stream, not a key-value session.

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

/// The memory limit for one imported service. It is small so that short inputs can exceed it.
const MAX_IMPORT_BYTES: usize = 64 << 10;

/// A session, and a model of what the session should do.
struct Harness {
    session: Session,
    now: Instant,
    scope: Scope,
    imports: HashMap<String, ImportedService>,
    /// The latest payload of each exported service, which the peer should end up with.
    exported: HashMap<String, Bytes>,
    /// The payload that the session last sent for each service.
    sent: HashMap<String, Bytes>,
    /// Whether the peer has subscribed to services.
    peer_subscribed: bool,
    last_nonce: String,
}

/// Runs a session from `script`, and panics if the session breaks an invariant.
///
/// The first byte chooses between the dialer's role and the acceptor's. The rest of the script is a
/// series of steps. Each step has one byte for the kind of step and a two-byte argument. If the
/// step is a message from the peer, the argument is the message's length, and the message follows.
pub(crate) fn stream(script: &[u8]) {
    let mut script = Bytes::copy_from_slice(script);
    let now = Instant::now();
    // Only a dialer has a peer ID from a token, so `None` gives the session the acceptor's role.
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
            "an exported service was never sent"
        );
    }
}

impl Harness {
    /// Runs one step: receive a message, export a service or its sidecars, withdraw a service,
    /// advance the clock, send messages, or terminate the peering.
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
                assert!(
                    self.session.deadline() > self.now,
                    "the next deadline is not in the future"
                );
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

    /// Decodes a resource as the importer would, and checks that every name stays in the peer's
    /// scope.
    fn import(&mut self, import: &Import) -> Result<()> {
        let Import { id, payload, .. } = import;
        let payload = payload.clone();
        match id.kind {
            ResourceType::Bundle => _ = decode::bundle(payload)?,
            ResourceType::Addresses => _ = decode::addresses(payload)?,
            ResourceType::Gateways => _ = decode::gateway_addresses(payload)?,
            ResourceType::List => {
                assert!(
                    decode::list(&payload)?
                        .into_iter()
                        .filter_map(|name| self
                            .scope
                            .parse_qualified_name(str::from_utf8(name).ok()?)
                            .ok())
                        .all(|service| service.scope() == self.scope)
                )
            }
            ResourceType::Service => {
                let key = self.scope.parse_qualified_name(&id.name)?;
                let previous = self.imports.entry(id.name.clone()).or_default();
                // Reusing instances from the previous version must not change the result.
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

    /// Takes up to `max_messages` messages from the session, and checks each resource among them.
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
                "a payload was sent that is not the exported one"
            );
            self.sent.insert(response.resource_id, bytes);
            self.last_nonce = response.nonce;
        }
    }
}
