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
//! The library does not start a runtime, installs nothing global, and reads no environment variable
//! unless it is asked to. It logs through `tracing`. Its timers and its wall clock follow tokio's
//! clock, so `tokio::time::pause` works in tests.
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
#![warn(
    clippy::expect_used,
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
// enforces that order.
mod runtime;

pub mod model;

mod tls;

mod policy;

/// The traits that a cluster is made of, and the types that their implementations need.
///
/// Pass your own implementation of any of these traits to [`ClusterBuilder`]. Each trait can be
/// replaced independently of the others. Each read method returns a [`Watch`], which you create
/// with [`Watch::fixed`] or update through a [`Publisher`](parts::Publisher).
pub mod parts {
    // `src/parts/` contains only the traits. The built-in implementations live elsewhere, and are
    // re-exported below.
    pub(crate) mod catalog;
    pub(crate) mod collector;
    pub(crate) mod config;
    pub(crate) mod dns;
    pub(crate) mod exports;
    pub(crate) mod identity;
    pub(crate) mod intentions;
    pub(crate) mod peering_streams;
    pub(crate) mod peering_token;
    pub(crate) mod peerings;
    pub(crate) mod store;
    pub(crate) mod transaction;

    pub use self::{
        catalog::{Catalog, Registry},
        config::{Config, ConfigWriter},
        dns::Dns,
        exports::Exports,
        identity::{CertificateRequest, Identity, IssuedCertificate},
        intentions::Intentions,
        peerings::{PeeringWriter, Peerings},
        store::{Commit, Entry, Outcome, Snapshot, Store},
        transaction::{Condition, Operation, Transaction},
    };
    #[cfg(feature = "etcd")]
    pub use crate::cluster::store::etcd::{EtcdStore, builder::EtcdBuilder};
    #[cfg(feature = "redb")]
    pub use crate::cluster::store::redb::RedbStore;
    pub use crate::{
        cluster::{
            ca::authority::{Authority, AuthorityBuilder},
            store::memory::MemoryStore,
        },
        model::{config::change::ConfigChange, instance::Instances},
        policy::{
            exports::set::ExportSet,
            intentions::{decision::Decision, policy::Policy},
        },
        runtime::{BoxFuture, expiry::Expiry, watch::Publisher},
        tls::bundle::{PeerBundle, TrustBundle},
    };
}

mod mesh;

mod dataplane;

mod cluster;

#[cfg(feature = "remote")]
mod consul_api;

#[cfg(feature = "remote")]
mod remote;

#[cfg(feature = "server")]
mod server;

#[cfg(all(fuzzing, feature = "server"))]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(feature = "rustls_0_23")]
pub use self::dataplane::workload::rustls_0_23;
#[cfg(feature = "server")]
pub use self::server::node::server::{Server, ServerBuilder};
pub use self::{
    cluster::{Cluster, builder::ClusterBuilder},
    dataplane::{
        http::{body::Body, service::HttpService},
        proxy::{
            admin::Admin,
            gateway::{Gateway, GatewayBuilder},
            relay::relay,
            sidecar::Sidecar,
        },
        routing::endpoint::Endpoint,
        workload::{
            Workload,
            caller::Caller,
            http_client::{Channel, HttpClient},
            listener::Listener,
            stream::{InboundStream, OutboundStream},
        },
    },
    mesh::{
        Mesh,
        catalog::{CatalogHandle, Query},
        config::ConfigHandle,
        exports::ExportsHandle,
        intentions::{IntentionsHandle, Verdict},
        peerings::PeeringsHandle,
        registration::Registration,
    },
    model::{
        files::Files,
        metrics::Metrics,
        peering::status::{Peering, PeeringState},
        target::{Consumer, Source, Target},
        traffic::{
            edge::{Edge, Observer},
            figures::Figures,
        },
    },
    parts::{
        identity::Rotation,
        peering_token::Token,
        peerings::{EstablishRequest, TokenRequest},
    },
    policy::{
        intentions::{cases::IntentionCase, normalize::Refusal},
        plan::{Effect, Plan},
        why::{Diagnosis, Finding, Remedy, Step},
    },
    runtime::{
        error::{Error, ErrorKind, Result},
        limits::Limits,
        reset::Reset,
        watch::{Permit, Watch},
    },
};
#[cfg(feature = "remote")]
pub use self::{
    consul_api::archive::Archive,
    remote::{
        Remote, acl,
        builder::RemoteBuilder,
        kv::{KvEntry, KvHandle},
        snapshots::{Progress, SnapshotsHandle},
    },
};
