//! The agent, which runs on a machine that is not a server.
//!
//! An agent owns its node's registrations and health checks, and syncs them to the servers. It holds one
//! feed from the servers, from which it serves its proxies, DNS and stale reads. It forwards all other
//! API requests. While no server is reachable, the agent is *offline*, and serves all discovery
//! requests from its view.
//!
//! - `start` builds an agent, and `state` holds what the agent stores across restarts.
//! - `server_link` defines `ServerLink`, the agent's shared state and its client for the servers. Most
//!   of the other modules add methods to that type.
//! - `sync` sends heartbeats and the node's state to the servers, and `membership` ends that.
//! - `view` is the agent's own copy of the catalog, and `relay` holds the subscriptions of its clients.
//! - `token_cache` resolves ACL tokens, and remembers the results.
//! - `role`, `feed` and `dns` connect `ServerLink` to the code that agents share with servers.
//! - `api` has the routes that only an agent serves.

mod api;
mod dns;
mod feed;
mod membership;
mod relay;
mod role;
mod server_link;
mod start;
mod state;
mod sync;
mod token_cache;
mod view;
