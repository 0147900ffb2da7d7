//! TLS files that are replaced while the server and its clients run.

use std::{fs, sync::Arc, time::Duration};

use meshpact::{Cluster, ErrorKind, Remote, RemoteBuilder, Server};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn serve(cluster: &Cluster, files: &PemFiles) -> meshpact::Result<Server> {
    let server = Server::builder(cluster)
        .tls(&files.certificate, &files.key)
        .client_ca(&files.ca);
    server.bind("127.0.0.1:0").await
}

fn client(address: impl std::fmt::Display, files: &PemFiles) -> RemoteBuilder {
    let client = Remote::builder()
        .address(address)
        .retries(0)
        .ca_file(&files.ca);
    client.client_certificate(&files.certificate, &files.key)
}

/// Files are looked at once a second.
async fn let_a_second_pass() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1)).await;
    tokio::time::resume();
}

fn presenting(files: &PemFiles) -> rustls::ClientConfig {
    let chain = vec![CertificateDer::from_pem_file(&files.certificate).unwrap()];
    gullible(
        Some((chain, PemObject::from_pem_file(&files.key).unwrap())),
        rustls::ALL_VERSIONS,
    )
}

/// The server's certificate, if it serves a request over a new connection.
async fn served_by(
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
    soon(stream.read_u8()).await.ok()?;
    Some(stream.get_ref().1.peer_certificates()?[0].clone())
}

#[tokio::test]
async fn the_server_shows_a_new_certificate_once_it_has_its_key() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt()
        .with_writer(Arc::new(log.reopen().unwrap()))
        .finish();
    let _logging = tracing::subscriber::set_default(logger);
    let warnings = |words| fs::read_to_string(&log).unwrap().matches(words).count();
    let (east, ca) = (cluster("east").await, TestCa::root());
    let files = PemFiles::under(&ca);
    let (server, caller) = (serve(&east, &files).await.unwrap(), presenting(&files));
    let (old, (certificate, key)) = (
        served_by(&server, &caller).await.unwrap(),
        ca.loopback_pair(2101),
    );

    for (written, words) in [
        (&certificate[..200], "is not a PEM certificate"),
        (&certificate, "is not the key of"),
    ] {
        fs::write(&files.certificate, written).unwrap();
        for _ in 0..2 {
            let_a_second_pass().await;
            assert_eq!(served_by(&server, &caller).await.as_ref(), Some(&old));
        }
        assert_eq!(warnings(words), 1);
    }
    fs::remove_file(&files.key).unwrap();
    let_a_second_pass().await;
    assert_eq!(served_by(&server, &caller).await, Some(old));

    fs::write(&files.key, key).unwrap();
    let_a_second_pass().await;
    assert_eq!(
        served_by(&server, &caller).await,
        CertificateDer::from_pem_file(&files.certificate).ok()
    );
}

#[tokio::test]
async fn a_withdrawn_client_ca_admits_nobody_even_with_an_earlier_session() {
    let (east, old, new) = (cluster("east").await, TestCa::root(), TestCa::root());
    let files = PemFiles::under(&old);
    let server = serve(&east, &files).await.unwrap();
    let callers = [&old, &new].map(|ca| presenting(&PemFiles::under(ca)));
    let admitted = async |caller: usize| served_by(&server, &callers[caller]).await.is_some();
    assert_eq!((admitted(0).await, admitted(1).await), (true, false));
    files.trust(&new);
    let_a_second_pass().await;
    assert_eq!((admitted(0).await, admitted(1).await), (false, true));
}

#[tokio::test]
async fn a_client_follows_its_roots_and_its_certificate() {
    let (east, old, new) = (cluster("east").await, TestCa::root(), TestCa::root());
    let (files, new_files) = (PemFiles::under(&old), PemFiles::under(&new));
    let before = serve(&east, &PemFiles::under(&old)).await.unwrap();
    let after = serve(&east, &new_files).await.unwrap();
    let link = Link::to(before.local_addr()).await;
    let remote = client(link.address(), &files).connect().await.unwrap();
    let write = async || remote.intentions().allow("web", "db").await;
    let is_distrusted = async || {
        write()
            .await
            .is_err_and(|error| error.to_string().contains("peer certificate"))
    };

    link.lead_to(after.local_addr());
    eventually(is_distrusted).await;
    files.trust(&new);
    let_a_second_pass().await;
    write().await.unwrap_err();
    files.show(new.loopback_pair(2100));
    let_a_second_pass().await;
    write().await.unwrap();

    link.lead_to(before.local_addr());
    eventually(is_distrusted).await;
}

#[tokio::test]
async fn a_bad_file_at_the_start_is_refused_by_name() {
    let (east, ca) = (cluster("east").await, TestCa::root());
    let server = serve(&east, &PemFiles::under(&ca)).await.unwrap();
    let another_key = ca.loopback_pair(2100).1;
    for (name, text) in [
        ("ca.pem", ""),
        ("cert.pem", "?"),
        ("key.pem", "?"),
        ("key.pem", &another_key),
    ] {
        let files = PemFiles::under(&ca);
        let path = files.ca.with_file_name(name);
        fs::write(&path, text).unwrap();
        let path = path.to_str().unwrap();
        refused(serve(&east, &files).await, ErrorKind::Invalid, path);
        refused(
            client(server.local_addr(), &files).connect().await,
            ErrorKind::Invalid,
            path,
        );
    }
}
