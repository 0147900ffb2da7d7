//! `why`, for each step that can break, from the caller's side and from the exporter's.

use meshpact::{
    Consumer, Diagnosis, ErrorKind, Finding, Gateway, Mesh, PeeringState, Source, Target,
    model::Health,
};
use serde_json::json;

use crate::harness::*;

/// Waits until the diagnosis has these steps, with `!` after one that is broken and `?` after one that is unknown.
async fn says(
    mesh: &Mesh,
    source: impl Into<Source>,
    destination: impl Into<Target>,
    steps: &str,
) -> Diagnosis {
    let (source, destination, mut last) = (source.into(), destination.into(), None);
    eventually(async || {
        let diagnosis = mesh.why(source.clone(), &destination).await.unwrap();
        let found = outline(&diagnosis) == steps;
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

fn outline(diagnosis: &Diagnosis) -> String {
    let mark = |finding| match finding {
        Finding::Broken => "!",
        Finding::Unknown => "?",
        _ => "",
    };
    Vec::from_iter(
        diagnosis
            .steps()
            .iter()
            .map(|step| format!("{}{}", step.name, mark(step.finding))),
    )
    .join(" ")
}

#[track_caller]
fn advises(diagnosis: Diagnosis, words: &str) {
    assert!(
        diagnosis.to_string().contains(words),
        "wanted {words:?} in:\n{diagnosis}"
    );
}

#[tokio::test]
async fn it_leads_two_clusters_from_nothing_to_a_call() {
    let (east, west) = (
        meshpact::Cluster::builder("east").start().await.unwrap(),
        cluster("west").await,
    );
    let caller = async |steps| says(&west, "web", Target::peer("east", "api"), steps).await;
    let exporter = async |steps| says(&east, Source::peer("west", "web"), "api", steps).await;

    advises(caller("peering!").await, "there is no peering called east");
    advises(
        exporter("peering!").await,
        "in west: meshpact peering establish east TOKEN_FILE",
    );
    east.peerings().generate_token("west").await.unwrap();
    advises(exporter("peering!").await, "west has not used its token");
    peer(&east, &west).await;

    advises(
        caller("peering export!").await,
        "in east: meshpact exports add api --peer west",
    );
    advises(
        exporter("peering export!").await,
        "here: meshpact exports add api --peer west",
    );
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();

    advises(
        caller("peering export import instances!").await,
        "in east: meshpact services register FILE",
    );
    advises(
        exporter("peering export import? instances!").await,
        "api has no instance",
    );
    let outside = east.catalog().register(instance("api", 1)).await.unwrap();
    advises(
        exporter("peering export import? instances!").await,
        "is not in the mesh",
    );
    east.catalog().deregister(&outside).await.unwrap();
    let api = listener(&east, "api").await;
    let key = api.instance().clone();
    serve_echo(api);

    advises(
        caller("peering export import instances gateway!").await,
        "in east: meshpact why web@west api",
    );
    advises(
        exporter("peering export import? instances gateway!").await,
        "here: meshpact gateway --address",
    );
    let _gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();

    let unknown = caller("peering export import instances gateway trust intention? caller?").await;
    assert!(unknown.broken().is_none());
    advises(unknown, "only east knows");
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
    advises(
        caller("peering export import instances!").await,
        "none of the 1 in east is healthy",
    );
    advises(
        exporter("peering export import? instances!").await,
        "fails the check",
    );
    east.peerings().delete("west").await.unwrap();
    reaches(&west, "east", PeeringState::Terminated).await;
    advises(caller("peering!").await, "east has deleted the peering");
}

#[tokio::test]
async fn a_stream_that_is_down_is_named_with_its_cause() {
    let (east, west) = (cluster("east").await, cluster("west").await);
    peer_over_link(&east, &west).await.cut();
    let diagnosis = says(&west, "web", Target::peer("east", "api"), "peering!").await;
    advises(diagnosis.clone(), "the stream with east is down");
    advises(
        diagnosis,
        "in east: meshpact peering token west > TOKEN_FILE",
    );
}

#[tokio::test]
async fn a_missing_local_gateway_is_found() {
    let (east, west) = (
        cluster("east").await,
        meshpact::Cluster::builder("west").start().await.unwrap(),
    );
    peer(&east, &west).await;
    echo_service(&east, "api").await;
    share(&east, "api", "west").await;
    configure(
        &west,
        [json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": "local"}})],
    )
    .await;
    let finds_it = async || {
        west.why("web", Target::peer("east", "api"))
            .await
            .unwrap()
            .to_string()
            .contains("to go through")
    };
    eventually(finds_it).await;
    advises(
        says(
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
async fn it_follows_redirects_splits_subsets_and_failover() {
    let east = open("east").await;
    let _running = labelled(&east, "spare", "spare").await;
    configure(
        &east,
        [resolver("old", json!({"Redirect": {"Service": "spare"}}))],
    )
    .await;
    advises(
        says(&east, "web", "old", "route instances intention caller?").await,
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
    advises(
        says(&east, "web", "api", "route instances intention caller?").await,
        "calls to api fail over to spare",
    );
    let splits = json!([{"Weight": 90, "Service": "spare"}, {"Weight": 10, "Service": "canary"}]);
    configure(&east, [splitter("shop", splits)]).await;
    advises(
        says(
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
    advises(
        says(&east, "web", "spare", "instances!").await,
        "no instance in the subset v2",
    );
}

#[tokio::test]
async fn it_names_the_intention_and_says_when_that_depends_on_the_request() {
    let east = open("east").await;
    let _running = labelled(&east, "api", "api").await;
    advises(
        says(&east, "web", "api", "instances intention caller?").await,
        "allowed by the default policy",
    );
    east.intentions().deny("*", "api").await.unwrap();
    advises(
        says(&east, "web", "api", "instances intention!").await,
        "denied by the intention * => api",
    );
    let sources = json!([{"Name": "web", "Permissions": [{"Action": "allow", "HTTP": {"PathPrefix": "/v1"}}]}]);
    configure(
        &east,
        [about(
            "service-intentions",
            "api",
            json!({"Sources": sources}),
        )],
    )
    .await;
    advises(
        says(&east, "web", "api", "instances intention? caller?").await,
        "decided for each request",
    );
}

#[tokio::test]
async fn a_call_into_another_partition_needs_its_export() {
    let east = cluster("east").await;
    let (retail, stock) = (
        east.partition("retail").unwrap(),
        Target::from("stock").partition("retail"),
    );
    echo_service(&retail, "stock").await;
    advises(
        says(&east, "web", &stock, "export!").await,
        "meshpact --partition retail exports add stock --to-partition default",
    );
    retail
        .exports()
        .add("stock", Consumer::partition("default"))
        .await
        .unwrap();
    let denied = says(&east, "web", &stock, "export instances intention!").await;
    advises(
        denied,
        "meshpact --partition retail intention allow default/default/web stock",
    );
}

#[tokio::test]
async fn it_works_out_which_end_lives_in_the_peer() {
    let (east, west) = peered().await;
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

    // With both names in both clusters, the export decides.
    share(&east, "api", "west").await;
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
    refused(
        east.why(Source::peer("a", "web"), Target::peer("b", "api"))
            .await,
        ErrorKind::Invalid,
        "both ends",
    );
    refused(
        east.why_across("west", Source::peer("north", "web"), "api")
            .await,
        ErrorKind::Invalid,
        "differs",
    );
    refused(east.why("*", "api").await, ErrorKind::Invalid, "Source");
}

#[tokio::test]
async fn a_stream_that_is_down_breaks_nothing_while_calls_go_on() {
    let (east, west) = (cluster("east").await, cluster("west").await);
    let link = peer_over_link(&east, &west).await;
    echo_service(&east, "api").await;
    share(&east, "api", "west").await;
    let api = Target::peer("east", "api");
    says(
        &west,
        "web",
        &api,
        "peering export import instances gateway trust intention? caller?",
    )
    .await;
    link.cut();
    says(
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
    says(
        &east,
        Source::peer("west", "web"),
        "api",
        "peering? export import? instances gateway trust intention!",
    )
    .await;
}

#[tokio::test]
async fn it_takes_the_failover_that_the_router_takes() {
    let east = open("east").await;
    let _running = (
        labelled(&east, "api", "api").await,
        labelled(&east, "spare", "spare").await,
    );
    let fields = json!({
        "DefaultSubset": "v2",
        "Subsets": {"v2": {"Filter": "Service.Meta.v == \"2\""}},
        "Failover": {"*": {"Service": "spare"}},
    });
    configure(&east, [resolver("api", fields)]).await;
    east.intentions().deny("web", "spare").await.unwrap();
    advises(
        says(&east, "web", "api", "route instances intention!").await,
        "fail over to spare",
    );
}

#[tokio::test]
async fn it_finds_a_sidecar_without_the_upstream_and_a_name_that_was_meant() {
    let (east, west) = peered().await;
    echo_service(&east, "api").await;
    share(&east, "api", "west").await;
    let (api, so_far) = (
        Target::peer("east", "api"),
        "peering export import instances gateway trust intention?",
    );
    let _web = Proxied::outbound(&west, "web", json!({"DestinationName": "api"})).await;
    advises(
        says(&west, "web", &api, &format!("{so_far} caller!")).await,
        "destination_peer = \"east\"",
    );
    advises(
        says(&west, "web", "api", "instances!").await,
        "Did you mean api@east?",
    );
    advises(
        says(&west, "web", Target::peer("eats", "api"), "peering!").await,
        "called eats, only east",
    );
    let _shop = Proxied::outbound(
        &west,
        "shop",
        json!({"DestinationName": "api", "DestinationPeer": "east"}),
    )
    .await;
    advises(
        says(&west, "shop", &api, &format!("{so_far} caller")).await,
        "takes these calls at 127.0.0.1:",
    );
}
