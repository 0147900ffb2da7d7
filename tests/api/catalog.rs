//! Tests the catalog and health endpoints, including the services imported from peers.

use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Returns a catalog registration of one `db` instance on `node`, with one check in `status`.
fn db_on_node(node: &str, tags: &[&str], status: &str) -> Value {
    json!({
        "Node": node,
        "Address": "127.0.0.1",
        "NodeMeta": {"rack": node},
        "Service": {"Service": "db", "Port": 1, "Tags": tags},
        "Check": {"CheckID": "up", "ServiceID": "db", "Status": status},
    })
}

#[tokio::test]
async fn health_is_selected_by_status_tag_and_node() {
    let api = Api::start("east").await;
    assert_eq!(
        api.put("catalog/register", db_on_node("a", &["x", "y"], "passing"))
            .await,
        true
    );
    api.put("catalog/register", db_on_node("b", &["x"], "warning"))
        .await;
    for (query, nodes) in [
        ("DB", json!(["a", "b"])),
        ("db?passing", json!(["a"])),
        ("db?passing=false&tag=X", json!(["a", "b"])),
        ("db?tag=x&tag=y", json!(["a"])),
        ("db?node-meta=rack:b", json!(["b"])),
    ] {
        assert_eq!(
            api.list_field(&format!("health/service/{query}"), "/Node/Node")
                .await,
            nodes,
            "{query}"
        );
    }
    assert_eq!(
        api.get_json("catalog/services").await,
        json!({"consul": [], "db": ["x", "y"], "mesh-gateway": []})
    );
    assert_eq!(
        api.list_field("catalog/service/db", "/ServicePort").await,
        json!([1, 1])
    );
    assert_eq!(
        api.list_field("health/state/warning", "/Node").await,
        json!(["b"])
    );
    let disk = json!({
        "Node": "a",
        "SkipNodeUpdate": true,
        "Check": {"Name": "disk", "Status": "critical"},
    });
    api.put("catalog/register", disk).await;
    assert_eq!(api.get_json("health/service/db?passing").await, json!([]));
}

#[tokio::test]
async fn deregistering_removes_a_check_a_service_or_a_node() {
    let api = Api::start("east").await;
    for node in ["a", "b"] {
        api.put("catalog/register", db_on_node(node, &[], "critical"))
            .await;
    }
    api.put(
        "catalog/deregister",
        json!({"Node": "a", "Datacenter": "", "ServiceID": "", "CheckID": "up"}),
    )
    .await;
    assert_eq!(
        api.list_field("health/service/db?passing", "/Node/Node")
            .await,
        json!(["a"])
    );
    api.put(
        "catalog/deregister",
        json!({"Node": "a", "ServiceID": "db", "CheckID": ""}),
    )
    .await;
    assert_eq!(api.get_json("catalog/node/a").await["Services"], json!({}));
    api.request(
        "PUT",
        "catalog/deregister",
        json!({"Node": "b", "Datacenter": "west"}),
    )
    .await
    .assert_status_and_body(400, "east");
    api.put(
        "catalog/deregister",
        json!({"Node": "b", "ServiceID": "", "CheckID": ""}),
    )
    .await;
    assert_eq!(api.get_json("catalog/node/b").await, Value::Null);
    assert_eq!(api.get_json("health/service/db").await, json!([]));
}

/// Consul's Go client sends unset fields with their zero values instead of omitting them.
#[tokio::test]
async fn a_go_clients_catalog_registration_is_accepted() {
    let api = Api::start("east").await;
    let service = json!({
        "ID": "",
        "Service": "db",
        "Tags": null,
        "Meta": null,
        "Port": 1,
        "Address": "",
        "CreateIndex": 0,
        "Weights": {"Passing": 0, "Warning": 0},
        "Proxy": {"MeshGateway": {}, "Expose": {}},
        "Connect": {},
    });
    let definition =
        json!({"Interval": "0s", "Timeout": "0s", "HTTP": "", "Header": null, "TCP": ""});
    let check = json!({
        "Node": "",
        "CheckID": "up",
        "Status": "",
        "ServiceID": "db",
        "Definition": definition,
    });
    let body = json!({
        "ID": "",
        "Node": "a",
        "Address": "127.0.0.1",
        "Datacenter": "",
        "Service": service,
        "Check": check,
        "Checks": null,
    });
    api.put("catalog/register", body).await;
    assert_eq!(
        api.list_field("health/service/db", "/Checks/0/Status")
            .await,
        json!(["critical"])
    );
}

#[tokio::test]
async fn a_peering_is_made_used_and_deleted() {
    let east = Api::start("east").await;
    let west = Api::start("west").await;
    east.request("POST", "peering/token", json!({}))
        .await
        .assert_status_and_body(400, "PeerName");
    let token = east
        .request("POST", "peering/token", json!({"PeerName": "west"}))
        .await
        .json()["PeeringToken"]
        .take();
    assert_eq!(east.get_json("peering/west").await["State"], "PENDING");
    let establish = |token| {
        west.request(
            "POST",
            "peering/establish",
            json!({"PeerName": "east", "PeeringToken": token}),
        )
    };
    assert_eq!(establish(json!("nonsense")).await.status, 400);
    assert_eq!(establish(token).await.json(), json!({}));
    eventually(async || west.list_field("peerings", "/State").await == json!(["ACTIVE"])).await;

    east.put("catalog/register", db_on_node("a", &["x"], "passing"))
        .await;
    let services = json!([{"Name": "*", "Consumers": [{"Peer": "west"}]}]);
    east.put(
        "config",
        json!({"Kind": "exported-services", "Name": "default", "Services": services}),
    )
    .await;
    assert_eq!(
        east.list_field("exported-services", "/Service").await,
        json!(["db"])
    );
    assert_eq!(
        east.list_field("exported-services", "/Consumers/Peers")
            .await,
        json!([["west"]])
    );
    let imported_path = "health/service/db?peer=east&passing&tag=x";
    eventually(async || {
        west.list_field(imported_path, "/Service/PeerName").await == json!(["east"])
    })
    .await;
    assert_eq!(west.get_json("health/service/db").await, json!([]));
    assert_eq!(
        west.get_json("catalog/services?peer=east").await["db"],
        json!(["x"])
    );
    west.get("catalog/nodes?peer=east")
        .await
        .assert_status_and_body(400, "peer");
    eventually(async || west.list_field("meshpact/bundles", "/PeerName").await == json!(["east"]))
        .await;

    let blocking_path = format!(
        "{imported_path}&index={}",
        west.get(imported_path).await.index()
    );
    let (instances, deleted) = tokio::join!(
        west.get_json(&blocking_path),
        west.request("DELETE", "peering/east", Value::Null)
    );
    assert_eq!((instances, deleted.json()), (json!([]), Value::Null));
    eventually(async || west.get("peering/east").await.status == 404).await;
    assert_eq!(
        west.request("DELETE", "peering/unknown", Value::Null)
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn the_servers_own_catalog_entry_cannot_be_replaced_or_removed() {
    let api = Api::start("east").await;
    let replacement = json!({
        "Node": "East-Server",
        "Address": "127.0.0.1",
        "Service": {"Service": "a", "ID": "consul"},
    });
    api.request("PUT", "catalog/register", replacement)
        .await
        .assert_status_and_body(400, "own node");
    for body in [
        json!({"Node": "east-server"}),
        json!({"Node": "east-server", "ServiceID": "consul"}),
    ] {
        api.request("PUT", "catalog/deregister", body)
            .await
            .assert_status_and_body(400, "own node");
    }
}
