//! Tests of the balancers `ring_hash` and `maglev`, and of their hash policies.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::Router;
use http::{Request, StatusCode};
use meshpact::{
    Body, Cluster,
    ErrorKind::{Invalid, Unsupported},
    Mesh, Target, Workload,
    model::{
        Action, ConfigEntry, Instance,
        policy::{Balancing, HashPolicy, ServiceResolver},
    },
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
};

use crate::support::*;

const POLICIES: [&str; 2] = ["ring_hash", "maglev"];

fn resolver(balancer: Value) -> Value {
    json!({"Kind": "service-resolver", "Name": "api", "LoadBalancer": balancer})
}

fn by_user(policy: &str) -> Value {
    let header = json!({"Field": "header", "FieldValue": "X-User"});
    resolver(json!({"Policy": policy, "HashPolicies": [header]}))
}

fn ring_with(hash_policies: Value) -> Value {
    resolver(json!({"Policy": "ring_hash", "HashPolicies": hash_policies}))
}

/// Starts the cluster `east`, which allows every call, with `resolver` for the service `api`.
async fn east_with(protocol: &str, resolver: Value) -> Cluster {
    let builder = cluster_builder("east").default_policy(Action::Allow);
    let east = builder.start().await.unwrap();
    configure(&east, [default_protocol_entry(protocol), resolver]).await;
    east
}

/// Starts an instance of `api` that responds with `number`. The status is 500 while the returned
/// flag is set.
async fn serve_number(mesh: &Mesh, number: usize, weight: u16) -> Arc<AtomicBool> {
    let is_failing = Arc::new(AtomicBool::new(false));
    let flag = is_failing.clone();
    let router = Router::new().fallback(move || {
        let status = if flag.load(Relaxed) {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::OK
        };
        std::future::ready((status, number.to_string()))
    });
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = Instance::new("api", socket.local_addr().unwrap());
    let mut instance = instance.unwrap().native();
    instance.service.weights.passing = weight;
    let api = workload(mesh, "api").await;
    let listener = api.listen_as(socket, instance).await.unwrap();
    tokio::spawn(listener.serve_http(router));
    is_failing
}

async fn serve_numbers(mesh: &Mesh, count: usize) -> Vec<Arc<AtomicBool>> {
    let mut flags = Vec::new();
    for number in 0..count {
        flags.push(serve_number(mesh, number, 1).await);
    }
    flags
}

/// Returns the number of the instance that serves a request.
async fn served_by(
    caller: &Workload,
    target: impl Into<Target>,
    path: &str,
    headers: &[(&str, &str)],
) -> usize {
    let mut request = Request::get(path);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let (_, body) = send(caller, target, request.body(Body::empty()).unwrap()).await;
    body.parse().expect(&body)
}

/// Returns the instance that serves each of the first `count` users.
async fn owners(caller: &Workload, target: impl Into<Target>, count: usize) -> Vec<usize> {
    let target = target.into();
    let mut owners = Vec::new();
    for user in 0..count {
        owners.push(served_by(caller, &target, "/", &[("x-user", &user.to_string())]).await);
    }
    owners
}

/// Returns how many different instances serve 30 requests. Each `#` in `path` and `header_value` is
/// replaced by the request's number.
async fn spread(caller: &Workload, path: &str, header_name: &str, header_value: &str) -> usize {
    let mut instances = BTreeSet::new();
    for number in 0..30 {
        let path = path.replace('#', &number.to_string());
        let value = header_value.replace('#', &number.to_string());
        instances.insert(served_by(caller, "api", &path, &[(header_name, &value)]).await);
    }
    instances.len()
}

#[tokio::test]
async fn adding_one_instance_to_ten_moves_at_most_15_percent_of_keys() {
    const USERS: usize = 1000;
    for policy in POLICIES {
        let east = east_with("http", by_user(policy)).await;
        serve_numbers(&east, 10).await;
        let web = workload(&east, "web").await;
        let before = owners(&web, "api", USERS).await;
        serve_number(&east, 10, 1).await;
        wait_for_value(web.resolve("api").await, |endpoints| endpoints.len() == 11).await;
        let after = owners(&web, "api", USERS).await;
        let moved = before.iter().zip(&after).filter(|(old, new)| old != new);
        let moved = moved.count();
        println!("{policy} moved {moved} of {USERS} keys");
        assert!((30..=150).contains(&moved), "{policy}: {moved}");
    }
}

#[tokio::test]
async fn an_embedded_client_a_sidecar_and_a_gateway_agree_on_each_key() {
    for policy in POLICIES {
        let east = east_with("http", by_user(policy)).await;
        serve_numbers(&east, 3).await;
        let expected = owners(&workload(&east, "web").await, "api", 30).await;
        assert!(BTreeSet::from_iter(&expected).len() > 1);

        let sidecar = TestSidecar::outbound(&east, "jobs", json!({"DestinationName": "api"})).await;
        for (user, owner) in expected.iter().enumerate() {
            let response = raw_get(sidecar.dial().await, "/", &format!("x-user: {user}\r\n")).await;
            assert_eq!(response, (200, owner.to_string()));
        }

        let west = cluster("west").await;
        peer(&east, &west).await;
        export_and_allow(&east, "api", "west").await;
        wait_for_imports(&west, "east", &["api"]).await;
        let remote = workload(&west, "web").await;
        let import = Target::peer("east", "api");
        assert_eq!(owners(&remote, import, 30).await, expected);
    }
}

#[tokio::test]
async fn a_heavier_instance_owns_more_keys() {
    for policy in POLICIES {
        let east = east_with("http", by_user(policy)).await;
        serve_number(&east, 0, 1).await;
        serve_number(&east, 1, 4).await;
        let owners = owners(&workload(&east, "web").await, "api", 300).await;
        let light = owners.iter().filter(|owner| **owner == 0).count();
        assert!((20..=105).contains(&light), "{policy}: {light}");
    }
}

#[tokio::test]
async fn only_the_keys_of_an_ejected_instance_move_and_they_come_back() {
    for policy in POLICIES {
        let east = east_with("http", by_user(policy)).await;
        let flags = serve_numbers(&east, 3).await;
        let web = workload(&east, "web").await;
        let before = owners(&web, "api", 20).await;
        let sick = before[0];
        flags[sick].store(true, Relaxed);
        eventually(async || owners(&web, "api", 1).await != [sick]).await;
        for (old, new) in before.iter().zip(owners(&web, "api", 20).await) {
            assert!(*old == sick || *old == new, "{policy}");
        }
        flags[sick].store(false, Relaxed);
        eventually(async || owners(&web, "api", 20).await == before).await;
    }
}

#[tokio::test]
async fn the_keys_of_an_unreachable_instance_go_to_the_same_instance_for_every_caller() {
    for policy in POLICIES {
        let east = east_with("http", by_user(policy)).await;
        serve_numbers(&east, 3).await;
        // A socket that is bound but does not listen refuses connections.
        let closed = TcpSocket::new_v4().unwrap();
        closed.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let dead = Instance::new("api", closed.local_addr().unwrap()).unwrap();
        east.catalog().register(dead.native()).await.unwrap();
        let first = owners(&workload(&east, "web").await, "api", 40).await;
        assert_eq!(
            owners(&workload(&east, "jobs").await, "api", 40).await,
            first
        );
    }
}

#[tokio::test]
async fn policies_combine_until_a_terminal_one_and_a_request_without_a_key_goes_anywhere() {
    let policies = json!([
        {"Field": "query_parameter", "FieldValue": "cart", "Terminal": true},
        {"Field": "cookie", "FieldValue": "id"},
        {"Field": "query_parameter", "FieldValue": "page"},
    ]);
    let east = east_with("http", ring_with(policies)).await;
    serve_numbers(&east, 3).await;
    let web = workload(&east, "web").await;
    assert_eq!(spread(&web, "/?x=#&cart=7", "cookie", "id=#").await, 1);
    assert_eq!(spread(&web, "/?page=1", "cookie", "a=#; id=7").await, 1);
    assert!(spread(&web, "/?cart=#", "cookie", "id=7").await > 1);
    assert!(spread(&web, "/?page=#", "cookie", "id=7").await > 1);
    assert!(spread(&web, "/?page=1", "cookie", "id=#").await > 1);
    assert!(spread(&web, "/", "cookie", "other=7; id=; =; \"").await > 1);
}

#[tokio::test]
async fn a_generated_cookie_leads_back_to_the_instance_that_served_the_first_request() {
    for (config, attributes) in [
        (
            json!({"TTL": "1h", "Path": "/shop"}),
            "Max-Age=3600; Path=/shop; HttpOnly",
        ),
        (json!({"Session": true}), "HttpOnly"),
    ] {
        let policy = json!({"Field": "cookie", "FieldValue": "id", "CookieConfig": config});
        let east = east_with("http", ring_with(json!([policy]))).await;
        serve_numbers(&east, 3).await;
        let client = workload(&east, "web").await.http_client();
        for _ in 0..15 {
            let (first, first_body) = client.get("api", "/").await.unwrap().into_parts();
            let set_cookie = first.headers["set-cookie"].to_str().unwrap();
            let (cookie, rest) = set_cookie.split_once("; ").unwrap();
            assert_eq!(rest, attributes);
            let request = Request::get("/").header("cookie", cookie);
            let request = request.body(Body::empty()).unwrap();
            let second = client.request("api", request).await.unwrap();
            assert!(!second.headers().contains_key("set-cookie"));
            assert_eq!(
                second.into_body().bytes(16).await.unwrap(),
                first_body.bytes(16).await.unwrap()
            );
        }
    }
}

#[tokio::test]
async fn a_generated_cookie_does_not_replace_the_applications_own() {
    let policy = json!({"Field": "cookie", "FieldValue": "id", "CookieConfig": {"Session": true}});
    let east = east_with("http", ring_with(json!([policy]))).await;
    let router = Router::new().fallback(async || [("set-cookie", "id=own")]);
    http_service(&east, "api", router).await;
    let client = workload(&east, "web").await.http_client();
    let response = client.get("api", "/").await.unwrap();
    let cookies = Vec::from_iter(response.headers().get_all("set-cookie"));
    assert_eq!(cookies, ["id=own"]);
}

#[tokio::test]
async fn an_embedded_workloads_connections_stay_at_one_instance_by_source_ip() {
    let east = east_with("tcp", ring_with(json!([{"SourceIP": true}]))).await;
    for number in 0..3 {
        let mut listener = listener(&east, "api").await;
        tokio::spawn(async move {
            while let Ok(mut stream) = listener.accept().await {
                _ = stream.write_u8(number).await;
                _ = stream.shutdown().await;
            }
        });
    }
    let web = workload(&east, "web").await;
    let mut instances = BTreeSet::new();
    for _ in 0..12 {
        let mut stream = web.connect("api").await.unwrap();
        instances.insert(with_timeout(stream.read_u8()).await.unwrap());
    }
    assert_eq!(instances.len(), 1);
}

// Only Linux lets a socket use any address in 127.0.0.0/8 without further setup.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_sidecar_hashes_the_address_of_each_client() {
    for protocol in ["http", "tcp"] {
        let east = east_with(protocol, ring_with(json!([{"SourceIP": true}]))).await;
        serve_numbers(&east, 3).await;
        let sidecar = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
        let upstream = sidecar.dial().await.peer_addr().unwrap();
        let call_from = async |host: u8| {
            let socket = TcpSocket::new_v4().unwrap();
            socket
                .bind(SocketAddr::from(([127, 0, 0, host], 0)))
                .unwrap();
            raw_get(socket.connect(upstream).await.unwrap(), "/", "").await
        };
        let mut responses = BTreeSet::new();
        for host in 1..=20 {
            let response = call_from(host).await;
            assert_eq!(response.0, 200);
            assert_eq!(call_from(host).await, response, "{protocol}");
            responses.insert(response);
        }
        assert!(responses.len() > 1, "{protocol}");
    }
}

#[tokio::test]
async fn a_tcp_service_cannot_hash_a_part_of_a_request() {
    let east = cluster("east").await;
    let result = try_configure(&east, [by_user("maglev")]).await;
    assert_error(result, Invalid, "HashPolicies");
    configure(&east, [default_protocol_entry("http"), by_user("maglev")]).await;
    let result = try_configure(&east, [default_protocol_entry("tcp")]).await;
    assert_error(result, Invalid, "HashPolicies");
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let policy = |policy| ring_with(json!([policy]));
    let field = |field, name| policy(json!({"Field": field, "FieldValue": name}));
    let cookie =
        |config| policy(json!({"Field": "cookie", "FieldValue": "id", "CookieConfig": config}));
    let sizes = |name, min, max| {
        let config = json!({"MinimumRingSize": min, "MaximumRingSize": max});
        resolver(json!({"Policy": name, "RingHashConfig": config}))
    };
    for (entry, kind, message) in [
        (by_user("random"), Invalid, "HashPolicies: needs"),
        (policy(json!({"Terminal": true})), Invalid, "exactly one"),
        (
            policy(json!({"SourceIP": true, "Field": "cookie"})),
            Invalid,
            "exactly one",
        ),
        (
            policy(json!({"SourceIP": true, "FieldValue": "a"})),
            Invalid,
            "[0].FieldValue",
        ),
        (
            policy(json!({"SourceIP": true, "CookieConfig": {"Session": true}})),
            Invalid,
            "CookieConfig: needs",
        ),
        (field("body", "a"), Invalid, "Field"),
        (field("header", ""), Invalid, "FieldValue: is required"),
        (field("header", ":scheme"), Unsupported, "FieldValue"),
        (field("cookie", "a;b"), Invalid, "FieldValue"),
        (field("query_parameter", "a=b"), Invalid, "FieldValue"),
        (
            cookie(json!({"Session": true, "TTL": "1h"})),
            Invalid,
            "TTL",
        ),
        (cookie(json!({"TTL": 60})), Invalid, "TTL"),
        (cookie(json!({"Path": "/; Secure"})), Invalid, "Path"),
        (sizes("maglev", 1, 2), Invalid, "RingHashConfig: needs"),
        (sizes("ring_hash", 2, 1), Invalid, "MinimumRingSize"),
        (
            sizes("ring_hash", 1 << 20, 0),
            Unsupported,
            "MinimumRingSize",
        ),
    ] {
        assert_error(ConfigEntry::from_json(entry.to_string()), kind, message);
    }
}

#[test]
fn the_builder_writes_consuls_fields_and_reads_them_back() {
    let hour = Duration::from_secs(3600);
    let entry = ServiceResolver::new("api")
        .hash_policy(HashPolicy::header("x-user").terminal(true))
        .hash_policy(HashPolicy::cookie("id").cookie_ttl(hour).cookie_path("/"))
        .hash_policy(HashPolicy::query_parameter("cart"))
        .hash_policy(HashPolicy::source_ip())
        .minimum_ring_size(2048)
        .maximum_ring_size(65_536)
        .balancing(Balancing::RingHash)
        .build()
        .unwrap();
    let expected = json!({
        "Policy": "ring_hash",
        "RingHashConfig": {"MinimumRingSize": 2048, "MaximumRingSize": 65_536},
        "HashPolicies": [
            {"Field": "header", "FieldValue": "x-user", "Terminal": true},
            {"Field": "cookie", "FieldValue": "id", "CookieConfig": {"TTL": "3600s", "Path": "/"}},
            {"Field": "query_parameter", "FieldValue": "cart"},
            {"SourceIP": true},
        ],
    });
    assert_eq!(json!(entry)["LoadBalancer"], expected);

    let view = ServiceResolver::try_from(&entry).unwrap();
    assert_eq!(view.get_balancing(), Balancing::RingHash);
    assert_eq!(view.get_minimum_ring_size(), Some(2048));
    let policies = view.get_hash_policies();
    assert_eq!(policies[0].get_header(), Some("x-user"));
    assert_eq!(policies[0].get_cookie(), None);
    assert_eq!(policies[1].get_cookie_ttl(), Some(hour));
    assert_eq!(policies[2].get_query_parameter(), Some("cart"));
    assert!(policies[3].get_source_ip());

    let maglev = view.balancing(Balancing::Maglev);
    assert_eq!(maglev.get_minimum_ring_size(), None);
    assert_eq!(maglev.get_hash_policies().len(), 4);
    assert!(
        maglev
            .balancing(Balancing::Random)
            .get_hash_policies()
            .is_empty()
    );
}
