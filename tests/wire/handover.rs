//! What becomes of a peer's roots and imports when someone opens a stream with a new token.

use std::time::Duration;

use meshpact::Cluster;

use crate::raw::*;

#[derive(Debug, PartialEq)]
struct Imports {
    bundles: usize,
    old_instances: usize,
    new_instances: usize,
}

const OLD_IMPORTS_KEPT: Imports = Imports {
    bundles: 1,
    old_instances: 1,
    new_instances: 1,
};

const OLD_IMPORTS_DROPPED: Imports = Imports {
    bundles: 0,
    old_instances: 0,
    new_instances: 1,
};

/// `first` has sent its roots and the service `old`. Then a new holder has sent the service `new`.
async fn reopened_with_new_token(identity: &Identity) -> (Cluster, Call) {
    let east = cluster().await;
    let mut far = peer_with(&east, "far", Role::Acceptor, identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    far.expect_ack(
        SERVICE_URL,
        "old",
        encode_service([wire_instance("old", "old-1")]),
    )
    .await;
    let mut far = peer_with(&east, "far", Role::Acceptor, identity).await;
    far.expect_ack(
        SERVICE_URL,
        "new",
        encode_service([wire_instance("new", "new-1")]),
    )
    .await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_KEPT);
    (east, far)
}

/// How many bundles there are, and instances of `old` and of `new`.
async fn imports(east: &Cluster) -> Imports {
    Imports {
        bundles: east.peerings().bundles().await.unwrap().get().len(),
        old_instances: instance_ids(east, imported_target("old")).await.len(),
        new_instances: instance_ids(east, imported_target("new")).await.len(),
    }
}

#[tokio::test]
async fn old_imports_are_dropped_when_the_new_bundle_is_refused() {
    let identity = Identity::random();
    let (east, mut far) = reopened_with_new_token(&identity).await;
    let own_domain = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .to_string();
    far.expect_nack(
        BUNDLE_URL,
        "roots",
        identity.bundle_claiming(&own_domain, ""),
        "to claim",
    )
    .await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_DROPPED);
}

#[tokio::test]
async fn old_imports_are_dropped_when_no_bundle_arrives_in_ten_seconds() {
    let clock = Clock::stop();
    let (east, _far) = reopened_with_new_token(&Identity::random()).await;
    clock.advance(Duration::from_secs(9)).await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_KEPT);
    clock.advance(Duration::from_secs(2)).await;
    until(east.peerings().bundles().await.unwrap(), Vec::is_empty).await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_DROPPED);
}

#[tokio::test]
async fn old_imports_are_kept_when_the_same_cluster_returns() {
    let clock = Clock::stop();
    let identity = Identity::random();
    let (east, mut far) = reopened_with_new_token(&identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    clock.advance(Duration::from_secs(11)).await;
    far.round_trip().await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_KEPT);
}
