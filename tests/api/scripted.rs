//! `Remote` against a server that misbehaves to order.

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

/// Hands the test each request for the list of services.
struct Front(mpsc::UnboundedReceiver<Asked>);

struct Asked {
    request: Request,
    reply: oneshot::Sender<Response>,
}

impl Front {
    async fn start() -> (Self, RemoteBuilder) {
        let (sender, requests) = mpsc::unbounded_channel();
        let sender = Arc::new(sender);
        let scripted = async move |request: Request| {
            let (reply, answer) = oneshot::channel();
            _ = sender.send(Asked { request, reply });
            answer
                .await
                .unwrap_or_else(|_| StatusCode::GONE.into_response())
        };
        let router = Router::new()
            .route("/v1/catalog/datacenters", get(async || r#"["east"]"#))
            .route("/v1/catalog/services", get(scripted));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let builder = Remote::builder().address(socket.local_addr().unwrap());
        tokio::spawn(axum::serve(socket, router).into_future());
        (Self(requests), builder)
    }

    async fn next(&mut self) -> Asked {
        soon(self.0.recv()).await.unwrap()
    }

    /// A watch that starts with the service `a` at index 50.
    async fn watch(&mut self, remote: &Remote) -> Watch<Vec<ServiceKey>> {
        let catalog = remote.catalog();
        tokio::join!(catalog.services(), async {
            self.next().await.answer(50, "a")
        })
        .0
        .unwrap()
    }
}

impl Asked {
    fn index(&self) -> Option<&str> {
        self.request
            .uri()
            .query()?
            .split('&')
            .find_map(|pair| pair.strip_prefix("index="))
    }

    fn answer(self, index: u64, service: &str) {
        _ = self.reply.send(
            (
                [("x-consul-index", index.to_string())],
                format!(r#"{{"{service}":[]}}"#),
            )
                .into_response(),
        );
    }

    fn fail(self, status: u16, retry_after: u32) {
        let headers = [("retry-after", retry_after.to_string())];
        _ = self
            .reply
            .send((StatusCode::from_u16(status).unwrap(), headers, "not now").into_response());
    }

    fn answer_if_token_is(self, token: &str) {
        if self.request.headers()["x-consul-token"] == token {
            self.answer(60, token)
        } else {
            self.fail(403, 0)
        }
    }
}

#[tokio::test]
async fn an_index_that_goes_backwards_is_followed() {
    let (mut front, builder) = Front::start().await;
    let remote = builder.connect().await.unwrap();
    let watch = front.watch(&remote).await;
    let asked = front.next().await;
    assert_eq!(asked.index(), Some("50"));
    asked.answer(3, "b");
    assert_eq!(front.next().await.index(), Some("3"));
    assert_eq!(watch.get()[0].name, "b");
}

#[tokio::test]
async fn errors_keep_the_last_answer_and_mark_it_stale() {
    let (mut front, builder) = Front::start().await;
    let remote = builder.connect().await.unwrap();
    let (watch, mut asked) = (front.watch(&remote).await, front.next().await);
    for status in [500, 503, 403] {
        asked.fail(status, 0);
        asked = front.next().await;
        assert!(
            asked.index().is_none() && watch.stale_for().is_some() && watch.get()[0].name == "a"
        );
    }
    asked.answer(50, "a");
    assert_eq!(front.next().await.index(), Some("50"));
    assert_eq!(watch.stale_for(), None);
}

#[tokio::test]
async fn retry_after_is_obeyed_by_a_first_read_and_by_a_watch() {
    let (mut front, builder) = Front::start().await;
    let catalog = builder.connect().await.unwrap().catalog();
    let script = async {
        for index in [1, 2] {
            let (asked, start) = (front.next().await, Instant::now());
            asked.fail(429, 1);
            front.next().await.answer(index, "a");
            assert!(start.elapsed() >= Duration::from_secs(1), "read {index}");
        }
    };
    assert_eq!(
        tokio::join!(catalog.services(), script)
            .0
            .unwrap()
            .get()
            .len(),
        1
    );
}

#[tokio::test]
async fn a_replaced_token_file_is_used_without_a_failure() {
    let ((mut front, builder), file) = (
        Front::start().await,
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, "old\n").unwrap();
    let catalog = builder
        .token_file(file.path())
        .connect()
        .await
        .unwrap()
        .catalog();
    tokio::spawn(async move {
        while let Some(asked) = front.0.recv().await {
            asked.answer_if_token_is("new");
        }
    });
    refused(catalog.services().await, ErrorKind::Denied, "not now");
    std::fs::write(&file, "new\n").unwrap();
    assert_eq!(catalog.services().await.unwrap().get()[0].name, "new");
}

#[tokio::test]
async fn a_running_watch_takes_up_a_replaced_token() {
    let ((mut front, builder), file) = (
        Front::start().await,
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, "old").unwrap();
    let remote = builder.token_file(file.path()).connect().await.unwrap();
    let watch = front.watch(&remote).await;
    std::fs::write(&file, "new").unwrap();
    for _ in 0..2 {
        front.next().await.answer_if_token_is("new");
        assert_eq!(watch.stale_for(), None);
    }
    until(Ok(watch), |all| all[0].name == "new").await;
}

#[tokio::test]
async fn a_read_that_is_told_to_wait_long_fails_at_once() {
    let (mut front, builder) = Front::start().await;
    let catalog = builder.connect().await.unwrap().catalog();
    let (read, ()) = tokio::join!(soon(catalog.services()), async {
        front.next().await.fail(429, 3600)
    });
    refused(read, ErrorKind::Unavailable, "429");
}

#[tokio::test]
async fn a_server_that_never_blocks_is_not_spun_on() {
    // The same index, an index that moves with nothing new, and none to block on.
    for indexes in [[50; 8], [51, 52, 53, 54, 55, 56, 57, 58], [0; 8]] {
        let (mut front, builder) = Front::start().await;
        let remote = builder.connect().await.unwrap();
        let _watch = front.watch(&remote).await;
        let all = async {
            for index in indexes {
                front.next().await.answer(index, "a");
            }
        };
        assert!(
            tokio::time::timeout(Duration::from_millis(700), all)
                .await
                .is_err(),
            "{indexes:?}"
        );
    }
}

#[tokio::test]
async fn an_empty_token_file_is_an_error_and_not_an_anonymous_caller() {
    let ((_front, builder), file) = (
        Front::start().await,
        tempfile::NamedTempFile::new().unwrap(),
    );
    let words = format!("{}: the ACL token is empty", file.path().display());
    refused(
        builder.token_file(file.path()).connect().await,
        ErrorKind::Invalid,
        &words,
    );
}

#[tokio::test]
async fn some_other_web_server_is_named_as_such() {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Remote::builder().address(socket.local_addr().unwrap());
    tokio::spawn(axum::serve(socket, Router::new()).into_future());
    refused(
        builder.connect().await,
        ErrorKind::Invalid,
        "not the HTTP API",
    );
}

#[tokio::test]
async fn a_default_policy_that_cannot_be_asked_for_stays_as_it_was() {
    let mut verdicts = [(StatusCode::OK, r#"{"Allowed": true}"#)].into_iter();
    let verdict = Arc::new(std::sync::Mutex::new(move || verdicts.next()));
    let check =
        async move || verdict.lock().unwrap()().unwrap_or((StatusCode::SERVICE_UNAVAILABLE, ""));
    // A peer's wildcard says nothing about local callers.
    let matched = r#"{"db": [{"SourceName": "*", "SourcePeer": "west", "DestinationName": "*", "Action": "deny"}]}"#;
    let router = Router::new()
        .route("/v1/catalog/datacenters", get(async || r#"["east"]"#))
        .route(
            "/v1/connect/intentions/match",
            get(async move || ([("x-consul-index", "1")], matched)),
        )
        .route("/v1/connect/intentions/check", get(check));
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
