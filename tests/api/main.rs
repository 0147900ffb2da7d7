//! The HTTP API and its client, over real sockets.
#![cfg(feature = "server")]

#[path = "../support/mod.rs"]
mod support;

mod agent;
mod blocking;
mod catalog;
mod conventions;
mod guards;
mod harness;
mod partitions;
mod policy;
mod remote;
mod scripted;
