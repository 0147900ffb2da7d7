//! Tests replacing each part of a cluster, one at a time, with the host program's implementation.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use meshpact::{
    Cluster, Consumer, Error, ErrorKind, Peering, PeeringState, Result, Target, Watch,
    model::{Action, ConfigEntry, ConfigKind, Instance, Partition, Scope, ServiceKey},
    parts::*,
};
use serde_json::json;

use crate::support::*;

fn ready_ok<T: Send + 'static>(value: T) -> BoxFuture<'static, Result<T>> {
    Box::pin(async { Ok(value) })
}

fn intention_allowing(source: &str, peer: Option<&str>) -> ConfigEntry {
    entry_from_json(json!({
        "Kind": "service-intentions",
        "Name": "db",
        "Sources": [{"Name": source, "Peer": peer, "Action": "allow"}],
    }))
}

/// A catalog that lists `db` and `secret`, and returns all of its instances whichever service is
/// asked for.
struct UnfilteredCatalog(Arc<Publisher<Instances>>);

impl Catalog for UnfilteredCatalog {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        ready_ok(Watch::fixed(
            ["db", "secret"]
                .map(|name| ServiceKey::new(name.parse().unwrap()))
                .into(),
        ))
    }

    fn instances(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        ready_ok(self.0.watch())
    }
}

#[tokio::test]
async fn a_read_only_catalog_is_exported_and_routed_to() {
    let published = Arc::new(Publisher::new(Instances::new()));
    let east = cluster_builder("east")
        .catalog(UnfilteredCatalog(published.clone()))
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    let address = echo_service(&east, "db").await;
    let mut broken = instance("db", 1);
    broken.node = meshpact::model::Node::new("", "10.0.0.1").into();
    published.publish(
        [
            Instance::new("db", address).unwrap().native(),
            instance("secret", 2),
            broken,
        ]
        .map(Arc::new)
        .into(),
    );
    export_and_allow(&east, "db", "west").await;

    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);
    wait_for_ports(&west, Target::peer("east", "db"), &[address.port()]).await;
    assert!(peering_status(&east, "west").await.problems["db"].contains("Node.Node: is required"));
    assert_error(
        east.catalog().register(instance("db", 1)).await,
        ErrorKind::Unsupported,
        "read-only",
    );

    // Once the service is unexported, both the peering stream and the gateway must stop watching
    // its instances.
    east.exports()
        .remove("db", Consumer::peer("west"))
        .await
        .unwrap();
    with_timeout(published.unwatched()).await;
}

struct HostConfig(Watch<Vec<ConfigEntry>>);

impl Config for HostConfig {
    fn entries(
        &self,
        kind: ConfigKind,
        _: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        ready_ok(self.0.map(move |entries| {
            entries
                .iter()
                .filter(|entry| entry.key().kind() == kind)
                .cloned()
                .collect()
        }))
    }
}

#[tokio::test]
async fn the_hosts_config_feeds_the_built_in_intentions_and_exports() {
    let exports = entry_from_json(json!({
        "Kind": "exported-services",
        "Name": "default",
        "Services": [{"Name": "db", "Consumers": [{"Peer": "west"}]}],
    }));
    let entries = Publisher::new(vec![
        exports.clone(),
        intention_allowing("web", Some("west")),
    ]);
    let east = cluster_builder("east")
        .config(HostConfig(entries.watch()))
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    let web = workload(&west, "web").await;
    assert!(can_call(&web, Target::peer("east", "db")).await);

    entries.publish(vec![exports]);
    assert!(!can_call(&web, Target::peer("east", "db")).await);
    assert_error(
        east.intentions().allow("web", "db").await,
        ErrorKind::Unsupported,
        "read-only",
    );
}

struct HostIntentions(Watch<Vec<ConfigEntry>>);

impl Intentions for HostIntentions {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        ready_ok(
            self.0
                .map(move |entries| Policy::new(&destination, Action::Deny, entries)),
        )
    }
}

#[tokio::test]
async fn the_hosts_intentions_are_enforced_even_while_stale() {
    let entries = Publisher::new(vec![intention_allowing("web", None)]);
    let east = cluster_builder("east")
        .intentions(HostIntentions(entries.watch()))
        .start()
        .await
        .unwrap();
    let db = workload(&east, "db").await;
    let web = workload(&east, "web").await;
    let jobs = workload(&east, "jobs").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    assert!(db.stale_for().is_none() && !can_call(&jobs, "db").await);

    entries.mark_stale();
    let mut open = web.connect("db").await.unwrap();
    assert!(db.stale_for().is_some() && echoes(&mut open).await);
    entries.publish(Vec::new());
    assert_closes_promptly(&mut open).await;
    assert_eq!(db.stale_for(), None);
    assert_error(
        east.intentions().allow("jobs", "db").await,
        ErrorKind::Unsupported,
        "would have no effect",
    );
}

struct HostExports(Watch<ExportSet>);

impl Exports for HostExports {
    fn exports(&self, _: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        ready_ok(self.0.clone())
    }
}

#[tokio::test]
async fn the_hosts_exports_decide_what_a_peer_gets() {
    let exports = Publisher::new(
        ExportSet::default()
            .with("db", Consumer::peer("west"))
            .unwrap(),
    );
    let east = cluster_builder("east")
        .exports(HostExports(exports.watch()))
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);

    exports.publish(ExportSet::default());
    wait_for_imports(&west, "east", &[]).await;
    assert_error(
        east.exports().add("db", Consumer::peer("west")).await,
        ErrorKind::Unsupported,
        "would have no effect",
    );
}

/// An identity provider that generates the private key itself, as a Consul agent does.
struct KeyIssuer {
    ca: TestCa,
    /// When set, certificates are issued for a different service than the one requested.
    issues_wrong_id: Arc<AtomicBool>,
}

impl Identity for KeyIssuer {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        ready_ok(Watch::fixed(
            TrustBundle::from_pem("east.test".parse().unwrap(), &[&self.ca.chain]).unwrap(),
        ))
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        let id = if self.issues_wrong_id.load(Ordering::SeqCst) {
            test_spiffe_id("east", "other")
        } else {
            request.id.to_string()
        };
        let (chain, key) = self.ca.sign(&params_with_uris(&[&id]));
        ready_ok(IssuedCertificate::new(chain).with_key(key))
    }
}

#[tokio::test]
async fn the_hosts_identity_may_supply_keys_but_not_a_certificate_for_another_service() {
    let issues_wrong_id = Arc::new(AtomicBool::new(false));
    let east = cluster_builder("east")
        .identity(KeyIssuer {
            ca: TestCa::root(),
            issues_wrong_id: issues_wrong_id.clone(),
        })
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    echo_service(&east, "db").await;
    assert!(can_call(&workload(&east, "web").await, "db").await);

    issues_wrong_id.store(true, Ordering::SeqCst);
    assert_error(
        east.workload("web").await,
        ErrorKind::Invalid,
        "it was issued to spiffe://east.test/ns/default/dc/east/svc/other",
    );
}

/// A fixed peering with one peer, whose roots were exchanged out of band.
struct StaticPeer(PeerBundle);

impl Peerings for StaticPeer {
    fn list(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        ready_ok(Watch::fixed(vec![Peering::new(
            self.0.peer.clone(),
            PeeringState::Active,
        )]))
    }

    fn bundles(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        ready_ok(Watch::fixed(vec![self.0.clone()]))
    }
}

#[tokio::test]
async fn the_hosts_peerings_decide_which_peers_are_trusted() {
    let unrelated_ca = TestCa::root();
    let west_ca = TestCa::root();
    let west = PeerBundle::new(
        "west".parse().unwrap(),
        TrustBundle::from_pem("west.test".parse().unwrap(), &[&west_ca.chain]).unwrap(),
    );
    let east = Cluster::builder("east")
        .peerings(StaticPeer(west))
        .gateway("127.0.0.1:0")
        .start()
        .await
        .unwrap();
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let name = format!(
        "db.default.default.west.external.{}",
        east.identity().roots().await.unwrap().get().trust_domain()
    );

    for (ca, expected) in [(west_ca, true), (unrelated_ca, false)] {
        let web = ca.sign(&params_with_uris(&[&test_spiffe_id("west", "web")]));
        assert_eq!(
            accepts_client(east.gateway_addr().unwrap(), &name, Some(web)).await,
            expected
        );
    }
    assert_eq!(
        (
            east.peering_addr(),
            peering_status(&east, "west").await.state
        ),
        (None, PeeringState::Active)
    );
    assert_error(
        east.peerings().generate_token("north").await,
        ErrorKind::Unsupported,
        "read-only",
    );
}

/// A store whose operations fail while `up` is false.
struct FlakyStore {
    inner: MemoryStore,
    up: Watch<bool>,
}

impl FlakyStore {
    fn unless_down<'a, T: Send + 'a>(
        &'a self,
        work: impl FnOnce(&'a MemoryStore) -> BoxFuture<'a, Result<T>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T>> {
        Box::pin(async move {
            let mut up = self.up.clone();
            tokio::select! {
                biased;
                _ = up.wait_for(|up| !up) => {
                    Err(Error::new(ErrorKind::Unavailable, "the store is down"))
                }
                result = async { work(&self.inner).await } => result,
            }
        })
    }
}

impl Store for FlakyStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.unless_down(Store::snapshot)
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        self.unless_down(|store| store.commit(transaction))
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        self.unless_down(move |store| store.changes(revision))
    }

    fn grant_lease(&self, ttl: std::time::Duration) -> BoxFuture<'_, Result<u64>> {
        self.unless_down(move |store| store.grant_lease(ttl))
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.unless_down(move |store| store.renew_lease(lease))
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.unless_down(move |store| store.revoke_lease(lease))
    }
}

#[tokio::test]
async fn traffic_continues_while_the_hosts_store_is_down_and_the_view_catches_up_afterwards() {
    let up = Publisher::new(true);
    let inner = MemoryStore::new();
    let east = cluster_builder("east")
        .store(FlakyStore {
            inner: inner.clone(),
            up: up.watch(),
        })
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    let db = workload(&east, "db").await;
    let web = workload(&east, "web").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());

    up.publish(false);
    eventually(async || db.stale_for().is_some()).await;
    assert_error(
        east.intentions().deny("web", "db").await,
        ErrorKind::Unavailable,
        "the store is down",
    );
    let other_server = Cluster::builder("east").store(inner).start().await.unwrap();
    other_server.intentions().remove("web", "db").await.unwrap();
    assert!(can_call(&web, "db").await);

    up.publish(true);
    eventually(async || db.stale_for().is_none()).await;
    assert!(!can_call(&web, "db").await);
}
