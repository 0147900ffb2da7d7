//! Serves an axum app in the mesh. A handler extracts the authenticated `Caller`, and an intention
//! denies one of the app's paths.

use axum::{Router, routing::get};
use meshpact::{Caller, Cluster, model::ConfigEntry, parts::ConfigChange};

/// Lets `web` send GET requests to `shop`, except under `/admin`. Intentions can only match on HTTP
/// requests if the service's protocol is HTTP, which the first entry declares.
const POLICY: [&str; 2] = [
    r#"{"Kind": "service-defaults", "Name": "shop", "Protocol": "http"}"#,
    r#"{"Kind": "service-intentions", "Name": "shop", "Sources": [{"Name": "web", "Permissions": [
        {"Action": "deny", "HTTP": {"PathPrefix": "/admin"}},
        {"Action": "allow", "HTTP": {"Methods": ["GET"]}}
    ]}]}"#,
];

#[tokio::main]
async fn main() -> meshpact::Result<()> {
    // This starts a cluster in this process. To join a running mesh instead, enable the `remote`
    // feature and use `Remote::from_env()`.
    let mesh = Cluster::builder("east").start().await?;
    let policy: meshpact::Result<Vec<_>> = POLICY.into_iter().map(ConfigEntry::from_json).collect();
    mesh.config()
        .apply(policy?.into_iter().map(ConfigChange::put))
        .await?;

    let app = Router::new()
        .route(
            "/basket",
            get(async |caller: Caller| format!("the basket of {caller}")),
        )
        .route("/admin", get(async || "the keys to the shop"));
    let shop = mesh.workload("shop").await?;
    let listener = shop.listen("127.0.0.1:0").await?;
    tokio::spawn(listener.serve_http(app));

    // The second path is denied, because paths are normalized before the intention is checked.
    let client = mesh.workload("web").await?.http_client();
    for path in ["/basket", "/basket/../admin"] {
        let (head, body) = client.get("shop", path).await?.into_parts();
        println!(
            "{path}: {}: {}",
            head.status,
            String::from_utf8_lossy(&body.bytes(4096).await?)
        );
    }
    Ok(())
}
