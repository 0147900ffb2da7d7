//! Tests the parsing and validation of config entries, including the rules that span entries.

use meshpact::{
    ErrorKind::{self, Invalid, Unsupported},
    model::{ConfigEntry, ConfigKind},
    parts::ConfigChange,
};
use serde_json::{Value, json};

use crate::support::*;

/// Asserts that parsing `json` fails with an error of `kind` that is about `field` and contains
/// `message`.
#[track_caller]
fn assert_entry_rejected(json: Value, kind: ErrorKind, field: &str, message: &str) {
    assert_eq!(
        assert_error(ConfigEntry::from_json(json.to_string()), kind, message).field(),
        Some(field)
    );
}

fn intentions(sources: Value) -> Value {
    json!({"Kind": "service-intentions", "Name": "db", "Sources": sources})
}

/// Returns an entry that lets `web` send `db` the requests that match `http`.
fn intentions_allowing(http: Value) -> Value {
    intentions(json!([{"Name": "web", "Permissions": [{"Action": "allow", "HTTP": http}]}]))
}

fn db_defaults(protocol: &str) -> ConfigEntry {
    entry_from_json(json!({"Kind": "service-defaults", "Name": "db", "Protocol": protocol}))
}

#[test]
fn an_entry_is_serialised_in_consuls_canonical_form_whatever_its_key_style() {
    let written = entry_from_json(json!({
        "kind": "service-intentions",
        "name": "db",
        "meta": {"Some_Key": "v"},
        "hash": null,
        "create_index": 0,
        "sources": [
            {"name": "*", "action": "deny", "peer": "", "permissions": null},
            {
                "name": "web",
                "sameness_group": "all",
                "permissions": [
                    {"action": "allow", "http": {"path_prefix": "/", "methods": ["get"]}},
                ],
            },
        ],
    }));
    let canonical = json!({
        "Kind": "service-intentions",
        "Name": "db",
        "Meta": {"Some_Key": "v"},
        "CreateIndex": 0,
        "ModifyIndex": 0,
        "Sources": [
            {
                "Name": "web",
                "SamenessGroup": "all",
                "Precedence": 9,
                "Type": "consul",
                "Permissions": [
                    {"Action": "allow", "HTTP": {"PathPrefix": "/", "Methods": ["GET"]}},
                ],
            },
            {"Name": "*", "Action": "deny", "Precedence": 8, "Type": "consul"},
        ],
    });
    assert_eq!(serde_json::to_value(&written).unwrap(), canonical);
    assert_eq!(entry_from_json(canonical), written);
}

#[test]
fn other_entry_kinds_round_trip() {
    for mut json in [
        json!({
            "Kind": "exported-services",
            "Name": "default",
            "Services": [{"Name": "*", "Namespace": "*", "Consumers": [{"Peer": "west"}]}],
        }),
        json!({
            "Kind": "sameness-group",
            "Name": "all",
            "IncludeLocal": true,
            "Members": [{"Peer": "west"}, {"Partition": "stores"}],
        }),
        json!({
            "Kind": "service-defaults",
            "Name": "db",
            "Namespace": "shop",
            "Protocol": "grpc",
            "MeshGateway": {"Mode": "remote"},
        }),
        json!({
            "Kind": "mesh",
            "Name": "mesh",
            "TLS": {"Incoming": {"TLSMinVersion": "TLSv1_3"}},
            "HTTP": {"SanitizeXForwardedClientCert": true},
        }),
    ] {
        json["CreateIndex"] = 3.into();
        json["ModifyIndex"] = 4.into();
        assert_eq!(
            serde_json::to_value(entry_from_json(json.clone())).unwrap(),
            json
        );
    }
}

#[test]
fn an_invalid_intention_source_is_rejected_with_its_field() {
    let web = json!({"Name": "web", "Action": "allow"});
    let source_with = |key: &str, value: Value| {
        let mut source = web.clone();
        source[key] = value;
        intentions(json!([{"Name": "first", "Action": "deny"}, source]))
    };
    assert_entry_rejected(intentions(json!([])), Invalid, "Sources", "at least one");
    assert_entry_rejected(
        intentions(json!([web, web])),
        Invalid,
        "Sources[1]",
        "same callers",
    );
    assert_entry_rejected(
        source_with("Acton", "allow".into()),
        Invalid,
        "Sources[1].Acton",
        "did you mean Action?",
    );
    assert_entry_rejected(
        source_with("Action", "alow".into()),
        Invalid,
        "Sources[1].Action",
        "did you mean allow?",
    );
    assert_entry_rejected(
        source_with("Action", Value::Null),
        Invalid,
        "Sources[1].Action",
        "exactly one of Action and Permissions",
    );
    assert_entry_rejected(
        source_with("Name", "web*".into()),
        Invalid,
        "Sources[1].Name",
        "may not contain",
    );
    assert_entry_rejected(
        source_with("Name", 7.into()),
        Invalid,
        "Sources[1].Name",
        "expected text in quotes",
    );
    assert_entry_rejected(
        source_with("Namespace", "*".into()),
        Invalid,
        "Sources[1].Name",
        "must be *",
    );
    assert_entry_rejected(
        source_with("Peer", "*".into()),
        Invalid,
        "Sources[1].Peer",
        "peer name",
    );
    assert_entry_rejected(
        intentions(json!([{"Name": "a", "Peer": "b", "Partition": "c", "Action": "deny"}])),
        Invalid,
        "Sources[0]",
        "at most one",
    );
}

#[test]
fn an_invalid_permission_is_rejected_with_its_field() {
    let header = |matcher: Value| json!({"Header": [matcher]});
    for (http, field, message) in [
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
        assert_entry_rejected(
            intentions_allowing(http),
            Invalid,
            &format!("Sources[0].Permissions[0].HTTP{field}"),
            message,
        );
    }
    let mut wildcard_destination = intentions_allowing(json!({"PathPrefix": "/"}));
    wildcard_destination["Name"] = "*".into();
    assert_entry_rejected(
        wildcard_destination,
        Invalid,
        "Sources[0].Permissions",
        "destination is *",
    );
}

#[test]
fn other_invalid_entries_are_rejected_with_their_field() {
    let exports =
        |name, item| json!({"Kind": "exported-services", "Name": name, "Services": [item]});
    assert_entry_rejected(json!({"Name": "a"}), Invalid, "Kind", "is required");
    assert_entry_rejected(
        json!({"Kind": "service-default", "Name": "a"}),
        Invalid,
        "Kind",
        "did you mean service-defaults?",
    );
    assert_entry_rejected(
        json!({"Kind": "service-defaults", "Name": "*"}),
        Invalid,
        "Name",
        "cannot be named *",
    );
    assert_entry_rejected(
        json!({"Kind": "mesh", "name": "mesh", "Name": "mesh"}),
        Invalid,
        "Name",
        "more than once",
    );
    assert_entry_rejected(
        exports("other", json!({"Name": "a", "Consumers": [{"Peer": "b"}]})),
        Invalid,
        "Name",
        r#"must be "default""#,
    );
    assert_entry_rejected(
        exports("default", json!({"Name": "a"})),
        Invalid,
        "Services[0].Consumers",
        "at least one",
    );
    assert_entry_rejected(
        exports("default", json!({"Name": "a", "Consumers": [{}]})),
        Invalid,
        "Services[0].Consumers[0]",
        "exactly one",
    );
    assert_entry_rejected(
        json!({"Kind": "sameness-group", "Name": "a", "Members": [{}]}),
        Invalid,
        "Members[0]",
        "exactly one",
    );
    let versions = json!({"Incoming": {"TLSMinVersion": "TLSv1_3", "TLSMaxVersion": "TLSv1_2"}});
    assert_entry_rejected(
        json!({"Kind": "mesh", "TLS": versions}),
        Invalid,
        "TLS.Incoming.TLSMaxVersion",
        "not below",
    );
}

#[test]
fn unsupported_access_fields_are_rejected_and_envoy_tuning_fields_only_warn() {
    let defaults =
        |key: &str, value: Value| json!({"Kind": "service-defaults", "Name": "db", key: value});
    for (key, value) in [
        ("MutualTLSMode", json!("permissive")),
        ("EnvoyExtensions", json!([{"Name": "builtin/ext-authz"}])),
        ("ExternalSNI", json!("a")),
    ] {
        assert_entry_rejected(defaults(key, value), Unsupported, key, "not supported");
    }
    let mut with_jwt = intentions(json!([{"Name": "web", "Action": "allow"}]));
    with_jwt["JWT"] = json!({"Providers": [{"Name": "okta"}]});
    assert_entry_rejected(with_jwt, Unsupported, "JWT", "not supported");

    assert!(
        entry_from_json(defaults("Expose", json!({})))
            .warnings()
            .is_empty()
    );
    let warnings = entry_from_json(defaults(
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
async fn permissions_require_an_http_protocol_for_as_long_as_they_exist() {
    let config = cluster("east").await.config();
    let rules = entry_from_json(intentions_allowing(json!({"PathPrefix": "/"})));
    assert_error(
        config.write(rules.clone()).await,
        Invalid,
        "must set Protocol to http",
    );
    config
        .apply([rules.clone(), db_defaults("http")].map(ConfigChange::put))
        .await
        .unwrap();
    assert_error(
        config.write(db_defaults("tcp")).await,
        Invalid,
        "must set Protocol to http",
    );
    assert_error(
        config.delete(db_defaults("http").key().clone()).await,
        Invalid,
        "must set Protocol to http",
    );
    config
        .apply([
            ConfigChange::put(db_defaults("tcp")),
            ConfigChange::delete(rules.key().clone()),
        ])
        .await
        .unwrap();
}

#[tokio::test]
async fn a_sameness_group_must_exist_while_referenced_and_cannot_share_members() {
    let config = cluster("east").await.config();
    let group = |name| {
        entry_from_json(json!({
            "Kind": "sameness-group",
            "Name": name,
            "IncludeLocal": true,
            "Members": [{"Peer": "west"}],
        }))
    };
    let uses_group = entry_from_json(intentions(
        json!([{"Name": "web", "SamenessGroup": "all", "Action": "allow"}]),
    ));
    assert_error(
        config.write(uses_group.clone()).await,
        Invalid,
        "sameness-group all does not exist",
    );
    config
        .apply([uses_group, group("all")].map(ConfigChange::put))
        .await
        .unwrap();
    assert_error(
        config.delete(group("all").key().clone()).await,
        ErrorKind::Conflict,
        "still used by service-intentions db",
    );
    assert_error(
        config.write(group("other")).await,
        Invalid,
        "west is already a member of sameness-group all",
    );
}

#[tokio::test]
async fn the_modify_index_changes_only_with_the_entry_and_supports_check_and_set() {
    let config = cluster("east").await.config();
    let stored = config.get(db_defaults("tcp").key().clone()).await.unwrap();
    let index = || Option::as_ref(&stored.get()).unwrap().modify_index();
    config
        .apply([ConfigChange::put(db_defaults("tcp")).if_index(0)])
        .await
        .unwrap();
    let first = index();
    config.write(db_defaults("tcp")).await.unwrap();
    assert_eq!(index(), first);

    config
        .apply([ConfigChange::put(db_defaults("http")).if_index(first)])
        .await
        .unwrap();
    assert_eq!(
        serde_json::to_value(&*stored.get()).unwrap()["CreateIndex"],
        first
    );
    for stale in [0, first] {
        assert_error(
            config
                .apply([ConfigChange::put(db_defaults("grpc")).if_index(stale)])
                .await,
            ErrorKind::Conflict,
            "changed meanwhile",
        );
    }
}

#[tokio::test]
async fn a_large_batch_is_fully_validated_before_any_entry_is_written() {
    let config = cluster("east").await.config();
    let many_entries = || {
        (0..300).map(|number| {
            entry_from_json(json!({"Kind": "service-defaults", "Name": format!("s{number}")}))
        })
    };
    let with_invalid_entry = many_entries().chain([entry_from_json(intentions_allowing(
        json!({"PathPrefix": "/"}),
    ))]);
    assert_error(
        config
            .apply(with_invalid_entry.map(ConfigChange::put))
            .await,
        Invalid,
        "service-intentions db",
    );
    let stored = config.list(ConfigKind::ServiceDefaults).await.unwrap();
    assert!(stored.get().is_empty());
    config
        .apply(many_entries().map(ConfigChange::put))
        .await
        .unwrap();
    assert_eq!(stored.get().len(), 300);
}
