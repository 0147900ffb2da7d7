//! The agent, which runs on a machine that is not a server.
//!
//! An agent owns its node's registrations and health checks, and syncs them to the servers. It
//! forwards all other API requests to the servers. While no server is reachable, the agent is
//! *offline*, and serves discovery requests and DNS from its caches.
//!
//! - `start` builds an agent, and `state` holds what the agent stores across restarts.
//! - `server_link` defines `ServerLink`, the agent's shared state and its client for the servers.
//!   `sync`, `catalog_cache` and `token_cache` add methods to that type.
//! - `sync` sends heartbeats and the node's state to the servers.
//! - `catalog_cache` keeps a copy of the catalog.
//! - `token_cache` resolves ACL tokens, and remembers the results.
//! - `role` and `dns` connect `ServerLink` to the HTTP and DNS code that agents share with servers.
//! - `api` has the routes that only an agent serves.

mod api;
mod catalog_cache;
mod dns;
mod role;
mod server_link;
mod start;
mod state;
mod sync;
mod token_cache;
