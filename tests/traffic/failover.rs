//! Moving on when instances fail, and coming home.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::Router;
use http::StatusCode;
use meshpact::{
    Cluster, Consumer, ErrorKind, Target, Watch,
    model::{Health, Instance, Scope, ServiceKey},
    parts::{BoxFuture, Catalog, Instances, Publisher},
};
use serde_json::json;

use crate::harness::*;

/// A peer of `home` whose `api` answers with its name, and has been seen to.
async fn standby(home: &Cluster, name: &'static str) -> (Cluster, Running) {
    let standby = open(name).await;
    peer(&standby, home).await;
    let running = labelled(&standby, "api", name).await;
    standby
        .exports()
        .add("api", Consumer::peer("home"))
        .await
        .unwrap();
    answers(
        &workload(home, "probe").await,
        Target::peer(name, "api"),
        name,
    )
    .await;
    ports_become(home, Target::peer(name, "api"), &[running.address.port()]).await;
    (standby, running)
}

async fn falls_ill(home: &Cluster, peer: &Cluster, running: &Running) {
    peer.catalog()
        .set_health(&running.key, Health::Critical)
        .await
        .unwrap();
    let imported = home
        .catalog()
        .instances(Target::peer(peer.datacenter().as_str(), "api"))
        .await;
    until(imported, |all| all[0].health() == Health::Critical).await;
}

#[tokio::test]
async fn failover_skips_a_peer_whose_instances_are_down_and_comes_home() {
    let home = open("home").await;
    let ((near, near_api), (far, far_api)) =
        (standby(&home, "near").await, standby(&home, "far").await);
    let local = labelled(&home, "api", "home").await;
    configure(
        &home,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Targets": [{"Peer": "near"}, {"Peer": "far"}]}}}),
        )],
    )
    .await;
    let web = workload(&home, "web").await;
    assert_eq!(tally(&web, "api", 4).await, counts([("home", 4)]));

    home.catalog()
        .set_health(&local.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(tally(&web, "api", 4).await, counts([("near", 4)]));

    falls_ill(&home, &near, &near_api).await;
    assert_eq!(
        web.resolve(Target::peer("near", "api"))
            .await
            .unwrap()
            .get()
            .len(),
        1,
        "its gateway is well"
    );
    assert_eq!(tally(&web, "api", 4).await, counts([("far", 4)]));

    falls_ill(&home, &far, &far_api).await;
    let clock = Clock::stop();
    let nowhere = clock
        .run(Duration::from_secs(1), web.http_client().get("api", "/"))
        .await;
    refused(
        nowhere,
        ErrorKind::Unavailable,
        "and api@near has no healthy instance; and api@far has no",
    );

    home.catalog()
        .set_health(&local.key, Health::Passing)
        .await
        .unwrap();
    assert_eq!(tally(&web, "api", 4).await, counts([("home", 4)]));
}

#[tokio::test]
async fn a_dead_instance_that_is_still_listed_costs_no_request_and_is_tried_again() {
    let home = open("home").await;
    let _near = standby(&home, "near").await;
    let hidden = labelled(&home, "api", "home").await;
    home.catalog().deregister(&hidden.key).await.unwrap();
    let link = Link::to(hidden.address).await;
    home.catalog()
        .register(Instance::new("api", link.address()).unwrap().native())
        .await
        .unwrap();
    configure(
        &home,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Targets": [{"Peer": "near"}]}}}),
        )],
    )
    .await;
    let (web, clock) = (workload(&home, "web").await, Clock::stop());
    assert_eq!(get(&web, "api", "/").await.1, "home");

    link.cut();
    assert_eq!(tally(&web, "api", 20).await, counts([("near", 20)]));
    assert_eq!(link.accepted(), 2, "one failed connection ejects it");
    clock.advance(Duration::from_secs(1)).await;
    assert_eq!(tally(&web, "api", 20).await, counts([("near", 20)]));
    assert_eq!(link.accepted(), 3, "one call is the trial");

    link.lead_to(hidden.address);
    clock.advance(Duration::from_secs(2)).await;
    assert_eq!(tally(&web, "api", 20).await, counts([("home", 20)]));
}

#[tokio::test]
async fn an_endpoint_that_keeps_failing_requests_is_ejected_but_the_last_one_is_still_used() {
    let (clock, east) = (Clock::stop(), open("east").await);
    let (broken, asked) = (
        Arc::new(AtomicBool::new(true)),
        Arc::new(AtomicUsize::new(0)),
    );
    let state = (broken.clone(), asked.clone());
    let flaky = Router::new().fallback(async move || {
        state.1.fetch_add(1, SeqCst);
        if state.0.load(SeqCst) {
            (StatusCode::BAD_GATEWAY, "broken")
        } else {
            (StatusCode::OK, "mended")
        }
    });
    serve(&east, "api", flaky, |_| ()).await;
    let (sound, web) = (
        labelled(&east, "api", "sound").await,
        workload(&east, "web").await,
    );
    assert_eq!(
        tally(&web, "api", 40).await,
        counts([("broken", 5), ("sound", 35)])
    );

    east.catalog()
        .set_health(&sound.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(tally(&web, "api", 3).await, counts([("broken", 3)]));

    east.catalog()
        .set_health(&sound.key, Health::Passing)
        .await
        .unwrap();
    broken.store(false, SeqCst);
    clock.advance(Duration::from_secs(1)).await;
    assert_eq!(
        tally(&web, "api", 10).await,
        counts([("mended", 5), ("sound", 5)])
    );
    assert_eq!(asked.load(SeqCst), 13);
}

#[tokio::test]
async fn a_subset_fails_over_to_another_subset() {
    let east = open("east").await;
    let blue = serve(&east, "api", saying("blue"), |it| {
        it.service.tags.push("blue".into())
    })
    .await;
    serve(&east, "api", saying("green"), |it| {
        it.service.tags.push("green".into())
    })
    .await;
    labelled(&east, "fallback", "fallback").await;
    let subsets = json!({"blue": {"Filter": "blue in Service.Tags"}, "green": {"Filter": "green in Service.Tags"}});
    let failover = json!({"blue": {"ServiceSubset": "green"}, "*": {"Service": "fallback"}});
    configure(
        &east,
        [resolver(
            "api",
            json!({"DefaultSubset": "blue", "Subsets": subsets, "Failover": failover}),
        )],
    )
    .await;
    let web = workload(&east, "web").await;
    assert_eq!(get(&web, "api", "/").await.1, "blue");
    blue.workload.shutdown(Duration::from_secs(5)).await;
    assert_eq!(get(&web, "api", "/").await.1, "green");
}

#[tokio::test]
async fn a_sameness_group_with_a_wildcard_export_puts_every_service_everywhere() {
    let (east, west) = (open("east").await, open("west").await);
    peer(&east, &west).await;
    let retail = east.partition("retail").unwrap();
    let group = |members| {
        about(
            "sameness-group",
            "all",
            json!({"DefaultForFailover": true, "IncludeLocal": true, "Members": members}),
        )
    };
    configure(
        &east,
        [group(json!([{"Partition": "retail"}, {"Peer": "west"}]))],
    )
    .await;
    configure(&west, [group(json!([{"Peer": "east"}]))]).await;
    configure(
        &retail,
        [speaking("http"), group(json!([{"Partition": "default"}]))],
    )
    .await;
    let mut instances = Vec::new();
    for (mesh, label) in [(&*east, "east"), (&retail, "retail"), (&*west, "west")] {
        mesh.exports()
            .add("*", Consumer::sameness_group("all"))
            .await
            .unwrap();
        instances.push(labelled(mesh, "api", label).await);
    }
    labelled(&east, "only-east", "east").await;
    let web = workload(&east, "web").await;
    answers(&workload(&west, "web").await, "only-east", "east").await;
    answers(&web, Target::peer("west", "api"), "west").await;

    for (instance, next) in instances.iter().zip(["retail", "west"]) {
        east.catalog()
            .set_health(&instance.key, Health::Critical)
            .await
            .unwrap();
        assert_eq!(tally(&web, "api", 3).await, counts([(next, 3)]));
    }
    east.catalog()
        .set_health(&instances[0].key, Health::Passing)
        .await
        .unwrap();
    assert_eq!(get(&web, "api", "/").await.1, "east");
}

#[tokio::test]
async fn a_gateway_does_not_fail_a_peers_call_over_to_a_third_cluster() {
    let (home, caller) = (open("home").await, open("caller").await);
    let _near = standby(&home, "near").await;
    peer(&home, &caller).await;
    let local = labelled(&home, "api", "home").await;
    configure(
        &home,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Targets": [{"Peer": "near"}]}}}),
        )],
    )
    .await;
    home.exports()
        .add("api", Consumer::peer("caller"))
        .await
        .unwrap();
    let (web, api) = (workload(&caller, "web").await, Target::peer("home", "api"));
    answers(&web, &api, "home").await;

    home.catalog()
        .set_health(&local.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(
        get(&workload(&home, "web").await, "api", "/").await.1,
        "near"
    );
    assert_eq!(
        get(&web, &api, "/").await,
        (503, "the service cannot be reached".into())
    );
}

/// Has instances of `api`, and cannot look up `spare`.
struct PatchyCatalog(Watch<Instances>);

impl Catalog for PatchyCatalog {
    fn services(&self, _: Scope) -> BoxFuture<'_, meshpact::Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, meshpact::Result<Watch<Instances>>> {
        Box::pin(async move {
            match service.name.as_str() {
                "api" => Ok(self.0.clone()),
                _ => Err(meshpact::Error::new(ErrorKind::Unavailable, "no answer")),
            }
        })
    }
}

#[tokio::test]
async fn instances_are_still_followed_while_a_new_target_cannot_be_looked_up() {
    let on = |port| {
        vec![Arc::new(
            Instance::new("api", format!("127.0.0.1:{port}"))
                .unwrap()
                .native(),
        )]
    };
    let listed = Publisher::new(on(1));
    let east = Cluster::builder("east")
        .catalog(PatchyCatalog(listed.watch()))
        .start()
        .await
        .unwrap();
    let web = workload(&east, "web").await;
    let endpoints = web.resolve("api").await;
    configure(
        &east,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Service": "spare"}}}),
        )],
    )
    .await;
    listed.publish(on(2));
    until(endpoints, |all| {
        all.iter().map(|it| it.address().port()).eq([2])
    })
    .await;
}
