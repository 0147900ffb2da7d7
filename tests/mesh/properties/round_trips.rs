//! Checks that config entries and peering tokens survive being serialised and parsed again.

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::{Files, Token, TokenRequest, model::ConfigEntry};
use proptest::{
    collection::{btree_map, btree_set, vec},
    option,
    prelude::*,
    sample::select,
};
use serde_json::{Value, json};

use crate::support::*;

const NAME: &str = "[a-z][a-z0-9]{0,6}";
const TEXT: &str = "[ -~\\n\\té√😀]{1,12}";

fn address() -> impl Strategy<Value = String> {
    let host = prop_oneof![
        "10(\\.[1-9][0-9]?){3}",
        "\\[fd01::[1-9a-f]{1,4}\\]",
        "[a-z]{1,8}\\.example\\.com"
    ];
    (host, 1..=u16::MAX).prop_map(|(host, port)| format!("{host}:{port}"))
}

fn http_match() -> impl Strategy<Value = Value> {
    let path = (
        select(&["PathExact", "PathPrefix", "PathRegex"]),
        "/[a-z/]{0,6}",
    );
    let header = (
        "x-[a-z]{1,4}",
        select(&["Exact", "Prefix", "Suffix", "Contains"]),
        TEXT,
        any::<[bool; 2]>(),
    )
        .prop_map(|(name, matcher, text, [invert, ignore_case])| {
            json!({
                "Name": name,
                matcher: text,
                "Invert": invert,
                "IgnoreCase": ignore_case,
            })
        });
    (
        path,
        btree_set(select(&["GET", "PUT", "POST"]), 0..3),
        vec(header, 0..3),
    )
        .prop_map(|((matcher, path), methods, headers)| {
            json!({
                matcher: path,
                "Methods": methods,
                "Header": headers,
            })
        })
}

fn config_entry() -> impl Strategy<Value = Value> {
    let action = || select(&["allow", "deny"]);
    let protocol = || select(&["http", "http2", "grpc"]);
    let timeout = || select(&["0.25s", "1s", "1.5s", "59s"]);
    let mode = || select(&["local", "remote", "none"]);
    let permission =
        (action(), http_match()).prop_map(|(action, http)| json!({"Action": action, "HTTP": http}));
    let source = (action(), vec(permission, 0..3), option::of(NAME), TEXT);
    let route = (
        http_match(),
        NAME,
        timeout(),
        0..5u32,
        btree_map("x-[a-z]{1,4}", NAME, 0..3),
    );
    let subsets = btree_map(NAME, (NAME, any::<bool>()), 0..3);
    let kinds = prop_oneof![
        btree_map(NAME, source, 1..4).prop_map(|sources| {
            let sources = sources
                .into_iter()
                .map(|(name, (action, permissions, peer, text))| {
                    let action = permissions.is_empty().then_some(action);
                    json!({
                        "Name": name,
                        "Peer": peer,
                        "Action": action,
                        "Permissions": permissions,
                        "Description": text,
                    })
                });
            json!({"Kind": "service-intentions", "Sources": Value::from_iter(sources)})
        }),
        btree_map(NAME, btree_set(NAME, 1..3), 1..4).prop_map(|services| {
            let consumers = |peers: std::collections::BTreeSet<_>| {
                Value::from_iter(peers.iter().map(|peer| json!({"Peer": peer})))
            };
            let services = services
                .into_iter()
                .map(|(name, peers)| json!({"Name": name, "Consumers": consumers(peers)}));
            json!({
                "Kind": "exported-services",
                "Name": "default",
                "Services": Value::from_iter(services),
            })
        }),
        (btree_set(NAME, 1..4), any::<bool>()).prop_map(|(peers, local)| {
            let members = Value::from_iter(peers.iter().map(|peer| json!({"Peer": peer})));
            json!({"Kind": "sameness-group", "IncludeLocal": local, "Members": members})
        }),
        (protocol(), mode(), 0..100_000u32).prop_map(|(protocol, mode, timeout)| {
            json!({
                "Kind": "service-defaults",
                "Protocol": protocol,
                "MeshGateway": {"Mode": mode},
                "LocalRequestTimeoutMs": timeout,
            })
        }),
        (protocol(), mode()).prop_map(|(protocol, mode)| {
            json!({
                "Kind": "proxy-defaults",
                "Name": "global",
                "Config": {"protocol": protocol},
                "MeshGateway": {"Mode": mode},
            })
        }),
        (any::<[bool; 2]>(), select(&["TLSv1_2", "TLSv1_3"])).prop_map(|(flags, version)| {
            let [merge_slashes, through_gateways] = flags;
            json!({
                "Kind": "mesh",
                "Name": null,
                "TLS": {"Incoming": {"TLSMinVersion": version}},
                "HTTP": {"Incoming": {"RequestNormalization": {"MergeSlashes": merge_slashes}}},
                "Peering": {"PeerThroughMeshGateways": through_gateways},
            })
        }),
        (subsets, timeout(), NAME).prop_map(|(subsets, timeout, peer)| {
            let subset = |(tag, only_passing)| {
                json!({
                    "Filter": format!("\"{tag}\" in Service.Tags"),
                    "OnlyPassing": only_passing,
                })
            };
            let subsets: Value = subsets
                .into_iter()
                .map(|(name, fields)| (name, subset(fields)))
                .collect();
            json!({
                "Kind": "service-resolver",
                "Subsets": subsets,
                "ConnectTimeout": timeout,
                "Failover": {"*": {"Targets": [{"Peer": peer}]}},
            })
        }),
        (1..10_000u32).prop_map(|share| {
            let [first_weight, second_weight] =
                [share, 10_000 - share].map(|weight| f64::from(weight) / 100.0);
            json!({
                "Kind": "service-splitter",
                "Splits": [
                    {"Weight": first_weight, "Service": "one"},
                    {"Weight": second_weight, "Service": "other"},
                ],
            })
        }),
        vec(route, 1..3).prop_map(|routes| {
            let routes = routes
                .into_iter()
                .map(|(http, service, timeout, retries, headers)| {
                    let destination = json!({
                        "Service": service,
                        "RequestTimeout": timeout,
                        "NumRetries": retries,
                        "RequestHeaders": {"Set": headers},
                    });
                    json!({"Match": {"HTTP": http}, "Destination": destination})
                });
            json!({"Kind": "service-router", "Routes": Value::from_iter(routes)})
        }),
        (NAME, any::<u8>(), NAME).prop_map(|(name, net, peer)| {
            json!({
                "Kind": "gateway-networks",
                "Name": "default",
                "metadata": {"v": 1},
                "Networks": [
                    {"Name": name, "CIDRs": [format!("10.{net}.0.0/16")], "Peers": [peer]},
                ],
            })
        }),
    ];
    (kinds, NAME, btree_map(NAME, TEXT, 0..3)).prop_map(|(mut entry, name, meta)| {
        entry
            .as_object_mut()
            .unwrap()
            .entry("Name")
            .or_insert(name.into());
        entry["Meta"] = json!(meta);
        entry
    })
}

/// Returns whether `read` contains everything in `written`. Zero values may be omitted, and only
/// the `Sources` list may be reordered.
fn preserves(written: &Value, read: &Value) -> bool {
    match written {
        Value::Null => true,
        Value::Object(fields) => {
            fields
                .iter()
                .all(|(key, value)| match (key.as_str(), value, &read[key]) {
                    ("Sources", Value::Array(sources), Value::Array(sorted)) => {
                        sources.len() == sorted.len()
                            && sources.iter().all(|source| {
                                sorted.iter().any(|candidate| preserves(source, candidate))
                            })
                    }
                    (_, value, read) => preserves(value, read),
                })
        }
        Value::Array(items) => {
            items.len() == read.as_array().map_or(0, Vec::len)
                && items
                    .iter()
                    .enumerate()
                    .all(|(index, item)| preserves(item, &read[index]))
        }
        Value::Number(number) => number.as_f64() == Some(read.as_f64().unwrap_or_default()),
        _ => written == read || (*written == false && read.is_null()),
    }
}

/// Formats `object` as HCL, with objects as blocks and lists of objects as repeated blocks.
fn as_hcl(object: &Value) -> String {
    let field = |(key, value): (&String, &Value)| match value {
        Value::Null => String::new(),
        Value::Object(_) => format!("{key:?} {{\n{}}}\n", as_hcl(value)),
        Value::Array(items) if items.iter().all(Value::is_object) => items
            .iter()
            .map(|item| format!("{key} {{\n{}}}\n", as_hcl(item)))
            .collect(),
        _ => format!("{key:?} = {value}\n"),
    };
    object.as_object().unwrap().iter().map(field).collect()
}

proptest! {
    #![proptest_config(super::config_with_cases(500))]

    #[test]
    fn a_config_entry_round_trips_through_json_and_hcl(written in config_entry()) {
        let read = ConfigEntry::from_json(written.to_string())?;
        let rewritten = json!(read);
        prop_assert!(preserves(&written, &rewritten), "{}", rewritten);
        prop_assert_eq!(&ConfigEntry::from_json(rewritten.to_string())?, &read);

        let mut files = Files::default();
        files.read("entry.hcl", as_hcl(&written).as_bytes())?;
        prop_assert_eq!(files.config_entries()?, [read]);
    }
}

proptest! {
    #![proptest_config(super::config_with_cases(64))]

    #[test]
    fn a_token_keeps_its_addresses_however_it_is_wrapped(
        addresses in vec(address(), 1..5),
        (width, gap, quote) in (1..200usize, "[ \r\n\t]{1,3}", "['\"`]?"),
    ) {
        let request = addresses
            .iter()
            .fold(TokenRequest::new("west"), TokenRequest::external_address);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let token = runtime.block_on(async {
            cluster("east").await.peerings().generate_token(request).await
        })?;
        let chunks = token.expose().as_bytes().chunks(width);
        let lines: Vec<_> = chunks.map(String::from_utf8_lossy).collect();
        let read: Token = format!("{quote}{}{quote}", lines.join(&gap)).parse()?;
        prop_assert_eq!(
            (read.expose(), format!("{read:?}")),
            (token.expose(), format!("{token:?}"))
        );
        let fields: Value = serde_json::from_slice(&STANDARD.decode(read.expose())?)?;
        prop_assert_eq!(&fields["ManualServerAddresses"], &json!(addresses));
    }
}
