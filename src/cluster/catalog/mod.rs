//! The built-in catalog, which is kept in the store.

pub(crate) mod by_node;
pub(crate) mod layered;
pub(crate) mod nodes;
mod records;
pub(crate) mod stored;
pub(crate) mod table;
pub(crate) mod unstored;
