//! What an agent runs: it keeps its node registered at the servers, forwards requests to them, and answers
//! discovery from its last view while they are unreachable.

mod api;
mod client;
mod dns;
mod role;
mod start;
mod state;
mod sync;
mod token_cache;
mod view;
