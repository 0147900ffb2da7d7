//! The built-in stores, and the replica through which the cluster reads and writes its records.

#[cfg(feature = "etcd")]
pub(crate) mod etcd;
mod generation;
pub(crate) mod health;
mod local;
pub(crate) mod memory;
pub(crate) mod record;
#[cfg(feature = "redb")]
pub(crate) mod redb;
pub(crate) mod replica;
pub(crate) mod restore;
mod writability;
pub(crate) mod writer;
