//! Calls across a peering, with Envoy in the places of Consul's sidecars and mesh gateway, and with curl,
//! grpcurl and h2load as clients.

mod application;
mod bootstrap;
mod calls;
mod client;
mod consul;
mod fixture;
mod forgery;
mod load;
