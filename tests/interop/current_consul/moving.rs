//! Follows `docs/moving-from-consul.md` with what only a current Consul has: intentions as config
//! entries, and node identities.

use serde_json::json;

use super::consul::{Consul, MANAGEMENT_TOKEN, PATH_VARIABLE, is_skipped};
use crate::{
    moving_from_consul::{Login, move_to_a_new_server},
    process::installed_path,
};

#[tokio::test]
#[ignore = "needs a current Consul; run scripts/interop"]
async fn intentions_and_node_identities_move_too() {
    if is_skipped() {
        return;
    }
    let consul = Consul::with_acls("dc1").await;
    let sources = json!({"Sources": [{"Name": "web", "Action": "deny"}]});
    consul.configure("service-intentions", "db", sources).await;
    let identity = json!({
        "NodeIdentities": [{"NodeName": "node-7", "Datacenter": "dc1"}],
        "Policies": [{"Name": "builtin/global-read-only"}],
    });
    consul.put("acl/token", identity).await;

    let old = Login(consul.http, MANAGEMENT_TOKEN);
    let server = move_to_a_new_server(old, &installed_path(PATH_VARIABLE)).await;
    assert!(server.meshpact("intention list").await.contains("deny"));
    assert!(server.meshpact("acl token list").await.contains("node-7"));
}
