//! The components that a server runs and an agent does not.
//!
//! `start` assembles a server, and `role` holds its state, the `ControlPlane`. The other modules
//! are that server's features:
//!
//! - `api`: the HTTP routes and their authorisation rules.
//! - `acl`: ACL policies, roles and tokens.
//! - `authenticate`: verifying the JWT of a login, and what its claims bind it to.
//! - `kv`: the key-value store and sessions.
//! - `members`: the liveness of servers and agents, and the sync of an agent's node.
//! - `snapshot`: saving and restoring the cluster's state.
//! - `dns`: the source of DNS answers.
//! - `inventory`: the nodes and instances of a catalog that the host program has replaced or
//!   wrapped.
//! - `seed`: the initial config entries from files.
//! - `other_users`: limits on what the machine's other users may change when there are no ACLs.
//! - `traffic_sharing`: the exchange of traffic reports between servers.

pub(crate) mod acl;
pub(crate) mod api;
pub(crate) mod authenticate;
pub(crate) mod dns;
mod inventory;
mod kv;
mod members;
mod other_users;
mod role;
mod seed;
pub(crate) mod snapshot;
mod start;
mod traffic_sharing;
