//! The peering protocol's messages and state machine. Nothing in this module does I/O.
//!
//! `session` is the state machine of one stream. A session keeps the resources that it has yet to
//! send in an `outbox`, and collects problems for the peering's status in a `report`. `wire`
//! converts between the protobuf messages and the model, and `fuzzing` drives a session from a
//! fuzzer's input.

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod outbox;
mod report;
pub(crate) mod session;
pub(crate) mod wire;
