//! What servers and agents both run.

pub(crate) mod address;
pub(crate) mod api;
pub(crate) mod auth;
mod browser_guard;
mod connection_limiter;
pub(crate) mod dns;
mod http_listener;
pub(crate) mod listeners;
pub(crate) mod local_user;
pub(crate) mod member;
pub(crate) mod protocol;
pub(crate) mod registry;
pub(crate) mod running_clock;
pub(crate) mod server;
mod tls;
