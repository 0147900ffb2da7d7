//! Tests of what happens to a peer's roots and imported services when a stream is opened with a new
//! token, whose holder may or may not be the same cluster as before.

use std::time::Duration;

use meshpact::Cluster;

use crate::raw::*;

/// Counts of what the cluster has imported from `far`.
#[derive(Debug, PartialEq)]
struct Imports {
    bundles: usize,
    /// Instances of the service `old`, which was sent under the first token.
    old_instances: usize,
    /// Instances of the service `new`, which was sent under the second token.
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

/// Opens a stream that sends the roots of `identity` and the service `old`. Then opens a second
/// stream with a new token, which sends the service `new` but no roots yet.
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

/// Counts the cluster's trust bundles and its imported instances.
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
    let clock = Clock::pause();
    let (east, _far) = reopened_with_new_token(&Identity::random()).await;
    clock.advance(Duration::from_secs(9)).await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_KEPT);
    clock.advance(Duration::from_secs(2)).await;
    until(east.peerings().bundles().await.unwrap(), Vec::is_empty).await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_DROPPED);
}

#[tokio::test]
async fn old_imports_are_kept_when_the_same_cluster_returns() {
    let clock = Clock::pause();
    let identity = Identity::random();
    let (east, mut far) = reopened_with_new_token(&identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    clock.advance(Duration::from_secs(11)).await;
    far.round_trip().await;
    assert_eq!(imports(&east).await, OLD_IMPORTS_KEPT);
}
