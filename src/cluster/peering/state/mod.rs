//! The peerings and their imports, in the store and in memory.
//!
//! - `record`: the stored record of one peering, and the rules for changing it.
//! - `activity`: the status of a peering's stream.
//! - `handover`: what is tracked while a new token takes over an existing peering.
//! - `table`: the in-memory index of all peerings, which combines `record`, `activity` and
//!   `handover`.
//! - `import_table`: the in-memory catalog of imported services.
//! - `feeds`: the watches on exported services, which all streams share.
//! - `tunnels`: what the gateways' tunnels mean for each peering's status and imports.

pub(crate) mod activity;
pub(crate) mod feeds;
pub(crate) mod handover;
pub(crate) mod import_table;
pub(crate) mod record;
pub(crate) mod table;
pub(crate) mod tunnels;
