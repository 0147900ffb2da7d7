//! Typed builders and views for every kind of config entry.
//!
//! | Type | Kind | Sets |
//! |---|---|---|
//! | [`ServiceIntentions`] | `service-intentions` | Who may call a service |
//! | [`ExportedServices`] | `exported-services` | Which peers and partitions can see a service |
//! | [`ServiceDefaults`] | `service-defaults` | A service's protocol, rate limits and upstream settings |
//! | [`ProxyDefaults`] | `proxy-defaults` | The defaults for every service |
//! | [`ServiceRouter`] | `service-router` | Routes by path, method, headers and query |
//! | [`ServiceSplitter`] | `service-splitter` | Weighted splits |
//! | [`ServiceResolver`] | `service-resolver` | Subsets, redirects, failover and load balancing |
//! | [`SamenessGroup`] | `sameness-group` | Partitions and peers with interchangeable services |
//! | [`GatewayNetworks`] | `gateway-networks` | The networks that gateways listen on |
//! | [`MeshConfig`] | `mesh` | TLS versions, request normalisation and peering |
//!
//! # Writing
//!
//! Pass a builder to [`ConfigHandle::write`](crate::ConfigHandle::write), or a tuple of builders to
//! write them atomically.
//!
//! ```
//! # #[tokio::main] async fn main() -> meshpact::Result<()> {
//! # let mesh = meshpact::Cluster::builder("east").start().await?;
//! use meshpact::model::{
//!     Protocol,
//!     policy::{Permission, ServiceDefaults, ServiceIntentions},
//! };
//!
//! let defaults = ServiceDefaults::new("api").protocol(Protocol::Http);
//! let intentions = ServiceIntentions::new("api")
//!     .allow("jobs")
//!     .permissions("web", [Permission::allow().path_prefix("/v1/")]);
//! mesh.config().write((defaults, intentions)).await?;
//! # Ok(()) }
//! ```
//!
//! Setters do not return errors. An entry is validated when it is built or written, by the same
//! code that validates a file. An error names the field as a file spells it, and each setter's
//! documentation gives that spelling.
//!
//! ```
//! use meshpact::model::policy::{Route, ServiceRouter};
//!
//! let router = ServiceRouter::new("api").route(Route::new().path_prefix("v2"));
//! let error = router.build().unwrap_err();
//! assert_eq!(error.field(), Some("Routes[0].Match.HTTP.PathPrefix"));
//! ```
//!
//! # Reading and changing
//!
//! Each builder is also a *view*, which means that it has getters with which to read an existing
//! entry. As with [`std::process::Command`], the getters start with `get_`.
//! Get a view from [`ConfigHandle::read`](crate::ConfigHandle::read), or convert a
//! [`ConfigEntry`](super::ConfigEntry) with `try_from`. A view keeps all of the entry's fields,
//! including those that only tune Envoy and have no getter, so writing it back loses nothing.
//!
//! ```
//! # #[tokio::main] async fn main() -> meshpact::Result<()> {
//! # let mesh = meshpact::Cluster::builder("east").start().await?;
//! use std::time::Duration;
//!
//! use meshpact::model::policy::ServiceResolver;
//!
//! let config = mesh.config();
//! let timeout = Duration::from_secs(3);
//! config
//!     .update(ServiceResolver::new("api"), |resolver| resolver.request_timeout(timeout))
//!     .await?;
//!
//! let resolver = config.read::<ServiceResolver>("api").await?.unwrap();
//! assert_eq!(resolver.get_request_timeout(), Some(timeout));
//! # Ok(()) }
//! ```

// Every public type here wraps a `Fields`, which holds unvalidated values in the layout of a file.
// The schema and its validation therefore exist only once, in `model::config`. `accessors`
// generates a setter and a getter for each field, and `entry` converts to and from `ConfigEntry`.
// The other files each declare the types of one or two kinds.
mod accessors;
mod circuit_breaking;
mod defaults;
mod entry;
mod exports;
mod fields;
mod http;
mod intentions;
mod mesh;
mod networks;
mod resolver;
mod resolver_hash;
mod router;
mod sameness;
mod splitter;

pub use self::{
    circuit_breaking::{PassiveHealthCheck, UpstreamLimits},
    defaults::{
        CallerLimit, ProxyDefaults, RateLimits, RouteRateLimit, ServiceDefaults, UpstreamSettings,
    },
    entry::{IntoEntries, TypedEntry},
    exports::{Export, ExportedServices},
    http::{HeaderEdits, HeaderMatch, QueryMatch},
    intentions::{Intention, Permission, ServiceIntentions},
    mesh::MeshConfig,
    networks::{GatewayNetworks, Network},
    resolver::{Destination, ServiceResolver, Subset},
    resolver_hash::HashPolicy,
    router::{Route, ServiceRouter},
    sameness::{Member, SamenessGroup},
    splitter::{ServiceSplitter, Split},
};
pub use super::config::{
    defaults::GatewayMode,
    mesh::{EscapedSlashes, TlsVersion, Underscores},
    resolver::Balancing,
    router::RetryOn,
};
