//! Tests of workloads whose private keys the host program keeps.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{
    Cluster, Error,
    ErrorKind::{self, Invalid, Unavailable, Unsupported},
    Result, Rotation, Watch,
    model::SpiffeId,
    parts::{
        BoxFuture, CertificateRequest, Identity, IssuedCertificate, KeySource, Signer, TrustBundle,
    },
};
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use rustls_pki_types::SubjectPublicKeyInfoDer;

use crate::support::*;

/// A key that counts its signatures, and can be made to fail.
struct Hsm {
    key: KeyPair,
    public_key: Vec<u8>,
    signatures: AtomicUsize,
    is_down: AtomicBool,
}

/// Gives the service `db` the key in the HSM.
struct KeyOfDb(Arc<Hsm>);

impl Hsm {
    fn new(algorithm: &'static rcgen::SignatureAlgorithm) -> Self {
        let key = KeyPair::generate_for(algorithm).unwrap();
        Self {
            public_key: key.subject_public_key_info(),
            key,
            signatures: AtomicUsize::new(0),
            is_down: AtomicBool::new(false),
        }
    }
}

impl Signer for Hsm {
    fn public_key(&self) -> SubjectPublicKeyInfoDer<'_> {
        self.public_key.as_slice().into()
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        if self.is_down.load(SeqCst) {
            return Err(Error::new(Unavailable, "the HSM is down"));
        }
        self.signatures.fetch_add(1, SeqCst);
        Ok(self.key.sign(message).unwrap())
    }
}

impl KeySource for KeyOfDb {
    fn key_for(&self, id: SpiffeId) -> BoxFuture<'_, Result<Option<Arc<dyn Signer>>>> {
        let is_db = id.service().is_some_and(|name| name == "db");
        Box::pin(async move { Ok(is_db.then(|| self.0.clone() as _)) })
    }
}

async fn cluster_with(hsm: &Arc<Hsm>) -> Cluster {
    Cluster::builder("east")
        .key_source(KeyOfDb(hsm.clone()))
        .start()
        .await
        .unwrap()
}

#[tokio::test]
async fn a_workload_calls_and_is_called_with_a_key_that_it_cannot_read() {
    for algorithm in [
        &rcgen::PKCS_ECDSA_P256_SHA256,
        &rcgen::PKCS_ECDSA_P384_SHA384,
        &rcgen::PKCS_ED25519,
    ] {
        let hsm = Arc::new(Hsm::new(algorithm));
        let east = cluster_with(&hsm).await;
        for (source, destination) in [("web", "db"), ("db", "web")] {
            east.intentions().allow(source, destination).await.unwrap();
            echo_service(&east, destination).await;
            let caller = workload(&east, source).await;
            hsm.is_down.store(true, SeqCst);
            assert!(!can_call(&caller, destination).await);
            hsm.is_down.store(false, SeqCst);
            assert!(can_call(&caller, destination).await);
        }
    }
}

#[tokio::test]
async fn a_renewal_is_signed_by_the_hosts_key_too() {
    let hsm = Arc::new(Hsm::new(&rcgen::PKCS_ECDSA_P256_SHA256));
    let east = cluster_with(&hsm).await;
    let _db = workload(&east, "db").await;
    assert_eq!(hsm.signatures.load(SeqCst), 1);
    let clock = Clock::pause();
    east.identity().rotate(Rotation::NewKey).await.unwrap();
    let renewed = eventually(async || hsm.signatures.load(SeqCst) == 2);
    clock.run(Duration::from_secs(1), renewed).await;
}

#[tokio::test]
async fn a_signer_that_cannot_work_fails_the_start_with_its_cause() {
    let new = || Hsm::new(&rcgen::PKCS_ECDSA_P256_SHA256);
    let cases: [(Hsm, ErrorKind, &str); 4] = [
        (
            Hsm::new(&rcgen::PKCS_ECDSA_P521_SHA512),
            Invalid,
            "P-256, P-384 or Ed25519",
        ),
        (
            Hsm {
                public_key: b"junk".into(),
                ..new()
            },
            Invalid,
            "SubjectPublicKeyInfo",
        ),
        (
            Hsm {
                key: new().key,
                ..new()
            },
            Invalid,
            "does not verify",
        ),
        (
            Hsm {
                is_down: true.into(),
                ..new()
            },
            Unavailable,
            "signer failed",
        ),
    ];
    for (hsm, kind, cause) in cases {
        assert_error(
            cluster_with(&Arc::new(hsm)).await.workload("db").await,
            kind,
            cause,
        );
    }
}

#[tokio::test]
async fn a_key_from_the_issuer_is_never_used_in_place_of_the_hosts() {
    /// Issues keys of its own, as a Consul agent does.
    struct WithOwnKeys(TestCa);

    impl Identity for WithOwnKeys {
        fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
            Box::pin(async { self.0.authority("east").roots().await })
        }

        fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
            let (chain, key) = self.0.sign(&params_with_uris(&[&request.id.to_string()]));
            Box::pin(async { Ok(IssuedCertificate::new(chain).with_key(key)) })
        }
    }

    let east = cluster_with(&Arc::new(Hsm::new(&rcgen::PKCS_ECDSA_P256_SHA256))).await;
    let mesh = east
        .to_builder()
        .identity(WithOwnKeys(TestCa::root()))
        .build()
        .unwrap();
    workload(&mesh, "web").await;
    assert_error(
        mesh.workload("db").await,
        Unsupported,
        "generates keys itself",
    );
}
