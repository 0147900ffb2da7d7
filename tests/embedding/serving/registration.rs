//! What a listener puts in the catalog: its address, its labels and its readiness.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::Router;
use meshpact::{
    Cluster, Error, ErrorKind, Readiness, Result, Watch,
    model::{Check, Health, Instance, InstanceKey, Locality, Scope, ServiceKey},
    parts::{BoxFuture, Catalog, Instances, Registry},
};
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Semaphore};

use super::{api_endpoint, open_cluster};
use crate::support::{
    Link, assert_error, eventually, get, request_info_router, wait_for_value, with_timeout,
    workload,
};

/// A catalog that records the writes for one instance, and can fail or delay them.
#[derive(Clone, Default)]
struct RecordingCatalog(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// The instance's health after each successful write.
    history: Vec<Health>,
    is_failing: bool,
    failed_writes: usize,
    /// If this is set, a deregistration waits for a permit.
    deregistration_gate: Option<Arc<Semaphore>>,
    is_deregistering: bool,
    is_registered: bool,
}

impl RecordingCatalog {
    async fn start() -> (Self, Cluster) {
        let catalog = Self::default();
        let cluster = Cluster::builder("east").catalog(catalog.clone()).start();
        (catalog, cluster.await.unwrap())
    }

    #[track_caller]
    fn wait_until(&self, condition: impl Fn(&Record) -> bool) -> impl Future<Output = ()> {
        eventually(async move || condition(&self.0.lock()))
    }
}

impl Catalog for RecordingCatalog {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }

    fn instances(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        Some(self)
    }
}

impl Registry for RecordingCatalog {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut record = self.0.lock();
            record.history.push(instance.health());
            record.is_registered = true;
            Ok(())
        })
    }

    fn deregister(&self, _: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.0.lock().is_deregistering = true;
            let gate = self.0.lock().deregistration_gate.clone();
            if let Some(gate) = gate {
                gate.acquire().await.unwrap().forget();
            }
            self.0.lock().is_registered = false;
            Ok(())
        })
    }

    fn set_check(&self, _: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut record = self.0.lock();
            if record.is_failing {
                record.failed_writes += 1;
                return Err(Error::new(ErrorKind::Unavailable, "the catalog is down"));
            }
            record.history.push(check.status);
            Ok(())
        })
    }
}

#[tokio::test]
async fn an_unready_listener_is_critical_from_its_first_write() {
    let (catalog, east) = RecordingCatalog::start().await;
    let ready = Readiness::default();
    let builder = workload(&east, "api").await.listener().readiness(&ready);
    let _listener = builder.bind("127.0.0.1:0").await.unwrap();
    assert_eq!(catalog.0.lock().history, [Health::Critical]);

    ready.set(true);
    catalog
        .wait_until(|record| record.history == [Health::Critical, Health::Passing])
        .await;
}

#[tokio::test]
async fn callers_use_a_listener_only_while_it_is_ready() {
    let east = open_cluster("tcp").await;
    let ready = Readiness::new(false);
    let builder = workload(&east, "api").await.listener().readiness(&ready);
    tokio::spawn(
        builder
            .bind("127.0.0.1:0")
            .await
            .unwrap()
            .serve_http(request_info_router()),
    );
    let web = workload(&east, "web").await;
    assert!(web.resolve("api").await.unwrap().get().is_empty());

    for _ in 0..2 {
        ready.set(true);
        api_endpoint(&web).await;
        assert_eq!(get(&web, "api", "/").await.0, 200);
        ready.set(false);
        wait_for_value(web.resolve("api").await, Vec::is_empty).await;
    }
}

#[tokio::test]
async fn readiness_is_stored_once_a_failing_catalog_recovers() {
    let (catalog, east) = RecordingCatalog::start().await;
    let ready = Readiness::new(true);
    let builder = workload(&east, "api").await.listener().readiness(&ready);
    let _listener = builder.bind("127.0.0.1:0").await.unwrap();

    catalog.0.lock().is_failing = true;
    ready.set(false);
    catalog.wait_until(|record| record.failed_writes >= 2).await;
    catalog.0.lock().is_failing = false;
    catalog
        .wait_until(|record| record.history == [Health::Passing, Health::Critical])
        .await;
}

#[tokio::test]
async fn a_readiness_that_was_withdrawn_during_an_outage_is_never_stored() {
    let (catalog, east) = RecordingCatalog::start().await;
    let ready = Readiness::new(false);
    let builder = workload(&east, "api").await.listener().readiness(&ready);
    let _listener = builder.bind("127.0.0.1:0").await.unwrap();

    catalog.0.lock().is_failing = true;
    ready.set(true);
    catalog.wait_until(|record| record.failed_writes >= 1).await;
    ready.set(false);
    catalog.0.lock().is_failing = false;
    catalog.wait_until(|record| record.history.len() > 1).await;
    assert_eq!(catalog.0.lock().history, [Health::Critical; 2]);
}

#[tokio::test]
async fn serving_ends_only_after_a_slow_catalog_has_deregistered_the_instance() {
    for stops_workload in [false, true] {
        let (catalog, east) = RecordingCatalog::start().await;
        let gate = Arc::new(Semaphore::new(0));
        catalog.0.lock().deregistration_gate = Some(gate.clone());
        let api = workload(&east, "api").await;
        let mut serve = api
            .listen("127.0.0.1:0")
            .await
            .unwrap()
            .serve_http(Router::new());
        if stops_workload {
            tokio::spawn(async move { api.shutdown(Duration::from_secs(60)).await });
        } else {
            serve = serve.with_graceful_shutdown(async {});
        }

        let serving = async {
            with_timeout(serve).await;
            catalog.0.lock().is_registered
        };
        let responding = async {
            catalog.wait_until(|record| record.is_deregistering).await;
            gate.add_permits(1);
        };
        let (was_still_registered, ()) = tokio::join!(serving, responding);
        assert!(!was_still_registered);
    }
}

#[tokio::test]
async fn an_advertised_host_gets_the_port_of_the_listener() {
    let east = open_cluster("tcp").await;
    let api = workload(&east, "api").await;
    for (advertised, host) in [
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("[::1]", "::1"),
        ("localhost", "localhost"),
    ] {
        let listener = api
            .listener()
            .advertise(advertised)
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let instances = east.catalog().instances("api").await.unwrap().get();
        let instance = instances
            .iter()
            .find(|instance| instance.key() == *listener.instance());
        let address = instance.unwrap().address().unwrap();
        assert_eq!(address.host(), host);
        assert_eq!(address.port(), listener.local_addr().port());
    }
}

#[tokio::test]
async fn callers_dial_the_advertised_host_and_port() {
    let east = open_cluster("tcp").await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let builder = workload(&east, "api")
        .await
        .listener()
        .advertise(link.address());
    tokio::spawn(
        builder
            .listen_on(socket)
            .await
            .unwrap()
            .serve_http(request_info_router()),
    );
    assert_eq!(get(&workload(&east, "web").await, "api", "/").await.0, 200);
    assert_eq!(link.accepted(), 1);
}

#[tokio::test]
async fn a_malformed_advertised_address_is_refused_and_nothing_is_registered() {
    let east = open_cluster("tcp").await;
    let api = workload(&east, "api").await;
    for advertised in [
        "",
        "local host",
        "localhost:",
        "localhost:0",
        "localhost:65536",
        "http://localhost",
    ] {
        let binding = api.listener().advertise(advertised).bind("127.0.0.1:0");
        let error = assert_error(binding.await, ErrorKind::Invalid, "");
        assert_eq!(error.field(), Some("advertise"), "{advertised:?}");
    }
    assert!(
        east.catalog()
            .instances("api")
            .await
            .unwrap()
            .get()
            .is_empty()
    );
}

#[tokio::test]
async fn tags_metadata_and_locality_reach_the_callers_endpoint() {
    let east = open_cluster("tcp").await;
    let locality = Locality::new("eu-west", "eu-west-1a");
    let builder = workload(&east, "api")
        .await
        .listener()
        .tag("v2")
        .tag("canary")
        .meta("commit", "abc123")
        .locality(locality.clone());
    let _listener = builder.bind("127.0.0.1:0").await.unwrap();

    let endpoint = api_endpoint(&workload(&east, "web").await).await;
    assert_eq!(endpoint.tags(), ["v2", "canary"]);
    assert_eq!(
        *endpoint.meta(),
        BTreeMap::from([("commit".into(), "abc123".into())])
    );
    assert_eq!(endpoint.locality(), Some(&locality));
}

#[tokio::test]
async fn a_change_of_tags_reaches_an_endpoint_without_changing_its_identity() {
    let mesh = meshpact::Cluster::builder("east").start().await.unwrap();
    let api = crate::support::instance("api", 1).native();
    mesh.catalog().register(api.clone()).await.unwrap();
    let web = mesh.workload("web").await.unwrap();
    let mut endpoints = web.resolve("api").await.unwrap();
    let before = endpoints.get();

    mesh.catalog().register(api.with_tag("v2")).await.unwrap();
    let tagged = endpoints.wait_for(|endpoints| endpoints[0].tags() == ["v2"]);
    assert_eq!(crate::support::with_timeout(tagged).await, before);
}
