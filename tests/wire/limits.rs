//! Tests of the peering stream's size and time limits, and of peers that stop reading.

use std::time::Duration;

use meshpact::{Cluster, Limits, PeeringState, Target};
use tokio::io::AsyncReadExt;

use crate::raw::*;

const MIB: usize = 1 << 20;

/// Pads the protobuf `message` to exactly `size` bytes, with a field that no version of the
/// protocol defines.
fn padded(mut message: Vec<u8>, size: usize) -> Vec<u8> {
    let room = size - message.len() - 1;
    let padding = vec![0; room - prost::length_delimiter_len(room)];
    prost::encoding::bytes::encode(15, &padding, &mut message);
    assert_eq!(message.len(), size);
    message
}

/// Registers `ports` instances of the service `name`, each with a 100 kB tag, and exports the
/// service to `far`.
async fn export_bulk(east: &Cluster, name: &str, ports: u16) {
    for port in 1..=ports {
        east.catalog()
            .register(local_instance(name, port).with_tag(&"x".repeat(100_000)))
            .await
            .unwrap();
    }
    export_to_far(east, name).await;
}

#[tokio::test]
async fn a_message_may_have_50_mib_and_no_more() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        let message = encode_message(Payload::Response(upsert(
            SERVICE_URL,
            "web",
            encode_service([wire_instance("web", "1")]),
        )));
        far.outgoing().send(&padded(message, 50 * MIB));
        assert_eq!(far.next_request().await.error, None);
        far.outgoing().send_length_prefix(50 * MIB + 1);
        let code = far.final_status().await;
        assert!(
            role == Role::Dialer || code == Code::ResourceExhausted,
            "{code:?}"
        );
        wait_for_state(&east, PeeringState::Failing).await;
        assert_eq!(instance_ids(&east, imported_target("web")).await, ["1"]);
    }
}

#[tokio::test]
async fn a_first_message_may_have_64_kib_and_no_more() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    for method in ["ExchangeSecret", "StreamResources"] {
        let mut call = dialer
            .call(method, |outgoing| outgoing.send_length_prefix(65_537))
            .await;
        assert_eq!(call.final_status().await, Code::ResourceExhausted);
    }
    let first = padded(
        encode_message(open_message(
            &dialer.peer_id,
            &dialer.exchange_secret().await.unwrap(),
            "",
        )),
        65_536,
    );
    let mut far = dialer
        .call("StreamResources", |outgoing| outgoing.send(&first))
        .await;
    let expected = pb::Request {
        accepts_patches: true,
        supports_tunnels: true,
        ..subscription(SERVICE_URL)
    };
    assert_eq!(far.next_request().await, expected);
}

#[tokio::test]
async fn a_connection_that_opens_no_stream_is_closed_after_ten_seconds() {
    let clock = Clock::pause();
    let east = cluster().await;
    let mut idle = Dialer::with_new_token(&east, "far").await.handshake().await;
    idle.read_u8().await.unwrap();
    clock.advance(Duration::from_millis(10_002)).await;
    let closed = with_timeout(idle.read_to_end(&mut Vec::new())).await;
    assert!(
        closed.is_ok()
            || closed.is_err_and(|error| error.kind() == std::io::ErrorKind::UnexpectedEof)
    );
}

#[tokio::test]
async fn each_peer_has_its_own_import_size_budget() {
    let mut limits = Limits::default();
    limits.max_import_bytes = 100_000;
    let east = builder().limits(limits).start().await.unwrap();
    let mut far = peer_with(&east, "far", Role::Acceptor, &Identity::random()).await;
    let mut other = peer_with(&east, "other", Role::Acceptor, &Identity::random()).await;
    let bulky = |name, id| padded(encode_service([wire_instance(name, id)]), 60_000);
    far.expect_ack(SERVICE_URL, "web", bulky("web", "1")).await;
    far.expect_ack(SERVICE_URL, "web", bulky("web", "2")).await;
    far.expect_nack(SERVICE_URL, "api", bulky("api", "1"), "size limit")
        .await;
    assert!(instance_ids(&east, imported_target("api")).await.is_empty());
    other
        .expect_ack(SERVICE_URL, "api", bulky("api", "1"))
        .await;
    assert_eq!(
        instance_ids(&east, Target::peer("other", "api")).await,
        ["1"]
    );

    far.expect_ack(SERVICE_LIST_URL, "", encode_service_list(&["api"]))
        .await;
    far.expect_ack(SERVICE_URL, "api", bulky("api", "1")).await;
}

#[tokio::test]
async fn a_service_over_8_mib_is_reported_instead_of_sent() {
    let east = cluster().await;
    export_bulk(&east, "huge", 85).await;
    let mut far = peer_with(&east, "far", Role::Acceptor, &Identity::random()).await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert!(
        wait_for_peering(&east, |peering| !peering.problems.is_empty())
            .await
            .problems["huge"]
            .contains("8 MiB")
    );
    for port in 1..=2 {
        east.catalog()
            .deregister(&local_instance("huge", port).key())
            .await
            .unwrap();
    }
    assert_eq!(
        far.next_resource::<pb::ExportedService>("huge")
            .await
            .instances
            .len(),
        83
    );
    wait_for_peering(&east, |peering| peering.problems.is_empty()).await;
}

#[tokio::test]
async fn reading_goes_on_while_writes_are_blocked() {
    for role in ROLES {
        let east = cluster().await;
        for number in 0..8 {
            export_bulk(&east, &format!("bulk-{number}"), 10).await;
        }
        let mut far = peer_with(&east, "far", role, &Identity::random()).await;
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        wait_for_peering(&east, |peering| peering.last_send.is_some()).await;
        for number in 1..=100 {
            let name = format!("web-{number}");
            far.send(Payload::Response(upsert(
                SERVICE_URL,
                &name,
                encode_service([wire_instance(&name, "1")]),
            )));
            until(
                east.catalog().imported_services("far").await.unwrap(),
                |services| services.len() == number,
            )
            .await;
        }
        for _ in 0..100 {
            assert_eq!(far.next_request().await.error, None);
        }
        assert!(
            // The snapshot is 17 messages: the service list, and 8 services with a proxy each.
            far.responses.len() < 17,
            "the whole snapshot got through, so no write was blocked"
        );
        for _ in 0..17 {
            far.next_response().await;
        }
    }
}

#[tokio::test]
async fn a_peer_that_never_reads_its_replies_is_dropped() {
    let (east, far) = peered(Role::Acceptor).await;
    for _ in 0..48 {
        far.send(Payload::Response(pb::Response {
            nonce: "n".repeat(MIB),
            ..upsert(SERVICE_LIST_URL, "", Vec::new())
        }));
    }
    assert!(
        wait_for_state(&east, PeeringState::Failing)
            .await
            .last_error
            .unwrap()
            .contains("does not read")
    );
}
