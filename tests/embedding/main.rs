//! Tests of the library together with the stack of a host program: tower, axum, tonic, reqwest, and
//! the host's own parts and telemetry.
//!
//! - Serving and calling: `serving`, `listener_health`, `clients` and `grpc`.
//! - Proxies: `defined_sidecar`, `layers` and `own_proxy`.
//! - Parts and policy: `mixed_parts`, `served_catalog`, `locality` and `typed_policy`.
//! - Telemetry: `metrics` and `traces`.
//! - `test_helpers` covers the `testing` feature, and `examples` runs the examples that join a
//!   server or stand at the edge of the mesh.

#[path = "../support/mod.rs"]
mod support;

mod clients;
mod defined_sidecar;
#[cfg(feature = "server")]
mod examples;
mod grpc;
mod layers;
#[cfg(feature = "server")]
mod listener_health;
#[cfg(feature = "server")]
mod locality;
mod metrics;
mod mixed_parts;
mod own_proxy;
#[cfg(feature = "server")]
mod served_catalog;
mod serving;
#[cfg(feature = "testing")]
mod test_helpers;
mod traces;
mod typed_policy;
