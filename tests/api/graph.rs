//! The graph, and the page's files.

use std::time::Duration;

use meshpact::{PeeringState, Remote, Server, Source, Target, parts::MemoryStore};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{harness::*, servers::three, support::*};

/// Each edge as `source>destination state calls/errors/denials`, with IDs cut down to cluster and name.
fn edges(graph: &Value) -> Vec<String> {
    let short = |id: &Value| text(id).replace("/default", "").replace("home/", "");
    let line = |edge: &Value| {
        let [calls, errors, denials] =
            ["Calls", "Errors", "Denials"].map(|name| &edge["Traffic"][name]);
        format!(
            "{}>{} {} {calls}/{errors}/{denials}",
            short(&edge["Source"]),
            short(&edge["Destination"]),
            text(&edge["State"])
        )
    };
    graph["Edges"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

async fn edges_become(api: &Api, wanted: &[&str]) -> Value {
    eventually(async || edges(&api.read("meshpact/graph").await) == wanted).await;
    api.read("meshpact/graph").await
}

fn report(source: &str, destination: &str, requests: u64) -> Value {
    json!({"Observer": "source", "Source": {"Name": source}, "Destination": {"Name": destination}, "Requests": requests})
}

async fn post(api: &Api, edges: impl IntoIterator<Item = Value>) {
    api.call("POST", "meshpact/traffic", Value::from_iter(edges))
        .await
        .json();
}

/// Scenario O2.
#[tokio::test]
async fn a_namesake_in_a_peer_is_a_node_of_its_own_and_a_peer_that_is_down_is_marked() {
    let (east, west) = (cluster("east").await, Api::start("west").await);
    let link = peer_over_link(&east, &west.cluster).await;
    for cluster in [&east, &west.cluster] {
        configure(cluster, [speaking("http")]).await;
        http_service(cluster, "api", fallible()).await;
        cluster.intentions().allow("web", "api").await.unwrap();
    }
    share(&east, "api", "west").await;
    west.cluster
        .exports()
        .add("api", meshpact::Consumer::peer("east"))
        .await
        .unwrap();
    let (web, their_web) = (
        workload(&*west.remote().await, "web").await,
        workload(&east, "web").await,
    );
    call_often(&web, "api", ("/", 200), 5).await;
    call_often(&web, Target::peer("east", "api"), ("/broken", 500), 3).await;
    call_often(&their_web, "api", ("/", 200), 4).await;
    call_often(&their_web, Target::peer("west", "api"), ("/", 403), 2).await;

    let expected = [
        "web>api healthy 5/0/0",
        "web>peer:east/api failing 3/3/0",
        "peer:east/web>api denied 2/0/2",
    ];
    let graph = edges_become(&west, &expected).await;
    let apis = graph["Nodes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| node["Name"] == "api");
    assert!(
        apis.map(|node| (text(&node["Place"]), node["Inbound"]["Requests"].clone()))
            .eq([("west".into(), json!(7)), ("east".into(), json!(3))])
    );
    let home = &graph["Clusters"][0];
    assert_eq!(
        [&home["Within"], &home["Outbound"], &home["Inbound"]].map(|it| it["Requests"].as_u64()),
        [5, 3, 2].map(Some)
    );
    let rulings = Vec::from_iter(
        graph["Edges"]
            .as_array()
            .unwrap()
            .iter()
            .map(|edge| text(&edge["Intention"]["Text"])),
    );
    assert_eq!(
        rulings[0],
        "allowed by the intention web => api (precedence 9)"
    );
    assert!(
        rulings[1].starts_with("decided in east") && rulings[2] == "denied by the default policy"
    );

    link.cut();
    reaches(&west.cluster, "east", PeeringState::Failing).await;
    let peer = &edges_become(&west, &expected).await["Clusters"][1];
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
async fn what_a_gateway_passes_through_is_shown_once_unless_it_fails() {
    let (east, west) = (Api::start("east").await, cluster("west").await);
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
    edges_become(
        &east,
        &[
            "peer:west/(unknown)>dead failing 1/1/0",
            "peer:west/web>db healthy 1/0/0",
        ],
    )
    .await;
}

#[tokio::test]
async fn the_window_picks_the_figures_and_an_hour_ends_them() {
    let (api, clock) = (Api::start("east").await, Clock::stop());
    post(&api, [report("web", "api", 600)]).await;
    clock.advance(Duration::from_secs(240)).await;
    post(&api, [report("web", "api", 120), report("web", "db", 1)]).await;
    let within = async |window| api.read(&format!("meshpact/graph?window={window}")).await;
    let minute = within("1m").await;
    assert_eq!(
        edges(&minute),
        ["web>api healthy 120/0/0", "web>db healthy 1/0/0"]
    );
    assert!((1.8..=2.0).contains(&minute["Edges"][0]["Traffic"]["Rate"].as_f64().unwrap()));
    assert_eq!(edges(&within("5m").await)[0], "web>api healthy 720/0/0");
    clock.advance(Duration::from_secs(70)).await;
    assert_eq!(edges(&within("1m").await)[0], "web>api idle 0/0/0");
    clock.advance(Duration::from_secs(3600)).await;
    assert_eq!(within("1h").await["Nodes"], json!([]));
    for query in ["window=2h", "window=0s", "window=soon", "layout=circles"] {
        api.get(&format!("meshpact/graph?{query}"))
            .await
            .is(400, &query[..6]);
    }
}

#[tokio::test]
async fn a_token_sees_and_reports_only_what_it_may() {
    let api = Api::guarded(builder("east")).await;
    api.cluster.peerings().generate_token("west").await.unwrap();
    post(&api, [report("web", "api", 1), report("web", "secret", 1)]).await;
    let rules = r#"service "web" { policy = "write" }  service "api" { policy = "read"  intentions = "deny" }"#;
    let token = api.token("default", &[rules]).await;
    let seen = api
        .call_as(&token, "GET", "meshpact/graph?layout=clusters", Value::Null)
        .await;
    assert!(
        !seen.text.contains("secret") && !seen.text.contains("west"),
        "{seen:?}"
    );
    assert_eq!(edges(&seen.json()), ["web>api healthy 1/0/0"]);
    assert_eq!(seen.json()["Clusters"][0]["Within"]["Requests"], 1);
    assert!(text(&seen.json()["Edges"][0]["Intention"]["Text"]).starts_with("not shown"));

    let posted = async |edge: Value| {
        api.call_as(
            &token,
            "POST",
            "meshpact/traffic",
            json!([report("web", "api", 5), edge]),
        )
        .await
    };
    posted(report("api", "web", 1))
        .await
        .is(403, "service:write");
    let mut as_a_peer = report("web", "api", 1);
    as_a_peer["Source"]["Peer"] = "west".into();
    posted(as_a_peer).await.is(400, "is not in this cluster");
    posted(json!({"Observer": "source"}))
        .await
        .is(400, "not a list of edges");
    assert_eq!(
        edges(&api.read("meshpact/graph").await)[0],
        "web>api healthy 1/0/0"
    );

    let owner = api
        .token_for(
            "retail",
            json!({"Policies": [{"Name": "global-management"}]}),
        )
        .await;
    assert_eq!(
        api.call_as(
            &owner,
            "GET",
            "meshpact/graph?partition=retail",
            Value::Null
        )
        .await
        .json()["Nodes"],
        json!([])
    );
    api.call_as(&owner, "GET", "agent/metrics?partition=retail", Value::Null)
        .await
        .is(403, "agent:read");
}

#[tokio::test]
async fn one_service_cannot_fill_the_graph_or_overflow_a_count() {
    let api = Api::of(builder("east").limits(limits(|it| it.max_edges = 2))).await;
    post(
        &api,
        (0..100).map(|number| report("noisy", &format!("s{number}"), u64::MAX)),
    )
    .await;
    post(
        &api,
        [report("noisy", "s0", u64::MAX), report("web", "api", 1)],
    )
    .await;
    let graph = edges(&api.read("meshpact/graph").await);
    assert_eq!(
        (graph.len(), graph[8].as_str()),
        (9, "web>api healthy 1/0/0")
    );
    assert_eq!(
        sample(
            api.server.metrics(),
            "meshpact_reported_edges_dropped_total"
        ),
        92.0
    );
}

#[tokio::test]
async fn neither_a_partition_nor_a_peer_nor_a_service_uses_up_anothers_room() {
    let api = Api::of(builder("east").limits(limits(|it| it.max_edges = 2))).await;
    let taken = |source: Value, destination: Value| json!({"Observer": "destination", "Source": source, "Destination": destination, "Requests": 1});
    let retail = |number: u32| json!({"Name": format!("r{number}"), "Partition": "retail"});
    let west = |number: u32| json!({"Name": format!("w{number}"), "Peer": "west"});
    post(
        &api,
        (0..100).map(|number| taken(retail(0), retail(number))),
    )
    .await;
    post(
        &api,
        (0..100).map(|number| taken(west(number), json!({"Name": "api"}))),
    )
    .await;
    post(
        &api,
        [
            taken(west(7), json!({"Name": "db"})),
            report("api", "db", 1),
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
        edges(&api.read("meshpact/graph").await),
        expected.map(|it| format!("{it} healthy 1/0/0"))
    );
}

#[tokio::test]
async fn made_up_names_push_nothing_off_the_graph_and_hold_up_no_other_server() {
    let (servers, _ways) = three().await;
    servers[0]
        .cluster
        .catalog()
        .register(instance("quiet", 1))
        .await
        .unwrap();
    let name = |_| String::from_iter(std::iter::repeat_with(fastrand::lowercase).take(60));
    let noise = (0..4000)
        .map(name)
        .map(|name| report("noisy", &name, u64::MAX));
    post(&servers[0], noise.chain([report("web", "api", 1)])).await;
    for api in &servers {
        eventually(async || {
            edges(&api.read("meshpact/graph").await).contains(&"web>api healthy 1/0/0".into())
        })
        .await;
    }
    let graph = servers[0].read("meshpact/graph").await;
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
    let (servers, _ways) = three().await;
    let agent = Server::agent(
        Remote::builder().address(servers[1].address()),
        MemoryStore::new(),
    );
    let agent = agent.node_name("n1").bind("127.0.0.1:0").await.unwrap();
    let agent = Api {
        cluster: servers[0].cluster.clone(),
        server: agent,
        admin: String::new(),
    };
    post(&servers[0], [report("web", "api", 3)]).await;
    post(&agent, [report("web", "api", 4)]).await;
    edges_become(&servers[2], &["web>api healthy 7/0/0"]).await;
    // A restore reloads the store, which must not count the last notice twice.
    let remote = servers[0].remote().await;
    remote
        .snapshots()
        .restore(&remote.snapshots().save().await.unwrap())
        .await
        .unwrap();
    post(&servers[2], [report("web", "db", 1)]).await;
    for api in servers.iter().chain([&agent]) {
        edges_become(api, &["web>api healthy 7/0/0", "web>db healthy 1/0/0"]).await;
    }
    assert_eq!(
        raw_http(
            TcpStream::connect(agent.address()).await.unwrap(),
            &page_request("/ui/", "")
        )
        .await
        .0,
        200
    );
}

#[tokio::test]
async fn nothing_overlaps_or_leaves_its_box_at_any_size() {
    for (services, links) in [(1, 1), (12, 16), (30, 45), (200, 400), (1200, 5000)] {
        let (api, mut random) = (Api::start("east").await, fastrand::Rng::with_seed(services));
        let end = |number: u64| {
            let peer = ["north", "west"].get(number as usize % 7);
            json!({"Name": format!("service-{number}"), "Namespace": format!("team-{}", number % 3), "Peer": peer})
        };
        let edge = |number: u64| {
            let ends = (
                end(number % services / 7 * 7 + 2 + number % 5),
                end(random.u64(..services)),
            );
            json!({"Observer": "source", "Source": ends.0, "Destination": ends.1, "Requests": 1})
        };
        post(&api, (0..links).map(edge)).await;
        for boxes in ["", "clusters", "namespaces", "clusters,namespaces"] {
            let graph = api.read(&format!("meshpact/graph?layout={boxes}")).await;
            assert_sound(&graph, boxes);
            assert_eq!(graph["OmittedEdges"].as_u64().unwrap() > 0, services > 1000);
            post(
                &api,
                [json!({"Observer": "source", "Source": end(2), "Destination": end(2), "Requests": 1})],
            )
            .await;
        }
    }
}

fn assert_sound(graph: &Value, kinds: &str) {
    let places = |name| {
        let corners =
            |it: &Value| ["X", "Y", "Width", "Height"].map(|side| it[side].as_f64().unwrap());
        Vec::from_iter(
            graph["Layout"][name]
                .as_object()
                .unwrap()
                .iter()
                .map(|(id, it)| (id.clone(), corners(it))),
        )
    };
    let (nodes, boxes, count) = (places("Nodes"), places("Boxes"), |name| {
        graph[name].as_array().unwrap().len()
    });
    let drawn = |kind, name| if kinds.contains(kind) { count(name) } else { 0 };
    assert_eq!(
        (nodes.len(), boxes.len()),
        (
            count("Nodes"),
            drawn("clusters", "Clusters") + drawn("namespaces", "Namespaces")
        )
    );
    let all = [nodes, boxes].concat();
    for ((id, [x, y, width, height]), (other, [left, top, across, down])) in
        all.iter().flat_map(|a| all.iter().map(move |b| (a, b)))
    {
        if other
            .strip_prefix(id)
            .is_some_and(|rest| rest.starts_with('/'))
        {
            assert!(
                x < left && y < top && x + width > left + across && y + height > top + down,
                "{other} leaves {id}"
            );
        } else if !id.starts_with(other) {
            assert!(
                x + width <= *left || left + across <= *x || y + height <= *top || top + down <= *y,
                "{id} covers {other}"
            );
        }
    }
}

fn page_request(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n{headers}connection: close\r\n\r\n")
}

#[tokio::test]
async fn another_site_may_link_to_the_page_and_to_nothing_else() {
    let api = Api::guarded(builder("east")).await;
    for (path, status) in [
        ("/", 307),
        ("/ui", 307),
        ("/ui/", 200),
        ("/ui/main.js", 403),
        ("/v1/meshpact/version", 403),
    ] {
        let request = page_request(path, "sec-fetch-site: cross-site\r\n");
        assert_eq!(
            raw_http(TcpStream::connect(api.address()).await.unwrap(), &request)
                .await
                .0,
            status,
            "{path}"
        );
    }
}
