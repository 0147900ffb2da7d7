//! Each response that a proxy makes up names its cause, and is counted by that cause.

use meshpact::Target;
use serde_json::json;
use tokio::net::TcpListener;

use crate::harness::*;

fn responses(sidecar: &meshpact::Sidecar, cause: &str) -> u64 {
    count_of(
        sidecar.metrics(),
        "proxy_responses_total",
        &format!("cause=\"{cause}\""),
    )
}

#[tokio::test]
async fn the_callers_sidecar_names_what_is_wrong_with_a_request() {
    let pair = Pair::start(WaitingApplication::start().await.address).await;
    let with_header = |size| {
        format!(
            "GET / HTTP/1.1\r\nhost: api\r\nx: {}\r\n\r\n",
            "v".repeat(size)
        )
    };
    for (request, status, cause, count) in [
        (
            "GET /a b HTTP/1.1\r\n\r\n".into(),
            400,
            "malformed_request",
            1,
        ),
        (
            "CONNECT a:1 HTTP/1.1\r\n\r\n".into(),
            405,
            "connect_not_forwarded",
            1,
        ),
        (
            format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(66_000)),
            414,
            "uri_too_long",
            1,
        ),
        (with_header(70_000), 431, "request_headers_too_large", 1),
        (with_header(500_000), 431, "request_headers_too_large", 2),
    ] {
        assert_cause(
            &read_section(&mut pair.send(&request).await).await,
            status,
            cause,
        );
        assert_eq!(responses(&pair.web.sidecar, cause), count);
    }
}

#[tokio::test]
async fn the_destinations_sidecar_names_what_its_application_did() {
    let misbehave = application(async |mut connection, _| {
        let response = match read_section(&mut connection).await.split(' ').nth(1) {
            Some("/garbage") => "hello\r\n\r\n".into(),
            Some("/gzip") => {
                "HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n".into()
            }
            Some("/huge") => format!(
                "HTTP/1.1 204 No Content\r\nx: {}\r\n\r\n",
                "v".repeat(70_000)
            ),
            _ => String::new(),
        };
        write(&mut connection, &response).await;
    });
    let pair = Pair::start(misbehave.await).await;
    for (path, status, cause, count) in [
        ("/garbage", 502, "invalid_response", 1),
        ("/gzip", 502, "invalid_response", 2),
        ("/close", 503, "connection_lost", 1),
        ("/huge", 502, "response_headers_too_large", 1),
    ] {
        let request = format!("GET {path} HTTP/1.1\r\nhost: api\r\n\r\n");
        assert_cause(
            &read_section(&mut pair.send(&request).await).await,
            status,
            cause,
        );
        assert_eq!(responses(&pair.api[0], cause), count);
        assert_eq!(
            responses(&pair.web.sidecar, cause),
            0,
            "only its maker counts a response"
        );
    }
    pair.cluster.intentions().deny("web", "api").await.unwrap();
    eventually(async || {
        read_section(&mut pair.send(GET).await)
            .await
            .contains("x-meshpact-error: denied")
    })
    .await;
}

#[tokio::test]
async fn a_gateway_tells_a_peer_why_a_service_is_unreachable_without_any_address() {
    let east = open_cluster("east", "http").await;
    let closed_port = free_port();
    let not_tls = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let not_tls_port = not_tls.local_addr().unwrap().port();
    tokio::spawn(async move { while not_tls.accept().await.is_ok() {} });
    let impostor_port = http_service(&east, "other", axum::Router::new())
        .await
        .port();
    for (name, port) in [
        ("closed", closed_port),
        ("plain", not_tls_port),
        ("impostor", impostor_port),
    ] {
        register_port(&east, name, port).await;
    }
    let _stopped =
        TestSidecar::inbound(&east, "stopped", ([127, 0, 0, 1], closed_port).into()).await;
    let subsets = json!({"none": {"Filter": "Service.Port == 1"}});
    let resolver = json!({"Kind": "service-resolver", "Name": "empty", "DefaultSubset": "none", "Subsets": subsets});
    configure(&east, [resolver]).await;
    let web = caller_in_peer(&east, "west", "closed").await;
    for (service, cause) in [
        ("closed", "connect_failed"),
        ("plain", "handshake_failed"),
        ("impostor", "untrusted_server"),
        ("stopped", "application_unreachable"),
        ("empty", "no_endpoint"),
    ] {
        export_and_allow(&east, service, "west").await;
        let target = Target::peer("east", service);
        wait_for_value(web.resolve(&target).await, |endpoints| {
            !endpoints.is_empty()
        })
        .await;
        let response = with_timeout(web.http_client().get(target, "/"))
            .await
            .unwrap();
        assert_eq!(response.status(), 503);
        assert_eq!(response.headers()["x-meshpact-error"], cause);
        let text = response.into_body().bytes(200).await.unwrap();
        assert!(!text.iter().any(u8::is_ascii_digit), "{text:?}");
    }
}
