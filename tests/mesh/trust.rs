//! Tests which certificates a workload accepts from clients and from servers.

use std::sync::Arc;

use meshpact::{
    Consumer, ErrorKind, Target,
    model::{Action, Instance},
};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyUsagePurpose};
use rustls::version::{TLS12, TLS13};
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpListener};

use crate::support::*;

#[tokio::test]
async fn a_server_with_another_services_certificate_is_sent_nothing() {
    let ca = TestCa::root();
    let east = ca.cluster("east").await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    east.catalog()
        .register(
            Instance::new("db", socket.local_addr().unwrap())
                .unwrap()
                .native(),
        )
        .await
        .unwrap();
    let (chain, key) = ca.sign(&params_with_uris(&[&test_spiffe_id("east", "cache")]));
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let impostor = tokio::spawn(async move {
        tokio_rustls::TlsAcceptor::from(Arc::new(config))
            .accept(socket.accept().await.unwrap().0)
            .await
            .map(drop)
    });

    let error = assert_error(
        workload(&east, "web").await.connect("db").await,
        ErrorKind::Untrusted,
        &test_spiffe_id("east", "db"),
    );
    assert!(
        error.to_string().contains(&test_spiffe_id("east", "cache")),
        "{error}"
    );
    assert!(
        with_timeout(impostor).await.unwrap().is_err(),
        "the handshake never finished"
    );
}

#[tokio::test]
async fn a_root_is_trusted_only_for_its_own_trust_domain() {
    let cas = [TestCa::root(), TestCa::root(), TestCa::root()];
    let a = cluster_builder("a")
        .identity(cas[0].authority("a"))
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let b = cas[1].cluster("b").await;
    let c = cas[2].cluster("c").await;
    for other in [&b, &c] {
        peer(&a, other).await;
        a.exports()
            .add("db", Consumer::peer(other.datacenter().as_str()))
            .await
            .unwrap();
    }
    let db = echo_service(&a, "db").await;

    for (signer, ca) in ["a", "b", "c"].into_iter().zip(&cas) {
        for claimed in ["a", "b", "c", "stranger"] {
            let served = accepts_client(
                db,
                "db",
                Some(ca.sign(&params_with_uris(&[&test_spiffe_id(claimed, "web")]))),
            )
            .await;
            assert_eq!(served, signer == claimed, "{signer} signing for {claimed}");
        }
    }
    let other_partition = test_spiffe_id("c", "web").replace("/ns/", "/ap/other/ns/");
    assert!(
        !accepts_client(
            db,
            "db",
            Some(cas[2].sign(&params_with_uris(&[&other_partition])))
        )
        .await
    );
}

#[tokio::test]
async fn a_peer_cannot_claim_another_peers_trust_domain() {
    let a = TestCa::root().cluster("a").await;
    let b = TestCa::root().cluster("b").await;
    peer(&a, &b).await;
    let bundles_before = a.peerings().bundles().await.unwrap().get();
    let impostor_b = TestCa::root().cluster("b").await;
    impostor_b
        .peerings()
        .establish("a", &a.peerings().generate_token("c").await.unwrap())
        .await
        .unwrap();

    let refusal = "b.test is not this peering's to claim";
    assert!(
        peering_status_when(&a, "c", |peering| !peering.problems.is_empty())
            .await
            .last_error
            .unwrap()
            .contains(refusal)
    );
    assert!(
        peering_status_when(&impostor_b, "a", |peering| !peering.problems.is_empty())
            .await
            .problems["roots"]
            .contains(refusal)
    );
    assert_eq!(a.peerings().bundles().await.unwrap().get(), bundles_before);
    assert_eq!(peering_status(&a, "b").await.last_error, None);
}

#[tokio::test]
async fn a_peer_is_trusted_only_by_the_services_exported_to_it() {
    let ca = TestCa::root();
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let west = ca.cluster("west").await;
    peer(&east, &west).await;
    east.exports()
        .add("shared", Consumer::peer("west"))
        .await
        .unwrap();
    for (service, expected) in [("shared", true), ("private", false)] {
        let web = ca.sign(&params_with_uris(&[&test_spiffe_id("west", "web")]));
        assert_eq!(
            accepts_client(echo_service(&east, service).await, "any", Some(web)).await,
            expected
        );
    }
}

#[tokio::test]
async fn only_a_well_formed_service_leaf_is_accepted_as_a_client_certificate() {
    let ca = TestCa::root();
    let east = cluster_builder("east")
        .identity(ca.authority("east"))
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let db = echo_service(&east, "db").await;
    let web = &test_spiffe_id("east", "web");
    let params_with = |change: fn(&mut CertificateParams)| {
        let mut params = params_with_uris(&[web]);
        change(&mut params);
        params
    };
    let bad = [
        params_with_uris(&[]),
        params_with_uris(&[web, &test_spiffe_id("east", "admin")]),
        params_with_uris(&["spiffe://east.test/gateway/mesh/dc/east"]),
        params_with_uris(&["spiffe://east.test/ns/default/dc/east/svc/%2A"]),
        params_with(|params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)),
        params_with(|params| {
            params.key_usages = vec![
                KeyUsagePurpose::DigitalSignature,
                KeyUsagePurpose::KeyCertSign,
            ]
        }),
        params_with(|params| {
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::CrlSign]
        }),
        params_with(|params| {
            params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth]
        }),
        params_with(|params| params.not_after = rcgen::date_time_ymd(2001, 1, 1)),
    ];
    for (number, params) in bad.iter().enumerate() {
        assert!(
            !accepts_client(db, "db", Some(ca.sign(params))).await,
            "case {number}"
        );
    }
    assert!(!accepts_client(db, "db", None).await);

    // An extra certificate in the chain, such as an expired cross-signed root, is ignored.
    let (mut chain, key) = ca.sign(&params_with_uris(&[web]));
    chain.extend(TestCa::root().sign(&bad[8]).0);
    assert!(accepts_client(db, "db", Some((chain, key))).await);
}

#[tokio::test]
async fn tls_1_2_any_alpn_and_no_sni_are_accepted_unless_the_mesh_entry_sets_tls_versions() {
    let ca = TestCa::root();
    let east = ca.cluster("east").await;
    east.intentions().allow("web", "db").await.unwrap();
    let db = echo_service(&east, "db").await;
    let works = async |version| {
        let mut config = insecure_client_config(
            Some(ca.sign(&params_with_uris(&[&test_spiffe_id("east", "web")]))),
            &[version],
        );
        config.alpn_protocols = vec![b"h2".to_vec()];
        match tls_connect(db, "127.0.0.1", config).await {
            Ok(mut stream) => echoes(&mut stream).await,
            Err(_) => false,
        }
    };
    assert!(works(&TLS12).await && works(&TLS13).await);

    let tls =
        json!({"Incoming": {"TLSMinVersion": "TLSv1_3"}, "Outgoing": {"TLSMaxVersion": "TLSv1_2"}});
    let web = workload(&east, "web").await;
    east.config()
        .write(entry_from_json(json!({"Kind": "mesh", "TLS": tls})))
        .await
        .unwrap();
    assert!(!works(&TLS12).await && works(&TLS13).await);
    assert!(
        !can_call(&web, "db").await,
        "our own client now offers only TLS 1.2"
    );
}

#[tokio::test]
async fn a_session_is_never_resumed_because_that_would_skip_the_check() {
    let ca = TestCa::root();
    let east = ca.cluster("east").await;
    east.intentions().allow("web", "db").await.unwrap();
    let db = echo_service(&east, "db").await;
    for version in [&TLS12, &TLS13] {
        // Clones of the config share a session cache, so the second handshake could try to resume.
        let config = insecure_client_config(
            Some(ca.sign(&params_with_uris(&[&test_spiffe_id("east", "web")]))),
            &[version],
        );
        for _ in 0..2 {
            let mut stream = tls_connect(db, "db", config.clone()).await.unwrap();
            assert!(echoes(&mut stream).await);
            assert_eq!(
                stream.get_ref().1.handshake_kind(),
                Some(rustls::HandshakeKind::Full)
            );
        }
    }
}

#[tokio::test]
async fn a_caller_is_distinguished_from_a_same_named_service_in_another_cluster() {
    let (east, west) = peered_clusters().await;
    let mut listener = listener(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let local = workload(&east, "web").await;
    let accepting = tokio::spawn(async move { listener.accept().await.unwrap() });
    let mut denied = local.connect("db").await.unwrap();
    assert!(with_timeout(denied.read(&mut [0])).await.is_err());

    let remote = workload(&west, "web").await;
    let _stream = remote.connect(Target::peer("east", "db")).await.unwrap();
    let accepted = with_timeout(accepting).await.unwrap();
    assert_eq!(
        (
            accepted.caller().to_string().as_str(),
            accepted.caller().id()
        ),
        ("web@west", remote.id())
    );
}

#[tokio::test]
async fn a_previously_verified_certificate_still_needs_its_key_and_still_expires() {
    use rustls::sign::{CertifiedKey, SingleCertAndKey};

    let ca = TestCa::root();
    let clock = Clock::pause();
    let hour = std::time::Duration::from_secs(3600);
    let east = cluster_builder("east")
        .identity(ca.authority("east"))
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let db = echo_service(&east, "db").await;
    let mut params = params_with_uris(&[&test_spiffe_id("east", "web")]);
    params.not_after = time::OffsetDateTime::now_utc() + hour;
    let (chain, key) = ca.sign(&params);
    let (_, other_key) = ca.sign(&params);
    let identity_with_key = || Some((chain.clone(), key.clone_key()));
    assert!(
        accepts_client(db, "db", identity_with_key()).await
            && accepts_client(db, "db", identity_with_key()).await
    );

    let mut wrong_key_config = insecure_client_config(None, &[&TLS13]);
    let other_key = wrong_key_config
        .crypto_provider()
        .key_provider
        .load_private_key(other_key)
        .unwrap();
    wrong_key_config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(
        CertifiedKey::new(chain.clone(), other_key),
    ));
    assert!(!echoes(&mut tls_connect(db, "db", wrong_key_config).await.unwrap()).await);

    clock.advance(2 * hour).await;
    assert!(!accepts_client(db, "db", identity_with_key()).await);
}
