//! The peering protocol's messages and its state machine. Nothing here does I/O.

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod outbox;
mod report;
pub(crate) mod session;
pub(crate) mod wire;
