//! Runs the examples, and checks that they behave as the README describes.

use std::{env, path::PathBuf, process::Command};

/// Runs the example `name`, and returns the lines that it prints. `cargo test` builds the examples
/// into a directory next to the test binaries.
fn run_example(name: &str) -> Vec<String> {
    let path: PathBuf = env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name);
    let output = Command::new(&path)
        .output()
        .unwrap_or_else(|error| panic!("{path:?}: {error}; run `cargo build --examples`"));
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

#[test]
fn two_clusters_shows_an_allowed_call_a_denied_one_and_a_hidden_service() {
    let lines = run_example("two_clusters");
    assert!(
        lines[0].starts_with("web calls api: 200 OK: hello, web@west (spiffe://"),
        "{lines:?}"
    );
    let rest = [
        "  allowed by the intention web@west => api (precedence 9)",
        "jobs calls api: 403 Forbidden: RBAC: access denied",
        "  denied by the intention *@west => api (precedence 8)",
        r#"east runs ["api", "billing"]"#,
        r#"west sees ["api"]"#,
    ];
    assert_eq!(lines[1..], rest);
}

#[test]
fn custom_catalog_follows_the_hosts_inventory() {
    assert_eq!(
        run_example("custom_catalog")[1],
        "west sees east's db at 10.0.0.7:5432, 10.0.0.8:5432"
    );
}

#[test]
fn own_proxy_carries_a_call_across_the_peering() {
    let lines = run_example("own_proxy");
    assert!(
        lines.contains(&"inbound: accepted web@west".into()),
        "{lines:?}"
    );
    assert_eq!(lines.last().unwrap(), r#"client: sent "ping", got "ping""#);
}

#[cfg(feature = "axum")]
#[test]
fn axum_server_names_its_caller_and_guards_a_path() {
    let lines = [
        "/basket: 200 OK: the basket of web",
        "/basket/../admin: 403 Forbidden: RBAC: access denied",
    ];
    assert_eq!(run_example("axum_server"), lines);
}

#[test]
fn hyper_client_calls_with_a_pool_and_with_a_manual_connection() {
    assert_eq!(
        run_example("hyper_client"),
        [r#"b"POOLED""#, r#"b"BY HAND""#]
    );
}

#[test]
fn grpc_makes_unary_and_streaming_calls_and_is_denied_with_a_grpc_status() {
    assert_eq!(
        run_example("grpc"),
        [
            "hello to you too, web@west",
            "ONE",
            "TWO",
            "after a deny: Err(PermissionDenied)"
        ]
    );
}

#[test]
fn hub_and_spoke_fails_over_within_a_second_fails_back_and_isolates_spokes() {
    let lines = run_example("hub_and_spoke");
    for line in &lines[1..3] {
        assert!(
            line.rsplit(' ').nth(1).unwrap().parse::<u32>().unwrap() < 1000,
            "{lines:?}"
        );
    }
    assert!(
        lines[4].contains("ledger@south is unknown: there is no such peering"),
        "{lines:?}"
    );
    assert!(lines[5].contains("hub does not export it"), "{lines:?}");
}
