//! An embeddable service mesh. Clusters that each keep their own keys, catalog and policy connect
//! chosen services by exchanging one token, over Consul's cluster peering protocol.
//!
//! A [`Cluster`] is one autonomous mesh. A [`Workload`] is one service identity in it, which connects
//! and accepts with mTLS and enforces intentions.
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
//! The library starts no runtime, installs nothing global and reads no environment. It logs through
//! `tracing`. Its timers and its idea of the date follow tokio's clock, so `tokio::time::pause` works.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` | [`Caller`] as an extractor |
//! | `remote` | `Remote`: the same mesh over the HTTP API of a meshpact server or a Consul agent |
//! | `server` | `Server`: that HTTP API and DNS for a cluster, with ACLs, health checks, a key-value store and the web page |
//! | `redb` | `parts::RedbStore`: a store on disk |
//! | `etcd` | `parts::EtcdStore`: a store that several servers share |
//! | `cli` | The `meshpact` program |
//! | `rustls_0_23` | rustls configurations, for a proxy that runs TLS itself |

#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unreachable_pub)]
#![warn(clippy::expect_used, clippy::panic, clippy::print_stderr, clippy::print_stdout, clippy::unwrap_used)]

// Each of these imports only from those above it.
mod base;

pub mod model;

mod files;
mod net;
mod store;
mod telemetry;

mod catalog;
mod config;
mod identity;

mod exports;
mod intentions;
mod routing;

mod peering;

mod explain;

mod mesh;

mod workload;

mod proxy;

mod cluster;

#[cfg(feature = "remote")]
mod remote;

#[cfg(feature = "server")]
mod server;

#[cfg(all(fuzzing, feature = "server"))]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(feature = "remote")]
pub use self::remote::{Archive, KvEntry, KvHandle, Progress, Remote, RemoteBuilder, SnapshotsHandle, acl};
#[cfg(feature = "server")]
pub use self::server::{Server, ServerBuilder};
#[cfg(feature = "rustls_0_23")]
pub use self::workload::rustls_0_23;
pub use self::{
    base::{
        error::{Error, ErrorKind, Result},
        limits::Limits,
        reset::Reset,
        watch::{Permit, Watch},
    },
    cluster::{Cluster, ClusterBuilder},
    explain::{Diagnosis, Effect, Finding, Plan, Remedy, Step},
    files::Files,
    identity::Rotation,
    intentions::{IntentionCase, Refusal},
    mesh::{
        CatalogHandle, ConfigHandle, ExportsHandle, IntentionsHandle, Mesh, PeeringsHandle, Query,
        Registration, Verdict,
    },
    model::target::{Consumer, Source, Target},
    peering::{EstablishRequest, Peering, PeeringState, Token, TokenRequest},
    proxy::{Admin, Gateway, GatewayBuilder, Sidecar, relay},
    routing::Endpoint,
    telemetry::{Edge, Figures, Metrics, Observer},
    workload::{
        Body, Caller, Channel, HttpClient, HttpService, InboundStream, Listener, OutboundStream, Workload,
    },
};

/// The traits that a cluster is made of, and what their implementations need.
///
/// Pass your own to [`ClusterBuilder`]; each can be replaced alone. Reads return a [`Watch`], which
/// you make with [`Watch::fixed`] or feed through a [`Publisher`](parts::Publisher).
pub mod parts {
    #[cfg(feature = "redb")]
    pub use crate::store::RedbStore;
    #[cfg(feature = "etcd")]
    pub use crate::store::{EtcdBuilder, EtcdStore};
    pub use crate::{
        base::{BoxFuture, expiry::Expiry, watch::Publisher},
        catalog::{Catalog, Instances, Registry},
        config::{Config, ConfigChange, ConfigWriter},
        exports::{ExportSet, Exports},
        identity::{
            Authority, AuthorityBuilder, CertificateRequest, Identity, IssuedCertificate, PeerBundle,
            TrustBundle,
        },
        intentions::{Decision, Intentions, Policy},
        net::Dns,
        peering::{PeeringWriter, Peerings},
        store::{Commit, Condition, Entry, MemoryStore, Operation, Outcome, Snapshot, Store, Transaction},
    };
}
