//! Tests of the traffic metrics that workloads, sidecars and gateways record and report to their
//! cluster. An edge is the set of counters for one source and destination, as one observer sees
//! them.

use std::time::Duration;

use axum::Router;
use meshpact::{Body, Figures, Gateway, Metrics, Observer, Source, Target, model::Action};
use serde_json::json;

use crate::harness::*;

/// Formats each edge that has traffic as `observer source>destination
/// connections/requests/errors/denials`.
fn edge_summaries(metrics: Metrics) -> Vec<String> {
    let line = |edge: &meshpact::Edge| {
        let Figures {
            connections,
            requests,
            errors,
            denials,
            ..
        } = edge.figures;
        format!(
            "{:?} {}>{} {connections}/{requests}/{errors}/{denials}",
            edge.observer, edge.source, edge.destination
        )
    };
    metrics
        .edges()
        .iter()
        .filter(|edge| edge.figures != Figures::default())
        .map(line)
        .collect()
}

#[tokio::test]
async fn both_ends_count_requests_errors_and_denials_and_report_them_to_their_cluster() {
    let east = cluster("east").await;
    let permissions = json!([
        {"Action": "deny", "HTTP": {"PathExact": "/admin"}},
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
    ]);
    let sources = json!({"Sources": [{"Name": "web", "Permissions": permissions}]});
    configure(
        &east,
        [
            default_protocol_entry("http"),
            entry_json("service-intentions", "api", sources),
        ],
    )
    .await;
    let api = serve_instance(&east, "api", error_status_router(), |_| ())
        .await
        .workload;
    let web = workload(&east, "web").await;
    for (request, count) in [
        (("/", 200), 7),
        (("/broken", 500), 3),
        (("/admin", 403), 2),
        (("/private", 403), 1),
    ] {
        get_repeatedly(&web, "api", request, count).await;
    }
    let expected = ["Source web>api 1/13/3/2", "Destination web>api 1/13/3/2"];
    assert_eq!(
        [edge_summaries(web.metrics()), edge_summaries(api.metrics())].concat(),
        expected
    );
    eventually(async || edge_summaries(east.metrics()) == expected).await;

    // A caller that matches no intention is denied for its whole connection.
    let unlisted = workload(&east, "stranger").await;
    get_repeatedly(&unlisted, "api", ("/", 403), 1).await;
    assert_eq!(
        edge_summaries(unlisted.metrics()),
        ["Source stranger>api 1/1/0/1"]
    );
    assert_eq!(
        edge_summaries(api.metrics())[0],
        "Destination stranger>api 1/1/0/1"
    );
}

#[tokio::test]
async fn connections_are_counted_with_their_bytes_while_they_are_open() {
    let east = cluster_builder("east")
        .limits(limits(|limits| {
            limits.connect_timeout = Duration::from_millis(300)
        }))
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    let db = workload(&east, "db").await;
    let web = workload(&east, "web").await;
    let unlisted = workload(&east, "stranger").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    let mut open = web.connect("db").await.unwrap();
    assert!(echoes(&mut open).await && echoes(&mut open).await);
    tokio::io::AsyncWriteExt::shutdown(&mut open).await.unwrap();
    for metrics in [web.metrics(), db.metrics()] {
        let figures = &metrics.edges()[0].figures;
        assert_eq!(
            (
                figures.connections,
                figures.bytes_sent,
                figures.bytes_received
            ),
            (1, 8, 8)
        );
    }
    assert!(web.metrics().edges()[0].figures.latency(0.5).is_some());

    let mut denied = unlisted.connect("db").await.unwrap();
    assert!(
        assert_closes_promptly(&mut denied).await.is_some() && !can_call(&unlisted, "absent").await
    );
    assert_eq!(
        edge_summaries(unlisted.metrics()),
        [
            "Source stranger>absent 1/0/1/0",
            "Source stranger>db 1/0/0/1"
        ]
    );
    assert_eq!(
        edge_summaries(db.metrics()),
        [
            "Destination stranger>db 1/0/0/1",
            "Destination web>db 1/0/0/0"
        ]
    );
}

#[tokio::test]
async fn a_failed_over_request_is_counted_for_the_service_that_served_it() {
    let east = permissive_http_cluster("east").await;
    configure(
        &east,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Service": "spare"}}}),
        )],
    )
    .await;
    let _spare = serve_label(&east, "spare", "spare").await;
    let web = workload(&east, "web").await;
    wait_for_body(&web, "api", "spare").await;
    assert_eq!(edge_summaries(web.metrics()), ["Source web>spare 1/1/0/0"]);
}

#[tokio::test]
async fn each_cluster_counts_a_call_across_a_peering_by_its_own_names() {
    let east = meshpact::Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    let gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    peer(&east, &west).await;
    configure(
        &east,
        [entry_json(
            "service-defaults",
            "api",
            json!({"Protocol": "http"}),
        )],
    )
    .await;
    let api = serve_instance(&east, "api", error_status_router(), |_| ())
        .await
        .workload;
    echo_service(&east, "db").await;
    for service in ["api", "db"] {
        export_and_allow(&east, service, "west").await;
    }
    east.intentions()
        .deny(Source::peer("west", "bot"), "api")
        .await
        .unwrap();
    let web = workload(&west, "web").await;
    let bot = workload(&west, "bot").await;
    get_repeatedly(&web, Target::peer("east", "api"), ("/", 200), 3).await;
    get_repeatedly(&bot, Target::peer("east", "api"), ("/", 403), 2).await;
    assert!(can_call(&web, Target::peer("east", "db")).await);

    assert_eq!(
        edge_summaries(bot.metrics()),
        ["Source bot>api@east 1/2/0/2"]
    );
    assert_eq!(
        edge_summaries(web.metrics()),
        ["Source web>api@east 1/3/0/0", "Source web>db@east 1/0/0/0"]
    );
    assert_eq!(
        edge_summaries(api.metrics()),
        [
            "Destination bot@west>api 0/2/0/2",
            "Destination web@west>api 0/3/0/0"
        ]
    );
    let gateway_edges = [
        "Gateway (unknown)@west>db 1/0/0/0",
        "Gateway bot@west>api 1/2/0/2",
        "Gateway web@west>api 1/3/0/0",
    ];
    assert_eq!(edge_summaries(gateway.metrics()), gateway_edges);
    assert!(
        gateway
            .metrics()
            .edges()
            .iter()
            .all(|edge| edge.figures.bytes_sent > 0 && edge.figures.bytes_received > 0)
    );
    eventually(async || edge_summaries(west.metrics()).len() == 3).await;
    assert!(
        west.metrics()
            .edges()
            .iter()
            .all(|edge| edge.observer == Observer::Source)
    );
}

#[tokio::test]
async fn a_sidecar_counts_an_application_that_is_down() {
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let db = TestSidecar::inbound(&east, "db", ([127, 0, 0, 1], free_port()).into()).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "db"})).await;
    assert!(!echoes(&mut web.dial().await).await);
    assert_eq!(
        edge_summaries(db.sidecar.metrics()),
        ["Destination web>db 1/0/1/0"]
    );
    assert_eq!(
        edge_summaries(web.sidecar.metrics()),
        ["Source web>db 1/0/1/0"]
    );
}

#[tokio::test]
async fn a_connection_that_its_caller_gives_up_on_is_an_error() {
    let east = permissive_http_cluster("east").await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("db", silent.local_addr().unwrap())
        .unwrap()
        .native();
    east.catalog().register(instance).await.unwrap();
    let web = workload(&east, "web").await;
    tokio::select! {
        _ = web.connect("db") => panic!("the call finished before it could be cancelled"),
        _ = silent.accept() => {}
    }
    assert_eq!(edge_summaries(web.metrics()), ["Source web>db 1/0/1/0"]);
}

#[tokio::test]
async fn latency_is_the_time_to_the_response_and_a_cancelled_request_is_an_error() {
    let east = permissive_http_cluster("east").await;
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let slow = Router::new().fallback(async move || {
        arrived.send(()).unwrap();
        tokio::time::sleep(Duration::from_millis(700)).await;
    });
    let api = serve_instance(&east, "api", slow, |_| ()).await.workload;
    let web = workload(&east, "web").await;
    let client = web.http_client();
    let request = http::Request::new(Body::empty());
    tokio::select! {
        _ = client.request("api", request) => panic!("the call finished before it could be cancelled"),
        _ = arrivals.recv() => {}
    }
    eventually(async || edge_summaries(api.metrics()) == ["Destination web>api 1/1/1/0"]).await;
    assert_eq!(web.metrics().edges()[0].figures.latency(0.5), None);

    let clock = Clock::pause();
    let finish_handler = async {
        arrivals.recv().await;
        clock.advance(Duration::from_millis(701)).await;
    };
    tokio::join!(get(&web, "api", "/"), finish_handler);
    assert_eq!(edge_summaries(web.metrics()), ["Source web>api 1/2/1/0"]);
    assert_eq!(
        web.metrics().edges()[0].figures.latency(0.5),
        Some(Duration::from_millis(750))
    );
    let text = web.metrics().to_string();
    // Returns the count in the histogram bucket `bound`, which is the line's last character.
    let bucket = |bound| {
        text.lines()
            .find(|line| line.contains(&format!("le=\"{bound}\"")))
            .unwrap()
            .chars()
            .last()
    };
    assert_eq!(
        (bucket("0.5"), bucket("1"), bucket("+Inf")),
        (Some('0'), Some('1'), Some('1'))
    );
}

#[tokio::test]
async fn series_are_bounded_and_a_peer_cannot_crowd_out_other_callers() {
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .limits(limits(|limits| limits.max_edges = 4));
    let east = east.start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    export_and_allow(&east, "db", "west").await;
    let db = workload(&east, "db").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    for number in 0..6 {
        assert!(
            can_call(
                &workload(&west, &format!("w{number}")).await,
                Target::peer("east", "db")
            )
            .await
        );
    }
    for number in 0..3 {
        assert!(can_call(&workload(&east, &format!("e{number}")).await, "db").await);
    }
    let expected = [
        ("(other)", 2),
        ("e0", 1),
        ("(other)@west", 4),
        ("w0@west", 1),
        ("w1@west", 1),
    ];
    assert_eq!(
        edge_summaries(db.metrics()),
        expected.map(|(from, count)| format!("Destination {from}>db {count}/0/0/0"))
    );
}

#[tokio::test]
async fn an_edge_is_forgotten_after_an_idle_hour_and_a_shutdown_loses_no_count() {
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    echo_service(&east, "db").await;
    let web = workload(&east, "web").await;
    let short_lived = workload(&east, "brief").await;
    assert!(can_call(&web, "db").await && can_call(&short_lived, "db").await);
    short_lived.shutdown(Duration::ZERO).await;
    assert!(edge_summaries(east.metrics()).contains(&"Source brief>db 1/0/0/0".into()));
    let forgotten =
        eventually(async || web.metrics().edges().is_empty() && east.metrics().edges().is_empty());
    Clock::pause()
        .run(Duration::from_secs(600), forgotten)
        .await;
}
