//! Tests of service routers, splitters, subsets and load balancing.

use axum::Router;
use http::Request;
use meshpact::{
    Body, ErrorKind, Target,
    model::{Health, Instance},
};
use serde_json::json;

use crate::harness::*;

/// Returns a function that sets an instance's `version` metadata.
fn set_version(version: &'static str) -> impl FnOnce(&mut Instance) {
    move |instance| {
        _ = instance
            .service
            .meta
            .insert("version".into(), version.into())
    }
}

/// Returns resolver fields that define the subsets `v1` (the default) and `v2` by that metadata.
fn version_subsets() -> serde_json::Value {
    json!({
        "DefaultSubset": "v1",
        "Subsets": {
            "v1": {"Filter": "Service.Meta.version == v1"},
            "v2": {"Filter": "Service.Meta.version == \"v2\"", "OnlyPassing": true},
        },
    })
}

#[tokio::test]
async fn a_split_shares_requests_exactly_and_nested_weights_multiply() {
    let east = permissive_http_cluster("east").await;
    for name in ["v1", "v2"] {
        serve_instance(&east, "api", responding_with(name), set_version(name)).await;
    }
    for name in ["canary", "spare"] {
        serve_label(&east, name, name).await;
    }
    let web = workload(&east, "web").await;
    let outer = json!([
        {"Weight": 70},
        {"Weight": 10, "ServiceSubset": "v2"},
        {"Weight": 20, "Service": "canary"},
    ]);
    let inner = json!([
        {"Weight": 75},
        {"Weight": 25, "Service": "spare"},
        {"Weight": 0, "Service": "nothing"},
    ]);
    configure(
        &east,
        [
            resolver("api", version_subsets()),
            splitter("api", outer),
            splitter("canary", inner),
        ],
    )
    .await;
    assert_eq!(
        count_responses(&web, "api", 100).await,
        counts([("v1", 70), ("v2", 10), ("canary", 15), ("spare", 5)])
    );

    let weights = web
        .resolve("api")
        .await
        .unwrap()
        .get()
        .iter()
        .map(|endpoint| endpoint.weight())
        .collect::<Vec<_>>();
    assert_eq!(weights, [7000, 1000, 1500, 500]);
}

#[tokio::test]
async fn the_first_route_that_matches_takes_a_request() {
    let east = permissive_http_cluster("east").await;
    for name in ["api", "admin", "beta", "writes", "search"] {
        serve_label(&east, name, name).await;
    }
    let route =
        |criteria, to: &str| json!({"Match": {"HTTP": criteria}, "Destination": {"Service": to}});
    let routes = json!([
        route(json!({"PathPrefix": "/admin"}), "admin"),
        route(
            json!({"Header": [{"Name": "x-beta", "Exact": "yes"}]}),
            "beta"
        ),
        route(
            json!({"Methods": ["POST"], "PathRegex": "/orders/[0-9]+"}),
            "writes"
        ),
        route(
            json!({
                "QueryParam": [{"Name": "q", "Regex": "[a-z]+"}, {"Name": "all", "Present": true}],
            }),
            "search"
        ),
    ]);
    configure(&east, [router("api", routes)]).await;
    let web = workload(&east, "web").await;
    for (request, expected) in [
        (
            Request::get("/admin/users").header("x-beta", "yes"),
            "admin",
        ),
        (Request::get("/").header("x-beta", "yes"), "beta"),
        (Request::get("/").header("x-beta", "no"), "api"),
        (Request::post("/orders/7"), "writes"),
        (Request::get("/orders/7"), "api"),
        (Request::post("/orders/7/x"), "api"),
        (Request::get("/?all&q=shoes"), "search"),
        (Request::get("/?q=shoes"), "api"),
        (Request::get("/?all&q=7&q=shoes"), "api"),
    ] {
        let (_, body) = send(&web, "api", request.body(Body::empty()).unwrap()).await;
        assert_eq!(body, expected);
    }
}

#[tokio::test]
async fn a_route_rewrites_the_path_and_its_header_edits_override_the_splits() {
    let east = permissive_http_cluster("east").await;
    http_service(&east, "v2", echo_head()).await;
    let destination = json!({
        "Service": "v2",
        "PrefixRewrite": "/",
        "ResponseHeaders": {"Set": {"x-served": "new"}},
        "RequestHeaders": {
            "Remove": ["x-secret"],
            "Add": {"x-list": "b"},
            "Set": {"x-who": "route"},
        },
    });
    let split =
        json!([{"Weight": 100, "RequestHeaders": {"Set": {"x-who": "split", "x-split": "1"}}}]);
    let routes = json!([{"Match": {"HTTP": {"PathPrefix": "/v2/"}}, "Destination": destination}]);
    configure(&east, [router("api", routes), splitter("v2", split)]).await;

    let request = Request::get("/v2/books?page=2")
        .header("x-secret", "1")
        .header("x-list", "a")
        .body(Body::empty());
    let response = workload(&east, "web")
        .await
        .http_client()
        .request("api", request.unwrap())
        .await
        .unwrap();
    assert_eq!(response.headers()["x-served"], "new");
    let seen = response.into_body().bytes(4096).await.unwrap();
    let mut lines: Vec<_> = str::from_utf8(&seen).unwrap().lines().collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "HTTP/2.0 /books?page=2",
            "x-list: a",
            "x-list: b",
            "x-split: 1",
            "x-who: route"
        ]
    );
}

#[tokio::test]
async fn a_subset_follows_its_filter_and_can_ask_for_passing_instances() {
    let east = permissive_http_cluster("east").await;
    serve_instance(&east, "api", responding_with("v1"), set_version("v1")).await;
    let second = serve_instance(&east, "api", responding_with("v2"), set_version("v2")).await;
    let next = resolver(
        "next",
        json!({"Redirect": {"Service": "api", "ServiceSubset": "v2"}}),
    );
    configure(&east, [resolver("api", version_subsets()), next]).await;
    let web = workload(&east, "web").await;
    assert_eq!(
        (
            count_responses(&web, "api", 6).await,
            count_responses(&web, "next", 6).await
        ),
        (counts([("v1", 6)]), counts([("v2", 6)]))
    );
    let name = web.resolve("next").await.unwrap().get()[0]
        .server_name()
        .unwrap()
        .to_owned();
    assert!(name.starts_with("v2.api.default.east.internal."), "{name}");

    let endpoints = web.resolve("next").await;
    east.catalog()
        .set_health(&second.key, Health::Warning)
        .await
        .unwrap();
    assert!(endpoints.unwrap().get().is_empty());
}

#[tokio::test]
async fn each_filter_operator_selects_the_matching_instances() {
    let east = permissive_http_cluster("east").await;
    let mut first = instance("api", 1)
        .native()
        .with_tag("primary")
        .with_health(Health::Warning);
    first.service.meta.extend([
        ("version".into(), "1.2".into()),
        ("a-b".into(), "x y".into()),
    ]);
    for instance in [
        first,
        instance("api", 2).native().with_tag("replica"),
        instance("api", 3).native(),
    ] {
        east.catalog().register(instance).await.unwrap();
    }
    let web = workload(&east, "web").await;
    for (filter, ports) in [
        ("Service.Meta.version == 1.2", &[1][..]),
        ("Service.Meta.version != `1.2`", &[2, 3]),
        (r#"Service.Meta["a-b"] == "x y""#, &[1]),
        ("version in Service.Meta", &[1]),
        (r#""primary" not in Service.Tags"#, &[2, 3]),
        ("Service.Tags contains replica", &[2]),
        ("Service.Tags not contains rep", &[1, 2, 3]),
        ("Service.Tags is empty", &[3]),
        ("Checks is not empty and Checks.Status == warning", &[1]),
        (r#"Service.ID matches "-[12]$""#, &[1, 2]),
        ("Service.ID not matches `2$`", &[1, 3]),
        (
            "Service.Port == 1 or Service.Port == 2 and Service.Tags is empty",
            &[1],
        ),
        ("not (Service.Port==1 or Service.Port==2)", &[3]),
        (
            r#"Service.Kind == "" and Service.Connect.Native == true and Node.Address == 10.0.0.1"#,
            &[1, 2, 3],
        ),
    ] {
        configure(
            &east,
            [resolver(
                "api",
                json!({"DefaultSubset": "s", "Subsets": {"s": {"Filter": filter}}}),
            )],
        )
        .await;
        let found: Vec<_> = web
            .resolve("api")
            .await
            .unwrap()
            .get()
            .iter()
            .map(|endpoint| endpoint.address().port())
            .collect();
        assert_eq!(found, ports, "{filter}");
    }
}

#[tokio::test]
async fn a_redirect_leads_a_tcp_connection_to_another_namespace_at_once() {
    let east = cluster("east").await;
    let shop = Target::from("db").namespace("shop");
    east.intentions().allow("web", &shop).await.unwrap();
    serve_echo(
        east.workload(&shop)
            .await
            .unwrap()
            .listen("127.0.0.1:0")
            .await
            .unwrap(),
    );
    echo_service(&east, "db").await;
    let web = workload(&east, "web").await;
    assert!(!can_call(&web, "db").await);

    configure(
        &east,
        [resolver(
            "db",
            json!({"Redirect": {"Service": "db", "Namespace": "shop"}}),
        )],
    )
    .await;
    let mut stream = web.connect("db").await.unwrap();
    assert!(
        stream
            .server_id()
            .to_string()
            .ends_with("/ns/shop/dc/east/svc/db")
            && echoes(&mut stream).await
    );
}

#[tokio::test]
async fn least_request_avoids_a_busy_endpoint_and_random_uses_all() {
    let east = permissive_http_cluster("east").await;
    let endless = Router::new().fallback(async || {
        let never = futures_util::stream::pending::<Result<String, std::io::Error>>();
        ([("x-busy", "1")], axum::body::Body::from_stream(never))
    });
    serve_instance(&east, "api", endless, |_| ()).await;
    serve_label(&east, "api", "quick").await;
    let client = workload(&east, "web").await.http_client();
    // Sends 60 requests under the policy `balancer`, and returns how many went to the endpoint
    // whose responses never end.
    let stuck_of_60 = async |balancer| {
        configure(&east, [resolver("api", json!({"LoadBalancer": balancer}))]).await;
        let mut stuck = Vec::new();
        for _ in 0..60 {
            let response = client.get("api", "/").await.unwrap();
            if response.headers().contains_key("x-busy") {
                stuck.push(response);
            }
        }
        stuck.len()
    };
    assert_eq!(stuck_of_60(json!({"Policy": "round_robin"})).await, 30);
    assert!((5..=55).contains(&stuck_of_60(json!({"Policy": "random"})).await));
    assert_eq!(
        stuck_of_60(json!({"Policy": "least_request", "LeastRequestConfig": {"ChoiceCount": 64}}))
            .await,
        1
    );
}

#[tokio::test]
async fn requests_beyond_one_connections_stream_limit_open_another_connection() {
    let east = permissive_http_cluster("east").await;
    http_service(&east, "api", echo_body()).await;
    let client = workload(&east, "web").await.http_client();
    let mut open = Vec::new();
    for _ in 0..300 {
        let (sender, body) = channel_body();
        open.push((
            sender,
            with_timeout(client.request("api", Request::post("/").body(body).unwrap()))
                .await
                .unwrap(),
        ));
    }
    assert!(open.iter().all(|(_, response)| response.status() == 200));
}

#[tokio::test]
async fn an_empty_subset_is_named_in_the_error() {
    let east = cluster_builder("east")
        .limits(limits(|limits| limits.connect_timeout = Default::default()))
        .start()
        .await
        .unwrap();
    serve_label(&east, "api", "plain").await;
    configure(&east, [resolver("api", version_subsets())]).await;
    assert_error(
        workload(&east, "web").await.connect("api").await,
        ErrorKind::Unavailable,
        "no instance in the subset v1",
    );
}
