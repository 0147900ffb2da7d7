//! Settings, TLS and users.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use meshpact::{
    ErrorKind,
    parts::{EtcdStore, Store},
};

use super::{
    feed,
    members::{Etcd, Options},
};
use crate::{
    api::closed_port,
    store_contract::{contents, put},
    support::*,
};

#[tokio::test]
async fn bad_settings_are_refused_before_anything_is_dialed() {
    let ((_socket, address), files) = (closed_port(), PemFiles::under(&TestCa::root()));
    let (at, missing) = (
        |scheme| EtcdStore::builder(format!("{scheme}{address}")),
        files.ca.with_file_name("missing"),
    );
    for (builder, words) in [
        (EtcdStore::builder(""), "is not host:port"),
        (at("unix://"), "is not host:port"),
        (at("http://name:hunter2@"), "cannot hold a user"),
        (at("https://"), "needs a CA file"),
        (at("http://").ca_file(&files.ca), "needs HTTPS"),
        (
            at("").client_certificate(&files.certificate, &files.key),
            "needs a CA file",
        ),
        (at("").ca_file(&missing), "missing"),
        (at("").user("name", &missing), "missing"),
        (at("").user("name", &files.ca), "more than one line"),
        (at("").prefix(""), "prefix is empty"),
    ] {
        let shown = format!("{builder:?}");
        let error = refused(builder.connect().await, ErrorKind::Invalid, words);
        assert!(!format!("{shown}{error}").contains("hunter2"));
    }
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn both_ends_are_verified_and_replaced_files_are_used() {
    let (old, new) = (TestCa::root(), TestCa::root());
    let mut etcd = Etcd::start_with(
        1,
        Options {
            tls: Some(PemFiles::under(&old)),
            ..Options::default()
        },
    )
    .await;
    let (files, stranger) = (PemFiles::under(&old), PemFiles::under(&new));
    let connect = |roots: &PemFiles, own: &PemFiles| {
        let builder = EtcdStore::builder(etcd.address(0)).ca_file(&roots.ca);
        builder
            .client_certificate(&own.certificate, &own.key)
            .connect()
    };
    let store = connect(&files, &files).await.unwrap();
    store.commit(put("a", "1")).await.unwrap();
    let (distrustful, distrusted) =
        tokio::join!(connect(&stranger, &files), connect(&files, &stranger));
    refused(distrustful, ErrorKind::Unavailable, "peer certificate");
    // The alert depends on the version of Go that etcd was built with.
    let alert = refused(distrusted, ErrorKind::Unavailable, "received fatal alert").to_string();
    assert!(
        alert.contains("BadCertificate") || alert.contains("UnknownCA"),
        "{alert}"
    );

    for end in [etcd.tls(), &files] {
        end.trust(&new);
        end.show(new.loopback_pair(2050));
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
    let early = etcd
        .builder()
        .user("writer", &writer)
        .connect()
        .await
        .unwrap();
    etcd.require_users().await;
    early.commit(put("a", "1")).await.unwrap();
    assert!(!format!("{early:?}").contains("password"));

    for (builder, words) in [
        (etcd.builder(), "requires a user"),
        (etcd.builder().user("writer", &reader), "name or password"),
        (etcd.builder().user("reader", &reader), "readwrite"),
        (
            etcd.builder().user("writer", &writer).prefix("other"),
            "readwrite",
        ),
    ] {
        refused(builder.connect().await, ErrorKind::Denied, words);
    }
}

#[tokio::test]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_token_that_has_ended_is_replaced_with_the_password_now_in_the_file() {
    let mut etcd = Etcd::start(1).await;
    let password = etcd.add_user("mesh", "readwrite", "meshpact/").await;
    etcd.require_users().await;
    let store = etcd
        .builder()
        .user("mesh", &password)
        .connect()
        .await
        .unwrap();
    let mut position = store.snapshot().await.unwrap().revision;
    let mut writes_and_is_fed = async || {
        let end = store.commit(put("a", "1")).await.unwrap().revision;
        assert_eq!(feed(&store, position, end).await.len(), 1);
        position = end;
    };

    // This ends the user's tokens. The role keeps its rights.
    etcd.ctl(&["user", "delete", "mesh"]).await;
    etcd.ctl(&["user", "add", "mesh:another"]).await;
    etcd.ctl(&["user", "grant-role", "mesh", "mesh"]).await;
    refused(
        store.snapshot().await,
        ErrorKind::Denied,
        "name or password",
    );
    fs::write(&password, "another").unwrap();
    eventually(async || store.snapshot().await.is_ok()).await;
    writes_and_is_fed().await;

    // So does this, and the watch too.
    etcd.restart(0);
    etcd.healthy().await;
    writes_and_is_fed().await;
}
