//! Tests the key/value store and its transactions, over HTTP and through the Rust client.

use futures_util::future::join_all;
use meshpact::{ErrorKind, Remote};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Returns one operation of a transaction, with the value `x` in base64.
fn txn_op(verb: &str, key: &str) -> Value {
    json!({"KV": {"Verb": verb, "Key": key, "Value": "eA=="}})
}

#[tokio::test]
async fn the_index_changes_only_with_the_entry_and_cas_compares_against_it() {
    let api = Api::start("east").await;
    assert_eq!(
        api.put("kv/a/b+c?cas=0&flags=18446744073709551615", json!("1"))
            .await,
        true
    );
    let first = api.get("kv/a/b+c").await;
    let index = first.index();
    let expected = json!({
        "LockIndex": 0,
        "Key": "a/b+c",
        "Flags": u64::MAX,
        "Value": "MQ==",
        "CreateIndex": index,
        "ModifyIndex": index,
    });
    assert_eq!(first.json(), json!([expected]));
    api.put("kv/other", Value::Null).await;
    api.put("kv/a/b+c?flags=18446744073709551615", json!("1"))
        .await;
    assert_eq!(api.get("kv/a/b+c").await.index(), index);
    assert_eq!(api.get_json("kv/other").await[0]["Value"], Value::Null);
    for (method, cas, succeeds) in [
        ("PUT", 0, false),
        ("DELETE", 0, false),
        ("PUT", index, true),
        ("DELETE", index, false),
    ] {
        assert_eq!(
            api.request(method, &format!("kv/a/b+c?cas={cas}"), json!("<b>"))
                .await
                .json(),
            succeeds
        );
    }
    let raw = api.get("kv/a/b+c?raw").await;
    assert_eq!(
        (
            raw.text.as_str(),
            raw.headers["content-type"].to_str().unwrap()
        ),
        ("<b>", "text/plain")
    );
    assert_eq!(
        api.request("DELETE", "kv/missing?cas=5", Value::Null)
            .await
            .json(),
        true
    );
}

#[tokio::test]
async fn prefixes_match_bytes_and_namespaces_and_partitions_are_separate() {
    let api = Api::start("east").await;
    for key in [
        "a",
        "a/",
        "a/b/c",
        "a/b/d",
        "a/é",
        "ab",
        "a?ns=team",
        "a/z?partition=retail",
    ] {
        api.put(&format!("kv/{}", key.replace('é', "%C3%A9")), json!("x"))
            .await;
    }
    assert_eq!(
        api.get_json("kv/a/?keys&separator=/").await,
        json!(["a/", "a/b/", "a/é"])
    );
    assert_eq!(
        api.get_json("kv/?keys&separator=/").await,
        json!(["a", "a/", "ab"])
    );
    api.request("DELETE", "kv/a/?recurse", Value::Null)
        .await
        .json();
    assert_eq!(
        api.list_field("kv/a?recurse", "/Key").await,
        json!(["a", "ab"])
    );
    api.request("DELETE", "kv/?recurse", Value::Null)
        .await
        .json();
    assert_eq!(api.get("kv/?recurse").await.status, 404);
    assert_eq!(api.get_json("kv/?keys&ns=team").await, json!(["a"]));
    assert_eq!(
        api.get_json("kv/?keys&partition=retail").await,
        json!(["a/z"])
    );
}

#[tokio::test]
async fn invalid_requests_are_refused_with_the_cause_and_change_nothing() {
    let api = Api::start("east").await;
    let long_key_path = format!("kv/{}", "k".repeat(2049));
    for (method, path, body, status, message) in [
        ("PUT", "kv/", json!("x"), 400, "key is missing"),
        ("GET", "kv/", Value::Null, 400, "key is missing"),
        ("PUT", "kv/%FF", json!("x"), 400, "UTF-8"),
        ("PUT", &long_key_path, json!("x"), 413, "2048"),
        ("PUT", "kv/a?cas=x", json!("x"), 400, "cas"),
        ("PUT", "kv/a?cas=0&acquire=s", json!("x"), 400, "together"),
        ("DELETE", "kv/a?cas=1&recurse", Value::Null, 400, "together"),
        ("GET", "kv/a?filter=Key==a", Value::Null, 400, "filter"),
        (
            "PUT",
            "txn",
            json!([txn_op("set", "a"), txn_op("sett", "b")]),
            400,
            "Verb",
        ),
        (
            "PUT",
            "txn",
            json!([{"KV": {"Verb": "set", "Key": "a", "Value": "!"}}]),
            400,
            "base64",
        ),
        (
            "PUT",
            "txn",
            json!([txn_op("set", "a"), {"Node": {"Verb": "set"}}]),
            400,
            "keys only",
        ),
        ("PUT", "txn", vec![txn_op("set", "a"); 65].into(), 413, "64"),
    ] {
        api.request(method, path, body)
            .await
            .assert_status_and_body(status, message);
    }
    assert_eq!(api.get_json("kv/?keys").await, json!([]));
    let kv = api.remote().await.kv();
    kv.put("full", vec![7; 512 << 10]).await.unwrap();
    let headers = [("content-length", "524289"), ("expect", "100-continue")];
    send_request(
        api.address(),
        "PUT",
        "kv/full",
        &headers,
        "x".repeat(524_289),
    )
    .await
    .assert_status_and_body(413, "512 KiB");
    assert_eq!(
        kv.get("full").await.unwrap().unwrap().value().len(),
        512 << 10
    );
}

#[tokio::test]
async fn a_watcher_wakes_for_deletions_and_not_for_other_keys() {
    let api = Api::start("east").await;
    for path in ["kv/dir/a?", "kv/dir/?recurse"] {
        api.put("kv/dir/a", json!("x")).await;
        let index = api.get(path).await.index();
        api.put("kv/elsewhere", path.into()).await;
        assert_eq!(
            api.get(&format!("{path}&index={index}&wait=20ms"))
                .await
                .index(),
            index
        );
        let blocking_path = format!("{path}&index={index}");
        let (reply, _) = tokio::join!(
            api.get(&blocking_path),
            api.request("DELETE", "kv/dir/a", Value::Null)
        );
        assert!(reply.status == 404 && reply.index() > index, "{reply:?}");
    }
    // This follows Patroni, which takes the index from a listing. The key is deleted again before
    // the blocking query starts.
    let absent_index = api.get("kv/leader").await.index();
    api.put("kv/leaders", json!("x")).await;
    assert_eq!(api.get("kv/leader").await.index(), absent_index);
    api.put("kv/leader", json!("x")).await;
    let index = api.get_json("kv/lead?recurse").await[0]["ModifyIndex"].clone();
    api.request("DELETE", "kv/leader", Value::Null).await;
    assert_eq!(
        api.get(&format!("kv/leader?index={index}")).await.status,
        404
    );
}

#[tokio::test]
async fn a_transaction_reads_its_own_writes_and_is_atomic() {
    let api = Api::start("east").await;
    for key in (0..300).map(|n| format!("app/old/{n}")).chain([
        "app/a".into(),
        "app/ab".into(),
        "apq".into(),
    ]) {
        api.put(&format!("kv/{key}"), json!("old")).await;
    }
    let failed = api
        .request(
            "PUT",
            "txn",
            json!([
                txn_op("delete-tree", "app/"),
                txn_op("get", "app/a"),
                txn_op("cas", "apq")
            ]),
        )
        .await;
    let errors = serde_json::from_str::<Value>(&failed.text).unwrap()["Errors"].take();
    assert_eq!(
        (failed.status, &errors[0]["OpIndex"], &errors[1]["OpIndex"]),
        (409, &json!(1), &json!(2))
    );
    assert_eq!(
        api.get_json("kv/?keys").await.as_array().unwrap().len(),
        303
    );

    let replace = json!([
        txn_op("delete-tree", "app/"),
        txn_op("cas", "app/ab"),
        txn_op("set", "app/new"),
        txn_op("get-tree", "app/")
    ]);
    let results = api.put("txn", replace).await["Results"].take();
    let stored = api.get_json("kv/app/?recurse").await;
    assert_eq!(json!([results[2]["KV"], results[3]["KV"]]), stored);
    assert_eq!(
        (&results[0]["KV"]["Value"], &stored[0]["CreateIndex"]),
        (&Value::Null, &stored[1]["ModifyIndex"])
    );
    assert_eq!(
        api.get_json("kv/?keys").await,
        json!(["app/ab", "app/new", "apq"])
    );
    api.put(
        "txn",
        (0..64)
            .map(|n| txn_op("set", &format!("many/{n}")))
            .collect(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_increment_is_lost_among_racing_writers() {
    let api = Api::start("east").await;
    let kv = api.remote().await.kv();
    let increment = async || {
        loop {
            let (count, revision) = kv
                .get("n")
                .await
                .unwrap()
                .map_or((0, 0), |entry| (entry.value()[0], entry.revision()));
            match kv.put_if("n", revision, vec![count + 1]).await {
                Ok(()) => break,
                Err(error) => assert_eq!(error.kind(), ErrorKind::Conflict),
            }
        }
    };
    with_timeout(join_all((0..20).map(|_| increment()))).await;
    assert_eq!(kv.get("n").await.unwrap().unwrap().value(), [20]);
}

#[tokio::test]
async fn the_client_distinguishes_absent_denied_and_unreachable() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let token = api
        .create_token_with_rules("default", &[r#"key_prefix "app/" { policy = "read" }"#])
        .await;
    let link = Link::start(api.address()).await;
    let kv = Remote::builder()
        .address(link.address())
        .token(&token)
        .retries(2)
        .connect()
        .await
        .unwrap()
        .kv();
    assert_eq!(kv.get("app/a b").await.unwrap(), None);
    assert_error(kv.get("other").await, ErrorKind::Denied, "key:read");
    let mut watch = kv.watch("app/a b").await.unwrap();
    api.put("kv/app/a%20b", json!("x: 1")).await;
    let entry = Option::clone(&*with_timeout(watch.wait_for(Option::is_some)).await).unwrap();
    assert_eq!(
        (entry.value(), entry.revision()),
        (&b"x: 1"[..], api.get("kv/app/a%20b").await.index())
    );
    api.request("DELETE", "kv/app/a%20b", Value::Null).await;
    with_timeout(watch.wait_for(Option::is_none)).await;

    api.server.shutdown(std::time::Duration::ZERO).await;
    assert_error(kv.get("app/a b").await, ErrorKind::Unavailable, "no answer");
    eventually(async || watch.stale_for().is_some()).await;
    for retries in [0, 2] {
        let dead_link = Link::start(api.address()).await;
        assert_error(
            Remote::builder()
                .address(dead_link.address())
                .retries(retries)
                .connect()
                .await,
            ErrorKind::Unavailable,
            "",
        );
        assert_eq!(dead_link.accepted(), retries as usize + 1);
    }
}
