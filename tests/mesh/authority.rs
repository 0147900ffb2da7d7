//! Tests the built-in certificate authority and the renewal of the certificates that it issues.

use std::time::Duration;

use meshpact::{
    ErrorKind, Target,
    parts::{Authority, CertificateRequest, Identity, IssuedCertificate, MemoryStore},
};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, SanType};
use x509_parser::prelude::*;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn authority() -> Authority {
    Authority::builder("east")
        .trust_domain("east.test")
        .leaf_ttl(HOUR)
        .build()
        .unwrap()
}

/// Asks `authority` to sign a CSR made from `csr_params`, on behalf of `requester_id`.
async fn sign(
    authority: &Authority,
    requester_id: &str,
    csr_params: &CertificateParams,
) -> meshpact::Result<IssuedCertificate> {
    let csr = csr_params
        .serialize_request(&KeyPair::generate().unwrap())
        .unwrap();
    authority
        .issue(CertificateRequest::new(
            requester_id.parse().unwrap(),
            csr.into(),
        ))
        .await
}

#[tokio::test]
async fn a_csr_must_claim_exactly_the_identity_of_its_sender() {
    let authority = authority();
    let web = &test_spiffe_id("east", "web");
    let db = &test_spiffe_id("east", "db");
    assert_error(
        sign(&authority, web, &params_with_uris(&[])).await,
        ErrorKind::Invalid,
        "CSR: has no SPIFFE ID",
    );
    assert_error(
        sign(&authority, web, &params_with_uris(&[web, db])).await,
        ErrorKind::Invalid,
        "more than one URI",
    );
    let denial = assert_error(
        sign(&authority, web, &params_with_uris(&[db])).await,
        ErrorKind::Denied,
        db,
    );
    assert!(denial.to_string().contains(web));
    for foreign in [
        test_spiffe_id("west", "web"),
        web.replace("dc/east", "dc/west"),
    ] {
        assert_error(
            sign(&authority, &foreign, &params_with_uris(&[&foreign])).await,
            ErrorKind::Denied,
            "is not in the datacenter",
        );
    }
    let mut with_email = params_with_uris(&[web]);
    with_email
        .subject_alt_names
        .push(SanType::Rfc822Name("web@east.test".try_into().unwrap()));
    assert_error(
        sign(&authority, web, &with_email).await,
        ErrorKind::Invalid,
        "email",
    );
}

#[tokio::test]
async fn a_csr_must_be_signed_by_its_own_key() {
    let web = test_spiffe_id("east", "web");
    let mut csr = params_with_uris(&[&web])
        .serialize_request(&KeyPair::generate().unwrap())
        .unwrap()
        .der()
        .to_vec();
    *csr.last_mut().unwrap() ^= 1;
    for (csr, message) in [
        (csr, "not signed by the key"),
        (b"junk".to_vec(), "not a PKCS #10"),
    ] {
        let request = CertificateRequest::new(web.parse().unwrap(), csr.into());
        assert_error(
            authority().issue(request).await,
            ErrorKind::Invalid,
            message,
        );
    }
}

#[tokio::test]
async fn certificates_match_consuls_profile_whatever_the_csr_asks_for() {
    let authority = authority();
    let web = test_spiffe_id("east", "web");
    let mut excessive = params_with_uris(&[&web]);
    excessive.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    excessive
        .distinguished_name
        .push(rcgen::DnType::CommonName, "admin");
    excessive.subject_alt_names.push(SanType::DnsName(
        "server.east.peering.east.test".try_into().unwrap(),
    ));
    let issued = sign(&authority, &web, &excessive).await.unwrap();
    let roots = authority.roots().await.unwrap().get();
    let leaf = parse_x509_certificate(&issued.chain()[0]).unwrap().1;
    let root = parse_x509_certificate(&roots.roots()[0]).unwrap().1;

    leaf.verify_signature(Some(root.public_key())).unwrap();
    let names = leaf.subject_alternative_name().unwrap().unwrap();
    assert_eq!(
        (names.critical, &names.value.general_names),
        (true, &vec![GeneralName::URI(&web)])
    );
    assert_eq!(
        (
            leaf.subject().iter().count(),
            leaf.is_ca(),
            issued.chain().len()
        ),
        (0, false, 1)
    );
    let usage =
        |certificate: &X509Certificate| certificate.key_usage().unwrap().unwrap().value.to_string();
    assert_eq!(
        usage(&leaf),
        "Digital Signature, Key Encipherment, Data Encipherment, Key Agreement"
    );
    let extended = leaf.extended_key_usage().unwrap().unwrap().value;
    assert!(extended.client_auth && extended.server_auth);
    assert_eq!(
        leaf.validity().not_after.timestamp() - leaf.validity().not_before.timestamp(),
        3600 + 60
    );

    assert_eq!(
        root.subject_alternative_name()
            .unwrap()
            .unwrap()
            .value
            .general_names,
        [GeneralName::URI("spiffe://east.test")]
    );
    assert!(
        root.is_ca()
            && root.name_constraints().unwrap().is_none()
            && root.subject().to_string().starts_with("CN=pri-")
    );
    assert_eq!(usage(&root), "Digital Signature, Key Cert Sign, CRL Sign");
}

#[tokio::test]
async fn a_cluster_can_sign_under_the_hosts_intermediate() {
    let root = TestCa::root();
    let east = root.intermediate().cluster("east").await;
    let west = cluster("west").await;
    assert_eq!(
        east.identity().roots().await.unwrap().get().to_pem(),
        [root.chain]
    );
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);
}

#[test]
fn an_unusable_existing_authority_is_refused_at_once() {
    let ca = TestCa::root();
    let other = TestCa::root();
    let build = |chain: &str, key: &str| {
        Authority::builder("east")
            .existing(chain, key)
            .trust_domain("east.test")
            .build()
    };
    assert_error(
        build(&ca.chain, &other.key),
        ErrorKind::Invalid,
        "key: does not belong",
    );
    assert_error(
        build("junk", &ca.key),
        ErrorKind::Invalid,
        "chain: is not a PEM certificate",
    );
    assert_error(
        build(&ca.chain, "junk"),
        ErrorKind::Invalid,
        "key: is not an unencrypted PEM",
    );
    assert_error(
        build(&(ca.chain.clone() + &other.chain), &ca.key),
        ErrorKind::Invalid,
        "chain: no root",
    );
    let key = KeyPair::generate().unwrap();
    assert_error(
        build(
            &params_with_uris(&[]).self_signed(&key).unwrap().pem(),
            &key.serialize_pem(),
        ),
        ErrorKind::Invalid,
        "may not sign",
    );
    assert_error(
        Authority::builder("east")
            .existing(&ca.chain, &ca.key)
            .build(),
        ErrorKind::Invalid,
        "trust_domain: is required",
    );
    assert_error(
        Authority::builder("east").leaf_ttl(HOUR / 2).build(),
        ErrorKind::Invalid,
        "leaf_ttl",
    );
    build(
        &format!("\u{feff}{}", ca.chain.replace('\n', "\r\n")),
        &ca.key.replace('\n', "\r\n"),
    )
    .unwrap();
}

#[tokio::test]
async fn a_store_keeps_its_authority_and_belongs_to_one_datacenter() {
    let store = MemoryStore::new();
    let roots = async || {
        cluster_builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap()
            .identity()
            .roots()
            .await
            .unwrap()
            .get()
    };
    assert_eq!(roots().await, roots().await);
    assert_error(
        cluster_builder("west").store(store).start().await,
        ErrorKind::Conflict,
        "belongs to the datacenter east",
    );
}

#[tokio::test]
async fn one_listener_and_one_client_outlive_three_certificate_lifetimes() {
    let clock = Clock::pause();
    let east = cluster_builder("east")
        .identity(authority())
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    let address = echo_service(&east, "db").await;
    let web = workload(&east, "web").await;
    let mut first = web.connect("db").await.unwrap();

    let mut certificates = Vec::new();
    for _ in 0..3 * 60 + 5 {
        clock.advance(HOUR / 60).await;
        // Each end verifies the other's certificate against the advanced clock.
        assert!(can_call(&web, "db").await);
        let probe = tls_connect(
            address,
            "db",
            insecure_client_config(None, &[&rustls::version::TLS13]),
        )
        .await
        .unwrap();
        certificates.push(probe.get_ref().1.peer_certificates().unwrap()[0].clone());
    }
    assert!(echoes(&mut first).await);
    let mut minutes_in_use: Vec<usize> = certificates
        .chunk_by(PartialEq::eq)
        .map(<[_]>::len)
        .collect();
    minutes_in_use.pop();
    assert!(
        minutes_in_use.len() >= 3
            && minutes_in_use
                .iter()
                .all(|minutes| (34..=56).contains(minutes)),
        "{minutes_in_use:?}"
    );

    // A new peering succeeds, so the peering port's certificate has been renewed too.
    peer(&east, &cluster("west").await).await;
}

#[test]
fn a_root_whose_dates_cannot_be_read_is_refused() {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(2040, 1, 1);
    let mut root = params
        .self_signed(&KeyPair::generate().unwrap())
        .unwrap()
        .der()
        .to_vec();
    let bundle = |root: &[u8]| {
        meshpact::parts::TrustBundle::new("east.test".parse().unwrap(), vec![root.to_vec().into()])
    };
    assert_eq!(bundle(&root).unwrap().expiries().count(), 1);
    let date = root
        .windows(13)
        .position(|text| text == b"400101000000Z")
        .unwrap();
    root[date + 2] = b'x';
    assert_eq!(
        assert_error(
            bundle(&root),
            ErrorKind::Invalid,
            "not an X.509 certificate"
        )
        .field(),
        Some("RootPEMs[0]")
    );
}
