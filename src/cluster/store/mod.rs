//! The built-in stores, and the replica through which the cluster reads and writes its records.
//!
//! Three modules implement [`Store`](crate::parts::Store): `memory`, `redb` (on disk) and `etcd`.
//! The first two run in this process and share their logic, which is in `local`.
//!
//! A *record* is one stored value with its create and modify indexes. A *revision* is the store's
//! own count of its commits. An *index* is the version number that the API reports, as in Consul: a
//! revision plus an offset that only a snapshot restore changes.
//!
//! The other modules work on top of any store:
//!
//! - `replica` keeps a copy of every record in memory, and feeds the tables that index them.
//! - `writer` turns one write into a compare-and-swap transaction.
//! - `record` defines how a record is encoded, and how a large one is split into chunks.
//! - `generation` and `restore` replace all records atomically from a snapshot.
//! - `health` and `writability` track whether the store can be reached and whether it accepts
//!   writes.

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
