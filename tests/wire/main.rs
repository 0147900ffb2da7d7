//! The peering protocol, message by message: a cluster called `east` against a raw peer that it calls `far`.

#[path = "../support/mod.rs"]
mod support;

mod admission;
mod exporting;
mod handover;
mod hostile;
mod importing;
mod limits;
mod multi_server;
mod raw;
mod redialing;
mod stream;
mod termination;
mod vectors;
mod why;
