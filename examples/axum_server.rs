//! Serves an axum app in the mesh. A handler extracts the authenticated `Caller`, and an intention
//! denies one of the app's paths.

use axum::{Router, routing::get};
use http::Method;
use meshpact::{
    Caller, Cluster,
    model::{
        Protocol,
        policy::{Permission, ServiceDefaults, ServiceIntentions},
    },
};

#[tokio::main]
async fn main() -> meshpact::Result<()> {
    // This starts a cluster in this process. To join a running mesh instead, enable the `remote`
    // feature and use `Remote::from_env()`.
    let mesh = Cluster::builder("east").start().await?;

    // `web` may send GET requests to `shop`, except under `/admin`. Intentions can only match on
    // HTTP requests if the service's protocol is HTTP.
    let defaults = ServiceDefaults::new("shop").protocol(Protocol::Http);
    let permissions = [
        Permission::deny().path_prefix("/admin"),
        Permission::allow().methods([Method::GET]),
    ];
    let intentions = ServiceIntentions::new("shop").permissions("web", permissions);
    mesh.config().write((defaults, intentions)).await?;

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
