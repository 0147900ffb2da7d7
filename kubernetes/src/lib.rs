//! meshpact on Kubernetes.
//!
//! [`KubernetesCatalog`] lists Services and their EndpointSlices as a mesh's instances, and
//! [`KubernetesConfig`] reads Consul's custom resources as its config entries. With these two parts, a proxy
//! or an operator can export a Kubernetes service to a peer, and needs no meshpact server:
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! use meshpact::{Cluster, Sidecar, Target};
//! use meshpact_kubernetes::{KubernetesCatalog, KubernetesConfig};
//!
//! let client = kube::Client::try_default().await?;
//! let cluster = Cluster::builder("east")
//!     .catalog(KubernetesCatalog::builder(client.clone()).watch().await?)
//!     .config(KubernetesConfig::watch(client, "meshpact").await?)
//!     .gateway("10.0.0.7:8443")
//!     .start()
//!     .await?;
//! // This process stands in for the Service `db`, whose pods know nothing of the mesh.
//! let db = Sidecar::define(&cluster, Target::from("db").namespace("shop"))
//!     .application("db.shop.svc:5432")
//!     .bind("127.0.0.1:0")
//!     .await?
//!     .start()
//!     .await?;
//! # Ok(()) }
//! ```
//!
//! Each Kubernetes namespace is the mesh's namespace of the same name, in the partition `default`. As with
//! any user of `kube`, your program chooses the version feature of `k8s-openapi` and the TLS features of
//! `kube`.
//!
//! The feature `program` builds `meshpact-kubernetes`, which the Helm chart runs. It has the controller that
//! keeps a meshpact server in step with the same sources, the webhook that injects sidecars, and the sidecar.

#![warn(
    clippy::expect_used,
    clippy::missing_errors_doc,
    clippy::panic,
    clippy::unwrap_used,
    unreachable_pub
)]

mod catalog;
mod collection;
mod config;
mod error;
mod labels;
mod object;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod program;

pub use self::{
    catalog::{CatalogBuilder, KubernetesCatalog},
    config::KubernetesConfig,
};
