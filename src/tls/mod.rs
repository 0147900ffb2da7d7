//! TLS: the crypto provider, PEM files, certificate verification and the rustls configurations for mTLS.

pub(crate) mod bundle;
pub(crate) mod certificate;
pub(crate) mod chain_cache;
pub(crate) mod client_files;
pub(crate) mod credential;
pub(crate) mod expiry_metrics;
pub(crate) mod mutual;
pub(crate) mod pem;
pub(crate) mod provider;
mod reloading;
pub(crate) mod server_files;
pub(crate) mod trust;
