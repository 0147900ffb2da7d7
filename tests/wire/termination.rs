//! Tests of the termination of a peering, by either side.

use std::time::Duration;

use meshpact::{Cluster, PeeringState};

use crate::raw::*;

fn delete_in_background(east: &Cluster) -> tokio::task::JoinHandle<meshpact::Result<()>> {
    let peerings = east.peerings();
    tokio::spawn(async move { peerings.delete("far").await })
}

async fn peered_with_imports(role: Role) -> (Cluster, Call) {
    let east = cluster().await;
    let identity = Identity::random();
    let mut far = peer_with(&east, "far", role, &identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "1")]),
    )
    .await;
    (east, far)
}

/// Sends a late update that the cluster must discard, and closes the stream as the scripted peer's
/// role requires. Then checks that the imported services and roots are gone.
async fn close_and_expect_no_imports(east: &Cluster, mut far: Call, role: Role) {
    far.send(Payload::Response(upsert(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "late")]),
    )));
    if role == Role::Acceptor {
        far.half_close();
    }
    assert_eq!(far.next().await, Err(Code::Ok));
    if role == Role::Dialer {
        far.finish(Code::Ok, "");
    }
    until(
        east.catalog().imported_services("far").await.unwrap(),
        Vec::is_empty,
    )
    .await;
    assert!(east.peerings().bundles().await.unwrap().get().is_empty());
}

#[tokio::test]
async fn deleting_sends_terminated_and_removes_the_record() {
    let _clock = Clock::pause();
    for role in ROLES {
        let (east, mut far) = peered_with_imports(role).await;
        let deleting = delete_in_background(&east);
        assert_eq!(far.next().await, Ok(TERMINATED));
        close_and_expect_no_imports(&east, far, role).await;
        with_timeout(deleting).await.unwrap().unwrap();
        assert!(east.peerings().list().await.unwrap().get().is_empty());
    }
}

#[tokio::test]
async fn terminated_is_not_echoed_and_keeps_only_the_record() {
    let _clock = Clock::pause();
    for role in ROLES {
        let (east, far) = peered_with_imports(role).await;
        far.send(TERMINATED);
        close_and_expect_no_imports(&east, far, role).await;
        assert_eq!(
            wait_for_state(&east, PeeringState::Terminated)
                .await
                .last_error,
            None
        );
    }
}

#[tokio::test]
async fn a_peering_that_is_being_deleted_says_so_and_waits_two_seconds_at_most() {
    let clock = Clock::pause();
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();
    let mut silent = dialer.open(&secret).await.unwrap();
    let unused = Dialer::with_new_token(&east, "far").await;
    let deleting = delete_in_background(&east);
    assert_eq!(silent.next().await, Ok(TERMINATED));
    wait_for_state(&east, PeeringState::Deleting).await;

    let mut late = dialer
        .start_stream(open_message(&dialer.peer_id, &secret, ""))
        .await;
    assert_eq!(
        (late.next().await, late.next().await),
        (Ok(TERMINATED), Err(Code::Aborted))
    );
    assert_eq!(unused.exchange_secret().await, Err(Code::PermissionDenied));
    assert!(east.peerings().generate_token("far").await.is_err());

    clock.advance(Duration::from_millis(2002)).await;
    with_timeout(deleting).await.unwrap().unwrap();
    assert_eq!(
        dialer.open(&secret).await.err(),
        Some(Code::InvalidArgument)
    );
}

#[tokio::test]
async fn a_terminated_acceptor_aborts_streams_until_a_token_starts_afresh() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();
    let far = dialer.open(&secret).await.unwrap();
    far.send(TERMINATED);
    wait_for_state(&east, PeeringState::Terminated).await;
    assert_eq!(dialer.open(&secret).await.err(), Some(Code::Aborted));

    let fresh = Dialer::with_new_token(&east, "far").await;
    assert_ne!(fresh.peer_id, dialer.peer_id);
    assert_eq!(
        fresh.open(&secret).await.err(),
        Some(Code::PermissionDenied)
    );
    fresh
        .open(&fresh.exchange_secret().await.unwrap())
        .await
        .unwrap()
        .round_trip()
        .await;
}

#[tokio::test]
async fn a_terminated_dialer_stops_until_it_is_established_again() {
    let clock = Clock::pause();
    let east = cluster().await;
    let mut acceptor = Acceptor::start(&Identity::random()).await;
    acceptor.establish(&east, "far", &acceptor.token()).await;
    let far = acceptor.accept_stream().await;
    far.send(TERMINATED);
    close_and_expect_no_imports(&east, far, Role::Dialer).await;
    for _ in 0..3 {
        clock.advance(Duration::from_secs(100)).await;
    }
    assert_eq!(acceptor.connections(), 2);

    acceptor.establish(&east, "far", &acceptor.token()).await;
    acceptor.accept_stream().await.round_trip().await;
}
