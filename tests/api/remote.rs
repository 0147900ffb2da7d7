//! Tests `Remote` against a real meshpact server.

use std::time::Duration;

use meshpact::{Cluster, Consumer, ErrorKind, Gateway, Mesh, Source, Target, parts::ConfigChange};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn serve_echo_workload(mesh: &Mesh, service: &str) -> meshpact::Workload {
    let workload = mesh.workload(service).await.unwrap();
    serve_echo(workload.listen("127.0.0.1:0").await.unwrap());
    workload
}

#[tokio::test]
async fn workloads_call_each_other_until_the_intention_denies_it() {
    let api = Api::start("east").await;
    let db_remote = api.remote().await;
    let web_remote = api.remote().await;
    let _db = serve_echo_workload(&db_remote, "db").await;
    let web = web_remote.workload("web").await.unwrap();
    assert!(!can_call(&web, "db").await);
    web_remote.intentions().allow("web", "db").await.unwrap();
    eventually(async || can_call(&web, "db").await).await;
    let mut connection = web.connect("db").await.unwrap();
    assert!(
        echoes(&mut connection).await
            && !can_call(&web_remote.workload("jobs").await.unwrap(), "db").await
    );
    api.cluster.intentions().deny("web", "db").await.unwrap();
    assert_closes_promptly(&mut connection).await;
}

#[tokio::test]
async fn an_intention_admits_a_sameness_group_across_a_peering_and_a_gateway() {
    let servers = [
        Api::from_builder(Cluster::builder("east")).await,
        Api::start("west").await,
    ];
    let [east_server, west_server] = &servers;
    let east = east_server.remote().await;
    let west = west_server.remote().await;
    let _gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    let token = east.peerings().generate_token("west").await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    let _db = serve_echo_workload(&east, "db").await;
    let web = west.workload("web").await.unwrap();
    east.exports()
        .add("db", Consumer::peer("west"))
        .await
        .unwrap();
    let group = |peer| {
        entry_from_json(json!({
            "Kind": "sameness-group",
            "Name": "all",
            "IncludeLocal": true,
            "Members": [{"Peer": peer}],
        }))
    };
    let sources = json!([{"Name": "web", "SamenessGroup": "all", "Action": "allow"}]);
    let intentions =
        entry_from_json(json!({"Kind": "service-intentions", "Name": "db", "Sources": sources}));
    east.config()
        .apply([intentions, group("west")].map(ConfigChange::put))
        .await
        .unwrap();

    eventually(async || can_call(&web, Target::peer("east", "db")).await).await;
    assert!(can_call(&east.workload("web").await.unwrap(), "db").await);
    let mut connection = web.connect(Target::peer("east", "db")).await.unwrap();
    assert!(echoes(&mut connection).await);
    east.config().write(group("north")).await.unwrap();
    assert_closes_promptly(&mut connection).await;
    assert!(
        !east
            .intentions()
            .check(Source::peer("west", "web"), "db")
            .await
            .unwrap()
            .is_allowed()
    );
    wait_for_value(west.peerings().get("east").await, |peering| {
        peering
            .as_ref()
            .is_some_and(|peering| peering.state == meshpact::PeeringState::Active)
    })
    .await;
    west.peerings().delete("east").await.unwrap();
    wait_for_value(web.resolve(Target::peer("east", "db")).await, Vec::is_empty).await;
}

#[tokio::test]
async fn config_writes_are_atomic_and_visible_at_once() {
    let api = Api::start("east").await;
    let remote = api.remote().await;
    let other_remote = api.remote().await;
    let defaults = entry_from_json(
        json!({"Kind": "service-defaults", "Name": "db", "Namespace": "shop", "Protocol": "http"}),
    );
    let is_stored = async || {
        remote
            .config()
            .get(defaults.key().clone())
            .await
            .unwrap()
            .get()
            .is_some()
    };
    let sources = json!([{"Name": "web", "SamenessGroup": "none", "Action": "allow"}]);
    let invalid =
        entry_from_json(json!({"Kind": "service-intentions", "Name": "db", "Sources": sources}));
    assert_error(
        remote
            .config()
            .apply([defaults.clone(), invalid].map(ConfigChange::put))
            .await,
        ErrorKind::Invalid,
        "none",
    );
    assert!(!is_stored().await);
    remote.config().write(defaults.clone()).await.unwrap();
    assert!(is_stored().await);
    remote
        .config()
        .delete(defaults.key().clone())
        .await
        .unwrap();
    assert!(!is_stored().await);

    let first = remote.intentions();
    let second = other_remote.intentions();
    tokio::try_join!(first.allow("a", "db"), second.allow("b", "db")).unwrap();
    assert_eq!(
        api.list_field("connect/intentions", "/SourceName").await,
        json!(["a", "b"])
    );
}

#[tokio::test]
async fn a_listener_reregisters_if_removed_and_deregisters_when_dropped() {
    let api = Api::start("east").await;
    let db = api.remote().await.workload("db").await.unwrap();
    let listener = db.listen("127.0.0.1:0").await.unwrap();
    api.put(
        &format!("agent/service/deregister/{}", listener.instance().id),
        Value::Null,
    )
    .await;
    let ports = json!([listener.local_addr().port()]);
    eventually(async || {
        api.list_field("health/connect/db?passing", "/Service/Port")
            .await
            == ports
    })
    .await;
    drop(listener);
    wait_for_ports(&api.cluster, "db", &[]).await;
}

#[tokio::test]
async fn dead_server_addresses_are_skipped() {
    let api = Api::start("east").await;
    let (_reserved, closed) = closed_port();
    let hangs_up = Link::start(api.address()).await;
    let first_working = Link::start(api.address()).await;
    hangs_up.cut();
    let remote = connect_remote(format!(
        "{closed}, {}, {}, {}",
        hangs_up.address(),
        first_working.address(),
        api.address()
    ))
    .await;
    let services = remote.catalog().services().await;
    first_working.cut();
    api.register(json!({"Name": "db"})).await;
    wait_for_value(services, |services| {
        services.iter().any(|key| key.name == "db")
    })
    .await;
}

#[tokio::test]
async fn traffic_continues_while_the_server_is_unreachable() {
    let api = Api::start("east").await;
    api.cluster.intentions().allow("web", "db").await.unwrap();
    let link = Link::start(api.address()).await;
    let remote = connect_remote(link.address()).await;
    let db = serve_echo_workload(&remote, "db").await;
    let web = remote.workload("web").await.unwrap();
    assert!(can_call(&web, "db").await && db.stale_for().is_none());

    link.cut();
    eventually(async || db.stale_for() > Some(Duration::ZERO)).await;
    api.cluster.intentions().deny("web", "db").await.unwrap();
    assert!(can_call(&web, "db").await);
    assert_error(
        remote.intentions().allow("jobs", "db").await,
        ErrorKind::Unavailable,
        "no answer",
    );

    link.forward_to(api.address());
    eventually(async || db.stale_for().is_none()).await;
    assert!(!can_call(&web, "db").await);
}

#[tokio::test]
async fn a_listener_with_a_read_only_catalog_is_called_once_another_program_lists_it() {
    let api = Api::start("east").await;
    let target = Target::from("db").namespace("shop");
    let remote = api
        .remote_builder()
        .read_only_catalog()
        .connect()
        .await
        .unwrap();
    let db = remote.workload(&target).await.unwrap();
    let listener = db.listen("127.0.0.1:0").await.unwrap();
    let mut instance = meshpact::model::Instance::new("db", listener.local_addr()).unwrap();
    serve_echo(listener);
    let lister = api.remote().await;
    assert!(
        lister
            .catalog()
            .instances(&target)
            .await
            .unwrap()
            .get()
            .is_empty()
    );

    instance.service.namespace = "shop".parse().unwrap();
    instance.service.connect.native = true;
    instance.node = meshpact::model::Node::new("pods", "127.0.0.1").into();
    let instance = instance.with_health(meshpact::model::Health::Passing);
    lister.nodes().register(&instance).await.unwrap();
    lister.intentions().allow("web", &target).await.unwrap();
    let web = lister.workload("web").await.unwrap();
    eventually(async || web.connect(&target).await.is_ok()).await;
    let listed = async || lister.nodes().instances(&instance.node.name).await.unwrap();
    let [stored] = &listed().await[..] else {
        panic!("expected one instance")
    };
    assert_eq!((stored.key(), stored.checks.len()), (instance.key(), 1));

    lister.nodes().deregister(&instance.key()).await.unwrap();
    assert!(listed().await.is_empty());
}
