//! Tests of how a peer is admitted: peering tokens, TLS, the three secrets (the establishment
//! secret, and the pending and active stream secrets), and the gRPC status of each refusal.

use meshpact::{ErrorKind, PeeringState};
use serde_json::json;

use crate::raw::*;

const UNKNOWN_UUID: &str = "99999999-9999-4999-8999-999999999999";

#[tokio::test]
async fn the_port_serves_the_tokens_name_over_tls_1_2_and_selects_h2() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let domain = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .clone();
    assert_eq!(
        dialer.token["ServerName"],
        format!("server.east.peering.{domain}")
    );
    assert_eq!(
        dialer.handshake().await.get_ref().1.alpn_protocol(),
        Some(&b"h2"[..])
    );
    assert_eq!(
        dialer.call("Other", |_| {}).await.final_status().await,
        Code::Unimplemented
    );
}

#[tokio::test]
async fn an_acceptor_with_another_root_or_name_is_never_shown_the_secret() {
    let east = cluster().await;
    let identity = Identity::random();
    let acceptor = Acceptor::start(&identity).await;
    let other_root = json!([Identity::new(&identity.domain).root]);
    for (key, value) in [
        ("CA", other_root),
        (
            "ServerName",
            json!(format!("server.other.peering.{}", identity.domain)),
        ),
    ] {
        let mut token = acceptor.token();
        token[key] = value;
        let error = with_timeout(
            east.peerings()
                .establish("far", &parse_token(&token).unwrap()),
        )
        .await
        .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Untrusted, "{error}");
    }
}

#[tokio::test]
async fn an_establishment_secret_works_once_even_in_a_race() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let outcomes = futures_util::future::join_all((0..8).map(|_| dialer.exchange_secret())).await;
    let (won, lost): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!(lost, vec![Err(Code::PermissionDenied); 7]);
    assert!(uuid::Uuid::try_parse(won[0].as_ref().unwrap()).is_ok());
    wait_for_state(&east, PeeringState::Pending).await;
}

#[tokio::test]
async fn a_refused_exchange_does_not_use_up_the_establishment_secret() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let id = dialer.peer_id.as_str();
    let secret = dialer.establishment_secret.as_str();
    assert_eq!(
        dialer.exchange_secret_with(id, UNKNOWN_UUID).await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(
        dialer.exchange_secret_with(id, "").await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(
        dialer.exchange_secret_with(UNKNOWN_UUID, secret).await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(
        dialer.exchange_secret_with("far", secret).await,
        Err(Code::Internal)
    );
    assert!(dialer.exchange_secret().await.is_ok());
    assert_eq!(
        dialer.exchange_secret_with(id, "").await,
        Err(Code::PermissionDenied)
    );
}

#[tokio::test]
async fn a_new_token_replaces_only_the_establishment_secret() {
    let east = cluster().await;
    let first = Dialer::with_new_token(&east, "far").await;
    let pending = first.exchange_secret().await.unwrap();
    let second = Dialer::with_new_token(&east, "far").await;
    let mut far = first.open(&pending).await.unwrap();
    let third = Dialer::with_new_token(&east, "far").await;
    assert_eq!(third.peer_id, first.peer_id);
    assert_eq!(second.exchange_secret().await, Err(Code::PermissionDenied));
    assert!(third.exchange_secret().await.is_ok());
    far.round_trip().await;
}

#[tokio::test]
async fn the_active_secret_works_until_a_newer_one_is_used() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let old = dialer.exchange_secret().await.unwrap();
    dialer.open(&old).await.unwrap().half_close();
    wait_for_state(&east, PeeringState::Failing).await;

    let superseded = Dialer::with_new_token(&east, "far")
        .await
        .exchange_secret()
        .await
        .unwrap();
    let new = Dialer::with_new_token(&east, "far")
        .await
        .exchange_secret()
        .await
        .unwrap();
    assert_eq!(
        dialer.open(&superseded).await.err(),
        Some(Code::PermissionDenied)
    );
    let mut evicted = dialer.open(&old).await.unwrap();
    let mut far = dialer.open(&new).await.unwrap();
    assert_eq!(evicted.final_status().await, Code::PermissionDenied);
    assert_eq!(dialer.open(&old).await.err(), Some(Code::PermissionDenied));
    far.round_trip().await;
    wait_for_state(&east, PeeringState::Active).await;
}

#[tokio::test]
async fn the_remote_datacenter_is_stored_only_when_a_secret_is_first_used() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();
    dialer.open(&secret).await.unwrap().half_close();
    wait_for_state(&east, PeeringState::Failing).await;
    let _far = dialer
        .start_stream(open_message(&dialer.peer_id, &secret, "renamed"))
        .await;
    assert_eq!(
        wait_for_state(&east, PeeringState::Active)
            .await
            .remote_datacenter,
        "far-dc"
    );
}

#[tokio::test]
async fn each_invalid_first_message_gets_the_right_status() {
    let east = cluster().await;
    let _dialed = peer_with(&east, "dialed", Role::Dialer, &Identity::random()).await;
    let dialed = east.peerings().list().await.unwrap().get()[0].id.clone();
    let dialer = Dialer::with_new_token(&east, "far").await;
    let other = Dialer::with_new_token(&east, "other").await;
    let id = &dialer.peer_id;
    let secret = dialer.exchange_secret().await.unwrap();
    for (first, code) in [
        (HEARTBEAT, Code::InvalidArgument),
        (open_message("", &secret, ""), Code::InvalidArgument),
        (
            open_message(UNKNOWN_UUID, &secret, ""),
            Code::InvalidArgument,
        ),
        (open_message("far", &secret, ""), Code::Internal),
        (open_message(id, "", ""), Code::PermissionDenied),
        (open_message(id, UNKNOWN_UUID, ""), Code::PermissionDenied),
        (
            open_message(&other.peer_id, &secret, ""),
            Code::PermissionDenied,
        ),
        (
            open_message(&other.peer_id, &other.establishment_secret, ""),
            Code::PermissionDenied,
        ),
        (
            open_message(&dialed, Acceptor::STREAM_SECRET, ""),
            Code::InvalidArgument,
        ),
    ] {
        assert_eq!(
            dialer.start_stream(first.clone()).await.next().await,
            Err(code),
            "{first:?}"
        );
    }
    dialer.open(&secret).await.unwrap().round_trip().await;
}

#[tokio::test]
async fn a_second_stream_with_the_same_secret_is_refused_while_the_first_responds() {
    let east = cluster().await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();
    let mut far = dialer.open(&secret).await.unwrap();
    far.subscribe(&[BUNDLE_URL]);
    let bundle = far.next_response().await;
    let acknowledging = async {
        let probe = far.next_response().await;
        assert_eq!(probe.resource, bundle.resource);
        far.send(Payload::Request(pb::Request {
            response_nonce: probe.nonce,
            ..subscription(BUNDLE_URL)
        }));
    };
    let (second, ()) = tokio::join!(dialer.open(&secret), acknowledging);
    assert_eq!(second.err(), Some(Code::Unknown));
    far.round_trip().await;

    let mut third = dialer.open(&secret).await.unwrap();
    assert_eq!(far.final_status().await, Code::Unavailable);
    third.round_trip().await;
}

#[tokio::test]
async fn a_denied_exchange_is_not_retried_and_stores_nothing() {
    let east = cluster().await;
    let mut acceptor = Acceptor::start(&Identity::random()).await;
    let establishing =
        establish_in_background(&east, "far", parse_token(&acceptor.token()).unwrap());
    acceptor
        .call("ExchangeSecret")
        .await
        .finish(Code::PermissionDenied, "used");
    assert_eq!(
        with_timeout(establishing)
            .await
            .unwrap()
            .unwrap_err()
            .kind(),
        ErrorKind::Denied
    );
    assert_eq!(acceptor.connections(), 1);
    assert!(east.peerings().list().await.unwrap().get().is_empty());
}

#[tokio::test]
async fn any_other_failed_exchange_moves_to_the_next_address() {
    let east = cluster().await;
    let identity = Identity::random();
    let mut first = Acceptor::start(&identity).await;
    let mut second = Acceptor::start(&identity).await;
    let mut token = first.token();
    token["ServerAddresses"] = json!([first.address, second.address]);
    establish_in_background(&east, "far", parse_token(&token).unwrap());
    first
        .call("ExchangeSecret")
        .await
        .finish(Code::Unavailable, "starting");
    second.grant_secret(Acceptor::STREAM_SECRET).await;

    let far = first.accept_stream().await;
    assert_eq!(
        wait_for_peering(&east, |_| true).await.state,
        PeeringState::Establishing
    );
    far.subscribe(&[SERVICE_URL]);
    wait_for_state(&east, PeeringState::Active).await;
}
