//! Tests of peering when either side is a cluster of several servers. Such a cluster sends the
//! `meshpact-pulse` header to promise a heartbeat every second, so that the loss of a server is
//! noticed quickly.

use std::time::Duration;

use meshpact::{PeeringState, parts::MemoryStore};

use crate::{raw::*, support::SharedStore};

#[tokio::test]
async fn a_follower_turns_a_stream_away_and_names_the_leader() {
    let store = MemoryStore::new();
    let leader = builder()
        .store(SharedStore::new(&store))
        .start()
        .await
        .unwrap();
    let follower = builder()
        .store(SharedStore::new(&store))
        .start()
        .await
        .unwrap();
    let mut dialer = Dialer::with_new_token(&follower, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();

    let mut call = dialer
        .start_stream(open_message(&dialer.peer_id, &secret, "far-dc"))
        .await;
    assert_eq!(call.final_status().await, Code::FailedPrecondition);
    let details = pb::StatusDetails::decode(call.status.unwrap().details())
        .unwrap()
        .details;
    assert!(details[0].type_url.ends_with("peerstream.LeaderAddress"));
    dialer.address = pb::LeaderAddress::decode(details[0].value.clone())
        .unwrap()
        .address
        .parse()
        .unwrap();
    assert_eq!(Some(dialer.address), leader.peering_addr());
    dialer.open(&secret).await.unwrap();
}

#[tokio::test]
async fn only_a_peer_that_sent_the_pulse_header_is_dropped_after_five_silent_seconds() {
    let clock = Clock::pause();
    for promised in [false, true] {
        let east = cluster().await;
        let mut dialer = Dialer::with_new_token(&east, "far").await;
        dialer.headers.extend(promised.then(|| {
            (
                "meshpact-pulse".parse::<http::HeaderName>().unwrap(),
                1.into(),
            )
        }));
        let mut far = dialer
            .open(&dialer.exchange_secret().await.unwrap())
            .await
            .unwrap();
        for _ in 0..3 {
            clock.advance(Duration::from_secs(4)).await;
            far.round_trip().await;
        }
        clock.advance(Duration::from_secs(6)).await;
        if promised {
            assert!(
                wait_for_state(&east, PeeringState::Failing)
                    .await
                    .last_error
                    .unwrap()
                    .contains("silent")
            );
        } else {
            far.round_trip().await;
        }
    }
}
