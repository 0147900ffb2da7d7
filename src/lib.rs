//! An embeddable service mesh that speaks Consul's cluster peering protocol. Each cluster keeps its
//! own keys, catalog and policy. Two clusters connect chosen services by exchanging one peering
//! token.
//!
//! A [`Cluster`] is one autonomous mesh. A [`Workload`] is one service identity in a cluster: it
//! makes and accepts mTLS connections, and enforces intentions.
//!
//! ```
//! use axum::{Extension, Router, routing::get};
//! use meshpact::{Caller, Cluster, Consumer, Source, Target};
//!
//! # #[tokio::main] async fn main() -> meshpact::Result<()> {
//! let east = Cluster::builder("east").gateway("127.0.0.1:0").start().await?;
//! let west = Cluster::builder("west").start().await?;
//! let token = east.peerings().generate_token("west").await?;
//! west.peerings().establish("east", &token).await?;
//!
//! east.exports().add("api", Consumer::peer("west")).await?;
//! east.intentions().allow(Source::peer("west", "web"), "api").await?;
//!
//! let hello = async |Extension(caller): Extension<Caller>| format!("hello, {caller}");
//! let api = east.workload("api").await?;
//! tokio::spawn(api.listen("127.0.0.1:0").await?.serve_http(Router::new().route("/", get(hello))));
//!
//! let web = west.workload("web").await?;
//! let reply = web.http_client().get(Target::peer("east", "api"), "/").await?;
//! assert_eq!(reply.into_body().bytes(1024).await?, "hello, web@west");
//! # Ok(()) }
//! ```
//!
//! A mesh is made of six [`parts`], and [`MeshBuilder`] mixes built-in, remote and your own parts.
//!
//! The library does not start a runtime, installs nothing global, and reads no environment variable
//! unless it is asked to. It logs through `tracing`. Its timers and its wall clock follow tokio's
//! clock, so `tokio::time::pause` works in tests.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` | [`Caller`] as an axum 0.8 extractor, and the caller's address as `ConnectInfo` |
//! | `tonic` | The caller's address in tonic 0.14's `Request::remote_addr`, and mesh streams for tonic's own server |
//! | `egress` | `Forward::to_origin`: a proxy to an HTTP or HTTPS server outside the mesh |
//! | `opentelemetry` | The mesh's spans in the traces of `tracing-opentelemetry` |
//! | `prometheus-client` | [`Metrics`] as a collector for a `prometheus-client` registry |
//! | `testing` | `testing`: fake `Caller`s, and peered clusters that a test can disconnect |
//! | `remote` | `Remote`: the same mesh over the HTTP API of a meshpact server or a Consul agent |
//! | `server` | `Server`: that HTTP API and DNS for a cluster, with ACLs, health checks, a key-value store and the web page |
//! | `redb` | `parts::RedbStore`: a store on disk |
//! | `etcd` | `parts::EtcdStore`: a store that several servers share |
//! | `spiffe` | `parts::WorkloadApi`: identities from a SPIFFE Workload API, such as SPIRE's |
//! | `vault` | `parts::VaultCa`: certificates from Vault's PKI engine |
//! | `cli` | The `meshpact` program |
//! | `rustls_0_23` | rustls configurations, for a proxy that runs TLS itself |

#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unreachable_pub)]
#![warn(
    clippy::expect_used,
    clippy::missing_errors_doc,
    clippy::panic,
    clippy::print_stderr,
    clippy::print_stdout,
    clippy::unwrap_used
)]
// Some code in the modules declared before `server` is called only by the server. Those modules may
// not mention the `server` feature, so that code looks dead in a build without the feature. A build
// with the feature still reports all dead code.
#![cfg_attr(not(feature = "server"), allow(dead_code))]

// Each module may import only the modules that are declared before it. `tests/architecture.rs`
// enforces that order. The re-exports in this file are exempt.
mod runtime;

pub mod model;

mod tls;

mod policy;

/// The traits that a mesh is made of, and the types that their implementations need.
///
/// Pass your own implementation of any of these traits to [`ClusterBuilder`] or [`MeshBuilder`].
/// Each part can be replaced or wrapped independently of the others, and each trait is implemented
/// for `Arc<T>`.
///
/// Each read method returns a [`Watch`]. Create it with [`Watch::fixed`], or update it through a
/// [`Publisher`](parts::Publisher) or a [`KeyedPublisher`](parts::KeyedPublisher). An error from a
/// part reaches the caller with its [`ErrorKind`] unchanged.
pub mod parts {
    // `src/parts/` contains only the traits. The built-in implementations live elsewhere, and are
    // re-exported below.
    pub(crate) mod catalog;
    pub(crate) mod collector;
    pub(crate) mod config;
    pub(crate) mod connector;
    pub(crate) mod dns;
    pub(crate) mod exports;
    pub(crate) mod external_ca;
    pub(crate) mod forwarding;
    pub(crate) mod identity;
    pub(crate) mod intentions;
    pub(crate) mod keys;
    pub(crate) mod peering_streams;
    pub(crate) mod peering_token;
    pub(crate) mod peerings;
    pub(crate) mod store;
    pub(crate) mod transaction;

    pub use self::{
        catalog::{Catalog, Registry},
        collector::TrafficCollector,
        config::{Config, ConfigWriter},
        connector::{ConnectRequest, Connector, Socket},
        dns::Dns,
        exports::Exports,
        external_ca::ExternalCa,
        identity::{CertificateRequest, Identity, IssuedCertificate},
        intentions::Intentions,
        keys::{KeySource, Signer},
        peering_streams::{PeeringStreamRoutes, StreamRoute},
        peerings::{PeeringWriter, Peerings},
        store::{Commit, Entry, Outcome, Snapshot, Store},
        transaction::{Condition, Operation, Transaction},
    };
    #[cfg(feature = "vault")]
    pub use crate::cluster::ca::vault::{VaultCa, VaultCaBuilder};
    #[cfg(feature = "etcd")]
    pub use crate::cluster::store::etcd::{EtcdStore, builder::EtcdBuilder};
    #[cfg(feature = "redb")]
    pub use crate::cluster::store::redb::RedbStore;
    #[cfg(feature = "spiffe")]
    pub use crate::workload_api::{WorkloadApi, WorkloadApiBuilder};
    pub use crate::{
        cluster::{
            ca::{
                authority::{Authority, AuthorityBuilder},
                files::FileCa,
            },
            store::memory::MemoryStore,
        },
        mesh::Parts,
        model::{config::change::ConfigChange, instance::Instances},
        policy::{
            config_snapshot::EntryMap,
            exports::{set::ExportSet, view::ServiceSet},
            intentions::{decision::Decision, policy::Policy},
        },
        runtime::persistent_map::{MapChange, PersistentMap},
        runtime::{
            BoxFuture,
            expiry::Expiry,
            lifecycle::{Lifecycle, StopOnDrop},
            watch::{KeyedPublisher, PublishBatch, Publisher},
        },
        tls::bundle::{PeerBundle, TrustBundle},
    };
}

/// The values that [`Metrics::families`] and [`Figures`] return, for a program that passes them to
/// its own metrics system.
pub mod metrics {
    pub use crate::model::{
        metrics::family::{Family, Kind, Sample, Value},
        traffic::{
            histogram::{Bucket, Histogram},
            status_class::StatusClass,
        },
    };
}

mod mesh;

mod dataplane;

mod cluster;

#[cfg(feature = "spiffe")]
mod workload_api;

#[cfg(feature = "remote")]
mod consul_api;

#[cfg(feature = "remote")]
mod feed;

#[cfg(feature = "remote")]
mod remote;

#[cfg(feature = "server")]
mod server;

#[cfg(feature = "testing")]
pub mod testing;

#[cfg(all(fuzzing, feature = "server"))]
#[doc(hidden)]
pub mod fuzzing;

/// Compiles the examples in the embedding guide.
#[cfg(all(doctest, feature = "remote"))]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingGuide;

/// Compiles the examples in the guide to services.
#[cfg(all(doctest, unix, feature = "axum", feature = "remote"))]
#[doc = include_str!("../docs/services.md")]
struct ServicesGuide;

/// Compiles the examples in the guide to identity.
#[cfg(all(doctest, feature = "remote", feature = "spiffe"))]
#[doc = include_str!("../docs/identity.md")]
struct IdentityGuide;

/// Compiles the examples in the guide to proxies.
#[cfg(all(doctest, feature = "egress"))]
#[doc = include_str!("../docs/proxies.md")]
struct ProxiesGuide;

#[cfg(feature = "axum")]
pub use self::dataplane::proxy::axum_layer::{AxumLayer, AxumService};
#[cfg(feature = "egress")]
pub use self::dataplane::proxy::origin_client::OriginClient;
#[cfg(feature = "rustls_0_23")]
pub use self::dataplane::workload::rustls_0_23;
#[cfg(feature = "server")]
pub use self::server::node::{builder::ServerBuilder, config::NodeConfig, server::Server};
pub use self::{
    cluster::{Cluster, builder::ClusterBuilder},
    dataplane::{
        http::{body::Body, service::HttpService},
        proxy::{
            admin::Admin,
            forward::{Forward, forward},
            gateway::{Gateway, GatewayBuilder},
            layers::ProxyService,
            normalize::{MakeNormalize, Normalize},
            relay::relay,
            sidecar::{Sidecar, builder::SidecarBuilder, definition::SidecarDefinition},
        },
        routing::endpoint::Endpoint,
        workload::{
            Workload,
            authorize_layer::{Authorize, AuthorizeLayer},
            caller::Caller,
            http_client::{Channel, HttpClient},
            listener::{Listener, builder::ListenerBuilder, readiness::Readiness, serve::Serve},
            stream::{InboundStream, OutboundStream},
        },
    },
    mesh::{
        Mesh,
        builder::MeshBuilder,
        catalog::{CatalogHandle, Query},
        config::ConfigHandle,
        exports::ExportsHandle,
        http_proxy::HttpProxy,
        intentions::{IntentionsHandle, Verdict},
        peerings::PeeringsHandle,
        registration::Registration,
    },
    model::{
        files::{Files, settings::Setting},
        metrics::Metrics,
        peering::status::{Peering, PeeringState},
        target::{Consumer, Source, Target},
        traffic::{
            edge::{Edge, Observer},
            figures::Figures,
        },
        tunnel::Tunnel,
    },
    parts::{
        identity::Rotation,
        peering_token::Token,
        peerings::{EstablishRequest, TokenRequest},
    },
    policy::{
        intentions::{
            cases::IntentionCase,
            normalize::{Refusal, normalize},
        },
        plan::{Effect, EffectSign, Plan},
        why::{Diagnosis, Finding, Remedy, Step},
    },
    runtime::{
        error::{Error, ErrorKind, Result},
        limits::Limits,
        reset::Reset,
        signal::shutdown_signal,
        watch::{Permit, Watch, WatchStream},
    },
};
#[cfg(feature = "remote")]
pub use self::{
    consul_api::archive::Archive,
    remote::{
        Remote, acl,
        builder::RemoteBuilder,
        kv::{KvEntry, KvHandle},
        nodes::NodesHandle,
        operator::{Maintenance, Member, OperatorHandle},
        snapshots::{Progress, SnapshotsHandle},
    },
};
