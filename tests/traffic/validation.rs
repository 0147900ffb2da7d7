//! Tests of the validation of routing config entries, both on their own and against the other
//! entries that they refer to.

use meshpact::{
    Consumer,
    ErrorKind::{Conflict, Invalid, TooLarge, Unsupported},
    model::{ConfigEntry, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};

use crate::harness::*;

fn parse_entry(json: &Value) -> meshpact::Result<ConfigEntry> {
    ConfigEntry::from_json(json.to_string())
}

#[test]
fn a_bad_entry_is_refused_with_an_error_that_names_the_field() {
    let api_resolver = |fields| resolver("api", fields);
    let filter = |filter: &str| api_resolver(json!({"Subsets": {"a": {"Filter": filter}}}));
    let route = |destination| router("api", json!([{"Destination": destination}]));
    let networks =
        |list| json!({"Kind": "gateway-networks", "Metadata": {"V": 1}, "Networks": list});
    let network = |name, cidr| json!({"Name": name, "CIDRs": [cidr], "Peers": [name]});
    for (entry, kind, message) in [
        (
            api_resolver(json!({"LoadBalancer": {"HashPolicies": [{"SourceIP": true}]}})),
            Invalid,
            "HashPolicies: needs the Policy ring_hash or maglev",
        ),
        (
            api_resolver(json!({"LoadBalancer": {"LeastRequestConfig": {"ChoiceCount": 3}}})),
            Invalid,
            "needs the Policy least_request",
        ),
        (
            api_resolver(json!({"Redirect": {"Datacenter": "dc2"}})),
            Unsupported,
            "Redirect.Datacenter: federation",
        ),
        (
            api_resolver(json!({"Failover": {"*": {"Datacenters": ["dc2"]}}})),
            Unsupported,
            "Failover.*.Datacenters",
        ),
        (
            api_resolver(
                json!({"Failover": {"*": {"Service": "b", "Policy": {"Mode": "order-by-locality"}}}}),
            ),
            Unsupported,
            "Failover.*.Policy.Mode",
        ),
        (
            api_resolver(json!({"Redirect": {}})),
            Invalid,
            "Redirect: is empty",
        ),
        (
            api_resolver(json!({"Redirect": {"Peer": "west"}})),
            Invalid,
            "Redirect.Service: is required",
        ),
        (
            api_resolver(json!({"Redirect": {"Service": "a", "Peer": "b", "Partition": "c"}})),
            Invalid,
            "give only one of these: Peer; SamenessGroup;",
        ),
        (
            api_resolver(
                json!({"Redirect": {"Service": "a"}, "Failover": {"*": {"Service": "b"}}}),
            ),
            Invalid,
            "cannot go with Failover",
        ),
        (
            api_resolver(json!({"Failover": {"*": {}}})),
            Invalid,
            "Failover.*: is empty",
        ),
        (
            api_resolver(json!({"Failover": {"v9": {"Service": "a"}}})),
            Invalid,
            "v9 is not one of its Subsets",
        ),
        (
            api_resolver(json!({"Failover": {"*": {"Service": "a", "Targets": [{"Peer": "b"}]}}})),
            Invalid,
            "Targets: cannot go with",
        ),
        (
            api_resolver(json!({"DefaultSubset": "v9"})),
            Invalid,
            "DefaultSubset: v9 is not",
        ),
        (
            api_resolver(json!({"Subsets": {"V1": {}}})),
            Invalid,
            "not a valid subset name",
        ),
        (
            api_resolver(json!({"ConnectTimeout": "-1s"})),
            Invalid,
            "ConnectTimeout",
        ),
        (
            filter("Service.Meta.version = 1"),
            Invalid,
            r#"Subsets.a.Filter: expected ==, !="#,
        ),
        (
            filter("Service.Tag contains a"),
            Invalid,
            "did you mean Service.Tags?",
        ),
        (
            filter("Service.Tags == a"),
            Invalid,
            "takes in, contains or is empty",
        ),
        (
            filter("Service.Port == http"),
            Invalid,
            "takes a whole number",
        ),
        (
            filter("(Service.Port == 1"),
            Invalid,
            "expected ) at the end",
        ),
        (filter(r#"Service.ID == "a"#), Invalid, "closing quote"),
        (
            filter("Service.ID matches `(`"),
            Invalid,
            "not a usable regular expression",
        ),
        (
            filter(&"(".repeat(5000)),
            Invalid,
            "nested more than 32 deep",
        ),
        (splitter("api", json!([])), Invalid, "at least one"),
        (
            splitter(
                "api",
                json!([{"Weight": 33.33}, {"Weight": 66.66, "Service": "b"}]),
            ),
            Invalid,
            "add up to 99.99",
        ),
        (
            splitter(
                "api",
                json!([{"Weight": 50}, {"Weight": 50, "Service": "API"}]),
            ),
            Invalid,
            "Splits[1]: has the same",
        ),
        (
            splitter(
                "api",
                json!([{"Weight": 150}, {"Weight": -50, "Service": "b"}]),
            ),
            Invalid,
            "from 0 to 100",
        ),
        (
            route(json!({"PrefixRewrite": "/"})),
            Invalid,
            "needs a PathExact or PathPrefix",
        ),
        (
            route(json!({"RetryOn": ["always"]})),
            Invalid,
            "Routes[0].Destination.RetryOn[0]: unknown value",
        ),
        (
            api_resolver(json!({"RequestTimeout": 15})),
            Invalid,
            "RequestTimeout: 15ns is under 1ms",
        ),
        (
            api_resolver(json!({"ConnectTimeout": "999us"})),
            Invalid,
            "ConnectTimeout: 999µs is under 1ms",
        ),
        (
            route(json!({"RequestTimeout": 15})),
            Invalid,
            r#"write a unit, as in "15s""#,
        ),
        (
            route(json!({"IdleTimeout": 15})),
            Invalid,
            "Destination.IdleTimeout: 15ns",
        ),
        (
            router(
                "api",
                json!([{"Match": {"HTTP": {"PathPrefix": "/a", "CaseInsensitive": true}}}]),
            ),
            Unsupported,
            "Match.HTTP.CaseInsensitive: is not supported",
        ),
        (route(json!({"NumRetries": 1000})), TooLarge, "NumRetries"),
        (route(json!({"Peer": "west"})), Invalid, "Peer: unknown key"),
        (
            route(json!({"RequestHeaders": {"Set": {"X-Forwarded-Client-Cert": "a"}}})),
            Invalid,
            "cannot be changed",
        ),
        (
            route(json!({"RequestHeaders": {"Add": {"a": "b\r\nc: d"}}})),
            Invalid,
            "not a header value",
        ),
        (
            route(json!({"ResponseHeaders": {"Add": {"a": "%START_TIME%"}}})),
            Unsupported,
            "Envoy's variables",
        ),
        (
            default_protocol_entry("htp"),
            Invalid,
            "Config.protocol: must be tcp, http",
        ),
        (
            entry_json("proxy-defaults", "api", json!({})),
            Invalid,
            r#"must be "global""#,
        ),
        (
            json!({"Kind": "proxy-defaults", "MutualTLSMode": "permissive"}),
            Unsupported,
            "without mTLS",
        ),
        (
            json!({"Kind": "gateway-networks", "Networks": []}),
            Invalid,
            "metadata.v: must be",
        ),
        (
            json!({"Kind": "gateway-networks", "metadata": {"v": 2}, "Zones": []}),
            Unsupported,
            "version 2 is unknown",
        ),
        (
            networks(json!([network("a", "10.0.0.1")])),
            Invalid,
            "Networks[0].CIDRs[0]: \"10.0.0.1\" is not a CIDR",
        ),
        (
            networks(json!([network("a", "10.0.0.1/8")])),
            Invalid,
            "the network is 10.0.0.0/8",
        ),
        (
            networks(json!([network("a", "fd00::/8"), network("b", "fd00::/64")])),
            Invalid,
            "overlaps fd00::/8 of the network a",
        ),
        (
            networks(json!([
                network("a", "10.0.0.0/8"),
                network("a", "fd00::/8")
            ])),
            Invalid,
            "a is used twice",
        ),
    ] {
        assert_error(parse_entry(&entry), kind, message);
    }
}

#[test]
fn entries_read_back_as_they_were_written() {
    let destination = json!({
        "Service": "b",
        "PrefixRewrite": "/",
        "RequestTimeout": "2s",
        "RetryOn": ["5xx", "retriable-4xx"],
        "RequestHeaders": {"Set": {"a": "100%"}, "Remove": ["b"]},
    });
    for written in [
        router(
            "a",
            json!([{
                "Match": {
                    "HTTP": {"PathPrefix": "/x", "QueryParam": [{"Name": "q", "Exact": "1"}]},
                },
                "Destination": destination,
            }]),
        ),
        splitter(
            "a",
            json!([{"Weight": 99.5}, {"Weight": 0.5, "Service": "b", "Partition": "c"}]),
        ),
        resolver(
            "a",
            json!({
                "Subsets": {"v1": {"Filter": "v1 in Service.Tags"}},
                "Failover": {"*": {"SamenessGroup": "g"}},
                "LoadBalancer": {
                    "Policy": "least_request",
                    "LeastRequestConfig": {"ChoiceCount": 3},
                },
            }),
        ),
        entry_json(
            "gateway-networks",
            "default",
            json!({
                "metadata": {"v": 1},
                "Networks": [{"Name": "a", "CIDRs": ["fd00::/8"], "Trusted": false}],
            }),
        ),
    ] {
        let mut stored = serde_json::to_value(parse_entry(&written).unwrap()).unwrap();
        stored
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !key.ends_with("Index"));
        assert_eq!(stored, written);
    }
}

#[tokio::test]
async fn a_write_or_delete_that_breaks_a_chain_is_refused_whole() {
    let east = permissive_http_cluster("east").await;
    let redirect = |from: &str, to: &str| resolver(from, json!({"Redirect": {"Service": to}}));
    let split = |from: &str, to: &str| splitter(from, json!([{"Weight": 100, "Service": to}]));
    let tcp = |name| entry_json("service-defaults", name, json!({"Protocol": "tcp"}));
    let to_subset = router(
        "front",
        json!([{"Destination": {"Service": "api", "ServiceSubset": "v1"}}]),
    );
    for (entries, message) in [
        (
            vec![redirect("a", "b"), redirect("b", "a")],
            "the redirects go in a circle: a -> b -> a",
        ),
        (
            vec![split("a", "b"), split("b", "a")],
            "the splits go in a circle",
        ),
        (
            vec![to_subset.clone()],
            "service-router front: api has no subset v1",
        ),
        (
            vec![tcp("a"), split("a", "b")],
            "a has a service-splitter, so its service-defaults must set Protocol",
        ),
        (
            vec![tcp("b"), redirect("a", "b")],
            "a speaks http, but leads to b, which speaks tcp",
        ),
        (
            vec![resolver("a", json!({"Redirect": {"SamenessGroup": "g"}}))],
            "sameness-group g does not exist",
        ),
    ] {
        assert_error(try_configure(&east, entries).await, Invalid, message);
    }
    assert!(
        east.config()
            .list(ConfigKind::ServiceResolver)
            .await
            .unwrap()
            .get()
            .is_empty()
    );

    configure(
        &east,
        [to_subset, resolver("api", json!({"Subsets": {"v1": {}}}))],
    )
    .await;
    let delete = async |kind, name| {
        east.config()
            .delete(ConfigKey::new(kind, name).unwrap())
            .await
    };
    assert_error(
        delete(ConfigKind::ServiceResolver, "api").await,
        Invalid,
        "api has no subset v1, which service-router front needs",
    );
    assert_error(
        delete(ConfigKind::ProxyDefaults, "global").await,
        Invalid,
        "front has a service-router",
    );
    assert_error(
        try_configure(&east, [tcp("v1.api")]).await,
        Conflict,
        "would share a TLS server name",
    );

    // Each level of splitters doubles the number of paths through the discovery chain.
    let splitters_at = |level: usize| {
        ["l", "r"].map(|side| {
            splitter(
                &format!("{side}{level}"),
                json!(
                    ["l", "r"]
                        .map(|to| json!({"Weight": 50, "Service": format!("{to}{}", level + 1)}))
                ),
            )
        })
    };
    assert_error(
        try_configure(&east, (0..30).flat_map(splitters_at)).await,
        TooLarge,
        "over 1024 routes and splits",
    );
}

#[tokio::test]
async fn a_service_exported_by_name_cannot_leave_its_partition_or_change_its_tcp_identity() {
    let east = cluster("east").await;
    let redirect = |to| resolver("db", json!({"Redirect": to}));
    configure(&east, [redirect(json!({"Service": "db", "Peer": "north"}))]).await;
    let export = async || east.exports().add("db", Consumer::peer("west")).await;
    assert_error(
        export().await,
        Invalid,
        "cannot be passed on: db leads to db@north",
    );

    configure(
        &east,
        [resolver(
            "db",
            json!({"Failover": {"*": {"Targets": [{"Peer": "north"}]}}}),
        )],
    )
    .await;
    export().await.unwrap();
    assert_error(
        try_configure(
            &east,
            [redirect(json!({"Service": "db", "Partition": "retail"}))],
        )
        .await,
        Invalid,
        "outside its partition",
    );
    assert_error(
        try_configure(&east, [redirect(json!({"Service": "db-2"}))]).await,
        Conflict,
        "peers do not expect db-2",
    );
}

#[test]
fn the_entries_in_the_docs_are_valid() {
    let pages = [
        include_str!("../../docs/routing.md"),
        include_str!("../../docs/http.md"),
        include_str!("../../docs/gateways.md"),
        include_str!("../../docs/partitions.md"),
    ];
    let blocks = pages.iter().flat_map(|page| page.split("```"));
    let mut files = meshpact::Files::default();
    for text in blocks.filter_map(|block| block.strip_prefix("hcl").or(block.strip_prefix("json")))
    {
        files.read("the docs", text.as_bytes()).unwrap();
    }
    assert_eq!(files.config_entries().unwrap().len(), 12);
}
