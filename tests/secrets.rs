//! Checks that no secret appears in `Debug` output, errors or logs.
//!
//! The test installs a global tracing subscriber, so it needs a test binary of its own.

mod support;

use std::{fmt::Write as _, fs, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::{
    Target, Token,
    parts::{Authority, MemoryStore, Store},
};
use regex::Regex;
use support::*;

#[tokio::test]
async fn nothing_that_is_printed_holds_a_secret_or_a_key() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(Arc::new(log.reopen().unwrap()))
        .init();
    let ca = TestCa::root();
    let store = MemoryStore::new();
    let mut printed = String::new();
    let authority_builder =
        Authority::builder("east").existing(&format!("{}{}", ca.chain, ca.key), &ca.key);
    write!(
        printed,
        "{authority_builder:?} {:?}",
        Authority::builder("east")
            .existing(&ca.key, &ca.key[..100])
            .build()
    )
    .unwrap();
    let east = ca.cluster("east").await;
    let west = cluster_builder("west")
        .store(store.clone())
        .start()
        .await
        .unwrap();

    let token = east.peerings().generate_token("west").await.unwrap();
    let json = String::from_utf8(STANDARD.decode(token.expose()).unwrap()).unwrap();
    let find = |pattern: &str, text: &str| {
        Regex::new(pattern).unwrap().captures(text).unwrap()[1].to_owned()
    };
    let establishment_secret = find(r#""EstablishmentSecret":"([^"]+)""#, &json);
    west.peerings().establish("east", &token).await.unwrap();
    let reuse_error = cluster("north")
        .await
        .peerings()
        .establish("east", &token)
        .await
        .unwrap_err();
    let wrong_field_error = STANDARD
        .encode(format!(r#"{{"CA": "{establishment_secret}"}}"#))
        .parse::<Token>()
        .unwrap_err();
    let truncation_error = token.expose()[..token.expose().len() - 8]
        .parse::<Token>()
        .unwrap_err();

    let db = listener(&east, "db").await;
    let web = workload(&west, "web").await;
    write!(printed, "{db:?}").unwrap();
    serve_echo(db);
    export_and_allow(&east, "db", "west").await;
    let stream = web.connect(Target::peer("east", "db")).await.unwrap();
    let peerings = west.peerings().list().await.unwrap();
    let snapshot = store.snapshot().await.unwrap();
    let request = meshpact::EstablishRequest::new("east".parse().unwrap(), token.clone());
    write!(
        printed,
        "{request:?} {reuse_error:?} {wrong_field_error:?} {truncation_error:?} \
         {east:?} {web:?} {stream:?}"
    )
    .unwrap();
    write!(
        printed,
        "{peerings:?} {store:?} {snapshot:?} {:?}",
        ca.authority("east")
    )
    .unwrap();
    east.peerings().delete("west").await.unwrap();

    let stored: String = snapshot
        .entries
        .iter()
        .map(|entry| String::from_utf8_lossy(&entry.value))
        .collect();
    let secrets = [
        establishment_secret,
        token.expose()[token.expose().len() - 150..][..40].to_owned(),
        find(r#""Secret":"([^"]+)""#, &stored),
        find(r"PRIVATE KEY-----\\n.{48}(.{16})", &stored),
        find(r"PRIVATE KEY-----\n.{48}(.{16})", &ca.key),
    ];
    let logged = fs::read_to_string(log.path()).unwrap();
    assert!(
        logged.contains("TRACE h2::"),
        "the log should reach down to the frames"
    );
    for secret in secrets {
        assert!(
            !printed.contains(&secret) && !logged.contains(&secret),
            "{secret} is shown"
        );
    }
}
