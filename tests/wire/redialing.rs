//! When and where a dialer tries again.

use std::time::Duration;

use meshpact::{Cluster, PeeringState};
use serde_json::json;

use crate::raw::*;

async fn dialing() -> (Cluster, Acceptor) {
    let (east, mut acceptor) = (cluster().await, Acceptor::start(&Identity::random()).await);
    acceptor.establish(&east, "far", &acceptor.token()).await;
    (east, acceptor)
}

/// Ends the stream, and returns once the cluster has begun to wait.
async fn fail(east: &Cluster, mut far: Call, code: Code) {
    let mark = uuid::Uuid::new_v4().to_string();
    far.finish(code, &mark);
    status(east, |it| {
        it.last_error
            .as_ref()
            .is_some_and(|error| error.contains(&mark))
    })
    .await;
}

/// Jitter takes up to a quarter off a wait.
async fn redials_after(clock: &Clock, acceptor: &mut Acceptor, millis: u64) -> Call {
    let (before, early) = (acceptor.connections(), millis * 3 / 4 - 1);
    clock.advance(Duration::from_millis(early)).await;
    assert_eq!(acceptor.connections(), before, "back before {early} ms");
    clock
        .advance(Duration::from_millis(millis - early + 2))
        .await;
    acceptor.stream().await
}

#[tokio::test]
async fn the_wait_depends_on_how_the_stream_ended() {
    let clock = Clock::stop();
    for (code, waits) in [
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
        let (east, mut acceptor) = dialing().await;
        let mut far = acceptor.stream().await;
        for wait in waits {
            fail(&east, far, code).await;
            far = redials_after(&clock, &mut acceptor, *wait).await;
        }
    }
}

#[tokio::test]
async fn a_stream_that_lasted_resets_the_wait_and_its_imports_outlive_it() {
    let (clock, (east, mut acceptor)) = (Clock::stop(), dialing().await);
    let mut far = acceptor.stream().await;
    for wait in [250, 500, 1000] {
        far.round_trip().await;
        fail(&east, far, Code::Unavailable).await;
        far = redials_after(&clock, &mut acceptor, wait).await;
    }
    far.accepts(SERVICE, "web", service([entry("web", "1")]))
        .await;
    clock.advance(Duration::from_secs(11)).await;
    far.cut();
    reaches(&east, PeeringState::Failing).await;
    redials_after(&clock, &mut acceptor, 250).await;
    assert_eq!(ids(&east, imported("web")).await, ["1"]);
}

#[tokio::test]
async fn announced_addresses_replace_the_tokens_and_take_turns() {
    let (clock, (east, mut original)) = (Clock::stop(), dialing().await);
    let mut servers = [
        Acceptor::start(&original.identity).await,
        Acceptor::start(&original.identity).await,
    ];
    let mut far = original.stream().await;
    far.accepts(
        ADDRESSES,
        "",
        addresses(&[&servers[0].address, &servers[1].address]),
    )
    .await;
    for turn in [1, 0, 1, 0] {
        fail(&east, far, Code::FailedPrecondition).await;
        far = redials_after(&clock, &mut servers[turn], 8).await;
    }
    assert_eq!(original.connections(), 2);
}

#[tokio::test]
async fn manual_addresses_are_the_only_ones_dialed() {
    let (clock, east, identity) = (Clock::stop(), cluster().await, Identity::random());
    let (mut manual, announced) = (
        Acceptor::start(&identity).await,
        Acceptor::start(&identity).await,
    );
    let mut token = announced.token();
    token["ManualServerAddresses"] = json!([manual.address]);
    manual.establish(&east, "far", &token).await;
    let mut far = manual.stream().await;
    for sent in [addresses(&[&announced.address]), Vec::new()] {
        far.accepts(ADDRESSES, "", sent).await;
        fail(&east, far, Code::FailedPrecondition).await;
        far = redials_after(&clock, &mut manual, 8).await;
    }
    assert_eq!(announced.connections(), 0);
}

#[tokio::test]
async fn the_latest_bundle_replaces_the_tokens_roots() {
    let (clock, (east, mut old)) = (Clock::stop(), dialing().await);
    let mut new = Acceptor::start(&Identity::new(&old.identity.domain)).await;
    let mut far = old.stream().await;
    far.accepts(BUNDLE, "roots", new.identity.bundle()).await;
    far.accepts(ADDRESSES, "", addresses(&[&new.address, &old.address]))
        .await;
    fail(&east, far, Code::FailedPrecondition).await;
    clock.advance(Duration::from_millis(10)).await;
    status(&east, |it| {
        it.last_error
            .as_ref()
            .is_some_and(|error| error.contains(&old.address))
    })
    .await;
    // The wait grows with each round of the addresses, and this is the first.
    redials_after(&clock, &mut new, 250)
        .await
        .round_trip()
        .await;
}

#[tokio::test]
async fn establishing_again_keeps_the_stream_and_the_next_one_has_the_new_secret() {
    let (_clock, (east, mut acceptor)) = (Clock::stop(), dialing().await);
    let mut far = acceptor.stream().await;
    let id = status(&east, |_| true).await.id;
    let mut token = acceptor.token();
    token["Remote"] = json!({"Datacenter": "renamed"});
    establish_in_background(&east, "far", parse_token(&token).unwrap());
    acceptor.grant_secret("newer").await;
    assert_eq!(
        status(&east, |it| it.remote_datacenter == "renamed")
            .await
            .id,
        id
    );
    far.round_trip().await;

    fail(&east, far, Code::PermissionDenied).await;
    let first = acceptor.call("StreamResources").await.next().await;
    assert_eq!(first, Ok(open(Acceptor::PEER_ID, "newer", "east")));
}
