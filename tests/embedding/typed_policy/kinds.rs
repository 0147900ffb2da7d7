//! For each kind, checks that a fully populated builder equals the equivalent JSON, and that the
//! view returns what was written.

use std::{collections::BTreeMap, time::Duration};

use http::{Method, StatusCode};
use meshpact::{
    Consumer, Source, Target,
    model::{Action, Protocol, policy::*},
};
use serde_json::{Value, json};

use crate::support::entry_from_json;

/// Asserts that `builder` and `json` give the same entry, and that the entry's view does too.
/// Returns the view.
#[track_caller]
fn view<T: TypedEntry>(builder: T, json: Value) -> T {
    let expected = [entry_from_json(json)];
    assert_eq!(builder.into_entries().unwrap(), expected);
    let view = T::try_from(&expected[0]).unwrap();
    assert_eq!(view.clone().into_entries().unwrap(), expected);
    view
}

fn millis(count: u64) -> Option<Duration> {
    Some(Duration::from_millis(count))
}

#[test]
fn service_defaults() {
    let db = UpstreamSettings::new()
        .service("db")
        .namespace("data")
        .partition("retail")
        .peer("west")
        .protocol(Protocol::Http2)
        .connect_timeout(millis(250))
        .gateway_mode(GatewayMode::None);
    let view = view(
        ServiceDefaults::new(Target::from("api").namespace("shop").partition("retail"))
            .meta("owner", "core")
            .meta("old", "yes")
            .remove_meta("old")
            .protocol(Protocol::Grpc)
            .gateway_mode(GatewayMode::Local)
            .local_connect_timeout(Duration::from_secs(1))
            .local_request_timeout(Duration::from_secs(2))
            .upstream_defaults(UpstreamSettings::new().gateway_mode(GatewayMode::Remote))
            .upstream_override(db),
        json!({
            "Kind": "service-defaults", "Name": "api", "Namespace": "shop", "Partition": "retail",
            "Meta": {"owner": "core"}, "Protocol": "grpc", "MeshGateway": {"Mode": "local"},
            "LocalConnectTimeoutMs": 1000, "LocalRequestTimeoutMs": 2000,
            "UpstreamConfig": {
                "Defaults": {"MeshGateway": {"Mode": "remote"}},
                "Overrides": [{
                    "Name": "db", "Namespace": "data", "Partition": "retail", "Peer": "west",
                    "Protocol": "http2", "ConnectTimeoutMs": 250, "MeshGateway": {"Mode": "none"},
                }],
            },
        }),
    );
    assert_eq!([view.get_name(), view.get_namespace()], ["api", "shop"]);
    assert_eq!(view.get_partition(), Some("retail"));
    assert_eq!(view.get_meta(), BTreeMap::from([("owner", "core")]));
    assert_eq!(view.get_protocol(), Some(Protocol::Grpc));
    assert_eq!(view.get_gateway_mode(), Some(GatewayMode::Local));
    assert_eq!(view.get_local_connect_timeout(), millis(1000));
    assert_eq!(view.get_local_request_timeout(), millis(2000));
    let defaults = view.get_upstream_defaults().unwrap();
    assert_eq!(defaults.get_gateway_mode(), Some(GatewayMode::Remote));
    assert_eq!(defaults.get_connect_timeout(), None);
    let db = &view.get_upstream_overrides()[0];
    assert_eq!(
        [
            db.get_service(),
            db.get_namespace(),
            db.get_partition(),
            db.get_peer()
        ],
        ["db", "data", "retail", "west"].map(Some)
    );
    assert_eq!(db.get_protocol(), Some(Protocol::Http2));
    assert_eq!(db.get_connect_timeout(), millis(250));
    assert_eq!(db.get_gateway_mode(), Some(GatewayMode::None));
}

#[test]
fn proxy_defaults() {
    let view = view(
        ProxyDefaults::new()
            .partition("retail")
            .protocol(Protocol::Http)
            .gateway_mode(GatewayMode::Local),
        json!({
            "Kind": "proxy-defaults", "Name": "global", "Partition": "retail",
            "Config": {"protocol": "http"}, "MeshGateway": {"Mode": "local"},
        }),
    );
    assert_eq!(view.get_protocol(), Some(Protocol::Http));
    assert_eq!(view.get_gateway_mode(), Some(GatewayMode::Local));
}

#[test]
fn service_intentions() {
    let headers = [
        HeaderMatch::present("a").invert(true),
        HeaderMatch::exact("b", "1").ignore_case(true),
        HeaderMatch::prefix("c", "2"),
        HeaderMatch::suffix("d", "3"),
        HeaderMatch::contains("e", "4"),
        HeaderMatch::regex("f", "5+"),
    ];
    let permissions = [
        Permission::deny().path_exact("/admin").headers(headers),
        Permission::allow()
            .path_prefix("/v1/")
            .methods([Method::GET, Method::PUT]),
        Permission::allow().path_regex("/v[2-3]"),
    ];
    let view = view(
        ServiceIntentions::new("api")
            .deny(Source::from("*").namespace("*"))
            .allow(Source::from("jobs").namespace("batch").partition("retail"))
            .permissions(Source::peer("west", "web"), permissions)
            .intention(
                Intention::allow("audit")
                    .sameness_group("all")
                    .description("reads logs"),
            )
            .allow("old")
            .remove("old"),
        json!({"Kind": "service-intentions", "Name": "api", "Sources": [
            {"Name": "*", "Namespace": "*", "Action": "deny"},
            {"Name": "jobs", "Namespace": "batch", "Partition": "retail", "Action": "allow"},
            {"Name": "audit", "SamenessGroup": "all", "Action": "allow", "Description": "reads logs"},
            {"Name": "web", "Peer": "west", "Permissions": [
                {"Action": "deny", "HTTP": {"PathExact": "/admin", "Header": [
                    {"Name": "a", "Present": true, "Invert": true},
                    {"Name": "b", "Exact": "1", "IgnoreCase": true},
                    {"Name": "c", "Prefix": "2"},
                    {"Name": "d", "Suffix": "3"},
                    {"Name": "e", "Contains": "4"},
                    {"Name": "f", "Regex": "5+"},
                ]}},
                {"Action": "allow", "HTTP": {"PathPrefix": "/v1/", "Methods": ["GET", "PUT"]}},
                {"Action": "allow", "HTTP": {"PathRegex": "/v[2-3]"}},
            ]},
        ]}),
    );
    let [jobs, web, audit, anyone] = view.get_intentions().try_into().unwrap();
    assert_eq!([jobs.get_name(), jobs.get_namespace()], ["jobs", "batch"]);
    assert_eq!(jobs.get_partition(), Some("retail"));
    assert_eq!(audit.get_sameness_group(), Some("all"));
    assert_eq!(audit.get_description(), "reads logs");
    assert_eq!(anyone.get_action(), Some(Action::Deny));
    assert_eq!(anyone.get_precedence(), Some(7));
    assert_eq!((web.get_peer(), web.get_action()), (Some("west"), None));
    let [admin, v1, later] = web.get_permissions().try_into().unwrap();
    assert_eq!(
        [admin.get_action(), v1.get_action()],
        [Action::Deny, Action::Allow]
    );
    assert_eq!(
        [
            admin.get_path_exact(),
            v1.get_path_prefix(),
            later.get_path_regex()
        ],
        ["/admin", "/v1/", "/v[2-3]"].map(Some)
    );
    assert_eq!(v1.get_methods(), [Method::GET, Method::PUT]);
    let [a, b, c, d, e, f] = admin.get_headers().try_into().unwrap();
    assert_eq!(a.get_name(), "a");
    assert!(a.get_present() && a.get_invert() && b.get_ignore_case() && !b.get_invert());
    assert_eq!(
        [
            b.get_exact(),
            c.get_prefix(),
            d.get_suffix(),
            e.get_contains(),
            f.get_regex()
        ],
        ["1", "2", "3", "4", "5+"].map(Some)
    );
}

#[test]
fn exported_services() {
    let consumers = [
        Consumer::peer("west"),
        Consumer::partition("billing"),
        Consumer::sameness_group("all"),
    ];
    let view = view(
        ExportedServices::new()
            .partition("retail")
            .export(Target::from("*").namespace("shop"), consumers.clone()),
        json!({"Kind": "exported-services", "Name": "retail", "Partition": "retail", "Services": [
            {"Name": "*", "Namespace": "shop", "Consumers": [
                {"Peer": "west"}, {"Partition": "billing"}, {"SamenessGroup": "all"},
            ]},
        ]}),
    );
    let [export] = view.get_exports().try_into().unwrap();
    assert_eq!([export.get_name(), export.get_namespace()], ["*", "shop"]);
    assert_eq!(export.get_consumers(), consumers);
}

#[test]
fn service_router() {
    let route = Route::new()
        .path_prefix("/v2/")
        .methods([Method::POST])
        .header(HeaderMatch::present("x-beta"))
        .query_params([QueryMatch::present("a"), QueryMatch::exact("b", "1")])
        .query_param(QueryMatch::regex("c", "2+"))
        .service("next")
        .subset("v2")
        .namespace("shop")
        .partition("retail")
        .prefix_rewrite("/")
        .request_timeout(Duration::from_millis(1100))
        .idle_timeout(Duration::from_secs(90))
        .num_retries(3)
        .retry_on([RetryOn::ServerError, RetryOn::Unavailable])
        .retry_on_connect_failure(true)
        .retry_on_status_codes([StatusCode::TOO_MANY_REQUESTS])
        .request_headers(
            HeaderEdits::new()
                .add("x-a", "1")
                .set("x-b", "2")
                .remove("x-c"),
        )
        .response_headers(HeaderEdits::new().remove("server"));
    let view = view(
        ServiceRouter::new("api").route(route).route(Route::new()),
        json!({"Kind": "service-router", "Name": "api", "Routes": [{
            "Match": {"HTTP": {
                "PathPrefix": "/v2/", "Methods": ["POST"],
                "Header": [{"Name": "x-beta", "Present": true}],
                "QueryParam": [
                    {"Name": "a", "Present": true},
                    {"Name": "b", "Exact": "1"},
                    {"Name": "c", "Regex": "2+"},
                ],
            }},
            "Destination": {
                "Service": "next", "ServiceSubset": "v2", "Namespace": "shop", "Partition": "retail",
                "PrefixRewrite": "/", "RequestTimeout": "1100ms", "IdleTimeout": "1m30s",
                "NumRetries": 3, "RetryOn": ["5xx", "unavailable"], "RetryOnConnectFailure": true,
                "RetryOnStatusCodes": [429],
                "RequestHeaders": {"Add": {"x-a": "1"}, "Set": {"x-b": "2"}, "Remove": ["x-c"]},
                "ResponseHeaders": {"Remove": ["server"]},
            },
        }, {}]}),
    );
    let [route, rest] = view.get_routes().try_into().unwrap();
    assert_eq!((rest.get_service(), rest.get_idle_timeout()), (None, None));
    assert_eq!(
        [route.get_path_prefix(), route.get_prefix_rewrite()],
        ["/v2/", "/"].map(Some)
    );
    assert_eq!(route.get_methods(), [Method::POST]);
    assert_eq!(route.get_headers()[0].get_name(), "x-beta");
    let [a, b, c] = route.get_query_params().try_into().unwrap();
    assert!(a.get_present());
    assert_eq!([b.get_exact(), c.get_regex()], ["1", "2+"].map(Some));
    assert_eq!(
        [
            route.get_service(),
            route.get_subset(),
            route.get_namespace(),
            route.get_partition()
        ],
        ["next", "v2", "shop", "retail"].map(Some)
    );
    assert_eq!(route.get_request_timeout(), millis(1100));
    assert_eq!(route.get_idle_timeout(), millis(90_000));
    assert_eq!(route.get_num_retries(), 3);
    assert_eq!(
        route.get_retry_on(),
        [RetryOn::ServerError, RetryOn::Unavailable]
    );
    assert!(route.get_retry_on_connect_failure());
    assert_eq!(
        route.get_retry_on_status_codes(),
        [StatusCode::TOO_MANY_REQUESTS]
    );
    let edits = route.get_request_headers().unwrap();
    assert_eq!(edits.get_add(), BTreeMap::from([("x-a", "1")]));
    assert_eq!(edits.get_set(), BTreeMap::from([("x-b", "2")]));
    assert_eq!(edits.get_remove(), ["x-c"]);
    assert_eq!(
        route.get_response_headers().unwrap().get_remove(),
        ["server"]
    );
}

#[test]
fn service_splitter() {
    let canary = Split::new(0.25)
        .service("next")
        .subset("v2")
        .namespace("shop")
        .partition("retail")
        .request_headers(HeaderEdits::new().set("x-canary", "1"))
        .response_headers(HeaderEdits::new().remove("etag"));
    let view = view(
        ServiceSplitter::new("api").splits([Split::new(99.75), canary]),
        json!({"Kind": "service-splitter", "Name": "api", "Splits": [{"Weight": 99.75}, {
            "Weight": 0.25, "Service": "next", "ServiceSubset": "v2",
            "Namespace": "shop", "Partition": "retail",
            "RequestHeaders": {"Set": {"x-canary": "1"}}, "ResponseHeaders": {"Remove": ["etag"]},
        }]}),
    );
    let [stable, canary] = view.get_splits().try_into().unwrap();
    assert_eq!([stable.get_weight(), canary.get_weight()], [99.75, 0.25]);
    assert_eq!(
        [
            canary.get_service(),
            canary.get_subset(),
            canary.get_namespace(),
            canary.get_partition()
        ],
        ["next", "v2", "shop", "retail"].map(Some)
    );
    assert_eq!(
        canary.get_request_headers().unwrap().get_set()["x-canary"],
        "1"
    );
    assert_eq!(
        canary.get_response_headers().unwrap().get_remove(),
        ["etag"]
    );
}

#[test]
fn service_resolver() {
    let backup = Destination::new()
        .service("backup")
        .subset("v0")
        .namespace("shop")
        .partition("retail");
    let view = view(
        ServiceResolver::new("api")
            .subset(
                "v1",
                Subset::new()
                    .filter("Service.Meta.version == v1")
                    .only_passing(true),
            )
            .default_subset("v1")
            .failover("*", [Destination::new().peer("west"), backup])
            .failover("v1", [Destination::new().sameness_group("all")])
            .connect_timeout(Duration::from_millis(300))
            .request_timeout(Duration::from_secs(20))
            .balancing(Balancing::LeastRequest(3)),
        json!({
            "Kind": "service-resolver", "Name": "api", "DefaultSubset": "v1",
            "Subsets": {"v1": {"Filter": "Service.Meta.version == v1", "OnlyPassing": true}},
            "Failover": {
                "*": {"Targets": [{"Peer": "west"}, {
                    "Service": "backup", "ServiceSubset": "v0",
                    "Namespace": "shop", "Partition": "retail",
                }]},
                "v1": {"SamenessGroup": "all"},
            },
            "ConnectTimeout": "300ms", "RequestTimeout": "20s",
            "LoadBalancer": {"Policy": "least_request", "LeastRequestConfig": {"ChoiceCount": 3}},
        }),
    );
    assert_eq!(view.get_default_subset(), Some("v1"));
    let subset = &view.get_subsets()["v1"];
    assert_eq!(subset.get_filter(), Some("Service.Meta.version == v1"));
    assert!(subset.get_only_passing());
    let failover = view.get_failover();
    assert_eq!(failover["v1"][0].get_sameness_group(), Some("all"));
    assert_eq!(failover["*"][0].get_peer(), Some("west"));
    let backup = &failover["*"][1];
    assert_eq!(
        [
            backup.get_service(),
            backup.get_subset(),
            backup.get_namespace(),
            backup.get_partition()
        ],
        ["backup", "v0", "shop", "retail"].map(Some)
    );
    assert_eq!(view.get_connect_timeout(), millis(300));
    assert_eq!(view.get_request_timeout(), millis(20_000));
    assert_eq!(view.get_balancing(), Balancing::LeastRequest(3));
    assert_eq!(view.remove_default_subset().get_default_subset(), None);
}

#[test]
fn service_resolver_with_a_redirect() {
    let view = view(
        ServiceResolver::new("api-west")
            .redirect(Destination::new().service("api").peer("west"))
            .balancing(Balancing::Random),
        json!({
            "Kind": "service-resolver", "Name": "api-west",
            "Redirect": {"Service": "api", "Peer": "west"}, "LoadBalancer": {"Policy": "random"},
        }),
    );
    assert_eq!(view.get_redirect().unwrap().get_peer(), Some("west"));
    assert_eq!(view.get_balancing(), Balancing::Random);
    let reset = view.redirect(None).balancing(Balancing::RoundRobin);
    assert_eq!(reset.build(), ServiceResolver::new("api-west").build());
}

#[test]
fn sameness_group() {
    let view = view(
        SamenessGroup::new("all")
            .partition("retail")
            .include_local(true)
            .default_for_failover(true)
            .member(Member::partition("billing"))
            .member(Member::peer("west")),
        json!({
            "Kind": "sameness-group", "Name": "all", "Partition": "retail",
            "IncludeLocal": true, "DefaultForFailover": true,
            "Members": [{"Partition": "billing"}, {"Peer": "west"}],
        }),
    );
    assert!(view.get_include_local() && view.get_default_for_failover());
    let [billing, west] = view.get_members().try_into().unwrap();
    assert_eq!(
        [billing.get_partition(), west.get_peer()],
        ["billing", "west"].map(Some)
    );
}

#[test]
fn gateway_networks() {
    let cidrs = ["10.0.0.0/8", "fd00::/8"];
    let network = Network::new("private")
        .cidrs(cidrs)
        .trusted(true)
        .peers(["west"])
        .gateways(2);
    let view = view(
        GatewayNetworks::new().partition("retail").network(network),
        json!({
            "Kind": "gateway-networks", "Partition": "retail", "metadata": {"v": 1},
            "Networks": [
                {"Name": "private", "CIDRs": cidrs, "Trusted": true, "Peers": ["west"], "Gateways": 2},
            ],
        }),
    );
    let [network] = view.get_networks().try_into().unwrap();
    assert_eq!(network.get_name(), "private");
    assert_eq!(network.get_cidrs(), cidrs);
    assert!(network.get_trusted());
    assert_eq!(network.get_peers(), ["west"]);
    assert_eq!(network.get_gateways(), 2);
}

#[test]
fn mesh() {
    use TlsVersion::{V1_0, V1_1, V1_2, V1_3};
    let view = view(
        MeshConfig::new()
            .partition("retail")
            .incoming_tls_min_version(V1_0)
            .incoming_tls_max_version(V1_2)
            .outgoing_tls_min_version(V1_1)
            .outgoing_tls_max_version(V1_3)
            .sanitize_client_cert_header(true)
            .insecure_disable_path_normalization(true)
            .merge_slashes(true)
            .escaped_slashes(EscapedSlashes::RejectRequest)
            .headers_with_underscores(Underscores::DropHeader)
            .peer_through_gateways(true),
        json!({
            "Kind": "mesh", "Partition": "retail",
            "TLS": {
                "Incoming": {"TLSMinVersion": "TLSv1_0", "TLSMaxVersion": "TLSv1_2"},
                "Outgoing": {"TLSMinVersion": "TLSv1_1", "TLSMaxVersion": "TLSv1_3"},
            },
            "HTTP": {"SanitizeXForwardedClientCert": true, "Incoming": {"RequestNormalization": {
                "InsecureDisablePathNormalization": true, "MergeSlashes": true,
                "PathWithEscapedSlashesAction": "REJECT_REQUEST",
                "HeadersWithUnderscoresAction": "DROP_HEADER",
            }}},
            "Peering": {"PeerThroughMeshGateways": true},
        }),
    );
    assert_eq!(view.get_incoming_tls_min_version(), V1_0);
    assert_eq!(view.get_incoming_tls_max_version(), V1_2);
    assert_eq!(view.get_outgoing_tls_min_version(), V1_1);
    assert_eq!(view.get_outgoing_tls_max_version(), V1_3);
    assert!(view.get_sanitize_client_cert_header());
    assert!(view.get_insecure_disable_path_normalization() && view.get_merge_slashes());
    assert_eq!(view.get_escaped_slashes(), EscapedSlashes::RejectRequest);
    assert_eq!(view.get_headers_with_underscores(), Underscores::DropHeader);
    assert!(view.get_peer_through_gateways());
}
