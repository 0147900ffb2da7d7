//! Tests how `EtcdStore` connects: validation of its settings, TLS, and user authentication.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use meshpact::{
    ErrorKind,
    parts::{EtcdStore, Store},
};

use super::{
    members::{Etcd, Options},
    read_changes,
};
use crate::{
    api::closed_port,
    store_contract::{contents, put},
    support::*,
};

#[tokio::test]
async fn bad_settings_are_refused_before_anything_is_dialed() {
    let (_socket, address) = closed_port();
    let files = PemFiles::issued_by(&TestCa::root());
    let builder_for = |scheme| EtcdStore::builder(format!("{scheme}{address}"));
    let missing = files.ca.with_file_name("missing");
    for (builder, message) in [
        (EtcdStore::builder(""), "is not host:port"),
        (builder_for("unix://"), "is not host:port"),
        (builder_for("http://name:hunter2@"), "cannot hold a user"),
        (builder_for("https://"), "needs a CA file"),
        (builder_for("http://").ca_file(&files.ca), "needs HTTPS"),
        (
            builder_for("").client_certificate(&files.certificate, &files.key),
            "needs a CA file",
        ),
        (builder_for("").ca_file(&missing), "missing"),
        (builder_for("").user("name", &missing), "missing"),
        (
            builder_for("").user("name", &files.ca),
            "more than one line",
        ),
        (builder_for("").prefix(""), "prefix is empty"),
    ] {
        let debug_output = format!("{builder:?}");
        let error = assert_error(builder.connect().await, ErrorKind::Invalid, message);
        assert!(!format!("{debug_output}{error}").contains("hunter2"));
    }
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn both_ends_are_verified_and_replaced_files_are_used() {
    let old = TestCa::root();
    let new = TestCa::root();
    let mut etcd = Etcd::start_with(
        1,
        Options {
            tls: Some(PemFiles::issued_by(&old)),
            ..Options::default()
        },
    )
    .await;
    let files = PemFiles::issued_by(&old);
    let other_ca_files = PemFiles::issued_by(&new);
    let connect = |roots: &PemFiles, identity: &PemFiles| {
        let builder = EtcdStore::builder(etcd.address(0)).ca_file(&roots.ca);
        builder
            .client_certificate(&identity.certificate, &identity.key)
            .connect()
    };
    let store = connect(&files, &files).await.unwrap();
    store.commit(put("a", "1")).await.unwrap();
    let (server_rejected, client_rejected) = tokio::join!(
        connect(&other_ca_files, &files),
        connect(&files, &other_ca_files)
    );
    assert_error(server_rejected, ErrorKind::Unavailable, "peer certificate");
    // Which alert etcd sends depends on the version of Go that it was built with.
    let alert = assert_error(
        client_rejected,
        ErrorKind::Unavailable,
        "received fatal alert",
    )
    .to_string();
    assert!(
        alert.contains("BadCertificate") || alert.contains("UnknownCA"),
        "{alert}"
    );

    for end in [etcd.tls(), &files] {
        end.trust(&new);
        end.set_certificate(new.loopback_certificate(2050));
    }
    etcd.restart(0);
    eventually(async || store.snapshot().await.is_ok()).await;
    assert_eq!(contents(&store).await, ["a=1"]);
    let expiries = store.certificate_expiries();
    let in_2050 = SystemTime::UNIX_EPOCH + Duration::from_secs(2_524_608_000);
    assert_eq!(expiries[0].name, files.ca.to_string_lossy());
    assert_eq!(
        expiries[1],
        meshpact::parts::Expiry::new(files.certificate.to_string_lossy(), in_2050)
    );
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_user_needs_its_password_and_the_whole_prefix() {
    let mut etcd = Etcd::start(1).await;
    let writer = etcd.add_user("writer", "readwrite", "meshpact/").await;
    let reader = etcd.add_user("reader", "read", "meshpact/").await;
    let connected_before_auth = etcd
        .builder()
        .user("writer", &writer)
        .connect()
        .await
        .unwrap();
    etcd.enable_auth().await;
    connected_before_auth.commit(put("a", "1")).await.unwrap();
    assert!(!format!("{connected_before_auth:?}").contains("password"));

    for (builder, message) in [
        (etcd.builder(), "requires a user"),
        (etcd.builder().user("writer", &reader), "name or password"),
        (etcd.builder().user("reader", &reader), "readwrite"),
        (
            etcd.builder().user("writer", &writer).prefix("other"),
            "readwrite",
        ),
    ] {
        assert_error(builder.connect().await, ErrorKind::Denied, message);
    }
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn an_invalidated_auth_token_is_renewed_with_the_current_password_file() {
    let mut etcd = Etcd::start(1).await;
    let password = etcd.add_user("mesh", "readwrite", "meshpact/").await;
    etcd.enable_auth().await;
    let store = etcd
        .builder()
        .user("mesh", &password)
        .connect()
        .await
        .unwrap();
    let mut position = store.snapshot().await.unwrap().revision;
    let mut assert_write_reaches_feed = async || {
        let end = store.commit(put("a", "1")).await.unwrap().revision;
        assert_eq!(read_changes(&store, position, end).await.len(), 1);
        position = end;
    };

    // Deleting and recreating the user invalidates its auth tokens. The role keeps its permissions.
    etcd.etcdctl(&["user", "delete", "mesh"]).await;
    etcd.etcdctl(&["user", "add", "mesh:another"]).await;
    etcd.etcdctl(&["user", "grant-role", "mesh", "mesh"]).await;
    assert_error(
        store.snapshot().await,
        ErrorKind::Denied,
        "name or password",
    );
    fs::write(&password, "another").unwrap();
    eventually(async || store.snapshot().await.is_ok()).await;
    assert_write_reaches_feed().await;

    // Restarting etcd also invalidates the tokens, and ends the watch as well.
    etcd.restart(0);
    etcd.wait_until_healthy().await;
    assert_write_reaches_feed().await;
}
