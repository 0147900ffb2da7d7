//! Subscriptions, nonces, replies and heartbeats.

use std::time::Duration;

use meshpact::{PeeringState, model::Health};

use crate::raw::*;

#[tokio::test]
async fn only_subscribed_types_are_sent_under_one_counter() {
    let (east, mut far) = peered(Role::Accepts).await;
    let address = east.peering_addr().unwrap().to_string();
    let steps = [
        (&[ADDRESSES][..], "server-addrs"),
        (&[BUNDLE], "roots"),
        (&[LIST, SERVICE], "exported-service-list"),
    ];
    for (number, (urls, id)) in steps.into_iter().enumerate() {
        far.round_trip().await;
        assert_eq!(far.responses, []);
        far.subscribe(urls);
        let response = far.response().await;
        let payload = response.resource.clone().unwrap().value.to_vec();
        assert!(id != "server-addrs" || payload == addresses(&[&address]));
        let nonce = format!("0000000{}", number + 1);
        assert_eq!(
            response,
            pb::Response {
                nonce,
                ..upsert(urls[0], id, payload)
            }
        );
    }
}

#[tokio::test]
async fn it_is_the_subscription_to_services_that_starts_the_list() {
    let (_east, mut far) = peered(Role::Accepts).await;
    far.subscribe(&[LIST, BUNDLE]);
    assert_eq!(far.response().await.resource_url, BUNDLE);
    far.round_trip().await;
    assert_eq!(far.responses, []);

    let (east, mut far) = peered(Role::Accepts).await;
    export(&east, "web").await;
    far.subscribe(&[SERVICE]);
    assert_eq!(far.response().await.resource_url, LIST);
}

#[tokio::test]
async fn nonces_are_lower_case_hex_and_wait_for_no_ack() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        for number in 0..8 {
            export(&east, &format!("service-{number}")).await;
        }
        far.subscribe(&[SERVICE, LIST]);
        for number in 1..=17 {
            assert_eq!(far.response().await.nonce, format!("{number:08x}"));
        }
    }
}

#[tokio::test]
async fn a_bad_request_ends_the_stream() {
    let requests = [
        subscription("type.googleapis.com/unknown"),
        pb::Request {
            response_nonce: "00000001".into(),
            ..subscription(LIST)
        },
        pb::Request {
            error: Some(pb::Rejection::default()),
            ..subscription(LIST)
        },
    ];
    for request in requests {
        for role in ROLES {
            let (east, mut far) = peered(role).await;
            far.send(Payload::Request(request.clone()));
            let code = far.ending().await;
            assert!(
                role == Role::Dials || code == Code::InvalidArgument,
                "{code:?}"
            );
            let error = reaches(&east, PeeringState::Failing)
                .await
                .last_error
                .unwrap();
            assert!(error.contains("InvalidArgument"), "{error}");
        }
    }
}

#[tokio::test]
async fn a_dialer_drops_a_subscription_for_another_peering() {
    let (east, mut far) = peered(Role::Dials).await;
    far.send(Payload::Request(pb::Request {
        peer_id: Acceptor::PEER_ID.into(),
        ..subscription(LIST)
    }));
    far.round_trip().await;
    far.send(Payload::Request(pb::Request {
        peer_id: "other".into(),
        ..subscription(BUNDLE)
    }));
    assert!(
        reaches(&east, PeeringState::Failing)
            .await
            .last_error
            .unwrap()
            .contains("PeerID")
    );
}

#[tokio::test]
async fn repeats_and_unknown_messages_are_ignored() {
    for role in ROLES {
        let (_east, mut far) = peered(role).await;
        far.subscribe(&[BUNDLE]);
        far.response().await;
        far.subscribe(&[BUNDLE]);
        far.send(open("other", "other", "other"));
        far.send(Payload::Request(pb::Request {
            response_nonce: "never sent".into(),
            ..subscription(BUNDLE)
        }));
        far.outgoing().send(&[]);
        far.outgoing().send(&[9 << 3 | 2, 0]);
        far.round_trip().await;
        far.subscribe(&[SERVICE, LIST]);
        assert_eq!(far.response().await.resource_url, LIST);
    }
}

#[tokio::test]
async fn the_faults_of_a_response_are_checked_in_order() {
    for role in ROLES {
        let (_east, mut far) = peered(role).await;
        let mut response = pb::Response {
            resource_id: "web".into(),
            operation: 2,
            ..Default::default()
        };
        type Mend = fn(&mut pb::Response);
        let faults: [(i32, &str, Mend); 6] = [
            (3, "ResourceURL", |it| it.resource_url = SERVICE.into()),
            (3, "Nonce", |it| it.nonce = "1".into()),
            (3, "operation", |it| it.operation = 1),
            (3, "Resource:", |it| {
                it.resource = upsert(LIST, "", vec![10, 9]).resource
            }),
            (13, "Resource.type_url", |it| {
                it.resource = upsert(SERVICE, "", vec![10, 9]).resource
            }),
            (13, "Nodes[0]", |it| {
                it.resource = upsert(SERVICE, "", Vec::new()).resource
            }),
        ];
        for (code, field, mend) in faults {
            let error = far.offer(response.clone()).await.unwrap();
            assert!(
                error.code == code && error.message.starts_with(field),
                "{field}: {error:?}"
            );
            mend(&mut response);
        }
        assert_eq!(far.offer(response).await, None);
    }
}

#[tokio::test]
async fn a_nack_is_reported_and_not_answered_with_a_resend() {
    let (east, mut far) = peered(Role::Accepts).await;
    let web = east.catalog().register(local("web", 80)).await.unwrap();
    export(&east, "web").await;
    far.subscribe(&[SERVICE, LIST]);
    let snapshot = [
        far.response().await,
        far.response().await,
        far.response().await,
    ];
    let response_nonce = snapshot
        .into_iter()
        .find(|it| it.resource_id == "web")
        .unwrap()
        .nonce;
    let error = Some(pb::Rejection {
        code: 13,
        message: "disk full".into(),
    });
    far.send(Payload::Request(pb::Request {
        response_nonce,
        error,
        ..subscription(SERVICE)
    }));
    assert!(
        status(&east, |it| !it.problems.is_empty()).await.problems["web"].contains("disk full")
    );

    east.catalog()
        .set_health(&web, Health::Warning)
        .await
        .unwrap();
    assert_eq!(
        far.resource::<pb::ExportedService>("web").await.instances[0]
            .checks
            .len(),
        1
    );
    status(&east, |it| {
        it.problems.is_empty() && it.state == PeeringState::Active
    })
    .await;
}

#[tokio::test]
async fn a_half_close_without_terminated_is_an_error_and_keeps_the_imports() {
    let (east, mut far) = peered(Role::Accepts).await;
    far.accepts(SERVICE, "web", service([entry("web", "web-1")]))
        .await;
    far.half_close();
    assert_eq!(far.ending().await, Code::Unknown);
    reaches(&east, PeeringState::Failing).await;
    assert_eq!(ids(&east, imported("web")).await, ["web-1"]);
}

#[tokio::test]
async fn heartbeats_go_out_every_15_seconds() {
    let clock = Clock::stop();
    for role in ROLES {
        let (_east, mut far) = peered(role).await;
        for sent in 0..12 {
            clock.advance(Duration::from_millis(14_990)).await;
            far.send(HEARTBEAT);
            far.round_trip().await;
            assert_eq!(far.heartbeats, sent);
            clock.advance(Duration::from_millis(12)).await;
            far.round_trip().await;
            assert_eq!(far.heartbeats, sent + 1);
        }
    }
}

#[tokio::test]
async fn two_minutes_without_a_heartbeat_end_a_busy_stream() {
    let clock = Clock::stop();
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        clock.advance(Duration::from_secs(20)).await;
        far.send(HEARTBEAT);
        far.round_trip().await;
        for _ in 0..17 {
            clock.advance(Duration::from_secs(7)).await;
            far.round_trip().await;
        }
        clock.advance(Duration::from_millis(1002)).await;
        let code = far.ending().await;
        assert!(role == Role::Dials || code == Code::Unknown, "{code:?}");
        assert!(
            reaches(&east, PeeringState::Failing)
                .await
                .last_error
                .unwrap()
                .contains("heartbeat")
        );
    }
}
