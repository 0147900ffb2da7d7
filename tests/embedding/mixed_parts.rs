//! Tests meshes that mix built-in, remote and custom parts. `publishers` tests the types with which
//! a custom part publishes its values, and `over_remote` the meshes that use a server's parts.

#[cfg(feature = "server")]
mod over_remote;
mod publishers;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use meshpact::{
    Cluster, Consumer, ErrorKind, Mesh, Peering, Result, Target, Watch,
    model::{Action, ConfigEntry, ConfigKind, Partition, Scope, ServiceKey},
    parts::{
        Authority, BoxFuture, Catalog, Config, ConfigWriter, ConnectRequest, Connector, Instances,
        Intentions, Lifecycle, PeerBundle, PeeringWriter, Peerings, Policy, Publisher, Registry,
        Socket,
    },
};
use tokio::net::TcpStream;

use crate::support::*;

/// Leaves the instances with the tag `private` out of a catalog.
struct HidePrivate(Arc<dyn Catalog>);

impl Catalog for HidePrivate {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        self.0.services(scope)
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            Ok(self.0.instances(service).await?.map(|all| {
                let mut public = all.clone();
                public.retain(|instance| !instance.service.tags.contains(&"private".into()));
                public
            }))
        })
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.0.gateways(partition)
    }

    fn registry(&self) -> Option<&dyn Registry> {
        self.0.registry()
    }
}

/// Denies every call while `is_on` is true, and otherwise follows `inner`.
struct KillSwitch {
    inner: Arc<dyn Intentions>,
    is_on: Watch<bool>,
}

impl Intentions for KillSwitch {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async move {
            let deny_all = Policy::new(&destination, Action::Deny, []);
            let policy = self.inner.policy(destination).await?;
            Ok(policy.combine(&self.is_on, move |policy, is_on| {
                if *is_on { &deny_all } else { policy }.clone()
            }))
        })
    }
}

/// Passes every call on to another config.
struct PassThrough(Arc<dyn Config>);

impl Config for PassThrough {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        self.0.entries(kind, partition)
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        self.0.writer()
    }
}

/// Connects as the system does, and records each address.
#[derive(Default)]
struct RecordingConnector(Mutex<Vec<SocketAddr>>);

impl Connector for RecordingConnector {
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        self.0.lock().unwrap().push(request.address);
        Box::pin(async move { Ok(Box::new(TcpStream::connect(request.address).await?) as _) })
    }
}

fn authority() -> Authority {
    Authority::builder("east").build().unwrap()
}

async fn allows(mesh: &Mesh, source: &str, destination: &str) -> bool {
    let policy = mesh.intentions().policy(destination).await.unwrap().get();
    let source = ServiceKey::new(source.parse().unwrap());
    policy.decide(&source).is_allowed()
}

#[tokio::test]
async fn a_catalog_and_an_identity_make_a_mesh_that_denies_by_default() {
    // The cluster is dropped at once, and only its catalog keeps it running.
    let catalog = cluster("east").await.parts().catalog;
    let closed = Mesh::builder("east")
        .catalog(catalog)
        .identity(authority())
        .build()
        .unwrap();
    let open = closed
        .to_builder()
        .default_policy(Action::Allow)
        .build()
        .unwrap();
    echo_service(&closed, "db").await;
    echo_service(&open, "cache").await;

    let web = workload(&closed, "web").await;
    assert!(can_call(&web, "cache").await);
    assert!(!can_call(&web, "db").await);
    assert!(closed.peerings().list().await.unwrap().get().is_empty());
    let written = closed.intentions().allow("web", "db").await;
    assert_error(written, ErrorKind::Unsupported, "read-only");
}

#[tokio::test]
async fn the_builder_names_what_is_missing_or_would_have_no_effect() {
    let east = cluster("east").await;
    let parts = east.parts();
    let cases = [
        (Mesh::builder("east").identity(authority()), "no catalog"),
        (Mesh::builder("east").catalog(parts.catalog), "no identity"),
        (Mesh::builder("e a s t"), "datacenter"),
        (east.to_builder().partition("a/b"), "partition"),
        (
            east.to_builder()
                .intentions(parts.intentions)
                .default_policy(Action::Allow),
            "default_policy",
        ),
    ];
    for (builder, message) in cases {
        assert_error(builder.build(), ErrorKind::Invalid, message);
    }
}

#[tokio::test]
async fn a_replaced_config_drives_the_derived_intentions_and_exports() {
    let east = cluster("east").await;
    let other = cluster("other").await;
    east.intentions().allow("old", "db").await.unwrap();
    let mixed = east
        .to_builder()
        .config(other.parts().config)
        .build()
        .unwrap();
    mixed.intentions().allow("new", "db").await.unwrap();
    let consumer = Consumer::peer("west");
    mixed.exports().add("db", consumer).await.unwrap();

    for (mesh, is_replaced) in [(&mixed, true), (&*east, false)] {
        assert_eq!(allows(mesh, "new", "db").await, is_replaced);
        assert_eq!(allows(mesh, "old", "db").await, !is_replaced);
        let exports = mesh.parts().exports;
        let exports = exports.exports(Partition::default()).await.unwrap().get();
        let db = ServiceKey::new("db".parse().unwrap());
        assert_eq!(exports.covers(&db, &"west".parse().unwrap()), is_replaced);
    }
}

#[tokio::test]
async fn entries_for_a_replaced_part_are_refused_in_every_mesh_built_from_it() {
    let other = cluster("other").await.parts();
    let replaced = cluster("east")
        .await
        .to_builder()
        .intentions(other.intentions)
        .exports(other.exports)
        .build()
        .unwrap();
    let rebuilt = replaced.to_builder().wrap_intentions(|part| part);
    for mesh in [rebuilt.build().unwrap(), replaced] {
        let allowed = mesh.intentions().allow("web", "db").await;
        assert_error(allowed, ErrorKind::Unsupported, "would have no effect");
        let exported = mesh.exports().add("db", Consumer::peer("west")).await;
        assert_error(exported, ErrorKind::Unsupported, "would have no effect");
    }
}

#[tokio::test]
async fn wrapped_intentions_follow_the_entries_and_are_kept_by_a_later_builder() {
    let switch = Publisher::new(false);
    let is_on = switch.watch();
    let east = cluster_builder("east")
        .wrap_intentions(|inner| KillSwitch { inner, is_on })
        .wrap_config(PassThrough)
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    echo_service(&east, "db").await;
    let mut stream = workload(&east, "web").await.connect("db").await.unwrap();
    assert!(echoes(&mut stream).await);

    let mixed = east.to_builder().identity(authority()).build().unwrap();
    mixed.intentions().allow("jobs", "db").await.unwrap();
    assert!(allows(&mixed, "web", "db").await && allows(&mixed, "jobs", "db").await);

    switch.publish(true);
    assert_closes_promptly(&mut stream).await;
    assert!(!allows(&mixed, "web", "db").await);
}

#[tokio::test]
async fn a_config_that_an_already_wrapped_part_cannot_follow_is_refused() {
    let other = cluster("other").await.parts();
    let intentions = Cluster::builder("east").wrap_intentions(|part| part);
    let exports = Cluster::builder("east").wrap_exports(|part| part);
    for (east, message) in [(intentions, "wrap_intentions"), (exports, "wrap_exports")] {
        let east = east.start().await.unwrap();
        let rebuilt = east.to_builder().build().unwrap();
        for builder in [
            east.to_builder().wrap_config(PassThrough),
            east.to_builder().config(other.config.clone()),
            rebuilt.to_builder().wrap_config(PassThrough),
        ] {
            assert_error(builder.build(), ErrorKind::Invalid, message);
        }
        let replaced = east
            .to_builder()
            .wrap_config(PassThrough)
            .intentions(other.intentions.clone())
            .exports(other.exports.clone());
        replaced.build().unwrap();
    }
}

#[tokio::test]
async fn a_cluster_refuses_a_default_deny_that_its_intentions_would_override() {
    let closed = cluster("other").await.parts().intentions;
    let east = || Cluster::builder("east").intentions(closed.clone());
    let denying = east().default_policy(Action::Deny).start().await;
    assert_error(denying, ErrorKind::Invalid, "default_policy");

    for builder in [east(), east().default_policy(Action::Allow)] {
        assert!(!allows(&builder.start().await.unwrap(), "web", "db").await);
    }
}

#[tokio::test]
async fn a_cluster_exports_from_its_wrapped_catalog() {
    let east = cluster_builder("east").wrap_catalog(HidePrivate);
    let east = east.start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    for db in [instance("db", 1).with_tag("private"), instance("db", 2)] {
        east.catalog().register(db).await.unwrap();
    }
    export_and_allow(&east, "db", "west").await;
    wait_for_ports(&west, Target::peer("east", "db"), &[2]).await;
}

#[tokio::test]
async fn a_cluster_trusts_the_peers_that_its_wrapped_peerings_list() {
    struct Quarantine(Arc<dyn Peerings>, Watch<bool>);

    impl Peerings for Quarantine {
        fn list(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
            self.0.list(partition)
        }

        fn bundles(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
            Box::pin(async move {
                let bundles = self.0.bundles(partition).await?;
                Ok(bundles.combine(&self.1, |bundles, is_on| {
                    bundles.iter().filter(|_| !is_on).cloned().collect()
                }))
            })
        }

        fn writer(&self) -> Option<&dyn PeeringWriter> {
            self.0.writer()
        }
    }

    let quarantine = Publisher::new(false);
    let is_on = quarantine.watch();
    let east = cluster_builder("east").wrap_peerings(|inner| Quarantine(inner, is_on));
    let east = east.start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let web = workload(&west, "web").await;
    let db = Target::peer("east", "db");
    eventually(async || can_call(&web, &db).await).await;
    let mut stream = web.connect(&db).await.unwrap();
    assert!(echoes(&mut stream).await);

    quarantine.publish(true);
    assert_closes_promptly(&mut stream).await;
}

#[tokio::test]
async fn a_cluster_dials_peering_ports_and_instances_through_its_connector() {
    let connector = Arc::new(RecordingConnector::default());
    let east = cluster("east").await;
    let west = Cluster::builder("west")
        .default_policy(Action::Allow)
        .connector(connector.clone());
    let west = west.start().await.unwrap();
    peer(&east, &west).await;
    let db = echo_service(&west, "db").await;
    assert!(can_call(&workload(&west, "web").await, "db").await);

    let dialed = connector.0.lock().unwrap();
    assert!(dialed.contains(&east.peering_addr().unwrap()), "{dialed:?}");
    assert!(dialed.contains(&db), "{dialed:?}");
}

#[tokio::test]
async fn a_hosts_lifecycle_shuts_down_the_workloads_and_the_mesh_keeps_its_owner() {
    let east = cluster("east").await;
    let (lifecycle, stop_on_drop) = Lifecycle::new(None);
    let owner = Arc::new(stop_on_drop);
    let weak_owner = Arc::downgrade(&owner);
    let mesh = Mesh::builder("east")
        .catalog(east.parts().catalog)
        .identity(authority())
        .lifecycle(&lifecycle)
        .keep_alive(owner)
        .build()
        .unwrap();
    let db = echo_service(&mesh, "db").await;
    wait_for_ports(&east, "db", &[db.port()]).await;

    lifecycle.shutdown(Duration::from_secs(30)).await;
    wait_for_ports(&east, "db", &[]).await;
    assert!(weak_owner.upgrade().is_some());
    drop(mesh);
    eventually(async || weak_owner.upgrade().is_none()).await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_part_of_the_host_makes_workloads_unready_but_a_stale_one_does_not() {
    let switch = Publisher::new(false);
    let is_on = switch.watch();
    let east = Cluster::builder("east")
        .default_policy(Action::Allow)
        .wrap_intentions(|inner| KillSwitch { inner, is_on });
    let east = east.start().await.unwrap();
    let db = workload(&east, "db").await;
    let mut readiness = db.readiness();
    assert!(*readiness.get());

    switch.mark_stale();
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(*readiness.get(), "an outage is not a refusal");

    switch.mark_refused();
    with_timeout(readiness.wait_for(|is_ready| !is_ready)).await;
    let cache = workload(&east, "cache").await;
    assert!(!*cache.readiness().get());
    switch.publish(false);
    with_timeout(readiness.wait_for(|is_ready| *is_ready)).await;
}
