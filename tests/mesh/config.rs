//! Config entries, and the rules within and between them.

use meshpact::{
    ErrorKind::{self, Invalid, Unsupported},
    model::{ConfigEntry, ConfigKind},
    parts::ConfigChange,
};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn is_refused(json: Value, kind: ErrorKind, field: &str, words: &str) {
    assert_eq!(
        refused(ConfigEntry::from_json(json.to_string()), kind, words).field(),
        Some(field)
    );
}

fn intentions(sources: Value) -> Value {
    json!({"Kind": "service-intentions", "Name": "db", "Sources": sources})
}

fn permitting(http: Value) -> Value {
    intentions(json!([{"Name": "web", "Permissions": [{"Action": "allow", "HTTP": http}]}]))
}

fn speaking(protocol: &str) -> ConfigEntry {
    entry(json!({"Kind": "service-defaults", "Name": "db", "Protocol": protocol}))
}

#[test]
fn an_entry_is_written_as_consul_writes_it_whichever_way_it_was_spelt() {
    let written = entry(json!({
        "kind": "service-intentions", "name": "db", "meta": {"Some_Key": "v"}, "hash": null, "create_index": 0,
        "sources": [
            {"name": "*", "action": "deny", "peer": "", "permissions": null},
            {"name": "web", "sameness_group": "all", "permissions": [{"action": "allow", "http": {"path_prefix": "/", "methods": ["get"]}}]},
        ],
    }));
    let canonical = json!({
        "Kind": "service-intentions", "Name": "db", "Meta": {"Some_Key": "v"}, "CreateIndex": 0, "ModifyIndex": 0,
        "Sources": [
            {"Name": "web", "SamenessGroup": "all", "Precedence": 9, "Type": "consul",
             "Permissions": [{"Action": "allow", "HTTP": {"PathPrefix": "/", "Methods": ["GET"]}}]},
            {"Name": "*", "Action": "deny", "Precedence": 8, "Type": "consul"},
        ],
    });
    assert_eq!(serde_json::to_value(&written).unwrap(), canonical);
    assert_eq!(entry(canonical), written);
}

#[test]
fn the_other_kinds_read_back_as_they_were_written() {
    for mut json in [
        json!({"Kind": "exported-services", "Name": "default", "Services": [{"Name": "*", "Namespace": "*", "Consumers": [{"Peer": "west"}]}]}),
        json!({"Kind": "sameness-group", "Name": "all", "IncludeLocal": true, "Members": [{"Peer": "west"}, {"Partition": "stores"}]}),
        json!({"Kind": "service-defaults", "Name": "db", "Namespace": "shop", "Protocol": "grpc", "MeshGateway": {"Mode": "remote"}}),
        json!({"Kind": "mesh", "Name": "mesh", "TLS": {"Incoming": {"TLSMinVersion": "TLSv1_3"}}, "HTTP": {"SanitizeXForwardedClientCert": true}}),
    ] {
        (json["CreateIndex"], json["ModifyIndex"]) = (3.into(), 4.into());
        assert_eq!(serde_json::to_value(entry(json.clone())).unwrap(), json);
    }
}

#[test]
fn a_bad_source_is_named() {
    let web = json!({"Name": "web", "Action": "allow"});
    let with = |key: &str, value: Value| {
        let mut source = web.clone();
        source[key] = value;
        intentions(json!([{"Name": "first", "Action": "deny"}, source]))
    };
    is_refused(intentions(json!([])), Invalid, "Sources", "at least one");
    is_refused(
        intentions(json!([web, web])),
        Invalid,
        "Sources[1]",
        "same callers",
    );
    is_refused(
        with("Acton", "allow".into()),
        Invalid,
        "Sources[1].Acton",
        "did you mean Action?",
    );
    is_refused(
        with("Action", "alow".into()),
        Invalid,
        "Sources[1].Action",
        "did you mean allow?",
    );
    is_refused(
        with("Action", Value::Null),
        Invalid,
        "Sources[1].Action",
        "exactly one of Action and Permissions",
    );
    is_refused(
        with("Name", "web*".into()),
        Invalid,
        "Sources[1].Name",
        "may not contain",
    );
    is_refused(
        with("Name", 7.into()),
        Invalid,
        "Sources[1].Name",
        "expected text in quotes",
    );
    is_refused(
        with("Namespace", "*".into()),
        Invalid,
        "Sources[1].Name",
        "must be *",
    );
    is_refused(
        with("Peer", "*".into()),
        Invalid,
        "Sources[1].Peer",
        "peer name",
    );
    is_refused(
        intentions(json!([{"Name": "a", "Peer": "b", "Partition": "c", "Action": "deny"}])),
        Invalid,
        "Sources[0]",
        "at most one",
    );
}

#[test]
fn a_bad_permission_is_named() {
    let header = |matcher: Value| json!({"Header": [matcher]});
    for (http, field, words) in [
        (json!({}), "", "at least one criterion"),
        (
            json!({"PathExact": "/a", "PathPrefix": "/a"}),
            "",
            "at most one",
        ),
        (
            json!({"PathPrefix": "a"}),
            ".PathPrefix",
            "must start with /",
        ),
        (
            json!({"PathRegex": "a)|(b"}),
            ".PathRegex",
            "regular expression",
        ),
        (json!({"Methods": ["GET", "get"]}), ".Methods[1]", "twice"),
        (json!({"Methods": ["FETCH"]}), ".Methods[0]", "not one of"),
        (
            header(json!({"Name": "a", "Exact": ""})),
            ".Header[0]",
            "exactly one of",
        ),
        (
            header(json!({"Name": "a", "Regex": "b", "IgnoreCase": true})),
            ".Header[0].IgnoreCase",
            "cannot go with",
        ),
        (
            header(json!({"Name": "a b", "Present": true})),
            ".Header[0].Name",
            "not a header name",
        ),
    ] {
        is_refused(
            permitting(http),
            Invalid,
            &format!("Sources[0].Permissions[0].HTTP{field}"),
            words,
        );
    }
    let mut to_all = permitting(json!({"PathPrefix": "/"}));
    to_all["Name"] = "*".into();
    is_refused(
        to_all,
        Invalid,
        "Sources[0].Permissions",
        "destination is *",
    );
}

#[test]
fn other_bad_entries_are_named() {
    let exports =
        |name, item| json!({"Kind": "exported-services", "Name": name, "Services": [item]});
    is_refused(json!({"Name": "a"}), Invalid, "Kind", "is required");
    is_refused(
        json!({"Kind": "service-default", "Name": "a"}),
        Invalid,
        "Kind",
        "did you mean service-defaults?",
    );
    is_refused(
        json!({"Kind": "service-defaults", "Name": "*"}),
        Invalid,
        "Name",
        "cannot be named *",
    );
    is_refused(
        json!({"Kind": "mesh", "name": "mesh", "Name": "mesh"}),
        Invalid,
        "Name",
        "more than once",
    );
    is_refused(
        exports("other", json!({"Name": "a", "Consumers": [{"Peer": "b"}]})),
        Invalid,
        "Name",
        r#"must be "default""#,
    );
    is_refused(
        exports("default", json!({"Name": "a"})),
        Invalid,
        "Services[0].Consumers",
        "at least one",
    );
    is_refused(
        exports("default", json!({"Name": "a", "Consumers": [{}]})),
        Invalid,
        "Services[0].Consumers[0]",
        "exactly one",
    );
    is_refused(
        json!({"Kind": "sameness-group", "Name": "a", "Members": [{}]}),
        Invalid,
        "Members[0]",
        "exactly one",
    );
    let versions = json!({"Incoming": {"TLSMinVersion": "TLSv1_3", "TLSMaxVersion": "TLSv1_2"}});
    is_refused(
        json!({"Kind": "mesh", "TLS": versions}),
        Invalid,
        "TLS.Incoming.TLSMaxVersion",
        "not below",
    );
}

#[test]
fn a_field_that_would_change_access_is_refused_and_one_that_tunes_envoy_is_warned_about() {
    let defaults =
        |key: &str, value: Value| json!({"Kind": "service-defaults", "Name": "db", key: value});
    for (key, value) in [
        ("MutualTLSMode", json!("permissive")),
        ("EnvoyExtensions", json!([{"Name": "builtin/ext-authz"}])),
        ("ExternalSNI", json!("a")),
    ] {
        is_refused(defaults(key, value), Unsupported, key, "not supported");
    }
    let mut with_jwt = intentions(json!([{"Name": "web", "Action": "allow"}]));
    with_jwt["JWT"] = json!({"Providers": [{"Name": "okta"}]});
    is_refused(with_jwt, Unsupported, "JWT", "not supported");

    assert!(entry(defaults("Expose", json!({}))).warnings().is_empty());
    let warnings = entry(defaults(
        "BalanceInboundConnections",
        json!("exact_balance"),
    ))
    .warnings();
    assert_eq!(
        warnings,
        ["service-defaults db: BalanceInboundConnections is stored but has no effect"]
    );
}

#[tokio::test]
async fn permissions_need_an_http_protocol_before_and_after() {
    let config = cluster("east").await.config();
    let rules = entry(permitting(json!({"PathPrefix": "/"})));
    refused(
        config.write(rules.clone()).await,
        Invalid,
        "must set Protocol to http",
    );
    config
        .apply([rules.clone(), speaking("http")].map(ConfigChange::put))
        .await
        .unwrap();
    refused(
        config.write(speaking("tcp")).await,
        Invalid,
        "must set Protocol to http",
    );
    refused(
        config.delete(speaking("http").key().clone()).await,
        Invalid,
        "must set Protocol to http",
    );
    config
        .apply([
            ConfigChange::put(speaking("tcp")),
            ConfigChange::delete(rules.key().clone()),
        ])
        .await
        .unwrap();
}

#[tokio::test]
async fn a_group_exists_while_it_is_used_and_shares_no_member() {
    let config = cluster("east").await.config();
    let group = |name| {
        entry(
            json!({"Kind": "sameness-group", "Name": name, "IncludeLocal": true, "Members": [{"Peer": "west"}]}),
        )
    };
    let user = entry(intentions(
        json!([{"Name": "web", "SamenessGroup": "all", "Action": "allow"}]),
    ));
    refused(
        config.write(user.clone()).await,
        Invalid,
        "sameness-group all does not exist",
    );
    config
        .apply([user, group("all")].map(ConfigChange::put))
        .await
        .unwrap();
    refused(
        config.delete(group("all").key().clone()).await,
        ErrorKind::Conflict,
        "still used by service-intentions db",
    );
    refused(
        config.write(group("other")).await,
        Invalid,
        "west is already a member of sameness-group all",
    );
}

#[tokio::test]
async fn an_index_changes_only_with_the_entry_and_guards_a_write() {
    let config = cluster("east").await.config();
    let stored = config.get(speaking("tcp").key().clone()).await.unwrap();
    let index = || Option::as_ref(&stored.get()).unwrap().modify_index();
    config
        .apply([ConfigChange::put(speaking("tcp")).if_index(0)])
        .await
        .unwrap();
    let first = index();
    config.write(speaking("tcp")).await.unwrap();
    assert_eq!(index(), first);

    config
        .apply([ConfigChange::put(speaking("http")).if_index(first)])
        .await
        .unwrap();
    assert_eq!(
        serde_json::to_value(&*stored.get()).unwrap()["CreateIndex"],
        first
    );
    for stale in [0, first] {
        refused(
            config
                .apply([ConfigChange::put(speaking("grpc")).if_index(stale)])
                .await,
            ErrorKind::Conflict,
            "changed meanwhile",
        );
    }
}

#[tokio::test]
async fn a_large_set_is_checked_whole_before_any_of_it_is_written() {
    let config = cluster("east").await.config();
    let many = || {
        (0..300)
            .map(|number| entry(json!({"Kind": "service-defaults", "Name": format!("s{number}")})))
    };
    let spoilt = many().chain([entry(permitting(json!({"PathPrefix": "/"})))]);
    refused(
        config.apply(spoilt.map(ConfigChange::put)).await,
        Invalid,
        "service-intentions db",
    );
    let stored = config.list(ConfigKind::ServiceDefaults).await.unwrap();
    assert!(stored.get().is_empty());
    config.apply(many().map(ConfigChange::put)).await.unwrap();
    assert_eq!(stored.get().len(), 300);
}
