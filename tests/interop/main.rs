//! Interoperability tests, which run meshpact against other programs: Consul, Envoy, etcd, Patroni,
//! a browser and more. They are ignored by default. `scripts/interop` installs those programs and
//! runs the tests.
//!
//! `process` and `host` are the shared helpers that start programs and servers, and `manual` runs the
//! commands on a page of the docs. `python_driver` controls the Python peer in `peer/`. Every other
//! module here tests against one program or use case.

#[cfg(feature = "cli")]
#[allow(dead_code)]
#[path = "../api/harness.rs"]
mod api;
#[cfg(feature = "cli")]
mod consul_agent;
#[cfg(feature = "cli")]
mod consul_cli;
#[cfg(all(feature = "cli", unix))]
mod consul_tools;
#[cfg(feature = "cli")]
mod current_consul;
#[cfg(feature = "cli")]
mod deploy_config;
#[cfg(feature = "cli")]
mod differential;
#[cfg(feature = "cli")]
mod dig;
#[cfg(feature = "cli")]
mod envoy;
#[cfg(all(feature = "cli", unix))]
mod etcd;
#[cfg(feature = "cli")]
mod host;
#[cfg(all(feature = "cli", unix))]
mod kubernetes;
#[cfg(all(feature = "cli", unix))]
mod manual;
#[cfg(all(feature = "cli", unix))]
mod moving_from_consul;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod nat;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod other_user;
#[cfg(all(feature = "cli", unix))]
mod page;
#[cfg(all(feature = "cli", unix))]
mod patroni;
#[cfg(feature = "cli")]
mod previous_release;
#[cfg(feature = "cli")]
mod process;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod production;
#[cfg(feature = "cli")]
mod promtool;
#[cfg(feature = "cli")]
mod py_consul;
mod python_driver;
mod python_peer;
#[cfg(all(feature = "cli", unix))]
mod quickstart;
#[cfg(all(feature = "cli", unix))]
mod spire;
#[cfg(all(feature = "cli", unix))]
#[path = "../support/store_contract.rs"]
mod store_contract;
#[cfg(feature = "cli")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(all(feature = "cli", unix))]
mod vault;
