//! Tests HTTP, gRPC and alias health checks, and maintenance mode.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use axum::{
    Router,
    extract::Path,
    response::Redirect,
    routing::{any, get as on_get, post},
};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{harness::*, support::*};

/// Registers `check` under a random name, waits for its first probe, and returns the resulting
/// status and output.
async fn first_result(api: &Api, mut check: Value) -> (String, String) {
    let name = format!("c{}", fastrand::u64(..));
    check.as_object_mut().unwrap().extend([
        ("Name".into(), json!(name)),
        ("Interval".into(), json!("1h")),
    ]);
    api.put("agent/check/register", check).await;
    let read = async |field: &str| json_string(&api.get_json("agent/checks").await[&name][field]);
    eventually(async || !read("Output").await.is_empty()).await;
    (read("Status").await, read("Output").await)
}

/// Asserts that the first probe of `check` results in `status`, with an output that contains
/// `fragment`.
async fn assert_first_result(api: &Api, check: Value, status: &str, fragment: &str) {
    let result = first_result(api, check.clone()).await;
    let (actual_status, output) = &result;
    assert!(
        actual_status == status && output.contains(fragment),
        "{check}: {result:?}"
    );
}

/// Starts an HTTP application for checks to probe, and returns its address.
async fn start_http_app() -> SocketAddr {
    let echo = async |method: Method, headers: HeaderMap, body: String| {
        format!("{method} {:?} {body}", headers.get("x-key"))
    };
    let router = Router::new()
        .route(
            "/status/{code}",
            on_get(async |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap()),
        )
        .route("/echo", any(echo))
        .route(
            "/to/{*place}",
            any(async |Path(location): Path<String>| Redirect::temporary(&location)),
        )
        .route("/round", on_get(async || Redirect::to("round")))
        .route("/long", on_get(async || "é".repeat(100_000)))
        .route("/never", on_get(std::future::pending::<()>));
    serve_plain_http(router).await
}

#[tokio::test]
async fn an_http_checks_status_follows_the_response_status() {
    let api = Api::start("east").await;
    let app = start_http_app().await;
    let other_app = start_http_app().await;
    let (_reserved, closed_address) = closed_port();
    let get_check = |path: &str| json!({"HTTP": format!("http://{app}/{path}")});
    assert_first_result(&api, get_check("status/204"), "passing", "204").await;
    assert_first_result(&api, get_check("status/429"), "warning", "429").await;
    assert_first_result(&api, get_check("status/503"), "critical", "503").await;
    assert_first_result(&api, get_check("round"), "critical", "more than 10").await;
    assert_first_result(
        &api,
        json!({"HTTP": format!("http://{closed_address}")}),
        "critical",
        "cannot reach",
    )
    .await;
    assert_first_result(
        &api,
        json!({"HTTP": format!("http://{app}/never"), "Timeout": "50ms"}),
        "critical",
        "took more",
    )
    .await;
    // Checks may not call special-purpose addresses, such as link-local ones. The test uses 0.0.0.0
    // because, if the guard failed, the probe could only reach this test's own server.
    assert_first_result(
        &api,
        json!({"HTTP": format!("http://0.0.0.0:{}/echo", app.port())}),
        "critical",
        "may not call",
    )
    .await;
    let (_, output) = first_result(&api, get_check("long?key=secret")).await;
    assert!((4090..=4096).contains(&output.len()) && !output.contains("secret"));

    // A redirect keeps the check's headers only if it stays on the same server.
    let post_check = |path: &str| {
        json!({
            "HTTP": format!("http://{app}/{path}"),
            "Method": "POST",
            "Header": {"X-Key": ["k"]},
            "Body": "b",
        })
    };
    assert_first_result(
        &api,
        post_check("to/%2Fecho"),
        "passing",
        r#"POST Some("k") b"#,
    )
    .await;
    assert_first_result(
        &api,
        post_check(&format!("to/http:%2F%2F{other_app}%2Fecho")),
        "passing",
        "POST None b",
    )
    .await;
}

#[tokio::test]
async fn an_https_check_verifies_the_certificate_unless_tls_skip_verify_is_set() {
    let api = Api::start("east").await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (chain, key) =
        TestCa::root().sign(&rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap());
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(chain, key)
    .unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    tokio::spawn(async move {
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            let Ok(stream) = acceptor.accept(socket).await else {
                continue;
            };
            let service = hyper::service::service_fn(async |_| {
                Ok::<_, Infallible>(http::Response::new(String::new()))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    assert_first_result(&api, json!({"HTTP": url}), "critical", "certificate").await;
    assert_first_result(
        &api,
        json!({"HTTP": url, "TLSSkipVerify": true}),
        "passing",
        "200",
    )
    .await;
}

#[tokio::test]
async fn a_grpc_check_passes_only_on_serving() {
    let health_handler = async |request: Bytes| {
        // The message follows a 5-byte gRPC frame header. Serving status 1 is SERVING and 2 is
        // NOT_SERVING, and gRPC status 5 is NOT_FOUND.
        let (serving_status, grpc_status) = match &request[5..] {
            b"" => (1, "0"),
            b"\x0a\x04down" => (2, "0"),
            _ => (1, "5"),
        };
        let trailers = HeaderMap::from_iter([(
            HeaderName::from_static("grpc-status"),
            grpc_status.parse().unwrap(),
        )]);
        let response = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 8, serving_status]));
        axum::body::Body::new(response.with_trailers(async { Some(Ok(trailers)) }))
    };
    let api = Api::start("east").await;
    let address =
        serve_plain_http(Router::new().route("/grpc.health.v1.Health/Check", post(health_handler)))
            .await;
    assert_first_result(&api, json!({"GRPC": address}), "passing", ": SERVING").await;
    assert_first_result(
        &api,
        json!({"GRPC": format!("{address}/down")}),
        "critical",
        "NOT_SERVING",
    )
    .await;
    assert_first_result(
        &api,
        json!({"GRPC": format!("{address}/unknown")}),
        "critical",
        "5",
    )
    .await;
    assert_first_result(
        &api,
        json!({"GRPC": start_http_app().await}),
        "critical",
        "not gRPC",
    )
    .await;
}

#[tokio::test]
async fn failure_thresholds_count_consecutive_results() {
    let api = Api::start("east").await;
    let probe_count = Arc::new(AtomicU16::new(0));
    let counter = probe_count.clone();
    let failing = async move || {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("call {}", counter.fetch_add(1, Ordering::Relaxed) + 1),
        )
    };
    let url = format!(
        "http://{}",
        serve_plain_http(Router::new().route("/", on_get(failing))).await
    );
    let check = json!({
        "Name": "c",
        "HTTP": url,
        "Interval": "1s",
        "Status": "passing",
        "FailuresBeforeWarning": 2,
        "FailuresBeforeCritical": 3,
    });
    let mut index = api.get("health/node/east-server").await.index();
    api.put("agent/check/register", check).await;
    loop {
        let reply = api
            .get(&format!("health/node/east-server?index={index}"))
            .await;
        let check = reply.json()[0].take();
        let output = json_string(&reply.json()[0]["Output"]);
        index = reply.index();
        // The output ends with the number of the probe that produced it, and is empty until a
        // result is stored.
        match output.rsplit(' ').next().unwrap() {
            "" => assert_eq!(check["Status"], "passing"),
            "2" => assert_eq!(check["Status"], "warning"),
            probe_number => {
                return assert!(
                    probe_number != "1" && check["Status"] == "critical",
                    "{check}"
                );
            }
        }
    }
}

#[tokio::test]
async fn an_alias_check_follows_another_node() {
    let api = Api::start("east").await;
    api.put(
        "agent/check/register",
        json!({"Name": "node", "AliasNode": "far"}),
    )
    .await;
    api.put(
        "agent/check/register",
        json!({"Name": "db", "AliasNode": "far", "AliasService": "db"}),
    )
    .await;
    let check = json!({"Name": "c", "ServiceID": "db", "Status": "warning"});
    api.put(
        "catalog/register",
        json!({
            "Node": "far",
            "Address": "127.0.0.2",
            "Service": {"Service": "db"},
            "Check": check,
        }),
    )
    .await;
    api.wait_for_check_status("node", "passing").await;
    api.wait_for_check_status("db", "warning").await;
    api.put("catalog/deregister", json!({"Node": "far"})).await;
    api.wait_for_check_status("node", "critical").await;
}

#[tokio::test]
async fn maintenance_survives_reregistration_and_shows_in_the_agent_health_endpoints() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "db", "Check": {"TTL": "1h", "Status": "warning"}}))
        .await;
    api.get("agent/health/service/name/db?format=text")
        .await
        .assert_status_and_body(429, "warning");
    for (route, id) in [
        ("agent/service/maintenance/db", "_service_maintenance:db"),
        ("agent/maintenance", "_node_maintenance"),
    ] {
        api.request("PUT", route, Value::Null)
            .await
            .assert_status_and_body(400, "enable");
        api.put(&format!("{route}?enable=True&reason=disk"), Value::Null)
            .await;
        api.put(
            "agent/service/register?replace-existing-checks",
            json!({"Name": "db"}),
        )
        .await;
        assert_eq!(api.get_json("agent/checks").await[id]["Notes"], "disk");
        api.get("agent/health/service/id/db")
            .await
            .assert_status_and_body(503, r#""AggregatedStatus":"critical""#);
        api.put(&format!("{route}?enable=false"), Value::Null).await;
        assert_eq!(
            api.list_field("health/service/db?passing", "/Service/ID")
                .await,
            json!(["db"])
        );
    }
    api.request(
        "PUT",
        "agent/service/maintenance/none?enable=true",
        Value::Null,
    )
    .await
    .assert_status_and_body(404, "no service");
}

#[tokio::test]
async fn a_check_that_cannot_be_run_is_refused() {
    let api = Api::start("east").await;
    for (check, fragment) in [
        (
            json!({"Args": ["true"], "Interval": "1s"}),
            "report to a TTL check",
        ),
        (
            json!({"HTTP": "localhost/health", "Interval": "1s"}),
            "http:// or https://",
        ),
        (
            json!({"HTTP": "http://me:secret@127.0.0.1:1", "Interval": "1s"}),
            "Authorization",
        ),
        (json!({"HTTP": "http://127.0.0.1:1"}), "Interval"),
        (
            json!({"HTTP": "http://127.0.0.1:1", "Interval": "1s", "Header": {"a": ["b\r\nc: d"]}}),
            "Header",
        ),
        (json!({"GRPC": "127.0.0.1", "Interval": "1s"}), "GRPC"),
        (json!({"TCP": "127.0.0.1:1", "Interval": 5}), "nanoseconds"),
        (
            json!({"TTL": "1s", "CheckID": "_node_maintenance"}),
            "maintenance",
        ),
    ] {
        api.request(
            "PUT",
            "agent/service/register",
            json!({"Name": "db", "Check": check}),
        )
        .await
        .assert_status_and_body(400, fragment);
    }
}
