//! Tests of when the cluster, as the dialer, reconnects after a stream ends, and to which address.

use std::time::Duration;

use meshpact::{Cluster, PeeringState};
use serde_json::json;

use crate::raw::*;

async fn dialing_cluster() -> (Cluster, Acceptor) {
    let east = cluster().await;
    let mut acceptor = Acceptor::start(&Identity::random()).await;
    acceptor.establish(&east, "far", &acceptor.token()).await;
    (east, acceptor)
}

/// Ends the stream with `code`, and waits until the cluster has recorded the error and started its
/// backoff.
async fn fail_stream(east: &Cluster, mut far: Call, code: Code) {
    let marker = uuid::Uuid::new_v4().to_string();
    far.finish(code, &marker);
    wait_for_peering(east, |peering| {
        peering
            .last_error
            .as_ref()
            .is_some_and(|error| error.contains(&marker))
    })
    .await;
}

/// Asserts that the cluster redials after a backoff of `millis`, and returns the new stream. Jitter
/// may shorten the backoff by up to a quarter.
async fn expect_redial_after(clock: &Clock, acceptor: &mut Acceptor, millis: u64) -> Call {
    let before = acceptor.connections();
    let early = millis * 3 / 4 - 1;
    clock.advance(Duration::from_millis(early)).await;
    assert_eq!(acceptor.connections(), before, "redialed before {early} ms");
    clock
        .advance(Duration::from_millis(millis - early + 2))
        .await;
    acceptor.accept_stream().await
}

#[tokio::test]
async fn the_backoff_depends_on_how_the_stream_ended() {
    let clock = Clock::pause();
    for (code, backoffs) in [
        (
            Code::FailedPrecondition,
            &[
                8, 8, 8, 8, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 8192,
            ][..],
        ),
        (Code::ResourceExhausted, &[8192, 8192]),
        (
            Code::PermissionDenied,
            &[2000, 4000, 8000, 16_000, 32_000, 64_000, 64_000],
        ),
        (Code::Aborted, &[2000, 4000]),
        (
            Code::Unavailable,
            &[250, 500, 1000, 2000, 4000, 8000, 8192, 8192],
        ),
    ] {
        let (east, mut acceptor) = dialing_cluster().await;
        let mut far = acceptor.accept_stream().await;
        for backoff in backoffs {
            fail_stream(&east, far, code).await;
            far = expect_redial_after(&clock, &mut acceptor, *backoff).await;
        }
    }
}

#[tokio::test]
async fn a_long_lived_stream_resets_the_backoff_and_its_imports_outlive_it() {
    let clock = Clock::pause();
    let (east, mut acceptor) = dialing_cluster().await;
    let mut far = acceptor.accept_stream().await;
    for backoff in [250, 500, 1000] {
        far.round_trip().await;
        fail_stream(&east, far, Code::Unavailable).await;
        far = expect_redial_after(&clock, &mut acceptor, backoff).await;
    }
    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "1")]),
    )
    .await;
    clock.advance(Duration::from_secs(11)).await;
    far.drop_connection();
    wait_for_state(&east, PeeringState::Failing).await;
    expect_redial_after(&clock, &mut acceptor, 250).await;
    assert_eq!(instance_ids(&east, imported_target("web")).await, ["1"]);
}

#[tokio::test]
async fn announced_addresses_replace_those_in_the_token_and_are_dialed_in_turn() {
    let clock = Clock::pause();
    let (east, mut original) = dialing_cluster().await;
    let mut servers = [
        Acceptor::start(&original.identity).await,
        Acceptor::start(&original.identity).await,
    ];
    let mut far = original.accept_stream().await;
    far.expect_ack(
        ADDRESSES_URL,
        "",
        encode_addresses(&[&servers[0].address, &servers[1].address]),
    )
    .await;
    for turn in [1, 0, 1, 0] {
        fail_stream(&east, far, Code::FailedPrecondition).await;
        far = expect_redial_after(&clock, &mut servers[turn], 8).await;
    }
    assert_eq!(original.connections(), 2);
}

#[tokio::test]
async fn manual_addresses_are_the_only_ones_dialed() {
    let clock = Clock::pause();
    let east = cluster().await;
    let identity = Identity::random();
    let mut manual = Acceptor::start(&identity).await;
    let announced = Acceptor::start(&identity).await;
    let mut token = announced.token();
    token["ManualServerAddresses"] = json!([manual.address]);
    manual.establish(&east, "far", &token).await;
    let mut far = manual.accept_stream().await;
    for sent in [encode_addresses(&[&announced.address]), Vec::new()] {
        far.expect_ack(ADDRESSES_URL, "", sent).await;
        fail_stream(&east, far, Code::FailedPrecondition).await;
        far = expect_redial_after(&clock, &mut manual, 8).await;
    }
    assert_eq!(announced.connections(), 0);
}

#[tokio::test]
async fn the_latest_bundle_replaces_the_tokens_roots() {
    let clock = Clock::pause();
    let (east, mut old) = dialing_cluster().await;
    let mut new = Acceptor::start(&Identity::new(&old.identity.domain)).await;
    let mut far = old.accept_stream().await;
    far.expect_ack(BUNDLE_URL, "roots", new.identity.bundle())
        .await;
    far.expect_ack(
        ADDRESSES_URL,
        "",
        encode_addresses(&[&new.address, &old.address]),
    )
    .await;
    fail_stream(&east, far, Code::FailedPrecondition).await;
    clock.advance(Duration::from_millis(10)).await;
    wait_for_peering(&east, |peering| {
        peering
            .last_error
            .as_ref()
            .is_some_and(|error| error.contains(&old.address))
    })
    .await;
    // The backoff grows with each pass over the addresses, and this is the first pass.
    expect_redial_after(&clock, &mut new, 250)
        .await
        .round_trip()
        .await;
}

#[tokio::test]
async fn establishing_again_keeps_the_stream_and_the_next_one_has_the_new_secret() {
    let _clock = Clock::pause();
    let (east, mut acceptor) = dialing_cluster().await;
    let mut far = acceptor.accept_stream().await;
    let id = wait_for_peering(&east, |_| true).await.id;
    let mut token = acceptor.token();
    token["Remote"] = json!({"Datacenter": "renamed"});
    establish_in_background(&east, "far", parse_token(&token).unwrap());
    acceptor.grant_secret("newer").await;
    assert_eq!(
        wait_for_peering(&east, |peering| peering.remote_datacenter == "renamed")
            .await
            .id,
        id
    );
    far.round_trip().await;

    fail_stream(&east, far, Code::PermissionDenied).await;
    let first = acceptor.call("StreamResources").await.next().await;
    assert_eq!(first, Ok(open_message(Acceptor::PEER_ID, "newer", "east")));
}
