//! The peerings and their imports, as they are stored and as they are indexed in memory.

pub(crate) mod activity;
pub(crate) mod feeds;
pub(crate) mod handover;
pub(crate) mod import_table;
pub(crate) mod record;
pub(crate) mod table;
