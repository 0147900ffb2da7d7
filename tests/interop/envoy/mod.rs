//! Sends traffic across a peering, with Envoy in the roles of Consul's sidecars and mesh gateway,
//! and with curl, grpcurl and h2load as clients.
//!
//! The tests are in `calls`, `forgery` and `load`. `fixture` sets up the two clusters,
//! `application` is the service being called, and `client` calls it. `consul` configures Envoy as
//! Consul would, using the building blocks in `bootstrap`.

mod application;
mod bootstrap;
mod calls;
mod client;
mod consul;
mod fixture;
mod forgery;
mod load;
