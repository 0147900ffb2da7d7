//! Tests the conventions that every route follows: errors, paths, JSON keys and request bodies.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{harness::*, support::*};

#[tokio::test]
async fn unsupported_requests_are_refused_in_plain_text() {
    let api = Api::start("east").await;
    let missing = api.get("query/a").await;
    missing.assert_status_and_body(404, "no endpoint");
    assert_eq!(missing.headers["content-type"], "text/plain; charset=utf-8");
    assert_eq!(api.get("agent/service/register").await.status, 405);
    assert_eq!(
        api.request("DELETE", "catalog/nodes", Value::Null)
            .await
            .status,
        405
    );
    for (query, message) in [
        ("dc=west", "dc"),
        ("filter=a", "filter"),
        ("stale&consistent", "both"),
        ("passing=maybe", "passing"),
        ("partition=a/b", "not a valid partition"),
    ] {
        api.get(&format!("health/service/db?{query}"))
            .await
            .assert_status_and_body(400, message);
    }
    api.request(
        "PUT",
        "agent/service/register?dc=west",
        json!({"Name": "db"}),
    )
    .await
    .assert_status_and_body(400, "dc");
    assert_eq!(
        api.get_json("health/service/db?dc=east&stale&cached&other=1&passing=True")
            .await,
        json!([])
    );
    assert_eq!(api.get_json("catalog/datacenters").await, json!(["east"]));
    assert_eq!(
        api.get_json("status/peers").await,
        json!([api.get_json("status/leader").await])
    );
    assert!(
        api.get_json("agent/self")
            .await
            .as_object()
            .unwrap()
            .values()
            .all(Value::is_object)
    );
}

#[tokio::test]
async fn an_id_is_the_whole_rest_of_the_path() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "pg", "ID": "scope/a:1+b", "Check": {"TTL": "1h"}}))
        .await;
    for id in ["scope/a:1+b", "scope%2Fa%3A1%2Bb"] {
        assert_eq!(
            api.get_json(&format!("agent/service/{id}")).await["ID"],
            "scope/a:1+b"
        );
    }
    api.put("agent/check/pass/service:scope/a:1+b", Value::Null)
        .await;
    assert_eq!(api.check_status("service:scope/a:1+b").await, "passing");
    api.put("agent/service/deregister/scope/a:1+b", Value::Null)
        .await;
    assert_eq!(api.get_json("agent/services").await, json!({}));
}

#[tokio::test]
async fn json_keys_are_case_insensitive_and_zero_values_mean_absent() {
    let api = Api::start("east").await;
    api.register(json!({
        "name": "a",
        "PORT": 1,
        "enable_tag_override": true,
        "check": {"ttl": 60_000_000_000_u64},
    }))
    .await;
    let service = api.get_json("agent/service/a").await;
    assert_eq!(
        (&service["Port"], &service["EnableTagOverride"]),
        (&json!(1), &json!(true))
    );
    api.register(json!({
        "Kind": "",
        "ID": "",
        "Name": "b",
        "Tags": null,
        "Address": "",
        "Meta": null,
        "Weights": null,
        "Check": {},
        "Checks": null,
        "Proxy": null,
        "Connect": {"Native": false, "SidecarService": null},
    }))
    .await;
    assert_eq!(
        api.get_json("agent/service/b").await["Weights"],
        json!({"Passing": 1, "Warning": 1})
    );
    assert_eq!(api.get_json("health/checks/b").await, json!([]));
}

#[tokio::test]
async fn a_bad_registration_names_its_field_and_changes_nothing() {
    let api = Api::start("east").await;
    for (key, value) in [
        ("Prot", json!(80)),
        ("Port", json!("80")),
        ("Address", json!("0.0.0.0")),
        ("Meta", json!({"consul-x": "1"})),
        ("Check", json!({"TTL": "5"})),
        ("ID", json!("consul")),
    ] {
        api.request(
            "PUT",
            "agent/service/register",
            json!({"Name": "a", key: value}),
        )
        .await
        .assert_status_and_body(400, key);
    }
    send_request(
        api.address(),
        "PUT",
        "agent/service/register",
        &[],
        "{".into(),
    )
    .await
    .assert_status_and_body(400, "the body");
    assert_eq!(api.get_json("agent/services").await, json!({}));
}

#[tokio::test]
async fn a_body_may_be_chunked_and_its_size_is_limited() {
    let api = Api::start("east").await;
    for (framing, status) in [
        (
            "Transfer-Encoding: chunked\r\n\r\nc\r\n{\"Name\":\"a\"}\r\n0\r\n\r\n",
            "200",
        ),
        ("Content-Length: 16777217\r\n\r\n", "413"),
    ] {
        let mut socket = TcpStream::connect(api.address()).await.unwrap();
        let mut status_line = [0; 12];
        let request =
            format!("PUT /v1/agent/service/register HTTP/1.1\r\nHost: localhost\r\n{framing}");
        socket.write_all(request.as_bytes()).await.unwrap();
        with_timeout(socket.read_exact(&mut status_line))
            .await
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&status_line[9..]), status);
    }
}
