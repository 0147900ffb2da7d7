//! Tests what a peering replicates, and what happens to imports while the link is down.

use std::{sync::Arc, time::Duration};

use meshpact::{
    Cluster, Consumer, ErrorKind, PeeringState, Query, Target,
    model::{Health, Instance},
};
use serde_json::json;

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Registers instances of about 32 KiB each.
async fn register_bulky(cluster: &Cluster, service: &str, count: u16) {
    for port in 1..=count {
        let mut instance = instance(service, port);
        instance.service.meta = (0..64)
            .map(|key| (format!("k{key}"), "x".repeat(500)))
            .collect();
        cluster.catalog().register(instance).await.unwrap();
    }
}

#[tokio::test]
async fn large_snapshots_cross_a_slow_link_both_ways_and_a_silent_stall_is_detected() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    let sides = [(&east, "west"), (&west, "east")];
    for (cluster, _) in sides {
        for number in 0..500 {
            // The total is several times the HTTP/2 window, so both writers block.
            let instance = instance(&format!("service-{number}"), 1).with_tag(&"x".repeat(10_000));
            cluster.catalog().register(instance).await.unwrap();
        }
    }
    for (cluster, peer) in sides {
        cluster
            .exports()
            .add("*", Consumer::peer(peer))
            .await
            .unwrap();
    }

    // A heartbeat must get through while the snapshots are still being sent.
    for (cluster, peer) in sides {
        wait_for_value(
            cluster.catalog().imported_services(peer).await,
            |services| !services.is_empty(),
        )
        .await;
    }
    clock.advance(16 * SECOND).await;
    for (cluster, peer) in sides {
        peering_status_when(cluster, peer, |peering| peering.last_heartbeat.is_some()).await;
    }
    assert!(imported_service_names(&west, "east").await.len() < 500);
    for (cluster, peer) in sides {
        wait_for_value(
            cluster.catalog().imported_services(peer).await,
            |services| services.len() == 500,
        )
        .await;
    }

    link.stall();
    let dials = link.accepted();
    for _ in 0..120 {
        clock.advance(SECOND).await;
    }
    for (cluster, peer) in sides {
        let status = wait_for_peering_state(cluster, peer, PeeringState::Failing).await;
        assert!(
            status.data_age().unwrap() >= 100 * SECOND && status.last_error.is_some(),
            "{status:?}"
        );
        assert_eq!(imported_service_names(cluster, peer).await.len(), 500);
    }
    clock
        .run(SECOND, eventually(async || link.accepted() > dials))
        .await;
    link.forward_to(east.peering_addr().unwrap());
    clock
        .run(
            SECOND / 10,
            wait_for_peering_state(&west, "east", PeeringState::Active),
        )
        .await;
}

#[tokio::test]
async fn changes_made_while_the_link_is_down_arrive_without_disturbing_other_imports() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    east.catalog().register(instance("x", 1)).await.unwrap();
    east.catalog().register(instance("y", 1)).await.unwrap();
    let removed = east.catalog().register(instance("y", 2)).await.unwrap();
    export_and_allow(&east, "x", "west").await;
    export_and_allow(&east, "y", "west").await;
    wait_for_imports(&west, "east", &["x", "y"]).await;
    // Record the history with `map`, which sees every value. A reader would see only the latest.
    let (history, seen) = std::sync::mpsc::channel();
    let y = west
        .catalog()
        .instances(Target::peer("east", "y"))
        .await
        .unwrap();
    let _recorder = y.map(move |instances| {
        history
            .send(
                instances
                    .iter()
                    .map(|instance| instance.service.port)
                    .collect::<Vec<_>>(),
            )
            .is_ok()
    });

    link.cut();
    wait_for_peering_state(&east, "west", PeeringState::Failing).await;
    east.exports()
        .remove("x", Consumer::peer("west"))
        .await
        .unwrap();
    east.catalog().deregister(&removed).await.unwrap();
    link.forward_to(east.peering_addr().unwrap());

    wait_for_imports(&west, "east", &["y"]).await;
    wait_for_ports(&west, Target::peer("east", "y"), &[1]).await;
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [vec![1, 2], vec![1]]);
}

#[tokio::test]
async fn a_service_that_left_the_mesh_while_the_link_was_down_loses_its_route() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    east.catalog()
        .register(instance("db", 1).native())
        .await
        .unwrap();
    export_and_allow(&east, "db", "west").await;
    let routes = async || {
        west.catalog()
            .instances(Query::new(Target::peer("east", "db")).mesh())
            .await
    };
    wait_for_value(routes().await, |instances| instances.len() == 1).await;

    link.cut();
    wait_for_peering_state(&east, "west", PeeringState::Failing).await;
    east.catalog().register(instance("db", 1)).await.unwrap();
    link.forward_to(east.peering_addr().unwrap());
    wait_for_value(routes().await, Vec::is_empty).await;
    wait_for_ports(&west, Target::peer("east", "db"), &[1]).await;
}

#[tokio::test]
async fn an_oversized_service_is_reported_by_name_and_the_others_arrive() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    register_bulky(&east, "large", 185).await;
    register_bulky(&east, "oversized", 270).await;
    for number in 0..10 {
        east.catalog()
            .register(instance(&format!("small-{number}"), 1))
            .await
            .unwrap();
    }
    let connections = link.accepted();
    export_and_allow(&east, "*", "west").await;

    wait_for_value(west.catalog().imported_services("east").await, |services| {
        services.len() == 11
    })
    .await;
    let large = west
        .catalog()
        .instances(Target::peer("east", "large"))
        .await
        .unwrap()
        .get();
    assert!(
        large
            .iter()
            .flat_map(|instance| instance.service.meta.values())
            .map(String::len)
            .sum::<usize>()
            > 5_900_000
    );
    let status = peering_status_when(&east, "west", |peering| !peering.problems.is_empty()).await;
    assert_eq!(status.problems.keys().collect::<Vec<_>>(), ["oversized"]);
    assert!(
        status
            .last_error
            .unwrap()
            .starts_with("oversized: not sent")
    );

    for port in 2..=270 {
        east.catalog()
            .deregister(&instance("oversized", port).key())
            .await
            .unwrap();
    }
    wait_for_ports(&west, Target::peer("east", "oversized"), &[1]).await;
    peering_status_when(&east, "west", |peering| peering.problems.is_empty()).await;
    assert_eq!(link.accepted(), connections, "the stream never broke");
}

#[tokio::test]
async fn withdrawing_an_import_leaves_same_named_services_untouched() {
    let a = cluster("a").await;
    let b = cluster("b").await;
    let c = cluster("c").await;
    for (cluster, port) in [(&a, 1), (&b, 2), (&c, 3)] {
        // Use the same node name and instance ID in all three clusters.
        let mut instance = instance("api", port);
        instance.service.id = "api".into();
        cluster.catalog().register(instance).await.unwrap();
    }
    for exporter in [&a, &c] {
        peer(exporter, &b).await;
        export_and_allow(exporter, "api", "b").await;
        wait_for_imports(&b, exporter.datacenter().as_str(), &["api"]).await;
    }
    let local = b.catalog().instances("api").await.unwrap();
    let from_c = b
        .catalog()
        .instances(Target::peer("c", "api"))
        .await
        .unwrap();
    let local_names = b.catalog().services().await.unwrap();
    let names_from_c = b.catalog().imported_services("c").await.unwrap();
    let local_before = local.get();
    let from_c_before = from_c.get();
    let local_names_before = local_names.get();
    let names_from_c_before = names_from_c.get();

    a.exports()
        .remove("api", Consumer::peer("b"))
        .await
        .unwrap();
    wait_for_ports(&b, Target::peer("a", "api"), &[]).await;

    // The watches still hold the same `Arc`s, so nothing was published and no watcher was woken.
    assert!(Arc::ptr_eq(&local_before, &local.get()) && Arc::ptr_eq(&from_c_before, &from_c.get()));
    assert!(
        Arc::ptr_eq(&local_names_before, &local_names.get())
            && Arc::ptr_eq(&names_from_c_before, &names_from_c.get())
    );
    assert_eq!(
        (local_before[0].service.port, from_c_before[0].service.port),
        (2, 3)
    );
}

#[tokio::test]
async fn a_wildcard_follows_the_catalog_for_its_own_peer_only() {
    let a = cluster("a").await;
    let b = cluster("b").await;
    let c = cluster("c").await;
    peer(&a, &b).await;
    peer(&a, &c).await;
    a.catalog()
        .register(instance("consul", 8300))
        .await
        .unwrap();
    a.catalog().register(instance("stays", 1)).await.unwrap();
    let departing = a.catalog().register(instance("goes", 1)).await.unwrap();
    export_and_allow(&a, "*", "b").await;
    wait_for_imports(&b, "a", &["goes", "stays"]).await;

    a.catalog().register(instance("comes", 1)).await.unwrap();
    a.catalog().deregister(&departing).await.unwrap();
    wait_for_imports(&b, "a", &["comes", "stays"]).await;
    peering_status_when(&b, "a", |peering| {
        *peering.imported_services == ["comes", "stays"]
    })
    .await;

    // Once `marker` has reached `c`, so has anything that was wrongly sent to `c` earlier.
    a.catalog().register(instance("marker", 1)).await.unwrap();
    export_and_allow(&a, "marker", "c").await;
    wait_for_value(c.catalog().imported_services("a").await, |services| {
        !services.is_empty()
    })
    .await;
    assert_eq!(imported_service_names(&c, "a").await, ["marker"]);
    assert_error(
        a.exports().add("consul", Consumer::peer("c")).await,
        ErrorKind::Invalid,
        "consul",
    );
    assert_error(
        a.exports().remove("stays", Consumer::peer("b")).await,
        ErrorKind::Conflict,
        "wildcard",
    );
}

#[tokio::test]
async fn imports_go_stale_while_the_peer_is_unreachable_and_expire_only_if_configured_to() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    let keeping = cluster("keeps").await;
    let expiring = cluster_builder("expires")
        .expire_imports_after(600 * SECOND)
        .start()
        .await
        .unwrap();
    east.catalog().register(instance("db", 1)).await.unwrap();
    let mut links = Vec::new();
    for importer in [&keeping, &expiring] {
        export_and_allow(&east, "db", importer.datacenter().as_str()).await;
        links.push(peer_over_link(&east, importer).await);
        wait_for_imports(importer, "east", &["db"]).await;
    }
    let db = keeping
        .catalog()
        .instances(Target::peer("east", "db"))
        .await
        .unwrap();
    assert_eq!(db.stale_for(), None);

    for link in &links {
        link.cut();
    }
    for importer in [&keeping, &expiring] {
        wait_for_peering_state(importer, "east", PeeringState::Failing).await;
    }
    clock.advance(590 * SECOND).await;
    assert_eq!(imported_service_names(&expiring, "east").await, ["db"]);
    clock.advance(20 * SECOND).await;
    wait_for_imports(&expiring, "east", &[]).await;
    assert_eq!(db.get().len(), 1);
    assert!((609..=611).contains(&db.stale_for().unwrap().as_secs()));

    for link in &links {
        link.forward_to(east.peering_addr().unwrap());
    }
    clock
        .run(SECOND / 10, wait_for_imports(&expiring, "east", &["db"]))
        .await;
    clock
        .run(
            SECOND / 10,
            wait_for_peering_state(&keeping, "east", PeeringState::Active),
        )
        .await;
    assert_eq!(db.stale_for(), None);
}

#[tokio::test]
async fn spokes_learn_nothing_of_each_other() {
    let hub = cluster("hub").await;
    let one = cluster("one").await;
    let two = cluster("two").await;
    for spoke in [&one, &two] {
        let name = spoke.datacenter().as_str();
        peer(&hub, spoke).await;
        echo_service(spoke, &format!("of-{name}")).await;
        export_and_allow(spoke, "*", "hub").await;
        wait_for_imports(&hub, name, &[&format!("of-{name}")]).await;
        export_and_allow(&hub, "*", name).await;
    }
    echo_service(&hub, "of-hub").await;

    for spoke in [&one, &two] {
        peering_status_when(spoke, "hub", |peering| {
            *peering.imported_services == ["of-hub"]
        })
        .await;
        wait_for_imports(spoke, "hub", &["of-hub"]).await;
        let bundles = spoke.peerings().bundles().await.unwrap().get();
        assert_eq!(
            bundles
                .iter()
                .map(|peer_bundle| &peer_bundle.bundle)
                .collect::<Vec<_>>(),
            [&*hub.identity().roots().await.unwrap().get()]
        );
    }
    let re_export = hub
        .exports()
        .add(Target::peer("one", "of-one"), Consumer::peer("two"))
        .await;
    assert_error(re_export, ErrorKind::Invalid, "cannot be exported again");
}

#[tokio::test]
async fn health_tags_and_namespaces_are_replicated_but_check_output_is_not() {
    let (east, west) = peered_clusters().await;
    let mut db = Instance::new("db", "10.0.0.7:5432")
        .unwrap()
        .with_tag("Primary")
        .with_health(Health::Passing);
    db.service.namespace = "shop".parse().unwrap();
    db.checks[0].output = "password=hunter2".into();
    let key = east.catalog().register(db).await.unwrap();
    east.exports()
        .add(Target::from("*").namespace("shop"), Consumer::peer("west"))
        .await
        .unwrap();

    let target = Target::peer("east", "db").namespace("shop");
    let primaries = async || {
        west.catalog()
            .instances(Query::new(&target).tag("primary").healthy())
            .await
    };
    let found = wait_for_value(primaries().await, |instances| instances.len() == 1)
        .await
        .remove(0);
    assert_eq!(found.service.key().to_string(), "shop/db@east");
    assert_eq!(found.address().unwrap().to_string(), "10.0.0.7:5432");
    assert!(!format!("{found:?}").contains("hunter2"));
    wait_for_ports(&west, Target::peer("east", "db"), &[]).await;

    east.catalog()
        .set_health(&key, Health::Critical)
        .await
        .unwrap();
    wait_for_value(primaries().await, Vec::is_empty).await;
}

#[tokio::test]
async fn a_sameness_group_exports_to_its_peers() {
    let (east, west) = peered_clusters().await;
    east.catalog().register(instance("db", 1)).await.unwrap();
    let group = |peer| {
        entry_from_json(
            json!({"Kind": "sameness-group", "Name": "all", "Members": [{"Peer": peer}]}),
        )
    };
    east.config().write(group("west")).await.unwrap();
    let services = json!([{"Name": "db", "Consumers": [{"SamenessGroup": "all"}]}]);
    east.config()
        .write(entry_from_json(
            json!({"Kind": "exported-services", "Name": "default", "Services": services}),
        ))
        .await
        .unwrap();
    wait_for_imports(&west, "east", &["db"]).await;

    east.config().write(group("north")).await.unwrap();
    wait_for_imports(&west, "east", &[]).await;
}

#[tokio::test]
async fn hundreds_of_services_can_be_unexported_at_once() {
    let (east, west) = peered_clusters().await;
    for number in 0..300 {
        east.catalog()
            .register(instance(&format!("service-{number}"), 1))
            .await
            .unwrap();
    }
    export_and_allow(&east, "*", "west").await;
    wait_for_value(west.catalog().imported_services("east").await, |services| {
        services.len() == 300
    })
    .await;
    east.exports()
        .remove("*", Consumer::peer("west"))
        .await
        .unwrap();
    wait_for_imports(&west, "east", &[]).await;
}
