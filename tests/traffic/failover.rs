//! Tests of failover to other subsets, services, partitions and peers when instances fail, and of
//! the return to the primary target when they recover.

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

/// Starts a peer of `home` that exports an `api` which responds with `name`. Returns once `home`
/// can call that service.
async fn standby_peer(home: &Cluster, name: &'static str) -> (Cluster, RunningInstance) {
    let standby = permissive_http_cluster(name).await;
    peer(&standby, home).await;
    let running = serve_label(&standby, "api", name).await;
    standby
        .exports()
        .add("api", Consumer::peer("home"))
        .await
        .unwrap();
    wait_for_body(
        &workload(home, "probe").await,
        Target::peer(name, "api"),
        name,
    )
    .await;
    wait_for_ports(home, Target::peer(name, "api"), &[running.address.port()]).await;
    (standby, running)
}

/// Marks the `running` instance in `peer` as critical, and waits until `home` has imported the
/// change.
async fn mark_critical(home: &Cluster, peer: &Cluster, running: &RunningInstance) {
    peer.catalog()
        .set_health(&running.key, Health::Critical)
        .await
        .unwrap();
    let imported = home
        .catalog()
        .instances(Target::peer(peer.datacenter().as_str(), "api"))
        .await;
    wait_for_value(imported, |instances| {
        instances[0].health() == Health::Critical
    })
    .await;
}

#[tokio::test]
async fn failover_skips_a_peer_whose_instances_are_down_and_fails_back() {
    let home = permissive_http_cluster("home").await;
    let (near, near_api) = standby_peer(&home, "near").await;
    let (far, far_api) = standby_peer(&home, "far").await;
    let local = serve_label(&home, "api", "home").await;
    configure(
        &home,
        [resolver(
            "api",
            json!({"Failover": {"*": {"Targets": [{"Peer": "near"}, {"Peer": "far"}]}}}),
        )],
    )
    .await;
    let web = workload(&home, "web").await;
    assert_eq!(count_responses(&web, "api", 4).await, counts([("home", 4)]));

    home.catalog()
        .set_health(&local.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(count_responses(&web, "api", 4).await, counts([("near", 4)]));

    mark_critical(&home, &near, &near_api).await;
    assert_eq!(
        web.resolve(Target::peer("near", "api"))
            .await
            .unwrap()
            .get()
            .len(),
        1,
        "the peer's gateway is still healthy"
    );
    assert_eq!(count_responses(&web, "api", 4).await, counts([("far", 4)]));

    mark_critical(&home, &far, &far_api).await;
    let clock = Clock::pause();
    let outcome = clock
        .run(Duration::from_secs(1), web.http_client().get("api", "/"))
        .await;
    assert_error(
        outcome,
        ErrorKind::Unavailable,
        "and api@near has no healthy instance; and api@far has no",
    );

    home.catalog()
        .set_health(&local.key, Health::Passing)
        .await
        .unwrap();
    assert_eq!(count_responses(&web, "api", 4).await, counts([("home", 4)]));
}

#[tokio::test]
async fn a_dead_instance_still_in_the_catalog_fails_no_request_and_is_probed_again() {
    let home = permissive_http_cluster("home").await;
    let _near = standby_peer(&home, "near").await;
    let backend = serve_label(&home, "api", "home").await;
    home.catalog().deregister(&backend.key).await.unwrap();
    let link = Link::start(backend.address).await;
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
    let web = workload(&home, "web").await;
    let clock = Clock::pause();
    assert_eq!(get_body(&web, "api", "/").await, "home");

    link.cut();
    assert_eq!(
        count_responses(&web, "api", 20).await,
        counts([("near", 20)])
    );
    assert_eq!(link.accepted(), 2, "one failed connection ejects it");
    clock.advance(Duration::from_secs(1)).await;
    assert_eq!(
        count_responses(&web, "api", 20).await,
        counts([("near", 20)])
    );
    assert_eq!(
        link.accepted(),
        3,
        "one request probes the ejected endpoint"
    );

    link.forward_to(backend.address);
    clock.advance(Duration::from_secs(2)).await;
    assert_eq!(
        count_responses(&web, "api", 20).await,
        counts([("home", 20)])
    );
}

#[tokio::test]
async fn an_endpoint_that_keeps_failing_requests_is_ejected_but_the_last_one_is_still_used() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    let broken = Arc::new(AtomicBool::new(true));
    let requests = Arc::new(AtomicUsize::new(0));
    let handler_broken = broken.clone();
    let handler_requests = requests.clone();
    let flaky = Router::new().fallback(async move || {
        handler_requests.fetch_add(1, SeqCst);
        if handler_broken.load(SeqCst) {
            (StatusCode::BAD_GATEWAY, "broken")
        } else {
            (StatusCode::OK, "mended")
        }
    });
    serve_instance(&east, "api", flaky, |_| ()).await;
    let healthy = serve_label(&east, "api", "sound").await;
    let web = workload(&east, "web").await;
    assert_eq!(
        count_responses(&web, "api", 40).await,
        counts([("broken", 5), ("sound", 35)])
    );

    east.catalog()
        .set_health(&healthy.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(
        count_responses(&web, "api", 3).await,
        counts([("broken", 3)])
    );

    east.catalog()
        .set_health(&healthy.key, Health::Passing)
        .await
        .unwrap();
    broken.store(false, SeqCst);
    clock.advance(Duration::from_secs(1)).await;
    assert_eq!(
        count_responses(&web, "api", 10).await,
        counts([("mended", 5), ("sound", 5)])
    );
    assert_eq!(requests.load(SeqCst), 13);
}

#[tokio::test]
async fn a_subset_fails_over_to_another_subset() {
    let east = permissive_http_cluster("east").await;
    let blue = serve_instance(&east, "api", responding_with("blue"), |instance| {
        instance.service.tags.push("blue".into())
    })
    .await;
    serve_instance(&east, "api", responding_with("green"), |instance| {
        instance.service.tags.push("green".into())
    })
    .await;
    serve_label(&east, "fallback", "fallback").await;
    let subsets = json!({
        "blue": {"Filter": "blue in Service.Tags"},
        "green": {"Filter": "green in Service.Tags"},
    });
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
    assert_eq!(get_body(&web, "api", "/").await, "blue");
    blue.workload.shutdown(Duration::from_secs(5)).await;
    assert_eq!(get_body(&web, "api", "/").await, "green");
}

#[tokio::test]
async fn a_sameness_group_with_a_wildcard_export_fails_over_to_each_member_in_order() {
    let east = permissive_http_cluster("east").await;
    let west = permissive_http_cluster("west").await;
    peer(&east, &west).await;
    let retail = east.partition("retail").unwrap();
    let group = |members| {
        entry_json(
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
        [
            default_protocol_entry("http"),
            group(json!([{"Partition": "default"}])),
        ],
    )
    .await;
    let mut instances = Vec::new();
    for (mesh, label) in [(&*east, "east"), (&retail, "retail"), (&*west, "west")] {
        mesh.exports()
            .add("*", Consumer::sameness_group("all"))
            .await
            .unwrap();
        instances.push(serve_label(mesh, "api", label).await);
    }
    serve_label(&east, "only-east", "east").await;
    let web = workload(&east, "web").await;
    wait_for_body(&workload(&west, "web").await, "only-east", "east").await;
    wait_for_body(&web, Target::peer("west", "api"), "west").await;

    for (instance, next) in instances.iter().zip(["retail", "west"]) {
        east.catalog()
            .set_health(&instance.key, Health::Critical)
            .await
            .unwrap();
        assert_eq!(count_responses(&web, "api", 3).await, counts([(next, 3)]));
    }
    east.catalog()
        .set_health(&instances[0].key, Health::Passing)
        .await
        .unwrap();
    assert_eq!(get_body(&web, "api", "/").await, "east");
}

#[tokio::test]
async fn a_gateway_does_not_fail_a_peers_call_over_to_a_third_cluster() {
    let home = permissive_http_cluster("home").await;
    let caller = permissive_http_cluster("caller").await;
    let _near = standby_peer(&home, "near").await;
    peer(&home, &caller).await;
    let local = serve_label(&home, "api", "home").await;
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
    let web = workload(&caller, "web").await;
    let api = Target::peer("home", "api");
    wait_for_body(&web, &api, "home").await;

    home.catalog()
        .set_health(&local.key, Health::Critical)
        .await
        .unwrap();
    assert_eq!(
        get_body(&workload(&home, "web").await, "api", "/").await,
        "near"
    );
    assert_eq!(
        get(&web, &api, "/").await,
        (503, "the service has no healthy instance".into())
    );
}

/// A catalog that has instances of `api`, and fails the lookup of any other service.
struct ApiOnlyCatalog(Watch<Instances>);

impl Catalog for ApiOnlyCatalog {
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
async fn instance_changes_still_apply_while_a_new_failover_target_cannot_be_looked_up() {
    let instances_on = |port| {
        vec![Arc::new(
            Instance::new("api", format!("127.0.0.1:{port}"))
                .unwrap()
                .native(),
        )]
    };
    let publisher = Publisher::new(instances_on(1));
    let east = Cluster::builder("east")
        .catalog(ApiOnlyCatalog(publisher.watch()))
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
    publisher.publish(instances_on(2));
    wait_for_value(endpoints, |endpoints| {
        endpoints
            .iter()
            .map(|endpoint| endpoint.address().port())
            .eq([2])
    })
    .await;
}
