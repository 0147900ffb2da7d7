//! Tests against a real Kubernetes API server, which `api_server` starts. No pod ever runs.

mod api_server;
mod login;
