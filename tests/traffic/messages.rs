//! Tests of HTTP messages that a proxy must not forward unchanged: oversized headers, forbidden
//! trailers and cancelled uploads.

use axum::{Router, extract::Request as ServerRequest, routing::any};
use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body::Frame;
use http_body_util::BodyExt;
use meshpact::{Body, Cluster, ErrorKind, Source, Target};
use serde_json::json;
use tokio::sync::mpsc;

use crate::harness::*;

fn api() -> Target {
    Target::peer("east", "api")
}

/// Runs `service` behind a sidecar as east's `api`, and exports it to west. Returns east, west and
/// the sidecar.
async fn export_api_behind_sidecar(
    protocol: &str,
    service: Router,
) -> (Cluster, Cluster, TestSidecar) {
    let (east, west) = peered_clusters().await;
    configure(&east, [default_protocol_entry(protocol)]).await;
    let sidecar = TestSidecar::inbound(&east, "api", serve_plain_http(service).await).await;
    export_and_allow(&east, "api", "west").await;
    wait_for_value(
        workload(&west, "probe").await.resolve(api()).await,
        |endpoints| !endpoints.is_empty(),
    )
    .await;
    (east, west, sidecar)
}

fn header_map(name: &'static str, value: String) -> HeaderMap {
    HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
}

#[tokio::test]
async fn an_oversized_message_fails_alone_on_the_gateways_shared_connection() {
    let service = echo_body().route(
        "/big",
        any(async || header_map("x-big", "Z".repeat(150_000))),
    );
    let (east, west, _sidecar) = export_api_behind_sidecar("http", service).await;
    east.intentions()
        .deny(Source::peer("west", "jobs"), "api")
        .await
        .unwrap();
    let web = workload(&west, "web").await;
    let jobs = workload(&west, "jobs").await;
    let (sender, body) = channel_body();
    sender.send(Frame::data("first".into())).await.unwrap();
    let request = Request::post("/").body(body).unwrap();
    let mut echo = with_timeout(web.http_client().request(api(), request))
        .await
        .unwrap()
        .into_body();
    with_timeout(echo.frame()).await.unwrap().unwrap();
    let mut assert_still_echoes = async || {
        sender.send(Frame::data("more".into())).await.unwrap();
        assert_eq!(
            with_timeout(echo.frame())
                .await
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap(),
            "more"
        );
    };

    for (path_length, value, status) in [
        (0, "Z".repeat(150_000), 431),
        // This request exceeds the limit only once the gateway has added its own header.
        (0, "Z".repeat(65_000), 431),
        (40_000, "Z".repeat(40_000), 431),
        // HPACK's Huffman coding makes the next two values more than twice as long.
        (0, "\\".repeat(60_000), 431),
        (0, "é".repeat(30_000), 431),
        // This request fits, so it gets as far as the intention that denies `jobs`.
        (0, "Z".repeat(60_000), 403),
    ] {
        let path = format!("/{}", "a".repeat(path_length));
        let header = format!("x-big: {value}\r\n");
        assert_eq!(
            raw_get_status(jobs.connect(api()).await.unwrap(), &path, &header).await,
            status
        );
        assert_still_echoes().await;
    }

    assert_eq!(
        get(&web, api(), "/big").await,
        (
            502,
            "the headers of the service's response are too large".into()
        )
    );
    assert_still_echoes().await;
}

#[tokio::test]
async fn a_client_refuses_to_send_oversized_headers_or_trailers() {
    let east = permissive_http_cluster("east").await;
    http_service(&east, "api", Router::new().fallback(async |_: Bytes| ())).await;
    let client = workload(&east, "web").await.http_client();
    let request = Request::get("/")
        .header("x-big", "Z".repeat(150_000))
        .body(Body::empty())
        .unwrap();
    assert_error(
        client.request("api", request).await,
        ErrorKind::TooLarge,
        "headers are over 64 KiB",
    );

    let (sender, body) = channel_body();
    sender
        .send(Frame::trailers(header_map("x-big", "Z".repeat(150_000))))
        .await
        .unwrap();
    let outcome = with_timeout(client.request("api", Request::post("/").body(body).unwrap())).await;
    assert_error(outcome, ErrorKind::TooLarge, "trailers are over 64 KiB");
}

#[tokio::test]
async fn trailers_lose_hop_by_hop_fields_and_a_claimed_identity() {
    let echo_trailers = Router::new().fallback(async |request: ServerRequest| {
        format!(
            "{:?}",
            request
                .into_body()
                .collect()
                .await
                .unwrap()
                .trailers()
                .unwrap()
        )
    });
    let (east, west, _sidecar) = export_api_behind_sidecar("http2", echo_trailers.clone()).await;
    http_service(&east, "embedded", echo_trailers).await;
    east.intentions().allow("web", "embedded").await.unwrap();
    let request = "POST / HTTP/1.1\r\nhost: a\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n\
                   1\r\na\r\n0\r\nconnection: x-hop\r\nx-hop: 1\r\nte: gzip\r\nupgrade: h2c\r\nx-sum: 42\r\n\
                   x-forwarded-client-cert: URI=forged\r\nx_forwarded_client_cert: URI=forged\r\n\r\n";
    for (cluster, target) in [(&west, api()), (&east, "embedded".into())] {
        let stream = workload(cluster, "web")
            .await
            .connect(target)
            .await
            .unwrap();
        assert_eq!(
            raw_http(stream, request).await,
            (200, r#"{"x-sum": "42"}"#.into())
        );
    }
}

#[tokio::test]
async fn a_cancelled_upload_never_looks_complete_to_the_application() {
    for protocol in ["http", "http2"] {
        let (report, mut reports) = mpsc::unbounded_channel();
        let reporting_app = Router::new().fallback(async move |request: ServerRequest| {
            // Read the body in a separate task, because the handler is dropped when its request is
            // cancelled.
            _ = tokio::spawn(async move {
                let mut body = request.into_body();
                body.frame().await.unwrap().unwrap();
                report.send("begun").unwrap();
                report
                    .send(if body.collect().await.is_ok() {
                        "whole"
                    } else {
                        "cut short"
                    })
                    .unwrap();
            })
            .await;
        });
        let (_east, west, _sidecar) = export_api_behind_sidecar(protocol, reporting_app).await;
        let web = TestSidecar::outbound(
            &west,
            "web",
            json!({"DestinationName": "api", "DestinationPeer": "east"}),
        )
        .await;
        let (client, connection) = h2::client::handshake(web.dial().await).await.unwrap();
        tokio::spawn(connection);
        for reason in [h2::Reason::CANCEL, h2::Reason::NO_ERROR] {
            let request = Request::post("http://api/").body(()).unwrap();
            let mut client = client.clone().ready().await.unwrap();
            let (_response, mut upload) = client.send_request(request, false).unwrap();
            upload.send_data(Bytes::from("half"), false).unwrap();
            assert_eq!(with_timeout(reports.recv()).await, Some("begun"));
            upload.send_reset(reason);
            assert_eq!(
                with_timeout(reports.recv()).await,
                Some("cut short"),
                "{protocol} {reason:?}"
            );
        }
    }
}
