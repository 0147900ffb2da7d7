//! Tests of the peering protocol, message by message. A real cluster called `east` talks to a
//! scripted peer (the `raw` module), which it knows by the name `far`.
//!
//! - `admission`, `redialing`, `handover`, `multi_server` and `termination` cover how streams and
//!   peerings start and end.
//! - `stream`, `exporting`, `importing` and `patches` cover the messages on an open stream.
//! - `consul_peer` covers what differs when the peer is Consul.
//! - `tunnels` covers what the stream says about gateways that dial out.
//! - `hostile`, `limits` and `why` cover peers that misbehave.
//! - `vectors` replays bytes recorded from an independent implementation.

#[path = "../support/mod.rs"]
mod support;

mod admission;
mod consul_peer;
mod exporting;
mod handover;
mod hostile;
mod importing;
mod limits;
mod multi_server;
mod patches;
mod raw;
mod redialing;
mod stream;
mod termination;
mod tunnels;
mod vectors;
mod why;
