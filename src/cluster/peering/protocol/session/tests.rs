//! Drives a [`Session`] with messages and times, without any I/O.

use super::*;
use crate::{cluster::peering::protocol::wire::encode::Encoded, runtime::error::error};

const PEER_ID: &str = "peer-id";

/// Returns a session whose initial subscriptions have been sent.
fn open_session(token_peer_id: Option<&str>, now: Instant) -> Session {
    let mut session = Session::new(token_peer_id.map(Into::into), HEARTBEAT_INTERVAL, now);
    drain(&mut session);
    session
}

/// Returns an acceptor's session in which the peer has subscribed to every resource type.
fn subscribed_session() -> Session {
    let mut session = open_session(None, Instant::now());
    for kind in ResourceType::ALL {
        receive(&mut session, Message::Request(subscription(kind))).unwrap();
    }
    session
}

fn receive(session: &mut Session, message: Message) -> Result<Option<SessionAction>, Status> {
    session.receive(message.into(), Instant::now())
}

fn drain(session: &mut Session) -> Vec<Message> {
    std::iter::from_fn(|| session.next_message()).collect()
}

fn next_request(session: &mut Session) -> pb::Request {
    match session.next_message() {
        Some(Message::Request(request)) => request,
        other => panic!("expected a request, got {other:?}"),
    }
}

/// Queues a resource, and returns the response that the session sends for it, if any.
fn export(
    session: &mut Session,
    id: ResourceId,
    payload: impl Into<Bytes>,
) -> Option<pb::Response> {
    let bytes = payload.into();
    session.upsert(
        id,
        LazyResource::new(|| Encoded {
            bytes,
            problem: None,
        }),
    );
    match session.next_message()? {
        Message::Response(response) => Some(response),
        other => panic!("expected a response, got {other:?}"),
    }
}

fn api() -> ResourceId {
    ResourceId::service("api".into())
}

fn subscription(kind: ResourceType) -> pb::Request {
    pb::Request {
        resource_url: kind.url().into(),
        ..pb::Request::default()
    }
}

/// Returns the peer's ACK of `response`, or its NACK if there is an `error`.
fn reply_to(response: &pb::Response, error: Option<&str>) -> Message {
    Message::Request(pb::Request {
        resource_url: response.resource_url.clone(),
        response_nonce: response.nonce.clone(),
        error: error.map(|message| pb::Rejection {
            code: Code::Internal.into(),
            message: message.into(),
        }),
        ..pb::Request::default()
    })
}

/// Returns a well-formed response in which the peer exports the service `db`.
fn db_response(nonce: &str) -> pb::Response {
    let url = ResourceType::Service.url();
    pb::Response {
        nonce: nonce.into(),
        resource_url: url.into(),
        resource_id: "db".into(),
        resource: Some(pb::Resource {
            type_url: url.into(),
            value: "payload".into(),
        }),
        operation: pb::Operation::Upsert.into(),
        patch: None,
    }
}

fn receive_db(session: &mut Session, nonce: &str) -> Import {
    match receive(session, Message::Response(db_response(nonce))) {
        Ok(Some(SessionAction::Import(import))) => import,
        _ => panic!("expected an import"),
    }
}

#[test]
fn only_the_dialer_subscribes_to_addresses_and_sends_a_peer_id() {
    use ResourceType::{Addresses, Bundle, List, Service};
    for (token_peer_id, kinds) in [
        (Some(PEER_ID), &[Service, List, Bundle, Addresses][..]),
        (None, &[Service, List, Bundle][..]),
    ] {
        let mut session = Session::new(
            token_peer_id.map(Into::into),
            HEARTBEAT_INTERVAL,
            Instant::now(),
        );
        for kind in kinds {
            let request = next_request(&mut session);
            assert_eq!(request.resource_url, kind.url());
            assert_eq!(request.peer_id, token_peer_id.unwrap_or_default());
        }
        assert!(session.next_message().is_none());
    }
}

#[test]
fn an_invalid_subscription_ends_the_stream() {
    let valid = subscription(ResourceType::Service);
    for request in [
        pb::Request {
            resource_url: "unknown".into(),
            ..valid.clone()
        },
        pb::Request {
            response_nonce: "1".into(),
            ..valid.clone()
        },
        pb::Request {
            error: Some(pb::Rejection::default()),
            ..valid.clone()
        },
        pb::Request {
            peer_id: "another-id".into(),
            ..valid.clone()
        },
    ] {
        let mut session = open_session(Some(PEER_ID), Instant::now());
        let status = receive(&mut session, Message::Request(request))
            .err()
            .unwrap();
        assert_eq!(status.code(), Code::InvalidArgument);
    }
}

#[test]
fn resources_are_sent_after_the_subscription_with_increasing_nonces() {
    let mut session = open_session(None, Instant::now());
    assert!(export(&mut session, api(), "1").is_none());
    receive(
        &mut session,
        Message::Request(subscription(ResourceType::Service)),
    )
    .unwrap();

    let first = export(&mut session, api(), "2").unwrap();
    assert_eq!(first.nonce, "00000001");
    assert_eq!(first.resource_id, "api");
    assert_eq!(first.resource.unwrap().value, "2");
    assert!(export(&mut session, api(), "2").is_none());
    assert_eq!(export(&mut session, api(), "3").unwrap().nonce, "00000002");
}

#[test]
fn a_nack_is_reported_until_the_resource_is_sent_again() {
    let mut session = subscribed_session();
    let first = export(&mut session, api(), "1").unwrap();
    receive(&mut session, reply_to(&first, Some("bad port"))).unwrap();
    assert!(session.report.problems["api"].contains("bad port"));

    export(&mut session, api(), "2").unwrap();
    assert!(session.report.problems.is_empty());
}

#[test]
fn a_nack_of_a_withdrawn_service_is_ignored() {
    let mut session = subscribed_session();
    let response = export(&mut session, api(), "1").unwrap();
    session.withdraw(&api(), &ResourceId::service("api-sidecar-proxy".into()));
    receive(&mut session, reply_to(&response, Some("bad port"))).unwrap();
    assert!(session.report.problems.is_empty());
}

#[test]
fn only_an_ack_of_the_latest_bundle_acknowledges_the_roots() {
    let mut session = subscribed_session();
    let old = export(&mut session, ResourceType::Bundle.into(), "1").unwrap();
    let new = export(&mut session, ResourceType::Bundle.into(), "2").unwrap();
    receive(&mut session, reply_to(&old, None)).unwrap();
    assert!(!session.report.roots_acknowledged);
    receive(&mut session, reply_to(&new, None)).unwrap();
    assert!(session.report.roots_acknowledged);

    export(&mut session, ResourceType::Bundle.into(), "3").unwrap();
    assert!(!session.report.roots_acknowledged);
}

#[test]
fn an_oversized_resource_is_reported_instead_of_sent() {
    let mut session = subscribed_session();
    assert!(export(&mut session, api(), vec![0; MAX_SEND_BYTES]).is_none());
    assert!(session.report.problems["api"].contains("8 MiB"));

    assert!(export(&mut session, api(), "small").is_some());
    assert!(session.report.problems.is_empty());
}

#[test]
fn an_import_is_acked_or_nacked_once_the_driver_has_its_outcome() {
    let mut session = subscribed_session();
    let import = receive_db(&mut session, "a");
    assert_eq!(import.id, ResourceId::service("db".into()));
    assert_eq!(import.payload, "payload");
    assert!(session.next_message().is_none());

    session.reply(import, Err(&error!(Invalid, "bad port")));
    let nack = next_request(&mut session);
    assert_eq!(nack.response_nonce, "a");
    assert_eq!(nack.error.unwrap().message, "bad port");
    assert_eq!(session.report.problems.len(), 1);

    let import = receive_db(&mut session, "b");
    session.reply(import, Ok(()));
    let ack = next_request(&mut session);
    assert_eq!(ack.response_nonce, "b");
    assert!(ack.error.is_none());
    assert!(session.report.problems.is_empty());
}

#[test]
fn a_malformed_response_is_nacked_without_ending_the_stream() {
    let valid = db_response("a");
    let untyped = Some(pb::Resource::default());
    for (response, code) in [
        (
            pb::Response {
                resource_url: "unknown".into(),
                ..valid.clone()
            },
            Code::InvalidArgument,
        ),
        (db_response(""), Code::InvalidArgument),
        (
            pb::Response {
                operation: 0,
                ..valid.clone()
            },
            Code::InvalidArgument,
        ),
        (
            pb::Response {
                resource: None,
                ..valid.clone()
            },
            Code::InvalidArgument,
        ),
        (
            pb::Response {
                resource: untyped,
                ..valid.clone()
            },
            Code::Internal,
        ),
    ] {
        let mut session = subscribed_session();
        let action = receive(&mut session, Message::Response(response)).unwrap();
        assert!(action.is_none());
        assert_eq!(
            next_request(&mut session).error.unwrap().code,
            i32::from(code)
        );
    }
}

#[test]
fn unread_replies_end_the_stream_but_read_replies_do_not() {
    let mut session = subscribed_session();
    // A reply repeats the nonce, so each of these replies takes just over half of the limit.
    let nonce = "n".repeat(MAX_BACKLOG_BYTES / 2);
    for peer_reads in [true, true, false, false] {
        let import = receive_db(&mut session, &nonce);
        session.reply(import, Ok(()));
        if peer_reads {
            drain(&mut session);
        }
    }
    let status = receive(&mut session, Message::Heartbeat(pb::Heartbeat {}))
        .err()
        .unwrap();
    assert_eq!(status.code(), Code::ResourceExhausted);
}

#[test]
fn a_heartbeat_is_sent_at_each_interval() {
    let start = Instant::now();
    let mut session = open_session(None, start);
    session.tick(start + HEARTBEAT_INTERVAL / 2).unwrap();
    assert!(session.next_message().is_none());

    assert_eq!(session.deadline(), start + HEARTBEAT_INTERVAL);
    session.tick(session.deadline()).unwrap();
    assert!(matches!(drain(&mut session)[..], [Message::Heartbeat(_)]));
    assert_eq!(session.deadline(), start + 2 * HEARTBEAT_INTERVAL);
}

#[test]
fn only_a_heartbeat_postpones_the_heartbeat_timeout() {
    let start = Instant::now();
    for (message, stays_open) in [
        (Message::Heartbeat(pb::Heartbeat {}), true),
        (Message::Response(db_response("a")), false),
    ] {
        let mut session = open_session(None, start);
        session
            .receive(message.into(), start + HEARTBEAT_TIMEOUT / 2)
            .unwrap();
        assert_eq!(session.tick(start + HEARTBEAT_TIMEOUT).is_ok(), stays_open);
    }
}

#[test]
fn terminating_sends_only_terminated_and_then_times_out() {
    let now = Instant::now();
    let mut session = subscribed_session();
    let import = receive_db(&mut session, "a");
    session.reply(import, Ok(()));
    session.upsert(api(), LazyResource::new(Encoded::default));

    session.terminate(now);
    assert!(matches!(drain(&mut session)[..], [Message::Terminated(_)]));
    assert!(!session.should_half_close());
    let action = receive(&mut session, Message::Response(db_response("b"))).unwrap();
    assert!(action.is_none());

    assert_eq!(session.deadline(), now + TERMINATION_TIMEOUT);
    session.tick(now + TERMINATION_TIMEOUT / 2).unwrap();
    let status = session.tick(session.deadline()).unwrap_err();
    assert_eq!(status.code(), Code::Aborted);
}

#[test]
fn the_dialer_half_closes_after_it_has_sent_terminated() {
    let mut session = open_session(Some(PEER_ID), Instant::now());
    session.terminate(Instant::now());
    assert!(!session.should_half_close());
    drain(&mut session);
    assert!(session.should_half_close());
}

#[test]
fn terminated_from_the_peer_is_not_echoed() {
    let mut session = open_session(Some(PEER_ID), Instant::now());
    let action = receive(&mut session, Message::Terminated(pb::Terminated {})).unwrap();
    assert!(matches!(action, Some(SessionAction::Terminate)));
    session.terminate(Instant::now());
    assert!(session.next_message().is_none());
    assert!(session.should_half_close());
}

#[test]
fn a_probe_repeats_the_bundle_and_ends_only_a_silent_stream() {
    for is_answered in [true, false] {
        let mut session = subscribed_session();
        export(&mut session, ResourceType::Bundle.into(), "roots").unwrap();
        let now = Instant::now();
        session.probe(now);
        let [Message::Response(repeated)] = &drain(&mut session)[..] else {
            panic!("the bundle was not sent again");
        };
        assert_eq!(repeated.resource.as_ref().unwrap().value, "roots");
        assert_eq!(session.deadline(), now + PROBE_TIMEOUT);
        if is_answered {
            let acknowledgement = pb::Request {
                response_nonce: repeated.nonce.clone(),
                ..subscription(ResourceType::Bundle)
            };
            receive(&mut session, Message::Request(acknowledgement)).unwrap();
        }
        assert_eq!(session.tick(now + PROBE_TIMEOUT).is_ok(), is_answered);
    }
}
