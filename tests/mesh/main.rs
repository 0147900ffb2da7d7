//! Tests of the library through its public API, over real sockets and real TLS.
//!
//! Each module covers one area:
//!
//! - Certificates and TLS: `authority`, `external_ca`, `host_keys`, `leaf_validity`, `ordinary_ids`,
//!   `rotation`, `trust` and `workload_api`.
//! - Catalog and config: `catalog`, `config`, `config_files`, `names` and `watches`.
//! - Access control: `intention_cases`, `requests`, `revocation` and `tunnels`.
//! - Data plane: `capacity`, `gateway`, `http`, `lifecycle` and `relay`.
//! - Peering: `peering`, `replication` and `token`.
//! - Stores: `data_directory`, `store` and `store_faults`.
//! - Embedding in a host program: `custom_parts`, `custom_stack` and `mistakes`.
//! - Documentation: `docs` and `examples`.
//!
//! `properties` holds the property-based tests.

#[path = "../support/store_contract.rs"]
mod store_contract;
#[path = "../support/mod.rs"]
mod support;

mod authority;
mod capacity;
mod catalog;
mod config;
mod config_files;
mod custom_parts;
mod custom_stack;
#[cfg(feature = "redb")]
mod data_directory;
mod docs;
mod examples;
mod external_ca;
mod gateway;
mod host_keys;
mod http;
mod intention_cases;
mod leaf_validity;
mod lifecycle;
mod mistakes;
mod names;
mod ordinary_ids;
mod peering;
mod properties;
mod relay;
mod replication;
mod requests;
mod revocation;
mod rotation;
mod store;
mod store_faults;
mod token;
mod trust;
mod tunnels;
mod watches;
#[cfg(all(feature = "spiffe", unix))]
mod workload_api;
