//! Tests that replacing and renewing root certificates does not interrupt traffic.

use std::time::{Duration, SystemTime};

use meshpact::{
    Cluster, ErrorKind, PeeringState, Rotation, Target, TokenRequest, Workload,
    parts::{MemoryStore, TrustBundle},
};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

pub async fn roots(cluster: &Cluster) -> TrustBundle {
    TrustBundle::clone(&cluster.identity().roots().await.unwrap().get())
}

/// Waits until `importer` has the current trust bundle of `owner`.
pub async fn wait_for_roots_of(importer: &Cluster, owner: &Cluster) {
    let expected = roots(owner).await;
    wait_for_value(importer.peerings().bundles().await, |bundles| {
        bundles
            .iter()
            .any(|peer_bundle| peer_bundle.bundle == expected)
    })
    .await;
}

/// Four callers with their targets: from each of two clusters to the echo service in each cluster.
pub struct Callers(Vec<(Workload, Target)>);

impl Callers {
    pub async fn between(east: &Cluster, west: &Cluster) -> Self {
        let mut callers = Vec::new();
        for (local, remote) in [(east, west), (west, east)] {
            export_and_allow(remote, "echo", local.datacenter().as_str()).await;
            remote.intentions().allow("web", "echo").await.unwrap();
            echo_service(remote, "echo").await;
            callers.push((
                workload(local, "web").await,
                Target::peer(remote.datacenter().as_str(), "echo"),
            ));
            callers.push((workload(remote, "web").await, "echo".into()));
        }
        for (caller, target) in &callers {
            eventually(async || can_call(caller, target.clone()).await).await;
        }
        Self(callers)
    }

    pub async fn assert_all_succeed(&self) {
        for (caller, target) in &self.0 {
            let mut stream = with_timeout(caller.connect(target.clone())).await.unwrap();
            assert!(echoes(&mut stream).await, "{caller:?} to {target:?}");
        }
    }

    /// Makes every call twice per simulated second until `work` is done, and for 32 s more. It then
    /// asserts that every caller has a new certificate, which its expiry time shows.
    pub async fn call_during(&self, clock: &Clock, work: impl Future<Output = ()>) {
        let expiry_of = |caller: &Workload| {
            let metrics = caller.metrics().to_string();
            let mut lines = metrics.lines();
            let line = lines.find(|line| line.starts_with("meshpact_certificate_expiry"));
            line.unwrap().to_owned()
        };
        let expiries = || self.0.iter().map(|(caller, _)| expiry_of(caller));
        let before: Vec<_> = expiries().collect();
        // Expiry times are in whole seconds, so let some pass before the next certificate is issued.
        clock.advance(Duration::from_secs(2)).await;
        let mut work = std::pin::pin!(work);
        let mut rounds_left = None;
        while rounds_left != Some(0) {
            tokio::select! {
                biased;
                () = &mut work, if rounds_left.is_none() => rounds_left = Some(64),
                () = std::future::ready(()) => {}
            }
            self.assert_all_succeed().await;
            clock.advance(Duration::from_millis(500)).await;
            rounds_left = rounds_left.map(|rounds_left| rounds_left - 1);
        }
        for (before, after) in before.into_iter().zip(expiries()) {
            assert_ne!(before, after);
        }
    }
}

async fn rotate_both(east: &Cluster, west: &Cluster, rotation: Rotation) {
    tokio::try_join!(
        east.identity().rotate(rotation),
        west.identity().rotate(rotation)
    )
    .unwrap();
}

#[tokio::test]
async fn both_clusters_rotate_renew_and_retire_with_no_failed_call() {
    let (east, west) = peered_clusters().await;
    let callers = Callers::between(&east, &west).await;
    let first = roots(&east).await;
    let clock = Clock::pause();
    let (caller, target) = &callers.0[0];
    let mut open = caller.connect(target.clone()).await.unwrap();
    callers
        .call_during(&clock, rotate_both(&east, &west, Rotation::NewKey))
        .await;
    assert!(echoes(&mut open).await);
    let second = roots(&east).await;
    assert!(second.roots().len() == 2 && second.roots()[1] == first.roots()[0]);

    callers
        .call_during(&clock, rotate_both(&east, &west, Rotation::SameKey))
        .await;
    assert!(echoes(&mut open).await);
    let expiry = |bundle: &TrustBundle| bundle.expiries().next().unwrap().at;
    assert!(expiry(&roots(&east).await) > expiry(&second));

    rotate_both(&east, &west, Rotation::RetireOld).await;
    wait_for_roots_of(&west, &east).await;
    wait_for_roots_of(&east, &west).await;
    assert_eq!(roots(&east).await.roots().len(), 1);
    callers.assert_all_succeed().await;
    assert!(!echoes(&mut open).await);
}

#[tokio::test]
async fn no_call_fails_when_disconnected_clusters_rotate_twice_and_reconnect_weeks_later() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    let callers = Callers::between(&east, &west).await;
    let clock = Clock::pause();
    link.cut();
    wait_for_peering_state(&east, "west", PeeringState::Failing).await;
    for _ in 0..2 {
        callers
            .call_during(&clock, rotate_both(&east, &west, Rotation::NewKey))
            .await;
    }
    for _ in 0..21 * 6 {
        clock.advance(4 * HOUR).await;
    }
    assert_eq!(roots(&east).await.roots().len(), 1);
    callers.assert_all_succeed().await;

    link.forward_to(east.peering_addr().unwrap());
    clock
        .run(Duration::from_millis(100), wait_for_roots_of(&west, &east))
        .await;
    wait_for_roots_of(&east, &west).await;
    callers.assert_all_succeed().await;
}

#[tokio::test]
async fn a_new_root_signs_only_once_the_peer_has_it() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&east, &west).await;
    let first = roots(&east).await;
    let _clock = Clock::pause();
    let peer_bundles = west.peerings().bundles().await.unwrap();
    let signed_too_early = east.identity().roots().await.unwrap().map({
        let mut was_early = false;
        move |east_roots| {
            was_early |= !peer_bundles.get()[0]
                .bundle
                .roots()
                .contains(&east_roots.roots()[0]);
            was_early
        }
    });
    with_timeout(east.identity().rotate(Rotation::NewKey))
        .await
        .unwrap();
    assert!(roots(&east).await.roots()[0] != first.roots()[0] && !*signed_too_early.get());
    assert_error(
        east.identity().rotate(Rotation::RetireOld).await,
        ErrorKind::Conflict,
        "try again in",
    );

    link.stall();
    tokio::select! {
        _ = east.identity().rotate(Rotation::NewKey) => panic!("it did not wait for the peer"),
        _ = wait_for_value(east.identity().roots().await, |east_roots| east_roots.roots().len() == 3) => {}
    }
    assert_error(
        east.identity().rotate(Rotation::SameKey).await,
        ErrorKind::Conflict,
        "under way",
    );
    assert!(!*signed_too_early.get());
}

#[tokio::test]
async fn after_the_overlap_a_restarted_dialer_reconnects_with_no_new_token() {
    let east = cluster("east").await;
    let store = MemoryStore::new();
    let west = cluster_builder("west")
        .store(store.clone())
        .start()
        .await
        .unwrap();
    peer(&east, &west).await;
    let callers = Callers::between(&east, &west).await;
    let clock = Clock::pause();
    callers
        .call_during(&clock, rotate_both(&east, &west, Rotation::NewKey))
        .await;
    for _ in 0..7 * 6 {
        clock.advance(4 * HOUR).await;
        callers.assert_all_succeed().await;
    }
    assert_eq!(roots(&east).await.roots().len(), 1);
    clock
        .run(Duration::from_millis(100), wait_for_roots_of(&west, &east))
        .await;
    // Once the peer is known to have the new root, new chains omit the cross-signed certificate.
    let chain_length = async || {
        let id = workload(&east, "probe").await.id().clone();
        let request = params_with_uris(&[&id.to_string()])
            .serialize_request(&rcgen::KeyPair::generate().unwrap())
            .unwrap();
        let request = meshpact::parts::CertificateRequest::new(id, request.into());
        east.identity().issue(request).await.unwrap().chain().len()
    };
    clock
        .run(
            Duration::from_millis(200),
            eventually(async || chain_length().await == 1),
        )
        .await;
    west.shutdown(Duration::ZERO).await;
    for _ in 0..3 * 6 {
        clock.advance(4 * HOUR).await;
    }

    let west = cluster_builder("west").store(store).start().await.unwrap();
    clock
        .run(
            Duration::from_millis(100),
            wait_for_peering_state(&west, "east", PeeringState::Active),
        )
        .await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "echo")).await);
}

#[tokio::test]
async fn a_token_from_before_a_rotation_still_works_long_after_it() {
    let east = cluster("east").await;
    let clock = Clock::pause();
    let token = east
        .peerings()
        .generate_token(TokenRequest::new("west"))
        .await
        .unwrap();
    with_timeout(east.identity().rotate(Rotation::NewKey))
        .await
        .unwrap();
    for _ in 0..14 * 6 {
        clock.advance(4 * HOUR).await;
    }
    let west = cluster("west").await;
    with_timeout(west.peerings().establish("east", &token))
        .await
        .unwrap();
    wait_for_roots_of(&west, &east).await;
}

#[tokio::test]
async fn every_expiry_is_a_metric_that_warns_ahead_of_time() {
    let (east, west) = peered_clusters().await;
    let clock = Clock::pause();
    let meshpact::parts::Expiry {
        name: id, at: end, ..
    } = roots(&east).await.expiries().next().unwrap();
    let root = format!(r#"{{kind="root",name="{id}"}}"#);
    let bundle = r#"{kind="peer_bundle",name="default/east"}"#;
    let seconds = end
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_secs_f64();
    assert_eq!(
        metric_value(
            east.metrics(),
            &format!("meshpact_certificate_expiry_timestamp_seconds{root}")
        ),
        seconds
    );
    assert_eq!(
        metric_value(
            west.metrics(),
            &format!("meshpact_certificate_expiry_timestamp_seconds{bundle}")
        ),
        seconds
    );
    let web = workload(&east, "web").await;
    let leaf = format!(
        r#"meshpact_certificate_expiring{{kind="leaf",name="{}"}}"#,
        web.id()
    );
    let warnings = || {
        let expiring = "meshpact_certificate_expiring";
        [
            metric_value(east.metrics(), &format!("{expiring}{root}")),
            metric_value(west.metrics(), &format!("{expiring}{bundle}")),
        ]
    };
    assert_eq!(
        (warnings(), metric_value(web.metrics(), &leaf)),
        ([0.0, 0.0], 0.0)
    );
    clock.advance((3650 - 80) * 24 * HOUR).await;
    assert_eq!(warnings(), [1.0, 0.0]);
    clock.advance(30 * 24 * HOUR).await;
    assert_eq!(warnings(), [1.0, 1.0]);
}

#[tokio::test]
async fn a_root_supplied_by_the_host_is_not_rotated() {
    let east = TestCa::root().cluster("east").await;
    assert_error(
        east.identity().rotate(Rotation::NewKey).await,
        ErrorKind::Unsupported,
        "the host's own",
    );
}
