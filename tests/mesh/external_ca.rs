//! Tests of clusters whose CA keeps its key outside the store. `tests/interop/vault.rs` uses Vault.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{
    Cluster, Error,
    ErrorKind::{Conflict, Invalid, NotFound, Unavailable, Unsupported},
    PeeringState, Result, Rotation,
    parts::{BoxFuture, CertificateRequest, ExternalCa, FileCa, MemoryStore, Store},
};
use rcgen::{DnType, KeyPair, SanType};
use rustls_pki_types::CertificateDer;

use crate::{
    rotation::{Callers, roots, wait_for_roots_of},
    support::*,
};

const TICK: Duration = Duration::from_millis(500);

type Chain = Vec<CertificateDer<'static>>;

/// A CA in files that a test can replace or cut off.
struct CompanyCa {
    files: PemFiles,
    ca: FileCa,
    is_away: AtomicBool,
    signatures: AtomicUsize,
}

impl CompanyCa {
    fn new(signer: &TestCa) -> Arc<Self> {
        let files = PemFiles::issued_by(signer);
        files.set_certificate((signer.chain.clone(), signer.key.clone()));
        Arc::new(Self {
            ca: FileCa::open(&files.certificate, &files.key).unwrap(),
            files,
            is_away: AtomicBool::new(false),
            signatures: AtomicUsize::new(0),
        })
    }

    fn replace(&self, signer: &TestCa) {
        self.files
            .set_certificate((signer.chain.clone(), signer.key.clone()));
    }

    fn unless_away<'a>(&self, call: BoxFuture<'a, Result<Chain>>) -> BoxFuture<'a, Result<Chain>> {
        if self.is_away.load(SeqCst) {
            return Box::pin(async { Err(Error::new(Unavailable, "the CA is away")) });
        }
        call
    }
}

impl ExternalCa for CompanyCa {
    fn chain(&self) -> BoxFuture<'_, Result<Chain>> {
        self.unless_away(self.ca.chain())
    }

    fn sign(&self, request: CertificateRequest) -> BoxFuture<'_, Result<Chain>> {
        self.signatures.fetch_add(1, SeqCst);
        self.unless_away(self.ca.sign(request))
    }
}

async fn holds_a_key(store: &MemoryStore) -> bool {
    let entries = store.snapshot().await.unwrap().entries;
    entries
        .iter()
        .any(|it| String::from_utf8_lossy(&it.value).contains("PRIVATE KEY"))
}

async fn wait_for_signing_root(cluster: &Cluster, root: &TestCa) {
    let root = root.certificate();
    wait_for_value(cluster.identity().roots().await, |it| it.roots()[0] == root).await;
}

/// Starts a cluster that is on its built-in CA, and moves to `ca` as soon as that is no longer away.
async fn cluster_about_to_move(store: &MemoryStore, ca: &Arc<CompanyCa>) -> Cluster {
    let builder = || cluster_builder("east").store(store.clone());
    builder()
        .start()
        .await
        .unwrap()
        .shutdown(Duration::ZERO)
        .await;
    ca.is_away.store(true, SeqCst);
    builder().external_ca(ca.clone()).start().await.unwrap()
}

#[tokio::test]
async fn a_peered_cluster_moves_to_an_external_ca_and_follows_its_changes_with_no_failed_call() {
    let root = TestCa::root();
    let ca = CompanyCa::new(&root.intermediate());
    let store = MemoryStore::new();
    let east = cluster_about_to_move(&store, &ca).await;
    let west = cluster("west").await;
    peer(&east, &west).await;
    let callers = Callers::between(&east, &west).await;
    let clock = Clock::pause();
    assert!(holds_a_key(&store).await);

    ca.is_away.store(false, SeqCst);
    callers
        .call_during(&clock, async {
            wait_for_signing_root(&east, &root).await;
            west.identity().rotate(Rotation::SameKey).await.unwrap();
        })
        .await;
    assert!(!holds_a_key(&store).await);

    let new_root = TestCa::root();
    ca.replace(&new_root.intermediate());
    callers
        .call_during(&clock, async {
            wait_for_signing_root(&east, &new_root).await;
            west.identity().rotate(Rotation::SameKey).await.unwrap();
        })
        .await;
    clock.advance(Duration::from_secs(90)).await;
    east.identity().rotate(Rotation::RetireOld).await.unwrap();
    wait_for_roots_of(&west, &east).await;
    assert_eq!(roots(&east).await.roots(), [new_root.certificate()]);
    callers.assert_all_succeed().await;
    assert_error(
        east.identity().rotate(Rotation::NewKey).await,
        Unsupported,
        "external CA",
    );
}

#[tokio::test]
async fn a_peer_that_is_disconnected_during_the_move_keeps_calling_and_reconnects() {
    let root = TestCa::root();
    let ca = CompanyCa::new(&root.intermediate());
    let east = cluster_about_to_move(&MemoryStore::new(), &ca).await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    let callers = Callers::between(&east, &west).await;
    let clock = Clock::pause();
    link.cut();
    wait_for_peering_state(&east, "west", PeeringState::Failing).await;
    ca.is_away.store(false, SeqCst);
    callers
        .call_during(&clock, async {
            wait_for_signing_root(&east, &root).await;
            west.identity().rotate(Rotation::SameKey).await.unwrap();
        })
        .await;
    link.forward_to(east.peering_addr().unwrap());
    clock.run(TICK, wait_for_roots_of(&west, &east)).await;
}

#[tokio::test]
async fn the_key_is_kept_until_every_server_has_the_same_external_ca() {
    let root = TestCa::root();
    let ca = CompanyCa::new(&root);
    let store = MemoryStore::new();
    let server = || Cluster::builder("east").store(SharedStore::new(&store));
    let leader = server().start().await.unwrap();
    eventually(async || leader.is_leader()).await;
    let upgraded = server().external_ca(ca.clone()).start().await.unwrap();
    let laggard = server()
        .external_ca(CompanyCa::new(&TestCa::root()))
        .start()
        .await
        .unwrap();
    leader.shutdown(Duration::ZERO).await;
    eventually(async || upgraded.is_leader() || laggard.is_leader()).await;
    workload(&laggard, "web").await;
    assert!(holds_a_key(&store).await && roots(&upgraded).await.roots().len() == 1);

    laggard.shutdown(Duration::ZERO).await;
    wait_for_signing_root(&upgraded, &root).await;
    assert!(!holds_a_key(&store).await);
    assert_error(server().start().await, Conflict, "no settings for it");
}

#[tokio::test]
async fn traffic_goes_on_and_a_server_restarts_while_the_ca_is_away() {
    let ca = CompanyCa::new(&TestCa::root().intermediate());
    let store = MemoryStore::new();
    let builder = || {
        Cluster::builder("east")
            .store(store.clone())
            .external_ca(ca.clone())
    };
    let east = builder().start().await.unwrap();
    assert!(!holds_a_key(&store).await);
    east.intentions().allow("web", "db").await.unwrap();
    echo_service(&east, "db").await;
    let web = workload(&east, "web").await;
    let is_available =
        |cluster: &Cluster| metric_value(cluster.metrics(), "meshpact_ca_available") == 1.0;
    assert!(is_available(&east));

    let clock = Clock::pause();
    ca.is_away.store(true, SeqCst);
    clock
        .run(TICK, eventually(async || !is_available(&east)))
        .await;
    clock.advance(Duration::from_secs(3600)).await;
    assert!(metric_value(east.metrics(), "meshpact_ca_unavailable_seconds") >= 3600.0);
    assert!(can_call(&web, "db").await);
    assert_error(
        east.identity().rotate(Rotation::RetireOld).await,
        Conflict,
        "external CA has failed",
    );
    assert_error(east.workload("new").await, Unavailable, "the CA is away");

    clock.run(TICK, east.shutdown(Duration::ZERO)).await;
    let east = builder().start().await.unwrap();
    east.intentions().deny("web", "db").await.unwrap();
    ca.is_away.store(false, SeqCst);
    let has_certificate = || east.metrics().to_string().contains("/agent/server/dc/east");
    clock
        .run(
            TICK,
            eventually(async || is_available(&east) && has_certificate()),
        )
        .await;
    peer(&east, &cluster("west").await).await;
}

#[tokio::test]
async fn a_request_with_a_name_beyond_its_id_never_reaches_the_ca() {
    let ca = CompanyCa::new(&TestCa::root());
    let builder = Cluster::builder("east").trust_domain("east.test");
    let east = builder.external_ca(ca.clone()).start().await.unwrap();
    let id = test_spiffe_id("east", "web");
    let mut with_dns_name = params_with_uris(&[&id]);
    let name = "server.east.peering.east.test";
    with_dns_name
        .subject_alt_names
        .push(SanType::DnsName(name.try_into().unwrap()));
    let mut with_subject = params_with_uris(&[&id]);
    with_subject
        .distinguished_name
        .push(DnType::CommonName, name);
    let signatures = ca.signatures.load(SeqCst);
    for (params, cause) in [(with_dns_name, "no other name"), (with_subject, "subject")] {
        let csr = params
            .serialize_request(&KeyPair::generate().unwrap())
            .unwrap();
        let request = CertificateRequest::new(id.parse().unwrap(), csr.into());
        assert_error(east.identity().issue(request).await, Invalid, cause);
    }
    assert_eq!(ca.signatures.load(SeqCst), signatures);
}

#[tokio::test]
async fn a_ca_that_signs_something_else_fails_the_start_and_the_key_is_kept() {
    /// Signs a certificate for another ID than it was asked to.
    struct Faulty(TestCa);

    impl ExternalCa for Faulty {
        fn chain(&self) -> BoxFuture<'_, Result<Chain>> {
            Box::pin(async { Ok(vec![self.0.certificate()]) })
        }

        fn sign(&self, _: CertificateRequest) -> BoxFuture<'_, Result<Chain>> {
            Box::pin(async {
                Ok(self
                    .0
                    .sign(&params_with_uris(&[&test_spiffe_id("east", "admin")]))
                    .0)
            })
        }
    }

    let store = MemoryStore::new();
    let builder = || Cluster::builder("east").store(store.clone());
    builder()
        .start()
        .await
        .unwrap()
        .shutdown(Duration::ZERO)
        .await;
    let started = builder().external_ca(Faulty(TestCa::root())).start().await;
    assert_error(
        started,
        Invalid,
        "the certificate that it signed: must have",
    );
    assert!(holds_a_key(&store).await);
}

#[tokio::test]
async fn the_last_certificate_in_the_file_decides_who_else_can_issue_identities() {
    let root = TestCa::root();
    let sibling = root.intermediate();
    let mut own = root.intermediate();
    for is_root_in_file in [true, false] {
        if !is_root_in_file {
            own.chain = own.chain.replace(&root.chain, "");
        }
        let builder = Cluster::builder("east").trust_domain("east.test");
        let east = builder
            .external_ca(CompanyCa::new(&own))
            .start()
            .await
            .unwrap();
        east.intentions().allow("web", "db").await.unwrap();
        let db = echo_service(&east, "db").await;
        assert!(can_call(&workload(&east, "web").await, "db").await);
        let (mut chain, key) = sibling.sign(&params_with_uris(&[&test_spiffe_id("east", "web")]));
        chain.push(sibling.certificate());
        assert_eq!(
            accepts_client(db, "db", Some((chain, key))).await,
            is_root_in_file
        );
    }
}

#[tokio::test]
async fn unusable_files_are_refused_at_the_start_and_passed_over_later() {
    let root = TestCa::root();
    let signer = root.intermediate();
    let ca = CompanyCa::new(&signer);
    let east = Cluster::builder("east")
        .external_ca(ca.clone())
        .start()
        .await
        .unwrap();
    let clock = Clock::pause();
    let with_gap = signer.chain.replace(&root.chain, &TestCa::root().chain);
    for (contents, cause) in [
        (
            (signer.chain.clone(), root.key.clone()),
            "does not belong to the first certificate",
        ),
        (
            (with_gap, signer.key.clone()),
            "is not issued by the next certificate",
        ),
        (root.loopback_certificate(2100), "may not sign others"),
        ((signer.chain.clone(), String::new()), "private key"),
    ] {
        ca.files.set_certificate(contents);
        assert_error(
            FileCa::open(&ca.files.certificate, &ca.files.key),
            Invalid,
            cause,
        );
        clock.advance(Duration::from_secs(11)).await;
        workload(&east, "web").await;
        assert_eq!(roots(&east).await.roots(), [root.certificate()]);
    }
    fs::remove_file(&ca.files.key).unwrap();
    assert_error(
        FileCa::open(&ca.files.certificate, &ca.files.key),
        NotFound,
        "key.pem",
    );
}
