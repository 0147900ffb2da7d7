//! TLS: the crypto provider, PEM files, certificate verification and rustls configurations.
//!
//! - [`provider`] is the base of every rustls configuration. [`pem`] and [`certificate`] parse
//!   certificates and keys.
//! - For mTLS within the mesh, [`mutual`] builds configurations that present a [`credential`] and
//!   verify the other end with [`trust`]. `trust` chooses the root [`bundle`] for an identity, and
//!   caches its results in [`chain_cache`].
//! - For ordinary TLS, such as the HTTP API and etcd, [`client_files`] and [`server_files`] build
//!   configurations from PEM files, which [`reloading`] reads again when they change.
//! - [`expiry_metrics`] reports certificates that are about to expire.

pub(crate) mod bundle;
pub(crate) mod certificate;
pub(crate) mod chain_cache;
pub(crate) mod client_files;
pub(crate) mod credential;
pub(crate) mod expiry_metrics;
pub(crate) mod mutual;
pub(crate) mod pem;
pub(crate) mod provider;
pub(crate) mod reloading;
pub(crate) mod server_files;
pub(crate) mod trust;
