//! The built-in catalog, which is kept in the store.
//!
//! - `records` defines the keys and the records.
//! - `table` indexes the records in memory, with the per-node indexes of `by_node`.
//! - `stored` implements the `Catalog` and `Registry` traits on that table.
//! - `nodes` adds the node-level reads and writes that agents and the HTTP API need.
//! - `unstored` keeps in memory the check failures and deregistrations that the store has refused
//!   to write, so that readers still see them.
//! - `merged` lists the stored instances beside those of a host's catalog.
//! - `layered` combines a local catalog with the services imported from peers.

pub(crate) mod by_node;
pub(crate) mod layered;
pub(crate) mod member_id;
pub(crate) mod merged;
pub(crate) mod nodes;
pub(crate) mod records;
pub(crate) mod stored;
pub(crate) mod table;
pub(crate) mod unstored;
