//! Tests of the `why` diagnosis for each step of a call that can break, as seen from the calling
//! cluster and from the exporting cluster.

use meshpact::{
    Consumer, Diagnosis, ErrorKind, Finding, Gateway, Mesh, PeeringState, Source, Target,
    model::Health,
};
use serde_json::json;

use crate::harness::*;

/// Repeats the diagnosis until its [`outline`] equals `steps`, and returns it.
async fn wait_for_steps(
    mesh: &Mesh,
    source: impl Into<Source>,
    destination: impl Into<Target>,
    steps: &str,
) -> Diagnosis {
    let source = source.into();
    let destination = destination.into();
    let mut last = None;
    eventually(async || {
        let diagnosis = mesh.why(source.clone(), &destination).await.unwrap();
        let found = outline(&diagnosis) == steps;
        // Print each new outline, so that a timeout shows how far the diagnosis got.
        if last
            .as_ref()
            .is_none_or(|last| outline(last) != outline(&diagnosis))
        {
            println!("{diagnosis}");
        }
        last = Some(diagnosis);
        found
    })
    .await;
    last.unwrap()
}

/// Lists the names of the diagnosis's steps, with `!` after a broken step and `?` after a step
/// whose result is unknown.
fn outline(diagnosis: &Diagnosis) -> String {
    let mark = |finding| match finding {
        Finding::Broken => "!",
        Finding::Unknown => "?",
        _ => "",
    };
    diagnosis
        .steps()
        .iter()
        .map(|step| format!("{}{}", step.name, mark(step.finding)))
        .collect::<Vec<_>>()
        .join(" ")
}

#[track_caller]
fn assert_mentions(diagnosis: Diagnosis, fragment: &str) {
    assert!(
        diagnosis.to_string().contains(fragment),
        "wanted {fragment:?} in:\n{diagnosis}"
    );
}

#[tokio::test]
async fn why_guides_two_clusters_from_no_peering_to_a_working_call() {
    let east = meshpact::Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    let caller =
        async |steps| wait_for_steps(&west, "web", Target::peer("east", "api"), steps).await;
    let exporter =
        async |steps| wait_for_steps(&east, Source::peer("west", "web"), "api", steps).await;

    assert_mentions(caller("peering!").await, "there is no peering called east");
    assert_mentions(
        exporter("peering!").await,
        "in west: meshpact peering establish east TOKEN_FILE",
    );
    east.peerings().generate_token("west").await.unwrap();
    assert_mentions(exporter("peering!").await, "west has not used its token");
    peer(&east, &west).await;

    assert_mentions(
        caller("peering export!").await,
        "in east: meshpact exports add api --peer west",
    );
    assert_mentions(
        exporter("peering export!").await,
        "here: meshpact exports add api --peer west",
    );
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();

    assert_mentions(
        caller("peering export import instances!").await,
        "in east: meshpact services register FILE",
    );
    assert_mentions(
        exporter("peering export import? instances!").await,
        "api has no instance",
    );
    let non_mesh_instance = east.catalog().register(instance("api", 1)).await.unwrap();
    assert_mentions(
        exporter("peering export import? instances!").await,
        "is not in the mesh",
    );
    east.catalog().deregister(&non_mesh_instance).await.unwrap();
    let api = listener(&east, "api").await;
    let key = api.instance().clone();
    serve_echo(api);

    assert_mentions(
        caller("peering export import instances gateway!").await,
        "in east: meshpact why web@west api",
    );
    assert_mentions(
        exporter("peering export import? instances gateway!").await,
        "here: meshpact gateway --address",
    );
    let _gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();

    let unknown = caller("peering export import instances gateway trust intention? caller?").await;
    assert!(unknown.broken().is_none());
    assert_mentions(unknown, "only east knows");
    let denied = exporter("peering export import? instances gateway trust intention!").await;
    assert_eq!(
        denied.broken().unwrap().remedies[0].command,
        "meshpact intention allow web@west api"
    );
    let web = workload(&west, "web").await;
    assert!(!can_call(&web, Target::peer("east", "api")).await);
    east.intentions()
        .allow(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    exporter("peering export import? instances gateway trust intention").await;
    assert!(can_call(&web, Target::peer("east", "api")).await);

    east.catalog()
        .set_health(&key, Health::Critical)
        .await
        .unwrap();
    assert_mentions(
        caller("peering export import instances!").await,
        "none of the 1 in east is healthy",
    );
    assert_mentions(
        exporter("peering export import? instances!").await,
        "fails the check",
    );
    east.peerings().delete("west").await.unwrap();
    wait_for_peering_state(&west, "east", PeeringState::Terminated).await;
    assert_mentions(caller("peering!").await, "east has deleted the peering");
}

#[tokio::test]
async fn a_stream_that_is_down_is_named_with_its_cause() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    peer_over_link(&east, &west).await.cut();
    let diagnosis = wait_for_steps(&west, "web", Target::peer("east", "api"), "peering!").await;
    assert_mentions(diagnosis.clone(), "the stream with east is down");
    assert_mentions(
        diagnosis,
        "in east: meshpact peering token west > TOKEN_FILE",
    );
}

#[tokio::test]
async fn a_missing_local_gateway_is_found() {
    let east = cluster("east").await;
    let west = meshpact::Cluster::builder("west").start().await.unwrap();
    peer(&east, &west).await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    configure(
        &west,
        [json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}})],
    )
    .await;
    let reports_missing_gateway = async || {
        west.why("web", Target::peer("east", "api"))
            .await
            .unwrap()
            .to_string()
            .contains("to go through")
    };
    eventually(reports_missing_gateway).await;
    assert_mentions(
        wait_for_steps(
            &west,
            "web",
            Target::peer("east", "api"),
            "peering export import instances gateway!",
        )
        .await,
        "here: meshpact gateway",
    );
}

#[tokio::test]
async fn why_follows_redirects_splits_subsets_and_failover() {
    let east = permissive_http_cluster("east").await;
    let _running = serve_label(&east, "spare", "spare").await;
    configure(
        &east,
        [resolver("old", json!({"Redirect": {"Service": "spare"}}))],
    )
    .await;
    assert_mentions(
        wait_for_steps(&east, "web", "old", "route instances intention caller?").await,
        "calls to old go to spare",
    );
    configure(
        &east,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Service": "spare"}}}),
        )],
    )
    .await;
    assert_mentions(
        wait_for_steps(&east, "web", "api", "route instances intention caller?").await,
        "calls to api fail over to spare",
    );
    let splits = json!([{"Weight": 90, "Service": "spare"}, {"Weight": 10, "Service": "canary"}]);
    configure(&east, [splitter("shop", splits)]).await;
    assert_mentions(
        wait_for_steps(
            &east,
            "web",
            "shop",
            "route instances intention route instances!",
        )
        .await,
        "canary has no instance",
    );
    let subsets =
        json!({"DefaultSubset": "v2", "Subsets": {"v2": {"Filter": "Service.Meta.v == \"2\""}}});
    configure(&east, [resolver("spare", subsets)]).await;
    assert_mentions(
        wait_for_steps(&east, "web", "spare", "instances!").await,
        "no instance in the subset v2",
    );
}

#[tokio::test]
async fn why_names_the_intention_and_says_when_the_decision_depends_on_the_request() {
    let east = permissive_http_cluster("east").await;
    let _running = serve_label(&east, "api", "api").await;
    assert_mentions(
        wait_for_steps(&east, "web", "api", "instances intention caller?").await,
        "allowed by the default policy",
    );
    east.intentions().deny("*", "api").await.unwrap();
    assert_mentions(
        wait_for_steps(&east, "web", "api", "instances intention!").await,
        "denied by the intention * => api",
    );
    let sources = json!([{
        "Name": "web",
        "Permissions": [{"Action": "allow", "HTTP": {"PathPrefix": "/v1"}}],
    }]);
    configure(
        &east,
        [entry_json(
            "service-intentions",
            "api",
            json!({"Sources": sources}),
        )],
    )
    .await;
    assert_mentions(
        wait_for_steps(&east, "web", "api", "instances intention? caller?").await,
        "decided for each request",
    );
}

#[tokio::test]
async fn a_call_into_another_partition_needs_its_export() {
    let east = cluster("east").await;
    let retail = east.partition("retail").unwrap();
    let stock = Target::from("stock").partition("retail");
    echo_service(&retail, "stock").await;
    assert_mentions(
        wait_for_steps(&east, "web", &stock, "export!").await,
        "meshpact --partition retail exports add stock --to-partition default",
    );
    retail
        .exports()
        .add("stock", Consumer::partition("default"))
        .await
        .unwrap();
    let denied = wait_for_steps(&east, "web", &stock, "export instances intention!").await;
    assert_mentions(
        denied,
        "meshpact --partition retail intention allow default/default/web stock",
    );
}

#[tokio::test]
async fn why_across_works_out_which_end_is_in_the_peer() {
    let (east, west) = peered_clusters().await;
    echo_service(&east, "api").await;
    let heading = async |mesh: &Mesh, peer| {
        mesh.why_across(peer, "web", "api")
            .await
            .unwrap()
            .to_string()
    };
    assert!(
        heading(&east, "west")
            .await
            .starts_with("From web@west to api:")
    );
    assert!(
        heading(&west, "east")
            .await
            .starts_with("From web to api@east:")
    );

    // When both services exist in both clusters, the export shows which cluster has the
    // destination.
    export_and_allow(&east, "api", "west").await;
    for (mesh, name) in [(&east, "web"), (&west, "web"), (&west, "api")] {
        echo_service(mesh, name).await;
    }
    assert!(
        heading(&east, "west")
            .await
            .starts_with("From web@west to api:")
    );
    assert!(
        heading(&west, "east")
            .await
            .starts_with("From web to api@east:")
    );
    assert_error(
        east.why(Source::peer("a", "web"), Target::peer("b", "api"))
            .await,
        ErrorKind::Invalid,
        "both ends",
    );
    assert_error(
        east.why_across("west", Source::peer("north", "web"), "api")
            .await,
        ErrorKind::Invalid,
        "differs",
    );
    assert_error(east.why("*", "api").await, ErrorKind::Invalid, "Source");
}

#[tokio::test]
async fn a_stream_that_is_down_is_not_reported_as_broken_while_calls_still_work() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    let api = Target::peer("east", "api");
    wait_for_steps(
        &west,
        "web",
        &api,
        "peering export import instances gateway trust intention? caller?",
    )
    .await;
    link.cut();
    wait_for_steps(
        &west,
        "web",
        &api,
        "peering? export import instances gateway trust intention? caller?",
    )
    .await;
    assert!(can_call(&workload(&west, "web").await, &api).await);
    east.intentions()
        .deny(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    wait_for_steps(
        &east,
        Source::peer("west", "web"),
        "api",
        "peering? export import? instances gateway trust intention!",
    )
    .await;
}

#[tokio::test]
async fn why_picks_the_same_failover_target_as_the_data_plane() {
    let east = permissive_http_cluster("east").await;
    let _running = (
        serve_label(&east, "api", "api").await,
        serve_label(&east, "spare", "spare").await,
    );
    let fields = json!({
        "DefaultSubset": "v2",
        "Subsets": {"v2": {"Filter": "Service.Meta.v == \"2\""}},
        "Failover": {"*": {"Service": "spare"}},
    });
    configure(&east, [resolver("api", fields)]).await;
    east.intentions().deny("web", "spare").await.unwrap();
    assert_mentions(
        wait_for_steps(&east, "web", "api", "route instances intention!").await,
        "fail over to spare",
    );
}

#[tokio::test]
async fn why_finds_a_sidecar_without_the_upstream_and_suggests_similar_names() {
    let (east, west) = peered_clusters().await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    let api = Target::peer("east", "api");
    let earlier_steps = "peering export import instances gateway trust intention?";
    let _web = TestSidecar::outbound(&west, "web", json!({"DestinationName": "api"})).await;
    assert_mentions(
        wait_for_steps(&west, "web", &api, &format!("{earlier_steps} caller!")).await,
        "destination_peer = \"east\"",
    );
    assert_mentions(
        wait_for_steps(&west, "web", "api", "instances!").await,
        "Did you mean api@east?",
    );
    assert_mentions(
        wait_for_steps(&west, "web", Target::peer("eats", "api"), "peering!").await,
        "called eats, only east",
    );
    let _shop = TestSidecar::outbound(
        &west,
        "shop",
        json!({"DestinationName": "api", "DestinationPeer": "east"}),
    )
    .await;
    assert_mentions(
        wait_for_steps(&west, "shop", &api, &format!("{earlier_steps} caller")).await,
        "takes these calls at 127.0.0.1:",
    );
}

#[tokio::test]
async fn the_suggested_upstream_names_the_partition_of_the_called_service() {
    use meshpact::model::{Instance, Proxy, ServiceKind};

    let east = permissive_http_cluster("east").await;
    let retail = east.partition("retail").unwrap();
    let _stock = serve_label(&retail, "stock", "stock").await;
    let export = retail.exports();
    export
        .add("stock", Consumer::partition("default"))
        .await
        .unwrap();
    let mut sidecar = Instance::new("web-sidecar-proxy", "127.0.0.1:1").unwrap();
    sidecar.service.kind = ServiceKind::ConnectProxy;
    sidecar.service.proxy = Some(Box::new(Proxy::new("web".parse().unwrap())));
    let _sidecar = east.catalog().register(sidecar).await.unwrap();

    let stock = Target::from("stock").partition("retail");
    let diagnosis = east.why("web", stock).await.unwrap();
    let step = diagnosis.broken().unwrap();
    assert_eq!(step.name, "caller", "{diagnosis}");
    let upstream = r#"destination_partition = "retail", destination_name = "stock""#;
    assert!(step.text.contains(upstream), "{diagnosis}");
}
