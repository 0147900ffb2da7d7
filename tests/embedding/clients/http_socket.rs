//! reqwest reaches the mesh through a workload's Unix socket, and keeps its own behavior.

use std::{os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use axum::{Router, response::Redirect, routing::get};
use meshpact::{ErrorKind, Workload};
use tokio::sync::Notify;

use super::{clusters_with_an_api_each, named_router, patient_cluster};
use crate::support::{Clock, assert_error, eventually, http_service, with_timeout, workload};

fn client_builder(workload: &Workload) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .unix_socket(workload.http_socket().unwrap())
}

async fn fetch(request: reqwest::RequestBuilder) -> (u16, String) {
    let response = with_timeout(request.send()).await.unwrap();
    (
        response.status().as_u16(),
        with_timeout(response.text()).await.unwrap(),
    )
}

#[tokio::test]
async fn reqwest_calls_local_and_imported_services_as_the_workload() {
    let (_east, west) = clusters_with_an_api_each().await;
    let web = workload(&west, "web").await;
    let client = client_builder(&web).build().unwrap();
    let local = fetch(client.post("http://api/a?b=c").body("hello")).await;
    assert_eq!(local, (200, "west for web: POST /a?b=c hello".into()));
    let imported = fetch(client.get("http://api.east.peer/")).await;
    assert_eq!(imported, (200, "east for web@west: GET / ".into()));
}

#[tokio::test]
async fn a_redirect_is_followed_within_a_service_but_not_to_another() {
    let west = patient_cluster().await;
    let redirects = Router::new()
        .route("/first", get(async || Redirect::temporary("/second")))
        .route(
            "/second",
            get(async || Redirect::temporary("http://old/third")),
        )
        .route("/third", get(async || "arrived"))
        .route("/away", get(async || Redirect::temporary("http://api/")));
    http_service(&west, "old", redirects).await;
    http_service(&west, "api", named_router("api")).await;
    let web = workload(&west, "web").await;
    let client = client_builder(&web).build().unwrap();

    assert_eq!(
        fetch(client.get("http://old/first")).await,
        (200, "arrived".into())
    );
    let cause = "old redirected the request to another service in the mesh";
    assert_eq!(
        fetch(client.get("http://old/away")).await,
        (502, cause.into())
    );
}

#[tokio::test]
async fn reqwests_timeouts_end_a_request_and_drop_its_handler() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let west = patient_cluster().await;
    let entered = Arc::new(Notify::new());
    // The router holds only a weak reference, so each strong one beyond the test's is a handler.
    let weak = Arc::downgrade(&entered);
    let hang = async move || {
        let entered = weak.upgrade().unwrap();
        entered.notify_one();
        std::future::pending::<()>().await;
    };
    http_service(&west, "api", named_router("api").route("/hang", get(hang))).await;
    let web = workload(&west, "web").await;
    let without_timeout = client_builder(&web).build().unwrap();
    let with_own_timeout = client_builder(&web).timeout(TIMEOUT).build().unwrap();
    fetch(without_timeout.get("http://api/")).await;

    let clock = Clock::pause();
    for request in [
        with_own_timeout.get("http://api/hang"),
        without_timeout.get("http://api/hang").timeout(TIMEOUT),
    ] {
        let expiring = async {
            with_timeout(entered.notified()).await;
            clock.advance(TIMEOUT + Duration::from_millis(2)).await;
        };
        let (outcome, ()) = tokio::join!(with_timeout(request.send()), expiring);
        assert!(outcome.unwrap_err().is_timeout());
        // The proxy needs a moment to tell a closed connection from a half-closed one.
        let dropped = eventually(async || Arc::strong_count(&entered) == 1);
        clock.run(Duration::from_millis(10), dropped).await;
    }
}

#[tokio::test]
async fn a_failure_in_the_mesh_is_a_response_that_gives_the_reason() {
    let west = patient_cluster().await;
    let web = workload(&west, "web").await;
    let client = client_builder(&web).build().unwrap();
    let (status, reason) = fetch(client.get("http://nobody/")).await;
    assert_eq!(status, 503);
    assert!(reason.contains("nobody has no instance"), "{reason}");
    let (status, reason) = fetch(client.get("http://-api/")).await;
    assert_eq!(status, 400);
    assert!(reason.contains("-api"), "{reason}");
}

#[tokio::test]
async fn the_sockets_directory_is_private_and_is_removed_by_a_shutdown() {
    let west = patient_cluster().await;
    http_service(&west, "api", named_router("api")).await;
    let web = workload(&west, "web").await;
    let socket = web.http_socket().unwrap();
    let directory = socket.parent().unwrap();
    assert_eq!(
        directory.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
    let client = reqwest::Client::builder()
        .no_proxy()
        .unix_socket(socket.clone())
        .build()
        .unwrap();
    assert_eq!(fetch(client.get("http://api/")).await.0, 200);

    // reqwest's idle connection does not delay the shutdown.
    with_timeout(web.shutdown(Duration::from_secs(600))).await;
    assert!(!directory.exists());
    assert_error(web.http_socket(), ErrorKind::Unavailable, "shutting down");
}

#[tokio::test]
async fn the_sockets_directory_is_removed_when_the_workload_is_dropped() {
    let west = patient_cluster().await;
    let web = workload(&west, "web").await;
    let socket = web.http_socket().unwrap();
    assert!(socket.exists());
    drop(web);
    eventually(async || !socket.parent().unwrap().exists()).await;
}
