//! Tests that a token cannot learn indirectly what it may not read, and that no ACL change can lock
//! every administrator out.

use serde_json::{Value, json};

use crate::{harness::*, support::*};

#[tokio::test]
async fn an_alias_check_does_not_follow_an_unreadable_service_that_takes_the_id_later() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let rules = r#"service "web" { policy = "write" }  service "vault" { policy = "deny" }
        service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }"#;
    let token = api.create_token_with_rules("default", &[rules]).await;
    let checks = json!([
        {"CheckID": "hidden", "AliasService": "vault-1"},
        {"CheckID": "hidden-afar", "AliasService": "vault-1", "AliasNode": "far"},
        {"CheckID": "shown", "AliasService": "db-1"},
    ]);
    api.request_with_token(
        &token,
        "PUT",
        "agent/service/register",
        json!({"Name": "web", "Checks": checks}),
    )
    .await
    .json();

    api.register(json!({"ID": "vault-1", "Name": "vault"}))
        .await;
    let vault = json!({"ID": "vault-1", "Service": "vault"});
    api.put(
        "catalog/register",
        json!({"Node": "far", "Address": "10.0.0.9", "Service": vault}),
    )
    .await;
    api.register(json!({"ID": "db-1", "Name": "db"})).await;
    api.wait_for_check_status("shown", "passing").await;
    for id in ["hidden", "hidden-afar"] {
        let check = api.get_json("agent/checks").await[id].take();
        assert_eq!(check["Status"], "critical");
        assert_eq!(
            check["Output"],
            "vault-1 is not registered as an instance of vault-1"
        );
    }
}

#[tokio::test]
async fn another_partitions_token_sees_only_the_parts_of_entries_that_concern_it() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    api.put(
        "agent/service/register?partition=retail",
        json!({"Name": "stock"}),
    )
    .await;
    let entries = [
        json!({
            "Kind": "sameness-group",
            "Name": "shops",
            "Members": [{"Partition": "guest"}, {"Peer": "acme"}],
        }),
        json!({"Kind": "sameness-group", "Name": "merger", "Members": [{"Partition": "lawyers"}]}),
        json!({
            "Kind": "exported-services",
            "Name": "retail",
            "Partition": "retail",
            "Meta": {"ticket": "merger"},
            "Services": [
                {
                    "Name": "stock",
                    "Consumers": [{"SamenessGroup": "shops"}, {"Partition": "lawyers"}],
                },
                {"Name": "merger-db", "Consumers": [{"Peer": "acme"}, {"SamenessGroup": "merger"}]},
            ],
        }),
        json!({
            "Kind": "gateway-networks",
            "metadata": {"v": 1},
            "Networks": [
                {"Name": "merger-inside", "CIDRs": ["10.0.0.0/8"], "Trusted": true},
                {"Name": "outside", "CIDRs": ["192.0.2.0/24"], "Peers": ["acme"]},
            ],
        }),
    ];
    configure(&api.cluster.partition("retail").unwrap(), entries).await;
    let identity = json!({"ServiceIdentities": [{"ServiceName": "web"}]});
    let guest_token = api.create_token("guest", identity.clone()).await;
    let retail_token = api.create_token("retail", identity).await;
    let read = async |token: &str, path: &str| {
        api.request_with_token(
            token,
            "GET",
            &format!("config/{path}?partition=retail"),
            Value::Null,
        )
        .await
    };

    let paths = [
        "exported-services",
        "exported-services/retail",
        "gateway-networks",
        "gateway-networks/default",
        "sameness-group",
    ];
    for path in paths {
        let visible = read(&guest_token, path).await.json().to_string();
        assert!(
            ["merger", "acme", "lawyers", "192.0.2"]
                .iter()
                .all(|secret| !visible.contains(secret)),
            "{visible}"
        );
        assert!(
            read(&retail_token, path).await.text.contains("acme"),
            "{path}"
        );
    }
    assert_eq!(
        read(&guest_token, "sameness-group/merger").await.status,
        404
    );
    let exports = read(&guest_token, "exported-services/retail").await.json();
    assert_eq!(
        exports["Services"],
        json!([{"Name": "stock", "Consumers": [{"Partition": "guest"}]}])
    );
    assert!(
        read(&guest_token, "gateway-networks/default")
            .await
            .text
            .contains("10.0.0.0/8")
    );
}

#[tokio::test]
async fn the_last_management_token_cannot_be_deleted_or_stripped() {
    let mut api = Api::start_with_acls(cluster_builder("east")).await;
    let bootstrap_token_path = format!(
        "acl/token/{}",
        json_string(&api.get_json("acl/token/self").await["AccessorID"])
    );
    let management = json!([{"Name": "global-management"}]);
    // Neither of these tokens can replace the bootstrap token: the first expires, and the second
    // belongs to another partition.
    api.create_token(
        "default",
        json!({"Policies": management, "ExpirationTTL": "1h"}),
    )
    .await;
    api.create_token("retail", json!({"Policies": management}))
        .await;
    api.request("DELETE", &bootstrap_token_path, Value::Null)
        .await
        .assert_status_and_body(409, "another management token");

    let policy = api
        .put(
            "acl/policy",
            json!({"Name": "admin", "Rules": r#"acl = "write""#}),
        )
        .await;
    let role = api
        .put(
            "acl/role",
            json!({"Name": "admins", "Policies": [{"Name": "admin"}]}),
        )
        .await;
    let token = api
        .put("acl/token", json!({"Roles": [{"Name": "admins"}]}))
        .await;
    api.admin_token = json_string(&token["SecretID"]);
    api.request("DELETE", &bootstrap_token_path, Value::Null)
        .await
        .json();

    let downgrades = [
        (
            format!("acl/token/{}", json_string(&token["AccessorID"])),
            json!({"Description": "no roles"}),
        ),
        (
            format!("acl/role/{}", json_string(&role["ID"])),
            json!({"Name": "admins"}),
        ),
        (
            format!("acl/policy/{}", json_string(&policy["ID"])),
            json!({"Name": "admin", "Rules": r#"acl = "read""#}),
        ),
    ];
    for (path, body) in &downgrades {
        api.request("PUT", path, body.clone())
            .await
            .assert_status_and_body(409, "another management token");
        api.request("DELETE", path, Value::Null)
            .await
            .assert_status_and_body(409, "another management token");
    }
    let (token_path, _) = &downgrades[0];
    api.put(
        token_path,
        json!({"Description": "renamed", "Roles": [{"Name": "admins"}]}),
    )
    .await;
}
