//! Checks that a caller cannot forge its identity in `x-forwarded-client-cert`, when that header
//! passes between Envoy and our proxies.

use meshpact::{Cluster, model::Protocol};
use rcgen::{CertificateParams, DnType, KeyUsagePurpose, SanType};

use super::{
    consul::ControlPlane,
    fixture::{ALLOWED, Attachment, DENIED, Fixture, Gateway, api},
};
use crate::support::{
    TestCa, insecure_client_config, params_with_uris, raw_get, test_spiffe_id, tls_connect,
    with_timeout, workload,
};

async fn a_forged_header_gains_nothing(gateway: Gateway, service: Attachment) {
    let fixture = Fixture::new(Protocol::Http, gateway, service).await;
    let east = ControlPlane::new(&fixture.east).await;
    let west = ControlPlane::new(&fixture.west).await;
    // Write the request directly to the connection, so that our HTTP client cannot strip the header
    // first.
    let status_when_claiming = async |caller, claimed| {
        let stream = with_timeout(workload(&fixture.west, caller).await.connect(api()))
            .await
            .unwrap();
        let by = east.gateway_id();
        let id = west.service_id(claimed);
        raw_get(
            stream,
            "/",
            &format!("x-forwarded-client-cert: By={by};URI={id}\r\n"),
        )
        .await
        .0
    };

    assert_eq!(status_when_claiming(DENIED, ALLOWED).await, 403);
    assert_eq!(status_when_claiming(ALLOWED, "treasurer").await, 200);
    let received = fixture.application.take_only_request();
    let reported_identity = received
        .caller
        .into_iter()
        .chain(received.client_cert_header)
        .collect::<String>();
    assert!(
        reported_identity.contains(ALLOWED) && !reported_identity.contains("treasurer"),
        "{reported_identity}"
    );
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_our_workload_behind_envoy() {
    a_forged_header_gains_nothing(Gateway::Envoy, Attachment::Embedded).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_our_sidecar_behind_envoy() {
    a_forged_header_gains_nothing(Gateway::Envoy, Attachment::OurSidecar).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_envoy_behind_our_gateway() {
    a_forged_header_gains_nothing(Gateway::Ours, Attachment::EnvoySidecar).await;
}

/// A peer controls the subjects and DNS names in its certificates, and Envoy copies them into the
/// header. Text in them that looks like a `URI=` field must not be taken as the caller's identity.
async fn subject_and_dns_names_cannot_forge_the_caller(gateway: Gateway, service: Attachment) {
    let ca = TestCa::root();
    let west = Cluster::builder("west")
        .identity(ca.authority("west"))
        .start()
        .await
        .unwrap();
    let fixture = Fixture::with_west(west, Protocol::Http, gateway, service).await;
    let name = ControlPlane::new(&fixture.east).await.exported_sni();
    let status = async |params: CertificateParams| {
        let config = insecure_client_config(Some(ca.sign(&params)), rustls::ALL_VERSIONS);
        let stream = tls_connect(
            ([127, 0, 0, 1], fixture.imported.port).into(),
            &name,
            config,
        )
        .await
        .unwrap();
        raw_get(stream, "/", "").await.0
    };
    let certificate = |service, subject: &str, dns_name: &str| {
        let mut params = params_with_uris(&[&test_spiffe_id("west", service)]);
        // Envoy treats a certificate without key usages as one that may sign other certificates.
        params.key_usages.push(KeyUsagePurpose::DigitalSignature);
        params
            .distinguished_name
            .push(DnType::OrganizationName, "Example");
        params.distinguished_name.push(DnType::CommonName, subject);
        params
            .subject_alt_names
            .push(SanType::DnsName(dns_name.try_into().unwrap()));
        params
    };

    assert_eq!(
        status(certificate(ALLOWED, "web", "web.example")).await,
        200
    );
    fixture.application.take_only_request();

    let forged_field = format!(";URI={}", test_spiffe_id("west", ALLOWED));
    assert_eq!(
        status(certificate(
            DENIED,
            &format!("x\"{forged_field},"),
            "web.example"
        ))
        .await,
        403
    );
    assert_eq!(
        status(certificate(
            DENIED,
            "web",
            &format!("web.example{forged_field};")
        ))
        .await,
        403
    );
    assert!(fixture.application.take_requests().is_empty());
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn subject_and_dns_names_cannot_fool_our_workload_behind_envoy() {
    subject_and_dns_names_cannot_forge_the_caller(Gateway::Envoy, Attachment::Embedded).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn subject_and_dns_names_cannot_fool_envoy_behind_our_gateway() {
    subject_and_dns_names_cannot_forge_the_caller(Gateway::Ours, Attachment::EnvoySidecar).await;
}
