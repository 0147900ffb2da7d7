//! `AuthorizeLayer`, on a hyper server that the host program runs itself.

use std::convert::Infallible;

use axum::{Extension, Router, routing};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use meshpact::{
    Body, Caller, Cluster, Mesh, Source, Target, Workload,
    model::{
        Instance,
        policy::{Permission, ServiceIntentions},
    },
};
use tokio::net::TcpListener;

use super::fixtures::*;
use crate::support::*;

const DENIED: &str = "RBAC: access denied";

fn router() -> Router {
    let whoami = async |Extension(caller): Extension<Caller>| caller.to_string();
    let endless = async || {
        let events = stream::iter([Ok::<_, Infallible>("first")]).chain(stream::pending());
        axum::body::Body::from_stream(events)
    };
    Router::new()
        .route("/public", routing::get(whoami))
        .route("/events", routing::get(endless))
        .route("/admin/{*rest}", routing::get(async || "the keys"))
}

/// Registers the service `api`, and serves [`router`] for it on hyper's own server.
async fn serve_api(mesh: &Mesh) {
    let api = workload(mesh, "api").await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = Instance::new("api", listener.local_addr().unwrap()).unwrap();
    let registration = api.register(instance.native()).await.unwrap();
    tokio::spawn(async move {
        let _registration = registration;
        while let Ok((socket, _)) = listener.accept().await {
            let api = api.clone();
            tokio::spawn(async move {
                let Ok(stream) = api.accept_for_requests(socket).await else {
                    return;
                };
                let service = router().layer(api.authorize_layer().for_caller(stream.caller()));
                _ = auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
                    .await;
            });
        }
    });
}

/// Lets `web` call every path of `api`, except those under `prefix`.
async fn deny_web(mesh: &Mesh, prefix: &str) {
    let permissions = [
        Permission::deny().path_prefix(prefix),
        Permission::allow().path_prefix("/"),
    ];
    let intentions = ServiceIntentions::new("api").permissions("web", permissions);
    mesh.config().write(intentions).await.unwrap();
}

/// Starts `api` in `east`, and exports it to all the services of `west`.
async fn exported_api() -> (Cluster, Cluster) {
    let (east, west) = peered_clusters().await;
    declare_http(&east, "api").await;
    serve_api(&east).await;
    export_and_allow(&east, "api", "west").await;
    wait_for_imports(&west, "east", &["api"]).await;
    (east, west)
}

/// Requests `/events`, and returns the endless body after its first chunk.
async fn open_events(caller: &Workload, target: impl Into<Target>) -> Body {
    let response = with_timeout(caller.http_client().get(target, "/events")).await;
    let mut body = response.unwrap().into_body();
    let first = with_timeout(body.frame()).await.unwrap().unwrap();
    assert_eq!(first.into_data().unwrap(), "first");
    body
}

#[tokio::test]
async fn each_request_is_checked_against_the_intentions() {
    let mesh = http_cluster().await;
    deny_web(&mesh, "/admin").await;
    serve_api(&mesh).await;
    let web = workload(&mesh, "web").await;

    assert_eq!(get(&web, "api", "/public").await, (200, "web".into()));
    assert_eq!(get(&web, "api", "/admin/keys").await, (403, DENIED.into()));
    assert_eq!(
        get(&web, "api", "/%61dmin/keys").await,
        (403, DENIED.into())
    );

    let call = request("/admin/keys", &[("content-type", "application/grpc")]);
    let response = web.http_client().request("api", call).await.unwrap();
    assert_eq!(response.headers()["grpc-status"], "7");
}

#[tokio::test]
async fn a_path_cannot_be_routed_as_one_thing_and_authorized_as_another() {
    let mesh = http_cluster().await;
    deny_web(&mesh, "/admin").await;
    serve_api(&mesh).await;
    let web = workload(&mesh, "web").await;

    // The router gives each of these to the handler of `/admin/`, before the layer runs.
    for path in [
        "/admin/../public",
        "/admin/%2e%2e/public",
        "/admin/..;/public",
        "/admin/..\\public",
    ] {
        assert_eq!(
            get(&web, "api", path).await,
            (400, "the path is not normalised".into()),
            "{path}"
        );
    }
    // Normalisation leaves this path alone, so the intentions see what the router saw.
    let unchanged = "/admin/..%2Fpublic";
    assert_eq!(get(&web, "api", unchanged).await, (403, DENIED.into()));
}

#[tokio::test]
async fn a_request_through_the_gateway_is_authorized_as_its_real_caller() {
    let (east, west) = exported_api().await;
    east.intentions()
        .deny(Source::peer("west", "jobs"), "api")
        .await
        .unwrap();
    let api = Target::peer("east", "api");

    let web = workload(&west, "web").await;
    assert_eq!(get(&web, &api, "/public").await, (200, "web@west".into()));

    let jobs = workload(&west, "jobs").await;
    let claim = format!("URI={}", web.id());
    let as_web = request("/public", &[("x-forwarded-client-cert", &claim)]);
    assert_eq!(send(&jobs, &api, as_web).await, (403, DENIED.into()));
}

#[tokio::test]
async fn a_request_without_a_caller_is_denied_even_if_everyone_is_allowed() {
    let mesh = http_cluster().await;
    mesh.intentions().allow("*", "api").await.unwrap();
    let api = workload(&mesh, "api").await;
    let plaintext = serve_plain_http(router().layer(api.authorize_layer())).await;

    let claim = format!("URI={}", workload(&mesh, "web").await.id());
    let as_web = request("/admin/keys", &[("x-forwarded-client-cert", &claim)]);
    assert_eq!(
        status_and_text(send_to(plaintext, as_web).await).await,
        (403, DENIED.into())
    );
}

#[tokio::test]
async fn a_new_permission_ends_the_response_that_it_denies() {
    let mesh = http_cluster().await;
    serve_api(&mesh).await;
    let web = workload(&mesh, "web").await;
    let mut events = open_events(&web, "api").await;

    // `web` may still connect, so only the check of this request can end the response.
    deny_web(&mesh, "/events").await;
    assert!(with_timeout(events.frame()).await.unwrap().is_err());
    assert_eq!(get(&web, "api", "/public").await.0, 200);
}

#[tokio::test]
async fn a_withdrawn_intention_ends_a_response_through_the_gateway() {
    let (east, west) = exported_api().await;
    let api = Target::peer("east", "api");
    let web = workload(&west, "web").await;
    let mut events = open_events(&web, &api).await;

    east.intentions()
        .remove(Source::peer("west", "*"), "api")
        .await
        .unwrap();
    assert!(with_timeout(events.frame()).await.unwrap().is_err());
    assert_eq!(get(&web, &api, "/public").await, (403, DENIED.into()));
}

#[tokio::test]
async fn an_allowed_path_is_refused_if_it_was_routed_under_another_spelling() {
    let mesh = http_cluster().await;
    serve_api(&mesh).await;
    let web = workload(&mesh, "web").await;

    let refused = (400, "the path is not normalised".into());
    assert_eq!(get(&web, "api", "/%70ublic").await, refused);
}
