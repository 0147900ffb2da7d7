//! Tests of the feed, which is the one stream on which a server or an agent keeps a client current.
//!
//! `harness` sets up agents and tokens, `tap` records what crosses a connection, and `raw` is a client
//! that speaks the feed's protocol by hand. Each of the other modules tests one subject.
#![cfg(feature = "server")]

#[allow(dead_code)]
#[path = "../api/harness.rs"]
mod api;
#[path = "../support/mod.rs"]
mod support;

mod agent_outages;
mod agent_sharing;
mod atomic_writes;
mod bad_messages;
mod costs;
mod dns;
mod fallback;
mod harness;
mod limits;
mod preloading;
mod raw;
mod resuming;
mod silent_links;
mod stale_reads;
mod tap;
mod tokens;
