//! `Remote` against our own server.

use std::time::Duration;

use meshpact::{Cluster, Consumer, ErrorKind, Gateway, Mesh, Source, Target, parts::ConfigChange};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn serve(mesh: &Mesh, service: &str) -> meshpact::Workload {
    let workload = mesh.workload(service).await.unwrap();
    serve_echo(workload.listen("127.0.0.1:0").await.unwrap());
    workload
}

#[tokio::test]
async fn workloads_call_each_other_until_the_intention_goes() {
    let api = Api::start("east").await;
    let (one, other) = (api.remote().await, api.remote().await);
    let (_db, web) = (
        serve(&one, "db").await,
        other.workload("web").await.unwrap(),
    );
    assert!(!can_call(&web, "db").await);
    other.intentions().allow("web", "db").await.unwrap();
    eventually(async || can_call(&web, "db").await).await;
    let mut open = web.connect("db").await.unwrap();
    assert!(
        echoes(&mut open).await && !can_call(&other.workload("jobs").await.unwrap(), "db").await
    );
    api.cluster.intentions().deny("web", "db").await.unwrap();
    closes_promptly(&mut open).await;
}

#[tokio::test]
async fn a_sameness_group_is_let_in_across_a_peering_and_a_gateway() {
    let servers = (
        Api::of(Cluster::builder("east")).await,
        Api::start("west").await,
    );
    let (east, west) = (servers.0.remote().await, servers.1.remote().await);
    let _gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    let token = east.peerings().generate_token("west").await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    let (_db, web) = (
        serve(&east, "db").await,
        west.workload("web").await.unwrap(),
    );
    east.exports()
        .add("db", Consumer::peer("west"))
        .await
        .unwrap();
    let group = |peer| {
        entry(
            json!({"Kind": "sameness-group", "Name": "all", "IncludeLocal": true, "Members": [{"Peer": peer}]}),
        )
    };
    let sources = json!([{"Name": "web", "SamenessGroup": "all", "Action": "allow"}]);
    let intentions = entry(json!({"Kind": "service-intentions", "Name": "db", "Sources": sources}));
    east.config()
        .apply([intentions, group("west")].map(ConfigChange::put))
        .await
        .unwrap();

    eventually(async || can_call(&web, Target::peer("east", "db")).await).await;
    assert!(can_call(&east.workload("web").await.unwrap(), "db").await);
    let mut open = web.connect(Target::peer("east", "db")).await.unwrap();
    assert!(echoes(&mut open).await);
    east.config().write(group("north")).await.unwrap();
    closes_promptly(&mut open).await;
    assert!(
        !east
            .intentions()
            .check(Source::peer("west", "web"), "db")
            .await
            .unwrap()
            .is_allowed()
    );
    until(west.peerings().get("east").await, |it| {
        it.as_ref()
            .is_some_and(|it| it.state == meshpact::PeeringState::Active)
    })
    .await;
    west.peerings().delete("east").await.unwrap();
    until(web.resolve(Target::peer("east", "db")).await, Vec::is_empty).await;
}

#[tokio::test]
async fn config_writes_are_whole_and_read_back_at_once() {
    let api = Api::start("east").await;
    let (one, other) = (api.remote().await, api.remote().await);
    let defaults = entry(
        json!({"Kind": "service-defaults", "Name": "db", "Namespace": "shop", "Protocol": "http"}),
    );
    let stored = async || {
        one.config()
            .get(defaults.key().clone())
            .await
            .unwrap()
            .get()
            .is_some()
    };
    let sources = json!([{"Name": "web", "SamenessGroup": "none", "Action": "allow"}]);
    let bad = entry(json!({"Kind": "service-intentions", "Name": "db", "Sources": sources}));
    refused(
        one.config()
            .apply([defaults.clone(), bad].map(ConfigChange::put))
            .await,
        ErrorKind::Invalid,
        "none",
    );
    assert!(!stored().await);
    one.config().write(defaults.clone()).await.unwrap();
    assert!(stored().await);
    one.config().delete(defaults.key().clone()).await.unwrap();
    assert!(!stored().await);

    let (first, second) = (one.intentions(), other.intentions());
    tokio::try_join!(first.allow("a", "db"), second.allow("b", "db")).unwrap();
    assert_eq!(
        api.column("connect/intentions", "/SourceName").await,
        json!(["a", "b"])
    );
}

#[tokio::test]
async fn a_listener_registers_again_when_forgotten_and_leaves_when_closed() {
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
        api.column("health/connect/db?passing", "/Service/Port")
            .await
            == ports
    })
    .await;
    drop(listener);
    ports_become(&api.cluster, "db", &[]).await;
}

#[tokio::test]
async fn dead_addresses_are_passed_over() {
    let (api, (_held, closed)) = (Api::start("east").await, closed_port());
    let (hangs_up, first) = (Link::to(api.address()).await, Link::to(api.address()).await);
    hangs_up.cut();
    let remote = remote_at(format!(
        "{closed}, {}, {}, {}",
        hangs_up.address(),
        first.address(),
        api.address()
    ))
    .await;
    let services = remote.catalog().services().await;
    first.cut();
    api.register(json!({"Name": "db"})).await;
    until(services, |all| all.iter().any(|key| key.name == "db")).await;
}

#[tokio::test]
async fn traffic_goes_on_while_the_server_is_away() {
    let api = Api::start("east").await;
    api.cluster.intentions().allow("web", "db").await.unwrap();
    let link = Link::to(api.address()).await;
    let remote = remote_at(link.address()).await;
    let (db, web) = (
        serve(&remote, "db").await,
        remote.workload("web").await.unwrap(),
    );
    assert!(can_call(&web, "db").await && db.stale_for().is_none());

    link.cut();
    eventually(async || db.stale_for() > Some(Duration::ZERO)).await;
    api.cluster.intentions().deny("web", "db").await.unwrap();
    assert!(can_call(&web, "db").await);
    refused(
        remote.intentions().allow("jobs", "db").await,
        ErrorKind::Unavailable,
        "no answer",
    );

    link.lead_to(api.address());
    eventually(async || db.stale_for().is_none()).await;
    assert!(!can_call(&web, "db").await);
}
