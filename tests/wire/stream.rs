//! Tests of the messages on an open peering stream: subscriptions, nonces, ACKs, NACKs and
//! heartbeats.

use std::time::Duration;

use meshpact::{PeeringState, model::Health};

use crate::raw::*;

#[tokio::test]
async fn only_subscribed_types_are_sent_and_they_share_one_nonce_counter() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let address = east.peering_addr().unwrap().to_string();
    let steps = [
        (&[ADDRESSES_URL][..], "server-addrs"),
        (&[BUNDLE_URL], "roots"),
        (&[SERVICE_LIST_URL, SERVICE_URL], "exported-service-list"),
    ];
    for (number, (urls, id)) in steps.into_iter().enumerate() {
        far.round_trip().await;
        assert_eq!(far.responses, []);
        far.subscribe(urls);
        let response = far.next_response().await;
        let payload = response.resource.clone().unwrap().value.to_vec();
        assert!(id != "server-addrs" || payload == encode_addresses(&[&address]));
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
async fn the_service_list_is_sent_on_a_subscription_to_services_and_not_to_the_list() {
    let (_east, mut far) = peered(Role::Acceptor).await;
    far.subscribe(&[SERVICE_LIST_URL, BUNDLE_URL]);
    assert_eq!(far.next_response().await.resource_url, BUNDLE_URL);
    far.round_trip().await;
    assert_eq!(far.responses, []);

    let (east, mut far) = peered(Role::Acceptor).await;
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL]);
    assert_eq!(far.next_response().await.resource_url, SERVICE_LIST_URL);
}

#[tokio::test]
async fn nonces_are_lower_case_hex_and_wait_for_no_ack() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        for number in 0..8 {
            export_to_far(&east, &format!("service-{number}")).await;
        }
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        for number in 1..=17 {
            assert_eq!(far.next_response().await.nonce, format!("{number:08x}"));
        }
    }
}

#[tokio::test]
async fn a_bad_request_ends_the_stream() {
    let requests = [
        subscription("type.googleapis.com/unknown"),
        pb::Request {
            response_nonce: "00000001".into(),
            ..subscription(SERVICE_LIST_URL)
        },
        pb::Request {
            error: Some(pb::Rejection::default()),
            ..subscription(SERVICE_LIST_URL)
        },
    ];
    for request in requests {
        for role in ROLES {
            let (east, mut far) = peered(role).await;
            far.send(Payload::Request(request.clone()));
            let code = far.final_status().await;
            assert!(
                role == Role::Dialer || code == Code::InvalidArgument,
                "{code:?}"
            );
            let error = wait_for_state(&east, PeeringState::Failing)
                .await
                .last_error
                .unwrap();
            assert!(error.contains("InvalidArgument"), "{error}");
        }
    }
}

#[tokio::test]
async fn a_dialer_drops_a_subscription_for_another_peering() {
    let (east, mut far) = peered(Role::Dialer).await;
    far.send(Payload::Request(pb::Request {
        peer_id: Acceptor::PEER_ID.into(),
        ..subscription(SERVICE_LIST_URL)
    }));
    far.round_trip().await;
    far.send(Payload::Request(pb::Request {
        peer_id: "other".into(),
        ..subscription(BUNDLE_URL)
    }));
    assert!(
        wait_for_state(&east, PeeringState::Failing)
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
        far.subscribe(&[BUNDLE_URL]);
        far.next_response().await;
        far.subscribe(&[BUNDLE_URL]);
        far.send(open_message("other", "other", "other"));
        far.send(Payload::Request(pb::Request {
            response_nonce: "never sent".into(),
            ..subscription(BUNDLE_URL)
        }));
        // An empty message, and then a message with only the unknown field 9.
        far.outgoing().send(&[]);
        far.outgoing().send(&[9 << 3 | 2, 0]);
        far.round_trip().await;
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        assert_eq!(far.next_response().await.resource_url, SERVICE_LIST_URL);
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
        // The response starts with every fault. Each row has the gRPC code and the field that the
        // next NACK must name, and the fix that uncovers the following fault.
        type Fix = fn(&mut pb::Response);
        let faults: [(i32, &str, Fix); 6] = [
            (3, "ResourceURL", |response| {
                response.resource_url = SERVICE_URL.into()
            }),
            (3, "Nonce", |response| response.nonce = "1".into()),
            (3, "operation", |response| response.operation = 1),
            (3, "Resource:", |response| {
                response.resource = upsert(SERVICE_LIST_URL, "", vec![10, 9]).resource
            }),
            (13, "Resource.type_url", |response| {
                response.resource = upsert(SERVICE_URL, "", vec![10, 9]).resource
            }),
            (13, "Nodes[0]", |response| {
                response.resource = upsert(SERVICE_URL, "", Vec::new()).resource
            }),
        ];
        for (code, field, fix) in faults {
            let error = far.send_response(response.clone()).await.unwrap();
            assert!(
                error.code == code && error.message.starts_with(field),
                "{field}: {error:?}"
            );
            fix(&mut response);
        }
        assert_eq!(far.send_response(response).await, None);
    }
}

#[tokio::test]
async fn a_nack_is_reported_and_not_answered_with_a_resend() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let web = east
        .catalog()
        .register(local_instance("web", 80))
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    let snapshot = [
        far.next_response().await,
        far.next_response().await,
        far.next_response().await,
    ];
    let response_nonce = snapshot
        .into_iter()
        .find(|response| response.resource_id == "web")
        .unwrap()
        .nonce;
    let error = Some(pb::Rejection {
        code: 13,
        message: "disk full".into(),
    });
    far.send(Payload::Request(pb::Request {
        response_nonce,
        error,
        ..subscription(SERVICE_URL)
    }));
    assert!(
        wait_for_peering(&east, |peering| !peering.problems.is_empty())
            .await
            .problems["web"]
            .contains("disk full")
    );

    east.catalog()
        .set_health(&web, Health::Warning)
        .await
        .unwrap();
    assert_eq!(
        far.next_resource::<pb::ExportedService>("web")
            .await
            .instances[0]
            .checks
            .len(),
        1
    );
    wait_for_peering(&east, |peering| {
        peering.problems.is_empty() && peering.state == PeeringState::Active
    })
    .await;
}

#[tokio::test]
async fn a_half_close_without_terminated_is_an_error_and_keeps_the_imports() {
    let (east, mut far) = peered(Role::Acceptor).await;
    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "web-1")]),
    )
    .await;
    far.half_close();
    assert_eq!(far.final_status().await, Code::Unknown);
    wait_for_state(&east, PeeringState::Failing).await;
    assert_eq!(instance_ids(&east, imported_target("web")).await, ["web-1"]);
}

#[tokio::test]
async fn heartbeats_go_out_every_15_seconds() {
    let clock = Clock::pause();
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
    let clock = Clock::pause();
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
        let code = far.final_status().await;
        assert!(role == Role::Dialer || code == Code::Unknown, "{code:?}");
        assert!(
            wait_for_state(&east, PeeringState::Failing)
                .await
                .last_error
                .unwrap()
                .contains("heartbeat")
        );
    }
}
