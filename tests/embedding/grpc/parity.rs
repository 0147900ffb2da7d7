//! Runs the same tonic calls over tonic's own transport and over the mesh, and compares the
//! outcomes.

use std::fmt::Debug;

use meshpact::model::Instance;
use tokio::net::TcpSocket;
use tonic::{
    Code, Request, Status,
    transport::{Endpoint, Server, server::TcpIncoming},
};

use super::{
    TIMEOUT,
    client::{Chat, Client, greeting, with_deadline},
    greeter::{Calls, greeter, serve_greeter},
    grpc_cluster, pass_timeout,
};
use crate::support::{Clock, with_timeout};

struct Outcomes<T> {
    tonic: T,
    mesh: T,
}

impl<T: PartialEq + Debug> Outcomes<T> {
    /// Asserts that the transports agree, and returns their outcome.
    #[track_caller]
    fn agreed(self) -> T {
        assert_eq!(self.mesh, self.tonic, "the mesh (left) differs from tonic");
        self.mesh
    }
}

/// Runs `scenario` once over each transport, with a connected client and a paused clock.
async fn over_both<T>(scenario: impl AsyncFn(&Client, &mut Calls, &Clock) -> T) -> Outcomes<T> {
    let (service, mut tonic_calls) = greeter();
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let tonic_client = tonic_client(incoming.local_addr().unwrap());
    let incoming = incoming.with_nodelay(Some(true));
    tokio::spawn(
        Server::builder()
            .add_service(service)
            .serve_with_incoming(incoming),
    );
    tonic_client.warm_up(&mut tonic_calls).await;

    let east = grpc_cluster().await;
    let mut mesh_calls = serve_greeter(&east, "greeter").await;
    let mesh_client = Client::in_mesh(&east, "greeter").await;
    mesh_client.warm_up(&mut mesh_calls).await;

    let clock = Clock::pause();
    Outcomes {
        tonic: scenario(&tonic_client, &mut tonic_calls, &clock).await,
        mesh: scenario(&mesh_client, &mut mesh_calls, &clock).await,
    }
}

fn tonic_client(address: std::net::SocketAddr) -> Client {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    Client::new(endpoint.connect_lazy())
}

/// Returns everything that the greeter puts in a status.
fn contents(status: &Status) -> (Code, String, Vec<u8>, Option<String>) {
    let note = status.metadata().get("x-note");
    (
        status.code(),
        status.message().into(),
        status.details().into(),
        note.map(|note| note.to_str().unwrap().into()),
    )
}

fn refusal() -> (Code, String, Vec<u8>, Option<String>) {
    (
        Code::FailedPrecondition,
        "100% fermé".into(),
        vec![0x00, 0xff],
        Some("closed".into()),
    )
}

#[tokio::test]
async fn a_call_within_its_deadline_carries_its_message_and_metadata() {
    let outcomes = over_both(async |client, _, _| {
        let mut request = with_deadline(greeting("hello"), TIMEOUT);
        request
            .metadata_mut()
            .insert("x-note", "thanks".parse().unwrap());
        let response = with_timeout(client.0.clone().greet(request)).await.unwrap();
        let note = response.metadata().get("x-note").cloned();
        (response.into_inner().text, note)
    });
    let (text, note) = outcomes.await.agreed();
    assert_eq!(text, "HELLO");
    assert_eq!(note.unwrap(), "thanks");
}

#[tokio::test]
async fn a_handlers_status_arrives_whole() {
    let outcomes =
        over_both(async |client, _, _| contents(&client.greet("refuse").await.unwrap_err()));
    assert_eq!(outcomes.await.agreed(), refusal());
}

#[tokio::test]
async fn a_status_in_the_trailers_of_a_stream_arrives_whole() {
    let outcomes = over_both(async |client, _, _| {
        let mut chat = client.chat(Some(TIMEOUT)).await;
        contents(&chat.say("refuse").await.unwrap_err())
    });
    assert_eq!(outcomes.await.agreed(), refusal());
}

#[tokio::test]
async fn a_stream_replies_to_each_message_and_ends_with_ok() {
    // This message is larger than an HTTP/2 flow-control window.
    let large = "x".repeat(2 << 20);
    let outcomes = over_both(async |client, _, _| {
        let mut chat = client.chat(None).await;
        let mut lengths = Vec::new();
        for text in ["one", "", &large] {
            lengths.push(chat.say(text).await.unwrap().len());
        }
        let Chat {
            requests,
            mut replies,
        } = chat;
        drop(requests);
        let trailers = with_timeout(replies.trailers()).await.unwrap().unwrap();
        (lengths, trailers.into_headers())
    });
    let (lengths, trailers) = outcomes.await.agreed();
    assert_eq!(lengths, [3, 0, large.len()]);
    assert_eq!(trailers["grpc-status"], "0");
}

#[tokio::test]
async fn cancelling_a_call_drops_its_handler_and_keeps_the_channel_usable() {
    let outcomes = over_both(async |client, calls, _| {
        let call = tokio::select! {
            outcome = client.send(Request::new(greeting("hang"))) => panic!("got {outcome:?}"),
            call = calls.next() => call,
        };
        call.handler_dropped().await;
        client.greet("again").await.unwrap()
    });
    assert_eq!(outcomes.await.agreed(), "AGAIN");
}

#[tokio::test]
async fn cancelling_a_stream_drops_its_handler_and_keeps_the_channel_usable() {
    let outcomes = over_both(async |client, calls, _| {
        let chat = client.chat(None).await;
        chat.requests.send(greeting("hang")).unwrap();
        drop(chat);
        calls.next().await.handler_dropped().await;
        client.greet("again").await.unwrap()
    });
    assert_eq!(outcomes.await.agreed(), "AGAIN");
}

/// Both transports end the call at its deadline and drop the handler. gRPC specifies
/// `DEADLINE_EXCEEDED` for that, but tonic's transport reports its own timeout as `CANCELLED`.
#[tokio::test]
async fn a_deadline_ends_a_call() {
    let outcomes =
        over_both(async |client, calls, clock| client.exceed_deadline(calls, clock).await);
    let Outcomes { tonic, mesh } = outcomes.await;
    assert_eq!(mesh.code(), Code::DeadlineExceeded, "{mesh}");
    assert_eq!(tonic.code(), Code::Cancelled, "{tonic}");
    assert_eq!(tonic.message(), "Timeout expired");
}

/// In gRPC a deadline covers the whole call, but tonic's transport applies it only until the
/// response begins.
#[tokio::test]
async fn only_the_mesh_applies_a_deadline_to_a_stream_that_has_begun() {
    let outcomes = over_both(async |client, _, clock| {
        let mut chat = client.chat(Some(TIMEOUT)).await;
        pass_timeout(clock).await;
        chat.say("late").await.map_err(|status| status.code())
    });
    let Outcomes { tonic, mesh } = outcomes.await;
    assert_eq!(mesh, Err(Code::DeadlineExceeded));
    assert_eq!(tonic, Ok("LATE".into()));
}

#[tokio::test]
async fn an_address_without_a_server_is_unavailable() {
    // A socket that is bound but does not listen keeps its port, and refuses connections.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let east = grpc_cluster().await;
    let instance = Instance::new("greeter", address).unwrap().native();
    east.catalog().register(instance).await.unwrap();

    let scenario = async |client: Client| client.greet("hello").await.unwrap_err().code();
    let outcomes = Outcomes {
        tonic: scenario(tonic_client(address)).await,
        mesh: scenario(Client::in_mesh(&east, "greeter").await).await,
    };
    assert_eq!(outcomes.agreed(), Code::Unavailable);
}
