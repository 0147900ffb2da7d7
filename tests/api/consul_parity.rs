//! Tests edge cases whose expected behaviour was found by comparing with a real Consul server.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn a_check_that_is_registered_again_moves_to_its_new_owner() {
    let api = Api::start("east").await;
    for name in ["web", "db"] {
        api.put(
            "catalog/register",
            json!({"Node": "a", "Address": "192.0.2.1", "Service": {"Service": name}}),
        )
        .await;
    }
    for owner in ["web", "db", "", "web"] {
        let check = json!({"Name": "up", "ServiceID": owner});
        api.put(
            "catalog/register",
            json!({"Node": "a", "Address": "192.0.2.1", "Check": check}),
        )
        .await;
        assert_eq!(
            api.list_field("health/node/a", "/ServiceID").await,
            json!([owner])
        );
    }
}

#[tokio::test]
async fn checks_are_listed_in_order_of_id() {
    let api = Api::start("east").await;
    for (instance, check, owner) in [
        ("one", "d", ""),
        ("one", "c", "one"),
        ("two", "b", ""),
        ("two", "a", "two"),
    ] {
        let service = json!({"Service": "db", "ID": instance});
        let check = json!({"Name": check, "ServiceID": owner});
        api.put(
            "catalog/register",
            json!({"Node": "n", "Address": "192.0.2.1", "Service": service, "Check": check}),
        )
        .await;
    }
    assert_eq!(
        api.list_field("health/node/n", "/CheckID").await,
        json!(["a", "b", "c", "d"])
    );
    assert_eq!(
        api.list_field("health/checks/db", "/CheckID").await,
        json!(["a", "c"])
    );
    // An instance lists its node's checks before its own.
    assert_eq!(
        api.list_field("health/service/db", "/Checks/0/CheckID")
            .await,
        json!(["b", "b"])
    );
}

#[tokio::test]
async fn a_session_has_all_of_consuls_fields() {
    let api = Api::start("east").await;
    api.put("session/create", json!({})).await;
    let listed = api.get_json("session/list").await;
    let fields =
        "Behavior CreateIndex ID LockDelay ModifyIndex Name Node NodeChecks ServiceChecks TTL";
    assert!(
        fields
            .split(' ')
            .all(|field| listed[0].get(field).is_some()),
        "{listed}"
    );
}

#[tokio::test]
async fn a_405_names_the_rejected_method_and_the_allowed_methods() {
    let reply = Api::start("east")
        .await
        .request("POST", "kv/a", json!(1))
        .await;
    reply.assert_status_and_body(405, "POST");
    assert!(reply.headers["allow"].to_str().unwrap().contains("PUT"));
}
