//! Tests `Remote` against a mock server whose responses each test scripts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
    routing::get,
};
use http::StatusCode;
use meshpact::{ErrorKind, Remote, RemoteBuilder, Watch, model::ServiceKey};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use crate::support::*;

/// A server that passes each request for `/v1/catalog/services` to the test, which responds.
struct MockServer {
    requests: mpsc::UnboundedReceiver<PendingRequest>,
}

/// A request that is waiting for the test to respond.
struct PendingRequest {
    request: Request,
    reply: oneshot::Sender<Response>,
}

impl MockServer {
    /// Starts the server, and returns it with a client builder that points at it.
    async fn start() -> (Self, RemoteBuilder) {
        let (sender, requests) = mpsc::unbounded_channel();
        let sender = Arc::new(sender);
        let handler = async move |request: Request| {
            let (reply, response) = oneshot::channel();
            _ = sender.send(PendingRequest { request, reply });
            response
                .await
                .unwrap_or_else(|_| StatusCode::GONE.into_response())
        };
        let router = Router::new()
            .route("/v1/catalog/datacenters", get(async || r#"["east"]"#))
            .route("/v1/catalog/services", get(handler));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let builder = Remote::builder().address(socket.local_addr().unwrap());
        tokio::spawn(axum::serve(socket, router).into_future());
        (Self { requests }, builder)
    }

    async fn next_request(&mut self) -> PendingRequest {
        with_timeout(self.requests.recv()).await.unwrap()
    }

    /// Starts a watch of the services, and responds to its first request with the service `a` at
    /// index 50.
    async fn start_watch(&mut self, remote: &Remote) -> Watch<Vec<ServiceKey>> {
        let catalog = remote.catalog();
        let (watch, ()) = tokio::join!(catalog.services(), async {
            self.next_request().await.respond(50, "a")
        });
        watch.unwrap()
    }
}

impl PendingRequest {
    /// Returns the index that the request blocks on, if it has one.
    fn index(&self) -> Option<&str> {
        self.request
            .uri()
            .query()?
            .split('&')
            .find_map(|pair| pair.strip_prefix("index="))
    }

    /// Responds with a list that contains only `service`.
    fn respond(self, index: u64, service: &str) {
        let headers = [("x-consul-index", index.to_string())];
        let body = format!(r#"{{"{service}":[]}}"#);
        _ = self.reply.send((headers, body).into_response());
    }

    fn fail(self, status: u16, retry_after: u32) {
        let headers = [("retry-after", retry_after.to_string())];
        _ = self
            .reply
            .send((StatusCode::from_u16(status).unwrap(), headers, "not now").into_response());
    }

    /// Responds with a service named after `token` if the request carries that token, and otherwise
    /// with a 403.
    fn respond_if_token_is(self, token: &str) {
        if self.request.headers()["x-consul-token"] == token {
            self.respond(60, token)
        } else {
            self.fail(403, 0)
        }
    }
}

#[tokio::test]
async fn an_index_that_goes_backwards_is_followed() {
    let (mut server, builder) = MockServer::start().await;
    let remote = builder.connect().await.unwrap();
    let watch = server.start_watch(&remote).await;
    let request = server.next_request().await;
    assert_eq!(request.index(), Some("50"));
    request.respond(3, "b");
    assert_eq!(server.next_request().await.index(), Some("3"));
    assert_eq!(watch.get()[0].name, "b");
}

#[tokio::test]
async fn errors_keep_the_last_value_and_mark_it_stale() {
    let (mut server, builder) = MockServer::start().await;
    let remote = builder.connect().await.unwrap();
    let watch = server.start_watch(&remote).await;
    let mut request = server.next_request().await;
    for status in [500, 503, 403] {
        request.fail(status, 0);
        request = server.next_request().await;
        assert!(
            request.index().is_none() && watch.stale_for().is_some() && watch.get()[0].name == "a"
        );
    }
    request.respond(50, "a");
    assert_eq!(server.next_request().await.index(), Some("50"));
    assert_eq!(watch.stale_for(), None);
}

#[tokio::test]
async fn retry_after_is_obeyed_by_a_first_read_and_by_a_watch() {
    let (mut server, builder) = MockServer::start().await;
    let catalog = builder.connect().await.unwrap().catalog();
    let script = async {
        for index in [1, 2] {
            let request = server.next_request().await;
            let start = Instant::now();
            request.fail(429, 1);
            server.next_request().await.respond(index, "a");
            assert!(start.elapsed() >= Duration::from_secs(1), "read {index}");
        }
    };
    let (watch, ()) = tokio::join!(catalog.services(), script);
    assert_eq!(watch.unwrap().get().len(), 1);
}

#[tokio::test]
async fn a_replaced_token_file_is_used_without_a_failure() {
    let (mut server, builder) = MockServer::start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "old\n").unwrap();
    let catalog = builder
        .token_file(file.path())
        .connect()
        .await
        .unwrap()
        .catalog();
    tokio::spawn(async move {
        while let Some(request) = server.requests.recv().await {
            request.respond_if_token_is("new");
        }
    });
    assert_error(catalog.services().await, ErrorKind::Denied, "not now");
    std::fs::write(&file, "new\n").unwrap();
    assert_eq!(catalog.services().await.unwrap().get()[0].name, "new");
}

#[tokio::test]
async fn a_running_watch_picks_up_a_replaced_token() {
    let (mut server, builder) = MockServer::start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "old").unwrap();
    let remote = builder.token_file(file.path()).connect().await.unwrap();
    let watch = server.start_watch(&remote).await;
    std::fs::write(&file, "new").unwrap();
    for _ in 0..2 {
        server.next_request().await.respond_if_token_is("new");
        assert_eq!(watch.stale_for(), None);
    }
    wait_for_value(Ok(watch), |services| services[0].name == "new").await;
}

#[tokio::test]
async fn a_read_with_a_long_retry_after_fails_at_once() {
    let (mut server, builder) = MockServer::start().await;
    let catalog = builder.connect().await.unwrap().catalog();
    let (read, ()) = tokio::join!(with_timeout(catalog.services()), async {
        server.next_request().await.fail(429, 3600)
    });
    assert_error(read, ErrorKind::Unavailable, "429");
}

#[tokio::test]
async fn a_server_that_never_blocks_does_not_cause_a_busy_loop() {
    // The cases are an index that stays the same, an index that rises although nothing has changed,
    // and an index of zero, on which a query cannot block.
    for indexes in [[50; 8], [51, 52, 53, 54, 55, 56, 57, 58], [0; 8]] {
        let (mut server, builder) = MockServer::start().await;
        let remote = builder.connect().await.unwrap();
        let _watch = server.start_watch(&remote).await;
        let respond_to_all = async {
            for index in indexes {
                server.next_request().await.respond(index, "a");
            }
        };
        assert!(
            tokio::time::timeout(Duration::from_millis(700), respond_to_all)
                .await
                .is_err(),
            "{indexes:?}"
        );
    }
}

#[tokio::test]
async fn an_empty_token_file_is_an_error_and_not_an_anonymous_caller() {
    let (_front, builder) = MockServer::start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let message = format!("{}: the ACL token is empty", file.path().display());
    assert_error(
        builder.token_file(file.path()).connect().await,
        ErrorKind::Invalid,
        &message,
    );
}

#[tokio::test]
async fn a_web_server_that_is_not_the_api_is_reported_as_such() {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Remote::builder().address(socket.local_addr().unwrap());
    tokio::spawn(axum::serve(socket, Router::new()).into_future());
    assert_error(
        builder.connect().await,
        ErrorKind::Invalid,
        "not the HTTP API",
    );
}

#[tokio::test]
async fn the_last_known_default_policy_is_kept_when_it_cannot_be_fetched() {
    // Only the first request to the check endpoint succeeds.
    let mut verdicts = [(StatusCode::OK, r#"{"Allowed": true}"#)].into_iter();
    let next_verdict = Arc::new(std::sync::Mutex::new(move || verdicts.next()));
    let check_handler = async move || {
        next_verdict.lock().unwrap()().unwrap_or((StatusCode::SERVICE_UNAVAILABLE, ""))
    };
    // A wildcard intention for a peer does not apply to local callers, so the default policy
    // decides.
    let matching_intentions = r#"{"db": [{"SourceName": "*", "SourcePeer": "west", "DestinationName": "*", "Action": "deny"}]}"#;
    let router = Router::new()
        .route("/v1/catalog/datacenters", get(async || r#"["east"]"#))
        .route(
            "/v1/connect/intentions/match",
            get(async move || ([("x-consul-index", "1")], matching_intentions)),
        )
        .route("/v1/config/{kind}", get(async || "[]"))
        .route("/v1/connect/intentions/check", get(check_handler));
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Remote::builder().address(socket.local_addr().unwrap());
    tokio::spawn(axum::serve(socket, router).into_future());
    let intentions = builder.connect().await.unwrap().intentions();
    for destination in ["db", "cache"] {
        assert!(
            intentions
                .check("web", destination)
                .await
                .unwrap()
                .is_allowed(),
            "{destination}"
        );
    }
}
