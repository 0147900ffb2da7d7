//! Tests TLS files that are replaced while the server and its clients are running.

use std::{fs, sync::Arc, time::Duration};

use meshpact::{Cluster, ErrorKind, Remote, RemoteBuilder, Server};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn start_server(cluster: &Cluster, files: &PemFiles) -> meshpact::Result<Server> {
    let server = Server::builder(cluster)
        .tls(&files.certificate, &files.key)
        .client_ca(&files.ca);
    server.bind("127.0.0.1:0").await
}

fn client_builder(address: impl std::fmt::Display, files: &PemFiles) -> RemoteBuilder {
    let client = Remote::builder()
        .address(address)
        .retries(0)
        .ca_file(&files.ca);
    client.client_certificate(&files.certificate, &files.key)
}

/// Advances the clock by a second, which is how often TLS files are checked for changes.
async fn advance_to_next_reload() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1)).await;
    tokio::time::resume();
}

/// Returns a client configuration that presents the certificate in `files` and trusts any server.
fn client_tls_config(files: &PemFiles) -> rustls::ClientConfig {
    let chain = vec![CertificateDer::from_pem_file(&files.certificate).unwrap()];
    insecure_client_config(
        Some((chain, PemObject::from_pem_file(&files.key).unwrap())),
        rustls::ALL_VERSIONS,
    )
}

/// Sends a request over a new connection. Returns the server's certificate if the server responds.
async fn served_certificate(
    server: &Server,
    config: &rustls::ClientConfig,
) -> Option<CertificateDer<'static>> {
    let mut stream = tls_connect(server.local_addr(), "127.0.0.1", config.clone())
        .await
        .ok()?;
    stream
        .write_all(b"GET /v1/status/leader HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .await
        .ok()?;
    with_timeout(stream.read_u8()).await.ok()?;
    let (_, connection) = stream.get_ref();
    Some(connection.peer_certificates()?[0].clone())
}

#[tokio::test]
async fn the_server_presents_a_new_certificate_only_once_the_matching_key_is_written() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt()
        .with_writer(Arc::new(log.reopen().unwrap()))
        .finish();
    let _logging = tracing::subscriber::set_default(logger);
    let count_warnings = |message| fs::read_to_string(&log).unwrap().matches(message).count();
    let east = cluster("east").await;
    let ca = TestCa::root();
    let files = PemFiles::issued_by(&ca);
    let server = start_server(&east, &files).await.unwrap();
    let client_config = client_tls_config(&files);
    let old_certificate = served_certificate(&server, &client_config).await.unwrap();
    let (certificate, key) = ca.loopback_certificate(2101);

    for (contents, message) in [
        (&certificate[..200], "is not a PEM certificate"),
        (&certificate, "is not the key of"),
    ] {
        fs::write(&files.certificate, contents).unwrap();
        for _ in 0..2 {
            advance_to_next_reload().await;
            assert_eq!(
                served_certificate(&server, &client_config).await.as_ref(),
                Some(&old_certificate)
            );
        }
        assert_eq!(count_warnings(message), 1);
    }
    fs::remove_file(&files.key).unwrap();
    advance_to_next_reload().await;
    assert_eq!(
        served_certificate(&server, &client_config).await,
        Some(old_certificate)
    );

    fs::write(&files.key, key).unwrap();
    advance_to_next_reload().await;
    assert_eq!(
        served_certificate(&server, &client_config).await,
        CertificateDer::from_pem_file(&files.certificate).ok()
    );
}

#[tokio::test]
async fn a_removed_client_ca_admits_nobody_even_with_an_earlier_tls_session() {
    let east = cluster("east").await;
    let old_ca = TestCa::root();
    let new_ca = TestCa::root();
    let files = PemFiles::issued_by(&old_ca);
    let server = start_server(&east, &files).await.unwrap();
    let callers = [&old_ca, &new_ca].map(|ca| client_tls_config(&PemFiles::issued_by(ca)));
    let is_admitted = async |caller: usize| {
        served_certificate(&server, &callers[caller])
            .await
            .is_some()
    };
    assert_eq!((is_admitted(0).await, is_admitted(1).await), (true, false));
    files.trust(&new_ca);
    advance_to_next_reload().await;
    assert_eq!((is_admitted(0).await, is_admitted(1).await), (false, true));
}

#[tokio::test]
async fn a_client_reloads_its_roots_and_its_certificate() {
    let east = cluster("east").await;
    let old_ca = TestCa::root();
    let new_ca = TestCa::root();
    let files = PemFiles::issued_by(&old_ca);
    let new_files = PemFiles::issued_by(&new_ca);
    let old_server = start_server(&east, &PemFiles::issued_by(&old_ca))
        .await
        .unwrap();
    let new_server = start_server(&east, &new_files).await.unwrap();
    let link = Link::start(old_server.local_addr()).await;
    let remote = client_builder(link.address(), &files)
        .connect()
        .await
        .unwrap();
    let write = async || remote.intentions().allow("web", "db").await;
    let distrusts_server = async || {
        write()
            .await
            .is_err_and(|error| error.to_string().contains("peer certificate"))
    };

    link.forward_to(new_server.local_addr());
    eventually(distrusts_server).await;
    files.trust(&new_ca);
    advance_to_next_reload().await;
    write().await.unwrap_err();
    files.set_certificate(new_ca.loopback_certificate(2100));
    advance_to_next_reload().await;
    write().await.unwrap();

    link.forward_to(old_server.local_addr());
    eventually(distrusts_server).await;
}

#[tokio::test]
async fn an_invalid_file_at_startup_is_refused_with_its_path() {
    let east = cluster("east").await;
    let ca = TestCa::root();
    let server = start_server(&east, &PemFiles::issued_by(&ca))
        .await
        .unwrap();
    let (_, another_key) = ca.loopback_certificate(2100);
    for (name, text) in [
        ("ca.pem", ""),
        ("cert.pem", "?"),
        ("key.pem", "?"),
        ("key.pem", &another_key),
    ] {
        let files = PemFiles::issued_by(&ca);
        let path = files.ca.with_file_name(name);
        fs::write(&path, text).unwrap();
        let path = path.to_str().unwrap();
        assert_error(start_server(&east, &files).await, ErrorKind::Invalid, path);
        assert_error(
            client_builder(server.local_addr(), &files).connect().await,
            ErrorKind::Invalid,
            path,
        );
    }
}
