//! Runs the commands in `docs/moving-from-consul.md` between a Consul and a meshpact server.

use std::{fs, net::SocketAddr, path::Path};

use serde_json::{Value, json};

use crate::{
    api::send_request,
    host::Host,
    manual::{Shell, shell_blocks},
    process::installed_path,
};

const PAGE: &str = include_str!("../../docs/moving-from-consul.md");

/// The address of an HTTP API, and a token for it.
#[derive(Clone, Copy)]
pub struct Login<'a>(pub SocketAddr, pub &'a str);

impl Login<'_> {
    /// Returns the status and the text of the response.
    async fn send(self, method: &str, path: &str, body: Value) -> (u16, String) {
        let headers = [("x-consul-token", self.1)];
        let reply = send_request(self.0, method, path, &headers, body.to_string()).await;
        (reply.status, reply.text)
    }

    async fn json(self, method: &str, path: &str, body: Value) -> Value {
        let (status, text) = self.send(method, path, body).await;
        assert_eq!(status, 200, "{path}: {text}");
        serde_json::from_str(&text).unwrap()
    }
}

#[tokio::test]
#[ignore = "needs Consul, curl and jq; run scripts/interop"]
async fn keys_acls_and_config_entries_move_from_an_old_consul() {
    let consul = Host::consul_agent_with_acls("deny").await;
    let login = Login(consul.address(), consul.token());
    move_to_a_new_server(login, &installed_path("MESHPACT_CONSUL")).await;
}

/// Fills the Consul at `old`, follows the page, and checks what a new server then holds. Returns
/// that server.
pub async fn move_to_a_new_server(old: Login<'_>, consul: &Path) -> Host {
    let rules = r#"key_prefix "app/" { policy = "read" }"#;
    old.json("PUT", "kv/app/colour?flags=7", json!("green"))
        .await;
    old.json("PUT", "kv/private", json!(1)).await;
    old.json(
        "PUT",
        "acl/policy",
        json!({"Name": "reader", "Rules": rules}),
    )
    .await;
    old.json(
        "PUT",
        "acl/role",
        json!({"Name": "app", "Policies": [{"Name": "reader"}]}),
    )
    .await;
    let token = json!({"Roles": [{"Name": "app"}], "ServiceIdentities": [{"ServiceName": "web"}], "ExpirationTTL": "1h"});
    let token = old.json("PUT", "acl/token", token).await;
    let nodes = json!({"Name": "nodes", "Rules": r#"node_prefix "" { policy = "read" }"#});
    old.json("PUT", "acl/policy", nodes).await;
    let anonymous = "acl/token/00000000-0000-0000-0000-000000000002";
    old.json("PUT", anonymous, json!({"Policies": [{"Name": "nodes"}]}))
        .await;
    old.json(
        "PUT",
        "config",
        json!({"Kind": "service-defaults", "Name": "web", "Protocol": "http"}),
    )
    .await;

    let server = Host::meshpact_server_with_acls().await;
    let mut shell = Shell::new().with_program(consul);
    fs::write(shell.home().join("old.token"), old.1).unwrap();
    fs::write(shell.home().join("new.token"), server.token()).unwrap();
    let script = shell_blocks(PAGE)
        .concat()
        .replace("https://consul.example:8501", &format!("http://{}", old.0))
        .replace(
            "https://meshpact.example:8501",
            &format!("http://{}", server.address()),
        );
    shell.run(&format!("set -o pipefail\n{script}")).await;
    assert_eq!(shell.read("stderr.log"), "");

    let moved = Login(server.address(), token["SecretID"].as_str().unwrap());
    let key = moved.json("GET", "kv/app/colour", Value::Null).await;
    assert_eq!(
        (&key[0]["Value"], &key[0]["Flags"]),
        (&json!("ImdyZWVuIg=="), &json!(7))
    );
    assert_eq!(moved.send("GET", "kv/private", Value::Null).await.0, 403);
    let own = moved.json("GET", "acl/token/self", Value::Null).await;
    assert_eq!(own["AccessorID"], token["AccessorID"]);
    assert!(own["ExpirationTime"].is_string(), "{own}");
    let entry = moved
        .json("GET", "config/service-defaults/web", Value::Null)
        .await;
    assert_eq!(entry["Protocol"], "http");
    assert_eq!(
        server.request("GET", "catalog/nodes", "").await.json()[0]["Node"],
        "agent"
    );
    server
}
