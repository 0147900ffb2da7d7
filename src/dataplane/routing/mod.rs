//! Turns config entries and instances into the endpoints that a call may use, and decides which
//! endpoint to try first.
//!
//! A route table is compiled for each upstream, and recompiled when its inputs change:
//!
//! - `inputs` gives the route table's compiler access to the catalog, config entries, exports and
//!   trust bundles.
//! - `dynamic_watch` opens the watches that the compiler turns out to need, and then reruns the
//!   compiler.
//! - `table` is the compiler and its result. It takes the caller's overrides from
//!   `upstream_settings`, and each destination's `endpoint`s from `discovery`. `backend_cache` reuses
//!   what has not changed since the previous table.
//!
//! For each `call`, the table picks a route `target`, which is one weighted share of one route. The
//! target tries one `backend` (an endpoint with its connection pools and health) after another.
//!
//! - Each failover `tier` decides the order of its backends. `balancer` makes the weighted choices,
//!   and `peak_ewma` estimates latencies. For consistent hashing, `hash_key` computes a call's key
//!   with `stable_hash`, and `hash_table` maps the key to a backend.
//! - Outlier detection: a `candidate` compares an endpoint with its siblings, and `outlier` decides
//!   whether to eject it. An `ejection` lasts for some time, and covers a `path_scope`. `dial` paces
//!   connection attempts, and finishes one whose caller has given up.
//! - `breaker` enforces a caller's limits for an upstream, and `retry_budget` limits its retries.
//! - `per_caller` keeps such state apart for each caller whose requests a proxy forwards.
//! - `diagnose` explains why a service has no instances.

pub(crate) mod backend;
mod backend_cache;
mod balancer;
pub(crate) mod breaker;
pub(crate) mod call;
pub(crate) mod candidate;
pub(crate) mod diagnose;
mod dial;
pub(crate) mod discovery;
pub(crate) mod dynamic_watch;
mod ejection;
pub(crate) mod endpoint;
pub(crate) mod hash_key;
mod hash_table;
pub(crate) mod inputs;
pub(crate) mod latency_profile;
pub(crate) mod outlier;
mod path_scope;
mod peak_ewma;
mod per_caller;
mod retry_budget;
pub(crate) mod stable_hash;
pub(crate) mod table;
pub(crate) mod target;
mod tier;
mod upstream_settings;
