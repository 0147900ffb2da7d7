//! The library through its public API, over real sockets and real TLS.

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
mod gateway;
mod http;
mod intention_cases;
mod leaf_validity;
mod lifecycle;
mod mistakes;
mod names;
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
