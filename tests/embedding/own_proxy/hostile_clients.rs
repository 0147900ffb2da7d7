//! Requests with which a proxy's own client tries to leave its route, or to hurt other clients.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use meshpact::{Body, Cluster, forward};
use serde_json::json;

use super::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn a_prefix_rewrite_cannot_be_made_to_produce_a_dot_segment() {
    let mesh = http_cluster().await;
    let router = json!({"Kind": "service-router", "Name": "api", "Routes": [{
        "Match": {"HTTP": {"PathPrefix": "/public/v2"}},
        "Destination": {"PrefixRewrite": "/public/"},
    }]});
    mesh.config().write(entry_from_json(router)).await.unwrap();
    http_service(&mesh, "api", application()).await;
    let api = workload(&mesh, "web").await.http_client().channel("api");

    let response = forward(api.clone(), request("/public/v2prices", &[])).await;
    let received = Received::from_response(response).await;
    assert_eq!(received.path_and_query, "/public/prices");
    let response = forward(api, request("/public/v2../admin", &[])).await;
    assert_eq!(response.status(), 400);
}

#[tokio::test]
async fn a_grpc_content_type_does_not_force_http2_on_a_service_that_lacks_it() {
    let mesh = Cluster::builder("east").start().await.unwrap();
    mesh.intentions().allow("web", "api").await.unwrap();
    let mut listener = listener(&mesh, "api").await;
    let requests = Arc::new(AtomicUsize::new(0));
    let seen = requests.clone();
    let count = service_fn(move |_| {
        seen.fetch_add(1, SeqCst);
        async { Ok::<_, std::convert::Infallible>(http::Response::new(Body::empty())) }
    });
    tokio::spawn(async move {
        while let Ok(stream) = listener.accept().await {
            let serving =
                http1::Builder::new().serve_connection(TokioIo::new(stream), count.clone());
            tokio::spawn(serving);
        }
    });
    let api = workload(&mesh, "web").await.http_client().channel("api");

    let call = request("/", &[("content-type", "application/grpc")]);
    let response = with_timeout(forward(api, call)).await;
    assert_eq!(response.headers().get("grpc-status"), None);
    assert_eq!(requests.load(SeqCst), 1);
}
