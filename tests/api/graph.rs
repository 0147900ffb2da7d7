//! Tests the service graph, and access to the files of the web page that draws it.

use std::time::Duration;

use meshpact::{PeeringState, Remote, Server, Source, Target, parts::MemoryStore};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{harness::*, servers::start_three_servers, support::*};

/// Formats each edge as `source>destination state calls/errors/denials`. The IDs omit the default
/// partition and namespace, and the local cluster's prefix.
fn edge_summaries(graph: &Value) -> Vec<String> {
    let short_id = |id: &Value| json_string(id).replace("/default", "").replace("home/", "");
    let summarize = |edge: &Value| {
        let [calls, errors, denials] =
            ["Calls", "Errors", "Denials"].map(|name| &edge["Traffic"][name]);
        format!(
            "{}>{} {} {calls}/{errors}/{denials}",
            short_id(&edge["Source"]),
            short_id(&edge["Destination"]),
            json_string(&edge["State"])
        )
    };
    graph["Edges"]
        .as_array()
        .unwrap()
        .iter()
        .map(summarize)
        .collect()
}

/// Waits until the graph has exactly the `expected` edges, and returns the graph.
async fn wait_for_edges(api: &Api, expected: &[&str]) -> Value {
    eventually(async || edge_summaries(&api.get_json("meshpact/graph").await) == expected).await;
    api.get_json("meshpact/graph").await
}

/// Returns one edge of a traffic report, as observed by the source.
fn edge_report(source: &str, destination: &str, requests: u64) -> Value {
    json!({
        "Observer": "source",
        "Source": {"Name": source},
        "Destination": {"Name": destination},
        "Requests": requests,
    })
}

async fn post_traffic(api: &Api, edges: impl IntoIterator<Item = Value>) {
    api.request("POST", "meshpact/traffic", Value::from_iter(edges))
        .await
        .json();
}

#[tokio::test]
async fn a_peers_service_of_the_same_name_is_a_separate_node_and_a_failing_peer_is_marked() {
    let east = cluster("east").await;
    let west = Api::start("west").await;
    let link = peer_over_link(&east, &west.cluster).await;
    for cluster in [&east, &west.cluster] {
        configure(cluster, [default_protocol_entry("http")]).await;
        http_service(cluster, "api", error_status_router()).await;
        cluster.intentions().allow("web", "api").await.unwrap();
    }
    export_and_allow(&east, "api", "west").await;
    west.cluster
        .exports()
        .add("api", meshpact::Consumer::peer("east"))
        .await
        .unwrap();
    let west_web = workload(&*west.remote().await, "web").await;
    let east_web = workload(&east, "web").await;
    get_repeatedly(&west_web, "api", ("/", 200), 5).await;
    get_repeatedly(&west_web, Target::peer("east", "api"), ("/broken", 500), 3).await;
    get_repeatedly(&east_web, "api", ("/", 200), 4).await;
    get_repeatedly(&east_web, Target::peer("west", "api"), ("/", 403), 2).await;

    let expected = [
        "web>api healthy 5/0/0",
        "web>peer:east/api failing 3/3/0",
        "peer:east/web>api denied 2/0/2",
    ];
    let graph = wait_for_edges(&west, &expected).await;
    let api_nodes = graph["Nodes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| node["Name"] == "api");
    assert!(
        api_nodes
            .map(|node| (
                json_string(&node["Place"]),
                node["Inbound"]["Requests"].clone()
            ))
            .eq([("west".into(), json!(7)), ("east".into(), json!(3))])
    );
    let local_cluster = &graph["Clusters"][0];
    assert_eq!(
        [
            &local_cluster["Within"],
            &local_cluster["Outbound"],
            &local_cluster["Inbound"]
        ]
        .map(|traffic| traffic["Requests"].as_u64()),
        [5, 3, 2].map(Some)
    );
    let decisions = graph["Edges"]
        .as_array()
        .unwrap()
        .iter()
        .map(|edge| json_string(&edge["Intention"]["Text"]))
        .collect::<Vec<_>>();
    assert_eq!(
        decisions[0],
        "allowed by the intention web => api (precedence 9)"
    );
    assert!(
        decisions[1].starts_with("decided in east")
            && decisions[2] == "denied by the default policy"
    );

    link.cut();
    wait_for_peering_state(&west.cluster, "east", PeeringState::Failing).await;
    let peer = &wait_for_edges(&west, &expected).await["Clusters"][1];
    assert_eq!(
        (&peer["Name"], &peer["Home"], &peer["Peering"]["State"]),
        (&json!("east"), &json!(false), &json!("FAILING"))
    );
    assert!(
        peer["Peering"]["LastError"].is_string() && peer["Peering"]["DataAgeSeconds"].is_number()
    );
    assert_eq!(
        (
            &peer["Peering"]["Imports"]["First"],
            &peer["Peering"]["Exports"]["Count"]
        ),
        (&json!(["api"]), &json!(1))
    );
}

#[tokio::test]
async fn traffic_through_a_gateway_is_shown_once_and_the_gateways_failures_are_shown() {
    let east = Api::start("east").await;
    let west = cluster("west").await;
    peer(&east.cluster, &west).await;
    echo_service(&east.cluster, "db").await;
    let (_socket, address) = closed_port();
    east.cluster
        .catalog()
        .register(
            meshpact::model::Instance::new("dead", address)
                .unwrap()
                .native(),
        )
        .await
        .unwrap();
    east.cluster
        .intentions()
        .allow(Source::peer("west", "web"), "*")
        .await
        .unwrap();
    east.cluster
        .exports()
        .add("*", meshpact::Consumer::peer("west"))
        .await
        .unwrap();
    let web = workload(&west, "web").await;
    assert!(
        can_call(&web, Target::peer("east", "db")).await
            && !can_call(&web, Target::peer("east", "dead")).await
    );
    wait_for_edges(
        &east,
        &[
            "peer:west/(unknown)>dead failing 1/1/0",
            "peer:west/web>db healthy 1/0/0",
        ],
    )
    .await;
}

#[tokio::test]
async fn the_window_selects_the_traffic_counted_and_traffic_expires_after_an_hour() {
    let api = Api::start("east").await;
    let clock = Clock::pause();
    post_traffic(&api, [edge_report("web", "api", 600)]).await;
    clock.advance(Duration::from_secs(240)).await;
    post_traffic(
        &api,
        [edge_report("web", "api", 120), edge_report("web", "db", 1)],
    )
    .await;
    let graph_over = async |window| {
        api.get_json(&format!("meshpact/graph?window={window}"))
            .await
    };
    let last_minute = graph_over("1m").await;
    assert_eq!(
        edge_summaries(&last_minute),
        ["web>api healthy 120/0/0", "web>db healthy 1/0/0"]
    );
    assert!((1.8..=2.0).contains(&last_minute["Edges"][0]["Traffic"]["Rate"].as_f64().unwrap()));
    assert_eq!(
        edge_summaries(&graph_over("5m").await)[0],
        "web>api healthy 720/0/0"
    );
    clock.advance(Duration::from_secs(70)).await;
    assert_eq!(
        edge_summaries(&graph_over("1m").await)[0],
        "web>api idle 0/0/0"
    );
    clock.advance(Duration::from_secs(3600)).await;
    assert_eq!(graph_over("1h").await["Nodes"], json!([]));
    for query in ["window=2h", "window=0s", "window=soon", "layout=circles"] {
        // The error names the parameter, which is the query's first six characters.
        api.get(&format!("meshpact/graph?{query}"))
            .await
            .assert_status_and_body(400, &query[..6]);
    }
}

#[tokio::test]
async fn a_token_sees_and_reports_only_the_traffic_of_its_permitted_services() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    api.cluster.peerings().generate_token("west").await.unwrap();
    post_traffic(
        &api,
        [
            edge_report("web", "api", 1),
            edge_report("web", "secret", 1),
        ],
    )
    .await;
    let rules = r#"service "web" { policy = "write" }  service "api" { policy = "read"  intentions = "deny" }"#;
    let token = api.create_token_with_rules("default", &[rules]).await;
    let reply = api
        .request_with_token(&token, "GET", "meshpact/graph?layout=clusters", Value::Null)
        .await;
    assert!(
        !reply.text.contains("secret") && !reply.text.contains("west"),
        "{reply:?}"
    );
    assert_eq!(edge_summaries(&reply.json()), ["web>api healthy 1/0/0"]);
    assert_eq!(reply.json()["Clusters"][0]["Within"]["Requests"], 1);
    assert!(json_string(&reply.json()["Edges"][0]["Intention"]["Text"]).starts_with("not shown"));

    let post_with_token = async |edge: Value| {
        api.request_with_token(
            &token,
            "POST",
            "meshpact/traffic",
            json!([edge_report("web", "api", 5), edge]),
        )
        .await
    };
    post_with_token(edge_report("api", "web", 1))
        .await
        .assert_status_and_body(403, "service:write");
    let mut from_peer = edge_report("web", "api", 1);
    from_peer["Source"]["Peer"] = "west".into();
    post_with_token(from_peer)
        .await
        .assert_status_and_body(400, "is not in this cluster");
    post_with_token(json!({"Observer": "source"}))
        .await
        .assert_status_and_body(400, "not a list of edges");
    assert_eq!(
        edge_summaries(&api.get_json("meshpact/graph").await)[0],
        "web>api healthy 1/0/0"
    );

    let owner = api
        .create_token(
            "retail",
            json!({"Policies": [{"Name": "global-management"}]}),
        )
        .await;
    assert_eq!(
        api.request_with_token(
            &owner,
            "GET",
            "meshpact/graph?partition=retail",
            Value::Null
        )
        .await
        .json()["Nodes"],
        json!([])
    );
    api.request_with_token(&owner, "GET", "agent/metrics?partition=retail", Value::Null)
        .await
        .assert_status_and_body(403, "agent:read");
}

#[tokio::test]
async fn one_service_cannot_fill_the_graph_or_overflow_a_count() {
    let api =
        Api::from_builder(cluster_builder("east").limits(limits(|limits| limits.max_edges = 2)))
            .await;
    post_traffic(
        &api,
        (0..100).map(|number| edge_report("noisy", &format!("s{number}"), u64::MAX)),
    )
    .await;
    post_traffic(
        &api,
        [
            edge_report("noisy", "s0", u64::MAX),
            edge_report("web", "api", 1),
        ],
    )
    .await;
    let graph = edge_summaries(&api.get_json("meshpact/graph").await);
    assert_eq!(
        (graph.len(), graph[8].as_str()),
        (9, "web>api healthy 1/0/0")
    );
    assert_eq!(
        metric_value(
            api.server.metrics(),
            "meshpact_reported_edges_dropped_total"
        ),
        92.0
    );
}

#[tokio::test]
async fn a_partition_peer_or_service_cannot_use_up_the_edge_limit_of_another() {
    let api =
        Api::from_builder(cluster_builder("east").limits(limits(|limits| limits.max_edges = 2)))
            .await;
    let inbound_report = |source: Value, destination: Value| {
        json!({
            "Observer": "destination",
            "Source": source,
            "Destination": destination,
            "Requests": 1,
        })
    };
    let retail = |number: u32| json!({"Name": format!("r{number}"), "Partition": "retail"});
    let west = |number: u32| json!({"Name": format!("w{number}"), "Peer": "west"});
    post_traffic(
        &api,
        (0..100).map(|number| inbound_report(retail(0), retail(number))),
    )
    .await;
    post_traffic(
        &api,
        (0..100).map(|number| inbound_report(west(number), json!({"Name": "api"}))),
    )
    .await;
    post_traffic(
        &api,
        [
            inbound_report(west(7), json!({"Name": "db"})),
            edge_report("api", "db", 1),
        ],
    )
    .await;
    let expected = [
        "api>db",
        "peer:west/w0>api",
        "peer:west/w1>api",
        "peer:west/w7>db",
    ];
    assert_eq!(
        edge_summaries(&api.get_json("meshpact/graph").await),
        expected.map(|edge| format!("{edge} healthy 1/0/0"))
    );
}

#[tokio::test]
async fn a_flood_of_invented_names_evicts_nothing_and_does_not_delay_other_servers() {
    let (servers, _stores) = start_three_servers().await;
    servers[0]
        .cluster
        .catalog()
        .register(instance("quiet", 1))
        .await
        .unwrap();
    let random_name = |_| {
        std::iter::repeat_with(fastrand::lowercase)
            .take(60)
            .collect::<String>()
    };
    let noise = (0..4000)
        .map(random_name)
        .map(|name| edge_report("noisy", &name, u64::MAX));
    post_traffic(&servers[0], noise.chain([edge_report("web", "api", 1)])).await;
    for api in &servers {
        eventually(async || {
            edge_summaries(&api.get_json("meshpact/graph").await)
                .contains(&"web>api healthy 1/0/0".into())
        })
        .await;
    }
    let graph = servers[0].get_json("meshpact/graph").await;
    assert!(
        graph["Nodes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|node| node["Name"] == "quiet")
    );
    assert!(graph["OmittedEdges"].as_u64() > Some(3000));
}

#[tokio::test]
async fn every_server_and_agent_has_the_whole_graph() {
    let (servers, _stores) = start_three_servers().await;
    let agent = Server::agent(
        Remote::builder().address(servers[1].address()),
        MemoryStore::new(),
    );
    let agent = agent.node_name("n1").bind("127.0.0.1:0").await.unwrap();
    let agent = Api {
        cluster: servers[0].cluster.clone(),
        server: agent,
        admin_token: String::new(),
    };
    post_traffic(&servers[0], [edge_report("web", "api", 3)]).await;
    post_traffic(&agent, [edge_report("web", "api", 4)]).await;
    wait_for_edges(&servers[2], &["web>api healthy 7/0/0"]).await;
    // A restore reloads the store. The reload must not count the latest traffic report twice.
    let remote = servers[0].remote().await;
    remote
        .snapshots()
        .restore(&remote.snapshots().save().await.unwrap())
        .await
        .unwrap();
    post_traffic(&servers[2], [edge_report("web", "db", 1)]).await;
    for api in servers.iter().chain([&agent]) {
        wait_for_edges(api, &["web>api healthy 7/0/0", "web>db healthy 1/0/0"]).await;
    }
    let (status, _) = raw_http(
        TcpStream::connect(agent.address()).await.unwrap(),
        &page_request("/ui/", ""),
    )
    .await;
    assert_eq!(status, 200);
}

#[tokio::test]
async fn the_layout_has_no_overlaps_and_keeps_nodes_in_their_boxes_at_any_size() {
    for (services, edge_count) in [(1, 1), (12, 16), (30, 45), (200, 400), (1200, 5000)] {
        let api = Api::start("east").await;
        let mut random = fastrand::Rng::with_seed(services);
        let service = |number: u64| {
            let peer = ["north", "west"].get(number as usize % 7);
            json!({
                "Name": format!("service-{number}"),
                "Namespace": format!("team-{}", number % 3),
                "Peer": peer,
            })
        };
        let edge = |number: u64| {
            let source = service(number % services / 7 * 7 + 2 + number % 5);
            let destination = service(random.u64(..services));
            json!({
                "Observer": "source",
                "Source": source,
                "Destination": destination,
                "Requests": 1,
            })
        };
        post_traffic(&api, (0..edge_count).map(edge)).await;
        for grouping in ["", "clusters", "namespaces", "clusters,namespaces"] {
            let graph = api
                .get_json(&format!("meshpact/graph?layout={grouping}"))
                .await;
            assert_valid_layout(&graph, grouping);
            assert_eq!(graph["OmittedEdges"].as_u64().unwrap() > 0, services > 1000);
            post_traffic(
                &api,
                [json!({
                    "Observer": "source",
                    "Source": service(2),
                    "Destination": service(2),
                    "Requests": 1,
                })],
            )
            .await;
        }
    }
}

/// Asserts that the layout places every node and every box that `grouping` asks for, that each
/// rectangle lies inside its parents' boxes, and that no other rectangles overlap.
fn assert_valid_layout(graph: &Value, grouping: &str) {
    let rectangles = |name| {
        let bounds = |rectangle: &Value| {
            ["X", "Y", "Width", "Height"].map(|field| rectangle[field].as_f64().unwrap())
        };
        graph["Layout"][name]
            .as_object()
            .unwrap()
            .iter()
            .map(|(id, rectangle)| (id.clone(), bounds(rectangle)))
            .collect::<Vec<_>>()
    };
    let nodes = rectangles("Nodes");
    let boxes = rectangles("Boxes");
    let count = |name| graph[name].as_array().unwrap().len();
    let expected_boxes = |kind, name| {
        if grouping.contains(kind) {
            count(name)
        } else {
            0
        }
    };
    assert_eq!(
        (nodes.len(), boxes.len()),
        (
            count("Nodes"),
            expected_boxes("clusters", "Clusters") + expected_boxes("namespaces", "Namespaces")
        )
    );
    let all = [nodes, boxes].concat();
    for ((id, [x, y, width, height]), (other, [other_x, other_y, other_width, other_height])) in
        all.iter().flat_map(|a| all.iter().map(move |b| (a, b)))
    {
        // An ID is a path, so a box's ID is a prefix of the IDs of everything in the box.
        if other
            .strip_prefix(id)
            .is_some_and(|rest| rest.starts_with('/'))
        {
            assert!(
                x < other_x
                    && y < other_y
                    && x + width > other_x + other_width
                    && y + height > other_y + other_height,
                "{other} leaves {id}"
            );
        } else if !id.starts_with(other) {
            assert!(
                x + width <= *other_x
                    || other_x + other_width <= *x
                    || y + height <= *other_y
                    || other_y + other_height <= *y,
                "{id} covers {other}"
            );
        }
    }
}

fn page_request(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n{headers}connection: close\r\n\r\n")
}

#[tokio::test]
async fn another_site_may_link_to_the_page_but_not_load_its_scripts_or_call_the_api() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    for (path, status) in [
        ("/", 307),
        ("/ui", 307),
        ("/ui/", 200),
        ("/ui/main.js", 403),
        ("/v1/meshpact/version", 403),
    ] {
        let request = page_request(path, "sec-fetch-site: cross-site\r\n");
        let (actual_status, _) =
            raw_http(TcpStream::connect(api.address()).await.unwrap(), &request).await;
        assert_eq!(actual_status, status, "{path}");
    }
}

#[tokio::test]
async fn a_partition_is_called_unused_only_if_the_token_can_tell() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    echo_service(&api.cluster.partition("retail").unwrap(), "stock").await;
    let others = async |token: &str, partition: &str| {
        let path = format!("meshpact/graph?partition={partition}");
        let reply = api.request_with_token(token, "GET", &path, Value::Null);
        reply.await.json()["OtherPartitions"].take()
    };
    assert_eq!(
        others(&api.admin_token, "typo").await,
        json!(["default", "retail"])
    );
    assert_eq!(others(&api.admin_token, "retail").await, Value::Null);

    let one_service = [r#"service "cart" { policy = "read" }"#];
    let token = api.create_token_with_rules("retail", &one_service).await;
    assert_eq!(others(&token, "retail").await, Value::Null);
    let all_services = [r#"namespace_prefix "" { service_prefix "" { policy = "read" } }"#];
    let token = api.create_token_with_rules("empty", &all_services).await;
    assert_eq!(others(&token, "empty").await, json!(["default"]));
}
