//! What becomes of a peer's roots and imports when someone opens a stream with a new token.

use std::time::Duration;

use meshpact::Cluster;

use crate::raw::*;

/// `first` has sent its roots and the service `old`. Then a new holder has sent the service `new`.
async fn handed_over(first: &Identity) -> (Cluster, Call) {
    let east = cluster().await;
    let mut far = peer_with(&east, "far", Role::Accepts, first).await;
    far.accepts(BUNDLE, "roots", first.bundle()).await;
    far.accepts(SERVICE, "old", service([entry("old", "old-1")]))
        .await;
    let mut far = peer_with(&east, "far", Role::Accepts, first).await;
    far.accepts(SERVICE, "new", service([entry("new", "new-1")]))
        .await;
    assert_eq!(held(&east).await, (1, 1, 1));
    (east, far)
}

/// How many bundles there are, and instances of `old` and of `new`.
async fn held(east: &Cluster) -> (usize, usize, usize) {
    let bundles = east.peerings().bundles().await.unwrap().get().len();
    (
        bundles,
        ids(east, imported("old")).await.len(),
        ids(east, imported("new")).await.len(),
    )
}

#[tokio::test]
async fn they_go_when_the_new_bundle_is_refused() {
    let first = Identity::random();
    let (east, mut far) = handed_over(&first).await;
    let ours = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .to_string();
    far.refuses(
        BUNDLE,
        "roots",
        first.bundle_claiming(&ours, ""),
        "to claim",
    )
    .await;
    assert_eq!(held(&east).await, (0, 0, 1));
}

#[tokio::test]
async fn they_go_when_no_bundle_comes_in_ten_seconds() {
    let clock = Clock::stop();
    let (east, _far) = handed_over(&Identity::random()).await;
    clock.advance(Duration::from_secs(9)).await;
    assert_eq!(held(&east).await, (1, 1, 1));
    clock.advance(Duration::from_secs(2)).await;
    until(east.peerings().bundles().await.unwrap(), Vec::is_empty).await;
    assert_eq!(held(&east).await, (0, 0, 1));
}

#[tokio::test]
async fn they_stay_when_the_same_cluster_returns() {
    let (clock, first) = (Clock::stop(), Identity::random());
    let (east, mut far) = handed_over(&first).await;
    far.accepts(BUNDLE, "roots", first.bundle()).await;
    clock.advance(Duration::from_secs(11)).await;
    far.round_trip().await;
    assert_eq!(held(&east).await, (1, 1, 1));
}
