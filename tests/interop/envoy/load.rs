//! Sends many concurrent requests through the proxies with h2load.

use meshpact::model::Protocol;

use super::{
    client::Client,
    fixture::{ALLOWED, Attachment, Fixture, Gateway},
};
use crate::process::{command, run};

const REQUESTS: usize = 2000;

async fn every_request_succeeds(
    protocol: Protocol,
    caller: Attachment,
    gateway: Gateway,
    service: Attachment,
) {
    let fixture = Fixture::new(protocol, gateway, service).await;
    let client = fixture.client(ALLOWED, caller).await;
    let Client::Proxied { port, .. } = &client else {
        panic!("h2load needs a sidecar")
    };
    // The h2c run has more requests in flight than we multiplex on one connection.
    for (version, clients, streams) in [("http/1.1", 16, 1), ("h2c", 4, 32)] {
        let mut h2load = command("h2load");
        let options = format!("--no-tls-proto={version} -n{REQUESTS} -c{clients} -m{streams}");
        h2load
            .args(options.split(' '))
            .arg(format!("http://127.0.0.1:{port}/"));
        // h2load exits with 0 even if requests fail, so check its report.
        let report = run(h2load).await.unwrap();
        for line in [
            format!("Application protocol: {version}"),
            format!(" {REQUESTS} succeeded, 0 failed, 0 errored"),
            format!("status codes: {REQUESTS} 2xx"),
        ] {
            assert!(report.contains(&line), "no {line:?} in:\n{report}");
        }
        assert_eq!(fixture.application.take_requests().len(), REQUESTS);
    }
}

#[tokio::test]
#[ignore = "needs h2load; run scripts/interop"]
async fn every_request_succeeds_between_our_sidecars() {
    for protocol in [Protocol::Tcp, Protocol::Http] {
        every_request_succeeds(
            protocol,
            Attachment::OurSidecar,
            Gateway::Ours,
            Attachment::OurSidecar,
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy and h2load; run scripts/interop"]
async fn every_request_succeeds_from_our_sidecar_to_envoy() {
    for protocol in [Protocol::Http, Protocol::Http2] {
        every_request_succeeds(
            protocol,
            Attachment::OurSidecar,
            Gateway::Envoy,
            Attachment::EnvoySidecar,
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy and h2load; run scripts/interop"]
async fn every_request_succeeds_from_envoy_to_our_sidecar() {
    for protocol in [Protocol::Http, Protocol::Http2] {
        every_request_succeeds(
            protocol,
            Attachment::EnvoySidecar,
            Gateway::Ours,
            Attachment::OurSidecar,
        )
        .await;
    }
}
