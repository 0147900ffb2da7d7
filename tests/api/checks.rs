//! HTTP, gRPC and node checks, and maintenance.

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

/// Registers a check that starts as nothing it could become by default, and returns its first result.
async fn outcome(api: &Api, mut check: Value) -> (String, String) {
    let name = format!("c{}", fastrand::u64(..));
    check.as_object_mut().unwrap().extend([
        ("Name".into(), json!(name)),
        ("Interval".into(), json!("1h")),
    ]);
    api.put("agent/check/register", check).await;
    let read = async |field: &str| text(&api.read("agent/checks").await[&name][field]);
    eventually(async || !read("Output").await.is_empty()).await;
    (read("Status").await, read("Output").await)
}

async fn expect(api: &Api, check: Value, status: &str, words: &str) {
    let found = outcome(api, check.clone()).await;
    assert!(
        found.0 == status && found.1.contains(words),
        "{check}: {found:?}"
    );
}

async fn site() -> SocketAddr {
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
            any(async |Path(place): Path<String>| Redirect::temporary(&place)),
        )
        .route("/round", on_get(async || Redirect::to("round")))
        .route("/long", on_get(async || "é".repeat(100_000)))
        .route("/never", on_get(std::future::pending::<()>));
    application(router).await
}

#[tokio::test]
async fn an_http_check_goes_by_the_status() {
    let (api, here, elsewhere, (_held, closed)) = (
        Api::start("east").await,
        site().await,
        site().await,
        closed_port(),
    );
    let at = |path: &str| json!({"HTTP": format!("http://{here}/{path}")});
    expect(&api, at("status/204"), "passing", "204").await;
    expect(&api, at("status/429"), "warning", "429").await;
    expect(&api, at("status/503"), "critical", "503").await;
    expect(&api, at("round"), "critical", "more than 10").await;
    expect(
        &api,
        json!({"HTTP": format!("http://{closed}")}),
        "critical",
        "cannot reach",
    )
    .await;
    expect(
        &api,
        json!({"HTTP": format!("http://{here}/never"), "Timeout": "50ms"}),
        "critical",
        "took more",
    )
    .await;
    // Like a link-local address it is special-purpose, but it could only lead to this test's own server.
    expect(
        &api,
        json!({"HTTP": format!("http://0.0.0.0:{}/echo", here.port())}),
        "critical",
        "may not call",
    )
    .await;
    let (_, output) = outcome(&api, at("long?key=secret")).await;
    assert!((4090..=4096).contains(&output.len()) && !output.contains("secret"));

    let posting = |path: &str| json!({"HTTP": format!("http://{here}/{path}"), "Method": "POST", "Header": {"X-Key": ["k"]}, "Body": "b"});
    expect(
        &api,
        posting("to/%2Fecho"),
        "passing",
        r#"POST Some("k") b"#,
    )
    .await;
    expect(
        &api,
        posting(&format!("to/http:%2F%2F{elsewhere}%2Fecho")),
        "passing",
        "POST None b",
    )
    .await;
}

#[tokio::test]
async fn an_https_check_verifies_unless_told_not_to() {
    let (api, listener) = (
        Api::start("east").await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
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
    let (url, acceptor) = (
        format!("https://{}", listener.local_addr().unwrap()),
        tokio_rustls::TlsAcceptor::from(Arc::new(config)),
    );
    tokio::spawn(async move {
        loop {
            let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await else {
                continue;
            };
            let answer = hyper::service::service_fn(async |_| {
                Ok::<_, Infallible>(http::Response::new(String::new()))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), answer),
            );
        }
    });
    expect(&api, json!({"HTTP": url}), "critical", "certificate").await;
    expect(
        &api,
        json!({"HTTP": url, "TLSSkipVerify": true}),
        "passing",
        "200",
    )
    .await;
}

#[tokio::test]
async fn a_grpc_check_passes_only_on_serving() {
    let check = async |question: Bytes| {
        let (state, code) = match &question[5..] {
            b"" => (1, "0"),
            b"\x0a\x04down" => (2, "0"),
            _ => (1, "5"),
        };
        let trailers = HeaderMap::from_iter([(
            HeaderName::from_static("grpc-status"),
            code.parse().unwrap(),
        )]);
        let answer = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 8, state]));
        axum::body::Body::new(answer.with_trailers(async { Some(Ok(trailers)) }))
    };
    let api = Api::start("east").await;
    let address =
        application(Router::new().route("/grpc.health.v1.Health/Check", post(check))).await;
    expect(&api, json!({"GRPC": address}), "passing", ": SERVING").await;
    expect(
        &api,
        json!({"GRPC": format!("{address}/down")}),
        "critical",
        "NOT_SERVING",
    )
    .await;
    expect(
        &api,
        json!({"GRPC": format!("{address}/unknown")}),
        "critical",
        "5",
    )
    .await;
    expect(&api, json!({"GRPC": site().await}), "critical", "not gRPC").await;
}

#[tokio::test]
async fn thresholds_count_results_in_a_row() {
    let (api, calls) = (Api::start("east").await, Arc::new(AtomicU16::new(0)));
    let counted = calls.clone();
    let failing = async move || {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("call {}", counted.fetch_add(1, Ordering::Relaxed) + 1),
        )
    };
    let url = format!(
        "http://{}",
        application(Router::new().route("/", on_get(failing))).await
    );
    let check = json!({"Name": "c", "HTTP": url, "Interval": "1s", "Status": "passing", "FailuresBeforeWarning": 2, "FailuresBeforeCritical": 3});
    let mut index = api.get("health/node/east-server").await.index();
    api.put("agent/check/register", check).await;
    loop {
        let reply = api
            .get(&format!("health/node/east-server?index={index}"))
            .await;
        let (check, output) = (reply.json()[0].take(), text(&reply.json()[0]["Output"]));
        index = reply.index();
        match output.rsplit(' ').next().unwrap() {
            "" => assert_eq!(check["Status"], "passing"),
            "2" => assert_eq!(check["Status"], "warning"),
            call => return assert!(call != "1" && check["Status"] == "critical", "{check}"),
        }
    }
}

#[tokio::test]
async fn an_alias_follows_another_node() {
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
        json!({"Node": "far", "Address": "127.0.0.2", "Service": {"Service": "db"}, "Check": check}),
    )
    .await;
    api.check_becomes("node", "passing").await;
    api.check_becomes("db", "warning").await;
    api.put("catalog/deregister", json!({"Node": "far"})).await;
    api.check_becomes("node", "critical").await;
}

#[tokio::test]
async fn maintenance_outlasts_a_registration_and_shows_in_the_agents_health() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "db", "Check": {"TTL": "1h", "Status": "warning"}}))
        .await;
    api.get("agent/health/service/name/db?format=text")
        .await
        .is(429, "warning");
    for (route, id) in [
        ("agent/service/maintenance/db", "_service_maintenance:db"),
        ("agent/maintenance", "_node_maintenance"),
    ] {
        api.call("PUT", route, Value::Null).await.is(400, "enable");
        api.put(&format!("{route}?enable=True&reason=disk"), Value::Null)
            .await;
        api.put(
            "agent/service/register?replace-existing-checks",
            json!({"Name": "db"}),
        )
        .await;
        assert_eq!(api.read("agent/checks").await[id]["Notes"], "disk");
        api.get("agent/health/service/id/db")
            .await
            .is(503, r#""AggregatedStatus":"critical""#);
        api.put(&format!("{route}?enable=false"), Value::Null).await;
        assert_eq!(
            api.column("health/service/db?passing", "/Service/ID").await,
            json!(["db"])
        );
    }
    api.call(
        "PUT",
        "agent/service/maintenance/none?enable=true",
        Value::Null,
    )
    .await
    .is(404, "no service");
}

#[tokio::test]
async fn a_check_that_cannot_be_run_is_refused() {
    let api = Api::start("east").await;
    for (check, words) in [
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
        api.call(
            "PUT",
            "agent/service/register",
            json!({"Name": "db", "Check": check}),
        )
        .await
        .is(400, words);
    }
}
