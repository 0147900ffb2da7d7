//! Tests the lifecycle of a peering: establishment, disconnection, recovery and deletion.

use std::time::Duration;

use meshpact::{
    Cluster, Consumer, ErrorKind, PeeringState, Target, TokenRequest, parts::MemoryStore,
};
use tokio::net::TcpListener;

use crate::support::*;

#[tokio::test]
async fn both_sides_export_and_call_over_one_peering() {
    let (east, west) = peered_clusters().await;
    for (exporter, importer) in [(&east, &west), (&west, &east)] {
        let from = exporter.datacenter().as_str();
        let to = importer.datacenter().as_str();
        echo_service(exporter, "db").await;
        export_and_allow(exporter, "db", to).await;
        assert!(can_call(&workload(importer, "web").await, Target::peer(from, "db")).await);

        let importer_status = peering_status_when(importer, from, |peering| {
            *peering.imported_services == ["db"]
        })
        .await;
        assert_eq!(
            (
                importer_status.state,
                importer_status.remote_datacenter.as_str(),
                importer_status.last_error
            ),
            (PeeringState::Active, from, None)
        );
        assert_eq!(
            *peering_status(exporter, to).await.exported_services,
            ["db"]
        );
    }
}

#[tokio::test]
async fn an_external_address_is_never_displaced_by_announced_ones() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    // The acceptor sends its addresses before any service, so they have arrived once `db` has.
    east.catalog().register(instance("db", 1)).await.unwrap();
    export_and_allow(&east, "db", "west").await;
    wait_for_imports(&west, "east", &["db"]).await;

    link.cut();
    wait_for_peering_state(&west, "east", PeeringState::Failing).await;
    let attempts = link.accepted();
    link.forward_to(east.peering_addr().unwrap());

    let recovered = wait_for_peering_state(&west, "east", PeeringState::Active).await;
    assert_eq!(
        recovered.addresses,
        [link.address().to_string().parse().unwrap()]
    );
    assert!(link.accepted() > attempts);
}

#[tokio::test]
async fn either_side_restarts_and_the_peering_resumes_without_a_new_token() {
    let west_store = MemoryStore::new();
    let east_store = MemoryStore::new();
    let start = async |name, store: &MemoryStore| {
        cluster_builder(name)
            .store(store.clone())
            .start()
            .await
            .unwrap()
    };
    let east = start("east", &east_store).await;
    let west = start("west", &west_store).await;
    let link = peer_over_link(&east, &west).await;
    east.catalog().register(instance("db", 1)).await.unwrap();
    export_and_allow(&east, "*", "west").await;
    wait_for_imports(&west, "east", &["db"]).await;

    east.shutdown(Duration::ZERO).await;
    assert!(
        wait_for_peering_state(&west, "east", PeeringState::Failing)
            .await
            .last_error
            .is_some()
    );
    assert_eq!(imported_service_names(&west, "east").await, ["db"]);
    let east = start("east", &east_store).await;
    assert_eq!(
        peering_status(&east, "west").await.state,
        PeeringState::Failing
    );
    link.forward_to(east.peering_addr().unwrap());
    wait_for_peering_state(&west, "east", PeeringState::Active).await;

    link.cut();
    west.shutdown(Duration::ZERO).await;
    let west = start("west", &west_store).await;
    let db = west
        .catalog()
        .instances(Target::peer("east", "db"))
        .await
        .unwrap();
    assert!(
        db.get().len() == 1 && db.stale_for().is_some(),
        "imports are back at once, marked stale"
    );
    link.forward_to(east.peering_addr().unwrap());
    echo_service(&east, "echo").await;
    wait_for_imports(&west, "east", &["db", "echo"]).await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "echo")).await);
}

#[tokio::test]
async fn a_deleted_peering_is_terminated_and_can_be_made_again_under_its_name() {
    let (east, west) = peered_clusters().await;
    for service in ["old", "new"] {
        east.catalog().register(instance(service, 1)).await.unwrap();
    }
    export_and_allow(&east, "old", "west").await;
    wait_for_imports(&west, "east", &["old"]).await;

    east.peerings().delete("west").await.unwrap();
    assert_eq!(*east.peerings().list().await.unwrap().get(), []);
    let terminated = wait_for_peering_state(&west, "east", PeeringState::Terminated).await;
    assert!(
        terminated.imported_services.is_empty()
            && imported_service_names(&west, "east").await.is_empty()
    );
    assert_eq!(*west.peerings().bundles().await.unwrap().get(), []);

    east.exports()
        .remove("old", Consumer::peer("west"))
        .await
        .unwrap();
    export_and_allow(&east, "new", "west").await;
    peer(&east, &west).await;
    wait_for_imports(&west, "east", &["new"]).await;
    assert_eq!(
        wait_for_peering_state(&west, "east", PeeringState::Active)
            .await
            .id,
        terminated.id
    );
}

#[tokio::test]
async fn the_dialer_can_end_the_peering_and_the_acceptor_can_invite_it_back() {
    let (east, west) = peered_clusters().await;
    west.peerings().delete("east").await.unwrap();
    let terminated = wait_for_peering_state(&east, "west", PeeringState::Terminated).await;

    peer(&east, &west).await;
    assert_ne!(
        wait_for_peering_state(&east, "west", PeeringState::Active)
            .await
            .id,
        terminated.id
    );
}

#[tokio::test]
async fn a_dialer_that_missed_the_deletion_reports_the_cause_and_recovers_with_a_new_token() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    link.cut();
    wait_for_peering_state(&east, "west", PeeringState::Failing).await;
    east.peerings().delete("west").await.unwrap();
    link.forward_to(east.peering_addr().unwrap());
    peering_status_when(&west, "east", |peering| {
        peering
            .last_error
            .as_ref()
            .is_some_and(|error| error.contains("no such peering"))
    })
    .await;

    peer(&east, &west).await;
    wait_for_peering_state(&west, "east", PeeringState::Active).await;
}

#[tokio::test]
async fn only_the_latest_token_works_and_only_once() {
    let store = MemoryStore::new();
    let east = cluster_builder("east")
        .store(store.clone())
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    let north = cluster("north").await;
    let link = Link::start(east.peering_addr().unwrap()).await;
    let request = TokenRequest::new("west").external_address(link.address());
    let first = east
        .peerings()
        .generate_token(request.clone())
        .await
        .unwrap();
    let second = east.peerings().generate_token(request).await.unwrap();

    // Neither reading the status nor restarting generates a token, so `second` stays the latest.
    assert_eq!(
        peering_status(&east, "west").await.state,
        PeeringState::Pending
    );
    east.shutdown(Duration::ZERO).await;
    let east = cluster_builder("east").store(store).start().await.unwrap();
    link.forward_to(east.peering_addr().unwrap());

    assert_error(
        west.peerings().establish("east", &first).await,
        ErrorKind::Denied,
        "used, replaced",
    );
    assert_eq!(link.accepted(), 1, "a refusal is not retried");
    west.peerings().establish("east", &second).await.unwrap();
    assert_error(
        north.peerings().establish("east", &second).await,
        ErrorKind::Denied,
        "used, replaced",
    );
    assert_eq!(*north.peerings().list().await.unwrap().get(), []);
    wait_for_peering_state(&west, "east", PeeringState::Active).await;
}

#[tokio::test]
async fn a_used_token_does_not_disturb_a_working_peering() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = Link::start(east.peering_addr().unwrap()).await;
    let token = east
        .peerings()
        .generate_token(TokenRequest::new("west").external_address(link.address()))
        .await
        .unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    assert_error(
        west.peerings().establish("east", &token).await,
        ErrorKind::Denied,
        "has been used",
    );

    link.cut();
    wait_for_peering_state(&west, "east", PeeringState::Failing).await;
    link.forward_to(east.peering_addr().unwrap());
    wait_for_peering_state(&west, "east", PeeringState::Active).await;
}

#[tokio::test]
async fn a_dialer_replaces_its_stream_that_has_gone_silent() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let far = Link::start(east.peering_addr().unwrap()).await;
    let near = Link::start(far.address()).await;
    let request = TokenRequest::new("west").external_address(near.address());
    let token = east.peerings().generate_token(request).await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    wait_for_peering_state(&west, "east", PeeringState::Active).await;

    // The dialer sees its connection close, but the acceptor sees nothing.
    far.stall();
    near.forward_to(east.peering_addr().unwrap());
    east.catalog().register(instance("db", 1)).await.unwrap();
    export_and_allow(&east, "db", "west").await;
    wait_for_imports(&west, "east", &["db"]).await;
}

#[tokio::test]
async fn establishing_again_keeps_the_imports_and_the_new_secret_works_later() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let old_link = peer_over_link(&east, &west).await;
    east.catalog().register(instance("db", 1)).await.unwrap();
    export_and_allow(&east, "db", "west").await;
    wait_for_imports(&west, "east", &["db"]).await;
    let db = west
        .catalog()
        .instances(Target::peer("east", "db"))
        .await
        .unwrap();
    let before = db.get();

    let new_link = peer_over_link(&east, &west).await;
    assert_eq!(
        new_link.accepted(),
        1,
        "only the exchange: the stream stays up"
    );
    old_link.cut();
    east.catalog().register(instance("cache", 1)).await.unwrap();
    export_and_allow(&east, "cache", "west").await;
    wait_for_imports(&west, "east", &["cache", "db"]).await;
    assert!(std::sync::Arc::ptr_eq(&before, &db.get()));
}

#[tokio::test]
async fn a_token_expires_but_its_peering_does_not() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    let west = cluster("west").await;
    let north = cluster("north").await;
    let token = async |peer| {
        east.peerings()
            .generate_token(TokenRequest::new(peer).expires_in(Duration::from_secs(10)))
            .await
            .unwrap()
    };
    let for_west = token("west").await;
    let for_north = token("north").await;

    clock.advance(Duration::from_secs(9)).await;
    with_timeout(west.peerings().establish("east", &for_west))
        .await
        .unwrap();
    clock.advance(Duration::from_secs(2)).await;
    assert_error(
        with_timeout(north.peerings().establish("east", &for_north)).await,
        ErrorKind::Denied,
        "expired",
    );
    assert_eq!(
        peering_status(&east, "west").await.state,
        PeeringState::Active
    );
}

#[tokio::test]
async fn a_peering_cannot_swap_roles_be_duplicated_or_point_at_its_own_cluster() {
    let (east, west) = peered_clusters().await;
    assert_error(
        west.peerings().generate_token("east").await,
        ErrorKind::Conflict,
        "other cluster's token",
    );
    let token = west.peerings().generate_token("other").await.unwrap();
    assert_error(
        east.peerings().establish("west", &token).await,
        ErrorKind::Conflict,
        "has issued a token",
    );
    assert_error(
        east.peerings().establish("again", &token).await,
        ErrorKind::Conflict,
        "already peered with this one, as west",
    );
    assert_error(
        west.peerings().establish("self", &token).await,
        ErrorKind::Invalid,
        "this cluster's own",
    );
    assert_error(
        east.peerings().generate_token("West").await,
        ErrorKind::Invalid,
        "PeerName",
    );
    // None of the failed attempts has used up the token.
    cluster("north")
        .await
        .peerings()
        .establish("west", &token)
        .await
        .unwrap();
}

#[tokio::test]
async fn the_secret_is_not_sent_to_a_server_outside_the_tokens_ca() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let impostor = cluster("east").await;
    let link = Link::start(impostor.peering_addr().unwrap()).await;
    let token = east
        .peerings()
        .generate_token(TokenRequest::new("west").external_address(link.address()))
        .await
        .unwrap();
    assert_error(
        west.peerings().establish("east", &token).await,
        ErrorKind::Untrusted,
        "certificate",
    );

    link.forward_to(east.peering_addr().unwrap());
    west.peerings().establish("east", &token).await.unwrap();
}

#[tokio::test]
async fn the_secret_exchange_skips_a_dead_address() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let dead = Link::start(east.peering_addr().unwrap()).await;
    dead.cut();
    let request = TokenRequest::new("west")
        .external_address(dead.address())
        .external_address(east.peering_addr().unwrap());
    west.peerings()
        .establish(
            "east",
            &east.peerings().generate_token(request).await.unwrap(),
        )
        .await
        .unwrap();
    wait_for_peering_state(&west, "east", PeeringState::Active).await;
}

#[tokio::test]
async fn peering_can_be_served_on_the_hosts_own_listener() {
    let portless = Cluster::builder("closed")
        .without_peering_port()
        .start()
        .await
        .unwrap();
    assert_error(
        portless.peerings().generate_token("west").await,
        ErrorKind::Invalid,
        "advertises no address",
    );

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let east = cluster_builder("east")
        .without_peering_port()
        .advertise(listener.local_addr().unwrap())
        .start()
        .await
        .unwrap();
    let server = east.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let server = server.clone();
            tokio::spawn(async move { server.serve_peering(socket).await });
        }
    });
    peer(&east, &portless).await;
    assert_eq!(
        (
            east.peering_addr(),
            peering_status(&portless, "east").await.state
        ),
        (None, PeeringState::Active)
    );
}

#[tokio::test]
async fn another_clusters_token_cannot_take_over_an_active_peering_and_stays_usable() {
    let (_east, west) = peered_clusters().await;
    let north = cluster("north").await;
    let token = north.peerings().generate_token("west").await.unwrap();
    assert_error(
        west.peerings().establish("east", &token).await,
        ErrorKind::Conflict,
        "delete it first",
    );
    assert_eq!(
        peering_status(&west, "east").await.remote_datacenter,
        "east"
    );
    west.peerings().establish("north", &token).await.unwrap();
}

#[tokio::test]
async fn an_export_is_reported_as_a_problem_until_a_gateway_exists() {
    let east = meshpact::Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let problems = peering_status_when(&east, "west", |peering| !peering.problems.is_empty())
        .await
        .problems;
    assert!(problems["gateway for db"].contains("no mesh gateway"));
    let _gateway = meshpact::Gateway::builder(&east)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    peering_status_when(&east, "west", |peering| peering.problems.is_empty()).await;
}

#[tokio::test]
async fn a_shutdown_and_a_restart_are_reported_in_plain_words() {
    for acceptor_stops in [true, false] {
        let store = MemoryStore::new();
        let east = cluster_builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap();
        let west = cluster("west").await;
        peer(&east, &west).await;
        let (stopped, survivor) = if acceptor_stops {
            (&east, &west)
        } else {
            (&west, &east)
        };
        stopped.shutdown(Duration::ZERO).await;
        let error = wait_for_peering_state(
            survivor,
            stopped.datacenter().as_str(),
            PeeringState::Failing,
        )
        .await
        .last_error
        .unwrap();
        assert!(error.contains("the peer closed"), "{error}");

        let restarted = peering_status(
            &cluster_builder("east").store(store).start().await.unwrap(),
            "west",
        )
        .await;
        assert!(
            restarted
                .last_error
                .unwrap()
                .contains("has not connected since")
        );
    }
}

#[tokio::test]
async fn last_receive_is_current_even_while_the_peering_list_is_watched() {
    let (east, west) = peered_clusters().await;
    let _watched = west.peerings().list().await.unwrap();
    export_and_allow(&east, "db", "west").await;
    for ports in [&[1][..], &[1, 2]] {
        let before = peering_status(&west, "east").await.last_receive;
        east.catalog()
            .register(instance("db", ports.len() as u16))
            .await
            .unwrap();
        wait_for_ports(&west, Target::peer("east", "db"), ports).await;
        assert!(peering_status(&west, "east").await.last_receive > before);
    }
}
