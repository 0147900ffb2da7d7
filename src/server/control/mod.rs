//! What only a server runs: ACLs, the key-value store, membership and snapshots.

pub(crate) mod acl;
pub(crate) mod api;
pub(crate) mod dns;
mod kv;
mod members;
mod other_users;
mod role;
mod seed;
pub(crate) mod snapshot;
mod start;
mod traffic_sharing;
