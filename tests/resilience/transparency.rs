//! HTTP that must have the same outcome through a pair of sidecars as without them.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Notify,
};

use crate::harness::*;

#[tokio::test]
async fn a_thousand_small_header_fields_pass_in_both_directions() {
    let echo_fields = application(async |mut connection, _| {
        let head = read_section(&mut connection).await;
        let lines = head.split_inclusive('\n');
        let fields: String = lines.filter(|line| line.starts_with("x-many-")).collect();
        let response = format!("HTTP/1.1 204 No Content\r\n{fields}\r\n");
        write(&mut connection, &response).await;
    });
    let pair = Pair::start(echo_fields.await).await;
    let fields: String = (0..1000).map(|n| format!("x-many-{n}: v\r\n")).collect();
    let request = format!("GET / HTTP/1.1\r\nhost: api\r\n{fields}\r\n");
    let head = read_section(&mut pair.send(&request).await).await;
    assert_status(&head, 204);
    assert_eq!(head.matches("x-many-").count(), 1000);
}

#[tokio::test]
async fn a_connection_is_reused_only_within_its_announced_keep_alive_timeout() {
    // The application announces the timeout that the path names, and never closes a connection.
    let announce = application(async |mut connection, number| {
        while let Some(path) = read_section(&mut connection).await.split(' ').nth(1) {
            let response = format!(
                "HTTP/1.1 204 No Content\r\nKeep-Alive: max=9, timeout={}\r\nx-number: {number}\r\n\r\n",
                &path[1..]
            );
            write(&mut connection, &response).await;
        }
    });
    let pair = Pair::start(announce.await).await;
    let connection_number = async |timeout: u32| {
        let request = format!("POST /{timeout} HTTP/1.1\r\nhost: api\r\n\r\n");
        let head = read_section(&mut pair.send(&request).await).await;
        let number = head.lines().find(|line| line.starts_with("x-number"));
        number.unwrap().to_owned()
    };
    let expiring = connection_number(1).await;
    // The passage of time is the condition here, and a longer sleep has the same outcome.
    tokio::time::sleep(Duration::from_millis(900)).await;
    assert_ne!(connection_number(600).await, expiring);
    eventually(async || connection_number(600).await == connection_number(600).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_early_response_to_an_upload_reaches_the_caller() {
    const LENGTH: u64 = 8 << 20;
    let refuse = application(async |mut connection, _| {
        read_section(&mut connection).await;
        let response = "HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
        write(&mut connection, response).await;
    });
    let pair = Pair::start(refuse.await).await;
    for _ in 0..30 {
        let head = format!("POST / HTTP/1.1\r\nhost: api\r\ncontent-length: {LENGTH}\r\n\r\n");
        let mut connection = pair.send(&head).await;
        // This caller reads only after it has written the whole body.
        let mut body = tokio::io::repeat(b'x').take(LENGTH);
        _ = with_timeout(tokio::io::copy(&mut body, &mut connection)).await;
        assert_status(&read_section(&mut connection).await, 413);
    }
}

#[tokio::test]
async fn unannounced_trailers_pass_in_both_directions_except_for_forbidden_fields() {
    let echo_chunks = application(async |mut connection, _| {
        while !read_section(&mut connection).await.is_empty() {
            let chunks = read_section(&mut connection).await;
            let response = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}");
            write(&mut connection, &response).await;
        }
    });
    let pair = Pair::start(echo_chunks.await).await;
    let mut connection = pair.send("").await;
    for (sent, received) in [
        (
            "1\r\na\r\n0\r\nx-sum: 1\r\n\r\n",
            "1\r\na\r\n0\r\nx-sum: 1\r\n\r\n",
        ),
        ("1\r\nb\r\n0\r\n\r\n", "1\r\nb\r\n0\r\n\r\n"),
        (
            "0\r\nhost: other\r\nx-sum: 2\r\n\r\n",
            "0\r\nx-sum: 2\r\n\r\n",
        ),
    ] {
        let request =
            format!("POST / HTTP/1.1\r\nhost: api\r\ntransfer-encoding: chunked\r\n\r\n{sent}");
        write(&mut connection, &request).await;
        assert_status(&read_section(&mut connection).await, 200);
        assert_eq!(read_section(&mut connection).await, received);
    }
}

/// Starts an application that refuses `/refuse` unread, says `100 Continue` to `/take`, and ignores
/// `Expect` on any other path. It responds with 204 to the body `hello`.
async fn upload_application() -> SocketAddr {
    application(async |mut connection, _| {
        let head = read_section(&mut connection).await;
        if head.starts_with("PUT /refuse ") {
            let response = "HTTP/1.1 401 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            return write(&mut connection, response).await;
        }
        if head.starts_with("PUT /take ") {
            write(&mut connection, "HTTP/1.1 100 Continue\r\n\r\n").await;
        }
        let mut body = [0; 5];
        if connection.read_exact(&mut body).await.is_ok() && body == *b"hello" {
            write(
                &mut connection,
                "HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n",
            )
            .await;
        }
    })
    .await
}

fn expecting_head(path: &str) -> String {
    format!("PUT {path} HTTP/1.1\r\nhost: api\r\nexpect: 100-continue\r\ncontent-length: 5\r\n\r\n")
}

async fn assert_upload_is_taken(pair: &Pair, path: &str) {
    let mut connection = pair.send(&expecting_head(path)).await;
    assert_status(&read_section(&mut connection).await, 100);
    write(&mut connection, "hello").await;
    assert_status(&read_section(&mut connection).await, 204);
}

#[tokio::test]
async fn the_application_decides_on_expect_continue() {
    let pair = Pair::start(upload_application().await).await;
    assert_upload_is_taken(&pair, "/take").await;
    assert_upload_is_taken(&pair, "/ignore").await;
    // A sidecar says `100 Continue` itself after 1 s, which an overloaded machine can take.
    eventually(async || {
        let mut connection = pair.send(&expecting_head("/refuse")).await;
        read_section(&mut connection)
            .await
            .starts_with("HTTP/1.1 401 ")
    })
    .await;
}

#[tokio::test]
async fn an_upload_that_expects_continue_moves_on_from_a_stopped_application() {
    let ports = [free_port(), upload_application().await.port()];
    let pair = Pair::with_instances(&ports, json!({})).await;
    for _ in 0..10 {
        assert_upload_is_taken(&pair, "/take").await;
    }
}

#[tokio::test]
async fn the_wait_for_continue_does_not_use_up_the_request_timeout() {
    let port = upload_application().await.port();
    let pair = Pair::with_instances(&[port], json!({"local_request_timeout_ms": 990})).await;
    assert_upload_is_taken(&pair, "/ignore").await;
}

#[tokio::test]
async fn a_half_closed_caller_gets_its_response_however_late_that_is() {
    let app = WaitingApplication::start().await;
    let pair = Pair::start(app.address).await;
    let mut connection = pair
        .send("POST /wait HTTP/1.1\r\nhost: api\r\ncontent-length: 0\r\n\r\n")
        .await;
    connection.shutdown().await.unwrap();
    // The first bytes are the sidecar's probes, which find that the caller is still there.
    let mut start = [0; 3];
    with_timeout(connection.read_exact(&mut start))
        .await
        .unwrap();
    app.release.notify_one();
    let rest = read_section(&mut connection).await;
    assert_status(&(String::from_utf8_lossy(&start).into_owned() + &rest), 204);
    assert_eq!(with_timeout(connection.read(&mut start)).await.unwrap(), 0);
}

#[tokio::test]
async fn a_caller_that_closes_its_connection_cancels_its_request() {
    for response_start in ["", "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"] {
        let progress = Arc::new(Notify::new());
        let report = progress.clone();
        let waits_for_close = application(move |mut connection, _| {
            let report = report.clone();
            async move {
                read_section(&mut connection).await;
                write(&mut connection, response_start).await;
                report.notify_one();
                _ = connection.read(&mut [0]).await;
                report.notify_one();
            }
        });
        let pair = Pair::start(waits_for_close.await).await;
        let mut connection = pair.send(GET).await;
        with_timeout(progress.notified()).await;
        if !response_start.is_empty() {
            assert_status(&read_section(&mut connection).await, 200);
        }
        drop(connection);
        // The sidecar's own timeout would also end the request, but only after 15 s.
        tokio::time::timeout(Duration::from_secs(10), progress.notified())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn pipelined_requests_each_keep_their_own_spelling() {
    let echo_names = application(async |mut connection, _| {
        while let Some(field) = read_section(&mut connection)
            .await
            .lines()
            .find(|line| line.ends_with(": 1"))
        {
            write(
                &mut connection,
                &format!("HTTP/1.1 204 Nothing Here\r\n{field}\r\n\r\n"),
            )
            .await;
        }
    });
    let pair = Pair::start(echo_names.await).await;
    let names = ["SOAPAction", "soapaction", "SoapAction"];
    let requests = names.map(|name| format!("GET / HTTP/1.1\r\nhost: api\r\n{name}: 1\r\n\r\n"));
    let mut connection = pair.send(&requests.concat()).await;
    for name in names {
        let head = read_section(&mut connection).await;
        assert!(head.starts_with("HTTP/1.1 204 Nothing Here\r\n"), "{head}");
        assert!(head.contains(&format!("\r\n{name}: 1\r\n")), "{head}");
        assert!(!head.contains("x-meshpact"), "{head}");
    }
}
