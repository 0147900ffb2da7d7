//! Tests the endpoints for config entries, intentions and certificates.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn spiffe_id(api: &Api, service: &str) -> Value {
    api.get_json(&format!("agent/connect/ca/leaf/{service}"))
        .await["ServiceURI"]
        .take()
}

#[tokio::test]
async fn cas_writes_a_config_entry_only_at_the_given_index() {
    let api = Api::start("east").await;
    let path = "config/service-defaults/db";
    let defaults =
        |protocol| json!({"kind": "service-defaults", "name": "db", "protocol": protocol});
    assert_eq!(api.put("config?cas=0", defaults("http")).await, true);
    assert_eq!(api.put("config?cas=0", defaults("grpc")).await, false);
    let first_index = api.get_json(path).await["ModifyIndex"].take();
    assert_eq!(
        api.put(&format!("config?cas={first_index}"), defaults("grpc"))
            .await,
        true
    );
    assert_eq!(
        api.request("DELETE", &format!("{path}?cas={first_index}"), Value::Null)
            .await
            .json(),
        false
    );
    assert_eq!(
        api.list_field("config/service-defaults", "/Protocol").await,
        json!(["grpc"])
    );
    assert_eq!(
        api.request("DELETE", path, Value::Null).await.json(),
        json!({})
    );
    api.get(path)
        .await
        .assert_status_and_body(404, "Config entry not found");
    api.get("config/nonsense")
        .await
        .assert_status_and_body(400, "nonsense");
    api.request(
        "PUT",
        "config",
        json!({"Kind": "service-defaults", "Name": "a", "Protocl": "x"}),
    )
    .await
    .assert_status_and_body(400, "Protocl");
}

#[tokio::test]
async fn intentions_are_addressed_by_id_and_by_name() {
    let api = Api::start("east").await;
    let is_allowed = async || {
        api.get_json("connect/intentions/check?source=web&destination=db")
            .await["Allowed"]
            .take()
    };
    let web_to_db = |action| {
        json!({
            "ID": "",
            "SourceName": "web",
            "DestinationName": "db",
            "Action": action,
            "CreatedAt": "0001-01-01T00:00:00Z",
            "Hash": null,
        })
    };
    let id = api
        .request("POST", "connect/intentions", web_to_db("deny"))
        .await
        .json()["ID"]
        .take();
    let path = format!("connect/intentions/{}", id.as_str().unwrap());
    api.request("POST", "connect/intentions", web_to_db("allow"))
        .await
        .assert_status_and_body(409, "duplicate");
    api.put(
        "connect/intentions/exact?source=*&destination=*",
        json!({"Action": "allow"}),
    )
    .await;
    assert_eq!(is_allowed().await, false);
    let matches = api
        .get_json("connect/intentions/match?by=destination&name=db")
        .await;
    assert_eq!(
        [
            &matches["db"][0]["Precedence"],
            &matches["db"][1]["Precedence"]
        ],
        [9, 5]
    );
    api.put(&path, web_to_db("allow")).await;
    assert_eq!(
        api.get_json("connect/intentions/exact?source=web&destination=db")
            .await["ID"],
        id
    );
    assert_eq!(is_allowed().await, true);
    api.request("DELETE", &path, Value::Null).await.json();
    api.get(&path)
        .await
        .assert_status_and_body(404, "no such intention");
    assert_eq!(
        api.list_field("connect/intentions", "/SourceName").await,
        json!(["*"])
    );
}

#[tokio::test]
async fn authorize_distinguishes_services_of_the_same_name_by_trust_domain() {
    let east = Api::start("east").await;
    let west = Api::start("west").await;
    let unpeered_east = Api::start("east").await;
    peer(&east.cluster, &west.cluster).await;
    let authorize = |id| {
        east.request(
            "POST",
            "agent/connect/authorize",
            json!({"Target": "db", "ClientCertURI": id, "ClientCertSerial": "01"}),
        )
    };
    let verdicts = async || {
        let mut verdicts = Vec::new();
        for api in [&east, &west, &unpeered_east] {
            verdicts.push(authorize(spiffe_id(api, "web").await).await.json()["Authorized"].take());
        }
        verdicts
    };
    east.cluster.intentions().allow("web", "db").await.unwrap();
    assert_eq!(verdicts().await, [true, false, false]);
    export_and_allow(&east.cluster, "db", "west").await;
    assert_eq!(verdicts().await, [true, true, false]);
    authorize(json!("web"))
        .await
        .assert_status_and_body(400, "ClientCertURI");
}

#[tokio::test]
async fn a_leaf_stays_the_same_until_it_is_renewed() {
    let clock = Clock::pause();
    let api = Api::start("east").await;
    let path = "agent/connect/ca/leaf/web";
    let roots = api.get_json("agent/connect/ca/roots").await;
    let first = api.get(path).await;
    assert_eq!(roots["ActiveRootID"], roots["Roots"][0]["ID"]);
    let domain = roots["TrustDomain"].as_str().unwrap();
    assert_eq!(
        first.json()["ServiceURI"],
        format!("spiffe://{domain}/ns/default/dc/east/svc/web")
    );
    clock.advance(Duration::from_secs(600)).await;
    assert_eq!(api.get_json(path).await, first.json());
    eventually(async || {
        clock.advance(Duration::from_secs(6 * 3600)).await;
        api.get(path).await.index() > first.index()
    })
    .await;
    assert_ne!(
        api.get_json(path).await["PrivateKeyPEM"],
        first.json()["PrivateKeyPEM"]
    );
}

#[tokio::test]
async fn certificates_are_signed_only_for_this_clusters_services() {
    let api =
        Api::from_builder(cluster_builder("east").identity(TestCa::root().authority("east"))).await;
    let sign = |id: &str| {
        let csr = params_with_uris(&[id])
            .serialize_request(&rcgen::KeyPair::generate().unwrap())
            .unwrap();
        api.request(
            "POST",
            "meshpact/sign",
            json!({"URI": id, "CSR": csr.pem().unwrap()}),
        )
    };
    let leaf = sign(&test_spiffe_id("east", "web")).await.json();
    assert!(leaf["Service"] == "web" && leaf.get("PrivateKeyPEM").is_none());
    sign("spiffe://east.test/agent/server/dc/east")
        .await
        .assert_status_and_body(403, "only a service");
    assert!(matches!(
        sign(&test_spiffe_id("west", "web")).await.status,
        400 | 403
    ));
    api.request(
        "POST",
        "meshpact/sign",
        json!({"URI": test_spiffe_id("east", "web"), "CSR": "x"}),
    )
    .await
    .assert_status_and_body(400, "CSR");
}

#[tokio::test]
async fn an_intention_with_a_misspelt_or_conflicting_source_is_refused() {
    let api = Api::start("east").await;
    let misspelt = json!({
        "SourceName": "web",
        "SorcePeer": "west",
        "DestinationName": "db",
        "Action": "allow",
    });
    api.request("POST", "connect/intentions", misspelt)
        .await
        .assert_status_and_body(400, "SorcePeer");
    let exact_path = "connect/intentions/exact?source=web&destination=db";
    api.request(
        "PUT",
        exact_path,
        json!({"SourcePeer": "west", "Action": "allow"}),
    )
    .await
    .assert_status_and_body(400, "SourcePeer");
    api.request(
        "PUT",
        &format!("{exact_path}&ns=team"),
        json!({"Action": "allow"}),
    )
    .await
    .assert_status_and_body(400, "ns");
    assert_eq!(api.get_json("connect/intentions").await, json!([]));
}

/// Envoy accepts no other curve when it is the TLS client.
#[tokio::test]
async fn roots_and_leaves_are_on_p256() {
    let api = Api::start("east").await;
    assert_eq!(
        api.get_json("connect/ca/roots").await["Roots"][0]["PrivateKeyBits"],
        256
    );
    let key = json_string(&api.get_json("agent/connect/ca/leaf/web").await["PrivateKeyPEM"]);
    assert!(key.starts_with("-----BEGIN EC PRIVATE KEY-----"));
}
