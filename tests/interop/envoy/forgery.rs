//! `x-forwarded-client-cert` between Envoy and us, when the caller has tried to write it.

use meshpact::{Cluster, model::Protocol};
use rcgen::{CertificateParams, DnType, KeyUsagePurpose, SanType};

use super::{
    consul::ControlPlane,
    scene::{ALLOWED, DENIED, Gateway, Member, Scene, api},
};
use crate::support::{TestCa, gullible, id_in, naming, raw_get, soon, tls_connect, workload};

async fn a_forged_header_gains_nothing(gateway: Gateway, service: Member) {
    let scene = Scene::new(Protocol::Http, gateway, service).await;
    let (east, west) = (
        ControlPlane::of(&scene.east).await,
        ControlPlane::of(&scene.west).await,
    );
    // Written to the connection, so that no client of ours can drop it first.
    let claim = async |caller, claimed| {
        let stream = soon(workload(&scene.west, caller).await.connect(api()))
            .await
            .unwrap();
        let (by, id) = (east.gateway_id(), west.service_id(claimed));
        raw_get(
            stream,
            "/",
            &format!("x-forwarded-client-cert: By={by};URI={id}\r\n"),
        )
        .await
        .0
    };

    assert_eq!(claim(DENIED, ALLOWED).await, 403);
    assert_eq!(claim(ALLOWED, "treasurer").await, 200);
    let visit = scene.application.only_visit();
    let told = visit
        .caller
        .into_iter()
        .chain(visit.client_cert_header)
        .collect::<String>();
    assert!(
        told.contains(ALLOWED) && !told.contains("treasurer"),
        "{told}"
    );
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_our_workload_behind_envoy() {
    a_forged_header_gains_nothing(Gateway::Envoy, Member::Embedded).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_our_sidecar_behind_envoy() {
    a_forged_header_gains_nothing(Gateway::Envoy, Member::OurSidecar).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_forged_header_gains_nothing_from_envoy_behind_our_gateway() {
    a_forged_header_gains_nothing(Gateway::Ours, Member::EnvoySidecar).await;
}

/// A peer chooses its certificates' subjects and DNS names, and Envoy copies those into the header.
async fn a_certificates_other_names_count_for_nothing(gateway: Gateway, service: Member) {
    let ca = TestCa::root();
    let west = Cluster::builder("west")
        .identity(ca.authority("west"))
        .start()
        .await
        .unwrap();
    let scene = Scene::with_west(west, Protocol::Http, gateway, service).await;
    let name = ControlPlane::of(&scene.east).await.exported_name();
    let status = async |params: CertificateParams| {
        let config = gullible(Some(ca.sign(&params)), rustls::ALL_VERSIONS);
        let stream = tls_connect(([127, 0, 0, 1], scene.imported.port).into(), &name, config)
            .await
            .unwrap();
        raw_get(stream, "/", "").await.0
    };
    let certificate = |service, subject: &str, dns_name: &str| {
        let mut params = naming(&[&id_in("west", service)]);
        // Envoy takes a certificate that lists no usages for one that may sign others.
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
    scene.application.only_visit();

    let field = format!(";URI={}", id_in("west", ALLOWED));
    assert_eq!(
        status(certificate(DENIED, &format!("x\"{field},"), "web.example")).await,
        403
    );
    assert_eq!(
        status(certificate(DENIED, "web", &format!("web.example{field};"))).await,
        403
    );
    assert!(scene.application.visits().is_empty());
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_certificates_other_names_count_for_nothing_with_our_workload_behind_envoy() {
    a_certificates_other_names_count_for_nothing(Gateway::Envoy, Member::Embedded).await;
}

#[tokio::test]
#[ignore = "needs Envoy; run scripts/interop"]
async fn a_certificates_other_names_count_for_nothing_with_envoy_behind_our_gateway() {
    a_certificates_other_names_count_for_nothing(Gateway::Ours, Member::EnvoySidecar).await;
}
