//! The peering protocol, message by message: a cluster called `east` against a raw peer that it calls `far`.

#[path = "../support/mod.rs"]
mod support;

mod admission;
mod bounds;
mod exporting;
mod handover;
mod hostile;
mod importing;
mod raw;
mod redialing;
mod servers;
mod stream;
mod termination;
mod vectors;
mod why;
