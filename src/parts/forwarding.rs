//! Implements the traits in `parts` for `Arc<T>` and `WithOwner<T>`, by forwarding to `T`.
//!
//! Every method is forwarded, including those that have a default. A method that is added to a
//! trait must be added here too, which `clippy::missing_trait_methods` checks.

#![warn(clippy::missing_trait_methods)]

use std::{any::Any, io, net::IpAddr, ops::Deref, sync::Arc, time::Duration};

use rustls_pki_types::CertificateDer;

use super::{
    catalog::{Catalog, Registry},
    collector::TrafficCollector,
    config::{Config, ConfigWriter},
    connector::{ConnectRequest, Connector, Socket},
    dns::Dns,
    exports::Exports,
    external_ca::ExternalCa,
    identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
    intentions::Intentions,
    keys::{KeySource, Signer},
    peering_streams::{PeeringStreamRoutes, StreamRoute},
    peerings::{PeeringWriter, Peerings},
    store::{Commit, Outcome, Snapshot, Store},
    transaction::Transaction,
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, ServiceKey, SpiffeId,
        instance::Instances, peering::status::Peering, traffic::edge::Edge,
    },
    policy::{
        config_snapshot::EntryMap,
        exports::{set::ExportSet, view::ServiceSet},
        intentions::policy::Policy,
    },
    runtime::{BoxFuture, error::Result, expiry::Expiry, watch::Watch},
    tls::bundle::{PeerBundle, TrustBundle},
};

/// A part, together with the owner of the tasks that keep the part up to date.
pub(crate) struct WithOwner<T: ?Sized> {
    part: Arc<T>,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl<T: ?Sized> WithOwner<T> {
    pub(crate) fn new(part: &Arc<T>, owner: &Arc<dyn Any + Send + Sync>) -> Self {
        Self {
            part: part.clone(),
            _owner: owner.clone(),
        }
    }
}

impl<T: ?Sized> Deref for WithOwner<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.part
    }
}

/// Implements a trait for `Arc<T>` and `WithOwner<T>`, given the signatures of its methods.
macro_rules! forward {
    ($($part:ident $methods:tt)+) => {$(
        forward!(@for Arc, $part $methods);
        forward!(@for WithOwner, $part $methods);
    )+};
    (@for $pointer:ident, $part:ident {
        $(fn $method:ident($($argument:ident: $type:ty),*) -> $output:ty;)+
    }) => {
        impl<T: $part + ?Sized> $part for $pointer<T> {$(
            fn $method(&self, $($argument: $type),*) -> $output {
                T::$method(self, $($argument),*)
            }
        )+}
    };
}

type OpenWatch<'a, T> = BoxFuture<'a, Result<Watch<T>>>;

forward! {
    Catalog {
        fn services(scope: Scope) -> OpenWatch<'_, Vec<ServiceKey>>;
        fn service_set(scope: Scope) -> OpenWatch<'_, ServiceSet>;
        fn instances(service: ServiceKey) -> OpenWatch<'_, Instances>;
        fn mesh_instances(service: ServiceKey) -> OpenWatch<'_, Instances>;
        fn gateways(partition: Partition) -> OpenWatch<'_, Instances>;
        fn registry() -> Option<&dyn Registry>;
    }
    Config {
        fn entries(kind: ConfigKind, partition: Partition) -> OpenWatch<'_, Vec<ConfigEntry>>;
        fn entry_map(kind: ConfigKind, partition: Partition) -> OpenWatch<'_, EntryMap>;
        fn entry(key: ConfigKey) -> OpenWatch<'_, Option<ConfigEntry>>;
        fn routed_from(service: ServiceKey) -> BoxFuture<'_, Result<Option<Watch<Vec<ServiceKey>>>>>;
        fn partitions() -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>>;
        fn writer() -> Option<&dyn ConfigWriter>;
    }
    Identity {
        fn roots() -> OpenWatch<'_, TrustBundle>;
        fn issue(request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>>;
        fn rotate(rotation: Rotation) -> BoxFuture<'_, Result<()>>;
    }
    ExternalCa {
        fn chain() -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>>;
        fn sign(request: CertificateRequest) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>>;
    }
    KeySource {
        fn key_for(id: SpiffeId) -> BoxFuture<'_, Result<Option<Arc<dyn Signer>>>>;
    }
    Intentions {
        fn policy(destination: ServiceKey) -> OpenWatch<'_, Policy>;
    }
    Exports {
        fn exports(partition: Partition) -> OpenWatch<'_, ExportSet>;
    }
    Peerings {
        fn list(partition: Partition) -> OpenWatch<'_, Vec<Peering>>;
        fn bundles(partition: Partition) -> OpenWatch<'_, Vec<PeerBundle>>;
        fn writer() -> Option<&dyn PeeringWriter>;
    }
    PeeringStreamRoutes {
        fn routes(partition: Partition) -> OpenWatch<'_, Vec<StreamRoute>>;
    }
    TrafficCollector {
        fn collect(partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>>;
    }
    Store {
        fn is_shared() -> bool;
        fn is_durable() -> bool;
        fn snapshot() -> BoxFuture<'_, Result<Snapshot>>;
        fn commit(transaction: Transaction) -> BoxFuture<'_, Result<Outcome>>;
        fn changes(revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>>;
        fn grant_lease(ttl: Duration) -> BoxFuture<'_, Result<u64>>;
        fn renew_lease(lease: u64) -> BoxFuture<'_, Result<()>>;
        fn revoke_lease(lease: u64) -> BoxFuture<'_, Result<()>>;
        fn certificate_expiries() -> Vec<Expiry>;
    }
    Dns {
        fn look_up(host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>>;
    }
    Connector {
        fn connect(request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>>;
    }
}
