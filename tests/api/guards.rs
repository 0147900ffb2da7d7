//! Tests what protects the API's listener: checks on browser requests and bind addresses, TLS, and
//! the limits on connections, bodies and blocking queries.

use std::path::PathBuf;

use meshpact::{ErrorKind, Remote, Server};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use tempfile::TempDir;

use crate::{harness::*, support::*};

/// A directory with a root in `ca.pem`, a certificate for 127.0.0.1 signed by that root in
/// `cert.pem`, and the certificate's key in `key.pem`.
struct Pki {
    directory: TempDir,
}

impl Pki {
    fn new() -> Self {
        let pki = Self {
            directory: TempDir::new().unwrap(),
        };
        let root_key = KeyPair::generate().unwrap();
        let key = KeyPair::generate().unwrap();
        let mut root = params_with_uris(&[]);
        root.distinguished_name
            .push(rcgen::DnType::CommonName, "root");
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = root.self_signed(&root_key).unwrap().pem();
        let leaf = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        let cert = leaf
            .signed_by(&key, &Issuer::new(root, root_key))
            .unwrap()
            .pem();
        for (name, pem) in [("ca", ca), ("cert", cert), ("key", key.serialize_pem())] {
            std::fs::write(pki.file(name), pem).unwrap();
        }
        pki
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name).with_extension("pem")
    }
}

#[tokio::test]
async fn cross_site_requests_and_unknown_host_names_are_refused() {
    let east = cluster("east").await;
    let server = Server::builder(&east)
        .allow_host("mesh.test")
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let own_origin = format!("http://{}", server.local_addr());
    for (name, value, status) in [
        ("host", "localhost:1", 200),
        ("host", "[::1]:1", 200),
        ("host", "MESH.test", 200),
        ("host", "other.test", 403),
        ("host", "0.0.0.0:1", 403),
        ("host", "localhost.other.test", 403),
        ("origin", own_origin.as_str(), 200),
        ("origin", "http://other.test", 403),
        ("origin", "http://127.0.0.1:1", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "none", 200),
        ("sec-fetch-site", "same-site", 403),
        ("sec-fetch-site", "cross-site", 403),
    ] {
        let reply = send_request(
            server.local_addr(),
            "GET",
            "agent/self",
            &[(name, value)],
            String::new(),
        )
        .await;
        assert_eq!(reply.status, status, "{name}: {value}");
    }
}

#[tokio::test]
async fn an_address_beyond_loopback_is_refused_before_it_is_bound() {
    // The port is already in use, so an attempt to bind it would fail with a different error.
    let east = cluster("east").await;
    let pki = Pki::new();
    let (socket, taken) = closed_port();
    let _listener = socket.listen(1).unwrap();
    for server in [
        Server::builder(&east),
        Server::builder(&east).tls(pki.file("cert"), pki.file("key")),
    ] {
        let error = assert_error(
            server.bind(("0.0.0.0", taken.port())).await,
            ErrorKind::Denied,
            "would control the cluster",
        );
        assert_eq!(error.setting(), Some("insecure_allow_remote"));
    }
    let without_tls = Server::builder(&east).client_ca(pki.file("ca"));
    assert_error(
        without_tls.bind("127.0.0.1:0").await,
        ErrorKind::Invalid,
        "need HTTPS",
    );
}

#[tokio::test]
async fn https_is_verified_by_the_client() {
    let east = cluster("east").await;
    let pki = Pki::new();
    let other_pki = Pki::new();
    let server = Server::builder(&east)
        .tls(pki.file("cert"), pki.file("key"))
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let client = Remote::builder().address(server.local_addr());
    assert_error(
        client.clone().connect().await,
        ErrorKind::Unavailable,
        "no answer",
    );
    assert_error(
        client.clone().ca_file(other_pki.file("ca")).connect().await,
        ErrorKind::Unavailable,
        "certificate",
    );
    let remote = client.ca_file(pki.file("ca")).connect().await.unwrap();
    remote.intentions().allow("web", "db").await.unwrap();
    echo_service(&east, "db").await;
    assert!(can_call(&remote.workload("web").await.unwrap(), "db").await);
}

#[tokio::test]
async fn a_client_certificate_must_chain_to_the_configured_client_ca() {
    let east = cluster("east").await;
    let pki = Pki::new();
    let client_pki = Pki::new();
    let server = Server::builder(&east)
        .tls(pki.file("cert"), pki.file("key"))
        .client_ca(client_pki.file("ca"));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let client = Remote::builder()
        .address(server.local_addr())
        .ca_file(pki.file("ca"));
    let connect_presenting = |pki: &Pki| {
        client
            .clone()
            .client_certificate(pki.file("cert"), pki.file("key"))
            .connect()
    };
    assert_error(
        client.clone().connect().await,
        ErrorKind::Unavailable,
        "no answer",
    );
    assert_error(
        connect_presenting(&pki).await,
        ErrorKind::Unavailable,
        "no answer",
    );
    assert_eq!(
        connect_presenting(&client_pki).await.unwrap().datacenter(),
        "east"
    );
    let without_tls = client.address(format!("http://{}", server.local_addr()));
    let without_tls =
        without_tls.client_certificate(client_pki.file("cert"), client_pki.file("key"));
    assert_error(
        without_tls.connect().await,
        ErrorKind::Invalid,
        "needs HTTPS",
    );
}

#[tokio::test]
async fn connections_beyond_the_limit_are_closed() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let mut limits = meshpact::Limits::default();
    limits.max_connections = 1;
    let api = Api::from_builder(cluster_builder("east").limits(limits)).await;
    let connect_and_request = async || {
        let mut socket = tokio::net::TcpStream::connect(api.address()).await.unwrap();
        socket
            .write_all(b"GET /v1/status/leader HTTP/1.1\r\nHost: localhost\r\n\r\n")
            .await
            .unwrap();
        with_timeout(socket.read_u8()).await.map(|_| socket)
    };
    let first = connect_and_request().await.unwrap();
    assert!(connect_and_request().await.is_err());
    assert_eq!(
        metric_value(api.server.metrics(), "meshpact_connections_shed_total"),
        1.0
    );
    drop(first);
    eventually(async || connect_and_request().await.is_ok()).await;
}

#[tokio::test]
async fn an_unauthenticated_connection_that_is_evicted_is_counted_as_shed() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let api = Api::from_builder(
        cluster_builder("east").limits(limits(|limits| limits.max_connections = 16)),
    )
    .await;
    let mut connections = Vec::new();
    for _ in 0..16 {
        let mut socket = tokio::net::TcpStream::connect(api.address()).await.unwrap();
        socket
            .write_all(b"GET /v1/status/leader HTTP/1.1\r\nHost: localhost\r\n\r\n")
            .await
            .unwrap();
        with_timeout(socket.read_u8()).await.unwrap();
        connections.push(socket);
    }
    with_timeout(connections[0].read_to_end(&mut Vec::new()))
        .await
        .unwrap();
    assert_eq!(
        metric_value(api.server.metrics(), "meshpact_connections_shed_total"),
        1.0
    );
}

#[tokio::test]
async fn request_bodies_and_blocking_queries_obey_their_limits() {
    let small_limits = limits(|limits| {
        limits.max_request_bytes = 1000;
        limits.max_waiting_queries = 1;
    });
    let api = Api::from_builder(cluster_builder("east").limits(small_limits)).await;
    api.request("PUT", "kv/a", "x".repeat(1001).into())
        .await
        .assert_status_and_body(413, "over 1000 bytes");
    api.put("kv/a", "x".repeat(1000).into()).await;
    let query = || api.get("kv/a?index=1000000");
    let refusal = tokio::select! {
        reply = query() => reply,
        reply = query() => reply,
    };
    refusal.assert_status_and_body(429, "max_waiting_queries (1)");
}

#[tokio::test]
async fn a_large_blocking_query_counts_as_several_against_the_limit() {
    let api = Api::from_builder(
        cluster_builder("east").limits(limits(|limits| limits.max_waiting_queries = 7)),
    )
    .await;
    api.get(&format!("catalog/services?{}", "&a".repeat(257)))
        .await
        .assert_status_and_body(413, "over 256 parameters");
    let long_path = format!("catalog/services?index=1000000&a={}", "x".repeat(3 << 13));
    let refusal = tokio::select! {
        reply = api.get(&long_path) => reply,
        reply = api.get(&long_path) => reply,
    };
    refusal.assert_status_and_body(429, "max_waiting_queries (7)");
}

#[tokio::test]
async fn anonymous_blocking_queries_do_not_use_the_slots_of_authenticated_clients() {
    let api = Api::start_with_acls(
        cluster_builder("east").limits(limits(|limits| limits.max_waiting_queries = 1)),
    )
    .await;
    let blocking_query = |token| {
        Box::pin(api.request_with_token(
            token,
            "GET",
            "catalog/services?index=1000000",
            serde_json::Value::Null,
        ))
    };
    let (refusal, _, _still_blocking) =
        futures_util::future::select_all([blocking_query(""), blocking_query("")]).await;
    refusal.assert_status_and_body(429, "max_waiting_queries (1)");
    assert_eq!(
        api.get("catalog/services?index=1000000&wait=10ms")
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn slow_anonymous_uploads_are_limited_and_do_not_block_a_writer() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let mut slow_uploads = Vec::new();
    // The server reads at most 128 bodies at once from anonymous clients.
    for _ in 0..129 {
        let mut socket = tokio::net::TcpStream::connect(api.address()).await.unwrap();
        slow_uploads.push(Box::pin(async move {
            raw_http(
                &mut socket,
                "PUT /v1/kv/a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nx",
            )
            .await
        }));
    }
    let ((status, _), _, _unfinished) = futures_util::future::select_all(slow_uploads).await;
    assert_eq!(status, 429);
    assert_eq!(api.put("kv/a", "x".into()).await, true);
}
