//! Tests of the `why` diagnosis for the steps that only a faulty peer can break.

use std::time::Duration;

use meshpact::{Cluster, Source, Step};

use crate::{
    raw::*,
    support::{echo_service, eventually, export_and_allow},
};

async fn broken_step(
    east: &Cluster,
    source: impl Into<Source>,
    destination: impl Into<meshpact::Target>,
) -> Step {
    east.why(source, destination)
        .await
        .unwrap()
        .broken()
        .unwrap()
        .clone()
}

#[tokio::test]
async fn a_refused_import_and_missing_or_refused_roots_are_found() {
    let identity = Identity::random();
    let east = cluster().await;
    let mut far = peer_with(&east, "far", Role::Acceptor, &identity).await;
    let step = async || broken_step(&east, "caller", imported_target("web")).await;
    far.expect_ack(
        SERVICE_LIST_URL,
        "exported-service-list",
        encode_service_list(&["web"]),
    )
    .await;
    far.expect_nack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("other", "other-1")]),
        "",
    )
    .await;
    eventually(async || step().await.name == "import").await;
    assert!(step().await.text.contains("was refused"));

    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "web-1")]),
    )
    .await;
    far.expect_ack(
        SERVICE_URL,
        "web-sidecar-proxy",
        encode_service([synthetic_proxy(
            "192.0.2.1",
            &identity.domain,
            &identity.domain,
        )]),
    )
    .await;
    eventually(async || step().await.name == "trust").await;
    assert!(step().await.text.contains("holds no roots of far"));
    let own_domain = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .to_string();
    far.expect_nack(
        BUNDLE_URL,
        "roots",
        identity.bundle_claiming(&own_domain, ""),
        "to claim",
    )
    .await;
    eventually(async || step().await.text.contains("the roots of far were refused")).await;

    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    eventually(async || {
        east.why("caller", imported_target("web"))
            .await
            .unwrap()
            .broken()
            .is_none()
    })
    .await;
    far.expect_ack(
        SERVICE_URL,
        "web-sidecar-proxy",
        encode_service([synthetic_proxy(
            "169.254.1.1",
            &identity.domain,
            &identity.domain,
        )]),
    )
    .await;
    assert_eq!(step().await.name, "gateway");
}

#[tokio::test]
async fn a_peers_refusal_of_a_service_or_of_our_roots_is_found_and_shown_as_text() {
    for (url, id, name) in [
        (SERVICE_URL, "db", "import"),
        (BUNDLE_URL, "roots", "trust"),
    ] {
        let identity = Identity::random();
        let east = crate::support::cluster("east").await;
        let mut far = peer_with(&east, "far", Role::Acceptor, &identity).await;
        far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
        echo_service(&east, "db").await;
        export_and_allow(&east, "db", "far").await;
        far.subscribe(&[url]);
        let mut response = far.next_response().await;
        while response.resource_id != id {
            response = far.next_response().await;
        }
        let error = Some(pb::Rejection {
            message: "no\u{1b}[2J".into(),
            ..Default::default()
        });
        far.send(Payload::Request(pb::Request {
            response_nonce: response.nonce,
            error,
            ..subscription(url)
        }));
        let diagnosis = async || east.why(Source::peer("far", "web"), "db").await.unwrap();
        eventually(async || {
            diagnosis()
                .await
                .broken()
                .is_some_and(|step| step.name == name)
        })
        .await;
        let text = diagnosis().await.to_string();
        assert!(
            text.contains("refused by the peer") && !text.contains('\u{1b}'),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_peers_expired_roots_are_found() {
    let clock = Clock::pause();
    let identity = Identity::random();
    let east = crate::support::cluster("east").await;
    let mut far = peer_with(&east, "far", Role::Acceptor, &identity).await;
    let mut root = rcgen::CertificateParams::default();
    root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    root.not_after = (std::time::SystemTime::now() + Duration::from_secs(70)).into();
    let root_pems = vec![
        root.self_signed(&rcgen::KeyPair::generate().unwrap())
            .unwrap()
            .pem(),
    ];
    let bundle = pb::TrustBundle {
        trust_domain: identity.domain.clone(),
        root_pems,
        ..Default::default()
    };
    far.expect_ack(BUNDLE_URL, "roots", bundle.encode_to_vec())
        .await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "far").await;
    clock.advance(Duration::from_secs(80)).await;
    let step = broken_step(&east, Source::peer("far", "web"), "db").await;
    assert_eq!(
        (step.name.as_str(), step.remedies[0].command.as_str()),
        ("trust", "meshpact ca rotate")
    );
}
