//! Tests against real Kubernetes API servers. They need root, and `scripts/interop` runs them.

mod benchmark;
mod chart;
mod injection;
mod library;
mod outages;
mod resources;
mod support;
mod two_clusters;
