//! Tokens, TLS, the three secrets, and the status with which a caller is turned away.

use meshpact::{ErrorKind, PeeringState};
use serde_json::json;

use crate::raw::*;

const STRANGER: &str = "99999999-9999-4999-8999-999999999999";

#[tokio::test]
async fn the_port_serves_the_tokens_name_over_tls_1_2_and_selects_h2() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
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
        dialer.call("Other", |_| {}).await.ending().await,
        Code::Unimplemented
    );
}

#[tokio::test]
async fn an_acceptor_with_another_root_or_name_is_never_shown_the_secret() {
    let (east, identity) = (cluster().await, Identity::random());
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
        let refused = soon(
            east.peerings()
                .establish("far", &parse_token(&token).unwrap()),
        )
        .await
        .unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Untrusted, "{refused}");
    }
}

#[tokio::test]
async fn an_establishment_secret_works_once_even_in_a_race() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
    let outcomes = futures_util::future::join_all((0..8).map(|_| dialer.exchange())).await;
    let (won, lost): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!(lost, vec![Err(Code::PermissionDenied); 7]);
    assert!(uuid::Uuid::try_parse(won[0].as_ref().unwrap()).is_ok());
    reaches(&east, PeeringState::Pending).await;
}

#[tokio::test]
async fn a_refused_exchange_spends_nothing() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
    let (id, secret) = (
        dialer.peer_id.as_str(),
        dialer.establishment_secret.as_str(),
    );
    assert_eq!(
        dialer.exchange_as(id, STRANGER).await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(
        dialer.exchange_as(id, "").await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(
        dialer.exchange_as(STRANGER, secret).await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(dialer.exchange_as("far", secret).await, Err(Code::Internal));
    assert!(dialer.exchange().await.is_ok());
    assert_eq!(
        dialer.exchange_as(id, "").await,
        Err(Code::PermissionDenied)
    );
}

#[tokio::test]
async fn a_new_token_replaces_only_the_establishment_secret() {
    let east = cluster().await;
    let first = Dialer::invited(&east, "far").await;
    let pending = first.exchange().await.unwrap();
    let second = Dialer::invited(&east, "far").await;
    let mut far = first.open(&pending).await.unwrap();
    let third = Dialer::invited(&east, "far").await;
    assert_eq!(third.peer_id, first.peer_id);
    assert_eq!(second.exchange().await, Err(Code::PermissionDenied));
    assert!(third.exchange().await.is_ok());
    far.round_trip().await;
}

#[tokio::test]
async fn the_active_secret_works_until_a_newer_one_is_used() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
    let old = dialer.exchange().await.unwrap();
    dialer.open(&old).await.unwrap().half_close();
    reaches(&east, PeeringState::Failing).await;

    let superseded = Dialer::invited(&east, "far")
        .await
        .exchange()
        .await
        .unwrap();
    let new = Dialer::invited(&east, "far")
        .await
        .exchange()
        .await
        .unwrap();
    assert_eq!(
        dialer.open(&superseded).await.err(),
        Some(Code::PermissionDenied)
    );
    let mut evicted = dialer.open(&old).await.unwrap();
    let mut far = dialer.open(&new).await.unwrap();
    assert_eq!(evicted.ending().await, Code::PermissionDenied);
    assert_eq!(dialer.open(&old).await.err(), Some(Code::PermissionDenied));
    far.round_trip().await;
    reaches(&east, PeeringState::Active).await;
}

#[tokio::test]
async fn the_remote_is_stored_only_when_a_secret_is_first_used() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
    let secret = dialer.exchange().await.unwrap();
    dialer.open(&secret).await.unwrap().half_close();
    reaches(&east, PeeringState::Failing).await;
    let _far = dialer
        .start_with(open(&dialer.peer_id, &secret, "renamed"))
        .await;
    assert_eq!(
        reaches(&east, PeeringState::Active).await.remote_datacenter,
        "far-dc"
    );
}

#[tokio::test]
async fn each_bad_opening_has_its_status() {
    let east = cluster().await;
    let _dialed = peer_with(&east, "dialed", Role::Dials, &Identity::random()).await;
    let dialed = east.peerings().list().await.unwrap().get()[0].id.clone();
    let (dialer, other) = (
        Dialer::invited(&east, "far").await,
        Dialer::invited(&east, "other").await,
    );
    let (id, secret) = (&dialer.peer_id, dialer.exchange().await.unwrap());
    for (first, code) in [
        (HEARTBEAT, Code::InvalidArgument),
        (open("", &secret, ""), Code::InvalidArgument),
        (open(STRANGER, &secret, ""), Code::InvalidArgument),
        (open("far", &secret, ""), Code::Internal),
        (open(id, "", ""), Code::PermissionDenied),
        (open(id, STRANGER, ""), Code::PermissionDenied),
        (open(&other.peer_id, &secret, ""), Code::PermissionDenied),
        (
            open(&other.peer_id, &other.establishment_secret, ""),
            Code::PermissionDenied,
        ),
        (
            open(&dialed, Acceptor::STREAM_SECRET, ""),
            Code::InvalidArgument,
        ),
    ] {
        assert_eq!(
            dialer.start_with(first.clone()).await.next().await,
            Err(code),
            "{first:?}"
        );
    }
    dialer.open(&secret).await.unwrap().round_trip().await;
}

#[tokio::test]
async fn of_two_streams_with_one_secret_the_new_one_is_refused() {
    let east = cluster().await;
    let dialer = Dialer::invited(&east, "far").await;
    let secret = dialer.exchange().await.unwrap();
    let mut far = dialer.open(&secret).await.unwrap();
    assert_eq!(dialer.open(&secret).await.err(), Some(Code::Unknown));
    far.round_trip().await;
}

#[tokio::test]
async fn a_denied_exchange_is_not_retried_and_stores_nothing() {
    let (east, mut acceptor) = (cluster().await, Acceptor::start(&Identity::random()).await);
    let establishing =
        establish_in_background(&east, "far", parse_token(&acceptor.token()).unwrap());
    acceptor
        .call("ExchangeSecret")
        .await
        .finish(Code::PermissionDenied, "used");
    assert_eq!(
        soon(establishing).await.unwrap().unwrap_err().kind(),
        ErrorKind::Denied
    );
    assert_eq!(acceptor.connections(), 1);
    assert!(east.peerings().list().await.unwrap().get().is_empty());
}

#[tokio::test]
async fn any_other_failed_exchange_moves_to_the_next_address() {
    let (east, identity) = (cluster().await, Identity::random());
    let (mut first, mut second) = (
        Acceptor::start(&identity).await,
        Acceptor::start(&identity).await,
    );
    let mut token = first.token();
    token["ServerAddresses"] = json!([first.address, second.address]);
    establish_in_background(&east, "far", parse_token(&token).unwrap());
    first
        .call("ExchangeSecret")
        .await
        .finish(Code::Unavailable, "starting");
    second.grant_secret(Acceptor::STREAM_SECRET).await;

    let far = first.stream().await;
    assert_eq!(
        status(&east, |_| true).await.state,
        PeeringState::Establishing
    );
    far.subscribe(&[SERVICE]);
    reaches(&east, PeeringState::Active).await;
}
